"""The provenance of a survey: its input files, the read options, and the coordinate adjustments."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pipeline import __version__
from pipeline.crs.conversion import Conversion
from pipeline.crs.operations import ProjOperation
from pipeline.formats.source import Source
from pipeline.paths.locations import Location, get_version
from pipeline.paths.presence import is_dir
from pipeline.paths.redaction import redact_secrets
from pipeline.runtime.batches import split_rows
from pipeline.runtime.engine import Engine, Future
from pipeline.runtime.process import get_command_line
from pipeline.settings import InputSettings, Settings
from pipeline.store.reference import Transformation
from pipeline.store.survey import Adjustment, InputFile, Provenance


def start_hashing(engine: Engine, sources: Sequence[Source]) -> list[Future]:
    """Submit one task per thread to hash the files of `sources`, concurrently with the read tasks."""
    paths = list(dict.fromkeys(file for source in sources for file in source.files))
    spans = split_rows(len(paths), max(-(-len(paths) // engine.thread_count), 1))
    return [engine.submit("hash", _describe_files, paths[start:stop]) for start, stop in spans]


def build_provenance(
    engine: Engine,
    hash_futures: Sequence[Future],
    sources: Sequence[Source],
    conversions: Sequence[Conversion],
    settings: Settings,
) -> Provenance:
    """Return the provenance of `sources` and their `conversions`. `start_hashing` gives `hash_futures`."""
    adjusted = defaultdict(list)
    for source, conversion in zip(sources, conversions, strict=True):
        if conversion != Conversion():
            adjusted[conversion].append(source.name)
    return Provenance(
        software=f"terrafit {__version__}",
        files=[
            file
            for described_files in engine.gather("hash", hash_futures, len(hash_futures))
            for file in described_files
        ],
        command=get_command_line(),
        options=redact_secrets(
            settings.model_dump(mode="json", include=set(InputSettings.model_fields), exclude_defaults=True)
        ),
        adjustments=[
            _describe_adjustment(names, conversion, settings) for conversion, names in adjusted.items()
        ],
    )


def describe_transformation(operation: ProjOperation) -> Transformation:
    """Return the stored record of `operation`."""
    return Transformation(
        name=operation.name, accuracy=operation.accuracy, pipeline=operation.pipeline, epoch=operation.epoch
    )


def _describe_adjustment(inputs: list[str], conversion: Conversion, settings: Settings) -> Adjustment:
    crs_pair, grid = conversion.crs_pair_3d or conversion.crs_pair_2d, settings.z_offset
    return Adjustment(
        inputs=inputs,
        from_crs=crs_pair[0] if crs_pair else None,
        from_0_to_360=conversion.is_0_to_360,
        transformation=describe_transformation(conversion.operation) if conversion.operation else None,
        z_scale=conversion.scale,
        z_offset=conversion.offset,
        z_offset_grid=_describe_file(grid) if conversion.separation and isinstance(grid, Path) else None,
    )


def _describe_files(paths: Sequence[Location]) -> list[InputFile]:
    return [_describe_file(path) for path in paths]


def _describe_file(path: Location) -> InputFile:
    """Return the size and hash of `path`. A directory, such as a Zarr array, has no hash."""
    entries = get_version(path)
    file = InputFile(path=redact_secrets(str(path)), size=sum(size for _, size, *_ in entries))
    if is_dir(path):
        return file
    if not isinstance(path, Path):
        return file.replace(etag=entries[0][2])
    with path.open("rb") as stream:
        return file.replace(sha256=hashlib.file_digest(stream, "sha256").hexdigest())
