"""Classification that returns labels in the order of the input points, for the `classify` command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pipeline.classification.plan import plan_classification
from pipeline.classification.stage import label_points
from pipeline.crs.conversion import Conversion
from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.classes import (
    BRIDGE,
    BUILDING,
    GROUND,
    HIGH_VEGETATION,
    LOW_VEGETATION,
    MEDIUM_VEGETATION,
    NOISE,
    OBJECT,
)
from pipeline.formats.source import Batch, Source, read_batches
from pipeline.ingest.bathymetry import is_bathymetric
from pipeline.ingest.chunks import spill_chunk
from pipeline.ingest.reading import (
    SPILL_SAMPLE_SIZE_RANGE,
    estimate_ingest_bytes,
    map_chunks,
    plan_conversions,
)
from pipeline.ingest.spills import (
    RowFormat,
    Spill,
    SpilledSurvey,
    SpillWriter,
    find_intersecting_spills,
    read_points_in_box,
)
from pipeline.runtime.budget import check_disk_space
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import WEIGHT, X, Z
from pipeline.store.files import Files

# Each point's ID passes through the filter in the weight column. Each chunk has its own range of IDs.
IDS_PER_CHUNK = 2.0**32
POINT_ID, LABEL = X, Z  # The columns of a spill of labels, whose y is 0.
OBJECT_CLASS_GROUPS = {
    "vegetation": [LOW_VEGETATION, MEDIUM_VEGETATION, HIGH_VEGETATION],
    "buildings": [BUILDING],
    "bridges": [BRIDGE],
}


class ChunkLabels(NamedTuple):
    """A reference to the labels of one chunk's `size` points, in spills with rows of (point ID, 0, label)."""

    files: Files
    spills: list[str]
    first_id: float
    size: int
    default_class: int  # The class of a point that has neither an input class nor a label.

    def read(self) -> np.ndarray:
        """Return the label of each point in the chunk, which is 0 if it keeps its input class."""
        labels = np.zeros(self.size, np.uint8)
        rows = read_points_in_box(self.files, self.spills, _get_id_box(self.first_id), 3)
        labels[(rows[:, POINT_ID] - self.first_id).astype(np.intp)] = rows[:, LABEL]
        return labels


@dataclass(frozen=True)
class LabelledChunk:
    """An input chunk whose classes are replaced by `labels` as it is read."""

    chunk: Any
    labels: ChunkLabels

    def read(self) -> Iterator[Batch]:
        """Yield the chunk's batches with their new classes."""
        labels = self.labels.read()
        for batch in read_batches(self.chunk):
            batch_labels, labels = np.split(labels, [len(batch.points)])
            input_classes = self.labels.default_class if batch.classes is None else batch.classes
            yield replace(batch, classes=np.where(batch_labels, batch_labels, input_classes).astype(np.uint8))


class ClassificationResult(NamedTuple):
    """The result of `classify_sources`."""

    labels: list[list[ChunkLabels]]  # Indexed by source, and then by chunk.
    conversions: list[Conversion]  # From each source into the reference that the filter used.
    counts: dict[str, int]
    weights: bytes | None  # The model, after any online training.


