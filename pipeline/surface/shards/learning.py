"""Build the samples of shards, and add or remove them by updating the shards' Cholesky factors.

Samples are chosen so that the corrected surface approximates a refit. Rows are (x, y, z, weight), with
lengths in shard spacings. Fillers are synthetic samples in the gaps between new points. Anchors are samples
with a target of zero around new points, which stop a correction from spreading.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lssvm.exact import ExactModel
from lssvm.gram import Kernel
from pipeline.change.kernels.change_field import (
    CHANGE_FIELD_PARAMETERS,
    LENGTH_SCALE,
    MAX_STIFFNESS,
    PATCH_HALO,
    fit_thin_plates,
)
from pipeline.change.kernels.differences import FIT_RADIUS
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.columns import WEIGHT, XY, X, Y, Z
from pipeline.spatial.local_statistics import LocalStatistics, fit_quadratics
from pipeline.spatial.tiling import TilePosition
from pipeline.surface.shards.shard_grid import (
    ALPHA,
    BIAS,
    PACK_SIDE,
    PACKS,
    SAMPLE_WEIGHT,
    SAMPLE_X,
    SAMPLE_Y,
    SHARD,
    SHARD_SIDE,
    TARGET,
    Pack,
)
from terrafit_support.jit import fast_kernel

# Anchors lie up to this many spacings from a change, which is where a correction has faded out.
ANCHOR_RADIUS = 3

SurfaceFunction = Callable[[np.ndarray], np.ndarray]

KERNEL = Kernel("matern32", LENGTH_SCALE)
# The candidate values of C, from heavy smoothing to none, and the minimum samples to cross-validate them.
CANDIDATE_STIFFNESSES, MIN_WINDOW_SAMPLES = (1e2, 1e3, 1e4, 1e5, 1e6, MAX_STIFFNESS), 20
# A shard's state grows with the square of its samples. Past this, refitting the tile is cheaper.
MAX_SHARD_SAMPLES = 512


class SampleParameters(NamedTuple):
    """The heuristics for fillers, and for the cases in which shards are unreliable."""

    # The distance between fillers, in shard spacings.
    filler_spacing: float = 2.0
    # Fillers are placed only this far from every point.
    min_filler_clearance: float = 1.5
    # A filler is unreliable if it is farther from every point and its neighbours lie to one side, as happens
    # between survey lines.
    max_filler_clearance: float = 3.0
    # They lie to one side if the mean of the unit vectors to them is longer than this.
    max_filler_resultant: float = 0.9
    # A change has a break of slope where its residual from a local quadratic exceeds this multiple of the
    # noise. A shard is equally smooth in all directions, so it would round the break, and a tile does not.
    min_break_deviations: float = 2.0


SAMPLE_PARAMETERS = SampleParameters()


def _create_anchors(unchanged: np.ndarray, samples: np.ndarray, is_moved: np.ndarray) -> np.ndarray:
    """Return rows of (x, y, 0, 1) at the centres of the unit cells that need an anchor.

    Such a cell contains one of the `unchanged` points and none of the `samples`, and is within
    `ANCHOR_RADIUS` cells of a sample where `is_moved`.
    """
    xy = np.vstack([samples[:, XY], unchanged[:, XY]])
    index = CellIndex.from_points(xy, 1.0, edge_shift=0)
    # A cell lists its points in input order, so its first point is a sample if it contains any.
    firsts = index.order[index.starts[:-1]]
    (moved_counts,) = index.sum_windows(np.pad(is_moved, (0, len(unchanged))), radius=ANCHOR_RADIUS)
    centres = np.floor(xy[firsts[(firsts >= len(samples)) & (moved_counts[firsts] > 0)]]) + 0.5
    return np.column_stack([centres, np.zeros(len(centres)), np.ones(len(centres))])


class PendingChanges(NamedTuple):
    """The active points in an area, and how they differ from those that the tiles were fitted to."""

    rows: np.ndarray
    is_new: np.ndarray  # The tiles do not include the point.
    is_shifted: np.ndarray  # The tiles include the point at another height.
    replaced: np.ndarray  # Superseded points that the tiles still include.


def build_shard_samples(
    pending: PendingChanges, cell_size: float, noise: float, surface: SurfaceFunction
) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples for `pending`, and the (m, 2) locations where they are unreliable.

    Samples are rows of (x, y, target, weight) at distinct locations. They are unreliable in gaps too wide for
    shards to span, and where the change has a break of slope. A square of side `cell_size` contains about
    four of the points that `surface` was fitted to. `noise` is the standard deviation of the heights.
    """
    rows, is_new, is_shifted, replaced = pending
    if not (is_new.any() or is_shifted.any() or len(replaced)):
        return np.empty((0, 4)), np.empty((0, 2))
    cleared = CellIndex.from_points(replaced, cell_size, edge_shift=0)
    shifts = _sample_shifts(rows[is_shifted & ~is_new], surface)
    sums = CellIndex.from_points(rows, cell_size).sum_windows(
        rows[:, WEIGHT] * is_new, rows[:, WEIGHT], is_shifted & ~is_new
    )
    new_weight, total_weight, shifted_count = sums[:, is_new]
    new_points = rows[is_new]
    is_cleared = cleared.find_cells(new_points[:, X], new_points[:, Y]) >= 0
    new_points[:, Z] -= surface(new_points)
    breaks = _find_slope_breaks(new_points[is_cleared], noise)
    # Where old points remain active, the residual is scaled by the new points' fraction of the weight. Where
    # old points were shifted, they already represent the change.
    new_points[:, Z] *= np.where(is_cleared, 1, new_weight / total_weight)
    new_points, is_cleared = (
        values[is_cleared | (shifted_count == 0)] for values in (new_points, is_cleared)
    )
    if not (len(replaced) or len(shifts)):
        return _merge_duplicates(new_points), np.empty((0, 2))
    fillers, is_unreliable = _create_fillers(np.vstack([replaced, rows[is_shifted]]), cell_size, rows)
    fillers[:, Z] -= surface(fillers)
    samples = np.vstack([new_points, fillers, shifts])
    is_moved = np.pad(is_cleared, (0, len(fillers) + len(shifts)), constant_values=True)
    anchors = _create_anchors(rows[~is_new & ~is_shifted], samples, is_moved)
    return _merge_duplicates(np.vstack([samples, anchors])), np.vstack([fillers[is_unreliable, XY], breaks])


