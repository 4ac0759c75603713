"""Sequential training of the classifier's rounds, each on the errors of the previous rounds."""

from collections.abc import Sequence

import numpy as np

from pipeline.classification.kernels.cell_minima import CellMinima, CellMinimaAccumulator
from pipeline.classification.kernels.classifier import (
    MAX_GRASS_HEIGHT,
    ClassifierRound,
    GroundClassifier,
    GroundSurface,
    TrainingSamples,
    constrain_scores,
)
from pipeline.classification.kernels.features import compute_ground_features, compute_shape_features
from pipeline.classification.kernels.objects import OUTPUT_CLASSES, ObjectFeatures
from pipeline.classification.plan import compute_height_scale, select_cell_size
from pipeline.formats.classes import BRIDGE, BUILDING, GROUND, HIGH_VEGETATION, WATER
from pipeline.spatial.columns import XY, X, Y, Z
from training.descent import train_round
from training.synthetic import UNKNOWN, LabelledCloud, draw_log_uniform, generate_smooth_noise

MINIMA_ROUND_COUNT = 3
# The dimension count, centre count and gradient step count of each kind of round.
MINIMA_MODEL_SIZE, POINT_MODEL_SIZE = (16, 96, 5000), (8, 32, 3000)
OBJECT_CELL_ROUND_COUNT, OBJECT_CELL_MODEL_SIZE, OBJECT_POINT_MODEL_SIZE = 2, (16, 96, 4000), (12, 48, 3000)
SAMPLES_PER_SCENE, OBJECT_SAMPLES_PER_CLASS = 1500, 250
# A misclassification costs one of these, plus the terrain error that it causes, up to `MAX_HEIGHT_ERROR`
# metres.
GROUND_COST, OBJECT_COST, MAX_HEIGHT_ERROR = 1.3, 0.3, 3.0
# A round is more accurate on its training data than on new data. Its scores are perturbed by about this
# amount before the next round is trained, so that the next round learns to correct errors.
SCORE_NOISE = 0.45
# The feature columns that hold the height above the estimated terrain, for cell minima and for other points.
MINIMA_RESIDUAL, POINT_RESIDUAL = 1, 0


