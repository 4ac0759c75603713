"""Minimum cuts of a graph, which label its nodes and fit piecewise constant values to them.

`edges` has rows of two node indices. An edge's capacity is the cost of giving its nodes different labels.
SciPy's maximum flow would add its import to most runs.
"""

import numpy as np

from pipeline.spatial.cells import group_by_key
from terrafit_support.jit import exact_kernel

# Gains and capacities are rounded to integers in this unit, so that equal costs compare exactly.
COST_UNIT = 2.0**-12


def select_nodes(edges: np.ndarray, capacities: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return a mask (n,) of the smallest set of nodes with the greatest sum of `gains` less its cut edges.

    `edges` has shape (m, 2), `capacities` (m,) and `gains` (n,).
    """
    arcs, starts = group_by_key(edges.ravel(), len(gains))
    positions = np.empty_like(arcs)
    positions[arcs] = np.arange(len(arcs))
    residuals, losses = (np.rint(costs / COST_UNIT).astype(np.int64) for costs in (capacities, -gains))
    return _push_and_relabel(
        starts, edges.ravel()[arcs ^ 1], positions[arcs ^ 1], residuals[arcs // 2], losses
    )


def fit_total_variation(
    edges: np.ndarray,
    capacities: np.ndarray,
    node_count: int,
    sample_nodes: np.ndarray,
    samples: np.ndarray,
    loss_slopes: np.ndarray,
) -> np.ndarray:
    """Return the values (`node_count`,) that minimize a quantile loss plus their total variation.

    Each of `samples` (k,) belongs to one of `sample_nodes`, and `loss_slopes` (k, 2) has the slopes of its
    loss above and below it. Every value is one of the samples. The nodes above a threshold are a minimum cut,
    so all values are found by one bisection (Hochbaum, 2001).
    """
    values, ranks = np.unique(samples, return_inverse=True)
    lowest, (first, second) = np.zeros(node_count, np.int64), edges.T
    for bit in reversed(range((len(values) - 1).bit_length())):
        is_above = ranks >= lowest[sample_nodes] + (1 << bit)
        gains = np.bincount(
            sample_nodes, np.where(is_above, loss_slopes[:, 1], -loss_slopes[:, 0]), node_count
        )
        # An edge that an earlier cut crossed adds a gain at one of its nodes and a loss at the other.
        rises = capacities * np.sign(lowest[second] - lowest[first])
        gains += np.bincount(first, rises, node_count) - np.bincount(second, rises, node_count)
        is_uncut = rises == 0
        lowest += select_nodes(edges[is_uncut], capacities[is_uncut], gains) << bit
    return np.asarray(values[lowest])


@exact_kernel
def _push_and_relabel(
    starts: np.ndarray, heads: np.ndarray, reverses: np.ndarray, residuals: np.ndarray, excesses: np.ndarray
) -> np.ndarray:
    """Push positive `excesses` to negative ones, and return a mask of the nodes that still reach the latter.

    A node's arcs begin at its entry of `starts`. Each has a head node, a reverse arc and a residual capacity.
    """
    node_count = len(excesses)
    distances, queue = np.empty(node_count, np.int64), np.empty(node_count + 1, np.int64)
    while True:
        # The exact distances, by a breadth-first search. The queue then holds the nodes with an excess.
        stop = 0
        for node in range(node_count):
            distances[node] = 0 if excesses[node] < 0 else node_count
            queue[stop], stop = node, stop + (excesses[node] < 0)
        visited_count = 0
        while visited_count < stop:
            node, visited_count = queue[visited_count], visited_count + 1
            for arc in range(starts[node], starts[node + 1]):
                if distances[heads[arc]] == node_count and residuals[reverses[arc]]:
                    distances[heads[arc]], queue[stop], stop = distances[node] + 1, heads[arc], stop + 1
        start = stop = relabel_count = 0
        for index in range(visited_count):
            queue[stop], stop = queue[index], stop + (excesses[queue[index]] > 0)
        if not stop:
            return distances < node_count
        while start != stop and 4 * relabel_count < visited_count:
            node, nearest = queue[start], node_count
            start = (start + 1) % len(queue)
            for arc in range(starts[node], starts[node + 1]):
                head, flow = heads[arc], min(excesses[node], residuals[arc])
                if distances[head] < distances[node]:
                    if -flow < excesses[head] <= 0:
                        queue[stop], stop = head, (stop + 1) % len(queue)
                    residuals[arc] -= flow
                    residuals[reverses[arc]] += flow
                    excesses[node] -= flow
                    excesses[head] += flow
                if residuals[arc]:
                    nearest = min(nearest, distances[head] + 1)
            if excesses[node]:
                distances[node], relabel_count = nearest, relabel_count + 1
                if nearest < node_count:
                    queue[stop], stop = node, (stop + 1) % len(queue)
