"""The height differences between two surveys, and where they are significant.

The denser survey is interpolated at the points of the sparser one. The differences are then averaged in
windows that double in size, so that both a narrow pit and a thin, wide layer are detected.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.change.kernels.precedence import SurveyStatistics
from pipeline.change.kernels.significance import WindowScale, find_change_signs
from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.columns import WEIGHT, Z
from pipeline.spatial.footprint import Footprint
from pipeline.spatial.local_statistics import (
    MAX_RADIUS_DOUBLINGS,
    NEIGHBOUR_COUNT,
    LocalStatistics,
    fit_quadratics,
)

# The radius of the interpolating quadratic, in spacings. It holds 18 points, three for each term.
FIT_RADIUS = 2.4
MAX_FIT_RADIUS = FIT_RADIUS * 2**MAX_RADIUS_DOUBLINGS  # Used where FIT_RADIUS contains too few points.
# The fourth column of a survey's rows, and that of the rows of differences.
NOISE = FIRST_HEIGHT = WEIGHT


class DifferenceParameters(NamedTuple):
    """The thresholds of the error model of differences."""

    # Neighbouring differences share the denser survey's noise. At equal densities, that multiplies the
    # variance of their mean by about this.
    shared_noise_factor: float = 1.4
    # Noise is averaged over windows of these cells, in spacings, which contain over 100 points.
    noise_cell_size: int = 4
    # The points needed for a narrow change. Among 2% of outliers, two are often adjacent and three seldom.
    min_change_points: int = 3
    # Lines within one or two times this fraction of their spacing measure the same ground.
    same_track_fraction: float = 0.2


DIFFERENCE_PARAMETERS = DifferenceParameters()


class PointDifferences(NamedTuple):
    """The height differences of two surveys at the sparser one's points, with their errors."""

    rows: np.ndarray  # (x, y, first survey's height less the second's, first survey's height)
    deviations: np.ndarray  # The standard deviation of each difference if nothing had changed.
    noise: np.ndarray  # The local scatter of the differences, excluding roughness.
    dense_noise: np.ndarray  # The overall noise of the denser survey.
    cell_size: float  # The size of a cell that contains about one difference.
    level_count: int  # The number of cell sizes to test.

    @property
    def values(self) -> np.ndarray:
        """The first survey's heights minus the second's, of shape (n,)."""
        return self.rows[:, Z]


def compute_differences(
    first: np.ndarray,
    second: np.ndarray,
    first_statistics: SurveyStatistics,
    second_statistics: SurveyStatistics,
    tolerance: float,
) -> PointDifferences:
    """Compare the (x, y, z, noise) rows `first` and `second` wherever both have points.

    `first_statistics` and `second_statistics` describe their surveys. No deviation is smaller than
    `tolerance`.
    """
    is_first_denser = first_statistics.across < second_statistics.across
    dense, sparse = (first, second) if is_first_denser else (second, first)
    dense_statistics = first_statistics if is_first_denser else second_statistics
    radius = FIT_RADIUS * dense_statistics.across
    # Only the surroundings of the sparser points are needed. Centroids even out clumps, and turn lines into
    # an even cloud, which can be interpolated across.
    side = max(radius, first_statistics.cell_size)
    dense = dense[
        Footprint.from_points(sparse, side, buffer_width=2**MAX_RADIUS_DOUBLINGS * side).contains(dense)
    ]
    step = dense_statistics.across if dense_statistics.has_lines else dense_statistics.across / 2
    (dense, _), (sparse, _) = compute_centroids(dense, step), compute_centroids(sparse, step)
    fits = fit_quadratics(dense, sparse, radius)
    is_valid = np.isfinite(fits.leverages)
    rows, (heights, misfits, leverages, dense_noise) = sparse[is_valid], (values[is_valid] for values in fits)
    max_noise = np.sqrt(rows[:, NOISE] ** 2 + misfits)
    if dense_statistics.has_lines:
        residuals, is_retraced = _compute_track_residuals(dense, rows, radius, step)
        heights, misfits = heights + residuals, np.where(is_retraced, 0.0, misfits)
    first_heights = heights if is_first_denser else rows[:, Z].copy()
    rows[:, Z] = first_heights - (rows[:, Z] if is_first_denser else heights)
    rows[:, FIRST_HEIGHT] = first_heights
    # Cells suit the sparser survey, but the widest must stay within the first one's halo.
    first_size, noise_cells = first_statistics.cell_size, DIFFERENCE_PARAMETERS.noise_cell_size
    cell_size = max(first_size, step, min(second_statistics.cell_size, noise_cells * first_size))
    level_count = max(first_statistics.level_count - round(math.log2(cell_size / first_size)), 2)
    noise = np.maximum(
        np.fmin(_estimate_local_noise(rows, noise_cells * cell_size, tolerance), max_noise), tolerance
    )
    factors = DIFFERENCE_PARAMETERS.shared_noise_factor * np.maximum(leverages + 0.5, 1)
    deviations = np.sqrt(factors * np.maximum(noise**2, misfits))
    return PointDifferences(
        rows, deviations, noise, np.maximum(dense_noise, tolerance), cell_size, level_count
    )


