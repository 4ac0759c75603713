"""The change between a later surface and a base, and how much of it is noise, in cells and at points."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, override

import numpy as np
import shapely

from pipeline.crs.view import View
from pipeline.products.prediction import Predictor
from pipeline.products.rasters.cells import CellBlock
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layers import LAYERS
from pipeline.products.rasters.layout import RasterLayout
from pipeline.products.volumes import significance
from pipeline.products.volumes.sides import NO_MODEL, ComparisonSide, create_masked_cells
from pipeline.products.volumes.significance import SharedErrors
from pipeline.runtime.engine import Engine
from pipeline.settings import Layer
from pipeline.spatial.boxes import Box
from pipeline.spatial.raster import Raster
from pipeline.spatial.sampling import restrict_sample
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid, Window
from pipeline.spatial.variogram import Blocks
from pipeline.store.manifest import Manifest
from pipeline.surface.model import Model
lazy from pipeline.products.uncertainty.deviations import predict_deviations

# An exact base: a function from x and y, of shape (n,), to heights, with NaN where it is undefined.
Heights = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Stable ground is sampled in this many squares of this many cells a side, which bounds the cost. It is sought
# within one such side of the polygons.
SAMPLE_WINDOW_COUNT, SAMPLE_WINDOW_SIDE = 16, 192


class ChangeCells(NamedTuple):
    """The change in a window of cells. Heights are in the store's unit and sign."""

    difference: np.ndarray  # later minus base, and NaN unless both are measured
    variances: np.ndarray  # Shape (2, rows, columns): for confidence intervals, and for significance tests.
    surveys: np.ndarray  # Each cell's survey index, for the later side and then for any base side.

    def crop(self, slices: tuple[slice, slice]) -> ChangeCells:
        """Return the cells in the row and column `slices`."""
        return ChangeCells(*(values[..., *slices] for values in self))


@dataclass(frozen=True)
class Comparison:
    """A later surface and a base, on a raster in the store's CRS.

    The raster is independent of any output, so an output's cells do not affect volumes.
    """

    later: ComparisonSide
    base: ComparisonSide | Heights
    layout: RasterLayout
    manifest: Manifest  # The manifest of the whole store.
    shared_errors: SharedErrors = field(default_factory=SharedErrors)

    @classmethod
    def from_region(
        cls,
        region: Box,
        cell_size: float,
        later: ComparisonSide,
        base: ComparisonSide | Heights,
        manifest: Manifest,
    ) -> Comparison:
        """Compare `later` with `base` over `region`, on cells of `cell_size` map units."""
        layout = RasterLayout(
            View(manifest.reference),
            Raster.from_extent(region, cell_size),
            region,
            (cell_size, cell_size),
            None,
        )
        return cls(later, base, layout, manifest)

    @property
    def raster(self) -> Raster:
        """The cells of the comparison."""
        return self.layout.raster

    @property
    def tiles(self) -> TileGrid:
        """The blocks of the raster, with the halo of the significance test."""
        return TileGrid(BLOCK_SIDE, significance.HALO, bounds=self.raster.window)

    @property
    def height_scale(self) -> float:
        """The upward length of one stored height unit, in map units. It is negative for depths."""
        return Gridder.from_layout(self.later.models[0], self.layout, 0.0).height_scale

    def compute_change(self, window: Window) -> ChangeCells:
        """Return the later surface minus the base in `window`, with its variances."""
        rows, columns = window.ranges
        later = self.later.evaluate_cells(self.layout, rows, columns)
        if not (is_measured := np.isfinite(later.heights)).any():
            side_count = 1 + isinstance(self.base, ComparisonSide)
            return ChangeCells(later.heights, later.variances, np.array([later.surveys] * side_count))
        if isinstance(self.base, ComparisonSide):
            base = self.base.evaluate_cells(self.layout, rows, columns)
            return ChangeCells(
                later.heights - base.heights,
                later.variances + base.variances,
                np.array([later.surveys, base.surveys]),
            )
        x, y = np.meshgrid(self.raster.compute_x(columns), self.raster.compute_y(rows))
        difference = later.heights.copy()
        difference[is_measured] -= self.base(x[is_measured], y[is_measured])
        return ChangeCells(difference, later.variances, later.surveys[None])

    def compute_change_and_signs(self, window: Window) -> tuple[ChangeCells, np.ndarray]:
        """Return the change in `window`, and its sign where it is significant."""

        def test_change(outer: Window) -> list[np.ndarray]:
            change = self.compute_change(outer)
            return [
                *change,
                significance.compute_change_signs(
                    change.difference, change.variances[1], self.shared_errors, self.raster.resolution
                ),
            ]

        *change, signs = self.tiles.map_overlap(test_change, window)
        return ChangeCells(*change), signs

    def sample_cells(self, engine: Engine, areas: Sequence[Any]) -> Blocks:
        """Return the difference in the measured cells whose centres are in the disjoint Shapely `areas`."""
        return Blocks.concatenate(engine.map("noise", _sample_area, areas, self))


