"""The tasks that fit one tile: assemble its blocks, then reduce and solve them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import WEIGHT, XY, XYZ, Z
from pipeline.spatial.point_arrays import coalesce_batches, transform_to_lattice
from pipeline.spatial.sampling import hash_positions
from pipeline.spatial.tiling import Window
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters
from pipeline.store.lattice_units import box_to_map_units, evaluate_trend
from pipeline.surface.constraints.shapes import ShapeConstraints
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.basis import evaluate_basis
from pipeline.surface.lattice.kernels.bounds import Bounds, compute_break_bounds, flag_gap_nodes
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.reducer import (
    constrain_boundary,
    constrain_open_gaps,
    flag_occupied_nodes,
    needs_double_precision,
    solve_block,
)
from pipeline.surface.lattice.kernels.regularization import Regularization, solve_regularized
from pipeline.surface.lattice.kernels.tiling import (
    LEVEL_RATIO,
    BlendedField,
    TileIndex,
    get_first_cell,
    to_basis_coordinates,
)
from pipeline.surface.lattice.overlay import ZoneOverlay
from pipeline.surface.lattice.stored_tiles import StoredTiles, Tile, write_tile
from pipeline.surface.lattice.summaries import InMemoryPoints, TilePoints
from pipeline.surface.lattice.term import get_tile_grid
from pipeline.surface.outliers.noise import compute_smoothing_factors
from pipeline.surface.outliers.patches import COUNT, Patches, PatchGrid, flag_matching_points
from pipeline.surface.outliers.search import (
    OutlierCriteria,
    OutlierResult,
    compute_excess_weights,
    find_outliers,
)

RESIDUAL_SAMPLE = 4096  # Points per tile, which give its RMS residual to about 1%.
# The maximum weight of a cell mean, relative to the penalty's. Detail that a coarse level cannot represent is
# noise to it, and fitting that closely would make the level oscillate in the voids, where it is used.
MAX_MEAN_WEIGHT = 25.0
# Only this many levels have tension. It acts at any distance, so distant sites and isolated points would
# distort each other's edges.
TENSIONED_LEVELS = 3
MIN_TENSION = 1e-7  # This keeps a tile solvable when its points are collinear.


class TileJob(NamedTuple):
    """The inputs of one tile's solve, except its points."""

    files: Files
    frame: FitParameters
    tile: TileIndex
    window: Window
    key: str
    point_count: int  # The number of points in the core and the halo.
    weight_in_core: float
    top: int  # The zone's top level.
    ancestors: dict[TileIndex, Tile]
    solver: int
    overlay: ZoneOverlay | None = None  # None if the store has only one zone.
    shapes: ShapeConstraints | None = None


class AssembledTile(NamedTuple):
    """The normal equations and statistics of some of a tile's points."""

    block: Block
    patches: Patches
    sample: np.ndarray  # A sample of the core's points, for measuring the residual.
    sources: list[TilePoints]  # The outlier tests read these in a second pass.


class SolvedTile(NamedTuple):
    """A tile's record, the coefficients of its window, and the points that its core rejected."""

    tile: Tile
    coefficients: np.ndarray
    blunders: np.ndarray

    def write(self, files: Files) -> Tile:
        """Store the tile in `files`, and return its record."""
        write_tile(files, *self)
        return self.tile

    def get_window(self, tile: TileIndex) -> Window:  # noqa: ARG002
        """Return the tile's nodes. With `read_coefficients`, this makes it the `TileSource` of one tile."""
        return self.tile.window

    def read_coefficients(self, tile: TileIndex) -> np.ndarray:  # noqa: ARG002
        """Return the coefficients, in the shape of the tile's window."""
        return self.coefficients


def _make_penalty(frame: FitParameters, level: int) -> Penalty:
    # A coarse level holds only the trend.
    tension = frame.gap_tension if level and frame.gap_tension is not None else frame.tension
    smoothing, tension = Penalty(frame.smoothing, tension).coarsen(LEVEL_RATIO**level)
    return Penalty(smoothing, max(tension if level < TENSIONED_LEVELS else 0.0, MIN_TENSION))


def _get_max_mean_weight(penalty: Penalty) -> float:
    return MAX_MEAN_WEIGHT * penalty.smoothing * (1 + penalty.tension)


def _align_window(window: Window) -> Window:
    """Return `window` extended to start on every fourth node, so that tiles' coarser fits share lattices."""
    column_start, row_start = (start - (start - 1) % 4 for start in (window.column_start, window.row_start))
    return window._replace(column_start=column_start, row_start=row_start)


def _read_batches(job: TileJob, sources: Sequence[TilePoints], box: Box) -> Iterator[np.ndarray]:
    max_weight = _get_max_mean_weight(_make_penalty(job.frame, job.tile.level))
    for source in sources:
        for rows in source.read_batches(
            box.intersection(get_tile_grid(job.frame).get_halo_box(job.tile.position))
        ):
            if job.tile.level:
                rows[:, WEIGHT] = np.minimum(rows[:, WEIGHT], max_weight)
                if job.overlay and job.overlay.below:
                    rows[:, Z] -= job.overlay.evaluate_coarser_zones(
                        *rows[:, XY].T * LEVEL_RATIO**job.tile.level
                    )
            yield rows


