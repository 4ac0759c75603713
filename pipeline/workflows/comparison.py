"""Setting up a comparison: which surveys are on each side, and fitting them where they are needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pipeline.change.alignment import report_offset
from pipeline.change.kernels.shift import OFFSET_PARAMETERS, find_common_offset
from pipeline.errors import TerrafitError, emit_notice
from pipeline.paths.locations import parse_location
from pipeline.paths.presence import is_file, split_layer
from pipeline.products.volumes import significance, variances
from pipeline.products.volumes.bases import DesignRaster, DesignTin, Level
from pipeline.products.volumes.comparison import SAMPLE_WINDOW_SIDE, Comparison, Heights, select_sample_areas
from pipeline.products.volumes.sides import ComparisonSide, find_visible_epochs, select_cell_size
from pipeline.products.volumes.significance import SharedErrors
from pipeline.products.volumes.sites import cluster_by_distance
from pipeline.runtime.engine import Engine
from pipeline.settings import Settings
from pipeline.settings.outputs import ArrayRaster
from pipeline.spatial.boxes import Box
from pipeline.spatial.variogram import Blocks
from pipeline.store.files import Files
from pipeline.store.manifest import Manifest
from pipeline.store.points import SAMPLE_SIZE, read_pooled_sample
from pipeline.store.survey import Survey
from pipeline.surface.epochs import fit_subset, select_epoch_parameters, select_surveys
from pipeline.surface.model import Model
from pipeline.workflows.surveys import (
    find_surveys_until,
    format_survey_names,
    read_stable_ground,
    select_surveys_as_of,
)
lazy from pipeline.formats.designs import DESIGN_SUFFIXES

TOE, LOWEST = "toe", "lowest"
BASE_HINT = (
    "Give a survey, a date such as 2024-05-31, a level, a raster, a LandXML or DXF design, toe or lowest."
)


@dataclass(frozen=True)
class ComparisonRequest:
    """The comparison that --as-of and --minus request of a store. Creating one fits nothing."""

    model: Model
    later_surveys: list[Survey]
    base: list[Survey] | Heights  # A toe is a level of zero until its polygons are known.
    toe_kind: str | None  # TOE or LOWEST, if the base comes from the edge of each polygon.
    max_gap: float | None
    stable: Any | None  # The Shapely area that --stable gives, in the store's CRS.
    # Cached by the ID of the first survey, so that all polygons share them.
    _side_manifests: dict[str, Manifest] = field(default_factory=dict)
    _stable_errors: list[SharedErrors] = field(default_factory=list)  # Cached likewise, once measured.

    @classmethod
    def from_settings(cls, model: Model, settings: Settings, *, has_polygons: bool) -> ComparisonRequest:
        """Resolve `settings.as_of` and `settings.minus` against the surveys of `model`.

        `has_polygons` says whether polygons were supplied, which a toe requires.
        """
        manifest, base_name = model.manifest, settings.minus
        if base_name is None:
            raise TerrafitError(f"A volume needs a base, which --minus names. {BASE_HINT}")
        later_surveys = select_surveys_as_of(manifest, settings.as_of)
        stable = read_stable_ground(settings, manifest.crs)
        is_survey_name = any(survey.name == base_name for survey in manifest.surveys)
        if not is_survey_name and (fixed_base := _parse_fixed_base(model, base_name, settings)):
            toe_kind = base_name.lower() if base_name.lower() in (TOE, LOWEST) else None
            if toe_kind and not has_polygons:
                raise TerrafitError(
                    f"The base {toe_kind} comes from the edge of a polygon. Give the polygons with --clip."
                )
            if isinstance(fixed_base, Level):
                if settings.is_explicit("stable"):
                    raise TerrafitError(
                        f"--stable has no effect with --minus {base_name}, since it needs a base that is "
                        "a survey, a raster or a design. Remove it."
                    )
                stable = None
            return cls(model, later_surveys, fixed_base, toe_kind, settings.max_gap, stable)
        if (earlier_surveys := find_surveys_until(manifest, base_name)) is None:
            raise TerrafitError(
                f"The store has no survey called {base_name!r}, and there is no such file. {BASE_HINT} "
                f"The surveys are {format_survey_names(manifest)}."
            )
        if len(earlier_surveys) >= len(later_surveys):
            raise TerrafitError(f"No survey here is later than {base_name!r}. Give --minus an earlier one.")
        return cls(
            model,
            later_surveys[len(earlier_surveys) :],
            earlier_surveys,
            toe_kind=None,
            max_gap=settings.max_gap,
            stable=stable,
        )

    @property
    def sides(self) -> list[list[Survey]]:
        """The later surveys, followed by the base's if the base consists of surveys."""
        return [self.later_surveys, self.base] if isinstance(self.base, list) else [self.later_surveys]

    @property
    def cell_size(self) -> float:
        """The cell size of the comparison, in map units."""
        return select_cell_size(self.model, [survey for side in self.sides for survey in side])

    @property
    def halo(self) -> int:
        """The cells compared around a polygon: for the significance test, or to search for stable ground."""
        return SAMPLE_WINDOW_SIDE if isinstance(self.base, list) and not self.stable else significance.HALO

    @property
    def margin(self) -> float:
        """The distance around a polygon that is fitted, in map units.

        It is `halo` and the halo of the variances, or half a tile if that is more.
        """
        return max(self.halo + variances.HALO, self.model.frame.tile_size / 2) * self.cell_size

    def estimate_point_count(self, bounds: np.ndarray) -> float:
        """Estimate how many points are fitted for a comparison within `bounds`.

        `bounds` has shape (n, 4), with rows of (west, south, east, north).
        """
        areas = np.prod(bounds[:, 2:] - bounds[:, :2] + 2 * self.margin, axis=1)
        return min(len(self.sides) * areas.sum() / self.cell_size**2, self.model.manifest.points)

    def compare(self, engine: Engine, box: Box, create_scratch: Callable[[], Files]) -> Comparison | None:
        """Fit both sides in and around `box`, or return None if a side has no survey there.

        `create_scratch` returns a new scratch store for each fit.
        """
        nearby_sides = [[s for s in side if box.intersects(np.array([s.extent]))[0]] for side in self.sides]
        if not all(nearby_sides):
            return None
        cell_size = select_cell_size(self.model, [survey for side in nearby_sides for survey in side])
        region = box.buffer(self.halo * cell_size)
        for side in nearby_sides:
            region = region.intersection(
                Box.union(np.array([survey.extent for survey in side])).buffer(cell_size)
            )
        if region.west >= region.east or region.south >= region.north:
            return None
        later, *base = (self._fit_side(engine, side, region, create_scratch) for side in self.sides)
        base_side = base[0] if isinstance(self.base, list) else self.base
        return Comparison.from_region(region, cell_size, later, base_side, self.model.manifest)

    def estimate_errors(
        self, engine: Engine, comparison: Comparison, create_scratch: Callable[[], Files]
    ) -> SharedErrors:
        """Return the errors that the cells of `comparison` share, from the given stable ground or its own.

        `create_scratch` returns a new scratch store for each fit of the given ground.
        """
        if self.stable:
            if not self._stable_errors:
                cells = self._sample_stable_ground(engine, self.stable, create_scratch)
                self._stable_errors.append(
                    SharedErrors.from_stable_cells(cells, math.sqrt(cells.areas.max()))
                )
            return self._stable_errors[0]
        if not isinstance(self.base, list):
            return SharedErrors()
        raster = comparison.raster
        areas = select_sample_areas(self._read_sample(), shapely.box(*raster.bounds), raster.resolution)
        cells = comparison.sample_cells(engine, areas)
        self._report_offset(cells)
        if (errors := SharedErrors.from_cells(cells, raster.resolution)) is None:
            emit_notice(
                "Too little ground agrees between the surveys to measure errors that span many points, "
                "so the intervals leave them out. Give polygons of ground that did not change with --stable."
            )
        return errors or SharedErrors()

    def _sample_stable_ground(
        self, engine: Engine, stable: Any, create_scratch: Callable[[], Files]
    ) -> Blocks:
        for side in self.sides:
            stable = stable.intersection(
                shapely.box(*Box.union(np.array([survey.extent for survey in side])))
            )
        areas = select_sample_areas(self._read_sample(), stable, self.cell_size) if stable.area else []
        samples = []
        for indices in cluster_by_distance(areas, self.margin) if areas else ():
            cluster = [areas[index] for index in indices]
            if comparison := self.compare(engine, Box(*shapely.total_bounds(cluster)), create_scratch):
                samples.append(comparison.sample_cells(engine, cluster))
        if (cell_count := sum(len(cells.xy) for cells in samples)) < OFFSET_PARAMETERS.min_point_count:
            raise TerrafitError(
                f"The polygons of --stable hold {cell_count} cells that both sides measured, and at least "
                f"{OFFSET_PARAMETERS.min_point_count} are needed. Enlarge them, or check their CRS."
            )
        cells = Blocks.concatenate(samples)
        if isinstance(self.base, list):
            self._report_offset(cells)
        return cells

    def _read_sample(self) -> np.ndarray:
        return read_pooled_sample(self.model.points.files, self.later_surveys, SAMPLE_SIZE)

    def _report_offset(self, cells: Blocks) -> None:
        # Cells far apart have independent errors, as the test assumes.
        rows = np.column_stack([cells.xy, cells.means])[:: max(len(cells.xy) // SAMPLE_SIZE // 2, 1)]
        if (offset := find_common_offset(rows)) is not None:
            report_offset(offset, self.later_surveys[-1].name, self.model.manifest.reference)

    def _fit_side(
        self, engine: Engine, surveys: Sequence[Survey], region: Box, create_scratch: Callable[[], Files]
    ) -> ComparisonSide:
        """Fit `surveys` in `region`, as one side of the comparison.

        If the base is a set of surveys, each epoch is fitted alone. Otherwise they are fitted together, as
        for a grid.
        """
        model, models = self.model, []
        is_per_epoch = isinstance(self.base, list)
        for group in find_visible_epochs(model.points.files, surveys, region) if is_per_epoch else [surveys]:
            if (key := group[0].id) not in self._side_manifests:
                self._side_manifests[key] = (
                    select_epoch_parameters(engine, model, group)
                    if is_per_epoch
                    else select_surveys(model.manifest, group)
                )
            fit_region = region.buffer(variances.HALO * max(select_cell_size(model, group), self.cell_size))
            models.append(fit_subset(engine, model, self._side_manifests[key], fit_region, create_scratch()))
        return ComparisonSide(
            tuple(models), tuple(survey.id for survey in model.manifest.sort_surveys_by_date()), self.max_gap
        )


def _parse_fixed_base(model: Model, text: str, settings: Settings) -> Heights | None:
    """Return the level, the raster or the design that `text` names, or None if it names none."""
    if isinstance(text, ArrayRaster):
        cell_size = select_cell_size(model, model.manifest.surveys)
        return DesignRaster.from_array(text.data, model.manifest, cell_size, settings.transform_accuracy)
    if text.lower() in (TOE, LOWEST):
        return Level(0.0)
    try:
        level = float(text)
    except ValueError:
        return _open_base_file(model, text, settings.transform_accuracy)
    if not math.isfinite(level):
        raise TerrafitError(f"Cannot measure from a level of {text}. {BASE_HINT}")
    return Level(level)


def _open_base_file(model: Model, text: str, accuracy: float | None) -> Heights | None:
    location = parse_location(text)
    path, name = split_layer(text) if isinstance(location, Path) else (location, None)
    is_design = path.suffix.lower() in DESIGN_SUFFIXES
    if not is_file(path if is_design else location):
        return None
    cell_size = select_cell_size(model, model.manifest.surveys)
    if is_design:
        return DesignTin.open(path, name, model.manifest, cell_size, accuracy)
    return DesignRaster.open(location, model.manifest, cell_size, accuracy)