class TrainingScene:
    """A labelled cloud in the filter's scaled units, with its cell minima and their features.

    `importance` multiplies the weights of its samples, and `coarsening` multiplies the point spacing that
    sets its cell size. Unless `is_complete`, non-ground cell minima close to the ground are treated as
    unlabelled.
    """

    def __init__(
        self,
        cloud: LabelledCloud,
        importance: float = 1.0,
        coarsening: float = 1.0,
        *,
        is_complete: bool = False,
    ) -> None:
        points = cloud.points - cloud.points.min(axis=0)
        counts = np.unique((points[:, XY] // 16) @ (1, 1 << 20), return_counts=True)[1]
        cell = select_cell_size(coarsening * 16 / np.sqrt(np.median(np.repeat(counts, counts))))
        self.height_scale, self.classes, self.returns = (
            compute_height_scale(cell),
            cloud.classes,
            cloud.returns,
        )
        self.points = (points * [1 / cell, 1 / cell, self.height_scale]).astype(np.float32)
        finder = CellMinimaAccumulator(int(self.points[:, Y].max()) + 1, int(self.points[:, X].max()) + 1)
        finder.add_points(self.points)
        self.minima, self.importance = finder.compute_minima(), importance
        self.shapes, self.initial_scores = compute_shape_features(
            self.minima, np.arange(len(self.minima.points))
        )
        self.targets, self.heights = cloud.targets.astype(np.int8), cloud.heights.astype(np.float32)
        self.minima_rows = self.find_rows(self.minima)
        is_low = (self.targets < 0) & (np.abs(self.heights) < MAX_GRASS_HEIGHT)
        self.targets[self.minima_rows[is_low[self.minima_rows]]] *= is_complete
        # Where a cell has many points, the terrain does not need the ambiguous ones.
        self.object_costs = np.full(
            len(points), OBJECT_COST * min(len(points) / len(self.initial_scores), 5), "f4"
        )
        self.object_costs[self.minima_rows] = OBJECT_COST

    def find_rows(self, extremes: CellMinima) -> np.ndarray:
        """Return the index in `points` of each point of `extremes`, which has one for each occupied cell."""
        cells = extremes.indices[self.points[:, Y].astype(int), self.points[:, X].astype(int)]
        matches = np.flatnonzero(self.points[:, Z] == extremes.points[cells, Z])
        rows = np.empty(len(extremes.points), int)
        rows[cells[matches]] = matches
        return rows

    def perturb_scores(self, scores: np.ndarray, seed: int) -> np.ndarray:
        """Return the cell minima's `scores` with random errors, both in patches and over the whole scene."""
        rng = np.random.default_rng([seed, len(scores)])
        errors = rng.normal(0, 0.6) + generate_smooth_noise(
            self.minima.points[:, XY], rng, draw_log_uniform(rng, 3, 30)
        )
        return constrain_scores(
            self.minima, np.clip(scores + SCORE_NOISE * rng.uniform(0, 2) * errors, -1, 1).astype("f4")
        )

    def draw_samples(
        self,
        rows: np.ndarray,
        feature_tables: list[np.ndarray],
        residuals: np.ndarray,
        sampling_weights: np.ndarray,
    ) -> TrainingSamples:
        """Draw about `SAMPLES_PER_SCENE` labelled points from `rows`, in proportion to `sampling_weights`.

        `feature_tables` and `residuals`, the heights above the estimated terrain, have one row for each of
        `rows`. A sample's weight grows with the terrain error that its misclassification would cause.
        """
        targets = self.targets[rows]
        height_errors = np.minimum(
            np.abs(np.where(targets > 0, residuals, self.heights[rows])), MAX_HEIGHT_ERROR
        )
        costs = np.where(targets > 0, GROUND_COST, self.object_costs[rows]) + height_errors
        sampling_weights = sampling_weights * (targets != 0)
        probabilities = np.minimum(sampling_weights * SAMPLES_PER_SCENE / max(sampling_weights.sum(), 1), 1)
        drawn = np.flatnonzero(np.random.default_rng(len(rows)).random(len(rows)) < probabilities)
        weights = self.importance * costs[drawn] / probabilities[drawn] / max(len(rows), SAMPLES_PER_SCENE)
        return TrainingSamples(
            np.hstack([table[drawn] for table in feature_tables]), targets[drawn].astype(float), weights
        )


class ObjectScene:
    """The object features of `scene` over its estimated `ground`, and a sample of its labelled points.

    `classifier` decides which of those points are ground.
    """

    def __init__(self, scene: TrainingScene, ground: GroundSurface, classifier: GroundClassifier) -> None:
        self.features = ObjectFeatures(
            ground, scene.shapes, scene.height_scale, lambda: [(scene.points, scene.returns)]
        )
        self.context: list[np.ndarray] = []
        # Each class of a scene gets about the same number of samples, and a weight that grows with its size.
        counts = np.bincount(scene.classes)
        probabilities = np.minimum(OBJECT_SAMPLES_PER_CLASS / np.maximum(counts, 1), 1)
        is_drawn = (
            np.random.default_rng(len(scene.points)).random(len(scene.points)) < probabilities[scene.classes]
        )
        rows = np.flatnonzero(is_drawn & (scene.classes != UNKNOWN))
        points, classes = scene.points[rows], scene.classes[rows]
        self.cells = ground.get_cell_indices(points)
        is_ground = classifier.predict_classes(ground, points, self.cells) == GROUND
        self.point_table = self.features.compute_point_features(
            points, scene.returns[rows], self.cells, is_ground
        )
        self.cell_targets = np.where(classes[:, None] == OUTPUT_CLASSES, 1.0, -1.0)
        self.weights = (
            scene.importance * (counts / counts.sum())[classes] ** 0.6 / (counts * probabilities)[classes]
        )
        # The last round cannot overrule the ground filter, so it does not learn from that filter's errors.
        self.is_consistent = is_ground == np.isin(classes, (GROUND, WATER))

    def get_cell_samples(self) -> TrainingSamples:
        """Return the features of the sampled points' cells, from which a round learns a cell's classes."""
        features = np.hstack([table[self.cells] for table in (*self.features.tables, *self.context)])
        return TrainingSamples(features, self.cell_targets, self.weights)

    def get_point_samples(self) -> TrainingSamples:
        """Return the samples for the last round."""
        tables = [table[self.cells] for table in (self.features.cell_table, *self.context)]
        samples = np.hstack([*tables, self.point_table]), self.cell_targets, self.weights
        return TrainingSamples(*(values[self.is_consistent] for values in samples))


def train_object_rounds(scenes: Sequence[ObjectScene]) -> tuple[ClassifierRound, ...]:
    """Train the rounds that score the classes of cells in `scenes`, and then the round that scores points."""
    rounds = []
    for _ in range(OBJECT_CELL_ROUND_COUNT):
        samples = TrainingSamples.from_parts([scene.get_cell_samples() for scene in scenes])
        rounds.append(train_round(samples, *OBJECT_CELL_MODEL_SIZE))
        for scene in scenes:
            scores = rounds[-1].predict_outputs([*scene.features.tables, *scene.context])
            scene.context = [scene.features.compute_context_features(scores)]
    samples = TrainingSamples.from_parts([scene.get_point_samples() for scene in scenes])
    return *rounds, train_round(samples, *OBJECT_POINT_MODEL_SIZE)


def train_ground_rounds(scenes: Sequence[TrainingScene]) -> tuple[GroundClassifier, list[GroundSurface]]:
    """Train the rounds for cell minima and other points on `scenes`, and also return their ground."""
    rounds, scores = [], [constrain_scores(scene.minima, scene.initial_scores) for scene in scenes]
    for round_index in range(MINIMA_ROUND_COUNT):
        if round_index:
            scores = [
                scene.perturb_scores(scene_scores, round_index)
                for scene, scene_scores in zip(scenes, scores, strict=True)
            ]
        tables = [
            compute_ground_features(scene.minima, scene_scores)
            for scene, scene_scores in zip(scenes, scores, strict=True)
        ]
        samples = []
        for scene, scene_scores, table in zip(scenes, scores, tables, strict=True):
            is_hard = scene_scores * scene.targets[scene.minima_rows] < (0.9 if round_index else 0)
            samples.append(
                scene.draw_samples(
                    scene.minima_rows, [scene.shapes, *table], table[1][:, MINIMA_RESIDUAL], 0.1 + is_hard
                )
            )
        rounds.append(train_round(TrainingSamples.from_parts(samples), *MINIMA_MODEL_SIZE))
        scores = [
            constrain_scores(scene.minima, rounds[-1].predict_scores([scene.shapes, *table]))
            for scene, table in zip(scenes, tables, strict=True)
        ]
    samples = []
    terrains = list(map(GroundSurface, (scene.minima for scene in scenes), scores, strict=True))
    for scene, terrain in zip(scenes, terrains, strict=True):
        _, scored_rows, table = terrain.screen_points(scene.points, terrain.get_cell_indices(scene.points))
        samples.append(
            scene.draw_samples(
                scored_rows,
                [table],
                table[:, POINT_RESIDUAL],
                0.2 + np.minimum(np.abs(table[:, POINT_RESIDUAL]), 0.5),
            )
        )
    point_round = train_round(TrainingSamples.from_parts(samples), *POINT_MODEL_SIZE)
    return GroundClassifier(tuple(rounds), point_round), terrains


def learn_online(classifier: GroundClassifier, scenes: Sequence[TrainingScene]) -> GroundClassifier:
    """Return `classifier` with `scenes` added to the normal equations of its rounds for cell minima."""
    samples: list[list[TrainingSamples]] = []
    for scene in scenes:
        tables: list[list[np.ndarray]] = []
        ground = classifier.estimate_ground(scene.minima, scene.shapes, scene.initial_scores, tables.append)
        is_hard = ground.scores * scene.targets[scene.minima_rows] < 0.9
        samples.append(
            [
                scene.draw_samples(scene.minima_rows, table, table[2][:, MINIMA_RESIDUAL], 0.1 + is_hard)
                for table in tables
            ]
        )
    rounds = []
    for current_round, parts in zip(classifier.minima_rounds, zip(*samples, strict=True), strict=True):
        merged = TrainingSamples.from_parts(parts)
        rounds.append(
            current_round.partial_fit(
                merged._replace(weights=merged.weights / merged.weights.mean()), refit_count=2
            )
        )
    return classifier._replace(minima_rounds=tuple(rounds))


def train_classifier(
    scenes: Sequence[TrainingScene], extra_scenes: Sequence[TrainingScene]
) -> GroundClassifier:
    """Train all rounds on `scenes` and `extra_scenes`. The rounds for ground learn the latter only online.

    The rounds for objects skip a scene that has objects but labels none of them.
    """
    classifier, terrains = train_ground_rounds(scenes)
    classifier = learn_online(classifier, extra_scenes)
    terrains += [classifier.estimate_ground(s.minima, s.shapes, s.initial_scores) for s in extra_scenes]
    object_scenes = [
        ObjectScene(scene, terrain, classifier)
        for scene, terrain in zip([*scenes, *extra_scenes], terrains, strict=True)
        if np.isin(scene.classes, (HIGH_VEGETATION, BUILDING, WATER, BRIDGE)).any()
        or UNKNOWN not in scene.classes
    ]
    return classifier._replace(object_rounds=train_object_rounds(object_scenes))
