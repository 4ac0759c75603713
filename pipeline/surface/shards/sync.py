"""Synchronize the shards with the active surveys.

A shard's samples are a function of the surveys and the tiles. After a job changes either, the nearby shards
add and remove the samples that differ.
"""

from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.change.active_points import ActivePoints
from pipeline.change.kernels.change_field import LENGTH_SCALE, PATCH_HALO
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import WEIGHT, XY, X, Y, Z
from pipeline.spatial.tiling import TilePosition
from pipeline.store.files import Files
from pipeline.store.fit_record import BufferedSurvey, FitParameters, FitRecord
from pipeline.store.lattice_units import box_to_lattice_units
from pipeline.store.manifest import Manifest
from pipeline.store.points import read_sample
from pipeline.store.survey import Survey
from pipeline.surface.lattice.kernels.tiling import (
    TileIndex,
    find_level_tiles,
    get_blend_width,
)
from pipeline.surface.lattice.term import Lattice, get_tile_grid
from pipeline.surface.outliers.search import OutlierCriteria, flag_outliers
from pipeline.surface.shards import learning, shard_grid
from pipeline.surface.shards.learning import ANCHOR_RADIUS, PendingChanges, build_shard_samples
from pipeline.surface.shards.stored_packs import format_pack_name, get_shard_spacing, read_pack, write_pack

PACKS_PER_TASK_SIDE = 4  # About one second of work if all their shards are full.
PACKS_PER_TASK = PACKS_PER_TASK_SIDE**2
CROSS_VALIDATION_SHARDS = 8  # Enough to distinguish stiffnesses a factor of ten apart.
# The halo of points read around an area, in sample cells, for its fillers and outlier tests. A heuristic.
HALO_CELLS = 6
# The radius within which a change to one point affects the samples, in shard spacings.
INFLUENCE_RADIUS = ANCHOR_RADIUS + 1 + PATCH_HALO


class ShardSyncParameters(NamedTuple):
    """The heuristics for the shards' smoothing, and for the points that they can fit."""

    # Less smoothing than this would lose precision.
    min_smoothing: float = 1e-4
    # More smoothing than this would let a correction spread past its anchors.
    max_smoothing: float = 0.25
    # A new point this many sample cells from every other survey needs a refit.
    isolation_radius: int = 4


SHARD_SYNC_PARAMETERS = ShardSyncParameters()


class SyncRequest(NamedTuple):
    """The packs of one scale to synchronize. Nothing changed outside `dirty_box`, in lattice units."""

    scale: int
    positions: Collection[TilePosition]
    dirty_box: Box
    new_survey_id: str | None = None  # A survey being added, for which shards may be unsuitable.


class SyncResult(NamedTuple):
    """The updated fit, and the areas where shards are unsuitable."""

    fit: FitRecord
    refit_boxes: list[Box]  # In lattice units. The shards there are unchanged, and tiles must be refitted.


