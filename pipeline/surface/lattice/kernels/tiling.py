"""The division of each level's lattice into overlapping tiles, and their blending into one surface.

Each level has its own units. Node n lies at coordinate n, and coincides with node LEVEL_RATIO * n of the next
finer level. Tile (0, 0) is centred on the origin at every level, so at some level that one tile contains all
the data.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple, Protocol

import numpy as np
lazy from scipy.ndimage import map_coordinates

from pipeline.spatial.boxes import Box
from pipeline.spatial.raster import select_grid_xy
from pipeline.spatial.tiling import TileGrid, TilePosition, Window
from pipeline.surface.lattice.kernels.basis import evaluate_basis, evaluate_on_grid
from pipeline.surface.lattice.kernels.transfers import build_refinement_matrix
from terrafit_support.jit import exact_kernel

LEVEL_RATIO = 8


class TileIndex(NamedTuple):
    """A tile's level, and its column and row in that level."""

    level: int
    column: int
    row: int

    @property
    def position(self) -> TilePosition:
        """The tile's column and row."""
        return self.column, self.row


def make_tile_grid(size: int, halo: int) -> TileGrid:
    """Return the tiles of any one level. `size` and `halo` are in nodes."""
    return TileGrid(size, halo, origin=(-size / 2, -size / 2))


def get_blend_width(tiling: TileGrid) -> int:
    """Return half the width, in nodes, of the strip in which two tiles are blended."""
    return int(tiling.halo) // 4


def find_level_tiles(tiling: TileGrid, level: int, box: Box) -> list[TileIndex]:
    """Return, row by row, the tiles of `level` that intersect `box`. Halos do not count."""
    return [TileIndex(level, *position) for position in tiling.find_tiles(box)]


def find_support_nodes(extent: Box) -> Window:
    """Return the 4 x 4 nodes of each cell that `extent` intersects, whose basis functions cover it."""
    return Window.from_box(extent).pad(1, 2)


def find_parent_nodes(window: Window) -> Window:
    """Return the nodes of the next level that those of `window` are refined from."""
    return find_support_nodes(window.to_box(LEVEL_RATIO))


