"""Detection of no-data markers, such as a height of -999, by comparison with the surrounding heights.

An input chunk may contain only markers, so the test runs on the whole survey after it is read.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy import ndimage

from pipeline.ingest.chunks import NO_DATA, ChunkResult
from pipeline.ingest.spills import EXCLUDED, RowFormat, Spill, SpillWriter, delete_spills, read_points_in_box
from pipeline.runtime.engine import Engine
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.morphology import dilate_square, erode_square
from pipeline.store.files import PENDING, Files
from pipeline.store.keys import compute_key

# This limits the grid of height ranges to 4 MB.
MAX_CELLS_PER_SIDE = 512


class NoDataParameters(NamedTuple):
    """The thresholds of the test for no-data markers."""

    # Height ranges are computed in cells about this many point spacings wide.
    cell_spacings: int = 2
    # A height is valid if its distance from its neighbours' range is at most the size of that range plus this
    # fraction of its own magnitude. A heuristic, checked on ship tracks off Baja California, whose 23 depths
    # of -999 m are all kept.
    relative_tolerance: float = 0.05


NO_DATA_PARAMETERS = NoDataParameters()


class _HeightGrid(NamedTuple):
    extent: Box
    cells_per_side: int

    def compute_cell_indices(self, points: np.ndarray) -> np.ndarray:
        """Return the flat index of the cell of each of `points`."""
        fractions = (points[:, XY] - self.extent[:2]) / (self.extent.longer_side or 1.0)
        cells = np.minimum(fractions * self.cells_per_side, self.cells_per_side - 1).astype(np.intp)
        indices: np.ndarray = cells[:, X] * self.cells_per_side + cells[:, Y]
        return indices


def drop_no_data_markers(
    engine: Engine, files: Files, chunks: Sequence[ChunkResult], row_format: RowFormat
) -> list[ChunkResult]:
    """Return `chunks` with each ambiguous point either added to the spills or counted as dropped."""
    if not (ambiguous := [spill for chunk in chunks for spill in chunk.ambiguous_spills]):
        return list(chunks)
    unambiguous = [spill for chunk in chunks for spill in chunk.spills if spill.point_class != EXCLUDED]
    extent = Box.union(np.array([spill.extent for spill in unambiguous + ambiguous]))
    cells_per_side = math.ceil(
        math.sqrt(sum(spill.size for spill in unambiguous + ambiguous)) / NO_DATA_PARAMETERS.cell_spacings
    )
    grid = _HeightGrid(extent, min(cells_per_side, MAX_CELLS_PER_SIDE))
    limits = _compute_neighbourhood_ranges(engine, files, unambiguous, row_format.column_count, grid)
    valid_spills = iter(
        engine.map("find no-data", _filter_ambiguous_spill, ambiguous, files, row_format, grid, limits)
    )
    if drafts := [spill for spill in ambiguous if not spill.name.startswith(PENDING)]:
        delete_spills(engine, files, drafts)  # A resumed job needs the others.
    resolved = []
    for chunk in chunks:
        accepted = [spill for _ in chunk.ambiguous_spills for spill in next(valid_spills)]
        marker_count = sum(spill.size for spill in chunk.ambiguous_spills) - sum(
            spill.size for spill in accepted
        )
        dropped = chunk.dropped + Counter({NO_DATA: marker_count})
        resolved.append(chunk._replace(spills=chunk.spills + accepted, ambiguous_spills=[], dropped=dropped))
    return resolved


def _compute_neighbourhood_ranges(
    engine: Engine, files: Files, spills: list[Spill], column_count: int, grid: _HeightGrid
) -> np.ndarray:
    """Return the minimum and maximum z around each cell's nearest occupied cell, with shape (2, cells)."""
    low, high = np.full(grid.cells_per_side**2, np.inf), np.full(grid.cells_per_side**2, -np.inf)
    futures = (
        engine.submit("find no-data", _compute_cell_ranges, spill.name, files, column_count, grid)
        for spill in spills
    )
    for _, (indices, lows, highs) in engine.stream("find no-data", futures, len(spills)):
        low[indices], high[indices] = np.minimum(low[indices], lows), np.maximum(high[indices], highs)
    if not spills:
        return np.full((2, grid.cells_per_side**2), np.nan)
    lowest, highest = low.reshape(grid.cells_per_side, -1), high.reshape(grid.cells_per_side, -1)
    _, (columns, rows) = ndimage.distance_transform_edt(np.isinf(lowest), return_indices=True)
    ranges = np.stack([erode_square(lowest), dilate_square(highest)])
    return ranges[:, columns.ravel(), rows.ravel()]


def _compute_cell_ranges(
    name: str, files: Files, column_count: int, grid: _HeightGrid
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the cell indices that the spill `name` occupies, and the minimum and maximum z in each."""
    points = read_points_in_box(files, [name], UNBOUNDED_BOX, column_count)
    low, high = np.full(grid.cells_per_side**2, np.inf), np.full(grid.cells_per_side**2, -np.inf)
    np.minimum.at(low, indices := grid.compute_cell_indices(points), points[:, Z])
    np.maximum.at(high, indices, points[:, Z])
    occupied = np.flatnonzero(np.isfinite(low))
    return occupied, low[occupied], high[occupied]


def _filter_ambiguous_spill(
    spill: Spill, files: Files, row_format: RowFormat, grid: _HeightGrid, limits: np.ndarray
) -> list[Spill]:
    points = read_points_in_box(files, [spill.name], UNBOUNDED_BOX, row_format.column_count)
    (low, high), heights = limits[:, grid.compute_cell_indices(points)], points[:, Z]
    tolerance = high - low + NO_DATA_PARAMETERS.relative_tolerance * np.abs(heights)
    is_valid = np.maximum(low - heights, heights - high) <= tolerance
    key = (
        compute_key(spill.name, np.packbits(is_valid).tobytes().hex())
        if spill.name.startswith(PENDING)
        else None
    )
    writer = SpillWriter(files, len(spill.sample), key, row_format.has_weights)
    if completed := writer.load_checkpoint():
        return completed[0]
    accepted = [writer.write_spill(spill.point_class, points[is_valid])] if is_valid.any() else []
    writer.save_checkpoint(accepted)
    return accepted
