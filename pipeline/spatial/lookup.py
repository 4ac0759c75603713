"""Vectorized lookups at many points: the boxes that contain them, and the values of a grid or a mask."""

from collections.abc import Iterator

import numpy as np

from pipeline.spatial.boxes import Box
from terrafit_support.jit import exact_kernel

# Sorting the points costs about as much as testing them all against this many boxes.
MIN_BOXES_TO_SORT = 24


def group_points_by_box(x: np.ndarray, y: np.ndarray, boxes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each of `boxes` that contains points, and those points' indices in `x` and `y`.

    `x` and `y` have shape (n,). `boxes` has rows of (west, south, east, north, ...).
    """
    if not (len(x) and len(boxes)):
        return
    extent = Box(np.fmin.reduce(x), np.fmin.reduce(y), np.fmax.reduce(x), np.fmax.reduce(y))
    candidate_indices = np.flatnonzero(extent.intersects(boxes))
    order = np.argsort(x) if len(candidate_indices) >= MIN_BOXES_TO_SORT else None
    if order is not None:
        x, y = x[order], y[order]
    for box_index in candidate_indices.tolist():
        box = Box(*boxes[box_index, :4])
        if order is None:
            rows = box.find_points(x, y)
        else:
            strip = slice(x.searchsorted(box.west), x.searchsorted(box.east, "right"))
            rows = order[strip][box.find_points(x[strip], y[strip])]
        if len(rows):
            yield box_index, rows


def flag_boxes_on_mask(mask: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return whether each of `boxes` touches a true cell of the 2-D `mask`.

    `boxes` has rows of (least column, least row, greatest column, greatest row), in fractional cells.
    """
    limits = np.tile(mask.shape[::-1], 2)
    windows = np.clip(np.floor(boxes) + np.array([0, 0, 1, 1]), 0, limits).astype(np.int64)
    return _flag_windows(np.ascontiguousarray(mask), mask.any(axis=1), windows)


@exact_kernel
def _flag_windows(mask: np.ndarray, is_row_used: np.ndarray, windows: np.ndarray) -> np.ndarray:
    flags = np.zeros(len(windows), np.bool_)
    for index in range(len(windows)):
        column_start, row_start, column_stop, row_stop = windows[index]
        for row in range(row_start, row_stop):
            if is_row_used[row] and not flags[index]:
                cells, is_touched = mask[row, column_start:column_stop], False
                for column in range(len(cells)):
                    is_touched |= cells[column]
                flags[index] = is_touched
    return flags


def interpolate_bilinear(grid: np.ndarray, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Interpolate `grid` at fractional `columns` and `rows`, extending its edge values outward.

    Between equal values the result is exact.
    """
    columns, rows = np.clip(columns, 0, grid.shape[1] - 1), np.clip(rows, 0, grid.shape[0] - 1)
    left, below = (
        np.minimum(columns.astype(np.intp), grid.shape[1] - 2),
        np.minimum(rows.astype(np.intp), grid.shape[0] - 2),
    )
    first, column_fraction = below * grid.shape[1] + left, columns - left

    def interpolate_row(start: np.ndarray) -> np.ndarray:
        west: np.ndarray = grid.take(start).astype(float)
        row_values: np.ndarray = west + column_fraction * (grid.take(start + 1) - west)
        return row_values

    south = interpolate_row(first)
    values: np.ndarray = south + (rows - below) * (interpolate_row(first + grid.shape[1]) - south)
    return values
