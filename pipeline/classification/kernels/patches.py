"""Smooth connected patches of cell minima.

A roof is a patch whose whole boundary steps down, whereas part of a terrace's boundary steps up.
"""

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.labelling import find_root
from terrafit_support.jit import fast_kernel

# The columns of `compute_patch_features`: the patch's size, the fractions of its boundary that step down and
# that have no neighbour, the mean drop at its boundary, and its mean of `values`.
SIZE, DROP_FRACTION, EMPTY_FRACTION, MEAN_DROP, MEAN_VALUE = range(FEATURE_COUNT := 5)
# Fractions and drops are multiplied by this, to match the magnitude of the other features.
FEATURE_SCALE = 0.3
# Patch sizes are clipped to this many cells, so that a tile's edge does not change them.
MAX_PATCH_SIZE = 30_000
MAX_SLOPE_DISTANCE = 4.0  # In cells. A greater distance does not allow a larger height difference.
MAX_DROP = 3.0  # Drops are clipped to this, so that a few walls do not outweigh a gentle boundary.

# The columns of each patch's sums.
AREA, VALUE_SUM, BOUNDARY_COUNT, DROP_COUNT, EMPTY_COUNT, DROP_SUM = range(6)


@fast_kernel
def _compute_excess_step(points: np.ndarray, p: int, q: int, step: float, slope: float) -> float:
    """Return how far the height difference of minima `p` and `q` exceeds the limit for one patch."""
    a, b = np.uint32(p), np.uint32(q)
    distance = np.sqrt((points[a, X] - points[b, X]) ** 2 + (points[a, Y] - points[b, Y]) ** 2)
    excess: float = abs(points[a, Z] - points[b, Z]) - step - slope * min(distance, MAX_SLOPE_DISTANCE)
    return excess


@fast_kernel
def label_patches(
    points: np.ndarray, neighbours: np.ndarray, is_member: np.ndarray, step: float, slope: float
) -> np.ndarray:
    """Return the patch label (n,) of each of `points`, for the parameters of `compute_patch_features`.

    A non-member joins the closest patch, but never connects two.
    """
    parents = np.empty(len(points), np.int32)
    for p in range(len(points)):
        parents[p] = p
    for p in range(len(points)):
        root, closest = find_root(parents, p), 0.0
        for k in range(8):
            q = int(neighbours[p, k])
            if q < 0 or parents[q] == root:
                continue
            excess = _compute_excess_step(points, p, q, step, slope)
            if excess < 0 and is_member[p]:
                other = find_root(parents, q)
                parents[max(root, other)] = min(root, other)
                root = min(root, other)
            elif excess < closest:
                parents[p], closest = q, excess
    for p in range(len(points)):
        parents[p] = find_root(parents, p)
    return parents


@fast_kernel
def compute_patch_features(
    points: np.ndarray,
    neighbours: np.ndarray,
    is_member: np.ndarray,
    values: np.ndarray,
    step: float,
    slope: float,
) -> np.ndarray:
    """Return the features of the patch of each of `points` (n, 3), with shape (n, `FEATURE_COUNT`).

    A point for which `is_member` shares a patch with those of its `neighbours` (n, 8) whose heights differ by
    less than `step` + `slope` * distance. `values`, of shape (n,), are averaged over each patch.
    """
    patches = label_patches(points, neighbours, is_member, step, slope)
    sums = np.zeros((len(points), 6), np.float32)
    for p in range(len(points)):
        root = np.uint32(patches[p])
        if is_member[p] or root == p:
            sums[root, AREA] += 1
            sums[root, VALUE_SUM] += values[p]
            for k in range(8):
                q = neighbours[p, k]
                if q < 0:
                    sums[root, EMPTY_COUNT] += 1
                elif patches[np.uint32(q)] != root:
                    drop = points[p, Z] - points[np.uint32(q), Z]
                    sums[root, BOUNDARY_COUNT] += 1
                    sums[root, DROP_COUNT] += np.sign(drop)
                    sums[root, DROP_SUM] += min(max(drop, -MAX_DROP), MAX_DROP)
    out = np.empty((len(points), FEATURE_COUNT), np.float32)
    for p in range(len(points)):
        root = np.uint32(patches[p])
        area, boundary_count = sums[root, AREA], sums[root, BOUNDARY_COUNT] + 2
        out[p, SIZE] = 0.1 * np.sqrt(np.sqrt(min(area, MAX_PATCH_SIZE)))
        out[p, DROP_FRACTION] = FEATURE_SCALE * sums[root, DROP_COUNT] / boundary_count
        out[p, EMPTY_FRACTION] = (
            FEATURE_SCALE * sums[root, EMPTY_COUNT] / (boundary_count + sums[root, EMPTY_COUNT])
        )
        out[p, MEAN_DROP], out[p, MEAN_VALUE] = (
            FEATURE_SCALE * sums[root, DROP_SUM] / boundary_count,
            sums[root, VALUE_SUM] / area,
        )
    return out
