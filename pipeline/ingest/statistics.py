"""Estimation of a cloud's spacing, noise and gap size around the uniform sample that ingest stores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.errors import TerrafitError, format_count
from pipeline.ingest.neighbour_search import iterate_search_masks, search_buckets
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.cell_index import SQUARED_DISTANCE, allocate_neighbours
from pipeline.spatial.columns import XY, XYZ, X, Y
from pipeline.spatial.local_statistics import (
    MAX_LINE_ASPECT,
    MIN_COLLINEAR_FRACTION,
    NEIGHBOUR_COUNT,
    LocalStatistics,
    compute_residuals,
    is_on_lines,
)
from pipeline.spatial.planes import compute_transverse_spread, drop_isolated_points
from pipeline.store.files import Files
from pipeline.store.points import SAMPLE_SIZE, Part, PointSet, read_pooled_sample
from pipeline.store.survey import Survey
lazy from pipeline.ingest.spacing import flag_sparse_points, load_spacing_map  # It imports this module.

MIN_POINT_COUNT = 4  # Three distinct locations define a plane, and a fourth gives its noise.
# Spacings within these multiples of the median belong to one zone, allowing for random variation.
ZONE_SPACING_RANGE = (0.3, 5.0)
# The number of sampled points whose neighbours are measured. It gives the median to within a few percent.
SPACING_QUERY_COUNT = 128
# Gaps count if they cover 5% of the area, which SPACING_QUERY_COUNT queries can detect.
GAP_QUANTILE = 0.95
# Its multiples are evenly distributed modulo 1, and never alias with survey lines.
GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2
# On a survey line, the spacing from the 16 nearest points is this multiple of the along-line spacing.
LINE_SPACING_FACTOR = 3.5
# A station has at most this many repeated shots, and no other point within this multiple of their radius.
MAX_STATION_SHOTS, STATION_GAP_RATIO = 1000, 3.0


class CloudStatistics(NamedTuple):
    """The spacing, noise and gap size of a cloud. Lengths are in map units."""

    sample: np.ndarray  # Rows of (x, y, z).
    deviations: np.ndarray  # The standard deviation of z about a local plane, at each row of `sample`.
    spacing: float
    noise: float  # The upper quartile of `deviations`.
    gap: float  # The distance from the centre of one of the wider gaps to the nearest point.
    points: int
    on_lines: bool
    on_grid: bool


def measure_cloud(engine: Engine, files: Files, surveys: Sequence[Survey]) -> CloudStatistics:
    """Measure the fitted points of `surveys`.

    Raise `TerrafitError` if they are too few, or too nearly collinear, to define a surface.
    """
    point_count = sum(survey.points for survey in surveys)
    sample = read_pooled_sample(files, surveys, SAMPLE_SIZE)
    names = ", ".join(survey.name for survey in surveys)
    if (location_count := len(np.unique(sample[:, XY], axis=0))) < MIN_POINT_COUNT:
        raise TerrafitError(
            f"Too few usable points in {names}: {format_count(point_count, 'point')} at "
            f"{format_count(location_count, 'location')}. A surface needs at least {MIN_POINT_COUNT} "
            "locations."
        )
    queries, spacing = sample, surveys[0].spacing
    # A minority of single lines would otherwise give the swaths a line survey's high tension.
    if len(surveys) == 1 and spacing and spacing.mixed and not is_on_lines(spacing.along, spacing.across):
        queries = sample[~flag_sparse_points(files, surveys[0], sample)]
    cloud = measure_at_sample(engine, files, surveys, drop_isolated_points(queries), point_count)
    if compute_transverse_spread(drop_isolated_points(sample)) < MAX_LINE_ASPECT * cloud.spacing:
        raise TerrafitError(
            f"Cannot fit a surface: the {point_count:,} points in {names} are collinear or nearly so, and "
            "the slope across their line is unknown. Add points from a neighbouring track."
        )
    return cloud


def measure_at_sample(
    engine: Engine, files: Files, surveys: Sequence[Survey], xy: np.ndarray, point_count: int
) -> CloudStatistics:
    """Measure `point_count` points of `surveys` around `xy`, a uniform sample of shape (n, 2 or more).

    The statistics describe the points whose spacing is near the median, since the others form separate zones.
    """
    points, xy = PointSet.from_fitted(files, surveys), xy[:, XY]
    # Locations between two sampled points fall in gaps roughly in proportion to the gaps' area.
    fractions = np.arange(1, len(xy))[:, None] * GOLDEN_RATIO_CONJUGATE % 1
    gap_queries = (xy[:-1] + fractions * np.diff(xy, axis=0))[:SPACING_QUERY_COUNT]
    queries = np.concatenate([xy, gap_queries])
    order = np.argsort(queries[:, Y], kind="stable")
    partitions = np.array_split(queries[order], min(engine.thread_count, 4, len(queries)))
    neighbours = np.concatenate(engine.map("measure", find_stored_neighbours, partitions, points))[
        np.argsort(order)
    ]
    point_statistics, gap_statistics = map(LocalStatistics.from_neighbours, np.split(neighbours, [len(xy)]))
    point_statistics = merge_repeated_shots(point_statistics, points, sum(s.points for s in surveys))
    spacings = point_statistics.estimate_spacings()
    ratios = spacings / np.quantile(spacings, 0.5, method="lower")
    is_typical = (ratios > ZONE_SPACING_RANGE[0]) & (ratios < ZONE_SPACING_RANGE[1])
    local = point_statistics.select(is_typical)
    deviations, sample = local.estimate_plane_noise(), local.nearest_points
    noise = float(np.quantile(deviations, 0.75, method="higher"))
    gaps = gap_statistics.distances[:, 0][(is_typical[:-1] & is_typical[1:])[:SPACING_QUERY_COUNT]]
    spacing = local.estimate_median_spacing()
    gap = float(np.quantile(gaps, GAP_QUANTILE)) if len(gaps) else 0.0
    if on_lines := local.compute_collinear_fraction() > MIN_COLLINEAR_FRACTION:
        gap = min(gap, _estimate_line_gap(files, surveys, sample, spacing))
    return CloudStatistics(
        sample, deviations, spacing, noise, gap, point_count, on_lines, local.is_regular_grid()
    )


def _estimate_line_gap(files: Files, surveys: Sequence[Survey], sample: np.ndarray, spacing: float) -> float:
    """Return half the distance between the wider-spaced lines. Unlike gap queries, it ignores bends."""
    local = load_spacing_map(files, surveys)
    areas = local.area_per_point[local.find_cells(sample[:, X], sample[:, Y])]
    return float(np.quantile(areas, 0.75)) / (spacing / LINE_SPACING_FACTOR) / 2


def merge_repeated_shots(local: LocalStatistics, points: PointSet, point_count: int) -> LocalStatistics:
    """Return `local`, or its remeasurement with each station as one location if most shots are repeats.

    `local` is measured at a sample of `points`, which number `point_count`. A neighbour search already counts
    coincident points once. This extends that to shots that differ only by their position error.
    """
    max_count = min(MAX_STATION_SHOTS, point_count // NEIGHBOUR_COUNT)
    if max_count < MIN_POINT_COUNT or local.neighbour_count < NEIGHBOUR_COUNT:
        return local
    queries, start_radius = local.nearest_points, STATION_GAP_RATIO * np.median(local.distances[:, -1])
    widths: list[float] = []
    # Testing stops once the stations are in a clear minority, so other clouds cost a few small reads.
    for index in range(min(NEIGHBOUR_COUNT, len(queries))):
        if index - 2 * len(widths) >= MIN_POINT_COUNT:
            return local
        shots = _read_isolated_cluster(points, queries[index], start_radius, max_count)
        if len(shots) and _is_station(shots, local.select(np.s_[index : index + 1])):
            widths.append(Box.from_points(shots).longer_side)
    if 2 * len(widths) <= index:
        return local
    # A cell edge divides a station with probability width / cell size, so a second pass uses the widest cells
    # that are still small relative to the distance between stations.
    cell_size = float(np.median(widths)) * STATION_GAP_RATIO
    merged = LocalStatistics.from_neighbours(find_stored_neighbours(queries, points, cell_size))
    cell_size = max(cell_size, merged.estimate_median_spacing() / STATION_GAP_RATIO)
    merged = LocalStatistics.from_neighbours(find_stored_neighbours(queries, points, cell_size))
    return _snap_to_shots(merged, queries, points)


def _snap_to_shots(merged: LocalStatistics, queries: np.ndarray, points: PointSet) -> LocalStatistics:
    """Replace each rounded neighbour of `queries` in `merged` by the nearest of `points`.

    On a slope, the rounding of x and y would otherwise be measured as noise in z.
    """
    shape = merged.neighbours.shape
    shots = find_stored_neighbours(merged.neighbours.reshape(-1, shape[-1]), points)[:, 0].reshape(shape)
    shots[..., SQUARED_DISTANCE] = np.sum((shots[..., XY] - queries[:, None, XY]) ** 2, axis=-1)
    order = shots[..., SQUARED_DISTANCE].argsort(kind="stable")
    return LocalStatistics(np.take_along_axis(shots, order[..., None], axis=1))


def _read_isolated_cluster(points: PointSet, query: np.ndarray, radius: float, max_count: int) -> np.ndarray:
    """Return the points around `query` that an empty ring encloses, or none if they exceed `max_count`.

    The search starts at `radius`. The ring's outer radius is `STATION_GAP_RATIO` times its inner one.
    """
    while True:
        batches = points.read(Box.from_points(query[None]).buffer(radius))
        rows = np.concatenate([np.empty((0, 3)), *(batch[:, XYZ] for batch in batches)])
        distances = np.hypot(*(rows[:, XY] - query[XY]).T)
        steps = np.append(np.unique(distances[distances < radius]), radius)[MIN_POINT_COUNT - 1 :]
        ring_radii = steps[:-1][steps[1:] > STATION_GAP_RATIO * steps[:-1]]
        shots: np.ndarray = rows[distances <= np.append(ring_radii, radius)[0]]
        if len(shots) > max_count or len(steps) < 2:
            return shots[:0]
        if len(ring_radii):
            return shots
        radius *= 2


def _is_station(shots: np.ndarray, local: LocalStatistics) -> bool:
    """Return whether `shots` (n, 3) are no cross-section, and hold no relief beyond the noise of `local`."""
    is_wide = compute_transverse_spread(shots) > MAX_LINE_ASPECT * Box.from_points(shots).longer_side
    return is_wide and bool(compute_residuals(shots)[0].std() <= 2 * local.estimate_plane_noise()[0])


def find_stored_neighbours(queries: np.ndarray, points: PointSet, cell_size: float = 0.0) -> np.ndarray:
    """Return the neighbours of `queries` among stored `points`, as `CellIndex.find_neighbours` does.

    The part that contains a query is searched first, and the neighbours in it bound the search in other
    parts. With a `cell_size`, in map units, each point's x and y are first rounded to a multiple of it.
    """
    nearest, parts = allocate_neighbours(len(queries), NEIGHBOUR_COUNT), points.find_parts(UNBOUNDED_BOX)
    for mask in iterate_search_masks(_round_columns(points.extents, 4, cell_size), queries, nearest):
        for part_index in np.flatnonzero(mask.any(axis=0)):
            rows = mask[:, part_index]
            nearest[rows] = _search_part(parts[part_index], queries[rows], nearest[rows], cell_size)
    return nearest


def _search_part(part: Part, queries: np.ndarray, nearest: np.ndarray, cell_size: float) -> np.ndarray:
    for mask in iterate_search_masks(_round_columns(part.buckets, 4, cell_size), queries, nearest):
        rows, starts = part.read_buckets(np.logical_or.reduce(mask))
        search_buckets(_round_columns(rows, 2, cell_size), starts, mask, queries, nearest)
    return nearest


def _round_columns(rows: np.ndarray, column_count: int, step: float) -> np.ndarray:
    """Return `rows` with the first `column_count` columns rounded to multiples of `step`, unless it is 0."""
    if not step:
        return rows
    return np.hstack([np.round(rows[:, :column_count] / step) * step, rows[:, column_count:]])
