"""Computing any window of an output's layers from a fitted model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeline.crs.systems import get_height_unit, get_horizontal_unit
from pipeline.crs.view import View
from pipeline.products.rasters.cells import CellBlock, GriddingJob
from pipeline.products.rasters.layers import LAYERS, check_layers
from pipeline.products.rasters.layout import RasterLayout, compute_default_cell_size, plan_layout
from pipeline.settings import GridSettings, Layer
from pipeline.spatial.boxes import Box
from pipeline.spatial.raster import Raster
from pipeline.store.manifest import Manifest
from pipeline.store.reference import Reference
from pipeline.surface.model import Model


@dataclass(frozen=True)
class Gridder(GriddingJob):
    """Computes the layers of `model` on the cells of `layout`."""

    is_difference: ClassVar[bool] = False  # Whether the elevation layer is a difference from a base.

    @classmethod
    def plan(
        cls, model: Model, manifest: Manifest, resolution: float | None, settings: GridSettings
    ) -> Gridder:
        """Return the gridder of `model` on the layout that `settings` request for the surveys in `manifest`.

        `resolution` is in the output's map units, and None selects the default.
        """
        check_layers(settings.layers)
        layout = plan_layout(
            model.files,
            manifest,
            resolution,
            compute_default_cell_size(model.points.files, manifest),
            settings,
        )
        return cls.from_layout(model, layout, settings.max_gap, shoal_safe=settings.shoal_safe)

    @classmethod
    def from_layout(
        cls, model: Model, layout: RasterLayout, max_gap: float | None, *, shoal_safe: bool = False
    ) -> Gridder:
        """Return the gridder of `model` on an existing `layout`.

        `max_gap` is in map units, and None selects the default. With `shoal_safe`, no cell is below its
        highest point.
        """
        gap = _compute_input_grid_gap(model.manifest, layout) if max_gap is None else max_gap
        store_reference = model.manifest.reference
        horizontal_unit = get_horizontal_unit(store_reference.crs)
        height_scale = store_reference.up_sign * (
            (get_height_unit(store_reference) or horizontal_unit) / horizontal_unit
            if horizontal_unit
            else 1.0
        )
        return cls(model, layout, gap, shoal_safe, height_scale)

    @property
    def raster(self) -> Raster:
        """The output's grid."""
        return self.layout.raster

    @property
    def reference(self) -> Reference:
        """The output's spatial reference."""
        return self.layout.view.reference

    def list_coverage_gridders(self) -> list[Gridder]:
        """Return gridders whose filled cells together include all of this one's."""
        return [self]

    def compute_layers(self, names: Sequence[Layer], rows: range, columns: range) -> list[np.ndarray]:
        """Return an array of shape (len(`rows`), len(`columns`)) for each layer in `names`."""
        cells = CellBlock(self, rows, columns)
        return [LAYERS[name].compute(cells) for name in names]


def _compute_input_grid_gap(manifest: Manifest, layout: RasterLayout) -> float | None:
    """Return the gap limit that spans an input raster's cells but not its empty ones.

    Return None unless that raster is the only survey.
    """
    survey = manifest.surveys[0]
    if len(manifest.surveys) > 1 or not (grid := survey.grid):
        return None
    x_scale, y_scale = View.from_reference(manifest.reference, grid.crs).compute_unit_lengths(
        Box(*survey.extent)
    )
    width, height = grid.width * x_scale, grid.height * y_scale
    is_copy = np.allclose(layout.cell_size, (width, height), rtol=1e-6) and not layout.view.crs_pair_2d
    # On other cells the raster's centres are rounded to the output's, which widens the gaps between them.
    return 0.0 if is_copy else math.hypot(width, height) + 2 * min(max(layout.cell_size), max(width, height))
