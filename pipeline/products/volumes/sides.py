"""One side of a difference: a few epochs, of which each cell takes the latest that measured it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pipeline.change.active_points import ActivePoints
from pipeline.ingest.spacing import get_spacing, load_spacing_map
from pipeline.products.rasters.cells import CellBlock
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layout import MAX_DEFAULT_CELLS_PER_POINT, RasterLayout
from pipeline.products.volumes import variances
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import X, Y
from pipeline.spatial.raster import Raster
from pipeline.store.files import Files
from pipeline.store.lattice_units import box_to_lattice_units, points_to_map_units
from pipeline.store.points import read_sample
from pipeline.store.regions import Regions
from pipeline.store.survey import Survey
from pipeline.surface.epochs import group_by_epoch
from pipeline.surface.model import Model

NO_MODEL = -1
# A survey's irregular edge leaves about this fraction of its outline uncovered, so less is ignored. A year of
# monthly surveys would otherwise all be fitted for a few cells each.
MIN_UNCOVERED_FRACTION = 0.01


class SideCells(NamedTuple):
    """The values of one side in a window of cells, in the store's unit and sign."""

    heights: np.ndarray  # NaN in unmeasured cells.
    variances: np.ndarray  # The result of `compute_cell_variances`, which is additive over cells.
    surveys: np.ndarray  # The index of each cell's survey in the store.


@dataclass(frozen=True)
class ComparisonSide:
    """The epochs on one side of a comparison. Each cell uses the latest that measured it."""

    models: tuple[Model, ...]  # the latest first
    survey_ids: tuple[str, ...]  # The ids of all the store's surveys, in date order.
    max_gap: float | None

    @property
    def surveys(self) -> list[Survey]:
        """The surveys of all the models."""
        return [survey for model in self.models for survey in model.manifest.surveys]

    def get_survey_indices(self, model: Model) -> np.ndarray:
        """Return the indices in `survey_ids` of the surveys of `model`, in order of date."""
        return np.array(
            [self.survey_ids.index(survey.id) for survey in model.manifest.sort_surveys_by_date()]
        )

    def select_models(
        self, layout: RasterLayout, rows: range, columns: range, *, fill: bool = False
    ) -> np.ndarray:
        """Return the model index, or NO_MODEL, at `rows` and `columns` of `layout`.

        With `fill`, the gaps that a grid would fill also get a model.
        """
        gridders = [Gridder.from_layout(model, layout, self.max_gap) for model in self.models]
        candidates = [(index, gridder.restrict_to_measured()) for index, gridder in enumerate(gridders)]
        if fill:
            # A gap in a later epoch is filled only if no earlier one measured it.
            candidates = [*(candidates if len(candidates) > 1 else ()), *enumerate(gridders)]
        model_indices = np.full((len(rows), len(columns)), NO_MODEL)
        for index, gridder in candidates:
            if (is_unassigned := model_indices == NO_MODEL).any():
                model_indices[is_unassigned & CellBlock(gridder, rows, columns).filled] = index
        return model_indices

    def evaluate_cells(self, layout: RasterLayout, rows: range, columns: range) -> SideCells:
        """Return the measured cells at `rows` and `columns` of `layout`, which is in the store's CRS."""
        model_indices, raster = self.select_models(layout, rows, columns), layout.raster
        result = SideCells(
            np.full(model_indices.shape, np.nan),
            np.zeros((2, *model_indices.shape)),
            np.zeros(model_indices.shape, int),
        )
        for index, model in enumerate(self.models):
            if (mask := model_indices == index).any():
                cells = create_masked_cells(
                    Gridder.from_layout(model, layout, self.max_gap), rows, columns, mask
                )
                result.heights[mask] = cells.heights[mask]
                result.variances[:, mask] = _compute_variances(model, raster.crop(rows, columns))[:, mask]
                result.surveys[mask] = self.get_survey_indices(model)[_find_cell_surveys(cells)[mask]]
        return result


def create_masked_cells(gridder: Gridder, rows: range, columns: range, filled: np.ndarray) -> CellBlock:
    """Return the block of `gridder` at `rows` and `columns`, with only the mask `filled` filled."""
    cells = CellBlock(replace(gridder, shoal_safe=False), rows, columns)
    cells.filled = filled
    return cells


