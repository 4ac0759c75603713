"""Write classified copies of point clouds: plan the output paths, then write each file in one task."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np

from pipeline.classification.input_order import ChunkLabels, ClassificationResult, LabelledChunk
from pipeline.crs.conversion import Conversion, apply_overrides
from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats import las_output
from pipeline.formats.las import LasChunk, LazChunkGroup
from pipeline.formats.local_copies import LocalCopyChunk
from pipeline.formats.source import InputChunk, Source, read_coordinates
from pipeline.paths.locations import Location
from pipeline.paths.outputs import check_output
from pipeline.paths.presence import exists, is_dir
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.store.reference import Reference
from pipeline.surface.model import Model

LAS_SUFFIXES = (".laz", ".las")


class ClassifiedOutput(NamedTuple):
    """An output file, and the indices of the sources whose points it receives."""

    path: Path
    source_indices: list[int]


def list_las_files(source: Source) -> list[Location]:
    """Return the LAS or LAZ path of each chunk of `source`, or an empty list for another format."""
    return [chunk.path for chunk in source.chunks if _is_las(chunk)]


def _is_las(chunk: InputChunk) -> bool:
    if isinstance(chunk, LocalCopyChunk):  # A member of an archive.
        return any(map(_is_las, chunk.chunks))
    return isinstance(chunk, LasChunk | LazChunkGroup)


def plan_outputs(sources: Sequence[Source], output: Path) -> list[ClassifiedOutput]:
    """Return one output for all `sources`, or one for each source if `output` is a directory.

    Raise TerrafitError if an output cannot be written.
    """
    if output.suffix.lower() in LAS_SUFFIXES and not is_dir(output):
        outputs = [ClassifiedOutput(output, list(range(len(sources))))]
        if len({(bool(list_las_files(source)), source.reference) for source in sources if source.chunks}) > 1:
            raise TerrafitError(
                f"The inputs differ in their format or coordinate system, so {output} cannot hold them all "
                "unchanged. Give a directory as the output."
            )
    elif is_dir(output) or not (exists(output) or output.suffix):
        outputs = [
            ClassifiedOutput(output / name, [index])
            for index, name in enumerate(_build_output_names(sources))
        ]
    else:
        raise TerrafitError(
            f"Cannot write {output}: its name must end in .laz or .las, or it must be a directory."
        )
    index_by_path: dict[Path, int] = {}
    for path, (index, *_) in outputs:
        if (other_index := index_by_path.setdefault(path, index)) != index:
            raise TerrafitError(
                f"{sources[other_index].name} and {sources[index].name} would both go to {path}. Rename one."
            )
        if path == output or is_dir(path.parent):
            check_output(path, LAS_SUFFIXES)
    if not is_dir(output.parent):
        raise TerrafitError(f"Cannot write {output}: there is no directory {output.parent}.")
    return outputs


def _build_output_names(sources: Sequence[Source]) -> list[Path]:
    """Return each source's path relative to their common directory, with a LAS or LAZ suffix."""
    paths = [source.path if isinstance(source.path, Path) else Path("/", source.name) for source in sources]
    common_directory, names = os.path.commonpath([path.parent for path in paths]), []
    for path in paths:
        name = path.relative_to(common_directory).with_name(
            path.name.removesuffix(".gz").replace(".copc.", ".")
        )
        names.append(name if name.suffix.lower() in LAS_SUFFIXES else name.with_suffix(".laz"))
    return names


class _LabelledSource(NamedTuple):
    """A source, the class labels of each of its chunks, and its conversion to the store's coordinates."""

    source: Source
    labels: list[ChunkLabels]
    convert: Conversion


def check_mergeable(sources: Sequence[Source], outputs: Sequence[ClassifiedOutput]) -> None:
    """Raise TerrafitError if one of `outputs` would merge incompatible `sources`. Only headers are read."""
    for output in outputs:
        merged = [sources[index] for index in output.source_indices]
        paths = list(dict.fromkeys(path for source in merged for path in list_las_files(source)))
        if len(paths) > 1:
            las_output.merge_headers(paths)
        names = {source.has_legacy_classes: source.name for source in merged if source.chunks}
        if len(names) > 1:
            raise TerrafitError(
                f"{names[True]} has the classes of point formats 0 to 5 and {names[False]} does not, so one "
                "file cannot hold both unchanged. Give a directory as the output."
            )


