"""A store's shapes, and the points that remain after --exclude and --keep are applied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, override

import numpy as np
from xxhash import xxh3_128_hexdigest
lazy import shapely

from pipeline.paths.locations import Location
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, X, Y
from pipeline.spatial.lookup import group_points_by_box
from pipeline.store.arrays import read_array, write_array
from pipeline.store.constraint import RING, SHAPE, Constraint, ConstraintKind
from pipeline.store.files import Files
from pipeline.store.keys import compute_key
from pipeline.store.manifest import Manifest
from pipeline.store.points import BoxFilter, Part, PointSet
from pipeline.store.survey import Survey


class StoredShapes(NamedTuple):
    """A constraint's vertices, with the first row and the extent of each shape."""

    vertices: np.ndarray
    starts: np.ndarray  # The first row of each shape, followed by the row count.
    boxes: np.ndarray

    def get_vertices(self, index: int) -> np.ndarray:
        """Return the rows of `vertices` that belong to shape `index`."""
        return self.vertices[self.starts[index] : self.starts[index + 1]]

    def build_polygon(self, index: int) -> Any:
        """Return shape `index` as a new Shapely polygon, since threads cannot share a prepared one."""
        rows = self.get_vertices(index)
        shell, *holes = np.split(rows[:, XY], np.flatnonzero(np.diff(rows[:, RING])) + 1)
        polygon = shapely.Polygon(shell, holes)
        shapely.prepare(polygon)
        return polygon

    def contains(self, index: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the points `x`, `y` that lie in polygon `index` or on its boundary."""
        is_inside: np.ndarray = shapely.intersects_xy(self.build_polygon(index), x, y)
        return is_inside


def write_constraint(
    files: Files, kind: ConstraintKind, name: str, source: str, vertices: np.ndarray, point_spacing: float
) -> Constraint:
    """Write `vertices`, unless the store already has them, and return a record for the caller to commit.

    `vertices` has rows of (x, y, z, ring, shape) from the file `source`. `kind` and `name` identify the
    constraint, and `point_spacing` is the spacing of the points along it, in map units.
    """
    constraint = Constraint(
        name=name,
        kind=kind,
        source=source,
        digest=xxh3_128_hexdigest(vertices.data),
        shapes=int(vertices[-1, SHAPE]) + 1,
        extent=Box.from_points(vertices),
        point_spacing=point_spacing,
    )
    files.make_directory("constraints")  # Older stores lack this directory.
    write_array(files, draft := files.get_draft_path(), vertices)
    files.publish(draft, constraint.array_path)
    return constraint


def read_constraint(files: Files, constraint: Constraint) -> StoredShapes:
    """Return the shapes of `constraint`, which are cached."""
    return _read_shapes(files.root, constraint.array_path)


@lru_cache(maxsize=64)
def _read_shapes(root: Location, name: str) -> StoredShapes:
    vertices = read_array(Files(root), name)
    starts = np.flatnonzero(np.diff(vertices[:, SHAPE], prepend=-1))
    corners = [extreme.reduceat(vertices[:, XY], starts) for extreme in (np.minimum, np.maximum)]
    return StoredShapes(vertices, np.append(starts, len(vertices)), np.hstack(corners))


@dataclass(frozen=True)
class Regions:
    """All of a store's shapes of one kind, in map units. It is falsy if there are none."""

    files: Files
    constraints: tuple[Constraint, ...]

    @classmethod
    def from_manifest(cls, files: Files, manifest: Manifest, kind: ConstraintKind) -> Regions:
        """Return the shapes of `kind` in `manifest`, except those of a survey that it does not list."""
        return cls(
            files,
            tuple(
                constraint
                for constraint in manifest.constraints
                if constraint.kind == kind
                and (not constraint.since or any(s.id == constraint.since for s in manifest.surveys))
            ),
        )

    def __bool__(self) -> bool:
        return bool(self.constraints)

    def compute_digest(self, box: Box) -> str:
        """Return a digest of the polygons that may intersect `box`, for the keys of derived data."""
        intersecting = (
            constraint
            for constraint in self.constraints
            if box.intersects(read_constraint(self.files, constraint).boxes).any()
        )
        return "".join(sorted(constraint.digest for constraint in intersecting))

    def contains(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return a mask of the points that lie in any polygon. `x` and `y` have shape (n,)."""
        inside = np.zeros(len(x), bool)
        for constraint in self.constraints:
            shapes = read_constraint(self.files, constraint)
            for index, rows in group_points_by_box(x, y, shapes.boxes):
                inside[rows] |= shapes.contains(index, x[rows], y[rows])
        return inside


@dataclass(frozen=True)
class MaskedPart(Part):
    """A part restricted to the points outside `outside`, and inside `inside` if that is given."""

    outside: Regions
    inside: Regions | None

    @override
    def read(self, box: Box, bucket_filter: BoxFilter | None = None) -> Iterator[np.ndarray]:
        for rows in super().read(box, bucket_filter):
            if (mask := self._compute_mask(rows)).any():
                yield rows[mask]

    @override
    def read_buckets(self, bucket_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, starts = super().read_buckets(bucket_mask)
        mask = self._compute_mask(rows)
        return rows[mask], np.append(0, np.cumsum(mask))[starts]

    def _compute_mask(self, rows: np.ndarray) -> np.ndarray:
        x, y = rows[:, X], rows[:, Y]
        is_selected: np.ndarray = ~self.outside.contains(x, y) & (
            self.inside.contains(x, y) if self.inside else True
        )
        return is_selected


@dataclass(frozen=True)
class MaskedPoints(PointSet):
    """A point set without the points in --exclude polygons, and with those that --keep restores."""

    excluded: Regions
    kept: Regions
    restored: dict[str, str]  # for a set of fitted points, the set whose points --keep adds to it

    @override
    def find_parts(self, box: Box) -> list[Part]:
        parts: list[Part] = []
        for name in self.names:
            is_adjusted = name in self.adjusted
            parts += self._find_masked_parts(name, box, None, is_adjusted=is_adjusted)
            if name in self.restored and self.kept.compute_digest(box):
                parts += self._find_masked_parts(self.restored[name], box, self.kept, is_adjusted=is_adjusted)
        return parts

    def _find_masked_parts(
        self, name: str, box: Box, inside: Regions | None, *, is_adjusted: bool
    ) -> list[Part]:
        parts = PointSet(self.files, (name,)).find_parts(box)
        return [
            MaskedPart(self.files, part.name, self.excluded, inside, is_adjusted=is_adjusted)
            for part in parts
        ]


def select_fitted_points(files: Files, manifest: Manifest, surveys: Sequence[Survey]) -> PointSet:
    """Return the points of `surveys` that a surface is fitted to, given the polygons in `manifest`.

    Those in an --exclude polygon are omitted. In a --keep polygon, the returns that terrafit itself labelled
    as non-ground are restored.
    """
    points = PointSet.from_fitted(files, surveys)
    excluded, kept = (Regions.from_manifest(files, manifest, kind) for kind in ("exclude", "keep"))
    restored = {
        s.get_array_path("fitted"): s.get_array_path("nonground")
        for survey in surveys
        for s in survey.get_segments()
        if kept and s.found_ground and s.nonground
    }
    if excluded or restored:
        return MaskedPoints(files, points.names, excluded, kept, restored, adjusted=points.adjusted)
    return points


def compute_mask_key(files: Files, manifest: Manifest, survey: Survey) -> int:
    """Return an integer that changes whenever `select_fitted_points` may change for `survey`."""
    if not (manifest.constraints or survey.segments):
        return 0
    kinds: list[ConstraintKind] = ["exclude", "keep"] if survey.found_ground else ["exclude"]
    digests = [
        Regions.from_manifest(files, manifest, kind).compute_digest(Box(*survey.extent)) for kind in kinds
    ]
    digests += [survey.digest] if survey.segments else []  # An append keeps the survey's ID.
    return int(compute_key(digests)[:15], 16) if any(digests) else 0
