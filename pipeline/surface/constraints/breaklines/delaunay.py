"""A Delaunay triangulation whose edges follow some segments, built by inserting points and flipping edges.

SciPy's has no segments. Here one that is not yet an edge is bisected until its parts are, which also copes
with segments that cross. Coordinates are integers under 2^24, so that every side test is exact.

Triangle t has the half-edges 3t, 3t + 1 and 3t + 2, anticlockwise. Each has a start vertex, and a twin that
runs the other way in the next triangle.
"""

from typing import Any, NamedTuple

import numpy as np

from pipeline.spatial.columns import XY, X, Y, Z
from terrafit_support.jit import exact_kernel

# the first three vertices, around all the others
SUPER_TRIANGLE = np.array([(-1, -1), (3, -1), (-1, 3)]) * 2.0**24
FIRST_INNER_EDGE = 3  # Lower half-edges belong to triangle 0, the exterior of the super-triangle.
# Circles are drawn in a slightly sheared plane. On a grid, every square then takes the same diagonal
# whatever the order of insertion.
SHEAR = 2.0**-10
FLIP_TOLERANCE = 1e-14  # An edge is flipped only if the in-circle test exceeds this fraction of its terms.
SPARE_VERTICES_PER_SEGMENT = 8  # More are needed only where two lines run along each other.


class Mesh(NamedTuple):
    """A triangulation stored as half-edges."""

    vertices: np.ndarray  # rows of (x, y, values...)
    starts: np.ndarray  # of each half-edge
    twins: np.ndarray  # of each half-edge
    outgoing: np.ndarray  # A half-edge that starts at each vertex, or ~n for a duplicate of vertex n.


def triangulate(points: np.ndarray, segments: np.ndarray, min_length: float) -> tuple[Mesh, np.ndarray]:
    """Return the mesh, and a half-edge along each part of the segments.

    `points`, rows of (x, y, values...), are inserted in order, which should be spatial. `segments` has rows
    of two indices into them. A new vertex takes the mean values of the ends that it bisects. No segment under
    `min_length` is bisected.
    """
    vertex_count, segment_count = 3 + len(points), len(segments)
    capacity = vertex_count + SPARE_VERTICES_PER_SEGMENT * segment_count + 1024
    vertices, subsegments = (
        np.empty((capacity, points.shape[1])),
        np.empty((segment_count + capacity - vertex_count, 3), np.int64),
    )
    vertices[:3, XY], vertices[:3, Z:], vertices[3:vertex_count], subsegments[:segment_count, :2] = (
        SUPER_TRIANGLE,
        np.nan,
        points,
        segments + 3,
    )
    subsegments[:segment_count, 2] = -1  # each one's half-edge, once it has one
    starts, twins, stack = (np.empty(6 * capacity, np.uint32) for _ in range(3))
    mesh = Mesh(vertices, starts, twins, np.zeros(capacity, np.int32))
    starts[:6], twins[:6], mesh.outgoing[:3] = (0, 2, 1, 0, 1, 2), (5, 4, 3, 2, 1, 0), (3, 4, 5)
    inserted_count, edge_count = 3, 6
    while inserted_count < vertex_count:
        edge_count, inserted_count = (
            _insert_vertices(*mesh, inserted_count, vertex_count, edge_count, stack),
            vertex_count,
        )
        added_count = _bisect_missing_segments(*mesh, vertex_count, subsegments, segment_count, min_length)
        vertex_count, segment_count = vertex_count + added_count, segment_count + added_count
    edges = subsegments[:segment_count, 2]
    return Mesh(
        vertices[:vertex_count], starts[:edge_count], twins[:edge_count], mesh.outgoing[:vertex_count]
    ), edges[edges >= 0]


# Kernels use unsigned indices, which avoids a test for negative values at every look-up.
_to_index = np.uint32


@exact_kernel
def get_next_edge(edge: Any) -> Any:
    """Return the half-edge after `edge` in the same triangle."""
    return _to_index(edge - 2 if _to_index(edge) % _to_index(3) == 2 else edge + 1)


@exact_kernel
def locate_triangle(
    vertices: np.ndarray, starts: np.ndarray, twins: np.ndarray, edge: Any, x: float, y: float
) -> Any:
    """Walk from `edge` to the triangle that contains (`x`, `y`), and return one of its half-edges.

    `vertices`, `starts` and `twins` are the fields of a `Mesh`.
    """
    passed_count = 0
    while passed_count < 3:
        next_edge = get_next_edge(edge)
        a, b = starts[edge], starts[next_edge]
        if (vertices[a, X] - x) * (vertices[b, Y] - y) < (vertices[a, Y] - y) * (vertices[b, X] - x):
            edge, passed_count = get_next_edge(twins[edge]), 1
        else:
            edge, passed_count = next_edge, passed_count + 1
    return edge


