"""Deciding which cells are water.

Each node of the cells' graph has evidence for or against water, and the water is the set of nodes with the
most evidence for the least boundary. A local anomaly therefore removes only its own nodes. Water has returns
in class 9, or a level shore with banks that fall towards it. A void on a slope has banks on one side only,
one on a summit or a plain has none, and one in a valley has no level shore.
"""

import numpy as np

from pipeline.spatial.footprint import MAX_RADIUS
from pipeline.spatial.morphology import close_gaps, dilate_square, erode_square, open_square
from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.cells import ReturnCells
from pipeline.surface.constraints.water.cuts import select_nodes
from pipeline.surface.constraints.water.graph import CellGraph
from pipeline.surface.constraints.water.levels import LevelFit


def select_water(cells: ReturnCells, graph: CellGraph) -> tuple[CellGraph, LevelFit, np.ndarray] | None:
    """Return the part of `graph` that could be water, its levels, and a mask of its nodes that are water.

    Return None if none is.
    """
    thresholds = parameters.WATER_PARAMETERS
    with np.errstate(divide="ignore"):
        is_bank = _compute_soft_threshold(
            (thresholds.min_bank_rise + cells.noise) / np.fmax(graph.banks.rise, 0)
        )
    # Where the sky is open and gives no return there is water, even if cover hides its shore.
    is_empty = open_square((graph.cell_nodes >= 0) & ~cells.find_returns())
    is_hidden_shore = is_empty & ~erode_square(is_empty) & dilate_square(cells.covered, 2)
    has_returns = ~np.isnan(cells.water)
    gains = graph.sum_cells(is_hidden_shore | close_gaps(has_returns, thresholds.return_gap_radius))
    # Most components would have too little evidence at any level.
    is_possible = (graph.sum_components(gains + graph.banks.length * is_bank) >= thresholds.min_evidence) & (
        (graph.sum_components(~np.isnan(graph.banks.foot)) > 0)
        | (graph.sum_components(graph.sum_cells(has_returns)) >= thresholds.min_return_count)
    )
    if not is_possible.any():
        return None
    graph = graph.select(is_possible)
    fit = LevelFit.from_graph(cells, graph)
    gains = gains[is_possible] + _weigh_returns(cells, graph, fit, is_bank[is_possible])
    is_wet = _cut_water(graph, fit, gains, cells.side)
    return (graph, fit, is_wet) if is_wet.any() else None


def _weigh_returns(cells: ReturnCells, graph: CellGraph, fit: LevelFit, is_bank: np.ndarray) -> np.ndarray:
    """Return each node's evidence from the ground in and beside it. `is_bank` (n,) runs from 0 to 1."""
    thresholds, offsets = parameters.WATER_PARAMETERS, graph.banks.foot - fit.levels
    is_level = _compute_soft_threshold(
        offsets / (fit.tolerances * _estimate_scatter(graph, offsets / fit.tolerances))
    )
    penalties = (1 - is_level) * thresholds.dry_shore_cost + is_level * (1 - is_bank)
    # Beside returns from water, a shore may be a wall or a beach.
    penalties *= ~fit.has_returns | (offsets < -fit.tolerances - thresholds.wave_height)
    shore_gains = graph.banks.length * np.nan_to_num(
        is_level * is_bank - penalties, nan=-thresholds.hidden_edge_cost
    )
    is_ground = (graph.cell_nodes >= 0) & ~np.isnan(cells.land)
    nodes = graph.cell_nodes[is_ground]
    ratios = (cells.land[is_ground] - fit.levels[nodes]) / (2 * thresholds.wave_height + cells.noise)
    return np.asarray(shore_gains - np.bincount(nodes, 1 - _compute_soft_threshold(ratios), len(offsets)))


