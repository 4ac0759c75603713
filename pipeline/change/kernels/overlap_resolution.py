"""Resolve the overlap of two surveys: which points of the superseded one are dropped, and which are shifted.

The winner's heights apply at every scale that it resolves. If it is about as dense as the loser, that is all
scales, and the loser's points are dropped wherever the two differ. If it is much sparser, they are shifted by
the change that it measures, which preserves their finer detail. Rows are (x, y, z, noise), in lattice units.
"""

from typing import NamedTuple

import numpy as np

from pipeline.change.kernels import differences, precedence
from pipeline.change.kernels.change_field import interpolate_change
from pipeline.change.kernels.differences import (
    FIRST_HEIGHT,
    FIT_RADIUS,
    NOISE,
    PointDifferences,
    compute_differences,
    flag_significant,
)
from pipeline.change.kernels.precedence import SurveyStatistics
from pipeline.change.kernels.smoothing_limit import WIDE_RADIUS, estimate_max_smoothing
from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.footprint import Footprint
from pipeline.spatial.local_statistics import fit_quadratics

# This fraction of a raster cell's diagonal covers its corners, but not the next cell's centre.
RASTER_CELL_RADIUS = 0.51
# A point's outcome is its shift in height, or one of these.
UNCHANGED, DROPPED = np.nan, np.inf


class OverlapParameters(NamedTuple):
    """The thresholds that decide which superseded points are dropped or shifted."""

    # A change fades below detection at its edge, so it is buffered by this many cells.
    buffer_cells: float = 1.5
    # The loser's detail is lost where the variance of the differences exceeds that of the winner's heights by
    # this ratio, plus `noise_allowance` times the loser's variance. Both are heuristics.
    roughness_ratio: float = 2.0
    noise_allowance: float = 4.0
    # Exclude differences whose variance exceeds this multiple of the expected variance.
    max_variance_ratio: float = 10.0


OVERLAP_PARAMETERS = OverlapParameters()


class SurveyPoints(NamedTuple):
    """The points of one survey in a comparison, or of several similar surveys."""

    rows: np.ndarray
    statistics: SurveyStatistics


def resolve_overlap(
    winner: SurveyPoints,
    loser: SurveyPoints,
    prior_shifts: np.ndarray,
    tolerance: float,
    *,
    is_unconditional: bool,
) -> np.ndarray:
    """Return a row of (outcome, maximum smoothing) for each point of `loser`, and then of `winner`.

    The smoothing is NaN where it has no limit. `prior_shifts`, of shape (n,), is the part of each loser's
    height that surveys as sparse as `winner` added. Heights within `tolerance` are equal. With
    `is_unconditional`, `winner` applies throughout its footprint, and otherwise only where they differ.
    """
    count, rows = len(loser.rows), np.concatenate([loser.rows, winner.rows])
    outcomes, smoothings = table = np.full((2, len(rows)), UNCHANGED)
    outcomes[:count] = _drop_or_shift(
        winner, loser, prior_shifts, tolerance, is_unconditional=is_unconditional
    )
    is_shifted, is_kept = np.isfinite(outcomes), outcomes != DROPPED
    shifts, is_changed = np.where(is_shifted, outcomes, 0), ~is_kept[:count]
    finest = loser.statistics if is_shifted.any() else winner.statistics
    if is_shifted.any():  # A uniform shift adds no relief, so only its variation counts.
        index = CellIndex.from_points(loser.rows, WIDE_RADIUS * finest.cell_size)
        total, squares, counts = index.sum_windows(shifts[:count], shifts[:count] ** 2, 1.0)
        is_changed |= squares / counts - (total / counts) ** 2 > loser.rows[:, NOISE] ** 2
    if not is_changed.any() or finest.has_lines:
        return table.T
    rows[:, Z] += shifts
    if is_unconditional or loser.statistics.is_sparser(winner.statistics):
        # The other points of a less accurate or sparser loser differ by their errors, which are not relief.
        is_kept[:count] = is_shifted[:count]
    # Both sides of a step at the edge of the change need the limit, and each needs its neighbourhood.
    side = max(WIDE_RADIUS * finest.cell_size, loser.statistics.cell_size)
    is_limited, is_support = (
        is_kept & Footprint.from_points(loser.rows[is_changed], side, buffer_width=n * side).contains(rows)
        for n in (1, 3)
    )
    smoothings[is_limited] = estimate_max_smoothing(rows[is_support], rows[is_limited], finest.cell_size)
    smoothings[np.isinf(smoothings)] = np.nan
    return table.T


