"""A surface's heights at query points, and the stations along a profile line."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
lazy import shapely

from pipeline.crs.projections import compute_ground_scale
from pipeline.crs.systems import get_horizontal_crs
from pipeline.crs.view import REPROJECTION_SEGMENT_COUNT, View
from pipeline.errors import TerrafitError, emit_notice, format_count
from pipeline.products.rasters.coverage import PredictionDomain
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layout import RasterLayout
from pipeline.runtime.batches import MAX_POINTS_IN_MEMORY, split_rows
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.tiling import BLOCK_SIDE
from pipeline.store.reference import Reference
from pipeline.surface.model import Model
from terrafit_support.resources import count_cores
lazy from pipeline.formats.shapes import load_features
lazy from pipeline.products.uncertainty.deviations import predict_deviations

# Each batch blends its tiles again, so batches are as large as memory easily allows. Below this size, a
# second thread costs more than it saves.
MIN_BATCH_SIZE = 50_000
# Check points and the stations of a profile are held in memory, at up to 300 bytes each.
MAX_QUERY_POINTS = 20_000_000

LINE_FORMATS_HINT = "Give (x, y) pairs, a Shapely line, WKT, a GeoSeries or a vector file."


class Predictor:
    """Evaluates `model` at points, giving NaN beyond `max_gap` outside the surveys' outline.

    `max_gap` is in map units, and None selects the default limit at each location. With `shoal_gridder`, no
    height is below the highest point in the cell that contains it. With `clip_layout`, a point outside its
    polygons also gives NaN, but is not counted as outside.
    """

    def __init__(
        self,
        model: Model,
        max_gap: float | None,
        shoal_gridder: Gridder | None = None,
        clip_layout: RasterLayout | None = None,
    ) -> None:
        self.model, self.max_gap, self.shoal_gridder, self.clip_layout = (
            model,
            max_gap,
            shoal_gridder,
            clip_layout,
        )

    def predict_columns(
        self, x: np.ndarray, y: np.ndarray, *, uncertainty: bool
    ) -> tuple[list[np.ndarray], int]:
        """Return the value columns at `x` and `y` (n,), and the number of points outside the surveys.

        The columns are the heights and, with `uncertainty`, their standard deviations.
        """
        if self.clip_layout:
            x = np.where(_is_in_clip_polygons(self.clip_layout, x, y), x, np.nan)
        columns = self._compute_columns(x, y, uncertainty=uncertainty)
        nan_indices = np.flatnonzero(np.isnan(columns[0]))
        return columns, int(np.sum(np.isfinite(x[nan_indices]) & np.isfinite(y[nan_indices])))

    def _compute_columns(self, x: np.ndarray, y: np.ndarray, *, uncertainty: bool) -> list[np.ndarray]:
        heights = np.empty(len(x))

        def predict_batch(span: tuple[int, int]) -> None:
            heights[slice(*span)] = self._compute_heights(x[slice(*span)], y[slice(*span)])

        # Counting the cores reads system files, which is too slow for a call with few points.
        thread_count = count_cores() if len(x) > MIN_BATCH_SIZE else 1
        batches = split_rows(
            len(x), min(max(-(-len(x) // thread_count), MIN_BATCH_SIZE), MAX_POINTS_IN_MEMORY)
        )
        with ThreadPoolExecutor(thread_count) as pool:
            list((pool.map if len(batches) > 1 else map)(predict_batch, batches))
        if not uncertainty:
            return [heights]

        return [heights, predict_deviations(self.model, np.where(np.isnan(heights), np.nan, x), y)]

    @cached_property
    def _domain(self) -> PredictionDomain:
        return PredictionDomain(self.model, self.max_gap)

    def _compute_heights(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if len(outside := np.flatnonzero(~self._domain.contains(x, y))):
            x = x.copy()
            x[outside[~self.model.is_water(x[outside], y[outside])]] = np.nan
        heights = self.model.evaluate(x, y)
        if self.shoal_gridder:
            _raise_to_shoals(self.shoal_gridder, x, y, heights)
        return heights


class PointTransform:
    """Converts query points to the store's coordinate system, and the predicted values back to theirs.

    Their coordinate system is `settings.crs`, or else that of `file_reference` at its epoch, or else the
    store's.
    """

    def __init__(self, model: Model, settings: Settings, file_reference: Reference | None = None) -> None:
        crs = settings.crs
        if not crs and file_reference and file_reference.crs:
            crs = file_reference.crs + (f"@{file_reference.epoch}" if file_reference.epoch else "")
        reference = model.manifest.reference
        if crs and not reference.crs and (settings.crs or get_horizontal_crs(crs).is_geographic):
            crs_name = (
                "longitude and latitude"
                if get_horizontal_crs(crs).is_geographic
                else get_horizontal_crs(crs).name
            )
            raise TerrafitError(
                f"The points are in {crs_name}, but {model.points.files.root} has no coordinate system. "
                "Give them in the store's coordinates, without crs (--crs)."
            )
        self.view = View.from_query_crs(reference, crs, Box(*model.manifest.extent))
        self.view.check_accuracy(model.frame.resolution, settings.transform_accuracy)
        self._model, self._is_difference = model, bool(settings.minus)

    def predict_columns(
        self, predictor: Predictor, x: np.ndarray, y: np.ndarray, *, uncertainty: bool
    ) -> tuple[list[np.ndarray], int]:
        """Return `predictor.predict_columns` for `x`, `y` and `uncertainty`, in the query points' CRS."""
        view = self.view
        x, y = view.to_store(x, y, self._model.evaluate)
        (z, *deviations), outside_count = predictor.predict_columns(x, y, uncertainty=uncertainty)
        z = z * view.z_scale if self._is_difference else view.convert_heights(z, x, y)
        return [z, *(abs(view.z_scale) * column for column in deviations)], outside_count


