"""Dividing the plane into tiles with halos.

Coordinates are in any one unit. Where they index an array, cell (column, row) is the unit square whose least
corner is x = column, y = row, whichever way the rows run on the map.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.cells import group_by_cell

# The side of the square that is processed at one time, in cells or in point spacings. It holds about a
# million values, which bounds a task's memory and outweighs its overhead.
BLOCK_SIDE = 1024

type TilePosition = tuple[int, int]  # (column, row) in a TileGrid
type WindowFunction = Callable[[Window], Sequence[np.ndarray]]


class Window(NamedTuple):
    """A half-open rectangle of cells. Stores keep the four fields in this order, which is that of `Box`."""

    column_start: int
    row_start: int
    column_stop: int
    row_stop: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> Window:
        """Return the cells of an array whose last two axes are rows and columns."""
        return cls(0, 0, shape[-1], shape[-2])

    @classmethod
    def from_ranges(cls, rows: range, columns: range) -> Window:
        """Return the cells in both `rows` and `columns`, which have a step of 1."""
        return cls(columns.start, rows.start, columns.stop, rows.stop)

    @classmethod
    def from_box(cls, box: Iterable[float]) -> Window:
        """Return the cells that contain any point of `box`, which is (min x, min y, max x, max y)."""
        min_column, min_row, max_column, max_row = map(math.floor, box)
        return cls(min_column, min_row, max_column + 1, max_row + 1)

    @property
    def rows(self) -> range:
        """The range of row indices."""
        return range(self.row_start, self.row_stop)

    @property
    def columns(self) -> range:
        """The range of column indices."""
        return range(self.column_start, self.column_stop)

    @property
    def ranges(self) -> tuple[range, range]:
        """The ranges of row and column indices."""
        return self.rows, self.columns

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.rows), len(self.columns)

    @property
    def is_empty(self) -> bool:
        """Whether the window has no cells."""
        return not (self.rows and self.columns)

    def to_box(self, cells_per_unit: float = 1.0) -> Box:
        """Return the window's extent in a unit of length that is `cells_per_unit` cells long."""
        return Box(*(edge / float(cells_per_unit) for edge in self))

    def buffer(self, width: int) -> Window:
        """Return the window with `width` more cells on each side."""
        return self.pad(width, width)

    def pad(self, before: int, after: int) -> Window:
        """Return the window with more rows and columns `before` and `after` it, or fewer if negative."""
        column_start, row_start, column_stop, row_stop = self
        return Window(column_start - before, row_start - before, column_stop + after, row_stop + after)

    def translate(self, columns: int, rows: int) -> Window:
        """Return the window moved by these numbers of `columns` and `rows`."""
        column_start, row_start, column_stop, row_stop = self
        return Window(column_start + columns, row_start + rows, column_stop + columns, row_stop + rows)

    def intersection(self, other: Window) -> Window:
        """Return the cells that are also in `other`. If there are none, the result `is_empty`."""
        column, row = max(self.column_start, other.column_start), max(self.row_start, other.row_start)
        column_stop, row_stop = min(self.column_stop, other.column_stop), min(self.row_stop, other.row_stop)
        return Window(column, row, max(column_stop, column), max(row_stop, row))

    def get_offset(self, outer: Window) -> tuple[int, int]:
        """Return the (row, column) of this window's first cell in an array that covers `outer`."""
        return self.row_start - outer.row_start, self.column_start - outer.column_start

    def get_slices(self, outer: Window) -> tuple[slice, slice]:
        """Return the rows and columns of this window in an array that covers `outer`, which contains it."""
        (row, column), (row_count, column_count) = self.get_offset(outer), self.shape
        return slice(row, row + row_count), slice(column, column + column_count)