def _drop_or_shift(
    winner: SurveyPoints,
    loser: SurveyPoints,
    prior_shifts: np.ndarray,
    tolerance: float,
    *,
    is_unconditional: bool,
) -> np.ndarray:
    """Return the outcome of each point of `loser` for `resolve_overlap`, which has the same parameters."""
    statistics, other, buffer_cells = winner.statistics, loser.statistics, OVERLAP_PARAMETERS.buffer_cells
    is_sparse, cell_size = statistics.is_sparser(other), statistics.get_footprint_cell_size(other.cell_size)

    def flag_near(points: np.ndarray, width: float, gap_radius: float = statistics.gap_radius) -> np.ndarray:
        footprint = Footprint.from_points(points, cell_size, buffer_width=width, gap_radius=gap_radius)
        return footprint.contains(loser.rows)

    if statistics.is_raster and other.is_raster and not statistics.is_background_of(other):
        radius = RASTER_CELL_RADIUS * np.hypot(statistics.along, statistics.across)
        return np.where(
            CellIndex.from_points(winner.rows, radius).has_neighbour(loser.rows, radius), DROPPED, UNCHANGED
        )
    # The buffer includes the footprint's irregular edge.
    edge_width = statistics.along / 2 if is_sparse else buffer_cells * statistics.cell_size
    if is_unconditional and not is_sparse:
        return np.where(flag_near(winner.rows, edge_width), DROPPED, UNCHANGED)
    comparison, is_changed = _detect_changes(winner, loser, tolerance, is_unconditional=is_unconditional)
    if not is_changed.any():
        return np.full(len(loser.rows), UNCHANGED)
    is_covered, changed_points = flag_near(winner.rows, edge_width), comparison.rows[is_changed]
    if not is_sparse:
        # A far sparser loser has few points to detect a change with, and contributes little near one.
        width = statistics.gap_radius if other.is_sparser(statistics) else buffer_cells * comparison.cell_size
        width = max(width, buffer_cells * other.along)
        return np.where(is_covered & flag_near(changed_points, width), DROPPED, UNCHANGED)
    if prior_shifts.any():
        # An earlier shift is an estimate and not relief. It is recomputed, so that errors do not accumulate.
        is_covered &= (prior_shifts == 0) | flag_near(changed_points, buffer_cells * statistics.across, 0.0)
        loser = SurveyPoints(loser.rows - np.outer(prior_shifts, (0, 0, 1, 0)), other)
        comparison, is_changed = _detect_changes(winner, loser, tolerance, is_unconditional=is_unconditional)
    shifts = np.zeros(len(is_covered))
    shifts[is_covered] = _interpolate_shifts(
        comparison, is_changed, statistics, loser.rows[is_covered], other.cell_size
    )
    shifts -= prior_shifts
    return np.where(is_covered & (is_unconditional | (np.abs(shifts) > tolerance)), shifts, UNCHANGED)


def _detect_changes(
    winner: SurveyPoints, loser: SurveyPoints, tolerance: float, *, is_unconditional: bool
) -> tuple[PointDifferences, np.ndarray]:
    """Return the differences, and flag those that count as change."""
    comparison = compute_differences(winner.rows, loser.rows, winner.statistics, loser.statistics, tolerance)
    # Many points confirm a difference from one sparse point, so it is a change and not their outlier.
    is_confirmed = (
        loser.statistics.along
        > precedence.PRECEDENCE_PARAMETERS.sparse_spacing_ratio * winner.statistics.across
    )
    min_count = 1 if is_confirmed else differences.DIFFERENCE_PARAMETERS.min_change_points
    scores = comparison.values / comparison.deviations
    return comparison, is_unconditional | flag_significant(
        comparison.rows, scores, comparison.cell_size, comparison.level_count, min_count
    )


