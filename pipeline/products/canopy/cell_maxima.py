"""The highest return in each cell of about one point spacing, without clouds, birds, wires and pits.

Positions are in cells from a window's corner, and heights are in metres, upward. The thresholds are
heuristics, tested on synthetic crowns, roofs and wires.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.classification.kernels.cell_minima import update_lowest_points
from pipeline.classification.kernels.features import apply_mean_filter
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.labelling import label_components
from pipeline.spatial.morphology import close_square, dilate_square, erode_square, open_square
from terrafit_support.jit import exact_kernel

HALO_CELLS = 48  # The combined radius of all the filters, in cells.


class CanopyParameters(NamedTuple):
    """The thresholds of the canopy's filters. Lengths are in metres unless the name says cells."""

    # Denser clouds still give their highest return to each of an output's cells.
    min_cell_size: float = 0.25
    # A return this far below the surrounding maxima is inside a crown, and not on the surface. Filling
    # shallower pits raised the 95th percentile of a real forest by over 3% in cells of 0.5 m.
    min_pit_depth: float = 1.25
    # Where more than this fraction of the maxima are pits, they merge by chance. Wider pits are then filled
    # too, if they are deeper than `min_wide_pit_depth`.
    min_porous_fraction: float = 0.06
    min_wide_pit_depth: float = 8.0
    # A neighbour counts as below a maximum if it is lower by the sum of these two clearances.
    wire_clearance: float = 2.5
    wire_clearance_cells: float = 2.0
    # Neighbours are within the larger of these two radii.
    neighbour_radius: float = 1.0
    neighbour_radius_cells: float = 2.0
    # The neighbours that are not below a maximum form a wire if their standard deviation about a line is
    # under this fraction of the radius. A roof's corner gives 0.2.
    max_wire_spread: float = 0.11
    # An object that is narrower than this width, and this high above its surroundings, is a flock or a mast.
    max_flock_width: float = 5.0
    min_flock_height: float = 30.0
    # Returns that are this far above everything below them are atmospheric. No forest has such a gap.
    max_layer_gap: float = 60.0
    # The returns below a cell's highest show what supports it, and replace it if it is atmospheric.
    returns_per_cell: int = 3
    # Gaps of up to twice this are interpolated. Wider ones, such as water, take the ground's height.
    gap_radius_cells: int = 5
    # Maxima that differ by this much or more are not blended, which keeps a roof's edge sharp.
    max_blend_difference: float = 1.5
    # The returns' spacing is measured at this many ground points, within this many ground point spacings.
    spacing_sample_count: int = 32
    spacing_sample_radius: int = 4


CANOPY_PARAMETERS = CanopyParameters()


class CellMaxima(NamedTuple):
    """The highest returns in each cell, and the height of its highest ground return, or NaN."""

    returns: np.ndarray  # (rows, columns, `returns_per_cell`, 3): rows of (x, y, z), from the highest down.
    ground_heights: np.ndarray  # (rows, columns)

    @classmethod
    def from_batches(
        cls, shape: tuple[int, int], ground: Iterable[np.ndarray], nonground: Iterable[np.ndarray]
    ) -> CellMaxima:
        """Return the maxima on a grid of `shape`, from the batches `ground` and `nonground` of (x, y, z)."""
        minima = np.full((*shape, CANOPY_PARAMETERS.returns_per_cell, 3), np.nan)
        counts, unused, heights = np.zeros(shape, np.int32), np.zeros(shape), []
        for batches in (ground, nonground):
            for points in batches:
                update_lowest_points(points * [1, 1, -1], minima, counts, unused)
            heights.append(-minima[..., 0, Z])
        minima[..., Z] *= -1
        return cls(minima, heights[0])

    def overlay(self, later: CellMaxima) -> CellMaxima:
        """Return these maxima, replaced by those of the `later` survey wherever it has any nearby."""
        is_replaced = close_square(~np.isnan(later.returns[..., 0, Z]), 2)
        return CellMaxima(
            np.where(is_replaced[..., None, None], later.returns, self.returns),
            np.where(is_replaced, later.ground_heights, self.ground_heights),
        )

    def remove_clouds(self, roof_relief: float) -> CellMaxima:
        """Return these maxima without the returns that are over `max_layer_gap` above all that is supported.

        Support spreads upward from the ground, from the lowest returns, and from any roof or deck: a square
        of seven cells that non-ground returns fill by a third, with heights that span under `roof_relief`.
        """
        heights, gap = self.returns[..., Z], CANOPY_PARAMETERS.max_layer_gap
        top, radius = heights[..., 0], CANOPY_PARAMETERS.gap_radius_cells
        supported = np.fmax(self.ground_heights, erode_square(np.fmin(top, self.ground_heights), radius))
        if not (top > supported + gap).any():
            return self
        objects = np.where(top == self.ground_heights, np.nan, top)
        is_roof = dilate_square(objects, 3) - erode_square(objects, 3) < roof_relief
        is_roof &= apply_mean_filter(np.isfinite(objects).astype(np.float32), 3) > 1 / 3
        supported = np.fmax(supported, np.where(is_roof, objects, np.nan))
        for _ in range(2):
            is_supported = heights <= dilate_square(supported, radius)[..., None] + gap
            supported = np.fmax(supported, np.fmax.reduce(np.where(is_supported, heights, np.nan), axis=-1))
        is_cloud = heights > supported[..., None]
        order = np.argsort(is_cloud, axis=-1, kind="stable")[..., None]
        return self._replace(
            returns=np.take_along_axis(np.where(is_cloud[..., None], np.nan, self.returns), order, axis=2)
        )


