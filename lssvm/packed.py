"""Compiled operations on a packed Cholesky factor, callable from other Numba code.

A factor of H = UᵀU, of order n, is the n (n + 1) / 2 entries of the upper triangle U, row after row.
Inputs are not checked.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lssvm.checks import Floats
from terrafit_support.jit import fast_kernel

# A kernel matrix has a unit diagonal, so a smaller squared pivot is only rounding error.
_MIN_SQUARED_PIVOT = 1e-15


@fast_kernel
def get_order(factor: Floats) -> int:
    """Return the order n of the packed `factor`."""
    return int(math.sqrt(2.0 * len(factor)))


@fast_kernel
def _get_row_offset(order: int, row: int) -> int:
    return row * order - row * (row - 1) // 2


@fast_kernel
def _copy_range(source: Floats, source_start: int, target: Floats, target_start: int, count: int) -> None:
    # Unsigned indices cannot wrap around, which lets this loop and those below vectorise.
    read_offset, write_offset = np.uint64(source_start), np.uint64(target_start)
    for j in range(np.uint64(count)):
        target[write_offset + j] = source[read_offset + j]


@fast_kernel
def pack(square: Floats) -> Floats:
    """Return the upper triangle of `square`, packed."""
    order = len(square)
    factor = np.empty(_get_row_offset(order, order))
    for i in range(order):
        _copy_range(square[i], i, factor, _get_row_offset(order, i), order - i)
    return factor


@fast_kernel
def unpack_into(factor: Floats, square: Floats) -> None:
    """Write `factor` into the upper triangle of `square`, starting at its top left corner."""
    order = get_order(factor)
    for i in range(order):
        _copy_range(factor, _get_row_offset(order, i), square[i], i, order - i)


@fast_kernel
def solve_lower(factor: Floats, vector: Floats) -> None:
    """Overwrite `vector` with U⁻ᵀ `vector`. A vector shorter than n uses the leading block of `factor`."""
    order, count = get_order(factor), len(vector)
    # Processing two rows per pass halves the loads, stores and loop overhead, which outweigh the arithmetic.
    for i in range(0, count, 2):
        upper, lower = _get_row_offset(order, i), _get_row_offset(order, i + 1)
        vector[i] = first = vector[i] / factor[upper]
        if i + 1 == count:
            break
        vector[i + 1] = second = (vector[i + 1] - first * factor[upper + 1]) / factor[lower]
        above, below, tail = np.uint64(upper + 2), np.uint64(lower + 1), np.uint64(i + 2)
        for j in range(np.uint64(count - i - 2)):
            vector[tail + j] -= first * factor[above + j] + second * factor[below + j]


@fast_kernel
def solve_upper(factor: Floats, vector: Floats) -> None:
    """Overwrite `vector` (n,) with U⁻¹ `vector`, for U = `factor`."""
    order = len(vector)
    if order % 2:
        vector[order - 1] /= factor[len(factor) - 1]
    for i in range(order - order % 2 - 2, -1, -2):
        upper, lower = _get_row_offset(order, i), _get_row_offset(order, i + 1)
        above, below, tail = np.uint64(upper + 2), np.uint64(lower + 1), np.uint64(i + 2)
        first, second = vector[i], vector[i + 1]
        for j in range(np.uint64(order - i - 2)):
            first -= factor[above + j] * vector[tail + j]
            second -= factor[below + j] * vector[tail + j]
        vector[i + 1] = second / factor[lower]
        vector[i] = (first - factor[upper + 1] * vector[i + 1]) / factor[upper]


@fast_kernel
def is_pivot_degenerate(squared_pivot: float, ridge: float) -> bool:
    """Return whether rounding error dominates `squared_pivot`, whose exact value is at least `ridge`."""
    return squared_pivot < max(0.5 * ridge, _MIN_SQUARED_PIVOT)


@fast_kernel
def append(factor: Floats, rows: Floats, ridges: Floats) -> tuple[Floats, bool]:
    """Return `factor` extended by k more rows and columns of H, and whether the result is valid.

    `rows` (k, n + k) has the new rows of the kernel matrix, and is overwritten. `ridges` (k,) is added to
    their diagonal. Never use an invalid factor.
    """
    order = rows.shape[1]
    old_order = order - len(rows)
    extended = np.empty(_get_row_offset(order, order))
    for i in range(old_order):
        _copy_range(factor, _get_row_offset(old_order, i), extended, _get_row_offset(order, i), old_order - i)
    for new_row in range(old_order, order):
        column = rows[new_row - old_order]
        solve_lower(extended, column[:new_row])
        explained = 0.0
        for i in range(new_row):
            extended[_get_row_offset(order, i) + new_row - i] = column[i]
            explained += column[i] * column[i]
        squared_pivot = column[new_row] - explained + ridges[new_row - old_order]
        if is_pivot_degenerate(squared_pivot, ridges[new_row - old_order]):
            return extended, False
        extended[_get_row_offset(order, new_row)] = math.sqrt(squared_pivot)
    return extended, True


@fast_kernel
def update_factor(factor: Floats, rows: Floats) -> None:
    """Overwrite the `factor` of H with that of H + `rows`ᵀ `rows`, by Givens rotations.

    `rows` (k, n) is overwritten too.
    """
    order = rows.shape[1]
    for i in range(order):
        start = _get_row_offset(order, i)
        row, tail = np.uint64(start + 1), np.uint64(i + 1)
        for k in range(len(rows)):
            if rows[k, i] == 0.0:
                continue
            pivot = math.sqrt(factor[start] ** 2 + rows[k, i] ** 2)
            cosine, sine = factor[start] / pivot, rows[k, i] / pivot
            factor[start] = pivot
            for j in range(np.uint64(order - i - 1)):
                upper, lower = factor[row + j], rows[k, tail + j]
                factor[row + j] = cosine * upper + sine * lower
                rows[k, tail + j] = cosine * lower - sine * upper


@fast_kernel
def split_factor(factor: Floats, keep: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """Return the columns of `factor` where `keep` (n,) is true, in two parts.

    The first is the packed triangle of the kept rows, and the second is the other rows.
    """
    order = len(keep)
    # The end of the run of kept, or dropped, columns that contains each column.
    run_end = np.empty(order + 1, np.intp)
    kept_count = 0
    for j in range(order - 1, -1, -1):
        run_end[j] = run_end[j + 1] if j + 1 < order and keep[j + 1] == keep[j] else j + 1
        kept_count += keep[j]
    triangle = np.empty(_get_row_offset(kept_count, kept_count))
    dropped = np.zeros((order - kept_count) * kept_count)
    kept_above = 0
    for i in range(order):
        write_offset = (
            _get_row_offset(kept_count, kept_above) if keep[i] else (i - kept_above) * kept_count + kept_above
        )
        j = i
        while j < order:
            if keep[j]:
                read_offset = _get_row_offset(order, i) + j - i
                if keep[i]:
                    _copy_range(factor, read_offset, triangle, write_offset, run_end[j] - j)
                else:
                    _copy_range(factor, read_offset, dropped, write_offset, run_end[j] - j)
                write_offset += run_end[j] - j
            j = run_end[j]
        kept_above += keep[i]
    return triangle, dropped.reshape(order - kept_count, kept_count)


@fast_kernel
def delete(factor: Floats, keep: NDArray[np.bool_]) -> Floats:
    """Return the factor of the rows and columns of H where `keep` (n,) is true, given the `factor` of H."""
    triangle, dropped = split_factor(factor, keep)
    update_factor(triangle, dropped)
    return triangle


@fast_kernel
def solve_dual(factor: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Solve H alpha + bias = `targets` (n, outputs) subject to Σ alpha = 0, given the `factor` of H.

    Return alpha (outputs, n) and bias (outputs,). With no samples the bias is 0.
    """
    sample_count, output_count = targets.shape
    alpha, bias, ones = np.empty((output_count, sample_count)), np.zeros(output_count), np.empty(sample_count)
    if sample_count == 0:
        return alpha, bias
    for i in range(sample_count):
        ones[i] = 1.0
    solve_lower(factor, ones)
    for output in range(output_count):
        row = alpha[output]
        # Subtracting the first target prevents a large common offset from costing precision.
        for i in range(sample_count):
            row[i] = targets[i, output] - targets[0, output]
        solve_lower(factor, row)
        projection = squared_norm = 0.0
        for i in range(sample_count):
            projection += ones[i] * row[i]
            squared_norm += ones[i] * ones[i]
        for i in range(sample_count):
            row[i] -= projection / squared_norm * ones[i]
        solve_upper(factor, row)
        bias[output] = targets[0, output] + projection / squared_norm
    return alpha, bias
