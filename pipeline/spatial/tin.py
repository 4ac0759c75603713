"""Interpolation on a triangulated irregular network (TIN).

A TIN is an array of faces of shape (m, 3, 3): the x, y and z of three corners, in either order of rotation.
"""

import math

import numpy as np

from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex, find_row_span, locate_cell
from pipeline.spatial.columns import XY, X, Y, Z
from terrafit_support.jit import exact_kernel

# A point this far outside a face, in map units, is on it. That covers the rounding of map coordinates, which
# would otherwise leave a point on a shared edge outside both faces.
EDGE_MARGIN = 1e-7


def compute_plan_areas(faces: np.ndarray) -> np.ndarray:
    """Return the horizontal areas (m,) of `faces` (m, 3, 3), which are negative for clockwise ones."""
    (bx, cx), (by, cy) = (faces[:, 1:, XY] - faces[:, :1, XY]).T
    areas: np.ndarray = (bx * cy - by * cx) / 2
    return areas


def interpolate_faces(faces: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the height of the highest of `faces` (m, 3, 3) at `x` and `y` (n,), and NaN outside them."""
    heights, indices = np.full(len(x), np.nan), np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(indices):
        bounds = Box.from_points(points := np.column_stack([x[indices], y[indices]]))
        index = CellIndex.from_points(points, bounds.longer_side / math.sqrt(len(points)), bounds=bounds)
        heights[indices[index.order]] = _interpolate_sorted(np.ascontiguousarray(faces), index, *bounds)
    return heights


@exact_kernel
def _compute_strip_extent(corners: np.ndarray, south: float, north: float) -> tuple[float, float]:
    """Return the least and greatest x of the triangle `corners` (3, 3), for y from `south` to `north`.

    The range is widened by EDGE_MARGIN. It is infinite and inverted if the triangle lies outside that strip.
    """
    west, east = np.inf, -np.inf
    for side in range(3):
        x, y, end_x, end_y = corners[side, X], corners[side, Y], corners[side - 1, X], corners[side - 1, Y]
        low, high = max(min(y, end_y), south), min(max(y, end_y), north)
        if low <= high:
            run = (end_x - x) / (end_y - y) if end_y != y else 0.0
            first, last = x + (low - y) * run, x + (high - y) * run
            west, east = min(west, first, last), max(east, first, last)
    return west - EDGE_MARGIN, east + EDGE_MARGIN


@exact_kernel
def _interpolate_sorted(
    faces: np.ndarray, index: CellIndex, west: float, south: float, east: float, north: float
) -> np.ndarray:
    points, heights = index.points, np.full(len(index.points), np.nan)
    for face in range(len(faces)):
        ax, bx, cx = faces[face, 0, X], faces[face, 1, X], faces[face, 2, X]
        ay, by, cy = faces[face, 0, Y], faces[face, 1, Y], faces[face, 2, Y]
        min_y, max_y = min(ay, by, cy) - EDGE_MARGIN, max(ay, by, cy) + EDGE_MARGIN
        min_x, max_x = min(ax, bx, cx) - EDGE_MARGIN, max(ax, bx, cx) + EDGE_MARGIN
        if min_y > north or max_y < south or min_x > east or max_x < west:
            continue
        corners, sign = faces[face], np.sign((bx - ax) * (cy - ay) - (by - ay) * (cx - ax))
        margin = EDGE_MARGIN * (max_x - min_x + max_y - min_y)
        for row in range(locate_cell(index, ax, min_y)[0], locate_cell(index, ax, max_y)[0] + 1):
            y = (index.first_row + row - index.edge_shift) * index.cell_size
            first, last = _compute_strip_extent(corners, y - EDGE_MARGIN, y + index.cell_size + EDGE_MARGIN)
            columns = locate_cell(index, first, y)[1], locate_cell(index, last, y)[1]
            for point in range(*find_row_span(index, row, *columns)):
                u, v = points[point, X], points[point, Y]
                a = sign * ((bx - u) * (cy - v) - (by - v) * (cx - u))
                b = sign * ((cx - u) * (ay - v) - (cy - v) * (ax - u))
                c = sign * ((ax - u) * (by - v) - (ay - v) * (bx - u))
                if sign and min(a, b, c) >= -margin and min_x <= u <= max_x and min_y <= v <= max_y:
                    a, b, c = max(a, 0), max(b, 0), max(c, 0)
                    rise = b * (corners[1, Z] - corners[0, Z]) + c * (corners[2, Z] - corners[0, Z])
                    heights[point] = np.fmax(heights[point], corners[0, Z] + rise / (a + b + c))
    return heights