class CanopySurface:
    """The surface over `maxima`, in cells `cell_size` metres wide, without clouds, wires, birds and pits."""

    def __init__(self, maxima: CellMaxima, cell_size: float) -> None:
        parameters = CANOPY_PARAMETERS
        clearance = parameters.wire_clearance + parameters.wire_clearance_cells * cell_size
        returns = maxima.remove_clouds(clearance).returns
        xy, heights = np.ascontiguousarray(returns[..., 0, XY]), returns[..., 0, Z].copy()
        is_ground = heights == maxima.ground_heights
        radius = max(parameters.neighbour_radius / cell_size, parameters.neighbour_radius_cells)
        is_thin = _flag_thin_objects(xy, heights, radius, clearance, parameters.max_wire_spread) & ~is_ground
        heights[
            is_thin & ~_flag_spires(returns[..., Z], maxima.ground_heights, is_thin, radius, clearance)
        ] = np.nan

        flock_radius = math.ceil(parameters.max_flock_width / 2 / cell_size)
        background = open_square(close_square(heights, 1), flock_radius)
        heights[(heights > background + parameters.min_flock_height) & ~is_ground] = np.nan

        pit_limit = close_square(heights, 1) - parameters.min_pit_depth
        wide_pit_limit = close_square(heights, 2) - parameters.min_wide_pit_depth
        pit_fraction = apply_mean_filter(np.where(np.isnan(heights), np.nan, heights < pit_limit), 4)
        is_porous = pit_fraction > parameters.min_porous_fraction
        self._min_heights = np.fmax(pit_limit, np.where(is_porous, wide_pit_limit, np.nan))
        heights[heights < self._min_heights] = np.nan

        self._xy, self._heights, self._is_ground = xy, heights, is_ground
        has_returns = ~np.isnan(maxima.returns[..., 0, Z])
        gap_radius = parameters.gap_radius_cells
        self._is_covered = erode_square(dilate_square(has_returns, gap_radius + 1), gap_radius)

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return a mask (n,) of the `points` (n, 3) that lie on the surface."""
        cells = points[:, Y].astype(np.intp) * self._min_heights.shape[1] + points[:, X].astype(np.intp)
        mask: np.ndarray = (points[:, Z] >= self._min_heights.take(cells)) & (
            points[:, Z] <= self._heights.take(cells)
        )
        return mask

    def interpolate_heights(self, xy: np.ndarray) -> np.ndarray:
        """Return the surface's heights (n,) at `xy` (n, 2 or more), or NaN where it is the ground."""
        gap_radius, max_difference = (
            CANOPY_PARAMETERS.gap_radius_cells,
            CANOPY_PARAMETERS.max_blend_difference,
        )
        return _interpolate_maxima(
            xy, self._xy, self._heights, self._is_ground, self._is_covered, gap_radius, max_difference
        )


