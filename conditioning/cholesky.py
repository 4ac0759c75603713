"""Dense symmetric positive definite systems, scaled by q^-1/2 and factorised by LAPACK."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import blas, lapack
from scipy.sparse.linalg import LinearOperator

from conditioning.checks import as_real_array, require_finite, require_square
from conditioning.errors import RankDeficientError
from conditioning.estimate import (
    MIN_EIGENVALUE_RATIO,
    ConditionEstimate,
    estimate_condition,
    estimate_extreme_eigenvalues,
)
from conditioning.scaling import Matrix, is_sparse, symmetric_scale

MAX_SIZE = 30_000  # A dense matrix of this order takes 7.2 GB.


def _to_column_major(matrix: Matrix, *, overwrite: bool) -> np.ndarray:
    """Return the symmetric `matrix` in Fortran order. A C-ordered one is transposed, which avoids a copy."""
    if is_sparse(matrix):
        dense = matrix.astype(float).toarray()
    else:
        dense = np.asarray(as_real_array("matrix", matrix, 2))
        dense = np.array(dense, dtype=float, copy=None if overwrite and dense.flags.writeable else True)
    return dense.T if dense.flags.c_contiguous else np.asfortranarray(dense)


def _require_symmetric(scaled: np.ndarray) -> None:
    probe = np.random.default_rng(0).normal(size=len(scaled))
    product = scaled @ probe
    if (asymmetry := np.linalg.norm(product - probe @ scaled)) > 1e-9 * np.linalg.norm(product):
        raise ValueError(
            f"`matrix` is not symmetric: once scaled, its asymmetry is {asymmetry:.3g}. Fill both triangles."
        )


class ScaledCholesky:
    """The Cholesky factor of S B S, where S = diag(q^-1/2), for any number of right-hand sides.

    `matrix` is B, dense or sparse; the factor is dense. With `overwrite`, a contiguous float64 matrix is
    factorised in place and no copy is made. Raises RankDeficientError if B is singular or indefinite in
    doubles.
    """

    def __init__(self, matrix: Matrix, *, overwrite: bool = False) -> None:
        require_square(np.shape(matrix))
        if (size := np.shape(matrix)[0]) > MAX_SIZE:
            raise ValueError(
                f"`matrix` has {size} rows, and the limit is {MAX_SIZE}. Use an iterative solver."
            )
        scaled = _to_column_major(matrix, overwrite=overwrite)
        self.scale = symmetric_scale(scaled)
        if not (self.scale > 0).all():
            require_finite("matrix", scaled)
        diagonal = scaled.diagonal().copy()
        scaled *= self.scale
        scaled *= self.scale[:, None]
        _require_symmetric(scaled)
        self._factor, failed_minor = lapack.dpotrf(scaled, lower=True, clean=False, overwrite_a=True)
        if failed_minor:
            raise self._make_singular_error(failed_minor - 1)
        # Rounding can leave a singular matrix with positive pivots. Its inverse is then huge.
        roots = np.sqrt(diagonal)
        _, inverse_norm = estimate_extreme_eigenvalues(
            lambda v: roots * self.solve(roots * v), size, max_steps=3, tolerance=0
        )
        if inverse_norm.value * MIN_EIGENVALUE_RATIO > 1:
            raise self._make_singular_error(int(np.argmin(self._factor.diagonal() / (roots * self.scale))))

    @staticmethod
    def _make_singular_error(column: int) -> RankDeficientError:
        return RankDeficientError(
            f"The matrix is singular or indefinite to working precision, at column {column}. "
            "Remove unknowns that the data do not determine, or add a penalty to the diagonal.",
            dependent=[column],
        )

    def solve(self, right_side: ArrayLike) -> np.ndarray:
        """Return B⁻¹b for b = `right_side`, of shape (size,) or (size, count)."""
        right = np.asarray(right_side)
        if right.ndim not in (1, 2) or len(right) != len(self.scale):
            raise ValueError(f"`right_side` has shape {right.shape}. Pass {len(self.scale)} rows.")
        require_finite("right_side", as_real_array("right_side", right, right.ndim))
        if right.ndim == 2:
            scale = self.scale[:, None]
            solution: np.ndarray = scale * lapack.dpotrs(self._factor, scale * right, lower=True)[0]
            return solution
        intermediate = blas.dtrsv(self._factor, self.scale * right, lower=True)
        solution = self.scale * blas.dtrsv(self._factor, intermediate, lower=True, trans=1)
        return solution

    def _multiply(self, vector: np.ndarray) -> np.ndarray:
        intermediate = blas.dtrmv(self._factor, vector / self.scale, lower=True, trans=1)
        product: np.ndarray = blas.dtrmv(self._factor, intermediate, lower=True) / self.scale
        return product

    def condition(self) -> ConditionEstimate:
        """Estimate the condition of B before and after scaling, from the factor alone."""
        operator = LinearOperator(self._factor.shape, matvec=self._multiply, dtype=float)
        return estimate_condition(operator, solve=self.solve, scale=self.scale)