def write_classified(
    engine: Engine,
    sources: Sequence[Source],
    classified: ClassificationResult,
    outputs: Sequence[ClassifiedOutput],
    ground: Model | None,
    settings: Settings,
) -> None:
    """Write `sources` to `outputs`, with the class labels in `classified`.

    If `ground` is not None, each point also gets its height above that surface. `settings` may override the
    sources' reference system.
    """
    if non_las_names := [source.name for source in sources if source.chunks and not list_las_files(source)]:
        emit_notice(f"{non_las_names[0]} is not LAS or LAZ, so colours and other columns are not copied.")
    inputs = list(map(_LabelledSource, sources, classified.labels, classified.conversions, strict=True))
    futures = (
        engine.submit(
            "write",
            _write_file,
            path,
            file_inputs,
            apply_overrides(file_inputs[0].source.reference, settings),
            ground,
        )
        for path, indices in outputs
        for file_inputs in [[inputs[index] for index in indices]]
    )
    engine.gather("write", futures, len(outputs))


def _write_file(
    path: Path, inputs: Sequence[_LabelledSource], reference: Reference, ground: Model | None
) -> None:
    paths = list(
        dict.fromkeys(path for labelled_source in inputs for path in list_las_files(labelled_source.source))
    )
    if paths:
        header, z_sign = las_output.merge_headers(paths), 1
    else:
        z_sign = reference.up_sign  # LAS stores heights, so depths are negated.
        is_legacy = any(labelled_source.source.has_legacy_classes for labelled_source in inputs)
        header = las_output.create_header(
            _compute_extent(inputs) * (1, 1, z_sign), reference, is_legacy=is_legacy
        )
    if ground:
        header = las_output.add_height_dimension(header)

    def generate_batches() -> Iterator[laspy.ScaleAwarePointRecord]:
        for labelled_source in inputs:
            for records in _read_records(labelled_source, header, z_sign):
                if ground:
                    x, y, z = labelled_source.convert(
                        np.column_stack([records.x, records.y, records.z]) * (1, 1, z_sign)
                    ).T
                    height_scale = ground.manifest.reference.up_sign / abs(labelled_source.convert.scale)
                    records[las_output.HEIGHT_DIMENSION] = height_scale * (
                        z - ground.evaluate(x.copy(), y.copy())
                    )
                yield records

    path.parent.mkdir(parents=True, exist_ok=True)
    las_output.write_las(path, header, generate_batches(), paths[0] if paths else None)


def _read_records(
    labelled_source: _LabelledSource, header: laspy.LasHeader, z_sign: int
) -> Iterator[laspy.ScaleAwarePointRecord]:
    if not (paths := list_las_files(labelled_source.source)):
        for chunk in map(LabelledChunk, labelled_source.source.chunks, labelled_source.labels, strict=True):
            yield from (las_output.create_records(batch, header, z_sign) for batch in chunk.read())
        return
    for path, pairs in groupby(zip(paths, labelled_source.labels, strict=True), lambda pair: pair[0]):
        chunk_labels = [labels for _, labels in pairs if labels.size]
        copies = las_output.copy_records(path, [chunk.size for chunk in chunk_labels], header)
        for records, labels in zip(copies, map(ChunkLabels.read, chunk_labels), strict=True):
            records.classification = np.where(labels, labels, records.classification)
            yield records


def _compute_extent(inputs: Sequence[_LabelledSource]) -> np.ndarray:
    """Return the minimum and maximum finite (x, y, z) of `inputs`, with shape (2, 3)."""
    batches = (rows for labelled_source in inputs for rows in read_coordinates(labelled_source.source.chunks))
    finite = (rows[np.isfinite(rows).all(axis=1)] for rows in batches)
    corners = np.array(
        [reducer(rows, axis=0) for rows in finite if len(rows) for reducer in (np.min, np.max)]
    )
    return np.array([corners.min(axis=0), corners.max(axis=0)]) if len(corners) else np.zeros((2, 3))
