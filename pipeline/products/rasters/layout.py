"""The layout of an output's cells: its coordinate system, cell size, raster and clipping polygons."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.crs.systems import get_horizontal_crs, is_same_horizontal_crs
from pipeline.crs.view import View
from pipeline.errors import TerrafitError, emit_notice
from pipeline.ingest.spacing import compute_median_spacing, load_spacing_map
from pipeline.settings import GridSettings, Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.raster import SNAP_TOLERANCE, Raster, round_resolution
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet, read_sample
from pipeline.store.reference import Reference
from pipeline.store.survey import Grid, Survey
lazy from pipeline.formats.inputs import read_grid
lazy from pipeline.formats.shapes import read_polygon_union
lazy from pipeline.surface.frame import RASTER_SMOOTHING, RASTER_SPACING

MAX_CELL_COUNT, MAX_CELLS_PER_SIDE = 200_000_000_000, 10_000_000
# Default bounds that need this many cells, and this many per point, are caused by an isolated point.
SUSPECT_CELL_COUNT, SUSPECT_CELLS_PER_POINT = 1_000_000_000, 1000


# This limits how far a dense patch or a survey line can reduce the default cell size of a whole raster.
MAX_DEFAULT_CELLS_PER_POINT = 25


@dataclass(frozen=True)
class RasterLayout:
    """An output's coordinate system (`view`) and grid (`raster`), and their relation to the points."""

    view: View
    raster: Raster
    data_extent: Box  # The points' extent, in the output's coordinates.
    cell_size: tuple[float, float]  # The width and height, in the store's map units.
    clip: bytes | None  # The clipping polygons as WKB, in the output's coordinates.


def check_layout_inputs(settings: GridSettings) -> None:
    """Read the CRS, template raster and polygons in `settings`, to fail before any points are read."""
    if settings.to_crs:
        get_horizontal_crs(settings.to_crs)
    if settings.like:
        read_grid(settings.like)
    if settings.clip:
        read_polygon_union(settings.clip)


def plan_layout(
    files: Files,
    manifest: Manifest,
    resolution: float | None,
    default_resolution: float,
    settings: GridSettings,
) -> RasterLayout:
    """Return the layout that `settings` request for the store with `files` and `manifest`.

    `resolution` is in the output's map units. If it is None, `default_resolution` applies, in the store's.
    """
    extent, first_survey = Box(*manifest.extent), manifest.surveys[0]
    # Later surveys inside a raster do not change its grid.
    input_grid = first_survey.grid if manifest.extent == first_survey.extent else None
    view, grid = _select_view_and_grid(manifest.reference, input_grid, extent, resolution, settings)
    data_extent, (x_scale, y_scale) = view.convert_box_from_store(extent), view.compute_unit_lengths(extent)
    if view.central_longitude is not None:
        view = replace(view, central_longitude=(data_extent.west + data_extent.east) / 2)
    clip = _read_clip_polygons(settings.clip, view) if settings.clip else None
    if grid:
        raster = Raster(grid.west, grid.north, grid.width, grid.rows, grid.columns, grid.height / grid.width)
        _check_size(files, manifest, raster.bounds, raster.shape, grid.width, has_explicit_bounds=True)
        _check_overlap(raster.bounds, data_extent, "--like")
    else:
        resolution = resolution or (
            round_resolution(default_resolution / y_scale) if view.crs_pair_2d else default_resolution
        )
        if (
            view.central_longitude is not None
            and resolution > data_extent.longer_side
            and not settings.bounds
        ):
            raise TerrafitError(
                f"The output is in degrees, and a cell of {resolution:g} is wider than all the points. "
                f"Give a --resolution in degrees, such as {round_resolution(default_resolution / y_scale):g}."
            )
        bounds = settings.bounds
        if clip and not bounds:
            _check_overlap(Box(*clip.bounds), data_extent, "--clip")
            bounds = Raster.from_extent(data_extent.intersection(Box(*clip.bounds)), resolution).bounds
        raster = plan_raster(files, manifest, resolution, bounds, data_extent)
        if settings.bounds and not np.allclose(
            raster.bounds, settings.bounds, 0, 2 * SNAP_TOLERANCE * resolution
        ):
            emit_notice(
                "The bounds are not a whole number of cells, so the grid covers "
                f"{raster.bounds.format_ranges()}."
            )
    if clip:
        _check_overlap(Box(*clip.bounds), data_extent.intersection(raster.bounds), "--clip")
    cell_size = raster.resolution * x_scale, raster.cell_height * y_scale
    view.check_accuracy(min(cell_size), settings.transform_accuracy)
    view = replace(view, cell_sizes=(min(cell_size), raster.resolution))
    return RasterLayout(view, raster, data_extent, cell_size, clip and clip.wkb)


def derive_fit_settings(settings: Settings, survey: Survey) -> Settings:
    """Return `settings` in the store's units, with the defaults for `survey` if it is a raster."""
    extent, values = Box(*survey.extent), settings.model_dump(exclude_unset=True)
    view, grid = _select_view_and_grid(survey.reference, survey.grid, extent, settings.resolution, settings)
    x_scale, y_scale = view.compute_unit_lengths(extent)
    if grid:
        values |= {"resolution": min(grid.width * x_scale, grid.height * y_scale), "bounds": None}
    elif view.crs_pair_2d:
        values |= {
            "resolution": settings.resolution and settings.resolution * min(x_scale, y_scale),
            "bounds": settings.bounds and view.convert_box_to_store(Box(*settings.bounds)),
        }
    if input_grid := survey.grid:
        x_scale, y_scale = View.from_reference(survey.reference, input_grid.crs).compute_unit_lengths(extent)
        cell_size = min(input_grid.width * x_scale, input_grid.height * y_scale)
        values["resolution"] = values.get("resolution") or cell_size
        if values["resolution"] < 1.5 * cell_size and not (settings.spacing or settings.smoothing):
            values |= {"spacing": cell_size * RASTER_SPACING, "smoothing": RASTER_SMOOTHING}
    if fit_resolution := values.get("resolution"):
        view.check_accuracy(fit_resolution, settings.transform_accuracy)  # This fails before the fit starts.
    return Settings.load(**values)


