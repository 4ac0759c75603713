"""Kernel matrices and kernel expansions. The compiled functions take a kernel's `code` and `sigma`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import blas

from lssvm.checks import Floats, check_positive
from lssvm.kernels import gaussian, matern12, matern32, matern52, wendland_c2
from terrafit_support.jit import fast_kernel

KERNEL_NAMES = ("gaussian", "matern12", "matern32", "matern52", "wendland")
GAUSSIAN, MATERN12, MATERN32, MATERN52, WENDLAND = range(len(KERNEL_NAMES))

# Above these counts a matrix product is faster than the direct loops.
MAX_DIRECT_FEATURES = 16
_MAX_DIRECT_OUTPUTS = 4
_BLOCK_ELEMENTS = 1 << 18
_MIN_BLOCK_ROWS = 256


@fast_kernel
def _apply_profile(code: int, sigma: float, values: Floats) -> None:
    """Convert `values` from squared distances to kernel values, in place. Each kernel's loop vectorises."""
    scale = 1.0 / (sigma * sigma)
    if code == GAUSSIAN:
        for j in range(len(values)):
            values[j] = gaussian(math.sqrt(values[j] * scale))
    elif code == MATERN12:
        for j in range(len(values)):
            values[j] = matern12(math.sqrt(values[j] * scale))
    elif code == MATERN32:
        for j in range(len(values)):
            values[j] = matern32(math.sqrt(values[j] * scale))
    elif code == MATERN52:
        for j in range(len(values)):
            values[j] = matern52(math.sqrt(values[j] * scale))
    else:
        for j in range(len(values)):
            values[j] = wendland_c2(math.sqrt(values[j] * scale))


@fast_kernel
def _transpose_points(points: Floats) -> Floats:
    axes = np.empty((points.shape[1], len(points)))
    for j in range(len(points)):
        for axis in range(len(axes)):
            axes[axis, j] = points[j, axis]
    return axes


@fast_kernel
def _fill_row(code: int, sigma: float, point: Floats, centre_axes: Floats, row: Floats) -> None:
    last_axis = len(point) - 1
    for j in range(len(row)):
        row[j] = (point[last_axis] - centre_axes[last_axis, j]) ** 2 if last_axis % 2 == 0 else 0.0
    # Processing two axes per pass halves the loads and stores of the row.
    for axis in range(0, last_axis, 2):
        x, y = point[axis], point[axis + 1]
        for j in range(len(row)):
            row[j] += (x - centre_axes[axis, j]) ** 2 + (y - centre_axes[axis + 1, j]) ** 2
    _apply_profile(code, sigma, row)


@fast_kernel
def fill_kernel(code: int, sigma: float, points: Floats, centres: Floats, matrix: Floats) -> None:
    """Write the kernel between `points` (n, d) and `centres` (m, d) into `matrix` (n, m)."""
    centre_axes = _transpose_points(centres)
    for i in range(len(points)):
        _fill_row(code, sigma, points[i], centre_axes, matrix[i])


@fast_kernel
def evaluate(code: int, sigma: float, points: Floats, centres: Floats, alpha: Floats, bias: Floats) -> Floats:
    """Return `bias` + Σ `alpha` K(point, centre), of shape (n, outputs).

    The shapes are `points` (n, d), `centres` (m, d), `alpha` (outputs, m) and `bias` (outputs,).
    """
    centre_axes = _transpose_points(centres)
    row = np.empty(len(centres))
    values = np.empty((len(points), len(bias)))
    for i in range(len(points)):
        _fill_row(code, sigma, points[i], centre_axes, row)
        for output in range(len(bias)):
            total = 0.0
            for j in range(len(row)):
                total += alpha[output, j] * row[j]
            values[i, output] = total + bias[output]
    return values


@fast_kernel
def _convert_products_to_kernel(
    code: int,
    sigma: float,
    points: Floats,
    centres: Floats,
    squared_norms: Floats,
    centre_squared_norms: Floats,
    matrix: Floats,
) -> None:
    for i in range(len(points)):
        row = matrix[i]
        for j in range(len(row)):
            row[j] = squared_norms[i] + centre_squared_norms[j] - 2.0 * row[j]
        for j in range(len(row)):
            # For close points the expansion cancels, so compute the distance directly.
            if row[j] < 1e-2 * squared_norms[i]:
                squared_distance = 0.0
                for axis in range(points.shape[1]):
                    squared_distance += (points[i, axis] - centres[j, axis]) ** 2
                row[j] = squared_distance
        _apply_profile(code, sigma, row)


