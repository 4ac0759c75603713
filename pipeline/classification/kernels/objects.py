"""The classes of objects, from multi-class LS-SVMs on top of the ground filter's result.

The first rounds score the classes of each cell from its lowest and highest points, and from the previous
round's scores around it. The last round scores each point. The radii and limits in the features are
heuristics that the shipped weights were trained with.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.classification.kernels import octants
from pipeline.classification.kernels.cell_minima import CellMinima, CellMinimaAccumulator
from pipeline.classification.kernels.classifier import ClassifierRound, GroundSurface
from pipeline.classification.kernels.features import GROUND_PATCH_LIMITS, apply_mean_filter
from pipeline.classification.kernels.octants import compare_with_neighbour_planes
from pipeline.classification.kernels.patches import FEATURE_SCALE, compute_patch_features, label_patches
from pipeline.formats.classes import BRIDGE, BUILDING, GROUND, HIGH_VEGETATION, LOW_VEGETATION, OBJECT, WATER
from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.morphology import erode_square
from terrafit_support.jit import fast_kernel

# The class of each of a round's outputs. Objects choose among the last four. The score for water is
# only context for later rounds, since on unseen sites it can take a level field for water.
OUTPUT_CLASSES = np.array([GROUND, WATER, OBJECT, HIGH_VEGETATION, BUILDING, BRIDGE], np.uint8)
VEGETATION_LIMITS = (0.5, 2.0)  # The heights in metres at which medium and high vegetation begin.

# A function that yields all points in batches of float32 coordinates (n, 3), and returns (n, 2). The returns
# are the return number and the pulse's return count, and are 0 if unknown.
type BatchReader = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]


class CellSurface(NamedTuple):
    """One point of each cell, with its neighbours (n, 8), their features and the gradient (n, 2) there."""

    points: np.ndarray
    neighbours: np.ndarray
    features: np.ndarray
    gradients: np.ndarray

    def compare_points(self, points: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
        """Return the float32 features (n, 4) of `points` (n, 3) in the cells `cell_indices` (n,).

        They are the fraction of the neighbours' planes that fit a point, its residuals from the closest of
        these planes and from that of its own cell, and its height above the cell's point.
        """
        return _compare_points(points, cell_indices, self.points, self.neighbours, self.gradients)

    def label_patches(self, step: float, slope: float) -> np.ndarray:
        """Return a label (n,) for the smooth patch of each point, within the limits `step` and `slope`."""
        return label_patches(self.points, self.neighbours, np.ones(len(self.points), bool), step, slope)

    def compute_patch_features(self, values: np.ndarray, step: float, slope: float) -> np.ndarray:
        """Return the `compute_patch_features` of the points, for these `values` (n,), `step` and `slope`."""
        all_members, values = np.ones(len(values), bool), (FEATURE_SCALE * values).astype(np.float32)
        return compute_patch_features(self.points, self.neighbours, all_members, values, step, slope)


class ObjectFeatures:
    """The features of the cells and points over `ground`.

    `shape_table` comes from `compute_shape_features`, and `height_scale` from `compute_height_scale`.
    `read_batches` gives the points whose minima define `ground`. It is called twice.
    """

    def __init__(
        self, ground: GroundSurface, shape_table: np.ndarray, height_scale: float, read_batches: BatchReader
    ) -> None:
        self.ground, self.height_scale, minima = ground, height_scale, ground.minima
        accumulator, flip = CellMinimaAccumulator(*minima.indices.shape), np.array([1, 1, -1], np.float32)
        for points, _ in read_batches():
            accumulator.add_points(points * flip)
        neighbours = octants.find_octant_neighbours(minima.indices, np.ones(len(minima.points), bool))
        self.bottom, self.top = (
            CellSurface(points, neighbours, *octants.compute_neighbour_features(points, neighbours))
            for points in (minima.points, accumulator.compute_minima().points * flip)
        )
        del accumulator
        self.patches = [surface.label_patches(*GROUND_PATCH_LIMITS[1]) for surface in (self.bottom, self.top)]
        means = self._average_points(read_batches)
        top_heights = ground.spline.compute_residuals(self.top.points)
        # Without return numbers, the absence of later returns is no evidence of a roof.
        constants = np.array([height_scale, means[:, 0].any()], np.float32)
        columns = top_heights, self.top.features[:, octants.ROUGHNESS], ground.cell_features, means
        self.cell_table = np.column_stack([*columns, np.broadcast_to(constants, (len(means), 2))])
        self.tables = [
            self.cell_table,
            shape_table,
            self.top.features,
            *(_average_cells(minima, means, radius) for radius in (1, 4)),
            self.top.compute_patch_features(top_heights < 0.3, *GROUND_PATCH_LIMITS[0]),
            self.top.compute_patch_features(means[:, 0], *GROUND_PATCH_LIMITS[1]),
            self.bottom.compute_patch_features(ground.scores, *GROUND_PATCH_LIMITS[0]),
            self.bottom.compute_patch_features(ground.scores, 0.06, 0.0),
            _compute_water_features(minima, self.bottom),
        ]

    def compute_context_features(self, scores: np.ndarray) -> np.ndarray:
        """Return the cells' `scores` (n, classes) beside their means over squares and smooth patches."""
        scores = FEATURE_SCALE * scores
        patch_means = [_average_patches(labels, scores) for labels in self.patches]
        square_means = [_average_cells(self.ground.minima, scores, radius) for radius in (1, 5)]
        return np.column_stack([scores, *square_means, *patch_means]).astype(np.float32)

    def compute_point_features(
        self, points: np.ndarray, returns: np.ndarray, cell_indices: np.ndarray, is_ground: np.ndarray
    ) -> np.ndarray:
        """Return the features (n, 12) of `points` with these `returns`, `cell_indices` and `is_ground`.

        The first column is the height above the ground in metres.
        """
        heights = self.ground.spline.compute_residuals(points) / np.float32(self.height_scale)
        comparisons = [surface.compare_points(points, cell_indices) for surface in (self.bottom, self.top)]
        flags = returns[:, 0] < returns[:, 1], returns[:, 0] > 1, is_ground
        return np.column_stack([heights, *comparisons, *flags])

    def _average_points(self, read_batches: BatchReader) -> np.ndarray:
        """Return each cell's mean of six properties of its points. The first is having a later return."""
        counts = self.ground.minima.counts
        sums = np.zeros((6, len(counts)))
        for points, returns in read_batches():
            cell_indices = self.ground.get_cell_indices(points)
            bottom, top = (
                surface.compare_points(points, cell_indices) for surface in (self.bottom, self.top)
            )
            properties = (
                *(returns[:, 0] < returns[:, 1], returns[:, 0] > 1),
                *(bottom[:, 0], top[:, 0], np.abs(bottom[:, 2]) < 0.1, np.abs(top[:, 2]) < 0.1),
            )
            for total, values in zip(sums, properties, strict=True):
                # Sums of integers are exact, so they do not depend on the order of the points.
                total += np.bincount(cell_indices, np.rint(64.0 * values), len(counts))
        means: np.ndarray = (sums / (64 * counts)).T.astype(np.float32, order="C")
        return means


