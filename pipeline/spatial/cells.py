"""Summing and grouping points by the cells of a regular grid."""

import numpy as np

from pipeline.spatial.columns import WEIGHT, XYZ, X, Y
from terrafit_support.jit import exact_kernel

# Up to this many possible cells are grouped by a counting sort, and more by a comparison sort. The limit is a
# heuristic, which keeps the table of counts to 8 MB.
MAX_COUNTING_SORT_CELLS = 1 << 20


@exact_kernel
def add_to_cell_sums(points: np.ndarray, west: float, south: float, side: float, sums: np.ndarray) -> None:
    """Add `points`, rows of (x, y, z, weight), to `sums`[row, column] = (Σwx, Σwy, Σwz, Σw).

    The grid's corner is (`west`, `south`), and `side` is a cell's width. Points outside it are ignored.
    """
    inverse = 1 / side
    for p in range(len(points)):
        column, row = np.floor((points[p, X] - west) * inverse), np.floor((points[p, Y] - south) * inverse)
        if 0 <= row < sums.shape[0] and 0 <= column < sums.shape[1]:
            i, j, weight = np.uint32(row), np.uint32(column), points[p, WEIGHT]
            for axis in range(3):
                sums[i, j, axis] += weight * points[p, axis]
            sums[i, j, WEIGHT] += weight


def compute_cell_means(sums: np.ndarray) -> np.ndarray:
    """Return (mean x, mean y, mean z, total weight) for each occupied cell of `sums`."""
    means: np.ndarray = sums[sums[..., WEIGHT] > 0]
    means[:, XYZ] /= means[:, WEIGHT:]
    return means


def group_by_cell(columns: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the points in each occupied cell, given their integer `columns` and `rows`."""
    if not len(rows):
        return []
    west, south = columns.min(), rows.min()
    width = int(columns.max() - west) + 1
    if (count := width * (int(rows.max() - south) + 1)) <= MAX_COUNTING_SORT_CELLS:
        keys = (rows - south) * width + (columns - west)
    else:
        cells, keys = np.unique(columns + 1j * rows, return_inverse=True)
        count = len(cells)
    order, starts = group_by_key(keys, count)
    return [order[starts[key] : starts[key + 1]] for key in np.flatnonzero(np.diff(starts))]


@exact_kernel
def group_by_key(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Counting-sort `keys`, which are in range(`count`). Return the order, and each key's start in it."""
    starts = np.zeros(count + 2, np.int64)
    for key in keys:
        starts[key + 2] += 1
    for key in range(count):
        starts[key + 2] += starts[key + 1]
    order = np.empty(len(keys), np.int64)
    for row, key in enumerate(keys):
        order[starts[key + 1]] = row
        starts[key + 1] += 1
    return order, starts[:-1]
