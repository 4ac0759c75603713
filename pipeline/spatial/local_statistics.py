"""The spacing, noise and shape of a cloud around query points.

Spacings are in the unit of x and y, and noise is in the unit of z.
"""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.cell_index import SQUARED_DISTANCE, CellIndex, find_row_span, locate_cell
from pipeline.spatial.columns import XY, XYZ, X, Y, Z
from pipeline.spatial.planes import select_by_rank
from terrafit_support.jit import exact_kernel

NEIGHBOUR_COUNT = 17  # a query point and 16 others
# A survey is on lines if its spacing across them exceeds this multiple of its spacing along them.
LINE_RATIO = 3.0
# Points are collinear if their spread across their principal axis is under this fraction of that along it.
MAX_LINE_ASPECT = 0.1
# A sample is from survey lines if over this fraction of its neighbourhoods are collinear.
MIN_COLLINEAR_FRACTION = 0.12
# A fit omits the directions whose singular value is under this fraction of the largest, as on a line.
RANK_TOLERANCE = 1e-6
QUADRATIC_TERM_COUNT = 6
# `fit_quadratics` needs this many points, and doubles its radius up to this many times to find them.
MIN_QUADRATIC_POINTS, MAX_RADIUS_DOUBLINGS = 9, 2
QUADRATIC_RIDGE = 1e-6  # relative to sums of about 1 per point; fixes the terms that a line leaves free
MIN_PLANE_POINTS = 10  # the plane and the RMS residual of fewer points are unreliable
MIN_CELL_PLANES = 5  # a cell of a `NoiseMap` needs this many planes
# The lower quartile of the RMS residuals of planes of 36 points, over the deviation of their white noise.
QUARTILE_RATIO = 0.89
MIN_NOISE_FRACTION = 1 / 30  # of the survey's noise, since water or rounded heights may show none