def plan_raster(
    files: Files,
    manifest: Manifest,
    resolution: float,
    bounds: tuple[float, ...] | None,
    data_extent: Box | None = None,
) -> Raster:
    """Return a raster of cell size `resolution` over `bounds`, or else over `data_extent`.

    `data_extent` defaults to the extent in `manifest`. Raise `TerrafitError` if the raster is too large or
    does not intersect the points.
    """
    data_extent = data_extent or Box(*manifest.extent)
    box = Box(*bounds) if bounds else data_extent
    shape = (box.north - box.south) / resolution, (box.east - box.west) / resolution
    _check_size(files, manifest, box, shape, resolution, has_explicit_bounds=bool(bounds))
    _check_overlap(box, data_extent, "--bounds, which are in the output's map units")
    return Raster.from_bounds(box, resolution) if bounds else Raster.from_extent(data_extent, resolution)


def _select_view_and_grid(
    store_reference: Reference,
    input_grid: Grid | None,
    extent: Box,
    resolution: float | None,
    settings: GridSettings,
) -> tuple[View, Grid | None]:
    """Return the output's view, and the existing grid that it copies, if any."""
    grid = None
    if settings.like:
        grid = read_grid(settings.like)
        if resolution or settings.bounds or settings.to_crs:
            emit_notice("--like sets the grid, so --resolution, --bounds and --to-crs were not used.")
    elif input_grid and not (settings.bounds or settings.to_crs) and resolution in (None, input_grid.width):
        grid = input_grid
    if grid is None:
        return View.from_reference(
            store_reference,
            settings.to_crs,
            sum(settings.bounds[::2]) / 2 if settings.bounds else 0.0,
            extent,
        ), None
    crs = (
        None
        if is_same_horizontal_crs(store_reference.crs, grid.crs)
        else get_horizontal_crs(str(grid.crs)).to_wkt()
    )
    return View.from_reference(store_reference, crs, grid.west + grid.width * grid.columns / 2, extent), grid


def _read_clip_polygons(source: Any, view: View) -> Any:
    return view.convert_polygons(*read_polygon_union(source))


def _check_size(
    files: Files,
    manifest: Manifest,
    box: Box,
    shape: tuple[float, float],
    resolution: float,
    *,
    has_explicit_bounds: bool,
) -> None:
    cell_count = shape[0] * shape[1]
    is_suspect = not has_explicit_bounds and cell_count > max(
        SUSPECT_CELL_COUNT, SUSPECT_CELLS_PER_POINT * manifest.points
    )
    if is_suspect or cell_count > MAX_CELL_COUNT or max(shape) > MAX_CELLS_PER_SIDE:
        cause = (
            ""
            if has_explicit_bounds
            else f" The point farthest from the rest is at {_describe_farthest_point(files, manifest)}."
        )
        raise TerrafitError(
            f"Cells of {resolution:g} over {box.format_ranges()} make a grid of {cell_count:.2g} cells, "
            f"too many for {manifest.points:,} points.{cause} Give --bounds, or a larger --resolution."
        )


def _check_overlap(box: Box, data_extent: Box, flag: str) -> None:
    if not box.intersects(np.array([data_extent]))[0]:
        raise TerrafitError(
            f"The bounds ({box.format_ranges()}) miss the points ({data_extent.format_ranges()}). Check "
            f"{flag}."
        )


def _describe_farthest_point(files: Files, manifest: Manifest) -> str:
    """Format the point on the extent's edge that is farthest from the centre of the largest survey."""
    largest = max(manifest.surveys, key=lambda survey: survey.points)
    centre = np.median(read_sample(files, largest)[:, :2], axis=0)
    edge = int(np.abs(np.subtract(manifest.extent, np.tile(centre, 2))).argmax())
    strip = np.array([-np.inf, -np.inf, np.inf, np.inf])
    strip[edge % 2 :: 2] = manifest.extent[edge], np.nextafter(manifest.extent[edge], np.inf)
    x, y, z = next(PointSet.from_fitted(files, manifest.surveys).read(Box(*strip)))[0, :3]
    return f"({x:.10g}, {y:.10g}, {z:.10g})"


def compute_default_cell_size(files: Files, manifest: Manifest) -> float:
    """Return the resolution requested for the fit, or else the rounded median point spacing.

    `files` and `manifest` are the store's, and the result is in its map units.
    """
    surveys, frame = manifest.surveys, manifest.frame
    # An input raster sets the fit's resolution, which applies only until other surveys extend beyond it.
    has_outgrown_grid = surveys[0].grid and manifest.extent != surveys[0].extent
    if frame and frame.requested["resolution"] and not has_outgrown_grid:
        return float(frame.requested["resolution"])
    min_cell_size = math.sqrt(
        load_spacing_map(files, surveys).area / manifest.points / MAX_DEFAULT_CELLS_PER_POINT
    )
    return round_resolution(max(compute_median_spacing(files, surveys), min_cell_size))
