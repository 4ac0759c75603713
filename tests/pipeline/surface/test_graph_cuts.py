"""Minimum cuts and total variation, against a search of every labelling."""

from itertools import combinations, product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pipeline.surface.constraints.water.cuts import fit_total_variation, select_nodes


def make_graph(rng, node_count):
    edges = np.array([pair for pair in combinations(range(node_count), 2) if rng.random() < 0.4], np.int64)
    return edges.reshape(-1, 2), rng.integers(1, 4, len(edges)).astype(float)


@pytest.mark.parametrize("seed", range(20))
def test_selected_nodes_are_the_smallest_best_set(seed):
    rng = np.random.default_rng(seed)
    (edges, capacities), gains = make_graph(rng, 10), rng.integers(-6, 7, 10).astype(float)
    masks = np.array(list(product([False, True], repeat=10)))
    scores = masks @ gains - np.diff(masks[:, edges])[..., 0] @ capacities
    assert_array_equal(select_nodes(edges, capacities, gains), masks[scores == scores.max()].all(axis=0))


@pytest.mark.parametrize("seed", range(20))
def test_total_variation_fit_has_the_least_cost(seed):
    rng = np.random.default_rng(seed)
    (edges, capacities), nodes = make_graph(rng, 6), rng.integers(0, 6, 5)
    samples, pulls = rng.normal(size=5), rng.integers(1, 9, (5, 2)).astype(float)

    def compute_costs(values):
        errors = values[:, nodes] - samples
        losses = np.maximum(errors * pulls[:, 0], -errors * pulls[:, 1]).sum(axis=1)
        return losses + np.abs(np.diff(values[:, edges]))[..., 0] @ capacities

    actual = fit_total_variation(edges, capacities, 6, nodes, samples, pulls)
    assert compute_costs(actual[None]) == pytest.approx(
        compute_costs(np.array(list(product(samples, repeat=6)))).min()
    )
