"""Skala's column-max scaling, for dense, SciPy sparse and stencil matrices. A 4-D array is a stencil."""

from typing import Any

import numpy as np

from conditioning.stencil import compute_stencil_column_max, scale_stencil
lazy from conditioning.stencil import stencil_to_sparse

Matrix = Any  # Naming SciPy's types here would import it when the command starts.


def is_sparse(matrix: Matrix) -> bool:
    """Return whether `matrix` is a SciPy sparse matrix or array, without importing SciPy."""
    return hasattr(matrix, "tocsr")


def column_max(matrix: Matrix) -> np.ndarray:
    """Return q, where q_j = max_i |b_ij| for B = `matrix`, or 1 for a column of zeros.

    For a stencil, q has the shape of the lattice, with its margin.
    """
    if is_sparse(matrix):
        maxima = abs(matrix.tocsr().astype(float)).max(axis=0).toarray().ravel()
    elif np.ndim(matrix) == 4:
        maxima = compute_stencil_column_max(matrix)
    elif np.ndim(matrix) == 2:
        # Taking abs() first would copy a matrix that may fill most of memory.
        dense = np.asarray(matrix)
        maxima = np.maximum(dense.max(axis=0).astype(float), -dense.min(axis=0).astype(float))
    else:
        raise ValueError(
            f"Cannot scale an array of shape {np.shape(matrix)}. Pass a matrix or a 4-D stencil."
        )
    return np.where(maxima == 0, 1.0, maxima)


def symmetric_scale(matrix: Matrix) -> np.ndarray:
    """Return q^-1/2, which scales a symmetric `matrix` on both sides and keeps it symmetric."""
    return 1 / np.sqrt(column_max(matrix))


def scale_columns(matrix: Matrix) -> tuple[Matrix, np.ndarray]:
    """Return B / q and q, for B = `matrix`. If (B / q) x' = b, then x = x' / q solves B x = b.

    The result is not symmetric, so a stencil is returned as a sparse matrix over the nodes inside its margin.
    """
    if np.ndim(matrix) == 4:
        matrix = stencil_to_sparse(matrix)
    q = column_max(matrix)
    if not is_sparse(matrix):
        return np.asarray(matrix, dtype=float) / q, q
    scaled = matrix.tocsr().astype(float)
    scaled.data /= q[scaled.indices]
    return scaled, q


def scale_symmetric(matrix: Matrix) -> tuple[Matrix, np.ndarray]:
    """Return S B S and s = q^-1/2, for B = `matrix` and S = diag(s).

    If (S B S) x' = s b, then x = s x' solves B x = b.
    """
    scale = symmetric_scale(matrix)
    if np.ndim(matrix) == 4:
        scaled = scale_stencil(np.asarray(matrix, float), scale)
    elif np.shape(matrix)[0] != len(scale):
        raise ValueError(
            f"Symmetric scaling needs a square matrix, not {np.shape(matrix)}. Use scale_columns."
        )
    elif is_sparse(matrix):
        scaled = matrix.tocsr().astype(float)
        scaled.data *= np.repeat(scale, np.diff(scaled.indptr)) * scale[scaled.indices]
    else:
        scaled = np.asarray(matrix, dtype=float) * np.outer(scale, scale)
    return scaled, scale
