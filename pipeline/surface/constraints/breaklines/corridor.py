"""The corridor beside breaklines in which a triangulation replaces the surface, and its vertices.

Coordinates are in cells of about two points each, from the corner of a square window.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from pipeline.spatial.cell_index import CellIndex, find_row_span, locate_cell
from pipeline.spatial.cells import add_to_cell_sums, compute_cell_means, group_by_key
from pipeline.spatial.columns import WEIGHT, XY, X, Y, Z
from pipeline.spatial.lookup import interpolate_bilinear
from pipeline.spatial.morphology import dilate, make_disc
from pipeline.surface.constraints.breaklines.delaunay import (
    Mesh,
    get_next_edge,
    locate_triangle,
    triangulate,
)
from pipeline.surface.constraints.breaklines.discontinuities import split_at_discontinuities
from terrafit_support.jit import exact_kernel

STEPS_PER_CELL = 2.0**14  # Coordinates are rounded to this grid, which suits windows of up to 1024 cells.
INSERTION_ROUND_COUNT = 6  # The first round inserts about one vertex in a thousand.
MIN_SEGMENT_LENGTH = STEPS_PER_CELL / 256
ON_LINE = WEIGHT  # The fourth column of a vertex is 1 on a 3-D line, and otherwise 0.


class CorridorParameters(NamedTuple):
    """The thresholds of the corridor. Distances from a line are in cells that contain points."""

    # The cell size in point spacings, at which nine in ten cells contain a point.
    cell_spacings: float = 1.5
    # The mesh has full weight up to the first distance, has none from the second, and is built up to the
    # third. A corridor a third wider was no better beside synthetic walls and creases.
    full_weight_distance: float = 1.5
    zero_weight_distance: float = 3.0
    mesh_distance: float = 4.5
    # An empty cell adds only this distance, so the corridor extends across gaps to the next points.
    empty_cell_cost: float = 0.25
    # A cell with this many points contributes only their mean, unless a line crosses it.
    crowded_point_count: int = 8
    # Points this close to a line, in cells, are omitted, since they may be on its wrong side.
    clearance: float = 0.05

    @property
    def max_radius(self) -> int:
        """The maximum distance, in cells, at which a line has any effect."""
        return round(self.mesh_distance / self.empty_cell_cost)


CORRIDOR_PARAMETERS = CorridorParameters()


class Corridor(NamedTuple):
    """The triangulation beside the breaklines in one window, and its blending weights."""

    mesh: Mesh  # Its vertices are rows of (x, y, z, ON_LINE).
    weights: np.ndarray  # The weight of the mesh against the smooth surface, at each cell's centre.
    entry_edges: np.ndarray  # a half-edge in each cell, or -1

    def interpolate(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices, blending weights and mesh values of the m locations in the corridor.

        `x` and `y` have shape (n,), in cells. The values have shape (2, m): the heights, and the interpolated
        ON_LINE column.
        """
        weights = interpolate_bilinear(self.weights, x - 0.5, y - 0.5)
        rows = np.flatnonzero(weights)
        values = np.empty((2, len(rows)))
        _interpolate_mesh(*self.mesh[:3], self.entry_edges, x[rows], y[rows], values)
        is_known = ~np.isnan(values[0])
        return rows[is_known], weights[rows[is_known]], values[:, is_known]


