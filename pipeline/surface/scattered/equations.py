"""Normal equations and evaluation of radial basis functions on scattered centres, plus a polynomial."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from conditioning.cholesky import ScaledCholesky
from conditioning.estimate import ConditionEstimate
from conditioning.polynomials import Monomials
from lssvm.kernels import gaussian, matern32, matern52, wendland_c2
from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import get_bucket_starts, sort_into_buckets
from pipeline.spatial.columns import X, Y
from terrafit_support.jit import exact_kernel, fast_kernel

# The maximum number of points in one dense design matrix. A heuristic that keeps the matrix small.
MAX_BATCH_POINTS = 1024
# Each diagonal entry is increased by this fraction, so that rounding cannot make the matrix indefinite. A
# heuristic: well above float64 rounding, and too small to smooth the surface.
RELATIVE_JITTER = 1e-11
WENDLAND, GAUSSIAN, MATERN32, MATERN52 = range(4)
RADIUS, COEFFICIENT = range(2, 4)  # A centre's columns after x and y. Only a stored one has the last.


class RadialProfile(NamedTuple):
    """A kernel k, evaluated as k(cutoff r / radius) - k(cutoff) inside a centre's radius, else zero."""

    code: int
    cutoff: float  # The argument at which k is at most 1e-4.
    support: float  # The radius, in local centre spacings. A heuristic for each kernel.


PROFILES = {
    "wendland": RadialProfile(WENDLAND, 1.0, 6.0),
    "gaussian": RadialProfile(GAUSSIAN, 4.0, 6.0),
    "matern32": RadialProfile(MATERN32, 6.8, 10.0),
    "matern52": RadialProfile(MATERN52, 6.2, 9.0),
}


