"""Inequality constraints on the coefficients, and the solve that enforces them.

A height is very nearly a weighted mean of the surrounding coefficients, so bounding those bounds the surface.
A smooth surface rings beside a cliff, and extrapolates the banks of a canal until they meet far below the
ground. Near such a slope break it is therefore bounded by the height range of the surrounding points. A gap
in a summit or a valley has no break at its boundary, so the ground's curvature continues through it.
"""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.local_statistics import MIN_PLANE_POINTS
from pipeline.spatial.morphology import dilate, dilate_square, make_disc
from pipeline.spatial.tiling import Window
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.intrinsics import sum_window_products
from pipeline.surface.lattice.kernels.multigrid import ScaledSystem
from pipeline.surface.lattice.kernels.stencil import INNER, PAD
from pipeline.surface.outliers.noise import estimate_background_noise
from pipeline.surface.outliers.patches import (
    AREAL_COUNT,
    RMS_RESIDUAL,
    SLOPE_X,
    SLOPE_Y,
    Patches,
    compute_patch_indices,
)
from terrafit_support.jit import exact_kernel, fast_kernel

REFERENCE_DISTANCE = 3  # From a step to the blocks whose slopes it is compared with, in patches.


class BoundsParameters(NamedTuple):
    """The thresholds of the bounds near slope breaks, and of their solve."""

    # A block contains a break if it deviates from its plane by this multiple of the noise of smoother ground
    # nearby. At 8 the errors in voids of one LiDAR file grew by a tenth, and at 16 the canal of another was
    # missed.
    min_break_contrast: float = 12.0
    # Noise explains deviations up to this multiple of it: a step exceeds it, and it widens a gap's range.
    noise_deviations: float = 5.0
    # A patch is bounded by the points within twice the first of these distances, in patches, that has any.
    search_distances: tuple[int, ...] = (1, 2, 4, 8)
    # A node is in a gap if its weight from the points is under this fraction of the mean non-zero weight.
    max_gap_weight: float = 0.3
    # Nodes within this many nodes of a violated bound are solved again.
    relaxation_radius: int = 4
    # The relaxed areas are narrow, so they converge quickly.
    sweep_count: int = 60
    over_relaxation: float = 1.5
    # A node that moves by less than this fraction of the solve's tolerance does not reactivate its
    # neighbours.
    min_relative_change: float = 0.2


BOUNDS_PARAMETERS = BoundsParameters()


class Bounds(NamedTuple):
    """The constraints `low` <= c <= `high` on the coefficients c of a lattice. Limits may be infinite."""

    low: np.ndarray
    high: np.ndarray

    def clip(self, outer: Bounds | None) -> Bounds:
        """Return the intersection with `outer`, or the nearer limit of `outer` where that is empty."""
        return Bounds(*(np.clip(limit, *outer) for limit in self)) if outer else self


def flag_gap_nodes(block: Block) -> np.ndarray:
    """Return a mask of the nodes at which `block` has few points."""
    diagonal = block.band[PAD:-PAD, 0, PAD, PAD:-PAD]
    return np.asarray(
        diagonal * max(np.count_nonzero(diagonal), 1) < BOUNDS_PARAMETERS.max_gap_weight * diagonal.sum()
    )


def compute_break_bounds(
    patches: Patches,
    planes: np.ndarray,
    outliers: np.ndarray,
    default_noise: float,
    lattice: Window,
    is_gap: np.ndarray,
) -> tuple[Bounds, np.ndarray] | tuple[None, None]:
    """Return the bounds of the nodes of `lattice` near slope breaks, and a mask of the nodes beside steps.

    `planes` has one entry for each of `patches`, whose (n, 4) `outliers` are ignored. `default_noise` is in
    height units. The nodes of the mask `is_gap` are bounded at a distance from a break too.
    """
    grid, residuals = patches.grid, planes[..., RMS_RESIDUAL]
    noise = estimate_background_noise(grid, planes, default_noise)
    is_break = residuals > BOUNDS_PARAMETERS.min_break_contrast * noise
    is_rough = residuals > BOUNDS_PARAMETERS.noise_deviations * default_noise
    if not (is_break.any() or is_rough.any()):
        return None, None
    extremes = patches.extremes[..., Z].copy()
    outlier_patches, flat_extremes = compute_patch_indices(grid, outliers), extremes.reshape(-1, 2)
    for side, empty in enumerate((np.inf, -np.inf)):
        flat_extremes[outlier_patches[flat_extremes[outlier_patches, side] == outliers[:, Z]], side] = empty
    row_starts, column_starts = (
        np.clip(start - nodes.start + grid.side * np.arange(count + 1), 0, len(nodes)).astype(np.int64)
        for nodes, start, count in zip(lattice.ranges, (grid.south, grid.west), is_break.shape, strict=True)
    )
    bounds = Bounds(np.full(lattice.shape, -np.inf), np.full(lattice.shape, np.inf))
    is_step = np.zeros(lattice.shape, bool)
    _bound_by_sloping_ranges(
        dilate_square(residuals * is_rough) / BOUNDS_PARAMETERS.min_break_contrast,
        planes,
        patches.extremes,
        extremes,
        row_starts,
        column_starts,
        lattice[:2],
        *bounds,
    )
    level_ranges = _compute_level_ranges(extremes, is_break, noise)
    _bound_by_level_ranges(level_ranges, row_starts, column_starts, is_gap, *bounds, is_step)
    return bounds, is_step


