"""Small synthetic point clouds with known ground, built independently of the training scenes."""

import numpy as np

from pipeline.spatial.columns import Z
from tests.pipeline.support import SOUTH, WEST, sample_randomly, to_local_xy


def compute_terrain(u, v):
    return 100 + 0.08 * u + 1.5 * np.sin(u / 17) * np.cos(v / 23)


def compute_crown_heights(u, v):
    """Return the height of domed crowns 10 m wide, 15 m high and 25 m apart, and 0 between them."""
    relative_radius = np.hypot(u % 25 - 12.5, v % 25 - 12.5) / 5
    return np.where(relative_radius < 1, 15 - 5 * relative_radius**2, 0)


def make_village(side=100, density=2, seed=0, penetration_rate=0.3):
    """Return points with trees in the north and a house in the south, and their ground mask."""
    points = sample_randomly(compute_terrain, int(density * side**2), side, 0.02, seed)
    u, v = to_local_xy(points)
    heights = (
        compute_crown_heights(u, v)
        * (v > side / 2)
        * (np.random.default_rng(seed + 1).random(len(u)) > penetration_rate)
    )
    points[:, Z] += heights
    is_roof = (np.abs(u - 0.3 * side) < 10) & (np.abs(v - 0.25 * side) < 7)
    points[is_roof, Z] = compute_terrain(0.3 * side, 0.25 * side) + 8
    return points, ~is_roof & (heights == 0)


def make_points(u, v, z):
    """Return points at the offsets `u` and `v` from the scene's corner, with heights `z`."""
    return np.column_stack(np.broadcast_arrays(WEST + np.asarray(u), SOUTH + np.asarray(v), z))


def make_woodland():
    """Return points with crowns that cover a quarter of the terrain, and their ground mask."""
    points = sample_randomly(compute_terrain, 8000, 60, 0.02)
    u, v = to_local_xy(points)
    heights = np.maximum(compute_crown_heights(u, v), compute_crown_heights(u + 12, v + 12))
    heights *= np.random.default_rng(1).random(len(u)) < 0.7
    return points + np.outer(heights, [0, 0, 1]), heights == 0
