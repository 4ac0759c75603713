"""Reading a window of a store's returns into the cells in which water is detected."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from pipeline.crs.systems import get_height_unit, get_horizontal_unit
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import X, Y
from pipeline.spatial.local_statistics import is_on_lines
from pipeline.spatial.lookup import flag_boxes_on_mask
from pipeline.spatial.point_arrays import allocate_zeros
from pipeline.spatial.tiling import Window
from pipeline.store.arrays import write_array
from pipeline.store.files import Files
from pipeline.store.keys import compute_key
from pipeline.store.manifest import Manifest
from pipeline.store.points import PointSet
from pipeline.store.regions import MaskedPoints, Regions, select_fitted_points
from pipeline.store.survey import Survey
from pipeline.surface.constraints.water import parameters
from pipeline.surface.constraints.water.cells import COUNT, LOWEST, ReturnCells, add_returns
from pipeline.surface.constraints.water.graph import MAX_SQUARE_SIDE
from pipeline.surface.interface import Term

MAX_CELL_COUNT = 6_000_000  # A larger window gets larger cells, which keeps a task under 500 MB.
# Windows start at multiples of this many cells, so that they agree where they overlap.
ALIGNMENT = MAX_SQUARE_SIDE


class SearchWindow(NamedTuple):
    """A window of cells, indexed northward and eastward from `origin`."""

    side: float  # The cell size, in map units.
    cells: Window
    # The fit's origin in map units. It moves with the points, so translating them changes no cell.
    origin: tuple[float, float]

    @classmethod
    def from_box(cls, box: Box, side: float, origin: tuple[float, float]) -> SearchWindow:
        """Return a window over `box`, with cells of size `side` or larger, in map units.

        `side` is doubled until the window has at most about MAX_CELL_COUNT cells.
        """
        while (box.east - box.west) * (box.north - box.south) > MAX_CELL_COUNT * side**2:
            side *= 2
        cells = Window.from_box(np.subtract(box, origin * 2) / side)
        column, row = (start - start % ALIGNMENT for start in cells[:2])
        return cls(side, cells._replace(column_start=column, row_start=row), origin)

    @property
    def box(self) -> Box:
        """The window's extent in map units."""
        return Box(*(np.multiply(self.cells, self.side) + self.origin * 2).tolist())

    def crop(self, box: tuple[slice, slice]) -> SearchWindow:
        """Return the sub-window of `box`, a pair of row and column slices."""
        rows, columns = (axis[part] for axis, part in zip(self.cells.ranges, box, strict=True))
        return self._replace(cells=Window(columns.start, rows.start, columns.stop, rows.stop))

    def compute_centres(self, cells: np.ndarray) -> np.ndarray:
        """Return the map (x, y) of the centres of `cells`, which are rows of (row, column)."""
        centres: np.ndarray = (cells[..., 1::-1] + np.add(self.cells[:2], 0.5)) * self.side + self.origin
        return centres

    def to_cell_units(self, xy: np.ndarray | Sequence[float]) -> np.ndarray:
        """Return the fractional columns and rows of the pairs of map x and y along the last axis of `xy`."""
        offsets = np.subtract(xy, np.tile(self.origin, np.shape(xy)[-1] // 2))
        return np.asarray(offsets * (1 / self.side) - np.tile(self.cells[:2], np.shape(xy)[-1] // 2))


@dataclass(frozen=True)
class ReturnReader:
    """Reads a store's returns for water detection."""

    files: Files
    manifest: Manifest
    metres_per_unit: float  # Metres in one map unit.
    height_scale: float  # metres upward in one stored height unit
    terms: Sequence[Term]  # The fitted surface.

    @classmethod
    def from_manifest(cls, files: Files, manifest: Manifest, terms: Sequence[Term]) -> ReturnReader:
        """Return a reader of the surveys of `manifest`, which are stored in `files` and fitted by `terms`."""
        reference = manifest.reference
        return cls(
            files,
            manifest,
            get_horizontal_unit(reference.crs) or 1.0,
            reference.up_sign * (get_height_unit(reference) or 1.0),
            terms,
        )

    def evaluate_surface(self, window: SearchWindow, cells: np.ndarray) -> np.ndarray:
        """Return the fitted heights (n,) in metres at `cells`, rows of (row, column) in `window`."""
        x, y = (window.compute_centres(cells) - window.origin).T.copy()
        return sum((term.evaluate(x, y) for term in self.terms), np.zeros(len(x))) * self.height_scale

    @property
    def min_cell_size(self) -> float:
        """The side of the smallest cells, in map units."""
        thresholds = parameters.WATER_PARAMETERS
        return max(
            thresholds.cell_spacings * self.manifest.lattice[0].point_spacing,
            thresholds.min_cell_size / self.metres_per_unit,
        )

    def make_window(self, box: Box) -> SearchWindow:
        """Return a window over `box`, in map units, with the smallest cells that its size allows."""
        return SearchWindow.from_box(box, self.min_cell_size, self.manifest.lattice[0].origin)

    def read_cells(self, window: SearchWindow, excluded: Regions | None = None) -> ReturnCells:
        """Return statistics of the fitted returns in each cell of `window`, except those in `excluded`."""
        surveys, surveyed = self._find_surveys(window), np.zeros(window.cells.shape, bool)
        for survey in filter(can_contain_water, surveys):
            extent = Window.from_box(window.to_cell_units(survey.extent)).translate(*window.cells[:2])
            surveyed[extent.intersection(window.cells).get_slices(window.cells)] = True
        fitted = self._build_table(
            window, [select_fitted_points(self.files, self.manifest, [s]) for s in surveys], excluded
        )
        water = None
        if excluded is None and any(survey.water for survey in surveys):
            water = self._build_table(window, [self._open_point_set(s, "water") for s in surveys])
        is_protected = np.array([False, *(not can_contain_water(survey) for survey in surveys)])
        noise = self.manifest.lattice[0].noise * abs(self.height_scale)
        return ReturnCells.from_tables(
            fitted,
            water,
            surveyed,
            is_protected,
            (window.side / self.manifest.lattice[0].point_spacing) ** 2,
            window.side * self.metres_per_unit,
            noise,
        )

    def read_cover(self, window: SearchWindow, mask: np.ndarray) -> np.ndarray:
        """Return the height in metres of the lowest non-ground return in each cell of `window`.

        It is NaN in cells that have none, and outside `mask`.
        """
        table = allocate_zeros((*window.cells.shape, 4))

        def flag_buckets(boxes: np.ndarray) -> np.ndarray:
            return flag_boxes_on_mask(mask, window.to_cell_units(boxes) + np.array([-1, -1, 1, 1]) / 2)

        for survey_index, survey in enumerate((s for s in self._find_surveys(window) if s.nonground), 1):
            for points in self._open_point_set(survey, "nonground").read(window.box, flag_buckets):
                if points.shape[1] == 2:  # Format 1 kept no heights of non-ground returns, so all are high.
                    points = np.column_stack([points, np.full(len(points), np.inf * self.height_scale)])
                self._add_to_table(points, window, survey_index, table)
        return np.where(mask & (table[..., COUNT] > 0), table[..., LOWEST], np.nan).astype(np.float32)

    def _find_surveys(self, window: SearchWindow) -> list[Survey]:
        surveys = self.manifest.sort_surveys_by_date()
        return [
            surveys[n] for n in np.flatnonzero(window.box.intersects(np.array([s.extent for s in surveys])))
        ]

    def _open_point_set(self, survey: Survey, name: str) -> PointSet:
        """Return the auxiliary point set `name` of `survey`, without the points in --exclude polygons."""
        points = PointSet.from_surveys(self.files, [survey], name)
        if excluded := Regions.from_manifest(self.files, self.manifest, "exclude"):
            return MaskedPoints(self.files, points.names, excluded, excluded, {}, adjusted=points.adjusted)
        return points

    def _build_table(
        self, window: SearchWindow, point_sets: list[PointSet], excluded: Regions | None = None
    ) -> np.ndarray:
        table = allocate_zeros((*window.cells.shape, 4))
        for survey_index, points in enumerate(point_sets, 1):
            for rows in points.read(window.box):
                self._add_to_table(
                    rows[~excluded.contains(rows[:, X], rows[:, Y])] if excluded else rows,
                    window,
                    survey_index,
                    table,
                )
        return table

    def _add_to_table(
        self, points: np.ndarray, window: SearchWindow, survey_index: int, table: np.ndarray
    ) -> None:
        column, row = map(float, window.cells[:2])
        add_returns(points, window.origin, column, row, window.side, self.height_scale, survey_index, table)


def can_contain_water(survey: Survey) -> bool:
    """Return whether the voids of `survey` can be water.

    Soundings are under the water, a grid or a design is a finished model, and the gaps between lines are
    not voids.
    """
    spacing = survey.spacing
    # Only lines that are several cells apart leave voids between them.
    is_lines = spacing is not None and is_on_lines(
        parameters.WATER_PARAMETERS.cell_spacings * spacing.along, spacing.across
    )
    return not (survey.soundings or survey.grid or survey.face_count or survey.is_contours or is_lines)


def write_derived_array(files: Files, values: np.ndarray) -> str:
    """Write `values` to `files` under a hash of their contents, and return the array's name."""
    name = f"summaries/{compute_key(values.shape, xxh3_128_hexdigest(np.ascontiguousarray(values).data))}"
    if not files.exists(f"{name}/zarr.json"):
        write_array(files, draft := files.get_draft_path(name), values)
        files.publish(draft, name)
    return name