def sync_shards(engine: Engine, files: Files, manifest: Manifest, request: SyncRequest) -> SyncResult:
    """Update the packs in `request` to match the surveys and tiles of `manifest`, in `files`."""
    frame, fit = manifest.lattice
    positions, groups = sorted(request.positions), defaultdict(list)
    for position in positions:
        is_small = len(positions) <= PACKS_PER_TASK and request.dirty_box.longer_side < frame.tile_size
        groups[is_small or (position[0] // PACKS_PER_TASK_SIDE, position[1] // PACKS_PER_TASK_SIDE)].append(
            position
        )
    lattice = Lattice(files, *manifest.lattice)
    tasks = [_create_task(files, manifest, request._replace(positions=group)) for group in groups.values()]
    packs, refit_boxes = dict(fit.packs), []
    for changes, boxes in engine.map("shards", _sync_packs, tasks, lattice):
        packs |= changes
        refit_boxes += boxes
    return SyncResult(fit.replace(packs={name: key for name, key in packs.items() if key}), refit_boxes)


def rebuild_samples(files: Files, manifest: Manifest, scale: int, position: TilePosition) -> np.ndarray:
    """Recompute the samples of the pack at `scale` and `position` as they were in `manifest`."""
    lattice = Lattice(files, *manifest.lattice)
    request, area, active_points = _create_task(
        files, manifest, SyncRequest(scale, [position], UNBOUNDED_BOX)
    )
    (samples, _), stiffness = (
        _compute_samples(request, area, active_points, lattice),
        lattice.fit.stiffness[scale],
    )
    return learning.update_pack(shard_grid.Pack.empty(), position, samples, UNBOUNDED_BOX, stiffness).samples


def _create_task(
    files: Files, manifest: Manifest, request: SyncRequest
) -> tuple[SyncRequest, Box, ActivePoints]:
    """Return `request`, the box in lattice units whose points affect it, and those points."""
    frame, _ = manifest.lattice
    unit = get_shard_spacing(frame, request.scale)
    area = Box.union(np.array([shard_grid.PACKS.get_box(position) for position in request.positions]))
    area = area.intersection(request.dirty_box.scale(1 / unit).buffer(shard_grid.SHARD_SIDE + PATCH_HALO))
    area = area.buffer(INFLUENCE_RADIUS).scale(unit).buffer(get_sample_cell_size(frame))
    return (
        request,
        area,
        ActivePoints.from_manifest(files, manifest, area.buffer(HALO_CELLS * get_sample_cell_size(frame))),
    )


def get_sample_cell_size(frame: FitParameters) -> float:
    """Return the side, in the lattice units of `frame`, of a square with about four fitted points."""
    return 2 * get_shard_spacing(frame, 0)


def _compute_samples(
    request: SyncRequest, area: Box, active_points: ActivePoints, lattice: Lattice
) -> tuple[np.ndarray, list[Box]]:
    """Return the rows of (x, y, target, weight), in shard spacings, for the shards in `area`.

    Also return the boxes, in lattice units, where shards cannot represent the new survey.
    """
    frame, unit, cell_size = (
        lattice.frame,
        get_shard_spacing(lattice.frame, request.scale),
        get_sample_cell_size(lattice.frame),
    )
    halo_box = area.buffer(HALO_CELLS * cell_size)
    resolved = active_points.resolve(halo_box)
    rows, is_new, is_shifted, is_stale = resolved.rows, *np.zeros((3, len(resolved.rows)), bool)
    starts, refit_boxes = (
        np.searchsorted(resolved.survey_indices, np.arange(len(active_points.members) + 1)),
        [],
    )
    states = [lattice.fit.buffered.get(member.id) for member in active_points.members]
    buffered_states = {
        survey_index: state
        for survey_index, state in enumerate(states)
        if state and state.scale == request.scale
    }
    for survey_index, state in buffered_states.items():
        survey_rows = np.s_[starts[survey_index] : starts[survey_index + 1]]
        is_new[survey_rows] = _flag_unfolded_points(rows[survey_rows], state, frame)
        if active_points.members[survey_index].id == request.new_survey_id:
            # Shards only correct an existing surface, so they cannot fit points where no other survey has
            # any.
            points, others = (
                area.select(rows[survey_rows][is_new[survey_rows]]),
                np.delete(rows, survey_rows, axis=0),
            )
            if len(
                isolated := _find_isolated_points(
                    points, others, SHARD_SYNC_PARAMETERS.isolation_radius * cell_size
                )
            ):
                refit_boxes.append(Box.from_points(isolated))
    for decision in resolved.decisions:
        for survey_index in buffered_states.keys() & set(
            np.unique(resolved.survey_indices[decision.winners]).tolist()
        ):
            for mask, superseded in ((is_stale, decision.dropped), (is_shifted, decision.shifted)):
                mask[superseded] |= _flag_unfolded_points(
                    rows[superseded], buffered_states[survey_index], frame
                )

    def evaluate_lattice(xy: np.ndarray) -> np.ndarray:
        return lattice.evaluate_detrended(xy[:, X] * unit, xy[:, Y] * unit)

    # Samples exist only near pending changes, which may be a small part of `area`.
    pending_box = Box.from_points(rows.compress(is_new | is_shifted | is_stale, axis=0))
    pending_box = pending_box.buffer((ANCHOR_RADIUS + 1) * unit + HALO_CELLS * cell_size)
    nearby_indices = halo_box.intersection(pending_box).find_points(rows[:, X], rows[:, Y])
    nearby_indices = nearby_indices[resolved.is_kept[nearby_indices]]
    active_rows, stale = (
        points / (unit, unit, 1, 1)
        for points in (rows[nearby_indices], area.select(rows[is_stale & ~is_new]))
    )
    is_inlier = ~flag_outliers(
        active_rows, 1.0, OutlierCriteria.from_fit_parameters(frame, unit * frame.spacing)
    )
    # Shards cannot smooth as much as a very smooth lattice, so the weights are reduced instead.
    active_rows[:, WEIGHT] *= min(SHARD_SYNC_PARAMETERS.max_smoothing / _get_normalized_smoothing(frame), 1.0)
    pending = PendingChanges(
        active_rows[is_inlier],
        is_new[nearby_indices[is_inlier]],
        is_shifted[nearby_indices[is_inlier]],
        stale,
    )
    noise = max([frame.noise, *(active_points.members[index].statistics.noise for index in buffered_states)])
    samples, gaps = build_shard_samples(pending, cell_size / unit, noise, evaluate_lattice)
    if request.new_survey_id and len(gaps := area.intersection(request.dirty_box).select(gaps * unit)):
        refit_boxes.append(Box.from_points(gaps))
    return samples, refit_boxes


def _find_isolated_points(points: np.ndarray, others: np.ndarray, radius: float) -> np.ndarray:
    """Return the `points` that have none of `others` within `radius`."""
    index = CellIndex.from_points(Box.from_points(points).buffer(radius).select(others), radius)
    return points.compress(~index.has_neighbour(points, radius), axis=0)


def _sync_packs(
    task: tuple[SyncRequest, Box, ActivePoints], lattice: Lattice
) -> tuple[dict[str, str], list[Box]]:
    """Return the new key of each changed pack, which is "" if it is now empty, and the boxes to refit."""
    (request, area, active_points), files = task, lattice.files
    unit = get_shard_spacing(lattice.frame, request.scale)
    samples, refit_boxes = _compute_samples(request, area, active_points, lattice)
    if refit_boxes:
        return {}, [area.intersection(request.dirty_box)]
    changes = {}
    # Writing a pack takes as long as updating the next one, so the two overlap.
    with ThreadPoolExecutor(PACKS_PER_TASK_SIDE) as writers:
        for position in request.positions:
            name, dirty_box = format_pack_name(request.scale, position), request.dirty_box.scale(1 / unit)
            before = read_pack(files, lattice.fit.packs.get(name))
            try:
                after = learning.update_pack(
                    before, position, samples, dirty_box, lattice.fit.stiffness[request.scale]
                )
            except learning.ShardOverflowError:
                refit_boxes.append(shard_grid.PACKS.get_halo_box(position).scale(unit).intersection(area))
                continue
            if after is not before:
                changes[name] = writers.submit(write_pack, files, after)
    return {name: future.result() for name, future in changes.items()}, refit_boxes


def _flag_unfolded_points(rows: np.ndarray, buffered: BufferedSurvey, frame: FitParameters) -> np.ndarray:
    """Return a mask of the `rows` at which a contributing tile was fitted without the `buffered` survey."""
    if not buffered.folded_tiles:
        return np.ones(len(rows), bool)
    tiling, is_unfolded = get_tile_grid(frame), np.zeros(len(rows), bool)
    for tile, indices in replace(tiling, halo=get_blend_width(tiling) + 2).group_points_with_halo(
        rows[:, X], rows[:, Y]
    ):
        is_unfolded[indices] |= tile not in buffered.folded_tiles
    return is_unfolded


def _get_normalized_smoothing(frame: FitParameters) -> float:
    """Return the smoothing of `frame`, rescaled to a lattice with one node per point."""
    return max(frame.smoothing / get_shard_spacing(frame, 0) ** 2, SHARD_SYNC_PARAMETERS.min_smoothing)


def select_stiffness(files: Files, manifest: Manifest, survey: Survey, scale: int) -> float:
    """Return the LS-SVM's C for shards at `scale` that fit `survey`.

    At scale 0 they pass the same wavelengths as the lattice of `manifest`: the Matérn-3/2 spectrum decays as
    6πa³/k⁵, and the lattice cuts off at k = smoothing^-1/4. For a denser survey, C is selected by
    leave-one-out cross-validation.
    """
    frame, _ = manifest.lattice
    smoothing = min(_get_normalized_smoothing(frame), SHARD_SYNC_PARAMETERS.max_smoothing)
    default_stiffness = smoothing**-1.25 / (6 * np.pi * (np.sqrt(3) / LENGTH_SCALE) ** 3)
    unit, windows = get_shard_spacing(frame, scale), []
    for x, y in read_sample(files, survey)[:CROSS_VALIDATION_SHARDS, XY] if scale < 0 else ():
        box = box_to_lattice_units(frame, Box(x, y, x, y)).buffer(
            (shard_grid.SHARD_SIDE / 2 + PATCH_HALO) * unit
        )
        rows = np.concatenate(
            list(ActivePoints.from_manifest(files, manifest.replace(surveys=[survey]), box).read_batches(box))
        )
        rows[:, Z] -= Lattice(files, *manifest.lattice).evaluate_detrended(*rows[:, XY].T.copy())
        windows.append(rows / (unit, unit, 1, 1))
    return learning.cross_validate_stiffness(windows) or default_stiffness


def find_contributing_tiles(frame: FitParameters, box: Box) -> set[TileIndex]:
    """Return the finest tiles of `frame` that contribute to the surface in `box`, in lattice units."""
    tiling = get_tile_grid(frame)
    return set(find_level_tiles(tiling, 0, box.buffer(get_blend_width(tiling) + 2)))