def _find_slope_breaks(changes: np.ndarray, noise: float) -> np.ndarray:
    """Return the (x, y) at which the (n, 3) `changes`, whose deviation is `noise`, have a break of slope."""
    means, _ = compute_centroids(changes, FIT_RADIUS / 2)
    misfits = fit_quadratics(changes, means, FIT_RADIUS).misfits
    total, count = CellIndex.from_points(means, FIT_RADIUS).sum_windows(np.nan_to_num(misfits), 1.0)
    return means[total > count * (SAMPLE_PARAMETERS.min_break_deviations * noise) ** 2, XY]


def _sample_shifts(points: np.ndarray, surface: SurfaceFunction) -> np.ndarray:
    """Return samples of the residuals of shifted `points` from `surface`, about one filler spacing apart.

    Their locations do not depend on the shift, so a further shift changes only the shards' targets.
    """
    means, counts = compute_centroids(
        np.column_stack([points[:, XY], points[:, Z] - surface(points), points[:, WEIGHT]]),
        SAMPLE_PARAMETERS.filler_spacing,
    )
    means[:, WEIGHT] *= counts
    return means


def _subdivide_cells(points: np.ndarray, cell_size: float) -> np.ndarray:
    """Return a grid of locations, at most one filler spacing apart, in each cell that contains `points`."""
    count = int(np.ceil(cell_size / SAMPLE_PARAMETERS.filler_spacing - 1e-9))
    index = CellIndex.from_points(points, cell_size, edge_shift=0)
    corners = np.floor(index.points[index.starts[:-1], None, XY] / cell_size)
    offsets = (np.indices((count, count)).reshape(2, -1).T + 0.5) / count
    return np.reshape((corners + offsets) * cell_size, (-1, 2))


