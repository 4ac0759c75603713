"""The source survey at each position, and the uncertainty of change between survey lines."""

from collections.abc import Iterator
from functools import partial
from itertools import compress
from operator import attrgetter

import numpy as np

from pipeline.change.active_points import ActivePoints, compute_survey_statistics
from pipeline.change.kernels.change_field import compute_interpolation_deviations
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.columns import XY
from pipeline.spatial.footprint import Footprint
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid
from pipeline.store.files import Files
from pipeline.store.lattice_units import box_to_lattice_units
from pipeline.store.manifest import Manifest
from pipeline.store.survey import Survey


def find_source_surveys(files: Files, manifest: Manifest, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the index, by date, of the survey of `manifest` that determines the surface at each position.

    `x` and `y` have shape (n,), and are finite and in map units. The source is the latest survey whose
    footprint contains the position, unless it is outranked there. Outside all footprints it is the nearest
    survey.
    """
    surveys, survey_indices = manifest.sort_surveys_by_date(), np.zeros(len(x), np.int64)
    if len(surveys) == 1:
        return survey_indices
    assert manifest.frame is not None
    index_by_id = {survey.id: index for index, survey in enumerate(surveys)}
    extents = np.array([box_to_lattice_units(manifest.frame, Box(*survey.extent)) for survey in surveys])
    max_gap_radius = max(
        member.statistics.gap_radius for member in ActivePoints.from_manifest(files, manifest).members
    )
    for rows, xy in _group_by_block(manifest, x, y):
        active_points = ActivePoints.from_manifest(
            files, manifest, Box.from_points(xy).buffer(2 * max_gap_radius)
        )
        block_sources = np.array([*(index_by_id[member.id] for member in active_points.members), -1])[
            _attribute_positions(active_points, xy)
        ]
        block_sources[block_sources < 0] = _find_nearest_boxes(xy[block_sources < 0], extents)
        survey_indices[rows] = block_sources
    return survey_indices


def compute_change_deviations(files: Files, manifest: Manifest, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the standard deviation of the change that a sparse survey of `manifest` interpolates.

    `x` and `y` have shape (n,), in map units. The result is in height units, and 0 where nothing was shifted.
    """
    deviations = np.zeros(len(x))
    for rows, xy in _group_by_block(manifest, x, y) if len(manifest.surveys) > 1 else ():
        box = Box.from_points(xy).buffer(1.0)
        active_points = ActivePoints.from_manifest(files, manifest, box)
        statistics = sorted((member.statistics for member in active_points.members), key=attrgetter("across"))
        # Groups of earlier surveys are compared at spacings that are rounded to powers of √2.
        if len(statistics) < 2 or not statistics[-1].is_sparser(
            statistics[0]._replace(across=statistics[0].across / 2**0.5)
        ):
            continue
        for block in active_points.split_box(box):
            resolved = active_points.resolve(block.buffer(statistics[0].gap_radius))
            indices = np.flatnonzero(block.contains(xy))
            for winners, _, shifted, winner, _ in resolved.decisions:
                if len(shifted):
                    loser = active_points.members[resolved.survey_indices[shifted[0]]].statistics
                    shifts = np.column_stack([resolved.rows[shifted, XY], resolved.shifts[shifted]])
                    values = compute_interpolation_deviations(
                        xy[indices], shifts, resolved.rows[winners], winner.across, loser.across
                    )
                    # A later shift replaces an earlier one.
                    deviations[rows[indices[np.isfinite(values)]]] = values[np.isfinite(values)]
    return deviations


def find_more_accurate_survey(files: Files, manifest: Manifest, survey: Survey) -> Survey | None:
    """Return a survey of a fitted `manifest` that overlaps `survey` and outranks it by accuracy alone."""
    if (frame := manifest.frame) is None or survey.is_contours:
        return None
    statistics = compute_survey_statistics(files, frame, survey)
    extents = np.array([other.extent for other in manifest.surveys])
    for other in compress(manifest.surveys, Box(*survey.extent).intersects(extents)):
        rival = compute_survey_statistics(files, frame, other)
        is_more_accurate = rival.outranks(statistics) and statistics.is_accuracy_comparable(rival)
        if other.priority == survey.priority and is_more_accurate and not statistics.is_background_of(rival):
            return other
    return None


def _group_by_block(
    manifest: Manifest, x: np.ndarray, y: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices into `x` and `y` of each block's positions, and their xy in lattice units."""
    assert manifest.frame is not None
    xy = (np.column_stack([x, y]) - manifest.frame.origin) / manifest.frame.spacing
    for _, rows in TileGrid(BLOCK_SIDE, origin=Box.from_points(xy)[:2]).group_points(*xy.T):
        yield rows, xy[rows]


def _attribute_positions(active_points: ActivePoints, xy: np.ndarray) -> np.ndarray:
    """Return the index of the source member at each row of `xy`, or -1 if none has points nearby."""
    sources, box, thinned_points = np.full(len(xy), -1), Box.from_points(xy), []
    for index, member in enumerate(active_points.members):
        statistics, halo_box = member.statistics, box.buffer(2 * member.statistics.gap_radius)
        rows, cell_size = (
            member.extent.buffer(statistics.cell_size).find_points(*xy.T),
            statistics.get_footprint_cell_size(1.0),
        )
        batches = (
            compute_centroids(batch, cell_size)[0][:, XY]
            for batch in active_points.read_member(member, halo_box)
        )
        thinned_points.append(points := np.concatenate([np.empty((0, 2)), *batches]))
        make_footprint = partial(Footprint.from_points, cell_size=cell_size, gap_radius=statistics.gap_radius)
        is_covered = make_footprint(points).contains(xy[rows])
        outranking = np.array(
            [*(other.statistics.outranks(statistics) for other in active_points.members[:index]), False]
        )
        if (is_outranked := is_covered & outranking[sources[rows]]).any():
            batches = (
                block.select(resolved.rows[resolved.is_prevailing & (resolved.survey_indices == index)])
                for block in active_points.split_box(halo_box)
                for resolved in [active_points.resolve(block)]
            )
            prevailing = make_footprint(np.concatenate([np.empty((0, 4)), *batches]))
            is_covered &= ~is_outranked | prevailing.contains(xy[rows])
        sources[rows[is_covered]] = index
    if (sources < 0).any() and any(len(points) for points in thinned_points):
        nearest = CellIndex.from_points(np.concatenate(thinned_points)).find_nearest(xy[sources < 0])[1][:, 0]
        sources[sources < 0] = np.repeat(np.arange(len(thinned_points)), list(map(len, thinned_points)))[
            nearest
        ]
    return sources


def _find_nearest_boxes(xy: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the index of the nearest of `boxes` to each row of `xy`. The first wins a tie."""
    nearest, min_distances = np.zeros(len(xy), np.int64), np.full(len(xy), np.inf)
    for index, box in enumerate(boxes):
        distances = np.hypot(*np.maximum(np.maximum(box[:2] - xy, xy - box[2:]), 0).T)
        nearest[distances < min_distances], min_distances = index, np.minimum(min_distances, distances)
    return nearest
