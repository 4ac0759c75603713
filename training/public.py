"""The public clouds that the weights are trained on, and their augmentation. docs/ground.md credits them."""

from pathlib import Path

import laspy
import numpy as np
from numpy.random import Generator
from scipy.spatial import cKDTree

from pipeline.formats.classes import (
    BRIDGE,
    BUILDING,
    GROUND,
    HIGH_VEGETATION,
    LOW_VEGETATION,
    MEDIUM_VEGETATION,
    OBJECT,
    WATER,
)
from pipeline.spatial.columns import XY, X, Y, Z
from training.synthetic import (
    UNKNOWN,
    LabelledCloud,
    add_outliers,
    draw_log_uniform,
    generate_earthworks,
    generate_hills,
    roughen_terrain,
    transform_randomly,
)

ISPRS = [f"isprs/samp{sample}.laz" for sample in (11, 21, 23, 31, 42, 51, 53, 71)]
CORPUS = [
    f"corpus/{name}.laz"
    for name in (
        *("fr_0299_farmland", "fr_0436_trees", "fr_0484_fields", "fr_0490_forest", "fr_0512_forest"),
        *("fr_0563_village", "fr_0726_bridge", "fr_0751_woods", "fr_0792_town", "fr_0897_hills"),
        *("fr_0906_forest", "fr_0931_houses", "fr_0949_field", "fr_alps_2019", "fr_alps_2021"),
        *("fr_aveyron_2017", "fr_aveyron_2021", "fr_aveyron_2022", "fr_corsica_cliff", "nl_43fn1"),
        *("nl_delft", "nl_sluice", "st_barth", "us_3dep_sample", "us_n1440375"),
    )
]
# None of these is under the GPL.
FILES = [
    *ISPRS,
    *("clouds/ign_0292_full.laz", "clouds/hexbin_full.laz", "clouds/hawaii_quarter.laz"),
    *("terrain/coromandel.laz", "terrain/autzen.laz", "formats/v14_pf8.laz"),
    *CORPUS,
]
FILES_IN_FEET = {"autzen.laz", "us_n1440375.laz"}
# Overlap points have no label, and IGN's virtual points were not measured.
IGNORED_CLASSES = (12, 66)
STRUCTURE = 26  # The Dutch class for both bridges and dams, so it may be ground or not.
MAX_CELL_COUNT = 45_000  # In one augmented cloud.


