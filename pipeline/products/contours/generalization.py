"""Generalizing contours: finding the loops that show only noise, and simplifying lines without crossings."""

import numpy as np

from pipeline.products.contours.joining import COLUMN, ROW, ContourLines, compute_offsets
from pipeline.products.contours.tracing import follow_line, get_edge
from pipeline.spatial.cell_index import CellIndex, find_row_span, locate_cell
from pipeline.spatial.columns import X, Y
from pipeline.spatial.raster import SNAP_TOLERANCE
from pipeline.spatial.tiling import Window
from terrafit_support.jit import exact_kernel


@exact_kernel
def measure_lines(
    vertices: np.ndarray, offsets: np.ndarray, cell_size: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length of each line, and a mask of the depressions: the loops with lower ground inside.

    `vertices` and `offsets` are as in `ContourLines`. Lengths are in the unit of `cell_size`, which is a
    cell's width and height.
    """
    lengths, is_depression = np.zeros(len(offsets) - 1), np.zeros(len(offsets) - 1, np.bool_)
    for line in range(len(lengths)):
        first, length, area, x, y = offsets[line], 0.0, 0.0, 0.0, 0.0
        for v in range(first + 1, offsets[line + 1]):
            next_x = (vertices[v, COLUMN] - vertices[first, COLUMN]) * cell_size[0]
            next_y = (vertices[first, ROW] - vertices[v, ROW]) * cell_size[1]
            length += np.sqrt((next_x - x) ** 2 + (next_y - y) ** 2)
            area, x, y = area + x * next_y - y * next_x, next_x, next_y
        lengths[line], is_depression[line] = length, x == 0 and y == 0 and area > 0
    return lengths, is_depression


def compute_noise_halo(max_size: int) -> int:
    """Return how many nodes around an edge decide `flag_noise_loops`, for loops of `max_size` cells."""
    return max_size + max_size // 2 + 2


@exact_kernel
def flag_noise_loops(
    heights: np.ndarray,
    starts: np.ndarray,
    levels: np.ndarray,
    max_size: int,
    min_rise: float,
    min_prominence: float,
    keeps_summits: bool,  # noqa: FBT001
) -> np.ndarray:
    """Return a mask (n,) of the lines that are part of a loop which is small in both size and relief.

    Each line crosses an edge in `starts` (n, 4) of `heights`, at its height in `levels` (n,). A small loop
    spans at most `max_size` cells along each axis. It has relief if the summit inside it is `min_rise` above
    the loop, or `min_prominence` above all the ground on a ring within `max_size` cells, and likewise a pit.
    With `keeps_summits`, only loops around pits are flagged.
    """
    is_noise, side = np.zeros(len(starts), np.bool_), 2 * max_size + 1
    edges, queue = np.empty((2 * side * side + 1, 4), np.int64), np.empty((3 * side * side + 1, 2), np.int64)
    for line in range(len(starts)):
        start = get_edge(starts, line)
        window = _get_square(heights, start[0], start[1], max_size)
        count, is_closed = follow_line(heights, window, levels[line], start, edges)
        if not is_closed:
            continue
        # The extent of the higher nodes, and the count of enclosed nodes, which is negative in a pit.
        top, bottom, left, right, area = start[0], start[0], start[1], start[1], 0
        for index in range(1, count):
            row, column, row_step, column_step = get_edge(edges, index)
            top, bottom, left, right = min(top, row), max(bottom, row), min(left, column), max(right, column)
            area += row_step * row + (row_step > 0)
        is_summit = area > 0
        if max(bottom - top, right - left) >= max_size or (keeps_summits and is_summit):
            continue
        for index in range(count):
            row, column, row_step, column_step = get_edge(edges, index)
            queue[index, 0] = row + (0 if is_summit else row_step)
            queue[index, 1] = column + (0 if is_summit else column_step)
        sign = 1.0 if is_summit else -1.0
        window = _get_square(heights, (top + bottom) // 2, (left + right) // 2, max_size)
        peak, _ = _flood(heights, window, sign, sign * levels[line], queue, count)
        if peak - sign * levels[line] < min_rise:
            highest, is_enclosed = _flood(heights, window, sign, peak - min_prominence, queue, count)
            is_noise[line] = highest > peak or not is_enclosed
    return is_noise


@exact_kernel
def _get_square(heights: np.ndarray, row: int, column: int, radius: int) -> Window:
    """Return the nodes of `heights` within `radius` rows and columns of (`row`, `column`)."""
    return Window(
        max(column - radius, 0),
        max(row - radius, 0),
        min(column + radius + 1, heights.shape[1]),
        min(row + radius + 1, heights.shape[0]),
    )


@exact_kernel
def _flood(
    heights: np.ndarray, window: Window, sign: float, floor: float, queue: np.ndarray, seed_count: int
) -> tuple[float, bool]:
    """Flood the nodes where `sign * heights` exceeds `floor`, from the first `seed_count` rows of `queue`.

    Return the greatest such value, and whether the flood ended without leaving `window`.
    """
    is_queued = np.zeros(
        (window.row_stop - window.row_start, window.column_stop - window.column_start), np.bool_
    )
    peak, index, count = floor, 0, seed_count
    while index < count:
        row, column = queue[index, 0], queue[index, 1]
        peak, index = max(peak, sign * heights[row, column]), index + 1
        for i, j in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
            if not (
                window.row_start <= i < window.row_stop and window.column_start <= j < window.column_stop
            ):
                return peak, False
            if sign * heights[i, j] > floor and not is_queued[i - window.row_start, j - window.column_start]:
                is_queued[i - window.row_start, j - window.column_start] = True
                queue[count, 0], queue[count, 1] = i, j
                count += 1
    return peak, True


def simplify_lines(
    lines: ContourLines, cell_size: tuple[float, float], tolerance: float, *, only_downhill: bool
) -> ContourLines:
    """Return all the `lines` of one block with fewer vertices, each within `tolerance` of where it was.

    A vertex is removed only if the triangle that it forms with its neighbours contains no other vertex, so
    no line crosses or passes over another. The ends stay, and the block is convex, so that also holds between
    blocks. With `only_downhill`, a line moves only toward lower ground. `tolerance` is in the unit of
    `cell_size`, which is a cell's width and height.
    """
    points = lines.vertices.take([COLUMN, ROW], axis=1) * (cell_size[0], -cell_size[1])
    index = CellIndex.from_points(points, 2 * sum(cell_size))
    is_kept = _select_vertices(points, lines.offsets, lines.is_closed, index, float(tolerance), only_downhill)
    return lines._replace(vertices=lines.vertices[is_kept], offsets=compute_offsets(is_kept)[lines.offsets])


@exact_kernel
def _select_vertices(
    points: np.ndarray,
    offsets: np.ndarray,
    is_closed: np.ndarray,
    index: CellIndex,
    tolerance: float,
    only_downhill: bool,  # noqa: FBT001
) -> np.ndarray:
    """Return a mask of the `points` that remain after passes that each remove at most every second one."""
    is_kept, successors = np.ones(len(points), np.bool_), np.arange(1, len(points) + 1)
    is_needed = np.zeros(
        len(points), np.bool_
    )  # Whether a vertex failed the tolerance between its neighbours.
    # A loop stays a quadrilateral. An open line keeps a bend, or it could lie along the block's edge.
    spare_counts = offsets[1:] - offsets[:-1] - 3 - 2 * is_closed
    has_changed = True
    while has_changed:
        has_changed = False
        for line in range(len(spare_counts)):
            a, last = offsets[line], offsets[line + 1] - 1
            while spare_counts[line] > 0 and successors[a] < last:
                b, c = successors[a], successors[successors[a]]
                is_needed[b] = (
                    is_needed[b]
                    or (only_downhill and _compute_cross_product(points, a, c, b) > 0)
                    or _measure_deviation(points, a, c, a + 1, c) > tolerance
                )
                if is_needed[b] or _contains_vertex(points, is_kept, index, a, b, c):
                    a = b
                else:
                    is_kept[b], is_needed[a], is_needed[c], successors[a] = False, False, False, c
                    spare_counts[line] -= 1
                    a, has_changed = c, True
    return is_kept


@exact_kernel
def _compute_cross_product(points: np.ndarray, a: int, b: int, c: int) -> float:
    """Return twice the area of the triangle of `points` `a`, `b` and `c`, positive if it is anticlockwise."""
    x, y = points[a, X], points[a, Y]
    return float((points[b, X] - x) * (points[c, Y] - y) - (points[b, Y] - y) * (points[c, X] - x))


@exact_kernel
def _measure_deviation(points: np.ndarray, a: int, b: int, start: int, stop: int) -> float:
    """Return the greatest distance of `points[start:stop]` from the segment from point `a` to point `b`."""
    dx, dy = points[b, X] - points[a, X], points[b, Y] - points[a, Y]
    scale, greatest = 1 / (dx * dx + dy * dy), 0.0
    for v in range(start, stop):
        x, y = points[v, X] - points[a, X], points[v, Y] - points[a, Y]
        fraction = min(max((x * dx + y * dy) * scale, 0.0), 1.0)
        greatest = max(greatest, (x - fraction * dx) ** 2 + (y - fraction * dy) ** 2)
    return float(np.sqrt(greatest))


@exact_kernel
def _contains_vertex(
    points: np.ndarray, is_kept: np.ndarray, index: CellIndex, a: int, b: int, c: int
) -> bool:
    """Return whether another kept point is in the triangle `a`, `b`, `c`, or nearly on its base."""
    x, y, dx, dy = points[a, X], points[a, Y], points[c, X] - points[a, X], points[c, Y] - points[a, Y]
    margin = SNAP_TOLERANCE * index.cell_size  # This exceeds the rounding error of map coordinates.
    radius, sign = (
        _measure_deviation(points, a, c, b, b + 1) + margin,
        np.sign(_compute_cross_product(points, a, b, c)),
    )
    # The triangle is thin, so it is searched in pieces along its base.
    piece_count = 1 + int(np.hypot(dx, dy) / (radius + index.cell_size))
    dx, dy = dx / piece_count, dy / piece_count
    for _ in range(piece_count):
        first_row, first_column = locate_cell(index, x + min(dx, 0) - radius, y + min(dy, 0) - radius)
        last_row, last_column = locate_cell(index, x + max(dx, 0) + radius, y + max(dy, 0) + radius)
        x, y = x + dx, y + dy
        for row in range(first_row, last_row + 1):
            start, stop = find_row_span(index, row, first_column, last_column)
            for position in range(start, stop):
                v = index.order[position]
                # A loop's first and last vertices coincide, so `a` and `c` are recognized by position.
                if not is_kept[v] or v == b or _is_same_point(points, v, a) or _is_same_point(points, v, c):
                    continue
                if _measure_deviation(points, a, c, v, v + 1) <= margin or (
                    sign * _compute_cross_product(points, a, b, v) > 0
                    and sign * _compute_cross_product(points, b, c, v) > 0
                    and sign * _compute_cross_product(points, c, a, v) > 0
                ):
                    return True
    return False


@exact_kernel
def _is_same_point(points: np.ndarray, a: int, b: int) -> bool:
    return bool(points[a, X] == points[b, X] and points[a, Y] == points[b, Y])
