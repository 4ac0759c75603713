"""The active points: those of all active surveys, dropped or shifted where another survey supersedes them."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from pipeline.change.kernels import precedence
from pipeline.change.kernels.change_field import SUPPORT_RADIUS, split_into_quarters, subdivide_cells
from pipeline.change.kernels.differences import MAX_FIT_RADIUS
from pipeline.change.kernels.precedence import (
    BOUNDARY_CELLS,
    MAX_CELLS_PER_SIDE,
    MAX_SPACING,
    MIN_CELL_SIZE,
    SurveyStatistics,
)
from pipeline.change.kernels.supersede import ResolvedPoints, resolve_surveys
from pipeline.crs.systems import get_metre_factors
from pipeline.ingest.spacing import flag_sparse_points, get_spacing
from pipeline.runtime.batches import MAX_POINTS_IN_MEMORY
from pipeline.spatial.boxes import UNBOUNDED_BOX, Box
from pipeline.spatial.buckets import STOP, get_bucket_starts
from pipeline.spatial.cell_index import CellIndex, compute_centroids
from pipeline.spatial.columns import WEIGHT, XY, XYZ, X, Y, Z
from pipeline.spatial.local_statistics import is_on_lines
from pipeline.spatial.point_arrays import transform_to_lattice
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters
from pipeline.store.lattice_units import box_to_lattice_units, box_to_map_units
from pipeline.store.manifest import Manifest
from pipeline.store.points import Part, PointSet
from pipeline.store.regions import compute_mask_key, select_fitted_points
from pipeline.store.survey import Survey

# Wider ratios of survey weights have no practical effect, and would distort the smoothing.
MAX_WEIGHT_RATIO = 100.0
# Water returns within this many metres of a deeper sounding are left out. It spans the strip along a shore
# that is too shallow for a boat.
SOUNDING_RADIUS = 100.0
# In lattice spacings. Points are read this far past a box, so that rounding in map units loses none.
ROUNDING_MARGIN = 0.01

# Each thread caches its last block, since outlier detection rereads many small boxes of a tile.
_last_read = threading.local()


class ActiveSurvey(NamedTuple):
    """A survey, or its parts near some box. `id`, `weight` and `statistics` determine its contribution."""

    id: str
    weight: float
    statistics: SurveyStatistics
    parts: tuple[Part, ...]
    extent: Box = UNBOUNDED_BOX  # The whole survey's, in lattice units.
    water: PointSet | None = None  # Its water returns, if it has any.
    sounding_radius: float = 0.0  # The result of `get_sounding_radius`.
    # A mixed survey has two members: the sparse points that this function flags, and then its swaths.
    flag_sparse: Callable[[np.ndarray], np.ndarray] | None = None

    def select(self, points: np.ndarray) -> np.ndarray:
        """Return those of the survey's stored `points` (n, 3 or 4) that belong to this member."""
        return (
            points[self.flag_sparse(points) != self.statistics.is_mixed_swath] if self.flag_sparse else points
        )


def get_sounding_radius(files: Files, survey: Survey, with_water: Sequence[Survey]) -> float:
    """Return the map distance within which `survey` excludes water returns of the others in `with_water`."""
    spacing = get_spacing(files, survey)
    is_bed = survey.soundings or (is_on_lines(spacing.along, spacing.across) and not survey.is_contours)
    if not (is_bed and (extents := [other.extent for other in with_water if other.id != survey.id])):
        return 0.0
    radius = max(SOUNDING_RADIUS / get_metre_factors(survey.reference)[X], spacing.across)
    return float(radius * Box(*survey.extent).buffer(radius).intersects(np.array(extents)).any())


