"""Estimate the maximum smoothing in changed regions.

A store's smoothing was chosen for its first survey. A pit that is later dug in a smooth bed needs far less.
"""

from typing import NamedTuple

import numpy as np

from pipeline.change.kernels.differences import FIT_RADIUS, NOISE, sum_cell_windows
from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.local_statistics import fit_quadratics

# Relief is what a quadratic of this radius, in spacings, misses and one of `FIT_RADIUS` does not.
WIDE_RADIUS = 2 * FIT_RADIUS
# Multiples of the spacing. The heaviest automatic smoothing extends about as far as the second.
SCALES = (1, 2)


class SmoothingLimitParameters(NamedTuple):
    """The thresholds of the smoothing limit."""

    # The wide quadratic's misfit must exceed the narrow one's by this factor, which noise alone seldom does.
    min_misfit_ratio: float = 1.2
    # What even the narrow quadratic misses is a break of slope, which smoothing harms this many times as
    # much.
    slope_break_weight: float = 12.0
    # With a node per point, the smoothing is this times the variance of the noise over that of the relief. It
    # and `slope_break_weight` minimised the errors on synthetic cones, bowls and trenches.
    smoothing_ratio: float = 1.5
    # In the same unit. The lattice then nearly interpolates the points.
    min_smoothing: float = 0.01


SMOOTHING_LIMIT_PARAMETERS = SmoothingLimitParameters()


def estimate_max_smoothing(points: np.ndarray, queries: np.ndarray, spacing: float) -> np.ndarray:
    """Return the maximum smoothing at each row of `queries`, or infinity where there is no limit.

    `points` are rows of (x, y, z, noise), about `spacing` apart. All are in lattice units.
    """
    return np.asarray(np.minimum(*(_estimate_at_scale(points, queries, spacing, scale) for scale in SCALES)))


def _estimate_at_scale(points: np.ndarray, queries: np.ndarray, spacing: float, scale: float) -> np.ndarray:
    """Estimate the limit from cell means of `points`, as if from a survey of `scale` times the `spacing`."""
    parameters, cell_size = SMOOTHING_LIMIT_PARAMETERS, scale * spacing
    means, counts = compute_centroids(points, cell_size - spacing / 2)
    means[:, NOISE] = means[:, NOISE] ** 2 / counts
    index = CellIndex.from_points(queries, FIT_RADIUS * cell_size)
    nodes = index.compute_means()
    narrow, wide = (fit_quadratics(means, nodes, radius * cell_size) for radius in (FIT_RADIUS, WIDE_RADIUS))
    narrow_misfit, wide_misfit, noise = sum_cell_windows(
        index, *np.where(np.isfinite(narrow.misfits), [narrow.misfits, wide.misfits, wide.means], 0)
    )
    relief = wide_misfit - parameters.min_misfit_ratio * np.maximum(narrow_misfit, noise)
    slope_breaks = np.maximum(narrow_misfit - parameters.min_misfit_ratio * noise, 0)
    smoothing, is_rough = np.full(len(queries), np.inf), relief > 0
    relief += parameters.slope_break_weight * slope_breaks
    np.divide(parameters.smoothing_ratio * noise, relief, out=smoothing, where=is_rough)
    return np.asarray(np.maximum(smoothing, parameters.min_smoothing) * cell_size**4 / spacing**2)
