"""A GeoTIFF's compressed chunks at every level, computed by tasks and spooled to disk until all are complete.

A block's task compresses the chunks of its level and the next, and returns its cells at the level after that
as a sub-block. Sixteen sub-blocks form a block of that level, which another task processes in the same way.
Overview cells straddle block edges, so each block has a halo above it and to its left.
"""

from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from pipeline.products.rasters.evaluation import Evaluation, add_leading_halo
from pipeline.products.rasters.product import CHUNK_SIDE, Product, move_off_nodata
from pipeline.products.rasters.writers.chunks import apply_float_predictor, deflate_array, split_chunks
from pipeline.products.rasters.writers.cog_layout import CogLevel, add_chunk_framing
from pipeline.products.rasters.writers.overviews import halve_range, resample_bands
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window

# A task writes the levels at which its block is still at least a whole chunk.
LEVELS_PER_TASK = (BLOCK_SIDE // CHUNK_SIDE).bit_length()
REDUCTION_FACTOR = 2**LEVELS_PER_TASK
HALO = REDUCTION_FACTOR - 1  # In cells. Each level needs one cell before the block in the level below it.
SUBBLOCK_SIDE = BLOCK_SIDE // REDUCTION_FACTOR
BlockIndex = tuple[int, int]  # (row, column)
# The shape, and the (offset, size) in the spool, of each block's sub-block.
SubblockSpans = dict[BlockIndex, tuple[tuple[int, ...], tuple[int, int]]]


class CompressedBlock(NamedTuple):
    """The result of one block's task."""

    block: BlockIndex
    chunks: dict[tuple[int, int, int], bytes]  # Keyed by (level, row, column).
    subblock: np.ndarray | None  # The bands at the next level to compute, with NaN as nodata.


class Pyramid:
    """The chunks of every level of `product`, stored in the file `spool` in order of completion."""

    def __init__(self, product: Product, spool: IO[bytes]) -> None:
        self._product, self._spool, self._shapes = product, spool, _compute_level_shapes(product)
        grids = [[-(-size // CHUNK_SIDE) for size in shape] for shape in self._shapes]
        self._spans = [np.zeros((*grid, 2), np.int64) for grid in grids]  # The (offset, size) of each chunk.

    def build(self, evaluation: Evaluation) -> bool:
        """Compute and spool every chunk of `evaluation`. Return whether any cell has a value."""
        engine, subblocks = (
            evaluation.engine,
            self._write_blocks(evaluation.encode_blocks(_compress_layers, HALO)),
        )
        for level in range(LEVELS_PER_TASK, len(self._shapes), LEVELS_PER_TASK):
            blocks = _find_blocks(self._shapes[level], subblocks)
            futures = (
                engine.submit_data(
                    "overviews",
                    _compress_block,
                    self._assemble_block(level, block, subblocks),
                    self._product,
                    level,
                    block,
                )
                for block in blocks
            )
            subblocks = self._write_blocks(
                compressed for _, compressed in engine.stream("overviews", futures, len(blocks))
            )
        has_values = bool(self._spans[0].any())
        self._fill_missing_chunks()
        return has_values

    def list_levels(self) -> list[CogLevel]:
        """Return the shape and chunk sizes of each level, starting with the full resolution."""
        return [
            CogLevel(shape, spans[..., 1].ravel())
            for shape, spans in zip(self._shapes, self._spans, strict=True)
        ]

    def read_chunks(self) -> Iterator[bytes]:
        """Yield the chunks in file order: the coarsest level first, and row-major within a level."""
        for spans in reversed(self._spans):
            for span in spans[spans[..., 1] > 0].tolist():
                yield self._read(*span)

    def _write_blocks(self, blocks: Iterator[CompressedBlock]) -> SubblockSpans:
        """Append the chunks and sub-blocks of `blocks` to the spool, and return the sub-blocks' spans."""
        subblocks: SubblockSpans = {}
        for block, chunks, subblock in blocks:
            for (level, *chunk_index), chunk in chunks.items():
                self._spans[level][tuple(chunk_index)] = self._write(chunk)
            if subblock is not None:
                subblocks[block] = subblock.shape, self._write(subblock.tobytes())
        return subblocks

    def _assemble_block(self, level: int, block: BlockIndex, subblocks: SubblockSpans) -> np.ndarray:
        """Return `block` of `level` with its halo, from the preceding row and column of `subblocks`."""
        bands = _create_empty_bands(self._product, (BLOCK_SIDE + SUBBLOCK_SIDE,) * 2)
        first_row, first_column = (REDUCTION_FACTOR * index - 1 for index in block)
        for row, column in np.ndindex(REDUCTION_FACTOR + 1, REDUCTION_FACTOR + 1):
            if entry := subblocks.get((first_row + row, first_column + column)):
                (shape, span), top, left = entry, row * SUBBLOCK_SIDE, column * SUBBLOCK_SIDE
                subblock = np.frombuffer(self._read(*span), np.float32).reshape(shape)
                bands[:, top : top + shape[1], left : left + shape[2]] = subblock
        rows, columns = _get_window(self._shapes[level], block)
        top, left = rows.start - first_row * SUBBLOCK_SIDE, columns.start - first_column * SUBBLOCK_SIDE
        return bands[:, top : top + len(rows), left : left + len(columns)].copy()

    def _fill_missing_chunks(self) -> None:
        """Point the chunks that no task computed at one constant chunk, unless most chunks are empty.

        GDAL reads an omitted chunk as nodata, but not all programs do, and a count layer must be 0 there.
        """
        missing = [spans[..., 1] == 0 for spans in self._spans]
        may_be_sparse = np.isnan(_create_empty_bands(self._product, (1, 1))).all() and missing[0].mean() > 0.5
        if missing[0].any() and not may_be_sparse:
            span = self._write(
                _compress_chunk(_create_empty_bands(self._product, (CHUNK_SIDE, CHUNK_SIDE)), self._product)
            )
            for spans, mask in zip(self._spans, missing, strict=True):
                spans[mask] = span

    def _write(self, data: bytes) -> tuple[int, int]:
        return self._spool.seek(0, 2), self._spool.write(data)

    def _read(self, offset: int, size: int) -> bytes:
        self._spool.seek(offset)
        return self._spool.read(size)


def _compute_level_shapes(product: Product) -> list[tuple[int, int]]:
    """Return the (rows, columns) of each level of `product`, down to one chunk.

    A shoal-safe product has no overviews, because averaging would hide shoals.
    """
    shapes = [product.raster.shape]
    while max(shapes[-1]) > CHUNK_SIDE and not product.tags.get("shoal_safe"):
        shapes.append((-(-shapes[-1][0] // 2), -(-shapes[-1][1] // 2)))
    return shapes


def _get_window(level_shape: tuple[int, int], block: BlockIndex) -> list[range]:
    """Return the rows and columns of a block and its halo."""
    window = TileGrid(BLOCK_SIDE, bounds=Window.from_shape(level_shape)).get_window(block[::-1])
    return list(add_leading_halo(window, HALO).ranges)


def _find_blocks(level_shape: tuple[int, int], subblocks: SubblockSpans) -> list[BlockIndex]:
    """Return the blocks of a level that have any of `subblocks` in them or in their halo."""
    blocks = {
        ((row + row_offset) // REDUCTION_FACTOR, (column + column_offset) // REDUCTION_FACTOR)
        for row, column in subblocks
        for row_offset, column_offset in np.ndindex(2, 2)
    }
    return sorted(block for block in blocks if (np.multiply(block, BLOCK_SIDE) < level_shape).all())


def _create_empty_bands(product: Product, shape: tuple[int, ...]) -> np.ndarray:
    """Return bands of `shape` with the value of unevaluated cells: NaN, or 0 for an integer layer."""
    nan_flags = [product.get_fill_value(layer) is not None or product.nodata == 0 for layer in product.layers]
    return np.stack([np.full(shape, np.nan if is_nan else 0, np.float32) for is_nan in nan_flags])


def _compress_layers(
    product: Product, rows: range, columns: range, layers: list[np.ndarray]
) -> CompressedBlock:
    block = rows[-1] // BLOCK_SIDE, columns[-1] // BLOCK_SIDE
    window = _get_window(product.raster.shape, block)
    bands = _create_empty_bands(product, tuple(map(len, window)))
    top, left = rows.start - window[0].start, columns.start - window[1].start
    for band, values in zip(bands[:, top : top + len(rows), left : left + len(columns)], layers, strict=True):
        band[:] = values
        # All bands share one nodata value. If it is 0, a count of 0 may be read as nodata.
        if product.nodata == 0 or values.dtype.kind == "f":
            band[band == product.nodata] = np.nan
    return _compress_block(bands, product, 0, block)


def _compress_block(
    bands: np.ndarray, product: Product, first_level: int, block: BlockIndex
) -> CompressedBlock:
    """Compress `block` of `first_level`, and its first overview. `bands` include the halo."""
    shapes, chunks = _compute_level_shapes(product), {}
    window = _get_window(shapes[first_level], block)
    methods = [product.get_resampling(layer) for layer in product.layers]
    for level in range(first_level, first_level + LEVELS_PER_TASK):
        top, left = (index * BLOCK_SIDE >> (level - first_level) for index in block)
        core = bands[:, top - window[0].start :, left - window[1].start :]
        for row, column, chunk in split_chunks(core, CHUNK_SIDE, np.nan):
            chunks[level, top // CHUNK_SIDE + row, left // CHUNK_SIDE + column] = _compress_chunk(
                chunk, product
            )
        if level + 1 == len(shapes):
            return CompressedBlock(block, chunks, None)
        bands, window = resample_bands(bands, window, shapes[level], methods), list(map(halve_range, window))
    return CompressedBlock(block, chunks, bands)


def _compress_chunk(chunk: np.ndarray, product: Product) -> bytes:
    if not np.isnan(product.nodata):
        move_off_nodata(chunk := chunk.copy(), product.nodata, product.reference.up_sign)
        chunk[np.isnan(chunk)] = product.nodata
    return add_chunk_framing(deflate_array(apply_float_predictor(chunk)))
