"""Hashing, sampling and thinning of points, with results that do not depend on their order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import shapely

from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import EDGE_SHIFT, CellIndex
from pipeline.spatial.columns import XY, X, Y, Z
from terrafit_support.jit import exact_kernel


def hash_positions(points: np.ndarray, extent: Box) -> np.ndarray:
    """Return a hash in [0, 1) for each of `points`, which depends only on its position in `extent`.

    Positions are first rounded to a step of under a thousandth of a map unit, so that shifting all the data
    changes no hash. The step is irrational, so that round coordinates do not fall halfway between steps.
    """
    step = 0.618033988749895 * min(1e-3, extent.longer_side * 1e-6 or 1e-3)
    return _hash_positions(points, float(extent.west), float(extent.south), 1 / step)


def sample_by_hash(points: np.ndarray, extent: Box, count: int) -> np.ndarray:
    """Return a uniform sample of up to `count` `points` at distinct positions, in order of hash.

    It consists of the lowest hashes in `extent`, so sampling the union of several samples gives the same
    result as sampling all their points at once.
    """
    hashes = hash_positions(points, extent)
    limit = 2 * count / max(len(points), 1)
    while True:
        rows = np.flatnonzero(hashes < limit)
        rows = rows[np.lexsort((*points[rows].T, hashes[rows]))]
        rows = rows[np.diff(hashes[rows], prepend=-1) > 0]
        if len(rows) >= count or limit >= 1:
            return points[rows[:count]]
        limit *= 4


def restrict_sample(sample: np.ndarray, area: Any) -> np.ndarray:
    """Return the x and y of the rows of `sample` in the Shapely `area`, then as many as `sample` has rows.

    The added locations are spread uniformly over `area`, so that an area too small for `sample` has some.
    """
    polygons = [part for part in shapely.get_parts(area) if part.area > 0]
    triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(polygons)) if polygons else []
    if not len(triangles):
        return np.empty((0, 2))
    corners, areas = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3], shapely.area(triangles)
    rng = np.random.default_rng(0)
    selected = corners[rng.choice(len(corners), len(sample), p=areas / areas.sum())]
    spread = np.vecmat(rng.dirichlet(np.ones(3), len(sample)), selected)
    return np.concatenate([sample[shapely.intersects_xy(area, sample[:, XY]), XY], spread])


def compute_content_digest(points: np.ndarray) -> int:
    """Return a 64-bit hash of the float64 `points` that ignores their order. Digests add, modulo 2^64."""
    return int(_sum_row_hashes(points.view(np.uint64)))


@exact_kernel
def _mix_bits(value: np.uint64) -> np.uint64:
    """Return `value` mixed by the finaliser of Steele, Lea and Flood's SplitMix64."""
    value += np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@exact_kernel
def _hash_positions(points: np.ndarray, west: float, south: float, inverse_step: float) -> np.ndarray:
    hashes = np.empty(len(points))
    for p in range(len(points)):
        column = np.uint64(np.int64((points[p, X] - west) * inverse_step + 0.5))
        row = np.uint64(np.int64((points[p, Y] - south) * inverse_step + 0.5))
        hashes[p] = np.int64(_mix_bits(_mix_bits(column) ^ row) >> np.uint64(11)) * 2.0**-53
    return hashes


@exact_kernel
def _sum_row_hashes(bits: np.ndarray) -> np.uint64:
    total = np.uint64(0)
    for p in range(len(bits)):
        value = np.uint64(0)
        for column in range(bits.shape[1]):
            value = _mix_bits(value ^ bits[p, column])
        total += value
    return total


class ThinnedPoints(NamedTuple):
    """Points with at most one in each square cell, which evens out their density."""

    points: np.ndarray  # rows of (x, y, z)
    side: float  # the width of a cell, in map units


def thin_points(samples: Sequence[ThinnedPoints], extent: Box, max_points: int) -> ThinnedPoints:
    """Merge `samples`, keeping each cell's point of lowest hash in `extent`.

    The cells' side doubles until at most `max_points` remain. The cells nest, so thinning parts and then
    their union gives the same result as thinning all at once.
    """
    points, side = (
        np.concatenate([sample.points for sample in samples]),
        max(sample.side for sample in samples),
    )
    # An irrational shift keeps gridded points off the cells' edges, where rounding error would select the
    # cell.
    corner = np.subtract(extent[:2], extent.longer_side * EDGE_SHIFT)
    while True:
        index = CellIndex.from_points(points[:, XY] - corner, side, edge_shift=0)
        points = points[index.find_minima(hash_positions(points, extent), points[:, Z])]
        if len(points) <= max_points:
            return ThinnedPoints(points, side)
        side *= 2
