"""Connected components of 2-D masks. Cells are connected along rows and columns, not diagonally.

Components are found on runs of cells, which is several times as fast as `scipy.ndimage.label` on the masks
of a survey, and avoids importing it in a default run.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pipeline.spatial.cells import group_by_key
from terrafit_support.jit import exact_kernel


def label_components(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Return an int32 array of the shape of `mask` with each cell's label, and the number of components.

    Labels count from 1 in the row-major order of the components' first cells. Unset cells are 0.
    """
    edges, labels = _label_runs(mask)
    return _expand_runs(edges, labels, mask.shape), int(labels.max(initial=0))


def iterate_components(mask: np.ndarray, margin: int) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """Yield the slices around each component of `mask`, `margin` cells wider, and its mask within them."""
    labels, count = label_components(mask)
    order, starts = group_by_key(labels[mask].astype(np.int64) - 1, count)
    positions = np.argwhere(mask)[order]
    for label, (start, stop) in enumerate(pairwise(starts), 1):
        first, last = (
            np.maximum(positions[start:stop].min(axis=0) - margin, 0),
            positions[start:stop].max(axis=0) + margin,
        )
        box = slice(int(first[0]), int(last[0]) + 1), slice(int(first[1]), int(last[1]) + 1)
        yield box, labels[box] == label


def select_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the components of `mask` that contain a set cell of `seeds`. All three have one shape."""
    edges, labels = _label_runs(mask)
    is_seeded = np.zeros(len(labels) + 1, bool)
    is_seeded[labels[np.logical_or.reduceat(_flatten_rows(seeds), edges)[::2]]] = True
    return _expand_runs(edges, is_seeded[labels], mask.shape)


def find_holes(mask: np.ndarray) -> np.ndarray:
    """Return the unset cells of `mask` that are not connected to its boundary through unset cells."""
    holes: np.ndarray = ~mask & ~select_components(~mask, make_boundary_mask(mask.shape))
    return holes


def make_boundary_mask(shape: tuple[int, ...]) -> np.ndarray:
    """Return a 2-D mask of this `shape` in which only the outermost cells are set."""
    boundary = np.ones(shape, bool)
    boundary[1:-1, 1:-1] = False
    return boundary


@exact_kernel
def find_root(parents: np.ndarray, node: int) -> int:
    """Return the root of `node` in the disjoint-set forest `parents`, of shape (n,), and halve its path."""
    while parents[np.uint32(node)] != node:
        parents[np.uint32(node)] = parents[np.uint32(parents[np.uint32(node)])]
        node = parents[np.uint32(node)]
    return node


def _flatten_rows(mask: np.ndarray) -> np.ndarray:
    """Return the mask's rows end to end, with an unset cell after each, so that no run spans two rows."""
    padded = np.zeros((mask.shape[0], mask.shape[1] + 1), bool)
    padded[:, :-1] = mask
    return padded.ravel()


def _label_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the stop of each run in `_flatten_rows(mask)`, alternately, and its label."""
    edges = np.flatnonzero(np.diff(_flatten_rows(mask), prepend=False))
    return edges, _link_runs(edges.reshape(-1, 2), mask.shape[1] + 1)


def _expand_runs(edges: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return an array of `shape` with each run's entry of `values` in its cells, and zero in the others."""
    output = np.zeros(shape, values.dtype)
    _fill_runs(edges.reshape(-1, 2), values, output)
    return output


@exact_kernel
def _fill_runs(runs: np.ndarray, values: np.ndarray, output: np.ndarray) -> None:
    for run in range(len(runs)):
        if values[run]:
            row, column = divmod(runs[run, 0], output.shape[1] + 1)
            cells = output[row, column : column + runs[run, 1] - runs[run, 0]]
            for index in range(len(cells)):
                cells[index] = values[run]


@exact_kernel
def _link_runs(runs: np.ndarray, row_length: int) -> np.ndarray:
    """Return a label for each row of (start, stop), by joining it to the runs that it touches a row above."""
    parents, labels = np.empty(len(runs), np.int32), np.empty(len(runs), np.int32)
    first_above = label_count = 0
    for run in range(len(runs)):
        parents[run] = run
        while runs[first_above, 1] + row_length <= runs[run, 0]:
            first_above += 1
        above = first_above
        while runs[above, 0] + row_length < runs[run, 1]:
            root, other_root = find_root(parents, run), find_root(parents, above)
            parents[max(root, other_root)] = min(root, other_root)
            above += 1
    for run in range(len(runs)):
        label_count += parents[run] == run
        labels[run] = label_count if parents[run] == run else labels[parents[run]]
    return labels
