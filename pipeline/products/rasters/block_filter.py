"""Finding the blocks of a raster that can have values, so that the area between distant sites is skipped."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from pipeline.products.rasters.coverage import Coverage
from pipeline.products.rasters.gridder import Gridder
from pipeline.runtime.batches import split_rows
from pipeline.runtime.engine import SMALL_ITEMS_PER_TASK, Engine
from pipeline.spatial.boxes import UNBOUNDED_BOX
from pipeline.spatial.raster import Raster
from pipeline.spatial.tiling import BLOCK_SIDE, Window
from pipeline.store.points import Part, PointSet

MAX_UNFILTERED_WINDOWS = 16  # A heuristic: so few windows are faster to evaluate than to filter.
MASK_CELL_SIDE = 256  # The side of one cell of the occupancy mask, in raster cells.
# A generous bound on a reprojected edge's curvature, as a fraction of the box's size.
REPROJECTION_MARGIN = 0.05


def select_occupied_windows(engine: Engine, gridder: Gridder, windows: Sequence[Window]) -> list[Window]:
    """Return the `windows` near the points or water of `gridder`, and always the first.

    No layer has a value in the others.
    """
    if len(windows) <= MAX_UNFILTERED_WINDOWS:
        return list(windows)
    is_occupied = np.any(
        [_flag_occupied_windows(engine, source, windows) for source in gridder.list_coverage_gridders()],
        axis=0,
    )
    return list(compress(windows, [True, *is_occupied[1:]]))


def _flag_occupied_windows(engine: Engine, gridder: Gridder, windows: Sequence[Window]) -> list[bool]:
    if gridder.max_gap == math.inf:
        return [True] * len(windows)
    model, layout = gridder.model, gridder.layout
    gap = Coverage(model, layout, gridder.max_gap).max_distance
    boxes = np.concatenate([_compute_point_boxes(engine, gridder), model.water.boxes])
    boxes += np.array([-1, -1, 1, 1]) * (gap + 4 * max(layout.cell_size))
    corners = layout.view.convert_xy(boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2))[:, :2].reshape(
        -1, 4, 2
    )
    if not np.isfinite(corners).all():
        return [True] * len(windows)
    margin = REPROJECTION_MARGIN * np.ptp(corners, axis=1) if layout.view.crs_pair_2d else 0
    occupancy = _rasterize_boxes(layout.raster, corners.min(axis=1) - margin, corners.max(axis=1) + margin)
    return [
        bool(occupancy[_to_mask_slice(window.rows), _to_mask_slice(window.columns)].any())
        for window in windows
    ]


def _compute_point_boxes(engine: Engine, gridder: Gridder) -> np.ndarray:
    """Return small boxes (n, 4) that contain all the returns, in the store's coordinates."""
    files, surveys = gridder.model.points.files, gridder.model.manifest.surveys
    points = PointSet(
        files, PointSet.from_fitted(files, surveys).names + PointSet.from_nonground(files, surveys).names
    )
    extents, cell_size = points.extents, max(gridder.layout.cell_size)
    is_wide = _compute_longer_sides(extents) > 2 * BLOCK_SIDE * cell_size
    wide_parts = list(compress(points.find_parts(UNBOUNDED_BOX), is_wide))
    batches = [wide_parts[start:stop] for start, stop in split_rows(len(wide_parts), SMALL_ITEMS_PER_TASK)]
    return np.concatenate(
        [extents[~is_wide], *engine.map("reach", _compute_part_boxes, batches, MASK_CELL_SIDE * cell_size)]
    )


def _compute_part_boxes(parts: list[Part], side: float) -> np.ndarray:
    """Return squares of twice `side` that contain the points of `parts`. Only wider buckets are read."""
    corners = []
    for part in parts:
        is_wide = _compute_longer_sides(part.buckets) > side
        corners.append(part.buckets[~is_wide, :2])
        if is_wide.any():
            corners.append(part.read_buckets(is_wide)[0][:, :2])
    min_corners = np.unique(np.floor(np.concatenate(corners) / side), axis=0)
    boxes: np.ndarray = np.hstack([min_corners, min_corners + 2]) * side
    return boxes


def _compute_longer_sides(boxes: np.ndarray) -> np.ndarray:
    lengths: np.ndarray = (boxes[:, 2:4] - boxes[:, :2]).max(axis=1)
    return lengths


def _rasterize_boxes(raster: Raster, min_corners: np.ndarray, max_corners: np.ndarray) -> np.ndarray:
    """Return the occupancy mask of `raster` for the boxes from `min_corners` to `max_corners` (n, 2)."""
    (bottom, left), (top, right) = (
        np.array(raster.locate_cells(*corners.T)) // MASK_CELL_SIDE for corners in (min_corners, max_corners)
    )
    mask = np.zeros([-(-size // MASK_CELL_SIDE) for size in raster.shape], bool)
    inside = raster.bounds.intersects(np.hstack([min_corners, max_corners]))
    for north, south, west, east in np.unique(np.column_stack([top, bottom, left, right])[inside], axis=0):
        mask[north : south + 1, west : east + 1] = True
    return mask


def _to_mask_slice(cells: range) -> slice:
    return slice(max(cells.start, 0) // MASK_CELL_SIDE, -(-cells.stop // MASK_CELL_SIDE))
