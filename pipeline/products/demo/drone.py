"""A raw drone LiDAR survey of a farm, with woods, buildings and a pond, and check points for it."""

from pathlib import Path

import numpy as np

from pipeline.products.demo.synthetic import (
    DemoSite,
    compute_box_distance,
    compute_smoothstep,
    generate_hills,
    sample_uniform_xy,
)

SITE = DemoSite(560_000, 5_110_000, "EPSG:6339+5703")
BOX = (0, 0, 300, 180)
POND_LEVEL, YARD_LEVEL = 120.2, 124.7
YARD = (168, 96, 236, 142)
# Each building's box and the height of its eaves. The ridge of its roof runs from west to east.
BUILDINGS = {(174, 122, 204, 136): 5.0, (214, 124, 230, 134): 5.5, (176, 101, 194, 110): 3.0}


def compute_pond_distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the approximate signed distance from (`x`, `y`) to the pond's shore, negative on the water."""
    east, north = (x - 215) / 1.5, y - 45
    bearing = np.arctan2(north, east)
    radius = np.hypot(east, north)
    distance: np.ndarray = radius - 19 - 2.5 * np.sin(3 * bearing) - 1.5 * np.cos(2 * bearing + 1)
    return distance


def compute_track_distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the north-south distance from (`x`, `y`) to the centre line of the farm track."""
    distance: np.ndarray = np.abs(y - 84 - 9 * np.sin(x / 55))
    return distance


def compute_ground_height(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the true ground height at (`x`, `y`). The woods cover two gullies and a ring earthwork."""
    z = 122 + 0.02 * y + 15 * np.exp(-((x - 55) ** 2 + (y - 125) ** 2) / 85**2)
    z += 0.7 * generate_hills(x, y, 130, 9, seed=3) * compute_smoothstep(compute_track_distance(x, y), 2, 7)
    ring = np.hypot(x - 62, y - 132)
    z += 1.1 * np.exp(-(((ring - 20) / 3) ** 2)) - 0.9 * np.exp(-(((ring - 27) / 2.5) ** 2))
    for east in (38, 100):
        z -= 2 * np.exp(-(((x - east - 6 * np.sin(y / 13)) / 5) ** 2)) * compute_smoothstep(y, 80, 45)
    z -= 0.4 * compute_smoothstep(compute_track_distance(x, y), 4, 2)
    z += (YARD_LEVEL - z) * compute_smoothstep(compute_box_distance(x, y, YARD), 8, 0)
    shore_factor = 1 - np.exp(-np.maximum(compute_pond_distance(x, y), 0) / 9)
    height: np.ndarray = POND_LEVEL + (z - POND_LEVEL) * shore_factor
    return height


def compute_roof_height(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the roof height above the yard at (`x`, `y`), or 0 outside the buildings."""
    height = np.zeros(x.shape)
    for box, eaves in BUILDINGS.items():
        inside = compute_box_distance(x, y, box) == 0
        height[inside] = eaves + 0.5 * np.minimum(y[inside] - box[1], box[3] - y[inside])
    return height


def compute_canopy_height(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the canopy height above the ground at (`x`, `y`), or 0 outside the tree crowns."""
    rng = np.random.default_rng(2)
    east, north = sample_uniform_xy(rng, BOX, 1 / 55)
    is_wood = east < 120 + 18 * np.sin(north / 24)
    is_clear = (compute_pond_distance(east, north) < 9) | (compute_box_distance(east, north, YARD) < 7)
    has_tree = (
        (is_wood | (rng.random(len(east)) < 0.06)) & ~is_clear & (compute_track_distance(east, north) > 8)
    )
    height, order = np.zeros(x.shape), np.argsort(x)
    sorted_x = x[order]
    for stem_x, stem_y, tree_height in zip(
        east[has_tree], north[has_tree], rng.uniform(7, 22, has_tree.sum()), strict=True
    ):
        radius = 2 + tree_height / 6
        nearby_indices = order[slice(*np.searchsorted(sorted_x, [stem_x - radius, stem_x + radius]))]
        squared_radius_ratio = (
            (x[nearby_indices] - stem_x) ** 2 + (y[nearby_indices] - stem_y) ** 2
        ) / radius**2
        height[nearby_indices] = np.maximum(
            height[nearby_indices],
            np.where(squared_radius_ratio < 1, tree_height * (1 - 0.45 * squared_radius_ratio), 0),
        )
    return height


def write_survey(path: Path) -> None:
    """Write the unclassified point cloud, with 4 pulses per square metre and 12 blunders, to `path`."""
    rng = np.random.default_rng(1)
    x, y = sample_uniform_xy(rng, BOX, 4)
    x, y = np.compress(compute_pond_distance(x, y) > 0, [x, y], axis=1)  # Water gives no returns.
    ground_z, canopy_height = compute_ground_height(x, y), compute_canopy_height(x, y)
    first_return_z = (
        ground_z + compute_roof_height(x, y) + canopy_height * (1 - 0.3 * rng.random(len(x)) ** 4)
    )
    # Four pulses in ten pass through a crown, and return again from the ground.
    has_second_return = (canopy_height > 0) & (rng.random(len(x)) < 0.4)
    # A few returns are from birds, or are reflections that seem to lie underground.
    first_return_z[rng.choice(len(x), 12, replace=False)] += np.repeat([45, -25], 6) * rng.uniform(0.7, 1, 12)
    z = np.concatenate([first_return_z, ground_z[has_second_return]])
    SITE.write_cloud(
        path,
        np.concatenate([x, x[has_second_return]]),
        np.concatenate([y, y[has_second_return]]),
        z + rng.normal(0, 0.03, len(z)),
        return_number=np.repeat([1, 2], [len(x), int(has_second_return.sum())]),
        number_of_returns=np.concatenate([1 + has_second_return, np.full(has_second_return.sum(), 2)]),
    )


def write_check_points(path: Path) -> None:
    """Write 40 GNSS check points on open ground to the CSV file `path`."""
    rng = np.random.default_rng(4)
    x, y = sample_uniform_xy(rng, (5, 5, 295, 175), 1 / 250)
    is_open = (
        (compute_canopy_height(x, y) == 0)
        & (compute_roof_height(x, y) == 0)
        & (compute_pond_distance(x, y) > 3)
    )
    x, y = x[is_open][:40], y[is_open][:40]
    SITE.write_table(path, x, y, compute_ground_height(x, y) + rng.normal(0, 0.015, len(x)), "height")


FILES = {"survey.laz": write_survey, "checks.csv": write_check_points}
