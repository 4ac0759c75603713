"""The ground filter's task, which classifies the points of one tile."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.classification.kernels.cell_minima import CellMinima, CellMinimaAccumulator
from pipeline.classification.kernels.classifier import GroundClassifier, GroundSurface
from pipeline.classification.kernels.features import compute_shape_features
from pipeline.classification.plan import GROUND_HALO, ClassificationPlan
from pipeline.classification.weights import deserialize_classifier
from pipeline.ingest.spills import Spill, SpillWriter, find_intersecting_spills, read_points_in_box
from pipeline.runtime.batches import split_rows
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.labelling import label_components
from pipeline.spatial.morphology import dilate_square
from pipeline.spatial.tiling import TilePosition
from pipeline.store.files import Files
from pipeline.store.points import NUMBER_OF_RETURNS, RETURN_NUMBER, unpack_tags
lazy from pipeline.classification.kernels.objects import ObjectFeatures, ObjectLabeller

UNLABELLED = 0  # The label of a candidate that keeps its input class.
# The number of points scored at a time, and the minimum for a spill. Both are heuristics: a batch fits in the
# processor's cache, and the minimum limits the number of spills from shuffled input.
BATCH_SIZE, MIN_SPILL_SIZE = 1 << 16, 1 << 18
# A function of rows, their labels and their input class, which returns the rows to spill for each class.
LabelSink = Callable[[np.ndarray, np.ndarray, int | None], dict[int | None, np.ndarray]]


class UnclassifiedGapParameters(NamedTuple):
    """The thresholds for finding the unclassified areas of a partly classified survey."""

    # A gap contains a square whose half-width is this many ground spacings, which is unlikely to be empty by
    # chance.
    radius_spacings: int = 3
    # A gap in which a smaller fraction of the minima is ground is a roof or a thicket that was classified
    # correctly. A heuristic.
    min_ground_fraction: float = 0.05


UNCLASSIFIED_GAP_PARAMETERS = UnclassifiedGapParameters()


def label_gaps(minima: CellMinima, seeds: np.ndarray, spacing: float) -> np.ndarray:
    """Return a raster that labels, from 1, each gap in the supplied ground of `minima` that contains a seed.

    Other cells are 0. `seeds` (n, 2 or more) and the supplied ground's `spacing` are in cells.
    """
    radius = max(round(UNCLASSIFIED_GAP_PARAMETERS.radius_spacings * spacing), 2)
    is_far = dilate_square(minima.to_raster(minima.is_supplied, 0), radius) == 0
    # Empty areas also lack supplied ground, but must not connect two gaps.
    is_far &= dilate_square(minima.indices >= 0, 2)
    labels, count = label_components(is_far)
    is_seeded = np.zeros(count + 1, bool)
    columns, rows = np.minimum(seeds[:, XY].astype(int), np.subtract(labels.shape[::-1], 1)).T
    is_seeded[labels[rows, columns]] = True
    return dilate_square(labels * is_seeded[labels], radius)


def flag_unclassified_gaps(gap_labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return a mask of the minima to classify, given their `gap_labels` and `scores`, both of shape (n,)."""
    ground_fractions = np.bincount(gap_labels, scores > 0) / np.maximum(np.bincount(gap_labels), 1)
    has_ground = ground_fractions >= UNCLASSIFIED_GAP_PARAMETERS.min_ground_fraction
    is_unclassified: np.ndarray = (gap_labels > 0) & has_ground[gap_labels]
    return is_unclassified


