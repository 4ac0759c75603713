"""The division of a store into zones by point spacing, and the selection of each zone's fit parameters.

Levels are those of `kernels.quadtree`, relative to the point spacing of the store's fit parameters. The main
zone uses those parameters, and is the only zone of a uniform cloud.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.ingest.spacing import get_spacing, load_cell_counts, load_spacing_map
from pipeline.ingest.statistics import LINE_SPACING_FACTOR, measure_at_sample
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_counts import COUNT, CellCounts
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters, Zone
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.survey import Survey
from pipeline.surface.frame import tune_fit_parameters
from pipeline.surface.lattice.kernels.quadtree import CELL_SPACINGS, FULL_CELL_COUNT, Quadtree, Region
from pipeline.surface.lattice.level_histograms import SampledCount, compute_level_histogram, find_full_regions


class ZoneParameters(NamedTuple):
    """The thresholds of the division into zones."""

    # The main zone has levels 0 to 2, so that sparse ground under trees stays in it. Other zones have two
    # levels, because a uniform cloud spans two when its cells are only just full.
    main_level_count: int = 3
    other_level_count: int = 2
    # A level with under this fraction of the next one's points is only the random tail of that one.
    tail_fraction: float = 0.1
    # The minimum point counts of a dense and a sparse zone, and the minimum area of a sparse zone relative to
    # that of all denser points. They are heuristics: a zone costs a search of the settings and another pass
    # over the points.
    min_dense_points: int = 400
    min_sparse_points: int = 24
    min_sparse_area: float = 0.15
    # A zone's lattice spacing must be under this fraction of the next coarser zone's.
    max_spacing_ratio: float = 0.75
    # A requested cell size or lattice spacing of this many point spacings disables finer zones.
    min_thinning_ratio: float = 2.5


ZONE_PARAMETERS = ZoneParameters()
STORED_SAMPLE_SIZE = 96  # Positions in a zone's record: twice the number of cross-validation windows.


class PlannedZone(NamedTuple):
    """A zone that is not yet solved, and the region that it covers."""

    zone: Zone  # It has no tiles yet.
    region: Region | None  # None for the coarsest zone, which covers everything


def plan_zones(engine: Engine, files: Files, manifest: Manifest) -> list[PlannedZone]:
    """Return the zones of `manifest`, from coarse to fine. Existing zones keep their fit parameters."""
    frame = manifest.frame
    assert frame is not None
    single_zone = [PlannedZone(Zone(frame=frame, level=0, pages={}), None)]
    requested_spacing = max(frame.requested[name] or 0 for name in ("resolution", "spacing"))
    unit = (
        requested_spacing
        if requested_spacing >= ZONE_PARAMETERS.min_thinning_ratio * frame.point_spacing
        else frame.point_spacing
    )
    has_sparse = not frame.requested["spacing"] and _may_be_sparse(files, manifest.surveys, unit)
    may_refine = unit == frame.point_spacing
    surveys = [s for s in manifest.surveys if has_sparse or (may_refine and _may_be_dense(files, s, unit))]
    tree = Quadtree.from_origin(frame.origin, unit)
    histograms = [compute_level_histogram(engine, files, survey, tree) for survey in surveys]
    starts = _find_start_levels(histograms, may_refine=may_refine, may_coarsen=has_sparse)
    if len(starts) == 1:
        return single_zone
    stops = [
        min(
            start + (ZONE_PARAMETERS.other_level_count if start else ZONE_PARAMETERS.main_level_count),
            next_start,
        )
        for start, next_start in zip(starts, [*starts[1:], np.inf], strict=True)
    ]
    # A region's margin is one cell, so the main zone's last level counts only if it has a significant
    # fraction of the points.
    counts = [
        sum(survey_counts[level].points for survey_counts in histograms if level in survey_counts)
        for level in range(ZONE_PARAMETERS.main_level_count)
    ]
    stops[starts.index(0)] -= counts[-1] < ZONE_PARAMETERS.tail_fraction / 2 * sum(counts)
    regions = find_full_regions(engine, files, surveys, tree, [int(stop) - 1 for stop in stops], frame.origin)
    existing_zones = {zone.level: zone for zone in manifest.fit.zones} if manifest.fit else {}
    existing_zones[0], planned = single_zone[0].zone, list[PlannedZone]()
    for start, stop, region in zip(starts, stops, regions, strict=True):
        survey_counts = [
            _count_uncovered(histogram, range(start, int(stop)), tree, planned) for histogram in histograms
        ]
        point_count = sum(level_count.points for level_count in survey_counts)
        if start and point_count < (
            ZONE_PARAMETERS.min_sparse_points if start > 0 else ZONE_PARAMETERS.min_dense_points
        ):
            continue
        zone = existing_zones.get(start) or _create_zone(engine, files, frame, tree, surveys, survey_counts)
        zone = Zone(
            frame=zone.frame, unit_accuracy=zone.unit_accuracy, level=start, points=point_count, pages={}
        )
        xy = tree.compute_centres(SampledCount.merge(survey_counts).sample)
        if start:
            zone = zone.replace(
                bounds=Box.from_points(xy), sample=list(map(tuple, xy[:STORED_SAMPLE_SIZE].tolist()))
            )
        planned.append(PlannedZone(zone, region))
    return _drop_similar_zones(planned[::-1], manifest)


def _may_be_dense(files: Files, survey: Survey, unit: float) -> bool:
    """Return whether the stored counts of `survey` allow points below level 0, for the spacing `unit`."""
    if survey.points < ZONE_PARAMETERS.min_dense_points:
        return False
    max_spacing = CELL_SPACINGS * unit / 2 / np.sqrt(FULL_CELL_COUNT)
    counts = load_cell_counts(files, [survey])
    side, cells = CellCounts.merge(
        [counts._replace(side=max(counts.side, CELL_SPACINGS * unit / 2))], 1 << 30
    )
    dense_point_count = cells[:, COUNT] @ (cells[:, COUNT] > 0.8 * (side / max_spacing) ** 2)
    spacing = get_spacing(files, survey)
    return bool(
        dense_point_count >= ZONE_PARAMETERS.min_dense_points
        or _compute_equivalent_spacing(spacing.along, spacing.across) < max_spacing
    )


def _may_be_sparse(files: Files, surveys: Sequence[Survey], unit: float) -> bool:
    """Return whether the stored counts allow enough area above the main zone's levels for a sparse zone."""
    min_spacing = (
        0.8 * CELL_SPACINGS * unit * 2 ** (ZONE_PARAMETERS.main_level_count - 1) / np.sqrt(FULL_CELL_COUNT)
    )
    spacing_map = load_spacing_map(files, surveys)
    areas = spacing_map.counts.cells[:, COUNT] * spacing_map.area_per_point
    return bool(
        areas @ (_compute_equivalent_spacing(spacing_map.along, spacing_map.across) > min_spacing)
        > ZONE_PARAMETERS.min_sparse_area / 2 * areas.sum()
    )