def subdivide_segments(segments: np.ndarray, side: int) -> np.ndarray:
    """Split `segments` evenly into lengths of at most one cell, and return those in a window of `side` cells.

    `segments` and the result have shape (n, 2, 3): the (x, y, z) of each end.
    """
    start, direction = segments[:, 0], segments[:, 1] - segments[:, 0]
    counts = np.maximum(np.ceil(np.hypot(direction[:, X], direction[:, Y]).round(6)), 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = (np.array([0, side])[:, None, None] - start[:, XY]) / direction[:, XY]
    entry_fractions, exit_fractions = np.maximum(*np.fmin(*crossings).T), np.minimum(*np.fmax(*crossings).T)
    first, stop = (
        np.floor(np.clip(entry_fractions, 0, 1) * counts),
        np.ceil(np.clip(exit_fractions, 0, 1) * counts),
    )
    sizes = np.fmax(stop - first, 0).astype(np.int64)
    parts = np.empty((sizes.sum(), 2, 3))
    return parts[: _fill_subsegments(np.ascontiguousarray(segments), counts, first, sizes, side, parts)]


@exact_kernel
def _fill_subsegments(
    segments: np.ndarray,
    counts: np.ndarray,
    first: np.ndarray,
    sizes: np.ndarray,
    side: int,
    parts: np.ndarray,
) -> int:
    """Divide each segment into `counts` parts, and try `sizes` of them from `first`.

    Write those that lie in the window to `parts`, and return their number.
    """
    part_count = 0
    for segment in range(len(segments)):
        for index in range(sizes[segment]):
            is_inside = True
            for end in range(2):
                fraction = (first[segment] + index + end) / counts[segment]
                for axis in range(3):
                    start = segments[segment, 0, axis]
                    parts[part_count, end, axis] = value = start + fraction * (
                        segments[segment, 1, axis] - start
                    )
                    is_inside &= axis == Z or 0 <= value < side - 1
            part_count += is_inside
    return part_count


def build_corridor(
    segments: np.ndarray,
    batches: Iterable[np.ndarray],
    evaluate_smooth: Callable[[np.ndarray], np.ndarray],
    side: int,
) -> Corridor:
    """Triangulate `segments`, of shape (n, 2, 3), with the nearby points in a window of `side` cells.

    `batches` yields rows of (x, y, z, 1). `evaluate_smooth` returns the fitted surface at rows of (x, y),
    which substitutes for points where a gap is wider than the corridor.
    """
    thresholds = CORRIDOR_PARAMETERS
    distances = np.full((side, side), np.inf)
    distances.flat[
        _compute_cell_indices(np.concatenate([segments[:, 0], segments[:, 1], segments.mean(axis=1)]), side)
    ] = 0
    is_on_line = distances == 0
    sums, points = _gather_points(batches, is_on_line)
    is_occupied, is_crowded = (
        sums[..., WEIGHT] > 0,
        (sums[..., WEIGHT] >= thresholds.crowded_point_count) & ~is_on_line,
    )
    _propagate_distances(distances, np.where(is_occupied, 1, thresholds.empty_cell_cost))
    is_near = (distances <= thresholds.mesh_distance) & ~is_crowded
    points = points.compress(is_near.take(_compute_cell_indices(points, side)), axis=0)
    is_selected = np.ones(len(points), bool)
    _deselect_near_segments(
        segments, CellIndex.from_points(points, 1.0, edge_shift=0), is_selected, thresholds.clearance
    )
    is_gap = ~dilate(is_occupied, make_disc(1.0))
    fill_xy = (
        2.0
        * np.argwhere(
            (
                is_gap
                & (distances >= thresholds.zero_weight_distance)
                & (distances <= thresholds.mesh_distance)
            )[::2, ::2]
        )[:, ::-1]
        + 0.5
    )
    # A segment that continues the previous one shares its end vertex.
    is_new = np.append(True, (segments[1:, 0, XY] != segments[:-1, 1, XY]).any(axis=1))
    ends = segments[np.column_stack([is_new, np.ones_like(is_new)])]
    end_indices = np.cumsum(1 + is_new) - 1
    vertices = np.concatenate(
        [
            np.column_stack([ends, ~np.isnan(ends[:, Z])]),
            points.compress(is_selected, axis=0),
            compute_cell_means(sums[is_crowded & (distances <= thresholds.mesh_distance)]),
            np.column_stack([fill_xy, evaluate_smooth(fill_xy), np.zeros(len(fill_xy))]),
        ]
    )
    vertices[len(ends) :, ON_LINE] = 0
    order = group_by_key(_compute_insertion_keys(vertices, side), (2 * side + INSERTION_ROUND_COUNT) * side)[
        0
    ]
    vertices, positions = vertices.take(order, axis=0), np.empty_like(order)
    positions[order], cells = np.arange(len(order)), _compute_cell_indices(vertices, side)
    vertices[:, XY] = np.rint(vertices[:, XY] * STEPS_PER_CELL)
    mesh, line_edges = triangulate(vertices, positions[end_indices[:, None] - (1, 0)], MIN_SEGMENT_LENGTH)
    entry_edges = np.full((side, side), -1, np.int32)
    entry_edges.flat[cells] = mesh.outgoing[3 : 3 + len(cells)]
    weights = np.clip(
        (thresholds.zero_weight_distance - distances)
        / (thresholds.zero_weight_distance - thresholds.full_weight_distance),
        0,
        1,
    )
    return Corridor(split_at_discontinuities(mesh, line_edges), weights, entry_edges)


@exact_kernel
def _compute_cell_indices(points: np.ndarray, side: int) -> np.ndarray:
    indices = np.empty(len(points), np.int64)
    for p in range(len(points)):
        indices[p] = np.int64(points[p, Y]) * side + np.int64(points[p, X])
    return indices


def _gather_points(batches: Iterable[np.ndarray], is_on_line: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's sums, and the points. Those of crowded cells may be omitted, to bound the memory."""
    thresholds = CORRIDOR_PARAMETERS
    sums, retained = np.zeros((*is_on_line.shape, 4)), [np.empty((0, 4))]
    for points in batches:
        add_to_cell_sums(points, 0.0, 0.0, 1.0, sums)
        if sum(map(len, retained)) > thresholds.crowded_point_count * is_on_line.size:
            points = points[
                ((sums[..., WEIGHT] < thresholds.crowded_point_count) | is_on_line).take(
                    _compute_cell_indices(points, len(sums))
                )
            ]
        retained.append(points)
    return sums, np.concatenate(retained)


@exact_kernel
def _compute_insertion_keys(vertices: np.ndarray, side: int) -> np.ndarray:
    """Return sort keys that order `vertices` in serpentine rounds, each four times as dense as the last.

    A single sweep would flip long thin triangles all along its front. A vertex's round is a hash of its
    coordinates, and each round has bands of rows to suit its density.
    """
    keys = np.empty(len(vertices), np.int64)
    for v in range(len(vertices)):
        column, row, level = np.int64(vertices[v, X]), np.int64(vertices[v, Y]), 0
        random_bits = np.int64(vertices[v, X] * 7919 + vertices[v, Y] * 104729)
        while level < INSERTION_ROUND_COUNT - 1 and random_bits & 3 == 0:
            level, random_bits = level + 1, random_bits >> 2
        band = row >> level
        band_offset = side >> level  # This skips the bands of all earlier rounds.
        keys[v] = (band_offset + INSERTION_ROUND_COUNT - level + band) * side + (
            side - 1 - column if band & 1 else column
        )
    return keys


@exact_kernel
def _propagate_distances(distances: np.ndarray, costs: np.ndarray) -> None:
    """Turn zeros and infinities into distances, by one sweep up the rows and one down."""
    side = len(distances)
    for step in (1, -1):
        for i in range(1, side - 1):
            for j in range(1, side - 1):
                y, x = (i, j) if step > 0 else (side - 1 - i, side - 1 - j)
                straight = min(distances[y, x - step], distances[y - step, x])
                diagonal = min(distances[y - step, x - 1], distances[y - step, x + 1])
                distances[y, x] = min(distances[y, x], straight + costs[y, x], diagonal + 1.4 * costs[y, x])


@exact_kernel
def _deselect_near_segments(
    segments: np.ndarray, index: CellIndex, is_selected: np.ndarray, clearance: float
) -> None:
    """Clear `is_selected` for the points of `index` that are within `clearance` of `segments`."""
    points, order = index.points, index.order
    for segment in range(len(segments)):
        x, y = segments[segment, 0, X], segments[segment, 0, Y]
        dx, dy = segments[segment, 1, X] - x, segments[segment, 1, Y] - y
        south, west = locate_cell(index, x + min(dx, 0) - clearance, y + min(dy, 0) - clearance)
        north, east = locate_cell(index, x + max(dx, 0) + clearance, y + max(dy, 0) + clearance)
        for row in range(south, north + 1):
            start, stop = find_row_span(index, row, west, east)
            for point_index in range(start, stop):
                u, v = points[point_index, X] - x, points[point_index, Y] - y
                fraction = min(max((u * dx + v * dy) / (dx * dx + dy * dy + 1e-30), 0), 1)
                if (u - fraction * dx) ** 2 + (v - fraction * dy) ** 2 < clearance**2:
                    is_selected[order[point_index]] = False


@exact_kernel
def _interpolate_mesh(
    vertices: np.ndarray,
    starts: np.ndarray,
    twins: np.ndarray,
    entry_edges: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    values: np.ndarray,
) -> None:
    edge = np.uint32(len(starts) - 1)
    for p in range(len(x)):
        u, v, entry = x[p] * STEPS_PER_CELL, y[p] * STEPS_PER_CELL, entry_edges[int(y[p]), int(x[p])]
        edge = locate_triangle(
            vertices, starts, twins, np.uint32(entry) if entry >= 0 else edge, np.rint(u), np.rint(v)
        )
        a, b, c = starts[edge], starts[get_next_edge(edge)], starts[get_next_edge(get_next_edge(edge))]
        ax, bx, cx = vertices[a, X] - u, vertices[b, X] - u, vertices[c, X] - u
        ay, by, cy = vertices[a, Y] - v, vertices[b, Y] - v, vertices[c, Y] - v
        # Rounding can put a location just outside a thin triangle, whose slope may be enormous.
        weight_a, weight_b, weight_c = (
            max(bx * cy - by * cx, 0),
            max(cx * ay - cy * ax, 0),
            max(ax * by - ay * bx, 0),
        )
        for column in range(Z, ON_LINE + 1):
            total = (
                weight_a * vertices[a, column]
                + weight_b * vertices[b, column]
                + weight_c * vertices[c, column]
            )
            values[column - Z, p] = total / (weight_a + weight_b + weight_c)