class LocalStatistics(NamedTuple):
    """Statistics of the k nearest neighbours of each of m query points."""

    neighbours: np.ndarray  # (m, k, 4), as `CellIndex.find_neighbours` returns them, and all finite

    @classmethod
    def from_neighbours(cls, neighbours: np.ndarray) -> LocalStatistics:
        """Wrap `neighbours` (m, k, 4). If the cloud has fewer than k distinct positions, k is reduced."""
        return cls(neighbours[:, np.isfinite(neighbours[..., SQUARED_DISTANCE]).all(axis=0)])

    @classmethod
    def from_points(
        cls, points: np.ndarray, queries: np.ndarray, count: int = NEIGHBOUR_COUNT
    ) -> LocalStatistics:
        """Find the `count` nearest `points` (n, 3 or more) to each of `queries` (m, 2 or more)."""
        return cls.from_neighbours(CellIndex.from_points(points).find_neighbours(queries, count))

    @property
    def neighbour_count(self) -> int:
        """The number of neighbours of each query, k."""
        return int(self.neighbours.shape[1])

    @property
    def distances(self) -> np.ndarray:
        """The distances to the neighbours, of shape (m, k), in ascending order."""
        return np.sqrt(self.neighbours[..., SQUARED_DISTANCE])

    @property
    def nearest_points(self) -> np.ndarray:
        """The x, y and z of the point nearest to each query, of shape (m, 3)."""
        return self.neighbours[:, 0, XYZ]

    def select(self, rows: np.ndarray | slice) -> LocalStatistics:
        """Return the statistics of the queries that `rows`, a mask or an index, selects."""
        return LocalStatistics(self.neighbours[rows])

    def estimate_spacings(self) -> np.ndarray:
        """Return the square root of the area per point around each query, of shape (m,)."""
        # The nearest neighbour stands for the query, which is not a sample of the density around it.
        return np.asarray(self.distances[:, -1] * np.sqrt(np.pi / max(self.neighbour_count - 1, 1)))

    def estimate_median_spacing(self) -> float:
        """Return the median of `estimate_spacings`, to 2 significant figures."""
        return round_estimate(np.median(self.estimate_spacings()))

    def estimate_along_spacing(self) -> tuple[float, bool]:
        """Return the median distance between consecutive points, and whether they are on lines."""
        if self.neighbour_count == NEIGHBOUR_COUNT:
            # The 16th neighbour is twice as far as the 4th in a uniform cloud, and four times on a line.
            fourth, sixteenth = np.median(self.distances[:, [4, 16]], axis=0)
            if is_on_lines(fourth, sixteenth):
                return round_estimate(fourth / 2), True
        return self.estimate_median_spacing(), False

    def estimate_plane_noise(self) -> np.ndarray:
        """Return the RMS residual of each query's neighbours about their plane, of shape (m,)."""
        residuals, _ = compute_residuals(self.neighbours)
        noise = residuals.std(axis=1)
        if self.neighbour_count < NEIGHBOUR_COUNT:
            return np.asarray(noise)
        # An outlier is one point that accounts for nearly all of its neighbourhood's variance.
        inliers = np.take_along_axis(self.neighbours, np.abs(residuals).argsort()[:, :-1, None], axis=1)
        inlier_noise = compute_residuals(inliers)[0].std(axis=1)
        return np.where(noise > 3 * inlier_noise, inlier_noise, noise)

    def estimate_quadratic_noise(self) -> float | None:
        """Return the standard deviation of z about local quadratics at the median query, to 2 figures.

        It includes relief that is too fine for the points to resolve. It is None if there are fewer than two
        neighbours per term.
        """
        if self.neighbour_count < 2 * QUADRATIC_TERM_COUNT:
            return None
        residuals, ranks = compute_residuals(self.neighbours, degree=2)
        return round_estimate(np.sqrt(np.median((residuals**2).sum(axis=1) / (self.neighbour_count - ranks))))

    def compute_collinear_fraction(self) -> float:
        """Return the fraction of the queries whose eight nearest neighbours lie along a line."""
        xy = self.neighbours[:, :9, XY]
        along, across = np.linalg.svd(xy - xy.mean(axis=1, keepdims=True), compute_uv=False).T
        return float(np.mean(is_collinear(along**2, across**2)))

    def is_regular_grid(self) -> bool:
        """Return whether most queries have four neighbours at one common distance, as raster cells do."""
        squares = self.neighbours[:, 1:5, SQUARED_DISTANCE]
        is_regular = np.abs(squares / np.median(squares) - 1).max(axis=1) < 1e-3
        return squares.shape[1] == 4 and bool(is_regular.mean() > 0.75)


