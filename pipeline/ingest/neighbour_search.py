"""Nearest-neighbour search over stored points, of which only the bounding boxes are in memory."""

from collections.abc import Iterator

import numpy as np

from pipeline.spatial.buckets import EAST, NORTH, SOUTH, WEST
from pipeline.spatial.cell_index import SQUARED_DISTANCE, insert_neighbours
from pipeline.spatial.columns import X, Y
from terrafit_support.jit import exact_kernel


@exact_kernel
def search_buckets(
    points: np.ndarray, starts: np.ndarray, mask: np.ndarray, queries: np.ndarray, nearest: np.ndarray
) -> None:
    """Update `nearest` with the `points` of the buckets that `mask` (queries, buckets) selects.

    `starts` has the buckets' row offsets in `points`, and `queries` has shape (n, 2 or more).
    """
    for query in range(len(queries)):
        for bucket in range(mask.shape[1]):
            if mask[query, bucket]:
                x, y = queries[query, X], queries[query, Y]
                insert_neighbours(points, starts[bucket], starts[bucket + 1], x, y, nearest[query])


def iterate_search_masks(boxes: np.ndarray, queries: np.ndarray, nearest: np.ndarray) -> Iterator[np.ndarray]:
    """Yield masks of the `boxes` (m, 4) that each of `queries` (n, 2) must search next.

    Each mask has shape (n, m), and the caller updates `nearest` between masks. A query that still lacks
    neighbours has no search radius, so only its nearest box is selected.
    """
    is_visited = np.zeros((len(queries), len(boxes)), bool)
    while _flag_boxes(boxes, queries, nearest, is_visited, mask := np.zeros_like(is_visited)):
        is_visited |= mask
        yield mask


@exact_kernel
def _flag_boxes(
    boxes: np.ndarray, queries: np.ndarray, nearest: np.ndarray, is_visited: np.ndarray, mask: np.ndarray
) -> bool:
    has_candidates = False
    for query in range(len(queries)):
        x, y, squared_radius = queries[query, X], queries[query, Y], nearest[query, -1, SQUARED_DISTANCE]
        closest, min_squared_distance = -1, np.inf
        for box in range(len(boxes)):
            dx = max(boxes[box, WEST] - x, x - boxes[box, EAST], 0.0)
            squared_distance = dx**2 + max(boxes[box, SOUTH] - y, y - boxes[box, NORTH], 0.0) ** 2
            if squared_distance <= squared_radius and not is_visited[query, box]:
                mask[query, box] = squared_radius < np.inf
                if squared_distance < min_squared_distance:
                    closest, min_squared_distance = box, squared_distance
        if closest >= 0:
            mask[query, closest] = has_candidates = True
    return has_candidates
