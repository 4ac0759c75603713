"""Applying breaklines to any kind of surface.

A smooth surface cannot crease or step within one of its own spacings. Beside a line it is therefore blended
into a triangulation of the line and the active points, which is exact at any cell size. The triangulation is
built in blocks on first use, and never stored, so it is never stale.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from threading import Lock
from typing import Any, NamedTuple, override

import numpy as np

from pipeline.change.active_points import ActivePoints
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.point_arrays import transform_to_lattice
from pipeline.spatial.tiling import TileGrid
from pipeline.store.constraint import Constraint
from pipeline.store.keys import compute_key
from pipeline.store.lattice_units import box_to_lattice_units, points_to_map_units
from pipeline.store.regions import Regions, read_constraint
from pipeline.surface.constraints.breaklines import corridor
from pipeline.surface.constraints.breaklines.corridor import (
    STEPS_PER_CELL,
    Corridor,
    build_corridor,
    subdivide_segments,
)
from pipeline.surface.constraints.shapes import Segments
from pipeline.surface.constraints.water.overlay import WaterOverlay
from pipeline.surface.interface import Overlay, Term

BLOCK_SIZE = 384  # In cells.
MAX_CACHED_BLOCKS = 12  # Each takes up to 40 MB.


class _LineSegments(NamedTuple):
    segments: Segments
    outliers: np.ndarray  # The points that the fit rejected.


@lru_cache(maxsize=MAX_CACHED_BLOCKS + 1)
def _get_cache_slot(*_key: object) -> tuple[Lock, list[Any]]:
    return Lock(), []


def _get_or_compute[Result](compute: Callable[[], Result], *key: object) -> Result:
    """Return `compute()`, cached by `key`.

    The cache is shared by the whole process, since each task has its own copy of an overlay.
    """
    lock, results = _get_cache_slot(*key)
    with lock:
        if not results:
            results.append(compute())
    result: Result = results[0]
    return result


@dataclass(frozen=True)
class BreaklineOverlay(Overlay):
    """An overlay that makes the surface follow breaklines.

    The shores of water polygons are 3-D lines at the water level. An outlier in a --keep polygon is a line of
    zero length, so the surface passes through it.
    """

    constraints: list[Constraint]
    terms: list[Term]
    water: WaterOverlay

    @cached_property
    def boxes(self) -> np.ndarray:
        """The region that each constraint can affect, as rows of (west, south, east, north)."""
        surveyed = Box(*self.water.manifest.extent).buffer(self._window_size * self._cell_size)
        return np.array(
            [
                Box(*constraint.extent)
                .buffer(corridor.CORRIDOR_PARAMETERS.max_radius * self._cell_size)
                .intersection(surveyed)
                for constraint in self.constraints
            ]
        )

    @override
    def update_heights(self, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> None:
        """Blend `heights` at `x` and `y` into the triangulation, in place."""
        for rows, weights, (mesh_heights, _) in self._interpolate_blocks(x, y):
            heights[rows] += weights * (mesh_heights - heights[rows])

    @override
    def update_deviations(self, x: np.ndarray, y: np.ndarray, deviations: np.ndarray) -> None:
        """Reduce `deviations` at `x` and `y` in place, to the points' noise on a 3-D line.

        The effect ends at the nearest points.
        """
        noise = self.water.manifest.lattice[0].noise
        for rows, weights, (_, line_weights) in self._interpolate_blocks(x, y):
            deviations[rows] -= weights * line_weights * np.maximum(deviations[rows] - noise, 0)

    @property
    def _halo(self) -> int:
        """A block's halo in cells. It includes all that affects the block, so adjacent blocks agree."""
        return corridor.CORRIDOR_PARAMETERS.max_radius + 8

    @property
    def _window_size(self) -> int:
        return BLOCK_SIZE + 2 * self._halo

    @cached_property
    def _cell_size(self) -> float:
        """The cell size in map units. It is larger where the fit has fewer centres than points."""
        frame = self.water.manifest.lattice[0]
        spacing = min(constraint.point_spacing for constraint in self.constraints)
        return spacing * max(frame.spacing / frame.point_spacing, corridor.CORRIDOR_PARAMETERS.cell_spacings)

    @cached_property
    def _cache_key(self) -> str:
        return compute_key(str(self.water.fit_files.root), self.water.manifest.model_dump_json())

    @cached_property
    def _lines(self) -> _LineSegments:
        return _get_or_compute(self._read_lines, self._cache_key)

    def _read_lines(self) -> _LineSegments:
        files, manifest, constraints_by_name = (
            self.water.files,
            self.water.manifest,
            {constraint.name: constraint for constraint in self.constraints},
        )
        lines = [
            read_constraint(files, constraint).vertices
            for constraint in self.constraints
            if constraint.kind == "breaklines"
        ]
        for water in manifest.water:
            if water.polygon:
                shore = (
                    read_constraint(files, constraints_by_name[water.polygon[0]])
                    .get_vertices(water.polygon[1])
                    .copy()
                )
                shore[:, Z] = self.water.evaluate_levels(water, shore[:, X], shore[:, Y])
                if not self._is_waterline(shore):
                    lines.append(shore)
        pairs = [Segments.from_vertices(rows).ends for rows in lines]
        outliers = np.concatenate([term.read_blunders() for term in self.terms])
        kept_outliers = outliers[
            Regions.from_manifest(files, manifest, "keep").contains(outliers[:, X], outliers[:, Y])
        ]
        segments = np.concatenate([*pairs, np.stack([kept_outliers, kept_outliers], 1)])
        return _LineSegments(Segments.from_ends(segments), outliers)

    def _evaluate_smooth(self, xy: np.ndarray) -> np.ndarray:
        """Return the surface (n,) at map `xy` (n, 2), with its detected water but without any shapes."""
        x, y = (xy - self.water.manifest.lattice[0].origin).T.copy()
        heights = sum((term.evaluate(x, y) for term in self.terms), np.zeros(len(x))) if len(x) else x
        for overlay in self._detected_overlays:
            overlay.update_heights(xy[:, X], xy[:, Y], heights)
        return heights

    @cached_property
    def _detected_overlays(self) -> list[WaterOverlay]:
        return [self.water.select(lambda w: not w.area), self.water.select(lambda w: w.area and w.mask)]

    def _is_waterline(self, shore: np.ndarray) -> bool:
        """Return whether the surface already has the heights of the polygon with the vertices `shore`.

        That is so for the output of `terrafit water`, whose edge then needs no triangulation.
        """
        ends = Segments.from_vertices(shore).ends
        is_dense = np.hypot(*(ends[:, 1, XY] - ends[:, 0, XY]).T).max() <= 4 * self._cell_size
        return bool(
            is_dense
            and np.allclose(
                self._evaluate_smooth(shore[:, XY]), shore[:, Z], 0, self.water.manifest.lattice[0].noise
            )
        )

    def _interpolate_blocks(
        self, x: np.ndarray, y: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the result of `Corridor.interpolate` for the locations (`x`, `y`) in each block."""
        origin, near_rows = self.water.manifest.lattice[0].origin, Box.union(self.boxes).find_points(x, y)
        # Block (0, 0) is centred on the origin, so that a small site is in one.
        grid = TileGrid(BLOCK_SIZE, self._halo, origin=(-BLOCK_SIZE / 2, -BLOCK_SIZE / 2))
        u, v = (
            (axis[near_rows] - start) / self._cell_size for axis, start in zip((x, y), origin, strict=True)
        )
        for block, block_rows in grid.group_points(u, v):
            corner = grid.get_halo_box(block)[:2]
            west, south = np.multiply(corner, self._cell_size) + origin
            box = Box(
                west,
                south,
                west + self._window_size * self._cell_size,
                south + self._window_size * self._cell_size,
            )
            if box.intersects(self._lines.segments.boxes).any() and (
                block_corridor := _get_or_compute(partial(self._build_block, box), self._cache_key, *block)
            ):
                inside, weights, values = block_corridor.interpolate(
                    u[block_rows] - corner[0], v[block_rows] - corner[1]
                )
                yield near_rows[block_rows[inside]], weights, values

    def _build_block(self, box: Box) -> Corridor | None:
        segments = self._lines.segments.select(box)
        origin, scale = np.array([*box[:2], 0]), np.array([self._cell_size, self._cell_size, 1])
        if not len(subsegments := subdivide_segments((segments - origin) / scale, self._window_size)):
            return None
        cell_box = (
            Box.from_points(subsegments.reshape(-1, 3))
            .buffer(corridor.CORRIDOR_PARAMETERS.max_radius + 2)
            .intersection(Box(1, 1, self._window_size - 1, self._window_size - 1))
        )

        corner = float(box.west), float(box.south)
        map_box = Box(*(np.multiply(cell_box, self._cell_size) + box[:2] * 2))
        batches = (
            transform_to_lattice(rows, corner, self._cell_size, (0.0, 0.0, 0.0))
            for rows in self._read_points(map_box)
        )
        return build_corridor(
            subsegments,
            batches,
            lambda xy: self._evaluate_smooth(xy * self._cell_size + corner),
            self._window_size,
        )

    def _read_points(self, box: Box) -> Iterator[np.ndarray]:
        """Yield the active (x, y, z) in `box`, without outliers and points in water polygons."""
        files, manifest = self.water.files, self.water.manifest
        frame, water_regions = manifest.lattice[0], Regions.from_manifest(files, manifest, "water")
        outliers, lattice_box = box.select(self._lines.outliers), box_to_lattice_units(frame, box)

        def encode_xy(rows: np.ndarray) -> np.ndarray:
            codes: np.ndarray = np.rint((rows[:, XY] - box[:2]) * (STEPS_PER_CELL / self._cell_size)) @ (
                1,
                self._window_size * STEPS_PER_CELL,
            )
            return codes

        active = ActivePoints.from_manifest(files, manifest, lattice_box)
        for batch in active.read_batches(lattice_box) if active.members else ():
            rows = points_to_map_units(frame, batch)
            if len(outliers):
                rows = rows[~np.isin(encode_xy(rows), encode_xy(outliers))]
            yield rows[~water_regions.contains(rows[:, X], rows[:, Y])] if water_regions else rows