def find_tile_nodes(tiling: TileGrid, tile: TileIndex, extent: Box) -> Window:
    """Return the nodes that `tile` solves for: those around the `extent` of its points, with a margin."""
    west, south, east, north = tiling.get_halo_box(tile.position)
    limits = find_support_nodes(Box(west, south, east - 1, north - 1))
    return find_support_nodes(extent).buffer(int(tiling.halo) // 2).intersection(limits)


def get_first_cell(window: Window) -> tuple[int, int]:
    """Return the x and y of the corner of the first cell whose 4 x 4 nodes all lie in `window`."""
    return window.column_start + 1, window.row_start + 1


def to_basis_coordinates(window: Window, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` and `y` relative to the first cell of `window`, as `evaluate_basis` expects them."""
    (rows, columns), (west, south) = window.shape, get_first_cell(window)
    # A point just inside the last cell can round onto its far edge.
    return np.minimum(x - west, np.nextafter(columns - 3, 0)), np.minimum(
        y - south, np.nextafter(rows - 3, 0)
    )


def compute_blend_weights(tiling: TileGrid, tile: TileIndex, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight of `tile` in each row and each column of `window`. Products sum to 1 over tiles."""

    def compute_ramp(nodes: range, centre: int) -> np.ndarray:
        edge_distance = tiling.size / 2 - np.abs(np.asarray(nodes) - centre * tiling.size)
        t = np.clip(0.5 + edge_distance / (2 * get_blend_width(tiling)), 0, 1)
        weights: np.ndarray = t * t * (3 - 2 * t)
        return weights

    return compute_ramp(window.rows, tile.row), compute_ramp(window.columns, tile.column)


class TileSource(Protocol):
    """A source of solved tiles."""

    def get_window(self, tile: TileIndex) -> Window | None:
        """Return the nodes that `tile` solved for, or None if it does not exist."""

    def read_coefficients(self, tile: TileIndex) -> np.ndarray:
        """Return the coefficients of `tile`, in the shape of its window."""


class BlendedField:
    """Tiles blended by a partition of unity. The parent level is used where no tile exists.

    The top level has one tile, whose edge values extend outward indefinitely.
    """

    def __init__(self, tiling: TileGrid, top: int, tiles: TileSource) -> None:
        self.tiling, self.top, self.tiles = tiling, top, tiles

    def blend_coefficients(self, level: int, window: Window) -> np.ndarray:
        """Return the blended coefficients of `level` at the nodes of `window`."""
        if level == self.top:
            root = TileIndex(level, 0, 0)
            tile_window = self.tiles.get_window(root)
            assert tile_window is not None
            rows, columns = window.translate(-tile_window.column_start, -tile_window.row_start).ranges
            return self.tiles.read_coefficients(root).take(rows, 0, mode="clip").take(columns, 1, mode="clip")
        blended, remaining_weight = np.zeros(window.shape), np.ones(window.shape)
        for tile, tile_window, overlap in self._find_contributing_tiles(level, window):
            source, weights = (
                self.tiles.read_coefficients(tile),
                compute_blend_weights(self.tiling, tile, overlap),
            )
            _add_weighted_window(
                source,
                overlap.get_offset(tile_window),
                *weights,
                overlap.get_offset(window),
                blended,
                remaining_weight,
            )
        if remaining_weight.max() > 1e-12:
            blended += remaining_weight * self.refine_parent(level, window)
        return blended

    def refine_parent(self, level: int, window: Window) -> np.ndarray:
        """Return the next coarser level's surface as coefficients of `level` in `window`."""
        coarse = find_parent_nodes(window)
        row_matrix = build_refinement_matrix(window.rows, coarse.rows, LEVEL_RATIO)
        column_matrix = build_refinement_matrix(window.columns, coarse.columns, LEVEL_RATIO)
        coefficients: np.ndarray = row_matrix @ self.blend_coefficients(level + 1, coarse) @ column_matrix.T
        return coefficients

    def evaluate_points(self, x: np.ndarray, y: np.ndarray, level: int = 0) -> np.ndarray:
        """Return the heights at finite `x` and `y`, of shape (n,), in the lattice units of `level`."""
        heights, void_rows = np.empty(len(x)), []
        for _, rows in self.tiling.group_points(x, y):
            xs, ys = x[rows], y[rows]
            window = find_support_nodes(Box(xs.min(), ys.min(), xs.max(), ys.max()))
            if level < self.top and not any(self._find_contributing_tiles(level, window)):
                void_rows.append(rows)
            else:
                evaluator = evaluate_basis if level == 0 else _evaluate_subdivision_limit
                heights[rows] = evaluator(
                    self.blend_coefficients(level, window), *to_basis_coordinates(window, xs, ys)
                )
        if void_rows:
            rows = np.concatenate(void_rows)
            heights[rows] = self.evaluate_points(x[rows] / LEVEL_RATIO, y[rows] / LEVEL_RATIO, level + 1)
        return heights

    def evaluate_grid(self, x: np.ndarray, y: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return heights[row, column] at sorted `y[row]` and `x[column]`, valid only within `mask`."""
        heights = np.full(mask.shape, np.nan)
        tile_columns, tile_rows = self.tiling.locate_points(x, y)
        for rows, columns in product(_split_runs(tile_rows), _split_runs(tile_columns)):
            xs, ys, tile_mask = x[columns], y[rows], mask[rows, columns]
            window = find_support_nodes(Box(xs.min(), ys.min(), xs.max(), ys.max()))
            if not any(self._find_contributing_tiles(0, window)):
                heights[rows, columns][tile_mask] = self.evaluate_points(*select_grid_xy(xs, ys, tile_mask))
            elif tile_mask.any():
                heights[rows, columns] = evaluate_on_grid(
                    self.blend_coefficients(0, window), *to_basis_coordinates(window, xs, ys)
                )
        return heights

    def _find_contributing_tiles(
        self, level: int, window: Window
    ) -> Iterator[tuple[TileIndex, Window, Window]]:
        """Yield each tile that contributes to `window`, its window, and their overlap."""
        for tile in find_level_tiles(self.tiling, level, Box(*window).buffer(get_blend_width(self.tiling))):
            if (tile_window := self.tiles.get_window(tile)) is not None:
                blend_window = self.tiling.get_window(tile.position).buffer(get_blend_width(self.tiling))
                overlap = window.intersection(tile_window).intersection(blend_window)
                if not overlap.is_empty:
                    yield tile, tile_window, overlap


def _split_runs(values: np.ndarray) -> list[slice]:
    """Return a slice for each run of equal `values`."""
    return [slice(*span) for span in pairwise([0, *np.flatnonzero(np.diff(values)) + 1, len(values)])]


@exact_kernel
def _add_weighted_window(
    source: np.ndarray,
    start: tuple[int, int],
    row_weights: np.ndarray,
    column_weights: np.ndarray,
    target_start: tuple[int, int],
    blended: np.ndarray,
    remaining_weight: np.ndarray,
) -> None:
    """Add a weighted rectangle of `source` at `start` to `blended` at `target_start`."""
    for row in range(len(row_weights)):
        source_row = source[start[0] + row, start[1] :]
        total, remaining_row = (
            blended[target_start[0] + row, target_start[1] :],
            remaining_weight[target_start[0] + row, target_start[1] :],
        )
        for column in range(len(column_weights)):
            total[column] += row_weights[row] * column_weights[column] * source_row[column]
            remaining_row[column] -= row_weights[row] * column_weights[column]


def _evaluate_subdivision_limit(coefficients: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Evaluate the cubic B-spline that subdivision converges to, so that voids join tiles smoothly."""
    heights: np.ndarray = map_coordinates(
        coefficients, [y + 1, x + 1], order=3, prefilter=False, mode="nearest"
    )
    return heights