def _cut_water(graph: CellGraph, fit: LevelFit, gains: np.ndarray, side: float) -> np.ndarray:
    """Return a mask of the nodes that are water, given their `gains` (n,). A cell's `side` is in metres."""
    thresholds = parameters.WATER_PARAMETERS
    steps = np.minimum(np.abs(np.diff(fit.levels[graph.edges]))[:, 0] / thresholds.dam_height, 1)
    # A dry gully is steeper than a river.
    step_costs = graph.sum_edges((graph.borders * steps / 2).repeat(2)) * ~fit.has_returns
    gains = gains - step_costs - thresholds.cover_cost * graph.areas * fit.is_hidden
    is_hidden = fit.is_hidden[graph.edges].any(axis=1)
    capacities = graph.borders * np.where(
        is_hidden, thresholds.hidden_edge_cost * (1 - steps), thresholds.open_edge_cost
    )
    if not (is_wet := select_nodes(graph.edges, capacities, gains)).any():
        return is_wet
    gains -= graph.sum_edges((capacities * np.diff(is_wet[graph.edges])[:, 0]).repeat(2))
    labels = graph.label_nodes(is_wet)
    is_large = np.bincount(labels, graph.areas) * side**2 >= thresholds.min_area
    is_wet &= (is_large & (np.bincount(labels, gains) >= thresholds.min_evidence))[labels]
    is_beside_dam = graph.sum_edges((steps == 1).repeat(2)) > 0
    is_wet |= _find_links(graph, labels * is_wet, ~is_wet & ~is_beside_dam)
    return is_wet


def _find_links(graph: CellGraph, parts: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Return a mask (n,) of the nodes between two parts of the water, as under trees or along quays.

    `parts` (n,) labels those parts from 1. Only nodes in the mask `is_allowed` can link them.
    """
    if len(np.unique(parts[parts > 0])) == len(np.unique(graph.components[parts > 0])):
        return np.zeros(len(parts), bool)
    closed = close_gaps(np.pad(graph.to_cells(parts, 0) > 0, MAX_RADIUS), MAX_RADIUS)
    # A closing narrows a river where it is missing, so its cells are dilated.
    is_gap = is_allowed & (graph.sum_cells(dilate_square(closed[(slice(MAX_RADIUS, -MAX_RADIUS),) * 2])) > 0)
    gaps, ends = graph.label_nodes(is_gap), np.concatenate([graph.edges, graph.edges[:, ::-1]])
    contacts = np.unique(
        np.column_stack([gaps[ends[:, 0]], parts[ends[:, 1]]])[parts[ends[:, 1]] > 0], axis=0
    )
    return np.asarray(is_gap & (np.bincount(contacts[:, 0], minlength=len(parts) + 1) > 1)[gaps])


def _estimate_scatter(graph: CellGraph, ratios: np.ndarray) -> np.ndarray:
    """Return a factor (n,) of at least 1 on the tolerances, from the `ratios` of the shore's offsets to them.

    The ground may begin well up a steep or wooded bank. The rim of a dry void would scatter in proportion to
    the void's width, so a component may have a small fraction of that.
    """
    nodes = np.flatnonzero(~np.isnan(ratios))
    nodes = nodes[np.lexsort((ratios[nodes], graph.components[nodes]))]
    starts = graph.components[nodes].searchsorted(np.arange(graph.components[-1] + 2))
    medians = np.append(ratios[nodes], 0)[(starts[:-1] + starts[1:]) // 2]
    half_widths = graph.sum_components(graph.areas) / np.maximum(graph.sum_components(graph.banks.length), 1)
    return np.asarray(
        np.clip(
            2 * medians[graph.components],
            1,
            np.maximum(parameters.WATER_PARAMETERS.max_scatter * half_widths, 1),
        )
    )


def _compute_soft_threshold(ratios: np.ndarray) -> np.ndarray:
    """Return a weight that falls smoothly from 1 to 0 as the magnitude of `ratios` passes 1."""
    return np.asarray(1 / (1 + ratios**4))
