"""Estimation of a survey's size and spacing from its inputs, without writing to a store."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.crs.conversion import Conversion
from pipeline.errors import TerrafitError
from pipeline.formats.classes import COMPLETE_GROUND_CLASSES, UNCLASSIFIED, select_classes
from pipeline.formats.source import Source
from pipeline.ingest.chunks import read_class_groups
from pipeline.ingest.reading import map_chunks, plan_conversions
from pipeline.ingest.spills import MULTIPLICITY, RowFormat
from pipeline.ingest.statistics import SPACING_QUERY_COUNT
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.local_statistics import NEIGHBOUR_COUNT, LocalStatistics

# Both limits are heuristics, which keep a dry run to seconds.
MAX_SAMPLED_POINTS = 500_000
MAX_SAMPLED_CHUNKS = 32


class _ClassSample(NamedTuple):
    point_class: int | None
    size: int
    extent: Box
    sample: np.ndarray  # Rows of (x, y, multiplicity).


class SurveyEstimate(NamedTuple):
    """The estimated size and density of a survey, in map units."""

    point_count: int  # The number of points that would be fitted.
    return_count: float  # The number of returns of all classes.
    extent: Box
    area_per_point: float
    sample: np.ndarray  # Rows that start with x and y.
    is_exact: bool  # Whether every chunk was read.


def estimate_survey(engine: Engine, sources: Sequence[Source], settings: Settings) -> SurveyEstimate:
    """Estimate the survey of `sources`. Only a sample of chunks is read if all headers give an extent."""
    _, conversions = plan_conversions(engine, sources, settings, None)
    sampled_sources = _sample_chunks(sources)
    chunk_count, read_count = (
        sum(len(source.chunks) for source in group) for group in (sources, sampled_sources)
    )
    max_sample_size = max(MAX_SAMPLED_POINTS // max(read_count, 1), 32)
    results = map_chunks(
        engine,
        "scan",
        _sample_classes,
        sampled_sources,
        lambda source, _: (conversions[source], max_sample_size),
    )
    class_samples = [group for groups in results for group in groups]
    present = {group.point_class for group in class_samples if group.point_class is not None}
    if settings.classes is None and present.isdisjoint(COMPLETE_GROUND_CLASSES) and present & UNCLASSIFIED:
        classes = UNCLASSIFIED  # Any of them may turn out to be ground, so the estimate is an upper bound.
    else:
        classes = select_classes(
            present, settings.classes, is_legacy=any(s.has_legacy_classes for s in sources)
        )
    fitted = [group for group in class_samples if group.point_class in (None, *classes)]
    if sum(group.size for group in fitted) < NEIGHBOUR_COUNT:
        raise TerrafitError(f"Too few usable points in {sources[0].name} to plan a run.")
    sample, extent = (
        np.concatenate([s.sample for s in fitted]),
        Box.union(np.array([s.extent for s in fitted])),
    )
    area_per_point = _estimate_spacing(sample) ** 2
    return_count = sum(group.size for group in class_samples)
    scale = 1.0
    if read_count < chunk_count:
        scale = sum(source.row_count for source in sources) / return_count
        corners = [
            conversion(np.reshape(s.extent or (), (2, 2)))
            for s, conversion in zip(sources, conversions, strict=True)
        ]
        extent = Box.from_points(np.concatenate(corners))
    point_count = round(scale * sum(group.size for group in fitted))

    if read_count < chunk_count:
        # The unread chunks may overlap those that were read.
        area_per_point = min(
            area_per_point, (extent.east - extent.west) * (extent.north - extent.south) / point_count
        )
    return SurveyEstimate(
        point_count, scale * return_count, extent, area_per_point, sample, read_count == chunk_count
    )


def _sample_chunks(sources: Sequence[Source]) -> Sequence[Source]:
    if not all(source.extent for source in sources):
        return sources
    stops = np.cumsum([len(source.chunks) for source in sources])
    step = max(-(-int(stops[-1]) // MAX_SAMPLED_CHUNKS), 1)
    return [
        replace(source, chunks=source.chunks[(len(source.chunks) - stop) % step :: step])
        for source, stop in zip(sources, stops, strict=True)
    ]


def _sample_classes(chunk: Any, conversion: Conversion, max_sample_size: int) -> list[_ClassSample]:
    class_samples, rng = [], np.random.default_rng(0)
    for _, _, groups in read_class_groups(
        chunk, conversion, RowFormat(has_weights=False, has_tags=False), Counter()
    ):
        for point_class, points in groups.items():
            sample = points[rng.choice(len(points), min(max_sample_size, len(points)), replace=False)]
            sample[:, MULTIPLICITY] = len(points) / len(sample)
            class_samples.append(_ClassSample(point_class, len(points), Box.from_points(points), sample))
    return class_samples


def _estimate_spacing(sample: np.ndarray) -> float:
    """Return the spacing of the points that `sample`, with rows of (x, y, multiplicity), represents."""
    local = LocalStatistics.from_points(sample, sample[:: len(sample) // SPACING_QUERY_COUNT + 1])
    if local.neighbour_count < 2:
        raise TerrafitError("Cannot plan a run: the points lie at too few locations.")
    return local.estimate_median_spacing() / math.sqrt(np.median(local.nearest_points[:, MULTIPLICITY]))
