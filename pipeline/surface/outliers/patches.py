"""Moments of small square patches of points, which cheaply show where outlier tests are needed.

A patch's block is the 3 x 3 patches around it. Coordinates are in lattice units.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.local_statistics import MAX_LINE_ASPECT, MIN_COLLINEAR_FRACTION
from pipeline.spatial.planes import ZERO_MOMENTS, add_moments, compute_covariance, solve_plane
from pipeline.spatial.sampling import hash_positions
from terrafit_support.jit import exact_kernel, fast_kernel

# The columns of a plane: its height at the grid's corner, its slopes, and its block's point count and RMS
# residual. AREAL_COUNT equals COUNT, or is zero if the points are collinear and so determine no transverse
# slope. OCCUPIED_COUNT is the number of the block's patches that have points.
HEIGHT, SLOPE_X, SLOPE_Y, COUNT, RMS_RESIDUAL, AREAL_COUNT, OCCUPIED_COUNT = range(7)
PLANE_RIDGE = 1e-6  # Relative to a patch's area. It levels a plane across collinear points.
MAX_POINTS_PER_PATCH = 24  # Kept as neighbours. Six times the typical count, which bounds the memory.
MIN_LINE_POINTS = 5  # Fewer points in a patch are often collinear by chance.
# All tiles hash relative to one box, so that adjacent tiles thin their shared points identically.
_HASH_REFERENCE_BOX = Box(0, 0, 1e3, 1e3)


class PatchGrid(NamedTuple):
    """A grid of square patches of width `side`, with its corner at (`west`, `south`)."""

    west: float
    south: float
    side: float
    rows: int
    columns: int

    @classmethod
    def from_extent(cls, extent: Box, point_spacing: float) -> PatchGrid:
        """Return a grid over `extent` that is aligned in all tiles.

        A patch's side is twice the rounded `point_spacing`, and at least two nodes.
        """
        side = 2.0 * max(round(point_spacing), 1)
        west, south, east, north = (math.floor(edge / side) for edge in extent)
        # A border of empty patches lets the kernels omit bounds checks.
        return cls((west - 1) * side, (south - 1) * side, side, north - south + 3, east - west + 3)

    def get_box(self, *edges: int) -> Box:
        """Return the box between the column and row `edges`, in the order west, south, east, north."""
        return Box(*(np.multiply(edges, self.side) + (self.west, self.south) * 2).tolist())


class Patches(NamedTuple):
    """The moments and extreme points of each patch.

    They can be merged, so they are reduced along with the normal equations.
    """

    grid: PatchGrid
    sums: np.ndarray  # The moments of `spatial.planes`, with x and y from the grid's corner.
    extremes: np.ndarray  # The (x, y, z) of the lowest point, then of the highest.

    @classmethod
    def empty(cls, grid: PatchGrid) -> Patches:
        """Return patches on `grid` with no points."""
        extremes = np.zeros((grid.rows, grid.columns, 2, 3))
        extremes[..., Z] = np.inf, -np.inf
        return cls(grid, np.zeros((grid.rows, grid.columns, 10)), extremes)

    @classmethod
    def from_parts(cls, parts: Sequence[Patches]) -> Patches:
        """Merge `parts`, which have the same grid."""
        total = cls.empty(parts[0].grid)
        for part in parts:
            total.add_points(part.get_extreme_points())
        total.sums[:] = sum(part.sums for part in parts)
        return total

    @property
    def counts(self) -> np.ndarray:
        """The number of points in each patch, with shape (rows, columns)."""
        return self.sums[..., 0]

    @property
    def is_on_lines(self) -> bool:
        """Whether the points lie along survey lines, with gaps between them."""
        if _compute_collinear_fraction(self.sums) > MIN_COLLINEAR_FRACTION:
            return True
        # A line whose positions scatter by a large fraction of a step is detectable only in wider patches.
        return (
            2 * int(np.count_nonzero(self.counts)) < self.counts.size
            and _compute_collinear_fraction(self.coarsen().sums) > MIN_COLLINEAR_FRACTION
        )

    def coarsen(self) -> Patches:
        """Return the sums, without extremes, of patches twice as wide.

        Only their RMS residuals are meaningful.
        """
        west, south, side, rows, columns = self.grid
        row_offset, column_offset = (round(edge / side) % 2 for edge in (south, west))
        grid = PatchGrid(
            west - column_offset * side, south - row_offset * side, 2 * side, rows // 2 + 1, columns // 2 + 1
        )
        sums = np.zeros((grid.rows, grid.columns, 10))
        _add_quadrants(self.sums, row_offset, column_offset, sums)
        return Patches(grid, sums, self.extremes[:0])

    def add_points(self, points: np.ndarray) -> None:
        """Accumulate (n, 3) or (n, 4) `points` in place, ignoring their weights."""
        _add_points(points, self.grid, self.sums, self.extremes)

    def get_extreme_points(self) -> np.ndarray:
        """Return each patch's lowest and highest point, as rows of (x, y, z, 1)."""
        return _collect_extreme_points(self.extremes)

    def fit_planes(self) -> np.ndarray:
        """Return each block's least-squares plane, with shape (rows, columns, 7)."""
        planes, rows = np.empty((self.grid.rows, self.grid.columns, 7)), np.arange(1, self.grid.rows - 1)
        planes[[0, -1]] = 0
        _fit_planes(self.sums, rows, self.grid.side, planes)
        return planes

    def refit_planes(self, planes: np.ndarray, excluded: np.ndarray, is_changed: np.ndarray) -> None:
        """Update `planes` to omit the (n, 4) `excluded` points, in the rows of the mask `is_changed`."""
        indices, rows = (
            compute_patch_indices(self.grid, excluded),
            np.flatnonzero(is_changed[1:-1].any(1)) + 1,
        )
        flat_sums = self.sums.reshape(-1, len(ZERO_MOMENTS))
        # Subtracting in place spares a copy of all the sums.
        original = flat_sums[indices]
        _subtract_moments(excluded, indices, self.grid, flat_sums)
        _fit_planes(self.sums, rows, self.grid.side, planes)
        flat_sums[indices] = original


