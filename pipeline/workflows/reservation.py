"""Collecting the paths that a workflow reads and writes, for the check in `pipeline.paths.reservation`."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from pipeline.errors import TerrafitError
from pipeline.formats.kinds import detect_format
from pipeline.formats.source import Source
from pipeline.paths.locations import Location, ReadOnlyPath, parse_location
from pipeline.paths.outputs import has_receipt
from pipeline.paths.presence import exists, is_file, split_layer
from pipeline.paths.reservation import OutputPaths, plan_file, reserve_paths
from pipeline.settings import Settings
from pipeline.settings.job import INPUT_FILE_SETTINGS
from pipeline.store.files import Files
lazy from pipeline.formats.gdal import find_linked_files, find_sidecars
lazy from pipeline.products.provenance import read_provenance


def reserve_workflow_paths(
    settings: Settings,
    inputs: Iterable[Location] = (),
    outputs: Sequence[OutputPaths] = (),
    written_store: Files | None = None,
) -> AbstractContextManager[None]:
    """Check a workflow's paths, with the files that `settings` name, before it does any work.

    `inputs` are the files and stores that it only reads. Raises TerrafitError if paths overlap, or if an
    output exists and `settings.overwrite` is false.
    """
    if report := settings.performance_report:
        outputs = [*outputs, plan_file(report, [".html"])]
    return reserve_paths(
        [*inputs, *list_setting_files(settings)],
        outputs,
        [written_store.root] if written_store else [],
        overwrite=settings.overwrite,
    )


def list_source_files(sources: Iterable[Source]) -> list[Location]:
    """Return the files that `sources` are read from."""
    return [file for source in sources for file in source.files]


def list_setting_files(settings: Settings, names: Collection[str] = INPUT_FILE_SETTINGS) -> list[Location]:
    """Return the input files that the settings in `names` refer to, with their sidecars and VRT sources."""
    values = [getattr(settings, name) for name in INPUT_FILE_SETTINGS if name in names]
    texts = [
        str(text) for value in values if value for text in (value if isinstance(value, tuple) else [value])
    ]
    return [file for text in texts for file in list_dataset_files(text)]


def list_dataset_files(text: str) -> list[Location]:
    """Return the files of the dataset that `text` names, or none if it is a word, a number or WKT."""
    if isinstance(path := parse_location(text), ReadOnlyPath):
        return []
    if isinstance(path, Path):
        path = split_layer(text)[0]
    if not (is_file(path) or detect_format(path)):
        return []
    datasets = [path, *find_linked_files(path)] if exists(path) else [path]
    return [file for dataset in datasets for file in (dataset, *find_sidecars(dataset))]


class OutputFilter:
    """Recognizes the earlier versions of `outputs`, so that a search of a directory or a glob skips them.

    Any other file at an output's path stays an input, so the reservation refuses to replace it.
    """

    def __init__(self, outputs: Sequence[OutputPaths]) -> None:
        self._written_paths = {path.resolve() for output in outputs for path in output.paths}
        self._skipped_metadata: dict[Location, str] = {}

    def is_output(self, path: Location) -> bool:
        """Return whether `path` is part of one of the outputs, and terrafit wrote it."""
        resolved = path.resolve()
        if self._written_paths.isdisjoint((resolved, *getattr(resolved, "parents", ()))):
            return False
        if has_receipt(path):
            return True
        if metadata := read_provenance(path):
            self._skipped_metadata[path] = metadata
        return bool(metadata)

    def check_skipped_rasters(self, sources: Sequence[Source]) -> None:
        """Refuse a skipped file that lies among the rasters in `sources`, but was made from none of them.

        Such a file is one more tile of the input, which terrafit happened to write.
        """
        names = [source.name for source in sources if source.grid]
        for path, metadata in self._skipped_metadata.items():
            if names and not any(name in metadata for name in names):
                raise TerrafitError(
                    f"Cannot write {path}: it overlaps the inputs, since it lies among them and was not made "
                    "from them. Give another output, or delete that file."
                )