def compute_influence_radius(files: Files, manifest: Manifest, surveys: Sequence[Survey]) -> float:
    """Return the map distance within which `surveys` affect the grid cells or water returns of `manifest`."""
    with_water = [survey for survey in manifest.surveys if survey.water]
    radii = [get_sounding_radius(files, survey, with_water) for survey in surveys]
    extents = np.array([survey.extent for survey in surveys])
    steps = np.array([get_spacing(files, survey).along for survey in surveys])
    for grid in manifest.surveys:
        if (spacing := get_spacing(files, grid)).on_grid or grid.grid:
            is_finer = precedence.PRECEDENCE_PARAMETERS.sparse_spacing_ratio * steps < spacing.along
            radius = SUPPORT_RADIUS**2 * spacing.along
            radii.append(radius * Box(*grid.extent).buffer(radius).intersects(extents[is_finer]).any())
    return float(max(radii))


def compute_survey_statistics(
    files: Files, frame: FitParameters, survey: Survey, *, is_mixed_swath: bool = False
) -> SurveyStatistics:
    """Return the statistics that determine the precedence of `survey`, in the lattice units of `frame`.

    Those of a mixed survey describe its single lines, unless `is_mixed_swath`.
    """
    spacing = get_spacing(files, survey)
    lengths = (spacing.along, spacing.across) if survey.points > 1 else (frame.point_spacing,) * 2
    if spacing.mixed:
        lengths = (spacing.mixed[0],) * 2 if is_mixed_swath else spacing.mixed[1:]
    along, across = (min(length / frame.spacing, MAX_SPACING) for length in lengths)
    # Heights with no noise at all come from a model, whose accuracy cannot be measured.
    is_measured = (spacing.noise or 0.0) > frame.tolerance
    length = Box(*survey.extent).longer_side / frame.spacing
    return SurveyStatistics(
        along=along,
        across=across,
        cell_size=max(along, min(MIN_CELL_SIZE, length / MAX_CELLS_PER_SIDE)),
        noise=frame.noise if spacing.noise is None else spacing.noise,
        accuracy=survey.accuracy or (spacing.noise if is_measured else None),
        is_accuracy_stated=survey.accuracy is not None,
        is_on_grid=spacing.on_grid or survey.grid is not None,
        is_raster=survey.grid is not None,
        is_contours=survey.is_contours,
        priority=survey.priority,
        is_mixed_swath=is_mixed_swath,
    )


