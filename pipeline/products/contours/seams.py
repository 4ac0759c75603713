"""Tracing an output's blocks as tasks, and joining their lines across the seams between them."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.products.contours.contourer import Contourer
from pipeline.products.contours.joining import (
    ContourLines,
    compute_offsets,
    decode_key_rows,
    find_chains,
    get_chain_ends,
    join_segments,
)
from pipeline.products.rasters.block_filter import select_occupied_windows
from pipeline.runtime.engine import Engine
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window

# Joined lines go to the writer in batches of about this many vertices. It is a heuristic: each batch is
# copied several times before it reaches the file.
VERTICES_PER_BATCH = 200_000
VERTEX_DTYPE = np.dtype((float, 3))  # Column, row and clearance.
# A segment in the spill file: its end keys, level index, byte position and vertex count.
SEGMENT_DTYPE = np.dtype(
    [("ends", np.int64, 2), ("level", np.int64), ("position", np.int64), ("size", np.int64)]
)


def trace_complete_lines(
    engine: Engine, contourer: Contourer, directory: Path | None
) -> Iterator[ContourLines]:
    """Yield batches of the complete contours of `contourer`, in an order independent of the workers.

    The spill file goes in `directory`, or in the system's temporary directory if that is None.
    """
    raster = contourer.raster
    with tempfile.TemporaryFile(dir=directory) as file:
        spill, seam_row = SegmentSpill(file, raster.columns), 0
        for block, strips in _trace_blocks(engine, contourer):
            if block.row_start > seam_row:
                yield from spill.pop_complete_lines(seam_row := block.row_start)
            for lines in strips:
                spill.add(lines.select(~lines.is_closed))
                yield lines.select(lines.is_closed)
        yield from spill.pop_complete_lines(raster.rows)


def _trace_blocks(engine: Engine, contourer: Contourer) -> Iterator[tuple[Window, Iterator[ContourLines]]]:
    """Yield each block that may have lines, in order, with the lines of each of its strips."""
    # Neighbouring blocks share the nodes on their seam.
    cells = TileGrid(BLOCK_SIDE).split_window(contourer.raster.window.pad(0, -1))
    blocks = select_occupied_windows(engine, contourer.gridder, [window.pad(0, 1) for window in cells])

    def trace_strips(lines: ContourLines | None, remainder: Window | None) -> Iterator[ContourLines]:
        yield from [lines] if lines else []
        while remainder:
            future = engine.submit("contours", Contourer.trace_block, contourer, remainder)
            lines, remainder = engine.gather("dense block", [future], 1)[0]
            yield from [lines] if lines else []

    futures = (engine.submit("contours", Contourer.trace_block, contourer, block) for block in blocks)
    pending, next_index = {}, 0
    for index, result in engine.stream("contours", futures, len(blocks)):
        pending[index] = result
        while next_index in pending:
            yield blocks[next_index], trace_strips(*pending.pop(next_index))
            next_index += 1


class SegmentSpill:
    """Segments of lines that may continue in another block, in a grid `column_count` nodes wide.

    Their vertices are spilled to `file`, because one contour can cross the whole surface.
    """

    def __init__(self, file: IO[bytes], column_count: int) -> None:
        self._file, self._column_count, self._tables = file, column_count, [np.empty(0, SEGMENT_DTYPE)]

    def add(self, segments: ContourLines) -> None:
        """Append the open `segments` to the spill file."""
        table = np.empty(len(segments.level_indices), SEGMENT_DTYPE)
        table["ends"], table["level"], table["size"] = (
            segments.ends,
            segments.level_indices,
            np.diff(segments.offsets),
        )
        table["position"] = self._file.seek(0, os.SEEK_END) + segments.offsets[:-1] * VERTEX_DTYPE.itemsize
        self._file.write(segments.vertices.tobytes())
        self._tables.append(table)

    def pop_complete_lines(self, seam_row: int) -> Iterator[ContourLines]:
        """Yield and remove the lines that are complete, once all blocks above `seam_row` are added."""
        table = np.concatenate(self._tables)
        order, chain_offsets = find_chains(table["ends"])
        ends, lengths = get_chain_ends(table["ends"], order, chain_offsets), np.diff(chain_offsets)
        is_complete = (ends[:, 0] == ends[:, 1]) | (decode_key_rows(ends, self._column_count) < seam_row).all(
            axis=1
        )
        is_popped = is_complete.repeat(lengths)
        table, self._tables = table[order[is_popped]], [table[order[~is_popped]]]
        # Start a batch at the first line after each multiple of `VERTICES_PER_BATCH`.
        line_starts = compute_offsets(lengths[is_complete])[:-1]
        batch_indices = compute_offsets(table["size"])[line_starts] // VERTICES_PER_BATCH
        for batch in np.split(table, line_starts[1:][np.diff(batch_indices) > 0]):
            yield join_segments(self._read_segments(batch))

    def _read_segments(self, table: np.ndarray) -> ContourLines:
        data = bytearray()
        for position, size in table[["position", "size"]].tolist():
            self._file.seek(position)
            data += self._file.read(size * VERTEX_DTYPE.itemsize)
        return ContourLines(
            np.frombuffer(data, VERTEX_DTYPE), compute_offsets(table["size"]), table["level"], table["ends"]
        )
