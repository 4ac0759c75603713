"""Updates and solves with a packed Cholesky factor: by compiled loops for a few rows, and by LAPACK for many.

`factor` is the packed U of H = UᵀU, as in `lssvm.packed`. A C-ordered upper triangle is LAPACK's lower
triangle, so the transposes here copy nothing.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack

from lssvm import packed
from lssvm.checks import Floats, check_memory
from lssvm.gram import Kernel

# Peak memory, in square matrices. A packed factor is half of one.
FIT_MATRICES = 1.5
_LOOP_MATRICES = 1.0
_BLOCK_MATRICES = 2.5

# The loops handle up to this many rows, and LAPACK handles more. This is a heuristic.
_MAX_LOOP_ROWS = 16
# LAPACK's update transposes the factor twice, which is worthwhile only above this many rows.
_MAX_LOOP_DELETED_ROWS = 96
# Up to this order the loops are about as fast as LAPACK, release the GIL and wait for no threads.
_MAX_LOOP_ORDER = 320
_REFLECTOR_BLOCK_SIZE = 16  # The block size of LAPACK's update. This is a heuristic.


def _unpack(factor: Floats) -> Floats:
    square = np.zeros((packed.get_order(factor),) * 2)
    packed.unpack_into(factor, square)
    return square


def factorise(matrix: Floats) -> Floats | None:
    """Return the packed factor of the upper triangle of `matrix`, or None if it is not positive definite.

    `matrix` is overwritten.
    """
    lower, failed_minor = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
    return None if failed_minor else packed.pack(lower.T)


def whiten_rows(factor: Floats, rows: Floats) -> Floats:
    """Return `rows` U⁻¹, of shape (k, n), whose squared row norms are rᵀ H⁻¹ r. `rows` is overwritten."""
    if len(rows) <= _MAX_LOOP_ROWS or not len(factor):
        for row in rows:
            packed.solve_lower(factor, row)
        return rows
    solution: Floats = blas.dtrsm(1.0, _unpack(factor).T, rows.T, lower=True, overwrite_b=True)
    return solution.T


def solve(factor: Floats, vector: Floats) -> Floats:
    """Return H⁻¹ `vector`, of shape (n,), from the `factor` of H."""
    solution = vector.copy()
    packed.solve_lower(factor, solution)
    packed.solve_upper(factor, solution)
    return solution


def compute_inverse_diagonal(factor: Floats) -> Floats:
    """Return the diagonal of H⁻¹, of shape (n,), from the `factor` of H."""
    inverse = lapack.dtrtri(_unpack(factor).T, lower=True, overwrite_c=True)[0].T
    diagonal: Floats = np.vecdot(inverse, inverse)
    return diagonal


def extend(factor: Floats, kernel: Kernel, points: Floats, ridges: Floats) -> Floats | None:
    """Return the factor of K + diag(ridge), where K is the `kernel` matrix of `points`.

    `factor` covers all but the last len(`ridges`) points. Return None if the matrix is singular to working
    precision. Raise MemoryError if it is too large.
    """
    old_count = len(points) - len(ridges)
    if len(ridges) <= _MAX_LOOP_ROWS or len(points) <= _MAX_LOOP_ORDER:
        check_memory(len(points), _LOOP_MATRICES)
        extended, is_valid = packed.append(factor, kernel.matrix(points[old_count:], points), ridges)
        return extended if is_valid else None
    check_memory(len(points), _BLOCK_MATRICES if old_count else FIT_MATRICES)
    corner = kernel.upper_triangle(points[old_count:])
    corner.flat[:: len(corner) + 1] += ridges
    if old_count:
        border = whiten_rows(factor, kernel.matrix(points[old_count:], points[:old_count]))
        blas.dsyrk(-1.0, border.T, beta=1.0, c=corner.T, trans=True, lower=True, overwrite_c=True)
    corner_factor = factorise(corner)
    # LAPACK worked in place, so the pivots are on the corner's diagonal.
    if corner_factor is None or any(
        map(packed.is_pivot_degenerate, corner.diagonal() ** 2, ridges, strict=True)
    ):
        return None
    if not old_count:
        return corner_factor
    del corner_factor
    square = np.empty((len(points), len(points)))
    packed.unpack_into(factor, square)
    square[:old_count, old_count:], square[old_count:, old_count:] = border.T, corner
    del border, corner
    return packed.pack(square)


def delete(factor: Floats, keep: NDArray[np.bool_]) -> Floats:
    """Return the factor of the rows and columns of H where `keep` (n,) is true, given the `factor` of H."""
    kept_count = int(np.count_nonzero(keep))
    if len(keep) - kept_count <= _MAX_LOOP_DELETED_ROWS or kept_count <= _MAX_LOOP_ORDER:
        return packed.delete(factor, keep)
    triangle, dropped = packed.split_factor(factor, keep)
    upper = np.asfortranarray(_unpack(triangle))
    del triangle
    lapack.dtpqrt(0, _REFLECTOR_BLOCK_SIZE, upper, dropped, overwrite_a=True)
    upper = np.multiply(upper, np.sign(upper.diagonal())[:, None], order="C")
    return packed.pack(upper)
