"""The level that each node of a graph would have as water.

It is a robust fit to the returns and the foot of the shore, with a penalty on its total variation. A step
costs its length. So a lake is exactly level, and a river steps straight across, at a dam or as it falls. A
short rise, as between quay walls, would need two steps, and is left out.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.cells import ReturnCells
from pipeline.surface.constraints.water.cuts import fit_total_variation
from pipeline.surface.constraints.water.graph import CellGraph


class LevelFit(NamedTuple):
    """The level of each of a graph's n nodes, and the samples that it is fitted to. Heights are in metres."""

    levels: np.ndarray
    samples: np.ndarray  # The height of the nearest returns, or else the foot of the shore, or else NaN.
    weights: np.ndarray
    has_returns: np.ndarray  # Whether the sample is of class 9 returns.
    is_hidden: np.ndarray  # Whether the node is covered, so that its shore is only an upper limit.
    tolerances: np.ndarray  # How far above the water the foot of the shore may be.

    @classmethod
    def from_graph(cls, cells: ReturnCells, graph: CellGraph) -> LevelFit:
        """Fit the levels of `graph`, each of whose components needs a sample, to the `cells`."""
        thresholds, banks = parameters.WATER_PARAMETERS, graph.banks
        returns, return_counts = _spread_returns(graph, cells.water)
        with np.errstate(invalid="ignore"):
            ground = graph.sum_cells(cells.land) / (ground_counts := graph.sum_cells(~np.isnan(cells.land)))
        samples = np.where(np.isnan(returns), np.fmin(banks.foot, ground), returns)
        areas = np.where(np.isnan(returns), graph.areas, return_counts)
        weights = (banks.length + ground_counts + thresholds.return_weight * areas) * ~np.isnan(samples)
        tolerances = (
            thresholds.shore_tolerance + cells.noise + thresholds.rise_fraction * np.fmax(banks.rise, 0)
        )
        fit = cls(
            samples, samples, weights, ~np.isnan(returns), graph.sum_cells(cells.covered) > 0, tolerances
        )
        return fit._solve(graph, thresholds.foot_quantile)

    def _solve(self, graph: CellGraph, quantile: float) -> LevelFit:
        """Return a copy with levels fitted to a `quantile` of the shore and the median of the returns."""
        thresholds, nodes = parameters.WATER_PARAMETERS, np.flatnonzero(self.weights)
        quantiles = np.select([self.has_returns, self.is_hidden], [0.5, thresholds.hidden_quantile], quantile)
        loss_slopes = np.column_stack([1 - quantiles, quantiles]) * self.weights[:, None]
        # A step costs more than the slope of a sample's loss, so no strip of shore has its own level.
        capacities = graph.borders * (1 - quantile + thresholds.hidden_quantile)
        rounded = np.round(self.samples[nodes] / thresholds.min_deviation) * thresholds.min_deviation
        return self._replace(
            levels=fit_total_variation(
                graph.edges, capacities, len(self.weights), nodes, rounded, loss_slopes[nodes]
            )
        )

    def refine(self, graph: CellGraph, is_wet: np.ndarray) -> tuple[CellGraph, LevelFit]:
        """Return the graph and the fit of the nodes in the mask `is_wet` alone.

        Without the samples that were far off, a weaker penalty suffices, which follows a river to its ends.
        All steps but dams are then smoothed into slopes.
        """
        thresholds, graph, fit = (
            parameters.WATER_PARAMETERS,
            graph.select(is_wet),
            LevelFit(*(values[is_wet] for values in self)),
        )
        is_near = (np.abs(fit.samples - fit.levels) <= fit.tolerances + thresholds.dam_height) & (
            fit.weights > 0
        )
        # The first levels remain as samples of negligible weight, for a body whose whole shore is hidden.
        fit = fit._replace(
            samples=np.where(is_near, fit.samples, fit.levels),
            weights=np.where(is_near, fit.weights, thresholds.return_weight**2 * graph.areas),
        )._solve(graph, 0.5)
        return graph, fit._replace(levels=_smooth_steps(graph, fit.levels, fit.weights))

    def finish_body(
        self, graph: CellGraph, nodes: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the final `levels`, of any shape, of the body of `nodes` in `graph`, and their deviation.

        They become equal unless their variation lowers the misfit by more than its penalty. They are then
        lowered until little of the shore is under them, since most of it is slightly up the bank.
        """
        thresholds, edges = parameters.WATER_PARAMETERS, np.isin(graph.edges, nodes).all(axis=1)
        variation = graph.borders[edges] @ np.abs(np.diff(self.levels[graph.edges[edges]]))[:, 0]
        weights, residuals = self.weights[nodes], self.samples[nodes] - self.levels[nodes]
        find_quantile = partial(np.quantile, weights=weights, method="inverted_cdf")
        lake_residuals = self.samples[nodes] - (level := find_quantile(self.samples[nodes], 0.5))
        if weights @ (np.abs(lake_residuals) - np.abs(residuals)) <= thresholds.variation_cost * variation:
            levels, residuals = np.full_like(levels, level), lake_residuals
        shift = min(
            find_quantile(residuals * ~self.has_returns[nodes], 2 * thresholds.hidden_quantile)
            + thresholds.min_deviation,
            0,
        )
        deviation = max(float(find_quantile(np.abs(residuals - shift), 0.5)), thresholds.min_deviation)
        return levels + shift, deviation


def _smooth_steps(graph: CellGraph, levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return a membrane over `graph` that is tied to `levels` (n,) by `weights`, and is cut at dams."""
    thresholds = parameters.WATER_PARAMETERS
    is_joined = np.abs(np.diff(levels[graph.edges]))[:, 0] < thresholds.dam_height
    conductances = (
        is_joined * thresholds.stiffness * graph.borders / np.sqrt(graph.areas)[graph.edges].mean(axis=1)
    )
    solve = partial(solve_membrane, graph.edges, conductances, weights)
    # A membrane flattens a river's ends, and a second solve for what it missed restores most of their slope.
    return solve(2 * levels - solve(levels))


def solve_membrane(
    edges: np.ndarray, conductances: np.ndarray, weights: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return the heights (n,) of a membrane that is tied to `targets` (n,), in metres, by `weights` (n,).

    `edges` (m, 2) has pairs of nodes, and `conductances` (m,) the weights of their squared differences. The
    method is conjugate gradients with a diagonal preconditioner, and equal `targets` need no step.
    """
    thresholds, (first, second), node_count = parameters.WATER_PARAMETERS, edges.T.copy(), len(targets)

    def compute_outflows(values: np.ndarray) -> np.ndarray:
        flows = conductances * (values[first] - values[second])
        return np.asarray(np.bincount(first, flows, node_count) - np.bincount(second, flows, node_count))

    diagonal = weights + np.bincount(edges.ravel(), conductances.repeat(2), node_count)
    heights, residual, direction, energy = targets.copy(), -compute_outflows(targets), 0.0, np.inf
    while np.abs(step := residual / diagonal).max() > thresholds.min_deviation**2 / thresholds.stiffness:
        energy, previous_energy = residual @ step, energy
        direction = step + energy / previous_energy * direction
        image = weights * direction + compute_outflows(direction)
        length = energy / (direction @ image)
        heights += length * direction
        residual -= length * image
    return heights


def _spread_returns(graph: CellGraph, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (n,) of the cells' `heights` in each node of `graph`, or NaN, and their counts.

    A small node that has none takes those of the nearest small nodes, so that they reach the shore.
    """
    thresholds, counts = parameters.WATER_PARAMETERS, graph.sum_cells(~np.isnan(heights))
    is_small = (graph.areas <= thresholds.return_hop_count**2)[graph.edges].all(axis=1)
    graph = graph._replace(edges=graph.edges[is_small])
    with np.errstate(invalid="ignore"):
        means = graph.sum_cells(heights) / counts
        means[graph.sum_components(counts) < thresholds.min_return_count] = np.nan
        for _ in range(0 if np.isnan(means).all() else thresholds.return_hop_count):
            others = means[graph.edges[:, ::-1]]
            near = graph.sum_edges(np.nan_to_num(others)) / graph.sum_edges(~np.isnan(others))
            means = np.where(np.isnan(means), near, means)
    return means, counts