def _average_cells(minima: CellMinima, table: np.ndarray, radius: int) -> np.ndarray:
    """Return the means of `table` (n, k) over the cells of `minima` within `radius` cells of each one."""
    return np.column_stack(
        [
            minima.sample_raster(apply_mean_filter(minima.to_raster(column, np.nan), radius))
            for column in table.T
        ]
    )


def _average_patches(labels: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return the means of `table` (n, k) over the cells that have the same of `labels` (n,) as each one."""
    sizes = np.bincount(labels)[labels]
    return np.column_stack([np.bincount(labels, column)[labels] / sizes for column in table.T])


def _compute_water_features(minima: CellMinima, bottom: CellSurface) -> np.ndarray:
    """Return how level, low and sparsely measured the surroundings of `minima` are, as a float32 table."""
    z = minima.points[:, Z] - minima.points[:, Z].min()
    raster, is_empty = minima.to_raster(z, np.nan), (minima.indices < 0).astype(np.float32)
    relief, counts = bottom.features[:, [octants.SLOPE, octants.ROUGHNESS]], minima.counts[:, None]
    local_counts, magnitudes, columns = _average_cells(minima, counts, 1), [], []
    for radius in (2, 8, 24):
        magnitudes += [
            _average_cells(minima, relief, radius),
            z - minima.sample_raster(erode_square(raster, radius)),
            np.abs(z - minima.sample_raster(apply_mean_filter(raster, radius))),
        ]
        columns += [
            minima.sample_raster(apply_mean_filter(is_empty, radius)),
            np.log(local_counts / _average_cells(minima, counts, radius)),
        ]
    # A field is smooth too, but its height varies over a whole patch.
    for step in (0.04, 0.12):
        labels = bottom.label_patches(step, 0.0)
        deviations = np.abs(z[:, None] - _average_patches(labels, z[:, None]))
        magnitudes.append(_average_patches(labels, np.hstack([deviations, relief])))
        columns.append(_average_patches(labels, np.column_stack(columns[2:6])))
    # Centimetres matter here, so lengths and slopes are on a logarithmic scale.
    return np.column_stack([0.2 * np.log(10 * np.column_stack(magnitudes) + 0.05), *columns]).astype(
        np.float32
    )


@fast_kernel
def _compare_points(
    points: np.ndarray,
    cell_indices: np.ndarray,
    cell_points: np.ndarray,
    neighbours: np.ndarray,
    gradients: np.ndarray,
) -> np.ndarray:
    out = np.empty((len(points), 4), np.float32)
    for p in range(len(points)):
        cell, x, y, z = np.uint32(cell_indices[p]), points[p, X], points[p, Y], points[p, Z]
        dx, dy, dz = x - cell_points[cell, X], y - cell_points[cell, Y], z - cell_points[cell, Z]
        out[p, 1], out[p, 0] = compare_with_neighbour_planes(
            x, y, z, neighbours[cell], cell_points, gradients
        )
        out[p, 2], out[p, 3] = dz - gradients[cell, X] * dx - gradients[cell, Y] * dy, dz
    return out


class ObjectLabeller:
    """The scores of `rounds` for the cells of `features`, from which it classifies their points."""

    def __init__(self, rounds: Sequence[ClassifierRound], features: ObjectFeatures) -> None:
        *cell_rounds, self._point_round = rounds
        context: list[np.ndarray] = []
        for cell_round in cell_rounds:
            scores = cell_round.predict_outputs([*features.tables, *context])
            context = [features.compute_context_features(scores)]
        self._features = features
        # A cell's part of the projection is the same for all its points.
        self._cell_inputs = self._point_round.project_features([features.cell_table, *context])

    def refine_classes(
        self, points: np.ndarray, returns: np.ndarray, cell_indices: np.ndarray, classes: np.ndarray
    ) -> np.ndarray:
        """Return the ground filter's `classes` (n,) of `points`, with class 1 subdivided.

        Class 1 may become vegetation, a building or a bridge. Others are unchanged.
        """
        is_ground = classes == GROUND
        table = self._features.compute_point_features(points, returns, cell_indices, is_ground)
        point_round = self._point_round._replace(projection=self._point_round.projection[-table.shape[1] :])
        scores = point_round.model.predict(
            point_round.project_features([table]) + self._cell_inputs[cell_indices]
        )
        refined = OUTPUT_CLASSES[2 + scores[:, 2:].argmax(1)]
        is_vegetation = refined == HIGH_VEGETATION
        refined[is_vegetation] = LOW_VEGETATION + np.digitize(table[is_vegetation, 0], VEGETATION_LIMITS)
        return np.where(classes == OBJECT, refined, classes)
