"""The ground filter's model: several rounds that score cell minima, and one that scores points.

Each round is a fixed-size LS-SVM whose Gaussian kernel measures distance after a learnt projection of the
features. A round's scores select the ground from which the next round's features are computed. Only the
points near the ground are scored.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lssvm import FixedSizeModel, Kernel
from pipeline.classification.kernels import octants
from pipeline.classification.kernels.cell_minima import CellMinima
from pipeline.classification.kernels.features import (
    apply_mean_filter,
    compute_ground_features,
    fit_ground_spline,
)
from pipeline.classification.kernels.octants import compare_with_neighbour_planes
from pipeline.classification.kernels.patches import FEATURE_SCALE
from pipeline.formats.classes import GROUND, HIGH_NOISE, LOW_NOISE, OBJECT
from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.morphology import dilate_square
from terrafit_support.jit import fast_kernel

TERRAIN_SPLINE = (1.5, 0.05)  # The spacing in cells, and the smoothing.
# A point is not scored if all its residuals from the ground exceed this. A heuristic, for speed.
MAX_SCORED_RESIDUAL = 1.0
# In a cell whose minimum is ground, a point is ground without scoring if its residual is below this or it is
# level with the minimum.
GROUND_TOLERANCE = 0.06

POINT_FEATURE_COUNT = 7
SCORE = 0  # The column of `GroundSurface.cell_features` that has the scaled score.


KERNEL, C = Kernel("gaussian", 1.0), 30.0
# The scale at which features begin to saturate, in metres for heights. A heuristic.
FEATURE_UNIT = 0.4
# The number of refits as samples cross the margin, and the weight of samples beyond it. With a weight of 0,
# the refits oscillate.
REFIT_COUNT, OUTSIDE_MARGIN_WEIGHT = 5, 0.2

# Later rounds can treat a minimum up to this height above the ground, in metres, as ground.
MAX_GRASS_HEIGHT = 0.3


class NoiseClassParameters(NamedTuple):
    """The heuristic thresholds for the low and high noise classes, in the filter's units."""

    # Low noise is this far below all surrounding ground, which is deeper than a ditch between adjacent cells.
    min_depth: float = 1.0
    # High noise is `min_height` above everything within `radius` cells, which is higher than an isolated tree
    # or a pole.
    min_height: float = 25.0
    radius: int = 5


NOISE_CLASS_PARAMETERS = NoiseClassParameters()


