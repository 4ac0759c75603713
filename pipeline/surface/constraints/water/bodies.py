"""Finding the bodies of water in a window of cells."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.spatial.footprint import MAX_HOLE_WIDTH, MAX_RADIUS, fill_convex_hull
from pipeline.spatial.labelling import find_holes, iterate_components, select_components
from pipeline.spatial.morphology import (
    close_gaps,
    dilate,
    dilate_square,
    erode_square,
    make_disc,
    open_square,
)
from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.cells import ReturnCells, find_candidates
from pipeline.surface.constraints.water.evidence import select_water
from pipeline.surface.constraints.water.graph import MARGIN, CellGraph
from pipeline.surface.constraints.water.parameters import LAND, OPEN_WATER, SHORE
from pipeline.surface.constraints.water.rims import Body, SurfaceSampler, find_basins, is_complete


def find_bodies(cells: ReturnCells, evaluate: SurfaceSampler) -> Iterator[Body]:
    """Yield the bodies of water among `cells`, and the other basins in which the surface sags.

    `evaluate` returns the fitted surface in metres, at rows of (row, column).
    """
    candidates = find_candidates(cells)
    if not (mask := _clip_to_survey(cells, candidates)).any():
        return
    cells = cells._replace(surveyed=cells.surveyed & (mask | ~candidates), covered=cells.covered & candidates)
    graph = CellGraph.from_mask(mask, cells.covered, cells.lowest)
    water = select_water(cells, graph)
    is_dry = ~dilate(water[0].to_cells(water[2], 0) > 0, make_disc(_get_reach(cells))) if water else mask
    yield from find_basins(cells, graph, is_dry, evaluate)
    if not water:
        return
    graph, rough_fit, is_wet = water
    rough_levels, (graph, fit) = graph.to_cells(rough_fit.levels, np.nan), rough_fit.refine(graph, is_wet)
    levels = graph.to_cells(fit.levels, np.nan)
    for outer, component in iterate_components(select_components(candidates, ~np.isnan(levels)), MARGIN):
        area, seeds = cells.crop(outer), component & ~np.isnan(levels[outer])
        near_levels = _extend_levels(np.where(seeds, levels[outer], np.nan))
        regions = _add_adjoining_voids(
            area, seeds, near_levels, np.where(component, rough_levels[outer], np.nan)
        )
        # The next window must cover all of a component that this one cuts, since any of it may be water.
        is_whole = is_complete(component)
        for inner, region in iterate_components(regions, MARGIN if is_whole else max(regions.shape)):
            nodes = np.unique(graph.cell_nodes[outer][inner][is_body := region & seeds[inner]])
            body_levels, deviation = fit.finish_body(graph, nodes, near_levels[inner])
            coarse_body = _CoarseBody(area.crop(inner), is_body, region, body_levels, deviation)
            if body := coarse_body.build_body(_estimate_bank_height(graph, nodes, fit.levels, cells.side)):
                rows, columns = (
                    slice(a.start + b.start, a.start + b.start + size)
                    for a, b, size in zip(outer, inner, region.shape, strict=True)
                )
                yield body._replace(box=(rows, columns), is_complete=is_whole)


def _get_reach(cells: ReturnCells) -> float:
    """Return how far a body's level extends into the adjoining voids, in `cells`."""
    return min(MAX_HOLE_WIDTH / cells.side, MAX_RADIUS)


def _clip_to_survey(cells: ReturnCells, candidates: np.ndarray) -> np.ndarray:
    """Return `candidates`, with those at the survey's edge clipped to the hull of their shores and returns.

    The rest is outside the survey, as around a mound that was surveyed down to its foot.
    """
    mask, has_returns = candidates.copy(), cells.find_returns()
    at_edge = select_components(candidates, dilate_square(~cells.surveyed))
    for box, component in iterate_components(at_edge, MARGIN):
        within = component & fill_convex_hull(dilate_square(component, 2) & has_returns[box])
        mask[box] &= ~component | open_square(within) | ~np.isnan(cells.water[box])
    return mask


def _extend_levels(levels: np.ndarray) -> np.ndarray:
    """Return `levels` with each NaN replaced by about the nearest level."""
    radius = 1
    while (is_missing := np.isnan(levels)).any():
        levels, radius = np.where(is_missing, erode_square(levels, radius), levels), radius + radius // 2 + 1
    return levels


