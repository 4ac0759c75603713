"""Synthetic pairs of surveys on real terrain: two disjoint random subsets of one file's ground points."""

from pathlib import Path

import laspy
import numpy as np

from pipeline.spatial.columns import XY, Z

# The constants of volumes and alignment were tuned on the first group. Reported results use the second.
TUNING_FILES = ("terrain/hawaii.laz",)
EVALUATION_FILES = ("terrain/ign_0292.laz", "terrain/hexbin.laz", "terrain/autzen.laz", "isprs/samp53.laz")


def read_local_ground_points(path: Path) -> np.ndarray:
    """Return the ground points of the file at `path`, in metres from their south-west corner."""
    cloud = laspy.read(path)
    points = cloud.xyz[np.asarray(cloud.classification) == 2]
    return (points - (*points[:, XY].min(axis=0), 0)) * (0.3048 if path.stem == "autzen" else 1.0)


def sample_square(ground: np.ndarray, point_count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return about `point_count` points of `ground` in a random square that they mostly fill, and its side.

    The points' x and y are relative to the square's south-west corner.
    """
    best = (-1.0, ground, 0.0)
    for _ in range(20):
        offsets = ground[:, XY] - ground[rng.integers(len(ground)), XY]
        distances = np.abs(offsets).max(axis=1)
        half_side = np.partition(distances, point_count)[point_count]
        points = np.column_stack(
            [offsets[distances < half_side] + half_side, ground[distances < half_side, Z]]
        )
        occupancy = np.mean(np.histogram2d(*points[:, XY].T, 8, [(0, 2 * half_side)] * 2)[0] > 0)
        best = max(best, (occupancy, points, 2 * half_side), key=lambda candidate: candidate[0])
        if occupancy == 1:
            break
    return best[1:]


def split_points(points: np.ndarray, fractions: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return two disjoint random subsets of `points`, whose expected sizes are the two `fractions`."""
    draws = rng.random(len(points))
    return [points[draws < fractions[0]], points[draws > 1 - fractions[1]]]


def compute_cone_heights(
    x: np.ndarray, y: np.ndarray, centre: np.ndarray, radius: float, height: float
) -> np.ndarray:
    """Return the heights at `x` and `y` of a cone with this `centre`, `radius` and `height`, and 0 outside
    it.
    """
    return height * np.maximum(1 - np.hypot(x - centre[0], y - centre[1]) / radius, 0)
