"""Tracing the contours of one block of heights by marching squares, for all levels in one pass.

A line is followed from edge to edge. An edge is (row, column, row step, column step): its higher node, and
the step to its lower one. With row 0 at the top, higher ground is on a line's right. ContourPy gives the same
lines, but scans every cell once for each level, which takes several times as long.
"""

import numpy as np

from pipeline.products.contours.joining import CLEARANCE, COLUMN, ROW, ContourLines, compute_end_keys
from pipeline.spatial.tiling import Window
from terrafit_support.jit import exact_kernel

# A height on a level is moved this far from it, in height units. It is a heuristic: above the rounding error
# of a flat surface, and a tenth of the minimum interval.
LEVEL_TOLERANCE = 1e-4

type Edge = tuple[int, int, int, int]


@exact_kernel
def move_off_levels(heights: np.ndarray, levels: np.ndarray, side: float, tolerance: float) -> np.ndarray:
    """Move the heights that are on a level just above it (`side` 1) or below it (-1), in place.

    A height is on a level from `tolerance` on the other side of it to LEVEL_TOLERANCE on this side. A plateau
    or level water then has one contour, along its edge, and no line passes through a node, where it could
    touch itself. `levels` ascend. Return each node's band, which is the number of levels below it, or -1 if
    its height is NaN.
    """
    above, below = (LEVEL_TOLERANCE, tolerance) if side > 0 else (tolerance, LEVEL_TOLERANCE)
    bounds = np.full(len(levels) + 2, np.inf)
    bounds[0] = -np.inf
    for k in range(len(levels)):
        bounds[k + 1] = levels[k]
    # Band k lies between bounds[k] and bounds[k + 1]. Most nodes are in the band of the previous one.
    bands, band, low, high = np.empty(heights.shape, np.int32), 0, np.inf, -np.inf
    for i in range(heights.shape[0]):
        for j in range(heights.shape[1]):
            z = heights[i, j]
            if low <= z <= high:
                bands[i, j] = band
            elif np.isnan(z):
                bands[i, j] = -1
            else:
                while z >= bounds[band + 1]:
                    band += 1
                while z < bounds[band]:
                    band -= 1
                low, high, bands[i, j] = bounds[band] + above, bounds[band + 1] - below, band
                if not low <= z <= high:
                    bound = band + (z >= low)
                    heights[i, j], bands[i, j] = bounds[bound] + side * LEVEL_TOLERANCE, bound - (side < 0)
    return bands


@exact_kernel
def count_crossings(bands: np.ndarray, window: Window) -> np.ndarray:
    """Return, for each row of `window`, how often levels cross its edges and those from the row above.

    `bands` is from `move_off_levels`. Each crossing is one vertex.
    """
    counts = np.zeros(window.row_stop - window.row_start, np.int64)
    for row in range(window.row_start, window.row_stop):
        current = bands[row, window.column_start : window.column_stop]
        upper = bands[max(row - 1, window.row_start), window.column_start : window.column_stop]
        for others in (upper, current[1:]):
            count = 0
            for j in range(len(others)):
                count += abs(current[j] - others[j]) * (min(current[j], others[j]) >= 0)
            counts[row - window.row_start] += count
    return counts


def trace_lines(
    heights: np.ndarray,
    bands: np.ndarray,
    window: Window,
    levels: np.ndarray,
    level_indices: np.ndarray,
    min_step: float,
    origin: tuple[int, int],
    column_count: int,
) -> tuple[ContourLines, np.ndarray]:
    """Return the contours in `window` of `heights`, and the first edge of each, with shape (lines, 4).

    `bands` is from `move_off_levels`. `levels` ascend at least `min_step` apart, and `level_indices` label
    them. `heights[0, 0]` is at `origin`, as (row, column), in a grid `column_count` nodes wide. Lines end
    where a height is NaN.
    """
    crossing_count = int(count_crossings(bands, window).sum())
    vertices, offsets, positions, end_edges = _trace_window(
        heights, bands, window, levels, float(min_step), origin, crossing_count
    )
    indices, steps = level_indices[positions], end_edges[..., 2:]
    nodes = end_edges[..., :2] + np.minimum(steps, 0) + origin
    ends = compute_end_keys(nodes, steps[..., 0] != 0, indices[:, None], column_count)
    return ContourLines(vertices, offsets, indices, ends), end_edges[:, 0].copy()


