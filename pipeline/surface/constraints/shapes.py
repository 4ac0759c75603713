"""The constraints that a store's shapes put on its surface: heights along lines, and limits over polygons.

`ShapeConstraints` gives them to the fit, which meets them at the resolution of its lattice.
`CoastlineOverlay` then makes a coastline exact, on any kind of surface. `DesignOverlay` does that for the
faces of a design.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, override

import numpy as np
lazy import shapely

from pipeline.paths.locations import Location
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XY, XYZ, Z
from pipeline.store.arrays import read_array
from pipeline.store.constraint import RING, Constraint
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.regions import Regions, read_constraint
from pipeline.store.survey import Survey
from pipeline.surface.interface import Overlay
lazy from pipeline.spatial.tin import interpolate_faces
lazy from pipeline.surface.constraints.breaklines.corridor import subdivide_segments


class Segments(NamedTuple):
    """Line segments, and the bounding box of each."""

    ends: np.ndarray  # ends[n, end] = (x, y, z) in map units
    boxes: np.ndarray

    @classmethod
    def from_vertices(cls, vertices: np.ndarray) -> Segments:
        """Return the segments that join `vertices`, rows of (x, y, z, ring, shape), within each ring."""
        return cls.from_ends(
            np.stack([vertices[:-1, XYZ], vertices[1:, XYZ]], 1)[np.diff(vertices[:, RING]) == 0]
        )

    @classmethod
    def from_ends(cls, ends: np.ndarray) -> Segments:
        """Return the segments with these `ends`, of shape (n, 2, 3)."""
        first, last = ends[:, 0, XY], ends[:, 1, XY]
        return cls(ends, np.hstack([np.minimum(first, last), np.maximum(first, last)]))

    def select(self, box: Box) -> np.ndarray:
        """Return the ends of the segments that may intersect `box`."""
        return self.ends.compress(box.intersects(self.boxes), axis=0)


@lru_cache
def _read_segments(root: Location, record: str) -> Segments:
    """Return the segments of known height of the constraint whose JSON is `record`."""
    constraint = Constraint.model_validate_json(record)
    ends = Segments.from_vertices(read_constraint(Files(root), constraint).vertices).ends
    if constraint.kind == "coastline":
        ends[..., Z] = 0
    return Segments.from_ends(ends[~np.isnan(ends[:, 0, Z])])


@dataclass(frozen=True)
class ShapeConstraints:
    """The 3-D breaklines and the land polygons of a store. Everything is in map units."""

    breaklines: Regions
    land: Regions
    up_sign: int

    @classmethod
    def from_manifest(cls, files: Files, manifest: Manifest) -> ShapeConstraints:
        """Return the shapes of `manifest`, which are stored in `files`."""
        return cls(
            Regions.from_manifest(files, manifest, "breaklines"),
            Regions.from_manifest(files, manifest, "coastline"),
            manifest.reference.up_sign,
        )

    def __bool__(self) -> bool:
        return bool(self.breaklines or self.land)

    @property
    def extent(self) -> Box:
        """The bounding box of the shapes."""
        return Box.union(np.array([c.extent for c in self.breaklines.constraints + self.land.constraints]))

    def compute_digest(self, box: Box) -> str:
        """Return a digest of the shapes that may constrain the surface in `box`. It is empty if none do."""
        return self.breaklines.compute_digest(box) + self.land.compute_digest(UNBOUNDED_BOX)

    def sample_lines(self, box: Box, step: float) -> np.ndarray:
        """Return observations of the height along the lines in `box`, at most `step` apart.

        The rows are (x, y, z, weight), and a length of `step` has a weight of 1. Some lie beyond `box`.
        """
        ends = _subdivide_near(self.breaklines, box, step), _subdivide_near(self.land, box, step)
        start, end = np.concatenate(ends).swapaxes(0, 1)
        return np.column_stack([(start + end) / 2, np.hypot(*(end - start)[:, XY].T) / step])

    def compute_limits(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the least and the greatest z at `x` and `y`, all of shape (n,), or None if z is free."""
        if not self.land:
            return None
        highest, lowest = np.where(self.land.contains(x, y), np.inf, 0.0), np.full(len(x), -np.inf)
        return (lowest, highest) if self.up_sign > 0 else (-highest, -lowest)