@dataclass(frozen=True)
class ActivePoints:
    """A reader of active points.

    Boxes and (x, y, z, weight) rows are in lattice units, with the trend plane of `frame` subtracted.
    """

    frame: FitParameters
    members: tuple[ActiveSurvey, ...]  # In order of date.
    influence_radius: float = 0.0  # That of `compute_influence_radius`, in lattice units.
    up_sign: int = 1

    @classmethod
    def from_manifest(cls, files: Files, manifest: Manifest, near: Box | None = None) -> ActivePoints:
        """Return the points of `manifest`, or only the parts that affect those in the box `near`."""
        frame, surveys = manifest.frame, manifest.sort_surveys_by_date()
        assert isinstance(frame, FitParameters)
        extents = np.array([survey.extent for survey in surveys])
        margins = [
            BOUNDARY_CELLS * get_spacing(files, survey).along + 2 * frame.spacing for survey in surveys
        ]
        extents += np.outer(margins, (-1, -1, 1, 1))
        radius = compute_influence_radius(files, manifest, surveys) / frame.spacing
        with_water = [survey for survey in surveys if survey.water]

        def make_members(survey: Survey, map_box: Box) -> list[ActiveSurvey]:
            weight = (manifest.unit_accuracy / survey.accuracy) ** 2 if survey.accuracy else 1.0
            is_mixed = len(surveys) > 1 and bool(get_spacing(files, survey).mixed)
            mask_key = compute_mask_key(files, manifest, survey)
            first, *others = (
                compute_survey_statistics(files, frame, survey, is_mixed_swath=flag)._replace(
                    mask_key=mask_key
                )
                for flag in (False, True)[: 1 + is_mixed]
            )
            member = ActiveSurvey(
                survey.id,
                min(max(weight, 1 / MAX_WEIGHT_RATIO), MAX_WEIGHT_RATIO),
                first,
                tuple(select_fitted_points(files, manifest, [survey]).find_parts(map_box)),
                box_to_lattice_units(frame, Box(*survey.extent)),
                PointSet.from_surveys(files, [survey], "water") if survey.water else None,
                get_sounding_radius(files, survey, with_water),
                partial(flag_sparse_points, files, survey) if is_mixed else None,
            )
            return [member, *(member._replace(statistics=statistics) for statistics in others)]

        def load_points(box: Box) -> ActivePoints:
            map_box = box_to_map_units(frame, box.buffer(radius + ROUNDING_MARGIN))
            members = chain.from_iterable(
                make_members(survey, map_box) for survey in compress(surveys, map_box.intersects(extents))
            )
            return cls(frame, tuple(members), radius, manifest.reference.up_sign)

        points = load_points(box := (near or UNBOUNDED_BOX).buffer(radius))
        halo_box = points.compute_halo_box(box) if near else box
        return points if halo_box == box else load_points(halo_box)

    @property
    def margin(self) -> float:
        """The maximum distance, in lattice spacings, at which one point can affect the outcome of another."""
        if len(self.members) < 2:
            return 0.0
        first, *later = (member.statistics for member in self.members)
        halo = max(statistics.halo for statistics in later + [first] * any(map(first.outranks, later)))
        return halo + 2 * self.influence_radius

    def compute_halo_box(self, box: Box) -> Box:
        """Return the box of all points that can affect the outcome of those in `box`."""
        members, boxes = self._find_members(box), [box]
        for index, member in enumerate(members[1:], 1):
            # Only a much sparser survey can extend this one's halo, so few need checking.
            later = member.statistics
            sparser = (
                other.statistics for other in members[:index] if other.statistics.across > later.across
            )
            for statistics in (later, *(other for other in sparser if other.outranks(later))):
                boxes.append(
                    box.buffer(statistics.halo).intersection(member.extent.buffer(2 * statistics.gap_radius))
                )
        return Box.union(np.array(boxes))

    def read_batches(self, box: Box) -> Iterator[np.ndarray]:
        """Yield the active points in `box`, as arrays of shape (n, 4)."""
        if len(members := self._find_members(box)) == 1:
            yield from self.read_member(members[0], box)
        elif (
            (cached := getattr(_last_read, "chunk", None))
            and cached[0]() is self
            and cached[1].intersection(box) == box
        ):
            yield box.select(cached[2])
        else:
            for block in self.split_box(box):
                rows = self._read_block(block)
                _last_read.chunk = (weakref.ref(self), block, rows.copy())
                yield rows

    def read_member(self, member: ActiveSurvey, box: Box) -> Iterator[np.ndarray]:
        """Yield the points of `member` in `box`, whether or not they are superseded, as arrays (n, 4)."""
        for batch in self._read_stored(member, box):
            rows = self._to_lattice_units(member, self._drop_water_returns(member, batch))
            yield rows[: box.select_into(rows, rows)]

    def split(self, count: int) -> list[ActivePoints]:
        """Partition the points into at most `count` readers. Several surveys are never split."""
        if len(self.members) > 1:
            return [self]
        (member,) = self.members
        partitions = (member.parts[first::count] for first in range(min(count, len(member.parts))))
        return [replace(self, members=(member._replace(parts=parts),)) for parts in partitions]

    def resolve(self, box: Box) -> ResolvedPoints:
        """Resolve the overlaps in `box` and its halo. Survey indices in the result refer to `members`."""
        return self.resolve_with_stored(box)[0]

    def resolve_with_stored(self, box: Box) -> tuple[ResolvedPoints, list[np.ndarray]]:
        """Return `resolve(box)`, and each member's points in it as stored, in map units."""
        halo_box, stored = self.compute_halo_box(box), [np.empty((0, 3))] * len(self.members)
        # A sparse survey has a wide halo, in which only the dense points near its own are needed.
        for index in np.argsort([-member.statistics.halo for member in self.members], kind="stable"):
            member = self.members[index]
            near_box = halo_box.intersection(box.buffer(2 * member.statistics.halo))
            batches = list(self._read_stored(member, near_box))
            if near_box != halo_box:
                others = (
                    stored[other_index]
                    for other_index, other in enumerate(self.members)
                    if other.statistics.halo > member.statistics.halo
                )
                batches += self._read_near(member, [rows[:, XY] for rows in others], near_box)
            stored[index] = self._drop_water_returns(member, np.concatenate(batches or [stored[index]]))
        surveys = list(map(self._to_lattice_units, self.members, stored, strict=True))
        resolved = resolve_surveys(
            surveys, [member.statistics for member in self.members], self.frame.tolerance
        )
        if self.frame.requested["smoothing"] is None:
            # More weight means less smoothing. Rounding to powers of √2 avoids updating the shards for small
            # changes.
            rough = np.flatnonzero(np.isfinite(resolved.max_smoothings))
            weights = np.array([member.weight for member in self.members])[resolved.survey_indices[rough]]
            gains = np.maximum(self.frame.smoothing / (weights * resolved.max_smoothings[rough]), 1)
            resolved.rows[rough, WEIGHT] *= 2 ** (np.round(2 * np.log2(gains)) / 2)
        return resolved, stored

    def split_box(self, box: Box) -> Iterator[Box]:
        """Bisect `box` until each block's points and cells fit in memory, and yield the non-empty blocks."""
        # The quarters of a grid's cell lie up to a ninth of the influence radius from its stored centre.
        map_box = box_to_map_units(self.frame, box.buffer(self.influence_radius / 9 + ROUNDING_MARGIN))
        tables = [part.buckets for member in self.members for part in member.parts]
        count = sum(
            (table[:, STOP] - get_bucket_starts(table))[map_box.intersects(table)].sum() for table in tables
        )
        if not count:
            return
        statistics = (member.statistics for member in self._find_members(box) or self.members)
        finest = min(statistics, key=lambda item: item.cell_size)
        if box.longer_side > (
            finest.halo if count > MAX_POINTS_IN_MEMORY else MAX_CELLS_PER_SIDE * finest.cell_size
        ):
            for half in box.bisect():
                yield from self.split_box(half)
        else:
            yield box

    def _read_block(self, block: Box) -> np.ndarray:
        """Return the active points in `block`, with each grid's cells subdivided near finer points."""
        rows, sources = self._read_kept(block)
        statistics, is_retained, subdivided = [member.statistics for member in self.members], sources >= 0, []
        for index, grid in ((index, grid) for index, grid in enumerate(statistics) if grid.is_on_grid):
            is_finer = np.array([grid.gains_detail_from(other) for other in statistics])
            if is_finer.any():
                is_retained &= sources != index
                subdivided.append(self._subdivide_grid(block, index, is_finer, rows[is_finer[sources]]))
        return np.concatenate([rows[is_retained], *subdivided])

    def _subdivide_grid(self, block: Box, index: int, is_finer: np.ndarray, fine: np.ndarray) -> np.ndarray:
        """Return the subdivided cells in `block` of member `index`.

        `is_finer` flags the members that subdivide them, and `fine` has their points in `block`.
        """
        side = self.members[index].statistics.along
        cells = np.concatenate([fine[:0], *self.read_member(self.members[index], block.buffer(side / 2))])
        queries = block.select(np.concatenate([cells, *split_into_quarters(cells, side).swapaxes(0, 1)]))
        # Among dense points no quarter is needed, which avoids reading far beyond the block.
        if CellIndex.from_points(fine, side / 5).has_neighbour(queries, side / 5).all():
            return fine[:0]
        cells = fine = fine[:0]
        for part in self.split_box(block.buffer(SUPPORT_RADIUS**2 * side)):
            rows, sources = self._read_kept(part)
            cells, fine = (
                np.vstack([cells, rows[sources == index]]),
                np.vstack([fine, rows[is_finer[sources]]]),
            )
            if len(fine):  # One point per small cell bounds the memory, whatever the parts are.
                fine = fine[CellIndex.from_points(fine, side / 12).find_minima(fine[:, X], fine[:, Y])]
        return block.select(subdivide_cells(cells, fine, side))

    def _read_kept(self, block: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return the points in `block` that no survey drops, and the index of each one's member."""
        resolved = self.resolve(block)
        table = block.select(np.column_stack([resolved.rows, resolved.survey_indices])[resolved.is_kept])
        return table[:, :-1], table[:, -1].astype(np.intp)

    def _drop_water_returns(self, member: ActiveSurvey, points: np.ndarray) -> np.ndarray:
        """Return the stored `points` of `member`, less the water returns whose nearest sounding is deeper."""
        if not (member.water and self.influence_radius and len(points)):
            return points
        box = Box.from_points(points).buffer(ROUNDING_MARGIN * self.frame.spacing)
        water = _concatenate_xyz(member.water.read(box))
        is_excluded = np.zeros(len(water), bool)
        for other in (other for other in self.members if other.sounding_radius and other.id != member.id):
            radius = other.sounding_radius
            batches = self._read_stored(other, box_to_lattice_units(self.frame, box.buffer(2 * radius)))
            index = CellIndex.from_points(
                compute_centroids(_concatenate_xyz(batches), radius / 10)[0], radius
            )
            depths = self.up_sign * (water[:, Z] - index.find_neighbours(water, 1, radius)[:, 0, Z])
            is_excluded |= np.isfinite(depths) & (depths > 0)
        return points.compress(~CellIndex.from_points(water[is_excluded]).has_neighbour(points, 0), axis=0)

    def _find_members(self, box: Box) -> list[ActiveSurvey]:
        """Return the members that have points in `box`, or may affect points in it."""
        extents = [member.extent.buffer(member.statistics.boundary_width) for member in self.members]
        return list(
            compress(self.members, box.buffer(self.influence_radius).intersects(np.reshape(extents, (-1, 4))))
        )

    def _to_lattice_units(self, member: ActiveSurvey, points: np.ndarray) -> np.ndarray:
        rows = transform_to_lattice(points, self.frame.origin, self.frame.spacing, self.frame.plane)
        if member.weight != 1:
            rows[:, WEIGHT] *= member.weight
        return rows

    def _read_stored(self, member: ActiveSurvey, box: Box) -> Iterator[np.ndarray]:
        """Yield the stored points of `member` in and just around `box`."""
        map_box = box_to_map_units(self.frame, box.buffer(ROUNDING_MARGIN))
        for part in member.parts:
            yield from map(member.select, part.read(map_box))

    def _read_near(
        self, member: ActiveSurvey, xy_arrays: list[np.ndarray], excluded_box: Box
    ) -> Iterator[np.ndarray]:
        """Yield the stored points of `member` outside `excluded_box` that are near any of `xy_arrays`.

        They are those that a comparison at these positions, in map units, needs.
        """
        west, south, east, north = box_to_map_units(self.frame, excluded_box.buffer(ROUNDING_MARGIN))
        index = CellIndex.from_points(np.concatenate([np.empty((0, 2)), *xy_arrays]))
        for part in member.parts:
            low, high = part.buckets[:, :2], part.buckets[:, 2:4]
            min_distances = index.find_nearest((low + high) / 2)[0][:, 0] - np.hypot(*(high - low).T) / 2
            if (mask := min_distances < MAX_FIT_RADIUS * member.statistics.across * self.frame.spacing).any():
                points = member.select(part.read_buckets(mask)[0])
                x, y = points[:, XY].T
                yield points[(x < west) | (x >= east) | (y < south) | (y >= north)]


def _concatenate_xyz(batches: Iterator[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty((0, 3)), *(batch[:, XYZ] for batch in batches)])
