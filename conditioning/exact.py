"""Exact solution of small linear systems, with Python integers and Fractions."""

import math
from fractions import Fraction
from numbers import Rational
from typing import Any

import numpy as np

from conditioning.errors import RankDeficientError

MAX_SIZE = 64
# Elimination takes size³ products of numbers that grow to size · bits. This limit is a few seconds' work.
MAX_WORK = 2e13


def require_supported_size(size: int) -> None:
    """Raise ValueError if `size`, a matrix's row count, exceeds `MAX_SIZE`."""
    if size > MAX_SIZE:
        raise ValueError(
            f"The matrix has {size} rows, and this method takes up to {MAX_SIZE}. "
            "Use ScaledCholesky or estimate_condition for larger systems."
        )


def is_rational(array: np.ndarray) -> bool:
    """Return whether every entry of `array` is an integer or a Fraction."""
    return array.dtype.kind in "iu" or (
        array.dtype == object and all(isinstance(x, Rational) for x in array.flat)
    )


def to_fraction(value: Any) -> Fraction:
    """Return the Python or NumPy scalar `value` as an exact Fraction."""
    # NumPy's integers would overflow inside a Fraction.
    return Fraction(value.item() if isinstance(value, np.generic) else value)


def to_fractions(array: np.ndarray) -> np.ndarray:
    """Return `array` as an object array of exact Fractions."""
    return np.asarray(np.frompyfunc(to_fraction, 1, 1)(array))


def solve_bareiss(matrix: np.ndarray, right: np.ndarray) -> tuple[Fraction, np.ndarray | None]:
    """Return det(`matrix`) and `matrix`⁻¹ `right`, which is None if the determinant is 0.

    `matrix` has shape (n, n) and `right` (n, k). In Bareiss's elimination every entry remains a minor of the
    matrix, so every division is exact.
    """
    size = len(matrix)
    require_supported_size(size)
    fractions = np.hstack([to_fractions(matrix), to_fractions(right)])
    row_multipliers = [math.lcm(*(x.denominator for x in row)) for row in fractions]
    tableau = np.frompyfunc(int, 1, 1)(fractions * np.array(row_multipliers, dtype=object)[:, None])
    bit_count = max(x.bit_length() for x in tableau.flat)
    if size**5 * bit_count**2 > MAX_WORK:
        raise ValueError(
            f"Exact arithmetic on {size} rows of {bit_count}-bit numbers would take too long. "
            "Use a smaller matrix, or one whose entries span fewer orders of magnitude."
        )
    previous_pivot, sign = 1, 1
    for k in range(size):
        candidates = k + np.flatnonzero(tableau[k:, k])
        if not len(candidates):
            return Fraction(0), None
        if candidates[0] != k:
            tableau[[k, candidates[0]]], sign = tableau[[candidates[0], k]], -sign
        pivot, other_rows = tableau[k, k], np.arange(size) != k
        tableau[other_rows, k:] = (
            tableau[other_rows, k:] * pivot - np.outer(tableau[other_rows, k], tableau[k, k:])
        ) // previous_pivot
        previous_pivot = pivot
    return Fraction(sign * previous_pivot, math.prod(row_multipliers)), tableau[:, size:] * Fraction(
        1, previous_pivot
    )


def solve_exactly(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `matrix`⁻¹ `right` as Fractions, for shapes (n, n) and (n, k), or raise RankDeficientError."""
    _, solution = solve_bareiss(matrix, right)
    if solution is None:
        raise RankDeficientError("The matrix is singular: its determinant is 0. Remove dependent columns.")
    return solution