def classify_sources(
    engine: Engine,
    files: Files,
    sources: Sequence[Source],
    settings: Settings,
    *,
    ground_only: bool,
    force_training: bool = False,
) -> ClassificationResult:
    """Classify `sources` as one survey, and keep the labels in the scratch store `files`.

    With `force_training`, the model is trained on the supplied ground even if no point needs classification.
    With `ground_only`, all objects are in class 1.
    """
    row_format = RowFormat(has_weights=True, has_tags=not ground_only)  # Tags carry the return numbers.
    engine.require_shared_store(files)
    reference, conversions = plan_conversions(engine, sources, settings, None)
    check_disk_space(files, estimate_ingest_bytes(sources, row_format), "Classifying these points")
    starts = [0, *accumulate(len(source.chunks) for source in sources)]

    def get_first_id(source_index: int, chunk_index: int) -> float:
        return 1 + IDS_PER_CHUNK * (starts[source_index] + chunk_index)

    writer = SpillWriter(files, min(SPILL_SAMPLE_SIZE_RANGE))
    results = map_chunks(
        engine,
        "read",
        _spill_with_ids,
        sources,
        lambda s, c: (get_first_id(s, c), conversions[s], row_format, writer),
    )
    by_source = [
        results[starts[source_index] : starts[source_index + 1]] for source_index in range(len(sources))
    ]
    spills = [[spill for chunk_spills, _ in chunks for spill in chunk_spills] for chunks in by_source]
    survey = SpilledSurvey.from_sources(files, sources, spills, row_format, reference)
    if not survey.usable_spills:
        raise TerrafitError(f"Too few usable points in {sources[0].name}: 0.")
    # On an explicit request, even a table of bare terrain is classified.
    survey = survey._replace(
        cloud_spill_names=frozenset(spill.name for spill in survey.spills), table_spill_names=frozenset()
    )
    is_soundings = is_bathymetric(engine, sources, survey, settings)
    plan = plan_classification(
        engine, survey, settings, is_soundings=is_soundings, force_training=force_training
    )
    if force_training and not (plan and plan.supplied):
        raise TerrafitError(
            f"--save-model learns from supplied ground, and none in {sources[0].name} is used. Give inputs "
            "that have class 2, without --classify or --soundings."
        )
    plan = plan and plan._replace(is_ground_only=ground_only)
    label_spills, counts, weights = (
        label_points(engine, plan, _build_label_rows, settings) if plan else ([], np.zeros(256, int), None)
    )
    if not counts[1:].any() and not force_training and settings.classify == "auto":
        reason = "are soundings" if is_soundings else "already have their classes"
        emit_notice(f"The points {reason}, so none was classified. Give --classify always to classify them.")
    labels = [
        [
            ChunkLabels(
                files,
                find_intersecting_spills(label_spills, _get_id_box(first_id)),
                first_id,
                size,
                OBJECT if plan else GROUND,
            )
            for chunk_index, (_, size) in enumerate(chunks)
            for first_id in [get_first_id(source_index, chunk_index)]
        ]
        for source_index, chunks in enumerate(by_source)
    ]
    point_count, ground_count, noise_count = (
        sum(size for _, size in results),
        int(counts[GROUND]),
        int(counts[list(NOISE)].sum()),
    )
    summary = {
        "points": point_count,
        "classified": int(counts[1:].sum()),
        "ground": ground_count,
        "noise": noise_count,
    }
    if not ground_only:
        summary |= {name: int(counts[classes].sum()) for name, classes in OBJECT_CLASS_GROUPS.items()}
    return ClassificationResult(labels, conversions, summary, weights)


def collect_classes(
    engine: Engine, sources: Sequence[Source], classified: ClassificationResult
) -> np.ndarray:
    """Return the class in `classified` of every point of `sources`, in input order."""
    chunks = map_chunks(engine, "collect", _read_classes, sources, lambda s, c: (classified.labels[s][c],))
    return np.concatenate([classes for batch_classes in chunks for classes in batch_classes])


def relabel_sources(sources: Sequence[Source], classified: ClassificationResult) -> list[Source]:
    """Return copies of `sources` that are read with the classes in `classified`."""
    return [
        replace(source, chunks=list(map(LabelledChunk, source.chunks, labels, strict=True)), has_classes=True)
        for source, labels in zip(sources, classified.labels, strict=True)
    ]


@dataclass
class _IndexedChunk:
    chunk: Any
    first_id: float
    size: int = field(default=0, init=False)  # The number of points read so far.

    def read(self) -> Iterator[Batch]:
        for batch in read_batches(self.chunk):
            yield replace(batch, weights=self.first_id + self.size + np.arange(len(batch.points)))
            self.size += len(batch.points)


def _spill_with_ids(
    chunk: Any, first_id: float, conversion: Conversion, row_format: RowFormat, writer: SpillWriter
) -> tuple[list[Spill], int]:
    indexed = _IndexedChunk(chunk, first_id)
    return spill_chunk(indexed, conversion, row_format, writer).spills, indexed.size


def _build_label_rows(rows: np.ndarray, labels: np.ndarray, _: int | None) -> dict[int | None, np.ndarray]:
    return {None: np.column_stack([rows[:, WEIGHT], np.zeros(len(rows)), labels])}


def _get_id_box(first_id: float) -> Box:
    return Box(first_id, -1.0, first_id + IDS_PER_CHUNK - 1, 1.0)


def _read_classes(chunk: Any, labels: ChunkLabels) -> list[np.ndarray | None]:
    return [batch.classes for batch in LabelledChunk(chunk, labels).read()]
