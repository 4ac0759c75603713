"""The digital surface model (DSM) in a block of an output's cells, from the stored returns."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

from pipeline.crs.systems import get_metre_factors
from pipeline.ingest.spacing import get_spacing
from pipeline.paths.locations import Location
from pipeline.products.canopy import cell_maxima
from pipeline.products.canopy.cell_maxima import HALO_CELLS, CanopySurface, CellMaxima
from pipeline.products.rasters.binning import add_to_extremes
from pipeline.products.rasters.layout import RasterLayout
from pipeline.products.rasters.window_points import compute_store_box, make_bins, read_point_sets
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XYZ, X, Z
from pipeline.spatial.raster import select_grid_xy
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window
from pipeline.store.files import Files
from pipeline.store.points import PointSet, read_sample
from pipeline.store.survey import Survey
from pipeline.surface.model import Model


def check_nonground_heights(model: Model) -> None:
    """Raise `TerrafitError` if a survey of `model` did not store the heights of its non-ground returns."""
    for survey in model.manifest.surveys:
        if survey.format == 1:  # Since then, even a run without a store keeps the heights.
            survey.require_every_return("The dsm or chm layer")


def compute_dsm(
    model: Model, layout: RasterLayout, rows: range, columns: range, ground: np.ndarray
) -> np.ndarray:
    """Return the DSM of `model` in `rows` and `columns` of `layout`, given the `ground` heights there.

    Both are in the output's unit and sign. A cell takes its highest non-ground return on the surface, or else
    the surface at its centre.
    """
    check_nonground_heights(model)
    files, surveys, view = model.points.files, model.manifest.sort_surveys_by_date(), layout.view
    is_filled = ~np.isnan(ground)
    if not (any(survey.nonground for survey in surveys) and is_filled.any()):
        return ground
    unit_metres = get_metre_factors(model.manifest.reference)
    largest_survey = max(surveys, key=lambda survey: survey.nonground)
    parameters = cell_maxima.CANOPY_PARAMETERS
    spacing = _estimate_return_spacing(files.root, largest_survey.model_dump_json(), parameters)
    cell_size = max(spacing * unit_metres[X], parameters.min_cell_size)
    x, y = view.to_store(
        *select_grid_xy(layout.raster.compute_x(columns), layout.raster.compute_y(rows), is_filled)
    )
    centres = np.column_stack([x, y, np.full(len(x), np.nan)])
    extremes, bins = np.full((2, *ground.shape), np.nan), make_bins(layout, rows, columns)
    extent = Box.union(PointSet.from_nonground(files, surveys).extents).buffer(
        HALO_CELLS * cell_size / unit_metres[X]
    )
    query_box = compute_store_box(layout, rows, columns).intersection(extent)
    # Cells are counted from the map's origin, so that every block sees the same ones.
    scale = unit_metres / [cell_size, cell_size, 1]
    cells = Window.from_box(query_box.scale(scale[X]))
    tiles = TileGrid(BLOCK_SIDE, HALO_CELLS, origin=cells[:2])
    for tile in tiles.split_window(cells):
        window = tiles.add_halo(tile)
        core, box = tile.to_box(scale[X]), window.to_box(scale[X])
        local_surveys = [
            candidate
            for candidate in surveys
            if any(points.find_parts(box) for points in _get_return_sets(files, candidate))
        ]
        if not (nonground := PointSet.from_nonground(files, local_surveys)).find_parts(box):
            continue
        canopy = CanopySurface(
            reduce(
                CellMaxima.overlay,
                (_read_cell_maxima(files, candidate, window, scale) for candidate in local_surveys),
            ),
            cell_size,
        )
        for points in nonground.read(core):
            is_on_surface = canopy.contains(_to_cells(points, window, scale))
            add_to_extremes(view.from_store(points[is_on_surface]), bins, *extremes)
        inside = core.find_points(x, y)
        centres[inside, Z] = (
            canopy.interpolate_heights(_to_cells(centres[inside], window, scale)) / unit_metres[Z]
        )
    up = view.reference.up_sign
    highest = extremes[::up][1][is_filled]
    if (is_interpolated := np.isnan(highest) & ~np.isnan(centres[:, Z])).any():
        highest[is_interpolated] = view.from_store(centres[is_interpolated])[:, Z]
    dsm = ground.copy()
    dsm[is_filled] = up * np.fmax(up * highest, up * ground[is_filled])
    return dsm


def _get_return_sets(files: Files, survey: Survey) -> Sequence[PointSet]:
    return PointSet.from_fitted(files, [survey]), PointSet.from_nonground(files, [survey])


def _to_cells(points: np.ndarray, window: Window, scale: np.ndarray) -> np.ndarray:
    """Return stored `points` as rows of x and y in cells from the corner of `window`, and z in metres."""
    positions: np.ndarray = points[:, XYZ] * scale - [window.column_start, window.row_start, 0]
    return positions


def _read_cell_maxima(files: Files, survey: Survey, window: Window, scale: np.ndarray) -> CellMaxima:
    box = window.to_box(scale[X])
    batches_by_set = (points.read(box) for points in _get_return_sets(files, survey))
    return CellMaxima.from_batches(
        window.shape, *((_to_cells(rows, window, scale) for rows in batches) for batches in batches_by_set)
    )


@lru_cache(maxsize=16)
def _estimate_return_spacing(
    root: Location, survey_json: str, parameters: cell_maxima.CanopyParameters
) -> float:
    """Return the typical spacing of all returns of the survey `survey_json` in `root`, in map units."""
    files, survey = Files(root), Survey.model_validate_json(survey_json)
    radius = parameters.spacing_sample_radius * get_spacing(files, survey).along
    boxes = [
        Box(x, y, x, y).buffer(radius)
        for x, y, _ in read_sample(files, survey)[: parameters.spacing_sample_count]
    ]
    counts = [sum(map(len, read_point_sets(_get_return_sets(files, survey), box))) for box in boxes]
    # The lower quartile is in the open, where a pulse has one return.
    return 2 * radius / math.sqrt(np.percentile(counts, 25))