def find_window(raster: Raster, polygon: Any | None) -> Window:
    """Return the cells of `raster` that the bounds of `polygon` touch, or all of them for None."""
    if polygon is None:
        return raster.window
    box = Box(*polygon.bounds)
    (top, bottom), (left, right) = raster.locate_cells(np.array(box[::2]), np.array(box[:0:-2]))
    return Window.from_box((left, top, right, bottom))


def select_sample_areas(sample: np.ndarray, area: Any, cell_size: float) -> list[Any]:
    """Return a few squares of cells of `cell_size`, clipped to the Shapely `area`.

    They are chosen uniformly, first among those that hold points of the survey's `sample` (n, 2 or more).
    """
    squares = TileGrid(SAMPLE_WINDOW_SIDE * cell_size, origin=area.bounds[:2])
    columns, rows = squares.locate_points(*restrict_sample(sample, area).T)
    tiles = list(dict.fromkeys(zip(columns.tolist(), rows.tolist(), strict=True)))[:SAMPLE_WINDOW_COUNT]
    return [part for tile in tiles if (part := area.intersection(shapely.box(*squares.get_box(tile)))).area]


def _sample_area(area: Any, comparison: Comparison) -> Blocks:
    raster = comparison.raster
    change = comparison.compute_change(window := find_window(raster, area))
    x, y = np.meshgrid(raster.compute_x(window.columns), raster.compute_y(window.rows))
    mask = np.isfinite(change.difference) & shapely.contains_xy(area, x, y)
    areas = np.full(mask.sum(), raster.resolution**2)
    return Blocks(
        np.column_stack([x[mask], y[mask]]), areas, change.difference[mask], change.variances[0, mask]
    )


