"""Rounding the corners that marching squares leaves, in a way that cannot make lines cross.

Every vertex lies on a grid edge. Its corner is replaced by a parabola, inside a triangle that reaches at most
halfway along its two segments. Another line could enter that triangle only by having a vertex in it, which
would have to be on the same edge. So each triangle is shrunk until it stops short of the next level there.
"""

import numpy as np

from pipeline.products.contours.joining import CLEARANCE, COLUMN, ROW
from terrafit_support.jit import exact_kernel


@exact_kernel
def _is_between_rows(column: float, row: float) -> bool:
    is_between_rows: bool = abs(row - np.rint(row)) > abs(column - np.rint(column))
    return is_between_rows


@exact_kernel
def round_corners(
    vertices: np.ndarray,
    offsets: np.ndarray,
    is_closed: np.ndarray,
    turn_per_vertex: float,
    max_clearance_fraction: float,
    min_segment_length: float,
    only_downhill: bool,  # noqa: FBT001
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (column, row) vertices and the offsets of the smoothed lines.

    `vertices`, `offsets` and `is_closed` are as in `ContourLines`, and the limits as in `ContourParameters`.
    With `only_downhill`, a corner is rounded only if that moves the line toward lower ground.
    """
    max_corner_size = int(np.ceil(np.pi / turn_per_vertex)) + 1
    out, out_offsets, count = (
        np.empty((len(vertices) * 3 // 2 + max_corner_size, 2)),
        np.zeros_like(offsets),
        0,
    )
    for line in range(len(offsets) - 1):
        first, last = offsets[line], offsets[line + 1] - 1
        for v in range(first, last + 1):
            if count + max_corner_size > len(out):
                out = np.concatenate((out, out))
            x, y = vertices[v, COLUMN], vertices[v, ROW]
            if is_closed[line] and v == last:
                x, y = out[out_offsets[line], COLUMN], out[out_offsets[line], ROW]
            corner_size, previous = 1, v - 1 if v > first else last - 1
            if v < last and (v > first or is_closed[line]):
                # From the vertex to the middles of its two segments.
                ax, ay = (vertices[previous, COLUMN] - x) / 2, (vertices[previous, ROW] - y) / 2
                bx, by = (vertices[v + 1, COLUMN] - x) / 2, (vertices[v + 1, ROW] - y) / 2
                corner_size = _count_corner_vertices(
                    ax, ay, bx, by, turn_per_vertex, min_segment_length, only_downhill
                )
            if corner_size == 1:
                out[count, COLUMN], out[count, ROW] = x, y
            else:
                # Where the triangle's far side meets the edge, as a distance from the vertex.
                extent = abs((ax * by - ay * bx) / (bx - ax if _is_between_rows(x, y) else by - ay))
                scale = min(1.0, max_clearance_fraction * vertices[v, CLEARANCE] / extent) / corner_size**2
                for k in range(corner_size):
                    # The points where successive tangents of the parabola meet.
                    a, b = scale * (corner_size - k) * (corner_size - k - 1), scale * k * (k + 1)
                    out[count + k, COLUMN] = x + a * ax + b * bx
                    out[count + k, ROW] = y + a * ay + b * by
            count += corner_size
        out_offsets[line + 1] = count
    return out[:count], out_offsets


@exact_kernel
def _count_corner_vertices(
    ax: float,
    ay: float,
    bx: float,
    by: float,
    turn_per_vertex: float,
    min_segment_length: float,
    only_downhill: bool,  # noqa: FBT001
) -> int:
    """Return the vertex count of a corner whose half segments lead to (`ax`, `ay`) and (`bx`, `by`)."""
    dot, cross = -(ax * bx + ay * by), ax * by - ay * bx
    # An angle is less than its tangent, so this spares most vertices the arctangent.
    if abs(cross) <= turn_per_vertex * dot or (only_downhill and cross < 0):
        return 1
    if min(ax * ax + ay * ay, bx * bx + by * by) < (min_segment_length / 2) ** 2:
        return 1
    return int(np.ceil(np.arctan2(abs(cross), dot) / turn_per_vertex))
