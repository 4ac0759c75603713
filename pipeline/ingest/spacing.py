"""The point spacing of surveys, and the default gap limits that follow from it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pipeline.ingest.statistics import SPACING_QUERY_COUNT, find_stored_neighbours, merge_repeated_shots
from pipeline.paths.locations import Location
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.cell_counts import CellCounts, compute_max_cells
from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.local_statistics import (
    LINE_RATIO,
    LocalStatistics,
    is_on_lines,
    round_estimate,
)
from pipeline.spatial.point_arrays import coalesce_batches
from pipeline.spatial.sampling import hash_positions
from pipeline.spatial.spacing_map import LocalSpacing, estimate_local_spacing
from pipeline.store.arrays import read_array, write_array
from pipeline.store.files import Files
from pipeline.store.points import Part, PointSet, read_sample
from pipeline.store.survey import Spacing, Survey
lazy from pipeline.runtime.engine import Engine
lazy from pipeline.runtime.local_engines import InlineEngine

FALLBACK_SPACING = 1.0  # The spacing, in map units, of a survey whose points all have the same (x, y).
# A survey is mixed if swaths have this fraction of its points, and single lines this fraction of its area.
MIN_MIXED_FRACTION = 0.1
COUNT = Z  # The third column of `CellCounts.cells`.


class GapLimitParameters(NamedTuple):
    """The widths of the gaps that are filled by default."""

    # In point spacings along survey lines. This spans a stream or a dense crown, but not a lake.
    along_spacings: int = 30
    # In line spacings. This spans irregular lines, but not a missing line.
    across_spacings: float = 1.5


GAP_LIMIT_PARAMETERS = GapLimitParameters()


class SpacingMeasurement(NamedTuple):
    """A survey's typical spacing, and the counts of its points by cell."""

    spacing: Spacing
    counts: CellCounts


def record_spacing(engine: Engine, files: Files, survey: Survey) -> Survey:
    """Measure the stored points of `survey`, store their cell counts, and return it with its spacing."""
    spacing, counts = measure_spacing(engine, files, survey)
    write_array(files, survey.get_array_path("counts"), counts.cells)
    return survey.replace(spacing=spacing)


def get_spacing(files: Files, survey: Survey) -> Spacing:
    """Return the typical spacings of `survey`. A format 1 survey is measured on first use."""
    return survey.spacing or _measure_legacy_survey(files.root, survey.model_dump_json()).spacing


def compute_median_spacing(files: Files, surveys: Sequence[Survey]) -> float:
    """Return the distance between neighbours, in map units, at the median point of `surveys`."""
    spacings = [get_spacing(files, survey).along for survey in surveys]
    return _compute_weighted_median(np.array(spacings), np.array([survey.points for survey in surveys]))


def load_cell_counts(files: Files, surveys: Sequence[Survey]) -> CellCounts:
    """Return the combined cell counts of the fitted points of `surveys`."""
    return _merge_cell_counts(files.root, _build_cache_key(surveys))


def load_spacing_map(files: Files, surveys: Sequence[Survey]) -> LocalSpacing:
    """Return the local spacing of the combined fitted points of `surveys`, whatever their order."""
    return _build_spacing_map(files.root, _build_cache_key(surveys), compute_median_spacing(files, surveys))


def _build_cache_key(surveys: Sequence[Survey]) -> frozenset[tuple[str, float]]:
    """Return each survey's counts array name and cell size, or for format 1 its JSON record and 0."""
    return frozenset(
        (s.get_array_path("counts"), s.spacing.count_side) if s.spacing else (s.model_dump_json(), 0.0)
        for survey in surveys
        for s in survey.get_segments()
    )


@lru_cache(maxsize=8)
def _build_spacing_map(
    root: Location, key: frozenset[tuple[str, float]], typical_spacing: float
) -> LocalSpacing:
    return estimate_local_spacing(_merge_cell_counts(root, key), typical_spacing)


@lru_cache(maxsize=8)
def _merge_cell_counts(root: Location, key: frozenset[tuple[str, float]]) -> CellCounts:
    survey_counts = [
        CellCounts(side, read_array(Files(root), name)) if side else _measure_legacy_survey(root, name).counts
        for name, side in key
    ]
    return CellCounts.merge(
        survey_counts, compute_max_cells(sum(counts.cells[:, COUNT].sum() for counts in survey_counts))
    )