def _add_adjoining_voids(
    cells: ReturnCells, is_wet: np.ndarray, levels: np.ndarray, void_levels: np.ndarray
) -> np.ndarray:
    """Return the mask `is_wet` with the voids beside it, in which the surface stays above its `levels`.

    They may be water too. `void_levels` are the levels that they would then have, and are NaN elsewhere. The
    voids end where a dam would be, and where they open to the outside of the survey.
    """
    reach = _get_reach(cells)
    drops = dilate_square(levels) - np.minimum(erode_square(levels), void_levels)
    voids = (drops < parameters.WATER_PARAMETERS.dam_height) & dilate(is_wet, make_disc(reach))
    return select_components(is_wet | voids & close_gaps(is_wet | cells.find_returns(), reach), is_wet)


def _estimate_bank_height(graph: CellGraph, nodes: np.ndarray, levels: np.ndarray, side: float) -> float:
    """Return the height above the `levels` of `nodes` at which land is typically a cell from the waterline.

    It is infinite along walls, whose height does not indicate that distance. `side` is a cell's, in metres.
    """
    _, foot, rise, first_rise = (values[nodes] for values in graph.banks)
    if not (has_bank := ~np.isnan(foot + rise)).any():
        return np.inf
    heights = (foot + first_rise - levels[nodes])[has_bank]
    is_walled = np.median(heights) > parameters.WATER_PARAMETERS.min_wall_gradient * side
    return np.inf if is_walled else float(np.median(first_rise[has_bank]))


class _CoarseBody(NamedTuple):
    """A body whose edge follows the nodes of the graph. Its arrays have the shape of `cells`."""

    cells: ReturnCells
    is_wet: np.ndarray
    region: np.ndarray  # The water and the voids that adjoin it.
    levels: np.ndarray
    deviation: float

    def build_body(self, bank_height: float) -> Body | None:
        """Return the body, with an edge that follows the returns, or None if it has no open water.

        Its banks typically rise by `bank_height` metres in a cell.
        """
        thresholds, (cells, is_wet, region, levels, deviation) = parameters.WATER_PARAMETERS, self
        is_land, heights = ~np.isnan(cells.land), cells.land - levels
        # Isolated returns in the interior are water too, and so are any below it, but an island is not.
        is_high, holes = heights > thresholds.wave_height, find_holes(is_wet)
        filled = is_wet | close_gaps(is_wet, 2.0) & ~is_high | holes & ~select_components(holes, is_high)
        is_dry = is_land & ~filled | (heights > 3 * deviation + cells.noise) & dilate_square(~filled, 2)
        # An empty cell beside land that is clear of the water may be on the bank.
        may_be_bank = erode_square(np.where(is_dry, cells.lowest - levels, np.nan)) > bank_height
        # Under trees the waterline is unknown, and a high bank needs room to descend.
        slopes = np.where(is_dry, heights, np.nan)
        for _ in range(MARGIN * cells.covered[is_wet].any()):
            slopes = np.fmax(slopes, dilate_square(slopes) - thresholds.min_wall_gradient * cells.side)
        may_be_bank |= cells.covered & (slopes > 0)
        is_all_water = ~np.isnan(cells.water) & np.isnan(cells.lowest)
        is_mixed = ~np.isnan(cells.water) & ~np.isnan(cells.lowest) & dilate_square(is_dry)
        is_open = filled & ~(is_dry | is_mixed) & (is_land | is_all_water | ~may_be_bank)
        if not (is_open & is_wet).any():
            return None
        width = thresholds.shore_width
        is_open |= dilate_square(is_open, width) & ~cells.surveyed & ~dilate_square(is_dry, width)
        # Land below the level is the far side of a dam, and must not be raised.
        is_below = (heights < -(thresholds.wave_height + cells.noise)) & ~filled
        is_shore = dilate_square(region | filled, width) & ~dilate_square(is_below)
        is_shore &= dilate_square(cells.surveyed)
        mask = np.select([is_open, is_shore], [OPEN_WATER, SHORE], LAND).astype(np.uint8)
        return Body(
            np.s_[:, :],
            mask,
            levels,
            is_complete=True,
            area=int((filled & ~is_dry).sum()),
            deviation=deviation,
        )