def _compute_equivalent_spacing(along: np.ndarray | float, across: np.ndarray | float) -> np.ndarray:
    """Return the point spacing that a cloud with spacings `along` and `across` would be measured to have."""
    spacing: np.ndarray = np.minimum(np.sqrt(along * across), LINE_SPACING_FACTOR * along)
    return spacing


def _find_start_levels(
    histograms: Sequence[dict[int, SampledCount]], *, may_refine: bool, may_coarsen: bool
) -> list[int]:
    """Return the first level of each zone, in ascending order, from the surveys' `histograms`."""
    survey_counts = [
        Counter({level: level_count.points for level, level_count in histogram.items()})
        for histogram in histograms
    ]
    total: Counter[int] = sum(survey_counts, Counter())
    starts, denser_area = [0], 0.0
    for level, point_count in sorted(total.items()):
        area = point_count * 4.0**level
        if level < 0:
            # Surveys are tested separately, so that a small dense one is not taken for the tail of a large
            # one.
            starts_zone = may_refine and any(
                histogram[level] >= max(FULL_CELL_COUNT, ZONE_PARAMETERS.tail_fraction * histogram[level + 1])
                for histogram in survey_counts
            )
            starts_zone &= point_count + total[level + 1] * (level < -1) >= ZONE_PARAMETERS.min_dense_points
        else:
            starts_zone = (
                may_coarsen
                and level >= ZONE_PARAMETERS.main_level_count
                and point_count >= ZONE_PARAMETERS.tail_fraction * total[level + 1]
            )
            starts_zone &= (
                area + 4 * total[level + 1] * 4.0**level >= ZONE_PARAMETERS.min_sparse_area * denser_area
            )
            starts_zone &= point_count + total[level + 1] >= ZONE_PARAMETERS.min_sparse_points
        if starts_zone and not any(
            start <= level < start + ZONE_PARAMETERS.other_level_count for start in starts
        ):
            starts.append(level)
        denser_area += area
    return sorted(starts)