def _is_in_clip_polygons(layout: RasterLayout, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    shapely.prepare(area := shapely.from_wkb(layout.clip))
    mask: np.ndarray = shapely.intersects_xy(area, layout.view.from_store(np.column_stack([x, y])))
    return mask


def _raise_to_shoals(gridder: Gridder, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> None:
    up = gridder.reference.up_sign
    for indices, window, cells in gridder.raster.group_points(x, y, BLOCK_SIDE):
        (highest,) = gridder.compute_layers(["highest"], *window.ranges)
        heights[indices] = up * np.fmax(up * heights[indices], up * highest[cells])


def report_outside_points(outside_count: int) -> None:
    """Issue a notice that `outside_count` query points have no height, unless it is 0."""
    if outside_count:
        emit_notice(
            f"There is no height at {format_count(outside_count, 'location')} outside the surveys. Check the "
            "order of x and y and their coordinate system, or give a max_gap (--max-gap) of inf to "
            "extrapolate."
        )


def read_line(line: Any, crs: str | None) -> np.ndarray:
    """Return the vertices of `line` in `crs`, with shape (n, 2).

    `line` is (x, y) pairs, a Shapely line, WKT, a GeoSeries or a vector file. It is assumed to be in `crs`
    unless it declares another CRS.
    """
    if isinstance(line, list | tuple | np.ndarray) and not any(isinstance(v, shapely.Geometry) for v in line):
        try:
            line = shapely.LineString(line)
        except (TypeError, ValueError, shapely.errors.ShapelyError) as error:
            raise TerrafitError(
                f"Cannot make a line of {line!r:.80}: {str(error).strip()}. {LINE_FORMATS_HINT}"
            ) from None
    lines = load_features(line, "the line").to_crs(crs).extract_lines()[0]
    if len(lines) > 1:
        lines = shapely.get_parts(shapely.line_merge(shapely.multilinestrings(lines), directed=True))
    if len(lines) != 1:
        raise TerrafitError(f"A profile follows one line, and {len(lines)} were given. {LINE_FORMATS_HINT}")
    vertices: np.ndarray = shapely.get_coordinates(lines[0])
    if not (np.isfinite(vertices).all() and lines[0].length):
        raise TerrafitError("The line has no length, or a vertex that is not finite. Check its coordinates.")
    return vertices


def compute_stations(
    vertices: np.ndarray, step: float, crs: str | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distance, x and y of a station at every `step` along a line, and at its end.

    `vertices` has shape (n, 2) and is in `crs`. `step` and the distances are ground distances, in map units.
    """
    line = shapely.LineString(vertices)
    x, y = shapely.get_coordinates(line.segmentize(line.length / REPROJECTION_SEGMENT_COUNT)).T
    lengths = compute_ground_scale(crs, (x[1:] + x[:-1]) / 2, (y[1:] + y[:-1]) / 2).compute_length(
        np.diff(x), np.diff(y)
    )
    vertex_distances = np.append(0, np.cumsum(lengths))
    if not (step > 0 and vertex_distances[-1] / step <= MAX_QUERY_POINTS):
        raise TerrafitError(
            f"Cannot take a step of {step:g} along a line {vertex_distances[-1]:g} long. "
            f"Give a positive step that makes at most {MAX_QUERY_POINTS:,} stations."
        )
    # Omit a final interval that is only rounding error.
    distances = np.append(
        np.arange(0, vertex_distances[-1] * (1 - 1e-9), min(step, vertex_distances[-1])), vertex_distances[-1]
    )
    return distances, np.interp(distances, vertex_distances, x), np.interp(distances, vertex_distances, y)