@dataclass(frozen=True)
class TileGrid:
    """Equal half-open tiles that partition the plane. Each is processed together with a halo around it.

    Methods that take or return a `Window` need whole numbers for `size`, `halo`, `origin` and `height`.
    """

    size: float  # a tile's width
    halo: float = 0
    origin: tuple[float, float] = (0, 0)  # the least x and y of tile (0, 0)
    bounds: Window | None = None  # clips every window. A point outside belongs to the nearest tile inside.
    height: float | None = None  # a tile's height, if it differs from `size`

    def get_box(self, tile: TilePosition) -> Box:
        """Return the extent of `tile`, without its halo."""
        (column, row), (x, y), width, height = tile, self.origin, self.size, self.height or self.size
        return Box(x + column * width, y + row * height, x + (column + 1) * width, y + (row + 1) * height)

    def get_halo_box(self, tile: TilePosition) -> Box:
        """Return the extent of `tile` with its halo."""
        return self.get_box(tile).buffer(self.halo)

    def get_window(self, tile: TilePosition) -> Window:
        """Return the cells of `tile` that lie within `bounds`."""
        return self._clip_window(Window(*map(int, self.get_box(tile))))

    def add_halo(self, window: Window) -> Window:
        """Return `window` with the halo around it, as far as that lies within `bounds`."""
        return self._clip_window(window.buffer(int(self.halo)))

    def locate_points(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tile column at each finite `x` and the tile row at each finite `y`, as int64."""
        if bounds := self.bounds:
            x = np.clip(x, bounds.column_start, bounds.column_stop - 1)
            y = np.clip(y, bounds.row_start, bounds.row_stop - 1)
        columns, rows = (x - self.origin[0]) / self.size, (y - self.origin[1]) / (self.height or self.size)
        return np.floor(columns, out=columns).astype(np.int64), np.floor(rows, out=rows).astype(np.int64)

    def group_points(self, x: np.ndarray, y: np.ndarray) -> Iterator[tuple[TilePosition, np.ndarray]]:
        """Yield each tile that contains points, and their ascending indices. `x` and `y` have shape (n,)."""
        columns, rows = self.locate_points(x, y)
        for indices in group_by_cell(columns, rows):
            yield (int(columns[indices[0]]), int(rows[indices[0]])), indices

    def group_points_with_halo(
        self, x: np.ndarray, y: np.ndarray
    ) -> Iterator[tuple[TilePosition, np.ndarray]]:
        """Yield each tile whose halo box contains points, and their indices in `x` and `y`, of shape (n,)."""
        first, last = (np.array(self.locate_points(x + step, y + step)) for step in (-self.halo, self.halo))
        span = int((last - first).max(initial=0)) + 1
        candidates = first[..., None] + np.indices((span, span)).reshape(2, 1, -1)
        indices, choices = np.nonzero((candidates <= last[..., None]).all(axis=0))
        columns, rows = candidates[:, indices, choices]
        for group in group_by_cell(columns, rows):
            yield (int(columns[group[0]]), int(rows[group[0]])), indices[group]

    def find_tiles(self, box: Iterable[float]) -> list[TilePosition]:
        """Return, row by row, the tiles that contain any point of `box`. Halos do not count."""
        min_x, min_y, max_x, max_y = box
        columns, rows = self.locate_points(np.array([min_x, max_x]), np.array([min_y, max_y]))
        return _list_tiles(*columns.tolist(), *rows.tolist())

    def find_tiles_near(self, boxes: np.ndarray, distance: float = 0.0) -> set[TilePosition]:
        """Return the tiles within `distance`, along x and y, of any of `boxes`. Halos do not count.

        `boxes` has shape (n, 4 or more), and rows that start with (min x, min y, max x, max y).
        """
        corners = boxes[:, :4] + np.array([-1, -1, 1, 1]) * distance
        spans = np.hstack(self.locate_points(corners[:, ::2], corners[:, 1::2]))
        # Consecutive boxes usually have the same span, and np.unique is slow on rows.
        spans = np.concatenate([spans[:1], spans[1:][(spans[1:] != spans[:-1]).any(axis=1)]])
        return {tile for span in set(map(tuple, spans.tolist())) for tile in _list_tiles(*span)}

    def find_fullest_tiles(self, x: np.ndarray, y: np.ndarray, count: int) -> list[TilePosition]:
        """Return up to `count` tiles by descending number of points, and then by column and row."""
        groups = sorted(self.group_points(x, y), key=lambda group: (-len(group[1]), group[0]))
        return [tile for tile, _ in groups[:count]]

    def split_window(self, window: Window) -> list[Window]:
        """Return, row by row, the part of `window` in each tile that it intersects."""
        if (window := self._clip_window(window)).is_empty:
            return []
        return [self.get_window(tile).intersection(window) for tile in self.find_tiles(window.pad(0, -1))]

    def map_overlap(
        self,
        function: WindowFunction,
        window: Window,
        mapper: Callable[[WindowFunction, list[Window]], Iterable[Sequence[np.ndarray]]] = map,
    ) -> list[np.ndarray]:
        """Compute arrays over `window` one tile at a time, and return them with the halos trimmed off.

        `function` takes a tile's part of `window` with its halo, and returns arrays whose last two axes
        cover that. The result is independent of the tiling if no cell depends on one further than `halo`.
        `mapper` has the signature of `map`, and may run the calls in parallel.
        `window` is not empty, and lies within `bounds`.
        """
        cores, outputs = self.split_window(window), list[np.ndarray]()
        outers = [self.add_halo(core) for core in cores]
        for core, outer, arrays in zip(cores, outers, mapper(function, outers), strict=True):
            outputs = outputs or [np.empty(array.shape[:-2] + window.shape, array.dtype) for array in arrays]
            for output, array in zip(outputs, arrays, strict=True):
                output[..., *core.get_slices(window)] = array[..., *core.get_slices(outer)]
        return outputs

    def _clip_window(self, window: Window) -> Window:
        return window.intersection(self.bounds) if self.bounds else window


def _list_tiles(min_column: int, max_column: int, min_row: int, max_row: int) -> list[TilePosition]:
    rows, columns = range(min_row, max_row + 1), range(min_column, max_column + 1)
    return [(column, row) for row, column in product(rows, columns)]
