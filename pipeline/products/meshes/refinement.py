"""Triangulating one tile of a grid of heights to a tolerance, by greedy insertion.

Plan coordinates are in steps from the raster's north-west corner, with y along the rows. The node of a cell
is its centre. Heights are whole multiples of the precision of the output.
"""

from typing import Any

import contourpy
import numpy as np
import pythoncdt
import shapely

from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.tiling import Window
from pipeline.spatial.tin import EDGE_MARGIN, compute_plan_areas
from terrafit_support.jit import exact_kernel

STEPS_PER_CELL = 1000  # Lines are noded on whole steps, so that adjacent tiles compute the same vertices.
# The columns of a face's summary. An error is the height of a node above the face, and a shift in the range
# from MIN_SHIFT to MAX_SHIFT keeps every node of the face within its tolerance.
MIN_SHIFT, MAX_SHIFT, ERROR_SUM, NODE_COUNT, WORST_NODE = range(5)


def trace_outline(is_filled: np.ndarray, window: Window) -> Any:
    """Return the area of `window` that contains the nodes of the filled cells and no others.

    `is_filled` covers `window` and one more cell on each side. The result is a Shapely multipolygon in steps,
    and has the same vertices along a side of `window` as that of the adjacent tile.
    """
    box = window.to_box().scale(STEPS_PER_CELL)
    if is_filled.all():
        return shapely.MultiPolygon([shapely.box(*box)])
    x, y = ((np.array(cells) + 0.5) * STEPS_PER_CELL for cells in window.buffer(1).ranges[::-1])
    generator = contourpy.contour_generator(x, y, is_filled, fill_type="ChunkCombinedOffsetOffset")
    filled: Any = generator.filled(0.5, np.inf)
    (corners,), (ring_offsets,), (polygon_offsets,) = filled
    if corners is None:
        return shapely.MultiPolygon()
    polygons = shapely.from_ragged_array(
        shapely.GeometryType.POLYGON, np.rint(corners), (ring_offsets, polygon_offsets)
    )
    if (area := intersect_areas(shapely.multipolygons(polygons), shapely.box(*box))).is_empty:
        return area
    kind, corners, (ring_offsets, *offsets) = shapely.to_ragged_array([area])
    is_fixed = ((corners == box[:2]) | (corners == box[2:])).any(axis=1)
    is_fixed[ring_offsets[:-1]] = is_fixed[ring_offsets[1:] - 1] = True
    # No node is nearer to the traced outline than a quarter of a cell's diagonal.
    is_kept = _simplify_between(corners, is_fixed, STEPS_PER_CELL / 3)
    ring_offsets = np.append(0, np.cumsum(is_kept))[ring_offsets]
    return shapely.from_ragged_array(kind, corners[is_kept], (ring_offsets, *offsets))[0]


def intersect_areas(first: Any, second: Any) -> Any:
    """Return the multipolygon in which the Shapely areas `first` and `second` overlap, on whole steps."""
    parts = shapely.get_parts(shapely.intersection(first, second, grid_size=1))
    return shapely.MultiPolygon(list(parts[shapely.area(parts) > 0]))


def extract_segments(lines: Any) -> np.ndarray:
    """Return the segments of the Shapely `lines`, of shape (n, 2, 2). Points among them give none."""
    corners, indices = shapely.get_coordinates(shapely.get_parts(lines), return_index=True)
    return np.stack([corners[:-1], corners[1:]], axis=1).compress(np.diff(indices) == 0, axis=0)