def read_las(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points (n, 3) at `path` in metres, their classes (n,) and their returns (n, 2)."""
    las = laspy.read(path)
    classes = np.asarray(las.classification)
    is_kept = ~np.isin(classes, IGNORED_CLASSES)
    returns = np.column_stack([las.return_number, las.number_of_returns]).astype(np.uint8)
    return (
        las.xyz[is_kept] * (0.3048 if path.name in FILES_IN_FEET else 1),
        classes[is_kept],
        returns[is_kept],
    )


class PublicCloud:
    """The labelled cloud at `path`.

    Suppliers often thin their ground class, so unless `is_complete`, other points close to the ground are
    unlabelled.
    """

    def __init__(self, path: Path, *, is_complete: bool) -> None:
        self.points, self.supplied_classes, self.returns = read_las(path)
        self.is_complete, self.is_ground = is_complete, np.isin(self.supplied_classes, (GROUND, WATER))
        counts = np.bincount(self.supplied_classes, minlength=256)
        self._class_table = np.full(256, UNKNOWN, np.uint8)
        self._class_table[[LOW_VEGETATION, MEDIUM_VEGETATION, HIGH_VEGETATION]] = HIGH_VEGETATION
        self._class_table[[GROUND, BUILDING, WATER, BRIDGE]] = GROUND, BUILDING, WATER, BRIDGE
        # Class 1 means another kind of object only where it is a small remainder.
        if counts[BUILDING] and counts[HIGH_VEGETATION] and counts[OBJECT] < 0.05 * counts.sum():
            self._class_table[OBJECT] = OBJECT
        # Crops are centred on rare classes more often than by chance, so that they contain bridges and water.
        weights = np.maximum(counts, 1) ** -0.75 * (self._class_table != UNKNOWN)
        self._cumulative_weights = np.cumsum(weights[self.supplied_classes])

    def draw_crop(self, rng: Generator, cell_count: float, fraction: float) -> LabelledCloud:
        """Return a rotated square of about `cell_count` cells, with `fraction` of its points or more."""
        centre = self.points[
            self._cumulative_weights.searchsorted(rng.random() * self._cumulative_weights[-1])
        ]
        distances = np.maximum(*(np.abs(self.points[:, axis] - centre[axis]) for axis in (X, Y)))
        near_rows = np.flatnonzero(distances < 50)
        density = len(near_rows) / (np.prod(np.ptp(self.points[near_rows][:, XY], axis=0)) + 1)
        # Thinning must leave some ground points.
        fraction = min(max(fraction, 0.08 / (density * self.is_ground.mean())), 1)
        point_count = int(cell_count * np.clip(density * fraction, 1, 8) / fraction)
        rows = _find_smallest(distances, 2 * point_count)
        # Cropping through objects provides examples of roofs at a file's edge.
        points = self.points[rows] - centre
        points[:, XY] = np.column_stack(transform_randomly(points[:, XY], rng, 0)) * [rng.choice([-1, 1]), 1]
        tree_points = points[self.is_ground[rows]]
        selected = _find_smallest(np.abs(points[:, XY]).max(axis=1), point_count)
        selected = selected[rng.random(len(selected)) < fraction]
        return self._label_points(points[selected], rows[selected], tree_points)

    def _label_points(self, points: np.ndarray, rows: np.ndarray, ground: np.ndarray) -> LabelledCloud:
        """Label `points`, which are transformed from `rows`, by their heights above the points `ground`."""
        is_object, classes = ~self.is_ground[rows], self.supplied_classes[rows]
        distances, nearest = cKDTree(ground[:, XY], balanced_tree=False).query(points[is_object, XY], 3)
        weights = 1 / (distances + 0.01) ** 2
        heights, targets = np.zeros(len(rows)), np.ones(len(rows), np.int8)
        heights[is_object] = points[is_object, Z] - np.vecdot(ground[nearest, Z], weights) / weights.sum(
            axis=1
        )
        is_near_ground = np.abs(heights[is_object]) < 0.1 + 0.08 * np.minimum(distances[:, 0], 3)
        targets[is_object] = np.where(is_near_ground & (not self.is_complete), 0, -1)
        targets[classes == STRUCTURE] = 0
        return LabelledCloud(points, targets, heights, self._class_table[classes], self.returns[rows])


def _find_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` smallest `values`, in ascending order of index."""
    return np.flatnonzero(values <= np.partition(values, rank := min(count, len(values) - 1))[rank])


def augment_cloud(source: PublicCloud, index: int, seed: int) -> LabelledCloud:
    """Return a random crop of `source`, which is augmented without changing a label unless `index` is 0.

    Augmentation scales it, thins it, adds synthetic terrain and outliers, and sometimes keeps only its
    ground or discards its return numbers. Every crop is rotated, and may be mirrored.
    """
    rng = np.random.default_rng([seed, index])
    if not index:
        return source.draw_crop(rng, MAX_CELL_COUNT / (1 if source.is_complete else 3), 1)
    cloud = source.draw_crop(rng, draw_log_uniform(rng, 4000, 14_000), rng.choice([0.15, 0.4, 1, 1, 1]))
    cloud = cloud.select_points((cloud.targets > 0) | (index % 7 != 6))
    xy = (cloud.points[:, XY] - cloud.points[:, XY].min(axis=0)) * draw_log_uniform(rng, 0.75, 1.4)
    z = cloud.points[:, Z] * draw_log_uniform(rng, 0.75, 1.3)
    # Water must stay level, so it either prevents added terrain or, if there is little, loses its class.
    if not (has_water := np.mean(cloud.classes == WATER) >= 0.005):
        cloud.classes[cloud.classes == WATER] = UNKNOWN
    if rng.random() < 0.7 and not has_water:
        steepness = draw_log_uniform(rng, 0.03, 0.8)
        land = generate_hills(xy, rng, steepness, 25) + xy[:, X] * steepness * rng.normal(0, 0.5)
        land += generate_earthworks(xy, rng, xy.max(), int(rng.random() < 0.25))
        z = z + (roughen_terrain(xy, land, rng) if rng.random() < 0.2 else land)
    returns = np.ones_like(cloud.returns) if index % 4 == 3 else cloud.returns
    cloud = cloud._replace(points=np.column_stack([xy, z]), returns=returns)
    return add_outliers(cloud, rng) if rng.random() < 0.3 else cloud
