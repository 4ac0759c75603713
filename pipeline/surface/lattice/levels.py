"""Solving one zone's tiles, level by level from the coarsest."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipeline.errors import emit_notice, format_count
from pipeline.runtime.engine import Engine, Future
from pipeline.spatial.boxes import Box
from pipeline.spatial.tiling import TileGrid, Window
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters, Zone
from pipeline.store.keys import SOLVER_VERSION, compute_key
from pipeline.store.lattice_units import box_to_lattice_units, box_to_map_units
from pipeline.surface.constraints.shapes import ShapeConstraints
from pipeline.surface.lattice.kernels.tiling import (
    LEVEL_RATIO,
    BlendedField,
    TileIndex,
    find_level_tiles,
    find_parent_nodes,
    find_tile_nodes,
    get_blend_width,
)
from pipeline.surface.lattice.overlay import ZoneOverlay
from pipeline.surface.lattice.stored_tiles import StoredTiles, Tile, find_tile, write_tile
from pipeline.surface.lattice.summaries import SummarisedTile, TileSummary
from pipeline.surface.lattice.term import get_tile_grid
from pipeline.surface.lattice.tile import TileJob, assemble_and_solve, assemble_tile, sum_and_solve

# A tile with more points than this is assembled by several tasks, up to MAX_BLOCKS. Both are heuristics:
# each task makes a block of about 45 MB, which a further task must add up.
POINTS_PER_BLOCK, MAX_BLOCKS = 4_000_000, 8
MIN_THREAD_FRACTION = 0.5  # A tile with under this fraction of one thread's points is not partitioned.
# A tile is reused while its points are unchanged and its boundary has moved by at most this in total, in
# height units. It is a tenth of a millimetre, which no survey resolves.
MAX_DRIFT = 1e-4


def solve_levels(
    engine: Engine,
    files: Files,
    frame: FitParameters,
    levels: list[list[SummarisedTile]],
    previous_zone: Zone | None,
    overlay: ZoneOverlay | None,
    shapes: ShapeConstraints,
) -> tuple[StoredTiles, int]:
    """Solve `levels`, listed from fine to coarse, into `files`. Return the tiles and the top level.

    Valid tiles of `previous_zone` are reused. A zone whose `overlay` corrects coarser zones gets a top level
    of zeros. Every level is constrained by `shapes`. `levels` is emptied.
    """
    tiles, top = StoredTiles(files), len(levels) - 1
    if overlay and overlay.below:
        top += 1
        tiles = replace(tiles, newer=_write_zero_tile(files, top))
    while levels:
        tiles = solve_level(engine, frame, levels.pop(), tiles, top, previous_zone, overlay, shapes)
    return tiles, top


def solve_level(
    engine: Engine,
    frame: FitParameters,
    level: list[SummarisedTile],
    tiles: StoredTiles,
    top: int,
    previous_zone: Zone | None = None,
    overlay: ZoneOverlay | None = None,
    shapes: ShapeConstraints | None = None,
) -> StoredTiles:
    """Solve the tiles of `level`, and return `tiles` with them added.

    `tiles` holds the coarser levels, up to level `top`. The other arguments are as in `solve_levels`.
    """
    solved, pending = dict(tiles.newer), []

    def record_tile(tile: Tile, entry: SummarisedTile) -> None:
        solved[tile.index] = tile.replace(digest=f"{entry.summary.digest:016x}", summary=entry.key)

    if shapes:
        level = [
            entry._replace(summary=_include_shapes(frame, entry.summary, top, shapes)) for entry in level
        ]
    for entry in sorted(level, key=lambda entry: -entry.summary.point_count):
        job = _make_job(frame, entry, top, tiles, overlay)._replace(shapes=shapes)
        if stored_tile := find_tile(tiles.files, job.key) or (
            previous_zone and _find_reusable_tile(previous_zone, job, entry, tiles)
        ):
            record_tile(stored_tile, entry)
        else:
            pending.append((job, entry))
    stage = f"fit level {level[0].summary.tile.level}" if level else "fit"
    positions = [(job.tile.column, job.tile.row) for job, _ in pending]
    for job_index, tile in engine.stream(stage, _submit_jobs(engine, pending), len(pending), positions):
        record_tile(tile, pending[job_index][1])
    if unconverged_count := sum(not solved[job.tile].converged for job, _ in pending):
        emit_notice(
            f"The fit did not settle in {format_count(unconverged_count, 'area')}. Try a larger --smoothing."
        )
    return replace(tiles, newer=solved)


def _include_shapes(
    frame: FitParameters, summary: TileSummary, top: int, shapes: ShapeConstraints
) -> TileSummary:
    """Return `summary` with the nearby `shapes` in its digest. The `top` level extends to cover them."""
    tile, tiling, window = summary.tile, get_tile_grid(frame), summary.window
    scale = LEVEL_RATIO**tile.level
    if tile.level == top:
        extent = box_to_lattice_units(frame, shapes.extent).scale(1 / scale)
        window = find_tile_nodes(tiling, tile, Box.union(np.array([extent, window])))
    digest = shapes.compute_digest(box_to_map_units(frame, Box(*window).buffer(tiling.halo).scale(scale)))
    if not digest:
        return summary
    return summary._replace(window=window, digest=int(compute_key(summary.digest, digest), 16) % 2**64)


def _write_zero_tile(files: Files, level: int) -> dict[TileIndex, Tile]:
    index, window = TileIndex(level, 0, 0), Window(0, 0, 1, 1)
    tile = Tile(
        index=index,
        key=compute_key(SOLVER_VERSION, "zeros", level),
        window=window,
        points=0,
        mean_square_residual=0,
        iterations=0,
        converged=True,
        solver=SOLVER_VERSION,
    )
    write_tile(files, tile, np.zeros(window.shape))
    return {index: tile}


def _make_job(
    frame: FitParameters, entry: SummarisedTile, top: int, tiles: StoredTiles, overlay: ZoneOverlay | None
) -> TileJob:
    summary = entry.summary
    ancestor_indexes = _find_ancestors(get_tile_grid(frame), summary.tile, summary.window, top)
    ancestors = {index: tile for index in ancestor_indexes if (tile := tiles.get(index))}
    ancestor_keys = [tile.key for tile in ancestors.values()]
    key = compute_key(
        SOLVER_VERSION,
        frame.model_dump(),
        summary.tile,
        summary.digest,
        ancestor_keys,
        overlay and overlay.key,
    )
    halo_box = (
        get_tile_grid(frame)
        .get_halo_box(summary.tile.position)
        .buffer(2)
        .scale(LEVEL_RATIO**summary.tile.level)
    )
    return TileJob(
        tiles.files,
        frame,
        summary.tile,
        summary.window,
        key,
        summary.point_count,
        summary.weight_in_core,
        top,
        ancestors,
        SOLVER_VERSION,
        overlay and overlay.clip(halo_box),
    )


def _find_ancestors(tiling: TileGrid, tile: TileIndex, window: Window, top: int) -> Iterator[TileIndex]:
    """Yield the coarser tiles, up to level `top`, that may determine the boundary of `tile`."""
    for level in range(tile.level + 1, top):
        window = find_parent_nodes(window)
        yield from find_level_tiles(tiling, level, Box(*window).buffer(get_blend_width(tiling)))
    if tile.level < top:
        yield TileIndex(top, 0, 0)


def _find_reusable_tile(
    previous_zone: Zone, job: TileJob, entry: SummarisedTile, tiles: StoredTiles
) -> Tile | None:
    """Return the tile of `previous_zone` if its points are unchanged and its drift is within tolerance."""
    previous_tiles = StoredTiles(job.files, previous_zone.pages)
    level, previous_tile = job.tile.level, previous_tiles.get(job.tile)
    if (
        not previous_tile
        or previous_tile.solver != job.solver
        or previous_tile.digest != f"{entry.summary.digest:016x}"
        or level >= min(job.top, previous_zone.top_level)
    ):
        return None
    current_field, previous_field = (
        BlendedField(get_tile_grid(job.frame), job.top, tiles),
        BlendedField(get_tile_grid(job.frame), previous_zone.top_level, previous_tiles),
    )
    change = np.abs(
        current_field.refine_parent(level, job.window) - previous_field.refine_parent(level, job.window)
    )
    drift = previous_tile.drift + float(max(change[[0, -1]].max(), change[:, [0, -1]].max()))
    return previous_tile.replace(drift=drift) if drift <= min(MAX_DRIFT, job.frame.tolerance) else None


def _submit_jobs(engine: Engine, pending: list[tuple[TileJob, SummarisedTile]]) -> Iterator[Future]:
    max_points = max(
        POINTS_PER_BLOCK,
        MIN_THREAD_FRACTION * sum(job.point_count for job, _ in pending) / engine.thread_count,
    )
    for job, entry in pending:
        # More blocks than threads would only take memory.
        partitions = entry.source.split(
            min(math.ceil(job.point_count / max_points), MAX_BLOCKS, engine.thread_count)
        )
        if len(partitions) == 1:
            yield engine.submit("assemble-solve", assemble_and_solve, job, *partitions)
            continue
        blocks = [engine.submit("assemble", assemble_tile, job, partition) for partition in partitions]
        # Blocks are large, so the task that frees them has priority over tasks that allocate more.
        yield engine.submit("solve", sum_and_solve, job, *blocks, priority=1)
        del blocks
