"""One block of an output's cells, and the values that the model and its points give them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
lazy import shapely

from pipeline.change.active_points import ROUNDING_MARGIN, ActivePoints
from pipeline.change.kernels.supersede import ResolvedPoints
from pipeline.crs.projections import MapStep, compute_ground_scale
from pipeline.products.rasters.binning import add_to_extremes
from pipeline.products.rasters.coverage import Coverage
from pipeline.products.rasters.layout import RasterLayout
from pipeline.products.rasters.window_points import compute_store_box, count_points, make_bins
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XYZ, Z
from pipeline.spatial.raster import select_grid_xy
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window
from pipeline.store.lattice_units import box_to_lattice_units
from pipeline.surface.model import Model
lazy from pipeline.change.source_attribution import find_source_surveys
lazy from pipeline.products.canopy.surface import compute_dsm
lazy from pipeline.products.rasters.trend import EpochHeights, fit_trend
lazy from pipeline.products.uncertainty.deviations import predict_deviations

# Wider cells are sampled more sparsely than the points. Relief of amplitude A that this aliases changes the
# gradient by at most 3 A / width, and the cost of a cell stays bounded.
MAX_SAMPLES_PER_SIDE = 32

# A sounding is replaced only by later ones within this many of its survey's spacings. A wreck between later
# lines was not measured again, so it stays.
REMEASUREMENT_RADIUS = 2.0


class Quadrature(NamedTuple):
    """The samples along one side of a cell."""

    offsets: np.ndarray  # From the centre, in cell widths.
    weights: np.ndarray  # The fraction of the side that each sample represents.


def plan_quadrature(width: float) -> Quadrature:
    """Return the midpoint rule for a side of `width` point spacings, with intervals of one spacing.

    The outermost intervals are cut at the cell's edges. A new sample thus enters with weight 0 as `width`
    grows, which makes the gradient continuous in the cell size.
    """
    half_width = min(width, MAX_SAMPLES_PER_SIDE) / 2
    count = math.ceil(round(half_width, 6)) or 1
    edges = np.arange(-count, count + 1) / half_width / 2
    edges[[0, -1]] = -0.5, 0.5
    return Quadrature((edges[:-1] + edges[1:]) / 2, np.diff(edges))


def fit_rises(heights: np.ndarray, along: Quadrature, across: Quadrature) -> np.ndarray:
    """Return the plane's rise over one cell width along axis 0 of heights[along, across, cell].

    The least-squares slope equals a weighted mean of the slopes between neighbouring samples. In that form
    NaN samples can be left out, and level water gives exactly 0.
    """
    differences = np.diff(heights, axis=0)
    weights = np.outer(-np.cumsum(along.weights * along.offsets)[:-1], across.weights)
    is_known = ~np.isnan(differences)
    rises = np.einsum("ij,ijk->k", weights, np.where(is_known, differences, 0))
    runs = np.einsum("ij,ijk->k", weights * np.diff(along.offsets)[:, None], is_known)
    with np.errstate(invalid="ignore"):
        slopes: np.ndarray = rises / runs
        return slopes


def read_layer_points(model: Model, box: Box) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of the points in `box` for the layers "count", "lowest" and "highest".

    Each batch is a pair: the active points of `model`, and the points that may still be shoals. They are as
    measured, with no shift, and include outliers. Zeros that mark a lost bottom detection are excluded, since
    they measured nothing. `box` and the points are in the store's coordinates.
    """
    if len(model.manifest.surveys) == 1:
        for points in model.points.read(box):
            measured = points[~is_dropout] if (is_dropout := _flag_dropouts(model, points)).any() else points
            yield measured, measured
        return
    lattice_box = box_to_lattice_units(
        model.frame, box.intersection(Box(*model.manifest.extent).buffer(model.frame.spacing))
    )
    active_points = ActivePoints.from_manifest(model.points.files, model.manifest, lattice_box)
    for part in active_points.split_box(lattice_box):
        resolved, stored = active_points.resolve_with_stored(part)
        points, (x, y) = np.concatenate([rows[:, XYZ] for rows in stored]), resolved.rows.T[:2]
        is_retained = (x >= part.west) & (x < part.east) & (y >= part.south) & (y < part.north)
        is_retained &= ~_flag_remeasured(resolved, active_points) & ~_flag_dropouts(model, points)
        yield points[is_retained & resolved.is_kept], points[is_retained]


def _flag_dropouts(model: Model, points: np.ndarray) -> np.ndarray:
    """Return a mask (n,) of the `points` whose height of 0 marks a lost bottom detection."""
    mask: np.ndarray = points[:, Z] == 0
    if mask.any():
        radius = ROUNDING_MARGIN * model.frame.point_spacing
        mask[mask] = CellIndex.from_points(model.zero_blunders, radius).has_neighbour(points[mask], radius)
    return mask


