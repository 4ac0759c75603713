"""Counts of points in square cells, whose side doubles until there are few enough of them.

A cell's side is a power of two in map units, and its corner is a multiple of that. The cells of any two sets
of points therefore nest, and their counts merge exactly, whatever the order, chunks or surveys.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import X, Y
from pipeline.spatial.point_arrays import allocate_zeros
from terrafit_support.jit import exact_kernel

# A table has a cell for about this many points, so that its counts are significant. Its limit on cells is
# clipped to this range. The largest table takes a few hundredths of a second to analyse.
POINTS_PER_CELL, MIN_CELL_LIMIT, MAX_CELL_LIMIT = 16, 4096, 32_768
# Columns and rows must fit in 31 bits each, with room for a margin.
MAX_CELLS_PER_AXIS = 2**29

# The columns of the hash table. COUNT also follows x and y in `CellCounts.cells`.
_COLUMN, _ROW, COUNT, _POINT_X, _POINT_Y, _RANK = range(6)


class CellCounts(NamedTuple):
    """The cells that hold points, by row and then by column."""

    side: float
    cells: np.ndarray  # rows of (x, y, count), where x and y are those of one of the cell's points

    @classmethod
    def from_points(cls, points: np.ndarray, min_side: float, max_cells: int) -> CellCounts:
        """Count `points` in the finest cells, of at least `min_side`, that give at most `max_cells` rows."""
        return _count_in_cells(points, min_side, max_cells, has_counts=False)

    @classmethod
    def merge(cls, tables: Sequence[CellCounts], max_cells: int) -> CellCounts:
        """Return the sum of `tables`, coarsened to at most `max_cells` rows."""
        cells = np.concatenate([table.cells for table in tables])
        return _count_in_cells(cells, max(table.side for table in tables), max_cells, has_counts=True)


def compute_max_cells(point_count: float) -> int:
    """Return the maximum number of cells in a table of `point_count` points."""
    return int(np.clip(point_count // POINTS_PER_CELL, MIN_CELL_LIMIT, MAX_CELL_LIMIT))


def _count_in_cells(rows: np.ndarray, min_side: float, max_cells: int, *, has_counts: bool) -> CellCounts:
    side = 2.0 ** math.ceil(math.log2(max(min_side, Box.from_points(rows).longer_side / MAX_CELLS_PER_AXIS)))
    slot_count = 1 << (2 * min(max_cells, len(rows))).bit_length()
    while not _add_to_table(rows, has_counts, 1 / side, max_cells, table := allocate_zeros((slot_count, 6))):
        side *= 2
    occupied = table[table[:, COUNT] > 0]
    return CellCounts(
        side, occupied[np.lexsort(occupied[:, :COUNT].T)].take([_POINT_X, _POINT_Y, COUNT], axis=1)
    )


@exact_kernel
def _add_to_table(
    rows: np.ndarray,
    has_counts: bool,  # noqa: FBT001 (Numba has no keyword-only parameters)
    inverse_side: float,
    max_cells: int,
    table: np.ndarray,
) -> bool:
    """Count `rows` into a hash `table` of (column, row, count, x, y, rank).

    Return False once over `max_cells` are used. A cell keeps its point of highest rank, which is a hash of
    its position and so does not depend on their order.
    """
    cell_count, mask = 0, len(table) - 1
    for p in range(len(rows)):
        x, y = rows[p, X], rows[p, Y]
        column, row = np.floor(x * inverse_side), np.floor(y * inverse_side)
        slot = (np.int64(column) * 73_856_093 + np.int64(row) * 19_349_663) >> 4 & mask
        while table[slot, COUNT] > 0 and (table[slot, _COLUMN] != column or table[slot, _ROW] != row):
            slot = (slot + 1) & mask
        position_hash = x * 1234.5678 + y * 8765.4321
        rank = 1 + position_hash - np.floor(position_hash)
        if (rank, x, y) > (table[slot, _RANK], table[slot, _POINT_X], table[slot, _POINT_Y]):
            cell_count += table[slot, COUNT] == 0
            if cell_count > max_cells:
                return False
            for k, value in enumerate((column, row, table[slot, COUNT], x, y, rank)):
                table[slot, k] = value
        table[slot, COUNT] += rows[p, COUNT] if has_counts else 1.0
    return True
