"""Refitting a few windows of a store's points, with some of the points held out.

The windows are fitted like the store's finest tiles, but in memory. Coordinates are relative to
the fit's origin, in multiples of `HoldOutPlanner.unit`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.ingest.statistics import MIN_POINT_COUNT
from pipeline.products.uncertainty.features import HeightFunction, NeighbourhoodSums
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, XYZ, X, Y, Z
from pipeline.spatial.sampling import hash_positions
from pipeline.spatial.tiling import TileGrid
from pipeline.store.fit_record import FitParameters, Zone
from pipeline.store.lattice_units import evaluate_trend
from pipeline.store.points import read_pooled_sample
from pipeline.surface.holdout_fits import fit_window, read_inliers
from pipeline.surface.model import Model

FOLD_COUNT = 10  # Each fold holds out a tenth of the points.
BLOCK_SIDE = 16  # About the gap that a house leaves in airborne LiDAR.
# The distance between held-out discs, and their minimum and maximum radius. The discs never touch.
DISC_PITCH, DISC_RADII = 28.0, (3.0, 11.0)
# The offset keeps gridded points off tile edges, where rounding would select the tile.
GRID_OFFSET = np.pi / 1000


# A window's side, and its margin, whose points are fitted but not scored. The side fits four of the largest
# held-out discs.
WINDOW_SIDE, WINDOW_MARGIN = 64, 8
# Heuristic limits that bound the time of one fit when the cells are coarse.
MAX_FITTED_POINTS, MAX_SCORED_POINTS = 60_000, 4000

HoldOutPattern = Callable[[np.ndarray, int], np.ndarray]


def hash_to_uniform(points: np.ndarray, salt: int) -> np.ndarray:
    """Return a pseudo-random value in [0, 1) for each of `points`, from its x and y and from `salt`."""
    return hash_positions(points, Box(salt, 0, salt + 1000, 1000))


def make_offset_grid(side: float) -> TileGrid:
    """Return a grid of tiles of the given `side`, offset so that gridded points do not lie on its edges."""
    return TileGrid(side, origin=(GRID_OFFSET, GRID_OFFSET))


def hold_out_points(points: np.ndarray, fold: int) -> np.ndarray:
    """Return a mask of the tenth of `points` that `fold` holds out. The folds partition the points."""
    is_held_out: np.ndarray = (hash_to_uniform(points, 1) * FOLD_COUNT).astype(int) == fold
    return is_held_out


def hold_out_blocks(points: np.ndarray, fold: int) -> np.ndarray:
    """Return a mask of the `points` in the tenth of the blocks that `fold` holds out.

    The folds partition the blocks, and no two blocks of one fold touch.
    """
    columns, rows = make_offset_grid(BLOCK_SIDE).locate_points(points[:, X], points[:, Y])
    is_held_out: np.ndarray = (columns + 3 * rows) % FOLD_COUNT == fold
    return is_held_out


def hold_out_points_and_discs(points: np.ndarray, fold: int) -> np.ndarray:
    """Return a mask of a tenth of `points`, and of those in discs of varied radii that move with `fold`."""
    shifted = points[:, XY] / DISC_PITCH + (0.5 + fold * 0.4142, 0.25 + fold * 0.618)
    cells = np.floor(shifted)
    radii = np.interp(hash_to_uniform(cells, 2 + fold), (0, 1), DISC_RADII)
    is_in_disc = np.hypot(*(shifted - cells - 0.5).T) * DISC_PITCH < radii
    is_held_out: np.ndarray = is_in_disc | ((hash_to_uniform(points, 2) * FOLD_COUNT).astype(int) == fold)
    return is_held_out


class HoldOutWindow(NamedTuple):
    """A window to refit, and the number of folds to fit in it."""

    box: Box
    fold_count: int
    draw_count: int  # The number of sample points drawn to select all the windows.


class HoldOutFit(NamedTuple):
    """One fold of one window: its surface, and its errors at the held-out points."""

    scored_points: np.ndarray  # Held-out rows of (x, y, z), with the trend plane subtracted.
    errors: np.ndarray
    weights: np.ndarray  # The number of the store's points that each scored point represents.
    neighbourhood_sums: NeighbourhoodSums
    squares: np.ndarray
    evaluate_heights: HeightFunction  # The fitted surface, with the trend plane subtracted.
    points: np.ndarray  # All points in the window and its margin.
    is_held_out: np.ndarray  # A mask of the `points` that were not fitted.


@dataclass(frozen=True)
class HoldOutPlanner:
    """Selects and fits the hold-out windows of one zone, by default the main zone.

    Each zone has its own point spacing and errors.
    """

    model: Model
    zone_index: int | None = None  # Zones are ordered from coarse to fine.

    @classmethod
    def create_for_zones(cls, model: Model) -> list[HoldOutPlanner]:
        """Return a planner for each zone of `model`. Finer lattices of format 1 count as the main zone."""
        return [cls(model, index) for index, zone in enumerate(model.zones) if zone.level is not None]

    def __post_init__(self) -> None:
        if not self.model.basis.supports_holdout_fits:
            raise TerrafitError(
                "Uncertainty and cross-validation need the lattice basis, and this surface is on "
                f"{self.model.basis.description}. Validate it against check points, or fit it again with "
                "--retune --basis lattice."
            )

    @cached_property
    def zone(self) -> Zone:
        """The zone whose points are held out."""
        zones = self.model.zones
        return (
            next(zone for zone in zones if zone.level == 0)
            if self.zone_index is None
            else zones[self.zone_index]
        )

    @property
    def frame(self) -> FitParameters:
        """The zone's fit parameters."""
        return self.zone.frame

    def compare_zones(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the zone index at each location (`u`, `v`), minus the index of this zone.

        The result is positive in a finer zone, and negative in a coarser one.
        """
        differences: np.ndarray = self.model.find_zone_indices(
            u * self.unit, v * self.unit
        ) - self.model.zones.index(self.zone)
        return differences

    @property
    def unit(self) -> float:
        """The point spacing in map units, or more if the lattice cannot follow single points."""
        return max(self.frame.point_spacing, self.frame.spacing / 2)

    @property
    def lattice_scale(self) -> float:
        """The unit in lattice spacings."""
        return self.unit / self.frame.spacing

    def to_local_units(self, points: np.ndarray) -> np.ndarray:
        """Return the local coordinates, of shape (n, 2), of `points` in map units."""
        xy: np.ndarray = (points[:, XY] - self.frame.origin) / self.unit
        return xy

    def evaluate_detrended(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Return the stored surface minus its trend plane, at local coordinates `u` and `v` of shape (n,)."""
        x, y = u * self.unit, v * self.unit
        return sum((term.evaluate(x, y) for term in self.model.terms), -evaluate_trend(self.frame, x, y))

    def read_points(self, box: Box) -> Iterator[np.ndarray]:
        """Yield rows of (x, y, z, weight) for active points in `box`, without outliers and finer zones."""
        for points in read_inliers(self.model, self.zone, box.scale(self.lattice_scale)):
            points[:, XY] /= self.lattice_scale
            yield (
                points[self.compare_zones(points[:, X], points[:, Y]) <= 0]
                if self.model.fit.zones
                else points
            )

    def select_windows(self, fit_count: int) -> list[HoldOutWindow]:
        """Return windows around a uniform sample of the points, with about `fit_count` folds in total."""
        sample = read_pooled_sample(self.model.points.files, self.model.manifest.surveys, 8 * fit_count)
        xy = self.to_local_units(np.array(self.zone.sample) if self.zone.sample else sample)
        if not len(xy := xy[self.compare_zones(*xy.T) == 0]):
            return []
        grid = make_offset_grid(WINDOW_SIDE)
        tiles = np.column_stack(grid.locate_points(*xy[: 8 * fit_count].T))
        first_indices = np.sort(np.unique(tiles, axis=0, return_index=True)[1])[:fit_count]
        draw_count = len(tiles) if len(first_indices) < fit_count else int(first_indices[-1]) + 1
        fold_count = min(round(fit_count / len(first_indices)), FOLD_COUNT)
        return [
            HoldOutWindow(grid.get_box(tile), fold_count, draw_count)
            for tile in tiles[first_indices].tolist()
        ]

    def fit_folds(self, window: HoldOutWindow, hold_out: HoldOutPattern) -> list[HoldOutFit]:
        """Return a fit for each fold of `window` in which the pattern `hold_out` selects points to score."""
        halo_box = window.box.buffer(WINDOW_MARGIN)
        points, sampled_fraction = self._sample_points(halo_box)
        is_inside, fits = (
            window.box.contains(points) & (self.compare_zones(points[:, X], points[:, Y]) == 0),
            [],
        )
        # A window with more points is more likely to be selected.
        window_fraction = min(
            is_inside.sum() / sampled_fraction / (self.zone.points or self.model.manifest.points), 1.0
        )
        selection_probability = 1 - (1 - window_fraction) ** window.draw_count
        for fold in range(window.fold_count):
            is_held_out = hold_out(points, fold)
            if (held_out_count := np.sum(is_held_out & is_inside)) and np.sum(
                ~is_held_out
            ) >= MIN_POINT_COUNT:
                scored_fraction = min(MAX_SCORED_POINTS / held_out_count, 1.0)
                scored = points[
                    is_held_out & is_inside & (hash_to_uniform(points, -2) < scored_fraction), XYZ
                ]
                evaluate_heights = fit_window(
                    self.model.files, self.frame, points[~is_held_out], halo_box, self.lattice_scale
                )
                sums = NeighbourhoodSums(halo_box, evaluate_heights)
                sums.add_points(points[~is_held_out], 1 / sampled_fraction)
                errors = evaluate_heights(*scored[:, XY].T) - scored[:, Z]
                weights = np.full(
                    len(scored), 1 / (selection_probability * sampled_fraction * scored_fraction)
                )
                squares = sums.compute_squares()
                fits.append(
                    HoldOutFit(scored, errors, weights, sums, squares, evaluate_heights, points, is_held_out)
                )
        return fits

    def _sample_points(self, box: Box) -> tuple[np.ndarray, float]:
        """Return at most MAX_FITTED_POINTS of `box`, reweighted, and the sampled fraction."""
        points, fraction = np.empty((0, 4)), 1.0
        for batch in self.read_points(box):
            points = np.concatenate([points, batch[hash_to_uniform(batch, -1) < fraction]])
            while len(points) > MAX_FITTED_POINTS:
                fraction /= 2
                points = points[hash_to_uniform(points, -1) < fraction]
        return points / (1, 1, 1, fraction), fraction