class RadialFunctions(NamedTuple):
    """One radial function per centre, plus the monomials up to `degree`."""

    centres: np.ndarray  # Rows of (x, y, radius).
    profile: RadialProfile
    degree: int
    unit: float  # The length that the polynomial's x and y are divided by.

    def evaluate_monomials(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the monomials at `x` and `y`, of shape (n,), with shape (monomial_count, n)."""
        u, v = x / self.unit, y / self.unit
        return np.array([u**i * v**j for i, j in Monomials.from_degree(self.degree, 2).powers])

    @property
    def monomial_count(self) -> int:
        """The number of terms of the polynomial."""
        return (self.degree + 1) * (self.degree + 2) // 2


class SparseBlock(NamedTuple):
    """The upper triangle of [A z]ᵀW[A z] for some points, as its nonzero entries. Blocks add up."""

    rows: np.ndarray
    columns: np.ndarray
    sums: np.ndarray


class DenseSolution(NamedTuple):
    """The solution of the normal equations, with its diagnostics."""

    coefficients: np.ndarray  # Those of the centres, then those of the polynomial.
    residual: float  # The weighted RMS.
    condition: ConditionEstimate


def assemble_block(basis: RadialFunctions, box: Box, batches: Iterable[np.ndarray]) -> SparseBlock:
    """Return the normal equations of `basis` for (n, 4) `batches` of weighted points, all in `box`."""
    nearby_indices = _find_intersecting_centres(basis.centres, *box)
    centres, extra_columns = basis.centres[nearby_indices], np.arange(basis.monomial_count + 1)
    total = np.zeros((len(nearby_indices) + len(extra_columns),) * 2)
    for batch in batches:
        for centre_indices, (x, y, z, weights) in _group_points(centres, batch):
            design = np.empty((len(centre_indices) + len(extra_columns), len(x)))
            _fill_design_matrix(
                basis.profile.code, basis.profile.cutoff, centres[centre_indices], x, y, design
            )
            design[len(centre_indices) : -1], design[-1] = basis.evaluate_monomials(x, y), z
            if (weights != 1).any():
                design *= np.sqrt(weights)
            _add_upper_triangle(
                total,
                np.concatenate([centre_indices, len(nearby_indices) + extra_columns]),
                design @ design.T,
            )
    indices = np.concatenate([nearby_indices, len(basis.centres) + extra_columns]).astype(np.int32)
    rows, columns = np.nonzero(total)
    return SparseBlock(indices[rows], indices[columns], total[rows, columns])


def reduce_and_solve(
    basis: RadialFunctions, blocks: Sequence[SparseBlock], smoothing: float
) -> DenseSolution:
    """Sum the `blocks` of `basis`, and minimise the weighted |A c - z|² + `smoothing` |c|².

    The penalty excludes the polynomial. Raise RankDeficientError if the points do not determine the
    polynomial.
    """
    centre_count = len(basis.centres)
    size = centre_count + basis.monomial_count
    matrix, last_column = np.zeros((size, size)), np.zeros(size + 1)
    for block in blocks:
        _add_block(matrix, last_column, *block)
    rhs, height_sum_of_squares = last_column[:-1], last_column[-1]
    # The total weight, since the constant term's column is all ones.
    total_weight = matrix[centre_count, centre_count]
    penalty = smoothing + RELATIVE_JITTER * matrix.diagonal()[:centre_count]
    matrix[np.diag_indices(centre_count)] += penalty
    factor = ScaledCholesky(matrix, overwrite=True)
    solution = factor.solve(rhs)
    residual_sum_of_squares = height_sum_of_squares - solution @ rhs - penalty @ solution[:centre_count] ** 2
    return DenseSolution(
        solution, float(np.sqrt(max(residual_sum_of_squares, 0) / total_weight)), factor.condition()
    )


def evaluate_surface(
    basis: RadialFunctions, coefficients: np.ndarray, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """Return the sum of `basis` times `coefficients` at `x` and `y`, of shape (n,).

    Non-finite coordinates give NaN.
    """
    centres = basis.centres
    with np.errstate(invalid="ignore", over="ignore"):
        heights: np.ndarray = coefficients[len(centres) :] @ basis.evaluate_monomials(x, y)
    heights[~(np.isfinite(x) & np.isfinite(y))] = np.nan
    support_box = Box.from_points(centres).buffer(centres[:, RADIUS].max())
    for centre_indices, (u, v, rows) in _group_points(
        centres, support_box.select(np.column_stack([x, y, np.arange(len(x))]))
    ):
        values = np.empty((len(centre_indices), len(u)))
        _fill_design_matrix(basis.profile.code, basis.profile.cutoff, centres[centre_indices], u, v, values)
        heights[rows.astype(np.int64)] += np.einsum("i,ij", coefficients[centre_indices], values)
    return heights


def _group_points(centres: np.ndarray, points: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split `points` into spatial groups of at most MAX_BATCH_POINTS.

    Yield the indices of the `centres` whose support intersects each group, and its points, with shape
    (columns, n).
    """
    if len(points):
        ordered, buckets = sort_into_buckets(points)
        for start, (*box, stop) in zip(get_bucket_starts(buckets), buckets.tolist(), strict=True):
            centre_indices = _find_intersecting_centres(centres, *box)
            for first in range(start, int(stop), MAX_BATCH_POINTS):
                yield centre_indices, ordered[first : min(first + MAX_BATCH_POINTS, int(stop))].T.copy()


@exact_kernel
def _find_intersecting_centres(
    centres: np.ndarray, west: float, south: float, east: float, north: float
) -> np.ndarray:
    """Return the indices of the `centres` whose support intersects the box."""
    indices, count = np.empty(len(centres), np.int64), 0
    for c in range(len(centres)):
        x, y = centres[c, X], centres[c, Y]
        indices[count] = c
        count += (
            max(west - x, x - east, 0.0) ** 2 + max(south - y, y - north, 0.0) ** 2 < centres[c, RADIUS] ** 2
        )
    return indices[:count]


@fast_kernel
def _fill_design_matrix(
    code: int, cutoff: float, centres: np.ndarray, x: np.ndarray, y: np.ndarray, out: np.ndarray
) -> None:
    """Set out[c, p] to centre c's function at point p. Each kernel has its own loop, so it vectorises."""
    for c in range(len(centres)):
        row, cx, cy, scale = out[c], centres[c, X], centres[c, Y], cutoff / centres[c, RADIUS]
        for p in range(len(x)):
            row[p] = min(scale * np.sqrt((x[p] - cx) ** 2 + (y[p] - cy) ** 2), cutoff)
        if code == WENDLAND:
            for p in range(len(x)):
                row[p] = wendland_c2(row[p])
        elif code == GAUSSIAN:
            for p in range(len(x)):
                row[p] = gaussian(row[p]) - gaussian(cutoff) if row[p] < cutoff else 0.0
        elif code == MATERN32:
            for p in range(len(x)):
                row[p] = matern32(row[p]) - matern32(cutoff) if row[p] < cutoff else 0.0
        else:
            for p in range(len(x)):
                row[p] = matern52(row[p]) - matern52(cutoff) if row[p] < cutoff else 0.0


@fast_kernel
def _add_upper_triangle(total: np.ndarray, indices: np.ndarray, products: np.ndarray) -> None:
    for i in range(len(indices)):
        row = total[indices[i]]
        for j in range(i, len(indices)):
            row[indices[j]] += products[i, j]


@fast_kernel
def _add_block(
    matrix: np.ndarray, last_column: np.ndarray, rows: np.ndarray, columns: np.ndarray, sums: np.ndarray
) -> None:
    for k in range(len(sums)):
        i, j = rows[k], columns[k]
        if j == len(matrix):
            last_column[i] += sums[k]
        else:
            matrix[i, j] += sums[k]
            matrix[j, i] = matrix[i, j]