def _subdivide_near(shapes: Regions, box: Box, step: float) -> np.ndarray:
    """Return the segments of known height of `shapes` around `box`, split into lengths of at most `step`."""
    ends = [_read_segments(shapes.files.root, c.model_dump_json()).select(box) for c in shapes.constraints]
    window, scale = box.buffer(2 * step), (step, step, 1)
    corner = np.array([window.west, window.south, 0])
    scaled = (np.concatenate([np.empty((0, 2, 3)), *ends]) - corner) / scale
    return np.asarray(subdivide_segments(scaled, int(window.longer_side / step) + 1) * scale + corner)


@dataclass(frozen=True)
class CoastlineOverlay(Overlay):
    """An overlay that makes the surface exactly zero on the edge of the land, and at most zero outside it.

    The fit is already close to that, so heights only taper to zero within a lattice spacing of the edge.
    """

    files: Files
    manifest: Manifest

    @cached_property
    def boxes(self) -> np.ndarray:
        """The whole plane, since the sea is unbounded."""
        return np.array([UNBOUNDED_BOX])

    @override
    def update_heights(self, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> None:
        """Clip `heights` at `x` and `y` to their limits and taper them, in place."""
        limits = self._shapes.compute_limits(x, y)
        assert limits is not None
        heights[:] = np.clip(heights, *limits) * self._compute_taper(x, y)

    @override
    def update_deviations(self, x: np.ndarray, y: np.ndarray, deviations: np.ndarray) -> None:
        """Reduce `deviations` at `x` and `y` in place, to the points' noise on the edge."""
        excess = np.maximum(deviations - self.manifest.lattice[0].noise, 0)
        deviations -= (1 - self._compute_taper(x, y)) * excess

    @cached_property
    def _shapes(self) -> ShapeConstraints:
        return ShapeConstraints.from_manifest(self.files, self.manifest)

    def _compute_taper(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a factor that is 0 on the edge, and 1 from a distance of the finest lattice's spacing."""
        frame, fit = self.manifest.lattice
        width = min([frame.spacing, *(zone.frame.spacing for zone in fit.zones)])
        xy, factors = np.column_stack([x, y]), np.ones(len(x))
        box = Box.from_points(xy).buffer(width)
        if len(x) and len(ends := _subdivide_near(self._shapes.land, box, width)):
            is_near = np.isfinite(CellIndex.from_points(ends[:, 0]).find_nearest(xy, 1, 2 * width)[0][:, 0])
            (indices, _), distances = shapely.STRtree(shapely.linestrings(ends[..., XY])).query_nearest(
                shapely.points(xy[is_near]), width, return_distance=True, all_matches=False
            )
            factors[np.flatnonzero(is_near)[indices]] -= (1 - distances / width) ** 2
        return factors


@lru_cache(maxsize=1)
def _read_faces(root: Location, name: str) -> np.ndarray:
    return read_array(Files(root), name).reshape(-1, 3, 3)


@dataclass(frozen=True)
class DesignOverlay(Overlay):
    """An overlay that replaces the fit to the samples of a design by the design's own faces."""

    files: Files
    survey: Survey

    @cached_property
    def boxes(self) -> np.ndarray:
        """The extent of the faces."""
        return np.array([Box.from_points(self._faces.reshape(-1, 3))])

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the locations `x` and `y`, of shape (n,), that lie on a face."""
        mask: np.ndarray = np.isfinite(interpolate_faces(self._faces, x, y))
        return mask

    @override
    def update_heights(self, x: np.ndarray, y: np.ndarray, heights: np.ndarray) -> None:
        """Replace the `heights` at those `x` and `y` that lie on a face, in place."""
        exact_heights = interpolate_faces(self._faces, x, y)
        np.copyto(heights, exact_heights, where=np.isfinite(exact_heights))

    @override
    def update_deviations(self, x: np.ndarray, y: np.ndarray, deviations: np.ndarray) -> None:
        """Leave `deviations` as they are, since they include any accuracy that the survey states."""

    @property
    def _faces(self) -> np.ndarray:
        return _read_faces(self.files.root, self.survey.get_array_path("faces"))