def _compute_track_residuals(
    dense: np.ndarray, points: np.ndarray, radius: float, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lines' residuals from their quadratics at `points`, and flag the points on a line.

    `dense` holds the lines' points. A quadratic across several lines smooths the ground, so a repeated line
    would otherwise seem to differ.
    """
    residuals = dense[:, Z] - fit_quadratics(dense, dense, radius).heights
    is_valid, zeros = np.isfinite(residuals), np.zeros(len(points))
    combined = np.concatenate([points, dense[is_valid]])
    sums = CellIndex.from_points(combined, DIFFERENCE_PARAMETERS.same_track_fraction * step).sum_windows(
        np.append(zeros, residuals[is_valid]), np.arange(len(combined)) >= len(zeros)
    )
    total, count = sums[:, : len(zeros)]
    return total / np.maximum(count, 1), count > 0


def _estimate_local_noise(rows: np.ndarray, cell_size: float, tolerance: float) -> np.ndarray:
    """Return the noise of the differences in `rows`, or NaN where a window of `cell_size` has too few.

    It is the geometric mean of the noise about local planes, which the edge of a change hardly moves.
    """
    if len(rows) < NEIGHBOUR_COUNT:
        return np.full(len(rows), np.nan)
    index = CellIndex.from_points(rows, cell_size)
    local = LocalStatistics.from_neighbours(index.find_neighbours(index.compute_means(), NEIGHBOUR_COUNT))
    # A plane takes three degrees of freedom.
    noise = np.maximum(
        local.estimate_plane_noise() * math.sqrt(NEIGHBOUR_COUNT / (NEIGHBOUR_COUNT - 3)), tolerance
    )
    is_compact = local.distances[:, -1] < 3 * cell_size
    total, count = sum_cell_windows(index, np.log(noise) * is_compact, is_compact)
    return np.asarray(np.exp(total / np.where(count > 0, count, np.nan)))


def sum_cell_windows(index: CellIndex, *cell_values: np.ndarray) -> np.ndarray:
    """Return `index.sum_windows` (values, n) of `cell_values`, each with one entry per occupied cell."""
    values = np.zeros((len(cell_values), len(index.order)))
    values[:, index.order[index.starts[:-1]]] = cell_values
    return index.sum_windows(*values)


def flag_significant(
    points: np.ndarray, scores: np.ndarray, cell_size: float, level_count: int, min_count: int
) -> np.ndarray:
    """Flag the `points` whose `scores`, differences in standard deviations, are significant at any scale.

    There are `level_count` scales, doubling from `cell_size`. A narrow change needs `min_count` nearby
    points.
    """
    scales = [
        WindowScale(partial(_sum_windows, points, cell_size * 2**level)) for level in range(level_count)
    ]
    signs = find_change_signs(scores, np.ones(len(scores)), scales, min_count=min_count, inclusive=True)
    is_significant: np.ndarray = signs != 0
    return is_significant


def _sum_windows(points: np.ndarray, cell_size: float, *values: np.ndarray) -> np.ndarray:
    return CellIndex.from_points(points, cell_size).sum_windows(*values)