def _create_fillers(changed: np.ndarray, cell_size: float, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return fillers between `rows` in the cells of the `changed` points, and a mask of the unreliable ones.

    Their heights come from local thin-plate splines. Without them the old surface would remain between sparse
    new points.
    """
    if not (len(changed) and len(rows)):
        return np.empty((0, 4)), np.zeros(0, bool)
    xy, index = _subdivide_cells(changed, cell_size), CellIndex.from_points(rows, cell_size)
    xy = xy[~index.has_neighbour(xy, SAMPLE_PARAMETERS.min_filler_clearance)]
    statistics = LocalStatistics.from_neighbours(
        index.find_neighbours(xy, CHANGE_FIELD_PARAMETERS.neighbour_count)
    )
    neighbours, clearances = statistics.neighbours, statistics.distances[:, 0]
    neighbour_count, offsets = neighbours.shape[1], neighbours[..., XY] - xy[:, None]
    heights = fit_thin_plates(
        offsets, np.eye(neighbour_count), neighbours[..., Z], np.eye(neighbour_count), np.zeros((1, 2))
    )
    resultant_length = np.linalg.norm(
        (offsets / np.linalg.norm(offsets, axis=2, keepdims=True)).mean(axis=1), axis=1
    )
    is_unreliable = (clearances > SAMPLE_PARAMETERS.max_filler_clearance) & (
        resultant_length > SAMPLE_PARAMETERS.max_filler_resultant
    )
    return np.column_stack([xy, heights, np.ones(len(xy))]), is_unreliable


def _merge_duplicates(samples: np.ndarray) -> np.ndarray:
    """Merge `samples` at the same location into their weighted mean."""
    xy, group = np.unique(samples[:, X] + 1j * samples[:, Y], return_inverse=True)
    weights = np.bincount(group, samples[:, WEIGHT])
    return np.column_stack(
        [xy.real, xy.imag, np.bincount(group, samples[:, WEIGHT] * samples[:, Z]) / weights, weights]
    )


class ShardOverflowError(Exception):
    """A shard would exceed its maximum number of samples."""


def update_pack(
    pack: Pack, position: TilePosition, samples: np.ndarray, dirty_box: Box, stiffness: float
) -> Pack:
    """Return `pack`, at `position`, with its shards near `dirty_box` fitted to `samples`.

    `samples` has rows of (x, y, target, weight) at distinct locations, and `stiffness` is the LS-SVM's C.
    Each shard removes its obsolete samples and adds the new ones, without refactorising if its factor is
    cached. If no shard changes, `pack` itself is returned.
    """
    west, south, _, _ = PACKS.get_box(position)
    samples = PACKS.get_halo_box(position).select(samples)
    if not (len(samples) or len(pack.samples)):
        return pack
    corners = np.indices((PACK_SIDE, PACK_SIDE))[::-1].reshape(2, -1) * SHARD_SIDE + np.array(
        [[west], [south]]
    )
    halo_boxes = np.vstack([corners - PATCH_HALO, corners + SHARD_SIDE + PATCH_HALO]).T
    shards, factors, is_changed = pack.split_by_shard(), dict(pack.factors), False
    x, y = samples[:, XY].T.copy()
    in_columns, in_rows = (
        (values >= edges[:, None] - PATCH_HALO) & (values < edges[:, None] + SHARD_SIDE + PATCH_HALO)
        for values, edges in ((x, corners[X, :PACK_SIDE]), (y, corners[Y, ::PACK_SIDE]))
    )
    masks = (in_rows[:, None] & in_columns).reshape(PACK_SIDE**2, -1)
    is_occupied = masks.any(axis=1) | [len(stored) > 0 for stored in shards]
    for shard_index in np.flatnonzero(is_occupied & dirty_box.intersects(halo_boxes)).tolist():
        model = _update_shard(
            shards[shard_index],
            factors.get(shard_index),
            samples.compress(masks[shard_index], axis=0),
            stiffness,
        )
        if model is not None:
            shards[shard_index], factors[shard_index], is_changed = (
                _export_samples(model, shard_index),
                model.factor,
                True,
            )
    return Pack(np.concatenate(shards), factors) if is_changed else pack


def _update_shard(
    stored: np.ndarray, factor: np.ndarray | None, samples: np.ndarray, stiffness: float
) -> ExactModel | None:
    """Return a shard's model of `samples`, or None if they equal its `stored` samples."""
    if len(samples) > MAX_SHARD_SAMPLES:
        raise ShardOverflowError
    matches, targets, is_unchanged = _match_samples(stored, samples)
    if is_unchanged:
        return None
    if factor is None or matches.max(initial=-1) < 0:
        model = ExactModel.empty(KERNEL, stiffness, 2)
    else:
        # The factor does not depend on the targets, so they can follow a change in the lattice.
        state = {
            "points": stored[:, SAMPLE_X : SAMPLE_Y + 1],
            "targets": targets[:, None],
            "weights": stored[:, SAMPLE_WEIGHT],
        }
        model = ExactModel.restore(KERNEL, stiffness, state | {"factor": factor}).remove_at(
            np.flatnonzero(matches < 0)
        )
        samples = np.delete(samples, matches[matches >= 0], axis=0)
    return model.add(samples[:, XY], samples[:, Z, None], samples[:, WEIGHT]) if len(samples) else model


def _export_samples(model: ExactModel, shard_index: int) -> np.ndarray:
    samples = np.empty((len(model), 7))
    if len(model):
        samples[:, SHARD], samples[:, SAMPLE_X : SAMPLE_Y + 1], samples[:, SAMPLE_WEIGHT] = (
            shard_index,
            model.points,
            model.weights,
        )
        (alpha,), (bias,) = model.coefficients()
        samples[:, TARGET], samples[:, ALPHA], samples[:, BIAS] = model.targets[:, 0], alpha, bias
    return samples


def cross_validate_stiffness(windows: list[np.ndarray]) -> float | None:
    """Return the C with the lowest leave-one-out error, or None if no window has a usable size.

    Each of `windows` covers about one shard, and has rows of (x, y, target, weight).
    """
    windows = [rows for rows in windows if MIN_WINDOW_SAMPLES <= len(rows) <= MAX_SHARD_SAMPLES]

    def compute_error(stiffness: float) -> float:
        models = (
            ExactModel.empty(KERNEL, stiffness, 2).add(rows[:, XY], rows[:, Z, None], rows[:, WEIGHT])
            for rows in windows
        )
        return sum(np.log(np.mean(model.leave_one_out() ** 2) + 1e-30) for model in models)

    return min(CANDIDATE_STIFFNESSES, key=compute_error) if windows else None


@fast_kernel
def _match_samples(stored: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the index in `samples` with the location and weight of each `stored` sample, or -1.

    Also return the target at that index, or 0, and whether the two sets of samples are equal.
    """
    matches, targets, equal_count = np.full(len(stored), -1), np.zeros(len(stored)), 0
    for i in range(len(stored)):
        for j in range(len(samples)):
            if (
                stored[i, SAMPLE_X] == samples[j, X]
                and stored[i, SAMPLE_Y] == samples[j, Y]
                and stored[i, SAMPLE_WEIGHT] == samples[j, WEIGHT]
            ):
                matches[i], targets[i] = j, samples[j, Z]
                equal_count += abs(targets[i] - stored[i, TARGET]) < 1e-9
                break
    return matches, targets, equal_count == len(stored) == len(samples)
