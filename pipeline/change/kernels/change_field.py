"""Interpolation between surveys: of the change that a sparse one measures, and within the cells of a grid.

The change is an LS-SVM of the differences in each of many overlapping patches, with a kernel at the survey's
scale. Its lengths are in units of the line spacing.
"""

from itertools import batched
from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import map_coordinates

from pipeline.change.kernels import differences
from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.columns import WEIGHT, XY, X, Y, Z
from pipeline.spatial.planes import solve_plane, sum_moments
from pipeline.spatial.tiling import TileGrid
lazy from lssvm.exact import ExactModel
lazy from lssvm.gram import Kernel

# A patch is fitted to about 120 points, which balances the cost of solving against that of overlapping.
PATCH_SIZE = 6
# The halo of a patch's samples, half the width over which it blends into the next patch, and the kernel's
# length. That is longer than a patch, so that it interpolates like a spline and does not decay between lines.
# Shards have the same geometry, so stored packs depend on these three.
PATCH_HALO, BLEND_WIDTH, LENGTH_SCALE = 2.5, 1.0, 16.0
MAX_STIFFNESS = 1e7  # Above this, the equations of close points lose precision.
# The field is computed at nodes this far apart, and is bilinear between them.
NODE_SPACING = 0.25
# The fourth column of the samples, and that of the means of shifts.
DEVIATION = SQUARED_SHIFT = WEIGHT
# A grid's cell is subdivided from the cells and points within this many cell widths: its 3 x 3 window.
SUPPORT_RADIUS = 1.5


class ChangeFieldParameters(NamedTuple):
    """The thresholds of the interpolation of change."""

    # The fraction of the kernel's variance left in a detrended patch, divided by three to allow for a change
    # that fills only part of it.
    patch_variance_fraction: float = 0.01
    # The neighbours that a local spline is fitted to, or that must support a difference.
    neighbour_count: int = 12
    # A difference is unsupported if it lies outside its neighbours' range, trimmed of extremes too few to be
    # a change, by more than `max_ranges` of that range plus `max_deviations`.
    max_ranges: float = 2.0
    max_deviations: float = 5.0
    # Midway between lines, a change is uncertain by these fractions of its size and of its local variation.
    # Both are heuristics, since neither survey measures the change there.
    change_error_fraction: float = 0.1
    variation_error_fraction: float = 0.3
    # The variance of a fine point, and that of an error that adjacent cell means share, relative to the
    # kernel of a spline in cell widths. The second lets a biased grid follow the points.
    fine_variance: float = 0.02
    bias_variance: float = 0.1


CHANGE_FIELD_PARAMETERS = ChangeFieldParameters()


def interpolate_change(samples: np.ndarray, points: np.ndarray, across: float) -> np.ndarray:
    """Return the change at `points`, from `samples` of (x, y, difference, deviation) on lines `across` apart.

    It is exactly zero where all nearby differences are, and NaN where there are none.
    """
    means, counts = compute_centroids(samples / (across, across, 1, 1), 0.5)
    is_supported = _flag_supported(means)
    means, weights = means[is_supported], (counts / means[:, DEVIATION] ** 2)[is_supported]
    if not (len(points) and len(means)):
        return np.full(len(points), np.nan)
    xy = points[:, XY] / across
    first, last = (
        np.floor((edge(xy, axis=0) + step) / PATCH_SIZE)
        for edge, step in ((np.min, -BLEND_WIDTH), (np.max, BLEND_WIDTH))
    )
    corner = first * PATCH_SIZE - BLEND_WIDTH
    steps = np.arange(-BLEND_WIDTH, PATCH_SIZE + BLEND_WIDTH + NODE_SPACING / 2, NODE_SPACING)
    nodes = np.stack(np.meshgrid(steps, steps, indexing="ij"), axis=2).reshape(-1, 2)
    ramp = np.clip((PATCH_SIZE / 2 + BLEND_WIDTH - np.abs(steps - PATCH_SIZE / 2)) / (2 * BLEND_WIDTH), 0, 1)
    blend = np.outer(*[ramp**2 * (3 - 2 * ramp)] * 2)
    field, blend_sums = np.zeros((2, *((last - first) * PATCH_SIZE / NODE_SPACING + len(steps)).astype(int)))
    for tile, rows in TileGrid(PATCH_SIZE, PATCH_HALO).group_points_with_halo(means[:, X], means[:, Y]):
        patch = np.array(tile)
        if (first <= patch).all() and (patch <= last).all():
            column, row = ((patch - first) * PATCH_SIZE / NODE_SPACING).astype(int)
            window = np.s_[column : column + len(steps), row : row + len(steps)]
            values = _fit_patch(means[rows, XY] - patch * PATCH_SIZE, means[rows, Z], weights[rows], nodes)
            field[window] += blend * values.reshape(blend.shape)
            blend_sums[window] += blend
    field = np.divide(field, blend_sums, out=np.full(field.shape, np.nan), where=blend_sums > 0)
    change: np.ndarray = map_coordinates(field, ((xy - corner) / NODE_SPACING).T, order=1)
    return change


