"""The features that predict a surface's error at a location: the gap in the data, and the roughness.

Lengths are in units of about one point spacing. Sums on square grids of nodes are restricted up a pyramid of
coarser grids, and means are interpolated back down, so a node with few points takes its value from a wider
area.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import X, Y, Z
from terrafit_support.jit import fast_kernel

COARSEST_STEP = 16  # The step of the coarsest grid; a heuristic.
# Points beyond this distance do not affect a location's features.
FEATURE_RADIUS = 4 * COARSEST_STEP
MAX_GAP = 2.0 * COARSEST_STEP
PRIOR_COUNT = 1.0  # The weight, in points, of the coarser grid's mean at each node.

HeightFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class ErrorFeatures(NamedTuple):
    """The predictors of the error at n locations."""

    gap: np.ndarray  # The approximate distance to data, from 1 to MAX_GAP.
    roughness: np.ndarray  # Mean squares relative to the typical ones, of shape (n, features).


class NeighbourhoodSums:
    """Gridded sums of the points in and around a box, and of a surface's misfit and curvature at them."""

    def __init__(self, box: Box, evaluate_heights: HeightFunction) -> None:
        west, south = (math.floor(edge / COARSEST_STEP) * COARSEST_STEP for edge in box[:2])
        east, north = ((math.floor(edge / COARSEST_STEP) + 1) * COARSEST_STEP for edge in box[2:])
        self.box, self._evaluate_heights = Box(west, south, east, north), evaluate_heights
        self._sums = np.zeros((north - south + 1, east - west + 1, 2))

    def add_points(self, points: np.ndarray, weight: float = 1.0) -> None:
        """Add `points`, rows of (x, y, z) within `box`, each with the given `weight`."""
        x, y = points[:, X].copy(), points[:, Y].copy()
        residuals = self._evaluate_heights(x, y) - points[:, Z]
        _accumulate_bilinear(x - self.box.west, y - self.box.south, residuals, weight, self._sums)

    def compute_squares(self) -> np.ndarray:
        """Return, on the second grid, the counts and the sums of squared misfit, curvature and slope."""
        counts, misfits = np.moveaxis(_restrict_sums(self._sums), -1, 0)
        rows, columns = np.indices(counts.shape).reshape(2, -1)
        heights = self._evaluate_heights(self.box.west + 2.0 * columns, self.box.south + 2.0 * rows)
        return _compute_squares(counts.copy(), misfits.copy(), heights.reshape(counts.shape))

    def compute_features(
        self, squares: np.ndarray, typical_squares: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> ErrorFeatures:
        """Return the features at `x` and `y`, of shape (n,), within `box`.

        `squares` is the result of `compute_squares`. Far from any point, the mean squares are
        `typical_squares`.
        """
        x, y = x - self.box.west, y - self.box.south
        means = _compute_pyramid_means(squares / np.append(1, typical_squares), 2)
        gaps = _estimate_gaps(self._sums[..., :1].copy(), 1)
        return ErrorFeatures(
            _interpolate_bilinear(gaps, x, y)[:, 0], _interpolate_bilinear(means, x / 2, y / 2)
        )


def _estimate_gaps(counts: np.ndarray, step: int) -> np.ndarray:
    prior = (
        MAX_GAP if step == COARSEST_STEP else _prolong_means(_estimate_gaps(_restrict_sums(counts), 2 * step))
    )
    gaps: np.ndarray = (step * counts + PRIOR_COUNT * prior) / (counts + PRIOR_COUNT)
    return gaps


def _compute_pyramid_means(sums: np.ndarray, step: int) -> np.ndarray:
    """Return the means on the grid of `step`. The last axis of `sums` is a count followed by sums."""
    prior = (
        1.0
        if step == COARSEST_STEP
        else _prolong_means(_compute_pyramid_means(_restrict_sums(sums), 2 * step))
    )
    means: np.ndarray = (sums[..., 1:] + PRIOR_COUNT * prior) / (sums[..., :1] + PRIOR_COUNT)
    return means


@fast_kernel
def _accumulate_bilinear(
    x: np.ndarray, y: np.ndarray, residuals: np.ndarray, weight: float, sums: np.ndarray
) -> None:
    """Distribute each point's weight and squared residual over the four nodes around it."""
    for p in range(len(x)):
        i, j = min(int(y[p]), sums.shape[0] - 2), min(int(x[p]), sums.shape[1] - 2)
        for di, row_weight in enumerate((i + 1 - y[p], y[p] - i)):
            for dj, column_weight in enumerate((j + 1 - x[p], x[p] - j)):
                sums[i + di, j + dj, 0] += weight * row_weight * column_weight
                sums[i + di, j + dj, 1] += weight * row_weight * column_weight * residuals[p] ** 2


@fast_kernel
def _compute_squares(counts: np.ndarray, misfits: np.ndarray, z: np.ndarray) -> np.ndarray:
    rows, columns = z.shape
    squares = np.zeros((rows, columns, 4))
    for i in range(1, rows - 1):
        for j in range(1, columns - 1):
            squares[i, j, 0], squares[i, j, 1] = counts[i, j], misfits[i, j]
            xx, yy = z[i, j - 1] - 2 * z[i, j] + z[i, j + 1], z[i - 1, j] - 2 * z[i, j] + z[i + 1, j]
            xy = (z[i + 1, j + 1] - z[i + 1, j - 1] - z[i - 1, j + 1] + z[i - 1, j - 1]) / 4
            squares[i, j, 2] = counts[i, j] * (xx * xx + 2 * xy * xy + yy * yy)
            squares[i, j, 3] = counts[i, j] * (
                (z[i, j + 1] - z[i, j - 1]) ** 2 + (z[i + 1, j] - z[i - 1, j]) ** 2
            )
    return squares


@fast_kernel
def _restrict_sums(sums: np.ndarray) -> np.ndarray:
    """Return `sums` on every second node. An intermediate node is divided between its neighbours."""
    coarse = np.zeros((sums.shape[0] // 2 + 1, sums.shape[1] // 2 + 1, sums.shape[2]))
    line = np.empty(sums.shape[1:])
    for i in range(len(coarse)):
        below, above = 0.5 * (i > 0), 0.5 * (i < len(coarse) - 1)
        before, centre, after = sums[max(2 * i - 1, 0)], sums[2 * i], sums[min(2 * i + 1, len(sums) - 1)]
        for k in range(sums.shape[2]):
            for j in range(len(line)):
                line[j, k] = below * before[j, k] + centre[j, k] + above * after[j, k]
            for j in range(coarse.shape[1] - 1):
                coarse[i, j, k] += line[2 * j, k] + 0.5 * line[2 * j + 1, k]
                coarse[i, j + 1, k] = 0.5 * line[2 * j + 1, k]
            coarse[i, -1, k] += line[-1, k]
    return coarse


@fast_kernel
def _prolong_means(means: np.ndarray) -> np.ndarray:
    fine = np.empty((2 * means.shape[0] - 1, 2 * means.shape[1] - 1, means.shape[2]))
    for i in range(len(fine)):
        below, above = means[i // 2], means[(i + 1) // 2]
        for k in range(fine.shape[2]):
            for j in range(fine.shape[1]):
                left, right = j // 2, (j + 1) // 2
                fine[i, j, k] = (below[left, k] + below[right, k] + above[left, k] + above[right, k]) / 4
    return fine


@fast_kernel
def _interpolate_bilinear(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    interpolated = np.empty((len(x), values.shape[2]))
    for p in range(len(x)):
        i, j = min(int(y[p]), values.shape[0] - 2), min(int(x[p]), values.shape[1] - 2)
        u, v = x[p] - j, y[p] - i
        for k in range(values.shape[2]):
            below = values[i, j, k] + u * (values[i, j + 1, k] - values[i, j, k])
            above = values[i + 1, j, k] + u * (values[i + 1, j + 1, k] - values[i + 1, j, k])
            interpolated[p, k] = below + v * (above - below)
    return interpolated
