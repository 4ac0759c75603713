"""The layers that an output can contain. A new layer needs only an entry in `LAYERS`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.errors import TerrafitError
from pipeline.products.rasters.cells import CellBlock
from pipeline.products.rasters.writers.overviews import Resampling
from pipeline.settings.outputs import RATE_LAYERS
from pipeline.surface.model import Model
lazy from pipeline.products.lines import compute_separation, require_lines

# Placeholders for the output's height unit. `HEIGHT` also follows the output's sign convention.
HEIGHT, HEIGHT_DIFFERENCE, HEIGHT_RATE = "height", "height difference", "height per year"
SUN_AZIMUTH, SUN_ALTITUDE = np.radians(315), np.radians(45)
MAX_FLAT_GRADIENT = np.finfo(np.float32).eps  # A cell whose gradient is at most this has no aspect.


class LayerDefinition(NamedTuple):
    """How a layer is computed, described and stored."""

    compute: Callable[[CellBlock], np.ndarray]
    description: str
    unit: str
    dtype: type = np.float64
    is_default: bool = False  # Whether Zarr and NetCDF outputs include it by default.
    resampling: Resampling = "mean"  # The method for overviews, if heights are positive up.


def _compute_slope(cells: CellBlock) -> np.ndarray:
    slope: np.ndarray = np.degrees(np.arctan(np.hypot(*cells.gradient)))
    return slope


def _compute_aspect(cells: CellBlock) -> np.ndarray:
    east, north = cells.gradient
    return np.where(
        np.hypot(east, north) > MAX_FLAT_GRADIENT, np.degrees(np.arctan2(-east, -north)) % 360, np.nan
    )


def _compute_hillshade(cells: CellBlock) -> np.ndarray:
    east, north = cells.gradient
    sunward_gradient = east * np.sin(SUN_AZIMUTH) + north * np.cos(SUN_AZIMUTH)
    illumination = (np.sin(SUN_ALTITUDE) - np.cos(SUN_ALTITUDE) * sunward_gradient) / np.sqrt(
        1 + east**2 + north**2
    )
    brightness: np.ndarray = 1 + 254 * np.maximum(illumination, 0)
    return brightness


def _compute_separation(cells: CellBlock) -> np.ndarray:
    model, layout = cells.job.model, cells.job.layout
    require_lines(model.manifest, "The layer separation")
    separation: np.ndarray = abs(layout.view.z_scale) * cells.evaluate(
        partial(compute_separation, model, max(layout.cell_size))
    )
    return separation


def _compute_canopy_height(cells: CellBlock) -> np.ndarray:
    heights: np.ndarray = cells.job.layout.view.reference.up_sign * (cells.top_heights - cells.heights)
    return heights


def _raise_missing_base(_cells: CellBlock) -> np.ndarray:
    raise TerrafitError(
        "The layer significant belongs to a change map. Give --minus, or leave the layer out."
    )


LAYERS = {
    "elevation": LayerDefinition(
        lambda cells: cells.heights, "surface at the cell's centre", HEIGHT, is_default=True
    ),
    "uncertainty": LayerDefinition(
        lambda cells: cells.deviations,
        "standard deviation of the elevation's error",
        HEIGHT_DIFFERENCE,
        is_default=True,
    ),
    "count": LayerDefinition(
        lambda cells: cells.counts, "fitted points in the cell", "1", np.uint32, is_default=True
    ),
    "slope": LayerDefinition(_compute_slope, "slope from the horizontal", "degree"),
    "aspect": LayerDefinition(
        _compute_aspect,
        "downhill direction, clockwise from the grid's north",
        "degree",
        resampling="circular_mean",
    ),
    "hillshade": LayerDefinition(
        _compute_hillshade, "brightness from 1 to 255, lit from the north-west at 45 degrees", "1"
    ),
    "survey": LayerDefinition(
        lambda cells: cells.survey_numbers,
        "survey that sets the cell, from 1 in `surveys`",
        "1",
        np.uint32,
        resampling="mode",
    ),
    "highest": LayerDefinition(
        lambda cells: cells.extremes[1], "highest point in the cell", HEIGHT, resampling="max"
    ),
    "lowest": LayerDefinition(
        lambda cells: cells.extremes[0], "lowest point in the cell", HEIGHT, resampling="min"
    ),
    "dsm": LayerDefinition(
        lambda cells: cells.top_heights, "top of the plants, buildings and ground", HEIGHT
    ),
    "chm": LayerDefinition(
        _compute_canopy_height, "height of the dsm above the elevation", HEIGHT_DIFFERENCE
    ),
    "separation": LayerDefinition(
        _compute_separation, "height of the highest line above the lowest, as measured", HEIGHT_DIFFERENCE
    ),
    "rate": LayerDefinition(
        lambda cells: cells.trend[0], "change in elevation per year, over all epochs", HEIGHT_RATE
    ),
    "rate_uncertainty": LayerDefinition(
        lambda cells: cells.trend[1], "standard deviation of the rate's error", HEIGHT_RATE
    ),
    "significant": LayerDefinition(
        _raise_missing_base, "1 for fill and -1 for cut beyond noise, and otherwise 0", "1", resampling="mode"
    ),
}
CANOPY_LAYERS = {"dsm", "chm"}


def list_available_layers(model: Model) -> list[str]:
    """Return the names of the layers that `model` can produce.

    "uncertainty" needs a basis that supports hold-out fits. "significant" and the rates need other
    surfaces besides `model`.
    """
    unavailable = {"significant", *RATE_LAYERS} | (
        set() if model.basis.supports_holdout_fits else {"uncertainty"}
    )
    # Without non-ground returns the DSM equals the elevation, and format 1 did not store their heights.
    if {survey.format > 1 for survey in model.manifest.surveys if survey.nonground} != {True}:
        unavailable |= CANOPY_LAYERS
    if not any(survey.has_overlapping_lines for survey in model.manifest.surveys):
        unavailable.add("separation")
    return [name for name in LAYERS if name not in unavailable]


def check_layers(names: Sequence[str] | None) -> None:
    """Raise `TerrafitError` if one of `names` is not in `LAYERS`."""
    if unknown := [name for name in names or () if name not in LAYERS]:
        raise TerrafitError(f"There is no layer called {unknown[0]!r}. The layers are {', '.join(LAYERS)}.")