@lru_cache(maxsize=1024)
def _measure_legacy_survey(root: Location, record: str) -> SpacingMeasurement:
    return measure_spacing(InlineEngine(), Files(root), Survey.model_validate_json(record))


def measure_spacing(engine: Engine, files: Files, survey: Survey) -> SpacingMeasurement:
    """Measure the stored fitted points of `survey`."""
    points, max_cell_count = PointSet.from_fitted(files, [survey]), compute_max_cells(survey.points)
    (nearest,) = engine.map("spacing", measure_survey_sample, [survey], files)
    along, is_on_survey_lines = estimate_along_spacing(nearest)
    batches, counts = engine.split_batches(points.find_parts(UNBOUNDED_BOX)), None
    futures = (
        engine.submit("spacing", _count_parts, parts, counts.side if counts else along, max_cell_count)
        for parts in batches
    )
    for _, batch_counts in engine.stream("count", futures, len(batches)):
        counts = CellCounts.merge([counts, batch_counts], max_cell_count) if counts else batch_counts
    assert counts is not None
    local = estimate_local_spacing(counts, along)
    # Lines that are close relative to the cell size resemble a uniform cloud of the same area per point.
    ratios = local.area_per_point / along**2 if is_on_survey_lines else local.across / local.along
    across = along * max(_compute_weighted_median(ratios, counts.cells[:, COUNT]), 1.0)
    spacing = Spacing(along=along, across=round_estimate(across), count_side=counts.side)
    if survey.soundings or not survey.classes:
        spacing = spacing.replace(mixed=_measure_mixed_spacings(local, points))
    if (noise := nearest.estimate_quadratic_noise()) is not None:
        spacing = spacing.replace(noise=noise, on_grid=nearest.is_regular_grid())
    return SpacingMeasurement(spacing, counts)


def flag_sparse_points(files: Files, survey: Survey, points: np.ndarray) -> np.ndarray:
    """Return a mask of the `points` (n, 3 or 4) of a mixed `survey` that form an evenly sparse survey.

    They are those on its single lines, and about as dense a sample of its swaths.
    """
    local, mixed = load_spacing_map(files, [survey]), get_spacing(files, survey).mixed
    assert mixed is not None
    swath_spacing, along, across = mixed
    mask = local.across[local.find_cells(points[:, X], points[:, Y])] > LINE_RATIO * swath_spacing
    # The highest hashes are taken, since the survey's stored sample has the lowest.
    hashes = 1 - hash_positions(points, Box(*survey.get_segments()[0].extent))
    return np.asarray(mask | (hashes < min(swath_spacing**2 / (along * across), LINE_RATIO**-2)))


