"""Least-squares planes, and checks of the points' spread.

Kernels fit a plane from its moments: the weighted sums of 1, x, y, z, xx, xy, yy, xz, yz and zz. Moments of
disjoint sets of points add. They lose precision unless x, y and z are measured from a nearby origin.
"""

import numpy as np

from pipeline.spatial.columns import XY, XYZ, X, Y, Z
from terrafit_support.jit import exact_kernel, fast_kernel

type Moments = tuple[float, float, float, float, float, float, float, float, float, float]
ZERO_MOMENTS: Moments = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@fast_kernel
def add_moments(moments: Moments, x: float, y: float, z: float, weight: float) -> Moments:
    """Return `moments` with the point (x, y, z) added at `weight`."""
    total, sx, sy, sz, xx, xy, yy, xz, yz, zz = moments
    wx, wy, wz = weight * x, weight * y, weight * z
    xx, xy, yy, xz, yz, zz = xx + wx * x, xy + wx * y, yy + wy * y, xz + wx * z, yz + wy * z, zz + wz * z
    return total + weight, sx + wx, sy + wy, sz + wz, xx, xy, yy, xz, yz, zz


@fast_kernel
def compute_covariance(moments: Moments | np.ndarray) -> tuple[float, float, float, float, float]:
    """Return the mean x and y, and the covariances xx, xy and yy, from `moments` of positive weight."""
    inverse = 1 / moments[0]
    x, y = moments[1] * inverse, moments[2] * inverse
    return x, y, moments[4] * inverse - x * x, moments[5] * inverse - x * y, moments[6] * inverse - y * y


@fast_kernel
def solve_plane(moments: Moments | np.ndarray, ridge: float) -> tuple[float, float, float, float]:
    """Return a plane's z at the origin, its slopes along x and y, and its mean squared residual.

    `moments` must have positive weight. `ridge`, a squared length, is added to the variances of x and y,
    which levels the plane across points that lie on a line. The residual includes that penalty.
    """
    x, y, xx, xy, yy = compute_covariance(moments)
    inverse, xx, yy = 1 / moments[0], xx + ridge, yy + ridge
    z = moments[3] * inverse
    xz, yz, scale = moments[7] * inverse - x * z, moments[8] * inverse - y * z, 1 / (xx * yy - xy * xy)
    slope_x, slope_y = (yy * xz - xy * yz) * scale, (xx * yz - xy * xz) * scale
    variance = max(moments[9] * inverse - z * z - slope_x * xz - slope_y * yz, 0.0)
    return z - slope_x * x - slope_y * y, slope_x, slope_y, variance


@exact_kernel
def sum_moments(points: np.ndarray, weights: np.ndarray) -> Moments:
    """Return the moments of `points` (n, 3 or more) with `weights` (n,)."""
    moments = ZERO_MOMENTS
    for p in range(len(points)):
        moments = add_moments(moments, points[p, X], points[p, Y], points[p, Z], weights[p])
    return moments


@exact_kernel
def fit_robust_plane(points: np.ndarray, ridge: float) -> tuple[float, float, float, float]:
    """Return the z at the origin, the slopes and the robust noise of a plane that ignores outliers.

    It is fitted to a few `points` (n, 3 or more) by reweighted least squares, from a level plane at their
    median z. `ridge` is as in `solve_plane`.
    """
    magnitudes, weights = np.empty(len(points)), np.empty(len(points))
    height, slope_x, slope_y, noise = select_by_rank(points[:, Z].copy(), len(points) // 2), 0.0, 0.0, 0.0
    for iteration in range(5):
        for p in range(len(points)):
            magnitudes[p] = abs(points[p, Z] - height - slope_x * points[p, X] - slope_y * points[p, Y])
        noise = 1.6 * select_by_rank(magnitudes, len(points) // 2)
        if iteration == 4 or noise == 0:
            break
        for p in range(len(points)):
            weights[p] = 1 / (1 + (magnitudes[p] / (3 * noise)) ** 2) ** 2
        height, slope_x, slope_y, _ = solve_plane(sum_moments(points, weights), ridge)
    return height, slope_x, slope_y, noise


@exact_kernel
def select_by_rank(values: np.ndarray, rank: int) -> float:
    """Return the item at index `rank` in the sorted order of a few `values`, or infinity if there is none.

    It counts, which vectorises and needs no branches.
    """
    selected = np.inf
    for value in values:
        count = 0
        for index in range(len(values)):
            count += values[index] <= value
        selected = min(selected, value if count > rank else np.inf)
    return selected


def fit_trend_plane(points: np.ndarray) -> tuple[float, float, float]:
    """Return (a, b, c) of the least-squares plane z = a + bx + cy through `points` (n, 3 or more).

    Gross outliers are excluded: heights over 20 times as far from the median as the 90th percentile is. The
    factor is a heuristic, large enough to keep real relief.
    """
    deviations = np.abs(points[:, Z] - np.median(points[:, Z]))
    return _fit_least_squares_plane(points[deviations <= 20 * np.quantile(deviations, 0.9, method="higher")])


def _fit_least_squares_plane(points: np.ndarray) -> tuple[float, float, float]:
    mean = points[:, XYZ].mean(axis=0)
    centred = points[:, XYZ] - mean
    # A corridor under 2% as wide as it is long (a heuristic) gets no cross slope, which noise would dominate.
    b, c = np.linalg.lstsq(centred[:, XY], centred[:, Z], rcond=0.02)[0].tolist()
    return float(mean[Z] - b * mean[X] - c * mean[Y]), b, c


def compute_transverse_spread(points: np.ndarray) -> float:
    """Return the RMS horizontal distance of `points` from their best-fitting straight line."""
    centred = points[:, XY] - points[:, XY].mean(axis=0)
    return float(np.linalg.svd(centred, compute_uv=False)[-1] / np.sqrt(len(points)))


def drop_isolated_points(points: np.ndarray) -> np.ndarray:
    """Return `points` without one or two that lie far from the rest, as after a failed position fix.

    The threshold, a heuristic, is 20 times the 90th percentile of the distances from the median position.
    """
    distance = np.hypot(*(points[:, XY] - np.median(points[:, XY], axis=0)).T)
    is_isolated = distance > 20 * np.quantile(distance, 0.9)
    return points[~is_isolated] if is_isolated.sum() <= 2 else points
