"""Selection of the points to classify, and of the cell size and tiles to classify them in.

This module runs for every survey, so it does not import the filter, and reads points only if necessary. The
cells, tiles and gaps depend only on the survey's exact extent and block counts, and not on its files, order
or chunks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.classification.kernels.features import OPENING_RADII
from pipeline.formats.classes import COMPLETE_GROUND_CLASSES, GROUND, UNCLASSIFIED, get_terrain_classes
from pipeline.ingest.spills import Spill, SpilledSurvey, read_spill
from pipeline.ingest.stacking import has_land_cover
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_counts import CellCounts
from pipeline.spatial.columns import XY, X, Z
from pipeline.spatial.tiling import TileGrid, TilePosition, Window
from pipeline.store.files import Files

# Blocks are at least this many metres wide, and are enlarged to limit their number, which bounds memory.
MIN_BLOCK_SIZE, MAX_BLOCK_COUNT = 16.0, 1 << 17
COUNT = Z  # The third column of `CellCounts.cells`.

# The maximum side of a tile, in cells. With its halo, such a tile takes about 300 MB.
MAX_TILE_SIZE = 512
# Shape features use a halo as wide as the support of the largest opening. The ground is estimated only within
# the narrower halo, since the rounds cost more and have a smaller support.
SHAPE_HALO, GROUND_HALO = 2 * max(OPENING_RADII), 32


class PlanningParameters(NamedTuple):
    """The thresholds for selecting the areas to classify and to train on."""

    # Blocks are enlarged until the median one has this many points, so that an empty block is significant.
    min_points_per_block: int = 16
    # A block seeds a gap only if it has at least this fraction of the supplied ground's median density.
    min_seed_density: float = 0.5
    # The maximum number of tiles to train on. A heuristic that balances variety against time.
    training_tile_count: int = 3


PLANNING_PARAMETERS = PlanningParameters()


def select_cell_size(spacing: float) -> float:
    """Return the cell size for a point `spacing`, both in metres.

    It is about 0.8 spacings, rounded to half an octave, and at least 1.
    """
    return math.pow(2.0, max(round(2 * math.log2(0.8 * spacing)), 0) / 2)


def compute_height_scale(cell_size: float) -> float:
    """Return the factor from heights in metres to the filter's heights, for a `cell_size` in metres.

    With larger cells, terrain appears steeper and objects appear lower. Up to 4 m the factor is a compromise
    between the two, and beyond that it keeps slopes as they are at 4 m.
    """
    return 1 / max(math.sqrt(cell_size), cell_size / 2)


def coarsen_blocks(blocks: CellCounts, side: float) -> CellCounts:
    """Return `blocks` merged into blocks of at least `side` map units."""
    return CellCounts.merge([blocks._replace(side=side)], MAX_BLOCK_COUNT) if side > blocks.side else blocks


def compute_median_count(blocks: CellCounts) -> float:
    """Return the count in the median point's block, which partial `blocks` at the edge hardly affect."""
    counts = np.sort(blocks.cells[:, COUNT])
    return float(counts[np.searchsorted(np.cumsum(counts), counts.sum() / 2)])


def coarsen_to_min_count(blocks: CellCounts) -> CellCounts:
    """Return `blocks` coarsened until their counts are large enough to measure the density."""
    while compute_median_count(blocks) < PLANNING_PARAMETERS.min_points_per_block and len(blocks.cells) > 4:
        blocks = coarsen_blocks(blocks, 2 * blocks.side)
    return blocks


def estimate_spacing(blocks: CellCounts) -> float:
    """Return the typical spacing of the points counted in `blocks`, in map units."""
    blocks = coarsen_to_min_count(blocks)
    return blocks.side / math.sqrt(compute_median_count(blocks))