def _measure_mixed_spacings(local: LocalSpacing, points: PointSet) -> tuple[float, float, float] | None:
    """Return `Spacing.mixed` for `points`, whose spacing map is `local`.

    The map separates the sparse cells from the dense ones, and neighbours show which of them have lines.
    """
    cells = local.counts.cells
    swath_spacing = np.quantile(
        local.across, MIN_MIXED_FRACTION, weights=cells[:, COUNT], method="inverted_cdf"
    )
    is_sparse, areas = local.across > LINE_RATIO * swath_spacing, cells[:, COUNT] * local.area_per_point
    if areas @ is_sparse <= MIN_MIXED_FRACTION * areas.sum():
        return None

    def measure_cells(mask: np.ndarray) -> tuple[float, bool]:
        queries = cells[mask][:: mask.sum() // SPACING_QUERY_COUNT + 1]
        return estimate_along_spacing(
            LocalStatistics.from_neighbours(find_stored_neighbours(queries, points))
        )

    along, has_lines = measure_cells(is_sparse)
    if not has_lines or measure_cells(~is_sparse)[1]:
        return None
    across = _compute_weighted_median(local.area_per_point[is_sparse], areas[is_sparse]) / along
    return round_estimate(swath_spacing), along, round_estimate(max(across, along))


def _count_parts(parts: list[Part], min_cell_size: float, max_cell_count: int) -> CellCounts:
    counts = None
    for batch in coalesce_batches(batch for part in parts for batch in part.read(UNBOUNDED_BOX)):
        batch_counts = CellCounts.from_points(batch, counts.side if counts else min_cell_size, max_cell_count)
        counts = CellCounts.merge([counts, batch_counts], max_cell_count) if counts else batch_counts
    assert counts is not None
    return counts


def measure_survey_sample(survey: Survey, files: Files) -> LocalStatistics:
    """Return the statistics around the first `SPACING_QUERY_COUNT` points of the sample of `survey`."""
    return _measure_sample(read_sample(files, survey), PointSet.from_fitted(files, [survey]), survey.points)


def _measure_sample(sample: np.ndarray, points: PointSet, point_count: int) -> LocalStatistics:
    queries = sample[:SPACING_QUERY_COUNT]
    local = (
        LocalStatistics.from_neighbours(find_stored_neighbours(queries, points))
        if len(sample) < point_count
        else LocalStatistics.from_points(sample, queries)
    )
    return merge_repeated_shots(local, points, point_count)


def estimate_along_spacing(nearest: LocalStatistics) -> tuple[float, bool]:
    """Return the median distance between neighbours, and whether the points lie on survey lines."""
    return nearest.estimate_along_spacing() if nearest.neighbour_count > 1 else (FALLBACK_SPACING, False)


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


class LocalGapLimits:
    """The widest gap that is filled by default at each cell of the spacing map `local`, in map units.

    Each limit is `default_limit` times a power of √2, so that a few morphological closings serve a whole
    raster. A cell keeps the default limit unless its spacing differs from the median, `spacing`, by a factor
    of two, which random variation does not cause. `has_lines` is true if most points lie on survey lines.
    """

    def __init__(self, local: LocalSpacing, spacing: float, *, has_lines: bool) -> None:
        along_spacings, across_spacings = GAP_LIMIT_PARAMETERS
        self.local, self.default_limit = local, along_spacings * spacing
        along, across = local.max_along, local.max_across
        if has_lines:
            # Close lines resemble a uniform cloud of the same area per point.
            line_spacing = np.maximum(along**2 / spacing, across)
            is_line_cell = (along > spacing) & (across_spacings * line_spacing < along_spacings * along)
            along, across = (
                np.where(is_line_cell, spacing, along),
                np.where(is_line_cell, line_spacing, across),
            )
        along_exponent = np.trunc(np.log2(along / spacing))
        across_exponent = np.ceil(2 * np.log2(across_spacings * across / self.default_limit) - 0.25) / 2
        self.cell_limits = self.default_limit * 2 ** np.maximum(along_exponent, across_exponent)

    @property
    def min_limit(self) -> float:
        """The smallest limit at any location."""
        return min(self._unique_limits[0], self.default_limit)

    @cached_property
    def _unique_limits(self) -> list[float]:
        return [float(limit) for limit in np.unique(self.cell_limits)]

    def get_limits_at(self, points: np.ndarray) -> np.ndarray:
        """Return the limit at each of `points` (n, 2 or more). Far from fitted points it is the default."""
        cell_indices = self.local.find_cells(points[:, X], points[:, Y])
        return np.append(self.cell_limits, self.default_limit).take(cell_indices)

    def find_limits_near(self, box: Box) -> list[float]:
        """Return, in ascending order, the default limit and those of the cells that can affect `box`."""
        side, cells = self.local.counts
        others = (
            limit
            for limit in self._unique_limits
            if box.buffer(limit + side).contains(cells[self.cell_limits == limit]).any()
        )
        return sorted({self.default_limit, *others})


def load_gap_limits(files: Files, surveys: Sequence[Survey]) -> LocalGapLimits:
    """Return the gap limits for the combined points of `surveys`."""
    spacings = [(get_spacing(files, survey), survey.points) for survey in surveys]
    has_lines = (
        sum(point_count if is_on_lines(s.along, s.across) else -point_count for s, point_count in spacings)
        > 0
    )
    return _build_gap_limits(
        load_spacing_map(files, surveys), compute_median_spacing(files, surveys), has_lines=has_lines
    )


_build_gap_limits = lru_cache(maxsize=8)(LocalGapLimits)
