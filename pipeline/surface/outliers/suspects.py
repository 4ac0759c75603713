"""The start of the robust fit: points are suspects if they deviate from the planes of their surroundings.

The planes are fitted at several scales, since a cluster of outliers is a minority only in a wider area.
"""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.cell_index import SQUARED_DISTANCE, CellIndex
from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.morphology import dilate_square
from pipeline.spatial.planes import fit_robust_plane
from pipeline.surface.outliers.patches import (
    COUNT,
    HEIGHT,
    OCCUPIED_COUNT,
    RMS_RESIDUAL,
    SLOPE_X,
    SLOPE_Y,
    Patches,
    PatchGrid,
    locate_patch,
)
from terrafit_support.jit import exact_kernel

RELATIVE_RIDGE = 1e-3  # Of the neighbours' mean squared distance. It levels a plane across a survey line.


class RobustFitParameters(NamedTuple):
    """The thresholds of the robust fit. A deviation is the local noise, or the terrain's spread if larger."""

    # A weight falls to zero at this many deviations from the accepted points, and is full at half as many.
    max_deviations: float = 6.0
    # The size of a neighbourhood, of points or of cells.
    neighbour_count: int = 32
    # The radius of the search for a sparse point's neighbours, in patches.
    search_radius: int = 10
    # This many equal outliers in a block mask each other from its least-squares plane.
    masking_count: int = 6
    # Coarse planes are fitted near blocks whose RMS residual exceeds this multiple of the noise, and near
    # those with at most `max_sparse_patches` occupied patches, whose plane may pass through any height.
    min_rough_deviations: float = 4.0
    max_sparse_patches: int = 5
    # The sides, in patches, of the cells that are sampled for the coarse planes.
    cell_sizes: tuple[int, ...] = (2, 6)
    # The number of times that suspects which continue the accepted points are accepted in turn.
    growth_pass_count: int = 3
    # A feature competes with the terrain if both have a smaller mean resultant length where they meet. That
    # is 0 for neighbours on all sides, 0.64 along a straight edge and 1 at the end of a line.
    min_resultant: float = 0.55
    # Zeros with a larger one are a run along a line.
    min_run_resultant: float = 0.93
    # Each point of a feature supports a height of this multiple of the noise, plus its distance to the
    # terrain.
    support_deviations: float = 30.0


ROBUST_FIT_PARAMETERS = RobustFitParameters()


class CoarseStart(NamedTuple):
    """The planes that a tile's points are compared with. Its rasters have one entry per patch."""

    grid: PatchGrid
    planes: np.ndarray  # From `Patches.fit_planes`.
    noise: np.ndarray
    is_sparse: np.ndarray
    slots: np.ndarray  # The row in `coarse_planes`, or -1 where the block's plane is sufficient.
    coarse_planes: np.ndarray  # (slots, scales, 4): the height at the origin, the slopes and the spread.

    @classmethod
    def from_patches(cls, patches: Patches, planes: np.ndarray, noise: np.ndarray) -> CoarseStart:
        """Fit robust planes to `patches` wherever `planes` are sparse, or rough compared with `noise`."""
        parameters, grid, is_occupied = ROBUST_FIT_PARAMETERS, patches.grid, patches.counts > 0
        is_sparse = is_occupied & (planes[..., OCCUPIED_COUNT] <= parameters.max_sparse_patches)
        is_rough = planes[..., RMS_RESIDUAL] > parameters.min_rough_deviations * noise
        indices = np.flatnonzero(dilate_square(is_sparse | is_rough) & is_occupied)
        slots = np.full(noise.shape, -1, np.int32)
        slots.flat[indices] = np.arange(len(indices))
        centres = (np.divmod(indices, grid.columns)[::-1] + np.full((2, 1), 0.5)).T * grid.side + grid[:2]
        coarse_planes = np.empty((len(indices), len(parameters.cell_sizes), 4))
        samples = _sample_cells(patches.sums, patches.extremes, grid, parameters.cell_sizes[0])
        for scale, size in enumerate(parameters.cell_sizes if len(indices) else ()):
            cells = CellIndex.from_points(samples, size * grid.side)
            samples = cells.points[cells.starts[:-1]]
            # The patches in 2 x 2 cells share a plane.
            groups = CellIndex.from_points(centres, 2 * cells.cell_size)
            group_centres = groups.compute_means()
            neighbours = CellIndex.from_points(samples, groups.cell_size).find_neighbours(
                group_centres, parameters.neighbour_count // 2
            )
            coarse_planes[groups.order, scale] = _fit_planes(neighbours, group_centres).repeat(
                groups.counts, 0
            )
        return cls(grid, planes, noise, is_sparse, slots, coarse_planes)


