"""The mesh of an output, tile by tile: its outline, its breaklines and the vertices that tiles share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import shapely

from pipeline.crs.systems import get_horizontal_crs, get_metre_factors
from pipeline.errors import TerrafitError, emit_notice
from pipeline.products.meshes import refinement
from pipeline.products.meshes.refinement import STEPS_PER_CELL
from pipeline.products.rasters.block_filter import select_occupied_windows
from pipeline.products.rasters.evaluation import compute_tile_indices
from pipeline.products.rasters.gridder import Gridder
from pipeline.runtime.engine import Engine
from pipeline.settings.outputs import MIN_INTERVAL
from pipeline.spatial.columns import XY, X, Z
from pipeline.spatial.lookup import group_points_by_box
from pipeline.spatial.raster import round_resolution
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window
from pipeline.store.constraint import RING, ConstraintKind
from pipeline.store.regions import Regions, read_constraint

TILE_SIDE = (
    BLOCK_SIDE // 2
)  # In cells. Each round of insertion rereads the tile, so it should stay in the cache.
HEIGHT_DECIMALS = 4
# A face cannot be vertical, so a line at which the surface may step becomes two, this many steps either side.
WALL_OFFSET = 5
# The default error is twice the noise, within this range of point spacings. A cliff can inflate the noise.
DEFAULT_ERROR_SPACINGS = 0.1, 0.5
LINE_KINDS: tuple[ConstraintKind, ...] = ("breaklines", "water", "coastline")


class Mesh(NamedTuple):
    """Triangles, or a batch of them."""

    vertices: np.ndarray  # (n, 3): x, y and the elevation, all in the map's unit.
    faces: np.ndarray  # (m, 3): zero-based indices of vertices, anticlockwise from above.


class TileMesh(NamedTuple):
    """The mesh of one tile, whose faces index its own vertices."""

    mesh: Mesh
    seam_indices: np.ndarray  # The vertices on the tile's sides.


@dataclass(frozen=True)
class Mesher:
    """Triangulates the surface of `gridder` to within `max_error` at the centres of its cells."""

    gridder: Gridder  # It has no clipping polygons, since `clip` cuts the mesh exactly.
    max_error: float  # In the output's height unit.
    clip: bytes | None  # WKB, in steps.

    @classmethod
    def plan(cls, gridder: Gridder, max_error: float | None) -> Mesher:
        """Return the mesher of `gridder`. `max_error` is in its height unit, and None selects the default."""
        if (crs := gridder.reference.crs) and get_horizontal_crs(crs).is_geographic:
            raise TerrafitError(
                f"A mesh needs a map projection, and {get_horizontal_crs(crs).name} is in degrees. Give "
                "another --to-crs, or leave it out."
            )
        frame, layout = gridder.model.frame, gridder.layout
        spacing = frame.point_spacing / abs(gridder.height_scale)
        error = np.clip(2 * frame.noise, *np.multiply(DEFAULT_ERROR_SPACINGS, spacing))
        mesher = cls(
            replace(gridder, layout=replace(layout, clip=None)),
            max_error or max(round_resolution(error * abs(layout.view.z_scale)), MIN_INTERVAL),
            None,
        )
        if not math.isclose(mesher.height_factor, 1):
            emit_notice(
                "A CAD surface has elevations in the map's unit, so the mesh has the surface's values times "
                f"{mesher.height_factor:.9g}."
            )
        clip = layout.clip and shapely.transform(shapely.from_wkb(layout.clip), mesher._convert_to_steps).wkb
        return replace(mesher, clip=clip)

    @property
    def height_factor(self) -> float:
        """The factor from the output's heights to elevations in the map's unit."""
        factors = get_metre_factors(self.gridder.reference)
        return float(factors[Z] / factors[X])

    @property
    def decimals(self) -> tuple[int, int, int]:
        """The decimals of x, y and z in a file. The first two resolve a tenth of a step."""
        count = max(1 - math.floor(math.log10(self.gridder.raster.resolution / STEPS_PER_CELL)), 0)
        return count, count, HEIGHT_DECIMALS

    def generate_batches(self, engine: Engine) -> Iterator[Mesh]:
        """Yield the tiles row by row. Each has only its new vertices, and its faces index all so far."""
        windows = TileGrid(TILE_SIDE).split_window(self.gridder.raster.window)
        windows = select_occupied_windows(engine, self.gridder, windows)
        breaklines = self._read_breaklines()
        tree = shapely.STRtree(shapely.linestrings(breaklines))
        futures = (
            engine.submit("mesh", _triangulate_tile, self, window, breaklines[np.sort(tree.query(area))])
            for window in windows
            for area in [shapely.box(*window.buffer(1).to_box().scale(STEPS_PER_CELL))]
        )
        finished = engine.stream("mesh", futures, len(windows), compute_tile_indices(windows, TILE_SIDE))
        seam: dict[tuple[float, ...], int] = {}
        vertex_count = 0
        for (vertices, faces), seam_indices in filter(None, _restore_order(finished)):
            keys = list(map(tuple, vertices[seam_indices, XY].tolist()))
            indices = np.full(len(vertices), -1)
            indices[seam_indices] = [seam.get(key, -1) for key in keys]
            is_new = indices < 0
            indices[is_new] = vertex_count + np.arange(new_count := int(is_new.sum()))
            seam.update(zip(keys, indices[seam_indices].tolist(), strict=True))
            vertex_count += new_count
            yield Mesh(vertices[is_new], indices[faces])

    def triangulate_tile(self, window: Window, breaklines: np.ndarray) -> TileMesh | None:
        """Return the mesh of the cells in `window`, or None if it is empty.

        `breaklines` (n, 2, 2) are the segments near it, in steps. The vertices on each side of the tile
        depend only on the surface along that side, so adjacent tiles agree on them.
        """
        gridder, box = self.gridder, window.to_box().scale(STEPS_PER_CELL)
        if (clip := shapely.from_wkb(self.clip)) and not clip.intersects(shapely.box(*box)):
            return None
        outer = window.buffer(1).intersection(gridder.raster.window)
        heights = gridder.compute_layers(["elevation"], *outer.ranges)[0]
        margins = np.abs(np.subtract(outer, window.buffer(1))).reshape(2, 2).T[::-1]
        area = refinement.trace_outline(np.pad(np.isfinite(heights), margins, "edge"), window)
        if (area := refinement.intersect_areas(area, clip) if clip else area).is_empty:
            return None
        area, segments = refinement.node_segments(area, breaklines)
        shapely.prepare(area)
        heights = heights[window.get_slices(outer)]
        if clip:
            y, x = ((np.array(cells) + 0.5) * STEPS_PER_CELL for cells in window.ranges)
            heights[~shapely.contains_xy(area, x, y[:, None])] = np.nan
        scale = self.height_factor * 10**HEIGHT_DECIMALS
        tolerance = self.max_error * abs(scale) - 1  # Rounding the heights takes up the rest.
        levels = [level for water in gridder.model.manifest.water for level in water.levels]
        tolerances = np.where(
            np.isin(heights, np.multiply(levels, gridder.layout.view.z_scale)), 0.5, tolerance
        )
        corners, edges = self._sample_lines(segments, scale, tolerance / 2)
        vertices, faces = refinement.triangulate_tile(
            corners, edges, np.rint(heights * scale), tolerances, window
        )
        faces = refinement.select_inner_faces(vertices, faces, len(corners), area)
        xy, z = self._convert_to_map(vertices[:, XY]), vertices[:, Z] / 10**HEIGHT_DECIMALS
        is_on_seam = ((corners[:, XY] == box[:2]) | (corners[:, XY] == box[2:])).any(axis=1)
        mesh = Mesh(np.column_stack([xy, z]), faces[:, ::-1])
        return TileMesh(mesh, np.flatnonzero(is_on_seam))

    def _sample_lines(
        self, segments: np.ndarray, scale: float, tolerance: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners and edges, for `triangulate_tile`, that follow the surface along `segments`."""
        xy, segment_indices = shapely.get_coordinates(
            shapely.segmentize(segments, STEPS_PER_CELL), return_index=True
        )
        heights, is_level = self._evaluate_heights(xy)
        heights = np.rint(heights * scale)
        is_kept = refinement.select_profile_vertices(heights, segment_indices, is_level, tolerance)
        points, segment_indices = np.column_stack([xy, heights])[is_kept], segment_indices[is_kept]
        _, first_indices, indices = np.unique(points[:, XY], axis=0, return_index=True, return_inverse=True)
        # Inserting corners in the order of a sweep would take quadratic time.
        order = np.random.default_rng(0).permutation(len(first_indices))
        edges = np.column_stack([indices[:-1], indices[1:]])[np.diff(segment_indices) == 0]
        return points[first_indices[order]], np.argsort(order)[edges]

    def _evaluate_heights(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the output's heights at `steps` (n, 2), and a mask of those that are a water level."""
        model, layout = self.gridder.model, self.gridder.layout
        x, y = self._convert_to_map(steps).T.copy()
        x, y = layout.view.to_store(x, y, model.evaluate)
        heights, is_level = model.evaluate(x, y), np.zeros(len(x), bool)
        # Rounding to whole steps moves a shore's vertex slightly up the bank.
        margin = WALL_OFFSET * max(layout.cell_size) / STEPS_PER_CELL
        for index, rows in group_points_by_box(x, y, model.water.boxes + np.array([-1, -1, 1, 1]) * margin):
            for level in model.manifest.water[index].levels:
                near_rows = rows[np.abs((heights[rows] - level) * self.gridder.height_scale) < margin]
                heights[near_rows], is_level[near_rows] = level, True
        return layout.view.convert_heights(heights, x, y), is_level

    def _read_breaklines(self) -> np.ndarray:
        """Return the segments (n, 2, 2), in steps, of the breaklines, water polygons and coastline."""
        model, lines = self.gridder.model, [np.empty(0, object)]
        for kind in LINE_KINDS:
            for constraint in Regions.from_manifest(model.points.files, model.manifest, kind).constraints:
                vertices = read_constraint(model.points.files, constraint).vertices
                _, starts, indices = np.unique(vertices[:, RING], return_index=True, return_inverse=True)
                xy = self._convert_to_steps(self.gridder.layout.view.convert_xy(vertices[:, XY].copy()))
                rings = shapely.linestrings(np.rint(xy), indices=indices)
                is_wall = np.isnan(vertices[starts, Z]) & (kind == "breaklines")
                strips = shapely.buffer(rings[is_wall], WALL_OFFSET, cap_style="flat", join_style="mitre")
                lines += [rings[~is_wall], shapely.boundary(strips)]
        return np.rint(refinement.extract_segments(np.concatenate(lines)))

    def _convert_to_steps(self, xy: np.ndarray) -> np.ndarray:
        width, _, west, _, height, north = self.gridder.raster.transform
        return np.asarray((xy - (west, north)) / (width, height) * STEPS_PER_CELL)

    def _convert_to_map(self, steps: np.ndarray) -> np.ndarray:
        width, _, west, _, height, north = self.gridder.raster.transform
        return np.asarray(steps * (width, height) / STEPS_PER_CELL + (west, north))


def _triangulate_tile(mesher: Mesher, window: Window, breaklines: np.ndarray) -> TileMesh | None:
    return mesher.triangulate_tile(window, breaklines)


def _restore_order(finished: Iterator[tuple[int, Any]]) -> Iterator[Any]:
    """Yield the results of `Engine.stream` in order of submission, so that the file is reproducible."""
    pending, next_index = {}, 0
    for index, result in finished:
        pending[index] = result
        while next_index in pending:
            yield pending.pop(next_index)
            next_index += 1
