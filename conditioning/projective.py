"""Skala's projective form: B ξ = b as the homogeneous system [-b | B] ζ = 0, where ξ_j = ζ_j / ζ_0."""

import numpy as np
from numpy.typing import ArrayLike

from conditioning.checks import as_finite_array, require_square
from conditioning.errors import RankDeficientError
from conditioning.exact import is_rational, require_supported_size, solve_bareiss, to_fractions
from conditioning.scaling import scale_columns

# Beyond this condition number, at the best scaling, doubles keep fewer than three digits.
MAX_CONDITION = 1e13


def _simplify_fractions(fractions: np.ndarray) -> np.ndarray:
    """Return `fractions` with each entry whose denominator is 1 converted to an int."""
    return np.asarray(np.frompyfunc(lambda x: x.numerator if x.denominator == 1 else x, 1, 1)(fractions))


def homogeneous_system(matrix: ArrayLike, right_side: ArrayLike) -> np.ndarray:
    """Return [-b | B], of shape (m, m + 1), for B = `matrix` and b = `right_side`.

    The result is exact if both contain only integers or Fractions, and otherwise floats.
    """
    left, right = as_finite_array("matrix", matrix, 2), as_finite_array("right_side", right_side, 1)
    require_square(left.shape)
    if len(right) != len(left):
        raise ValueError(f"`right_side` has {len(right)} entries. Pass one for each of the {len(left)} rows.")
    if is_rational(left) and is_rational(right):
        return _simplify_fractions(np.column_stack([-to_fractions(right), to_fractions(left)]))
    return np.column_stack([-right.astype(float), left.astype(float)])


def _compute_exact_outer_product(rows: np.ndarray) -> np.ndarray:
    # By Cramer's rule, one non-zero minor and the solution of its system give all the other minors.
    for j in range(rows.shape[1]):
        minor, solution = solve_bareiss(np.delete(rows, j, axis=1), rows[:, [j]])
        if solution is not None:
            return _simplify_fractions(np.insert(-solution[:, 0], j, 1) * minor * (-1) ** j)
    return np.zeros(rows.shape[1], dtype=object)


def outer_product(rows: ArrayLike) -> np.ndarray:
    """Return β_1 ∧ ... ∧ β_m for `rows` of shape (m, m + 1): entry j is (-1)^j det(rows without column j).

    It is orthogonal to every row. Integers and Fractions give exact results of any magnitude. Floats raise
    OverflowError if a determinant is outside their range.
    """
    vectors = as_finite_array("rows", rows, 2)
    if len(vectors) == 0 or vectors.shape[1] != len(vectors) + 1:
        raise ValueError(f"`rows` has shape {vectors.shape}. Pass m rows of length m + 1.")
    require_supported_size(len(vectors))
    if is_rational(vectors):
        return _compute_exact_outer_product(vectors)
    minors = np.array([np.delete(vectors, j, axis=1) for j in range(vectors.shape[1])], dtype=float)
    signs, logarithms = np.linalg.slogdet(minors)
    if (is_out_of_range := (signs != 0) & (np.abs(logarithms) > -np.log(np.finfo(float).tiny))).any():
        raise OverflowError(
            f"A determinant near 1e{logarithms[is_out_of_range][0] / np.log(10):.0f} does not fit "
            "in a double. Scale the columns, or pass integers or Fractions."
        )
    cofactors: np.ndarray = (-1.0) ** np.arange(len(minors)) * signs * np.exp(logarithms)
    return cofactors


def _is_singular_in_doubles(matrix: np.ndarray) -> bool:
    """Return whether the spectral radius of |B⁻¹| |B|, for B = `matrix`, exceeds `MAX_CONDITION`.

    That radius is the minimum condition number over all scalings.
    """
    try:
        return bool(
            np.abs(np.linalg.eigvals(np.abs(np.linalg.inv(matrix)) @ np.abs(matrix))).max() > MAX_CONDITION
        )
    except np.linalg.LinAlgError:
        return True


def solve_projective(matrix: ArrayLike, right_side: ArrayLike, *, scaled: bool = True) -> np.ndarray:
    """Solve the small system `matrix` ξ = `right_side` by the outer product.

    Integers and Fractions give exact Fractions. With floats and `scaled`, each column of [-b | B] is divided
    by its q, and ξ_j = (q_0 / q_j) ζ'_j / ζ'_0. Raises RankDeficientError for a singular matrix.
    """
    system = homogeneous_system(matrix, right_side)
    require_supported_size(len(system))
    if is_rational(system):
        homogeneous = to_fractions(outer_product(system))
        if homogeneous[0] != 0:
            return np.asarray(homogeneous[1:] / homogeneous[0])
    elif not _is_singular_in_doubles(system[:, 1:]):
        system, q = scale_columns(system) if scaled else (system, np.ones(system.shape[1]))
        homogeneous = outer_product(system)
        return np.asarray(homogeneous[1:] / homogeneous[0] * (q[0] / q[1:]))
    raise RankDeficientError(
        "The matrix is singular to the precision of its entries: ζ_0 is indistinguishable from 0. "
        "Remove dependent columns, or pass exact entries as integers or Fractions."
    )
