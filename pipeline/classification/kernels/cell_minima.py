"""Cell minima: the lowest point of each cell that is not an obvious low outlier."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from terrafit_support.jit import exact_kernel

# Each cell keeps its `LOWEST_POINT_COUNT` lowest points. Up to three are skipped if they lie
# `MIN_OUTLIER_DEPTH` below a layer of `LAYER_POINT_COUNT` points, since in a dense cloud nearly every cell
# can contain a low outlier. All are heuristics.
LOWEST_POINT_COUNT, LAYER_POINT_COUNT, MAX_LAYER_THICKNESS, MIN_OUTLIER_DEPTH = 8, 5, 0.15, 0.5


class CellMinima(NamedTuple):
    """The minima of a window's n occupied cells, in row-major order."""

    indices: np.ndarray  # (rows, columns), int32: each cell's index in the arrays below, or -1.
    points: np.ndarray  # (n, 3), float32.
    max_heights: np.ndarray  # (n,): the z of each cell's highest point.
    counts: np.ndarray  # (n,): the number of points in each cell.
    is_supplied: np.ndarray  # (n,): whether the input classified the minimum as ground.

    def to_raster(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Return `values`, of shape (n,), as a float32 raster with `fill_value` in empty cells."""
        raster: np.ndarray = np.append(values, fill_value).astype(np.float32)[self.indices]
        return raster

    def sample_raster(self, raster: np.ndarray) -> np.ndarray:
        """Return the values of `raster` in the occupied cells, with shape (n,)."""
        values: np.ndarray = raster[self.indices >= 0]
        return values

    def crop_window(self, rows: slice, columns: slice) -> tuple[CellMinima, np.ndarray]:
        """Return the minima in `rows` and `columns`, relative to their corner, and their old indices."""
        window = self.indices[rows, columns]
        selected = window[window >= 0]
        points = self.points[selected] - np.array([columns.start, rows.start, 0], np.float32)
        return CellMinima(
            _index_cells(window >= 0), points, *(values[selected] for values in self[2:])
        ), selected


class CellMinimaAccumulator:
    """An order-independent accumulator of the minima in a window of `rows` by `columns` cells."""

    def __init__(self, rows: int, columns: int) -> None:
        self._lowest = np.empty((rows, columns, LOWEST_POINT_COUNT, 3), np.float32)
        self._supplied = np.empty((rows, columns, 1, 3), np.float32)
        self._counts, self._supplied_counts = np.zeros((2, rows, columns), np.int32)
        self._max_heights = np.full((rows, columns), -np.inf, np.float32)

    def add_points(self, points: np.ndarray, *, is_ground: bool = False) -> None:
        """Add float32 `points` (n, 3), if they are in the window. `is_ground` marks supplied ground."""
        update_lowest_points(points, self._lowest, self._counts, self._max_heights)
        if is_ground:
            update_lowest_points(points, self._supplied, self._supplied_counts, self._max_heights)

    def compute_minima(self, *, ignore_classes: bool = False) -> CellMinima:
        """Return the minima. Supplied ground supersedes lower points in its cell, unless `ignore_classes`."""
        occupied, has_ground = self._counts > 0, (self._supplied_counts > 0) & (not ignore_classes)
        points, is_supplied = _select_minima(self._lowest, self._counts), has_ground[occupied]
        points[is_supplied] = self._supplied[has_ground, 0]
        return CellMinima(
            _index_cells(occupied), points, self._max_heights[occupied], self._counts[occupied], is_supplied
        )


def _index_cells(is_occupied: np.ndarray) -> np.ndarray:
    indices = np.full(is_occupied.shape, -1, np.int32)
    indices[is_occupied] = np.arange(np.count_nonzero(is_occupied))
    return indices


@exact_kernel
def update_lowest_points(
    points: np.ndarray, lowest: np.ndarray, counts: np.ndarray, max_heights: np.ndarray
) -> None:
    """Insert `points` (n, 3) into `lowest` (rows, columns, k, 3), which has each cell's k lowest points.

    The rasters `counts` and `max_heights` are also updated. The insertion sort is by z, and then by x and y
    so that ties do not depend on the input order.
    """
    capacity = lowest.shape[2]
    for p in range(len(points)):
        x, y, z = points[p, X], points[p, Y], points[p, Z]
        if not (0 <= y < counts.shape[0] and 0 <= x < counts.shape[1]):
            continue
        i, j = np.uint32(y), np.uint32(x)
        slot = min(counts[i, j], capacity)
        counts[i, j] += 1
        max_heights[i, j] = max(max_heights[i, j], z)
        while slot > 0:
            u, v, w = lowest[i, j, slot - 1, X], lowest[i, j, slot - 1, Y], lowest[i, j, slot - 1, Z]
            if z > w or (z == w and (x > u or (x == u and y >= v))):
                break
            if slot < capacity:
                lowest[i, j, slot, X], lowest[i, j, slot, Y], lowest[i, j, slot, Z] = u, v, w
            slot -= 1
        if slot < capacity:
            lowest[i, j, slot, X], lowest[i, j, slot, Y], lowest[i, j, slot, Z] = x, y, z


@exact_kernel
def _select_minima(lowest: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the lowest point of each occupied cell, skipping low outliers."""
    minima, count = np.empty((counts.size, 3), np.float32), 0
    for i in range(counts.shape[0]):
        for j in range(counts.shape[1]):
            if counts[i, j]:
                first = 0
                for k in range(1, min(counts[i, j], LOWEST_POINT_COUNT) - LAYER_POINT_COUNT + 1):
                    z = lowest[i, j, k, Z]
                    if (
                        z - lowest[i, j, k - 1, Z] > MIN_OUTLIER_DEPTH
                        and lowest[i, j, k + LAYER_POINT_COUNT - 1, Z] - z < MAX_LAYER_THICKNESS
                    ):
                        first = k
                for axis in range(3):
                    minima[count, axis] = lowest[i, j, first, axis]
                count += 1
    return minima[:count]
