"""Orthogonal (total) least squares: the line or plane that minimises perpendicular distances to points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conditioning import double_double as dd
from conditioning.errors import RankDeficientError
from conditioning.polynomials import Monomials, PolynomialEquations, sum_monomials
from conditioning.rows import sum_rows, validate_row_arrays

MAX_DIMENSIONS = 64


@dataclass(frozen=True, eq=False)
class OrthogonalFit:
    """The affine subspace through `centroid` that `directions` span.

    The rows of `directions` and `normals` are orthonormal.
    """

    centroid: np.ndarray
    directions: np.ndarray
    normals: np.ndarray
    residual: float  # Σ w distance²
    rows: int

    def distance(self, points: ArrayLike) -> np.ndarray:
        """Return the distance from the subspace of each of `points` (..., dimensions)."""
        distances: np.ndarray = np.linalg.norm((np.asarray(points) - self.centroid) @ self.normals.T, axis=-1)
        return distances


def _sum_points(points: np.ndarray, weights: np.ndarray | None = None) -> PolynomialEquations:
    arrays = validate_row_arrays(weights, points=(points, 2)) | {"values": np.broadcast_to(0.0, len(points))}
    return sum_monomials(Monomials.from_degree(1, points.shape[1]), list(points.T), arrays)


def _compute_principal_axes(scatter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of `scatter`, largest first, and its eigenvectors as rows.

    `scatter` is double-double. In doubles only the largest eigenpair is guaranteed to be accurate. It is
    therefore deflated, and the others are recomputed from the matrix restricted to their span.
    """
    axes, eigenvalues = np.eye(scatter.shape[1]), np.zeros(scatter.shape[1])
    for k in range(len(axes)):
        values, vectors = np.linalg.eigh(dd.change_basis(scatter, dd.from_doubles(axes[k:]))[0])
        eigenvalues[k], axes[k:] = max(values[-1], 0.0), vectors.T[::-1] @ axes[k:]
    leading = axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)]
    return eigenvalues, axes * np.sign(leading)[:, None]


def _fit_subspace(kind: str, points: Any, weights: Any) -> OrthogonalFit:
    arrays = validate_row_arrays(weights, points=(points, 2))
    dimensions = arrays["points"].shape[1]
    if not 2 <= dimensions <= MAX_DIMENSIONS:
        raise ValueError(
            f"`points` has {dimensions} columns. Pass rows of 2 to {MAX_DIMENSIONS} coordinates."
        )
    equations = sum_rows(_sum_points, arrays)
    equations.sums.require_in_range()
    moments = equations.sums.gram[:, :-1, :-1]
    shift = moments[0, 0, 1:] / equations.total_weight
    centring = dd.from_doubles(np.column_stack([-shift, np.eye(dimensions)]))
    eigenvalues, axes = _compute_principal_axes(dd.change_basis(moments, centring))

    subspace_dimension, centroid = 1 if kind == "line" else dimensions - 1, equations.origin + shift
    deviations = np.sqrt(eigenvalues / equations.total_weight)
    rounding_error = 8 * np.finfo(float).eps * (np.abs(centroid).max() + deviations[0])
    if deviations[subspace_dimension - 1] - deviations[subspace_dimension] <= rounding_error:
        raise RankDeficientError(
            f"No one {kind} is nearest to the {equations.sums.rows} points: their spreads along two "
            f"principal axes, {deviations[subspace_dimension - 1]:.3g} and "
            f"{deviations[subspace_dimension]:.3g}, are equal within rounding. "
            f"Add points that spread along the {kind}.",
            int((deviations > rounding_error).sum()),
        )
    return OrthogonalFit(
        centroid,
        axes[:subspace_dimension],
        axes[subspace_dimension:],
        float(eigenvalues[subspace_dimension:].sum()),
        equations.sums.rows,
    )


def orthogonal_line(points: ArrayLike, weights: ArrayLike | None = None) -> OrthogonalFit:
    """Fit a line to `points` (rows, dimensions) with optional `weights` (rows,), NumPy or Dask.

    Raises RankDeficientError if the best line is not unique.
    """
    return _fit_subspace("line", points, weights)


def orthogonal_plane(points: ArrayLike, weights: ArrayLike | None = None) -> OrthogonalFit:
    """Fit a plane or hyperplane to `points` (rows, dimensions) with `weights` (rows,), NumPy or Dask.

    Raises RankDeficientError if the best plane is not unique.
    """
    return _fit_subspace("plane", points, weights)
