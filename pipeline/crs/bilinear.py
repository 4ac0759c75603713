"""Bilinear interpolation at scattered points: of a function that is slow to evaluate, or of a raster."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numba import int64
from numba.typed import Dict

from pipeline.spatial.columns import X, Y
from terrafit_support.jit import exact_kernel

# A cell's column and row are packed into one integer key, so the magnitude of each must be below this.
MAX_CELL_INDEX = 1 << 30
KEY, CELL_INDEX = range(2)  # The fields of a cache entry.
SOUTH_WEST, SOUTH_EAST, NORTH_WEST, NORTH_EAST = range(4)
# Cells along each side of a direct-mapped cache that avoids most dictionary lookups. It fits in a processor's
# L2 cache.
CACHE_SIDE = 256
# The x and y of a cell's nodes, in cells from its south-west corner. The first four are its corners, and the
# rest test the interpolation.
NODES = np.array([(0, 0), (1, 0), (0, 1), (1, 1), (0.5, 0), (0, 0.5), (1, 0.5), (0.5, 1), (0.5, 0.5)])
# The bilinear weights of the four corners at each test node.
CORNER_WEIGHTS = np.array([np.outer((1 - v, v), (1 - u, u)).ravel() for u, v in NODES[4:]])


def interpolate_function(
    function: Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]],
    points: np.ndarray,
    cell_size: float,
    absolute_tolerance: float = 0.0,
    relative_tolerance: float = 0.0,
) -> list[np.ndarray]:
    """Return each component (n,) of `function` at `points` (n, 2 or more), from the corners of their cells.

    `function` takes the x and y (m, 9) of the `NODES` of m cells of side `cell_size`. A cell's points get NaN
    if the error at a test node exceeds `absolute_tolerance` plus `relative_tolerance` times the largest range
    of a component in the cell. The cells are fixed, so a point's result does not depend on the other points.
    """
    points = np.ascontiguousarray(points, float)
    cell_indices, corners = _assign_cells(points, cell_size)
    values = np.array(function(*(corners[:, axis, None] + cell_size * NODES[:, axis] for axis in (X, Y))))
    values[~np.isfinite(values)] = np.nan
    errors = np.abs(values[..., 4:] - values[..., :4] @ CORNER_WEIGHTS.T).max(axis=(0, 2))
    is_smooth = errors <= absolute_tolerance + relative_tolerance * np.ptp(values, axis=2).max(axis=0)
    corner_values = np.where(is_smooth[:, None], values[..., :4], np.nan)
    return [_interpolate_cells(points, cell_size, cell_indices, component) for component in corner_values]


@exact_kernel
def _assign_cells(points: np.ndarray, cell_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Assign `points` (n, 2 or more) to square cells of side `cell_size`, on a grid through (0, 0).

    Return each point's index among the m occupied cells, or -1 if its position is not finite or out of range,
    and the cells' south-west corners, of shape (m, 2).
    """
    cell_indices, corners = np.full(len(points), -1, np.int32), np.empty((len(points), 2))
    index_by_key = Dict.empty(int64, int64)
    cache = np.full((CACHE_SIDE, CACHE_SIDE, 2), -1, np.int64)
    for n in range(len(points)):
        u, v = points[n, X] / cell_size, points[n, Y] / cell_size
        if not (abs(u) < MAX_CELL_INDEX and abs(v) < MAX_CELL_INDEX):
            continue
        column, row = math.floor(u), math.floor(v)
        # The multiplier is odd, so that columns differ in the low bits that the dictionary hashes.
        key = (column + MAX_CELL_INDEX) * (2 * MAX_CELL_INDEX + 40503) + row + MAX_CELL_INDEX
        cache_column, cache_row = column % CACHE_SIDE, row % CACHE_SIDE
        if cache[cache_column, cache_row, KEY] != key:
            if key not in index_by_key:
                corners[len(index_by_key), X], corners[len(index_by_key), Y] = (
                    column * cell_size,
                    row * cell_size,
                )
                index_by_key[key] = len(index_by_key)
            cache[cache_column, cache_row, KEY], cache[cache_column, cache_row, CELL_INDEX] = (
                key,
                index_by_key[key],
            )
        cell_indices[n] = cache[cache_column, cache_row, CELL_INDEX]
    return cell_indices, corners[: len(index_by_key)]


@exact_kernel
def _interpolate_cells(
    points: np.ndarray, cell_size: float, cell_indices: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Interpolate the corner `values` (m, 4) of cells of side `cell_size` at `points` (n, 2 or more).

    `cell_indices` (n,) comes from `_assign_cells`. The result has shape (n,), and is NaN where the index is
    -1.
    """
    result = np.full(len(points), np.nan)
    for n in range(len(points)):
        cell_index = cell_indices[n]
        if cell_index >= 0:
            u, v = points[n, X] / cell_size, points[n, Y] / cell_size
            u, v = u - math.floor(u), v - math.floor(v)
            south = values[cell_index, SOUTH_WEST] * (1 - u) + values[cell_index, SOUTH_EAST] * u
            north = values[cell_index, NORTH_WEST] * (1 - u) + values[cell_index, NORTH_EAST] * u
            result[n] = south * (1 - v) + north * v
    return result


@exact_kernel
def interpolate_raster(values: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Interpolate the raster `values` between cell centres, at fractional `columns` and `rows` (n,).

    Positions are in cells from the raster's outer corner. The outer half cell is extrapolated linearly.
    Beside a NaN cell, the weights of the valid neighbours are renormalized. A position in a NaN cell or
    outside the raster gives NaN.
    """
    height, width = values.shape
    result = np.full(len(rows), np.nan)
    for n in range(len(rows)):
        if not (0 <= rows[n] <= height and 0 <= columns[n] <= width):
            continue
        if np.isnan(values[min(int(rows[n]), height - 1), min(int(columns[n]), width - 1)]):
            continue
        top, left = max(min(int(rows[n] - 0.5), height - 2), 0), max(min(int(columns[n] - 0.5), width - 2), 0)
        v, u = rows[n] - 0.5 - top, columns[n] - 0.5 - left
        total = weight_sum = 0.0
        for row_offset in range(2):
            for column_offset in range(2):
                value = values[min(top + row_offset, height - 1), min(left + column_offset, width - 1)]
                if not np.isnan(value):
                    weight = (v if row_offset else 1 - v) * (u if column_offset else 1 - u)
                    total, weight_sum = total + weight * value, weight_sum + weight
        result[n] = total / weight_sum
    return result