def _flag_remeasured(resolved: ResolvedPoints, active_points: ActivePoints) -> np.ndarray:
    """Return a mask of the points that a later survey superseded, and that have a later point nearby."""
    is_superseded, is_rejected, mask = np.zeros((3, len(resolved.rows)), bool)
    for decision in resolved.decisions:
        (is_superseded if decision.is_winner_later else is_rejected)[
            np.append(decision.dropped, decision.shifted)
        ] = True
    for survey_index in np.unique(resolved.survey_indices[is_superseded]):
        indices = np.flatnonzero(is_superseded & (resolved.survey_indices == survey_index))
        rows, radius = (
            resolved.rows[indices],
            REMEASUREMENT_RADIUS * active_points.members[survey_index].statistics.along,
        )
        later_points = (
            Box.from_points(rows)
            .buffer(radius)
            .select(resolved.rows[(resolved.survey_indices > survey_index) & ~is_rejected])
        )
        mask[indices] = CellIndex.from_points(later_points, radius).has_neighbour(rows, radius)
    return mask


@dataclass(frozen=True)
class GriddingJob:
    """The model, layout and options that all of an output's blocks share."""

    model: Model
    layout: RasterLayout
    max_gap: float | None  # In map units. None selects the default limit at each location.
    shoal_safe: bool
    height_scale: float  # The upward length of one stored height unit, in the store's map units.

    is_measured_only: bool = False  # Whether holes and water, which have no returns, stay empty.
    # For `CellBlock.trend`: each epoch's time in years, and a job on the same layout for its own surface.
    epochs: tuple[tuple[float, GriddingJob], ...] = ()

    def restrict_to_measured(self) -> Self:
        """Return a copy that fills only measured ground, even if this job fills all gaps."""
        return replace(
            self, max_gap=None if self.max_gap == math.inf else self.max_gap, is_measured_only=True
        )


