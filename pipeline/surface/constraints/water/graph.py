"""Dividing the cells that might be water into a graph of squares, and measuring the land beside each.

The squares grow with their distance from the shore, so the graph's size follows the shoreline's length.
"""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.labelling import label_components
from pipeline.spatial.morphology import erode_square
from terrafit_support.jit import exact_kernel

BANK_WIDTH = 6  # How far inland a bank is traced, in cells.
MARGIN = BANK_WIDTH + 2  # The width, in cells, of the surroundings that affect a component.
MAX_SQUARE_SIDE = 32


class Banks(NamedTuple):
    """The land beside each node of a graph. A height is NaN where there is too little land."""

    length: np.ndarray  # The number of the node's cells that are on the boundary.
    foot: np.ndarray  # The lowest land beside it.
    rise: np.ndarray  # How far the bank climbs from there.
    first_rise: np.ndarray  # How far it climbs in the first cell.


class CellGraph(NamedTuple):
    """The n nodes that divide a mask, and the m edges between adjacent nodes."""

    cell_nodes: np.ndarray  # Each cell's node, or -1 outside the mask.
    edges: np.ndarray  # Rows of two nodes.
    borders: np.ndarray  # The length of each edge's border, in cells.
    areas: np.ndarray  # The number of cells in each node.
    components: np.ndarray  # The index of each node's connected component, in ascending order.
    banks: Banks

    @classmethod
    def from_mask(cls, mask: np.ndarray, kinds: np.ndarray, lowest: np.ndarray) -> CellGraph:
        """Return the graph of `mask`, without its outermost cells.

        No node has both values of the mask `kinds`. `lowest` is each cell's lowest land, or NaN.
        """
        mask = np.pad(mask[1:-1, 1:-1], 1)
        rows, columns = np.nonzero(mask)
        shifts = _compute_square_levels(mask & ~kinds)[mask]
        corners = (rows >> shifts << shifts) * mask.shape[1] + (columns >> shifts << shifts)
        labels = label_components(mask)[0][mask].astype(np.int64) - 1
        cell_nodes = np.full(mask.shape, -1)
        node_keys, cell_nodes[mask], areas = np.unique(
            (2 * labels + kinds[mask]) * mask.size + corners, return_inverse=True, return_counts=True
        )
        edges, borders = find_edges(cell_nodes)
        banks = _measure_banks(cell_nodes, edges, len(areas), lowest)
        return cls(cell_nodes, edges, borders, areas, node_keys // (2 * mask.size), banks)

    def select(self, mask: np.ndarray) -> CellGraph:
        """Return the graph of the nodes in `mask` (n,). They keep their order and their `components`."""
        indices, is_inside = np.where(mask, mask.cumsum() - 1, -1), mask[self.edges].all(axis=1)
        return CellGraph(
            self.to_cells(indices, -1),
            indices[self.edges[is_inside]],
            self.borders[is_inside],
            self.areas[mask],
            self.components[mask],
            Banks(*(values[mask] for values in self.banks)),
        )

    def sum_cells(self, values: np.ndarray) -> np.ndarray:
        """Return the sum (n,) in each node of `values`, which has the cells' shape. NaN counts as 0."""
        return _sum_cells(self.cell_nodes.ravel(), values.astype(np.float32).ravel(), len(self.areas))

    def sum_components(self, values: np.ndarray) -> np.ndarray:
        """Return the sum (n,) of `values` (n,) over each node's component."""
        return np.bincount(self.components, values).take(self.components)

    def sum_edges(self, values: np.ndarray) -> np.ndarray:
        """Return the sum (n,) at each node of `values` (m, 2), which has one for each end of each edge."""
        return np.bincount(self.edges.ravel(), values.ravel(), len(self.areas))

    def label_nodes(self, mask: np.ndarray) -> np.ndarray:
        """Return labels (n,) from 1 for the connected sets of the nodes in `mask`, and 0 for the others."""
        labels = np.zeros(len(mask) + 1, np.int64)
        labels[self.cell_nodes] = label_components(np.append(mask, False)[self.cell_nodes])[0]
        return labels[:-1]

    def to_cells(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Return the nodes' `values` (n,) at their cells, and `fill_value` at all other cells."""
        return np.append(values, fill_value).take(self.cell_nodes)


def find_edges(cell_nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs (m, 2) of adjacent nodes in the 2-D `cell_nodes`, and their borders' lengths (m,)."""
    pairs = []
    for first, second in (cell_nodes[:-1], cell_nodes[1:]), (cell_nodes[:, :-1], cell_nodes[:, 1:]):
        is_border = (first != second) & (first >= 0) & (second >= 0)
        pairs.append(first[is_border] * cell_nodes.size + second[is_border])
    keys, borders = np.unique(np.concatenate(pairs), return_counts=True)
    return np.column_stack(np.divmod(keys, cell_nodes.size)), borders


def _compute_square_levels(mask: np.ndarray) -> np.ndarray:
    """Return the binary logarithm of the side of each cell's square, which is at least 1."""
    levels, is_full, level = np.ones(mask.shape, np.int8), mask, 0
    while is_full.any() and 2**level < MAX_SQUARE_SIDE:
        rows, columns, level = len(is_full) // 2 * 2, is_full.shape[1] // 2 * 2, level + 1
        is_full = is_full[:rows:2] & is_full[1:rows:2]
        is_full = is_full[:, :columns:2] & is_full[:, 1:columns:2]
        cells = is_full.repeat(2**level, 0).repeat(2**level, 1)
        levels[: len(cells), : cells.shape[1]][cells] = level
        is_full = erode_square(is_full)
    return levels


def _measure_banks(cell_nodes: np.ndarray, edges: np.ndarray, node_count: int, lowest: np.ndarray) -> Banks:
    owners = np.pad(cell_nodes[1:-1, 1:-1], 1, constant_values=node_count)
    lengths, heights = _trace_banks(owners.ravel(), node_count, lowest.ravel(), owners.shape[1])
    foot, _, _ = _measure_profiles(heights)
    # The lower envelope along the shore, since few points lie at the waterline. An opening keeps any slope.
    envelope = -_erode_graph(edges, -np.where(np.isnan(foot), np.nan, _erode_graph(edges, foot)))
    # A jagged shore leaves some nodes no cells inland, so a bank is measured along several.
    _, *rises = _measure_profiles(np.array([_erode_graph(edges, step_heights) for step_heights in heights]))
    return Banks(lengths, np.minimum(foot, envelope), *rises)


def _erode_graph(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the least of the nodes' `values` within two `edges` of each node, skipping NaN."""
    values = values.copy()
    for _ in range(2):
        np.fmin.at(values, edges.ravel(), values[edges[:, ::-1].ravel()])
    return values


def _measure_profiles(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the foot, the rise and the first rise of the profiles `heights` (BANK_WIDTH, n)."""
    steps, first = np.arange(BANK_WIDTH)[:, None], np.isfinite(heights).argmax(axis=0)
    foot = np.where(steps <= first + 1, heights, np.inf).min(axis=0)
    top = np.where((steps > first) & np.isfinite(heights), heights, -np.inf).max(axis=0)
    foot[np.isinf(foot)], top[np.isinf(top)] = np.nan, np.nan
    second = heights[np.minimum(first + 1, BANK_WIDTH - 1), np.arange(len(first))]
    return foot, top - foot, np.nan_to_num(second - foot, posinf=0)


@exact_kernel
def _sum_cells(cell_nodes: np.ndarray, values: np.ndarray, node_count: int) -> np.ndarray:
    sums = np.zeros(node_count)
    for cell in range(len(values)):
        if cell_nodes[cell] >= 0 and not np.isnan(values[cell]):
            sums[cell_nodes[cell]] += values[cell]
    return sums


@exact_kernel
def _trace_banks(
    owners: np.ndarray, node_count: int, lowest: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's number of boundary cells, and the lowest land (BANK_WIDTH, n) at each step outward.

    The search is breadth first, and gives each cell that it reaches to a node in `owners`.
    """
    front, queued_count, lengths = np.empty(len(owners), np.int64), 0, np.zeros(node_count, np.int64)
    for cell in range(len(owners)):
        if 0 <= owners[cell] < node_count and (
            min(owners[cell - width], owners[cell - 1], owners[cell + 1], owners[cell + width]) < 0
        ):
            front[queued_count], queued_count = cell, queued_count + 1
            lengths[owners[cell]] += 1
    heights, visited_count = np.full((BANK_WIDTH, node_count), np.inf), 0
    for step in range(BANK_WIDTH):
        first, visited_count = visited_count, queued_count
        for cell in front[first:visited_count]:
            for neighbour in (cell - width, cell - 1, cell + 1, cell + width):
                if owners[neighbour] < 0:
                    front[queued_count], owners[neighbour] = neighbour, owners[cell]
                    queued_count += 1
                    if lowest[neighbour] < heights[step, owners[cell]]:
                        heights[step, owners[cell]] = lowest[neighbour]
    return lengths, heights
