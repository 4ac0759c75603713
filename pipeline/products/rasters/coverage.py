"""The gap rule: where a surface has heights, given where its surveys have returns.

`Coverage` applies it to the cells of a raster, and `PredictionDomain` applies that to single points.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from pipeline.crs.systems import get_horizontal_unit
from pipeline.crs.view import View
from pipeline.ingest.spacing import LocalGapLimits, load_cell_counts, load_gap_limits
from pipeline.ingest.statistics import find_stored_neighbours
from pipeline.paths.locations import Location
from pipeline.products.rasters.layout import RasterLayout
from pipeline.products.rasters.window_points import (
    compute_store_box,
    count_points,
    flag_boxes_near_cells,
    read_point_sets,
)
from pipeline.spatial.boxes import Box
from pipeline.spatial.cell_counts import COUNT, CellCounts
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.footprint import (
    MAX_HOLE_WIDTH,
    MAX_RADIUS,
    Footprint,
    compute_closing,
    find_narrow_holes,
)
from pipeline.spatial.labelling import find_holes, select_components
from pipeline.spatial.local_statistics import LocalStatistics, is_collinear
from pipeline.spatial.morphology import dilate, erode_square, make_disc
from pipeline.spatial.raster import Raster
from pipeline.spatial.tiling import TileGrid, Window
from pipeline.store.files import Files
from pipeline.store.points import BoxFilter, PointSet, read_sample
from pipeline.store.survey import Survey
from pipeline.surface.model import Model

# In cells. A gap up to the typical limit is closed on the raster's cells if its radius is at most this.
MAX_TYPICAL_RADIUS = 256
# Past this many points, a wide gap is closed on one point from each cell of the count table, if those cells
# are under this fraction of the gap. Every window would otherwise read all the dense points within that gap.
MAX_POINTS_READ, MAX_CELL_FRACTION = 1_000_000, 1 / 8
# For points: the cells along the longer side of the overview and of a tile, and across the typical gap.
OVERVIEW_CELLS, TILE_CELLS, GAP_CELLS = 512, 256, 16


@dataclass
class Coverage:
    """The cells of `layout` in which `model` has heights.

    `max_gap` is in the store's map units, and None selects the default limit at each location, or the faces
    of a design. With `from_counts`, the cells of the surveys' count table stand for the returns, so that none
    is read.
    """

    model: Model
    layout: RasterLayout
    max_gap: float | None
    from_counts: bool = False

    def find_measured(self, window: Window, factor: int = 1) -> np.ndarray:
        """Return a mask of the cells of `window` that contain returns, or lie in a gap within the limit.

        The cells of `window` are `factor` times as wide as the raster's.
        """
        if self.model.design and self.max_gap is None:
            width, _, west, _, height, north = self.layout.raster.transform
            rows, columns = (np.array(cells) * factor + factor / 2 for cells in window.ranges)
            x, y = map(np.ravel, np.meshgrid(west + columns * width, north + rows * height))
            return self.model.design.contains(*self.layout.view.to_store(x, y)).reshape(window.shape)
        mask = np.zeros(window.shape, bool)
        for index, gap in enumerate(self.list_gap_limits(window, factor)):
            if mask.all():
                break
            # Every return near the window has at least the narrowest limit.
            get_occupied = (
                partial(self._rasterize_sparse_returns, gap, Footprint(window, factor, ~mask))
                if index
                else partial(self._rasterize_returns, gap)
            )
            max_radius = (
                MAX_RADIUS if self.max_gap is None and gap > self.limits.default_limit else MAX_TYPICAL_RADIUS
            )
            mask |= compute_closing(get_occupied, window, factor, self._get_radii(gap), max_radius)
        for survey in self._contour_surveys:
            cells = load_cell_counts(self.model.points.files, [survey]).cells
            radii = self._get_radii(2 * Box(*survey.extent).longer_side)  # Nearly the convex hull.
            get_occupied = partial(self._rasterize_points, cells)
            mask |= compute_closing(get_occupied, window, factor, radii, MAX_TYPICAL_RADIUS)
        return mask

    def find_filled(self, window: Window) -> np.ndarray:
        """Return a mask of the measured cells of `window`, and of the holes up to `hole_width` wide."""
        mask = self.find_measured(window)
        if self.model.design or not self.hole_width or mask.all():
            return mask
        # Most empty cells are connected to the edge of the points' extent, which shows without a halo.
        raster, inner = self.layout.raster, self.layout.data_extent.buffer(-self.layout.raster.resolution / 2)
        x, y = raster.compute_x(window.columns), raster.compute_y(window.rows)[:, None]
        is_edge = (x <= inner.west) | (x >= inner.east) | (y <= inner.south) | (y >= inner.north)
        if not (mask | select_components(~mask, is_edge)).all():
            radii = self._get_radii(self.hole_width)
            mask |= find_narrow_holes(self.find_measured, self._rasterize_soundings, window, radii)
        return mask

    def list_gap_limits(self, window: Window, factor: int = 1) -> list[float]:
        """Return the gap limits of the returns near `window`, ascending, in map units.

        The cells of `window` are `factor` times as wide as the raster's.
        """
        if self.max_gap is not None:
            return [self.max_gap]
        return self.limits.find_limits_near(compute_store_box(self.layout, *window.ranges, factor))

    @cached_property
    def hole_width(self) -> float:
        """The width in map units of the widest hole that is filled beyond the gap limit, or 0 if none is."""
        if self.max_gap is not None or all(survey.soundings for survey in self.model.manifest.surveys):
            return 0.0
        width = MAX_HOLE_WIDTH / (get_horizontal_unit(self.model.manifest.crs) or 1.0)
        return width if width > self.limits.min_limit else 0.0

    @property
    def max_distance(self) -> float:
        """An upper bound, in map units, on the distance from a filled cell to the nearest return."""
        if self.max_gap is not None:
            return self.max_gap
        limits = [self.limits.default_limit, float(self.limits.cell_limits.max())]
        return max(limits + [Box(*s.extent).longer_side for s in self._contour_surveys]) + self.hole_width

    @cached_property
    def limits(self) -> LocalGapLimits:
        """The gap limits that apply if `max_gap` is None."""
        return load_gap_limits(self.model.points.files, self._surveys)

    @cached_property
    def counts(self) -> CellCounts:
        """The count table of the fitted points."""
        return load_cell_counts(self.model.points.files, self._surveys)

    @cached_property
    def _surveys(self) -> list[Survey]:
        names = set(self.model.points.names)
        return [survey for survey in self.model.manifest.surveys if survey.get_array_path("fitted") in names]

    @cached_property
    def _contour_surveys(self) -> list[Survey]:
        """The surveys of contours, whose gaps of any width are gentle ground and not missing data."""
        root, surveys = self.model.points.files.root, self._surveys if self.max_gap is None else []
        return [survey for survey in surveys if _is_on_contours(root, survey.model_dump_json())]

    def _rasterize_points(self, points: np.ndarray, window: Window, factor: int) -> np.ndarray:
        return count_points(self.layout, [points], *window.ranges, factor) > 0

    def _get_radii(self, diameter: float) -> tuple[float, float]:
        return diameter / 2 / self.layout.cell_size[0], diameter / 2 / self.layout.cell_size[1]

    def _rasterize_returns(self, gap: float, window: Window, factor: int) -> np.ndarray:
        """Return a mask of cells with returns, whose closing at `gap` is that of all the cells with any."""
        if self.from_counts:
            return self._rasterize_points(self._get_cell_centres(self.counts.cells), window, factor)
        box = compute_store_box(self.layout, *window.ranges, factor)
        occupied = count_points(self.layout, self.model.points.read(box), *window.ranges, factor) > 0
        if self.model.nonground.names:
            # Non-ground returns are most of a cloud, and matter only where the ground leaves room for a disc.
            column_radius, row_radius = self._get_radii(gap)
            closed = Footprint(window, factor, occupied).close(row_radius, column_radius / (row_radius or 1))
            bucket_filter = partial(flag_boxes_near_cells, self.layout, closed._replace(mask=~closed.mask), 0)
            batches = self.model.nonground.read(box, bucket_filter)
            occupied |= count_points(self.layout, batches, *window.ranges, factor) > 0
        return occupied

    def _rasterize_sparse_returns(
        self, gap: float, empty: Footprint, window: Window, factor: int
    ) -> np.ndarray:
        """Return a mask of the cells with returns whose limit is at least `gap`, if they can fill `empty`."""
        # Each end of the gap is rounded to a cell.
        distance = gap + 2 * factor * math.hypot(*self.layout.cell_size)
        batches = self._read_sparse_returns(
            compute_store_box(self.layout, *window.ranges, factor),
            gap,
            partial(flag_boxes_near_cells, self.layout, empty, distance),
        )
        return count_points(self.layout, batches, *window.ranges, factor) > 0

    def _read_sparse_returns(
        self, box: Box, min_limit: float, bucket_filter: BoxFilter
    ) -> Iterable[np.ndarray]:
        """Return batches of the returns in `box` whose gap limit is at least `min_limit`."""
        point_sets, (cell_size, cells) = [self.model.points, self.model.nonground], self.counts
        selected = cells[self.limits.cell_limits >= min_limit]
        if self.from_counts:
            return [self._get_cell_centres(selected)]
        if min_limit > self.limits.default_limit:
            if cell_size <= MAX_CELL_FRACTION * min_limit and cells[:, COUNT].sum() > MAX_POINTS_READ:
                return [box.select(selected)]
            point_sets = [self.model.points]
        return (
            rows.compress(self.limits.get_limits_at(rows) >= min_limit, 0)
            for rows in read_point_sets(point_sets, box, bucket_filter)
        )

    def _get_cell_centres(self, cells: np.ndarray) -> np.ndarray:
        centres: np.ndarray = (np.floor(cells / self.counts.side) + 0.5) * self.counts.side
        return centres

    def _rasterize_soundings(self, window: Window, factor: int) -> np.ndarray:
        """Return a mask of the cells beside soundings, where a hole may be an island."""
        surveys = [survey for survey in self.model.manifest.surveys if survey.soundings]
        box = compute_store_box(self.layout, *window.ranges, factor)
        batches = PointSet.from_fitted(self.model.points.files, surveys).read(box)
        return dilate(count_points(self.layout, batches, *window.ranges, factor) > 0, make_disc(2.0))


class PredictionDomain:
    """The cells that `Coverage` fills, the holes of any width in them, and a buffer of the gap limit.

    `max_gap` is as for `Coverage`. Returns are read only for points that the count table cannot decide.
    """

    def __init__(self, model: Model, max_gap: float | None) -> None:
        self.model, self.max_gap = model, max_gap

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask (n,) of the points in the domain. `x` and `y` have shape (n,), in map units."""
        mask: np.ndarray = np.isfinite(x) & np.isfinite(y)
        if self.max_gap == math.inf:
            return mask
        if self.model.design and self.max_gap is None:
            return self.model.design.contains(x, y)
        outside = np.flatnonzero(mask)
        # In order of cost. Each test sees only the points that the earlier ones left.
        for test in (self._is_interior, self._is_enclosed, self._is_near_table, self._is_near_filled):
            if len(outside):
                outside = outside[~test(x[outside], y[outside])]
        mask[outside] = False
        return mask

    def _is_interior(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(self._interior[self._overview.layout.raster.locate_cells(x, y)])

    def _is_enclosed(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.asarray(self._enclosure[self._overview.layout.raster.locate_cells(x, y)])

    def _is_near_table(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Test the distance to the one point of each cell, with a tolerance of the cell's diagonal."""
        cell_size, cells = self._overview.counts
        gaps = (
            self._overview.limits.cell_limits if self.max_gap is None else np.full(len(cells), self.max_gap)
        )
        mask = np.zeros(len(x), bool)
        for gap in np.unique(gaps):
            mask[~mask] = _is_within(x[~mask], y[~mask], cells[gaps == gap], gap + math.sqrt(2) * cell_size)
        return mask

    def _is_near_filled(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Apply the whole gap rule around points that may be near non-ground returns or in a narrow hole."""
        model, overview, mask = self.model, self._overview, np.zeros(len(x), bool)
        is_candidate = mask.copy()
        if overview.hole_width:
            is_candidate = _is_within(x, y, overview.counts.cells, overview.hole_width)
        if model.nonground.names:
            extent = Box.union(model.nonground.extents).buffer(overview.max_distance)
            is_candidate[extent.find_points(x, y)] = True
        if not len(candidates := np.flatnonzero(is_candidate)):
            return mask
        cell_size = max(overview.limits.default_limit, self.max_gap or 0.0) / GAP_CELLS
        layout = self._make_layout(Box(*model.manifest.extent), cell_size)
        coverage, tiles = Coverage(model, layout, self.max_gap), TileGrid(TILE_CELLS, GAP_CELLS + 1)
        cells = np.column_stack([x - layout.raster.west, layout.raster.north - y])[candidates] / cell_size
        cells = np.floor(cells)
        for tile, indices in tiles.group_points(cells[:, X], cells[:, Y]):
            window = tiles.add_halo(tiles.get_window(tile))
            box = compute_store_box(layout, *window.ranges).buffer(coverage.max_distance)
            if any(map(len, read_point_sets([model.nonground, model.points], box))):
                # One more cell allows for rounding to the cells of any other raster.
                width = coverage.list_gap_limits(window)[0] / cell_size + 1
                footprint = Footprint(window, 1, coverage.find_filled(window)).buffer(width)
                mask[candidates[indices]] = footprint.contains(cells[indices])
        return mask

    @cached_property
    def _overview(self) -> Coverage:
        """The coverage of all the surveys, on cells that nest those of the count table."""
        cell_size, cells = load_cell_counts(self.model.points.files, self.model.manifest.surveys)
        extent = Box.from_points(cells)
        cell_size *= 2 ** math.ceil(math.log2(max(extent.longer_side / cell_size / OVERVIEW_CELLS, 1)))
        layout = self._make_layout(extent.buffer(1.5 * cell_size), cell_size)
        return Coverage(self.model, layout, self.max_gap, from_counts=True)

    @cached_property
    def _interior(self) -> np.ndarray:
        """The part of `_enclosure` that needs no gap limits, which take most of a small call's time."""
        return _find_enclosed_cells(Coverage(self.model, self._overview.layout, 0.0, from_counts=True))

    @cached_property
    def _enclosure(self) -> np.ndarray:
        return _find_enclosed_cells(self._overview)

    def _make_layout(self, extent: Box, cell_size: float) -> RasterLayout:
        view, raster = View(self.model.manifest.reference), Raster.from_extent(extent, cell_size)
        return RasterLayout(view, raster, extent, (cell_size, cell_size), None)


@lru_cache
def _is_on_contours(root: Location, record: str) -> bool:
    """Return whether the survey whose JSON is `record` has its points on level lines.

    Rounded soundings are often level too, but their heights change along the line.
    """
    files, survey = Files(root), Survey.model_validate_json(record)
    sample = read_sample(files, survey)
    if survey.is_contours or survey.grid or 2 * len(np.unique(sample[:, Z])) > len(sample):
        return survey.is_contours
    neighbours = find_stored_neighbours(sample, PointSet.from_fitted(files, [survey]))
    local = LocalStatistics.from_neighbours(neighbours[:, :9])
    is_level = local.neighbours[..., Z] == local.neighbours[:, :1, Z]
    offsets = (local.neighbours[..., XY] - local.neighbours[:, :1, XY]) * is_level[..., None]
    along, across = np.linalg.svd(offsets, compute_uv=False).T
    is_on_level_line = is_collinear(along**2, across**2) & (is_level.sum(axis=1) > 2)
    mixed = local.select(~is_level.all(axis=1))
    # About half of a winding contour's points pass, and under a tenth of a cloud's with rounded heights.
    is_mostly_level = bool((is_on_level_line & is_level[:, 1]).mean() > 1 / 4)
    return is_mostly_level and (bool(is_level.all()) or mixed.compute_collinear_fraction() < 0.5)


def _find_enclosed_cells(coverage: Coverage) -> np.ndarray:
    """Return a mask of the raster's cells that lie wholly within the outer edge of the measured ones."""
    measured = coverage.find_measured(Window.from_shape(coverage.layout.raster.shape))
    return erode_square(measured | find_holes(measured))


def _is_within(x: np.ndarray, y: np.ndarray, points: np.ndarray, distance: float) -> np.ndarray:
    """Return a mask (n,) of the `x` and `y` that have one of `points` at most `distance` away."""
    distances, _ = CellIndex.from_points(points).find_nearest(np.column_stack([x, y]), max_distance=distance)
    return np.asarray(np.isfinite(distances[:, 0]))