def fit_thin_plates(
    nodes: np.ndarray, weights: np.ndarray, heights: np.ndarray, covariance: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Return the heights (m, q) of m thin-plate splines at the (q, 2) `queries`.

    Each has n observed `heights` (m, n), which are the sums of its values at `nodes` (m, k, 2) with
    `weights` (n, k). `covariance` (n, n) is that of their errors, relative to the kernel.
    """

    def evaluate_kernel(points: np.ndarray) -> np.ndarray:
        squares = sum((points[..., axis, None] - nodes[:, None, :, axis]) ** 2 for axis in (X, Y))
        return np.asarray(squares * np.log(squares + 1e-300) @ weights.T)

    count = len(weights)
    system = np.zeros((len(nodes), count + 3, count + 3))
    system[:, :count, :count] = weights @ evaluate_kernel(nodes) + covariance
    system[:, :count, count], system[:, :count, count + 1 :] = 1, weights @ nodes
    system[:, count:] = system[:, :, count:].mT
    # Collinear nodes leave the transverse slope undetermined.
    system[:, -2:, -2:] = -1e-3 * np.eye(2)
    solution = np.linalg.solve(system, np.pad(heights, ((0, 0), (0, 3)))[..., None])[..., 0]
    plane = solution[:, count, None] + solution[:, count + 1 :] @ queries.T
    return np.asarray(np.matvec(evaluate_kernel(queries), solution[:, :count]) + plane)


def split_into_quarters(cells: np.ndarray, side: float) -> np.ndarray:
    """Return the quarters (m, 4, 4) of `cells` (m, 4) of width `side`. Rows are (x, y, z, weight)."""
    offsets = np.pad(np.indices((2, 2)).reshape(2, -1).T / 2 - 1 / 4, ((0, 0), (0, 2)))
    return np.asarray(cells[:, None] / (1, 1, 1, 4) + side * offsets)


def subdivide_cells(cells: np.ndarray, fine: np.ndarray, side: float) -> np.ndarray:
    """Return points that represent the cell means `cells`, of width `side`, among the finer points `fine`.

    All are rows of (x, y, z, weight). A cell near `fine` becomes its four quarters, at the heights of a
    spline that has the means of the surrounding cells and passes through the nearest points. A quarter that
    `fine` measures itself is omitted.
    """
    radius, fine_index = SUPPORT_RADIUS * side, CellIndex.from_points(fine, side / 3)
    indices = CellIndex.from_points(cells, side), CellIndex.from_points(fine_index.compute_means(), side)
    is_near = indices[1].has_neighbour(cells, radius)
    quarters = split_into_quarters(near_cells := cells[is_near], side)
    is_needed = ~fine_index.has_neighbour(quarters.reshape(-1, 4), side / 3).reshape(-1, 4)
    # Each spline observes 9 means of 4 nodes each, and then the fine points.
    parameters, unit = CHANGE_FIELD_PARAMETERS, split_into_quarters(np.zeros((1, 4)), 1)[0, :, XY]
    counts = 9, parameters.neighbour_count
    sizes, is_mean = np.repeat([4, 1], counts), np.repeat([True, False], counts)
    weights = np.eye(len(sizes)).repeat(sizes, axis=1) / sizes[:, None]
    offsets = np.pad(np.tile(unit, (counts[0], 1)), ((0, counts[1]), (0, 0)))
    covariance = np.diag(np.where(is_mean, 1e-6, parameters.fine_variance))
    covariance += parameters.bias_variance * np.outer(is_mean, is_mean)
    for batch in batched(np.flatnonzero(is_needed.any(axis=1)).tolist(), 1024, strict=False):
        centres = near_cells.take(batch, axis=0)
        groups = map(CellIndex.find_neighbours, indices, [centres] * 2, counts, [radius] * 2, strict=True)
        # A missing neighbour repeats the nearest one, which the variances keep solvable.
        neighbours = np.hstack([np.where(np.isfinite(group), group, group[:, :1]) for group in groups])
        nodes = (neighbours[..., XY] - centres[:, None, XY]).repeat(sizes, axis=1) / side + offsets
        quarters[batch, :, Z] = fit_thin_plates(nodes, weights, neighbours[..., Z], covariance, unit)
    return np.concatenate([cells[~is_near], quarters[is_needed]])


def compute_interpolation_deviations(
    points: np.ndarray, shifted: np.ndarray, sparse: np.ndarray, across: float, spacing: float
) -> np.ndarray:
    """Return the standard deviation of the change at `points`, or NaN where nothing was shifted.

    `shifted` are rows of (x, y, shift) that lie `spacing` apart. The `sparse` points that measured the change
    lie `across` apart, in the same unit. The deviation is zero at them, and grows with distance.
    """
    means, _ = compute_centroids(np.column_stack([shifted, shifted[:, Z] ** 2]), spacing)
    total, squares, count = CellIndex.from_points(means, across / 2).sum_windows(
        means[:, Z], means[:, SQUARED_SHIFT], 1.0
    )
    variation = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    midway_deviations = np.hypot(
        CHANGE_FIELD_PARAMETERS.change_error_fraction * means[:, Z],
        CHANGE_FIELD_PARAMETERS.variation_error_fraction * variation,
    )
    nearest = CellIndex.from_points(means).find_nearest(points, max_distance=2 * spacing)[1][:, 0]
    deviations: np.ndarray = np.append(midway_deviations, np.nan)[nearest]
    is_near = nearest < len(means)
    deviations[is_near] *= CellIndex.from_points(sparse).find_nearest(points[is_near])[0][:, 0] / (across / 2)
    return deviations


def _fit_patch(points: np.ndarray, values: np.ndarray, weights: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return a plane through `values` at `nodes`, plus an LS-SVM of any residuals above the noise."""
    # The ridge keeps the plane level across a single line, whose lateral scatter would otherwise tilt it.
    height, *slopes, _ = solve_plane(sum_moments(np.column_stack([points, values]), weights), 0.01)
    plane, residuals = height + nodes @ slopes, values - height - points @ slopes
    if (excess := weights @ residuals**2 / len(residuals) - 1) <= 0:
        trend: np.ndarray = plane
        return trend
    stiffness = min(
        excess / CHANGE_FIELD_PARAMETERS.patch_variance_fraction,
        MAX_STIFFNESS * weights.mean() / weights.max(),
    )
    model = ExactModel.empty(Kernel("matern32", LENGTH_SCALE), stiffness, 2)
    model = model.add(points, residuals[:, None], weights / weights.mean())
    heights: np.ndarray = plane + model.predict(nodes)[:, 0]
    return heights


def _flag_supported(samples: np.ndarray) -> np.ndarray:
    """Flag the `samples` that their neighbours confirm. Outliers and narrow features are not interpolated."""
    parameters, min_count = CHANGE_FIELD_PARAMETERS, differences.DIFFERENCE_PARAMETERS.min_change_points
    if len(samples) <= parameters.neighbour_count:
        return np.ones(len(samples), bool)
    heights = CellIndex.from_points(samples).find_neighbours(samples, parameters.neighbour_count + 1)[
        :, 1:, Z
    ]
    low, high = np.sort(heights)[:, [min_count - 1, -min_count]].T
    tolerance = parameters.max_ranges * (high - low) + parameters.max_deviations * samples[:, DEVIATION]
    return np.asarray((samples[:, Z] >= low - tolerance) & (samples[:, Z] <= high + tolerance))