def find_visible_epochs(files: Files, surveys: Sequence[Survey], region: Box) -> list[list[Survey]]:
    """Return the epochs of `surveys` in `region` that later ones do not fully cover, latest first."""
    visible: list[list[Survey]] = []
    for epoch in reversed(group_by_epoch(surveys)):
        if not (in_region := [survey for survey in epoch if region.intersects(np.array([survey.extent]))[0]]):
            continue
        later = [survey for later_epoch in visible for survey in later_epoch]
        if not later or any(
            _estimate_uncovered_fraction(files, survey, later) > MIN_UNCOVERED_FRACTION
            for survey in in_region
        ):
            visible.append(epoch)
    return visible


def select_cell_size(model: Model, surveys: Sequence[Survey]) -> float:
    """Return the cell size for summing `surveys` of `model`: about their finest spacing, in map units."""
    spacings = [get_spacing(model.points.files, survey) for survey in surveys]
    areas = np.array([spacing.along * spacing.across for spacing in spacings])
    mean_area = np.average(areas, weights=[survey.points for survey in surveys])
    # If a coarse resolution or spacing was requested, finer cells would add no detail.
    requested = max(model.frame.requested[name] or 0.0 for name in ("resolution", "spacing"))
    return max(math.sqrt(max(areas.min(), mean_area / MAX_DEFAULT_CELLS_PER_POINT)), requested / 2)


def _estimate_uncovered_fraction(files: Files, survey: Survey, later: Sequence[Survey]) -> float:
    """Return the fraction of the points of `survey` that have no point of `later` nearby."""
    sample = read_sample(files, survey)
    in_extent = np.any([Box(*other.extent).contains(sample) for other in later], axis=0)
    return float(
        np.mean(~in_extent | (load_spacing_map(files, later).find_cells(sample[:, X], sample[:, Y]) < 0))
    )


def _find_cell_surveys(cells: CellBlock) -> np.ndarray:
    """Return the zero-based index of each cell's survey among those of its model.

    If no survey states an accuracy, the index does not matter, and that of the last survey is used.
    """
    surveys = cells.job.model.manifest.surveys
    if len(surveys) == 1 or not any(survey.accuracy for survey in surveys):
        return np.full(cells.shape, len(surveys) - 1)
    survey_indices: np.ndarray = cells.survey_numbers.astype(int) - 1
    return survey_indices


def _compute_variances(model: Model, target: Raster) -> np.ndarray:
    """Return the variances of the cells of `target`, computed at the point spacing of `model`."""
    cell_size = max(select_cell_size(model, model.manifest.surveys), target.resolution)
    box = target.bounds.buffer(variances.HALO * cell_size).intersection(
        Box(*model.manifest.extent).buffer(cell_size)
    )
    raster = Raster.from_extent(box, cell_size)
    heights = model.evaluate_grid(
        raster.compute_x(range(raster.columns)),
        raster.compute_y(range(raster.rows)),
        np.ones(raster.shape, bool),
    )
    sums = np.zeros((2, *raster.shape))
    for x, y, z in _read_active_points(model, raster.bounds):
        cells = np.ravel_multi_index(raster.locate_cells(x, y), raster.shape)
        variances.add_residuals(sums, cells, z - model.evaluate(x, y))
    origin = round(-raster.north / cell_size), round(raster.west / cell_size)
    result = variances.compute_cell_variances(heights, sums, origin, model.frame.noise, model.frame.tolerance)
    rows, columns = raster.locate_cells(
        target.compute_x(range(target.columns)), target.compute_y(range(target.rows))
    )
    cell_variances: np.ndarray = result[:, rows[:, None], columns] * (cell_size / target.resolution) ** 2
    return cell_variances


def _read_active_points(model: Model, box: Box) -> Iterator[np.ndarray]:
    """Yield the fitted points of `model` in `box`, in batches of shape (3, n)."""
    files, lattice_box = model.points.files, box_to_lattice_units(model.frame, box)
    excluded = Regions.from_manifest(files, model.manifest, "exclude")
    for batch in ActivePoints.from_manifest(files, model.manifest, lattice_box).read_batches(lattice_box):
        points = points_to_map_units(model.frame, batch)
        yield points[~excluded.contains(points[:, X], points[:, Y])].T.copy()
