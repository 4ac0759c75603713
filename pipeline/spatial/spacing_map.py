"""The local spacing of a point cloud, estimated from a pyramid of counts in cells that double in size.

Each cell has two lengths: `along`, between neighbouring points, and `across`, between survey lines. They are
equal on a uniform cloud. A cell's points are resolved at the finest level where they lie in a mostly occupied
block of cells, or on a line. Isolated points stay unresolved, and do not affect other cells.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from pipeline.spatial.cell_counts import COUNT, CellCounts
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XY, X, Y
from pipeline.spatial.local_statistics import is_collinear

# A block is 5 x 5 cells. It is mostly occupied with 20, which a random cloud reaches in cells of 1.3
# spacings. Most of its cells must contain unresolved points, or an edge would be mistaken for a sparse
# region.
BLOCK_RADIUS, MIN_OCCUPIED_CELLS = 2, 20
BLOCK_CELL_COUNT = (2 * BLOCK_RADIUS + 1) ** 2
# A line is collinear, and has at least 7 of the 9 x 9 cells around it.
LINE_RADIUS, MIN_LINE_CELLS = 4, 7
# The next line is sought at distances that grow by this factor, in cells of an eighth to a quarter of them.
SEARCH_STEP, SEARCH_CELLS = 1.08, 4
# Lines farther apart than this many steps along them are separate surveys. A sounder that pings every 5 cm
# on lines 250 m apart is just within it.
MAX_LINE_GAP_STEPS = 5000
# A block's spacing affects the next level's cells within this radius, which is enough to cross the boundary
# strip that a denser neighbour resolves.
INFLUENCE_RADIUS = 3
# The gaps between clusters of points are assumed to be this many of the cells that the clusters first fill.
# On a uniform cloud that is at most 8 spacings, which is less than any typical gap.
STATION_GAP_CELLS = 3


@dataclass(frozen=True, eq=False)
class LocalSpacing:
    """The spacing in each cell of `counts`. Each array has shape (c,), and lengths are in map units."""

    counts: CellCounts
    along: np.ndarray
    across: np.ndarray
    area_per_point: np.ndarray
    # The maximum of each length nearby. A sparse region's values also apply at the edge of an adjacent dense
    # one.
    max_along: np.ndarray
    max_across: np.ndarray

    def find_cells(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the index of the cell at each `x` and `y`, or -1 where the cell is empty."""
        return self._cell_index.find_cells(x, y)

    @cached_property
    def _cell_index(self) -> CellIndex:
        return _index_cells(self.counts.cells, self.counts.side)

    @property
    def area(self) -> float:
        """The area that the points represent, in square map units."""
        return float(self.counts.cells[:, COUNT] @ self.area_per_point)


def _index_cells(points: np.ndarray, side: float) -> CellIndex:
    """Return one level of the pyramid: an index of the centres of the cells of `side` that hold `points`."""
    index = CellIndex.from_points(points, side, edge_shift=0)
    centres = (np.floor(index.points[index.starts[:-1], XY] / side) + 0.5) * side
    return CellIndex.from_points(centres, side, edge_shift=0)


