"""The interface of every reader: a source, divided into input chunks that tasks read as batches of points."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.paths.locations import Location, get_version
from pipeline.spatial.boxes import Box
from pipeline.store.reference import Reference
from pipeline.store.survey import Grid

# This many rows show what an input holds: its kind of geometry, or its location for a transformation.
INSPECTED_ROW_COUNT = 1000


@dataclass(frozen=True)
class Batch:
    """N points, with any of their `classes`, `withheld` flags and `weights`, each of shape (N,)."""

    points: np.ndarray  # (N, 3), float64
    classes: np.ndarray | None = None
    withheld: np.ndarray | None = None
    weights: np.ndarray | None = None
    lines: LineMap | None = None
    returns: np.ndarray | None = None  # (N, 2), uint8: the return number and the pulse's return count
    line_ids: np.ndarray | None = None  # (N,): each point's flight line or track, as numbers or strings

    def take(self, indices: np.ndarray) -> Batch:
        """Return the rows at `indices`. The result has no `lines`."""
        return Batch(**{name: array[indices] for name, array in self._get_arrays().items()})

    def _get_arrays(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), np.ndarray)}


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate `batches`, which have the same arrays, so that they make one spill instead of many."""
    arrays = [batch._get_arrays() for batch in batches]
    merged: dict[str, Any] = {
        name: np.concatenate([batch_arrays[name] for batch_arrays in arrays]) for name in arrays[0]
    }
    return Batch(**merged)


class LineMap(NamedTuple):
    """The mapping from a batch's rows to the lines of text that were parsed."""

    line_count: int
    skipped: np.ndarray  # The zero-based indices of blank lines and comments.

    def get_line_index(self, row_index: int) -> int:
        """Return the index of the line that contains the row at `row_index`. Both are zero-based."""
        rows_before = self.skipped - np.arange(len(self.skipped))
        return row_index + int(np.searchsorted(rows_before, row_index, side="right"))


@runtime_checkable
class InputChunk(Protocol):
    """A partition of a file, which one task reads in batches of bounded size."""

    def read(self) -> Iterator[Batch]:
        """Yield the chunk's points in file order."""


class ReadWindow(NamedTuple):
    """The region of an input to read: every point in `box`."""

    box: Box

    def intersects(self, node_box: Box) -> bool:
        """Return whether `node_box`, the extent of an octree node, intersects the window."""
        return bool(self.box.intersects(np.array([node_box]))[0])


@dataclass(frozen=True)
class Source:
    """One input, divided into `chunks`.

    Each chunk is an `InputChunk`, an array, a `Batch`, or a Dask delayed object that returns one of those.
    """

    name: str
    chunks: Sequence[Any]
    reference: Reference = field(default_factory=Reference)
    path: Location | None = None
    grid: Grid | None = None
    weight_role: str | None = None  # "weight" or "sigma", if a column gives the points' weights.
    first_line: int = 1
    row_count: int = 0  # An estimate that needs no read of the points, or 0 if unknown.
    extent: tuple[float, float, float, float] | None = None  # As stated by a header.
    has_classes: bool = False
    has_line_ids: bool = False
    has_track_order: bool = False  # Whether a table without line IDs lists its points along tracks.
    has_legacy_classes: bool = False  # Whether the classes follow the table of LAS point formats 0 to 5.
    is_cloud: bool = False  # True for a scan (LAS, PLY), which may contain vegetation and buildings.
    companions: Sequence[Location] = ()  # Other files that are read, such as a shapefile's .dbf.
    # Returns the chunks that may intersect a window. It is None if the source cannot be cropped.
    select_chunks: Callable[[ReadWindow], Sequence[InputChunk]] | None = None
    is_octree: bool = False  # Whether `select_chunks` uses a spatial index, and not only a header's extent.
    faces: np.ndarray | None = None  # (m, 3, 3): the triangles of a design, which its points sample.
    window: ReadWindow | None = None  # The window that the source was cropped to, in its own CRS.

    @property
    def files(self) -> list[Location]:
        """The files that are read. A member of an archive is represented by the archive."""
        return [getattr(path, "archive", path) for path in (self.path, *self.companions) if path]

    def get_version(self) -> list[Any] | None:
        """Return a value that changes whenever the points may have, or None for a collection in memory."""
        if self.path is None:
            return None
        files = [entry for path in (self.path, *self.companions) for entry in get_version(path)]
        return [*files, ("window", *self.window.box)] if self.window else files

    @property
    def is_lazy(self) -> bool:
        """Whether the chunks are Dask delayed objects. A source's chunks all have the same type."""
        return any(hasattr(chunk, "__dask_graph__") for chunk in self.chunks[:1])


def read_batches(chunk: InputChunk | Batch | np.ndarray) -> Iterator[Batch]:
    """Return an iterator over the batches of `chunk`, which may be an array of shape (N, 3)."""
    if isinstance(chunk, np.ndarray | Batch):
        return iter([chunk if isinstance(chunk, Batch) else Batch(to_float64(chunk))])
    return chunk.read()


def read_coordinates(chunks: Iterable[Any]) -> Iterator[np.ndarray]:
    """Yield the points of `chunks` in order, as arrays of shape (N, 3), reading in the calling thread.

    The coordinates are not converted. Values that cannot be parsed are NaN.
    """
    for chunk in chunks:
        for batch in read_batches(chunk.compute() if hasattr(chunk, "compute") else chunk):
            yield batch.points


class UnreadableFileError(TerrafitError):
    """A file is damaged, or does not have the format that its reader expects."""


@contextmanager
def translate_read_errors(path: Location, format_name: str, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise any of `error_types` as an `UnreadableFileError` that names `path` and `format_name`."""
    error_types = (*error_types, RecursionError)  # Parsers raise it for deeply nested input.
    try:
        yield
    except TerrafitError, PermissionError, ConnectionError:
        raise
    except error_types as error:
        if path.suffix.lower() in (".dwg", ".ttm"):
            raise TerrafitError(
                f"{path} is in a proprietary CAD format, which terrafit does not read. Export it as DXF, or "
                "a surface as LandXML."
            ) from None
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UnreadableFileError(
            f"{path} is truncated, damaged or not a {format_name} file ({cause}). Copy or export it again."
        ) from None


def to_float64(values: np.ndarray) -> np.ndarray:
    """Return `values` as a writeable, C-contiguous float64 array, with NaN for masked values."""
    if hasattr(values, "mask"):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    return np.require(values, np.float64, ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE", "ENSUREARRAY"])


def validate_point_array(
    name: str, shape: tuple[int, ...], dtype: np.dtype, column_counts: Sequence[int] = (3,)
) -> None:
    """Raise unless `dtype` is numeric and `shape` is (N, k), with k in `column_counts`.

    `name` identifies the array in the message.
    """
    if len(shape) != 2 or shape[1] not in column_counts or dtype.kind not in "iuf":
        raise TerrafitError(
            f"Cannot read points from {name}: it has shape {shape} and type {dtype}. "
            "Give numbers in shape (N, 3), with one row of x, y and z for each point."
        )
