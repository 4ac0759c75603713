"""Kernels on polygon edges: exact coverage of raster cells, and interpolation from the boundary."""

import numpy as np

from terrafit_support.jit import exact_kernel

FRACTION_TOLERANCE = 1e-9  # Fractions this close to 0 or 1 are rounding errors of the running sum.


START_X, START_Y, START_Z, END_X, END_Y, END_Z = range(6)  # The columns of 3D edges.
EDGE_TOLERANCE = 1e-12  # A point is on an edge if 1 + the cosine of the subtended angle is below this.


def compute_coverage_fractions(edges: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the fraction of each cell of an array of `shape` that lies inside a polygon.

    `edges` has rows of (column, row, next column, next row), within the array. Holes are oriented opposite to
    outer rings. Each segment adds its height to the cells on its right, so a running sum along rows gives
    areas.
    """
    start, step = edges[:, :2], edges[:, 2:] - edges[:, :2]
    edge_indices = np.arange(len(edges))
    ends = (np.tile(edge_indices, 2), np.repeat([0.0, 1.0], len(edges)))
    cuts = [ends, *(_find_crossings(edges[:, axis], edges[:, axis + 2]) for axis in (0, 1))]
    edge, along = map(np.concatenate, zip(*cuts, strict=True))
    order = np.lexsort((along, edge))
    edge, along = edge[order], along[order]
    is_segment = edge[1:] == edge[:-1]
    edge, first, last = edge[1:][is_segment], along[:-1][is_segment], along[1:][is_segment]

    middle = start[edge] + step[edge] * ((first + last) / 2)[:, None]
    column, row = np.clip(middle.astype(int), 0, (shape[1] - 1, shape[0] - 1)).T
    height, left = step[edge, 1] * (last - first), middle[:, 0] - column
    steps = np.zeros((shape[0], shape[1] + 1))
    np.add.at(steps, (row, column), height * (1 - left))
    np.add.at(steps, (row, column + 1), height * left)
    fractions = np.abs(np.cumsum(steps[:, :-1], axis=1))
    return np.where(
        fractions < FRACTION_TOLERANCE, 0.0, np.where(fractions > 1 - FRACTION_TOLERANCE, 1.0, fractions)
    )


def _find_crossings(start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the edge index and the fraction along that edge of each integer crossing."""
    first = np.floor(np.minimum(start, end)) + 1
    counts = np.maximum(np.ceil(np.maximum(start, end)) - first, 0).astype(int)
    edge = np.repeat(np.arange(len(start)), counts)
    crossed_integers = first[edge] + np.arange(len(edge)) - np.repeat(np.cumsum(counts) - counts, counts)
    return edge, (crossed_integers - start[edge]) / (end - start)[edge]


@exact_kernel
def interpolate_from_boundary(edges: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return heights at `x` and `y`, of shape (n,), by mean value coordinates on `edges`, of shape (m, 6).

    Holes are oriented opposite to outer rings. Planes are reproduced, inside the polygon and just outside it.
    Every edge contributes at every point, so noise along the boundary averages out, unlike in a TIN.
    """
    heights = np.empty(len(x))
    for p in range(len(x)):
        total = weight = 0.0
        for e in range(len(edges)):
            ax, ay, bx, by = (
                edges[e, START_X] - x[p],
                edges[e, START_Y] - y[p],
                edges[e, END_X] - x[p],
                edges[e, END_Y] - y[p],
            )
            a, b = np.sqrt(ax * ax + ay * ay), np.sqrt(bx * bx + by * by)
            ends, opening = edges[e, START_Z] * b + edges[e, END_Z] * a, a * b + ax * bx + ay * by
            if opening <= EDGE_TOLERANCE * a * b:
                total, weight = ends, a + b
                break
            factor = (ax * by - ay * bx) / (opening * a * b)  # tan(angle / 2) / (a b)
            total += factor * ends
            weight += factor * (a + b)
        heights[p] = total / weight
    return heights