def _find_windows(level: CellIndex, centres: np.ndarray, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets (w, 2) within `radius` cells, and the cell or -1 at each (m, w) from `centres`."""
    offsets = np.indices((2 * radius + 1,) * 2).reshape(2, -1).T - radius
    x, y = (centres[:, axis, None] + level.cell_size * offsets[:, axis] for axis in (X, Y))
    return offsets, level.find_cells(x, y)


def estimate_local_spacing(counts: CellCounts, default_spacing: float) -> LocalSpacing:
    """Return the spacing in each cell of `counts`. Unresolved cells get at most `default_spacing`."""
    pyramid = [_index_cells(counts.cells, counts.side)]
    while len(pyramid[-1].keys) > 4:
        pyramid.append(_index_cells(pyramid[-1].points, 2 * pyramid[-1].cell_size))
    point_counts = counts.cells[:, COUNT]
    spacings, max_spacings = np.zeros((3, len(point_counts))), np.zeros((2, len(point_counts)))
    level_cells = np.arange(len(point_counts))  # each base cell's position at the current level
    for level_index, (level, parent) in enumerate(pairwise(pyramid)):
        is_unresolved = spacings[0] == 0
        if is_unresolved.sum() < MIN_LINE_CELLS:
            break
        unresolved, parent_cells = (
            np.bincount(level_cells, point_counts * is_unresolved),
            parent.find_cells(*level.points.T),
        )
        # A minority of unresolved points among denser ones is not a sparse region.
        unresolved *= 2 * unresolved > np.bincount(level_cells, point_counts)
        spacing = _estimate_block_spacing(level, unresolved)
        estimates = np.array([spacing, spacing, spacing**2])
        is_line_candidate = (unresolved > 0) & (level.sum_windows(spacing > 0, radius=BLOCK_RADIUS)[0] == 0)
        lines, line_estimates = _estimate_line_spacing(
            pyramid[level_index:], np.flatnonzero(is_line_candidate), unresolved, default_spacing
        )
        estimates[:, lines] = line_estimates
        if estimates.any():
            sums = level.sum_windows(estimates[0] > 0, *estimates, radius=BLOCK_RADIUS)[
                :, level_cells[is_unresolved]
            ]
            spacings[:, is_unresolved] = sums[1:] / np.maximum(sums[0], 1)
            # Repeated shots at a station give high counts but wide gaps, since the finer level was not mostly
            # occupied.
            station_gap = STATION_GAP_CELLS * level.cell_size * (level_index > 0)
            estimates[1, spacing > 0] = np.maximum(spacing[spacing > 0], station_gap)
            max_spacings = np.maximum(
                max_spacings,
                _compute_window_maxima(parent, parent_cells, estimates[:2])[:, parent_cells[level_cells]],
            )
        level_cells = parent_cells[level_cells]
    # A cell's point count gives an upper bound on their spacing.
    fallback = np.minimum(default_spacing, counts.side / np.sqrt(point_counts - 1 + 1e-9))[spacings[0] == 0]
    spacings[:, spacings[0] == 0] = fallback, fallback, fallback**2
    max_spacings[:, max_spacings[0] == 0] = default_spacing
    return LocalSpacing(counts, spacings[0], spacings[1], spacings[2], max_spacings[0], max_spacings[1])


def _compute_window_maxima(parent: CellIndex, parent_cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the maximum of each row of `values` within INFLUENCE_RADIUS of each cell of `parent`."""
    maxima = np.zeros((len(values), len(parent.keys) + 1))  # Cell -1 reads the last column.
    for row, source in zip(maxima, values, strict=True):
        np.maximum.at(row, parent_cells, source)
    return maxima.take(_find_windows(parent, parent.points, INFLUENCE_RADIUS)[1].T, axis=1).max(axis=1)


def _estimate_block_spacing(level: CellIndex, unresolved: np.ndarray) -> np.ndarray:
    """Return the spacing of `unresolved` points in each cell's block if mostly occupied, else 0."""
    occupied, unresolved_cells, total = level.sum_windows(
        1.0, unresolved > 0, unresolved, radius=BLOCK_RADIUS
    )
    area = BLOCK_CELL_COUNT * unresolved_cells / occupied
    spacing = level.cell_size * np.sqrt(area / np.maximum(total, 1))
    return np.where((occupied >= MIN_OCCUPIED_CELLS) & (unresolved_cells > BLOCK_CELL_COUNT / 2), spacing, 0)


def _estimate_line_spacing(
    pyramid: list[CellIndex], candidates: np.ndarray, unresolved: np.ndarray, default_spacing: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first level's candidate cells that lie on lines, and their along, across and area."""
    if not len(candidates):
        return candidates, np.empty((3, 0))
    level = pyramid[0]
    offsets, window_cells = _find_windows(level, level.points[candidates], LINE_RADIUS)
    cells, window_counts = (
        (window_cells >= 0).sum(axis=1),
        np.where(window_cells >= 0, unresolved[window_cells], 0),
    )
    weights = (window_cells >= 0) / cells[:, None]
    mean, products = weights @ offsets, (offsets[:, :, None] * offsets[:, None]).reshape(-1, 4)
    spreads, axes = np.linalg.eigh((weights @ products).reshape(-1, 2, 2) - mean[:, :, None] * mean[:, None])
    # A line along an edge between cells has their centres half a cell to either side of it.
    is_line = is_collinear(spreads[:, 1], spreads[:, 0] - 0.5**2)
    is_line &= (window_counts > 0).sum(axis=1) >= MIN_LINE_CELLS
    lines, point_counts = candidates[is_line], window_counts[is_line].sum(axis=1)
    step = level.cell_size * np.sqrt(12 * spreads[is_line, 1]) / point_counts
    # A line may be a swath that is narrower than a cell, whose points are farther apart than that step.
    along = np.maximum(
        step, np.minimum(default_spacing, level.cell_size * np.sqrt(cells[is_line] / point_counts))
    )
    across = _measure_line_gaps(pyramid, level.points[lines], axes[is_line, :, 0], MAX_LINE_GAP_STEPS * step)
    # A search can pass between two cells of the next line, so each cell takes the median of its neighbours'
    # gaps.
    line_gaps = np.zeros(len(level.keys) + 1)
    line_gaps[lines] = across
    nearby = np.sort(line_gaps[window_cells[is_line]], axis=1)
    across = nearby[np.arange(len(lines)), -1 - (nearby > 0).sum(axis=1) // 2]
    return lines, np.array([along, np.maximum(across, along), np.maximum(step * across, along**2)])


def _measure_line_gaps(
    pyramid: list[CellIndex], starts: np.ndarray, normals: np.ndarray, max_distances: np.ndarray
) -> np.ndarray:
    """Return how far the nearest points lie along either direction of each normal, or 0 if none do."""
    side, distances = pyramid[0].cell_size, np.zeros(len(starts))
    pending, distance = np.arange(len(starts)), LINE_RADIUS * side
    while len(pending) and (level_index := int(np.log2(distance / (SEARCH_CELLS * side)))) < len(pyramid):
        level, is_hit = pyramid[level_index], np.zeros(len(pending), bool)
        for sign in (-1, 1):
            is_hit |= level.find_cells(*(starts[pending] + sign * distance * normals[pending]).T) >= 0
        # The points' position within the cell is unknown, so half a cell is added.
        distances[pending[is_hit]] = distance + level.cell_size / 2
        distance *= SEARCH_STEP
        pending = pending[~is_hit & (distance < max_distances[pending])]
    return distances