def find_gap_seeds(candidates: CellCounts, ground: CellCounts) -> CellCounts:
    """Return the blocks of `candidates` that neither contain nor adjoin a block of supplied `ground`.

    An unclassified area is at least as dense as the ground elsewhere. Blocks that are much sparser, such as
    those with a few returns from a lake, are therefore excluded.
    """
    ground = coarsen_blocks(coarsen_to_min_count(ground), candidates.side)
    candidates = coarsen_blocks(candidates, ground.side)
    candidate_keys, ground_keys = (
        (blocks.cells[:, XY] // ground.side) @ (1, 1j) for blocks in (candidates, ground)
    )
    offsets = [x + y * 1j for x in (-1, 0, 1) for y in (-1, 0, 1)]
    is_seed = ~np.isin(candidate_keys, np.add.outer(ground_keys, offsets)) & (
        candidates.cells[:, COUNT] >= PLANNING_PARAMETERS.min_seed_density * compute_median_count(ground)
    )
    return candidates._replace(cells=candidates.cells[is_seed])


def compute_scale(spacing: float, metre_factors: np.ndarray) -> np.ndarray:
    """Return the factors, of shape (3,), from stored (x, y, z) to the filter's cells and heights.

    `spacing` is the points' spacing in metres, and `metre_factors` has the factors from stored units to
    metres.
    """
    cell = select_cell_size(spacing)
    scale: np.ndarray = np.array([1 / cell, 1 / cell, compute_height_scale(cell)]) * metre_factors
    return scale


def plan_tile_grid(extent: Box) -> TileGrid:
    """Return the fewest equal tiles that cover `extent`, which is in cells from the map's origin."""
    # An extra cell on each side contains any point that rounding moves over the edge.
    bounds = Window.from_box(extent).buffer(1)
    height, width = (math.ceil(size / math.ceil(size / MAX_TILE_SIZE)) for size in bounds.shape)
    return TileGrid(width, SHAPE_HALO, bounds[:2], bounds, height)


def find_occupied_tiles(grid: TileGrid, blocks: CellCounts, cells_per_unit: float) -> list[TilePosition]:
    """Return, in order, the tiles within a cell of any of `blocks`, which are in map units."""
    corners = blocks.cells[:, XY] // blocks.side * blocks.side
    return sorted(grid.find_tiles_near(np.hstack([corners, corners + blocks.side]) * cells_per_unit, 1))


class ClassificationPlan(NamedTuple):
    """The spills to classify, and the scale and tiles to classify them in."""

    survey: SpilledSurvey
    candidates: list[Spill]
    supplied: list[Spill]  # The spills of trusted ground.
    scale: np.ndarray  # (3,): the factors from stored units to the filter's.
    tiling: TileGrid  # In the filter's cells.
    tiles: list[TilePosition]  # The tiles that contain candidates.
    # If there is supplied ground: an (x, y) in each block that lacks it, its spacing in map units, and the
    # tiles that have the most of it.
    seeds: np.ndarray | None = None
    supplied_spacing: float = 0.0
    training_tiles: Sequence[TilePosition] = ()
    is_ground_only: bool = True  # Otherwise objects get classes too, and the rows must have tags.


def plan_classification(
    engine: Engine,
    survey: SpilledSurvey,
    settings: Settings,
    *,
    is_soundings: bool,
    force_training: bool = False,
) -> ClassificationPlan | None:
    """Return the plan for `survey`, or None if no point needs classification.

    Soundings are classified only on request. With `force_training`, supplied ground gives a plan even if
    there is nothing to classify.
    """
    is_forced = settings.classify == "always"
    if not is_forced and (settings.classify == "never" or is_soundings or settings.classes is not None):
        return None
    usable = survey.usable_spills
    classless = [spill for spill in usable if spill.point_class is None]
    tables = [spill for spill in classless if spill.name in survey.table_spill_names]
    if not is_forced:
        classless = [spill for spill in classless if spill.name in survey.cloud_spill_names]
        classless += tables if tables and has_land_cover(engine, survey, tables) else []
    candidate_classes = UNCLASSIFIED | {GROUND} if is_forced else UNCLASSIFIED
    candidates = classless + [spill for spill in usable if spill.point_class in candidate_classes]
    supplied = []
    if not is_forced and any(spill.point_class in COMPLETE_GROUND_CLASSES for spill in usable):
        supplied = [
            spill
            for spill in usable
            if spill.point_class in get_terrain_classes(is_legacy=survey.has_legacy_classes)
        ]
    if not (candidates or (supplied and force_training)):
        return None

    metre_factors = survey.metre_factors
    blocks, *ground = _count_in_blocks(engine, survey, [candidates or supplied, *filter(None, [supplied])])
    seeds = find_gap_seeds(blocks, *ground) if supplied else None
    if seeds is not None and not (len(seeds.cells) or classless or force_training):
        return None
    # Where some of a survey is classified, its candidates alone would look sparser than the cloud is.
    density_blocks = blocks if seeds is None or not len(seeds.cells) or classless else seeds
    scale = compute_scale(estimate_spacing(density_blocks) * metre_factors[X], metre_factors)
    tiling = plan_tile_grid(Box.union(np.array([s.extent for s in usable])).scale(scale[X]))
    tiles = find_occupied_tiles(tiling, blocks, scale[X]) if candidates else []
    plan = ClassificationPlan(survey, candidates, supplied, scale, tiling, tiles)
    if seeds is None:
        return plan
    x, y = ground[0].cells[:, XY].T * scale[X]
    training_tiles = tiling.find_fullest_tiles(x, y, PLANNING_PARAMETERS.training_tile_count)
    return plan._replace(
        seeds=seeds.cells[:, XY], supplied_spacing=estimate_spacing(ground[0]), training_tiles=training_tiles
    )


def _count_in_blocks(
    engine: Engine, survey: SpilledSurvey, groups: Sequence[Sequence[Spill]]
) -> list[CellCounts]:
    """Count the points of each of `groups` in square blocks."""
    side = MIN_BLOCK_SIZE / survey.metre_factors[0]
    totals: list[list[CellCounts]] = [[] for _ in groups]
    tasks = [
        (group_index, batch)
        for group_index, group in enumerate(groups)
        for batch in engine.split_batches(group)
    ]
    futures = (
        engine.submit(
            "count",
            _count_spills,
            [(s.name, s.extent) for s in batch],
            survey.files,
            side,
        )
        for _, batch in tasks
    )
    for task_index, counts in engine.stream("look for ground", futures, len(tasks)):
        partial_counts = totals[tasks[task_index][0]]
        partial_counts.append(counts)
        if sum(len(partial_count.cells) for partial_count in partial_counts) > 4 * MAX_BLOCK_COUNT:
            partial_counts[:] = [CellCounts.merge(partial_counts, MAX_BLOCK_COUNT)]
    return [CellCounts.merge(partial_counts, MAX_BLOCK_COUNT) for partial_counts in totals]


def _count_spills(spills: Sequence[tuple[str, Box]], files: Files, side: float) -> CellCounts:
    partial_counts = []
    for name, extent in spills:
        # A table no larger than the spill can need is quicker to clear.
        max_block_count = min((math.ceil(extent.longer_side / side) + 2) ** 2, MAX_BLOCK_COUNT)
        partial_counts.append(CellCounts.from_points(read_spill(files, name), side, max_block_count))
    return CellCounts.merge(partial_counts, MAX_BLOCK_COUNT)
