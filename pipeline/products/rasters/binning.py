"""Counts and extremes of the points in a block of a raster's cells."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.raster import SNAP_TOLERANCE
from terrafit_support.jit import exact_kernel


class Bins(NamedTuple):
    """A raster's corner, cell size and shape, and the first row and column of a block in it."""

    west: float
    north: float
    width: float
    height: float
    row_count: int
    column_count: int
    first_row: int
    first_column: int


@exact_kernel
def _locate_cell(x: float, y: float, bins: Bins) -> tuple[float, float]:
    """Return the (row, column) of `x` and `y` in the block.

    A point on an edge between cells goes east or south, and one on the raster's outer edge goes inside.
    """
    row_position, column_position = (
        (bins.north - y) / bins.height + SNAP_TOLERANCE,
        (x - bins.west) / bins.width + SNAP_TOLERANCE,
    )
    row = np.floor(row_position) - (0 <= row_position - bins.row_count <= 2 * SNAP_TOLERANCE)
    column = np.floor(column_position) - (0 <= column_position - bins.column_count <= 2 * SNAP_TOLERANCE)
    return row - bins.first_row, column - bins.first_column


@exact_kernel
def add_to_counts(points: np.ndarray, bins: Bins, counts: np.ndarray) -> None:
    """Add `points` (n, 2 or more) to the `counts` of the block `bins`, in place."""
    for point_index in range(len(points)):
        row, column = _locate_cell(points[point_index, X], points[point_index, Y], bins)
        if 0 <= row < counts.shape[0] and 0 <= column < counts.shape[1]:
            counts[np.uint32(row), np.uint32(column)] += 1


@exact_kernel
def add_to_extremes(points: np.ndarray, bins: Bins, minima: np.ndarray, maxima: np.ndarray) -> None:
    """Update the block's `minima` and `maxima`, which start as NaN, with `points` (n, 3) in `bins`."""
    for point_index in range(len(points)):
        row, column = _locate_cell(points[point_index, X], points[point_index, Y], bins)
        if 0 <= row < minima.shape[0] and 0 <= column < minima.shape[1]:
            i, j = np.uint32(row), np.uint32(column)
            minima[i, j], maxima[i, j] = (
                np.fmin(minima[i, j], points[point_index, Z]),
                np.fmax(maxima[i, j], points[point_index, Z]),
            )