@dataclass
class CellBlock:
    """The `rows` and `columns` of one block of `job`, with cached arrays that the layers share.

    Heights are in the output's unit and sign.
    """

    job: GriddingJob
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        return len(self.rows), len(self.columns)

    def evaluate(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `function(x, y)` at the filled cells, and NaN elsewhere. It gets the store's coordinates."""
        return self._scatter_to_filled(function(*self._store_centres) if self.filled.any() else np.nan)

    @cached_property
    def filled(self) -> np.ndarray:
        """A mask of the cells that have heights."""
        if self.job.max_gap == math.inf or not self.inside.any():
            return self.inside
        mask: np.ndarray = self.inside & self._find_filled(self.job.model)
        return mask

    def _find_filled(self, model: Model) -> np.ndarray:
        coverage = Coverage(model, self.job.layout, self.job.max_gap)
        window = Window.from_ranges(self.rows, self.columns)
        if self.job.is_measured_only:
            return coverage.find_measured(window)
        filled = coverage.find_filled(window)
        if self.job.max_gap is None and not filled.all():
            filled[~filled] = model.is_water(
                *self.job.layout.view.to_store(*select_grid_xy(*self._axes, ~filled))
            )
        return filled

    @cached_property
    def survey_numbers(self) -> np.ndarray:
        """The number, from 1 in order of date, of the survey that sets each filled cell, and otherwise 0."""
        model = self.job.model
        indices = self.evaluate(partial(find_source_surveys, model.points.files, model.manifest))
        numbers: np.ndarray = np.nan_to_num(indices + 1).astype(np.uint32)
        return numbers

    @cached_property
    def inside(self) -> np.ndarray:
        """A mask of the cells whose centres are in the clipping polygons."""
        if (clip := self.job.layout.clip) is None:
            return np.ones(self.shape, bool)
        # A copy for each block, since threads cannot share a prepared geometry.
        area, raster = shapely.from_wkb(clip), self.job.layout.raster
        shapely.prepare(area)
        mask: np.ndarray = shapely.intersects_xy(
            area, raster.compute_x(self.columns), raster.compute_y(self.rows)[:, None]
        )
        return mask

    @cached_property
    def heights(self) -> np.ndarray:
        """The surface at the cells' centres. If shoal-safe, it is raised to each cell's highest point."""
        view, model = self.job.layout.view, self.job.model
        heights = (
            self.evaluate(model.evaluate)
            if view.crs_pair_2d
            else model.evaluate_grid(*self._axes, self.filled)
        )
        if view.z_conversion.operation:
            heights = self.evaluate(partial(view.convert_heights, heights[self.filled]))
        elif view.z_scale != 1:
            heights *= view.z_scale
        if not self.job.shoal_safe:
            return heights
        # The highest points are rounded upward to float32, the files' data type.
        up = view.reference.up_sign
        highest = up * self.extremes[1]
        stored = highest.astype(np.float32)
        raised: np.ndarray = up * np.fmax(
            up * heights, np.where(stored < highest, np.nextafter(stored, np.inf), stored)
        )
        return raised

    @cached_property
    def deviations(self) -> np.ndarray:
        """The standard deviations of `heights`."""
        deviations = self.evaluate(partial(predict_deviations, self.job.model))
        return np.asarray(abs(self.job.layout.view.z_scale) * deviations)

    @cached_property
    def trend(self) -> tuple[np.ndarray, np.ndarray]:
        """The change of height per year over the job's epochs, and its standard deviation."""

        def measure_epoch(year: float, job: GriddingJob) -> EpochHeights:
            cells = CellBlock(job.restrict_to_measured(), self.rows, self.columns)
            cells.filled = cells.filled & self.filled
            return EpochHeights(year, cells.heights, cells.deviations)

        return fit_trend((measure_epoch(*epoch) for epoch in self.job.epochs), self.shape)

    @cached_property
    def top_heights(self) -> np.ndarray:
        """The heights of vegetation and buildings, or of the ground where there are none."""
        return compute_dsm(self.job.model, self.job.layout, self.rows, self.columns, self.heights)

    @cached_property
    def gradient(self) -> tuple[np.ndarray, np.ndarray]:
        """The rise over the run on the ground, toward the output's east and north.

        It is that of the least-squares plane through the surface over each cell.
        """
        model, layout, (x, y) = self.job.model, self.job.layout, self._centres
        if not len(x):
            return self._scatter_to_filled(np.nan), self._scatter_to_filled(np.nan)

        def measure_side(dx: float, dy: float) -> MapStep:
            """Return the cells' side (dx, dy) in the store's coordinates, from its middle half."""
            ahead, behind = (
                layout.view.to_store(x + fraction * dx, y + fraction * dy) for fraction in (0.25, -0.25)
            )
            return 2 * (ahead[0] - behind[0]), 2 * (ahead[1] - behind[1])

        centres = layout.view.to_store(x, y)
        sides = measure_side(layout.raster.resolution, 0), measure_side(0, layout.raster.cell_height)
        rises = self.job.height_scale * self._fit_planes(centres, *sides)
        east, north = compute_ground_scale(model.manifest.crs, *centres).compute_gradient(
            sides, (rises[0], rises[1])
        )
        return self._scatter_to_filled(east), self._scatter_to_filled(north)

    def _fit_planes(
        self, centres: tuple[np.ndarray, np.ndarray], east_side: MapStep, north_side: MapStep
    ) -> np.ndarray:
        """Return each filled cell's rise along `east_side` and `north_side`, in the store's height unit."""
        model, (rows, columns) = self.job.model, np.nonzero(self.filled)
        east, north = (
            plan_quadrature(side / model.frame.point_spacing) for side in self.job.layout.cell_size
        )
        batch_rows, batch_columns = (BLOCK_SIDE // len(axis.offsets) for axis in (north, east))
        rises = np.empty((2, len(rows)))
        for _, batch in TileGrid(batch_columns, height=batch_rows).group_points(columns, rows):
            x, y = (
                centre[batch]
                + east.offsets[:, None, None] * across[batch]
                + north.offsets[:, None] * up[batch]
                for centre, across, up in zip(centres, east_side, north_side, strict=True)
            )
            heights = model.evaluate(x.ravel(), y.ravel()).reshape(x.shape)
            rises[:, batch] = fit_rises(heights, east, north), fit_rises(heights.swapaxes(0, 1), north, east)
        return rises

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of fitted points in each cell."""
        points = (active for active, _ in self._read_points())
        counts: np.ndarray = count_points(self.job.layout, points, self.rows, self.columns) * self.inside
        return counts

    @cached_property
    def extremes(self) -> np.ndarray:
        """The lowest and highest fitted point per cell, (2, rows, columns). The least depth is highest."""
        extremes, bins = (
            np.full((2, *self.shape), np.nan),
            make_bins(self.job.layout, self.rows, self.columns),
        )
        view, unused = self.job.layout.view, np.full(self.shape, np.nan)
        lowest, highest = extremes[:: view.reference.up_sign]
        for active, shoals in self._read_points():
            if active is shoals:
                add_to_extremes(view.from_store(active), bins, *extremes)
            else:
                add_to_extremes(view.from_store(active), bins, *(lowest, unused)[:: view.reference.up_sign])
                add_to_extremes(view.from_store(shoals), bins, *(unused, highest)[:: view.reference.up_sign])
        extremes[:, ~self.inside] = np.nan
        return extremes[:: view.reference.up_sign]

    @cached_property
    def _store_centres(self) -> tuple[np.ndarray, np.ndarray]:
        """The centres of the filled cells, in the store's coordinates."""
        return self.job.layout.view.to_store(*self._centres, self.job.model.evaluate)

    @cached_property
    def _centres(self) -> tuple[np.ndarray, np.ndarray]:
        return select_grid_xy(*self._axes, self.filled)

    @property
    def _axes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.job.layout.raster.compute_x(self.columns), self.job.layout.raster.compute_y(self.rows)

    def _scatter_to_filled(self, values: np.ndarray | float) -> np.ndarray:
        block = np.full(self.shape, np.nan)
        block[self.filled] = values
        return block

    def _read_points(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return read_layer_points(self.job.model, compute_store_box(self.job.layout, self.rows, self.columns))