class GroundSurface:
    """The ground in a window, from its `minima` and their final `scores`, some of which are positive."""

    def __init__(self, minima: CellMinima, scores: np.ndarray) -> None:
        self.minima, self.scores, points, z = minima, scores, minima.points, minima.points[:, Z]
        self.spline = fit_ground_spline(minima, scores, *TERRAIN_SPLINE)
        self.neighbours = octants.find_octant_neighbours(minima.indices, scores > 0)
        neighbour_features, self.gradients = octants.compute_neighbour_features(points, self.neighbours)
        residuals = self.spline.compute_residuals(points)
        # The cloud's thickness distinguishes a noisy bare surface from a vegetated one.
        thickness = minima.to_raster(np.minimum(minima.max_heights - z + residuals, 2), np.nan)
        self.cell_features = np.column_stack(
            [
                FEATURE_SCALE * scores,
                residuals,
                neighbour_features[:, [octants.SLOPE, octants.ROUGHNESS, octants.DISTANCE]],
                minima.sample_raster(apply_mean_filter(thickness, 2)),
                minima.sample_raster(apply_mean_filter(minima.to_raster(FEATURE_SCALE * scores, np.nan), 2)),
                minima.sample_raster(
                    apply_mean_filter(minima.to_raster(0.01 * np.minimum(minima.counts, 100), np.nan), 2)
                ),
            ]
        )
        self.max_ground_heights, self.min_ground_heights = (
            select(
                z - residuals,
                np.where(
                    abs(neighbour_features[:, column]) < octants.MISSING_HEIGHT,
                    z - neighbour_features[:, column],
                    z,
                ),
            )
            for select, column in ((np.maximum, octants.ABOVE_HIGHEST), (np.minimum, octants.ABOVE_LOWEST))
        )
        self.max_ground_heights = np.where(
            scores > 0, np.maximum(self.max_ground_heights, z), self.max_ground_heights
        )
        self.high_noise_limits = (
            np.fmax(_compute_supported_heights(minima), self.max_ground_heights)
            + NOISE_CLASS_PARAMETERS.min_height
        )

    def get_cell_indices(self, points: np.ndarray) -> np.ndarray:
        """Return the index of the minimum in the cell of each of `points` (n, 3), which must be occupied."""
        return _get_cell_indices(points, self.minima.indices)

    def screen_points(
        self, points: np.ndarray, cell_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices of the certain ground `points`, those to score, and their features.

        The features are those of the points to score. All other points are not ground. `cell_indices` comes
        from `get_cell_indices`.
        """
        candidates = np.flatnonzero(
            points[:, Z] < self.max_ground_heights.take(cell_indices) + MAX_SCORED_RESIDUAL
        )
        points, cell_indices = points.take(candidates, axis=0), cell_indices.take(candidates)
        residuals = self.spline.compute_residuals(points)
        table, scored, is_ground = _compute_point_features(
            points,
            cell_indices,
            residuals,
            self.minima.points,
            self.neighbours,
            self.gradients,
            self.cell_features,
            self.max_ground_heights,
        )
        return candidates.compress(is_ground), candidates.take(scored), table

    def flag_noise(self, points: np.ndarray, cell_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the low and high noise among `points` (n, 3), given their `cell_indices`."""
        z = points[:, Z]
        is_low_noise = z < self.min_ground_heights.take(cell_indices) - NOISE_CLASS_PARAMETERS.min_depth
        return is_low_noise, z > self.high_noise_limits.take(cell_indices)


def _compute_supported_heights(minima: CellMinima) -> np.ndarray:
    """Return, near each of `minima`, the greatest height that two nearby cells both reach."""
    max_heights = np.pad(minima.to_raster(minima.max_heights, -np.inf), 2, constant_values=-np.inf)
    rows, columns = minima.indices.shape
    neighbour_heights = np.full((rows, columns), -np.inf, np.float32)
    for dy, dx in np.ndindex(5, 5):
        if (dy, dx) != (2, 2):
            np.maximum(
                neighbour_heights, max_heights[dy : dy + rows, dx : dx + columns], out=neighbour_heights
            )
    return minima.sample_raster(
        dilate_square(np.minimum(max_heights[2:-2, 2:-2], neighbour_heights), NOISE_CLASS_PARAMETERS.radius)
    )


@fast_kernel
def _get_cell_indices(points: np.ndarray, indices: np.ndarray) -> np.ndarray:
    cell_indices = np.empty(len(points), np.int64)
    for p in range(len(points)):
        cell_indices[p] = indices[np.uint32(points[p, Y]), np.uint32(points[p, X])]
    return cell_indices


@fast_kernel
def _compute_point_features(
    points: np.ndarray,
    cell_indices: np.ndarray,
    residuals: np.ndarray,
    minima: np.ndarray,
    neighbours: np.ndarray,
    gradients: np.ndarray,
    cell_features: np.ndarray,
    max_ground_heights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_ground = np.zeros(len(points), np.bool_)
    out = np.empty((len(points), POINT_FEATURE_COUNT + cell_features.shape[1]), np.float32)
    scored, count = np.empty(len(points), np.int64), 0
    for p in range(len(points)):
        cell, x, y, z = np.uint32(cell_indices[p]), points[p, X], points[p, Y], points[p, Z]
        dx, dy, dz = x - minima[cell, X], y - minima[cell, Y], z - minima[cell, Z]
        if cell_features[cell, SCORE] > 0 and (abs(residuals[p]) < GROUND_TOLERANCE or dz == 0):
            is_ground[p] = True
            continue
        plane_residual, coplanar_fraction = compare_with_neighbour_planes(
            x, y, z, neighbours[cell], minima, gradients
        )
        cell_residual = dz - gradients[cell, X] * dx - gradients[cell, Y] * dy
        if min(abs(residuals[p]), abs(plane_residual)) < MAX_SCORED_RESIDUAL or (
            cell_features[cell, SCORE] > 0 and abs(cell_residual) < MAX_SCORED_RESIDUAL
        ):
            out[count, 0], out[count, 1], out[count, 2], out[count, 3] = (
                residuals[p],
                plane_residual,
                coplanar_fraction,
                cell_residual,
            )
            out[count, 4], out[count, 5], out[count, 6] = (
                dz,
                np.sqrt(dx * dx + dy * dy),
                z - max_ground_heights[cell],
            )
            for column in range(cell_features.shape[1]):
                out[count, POINT_FEATURE_COUNT + column] = cell_features[cell, column]
            scored[count] = p
            count += 1
    return out[:count], scored[:count], is_ground


class TrainingSamples(NamedTuple):
    """Labelled samples: `features` has shape (n, features), and `weights` has shape (n,)."""

    features: np.ndarray
    targets: np.ndarray  # (n,) or (n, outputs): 1 for the output's class, such as ground, and otherwise -1.
    weights: np.ndarray

    @classmethod
    def from_parts(cls, parts: Sequence[TrainingSamples]) -> TrainingSamples:
        """Concatenate `parts`."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class ClassifierRound(NamedTuple):
    """One round of the classifier: a linear projection of the features, followed by an LS-SVM."""

    projection: np.ndarray  # (features, dimensions), float32.
    model: FixedSizeModel

    def project_features(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Return the model's inputs (n, dimensions), for float32 `tables` whose columns are the features."""
        projected, start = np.zeros((len(tables[0]), self.projection.shape[1]), np.float32), 0
        for table in tables:
            _add_projection(table, self.projection[start : start + table.shape[1]], projected)
            start += table.shape[1]
        return projected

    def predict_scores(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Return a score from -1 to 1 for each row of the feature `tables`. It is positive for ground."""
        return self.predict_outputs(tables)[:, 0]

    def predict_outputs(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Return float32 scores (n, outputs) from -1 to 1 for the rows of the feature `tables`."""
        return np.clip(self.model.predict(self.project_features(tables)), -1, 1).astype(np.float32)

    def partial_fit(
        self, samples: TrainingSamples, scores: np.ndarray | None = None, refit_count: int = REFIT_COUNT
    ) -> ClassifierRound:
        """Return a copy that is also trained on `samples`, by `refit_count` refits.

        A sample that scores beyond its target needs no correction, but least squares would penalize it. Its
        score therefore becomes its target, with a small weight. The first refit uses `scores`
        (n, outputs), which default to the round's predictions.
        """
        inputs, model = self.project_features([samples.features]), self.model
        labels = samples.targets.reshape(len(inputs), len(model.offset))
        for _ in range(refit_count):
            scores = model.predict(inputs) if scores is None else scores
            is_inside = scores * labels < 1
            targets = np.where(is_inside, labels, scores)
            weights = samples.weights * np.where(is_inside.any(axis=1), 1, OUTSIDE_MARGIN_WEIGHT)
            model, scores = self.model.add(inputs, targets, weights), None
        return self._replace(model=model)


class GroundClassifier(NamedTuple):
    """The trained rounds for cell minima, the round for all other points, and those for `ObjectLabeller`."""

    minima_rounds: tuple[ClassifierRound, ...]
    point_round: ClassifierRound
    object_rounds: tuple[ClassifierRound, ...] = ()

    def estimate_ground(
        self,
        minima: CellMinima,
        shape_table: np.ndarray,
        initial_scores: np.ndarray,
        on_features: Callable[[list[np.ndarray]], object] = len,
    ) -> GroundSurface:
        """Score `minima` and return the ground surface that they define.

        `shape_table` and `initial_scores` come from `compute_shape_features`. `on_features` is called with
        each round's feature tables.
        """
        scores = constrain_scores(minima, initial_scores)
        for current_round in self.minima_rounds:
            on_features(features := [shape_table, *compute_ground_features(minima, scores)])
            scores = constrain_scores(minima, current_round.predict_scores(features))
        return GroundSurface(minima, scores)

    def partial_fit(self, samples: Sequence[TrainingSamples]) -> GroundClassifier:
        """Return a copy that is also trained on `samples`, which has one entry for each round."""
        rounds = [*self.minima_rounds, self.point_round]
        *minima_rounds, point_round = (
            current_round.partial_fit(round_samples)
            for current_round, round_samples in zip(rounds, samples, strict=True)
        )
        return self._replace(minima_rounds=tuple(minima_rounds), point_round=point_round)

    def predict_classes(
        self, ground: GroundSurface, points: np.ndarray, cell_indices: np.ndarray
    ) -> np.ndarray:
        """Return the LAS class of each of the float32 `points`, of shape (n, 3).

        `cell_indices` has the index of each point's cell in `ground`.
        """
        classes = np.full(len(points), OBJECT, np.uint8)
        is_low_noise, is_high_noise = ground.flag_noise(points, cell_indices)
        classes[is_low_noise], classes[is_high_noise] = LOW_NOISE, HIGH_NOISE
        certain, scored, features = ground.screen_points(points, cell_indices)
        classes[certain] = classes[scored[self.point_round.predict_scores([features]) > 0]] = GROUND
        return classes


def constrain_scores(minima: CellMinima, scores: np.ndarray) -> np.ndarray:
    """Return `scores` with 1 for the `minima` that are supplied ground.

    If no score is positive, the highest are raised to 0.1, so that some ground always exists.
    """
    scores = np.where(minima.is_supplied, np.float32(1), scores)
    return scores if scores.max() > 0 else np.where(scores == scores.max(), np.float32(0.1), scores)


def squash_features(features: np.ndarray) -> np.ndarray:
    """Return `features` (n, features) mapped into (-1, 1), as they are before projection."""
    out = np.zeros_like(features)
    _add_projection(features, np.eye(features.shape[1], dtype=np.float32), out)
    return out


@fast_kernel
def _add_projection(table: np.ndarray, projection: np.ndarray, total: np.ndarray) -> None:
    """Squash the features in `table` into (-1, 1), and add their `projection` to `total`.

    Squashing keeps extreme heights within the trained range. A matrix product would round each row according
    to its position in `table`, so the result would depend on the order of the points.
    """
    feature_count, dimension_count, block_size = table.shape[1], projection.shape[1], 64
    columns, sums = np.zeros((feature_count, block_size), np.float32), np.empty(block_size, np.float32)
    flat, one = columns.ravel(), np.float32(1)
    for start in range(0, len(table), block_size):
        count = min(block_size, len(table) - start)
        for p in range(count):
            for feature in range(feature_count):
                columns[feature, p] = table[start + p, feature]
        for i in range(len(flat)):
            flat[i] = np.copysign(
                one - one / np.sqrt(one + abs(flat[i]) * np.float32(1 / FEATURE_UNIT)), flat[i]
            )
        for dimension in range(dimension_count):
            sums.fill(0)
            for feature in range(feature_count):
                for p in range(len(sums)):
                    sums[p] += projection[feature, dimension] * columns[feature, p]
            for p in range(count):
                total[start + p, dimension] += sums[p]
