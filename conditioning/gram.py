"""Accumulate and solve the Gram matrix [A | y]ᵀ W [A | y] of a least-squares problem.

The `add_*_rows` kernels add a batch of rows to the upper triangle of `gram`, a double-double matrix. An empty
`weights` means unit weights. The solvers take the full symmetric matrix, and skip dependent columns.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from conditioning import double_double as dd
from terrafit_support.jit import exact_kernel

# Rows are processed in blocks that fit in the L1 cache, transposed so that loops run along a column.
BLOCK_ROWS = 256

# A column is dependent when the others leave less than this fraction of its sum of squares unexplained. Each
# tolerance is 1e5 to 1e6 times the rounding error of the sums.
DOUBLE_DOUBLE_RANK_TOLERANCE = 1e-24
DOUBLE_RANK_TOLERANCE = 1e-11


@exact_kernel
def _split_product(a: float, b: float, splitter: float) -> dd.Pair:
    """Split `a` · `b` into a multiple of the ulp of `splitter`, and the remainder."""
    coarse = dd.fma(a, b, splitter) - splitter
    return coarse, dd.fma(a, b, -coarse)


@exact_kernel
def _add_block(
    gram: np.ndarray,
    block: np.ndarray,
    row_count: int,
    norms: np.ndarray,
    has_low: bool,  # noqa: FBT001
) -> None:
    """Add the inner products of the columns of `block`, each accurate to about 1e-30 of their norms' product.

    By Cauchy-Schwarz no partial sum exceeds a third of `splitter`, so the coarse parts add exactly, in any
    order. That takes five vector operations per product, half as many as a compensated sum. `has_low` says
    whether the low parts of `block` can be non-zero. `norms` is scratch space.
    """
    for i in range(len(norms)):
        square = 0.0
        for row in range(row_count):
            square = dd.add_in_any_order(square, block[0, i, row] * block[0, i, row])
        norms[i] = math.sqrt(square)
    for i in range(len(norms)):
        for j in range(i, len(norms)):
            splitter = 3 * norms[i] * norms[j]
            high = low = 0.0
            if has_low:
                for row in range(row_count):
                    a, b = block[0, i, row], block[0, j, row]
                    coarse, remainder = _split_product(a, b, splitter)
                    high = dd.add_in_any_order(high, coarse)
                    low = dd.add_in_any_order(
                        low, dd.fma(a, block[1, j, row], dd.fma(b, block[1, i, row], remainder))
                    )
            else:
                for row in range(row_count):
                    coarse, remainder = _split_product(block[0, i, row], block[0, j, row], splitter)
                    high = dd.add_in_any_order(high, coarse)
                    low = dd.add_in_any_order(low, remainder)
            dd.add_to_entry(gram, i, j, (high, low))


@exact_kernel
def _apply_weights(block: np.ndarray, weights: np.ndarray, roots: np.ndarray) -> None:
    """Multiply each row of `block` by the square root of its entry in `weights`. `roots` is scratch space."""
    for row in range(len(weights)):
        roots[0, row], roots[1, row] = dd.compute_sqrt(weights[row])
    for i in range(block.shape[1]):
        for row in range(len(weights)):
            block[0, i, row], block[1, i, row] = dd.multiply(
                (block[0, i, row], block[1, i, row]), (roots[0, row], roots[1, row])
            )


@exact_kernel
def _load_column(block: np.ndarray, column: int, source: np.ndarray) -> None:
    for row in range(len(source)):
        block[0, column, row] = source[row]


@exact_kernel
def add_design_rows(gram: np.ndarray, design: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
    """Add `design` (n, columns) and `values` (n,) with `weights` to `gram` (2, columns + 1, columns + 1)."""
    column_count = design.shape[1]
    block, roots, norms = (
        np.zeros((2, column_count + 1, BLOCK_ROWS)),
        np.zeros((2, BLOCK_ROWS)),
        np.zeros(column_count + 1),
    )
    for start in range(0, len(values), BLOCK_ROWS):
        design_block = design[start : start + BLOCK_ROWS]
        for i in range(column_count):
            for row in range(len(design_block)):
                block[0, i, row] = design_block[row, i]
        _load_column(block, column_count, values[start : start + BLOCK_ROWS])
        if len(weights):
            block[1] = 0.0
            _apply_weights(block, weights[start : start + BLOCK_ROWS], roots)
        _add_block(gram, block, len(design_block), norms, has_low=len(weights) > 0)


@exact_kernel
def add_monomial_rows(
    gram: np.ndarray,
    coordinates: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    origin: np.ndarray,
    recurrence: np.ndarray,
) -> None:
    """Add to `gram` the rows whose columns are monomials of `coordinates` (axes, n) minus `origin` (axes,).

    `values` and `weights` have shape (n,). Monomial 0 is the constant, and row k of `recurrence` gives the
    parent monomial and the axis whose product is monomial k.
    """
    column_count = len(recurrence)
    block, roots, norms = (
        np.zeros((2, column_count + 1, BLOCK_ROWS)),
        np.zeros((2, BLOCK_ROWS)),
        np.zeros(column_count + 1),
    )
    for start in range(0, len(values), BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, len(values) - start)
        for row in range(row_count):
            block[0, 0, row], block[1, 0, row], block[1, column_count, row] = 1.0, 0.0, 0.0
        for k in range(1, column_count):
            parent, axis = recurrence[k, 0], recurrence[k, 1]
            axis_values, shift = coordinates[axis, start : start + BLOCK_ROWS], -origin[axis]
            high, low, parent_high, parent_low = block[0, k], block[1, k], block[0, parent], block[1, parent]
            for row in range(row_count):
                high[row], low[row] = dd.multiply(
                    (parent_high[row], parent_low[row]), dd.two_sum(axis_values[row], shift)
                )
        _load_column(block, column_count, values[start : start + BLOCK_ROWS])
        if len(weights):
            _apply_weights(block, weights[start : start + BLOCK_ROWS], roots)
        _add_block(gram, block, row_count, norms, has_low=True)


class GramSolution(NamedTuple):
    """A double-double solution. Its entries for dependent columns are zero."""

    coefficients: np.ndarray  # Shape (2, columns, 1).
    inverse: np.ndarray  # The inverse of AᵀA, of shape (2, columns, columns).
    residual: float  # The residual sum of squares.
    is_independent: np.ndarray  # Shape (columns,).


@exact_kernel
def _is_pivot_acceptable(
    tableau: np.ndarray, min_pivots: np.ndarray, is_independent: np.ndarray, k: int
) -> bool:
    """Return whether column `k` and every accepted column would each remain independent of the rest.

    A column is independent if its squared distance from the span of the others exceeds its entry of
    `min_pivots`.
    """
    pivot = tableau[0, k, k]
    if not pivot > min_pivots[k]:
        return False
    for j in range(k):
        inverse_diagonal = tableau[0, j, k] * (tableau[0, j, k] / pivot) - tableau[0, j, j]
        if is_independent[j] and inverse_diagonal * min_pivots[j] > 1:
            return False
    return True


@exact_kernel
def _sweep(
    tableau: np.ndarray, min_pivots: np.ndarray, is_independent: np.ndarray, pivot_row: np.ndarray
) -> None:
    """Apply symmetric Gauss-Jordan steps to `tableau`, in place.

    They turn [[B, b], [bᵀ, c]] into [[-B⁻¹, B⁻¹b], [bᵀB⁻¹, c - bᵀB⁻¹b]].
    """
    size = tableau.shape[1]
    for k in range(size - 1):
        is_independent[k] = _is_pivot_acceptable(tableau, min_pivots, is_independent, k)
        if not is_independent[k]:
            continue
        inverse_pivot = dd.invert(dd.get_entry(tableau, k, k))
        # With the pivot set to -1 and its row and column cleared, one update formula covers every entry.
        tableau[0, k, k], tableau[1, k, k] = -1.0, 0.0
        for part in range(2):
            for j in range(size):
                pivot_row[part, j] = tableau[part, k, j]
                tableau[part, k, j] = tableau[part, j, k] = 0.0
        for i in range(size):
            factor = dd.negate(dd.multiply((pivot_row[0, i], pivot_row[1, i]), inverse_pivot))
            for j in range(size):
                dd.add_to_entry(tableau, i, j, dd.multiply(factor, (pivot_row[0, j], pivot_row[1, j])))


def solve_double_double(gram: np.ndarray, noise: np.ndarray | float) -> GramSolution:
    """Solve `gram` (2, columns + 1, columns + 1) in double-double arithmetic.

    Columns are eliminated in order, so the later of two dependent ones is dropped. `noise` is the sum of
    squares in each column that may be due to rounding of the input.
    """
    min_pivots = DOUBLE_DOUBLE_RANK_TOLERANCE * gram[0].diagonal()[:-1] + noise
    tableau, is_independent = gram.copy(), np.zeros(gram.shape[1] - 1, dtype=bool)
    _sweep(tableau, min_pivots, is_independent, np.empty(gram.shape[:2]))
    coefficients = np.where(is_independent[:, None], tableau[:, :-1, -1:], 0.0)
    inverse = np.where(np.outer(is_independent, is_independent), -tableau[:, :-1, :-1], 0.0)
    return GramSolution(coefficients, inverse, max(float(tableau[0, -1, -1]), 0.0), is_independent)


def solve_double(gram: np.ndarray) -> GramSolution:
    """Solve `gram` (2, columns + 1, columns + 1) in doubles, by LAPACK's pivoted Cholesky factorisation.

    The matrix is scaled to a unit diagonal, so that the rank does not depend on units.
    """
    normal, right = gram[0, :-1, :-1], gram[0, :-1, -1]
    scale = 1 / np.sqrt(np.where(normal.diagonal() > 0, normal.diagonal(), 1.0))
    factor, pivots, rank, _ = lapack.dpstrf(normal * np.outer(scale, scale), tol=DOUBLE_RANK_TOLERANCE)
    order, factor = pivots[:rank] - 1, factor[:rank, :rank]
    coefficients, inverse = np.zeros(len(right)), np.zeros(normal.shape)
    if rank:
        scale = scale[order]
        coefficients[order] = scale * lapack.dpotrs(factor, scale * right[order])[0]
        upper = np.triu(lapack.dpotri(factor)[0])
        inverse[np.ix_(order, order)] = (upper + np.triu(upper, 1).T) * np.outer(scale, scale)
    residual = max(float(gram[0, -1, -1] - right @ coefficients), 0.0)
    is_independent = np.isin(np.arange(len(right)), order)
    return GramSolution(
        dd.from_doubles(coefficients[:, None]), dd.from_doubles(inverse), residual, is_independent
    )