def _compute_level_ranges(extremes: np.ndarray, is_break: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the least and greatest of the `extremes` around each patch, if a break is among them."""
    margin = BOUNDS_PARAMETERS.noise_deviations * noise
    layers = np.stack([margin - extremes[..., 0], margin + extremes[..., 1], is_break], dtype=np.float32)
    window_maxima = dilate_square(layers, 1, (1, 2))
    selected, is_unassigned = np.zeros_like(layers), np.ones(is_break.shape, bool)
    for distance in BOUNDS_PARAMETERS.search_distances:
        has_points = is_unassigned & (window_maxima[:2].min(axis=0) > -np.inf)
        window_maxima = dilate_square(window_maxima, distance, (1, 2))
        is_unassigned ^= has_points
        np.copyto(selected, window_maxima, where=has_points)
        if not is_unassigned.any():
            break
    ranges = np.where(selected[2] > 0, selected[:2], np.inf).astype(float)
    ranges[0] *= -1
    return ranges


@exact_kernel
def _bound_by_sloping_ranges(
    max_residuals: np.ndarray,
    planes: np.ndarray,
    extreme_points: np.ndarray,
    extremes: np.ndarray,
    row_starts: np.ndarray,
    column_starts: np.ndarray,
    corner: tuple[int, int],
    low: np.ndarray,
    high: np.ndarray,
) -> None:
    """Tighten `low` and `high` to the range of each block's points about the slopes of smooth blocks nearby.

    A block is smooth if its RMS residual is under the patch's `max_residuals`. A patch's nodes begin at
    `row_starts` and `column_starts`, counted from the node at `corner`.
    """
    row_count, column_count = max_residuals.shape
    for row in range(1, row_count - 1):
        for column in range(1, column_count - 1):
            for direction in range(9 if max_residuals[row, column] else 0):
                i = min(max(row + REFERENCE_DISTANCE * (direction // 3 - 1), 0), row_count - 1)
                j = min(max(column + REFERENCE_DISTANCE * (direction % 3 - 1), 0), column_count - 1)
                if (
                    planes[i, j, AREAL_COUNT] < MIN_PLANE_POINTS
                    or planes[i, j, RMS_RESIDUAL] >= max_residuals[row, column]
                ):
                    continue
                slope_x, slope_y = planes[i, j, SLOPE_X], planes[i, j, SLOPE_Y]
                least, greatest = np.inf, -np.inf
                for v in range(row - 1, row + 2):
                    for u in range(column - 1, column + 2):
                        for side in range(2):
                            if np.isfinite(extremes[v, u, side]):
                                level = extremes[v, u, side] - slope_x * extreme_points[v, u, side, X]
                                level -= slope_y * extreme_points[v, u, side, Y]
                                least, greatest = min(least, level), max(greatest, level)
                for y in range(row_starts[row], row_starts[row + 1] if least <= greatest else 0):
                    for x in range(column_starts[column], column_starts[column + 1]):
                        rise = slope_x * (x + corner[X]) + slope_y * (y + corner[Y])
                        low[y, x], high[y, x] = max(least + rise, low[y, x]), min(greatest + rise, high[y, x])


@exact_kernel
def _bound_by_level_ranges(
    ranges: np.ndarray,
    row_starts: np.ndarray,
    column_starts: np.ndarray,
    is_gap: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    is_step: np.ndarray,
) -> None:
    """Set `is_step` where `low` to `high` is a finite range, and clip them to `ranges` there and in gaps."""
    for row in range(len(row_starts) - 1):
        for y in range(row_starts[row], row_starts[row + 1]):
            for column in range(len(column_starts) - 1):
                least, greatest = ranges[0, row, column], ranges[1, row, column]
                for x in range(column_starts[column], column_starts[column + 1]):
                    if low[y, x] > high[y, x]:  # The slopes around this node contradict each other.
                        low[y, x], high[y, x] = -np.inf, np.inf
                    is_step[y, x] = low[y, x] > -np.inf
                    if is_step[y, x] or is_gap[y, x]:
                        low[y, x] = min(max(low[y, x], least), greatest)
                        high[y, x] = min(max(high[y, x], least), greatest)


def enforce_bounds(
    bounds: Bounds, system: ScaledSystem, rhs: np.ndarray, coefficients: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return `coefficients`, solved again to `tolerance` around the nodes that violate `bounds`.

    They solve `system` for the right-hand side `rhs`.
    """
    if not (is_violated := (coefficients < bounds.low) | (coefficients > bounds.high)).any():
        return coefficients
    is_free = dilate(is_violated, make_disc(BOUNDS_PARAMETERS.relaxation_radius))
    nodes, values = np.flatnonzero(np.pad(is_free, PAD)), np.pad(coefficients, PAD)
    limits = np.column_stack([limit[is_free] for limit in bounds])
    stencils, steps = _gather_equations(system.scaled, system.unscale, system.weights, rhs, values, nodes)
    changes, initial = np.zeros((len(values) + 1, values.shape[1]), stencils.dtype), values.take(nodes)
    _relax(stencils, steps, nodes, limits - initial[:, None], tolerance, BOUNDS_PARAMETERS, changes)
    values.put(nodes, np.clip(initial + changes.take(nodes), *limits.T))
    return values[INNER]


@fast_kernel
def _gather_equations(
    band: np.ndarray,
    unscale: np.ndarray,
    weights: np.ndarray,
    rhs: np.ndarray,
    values: np.ndarray,
    nodes: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows (n, 7, 8) of A and the residuals (n,) of `values`, divided by the diagonal.

    `nodes` are flat indices. `band`, `unscale` and `weights` are those of a `ScaledSystem`.
    """
    stencils, steps = np.zeros((len(nodes), 7, 8), band.dtype), np.empty(len(nodes))
    for node in range(len(nodes)):
        y, x = divmod(nodes[node], values.shape[1])
        residual, factor = rhs[y, x] - weights[y, x] * values[y, x], 1 / (band[y, 0, PAD, x] * unscale[y, x])
        for row in range(stencils.shape[1]):
            for k in range(band.shape[2]):
                i, j = np.uint64(y + row - PAD), np.uint64(x + k - PAD)
                entry = band[y, row - PAD, k, x] if row >= PAD else band[i, PAD - row, 2 * PAD - k, j]
                stencils[node, row, k] = entry * unscale[i, j] * factor
                residual -= entry * unscale[i, j] * unscale[y, x] * (values[i, j] - values[y, x])
        steps[node] = residual * factor / unscale[y, x]
    return stencils, steps


@exact_kernel
def _relax(
    stencils: np.ndarray,
    steps: np.ndarray,
    nodes: np.ndarray,
    limits: np.ndarray,
    tolerance: float,
    parameters: BoundsParameters,
    changes: np.ndarray,
) -> None:
    """Solve for the `changes` at `nodes` within `limits`, by projected over-relaxation."""
    width, flat_changes, is_active = changes.shape[1], changes.ravel(), np.ones(changes.size, np.bool_)
    for _ in range(parameters.sweep_count):
        for node in range(len(nodes)):
            index = np.uint64(nodes[node])
            if is_active[index]:
                step = steps[node] - sum_window_products(
                    stencils[node], changes, nodes[node] - PAD * (width + 1)
                )
                change = flat_changes[index] + parameters.over_relaxation * step
                change = min(max(change, limits[node, 0]), limits[node, 1])
                is_active[index] = False
                if abs(change - flat_changes[index]) > parameters.min_relative_change * tolerance:
                    for offset in range(9):
                        is_active[np.uint64(nodes[node] + (offset // 3 - 1) * width + offset % 3 - 1)] = True
                flat_changes[index] = change
