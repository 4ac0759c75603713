"""Point counts of non-uniform surveys, by quadtree level and by cell of selected levels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.store.files import Files
from pipeline.store.points import PointSet
from pipeline.store.survey import Survey
from pipeline.surface.lattice.kernels.quadtree import (
    COARSEST_LEVEL,
    FULL_CELL_COUNT,
    Quadtree,
    Region,
    compute_point_levels,
    keys_to_cells,
)

SAMPLE_SIZE = 256  # Keys per level: enough for a median spacing and nine windows.
# A task reads one cell of the tree. Four parts can meet at a corner, so MAX_PARTS cannot be lower.
MAX_PARTS, MIN_TASK_LEVEL = 4, -4


class SampledCount(NamedTuple):
    """A count of distinct positions, and a uniform sample of their keys."""

    points: int
    sample: np.ndarray

    @classmethod
    def from_keys(cls, keys: np.ndarray, points: int | None = None) -> SampledCount:
        """Return a deterministic sample of `keys`. The count is `points`, or else the number of keys."""
        hashes = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        hashes = (hashes ^ hashes >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
        rows = np.argpartition(hashes, SAMPLE_SIZE)[:SAMPLE_SIZE] if len(keys) > SAMPLE_SIZE else slice(None)
        return cls(len(keys) if points is None else points, keys[rows][np.argsort(hashes[rows])])

    @classmethod
    def merge(cls, level_counts: Sequence[SampledCount]) -> SampledCount:
        """Return the sum of `level_counts`, with a sample of their samples."""
        keys = np.concatenate([np.empty(0, np.int64), *(level_count.sample for level_count in level_counts)])
        return cls.from_keys(keys, sum(level_count.points for level_count in level_counts))


class _CellPartition(NamedTuple):
    """The points of one survey in one cell of the tree."""

    points: PointSet
    tree: Quadtree
    cell: int
    level: int

    def read_keys(self) -> np.ndarray:
        box = self.tree.get_cell_box(self.cell, self.level).buffer(self.tree.finest_side)
        keys = np.sort(
            np.concatenate([np.empty(0, np.int64), *map(self.tree.compute_keys, self.points.read(box))])
        )
        cell_keys: np.ndarray = keys[
            (keys_to_cells(keys, self.level) == self.cell) & (np.diff(keys, prepend=-1) > 0)
        ]
        return cell_keys


def compute_level_histogram(
    engine: Engine, files: Files, survey: Survey, tree: Quadtree
) -> dict[int, SampledCount]:
    """Count the distinct positions of `survey` by their level in `tree`."""
    results = engine.map(
        "tally", _count_levels, list(_partition_points(PointSet.from_fitted(files, [survey]), tree))
    )
    # A partition with under FULL_CELL_COUNT keys forms full cells only with other partitions, which are
    # represented by their first keys.
    keys = np.concatenate([first_keys for first_keys, _ in results])
    is_in_small_partition = np.concatenate(
        [np.full(len(first_keys), len(first_keys) < FULL_CELL_COUNT) for first_keys, _ in results]
    )
    max_level = math.ceil(math.log2(max(Box(*survey.extent).longer_side / tree.get_cell_size(0), 1)))
    small_partition_counts = _group_by_level(
        keys[is_in_small_partition], np.minimum(compute_point_levels(keys), max_level)[is_in_small_partition]
    )
    by_level = defaultdict(list)
    for level_counts in (small_partition_counts, *(level_counts for _, level_counts in results)):
        for level, level_count in level_counts.items():
            by_level[min(level, max_level)].append(level_count)
    return {level: SampledCount.merge(level_counts) for level, level_counts in by_level.items()}


def find_full_regions(
    engine: Engine,
    files: Files,
    surveys: Sequence[Survey],
    tree: Quadtree,
    levels: Sequence[int],
    origin: tuple[float, float],
) -> list[Region]:
    """Return, for each of `levels` of `tree`, the region where any of `surveys` has full cells.

    The regions are in map units from `origin`.
    """
    tables: list[list[np.ndarray]] = [[] for _ in levels]
    for survey in surveys:
        partitions = list(_partition_points(PointSet.from_fitted(files, [survey]), tree))
        for table, *cell_counts in zip(
            tables, *engine.map("tally", _count_cells, partitions, levels), strict=True
        ):
            repeated_cells, counts = np.hstack(cell_counts)
            cells, inverse_indices = np.unique(repeated_cells, return_inverse=True)
            table.append(np.array([cells, np.bincount(inverse_indices, counts)], np.int64))
    corner, regions = np.subtract(tree[:2], origin), []
    for level, table in zip(levels, tables, strict=True):
        cells, counts = np.hstack(table)
        centres = tree.compute_centres(cells, level) - origin
        regions.append(
            Region.from_full_cells(corner, tree.get_cell_size(level), centres, counts, FULL_CELL_COUNT)
        )
    return regions


def _partition_points(
    points: PointSet, tree: Quadtree, cell: int = 0, level: int = COARSEST_LEVEL
) -> Iterator[_CellPartition]:
    """Yield cells of `tree` that together contain all `points`, in key order."""
    box = tree.get_cell_box(cell, level).buffer(tree.finest_side) if level < COARSEST_LEVEL else UNBOUNDED_BOX
    if (part_count := box.intersects(points.extents).sum()) > MAX_PARTS and level > MIN_TASK_LEVEL:
        for quadrant in range(4):
            yield from _partition_points(points, tree, 4 * cell + quadrant, level - 1)
    elif part_count:
        yield _CellPartition(points, tree, cell, level)


def _count_levels(partition: _CellPartition) -> tuple[np.ndarray, dict[int, SampledCount]]:
    keys = partition.read_keys()
    return keys[:FULL_CELL_COUNT].copy(), _group_by_level(keys, compute_point_levels(keys)) if len(
        keys
    ) >= FULL_CELL_COUNT else {}


def _group_by_level(keys: np.ndarray, levels: np.ndarray) -> dict[int, SampledCount]:
    return {level: SampledCount.from_keys(keys[levels == level]) for level in np.unique(levels).tolist()}


def _count_cells(partition: _CellPartition, levels: Sequence[int]) -> list[np.ndarray]:
    """Return, for each of `levels`, an array (2, c) of the occupied cells and their point counts."""
    keys, tables = partition.read_keys(), []
    for level in levels:
        cells = keys_to_cells(keys, level)
        starts = np.flatnonzero(np.diff(cells, prepend=-1))
        tables.append(np.array([cells[starts], np.diff(starts, append=len(cells))]))
    return tables