@exact_kernel
def follow_line(
    heights: np.ndarray, window: Window, level: float, start: Edge, edges: np.ndarray
) -> tuple[int, bool]:
    """Fill `edges` (n, 4) from `start` along the contour of `level`, until it closes or leaves `window`.

    It also ends at a NaN. Return the edge count and whether it closed, in which case `start` is repeated.
    """
    (row, column, row_step, column_step), count = start, 0
    while True:
        edges[count, 0], edges[count, 1], edges[count, 2], edges[count, 3] = (
            row,
            column,
            row_step,
            column_step,
        )
        count += 1
        if count > 1 and (row, column, row_step, column_step) == start:
            return count, True
        # The next cell's other two nodes are ahead of the higher node and ahead of the lower one.
        i, j = row + column_step, column - row_step
        if not (window.row_start <= i < window.row_stop and window.column_start <= j < window.column_stop):
            return count, False
        right, left = heights[i, j], heights[i + row_step, j + column_step]
        if np.isnan(right + left):
            return count, False
        if right > level > left:
            row, column = i, j
        # In a saddle, the mean of the four nodes decides which two are connected.
        elif left > level and (
            right > level
            or (heights[row, column] + left) + (heights[row + row_step, column + column_step] + right)
            > 4 * level
        ):
            row, column, row_step, column_step = i + row_step, j + column_step, -column_step, row_step
        else:
            row_step, column_step = column_step, -row_step


@exact_kernel
def _find_starts(
    bands: np.ndarray, window: Window, crossing_count: int
) -> tuple[np.ndarray, int, np.ndarray]:
    """Return the crossings at which a line can start, as rows of an edge and the position of a level.

    The first rows, whose number is returned too, have no cell behind them. The rest are all the crossings
    that head north, of which every loop has one. Also return, at the higher node of each such edge, the
    index that its crossing of the first level would have among them.
    """
    # The two kinds are collected separately, and a crossing may be of both.
    starts, counts = np.empty((2, crossing_count, 5), np.int64), np.zeros(2, np.int64)
    northward_indices = np.empty(bands.shape, np.int32)
    for row in range(window.row_start, window.row_stop):
        for down in range(2 if row + 1 < window.row_stop else 1):
            nodes = bands[row, window.column_start : window.column_stop]
            others = bands[row + down, window.column_start + 1 - down : window.column_stop]
            for index in range(len(others)):
                if nodes[index] == others[index] or min(nodes[index], others[index]) < 0:
                    continue
                low, high = min(nodes[index], others[index]), max(nodes[index], others[index])
                i, j, row_step, column_step = row, window.column_start + index, down, 1 - down
                if others[index] == high:
                    i, j, row_step, column_step = i + row_step, j + column_step, -row_step, -column_step
                rear_row, rear_column = i - column_step, j + row_step
                is_entry = not (
                    window.row_start <= rear_row < window.row_stop
                    and window.column_start <= rear_column < window.column_stop
                    and bands[rear_row, rear_column] >= 0
                    and bands[rear_row + row_step, rear_column + column_step] >= 0
                )
                if column_step < 0:
                    northward_indices[i, j] = counts[1] - low
                for kind in range(0 if is_entry else 1, 2 if column_step < 0 else 1):
                    for position in range(low, high):
                        for field, value in enumerate((i, j, row_step, column_step)):
                            starts[kind, counts[kind], field] = value
                        starts[kind, counts[kind], 4] = position
                        counts[kind] += 1
    return np.concatenate((starts[0, : counts[0]], starts[1, : counts[1]])), counts[0], northward_indices


@exact_kernel
def get_edge(edges: np.ndarray, index: int) -> Edge:
    """Return row `index` of `edges` (n, 4 or more) as an edge."""
    return edges[index, 0], edges[index, 1], edges[index, 2], edges[index, 3]


@exact_kernel
def _trace_window(
    heights: np.ndarray,
    bands: np.ndarray,
    window: Window,
    levels: np.ndarray,
    min_step: float,
    origin: tuple[int, int],
    crossing_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the vertices, the offsets, each line's position in `levels`, and its end edges (lines, 2, 4)."""
    starts, entry_count, northward_indices = _find_starts(bands, window, crossing_count)
    is_traced, edges = np.zeros(len(starts), np.bool_), np.empty((crossing_count + 1, 4), np.int64)
    vertices, offsets = np.empty((crossing_count + len(starts), 3)), np.zeros(len(starts) + 1, np.int64)
    positions, end_edges = np.empty(len(starts), np.int64), np.empty((len(starts), 2, 4), np.int64)
    line_count = 0
    for start in range(len(starts)):
        if is_traced[start]:
            continue
        position = starts[start, 4]
        count, _ = follow_line(heights, window, levels[position], get_edge(starts, start), edges)
        if count < 2:
            continue
        for index in range(count):
            row, column, row_step, column_step = get_edge(edges, index)
            if column_step < 0:
                is_traced[entry_count + northward_indices[row, column] + position] = True
            drop = heights[row, column] - heights[row + row_step, column + column_step]
            fraction, vertex = (heights[row, column] - levels[position]) / drop, offsets[line_count] + index
            vertices[vertex, COLUMN] = origin[1] + column + fraction * column_step
            vertices[vertex, ROW] = origin[0] + row + fraction * row_step
            vertices[vertex, CLEARANCE] = min_step / drop
        for field in range(4):
            end_edges[line_count, 0, field] = edges[0, field]
            end_edges[line_count, 1, field] = edges[count - 1, field]
        positions[line_count], offsets[line_count + 1] = position, offsets[line_count] + count
        line_count += 1
    return (
        vertices[: offsets[line_count]],
        offsets[: line_count + 1],
        positions[:line_count],
        end_edges[:line_count],
    )