class NoiseMap(NamedTuple):
    """The noise in square cells, from a raster of the residuals of local planes.

    A cell's noise is the lower quartile of its planes', so a cliff or a few outliers do not raise it.
    """

    cells: np.ndarray  # NaN where there are too few planes
    cell_side: int  # in planes
    offset: tuple[int, int]  # the row and column of the first plane in its cell
    plane_shape: tuple[int, ...]

    @classmethod
    def from_residuals(
        cls, residuals: np.ndarray, counts: np.ndarray, origin: tuple[int, int], cell_side: int
    ) -> NoiseMap:
        """Summarise planes of `counts` points with RMS `residuals`, both of shape (rows, columns).

        `origin` is the global row and column of the first plane, so the cells of overlapping rasters align.
        """
        offset, (rows, columns) = (origin[0] % cell_side, origin[1] % cell_side), counts.shape
        cells = np.empty((-((rows + offset[0]) // -cell_side), -((columns + offset[1]) // -cell_side)))
        _fill_cell_noise(residuals, counts, cell_side, *offset, cells)
        return cls(cells, cell_side, offset, counts.shape)

    def estimate_background(self, survey_noise: float) -> np.ndarray:
        """Return the noise of the smoother terrain around each plane, or `survey_noise` where it is unknown.

        A break that is wider than a cell can inflate the estimate, so it is capped at twice `survey_noise`.
        """
        cells = np.nan_to_num(compute_lower_percentile(self.cells), nan=survey_noise)
        return self.expand_cells(np.clip(cells, MIN_NOISE_FRACTION * survey_noise, 2 * survey_noise))

    def expand_cells(self, cells: np.ndarray) -> np.ndarray:
        """Return the value in `cells`, of the map's shape, at each plane."""
        for axis, (start, length) in enumerate(zip(self.offset, self.plane_shape, strict=True)):
            cells = cells.take(np.arange(start, start + length) // self.cell_side, axis)
        return cells


class QuadraticFits(NamedTuple):
    """One quadratic for each of m queries. Each field has shape (m,), and is NaN where points are too few."""

    heights: np.ndarray  # at the query
    misfits: np.ndarray  # the variance of the points about the quadratic
    leverages: np.ndarray  # the variance of the height, divided by that of one point
    means: np.ndarray  # of the points' last column


def is_on_lines(along: float, across: float) -> bool:
    """Return whether points `along` apart, on lines that are `across` apart, count as a survey by lines."""
    return bool(across > LINE_RATIO * along)


def is_collinear(along_variances: np.ndarray, across_variances: np.ndarray) -> np.ndarray:
    """Return a mask of the point sets that lie on a line, from their variances along their principal axes."""
    return np.asarray(across_variances < MAX_LINE_ASPECT**2 * along_variances)


def round_estimate(value: float) -> float:
    """Round `value` to 2 significant figures, so that rounding error in the points does not change it."""
    return float(f"{value:.2g}")


def compute_lower_percentile(cells: np.ndarray) -> np.ndarray:
    """Return the 40th percentile of the finite `cells` (rows, columns) in the 3 x 3 window around each.

    A cliff may corrupt a row of cells, but not most of a window.
    """
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(cells, 1, constant_values=np.nan), (3, 3))
    ordered = np.sort(windows.reshape(*cells.shape, 9))
    last = np.maximum(np.isfinite(ordered).sum(axis=2, keepdims=True) - 1, 0)
    return np.take_along_axis(ordered, 2 * last // 5, 2)[..., 0]


def compute_residuals(
    points: np.ndarray, degree: int = 1, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit z by a polynomial in x and y of `degree` 1 or 2, in each group of `points` (..., k, 3 or more).

    `weights` (..., k) multiply the squared residuals. Return the residuals (..., k), and the number of terms
    (...) that each group determines.
    """
    weights = np.ones(points.shape[:-1]) if weights is None else weights
    fractions, roots = weights / weights.sum(axis=-1, keepdims=True), np.sqrt(weights)
    offsets = points[..., XYZ] - points[..., :1, XYZ]
    terms = offsets[..., XY] / (np.abs(offsets[..., XY]).max(axis=(-2, -1), keepdims=True) + 1e-300)
    if degree == 2:
        terms = np.concatenate([terms, terms[..., [X, X, Y]] * terms[..., [X, Y, Y]]], axis=-1)
    terms -= fractions[..., None, :] @ terms
    z = offsets[..., Z] - np.vecdot(fractions, offsets[..., Z])[..., None]
    basis, singular_values, _ = np.linalg.svd(terms * roots[..., None], full_matrices=False)
    is_determined = singular_values > RANK_TOLERANCE * singular_values[..., :1]
    fitted = np.matvec(basis, np.vecmat(z * roots, basis) * is_determined) / roots
    return z - fitted, 1 + is_determined.sum(axis=-1)


def fit_quadratics(points: np.ndarray, queries: np.ndarray, radius: float) -> QuadraticFits:
    """Fit `points` (n, 3 or more) around `queries` (m, 2 or more), with weights 1 - (distance / radius)²."""
    index = CellIndex.from_points(points, radius)
    return QuadraticFits(*_fit_quadratics(index, np.ascontiguousarray(queries[:, XY]), float(radius)))


@exact_kernel
def _fit_quadratics(index: CellIndex, queries: np.ndarray, radius: float) -> np.ndarray:
    constant, rhs = QUADRATIC_TERM_COUNT - 1, QUADRATIC_TERM_COUNT
    fits, sums = np.full((4, len(queries)), np.nan), np.empty((rhs + 1, rhs + 1))
    for q in range(len(queries)):
        for doubling in range(MAX_RADIUS_DOUBLINGS + 1):
            count, base_z, squared_weights, last_column = _sum_quadratic_terms(
                index, queries[q, X], queries[q, Y], radius * (1 << doubling), sums
            )
            if count < MIN_QUADRATIC_POINTS:
                continue
            weight, rank = sums[constant, constant], 0.0
            # The constant is eliminated last, which leaves its value and its variance in its own row.
            for a in range(rhs):
                pivot = sums[a, a] + QUADRATIC_RIDGE
                rank += pivot > 100 * QUADRATIC_RIDGE
                for b in range(a + 1, rhs + 1):
                    factor = sums[a, b] / pivot
                    for c in range(b, rhs + 1):
                        sums[b, c] -= factor * sums[a, c]
            pivot, mean_weight = sums[constant, constant] + QUADRATIC_RIDGE, squared_weights / weight
            fits[0, q] = base_z + sums[constant, rhs] / pivot
            fits[1, q] = max(sums[rhs, rhs], 0.0) / max(weight - 0.8 * rank * mean_weight, mean_weight)
            fits[2, q], fits[3, q] = mean_weight / pivot, last_column / count
            break
    return fits


@exact_kernel
def _sum_quadratic_terms(
    index: CellIndex, x: float, y: float, radius: float, sums: np.ndarray
) -> tuple[int, float, float, float]:
    """Set the upper triangle of `sums` to the normal equations of the points within `radius` of (x, y).

    Return their count, the z that was subtracted from them, and the sums of their squared weights and of
    their last column.
    """
    sums[:] = 0.0
    points, count, base_z, squared_weights, last_column, inverse = index.points, 0, 0.0, 0.0, 0.0, 1 / radius
    south, west = locate_cell(index, x - radius, y - radius)
    north, east = locate_cell(index, x + radius, y + radius)
    for row in range(south, north + 1):
        start, stop = find_row_span(index, row, west, east)
        for p in range(start, stop):
            u, v = (points[p, X] - x) * inverse, (points[p, Y] - y) * inverse
            weight = 1 - u * u - v * v
            if weight > 0:
                base_z = base_z if count else points[p, Z]
                count, squared_weights = count + 1, squared_weights + weight * weight
                last_column += points[p, -1]
                terms = (u * u, u * v, v * v, u, v, 1.0, points[p, Z] - base_z)
                for a in range(QUADRATIC_TERM_COUNT + 1):
                    for b in range(QUADRATIC_TERM_COUNT + 1):
                        if b >= a:
                            sums[a, b] += weight * terms[a] * terms[b]
    return count, base_z, squared_weights, last_column


@exact_kernel
def _fill_cell_noise(
    residuals: np.ndarray, counts: np.ndarray, side: int, row_offset: int, column_offset: int, out: np.ndarray
) -> None:
    """Set each cell of `out` from the lower quartile of its planes' unbiased variances."""
    variances = np.empty(side * side)
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            south, west, plane_count = row * side - row_offset, column * side - column_offset, 0
            for i in range(max(south, 0), min(south + side, counts.shape[0])):
                for j in range(max(west, 0), min(west + side, counts.shape[1])):
                    if counts[i, j] >= MIN_PLANE_POINTS:
                        variances[plane_count] = residuals[i, j] ** 2 * counts[i, j] / (counts[i, j] - 3)
                        plane_count += 1
            quartile = select_by_rank(variances[:plane_count], plane_count // 4)
            out[row, column] = (
                np.sqrt(quartile) / QUARTILE_RATIO if plane_count >= MIN_CELL_PLANES else np.nan
            )