def _interpolate_shifts(
    comparison: PointDifferences,
    is_changed: np.ndarray,
    statistics: SurveyStatistics,
    points: np.ndarray,
    spacing: float,
) -> np.ndarray:
    """Return the shift of each of `points`, or `DROPPED` if a sparse winner contradicts it even then."""
    samples = np.column_stack([comparison.rows[:, XY], comparison.values * is_changed, comparison.deviations])
    field = np.nan_to_num(interpolate_change(samples, np.concatenate([samples, points]), statistics.across))
    residuals, shifts = samples[:, Z] - field[: len(samples)], field[len(samples) :]
    cell_size = statistics.get_footprint_cell_size(spacing)
    buffer_width = OVERLAP_PARAMETERS.buffer_cells * comparison.cell_size
    if len(lost_detail := _find_lost_detail(comparison, is_changed, statistics)):
        # These points are shifted onto the winner's surface, since the fit would oscillate in gaps.
        width = max(buffer_width, statistics.across)
        lost = Footprint.from_points(
            lost_detail, cell_size, buffer_width=width, gap_radius=statistics.gap_radius
        )
        is_sample, is_point = lost.contains(samples), lost.contains(points)
        heights = np.column_stack([comparison.rows[:, [X, Y, FIRST_HEIGHT]], comparison.noise])
        queries = np.concatenate([heights[is_sample], points[is_point]])
        at_samples, at_points = np.split(
            interpolate_change(heights, queries, statistics.across), [is_sample.sum()]
        )
        residuals[is_sample] = heights[is_sample, Z] - at_samples
        # They keep their noise, since the winner's noisy points would otherwise be flagged as outliers.
        ground = fit_quadratics(points, points[is_point], FIT_RADIUS * spacing).heights
        flattened = at_points - np.where(np.isnan(ground), points[is_point, Z], ground)
        shifts[is_point] = np.where(np.isnan(flattened), shifts[is_point], flattened)
    scores = np.nan_to_num(residuals) / comparison.deviations
    is_narrow = flag_significant(
        samples, scores, comparison.cell_size, 1, differences.DIFFERENCE_PARAMETERS.min_change_points
    )
    narrow = Footprint.from_points(samples[is_narrow], cell_size, buffer_width=buffer_width)
    return np.where(narrow.contains(points), DROPPED, shifts)


def _find_lost_detail(
    comparison: PointDifferences, is_changed: np.ndarray, statistics: SurveyStatistics
) -> np.ndarray:
    """Return the positions where the winner's points show that the loser's fine relief no longer exists."""
    parameters, radius = OVERLAP_PARAMETERS, max(FIT_RADIUS * statistics.along, statistics.across)
    # An outlier of the loser corrupts the differences near it, and is not relief.
    max_variances = parameters.max_variance_ratio * (statistics.noise**2 + comparison.dense_noise**2)
    reliable = comparison.rows[comparison.deviations**2 < max_variances]
    rows = np.column_stack([comparison.rows[:, XY], comparison.dense_noise])[is_changed]
    centroids, _ = compute_centroids(rows, statistics.across / 2)
    difference_misfits, height_misfits = (
        fit_quadratics(reliable[:, columns].copy(), centroids, radius).misfits
        for columns in ([X, Y, Z], [X, Y, FIRST_HEIGHT])
    )
    allowance = parameters.noise_allowance * centroids[:, Z] ** 2
    is_rougher = difference_misfits > parameters.roughness_ratio * height_misfits + allowance
    votes, count = CellIndex.from_points(centroids, statistics.across).sum_windows(is_rougher, 1.0)
    return centroids.compress(
        is_rougher & (votes >= np.minimum(differences.DIFFERENCE_PARAMETERS.min_change_points, count)), axis=0
    )


def flag_prevailing_points(later: SurveyPoints, accurate: SurveyPoints, tolerance: float) -> np.ndarray:
    """Flag the points of `later` that apply although the earlier survey `accurate` outranks it.

    Either they differ from it by more than `accuracy_ratio` times their accuracy and the error of the
    comparison, or that accuracy was only measured and was really unresolved relief: their differences show
    less noise. Heights within `tolerance` are equal.
    """
    statistics, other, ratio = (
        later.statistics,
        accurate.statistics,
        precedence.PRECEDENCE_PARAMETERS.accuracy_ratio,
    )
    assert statistics.accuracy and other.accuracy
    comparison = compute_differences(later.rows, accurate.rows, statistics, other, tolerance)
    is_comparable, side = statistics.is_accuracy_comparable(other), max(comparison.cell_size, other.cell_size)
    accuracy = statistics.accuracy if is_comparable else np.minimum(statistics.accuracy, comparison.noise)
    limits = ratio * np.maximum(accuracy, comparison.deviations)
    above, below, count = CellIndex.from_points(comparison.rows, side).sum_windows(
        comparison.values > limits, comparison.values < -limits, 1.0
    )
    is_prevailing = 2 * np.maximum(above, below) > count
    if not is_comparable:
        is_prevailing |= accuracy < ratio * other.accuracy
    footprint = Footprint.from_points(
        comparison.rows[is_prevailing],
        max(statistics.cell_size, other.get_footprint_cell_size(statistics.cell_size)),
        buffer_width=OVERLAP_PARAMETERS.buffer_cells * side,
        gap_radius=max(statistics.gap_radius, other.gap_radius),
    )
    return footprint.contains(later.rows)