@dataclass(frozen=True, kw_only=True)
class DifferenceModel(Model):
    """One epoch's surface minus a base."""

    base: Model | Heights

    @override
    def evaluate(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        difference: np.ndarray = super().evaluate(x, y) - (
            self.base.evaluate if isinstance(self.base, Model) else self.base
        )(x, y)
        return difference

    def compute_deviations(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the standard deviation of the difference at `x` and `y`, of shape (n,)."""
        later_deviations = predict_deviations(Model(**_get_fields(self, Model)), x, y)
        return (
            np.hypot(later_deviations, predict_deviations(self.base, x, y))
            if isinstance(self.base, Model)
            else later_deviations
        )


@dataclass(frozen=True)
class ChangeGridder(Gridder):
    """A gridder whose elevation is the later surface minus the base.

    Layers that are derived from points use those of the later side.
    """

    is_difference: ClassVar[bool] = True
    comparison: Comparison = field(kw_only=True)

    @classmethod
    def from_gridder(cls, gridder: Gridder, comparison: Comparison) -> ChangeGridder:
        """Return a gridder of `comparison` with the layout and settings of `gridder`."""
        return cls(**_get_fields(gridder, Gridder), comparison=comparison)

    @override
    def list_coverage_gridders(self) -> list[Gridder]:
        later = self.comparison.later
        return [Gridder.from_layout(model, self.layout, later.max_gap) for model in later.models]

    @override
    def compute_layers(self, names: Sequence[Layer], rows: range, columns: range) -> list[np.ndarray]:
        shape = len(rows), len(columns)
        dtypes = [np.dtype(LAYERS[name].dtype) for name in names]
        layers = [np.full(shape, np.nan if dtype.kind == "f" else 0, dtype) for dtype in dtypes]
        side_model_indices = [
            side.select_models(self.layout, rows, columns, fill=True) for side in _list_sides(self.comparison)
        ]
        for later, difference, mask in _iterate_model_pairs(self.comparison, side_model_indices):
            cells = create_masked_cells(replace(self, model=difference), rows, columns, mask)
            for name, layer in zip(names, layers, strict=True):
                layer[mask] = self._compute_layer(name, cells, later)[mask]
        return layers

    def _compute_layer(self, name: Layer, cells: CellBlock, later: Model) -> np.ndarray:
        difference, z_scale = cells.job.model, self.layout.view.z_scale
        assert isinstance(difference, DifferenceModel)
        match name:
            case "elevation":
                elevation: np.ndarray = z_scale * cells.evaluate(difference.evaluate)
                return elevation
            case "uncertainty":
                deviations: np.ndarray = abs(z_scale) * cells.evaluate(difference.compute_deviations)
                return deviations
            case "significant":
                return cells.evaluate(self._compute_signs)
            case "slope" | "aspect" | "hillshade":
                return LAYERS[name].compute(cells)
        values = LAYERS[name].compute(
            create_masked_cells(replace(self, model=later), cells.rows, cells.columns, cells.filled)
        )
        return (
            np.append(0, self.comparison.later.get_survey_indices(later) + 1)[values]
            if name == "survey"
            else values
        )

    def _compute_signs(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return 1 for fill and -1 for cut beyond noise, 0 for neither, and NaN where it was not measured."""
        result, up_sign = np.full(len(x), np.nan), self.comparison.manifest.reference.up_sign
        for indices, window, cell_indices in self.comparison.raster.group_points(x, y, BLOCK_SIDE):
            change, signs = self.comparison.compute_change_and_signs(window)
            result[indices] = np.where(
                np.isnan(change.difference[cell_indices]), np.nan, up_sign * signs[cell_indices]
            )
        return result


class ChangePredictor(Predictor):
    """A predictor of the later surface minus the base, wherever a change map has a value."""

    def __init__(self, comparison: Comparison, clipped: RasterLayout | None) -> None:
        super().__init__(comparison.later.models[0], comparison.later.max_gap, clip_layout=clipped)
        self.comparison = comparison

    @override
    def _compute_columns(self, x: np.ndarray, y: np.ndarray, *, uncertainty: bool) -> list[np.ndarray]:
        comparison, is_finite = self.comparison, np.isfinite(x) & np.isfinite(y)
        defaults = np.where(is_finite & (self.max_gap == math.inf), 0, NO_MODEL)
        side_model_indices = [defaults.copy() for _ in _list_sides(comparison)]
        for indices, window, cell_indices in comparison.raster.group_points(x, y, BLOCK_SIDE):
            for side, model_indices in zip(_list_sides(comparison), side_model_indices, strict=True):
                model_indices[indices] = side.select_models(comparison.layout, *window.ranges, fill=True)[
                    cell_indices
                ]
        result = [np.full(len(x), np.nan) for _ in range(1 + uncertainty)]
        for _, difference, mask in _iterate_model_pairs(comparison, side_model_indices):
            for column, evaluate in zip(
                result, (difference.evaluate, difference.compute_deviations), strict=False
            ):
                column[mask] = evaluate(x[mask], y[mask])
        return result


def _list_sides(comparison: Comparison) -> list[ComparisonSide]:
    return [side for side in (comparison.later, comparison.base) if isinstance(side, ComparisonSide)]


def _iterate_model_pairs(
    comparison: Comparison, side_model_indices: list[np.ndarray]
) -> Iterator[tuple[Model, DifferenceModel, np.ndarray]]:
    """Yield each later model, its difference from a base, and the mask where that pair applies.

    `side_model_indices` has the result of `select_models` for each side.
    """
    bases = comparison.base.models if isinstance(comparison.base, ComparisonSide) else (comparison.base,)
    base_indices = (
        side_model_indices[1] if len(side_model_indices) > 1 else np.zeros_like(side_model_indices[0])
    )
    is_known = (side_model_indices[0] != NO_MODEL) & (base_indices != NO_MODEL)
    pairs = np.where(is_known, side_model_indices[0] * len(bases) + base_indices, NO_MODEL)
    for pair in np.flatnonzero(np.bincount(pairs[is_known])):
        later, base = comparison.later.models[pair // len(bases)], bases[pair % len(bases)]
        yield later, DifferenceModel(**_get_fields(later, Model), base=base), pairs == pair


def _get_fields(record: object, kind: type[Model | Gridder]) -> dict[str, Any]:
    return {item.name: getattr(record, item.name) for item in fields(kind)}