def compute_inner_products(left: Floats, right: Floats) -> Floats:
    """Return `left` @ `right`.T, with SciPy's BLAS.

    NumPy has a separate BLAS. Alternating between the two is several times slower, because the idle threads
    of one keep spinning on the cores that the other needs.
    """
    if not (left.size and right.size):
        return np.zeros((len(left), len(right)))
    transposed: Floats = blas.dgemm(1.0, right.T, left.T, trans_a=True)
    return transposed.T


def choose_block_rows(column_count: int) -> int:
    """Return how many rows of `column_count` values to process at once, to bound memory and stay in cache."""
    return max(_BLOCK_ELEMENTS // max(column_count, 1), _MIN_BLOCK_ROWS)


def iter_row_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    """Return slices that split `row_count` rows of `column_count` values into cache-sized blocks."""
    block_size = choose_block_rows(column_count)
    return (slice(start, start + block_size) for start in range(0, row_count, block_size))


@dataclass(frozen=True)
class Kernel:
    """A kernel's `name`, one of `KERNEL_NAMES`, and its length `sigma` (the support radius of "wendland")."""

    name: str
    sigma: float
    code: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in KERNEL_NAMES:
            raise ValueError(f"kernel is {self.name!r}. Choose one of {', '.join(KERNEL_NAMES)}.")
        object.__setattr__(self, "sigma", check_positive("sigma", self.sigma))
        object.__setattr__(self, "code", KERNEL_NAMES.index(self.name))

    def check_features(self, n_features: int) -> None:
        """Raise ValueError unless the kernel is positive definite in `n_features` dimensions."""
        if self.code == WENDLAND and n_features > 3:
            raise ValueError(
                f"The Wendland kernel is positive definite for up to 3 features, and there are {n_features}. "
                "Use kernel='matern32', which is as smooth."
            )

    def matrix(self, points: Floats, centres: Floats) -> Floats:
        """Return the kernel between `points` (n, d) and `centres` (m, d), of shape (n, m)."""
        matrix = np.empty((len(points), len(centres)))
        self.fill(points, centres, matrix)
        return matrix

    def fill(self, points: Floats, centres: Floats, matrix: Floats) -> None:
        """Write the kernel between `points` (n, d) and `centres` (m, d) into `matrix` (n, m).

        `matrix` must be C-contiguous. This uses `fill_kernel` or a matrix product, whichever is faster.
        """
        if min(points.shape[1], len(points), len(centres)) <= MAX_DIRECT_FEATURES:
            fill_kernel(self.code, self.sigma, points, centres, matrix)
            return
        origin = centres.mean(axis=0)
        left, right = points - origin, centres - origin
        blas.dgemm(1.0, right.T, left.T, c=matrix.T, trans_a=True, overwrite_c=True)
        _convert_products_to_kernel(
            self.code, self.sigma, points, centres, np.vecdot(left, left), np.vecdot(right, right), matrix
        )

    def upper_triangle(self, points: Floats) -> Floats:
        """Return the kernel matrix of `points` (n, d). Entries below the diagonal may be left zero."""
        matrix = np.zeros((len(points), len(points)))
        for block in iter_row_blocks(len(points), len(points)):
            matrix[block, block.start :] = self.matrix(points[block], points[block.start :])
        return matrix

    def expansion(self, points: Floats, centres: Floats, alpha: Floats, bias: Floats) -> Floats:
        """Return `bias` + Σ `alpha` K(point, centre) for `points` and `centres`.

        The shapes are as in `evaluate`. This uses that function or matrix products, whichever is faster.
        """
        if points.shape[1] <= MAX_DIRECT_FEATURES and len(bias) <= _MAX_DIRECT_OUTPUTS:
            return evaluate(self.code, self.sigma, points, centres, alpha, bias)
        values = np.empty((len(points), len(bias)))
        for block in iter_row_blocks(len(points), len(centres)):
            values[block] = compute_inner_products(self.matrix(points[block], centres), alpha) + bias
        return values