class ClassificationTile(NamedTuple):
    """The part of a plan that one task needs. Spills are listed by name, for each class."""

    files: Files
    column_count: int
    core: Box  # In map units.
    box: Box  # The window: the core plus the halo for shape features.
    shape: tuple[int, int]  # The window's row and column counts.
    inner: tuple[slice, slice]  # The rows and columns in which the ground is estimated.
    scale: np.ndarray  # The factors from stored units to the filter's.
    window_spills: dict[int | None, list[str]]  # All spills that intersect the window.
    candidate_spills: dict[int | None, list[str]]
    supplied_classes: frozenset[int | None]  # The classes of trusted ground.
    seeds: np.ndarray | None
    supplied_spacing: float
    tag_column: int | None  # None if only ground and noise get classes.
    height_scale: float  # The factor from metres to the filter's heights.

    @classmethod
    def from_plan(cls, plan: ClassificationPlan, position: TilePosition) -> ClassificationTile:
        """Return the tile of `plan` at `position`."""
        cloud, cells = plan.survey, plan.tiling.get_window(position)
        window = plan.tiling.add_halo(cells)
        core, box = cells.to_box(plan.scale[X]), window.to_box(plan.scale[X])
        return cls(
            cloud.files,
            cloud.row_format.column_count,
            core,
            box,
            window.shape,
            cells.buffer(GROUND_HALO).intersection(window).get_slices(window),
            plan.scale,
            _group_spills_by_class(cloud.usable_spills, box),
            _group_spills_by_class(plan.candidates, core),
            frozenset(spill.point_class for spill in plan.supplied),
            None if plan.seeds is None else plan.seeds[box.contains(plan.seeds)],
            plan.supplied_spacing,
            None if plan.is_ground_only else cloud.row_format.tag_column,
            plan.scale[Z] / cloud.metre_factors[Z],
        )

    def to_window_coordinates(self, rows: np.ndarray) -> np.ndarray:
        """Return the (x, y, z) of `rows` as float32, in the filter's units from the window's corner."""
        points = np.empty((len(rows), 3), np.float32)
        for axis, origin in enumerate((self.box.west, self.box.south, 0.0)):
            np.multiply(rows[:, axis] - origin, self.scale[axis], out=points[:, axis], casting="same_kind")
        return points

    def to_inner_coordinates(self, rows: np.ndarray) -> np.ndarray:
        """Return the (x, y, z) of `rows` in the filter's units from the inner window's corner.

        The offset from `to_window_coordinates` is exact, so both put a point in the same cell.
        """
        points = self.to_window_coordinates(rows)
        points[:, X] -= self.inner[1].start
        points[:, Y] -= self.inner[0].start
        return points

    def read_batches(
        self, spills: dict[int | None, list[str]], box: Box
    ) -> Iterator[tuple[int | None, np.ndarray]]:
        """Yield the class and rows of `spills` within `box`, at most about one spill at a time."""
        for point_class, names in spills.items():
            buffered: list[np.ndarray] = []
            for name in names:
                buffered.append(read_points_in_box(self.files, [name], box, self.column_count))
                count = sum(map(len, buffered))
                if count >= MIN_SPILL_SIZE or (count and name == names[-1]):
                    yield point_class, buffered[0] if len(buffered) == 1 else np.concatenate(buffered)
                    buffered = []

    def get_returns(self, rows: np.ndarray) -> np.ndarray:
        """Return the return number and the pulse's return count of `rows`, with shape (n, 2)."""
        return unpack_tags(rows[:, self.tag_column])["returns"][:, RETURN_NUMBER : NUMBER_OF_RETURNS + 1]

    def read_inner_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the inner coordinates (n, 3) and the returns (n, 2) of all points in the inner window."""
        row_count, column_count = (span.stop - span.start for span in self.inner)
        box = self.core.buffer((GROUND_HALO + 1) / self.scale[X]).intersection(self.box)
        for _, rows in self.read_batches(self.window_spills, box):
            points = self.to_inner_coordinates(rows)
            x, y = points[:, X], points[:, Y]
            is_inside = (x >= 0) & (x < column_count) & (y >= 0) & (y < row_count)
            yield points.compress(is_inside, axis=0), self.get_returns(rows).compress(is_inside, axis=0)

    def accumulate_minima(self) -> CellMinimaAccumulator:
        """Read all points in the window into an accumulator of cell minima."""
        accumulator = CellMinimaAccumulator(*self.shape)
        for point_class, rows in self.read_batches(self.window_spills, self.box):
            for start, stop in split_rows(len(rows), BATCH_SIZE):
                accumulator.add_points(
                    self.to_window_coordinates(rows[start:stop]),
                    is_ground=point_class in self.supplied_classes,
                )
        return accumulator

    def label_inner_gaps(self, minima: CellMinima) -> np.ndarray:
        """Return the `label_gaps` raster of the inner window, given the whole window's `minima`."""
        assert self.seeds is not None
        seeds = self.to_window_coordinates(np.pad(self.seeds, ((0, 0), (0, 1))))
        return label_gaps(minima, seeds, self.supplied_spacing * self.scale[X])[self.inner]

    def compute_inner_features(self, minima: CellMinima) -> tuple[CellMinima, np.ndarray, np.ndarray]:
        """Return the inner window's minima, shape features and initial scores.

        `minima` covers the whole window.
        """
        inner, selected = minima.crop_window(*self.inner)
        return inner, *compute_shape_features(minima, selected)


