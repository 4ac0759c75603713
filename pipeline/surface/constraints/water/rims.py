"""Keeping the surface within the rim of a void that is not water: a building's pad, or a basin.

Only a void in which the fit leaves that range gets a record, so most buildings cost no storage.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pipeline.spatial.labelling import iterate_components, label_components, select_components
from pipeline.spatial.morphology import close_square, dilate_square, erode_square, open_square
from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.cells import ReturnCells
from pipeline.surface.constraints.water.graph import MARGIN, CellGraph, find_edges
from pipeline.surface.constraints.water.levels import solve_membrane
from pipeline.surface.constraints.water.parameters import LAND, OPEN_WATER, SHORE

# Returns the fitted surface (n,) in metres, at rows of (row, column).
type SurfaceSampler = Callable[[np.ndarray], np.ndarray]


class Body(NamedTuple):
    """A lake, a river, a pad or a basin, in the cell coordinates of a window."""

    box: tuple[slice, slice]  # The rows and the columns of `mask`.
    mask: np.ndarray
    levels: np.ndarray  # The level at each cell of `mask`.
    is_complete: bool  # False if the body may continue beyond the window.
    area: int = 0  # The area of water, in cells.
    deviation: float = parameters.WATER_PARAMETERS.min_deviation


def is_complete(component: np.ndarray) -> bool:
    """Return whether the mask `component` is at least MARGIN cells from the edges of its array."""
    return bool(component[MARGIN:-MARGIN, MARGIN:-MARGIN].sum() == component.sum())


def find_pads(cells: ReturnCells, evaluate: SurfaceSampler) -> Iterator[Body]:
    """Yield a membrane for each void under a roof in which the surface leaves the range of the rim.

    A roof is told from trees by its smoothness, so its class does not matter.
    """
    thresholds, cover = parameters.WATER_PARAMETERS, np.where(cells.covered, cells.cover, np.nan)
    with np.errstate(invalid="ignore"):
        roughness = np.maximum(np.abs(np.diff(cover, 2, 0))[:, 1:-1], np.abs(np.diff(cover, 2, 1))[1:-1])
    # The closing spans ridges and steps between roofs, and the opening removes chance matches in a canopy.
    if not (roofs := open_square(close_square(np.pad(roughness < thresholds.max_roof_roughness, 1)))).any():
        return
    is_empty = np.isnan(cells.land) & np.isnan(cells.water)
    pads = select_components(open_square(is_empty & dilate_square(roofs, thresholds.eave_width)), roofs)
    labels, count = label_components(pads)
    low, high = np.full((2, count + 1), np.nan, np.float32)
    np.fmin.at(low, labels[pads], erode_square(cells.land)[pads])
    np.fmax.at(high, labels[pads], dilate_square(cells.land)[pads])

    def compute_excesses(positions: np.ndarray) -> np.ndarray:
        heights, indices = evaluate(positions), labels[*positions.T]
        return np.asarray(np.maximum(low[indices] - heights, heights - high[indices]))

    for box, pad in _select_violations(pads, compute_excesses, thresholds.shore_tolerance):
        region, label = dilate_square(pad), labels[box][pad][0]
        positions = np.argwhere(region)
        heights = np.clip(evaluate(positions + [axis.start for axis in box]), low[label], high[label])
        cell_nodes = np.where(region, region.cumsum().reshape(region.shape) - 1, -1)
        edges, borders = find_edges(cell_nodes)
        weights = thresholds.stiffness * (cells.surveyed[box] & ~pad)[region]
        levels = np.full(pad.shape, low[label], float)
        levels[region] = solve_membrane(edges, borders, weights, heights)
        yield Body(box, np.where(pad, OPEN_WATER, LAND).astype(np.uint8), levels, is_complete(pad))


def find_basins(
    cells: ReturnCells, graph: CellGraph, is_dry: np.ndarray, evaluate: SurfaceSampler
) -> Iterator[Body]:
    """Yield the voids of `graph` in the mask `is_dry` whose banks lead the surface below their whole rim.

    Each may be a lake for which the evidence is too weak, so the surface stays above its lowest point.
    """
    thresholds, components, banks = parameters.WATER_PARAMETERS, graph.components, graph.banks
    lowest = np.fmin.reduceat(banks.foot, np.flatnonzero(np.diff(components, prepend=-1)))
    votes = np.bincount(components, banks.length * np.where(banks.rise > thresholds.wave_height, 1, -1))
    floors = graph.to_cells(np.where(votes > 0, lowest, np.nan)[components], np.nan)
    for box, basin in _select_violations(
        is_dry & ~np.isnan(floors),
        lambda positions: floors[*positions.T] - evaluate(positions),
        thresholds.wave_height + cells.noise,
    ):
        mask = np.where(dilate_square(basin), SHORE, LAND).astype(np.uint8)
        yield Body(box, mask, np.full(basin.shape, floors[box][basin][0]), is_complete(basin))


def _select_violations(
    voids: np.ndarray, compute_excesses: SurfaceSampler, tolerance: float
) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """Return the components of the mask `voids` in which an excess, in metres, is over `tolerance`."""
    is_violated = np.zeros_like(voids)
    if len(positions := 2 * np.argwhere(voids[::2, ::2])):
        is_violated[*positions.T] = compute_excesses(positions) > tolerance
    return iterate_components(select_components(voids, is_violated), MARGIN)
