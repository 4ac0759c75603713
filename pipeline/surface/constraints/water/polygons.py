"""The levels of the user's water polygons: from their vertices' heights, or else from their shores."""

from typing import Any

import numpy as np
import shapely

from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XYZ
from pipeline.spatial.morphology import dilate_square
from pipeline.store.constraint import RING, Constraint, Water, Z
from pipeline.store.files import Files
from pipeline.store.regions import Regions, read_constraint
from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.graph import MARGIN, CellGraph
from pipeline.surface.constraints.water.levels import LevelFit
from pipeline.surface.constraints.water.windows import ReturnReader, write_derived_array

BOUNDARY_SEGMENT_COUNT = 2000  # A river's boundary is subdivided, so that triangles run from bank to bank.


def compute_polygon_water(
    constraint: Constraint, shape_index: int, returns: ReturnReader, output_files: Files
) -> Water | None:
    """Return the water of polygon `shape_index` of `constraint`, and write its arrays to `output_files`.

    Return None if the polygon has no heights and no point lies along its shore.
    """
    shapes = read_constraint(returns.files, constraint)
    polygon, vertices = shapes.build_polygon(shape_index), shapes.get_vertices(shape_index)
    water = Water(
        extent=polygon.bounds,
        inside=polygon.point_on_surface().coords[0],
        area=polygon.area,
        levels=(0, 0),
        deviation=parameters.WATER_PARAMETERS.min_deviation / abs(returns.height_scale),
        polygon=(constraint.name, shape_index),
    )
    if np.isnan(vertices[0, Z]):
        return _estimate_level_from_shore(water, polygon, returns, output_files)
    high, low = sorted((vertices[:, Z].min(), vertices[:, Z].max()), key=lambda z: -z * returns.height_scale)
    water = water.replace(levels=(float(high), float(low)))
    if high == low:
        return water
    edge = shapely.segmentize(
        shapely.linestrings(vertices[:, XYZ], indices=_get_ring_indices(vertices)),
        polygon.length / BOUNDARY_SEGMENT_COUNT,
    )
    return water.replace(
        gauges=write_derived_array(output_files, shapely.get_coordinates(edge, include_z=True))
    )


def _get_ring_indices(vertices: np.ndarray) -> np.ndarray:
    ring_indices: np.ndarray = (vertices[:, RING] - vertices[0, RING]).astype(int)
    return ring_indices


def _estimate_level_from_shore(
    water: Water, polygon: Any, returns: ReturnReader, output_files: Files
) -> Water | None:
    surveyed = Box(*returns.manifest.extent).buffer(returns.min_cell_size)
    if not surveyed.intersects(np.array([water.extent]))[0]:
        return None
    box = Box(*water.extent).intersection(surveyed)
    window = returns.make_window(box.buffer(MARGIN * returns.make_window(box).side))
    cells = returns.read_cells(window, Regions.from_manifest(returns.files, returns.manifest, "water"))
    x, y = (window.compute_centres(np.indices(window.cells.shape).transpose(1, 2, 0))).transpose(2, 0, 1)
    # The cells that the edge crosses hold the shore, unless a narrow polygon needs them to stay connected.
    core = polygon.buffer(-window.side * 0.75)
    touched = core | (polygon - core.buffer(window.side * 1.5)).buffer(window.side * 0.75)
    shapely.prepare(touched)
    graph = CellGraph.from_mask(shapely.contains_xy(touched, x, y), cells.covered, cells.lowest)
    if np.isnan(graph.banks.foot).all():
        return None
    graph = graph.select(graph.sum_components(~np.isnan(graph.banks.foot)) > 0)
    _, fit = LevelFit.from_graph(cells, graph).refine(graph, graph.areas > 0)
    mask = graph.cell_nodes >= 0
    levels, deviation = fit.finish_body(
        graph, np.arange(len(graph.areas)), fit.levels[graph.cell_nodes[mask]]
    )
    high, low = float(levels.max()), float(levels.min())
    water = water.replace(
        levels=(high / returns.height_scale, low / returns.height_scale),
        deviation=deviation / abs(returns.height_scale),
    )
    if high == low:
        return water
    is_edge = dilate_square(~mask)[mask]
    samples = np.column_stack([window.compute_centres(np.argwhere(mask)), levels / returns.height_scale])
    return water.replace(gauges=write_derived_array(output_files, samples[is_edge]))
