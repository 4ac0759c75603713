"""Binning returns into cells, and selecting the cells that might be water."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.footprint import MAX_HOLE_WIDTH, MAX_RADIUS
from pipeline.spatial.labelling import select_components
from pipeline.spatial.morphology import (
    close_gaps,
    dilate,
    dilate_square,
    erode_square,
    make_disc,
    open_square,
)
from pipeline.surface.constraints.water import parameters
from terrafit_support.jit import exact_kernel

COUNT, SUM, LOWEST, SURVEY = range(4)  # the planes of a table of cells


class ReturnCells(NamedTuple):
    """Statistics of the returns in each cell of a window. A height is NaN where there is no such return."""

    land: np.ndarray  # the mean height of the ground, where most returns are ground
    lowest: np.ndarray  # the lowest return, where any is ground
    water: np.ndarray  # the mean height of class 9 returns, where they are the majority
    cover: np.ndarray  # the lowest non-ground return, which matters only in voids
    covered: np.ndarray  # Whether that return is well above the land around it, as a roof or a tree is.
    surveyed: np.ndarray  # whether the cell lies within the extent of a survey
    protected: np.ndarray  # Whether it contains soundings or a grid's nodes, which are never flattened.
    sparse: np.ndarray  # Whether it has at most half of the typical number of returns.
    side: float  # in metres
    noise: float  # The standard deviation of the heights, in metres.

    @classmethod
    def from_tables(
        cls,
        fitted: np.ndarray,
        water: np.ndarray | None,
        surveyed: np.ndarray,
        protected: np.ndarray,
        typical_count: float,
        *scales: float,
    ) -> ReturnCells:
        """Return the statistics from the tables of all `fitted` returns and of class 9 (`water`).

        `surveyed` is a mask of cells, `protected` has a flag for each survey index, `typical_count` is the
        number of returns in a cell of land, and `scales` are `side` and `noise`.
        """
        land, levels = _compute_means(fitted), np.full(surveyed.shape, np.nan, np.float32)
        has_land = ~np.isnan(land)
        if water is not None:
            is_wet = (water[..., SURVEY] == fitted[..., SURVEY]) & (
                2 * water[..., COUNT] > fitted[..., COUNT]
            )
            levels[is_wet], land[is_wet] = _compute_means(water)[is_wet], np.nan
            has_land &= ~is_wet | (water[..., COUNT] < fitted[..., COUNT])
        lowest = np.where(has_land, fitted[..., LOWEST], np.nan).astype(np.float32)
        is_protected = (
            protected[fitted[..., SURVEY].astype(np.intp)] if protected.any() else np.zeros_like(surveyed)
        )
        is_sparse = 2 * fitted[..., COUNT] <= typical_count
        cover, is_covered = np.full_like(land, np.nan), np.zeros_like(surveyed)
        return cls(land, lowest, levels, cover, is_covered, surveyed, is_protected, is_sparse, *scales)

    def add_cover(self, cover: np.ndarray) -> ReturnCells:
        """Return a copy with `cover`, the height of the lowest non-ground return in each cell, or NaN."""
        if np.isnan(cover).all():
            return self
        min_heights = _estimate_land_heights(self.lowest) + parameters.WATER_PARAMETERS.min_cover_height
        return self._replace(cover=cover, covered=cover > min_heights)

    def crop(self, box: tuple[slice, slice]) -> ReturnCells:
        """Return the cells in `box`, a pair of row and column slices."""
        return ReturnCells(*(value[box] if isinstance(value, np.ndarray) else value for value in self))  # type: ignore[arg-type]

    def find_returns(self) -> np.ndarray:
        """Return a mask of the cells that have a return of any class."""
        return np.asarray(~(np.isnan(self.land) & np.isnan(self.water) & np.isnan(self.cover)))

    def find_voids(self) -> np.ndarray:
        """Return a mask of the areas at least three cells wide that have no ground, or little that is level.

        Water gives few returns, which a supplier or a filter may class as ground. A dry floor gives many.
        """
        is_empty = np.isnan(self.land) & self.surveyed
        is_level = dilate_square(self.land) - erode_square(self.land) < 2 * (
            self.noise + parameters.WATER_PARAMETERS.wave_height
        )
        voids = open_square(is_empty | is_level & self.sparse & self.surveyed)
        voids |= close_gaps(voids, 2.0) & (is_empty | is_level) & self.surveyed
        return voids


@exact_kernel
def add_returns(
    points: np.ndarray,
    origin: tuple[float, float],
    west: float,
    south: float,
    side: float,
    scale: float,
    survey_index: int,
    table: np.ndarray,
) -> None:
    """Add `points` to `table[row, column]`, with z multiplied by `scale`.

    `west` and `south` are the table's corner, in cells of size `side` from `origin`. The points replace
    those of another `survey_index`.
    """
    inverse = 1 / side
    for p in range(len(points)):
        column = np.floor((points[p, X] - origin[X]) * inverse) - west
        row = np.floor((points[p, Y] - origin[Y]) * inverse) - south
        if 0 <= row < table.shape[0] and 0 <= column < table.shape[1]:
            i, j, z = np.uint32(row), np.uint32(column), scale * points[p, Z]
            if table[i, j, SURVEY] != survey_index:
                table[i, j, COUNT], table[i, j, SUM], table[i, j, LOWEST] = 0.0, 0.0, z
                table[i, j, SURVEY] = survey_index
            table[i, j, COUNT] += 1
            table[i, j, SUM] += z
            table[i, j, LOWEST] = min(table[i, j, LOWEST], z)


def find_candidates(cells: ReturnCells) -> np.ndarray:
    """Return a mask of the `cells` that might be water.

    They are the voids that are open to the sky, and the covered voids near them, as under trees or a bridge.
    """
    thresholds, voids, is_wet = parameters.WATER_PARAMETERS, cells.find_voids(), ~np.isnan(cells.water)
    candidates: np.ndarray = voids | close_gaps(is_wet, thresholds.return_gap_radius) & np.isnan(cells.land)
    candidates &= ~select_components(candidates, dilate_square(cells.protected, thresholds.shore_width))
    if not cells.covered.any():
        return candidates
    is_open = open_square(voids & ~cells.covered) | is_wet
    radius = min(MAX_HOLE_WIDTH / 2 / cells.side, MAX_RADIUS)
    return select_components(candidates & dilate(is_open, make_disc(radius)), is_open)


def _estimate_land_heights(lowest: np.ndarray) -> np.ndarray:
    """Return the mean height of the land in each cell's square, or else the highest of those nearest."""
    thresholds = parameters.WATER_PARAMETERS
    rows, columns = lowest.shape
    padded = np.pad(
        lowest,
        [(0, -rows % thresholds.land_block_size), (0, -columns % thresholds.land_block_size)],
        constant_values=np.nan,
    )
    blocks = padded.reshape(
        -1,
        thresholds.land_block_size,
        padded.shape[1] // thresholds.land_block_size,
        thresholds.land_block_size,
    )
    with np.errstate(invalid="ignore"):
        means = np.nansum(blocks, axis=(1, 3)) / np.isfinite(blocks).sum(axis=(1, 3))
    while (is_empty := np.isnan(means)).any() and not is_empty.all():
        means[is_empty] = dilate_square(means)[is_empty]
    heights: np.ndarray = means.repeat(thresholds.land_block_size, 0).repeat(thresholds.land_block_size, 1)
    return heights[:rows, :columns]


def _compute_means(table: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(table[..., SUM] / table[..., COUNT], np.float32)
