"""A quadtree of Morton keys, which measures local point spacing, and regions made of its cells.

A key interleaves the bits of a column and a row, so the points of any cell are a run among sorted keys.
A cell of level k is 2^k times as wide as one of level 0. A point's level is that of its smallest full cell.
"""

import math
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY
from pipeline.spatial.footprint import Footprint

# A full cell holds this many distinct keys, so its count has a relative standard deviation of 1/8. It is a
# power of two.
FULL_CELL_COUNT = 64
# The side of a cell of level 0, in typical point spacings. Cells of level -1 are then full at over three
# times the typical density, which the overlap of two flight lines does not reach.
CELL_SPACINGS = 9
FINEST_LEVEL, COARSEST_LEVEL = -10, 21  # This range needs 31 bits for each axis.
_AXIS_BITS = np.iinfo(np.int64).bits // 2
_ROW_STRIDE = 1 << _AXIS_BITS  # A cell's id is row * _ROW_STRIDE + column.
# Interleaving halves the runs of a coordinate's bits at each step. Each mask keeps every second run.
_RUN_LENGTHS = [_AXIS_BITS >> step for step in range(_AXIS_BITS.bit_length())]
_MASKS = [np.iinfo(np.uint64).max // (2**length + 1) for length in _RUN_LENGTHS]


class Quadtree(NamedTuple):
    """The cells of all levels, in map units."""

    west: float
    south: float
    finest_side: float

    @classmethod
    def from_origin(cls, origin: tuple[float, float], point_spacing: float) -> Quadtree:
        """Return the tree for `point_spacing` around `origin`, both in map units.

        `origin` lies a third of the way across its cell at every level, so that no edge is always near it.
        """
        side = CELL_SPACINGS * point_spacing * 2.0**FINEST_LEVEL
        offset = side * 2.0 ** (COARSEST_LEVEL - FINEST_LEVEL) / 3
        return cls(origin[0] - offset, origin[1] - offset, side)

    def get_cell_size(self, level: int) -> float:
        """Return the side of a cell of `level`, in map units."""
        return self.finest_side * 2.0 ** (level - FINEST_LEVEL)

    def compute_keys(self, points: np.ndarray) -> np.ndarray:
        """Return the Morton key of each of `points`, omitting those outside the tree."""
        cells = np.floor((points[:, XY] - self[:2]) / self.finest_side)
        inside = ((cells >= 0) & (cells < 2 ** (COARSEST_LEVEL - FINEST_LEVEL))).all(axis=1)
        bits = cells.compress(inside, axis=0).astype(np.int64)
        for shift, mask in zip(_RUN_LENGTHS[1:], _MASKS[1:], strict=True):
            bits = (bits | bits << shift) & mask
        keys: np.ndarray = bits[:, 0] | bits[:, 1] << 1
        return keys

    def compute_centres(self, cells: np.ndarray, level: int = FINEST_LEVEL) -> np.ndarray:
        """Return the (x, y) of `cells` of `level`, of shape (n, 2). A key is a cell of the finest level."""
        bits = np.column_stack([cells, cells >> 1]) & _MASKS[-1]
        for shift, mask in zip(_RUN_LENGTHS[:0:-1], _MASKS[-2::-1], strict=True):
            bits = (bits | bits >> shift) & mask
        centres: np.ndarray = (bits + 0.5) * self.get_cell_size(level) + self[:2]
        return centres

    def get_cell_box(self, cell: int, level: int) -> Box:
        """Return the extent of `cell` of `level`, in map units."""
        return Box.from_points(self.compute_centres(np.array([cell]), level)).buffer(
            self.get_cell_size(level) / 2
        )


def keys_to_cells(keys: np.ndarray, level: int) -> np.ndarray:
    """Return the cell of `level` that contains each of `keys`."""
    cells: np.ndarray = keys >> 2 * (level - FINEST_LEVEL)
    return cells


def compute_point_levels(keys: np.ndarray) -> np.ndarray:
    """Return the level of each of `keys`, which are sorted and distinct."""
    levels = np.full(len(keys), COARSEST_LEVEL, np.int8)
    if len(keys) < FULL_CELL_COUNT:
        return levels
    # The highest bit in which its ends differ gives the smallest cell that holds a run of FULL_CELL_COUNT
    # keys.
    levels[: 1 - FULL_CELL_COUNT] = (
        np.frexp(keys[FULL_CELL_COUNT - 1 :] ^ keys[: 1 - FULL_CELL_COUNT])[1] + 1
    ) // 2 + FINEST_LEVEL
    # Each key takes the minimum level of the runs that contain it.
    for step in 2 ** np.arange(FULL_CELL_COUNT.bit_length() - 1):
        levels[step:] = np.minimum(levels[step:], levels[:-step])
    return levels


class Region(NamedTuple):
    """The cells that a zone covers. Coordinates are in map units from the frame's origin."""

    west: float  # The edge of column zero, which lies far to the west of every cell.
    south: float
    side: float
    cells: np.ndarray  # sorted ids
    counts: np.ndarray  # The number of points in each cell.

    @classmethod
    def from_full_cells(
        cls, corner: np.ndarray, side: float, centres: np.ndarray, counts: np.ndarray, min_count: int
    ) -> Region:
        """Return the cells whose `counts` reach `min_count`, and their neighbours, which cover a ragged edge.

        The grid starts at `corner`, with cells of `side`. `centres` has rows of (x, y) for the occupied
        cells. A repeated cell takes its largest count.
        """
        empty = cls(float(corner[0]), float(corner[1]), side, np.empty(0, np.int64), np.empty(0))
        cell_ids, steps = (
            empty._compute_cell_ids(*centres.T),
            np.add.outer([-_ROW_STRIDE, 0, _ROW_STRIDE], [-1, 0, 1]).ravel(),
        )
        cells = np.unique(np.add.outer(cell_ids[counts >= min_count], steps))
        region = empty._replace(cells=cells, counts=np.zeros(len(cells)))
        indices = region.find_cells(*centres.T)
        np.maximum.at(region.counts, indices[indices >= 0], counts[indices >= 0])
        return region

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Region:
        """Return the region that `to_rows` encoded as `rows`."""
        column_indices, row_indices, counts = rows[1:].T
        west, south, side = rows[0].tolist()
        return cls(
            west,
            south,
            side,
            row_indices.astype(np.int64) * _ROW_STRIDE + column_indices.astype(np.int64),
            counts,
        )

    def to_rows(self) -> np.ndarray:
        """Return (west, south, side), followed by a row of (column, row, count) for each cell."""
        return np.vstack(
            [self[:3], np.column_stack([self.cells % _ROW_STRIDE, self.cells // _ROW_STRIDE, self.counts])]
        )

    @property
    def boxes(self) -> np.ndarray:
        """Rows of (west, south, east, north) for the cells."""
        corners = (
            np.column_stack([self.cells % _ROW_STRIDE, self.cells // _ROW_STRIDE]) * self.side + self[:2]
        )
        return np.hstack([corners, corners + self.side])

    def clip(self, box: Box) -> Region:
        """Return the cells that intersect `box`."""
        first, last = np.searchsorted(
            self.cells, self._compute_cell_ids(*np.reshape(box, (2, 2)).T) + np.arange(2)
        )
        candidates = self._replace(cells=self.cells[first:last], counts=self.counts[first:last])
        mask = box.intersects(candidates.boxes)
        return self._replace(cells=candidates.cells[mask], counts=candidates.counts[mask])

    def find_cells(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the index in `cells` of the cell at each (`x`, `y`), or -1."""
        if not len(self.cells):
            return np.full(len(x), -1)
        cell_ids = self._compute_cell_ids(x, y)
        indices = np.minimum(np.searchsorted(self.cells, cell_ids), len(self.cells) - 1)
        return np.where(self.cells[indices] == cell_ids, indices, -1)

    def close_gaps(self, box: Box, radius: float) -> Region:
        """Return the cells that intersect `box`, after a morphological closing with a disc of `radius`."""
        cell_radius = math.ceil(radius / self.side)
        nearby_region = self.clip(box.buffer(2 * (cell_radius + 1) * self.side))
        if not len(nearby_region.cells):
            return nearby_region
        rows, columns = np.array(divmod(nearby_region.cells, _ROW_STRIDE), float)
        window, _, mask = Footprint.from_points(np.column_stack([columns, rows]), 1.0, gap_radius=cell_radius)
        cells = (np.argwhere(mask) + np.array([window.row_start, window.column_start])) @ (_ROW_STRIDE, 1)
        return self._replace(cells=cells, counts=np.zeros(len(cells))).clip(box)

    def _compute_cell_ids(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        column, row = (
            np.clip((values - start) / self.side, 0, _ROW_STRIDE // 2 - 1).astype(np.int64)
            for values, start in ((x, self.west), (y, self.south))
        )
        cell_ids: np.ndarray = row * _ROW_STRIDE + column
        return cell_ids