def _remove_ripple(job: TileJob, rows: np.ndarray) -> np.ndarray:
    overlay = job.overlay
    return overlay.remove_ripple(rows) if overlay and overlay.below and not job.tile.level else rows


def assemble_tile(job: TileJob, source: TilePoints) -> AssembledTile:
    """Accumulate the points of `source` into the normal equations of the tile of `job`."""
    tiling, lattice, sample = get_tile_grid(job.frame), _align_window(job.window), [np.empty((0, 4))]
    block, halo_box = Block.zeros(*lattice.shape), tiling.get_halo_box(job.tile.position)
    point_spacing = job.frame.point_spacing / job.frame.spacing / LEVEL_RATIO**job.tile.level
    patches = Patches.empty(PatchGrid.from_extent(Box(*lattice), point_spacing))
    cached_source = source  # Points that fit in one batch are cached, and not read again.
    # Adding a batch to a block takes a pass over all the nodes within its extent.
    for batch_index, rows in enumerate(coalesce_batches(_read_batches(job, [source], halo_box))):
        cached_source = source if batch_index or job.tile.level else InMemoryPoints(rows)
        sample.append(
            rows.compress(hash_positions(rows, halo_box) < RESIDUAL_SAMPLE / job.point_count, axis=0)
        )
        patches.add_points(rows)
        block.add_points(_remove_ripple(job, rows), *get_first_cell(lattice))
    return AssembledTile(
        block, patches, tiling.get_box(job.tile.position).select(np.concatenate(sample)), [cached_source]
    )


def sum_and_solve(job: TileJob, *partitions: AssembledTile) -> Tile:
    """Sum the `partitions` that other tasks assembled, then solve and store the tile of `job`."""
    blocks, patches, samples, sources = zip(*partitions, strict=True)
    total = AssembledTile(
        Block.from_sum(blocks), Patches.from_parts(patches), np.concatenate(samples), list(chain(*sources))
    )
    return solve_tile(job, total).write(job.files)


def assemble_and_solve(job: TileJob, source: TilePoints) -> Tile:
    """Assemble `source` and solve `job` in one task, which avoids transferring a large block."""
    return solve_tile(job, assemble_tile(job, source)).write(job.files)


def solve_tile(job: TileJob, assembled: AssembledTile) -> SolvedTile:
    """Remove outliers and solve the tile of `job`. Overwrites `assembled.block`."""
    frame, level, lattice = job.frame, job.tile.level, _align_window(job.window)
    (total, patches, sample, sources), penalty = assembled, _make_penalty(frame, level)
    read_batches = partial(_read_batches, job, sources)
    criteria = OutlierCriteria.from_fit_parameters(frame, frame.spacing)
    outlier_result = find_outliers(patches, read_batches, OutlierCriteria(frame.noise) if level else criteria)
    blunders = outlier_result.outliers
    if needs_double_precision(total, penalty):
        total = Block.zeros(*lattice.shape, np.float64)
        for rows in coalesce_batches(read_batches(UNBOUNDED_BOX)):
            total.add_points(_remove_ripple(job, rows), *get_first_cell(lattice))
        assembled = assembled._replace(block=total)
    for rows in compute_excess_weights(patches, read_batches, outlier_result.lost_weights):
        total.add_points(_remove_ripple(job, rows) * (1, 1, 1, -1), *get_first_cell(lattice))
    limits = _constrain_to_shapes(job, assembled, penalty)
    regularization = None if level else _make_regularization(job, assembled, outlier_result, limits)
    base_coefficients = _constrain_to_parent(job, total, penalty) if level < job.top else 0.0
    # A coarse level gets a tighter tolerance. It sets the heights in wide gaps, where an error barely changes
    # the objective.
    solution = (
        solve_regularized(total, penalty, regularization)
        if regularization
        else solve_block(total, penalty, frame.tolerance / LEVEL_RATIO, bounds=limits)
    )
    sample = sample[~flag_matching_points(patches.grid, sample, blunders)]
    if job.overlay and not level:
        sample, blunders = job.overlay.select_uncovered(sample), job.overlay.select_uncovered(blunders)
    x, y, z, _ = _remove_ripple(job, sample).T
    residuals = evaluate_basis(solution.coefficients, *to_basis_coordinates(lattice, x, y)) - z
    blunders = get_tile_grid(frame).get_box(job.tile.position).select(blunders[:0] if level else blunders)
    tile = Tile(
        index=job.tile,
        key=job.key,
        window=job.window,
        points=round(job.weight_in_core),
        blunders=len(blunders),
        mean_square_residual=float(residuals @ residuals) / max(len(residuals), 1),
        iterations=solution.iterations,
        converged=solution.converged,
        solver=job.solver,
    )
    return SolvedTile(
        tile, (solution.coefficients - base_coefficients)[job.window.get_slices(lattice)], blunders
    )