@exact_kernel
def _bisect_missing_segments(
    vertices: np.ndarray,
    starts: np.ndarray,
    twins: np.ndarray,
    outgoing: np.ndarray,
    vertex_count: int,
    subsegments: np.ndarray,
    segment_count: int,
    min_length: float,
) -> int:
    """Find each segment's half-edge, or else bisect the segment. Return the number of vertices added."""
    added_count = 0
    for segment in range(segment_count):
        a, b, known_edge = subsegments[segment, 0], subsegments[segment, 1], subsegments[segment, 2]
        if known_edge >= 0 and starts[known_edge] == a and starts[get_next_edge(known_edge)] == b:
            continue
        subsegments[segment, 2], edge = (
            -1,
            _to_index(outgoing[a] if outgoing[a] >= 0 else outgoing[~outgoing[a]]),
        )
        first = edge
        while subsegments[segment, 2] < 0:
            end = starts[get_next_edge(edge)]
            if vertices[end, X] == vertices[b, X] and vertices[end, Y] == vertices[b, Y]:
                subsegments[segment, 2] = edge
            edge = get_next_edge(twins[edge])
            if edge == first:
                break
        length = abs(vertices[a, X] - vertices[b, X]) + abs(vertices[a, Y] - vertices[b, Y])
        if (
            subsegments[segment, 2] < 0
            and length >= min_length
            and vertex_count + added_count < len(vertices)
        ):
            for column in range(vertices.shape[1]):
                middle = (vertices[a, column] + vertices[b, column]) / 2
                vertices[vertex_count + added_count, column] = np.floor(middle) if column < Z else middle
            subsegments[segment, 1] = subsegments[segment_count + added_count, 0] = vertex_count + added_count
            subsegments[segment_count + added_count, 1], subsegments[segment_count + added_count, 2] = b, -1
            outgoing[vertex_count + added_count] = first
            added_count += 1
    return added_count


@exact_kernel
def _insert_vertices(
    vertices: np.ndarray,
    starts: np.ndarray,
    twins: np.ndarray,
    outgoing: np.ndarray,
    first: int,
    stop: int,
    edge_count: int,
    stack: np.ndarray,
) -> int:
    """Split the triangle that contains each vertex, and flip edges around it. Return the half-edge count.

    The walk to a vertex starts at its half-edge in `outgoing`, if it has one, or else at the newest.
    """
    for p in range(first, stop):
        x, y = vertices[p, X], vertices[p, Y]
        ab = locate_triangle(vertices, starts, twins, _to_index(outgoing[p] or edge_count - 1), x, y)
        bc = get_next_edge(ab)
        ca = get_next_edge(bc)
        a, b, c = starts[ab], starts[bc], starts[ca]
        outgoing[p] = ca
        for edge in (ab, bc, ca):
            if vertices[starts[edge], X] == x and vertices[starts[edge], Y] == y:
                outgoing[p] = ~np.int64(starts[edge])
        if outgoing[p] < 0:
            continue
        # The triangle becomes a, b, p. The two new ones are b, c, p and c, a, p.
        bc_new, cp, pb = _to_index(edge_count), _to_index(edge_count + 1), _to_index(edge_count + 2)
        ca_new, ap, pc = _to_index(edge_count + 3), _to_index(edge_count + 4), _to_index(edge_count + 5)
        starts[ca], starts[bc_new], starts[cp], starts[pb] = p, b, c, p
        starts[ca_new], starts[ap], starts[pc] = c, a, p
        cb, ac = twins[bc], twins[ca]
        twins[bc_new], twins[cb], twins[ca_new], twins[ac] = cb, bc_new, ac, ca_new
        twins[bc], twins[pb], twins[cp], twins[pc], twins[ap], twins[ca] = pb, bc, pc, cp, ca, ap
        outgoing[c], edge_count = ca_new, edge_count + 6
        stack[0], stack[1], stack[2], depth = ab, bc_new, ca_new, 3
        while depth:
            depth -= 1
            ab = stack[_to_index(depth)]
            ba = twins[ab]
            if ba < FIRST_INNER_EDGE:
                continue
            bp, ad = get_next_edge(ab), get_next_edge(ba)
            db = get_next_edge(ad)
            a, b, d = starts[ab], starts[bp], starts[db]
            ax, ay, bx, by = vertices[a, X] - x, vertices[a, Y] - y, vertices[b, X] - x, vertices[b, Y] - y
            dx, dy = vertices[d, X] - x, vertices[d, Y] - y
            term_a = (ax * ax + ay * ay + SHEAR * ax * ay) * (dx * by - dy * bx)
            term_b = (bx * bx + by * by + SHEAR * bx * by) * (ax * dy - ay * dx)
            term_d = (dx * dx + dy * dy + SHEAR * dx * dy) * (bx * ay - by * ax)
            if term_a + term_b + term_d > FLIP_TOLERANCE * (abs(term_a) + abs(term_b) + abs(term_d)):
                # The triangles a, b, p and b, a, d become a, d, p and b, p, d.
                da, pb = twins[ad], twins[bp]
                starts[bp], starts[ad], outgoing[a], outgoing[b] = d, p, ab, ba
                twins[ab], twins[da], twins[ba], twins[pb], twins[bp], twins[ad] = da, ab, pb, ba, ad, bp
                stack[_to_index(depth + 1)] = db
                depth += 2
    return edge_count
