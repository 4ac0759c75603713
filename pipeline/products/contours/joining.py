"""Joining segments of contours end to end.

A contour crosses the edge between two grid nodes at most once. A segment's end is therefore identified by its
level and its edge, as one integer key, and segments join exactly, with no tolerance on their coordinates.
"""

from typing import NamedTuple

import numpy as np

from terrafit_support.jit import exact_kernel

# A key's low bits are the level index, which may wrap, since fewer levels than that cross any one edge.
LEVEL_BITS = 20
# The columns of an array of vertices. The clearance is the distance in cells to the next level on the edge.
COLUMN, ROW, CLEARANCE = range(3)


class ContourLines(NamedTuple):
    """Lines whose vertices are stored one after another. A closed line repeats its first vertex."""

    vertices: np.ndarray  # (n, 2 or 3): column, row and clearance, in a grid whose nodes are at whole numbers
    offsets: np.ndarray  # (lines + 1,): line i is vertices[offsets[i] : offsets[i + 1]]
    level_indices: np.ndarray  # (lines,): the index of each line's level
    ends: np.ndarray  # (lines, 2): the keys of each line's first and last vertex

    @property
    def is_closed(self) -> np.ndarray:
        """A mask of the lines whose first and last keys are equal."""
        mask: np.ndarray = self.ends[:, 0] == self.ends[:, 1]
        return mask

    def select(self, mask: np.ndarray) -> ContourLines:
        """Return the lines where `mask` is true."""
        if mask.all():
            return self
        sizes = np.diff(self.offsets)
        vertices = self.vertices.compress(mask.repeat(sizes), axis=0)
        return ContourLines(vertices, compute_offsets(sizes[mask]), self.level_indices[mask], self.ends[mask])


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    """Return the start of each run of `sizes` (n,), then the end of the last, with shape (n + 1,)."""
    return np.append(0, np.cumsum(sizes, dtype=np.int64))


def compute_end_keys(
    nodes: np.ndarray, is_between_rows: np.ndarray, level_indices: np.ndarray, column_count: int
) -> np.ndarray:
    """Return the keys of the crossings of `level_indices` with edges, in a grid `column_count` nodes wide.

    Each edge leads from the (row, column) in `nodes` (..., 2) to the next row where `is_between_rows`, and
    otherwise to the next column.
    """
    edge_indices = 2 * (nodes @ (column_count, 1)) + is_between_rows
    keys: np.ndarray = edge_indices << LEVEL_BITS | level_indices % (1 << LEVEL_BITS)
    return keys


def decode_key_rows(keys: np.ndarray, column_count: int) -> np.ndarray:
    """Return the row of the first node of the edge in each of `keys`, in a grid `column_count` nodes wide."""
    rows: np.ndarray = (keys >> LEVEL_BITS) // (2 * column_count)
    return rows


def find_chains(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Order segments into chains, in which each segment starts where the previous one ends.

    `ends` has a row of (first key, last key) for each segment. Return the segments' indices, chain by chain,
    and the offsets of the chains in that order.
    """
    _, predecessor_indices, successor_indices = np.intersect1d(ends[:, 1], ends[:, 0], return_indices=True)
    successors, is_first = np.full(len(ends), -1), np.ones(len(ends), bool)
    successors[predecessor_indices], is_first[successor_indices] = successor_indices, False
    # Once the open chains have been followed, any remaining segment lies on a loop.
    return _follow_chains(successors, np.append(np.flatnonzero(is_first), np.arange(len(ends))))


def get_chain_ends(ends: np.ndarray, order: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return each chain's first and last key, from `ends` and the `order` and `offsets` of `find_chains`."""
    return np.column_stack([ends[order[offsets[:-1]], 0], ends[order[offsets[1:] - 1], 1]])


def join_segments(segments: ContourLines) -> ContourLines:
    """Return the longest lines that `segments` form."""
    order, chain_offsets = find_chains(segments.ends)
    vertices, offsets = _concatenate_chains(segments.vertices, segments.offsets, order, chain_offsets)
    lines = ContourLines(
        vertices,
        offsets,
        segments.level_indices[order[chain_offsets[:-1]]],
        get_chain_ends(segments.ends, order, chain_offsets),
    )
    # Two segments may round their shared vertex differently, and a loop must close exactly.
    vertices[offsets[1:][lines.is_closed] - 1] = vertices[offsets[:-1][lines.is_closed]]
    return lines


@exact_kernel
def _follow_chains(successors: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Follow `successors`, which has each segment's next one or -1, from each unvisited one of `starts`."""
    order, offsets = np.empty(len(successors), np.int64), np.zeros(len(successors) + 1, np.int64)
    is_visited, segment_count, chain_count = np.zeros(len(successors), np.bool_), 0, 0
    for segment in starts:
        while segment >= 0 and not is_visited[segment]:
            is_visited[segment], order[segment_count] = True, segment
            segment, segment_count = successors[segment], segment_count + 1
        if segment_count > offsets[chain_count]:
            chain_count += 1
            offsets[chain_count] = segment_count
    return order, offsets[: chain_count + 1]


@exact_kernel
def _concatenate_chains(
    vertices: np.ndarray, offsets: np.ndarray, order: np.ndarray, chain_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Copy each chain's vertices, keeping one of the two that adjacent segments share."""
    out, out_offsets, vertex_count = np.empty_like(vertices), np.zeros(len(chain_offsets), np.int64), 0
    for chain in range(len(chain_offsets) - 1):
        for link in range(chain_offsets[chain], chain_offsets[chain + 1]):
            for vertex_index in range(
                offsets[order[link]] + (link > chain_offsets[chain]), offsets[order[link] + 1]
            ):
                for axis in range(vertices.shape[1]):
                    out[vertex_count, axis] = vertices[vertex_index, axis]
                vertex_count += 1
        out_offsets[chain + 1] = vertex_count
    return out[:vertex_count], out_offsets