def label_tile(
    tile: ClassificationTile, weights: bytes, sink: LabelSink, writer: SpillWriter
) -> tuple[list[Spill], list[int]]:
    """Classify the candidates of `tile` with the model `weights`.

    Write the output of `sink` with `writer`. Return the spills and the count of each label.
    """
    if completed := writer.load_checkpoint():
        return completed
    spills: list[Spill] = []
    counts, classifier = np.zeros(256, int), deserialize_classifier(weights)
    ground, labeller, is_unclassified = None, None, None
    for point_class, rows in tile.read_batches(tile.candidate_spills, tile.core):
        labels = np.full(len(rows), UNLABELLED, np.uint8)
        # Points with no class at all are classified even beside supplied ground.
        if tile.seeds is None or len(tile.seeds) or point_class is None:
            if ground is None:
                ground, labeller, is_unclassified = _estimate_tile_ground(tile, classifier)
            for start, stop in split_rows(len(rows), BATCH_SIZE):
                points = tile.to_inner_coordinates(rows[start:stop])
                cell_indices = ground.get_cell_indices(points)
                labels[start:stop] = classifier.predict_classes(ground, points, cell_indices)
                if labeller:
                    returns = tile.get_returns(rows[start:stop])
                    labels[start:stop] = labeller.refine_classes(
                        points, returns, cell_indices, labels[start:stop]
                    )
                if is_unclassified is not None and point_class is not None:
                    labels[start:stop][~is_unclassified[cell_indices]] = UNLABELLED
        counts += np.bincount(labels, minlength=256)
        spills += [
            writer.write_spill(*group) for group in sink(rows, labels, point_class).items() if len(group[1])
        ]
    writer.save_checkpoint(spills, counts.tolist())
    return spills, counts.tolist()


def _estimate_tile_ground(
    tile: ClassificationTile, classifier: GroundClassifier
) -> tuple[GroundSurface, ObjectLabeller | None, np.ndarray | None]:
    """Return the ground of `tile`, any labeller of its objects, and any mask of the minima to classify.

    Only a partly classified survey has that mask.
    """
    minima, labeller = tile.accumulate_minima().compute_minima(), None
    inner_minima, shape_table, initial_scores = tile.compute_inner_features(minima)
    ground = classifier.estimate_ground(inner_minima, shape_table, initial_scores)
    if tile.tag_column is not None:
        features = ObjectFeatures(ground, shape_table, tile.height_scale, tile.read_inner_batches)
        labeller = ObjectLabeller(classifier.object_rounds, features)
    if tile.seeds is None:
        return ground, labeller, None
    return (
        ground,
        labeller,
        flag_unclassified_gaps(ground.minima.sample_raster(tile.label_inner_gaps(minima)), ground.scores),
    )


def _group_spills_by_class(spills: Sequence[Spill], box: Box) -> dict[int | None, list[str]]:
    classes = dict.fromkeys(spill.point_class for spill in spills)
    return {
        point_class: find_intersecting_spills([s for s in spills if s.point_class == point_class], box)
        for point_class in classes
    }