def _make_regularization(
    job: TileJob, assembled: AssembledTile, outlier_result: OutlierResult, limits: Bounds | None
) -> Regularization:
    """Return the regularization of a finest tile, within `limits`. Requested settings apply everywhere."""
    frame, lattice = job.frame, _align_window(job.window)
    patches, is_requested = assembled.patches, frame.requested["smoothing"] is not None
    smoothing, factors = frame.smoothing / max(frame.point_spacing / frame.spacing, 1.0) ** 2, None
    if not is_requested:
        factors = compute_smoothing_factors(
            patches,
            outlier_result.planes,
            frame.noise,
            smoothing,
            frame.noise_powers,
            lattice.rows,
            lattice.columns,
        )
    is_tuned, is_occupied = frame.gap_tension is not None, patches.counts > 0
    rows, columns = (np.flatnonzero(is_occupied.any(axis)) for axis in (1, 0))
    has_gaps = not outlier_result.planes[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1, COUNT].all()
    is_on_lines, bounds, is_step = patches.is_on_lines, None, None
    if not is_on_lines:  # The nearest points of a line do not surround a node, so they do not bound it.
        is_gap = flag_gap_nodes(assembled.block) & is_tuned
        if job.overlay and job.overlay.region:
            # A zone's points become sparse and end at its edge. That is not a gap, since the coarser zone
            # continues.
            y, x = np.nonzero(is_gap)
            is_gap[y, x] = job.overlay.contains_interior(x + lattice.column_start, y + lattice.row_start)
        bounds, is_step = compute_break_bounds(
            patches, outlier_result.planes, outlier_result.outliers, frame.noise, lattice, is_gap
        )
    return Regularization(
        frame.noise,
        frame.tolerance,
        frame.point_spacing / frame.spacing,
        frame.gap_tension,
        has_gaps,
        factors,
        line_weights=assembled.block.get_node_weights() if is_tuned and is_on_lines else None,
        bounds=bounds.clip(limits) if bounds else limits,
        is_step=is_step,
        step_factor=frame.step_smoothing / frame.smoothing,
    )


def _constrain_to_shapes(job: TileJob, assembled: AssembledTile, penalty: Penalty) -> Bounds | None:
    """Add the heights along the store's 3-D lines to `assembled`, and return its polygons' limits.

    The coarse levels of a finer zone only correct a surface that has these already.
    """
    frame, level, lattice, overlay = job.frame, job.tile.level, _align_window(job.window), job.overlay
    if not job.shapes or (level and overlay and overlay.below):
        return None
    scale, cells = LEVEL_RATIO**level, Box(*lattice.pad(-1, -2))
    unit = scale * frame.spacing
    samples = job.shapes.sample_lines(box_to_map_units(frame, cells.scale(scale)), unit)
    rows = transform_to_lattice(samples[:, XYZ].copy(), frame.origin, unit, frame.plane)
    rows[:, WEIGHT] = samples[:, WEIGHT] * min(scale, _get_max_mean_weight(penalty) if level else 1)
    rows = cells.select(rows[overlay.covers(*rows[:, XY].T * scale)] if overlay else rows)
    # Among the points, a line's crease would only make the smooth surface ring beyond its overlay.
    columns_and_rows = (np.rint(rows[:, XY]) - lattice[:2]).astype(int).T
    rows = rows[~flag_occupied_nodes(assembled.block)[*columns_and_rows[::-1]]]
    assembled.block.add_points(_remove_ripple(job, rows), *get_first_cell(lattice))
    # The lines widen the range that bounds a gap, but say nothing of the noise.
    assembled.patches._replace(sums=np.zeros_like(assembled.patches.sums)).add_points(rows)
    x, y = (unit * axis.ravel() for axis in np.meshgrid(lattice.columns, lattice.rows))
    limits = job.shapes.compute_limits(x + frame.origin[0], y + frame.origin[1])
    return limits and Bounds(*((z - evaluate_trend(frame, x, y)).reshape(lattice.shape) for z in limits))


def _constrain_to_parent(job: TileJob, total: Block, penalty: Penalty) -> np.ndarray | float:
    """Constrain the block `total` to the parent level, at its boundary, in open gaps and outside its zone.

    Return the coefficients to subtract before storing, since a tile over a coarser zone stores a correction.
    The finest level still solves for total heights, because the outlier and cliff tests and the anisotropy
    need the shape of the ground.
    """
    level, lattice, overlay = job.tile.level, _align_window(job.window), job.overlay
    field = BlendedField(get_tile_grid(job.frame), job.top, StoredTiles(job.files, newer=job.ancestors))
    base_coefficients: np.ndarray | float = 0.0
    is_free = None
    if overlay and overlay.below:
        x, y = np.meshgrid(lattice.columns, lattice.rows)
        is_free = overlay.covers(x.ravel() * LEVEL_RATIO**level, y.ravel() * LEVEL_RATIO**level).reshape(
            x.shape
        )
        base_coefficients = 0.0 if level else overlay.compute_coarser_coefficients(lattice)
    parent = field.refine_parent(level, lattice) + base_coefficients
    constrain_open_gaps(total, penalty, parent, field.tiling)
    constrain_boundary(total, penalty, parent, is_free)
    return base_coefficients
