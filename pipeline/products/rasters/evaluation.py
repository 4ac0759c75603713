"""Evaluating a raster's blocks as tasks, which also encode each block for its file and collect statistics."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pipeline.products.rasters.block_filter import select_occupied_windows
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.product import Blocks, Product
from pipeline.runtime.engine import Engine, TileIndices
from pipeline.spatial.labelling import find_holes
from pipeline.spatial.raster import Raster
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window

# A function of a block's rows, columns and layers, which are as `Product.encode` returns them.
type BlockEncoder[Encoded] = Callable[[Product, range, range, list[np.ndarray]], Encoded]


class BandStatistics(NamedTuple):
    """Statistics of a band's valid cells. The field names become GDAL's STATISTICS_* tags."""

    minimum: float
    maximum: float
    mean: float
    stddev: float


# (count, minimum, maximum, mean, sum of squared deviations from the mean)
BlockStatistics = tuple[float, ...]


def compute_block_statistics(product: Product, layers: list[np.ndarray]) -> list[BlockStatistics | None]:
    """Return statistics of the valid cells in each of `layers`, which form a block of `product`.

    A layer with no valid cells gives None.
    """
    return [
        _summarize_values(values, product.get_fill_value(name))
        for name, values in zip(product.layers, layers, strict=True)
    ]


def _summarize_values(values: np.ndarray, fill_value: float | None) -> BlockStatistics | None:
    if fill_value is not None:
        values = values[values == values if math.isnan(fill_value) else values != fill_value]
    if not values.size:
        return None
    extremes, values = (float(values.min()), float(values.max())), values.astype(float).ravel()
    values -= (mean := float(values.mean()))
    return values.size, *extremes, mean, float(np.einsum("i,i", values, values))


class StatisticsAccumulator:
    """Accumulates the statistics of the blocks of `product`."""

    def __init__(self, product: Product) -> None:
        self._product = product
        self._parts: list[list[BlockStatistics]] = [[] for _ in product.layers]

    def add(self, block: list[BlockStatistics | None]) -> None:
        """Add the result of `compute_block_statistics` for one `block`."""
        for parts, statistics in zip(self._parts, block, strict=True):
            parts += [statistics] if statistics else []

    def add_unevaluated(self, cell_count: int) -> None:
        """Add `cell_count` unevaluated cells, which are 0 in an integer layer and nodata in the others."""
        fills = map(self._product.get_fill_value, self._product.layers)
        self.add([(cell_count, 0, 0, 0, 0) if cell_count and fill is None else None for fill in fills])

    def finalize(self) -> list[BandStatistics | None]:
        """Return each layer's statistics, or None for an empty layer. The order of blocks has no effect."""
        return [_combine_blocks(*np.transpose(parts)) if parts else None for parts in self._parts]


def _combine_blocks(
    counts: np.ndarray,
    minima: np.ndarray,
    maxima: np.ndarray,
    means: np.ndarray,
    squared_deviations: np.ndarray,
) -> BandStatistics:
    mean = math.fsum(counts * means) / counts.sum()
    variance = math.fsum(squared_deviations + counts * (means - mean) ** 2) / counts.sum()
    return BandStatistics(float(minima.min()), float(maxima.max()), float(mean), math.sqrt(variance))


