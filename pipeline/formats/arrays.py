"""Points in NumPy arrays, Dask arrays and .npy files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
lazy import dask.array as da
lazy import dask.dataframe as dd
lazy import pandas as pd
lazy import xarray as xr

from pipeline.errors import TerrafitError
from pipeline.formats.column_mapping import infer_slot
from pipeline.formats.source import Batch, Source, to_float64, validate_point_array
from pipeline.paths.locations import Location, read_range
from pipeline.runtime.batches import split_rows
from pipeline.settings import InputSettings
from pipeline.spatial.columns import Z


@dataclass(frozen=True)
class NpyChunk:
    """Rows `start` to `stop` of a .npy file.

    It has the parsed header, because Python's parser is not thread-safe.
    """

    path: Location
    offset: int  # The position of the first value, in bytes.
    dtype: np.dtype
    shape: tuple[int, ...]
    is_fortran_order: bool
    start: int
    stop: int

    def read(self) -> Iterator[Batch]:
        """Yield the rows as one batch."""
        (row_count, column_count), count = self.shape, self.stop - self.start
        if self.is_fortran_order:
            rows = np.column_stack(
                [self._read_values(column * row_count + self.start, count) for column in range(column_count)]
            )
        else:
            rows = self._read_values(self.start * column_count, count * column_count).reshape(
                count, column_count
            )
        yield Batch(to_float64(rows))

    def _read_values(self, first: int, count: int) -> np.ndarray:
        return read_values(self.path, self.offset + first * self.dtype.itemsize, self.dtype, count)


def read_values(path: Location, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
    """Return `count` values of `dtype` at the byte `offset` in `path`. A local file is memory-mapped."""
    if not isinstance(path, Path):
        return np.frombuffer(read_range(path, offset, count * dtype.itemsize), dtype)
    # Each chunk has its own mapping, so the file's pages are released with the chunk.
    return np.memmap(path, dtype, "c", offset, (count,))


def open_npy(path: Location, settings: InputSettings, *, needs_heights: bool = True) -> Source:
    """Open the .npy file at `path`, of shape (N, 3). Unless `needs_heights`, it may have shape (N, 2)."""
    try:
        with path.open("rb") as file:
            is_version_1 = npy.read_magic(file) == (1, 0)
            shape, is_fortran_order, dtype = (
                npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            )(file)
            offset = file.tell()
        validate_point_array(str(path), shape, dtype, (3,) if needs_heights else (2, 3))
        if path.stat().st_size < offset + math.prod(shape) * dtype.itemsize:
            raise ValueError("it is shorter than its header says")
    except TerrafitError:
        raise
    except ValueError as error:
        raise TerrafitError(f"{path} is truncated, or is not a .npy file of numbers: {error}.") from None
    chunks = [
        NpyChunk(path, offset, dtype, shape, is_fortran_order, *span)
        for span in split_rows(shape[0], settings.chunk_size)
    ]
    return Source(path.name, chunks, path=path, row_count=shape[0])


def open_array(values: Any, chunk_size: int) -> Source:
    """Open `values`, an array-like of shape (N, 3), in chunks of `chunk_size` rows."""
    try:
        array = np.asanyarray(values)
    except ValueError as error:
        raise TerrafitError(f"Cannot read points from the {type(values).__name__} given: {error}") from None
    validate_point_array(f"the {type(values).__name__} given", array.shape, array.dtype)
    return Source(
        "array",
        [array[start:stop] for start, stop in split_rows(len(array), chunk_size)],
        row_count=len(array),
    )


def open_dask_array(array: Any, chunk_size: int) -> Source:
    """Open a Dask `array` of shape (N, 3), in chunks of about `chunk_size` rows."""
    validate_point_array("the Dask array given", array.shape, array.dtype)
    # An unknown row count, as after a filter, prevents rechunking. Chunks near `chunk_size` need none.
    row_count = 0 if np.isnan(array.shape[0]) else array.shape[0]
    row_chunks = (
        {0: chunk_size} if row_count and not chunk_size / 4 <= max(array.chunks[0]) <= chunk_size else {}
    )
    return Source(
        "array", list(array.rechunk(row_chunks | {1: -1}).to_delayed().ravel()), row_count=row_count
    )


def is_column_triple(items: Any, settings: InputSettings) -> bool:
    """Return whether `items` are three arrays of x, y and z, and not three points or three inputs."""
    if not (isinstance(items, list | tuple) and len(items) == 3):
        return False
    if all(isinstance(item, list | tuple) for item in items):
        return len(items[0]) > 3 and np.isscalar(items[0][0])
    if not all(hasattr(item, "dtype") and item.ndim and not item.dtype.names for item in items):
        return False
    # A 2-D array is either a mesh of x, or an input: a labelled grid, or a table of three or named columns.
    x = items[0]
    if hasattr(x, "dims") and x.ndim > 1:
        return infer_slot(str(x.name)) == "x"
    return bool(x.ndim == 1 or (x.shape[-1] > 3 and not settings.columns))


def combine_columns(columns: Sequence[Any]) -> Any:
    """Return the arrays of x, y and z in `columns` as one collection.

    Names such as lon or depth are kept, and decide the order if all three have one. DataArrays are broadcast
    by dimension, and other arrays must have one shape.
    """
    labels = [str(column.name) if hasattr(column, "rename") else "" for column in columns]
    if set(slots := list(map(infer_slot, labels))) == {*"xyz"}:
        columns, labels = ([items[slots.index(slot)] for slot in "xyz"] for items in (columns, labels))
    names = [label if infer_slot(label) == slot else slot for label, slot in zip(labels, "xyz", strict=True)]
    try:
        if all(hasattr(column, "dims") for column in columns):
            columns = xr.align(*columns, join="exact")
            mappings = {name: value.variable for name, value in columns[Z].coords.items() if not value.ndim}
            variables = (column.variable.to_base_variable() for column in columns)
            return xr.Dataset(mappings | dict(zip(names, variables, strict=True)))
        is_lazy = any(hasattr(column, "__dask_graph__") for column in columns)
        arrays = [(da if is_lazy else np).asanyarray(column) for column in columns]
        if len(shapes := {str(array.shape) for array in arrays}) > 1:
            raise ValueError(f"their shapes are {' and '.join(sorted(shapes))}")
        if is_lazy:
            rows = da.stack([array.ravel() for array in arrays], axis=1, allow_unknown_chunksizes=True)
            return rows if names == [*"xyz"] else dd.from_dask_array(rows.rechunk({1: -1}), names)
        rows = np.column_stack([to_float64(array).ravel() for array in arrays])
    except (TypeError, ValueError) as error:
        raise TerrafitError(f"x, y and z must be numbers in arrays of one shape: {error}") from None
    return rows if names == [*"xyz"] else pd.DataFrame(rows, columns=names, copy=False)