def node_segments(area: Any, breaklines: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return `area` with vertices where `breaklines` (n, 2, 2) meet it, and the segments of both in it.

    Those are Shapely lines that meet only at their ends, and each runs the same way in every tile.
    """
    lines = shapely.multilinestrings(shapely.linestrings(breaklines)) or shapely.MultiLineString()
    noded_area, inner_lines = shapely.difference(area, lines, 1), shapely.intersection(lines, area, 1)
    ends = extract_segments([noded_area.boundary, inner_lines])
    ordered_ends = np.sort(ends.view(complex), axis=1).view(float)
    return noded_area, shapely.linestrings(np.unique(ordered_ends, axis=0))


def select_profile_vertices(
    heights: np.ndarray, segment_indices: np.ndarray, is_level: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return a mask of the samples that keep each segment within `tolerance` of all its `heights`.

    The arrays have shape (n,), and each segment's samples are consecutive and evenly spaced. The ends of each
    segment and of each run of `is_level` are always selected.
    """
    is_break = (np.diff(segment_indices) != 0) | np.diff(is_level)
    is_fixed = np.append(True, is_break) | np.append(is_break, True)
    # On so flat a profile, the distance from a chord is the difference in height.
    chainage = np.arange(len(heights)) * (np.ptp(heights) + 1) * STEPS_PER_CELL
    return _simplify_between(np.column_stack([chainage, heights]), is_fixed, tolerance)


def _simplify_between(points: np.ndarray, is_fixed: np.ndarray, tolerance: float) -> np.ndarray:
    """Return a mask of the `points` (n, 2) that Douglas-Peucker keeps between those that are fixed."""
    indices = np.repeat(np.arange(len(points)), 1 + is_fixed)[1:-1]
    run_indices = np.append(0, np.cumsum(np.diff(indices) == 0))
    runs = shapely.linestrings(np.column_stack([points[indices], indices]), indices=run_indices)
    # A closed run would lose its first point as a ring does, which `is_fixed` restores.
    kept = shapely.get_coordinates(shapely.simplify(runs, tolerance, preserve_topology=False), include_z=True)
    is_kept = is_fixed.copy()
    is_kept[kept[:, Z].astype(int)] = True
    return is_kept


def triangulate_tile(
    corners: np.ndarray, edges: np.ndarray, heights: np.ndarray, tolerances: np.ndarray, window: Window
) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices (n, 3) and faces (m, 3) of a mesh that is within `tolerances` of `heights`.

    Both have the shape of `window`, and a node whose height is NaN is ignored. The distinct `corners` (k, 3)
    are the first vertices, and the others are nodes. The faces fill the convex hull of the corners, and
    follow the `edges` (e, 2) between them.
    """
    origin = np.append((np.array(window[:2]) + 0.5) * STEPS_PER_CELL, 0)
    scale, heights = np.array([STEPS_PER_CELL, STEPS_PER_CELL, 1]), heights.copy()
    # The triangulation's first three vertices are those of a triangle around all the others. Memory is
    # committed only for the rows that are used.
    first_new_index, vertex_count = 0, 3 + len(corners)
    vertices = np.empty((vertex_count + heights.size, 3))
    summaries = np.empty((2 * len(vertices), WORST_NODE + 1))
    vertices[:3], vertices[3:vertex_count] = np.nan, (corners - origin) / scale
    plan = vertices[3:vertex_count, XY]
    heights[*plan[(plan % 1 == 0).all(axis=1), ::-1].astype(int).T] = np.nan
    mesh = pythoncdt.Triangulation(
        pythoncdt.VertexInsertionOrder.AS_PROVIDED, pythoncdt.IntersectingConstraintEdges.NOT_ALLOWED, 0.0
    )
    mesh.insert_vertices(corners[:, XY] - origin[XY])
    mesh.insert_edges(edges.astype(np.uintc))
    while True:
        faces, neighbours = mesh.triangles_array(copy=False).view(np.uintc).reshape(-1, 2, 3).swapaxes(0, 1)
        _summarize_new_faces(vertices, faces, first_new_index, heights, tolerances, summaries)
        nodes = np.unique(_select_worst_nodes(summaries[: len(faces)], neighbours, heights.shape[1]))
        if not len(nodes):
            break
        rows, columns = np.divmod(nodes, heights.shape[1])
        first_new_index, vertex_count = vertex_count, vertex_count + len(nodes)
        vertices[first_new_index:vertex_count] = np.column_stack([columns, rows, heights[rows, columns]])
        heights[rows, columns] = np.nan
        mesh.insert_vertices(vertices[first_new_index:vertex_count, XY] * STEPS_PER_CELL)
    added = vertices[3 + len(corners) : vertex_count]
    max_shifts = tolerances[added[:, Y].astype(int), added[:, X].astype(int)]
    shifts = _compute_shifts(faces, summaries, vertex_count)[3 + len(corners) :]
    added[:, Z] += np.trunc(np.clip(shifts, -max_shifts, max_shifts))
    return np.vstack([corners, added * scale + origin]), faces[faces.min(axis=1) >= 3].astype(np.int64) - 3


def select_inner_faces(vertices: np.ndarray, faces: np.ndarray, corner_count: int, area: Any) -> np.ndarray:
    """Return the `faces` of `triangulate_tile` that lie in the Shapely `area`, which contains its nodes."""
    is_inside = faces.max(axis=1) >= corner_count
    triangles = vertices[faces[~is_inside]]
    # Rounding errors leave slivers outside a straight edge. Faces on whole steps have at least half a step.
    is_inside[~is_inside] = (compute_plan_areas(triangles) >= 0.25) & shapely.contains_xy(
        area, triangles[..., XY].mean(axis=1)
    )
    inner_faces: np.ndarray = faces[is_inside]
    return inner_faces


@exact_kernel
def _summarize_new_faces(
    vertices: np.ndarray,
    faces: np.ndarray,
    first_new_index: int,
    heights: np.ndarray,
    tolerances: np.ndarray,
    summaries: np.ndarray,
) -> None:
    """Fill the rows of `summaries` for the faces that have a new vertex. Insertion changes no other face.

    `vertices` are in cells from the first node.
    """
    row_count, column_count = heights.shape
    node_heights, node_tolerances = heights.ravel(), tolerances.ravel()
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        if max(a, b, c) < first_new_index:
            continue
        # Sort the corners by row, so that each row is bounded by the side from a to c and by one other.
        a, b = (b, a) if vertices[b, Y] < vertices[a, Y] else (a, b)
        b, c = (c, b) if vertices[c, Y] < vertices[b, Y] else (b, c)
        a, b = (b, a) if vertices[b, Y] < vertices[a, Y] else (a, b)
        ax, ay, az = vertices[a, X], vertices[a, Y], vertices[a, Z]
        bx, by, bz = vertices[b, X] - ax, vertices[b, Y] - ay, vertices[b, Z] - az
        cx, cy, cz = vertices[c, X] - ax, vertices[c, Y] - ay, vertices[c, Z] - az
        determinant = bx * cy - by * cx
        low, high, total, count, max_excess, worst_node = -np.inf, np.inf, 0.0, 0, 0.0, -1.0
        if abs(determinant) > 0:
            x_slope, y_slope = (bz * cy - by * cz) / determinant, (bx * cz - bz * cx) / determinant
            long_run, upper_run, lower_run = cx / cy, bx / by, (cx - bx) / (cy - by) if cy > by else 0.0
            for row in range(max(int(np.ceil(ay)), 0), min(int(np.floor(vertices[c, Y])) + 1, row_count)):
                y = row - ay
                first, last = y * long_run, y * upper_run if y < by else bx + (y - by) * lower_run
                west, east = ax + min(first, last) - EDGE_MARGIN, ax + max(first, last) + EDGE_MARGIN
                row_height = az + y * y_slope - ax * x_slope
                first_column, last_column = max(np.ceil(west), 0), min(np.floor(east), column_count - 1)
                for column in range(int(first_column), int(last_column) + 1):
                    node = np.uint64(row * column_count + column)
                    error, tolerance = (
                        node_heights[node] - row_height - column * x_slope,
                        node_tolerances[node],
                    )
                    if not np.isnan(error):
                        total, count = total + error, count + 1
                        # Only a new extreme of the range can be the worst node.
                        if error - tolerance > low or error + tolerance < high:
                            low, high = max(low, error - tolerance), min(high, error + tolerance)
                            if abs(error) - tolerance > max_excess:
                                max_excess, worst_node = abs(error) - tolerance, float(node)
        summaries[face, MIN_SHIFT], summaries[face, MAX_SHIFT] = low, high
        summaries[face, ERROR_SUM], summaries[face, NODE_COUNT] = total, count
        summaries[face, WORST_NODE] = worst_node


@exact_kernel
def _select_worst_nodes(summaries: np.ndarray, neighbours: np.ndarray, column_count: int) -> np.ndarray:
    """Return the worst node of each face that exceeds its tolerance, as an index into the flattened grid.

    A node is left for a later round if an adjacent face has a worse one nearer than half the size of the two,
    since inserting that usually corrects both.
    """
    nodes, count = np.empty(len(summaries), np.int64), 0
    for face in range(len(summaries)):
        node = int(summaries[face, WORST_NODE])
        if node < 0:
            continue
        excess, is_worst = max(summaries[face, MIN_SHIFT], -summaries[face, MAX_SHIFT]), True
        row, column = divmod(node, column_count)
        for side in range(3):
            other = neighbours[face, side]
            if other >= len(summaries):
                continue
            other_excess = max(summaries[other, MIN_SHIFT], -summaries[other, MAX_SHIFT])
            if other_excess > excess or (other_excess == excess and other < face):
                other_row, other_column = divmod(int(summaries[other, WORST_NODE]), column_count)
                area = summaries[face, NODE_COUNT] + summaries[other, NODE_COUNT]
                if (row - other_row) ** 2 + (column - other_column) ** 2 < area / 4:
                    is_worst = False
        if is_worst:
            nodes[count] = node
            count += 1
    return nodes[:count]


@exact_kernel
def _compute_shifts(faces: np.ndarray, summaries: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return the mean error around each vertex, as far as all its faces allow that shift.

    Faces whose vertices lie on the surface pass under every crest and over every hollow. These shifts restore
    the volume.
    """
    sums, counts = np.zeros(vertex_count), np.zeros(vertex_count)
    lows, highs = np.full(vertex_count, -np.inf), np.full(vertex_count, np.inf)
    for face in range(len(faces)):
        for corner in range(3):
            vertex = faces[face, corner]
            sums[vertex] += summaries[face, ERROR_SUM]
            counts[vertex] += summaries[face, NODE_COUNT]
            lows[vertex] = max(lows[vertex], summaries[face, MIN_SHIFT])
            highs[vertex] = min(highs[vertex], summaries[face, MAX_SHIFT])
    for vertex in range(vertex_count):
        sums[vertex] = min(max(sums[vertex] / max(counts[vertex], 1), lows[vertex]), highs[vertex])
    return sums
