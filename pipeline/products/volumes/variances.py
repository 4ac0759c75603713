"""How much each cell of a surface adds to the variance of a volume.

Errors in neighbouring cells are correlated, over the distance between points or the width of a gap. So each
cell is given its error's variance times the number of cells that share that error. These add over any area
that is wider than the gaps in it, and overstate the variance of a narrower one.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pipeline.spatial.local_statistics import NoiseMap

# Half the sides of the squares, in cells, over which points are counted and relief is measured.
RADII = (1, 2, 4, 8, 16)


class VarianceParameters(NamedTuple):
    """The weights of the sources of a cell's variance, relative to that of the noise, and their limits."""

    # For the unmeasured relief in gaps of one cell's radius, and in wider gaps. These are rounded
    # maximum-likelihood estimates from the volume errors of survey pairs drawn from hawaii.laz.
    narrow_gap_weight: float = 0.6
    wide_gap_weight: float = 2.5
    # For the finest relief, which includes the noise that the surface interpolates.
    fine_relief_weight: float = 0.5
    # Most gaps contain little relief, but a few contain a bank or a gully. The significance test therefore
    # weights every gap as a wide one, and spreads its variance by this many cells.
    gap_buffer_width: int = 4
    # Local density is measured in the narrowest square that has this many points.
    min_density_points: int = 3


VARIANCE_PARAMETERS = VarianceParameters()
# The distance, in cells, within which a point or height affects a cell's variance.
HALO = 4 * RADII[-1] + VARIANCE_PARAMETERS.gap_buffer_width


def sum_square_windows(values: np.ndarray, radius: int) -> np.ndarray:
    """Sum the 2D `values` within `radius` cells of each cell, with zero padding."""
    side = 2 * radius + 1
    window_sums: np.ndarray = ndimage.uniform_filter(values, side, float, "constant") * side**2
    return window_sums


def add_residuals(sums: np.ndarray, cells: np.ndarray, residuals: np.ndarray) -> None:
    """Add `residuals` (n,) to `sums[:, row, column]`, which holds (count, Σ square).

    `cells` has the flat index of each point's cell.
    """
    for total, values in zip(sums, (None, residuals**2), strict=True):
        total += np.bincount(cells, values, total.size).reshape(total.shape)


def compute_cell_variances(
    heights: np.ndarray, sums: np.ndarray, origin: tuple[int, int], survey_noise: float, min_error: float
) -> np.ndarray:
    """Return each cell's contribution to a sum's variance, (2, rows, columns): for intervals, and for tests.

    `heights` is the surface on cells at least a point spacing wide, and `sums` is from `add_residuals`.
    `origin` is the global row and column of the first cell. `survey_noise` applies where points are too
    sparse to show theirs, and `min_error` is the positive minimum error of a height. Cells within HALO of the
    array's edge are correct only if the points end there.
    """
    parameters, has_points = VARIANCE_PARAMETERS, sums[0] > 0
    counts, squares = (sum_square_windows(values, RADII[1]) for values in sums)
    residuals = np.sqrt(np.maximum(squares, 0) / np.maximum(counts, 1))
    # A cell of the map is wider than the windows that one outlier affects, so its quartile ignores them.
    noise_map = NoiseMap.from_residuals(residuals, np.rint(counts), origin, RADII[3])
    noise = noise_map.expand_cells(np.nan_to_num(noise_map.cells, nan=survey_noise))
    fine_relief = parameters.fine_relief_weight * _measure_relief(heights, has_points, RADII[0])
    point_variances = (noise**2 + fine_relief) * _estimate_area_per_point(sums[0]) + min_error**2

    distances, nearest = ndimage.distance_transform_edt(~has_points, return_indices=True)
    narrow, *wider = (_estimate_gap_variance(heights, distances, radius) for radius in RADII)
    # No window centred in the widest gaps contains a point, so they use the relief at their boundary.
    if (is_remote := distances > 2 * RADII[-1]).any():
        relief = _measure_relief(heights, has_points, RADII[-1])[tuple(nearest)]
        wider[-1][is_remote] = (relief * (2 * distances + 1) ** 2)[is_remote]
    gaps = narrow + (wide := sum(wider))
    interval_variances = parameters.narrow_gap_weight * narrow + parameters.wide_gap_weight * wide
    buffered_gaps = np.maximum(gaps, ndimage.uniform_filter(gaps, 2 * parameters.gap_buffer_width + 1))
    test_variances = parameters.wide_gap_weight * buffered_gaps
    total_variances: np.ndarray = point_variances + np.array([interval_variances, test_variances])
    return total_variances


def _estimate_gap_variance(heights: np.ndarray, distances: np.ndarray, radius: int) -> np.ndarray:
    """Return the variance of the cells at least `radius` from any point, from the relief at that scale."""
    if not (is_in_gap := distances >= radius).any():
        return np.zeros(heights.shape)
    gap_variances: np.ndarray = (
        is_in_gap * _measure_relief(heights, distances == 0, radius) * (2 * radius + 1) ** 2
    )
    return gap_variances


def _estimate_area_per_point(counts: np.ndarray) -> np.ndarray:
    """Return the area per point, in cells, in the narrowest square around each cell with enough points."""
    min_count = VARIANCE_PARAMETERS.min_density_points
    areas = np.full(counts.shape, (2.0 * RADII[-1] + 1) ** 2 / min_count)
    for radius in reversed(RADII):
        window_counts = np.rint(sum_square_windows(counts, radius))
        np.divide((2 * radius + 1) ** 2, window_counts, out=areas, where=window_counts >= min_count)
    return areas


def _measure_relief(heights: np.ndarray, has_points: np.ndarray, radius: int) -> np.ndarray:
    """Return the mean square of the relief at one scale, in the nearby cells that have points."""
    # Subtracting the local mean twice removes slopes and uniform curvature, which any fit reproduces in a
    # gap.
    for _ in range(2):
        heights = heights - ndimage.uniform_filter(heights, 2 * radius + 1, mode="nearest")
    squares, counts = (
        sum_square_windows(values, 2 * radius) for values in (heights**2 * has_points, has_points)
    )
    relief: np.ndarray = np.maximum(squares, 0) / np.maximum(counts, 1)
    return relief
