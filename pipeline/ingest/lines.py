"""The stage of ingest that lists a survey's flight lines or tracks, and measures their vertical offsets."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.ingest.line_ids import NO_LINE, LineCatalog
from pipeline.ingest.line_offsets import (
    LINE,
    LINE_PARAMETERS,
    Ties,
    average_by_line,
    find_ties,
    solve_offsets,
    sum_ties,
)
from pipeline.ingest.spacing import estimate_along_spacing, measure_survey_sample
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.buckets import STOP, get_bucket_starts, partition_plane
from pipeline.spatial.columns import XY, XYZ
from pipeline.spatial.local_statistics import MIN_COLLINEAR_FRACTION, LocalStatistics
from pipeline.spatial.sampling import hash_positions
from pipeline.store.arrays import read_array
from pipeline.store.files import Files
from pipeline.store.points import LineTable, Part, PointSet, find_runs, read_sample
from pipeline.store.survey import Line, LineSummary, Survey


class TileSample(NamedTuple):
    """A `fraction` of the tiles of side `tile_size` from the corner of `extent`, selected by a hash."""

    extent: Box
    tile_size: float
    fraction: float

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return a mask of the `points` (n, 2 or more) that lie in a selected tile."""
        return self._flag_tiles(self._locate_points(points))

    def intersects(self, buckets: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of the table `buckets` that may have points in a selected tile."""
        corners = self._locate_points(buckets)
        shapes = (self._locate_points(buckets[:, 2:]) - corners + 1).astype(np.int64)
        # Reading a sparse bucket is cheaper than listing its tiles.
        is_sparse = shapes.prod(axis=1, dtype=float) > buckets[:, STOP] - get_bucket_starts(buckets)
        counts = np.where(is_sparse, 0, shapes.prod(axis=1))
        indices = np.arange(len(buckets)).repeat(counts)
        ranks = np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
        tiles = corners[indices] + np.column_stack(np.divmod(ranks, shapes[indices, 1]))
        mask: np.ndarray = is_sparse | (np.bincount(indices, self._flag_tiles(tiles), len(buckets)) > 0)
        return mask

    def _locate_points(self, points: np.ndarray) -> np.ndarray:
        tiles = np.empty((len(points), 2))
        for axis in range(2):
            tiles[:, axis] = (points[:, axis] - self.extent[axis]) / self.tile_size
        return np.floor(tiles, out=tiles)

    def _flag_tiles(self, tiles: np.ndarray) -> np.ndarray:
        return hash_positions(tiles, Box(0, 0, 0, 0)) < self.fraction


def read_line_points(
    points: PointSet, table: LineTable, box: Box, sample: TileSample | None = None
) -> np.ndarray:
    """Return rows of (x, y, z, line number in `table`) for the `points` in `box` and in any `sample`.

    The heights are as they were given, with no offset removed.
    """
    batches = [np.empty((0, LINE + 1))]
    for part in points.find_parts(box):
        mask = box.intersects(part.buckets)
        if sample:
            mask &= sample.intersects(part.buckets)
        for rows, ids in part.read_with_line_ids(mask):
            indices = np.flatnonzero(sample.contains(rows) if sample else box.contains(rows))
            numbers = table.find_numbers(ids[indices])
            batches.append(box.select(np.column_stack([rows.take(indices, axis=0)[:, XYZ], numbers])))
    return np.concatenate(batches)


def measure_lines(
    engine: Engine, files: Files, survey: Survey, catalog: LineCatalog, settings: Settings
) -> LineSummary | None:
    """Measure and store the table of lines of `survey`, and return its totals, or None if it has no lines.

    `catalog` explains the stored IDs. Significant offsets get a correction unless `settings` forbid it.
    """
    points = PointSet.from_fitted(files, [survey])
    local = measure_survey_sample(survey, files) if len(catalog.tracks) else None
    if local and not _is_along_lines(local):
        # The rows of a grid and the pings of a swath are in order too, but are not tracks.
        catalog = catalog._replace(tracks=catalog.tracks[:0])
    lines = _list_lines(engine, points, catalog)
    if len(lines) > 1 and survey.points > LINE_PARAMETERS.neighbour_count:
        ties = _collect_ties(
            engine,
            files,
            survey,
            LineTable(lines),
            local or measure_survey_sample(survey, files),
            settings.chunk_size,
        )
        if len(ties.weights):
            lines = _add_offsets(
                lines, ties, survey.reference.up_sign, adjusts=settings.adjust_lines == "auto"
            )
    if not lines:
        return None
    LineTable(lines).write(files, survey.folder)
    return LineSummary(
        count=len(lines),
        overlapping=sum(line.deviation is not None for line in lines),
        adjusted=sum(line.removed for line in lines),
        max_offset=max(abs(line.offset) for line in lines),
    )


def _is_along_lines(local: LocalStatistics) -> bool:
    return estimate_along_spacing(local)[1] or local.compute_collinear_fraction() > MIN_COLLINEAR_FRACTION


def _list_lines(engine: Engine, points: PointSet, catalog: LineCatalog) -> list[Line]:
    """Return the lines that have any of `points`, in order of ID and without offsets."""
    counts: Counter[int] = Counter()
    for part_counts in engine.map("lines", _count_ids, points.find_parts(UNBOUNDED_BOX), catalog.tracks):
        counts.update(part_counts)
    lines = [
        Line(line=catalog.names.get(line_id, line_id), ids=(line_id, line_id), points=count)
        for line_id, count in sorted(counts.items())
        if line_id < NO_LINE or line_id in catalog.names
    ]
    tracks = (ids for ids in catalog.tracks.tolist() if counts[ids[0]] >= LINE_PARAMETERS.neighbour_count)
    return lines + [
        Line(line=f"track {number}", ids=ids, points=counts[ids[0]]) for number, ids in enumerate(tracks, 1)
    ]


def _count_ids(part: Part, tracks: np.ndarray) -> dict[int, int]:
    """Return the number of points of `part` with each ID. Those of one of the `tracks` count as its first."""
    ids, lengths = find_runs(read_array(part.files, f"{part.name}/line")[:, 0])
    starts = np.append(np.uint64(NO_LINE), tracks[:, 0])
    ids = np.where(ids < np.uint64(2 * NO_LINE), ids, starts[np.searchsorted(starts[1:], ids, "right")])
    ids, indices = np.unique(ids, return_inverse=True)
    return dict(zip(ids.tolist(), np.bincount(indices, lengths).astype(int).tolist(), strict=True))


def _collect_ties(
    engine: Engine, files: Files, survey: Survey, table: LineTable, local: LocalStatistics, chunk_size: int
) -> Ties:
    """Return the summed ties in a sample of `survey`, whose points have the statistics `local`."""
    extent, (spacing, is_on_lines) = Box(*survey.extent), estimate_along_spacing(local)
    fraction = LINE_PARAMETERS.sample_size * (len(table.lines) + 4) / survey.points
    if is_on_lines:
        # Single lines overlap only where they cross, so more is read as they lie farther apart.
        fraction *= max(
            (extent.east - extent.west) * (extent.north - extent.south) / survey.points / spacing**2, 1
        )
    sample = TileSample(extent, 2 * math.sqrt(LINE_PARAMETERS.neighbour_count) * spacing, fraction)
    noise = max(local.estimate_quadratic_noise() or 0.0, spacing * 1e-6) / 2
    counts = read_sample(files, survey)[:, XYZ].copy()
    counts[:, -1] = survey.points / len(counts) * min(math.sqrt(fraction), 1)
    point_sets = [PointSet.from_surveys(files, [survey], kind) for kind in ("fitted", "water")]
    results = engine.map(
        "lines", _sum_box_ties, partition_plane(counts, chunk_size), point_sets, table, sample, noise
    )
    ties = Ties._make(map(np.concatenate, zip(*results, strict=True)))
    order = np.lexsort(ties[::-1])
    return Ties._make(column[order] for column in ties)


def _sum_box_ties(
    box: Box, point_sets: Sequence[PointSet], table: LineTable, sample: TileSample, noise: float
) -> Ties:
    """Return the summed ties of the tiles of `sample` whose south-west corners lie in `box`."""
    halo_box = box.buffer(3 * sample.tile_size)
    points, water = (read_line_points(members, table, halo_box, sample) for members in point_sets)
    water[:, LINE] = 0  # Water rises and falls between passes, so it ties no lines.
    rows = np.concatenate([points, water])
    rows[:, XY] -= sample.extent[:2]
    ties = sum_ties(find_ties(rows, sample.tile_size / 2, noise), sample.tile_size)
    mask = box.contains(np.column_stack([ties.x, ties.y]) + sample.extent[:2])
    return Ties._make(column[mask] for column in ties)


def _add_offsets(lines: Sequence[Line], ties: Ties, up_sign: int, *, adjusts: bool) -> list[Line]:
    """Return `lines` with the solution of `ties`. If `adjusts`, significant offsets get a correction."""
    offsets, deviations, corrections, is_removed = solve_offsets(
        ties, np.array([0, *(line.points for line in lines)])
    )
    residuals = ties.differences - offsets[ties.first] + offsets[ties.second]
    before, after = (
        np.sqrt(average_by_line(ties, d**2, 1, len(offsets))) for d in (ties.differences, residuals)
    )
    return [
        line.replace(
            offset=_round_height(up_sign * offsets[number]),
            deviation=_round_height(deviations[number]),
            rmsd_before=_round_height(before[number]),
            rmsd_after=_round_height(after[number]),
            removed=bool(adjusts and is_removed[number]),
            correction=_round_height(corrections[number] * adjusts),
        )
        if before[number] >= 0
        else line
        for number, line in enumerate(lines, 1)
    ]


def _round_height(height: float) -> float:
    """Return `height` without the rounding errors that depend on the order of the points."""
    return round(float(height), 5) + 0.0