def _flag_spires(
    heights: np.ndarray, ground_heights: np.ndarray, is_thin: np.ndarray, radius: float, clearance: float
) -> np.ndarray:
    """Return a mask of the cells in `is_thin` that are the top of a spire or a snag, unlike a wire or a bird.

    `heights` has each cell's highest returns on its last axis. A spire has a non-ground return at most three
    times `clearance` below it and within `radius` cells, which may be level with it only in a cell that is
    not thin. It is also compact, whereas a wire is long.
    """
    rows, columns = np.nonzero(is_thin)
    tops, halo = heights[rows, columns, :1], math.ceil(radius)
    has_support = np.zeros(len(tops), bool)
    for row_offset, column_offset in np.ndindex(2 * halo + 1, 2 * halo + 1):
        cells = (
            np.clip(rows + row_offset - halo, 0, len(heights) - 1),
            np.clip(columns + column_offset - halo, 0, heights.shape[1] - 1),
        )
        drops = np.where(heights[cells] <= ground_heights[cells][:, None], np.nan, tops - heights[cells])
        min_drops = np.where(is_thin[cells], CANOPY_PARAMETERS.min_pit_depth, -clearance)[:, None]
        has_support |= ((drops > min_drops) & (drops < 3 * clearance)).any(axis=1)
    labels = label_components(dilate_square(is_thin))[0][is_thin]
    is_spire = np.zeros_like(is_thin)
    is_spire[is_thin] = has_support & (np.bincount(labels)[labels] <= 4 * halo)
    return is_spire


@exact_kernel
def _flag_thin_objects(
    xy: np.ndarray, heights: np.ndarray, radius: float, clearance: float, max_spread: float
) -> np.ndarray:
    """Return a mask of the maxima that are `clearance` above most neighbours, and collinear with the rest."""
    row_count, column_count = heights.shape
    mask, halo = np.zeros((row_count, column_count), np.bool_), math.ceil(radius)
    for i in range(row_count):
        for j in range(column_count):
            if np.isnan(heights[i, j]):
                continue
            count = lower_count = sum_x = sum_y = sum_xx = sum_xy = sum_yy = 0.0
            for a in range(max(i - halo, 0), min(i + halo + 1, row_count)):
                for b in range(max(j - halo, 0), min(j + halo + 1, column_count)):
                    dx, dy = xy[a, b, X] - xy[i, j, X], xy[a, b, Y] - xy[i, j, Y]
                    if heights[a, b] < heights[i, j] - clearance:
                        lower_count += 1
                    elif not np.isnan(heights[a, b]) and dx * dx + dy * dy <= radius * radius:
                        count, sum_x, sum_y = count + 1, sum_x + dx, sum_y + dy
                        sum_xx, sum_xy, sum_yy = sum_xx + dx * dx, sum_xy + dx * dy, sum_yy + dy * dy
            if lower_count > count:
                sum_xx, sum_xy, sum_yy = (
                    sum_xx - sum_x * sum_x / count,
                    sum_xy - sum_x * sum_y / count,
                    sum_yy - sum_y * sum_y / count,
                )
                min_eigenvalue = (sum_xx + sum_yy) / 2 - np.sqrt((sum_xx - sum_yy) ** 2 / 4 + sum_xy * sum_xy)
                mask[i, j] = min_eigenvalue < count * (max_spread * radius) ** 2
    return mask


@exact_kernel
def _interpolate_maxima(
    query_xy: np.ndarray,
    xy: np.ndarray,
    heights: np.ndarray,
    is_ground: np.ndarray,
    is_covered: np.ndarray,
    gap_radius: int,
    max_difference: float,
) -> np.ndarray:
    """Weight by inverse squared distance the maxima near `query_xy` on the same surface as the nearest."""
    out = np.full(len(query_xy), np.nan)
    for p in range(len(query_xy)):
        x, y = query_xy[p, X], query_xy[p, Y]
        i, j, min_squared, row, column, radius = int(y), int(x), np.inf, 0, 0, 0
        while is_covered[i, j] and min_squared > radius * radius and radius <= 2 * gap_radius:
            radius += 1
            for a in range(i - radius, i + radius + 1):
                for b in range(j - radius, j + radius + 1):
                    squared_distance = (xy[a, b, X] - x) ** 2 + (xy[a, b, Y] - y) ** 2
                    if squared_distance < min_squared and not np.isnan(heights[a, b]):
                        min_squared, row, column = squared_distance, a, b
        if min_squared == np.inf or is_ground[row, column]:
            continue
        weighted_sum = weight_sum = 0.0
        for a in range(i - radius, i + radius + 1):
            for b in range(j - radius, j + radius + 1):
                if abs(heights[a, b] - heights[row, column]) < max_difference:
                    weight = 1 / ((xy[a, b, X] - x) ** 2 + (xy[a, b, Y] - y) ** 2 + 1e-3)
                    weighted_sum, weight_sum = weighted_sum + weight * heights[a, b], weight_sum + weight
        out[p] = weighted_sum / weight_sum
    return out
