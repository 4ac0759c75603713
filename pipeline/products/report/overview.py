"""Low-resolution grids of a store's heights, point counts and residuals, and their shaded relief."""

from collections.abc import Sequence
from functools import partial
from io import BytesIO
from typing import NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LightSource, LinearSegmentedColormap, Normalize
from matplotlib.image import imsave

from pipeline.change.active_points import ActivePoints
from pipeline.errors import MAX_LISTED_ITEMS, format_count
from pipeline.ingest.spacing import load_cell_counts
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layers import list_available_layers
from pipeline.products.report import markup
from pipeline.products.summary_text import Summary, generate_summary_lines, get_length_unit
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.cells import add_to_cell_sums
from pipeline.spatial.columns import WEIGHT, Z
from pipeline.spatial.footprint import Footprint
from pipeline.spatial.raster import Raster, select_grid_xy
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window
from pipeline.store.lattice_units import box_to_lattice_units, points_to_map_units
from pipeline.surface.model import Model

MIN_TASK_CELLS = 32  # The minimum side of a task's block.

RESIDUAL = "residual"  # The name of the one grid that is not a layer of the gridder.

Grids = dict[str, np.ndarray]

# The colour ramps run from low to high.
LAND_COLOURS = ("#3f7d5a", "#84ad6b", "#d6d28e", "#d2a566", "#a9785a", "#efe7df")
SEABED_COLOURS = ("#23306e", "#2563a8", "#2fa0b8", "#8fd3b4", "#f3eeb0")
WATER_COLOUR = (0.56, 0.75, 0.9)
# Shading uses the first exaggeration at which the 90th percentile of the slope reaches MIN_VISIBLE_SLOPE, or
# else the last. Both were chosen by visual inspection.
MIN_VISIBLE_SLOPE, EXAGGERATIONS = 0.15, (1, 2, 5, 10, 20)


THUMBNAIL_CELLS = 320  # Along the longer side.
# A store with up to this many returns, which take about a second to read, is gridded normally.
MAX_GRIDDED_POINTS = 3_000_000


def is_seabed(model: Model) -> bool:
    """Return whether `model` stores depths, or all its surveys are soundings."""
    return model.manifest.reference.up_sign < 0 or all(survey.soundings for survey in model.manifest.surveys)


def plan_map(
    model: Model, max_cells: int, min_cell_size: float, bounds: Sequence[float] | None = None
) -> Gridder:
    """Return a gridder for `model` in the store's CRS, with at most about `max_cells` along its longer side.

    `min_cell_size` and `bounds` are in map units. `bounds` defaults to the store's extent.
    """
    box = Box(*(bounds or model.manifest.extent))
    resolution = float(f"{max(box.longer_side / max_cells, min_cell_size):.2g}")
    settings = Settings.load(bounds=Raster.from_extent(box, resolution).bounds)
    return Gridder.plan(model, model.manifest, resolution, settings)


def compute_overview(engine: Engine, gridder: Gridder) -> Grids:
    """Return grids on the raster of `gridder`, by name.

    They are the elevation, point count, uncertainty (if there is any), mean residual, water mask and zone
    index.
    """
    model, raster = gridder.model, gridder.raster
    names: list[str] = [
        name for name in ("elevation", "count", "uncertainty") if name in list_available_layers(model)
    ]
    grids = compute_layers(engine, gridder, [*names, RESIDUAL])
    x, y = select_grid_xy(
        raster.compute_x(range(raster.columns)),
        raster.compute_y(range(raster.rows)),
        np.ones(raster.shape, bool),
    )
    zones = model.find_zone_indices(x - model.frame.origin[0], y - model.frame.origin[1])
    water = _compute_water_mask(model, x, y, grids["elevation"].ravel())
    return grids | {"water": water.reshape(raster.shape), "zone": zones.reshape(raster.shape)}