def flag_matching_points(grid: PatchGrid, points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return a mask of the `points` that have the x, y and z of one of a few `others`.

    `grid` sets the cell size of the search.
    """
    if not len(others):
        return np.zeros(len(points), bool)
    return CellIndex.from_points(others, grid.side).has_neighbour(points, 0, z_tolerance=0)


def thin_points(patches: Patches, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `points` into about MAX_POINTS_PER_PATCH in each of `patches` and the rest, by position alone."""
    counts = patches.counts.reshape(-1)[compute_patch_indices(patches.grid, points)]
    if counts.max(initial=0) <= MAX_POINTS_PER_PATCH:
        return points, points[:0]
    is_kept = hash_positions(points, _HASH_REFERENCE_BOX) * counts < MAX_POINTS_PER_PATCH
    return points.compress(is_kept, axis=0), points.compress(~is_kept, axis=0)


@exact_kernel
def compute_patch_indices(grid: PatchGrid, points: np.ndarray) -> np.ndarray:
    """Return the flat index in `grid` of the patch of each of `points`."""
    indices = np.empty(len(points), np.int64)
    for p in range(len(points)):
        row, column = locate_patch(grid, points[p, X], points[p, Y])
        indices[p] = row * grid.columns + column
    return indices


@exact_kernel
def locate_patch(grid: PatchGrid, x: float, y: float) -> tuple[int, int]:
    """Return the row and column in `grid` of the patch that contains (`x`, `y`)."""
    return int((y - grid.south) / grid.side), int((x - grid.west) / grid.side)


@exact_kernel
def _add_points(points: np.ndarray, grid: PatchGrid, sums: np.ndarray, extremes: np.ndarray) -> None:
    for p in range(len(points)):
        east, north, z = points[p, X], points[p, Y], points[p, Z]
        row, column = locate_patch(grid, east, north)
        i, j, x, y = np.uint32(row), np.uint32(column), east - grid.west, north - grid.south
        for k, term in enumerate(add_moments(ZERO_MOMENTS, x, y, z, 1.0)):
            sums[i, j, k] += term
        # Position breaks ties, so that the order of the points does not.
        if (z, east, north) < (extremes[i, j, 0, Z], extremes[i, j, 0, X], extremes[i, j, 0, Y]):
            extremes[i, j, 0, X], extremes[i, j, 0, Y], extremes[i, j, 0, Z] = east, north, z
        if (z, east, north) > (extremes[i, j, 1, Z], extremes[i, j, 1, X], extremes[i, j, 1, Y]):
            extremes[i, j, 1, X], extremes[i, j, 1, Y], extremes[i, j, 1, Z] = east, north, z


@exact_kernel
def _subtract_moments(
    points: np.ndarray, indices: np.ndarray, grid: PatchGrid, flat_sums: np.ndarray
) -> None:
    for p in range(len(points)):
        x, y = points[p, X] - grid.west, points[p, Y] - grid.south
        for k, term in enumerate(add_moments(ZERO_MOMENTS, x, y, points[p, Z], 1.0)):
            flat_sums[indices[p], k] -= term


@exact_kernel
def _add_quadrants(sums: np.ndarray, row_offset: int, column_offset: int, out: np.ndarray) -> None:
    for row in range(sums.shape[0]):
        for column in range(sums.shape[1]):
            i, j = np.uint32(row + row_offset >> 1), np.uint32(column + column_offset >> 1)
            for k in range(len(ZERO_MOMENTS)):
                out[i, j, k] += sums[row, column, k]


@exact_kernel
def _collect_extreme_points(extremes: np.ndarray) -> np.ndarray:
    candidates = extremes.reshape(-1, 3)
    points, count = np.ones((len(candidates), 4)), 0
    for p in range(len(candidates)):
        for axis in range(3):
            points[count, axis] = candidates[p, axis]
        count += np.isfinite(candidates[p, Z])
    return points[:count]


@fast_kernel
def _is_collinear(sums: np.ndarray) -> bool:
    _, _, xx, xy, yy = compute_covariance(sums)
    # Near a line, this quotient of the determinant and the squared trace is the ratio of the two variances.
    return xx * yy - xy * xy < MAX_LINE_ASPECT**2 * (xx + yy) ** 2


@fast_kernel
def _compute_collinear_fraction(sums: np.ndarray) -> float:
    patches, collinear_count, total = sums.reshape(-1, 10), 0.0, 1e-9
    for p in range(len(patches)):
        n = patches[p, 0]
        total += n
        if n >= MIN_LINE_POINTS and _is_collinear(patches[p]):
            collinear_count += n
    return collinear_count / total


@fast_kernel
def _fit_planes(sums: np.ndarray, fitted_rows: np.ndarray, side: float, planes: np.ndarray) -> None:
    rows, columns, terms = sums.shape
    flat = sums.reshape((rows, columns * terms))
    stacked, blocks = np.empty(columns * terms), np.empty((columns - 2) * terms)
    for row in fitted_rows:
        planes[row].fill(0.0)
        below, current, above = flat[row - 1], flat[row], flat[row + 1]
        for k in range(len(stacked)):
            stacked[k] = below[k] + current[k] + above[k]
        middle, right = stacked[terms:], stacked[2 * terms :]
        for k in range(len(blocks)):
            blocks[k] = stacked[k] + middle[k] + right[k]
        for column in range(1, columns - 1):
            block = blocks[(column - 1) * terms : column * terms]
            count = block[0]
            if count > 0.5:
                height, slope_x, slope_y, variance = solve_plane(block, PLANE_RIDGE * side * side)
                areal = 0.0 if _is_collinear(block) else count
                for k, entry in enumerate((height, slope_x, slope_y, count, np.sqrt(variance), areal)):
                    planes[row, column, k] = entry
                for i in range(row - 1, row + 2):
                    for j in range(column - 1, column + 2):
                        planes[row, column, OCCUPIED_COUNT] += sums[np.uint32(i), np.uint32(j), 0] > 0.5
