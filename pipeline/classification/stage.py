"""The ground filter as a stage: online training on any supplied ground, and then one task per tile."""

from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from pipeline.classification.kernels.classifier import MAX_GRASS_HEIGHT, TERRAIN_SPLINE, TrainingSamples
from pipeline.classification.kernels.features import fit_ground_spline
from pipeline.classification.plan import ClassificationPlan
from pipeline.classification.tiles import ClassificationTile, LabelSink, label_tile
from pipeline.classification.weights import deserialize_classifier, read_weights, serialize_classifier
from pipeline.ingest.reading import SPILL_SAMPLE_SIZE_RANGE, TOTAL_SAMPLE_SIZE
from pipeline.ingest.spills import RowFormat, Spill, SpillWriter
from pipeline.runtime.budget import check_disk_space
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.columns import Z
from pipeline.spatial.sampling import hash_positions
from pipeline.store.files import PENDING
from pipeline.store.keys import compute_key

SAMPLES_PER_TILE = 20_000  # The limit applies to each round.
# The weight of a survey's sample relative to those that trained the shipped weights. A heuristic: one full
# tile then counts about as much as all of those, and a small patch counts little.
SURVEY_SAMPLE_WEIGHT = 50.0
# Suppliers often thin their ground, so other points within this height of it are left unlabelled. The
# tolerance for cell minima is larger, since the rounds lose the terrain if they learn to reject minima in
# short grass.
LABEL_TOLERANCE = 0.1
TARGET, HASH = -2, -1  # The columns that follow the features of a sampled point.


def train_on_supplied_ground(engine: Engine, plan: ClassificationPlan, weights: bytes) -> bytes:
    """Return the model `weights` after online training on the supplied ground in `plan.training_tiles`."""
    tiles = [ClassificationTile.from_plan(plan, tile) for tile in plan.training_tiles]
    tile_samples = [
        rounds for rounds in engine.map("learn", _draw_training_samples, tiles, weights) if rounds
    ]
    if not tile_samples:
        return weights
    return serialize_classifier(
        deserialize_classifier(weights).partial_fit(
            [TrainingSamples.from_parts(round_samples) for round_samples in zip(*tile_samples, strict=True)]
        )
    )


def _draw_training_samples(tile: ClassificationTile, weights: bytes) -> list[TrainingSamples]:
    """Classify `tile` without its classes, and return each round's samples labelled by those classes."""
    accumulator = tile.accumulate_minima()
    supplied_minima, raw_minima = (
        accumulator.compute_minima(),
        accumulator.compute_minima(ignore_classes=True),
    )
    del accumulator
    gaps, supplied_minima = (
        tile.label_inner_gaps(supplied_minima),
        supplied_minima.crop_window(*tile.inner)[0],
    )
    if not supplied_minima.is_supplied.any():
        return []
    spline = fit_ground_spline(
        supplied_minima, supplied_minima.is_supplied.astype(np.float32), *TERRAIN_SPLINE
    )
    is_classified = supplied_minima.sample_raster(gaps) == 0

    def compute_targets(
        points: np.ndarray, cell_indices: np.ndarray, tolerance: float, *, is_ground: np.ndarray | bool
    ) -> np.ndarray:
        is_off_ground = (np.abs(spline.compute_residuals(points)) > tolerance) & is_classified[cell_indices]
        return np.where(is_ground, 1.0, -1.0 * is_off_ground)

    minima, shape_table, initial_scores = tile.compute_inner_features(raw_minima)
    is_ground = supplied_minima.is_supplied & (
        np.abs(supplied_minima.points[:, Z] - minima.points[:, Z]) <= LABEL_TOLERANCE
    )
    targets = compute_targets(minima.points, np.arange(len(is_ground)), MAX_GRASS_HEIGHT, is_ground=is_ground)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(targets))[:SAMPLES_PER_TILE]
    round_samples: list[TrainingSamples] = []

    def record_samples(tables: list[np.ndarray]) -> None:
        round_samples.append(_build_samples(np.hstack([table[rows] for table in tables]), targets[rows]))

    ground = deserialize_classifier(weights).estimate_ground(
        minima, shape_table, initial_scores, record_samples
    )
    # Points near the ground are sampled by a hash of their coordinates, so that order does not matter.
    drawn = np.empty((0, 0))
    for point_class, batch in tile.read_batches(tile.window_spills, tile.core):
        if point_class is not None:
            points = tile.to_inner_coordinates(batch)
            cell_indices = ground.get_cell_indices(points)
            _, scored, table = ground.screen_points(points, cell_indices)
            point_targets = compute_targets(
                points[scored],
                cell_indices[scored],
                LABEL_TOLERANCE,
                is_ground=point_class in tile.supplied_classes,
            )
            batch_samples = np.column_stack([table, point_targets, hash_positions(batch[scored], tile.box)])[
                point_targets != 0
            ]
            drawn = np.concatenate([drawn.reshape(-1, batch_samples.shape[1]), batch_samples])
            if len(drawn) > SAMPLES_PER_TILE:
                drawn = drawn[
                    drawn[:, HASH] <= np.partition(drawn[:, HASH], SAMPLES_PER_TILE)[SAMPLES_PER_TILE]
                ]
    if not len(drawn):
        return []
    drawn = drawn[np.lexsort(drawn.T)]
    return [*round_samples, _build_samples(drawn[:, :TARGET].astype(np.float32), drawn[:, TARGET])]


def _build_samples(features: np.ndarray, targets: np.ndarray) -> TrainingSamples:
    return TrainingSamples(features, targets, np.full(len(targets), SURVEY_SAMPLE_WEIGHT))


class LabellingResult(NamedTuple):
    """The result of `label_points`."""

    spills: list[Spill]  # The spills of the sink's output.
    counts: np.ndarray  # The number of candidates with each label.
    weights: bytes  # The model, after any online training.


def label_points(
    engine: Engine,
    plan: ClassificationPlan,
    sink: LabelSink,
    settings: Settings,
    row_format: RowFormat | None = None,
) -> LabellingResult:
    """Classify the candidates of `plan`, and spill the rows from `sink`, which have any `row_format`."""
    has_weights, _, has_lines = row_format or RowFormat(has_weights=False, has_tags=False)
    files, weights = plan.survey.files, read_weights(settings.model)
    byte_count = 8 * plan.survey.row_format.column_count * sum(spill.size for spill in plan.candidates)
    check_disk_space(files, byte_count, "Classifying these points")
    if plan.supplied:
        weights = train_on_supplied_ground(engine, plan, weights)
    # A resumed job has the same spills, and therefore the same keys.
    names = [spill.name for spill in plan.survey.spills]
    key = names[0].startswith(PENDING) and compute_key(names, xxh3_64_hexdigest(weights))
    sample_size = int(
        np.clip(TOTAL_SAMPLE_SIZE // max(len(names), len(plan.tiles)), *SPILL_SAMPLE_SIZE_RANGE)
    )
    futures = (
        engine.submit("classify", label_tile, ClassificationTile.from_plan(plan, tile), weights, sink, writer)
        for tile in plan.tiles
        for writer in [
            SpillWriter(files, sample_size, compute_key(key, tile) if key else None, has_weights, has_lines)
        ]
    )
    results = engine.gather("classify", futures, len(plan.tiles), plan.tiles)
    counts = sum((np.array(tile_counts) for _, tile_counts in results), np.zeros(256, int))
    return LabellingResult([spill for tile_spills, _ in results for spill in tile_spills], counts, weights)
