"""Expansion of paths, directories, globs and archives into inputs, and dispatch of each to its reader."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.arrays import combine_columns, is_column_triple, open_array, open_dask_array
from pipeline.formats.kinds import FALLBACK_FORMAT, KNOWN_SUFFIXES, FileFormat, FormatRank, detect_format
from pipeline.formats.source import Source
from pipeline.formats.text_layout import NoTableError
from pipeline.paths.locations import Location, ReadOnlyPath, Url, parse_location
from pipeline.paths.presence import exists, expand_glob, is_dir, is_file
from pipeline.settings import InputSettings
from pipeline.settings.outputs import ArrayRaster
from pipeline.store.survey import Grid
lazy from pipeline.formats.datasets import open_xarray
lazy from pipeline.formats.labelled_arrays import read_template_grid
lazy from pipeline.formats.las import open_las_data
lazy from pipeline.formats.local_copies import wrap_in_local_copy
lazy from pipeline.formats.rasters import get_raster_grid, open_raster_dataset
lazy from pipeline.formats.tables import open_data_frame
lazy from pipeline.paths.archives import ArchiveMember, translate_zip_errors

PATH_TYPES = (str, os.PathLike, Url, ReadOnlyPath)


def open_sources(
    source: Any, settings: InputSettings, is_output: Callable[[Location], bool] = lambda _: False
) -> list[Source]:
    """Open `source`: a path, directory, glob or collection, a list of them, or arrays of x, y and z.

    Only headers are read. The search of a directory or a glob skips the files for which `is_output` is true.
    """
    items = list(source) if hasattr(source, "__next__") else source
    if is_column_triple(items, settings):
        items = [combine_columns(items)]
    elif not (isinstance(items, list | tuple) and items and all(map(_is_input, items))):
        items = [items]
    search, sources = _InputSearch(settings, is_output, is_single_input=len(items) == 1), []
    for item in items:
        is_path = isinstance(item, PATH_TYPES)
        sources += search.open_path(parse_location(item)) if is_path else [_open_collection(item, settings)]
    if not sources:
        raise TerrafitError(
            f"There are no files of points in {parse_location(items[0])}. Name a file, or give a directory "
            f"or archive with files that end in {', '.join(KNOWN_SUFFIXES)}."
        )
    _check_reader_settings(sources, settings)
    return sources


def open_file(path: Location, settings: InputSettings, *, needs_heights: bool = True) -> Source:
    """Open the single input at `path`. Unless `needs_heights`, it may have only x and y."""
    path = parse_location(path)
    if not exists(path):
        raise TerrafitError(f"There is no file {path}.")
    source = _call_reader(path, detect_format(path) or FALLBACK_FORMAT, settings, needs_heights=needs_heights)
    _check_reader_settings([source], settings)
    return source


def read_grid(path: Location | ArrayRaster) -> Grid:
    """Return the grid of the NetCDF file, Zarr store or GDAL raster at `path`, or of an xarray object."""
    if isinstance(path, ArrayRaster):
        return read_template_grid(path.data)
    path = parse_location(path)
    if not exists(path) or (detect_format(path) or FALLBACK_FORMAT).uses_xarray:
        grid = open_file(path, InputSettings.model_validate({})).grid
    else:
        with open_raster_dataset(path) as raster:
            grid = get_raster_grid(raster)
    if grid is None:
        raise TerrafitError(f"{path} is not a regular grid with north up, so --like cannot copy it.")
    return grid


@dataclass
class _InputSearch:
    """A search for inputs that opens each file once, however often it is found."""

    settings: InputSettings
    is_output: Callable[[Location], bool]
    is_single_input: bool
    visited: set[Location] = field(default_factory=set)

    def open_path(self, path: Location) -> list[Source]:
        """Return the sources in `path`, which is a file, a directory or a glob."""
        if not exists(path):
            if isinstance(path, ReadOnlyPath) or not glob.has_magic(str(path)):
                raise TerrafitError(f"There is no file {path}.")
            return self._open_matches(path)
        if (file_format := detect_format(path)) is None and is_dir(path):
            return self._open_first_rank(_walk_directory(path))
        return self._open_file(path, file_format or FALLBACK_FORMAT, requires_points=self.is_single_input)

    def _open_matches(self, pattern: Path | Url) -> list[Source]:
        matches: Sequence[Location] = (
            pattern.expand_glob() if isinstance(pattern, Url) else expand_glob(pattern)
        )
        candidates = [(path, file_format) for path in matches if (file_format := detect_format(path))]
        if not candidates and not glob.has_magic(pattern.suffix or "*"):
            candidates = [(path, FALLBACK_FORMAT) for path in matches if is_file(path)]
        if not candidates:
            raise TerrafitError(f"No file of points matches {pattern}.")
        return self._open_first_rank(candidates, include_grids=True)

    def _open_first_rank(
        self, candidates: Iterable[tuple[Location, FileFormat]], *, include_grids: bool = False
    ) -> list[Source]:
        """Open the `candidates` of the first rank that has points. `include_grids` ranks grids as points."""
        files_by_rank = defaultdict(list)
        for path, file_format in candidates:
            if not self.is_output(path):
                is_points = include_grids and file_format.rank <= FormatRank.GRID
                files_by_rank[FormatRank.POINTS if is_points else _detect_rank(path, file_format)].append(
                    (path, file_format)
                )
        for rank in sorted(files_by_rank):
            files = files_by_rank.pop(rank)
            is_repeated = any(path.resolve() in self.visited for path, _ in files)
            sources = [source for path, file_format in files for source in self._open_file(path, file_format)]
            if sources or is_repeated:
                if skipped_names := [path.name for files in files_by_rank.values() for path, _ in files]:
                    emit_notice(
                        "Grids, archives, meshes and layers beside the points were left out "
                        f"({len(skipped_names):,} in all), such as {skipped_names[0]}. Name them to read "
                        "them."
                    )
                return sources
        return []

    def _open_file(
        self, path: Location, file_format: FileFormat, *, requires_points: bool = False
    ) -> list[Source]:
        if (path := path.resolve()) in self.visited:
            return []
        self.visited.add(path)
        if file_format.rank == FormatRank.ARCHIVE:
            return self._open_archive(path)
        try:
            return [_call_reader(path, file_format, self.settings)]
        except NoTableError:
            if requires_points:
                raise
            emit_notice(f"{path.name} holds no rows of numbers, and gave no points.")
            return []

    def _open_archive(self, path: Location) -> list[Source]:
        with translate_zip_errors(path):
            sources = self._open_first_rank(_walk_directory(ArchiveMember.from_archive(path)))
        if not (sources or self.is_single_input):
            emit_notice(f"{path.name} holds no files of points.")
        return list(map(wrap_in_local_copy, sources))


def _call_reader(
    path: Location, file_format: FileFormat, settings: InputSettings, *, needs_heights: bool = True
) -> Source:
    if not file_format.load_reader or (file_format.uses_xarray and isinstance(path, ReadOnlyPath)):
        raise TerrafitError(f"Cannot read {path} where it is. Unpack it or copy it to a disk first.")
    return file_format.load_reader()(
        path, settings, **({"needs_heights": needs_heights} if file_format.has_optional_heights else {})
    )


def _check_reader_settings(sources: Sequence[Source], settings: InputSettings) -> None:
    """Refuse an explicit setting that applies to none of `sources`."""

    def uses_setting(source: Source, name: str) -> bool:
        if name == "classes":
            return source.has_classes or settings.classes == "all"
        if source.path is None:
            return name == "columns" and not source.is_cloud
        return name in (detect_format(source.path) or FALLBACK_FORMAT).reader_settings

    for name, feature in (("classes", "classes"), ("columns", "named columns"), ("input_layer", "layers")):
        if settings.is_explicit(name) and not any(uses_setting(source, name) for source in sources):
            raise TerrafitError(
                f"The setting {name} (--{name.replace('_', '-')}) = {getattr(settings, name)} has no effect, "
                f"because {sources[0].name} has no {feature}. Remove it."
            )


def _is_input(item: Any) -> bool:
    """Return whether `item` is an input, as opposed to one row of a list of points."""
    is_collection = hasattr(item, "dims") or hasattr(item, "point_format") or getattr(item, "ndim", 0) == 2
    return is_collection or isinstance(item, PATH_TYPES)


def _open_collection(data: Any, settings: InputSettings) -> Source:
    if hasattr(data, "point_format") and hasattr(data, "header"):
        return open_las_data(data, settings)
    if hasattr(data, "coords") and hasattr(data, "dims"):
        return open_xarray(data, settings)
    if hasattr(data, "iloc"):
        return open_data_frame(data, settings)
    if isinstance(data, np.ndarray) and (data.dtype.names or (settings.columns and data.ndim == 2)):
        return _open_collection(pd.DataFrame(data), settings)
    return (open_dask_array if hasattr(data, "to_delayed") else open_array)(data, settings.chunk_size)


def _detect_rank(path: Location, file_format: FileFormat) -> FormatRank:
    """Return the rank of `path`. NetCDF and Zarr contain either points or a grid, so they are opened."""
    try:
        is_grid = (
            file_format.uses_xarray
            and _call_reader(path, file_format, InputSettings.model_validate({})).grid is not None
        )
    except TerrafitError:
        is_grid = False  # The error is reported when the file is opened with the user's settings.
    return FormatRank.GRID if is_grid else file_format.rank


def _walk_directory(directory: Location) -> Iterator[tuple[Location, FileFormat]]:
    """Yield the inputs at any depth in `directory`, except hidden files and stores."""
    entries: list[Location] = list(directory.iterdir())
    for path in sorted(entries, key=lambda entry: entry.name):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if file_format := detect_format(path):
            yield path, file_format
        elif is_dir(path) and not path.is_symlink() and not is_dir(path / "manifests"):
            yield from _walk_directory(path)
