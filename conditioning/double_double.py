"""Double-double arithmetic: a number is the unevaluated sum of two doubles, good to about 32 digits.

A scalar is a pair (high, low). An array has a leading axis of length 2 for the same two parts.
"""

import math
from typing import Any

import numpy as np
from numba import float64
from numba.extending import intrinsic

from terrafit_support.jit import exact_kernel

Pair = tuple[float, float]


def _emit_fma(_typing_context: Any, _a: Any, _b: Any, _c: Any) -> Any:
    """Return the Numba signature and code generator for a·b + c, rounded once."""
    return float64(float64, float64, float64), lambda _context, builder, _signature, args: builder.fma(*args)


def _emit_add_in_any_order(_typing_context: Any, _total: Any, _term: Any) -> Any:
    """Return the Numba signature and code generator for total + term.

    The compiler may reassociate this one sum, so that its loop vectorises.
    """
    return float64(float64, float64), lambda _context, builder, _signature, args: builder.fadd(
        *args, flags=["reassoc"]
    )


fma: Any = intrinsic(_emit_fma)
add_in_any_order: Any = intrinsic(_emit_add_in_any_order)


@exact_kernel
def two_sum(a: float, b: float) -> Pair:
    """Return `a` + `b` exactly, as the rounded sum and its error. This is the standard TwoSum algorithm."""
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


@exact_kernel
def _renormalise(high: float, low: float) -> Pair:
    total = high + low
    return total, low - (total - high)


@exact_kernel
def add(a: Pair, b: Pair) -> Pair:
    """Return `a` + `b`, with an error of about 1e-32 (|a| + |b|)."""
    high, low = two_sum(a[0], b[0])
    return two_sum(high, low + (a[1] + b[1]))


@exact_kernel
def negate(a: Pair) -> Pair:
    """Return -`a`."""
    return -a[0], -a[1]


@exact_kernel
def multiply(a: Pair, b: Pair) -> Pair:
    """Return `a` · `b`."""
    high = a[0] * b[0]
    return _renormalise(high, fma(a[0], b[1], fma(a[1], b[0], fma(a[0], b[0], -high))))


@exact_kernel
def invert(a: Pair) -> Pair:
    """Return 1 / `a`."""
    high = 1.0 / a[0]
    return _renormalise(high, high * fma(-high, a[1], fma(-high, a[0], 1.0)))


@exact_kernel
def compute_sqrt(a: float) -> Pair:
    """Return the square root of the double `a`, as a pair."""
    high = math.sqrt(a)
    return high, fma(-high, high, a) / (2 * high) if high > 0 else 0.0


@exact_kernel
def get_entry(matrix: np.ndarray, i: int, j: int) -> Pair:
    """Return entry (`i`, `j`) of `matrix` (2, rows, columns), as a pair."""
    return matrix[0, i, j], matrix[1, i, j]


@exact_kernel
def add_to_entry(matrix: np.ndarray, i: int, j: int, term: Pair) -> None:
    """Add `term` to entry (`i`, `j`) of `matrix` (2, rows, columns), in place."""
    matrix[0, i, j], matrix[1, i, j] = add(get_entry(matrix, i, j), term)


@exact_kernel
def _accumulate_matrix(total: np.ndarray, term: np.ndarray) -> None:
    for i in range(total.shape[1]):
        for j in range(total.shape[2]):
            add_to_entry(total, i, j, get_entry(term, i, j))


@exact_kernel
def _accumulate_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    for i in range(left.shape[1]):
        for k in range(left.shape[2]):
            factor = get_entry(left, i, k)
            if factor[0] != 0:
                for j in range(right.shape[2]):
                    add_to_entry(total, i, j, multiply(factor, get_entry(right, k, j)))


def from_doubles(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` (rows, columns) as a double-double array of shape (2, rows, columns)."""
    result = np.zeros((2, *matrix.shape))
    result[0] = matrix
    return result


def add_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return `a` + `b`, both of shape (2, rows, columns)."""
    total = a.copy()
    _accumulate_matrix(total, np.ascontiguousarray(b))
    return total


def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the product of `left` (2, n, k) and `right` (2, k, m), of shape (2, n, m)."""
    total = np.zeros((2, left.shape[1], right.shape[2]))
    _accumulate_product(total, np.ascontiguousarray(left), np.ascontiguousarray(right))
    return total


def change_basis(matrix: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Return T M Tᵀ for the symmetric M = `matrix` (2, n, n) and T = `transform` (2, m, n)."""
    return multiply_matrices(transform, multiply_matrices(transform, matrix).mT)
