"""Apply surveys in order of date, resolving each against the points that remain of the earlier ones."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

import numpy as np
import xxhash

from pipeline.change.kernels import overlap_resolution, precedence
from pipeline.change.kernels.differences import FIT_RADIUS, NOISE
from pipeline.change.kernels.overlap_resolution import (
    DROPPED,
    UNCHANGED,
    SurveyPoints,
    flag_prevailing_points,
    resolve_overlap,
)
from pipeline.change.kernels.precedence import MAX_CELLS_PER_SIDE, SurveyStatistics
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XY, Z
from pipeline.spatial.tiling import TileGrid

OUTRANKED, EQUAL, OUTRANKS = -1, 0, 1  # The rank of an earlier survey relative to a later one.
# Enough for the outcomes of about 25 tiles that changed throughout, or of thousands of small surveys.
MAX_CACHE_BYTES = 100e6


class OutcomeCache:
    """An LRU cache keyed by the contents of the compared arrays, so that no entry is ever stale.

    A stream of updates repeats the same comparisons, and a fit reads each tile's points twice.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
        self._bytes, self._lock = 0, Lock()

    def get_or_compute(
        self, compute: Callable[[], np.ndarray], settings: Hashable, *arrays: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the values of the rows of `compute()` (n, k) that are not all NaN.

        `compute` must depend only on `settings` and `arrays`.
        """
        key = (settings, *(xxhash.xxh3_128_digest(array.data) for array in arrays))
        if (entry := self._entries.get(key)) is None:
            indices = np.flatnonzero(~np.isnan(table := compute()).all(axis=1))
            entry = indices.astype(np.int32), table[indices].astype(np.float32)
        with self._lock:
            if self._entries.pop(key, None) is None:
                self._bytes += sum(map(sys.getsizeof, entry))
            self._entries[key] = entry
            while self._bytes > MAX_CACHE_BYTES:
                self._bytes -= sum(map(sys.getsizeof, self._entries.pop(next(iter(self._entries)))))
        return entry


_outcome_cache = OutcomeCache()


class OverlapDecision(NamedTuple):
    """The indices of superseding points (`winners`), and of the points that they `dropped` or `shifted`."""

    winners: np.ndarray
    dropped: np.ndarray
    shifted: np.ndarray
    statistics: SurveyStatistics  # The statistics of the superseding points.
    is_winner_later: bool


@dataclass
class ResolvedPoints:
    """The points of all surveys, and the outcome of each."""

    rows: np.ndarray  # (x, y, z, weight), with any shifts added
    survey_indices: np.ndarray  # The index of each point's survey.
    is_kept: np.ndarray
    shifts: np.ndarray  # The latest height shift applied to each point.
    max_smoothings: np.ndarray  # The maximum smoothing at each point of changed ground, in lattice units.
    is_prevailing: np.ndarray  # Whether each point applies despite a much more accurate earlier survey.
    decisions: list[OverlapDecision] = field(default_factory=list)


def resolve_surveys(
    surveys: Sequence[np.ndarray], statistics: Sequence[SurveyStatistics], tolerance: float
) -> ResolvedPoints:
    """Apply `surveys`, each an array of (x, y, z, weight) in lattice units, from first to last.

    `statistics` has an entry per survey. Heights within `tolerance` are equal. A point's result is correct
    only if the input includes all points within the `halo` of the surveys that cover it.
    """
    sizes = [len(rows) for rows in surveys]
    rows = np.concatenate([np.empty((0, 4)), *surveys])
    survey_indices = np.repeat(np.arange(len(sizes)), sizes)
    zeros = np.zeros(len(rows))
    resolved = ResolvedPoints(rows, survey_indices, zeros == 0, zeros.copy(), zeros + np.inf, zeros != 0)
    resolver = _Resolver(resolved, statistics, tolerance)
    extents, starts = np.array([Box.from_points(rows) for rows in surveys]), np.cumsum([0, *sizes])
    for index in np.flatnonzero(sizes)[1:].tolist():
        later, extent, surveys_by_group = statistics[index], Box(*extents[index]), defaultdict(list)
        # Similar earlier surveys are compared as one group, so that a stream of batches stays fast.
        earlier_extents = extents[: index - later.is_mixed_swath]
        for other in np.flatnonzero(extent.buffer(later.boundary_width).intersects(earlier_extents)).tolist():
            # Contours supplement other points. A spot height that differs from them is a summit that they
            # omit.
            if not later.is_contours or later.priority != statistics[other].priority:
                surveys_by_group[_compute_group_key(statistics[other], later)].append(other)
        groups = []
        for (rank, group_statistics), indices in sorted(surveys_by_group.items(), reverse=True):
            fit_radius = FIT_RADIUS * min(group_statistics.across, later.across)
            margin = group_statistics.gap_radius if rank == OUTRANKS else fit_radius
            box = extent.buffer(2 * margin + later.boundary_width)
            nearby_indices = [starts[other] + box.find_points(*surveys[other][:, XY].T) for other in indices]
            groups.append((rank, _PointGroup(np.concatenate(nearby_indices), group_statistics)))
        resolver.apply(_PointGroup(np.arange(starts[index], starts[index + 1]), later), groups)
    return resolved


@lru_cache(maxsize=1 << 14)
def _compute_group_key(earlier: SurveyStatistics, later: SurveyStatistics) -> tuple[int, SurveyStatistics]:
    """Return the rank of `earlier` relative to `later`, and its statistics rounded to powers of √2."""
    rank = earlier.outranks(later) - later.outranks(earlier)
    scales = earlier.along, earlier.across, earlier.cell_size, (earlier.accuracy or 0.0) * (rank == OUTRANKS)
    along, across, cell_size, accuracy = (
        scale and 2 ** (round(2 * math.log2(scale)) / 2) for scale in scales
    )
    return rank, SurveyStatistics(along, across, cell_size, 0.0, accuracy)._replace(
        is_on_grid=earlier.is_on_grid, is_raster=earlier.is_raster, priority=earlier.priority
    )


def _resolve_overlap_in_blocks(
    winner: SurveyPoints,
    loser: SurveyPoints,
    prior_shifts: np.ndarray,
    tolerance: float,
    *,
    is_unconditional: bool,
) -> np.ndarray:
    """Run `resolve_overlap` in bounded memory, since a sparse survey's halo can contain many dense points."""
    statistics, block_size = winner.statistics, MAX_CELLS_PER_SIDE / 2 * winner.statistics.cell_size
    if Box.from_points(winner.rows).longer_side <= 3 * block_size:
        return resolve_overlap(winner, loser, prior_shifts, tolerance, is_unconditional=is_unconditional)
    rows, loser_count = np.concatenate([loser.rows, winner.rows]), len(loser.rows)
    table = np.full((len(rows), 2), UNCHANGED)
    for _, core in TileGrid(block_size).group_points(*rows[:, XY].T):
        near = Box.from_points(rows[core]).buffer(statistics.halo).find_points(*rows[:, XY].T)
        losers, winners = near[near < loser_count], near[near >= loser_count]
        if len(losers) and len(winners):
            sides = SurveyPoints(rows[winners], statistics), SurveyPoints(rows[losers], loser.statistics)
            block = resolve_overlap(
                *sides, prior_shifts[losers], tolerance, is_unconditional=is_unconditional
            )
            table[core] = block[near.searchsorted(core)]
    return table


class _PointGroup(NamedTuple):
    """The indices of some points, and the statistics that their surveys share."""

    indices: np.ndarray
    statistics: SurveyStatistics

    def select(self, rows: np.ndarray) -> _PointGroup:
        """Return the points that `rows`, a mask or an index, selects."""
        return _PointGroup(self.indices[rows], self.statistics)


class _Resolver:
    def __init__(
        self, resolved: ResolvedPoints, statistics: Sequence[SurveyStatistics], tolerance: float
    ) -> None:
        self.resolved, self.tolerance = resolved, tolerance
        self.noise = np.array([survey.noise for survey in statistics])
        # The distance across the lines of the survey that gave each point its latest shift.
        self.shift_scales = np.zeros(len(resolved.rows))

    def apply(self, later: _PointGroup, groups: list[tuple[int, _PointGroup]]) -> None:
        """Resolve `later` against `groups` of earlier surveys, starting with those that outrank it."""
        for rank, earlier in groups:
            if rank == OUTRANKS:
                self._resolve_outranked(self._select_kept(later), self._select_kept(earlier))
            elif len(shifted := self._supersede(later, earlier, is_unconditional=rank == OUTRANKED)):
                # A change measured against a dense survey is more reliable than one between two sparse ones.
                radius = overlap_resolution.OVERLAP_PARAMETERS.buffer_cells * earlier.statistics.across
                index = CellIndex.from_points(self.resolved.rows[shifted], radius)
                for sparse_rank, sparse in groups:
                    if sparse_rank != OUTRANKS and not later.statistics.is_sparser(sparse.statistics):
                        kept = self._select_kept(sparse).indices
                        dropped = kept[index.has_neighbour(self.resolved.rows[kept], radius)]
                        self._record_decision(
                            self._select_kept(later), dropped, kept[:0], is_winner_later=True
                        )

    def _resolve_outranked(self, later: _PointGroup, accurate: _PointGroup) -> None:
        if accurate.statistics.priority == later.statistics.priority and len(later.indices) * len(
            accurate.indices
        ):
            sides = self._gather_points(later), self._gather_points(accurate)
            indices, _ = _outcome_cache.get_or_compute(
                lambda: np.where(flag_prevailing_points(*sides, self.tolerance), 0, np.nan)[:, None],
                (later.statistics, accurate.statistics, self.tolerance),
                *(side.rows for side in sides),
            )
            self.resolved.is_prevailing[later.indices[indices]] = True
            shifted = self._supersede(later.select(indices), accurate, is_unconditional=False)
            later = later._replace(indices=np.delete(later.indices, indices))
            accurate = accurate.select(~np.isin(accurate.indices, shifted))
        self._supersede(accurate, later, is_unconditional=True, is_winner_later=False)

    def _supersede(
        self,
        winners: _PointGroup,
        losers: _PointGroup,
        *,
        is_unconditional: bool,
        is_winner_later: bool = True,
    ) -> np.ndarray:
        """Apply and record the effect of `winners` on `losers`. Return the indices of the shifted points."""
        winners, losers, resolved = self._select_kept(winners), self._select_kept(losers), self.resolved
        if not (len(winners.indices) and len(losers.indices)):
            return losers.indices[:0]
        # A cell's mean holds information that finer points lack, however accurate they are.
        is_unconditional &= not losers.statistics.is_background_of(winners.statistics)
        winner, loser, scale = (
            self._gather_points(winners),
            self._gather_points(losers),
            winners.statistics.across,
        )
        max_scales = precedence.PRECEDENCE_PARAMETERS.sparse_spacing_ratio * self.shift_scales[losers.indices]
        prior_shifts = np.where(max_scales >= scale, resolved.shifts[losers.indices], 0.0)
        rows, table = _outcome_cache.get_or_compute(
            lambda: _resolve_overlap_in_blocks(
                winner, loser, prior_shifts, self.tolerance, is_unconditional=is_unconditional
            ),
            (winner.statistics, loser.statistics, is_unconditional, self.tolerance),
            winner.rows,
            loser.rows,
            prior_shifts,
        )
        indices, (outcomes, smoothings) = np.append(losers.indices, winners.indices)[rows], table.T
        is_shifted, is_rough = np.isfinite(table).T
        shifted: np.ndarray = indices[is_shifted]
        resolved.rows[shifted, Z] += outcomes[is_shifted]
        resolved.shifts[shifted] = prior_shifts[rows[is_shifted]] + outcomes[is_shifted]
        resolved.max_smoothings[indices[is_rough]], self.shift_scales[shifted] = smoothings[is_rough], scale
        self._record_decision(winners, indices[outcomes == DROPPED], shifted, is_winner_later=is_winner_later)
        return shifted

    def _record_decision(
        self, winners: _PointGroup, dropped: np.ndarray, shifted: np.ndarray, *, is_winner_later: bool
    ) -> None:
        if len(dropped) or len(shifted):
            self.resolved.is_kept[dropped] = False
            decision = OverlapDecision(winners.indices, dropped, shifted, winners.statistics, is_winner_later)
            self.resolved.decisions.append(decision)

    def _select_kept(self, group: _PointGroup) -> _PointGroup:
        return group.select(self.resolved.is_kept[group.indices])

    def _gather_points(self, group: _PointGroup) -> SurveyPoints:
        rows = self.resolved.rows.take(group.indices, axis=0)
        rows[:, NOISE] = self.noise[self.resolved.survey_indices[group.indices]]
        return SurveyPoints(rows, group.statistics)
