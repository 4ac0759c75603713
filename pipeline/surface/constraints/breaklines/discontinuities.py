"""Estimating the height on each side of a 2-D breakline, so that the surface can be discontinuous there."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.planes import ZERO_MOMENTS, add_moments, compute_covariance, solve_plane
from pipeline.surface.constraints.breaklines.delaunay import Mesh, get_next_edge
from terrafit_support.jit import exact_kernel


class DiscontinuityParameters(NamedTuple):
    """The thresholds for extrapolating a height to one side of a breakline."""

    # A plane is fitted to this many of the nearest points on that side: enough to average the noise of an
    # extrapolation, and few enough to follow the ground.
    max_neighbour_count: int = 10
    # The search for them stops after this many triangles, where lines are dense.
    max_triangle_count: int = 400
    # The plane's slope is damped by this fraction of the points' spread, which stabilizes collinear points.
    damping: float = 0.003


DISCONTINUITY_PARAMETERS = DiscontinuityParameters()


def split_at_discontinuities(mesh: Mesh, line_edges: np.ndarray) -> Mesh:
    """Return `mesh` with each vertex of NaN height duplicated for each side of the half-edges `line_edges`.

    A copy's height stays NaN if no point can be reached from its side.
    """
    is_unknown = np.isnan(mesh.vertices[:, Z])
    ends = mesh.starts[line_edges], mesh.starts[mesh.twins[line_edges]]
    walls = line_edges[is_unknown[ends[0]] | is_unknown[ends[1]]]
    if not len(walls):
        return mesh
    is_wall = np.zeros(len(mesh.starts), bool)
    is_wall[walls] = is_wall[mesh.twins[walls]] = True
    sides = np.flatnonzero(is_wall & is_unknown[mesh.starts])
    copies, starts = mesh.vertices[mesh.starts[sides]], mesh.starts.copy()
    _fit_side_heights(
        *mesh[:3],
        is_wall,
        sides,
        copies,
        starts,
        np.full(len(starts) // 3, -1),
        np.full(len(is_unknown), -1),
        *DISCONTINUITY_PARAMETERS,
    )
    return mesh._replace(vertices=np.vstack([mesh.vertices, copies]), starts=starts)


@exact_kernel
def _fit_side_heights(
    vertices: np.ndarray,
    starts: np.ndarray,
    twins: np.ndarray,
    is_wall: np.ndarray,
    sides: np.ndarray,
    copies: np.ndarray,
    new_starts: np.ndarray,
    triangle_seen: np.ndarray,
    vertex_seen: np.ndarray,
    max_neighbour_count: int,
    max_triangle_count: int,
    damping: float,
) -> None:
    """Set the height of each of `copies` from the points on its side, and point `new_starts` at it.

    A side is the fan of triangles from a wall's half-edge anticlockwise to the next wall at its start.
    """
    queue, neighbours = np.empty(len(starts) // 3, np.int64), np.empty((max_neighbour_count + 3, 3))
    for side in range(len(sides)):
        edge, queued_count = sides[side], 0
        x, y = copies[side, X], copies[side, Y]
        while queued_count == 0 or not is_wall[edge]:
            new_starts[edge], queue[queued_count], triangle_seen[edge // 3] = (
                len(vertices) + side,
                edge // 3,
                side,
            )
            edge, queued_count = np.int64(twins[get_next_edge(get_next_edge(edge))]), queued_count + 1
        first, last = starts[get_next_edge(sides[side])], starts[get_next_edge(edge)]
        ax, ay, bx, by = (
            vertices[first, X] - x,
            vertices[first, Y] - y,
            vertices[last, X] - x,
            vertices[last, Y] - y,
        )
        visited_count = neighbour_count = 0
        while visited_count < min(queued_count, max_triangle_count) and neighbour_count < max_neighbour_count:
            for edge in range(3 * queue[visited_count], 3 * queue[visited_count] + 3):
                vertex, twin = starts[edge], twins[edge]
                dx, dy, z = vertices[vertex, X] - x, vertices[vertex, Y] - y, vertices[vertex, Z]
                # The search can pass the end of a wall, so points must also lie within the fan.
                is_after, is_before = ax * dy > ay * dx, dx * by > dy * bx
                is_within = (is_after and is_before) if ax * by > ay * bx else (is_after or is_before)
                if vertex_seen[vertex] != side and is_within and not np.isnan(z):
                    (
                        neighbours[neighbour_count, X],
                        neighbours[neighbour_count, Y],
                        neighbours[neighbour_count, Z],
                    ) = dx, dy, z
                    vertex_seen[vertex], neighbour_count = side, neighbour_count + 1
                if not is_wall[edge] and triangle_seen[twin // 3] != side:
                    queue[queued_count], triangle_seen[twin // 3] = twin // 3, side
                    queued_count += 1
            visited_count += 1
        copies[side, Z] = _fit_height_at_origin(neighbours, neighbour_count, damping)


@exact_kernel
def _fit_height_at_origin(points: np.ndarray, count: int, damping: float) -> float:
    """Return the height at (0, 0) of an inverse-distance weighted plane through `points`.

    Only the first `count` rows are used. The result is NaN if `count` is 0.
    """
    if not count:
        return np.nan
    moments = ZERO_MOMENTS
    for p in range(count):
        x, y = points[p, X], points[p, Y]
        moments = add_moments(moments, x, y, points[p, Z] - points[0, Z], 1 / np.sqrt(x * x + y * y))
    x, y, xx, _, yy = compute_covariance(moments)
    return float(points[0, Z] + solve_plane(moments, damping * (xx + yy + x * x + y * y))[0])