@exact_kernel
def flag_deviating_points(
    points: np.ndarray, start: CoarseStart, parameters: RobustFitParameters
) -> np.ndarray:
    """Return a mask of the (n, 4) `points` that are far from any of their planes in `start`."""
    grid, planes, noise, _, slots, coarse = start
    mask = np.empty(len(points), np.bool_)
    for p in range(len(points)):
        x, y, z = points[p, X], points[p, Y], points[p, Z]
        i, j = locate_patch(grid, x, y)
        slot, limit = slots[i, j], parameters.max_deviations * noise[i, j]
        residual = z - planes[i, j, HEIGHT]
        residual -= planes[i, j, SLOPE_X] * (x - grid.west) + planes[i, j, SLOPE_Y] * (y - grid.south)
        ratio = min(planes[i, j, COUNT] / parameters.masking_count, parameters.max_deviations**2)
        mask[p] = residual**2 > max(ratio * planes[i, j, RMS_RESIDUAL] ** 2, limit**2)
        for scale in range(coarse.shape[1] if slot >= 0 else 0):
            residual = z - coarse[slot, scale, 0] - coarse[slot, scale, 1] * x - coarse[slot, scale, 2] * y
            mask[p] |= abs(residual) > max(parameters.max_deviations * coarse[slot, scale, 3], limit)
    return mask


@exact_kernel
def _sample_cells(sums: np.ndarray, extremes: np.ndarray, grid: PatchGrid, size: int) -> np.ndarray:
    """Return for each occupied cell of `size` patches the (x, y, z) mean of its flattest patch.

    That is the least likely to contain an outlier, and a dense track counts no more than a sparse one.
    """
    samples, count = np.empty(((grid.rows // size + 2) * (grid.columns // size + 2), 3)), 0
    for south in range(-(round(grid.south / grid.side) % size), grid.rows, size):
        for west in range(-(round(grid.west / grid.side) % size), grid.columns, size):
            min_range, row, column = np.inf, -1, -1
            for i in range(max(south, 0), min(south + size, grid.rows)):
                for j in range(max(west, 0), min(west + size, grid.columns)):
                    z_range = extremes[i, j, 1, Z] - extremes[i, j, 0, Z]
                    if 0 <= z_range < min_range:
                        min_range, row, column = z_range, i, j
            if row >= 0:
                for axis, origin in enumerate((grid.west, grid.south, 0.0)):
                    samples[count, axis] = origin + sums[row, column, 1 + axis] / sums[row, column, 0]
                count += 1
    return samples[:count]


@exact_kernel
def _fit_planes(neighbours: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return a row of `CoarseStart.coarse_planes` for the `neighbours` of each of `centres`."""
    planes, offsets = np.empty((len(centres), 4)), np.empty((neighbours.shape[1], 3))
    for group in range(len(centres)):
        x, y, count = centres[group, X], centres[group, Y], 0
        while count < len(offsets) and neighbours[group, count, SQUARED_DISTANCE] < np.inf:
            for axis, origin in enumerate((x, y, 0.0)):
                offsets[count, axis] = neighbours[group, count, axis] - origin
            count += 1
        height, slope_x, slope_y, spread = fit_robust_plane(offsets[:count], compute_ridge(offsets[:count]))
        for column, value in enumerate((height - slope_x * x - slope_y * y, slope_x, slope_y, spread)):
            planes[group, column] = value
    return planes


@exact_kernel
def compute_ridge(offsets: np.ndarray) -> float:
    """Return the ridge of a plane through neighbours at (n, 3) `offsets`, as a squared length."""
    total = 0.0
    for p in range(len(offsets)):
        total += offsets[p, X] ** 2 + offsets[p, Y] ** 2
    return RELATIVE_RIDGE * total / len(offsets)