class BlockFill(NamedTuple):
    """The height range and filled cells of one block, small enough for a task to return."""

    filled_count: int
    min_height: float
    max_height: float
    offset: tuple[int, int]  # The (row, column) of `sampled_mask` among the raster's sampled cells.
    sampled_mask: np.ndarray  # Whether each sampled cell is filled.

    @classmethod
    def from_heights(cls, heights: np.ndarray, raster: Raster, rows: range, columns: range) -> BlockFill:
        """Return the statistics of `heights`, which cover `rows` and `columns` of `raster`. NaN is empty."""
        stride, is_filled = _compute_sample_stride(raster), ~np.isnan(heights)
        sampled_mask = is_filled[-rows.start % stride :: stride, -columns.start % stride :: stride].copy()
        min_height, max_height = (float(extreme.reduce(heights, axis=None)) for extreme in (np.fmin, np.fmax))
        offset = -(-rows.start // stride), -(-columns.start // stride)
        return cls(int(np.count_nonzero(is_filled)), min_height, max_height, offset, sampled_mask)


class RasterFill:
    """Accumulates the blocks' `BlockFill` statistics, in any order, for the summary of `raster`."""

    def __init__(self, raster: Raster) -> None:
        self._raster, self._filled_count, self._min_height, self._max_height = raster, 0, math.inf, -math.inf
        self._sampled_mask = np.zeros(
            [-(-size // _compute_sample_stride(raster)) for size in raster.shape], bool
        )
        self._has_heights = False

    def add(self, block: BlockFill | None) -> None:
        """Add the statistics of `block`, which is None if the raster has no elevation layer."""
        self._has_heights |= block is not None
        if block and block.filled_count:
            self._filled_count += block.filled_count
            self._min_height, self._max_height = (
                min(self._min_height, block.min_height),
                max(self._max_height, block.max_height),
            )
            (row, column), (row_count, column_count) = block.offset, block.sampled_mask.shape
            self._sampled_mask[row : row + row_count, column : column + column_count] |= block.sampled_mask

    def summarize(self) -> dict[str, Any]:
        """Return the range of `heights`, and the fractions of cells that are `empty` and `empty_enclosed`."""
        if not self._has_heights:
            return {}
        return {
            "heights": [self._min_height, self._max_height] if self._filled_count else None,
            # The polygons of a tile index may overlap.
            "empty": max(1 - self._filled_count / math.prod(self._raster.shape), 0.0),
            "empty_enclosed": 0.0
            if self._sampled_mask.all()
            else float(find_holes(self._sampled_mask).mean()),
        }


def _compute_sample_stride(raster: Raster) -> int:
    """Return the stride that reduces `raster` to one block, in which holes are found in milliseconds."""
    return -(-max(raster.shape) // BLOCK_SIDE)


class Evaluation:
    """One pass over the blocks of `product`. It updates `statistics`, and calls `record_fill` per block.

    `product` may be a tile, whose first cell is at the (column, row) `offset` in the raster of `gridder`.
    """

    def __init__(
        self,
        engine: Engine,
        gridder: Gridder,
        product: Product,
        record_fill: Callable[[BlockFill | None], None],
        offset: tuple[int, int] | None = None,
    ) -> None:
        self.engine, self.product, self.statistics = engine, product, StatisticsAccumulator(product)
        self._gridder, self._record_fill, self._offset = gridder, record_fill, offset

    def encode_blocks[Encoded](self, encode: BlockEncoder[Encoded], halo: int = 0) -> Iterator[Encoded]:
        """Yield the result of `encode` for each block, in any order. Empty blocks may be skipped.

        `encode` also receives up to `halo` rows above the block and columns to its left.
        """
        engine, gridder, product, offset = self.engine, self._gridder, self.product, self._offset or (0, 0)
        windows = TileGrid(BLOCK_SIDE).split_window(product.raster.window)
        if self._offset is None:
            core_windows = {add_leading_halo(window, halo): window for window in windows}
            windows = [
                core_windows[window]
                for window in select_occupied_windows(engine, gridder, list(core_windows))
            ]
            self.statistics.add_unevaluated(
                math.prod(product.raster.shape) - sum(math.prod(window.shape) for window in windows)
            )
        futures = (
            engine.submit("grid", _evaluate_block, gridder, product, encode, offset, halo, block)
            for block in windows
        )
        for _, (block_fill, result) in engine.stream(
            "grid", futures, len(windows), compute_tile_indices(windows, BLOCK_SIDE)
        ):
            self._record_fill(block_fill)
            if result:
                self.statistics.add(result[0])
                yield result[1]

    def compute_blocks(self) -> Blocks:
        """Yield the blocks' values, for a format that only one process can write."""
        return self.encode_blocks(_get_raw_block)


def compute_tile_indices(windows: list[Window], side: int) -> TileIndices:
    """Return the (column, northward row) of `windows` of `side` cells, for the progress map."""
    return [(window.column_start // side, -(window.row_start // side)) for window in windows]


def add_leading_halo(window: Window, halo: int) -> Window:
    """Return `window` with up to `halo` rows and columns before it, none of which is negative."""
    return window.buffer(halo).intersection(window._replace(column_start=0, row_start=0))


def _evaluate_block(
    gridder: Gridder,
    product: Product,
    encode: BlockEncoder[Any],
    offset: tuple[int, int],
    halo: int,
    window: Window,
) -> tuple[BlockFill | None, tuple[list[BlockStatistics | None], Any] | None]:
    """Return the fill statistics of `window` and, unless it is empty, its band statistics and encoding."""
    raster = gridder.raster
    core = window.translate(*offset).intersection(raster.window)
    if core.is_empty:
        return None, None
    outer = add_leading_halo(window, halo).translate(*offset).intersection(raster.window)
    layers, slices = gridder.compute_layers(product.layers, *outer.ranges), core.get_slices(outer)
    heights = dict(zip(product.layers, layers, strict=True)).get("elevation")
    block_fill = None if heights is None else BlockFill.from_heights(heights[slices], raster, *core.ranges)
    if (values := product.encode(layers)) is None:
        return block_fill, None
    encoded = encode(product, *outer.translate(-offset[0], -offset[1]).ranges, values)
    return block_fill, (compute_block_statistics(product, [layer[slices] for layer in values]), encoded)


def _get_raw_block(
    _: Product, rows: range, columns: range, layers: list[np.ndarray]
) -> tuple[range, range, list[np.ndarray]]:
    return rows, columns, layers
