"""The flattened water of a surface, as 3-D polygons whose edges are its waterlines."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from contourpy import FillType, contour_generator
lazy from geopandas import GeoDataFrame

from pipeline.crs.systems import get_height_unit
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import Z
from pipeline.store.constraint import Water
from pipeline.store.regions import Regions, read_constraint
from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.overlay import load_mask
from pipeline.surface.constraints.water.windows import MAX_CELL_COUNT, SearchWindow
from pipeline.surface.model import Model

# A shapefile's field names have at most 10 characters.
WATER_FIELD_TYPES: dict[str, type] = {"kind": str, "upstream": float, "downstream": float, "area": float}
BISECTION_COUNT = 6  # This locates the waterline to 1/64 of a point spacing.


class WaterFeatures(NamedTuple):
    """A batch of water polygons."""

    fields: dict[str, np.ndarray]  # An array of shape (polygons,) for each of `WATER_FIELD_TYPES`.
    polygons: np.ndarray

    @classmethod
    def from_polygons(cls, polygons: np.ndarray, up_sign: int) -> WaterFeatures:
        """Return the features of 3-D Shapely `polygons` (n,), whose heights have the sign `up_sign`."""
        heights = [shapely.get_coordinates(polygon, include_z=True)[:, Z] for polygon in polygons]
        downstream, upstream = np.reshape([(z.min(), z.max())[::up_sign] for z in heights], (-1, 2)).T
        columns = (
            np.where(upstream == downstream, "lake", "river"),
            upstream,
            downstream,
            shapely.area(polygons),
        )
        return cls(dict(zip(WATER_FIELD_TYPES, columns, strict=True)), polygons)

    def encode_wkb(self) -> list[bytes]:
        """Return each polygon as WKB."""
        return list(shapely.to_wkb(self.polygons, flavor="iso"))

    def iterate_polylines(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the CAD layer and the vertices (n, 3) of each ring."""
        for kind, polygon in zip(self.fields["kind"], self.polygons, strict=True):
            for index, ring in enumerate(shapely.get_rings(polygon)):
                yield "ISLAND" if index else kind.upper(), shapely.get_coordinates(ring, include_z=True)


def generate_water_features(model: Model) -> Iterator[WaterFeatures]:
    """Yield the polygons of each body of water of `model`, in the store's coordinates."""
    for water in model.water.manifest.water:
        if water.area:
            polygons = _trace_waterline(model, water) if water.mask else _read_polygon(model, water)
            xy = shapely.get_coordinates(polygons)
            xyz = np.column_stack([xy, model.water.evaluate_levels(water, *xy.T)])
            polygons = shapely.set_coordinates(shapely.force_3d(polygons), xyz)
            yield WaterFeatures.from_polygons(polygons, model.manifest.reference.up_sign)


def create_water_frame(model: Model) -> GeoDataFrame:
    """Return a GeoDataFrame with a row for each water polygon of `model`."""
    polygons = np.concatenate([np.empty(0, object), *(b.polygons for b in generate_water_features(model))])
    fields = WaterFeatures.from_polygons(polygons, model.manifest.reference.up_sign).fields
    return GeoDataFrame(fields, geometry=polygons, crs=model.manifest.crs)


def _read_polygon(model: Model, water: Water) -> np.ndarray:
    """Return the given polygon (1,) of `water`, with enough vertices to hold the levels of a river."""
    assert water.polygon
    name, index = water.polygon
    constraint = next(constraint for constraint in model.manifest.constraints if constraint.name == name)
    shapes = read_constraint(model.water.files, constraint)
    is_estimated = water.gauges and np.isnan(shapes.get_vertices(index)[0, Z])
    polygons = np.array([shapes.build_polygon(index)])
    return np.asarray(shapely.segmentize(polygons, constraint.point_spacing)) if is_estimated else polygons


def _trace_waterline(model: Model, water: Water) -> np.ndarray:
    """Return the 2-D polygons (n,) in which the surface has the level of the detected `water`.

    They exclude the given polygons, and the face of any dam, which would otherwise tilt the water beside it.
    """
    thresholds, box = parameters.WATER_PARAMETERS, Box(*water.extent)
    given = Regions.from_manifest(model.water.files, model.manifest, "water")
    side, unit = load_mask(model.files, water)[1], get_height_unit(model.manifest.reference) or 1.0

    def flag_water(xy: np.ndarray) -> np.ndarray:
        x, y = xy.T.copy()
        offsets = side / 2 * np.array([(0, 0), (-1, -1), (-1, 1), (1, -1), (1, 1)])
        levels = np.array([model.water.evaluate_levels(water, x + dx, y + dy) for dx, dy in offsets]) * unit
        is_level = np.abs(model.evaluate(x, y) * unit - levels[0]) < thresholds.min_deviation**2
        is_dam = np.ptp(levels, axis=0) > thresholds.dam_height / 2
        return np.asarray(is_level & ~is_dam & body.contains(x, y) & ~given.contains(x, y))

    body = model.water.select(lambda other: other == water)
    window = SearchWindow.from_box(box.buffer(side), side / 2, (box.west - side, box.south - side))
    is_wet = np.zeros(window.cells.shape, bool)
    for rows in np.array_split(np.arange(len(is_wet)), is_wet.size * 16 // MAX_CELL_COUNT + 1):
        cells = np.indices(is_wet[rows].shape).reshape(2, -1).T + np.array([rows[0], 0])
        cells = cells[body.contains(*window.compute_centres(cells).T)]
        is_wet[*cells.T] = flag_water(window.compute_centres(cells))
    vertices, ring_starts, polygon_starts = (
        chunks[0]
        for chunks in contour_generator(z=is_wet, fill_type=FillType.ChunkCombinedOffsetOffset).filled(0.5, 1)
    )
    if vertices is None:
        return np.empty(0, object)
    # Each vertex is midway between a wet node and a dry one.
    first, second = (rounding(vertices[:, ::-1]).astype(int) for rounding in (np.floor, np.ceil))
    is_first_wet = is_wet[*first.T, None]
    wet, dry = (
        window.compute_centres(np.where(is_first_wet, a, b)) for a, b in ((first, second), (second, first))
    )
    for _ in range(BISECTION_COUNT):
        middle = (wet + dry) / 2
        is_middle_wet = flag_water(middle)
        wet[is_middle_wet], dry[~is_middle_wet] = middle[is_middle_wet], middle[~is_middle_wet]
    offsets = np.asarray(ring_starts, np.int64), np.asarray(polygon_starts, np.int64)
    polygons = shapely.from_ragged_array(shapely.GeometryType.POLYGON, wet, offsets)
    polygons = shapely.get_parts(shapely.make_valid(polygons, method="structure", keep_collapsed=False))
    return np.asarray(polygons[shapely.area(polygons) >= (3 * side) ** 2])