def _count_uncovered(
    histogram: dict[int, SampledCount], levels: range, tree: Quadtree, finer: list[PlannedZone]
) -> SampledCount:
    """Return the count of `histogram` at `levels`, less the fraction that the `finer` zones cover."""
    point_count, keys = merged = SampledCount.merge(
        [histogram[level] for level in levels if level in histogram]
    )
    for zone, region in finer:
        if region:
            keys = keys[region.find_cells(*(tree.compute_centres(keys) - zone.frame.origin).T) < 0]
    return SampledCount(round(point_count * len(keys) / max(len(merged.sample), 1)), keys)


def _create_zone(
    engine: Engine,
    files: Files,
    frame: FitParameters,
    tree: Quadtree,
    surveys: list[Survey],
    level_counts: list[SampledCount],
) -> Zone:
    """Return a zone with fit parameters tuned on the points of `level_counts`, and the origin of `frame`."""
    total = sum(level_count.points for level_count in level_counts)
    contributors = [pair for pair in zip(surveys, level_counts, strict=True) if pair[1].points]
    # Disagreement between overlapping surveys would be mistaken for noise, so the largest is used alone if it
    # has enough points.
    largest = max(contributors, key=lambda pair: (pair[1].points, pair[0].digest))
    if largest[1].points >= total / 4:
        contributors = [largest]
    surveys, sample = (
        [survey for survey, _ in contributors],
        SampledCount.merge([level_count for _, level_count in contributors]).sample,
    )
    cloud = measure_at_sample(engine, files, surveys, tree.compute_centres(sample), total)
    settings = Settings.load(**{**frame.requested, "resolution": None, "spacing": None})
    zone_frame = tune_fit_parameters(engine, PointSet.from_fitted(files, surveys), cloud, settings)
    base, slope_x, slope_y = zone_frame.plane
    east, north = np.subtract(frame.origin, zone_frame.origin).tolist()
    zone_frame = zone_frame.replace(
        origin=frame.origin, plane=(base + slope_x * east + slope_y * north, slope_x, slope_y)
    )
    # The smoothing was chosen for points of weight 1.
    return Zone(frame=zone_frame, unit_accuracy=largest[0].accuracy or zone_frame.noise, pages={})


def _drop_similar_zones(planned: list[PlannedZone], manifest: Manifest) -> list[PlannedZone]:
    """Drop the zones whose spacing is too close to an adjacent zone's, and make the coarsest unbounded."""
    (main,) = [entry for entry in planned if entry.zone.level == 0]
    distinct = [main]
    for entry in [entry for entry in planned if (entry.zone.level or 0) < 0]:
        if entry.zone.frame.spacing < ZONE_PARAMETERS.max_spacing_ratio * distinct[-1].zone.frame.spacing:
            distinct.append(entry)
    for entry in [entry for entry in planned[::-1] if (entry.zone.level or 0) > 0]:
        if ZONE_PARAMETERS.max_spacing_ratio * entry.zone.frame.spacing > distinct[0].zone.frame.spacing:
            distinct.insert(0, entry)
    # Only a free edge depends on the plane, and only the coarsest zone has one.
    plane = main.zone.frame.plane
    zones = [
        distinct[0].zone,
        *(zone.replace(frame=zone.frame.replace(plane=plane)) for zone, _ in distinct[1:]),
    ]
    main_point_count = manifest.points - sum(zone.points for zone in zones if zone.level)
    zones = [zone if zone.level else zone.replace(points=max(main_point_count, 0)) for zone in zones]
    return list(map(PlannedZone, zones, [None, *(region for _, region in distinct[1:])], strict=True))
