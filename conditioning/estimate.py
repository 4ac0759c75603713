"""Estimate the condition of a large symmetric positive definite system, by Lanczos iteration."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal, norm
from scipy.sparse.linalg import LinearOperator

from conditioning.checks import require_integer, require_square
from conditioning.scaling import Matrix, is_sparse, symmetric_scale
from conditioning.stencil import stencil_to_sparse

Operator = Callable[[np.ndarray], np.ndarray]


EIGENVALUE_TOLERANCE = 0.02
MAX_STEPS = 100_000
# Products in doubles cannot resolve an eigenvalue below this fraction of the largest.
MIN_EIGENVALUE_RATIO = 1e-14


class RitzValue(NamedTuple):
    """An eigenvalue estimate from Lanczos iteration."""

    value: float
    has_converged: bool


def _compute_ritz_value(
    diagonal: list[float], off_diagonal: list[float], index: int, tolerance: float
) -> RitzValue:
    magnitude = max(map(abs, diagonal + off_diagonal)) or 1.0  # LAPACK squares the entries.
    values, vectors = eigh_tridiagonal(
        np.divide(diagonal, magnitude),
        np.divide(off_diagonal[:-1], magnitude),
        select="i",
        select_range=(index, index),
    )
    value = float(values[0] * magnitude)
    return RitzValue(value, bool(off_diagonal[-1] * abs(vectors[-1, 0]) <= tolerance * abs(value)))


def estimate_extreme_eigenvalues(
    matvec: Operator, size: int, max_steps: int, tolerance: float, *, needs_smallest: bool = False
) -> tuple[RitzValue, RitzValue]:
    """Return the smallest and largest Ritz values of the symmetric operator `matvec`, of order `size`.

    They approach the ends of the spectrum from inside. A value has converged when an eigenvalue lies within
    the relative `tolerance` of it. The iteration stops after `max_steps`, or when the largest has converged
    and, with `needs_smallest`, the smallest too. It stores only a few vectors, and starts from a seeded
    random one.
    """
    vector, previous = np.random.default_rng(0).normal(size=size), np.zeros(size)
    vector /= np.linalg.norm(vector)
    diagonal: list[float] = []
    off_diagonal: list[float] = []
    for step in range(max_steps):
        residual = np.ravel(matvec(vector)) - (off_diagonal[-1] if off_diagonal else 0.0) * previous
        diagonal.append(float(vector @ residual))
        if not np.isfinite(diagonal[-1]):
            raise ValueError(f"A product with the matrix gave {diagonal[-1]}. Pass one with finite entries.")
        residual -= diagonal[-1] * vector
        off_diagonal.append(float(norm(residual)))
        is_exhausted = off_diagonal[-1] <= 1e-15 * abs(diagonal[-1])
        # The first few Ritz values can pass the test while still in a cluster far from the spectrum's end.
        if is_exhausted or step == max_steps - 1 or (step >= 4 and step % (1 + step // 20) == 0):
            smallest, largest = (
                _compute_ritz_value(diagonal, off_diagonal, index, tolerance) for index in (0, step)
            )
            if is_exhausted or (largest.has_converged and (smallest.has_converged or not needs_smallest)):
                break
        previous, vector = vector, residual / off_diagonal[-1]
    return smallest, largest


@dataclass(frozen=True)
class ConditionEstimate:
    """Lower bounds on 2-norm condition numbers. If `converged`, they are usually within 10%."""

    unscaled: float
    symmetric: float
    converged: bool


def _estimate_scaled_condition(
    matvec: Operator, solve: Operator | None, scale: np.ndarray, max_steps: int
) -> tuple[float, bool]:
    """Return the condition number of S B S with S = diag(`scale`), and whether the estimate converged."""
    smallest, largest = estimate_extreme_eigenvalues(
        lambda vector: scale * matvec(scale * vector),
        len(scale),
        max_steps,
        EIGENVALUE_TOLERANCE,
        needs_smallest=not solve,
    )
    min_eigenvalue = MIN_EIGENVALUE_RATIO * largest.value
    if largest.value <= 0 or smallest.value < -100 * min_eigenvalue:
        raise ValueError(
            f"The matrix has an eigenvalue of {smallest.value:.3g} or less, so it is not positive definite. "
            "Use condition_numbers for a general matrix."
        )
    if solve is None:
        is_resolved = smallest.has_converged and smallest.value > min_eigenvalue
        return largest.value / max(smallest.value, min_eigenvalue), largest.has_converged and is_resolved
    _, inverse_norm = estimate_extreme_eigenvalues(
        lambda vector: solve(vector / scale) / scale, len(scale), max_steps, EIGENVALUE_TOLERANCE
    )
    return largest.value * inverse_norm.value, largest.has_converged and inverse_norm.has_converged


def estimate_condition(
    matrix: Matrix, *, solve: Operator | None = None, scale: np.ndarray | None = None, steps: int = 300
) -> ConditionEstimate:
    """Estimate the condition of B, and of S B S with S = diag(`scale`), from matrix-vector products.

    `matrix` is the unscaled B: dense, sparse, a stencil or a SciPy LinearOperator. `scale` defaults to
    q^-1/2, and is required for an operator. Vectors are flat, and exclude a stencil's margin.

    `solve(b)` returns B⁻¹b. With it, about 20 solves and 40 products measure any condition number. Without
    it, at most 2 · `steps` products are computed, which converge up to a condition number of about
    `steps² / 10`.
    """
    require_integer("steps", steps, 1, MAX_STEPS)
    if isinstance(matrix, LinearOperator):
        if scale is None:
            raise ValueError("An operator does not expose its column maxima. Pass `scale`, which is q^-1/2.")
    elif not is_sparse(matrix):
        matrix = stencil_to_sparse(matrix) if np.ndim(matrix) == 4 else np.asarray(matrix, dtype=float)
    require_square(matrix.shape)
    scale = symmetric_scale(matrix) if scale is None else np.asarray(scale, dtype=float)
    if scale.shape != matrix.shape[:1]:
        raise ValueError(
            f"`scale` has shape {scale.shape}. Pass one number for each of {matrix.shape[0]} rows."
        )
    if (invalid_columns := np.flatnonzero(~((scale > 0) & (scale < math.inf)))).size:
        raise ValueError(
            f"The scale of column {invalid_columns[0]} is {scale[invalid_columns[0]]}. "
            "Pass a finite matrix and a positive scale."
        )
    unscaled, has_unscaled_converged = _estimate_scaled_condition(
        matrix.dot, solve, np.ones(len(scale)), steps
    )
    symmetric, has_symmetric_converged = _estimate_scaled_condition(matrix.dot, solve, scale, steps)
    return ConditionEstimate(unscaled, symmetric, has_unscaled_converged and has_symmetric_converged)