def _compute_water_mask(model: Model, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Return the mask of water, excluding its dry shore, at (`x`, `y`).

    A location is water if flattening raises a surface that is one z unit lower back to `heights`.
    """
    lowered = heights - model.manifest.reference.up_sign
    model.water.select(lambda water: not water.is_dry).update_heights(x, y, lowered)
    is_water: np.ndarray = np.abs(lowered - heights) < 1e-4
    return is_water


def compute_layers(engine: Engine, gridder: Gridder, names: list[str]) -> Grids:
    """Return the grids `names`, each of shape (rows, columns).

    Each name is a layer of `gridder`, or `RESIDUAL`.
    """
    raster, spacing = gridder.raster, gridder.model.frame.point_spacing
    tiles = TileGrid(max(int(BLOCK_SIDE * spacing / raster.resolution), MIN_TASK_CELLS))
    compute_block = partial(_compute_block, gridder=gridder, names=names)
    grids = np.array(tiles.map_overlap(compute_block, raster.window, partial(engine.map, "draw")), float)
    return dict(zip(names, grids, strict=True))


def _compute_block(block: Window, gridder: Gridder, names: list[str]) -> list[np.ndarray]:
    layer_names = [name for name in names if name != RESIDUAL]
    layers = dict(zip(layer_names, gridder.compute_layers(layer_names, *block.ranges), strict=True))
    return [
        _compute_mean_residuals(gridder, *block.ranges) if name == RESIDUAL else layers[name]
        for name in names
    ]


def _compute_mean_residuals(gridder: Gridder, rows: range, columns: range) -> np.ndarray:
    """Return the weighted mean of surface minus point, over the active points in each cell of a block."""
    model, subraster = gridder.model, gridder.raster.crop(rows, columns)
    frame, sums = model.frame, np.zeros((*subraster.shape, 4))
    box = box_to_lattice_units(frame, subraster.bounds)
    if (active_points := ActivePoints.from_manifest(model.points.files, model.manifest, box)).members:
        for points in active_points.read_batches(box):
            x, y, z = points_to_map_units(frame, points).T.copy()
            points[:, Z] = model.evaluate(x, y) - z
            add_to_cell_sums(points, box.west, box.south, subraster.resolution / frame.spacing, sums)
    return (sums[..., Z] / np.where(sums[..., WEIGHT] > 0, sums[..., WEIGHT], np.nan))[::-1]


class ShadedRelief(NamedTuple):
    """A shaded relief image, and the mapping from height to colour for its colour bar."""

    colours: np.ndarray  # RGBA of shape (rows, columns, 4), transparent where there is no height.
    mappable: ScalarMappable
    exaggeration: int  # The vertical exaggeration of the shading.


def render_relief(
    heights: np.ndarray, rise: float, *, is_seabed: bool, water: np.ndarray | bool = False
) -> ShadedRelief:
    """Return `heights`, of shape (rows, columns), as coloured relief lit from the north-west.

    `rise` is the upward length of one z unit in cells, and is negative for depths. `is_seabed` selects the
    colour ramp, and `water` masks the cells to draw as water.
    """
    has_height = np.isfinite(heights)
    low, high = np.quantile(heights[has_height], (0.001, 0.999)) if has_height.any() else (0.0, 0.0)
    margin = max(0.01 - (high - low), 0) / 2  # A constant surface still needs a nonzero range.
    palette = (SEABED_COLOURS if is_seabed else LAND_COLOURS)[:: 1 if rise > 0 else -1]
    mappable = ScalarMappable(
        Normalize(low - margin, high + margin), LinearSegmentedColormap.from_list("", palette)
    )
    # Pad the edges, because a gradient needs two cells along each axis.
    south_slope, east_slope = (
        np.nan_to_num(g[1:-1, 1:-1]) for g in np.gradient(np.pad(heights * rise, 1, "edge"))
    )
    steep_slope = (
        np.quantile(np.hypot(south_slope, east_slope)[has_height], 0.9)
        if has_height.any()
        else MIN_VISIBLE_SLOPE
    )
    exaggeration = next(
        (factor for factor in EXAGGERATIONS if factor * steep_slope >= MIN_VISIBLE_SLOPE), EXAGGERATIONS[-1]
    )
    normals = np.dstack([-exaggeration * east_slope, exaggeration * south_slope, np.ones(heights.shape)])
    light_direction = LightSource(315, 45).direction
    illumination = (
        np.maximum(normals @ light_direction, 0) / np.linalg.norm(normals, axis=2) / light_direction[2]
    )
    colours = mappable.to_rgba(heights)
    colours[..., :3] = np.clip(colours[..., :3] * (0.35 + 0.65 * illumination[..., None]), 0, 1)
    colours[has_height & water, :3] = WATER_COLOUR
    return ShadedRelief(colours, mappable, exaggeration)


def render_notebook_view(model: Model, summary: Summary) -> str:
    """Return the HTML of `model` for a notebook: its relief, its surveys, and the rest of `summary`."""
    surveys, unit = summary["surveys"], get_length_unit(summary)
    rows = [
        (
            survey["name"],
            (survey["date"] or "").removesuffix("T00:00:00"),
            f"{survey['points']:,}",
            f"{survey['spacing']['along']:g} {unit}" if survey["spacing"] else "",
        )
        for survey in surveys[-MAX_LISTED_ITEMS:]
    ]
    counts = f"{format_count(summary['points'], 'point')} in {format_count(len(surveys), 'survey')}"
    return markup.render_card(
        _render_thumbnail(model),
        f"terrafit Surface of {counts}" + f", the last {len(rows)} listed" * (len(rows) < len(surveys)),
        markup.render_table(("Survey", "Date", "Points", "Spacing"), rows, (2, 3)),
        [line for line in generate_summary_lines(summary, verbose=False) if line[0] != "Survey"],
    )


def _render_thumbnail(model: Model) -> str:
    """Return an HTML image of the shaded relief of `model`."""
    gridder = plan_map(model, THUMBNAIL_CELLS, min_cell_size=0)
    raster = gridder.raster
    rows, columns = range(raster.rows), range(raster.columns)
    if sum(survey.points + survey.nonground for survey in model.manifest.surveys) <= MAX_GRIDDED_POINTS:
        (heights,) = gridder.compute_layers(["elevation"], rows, columns)
    else:
        heights = _evaluate_coarse_heights(gridder, raster.compute_x(columns), raster.compute_y(rows))
    relief = render_relief(heights, gridder.height_scale / raster.resolution, is_seabed=is_seabed(model))
    imsave(file := BytesIO(), relief.colours, format="png")
    return markup.render_image("Relief", file.getvalue())


def _evaluate_coarse_heights(gridder: Gridder, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return heights of shape (len(`y`), len(`x`)) from the lattice level that matches the cell size.

    No points are read.
    """
    model, cell_size = gridder.model, gridder.raster.resolution
    count_cell_size, cell_counts = load_cell_counts(model.points.files, model.manifest.surveys)
    xy = np.column_stack(select_grid_xy(x, y, np.ones(gridder.raster.shape, bool)))
    is_covered = Footprint.from_points(
        cell_counts, cell_size, buffer_width=2 * max(count_cell_size, cell_size)
    ).contains(xy)
    heights, (east, north) = np.full(len(xy), np.nan), (xy[is_covered] - model.frame.origin).T.copy()
    heights[is_covered] = model.terms[0].evaluate_coarsely(east, north, cell_size)
    return heights.reshape(gridder.raster.shape)
