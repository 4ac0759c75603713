"""What an output holds: its cells, its contours and the surveys that it shows."""

import datetime as dt
from collections.abc import Callable
from itertools import pairwise
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, WrapValidator, field_validator

from pipeline.settings.base import Finite, SettingsGroup, parse_list
from pipeline.settings.constraints import ShapeFiles
from pipeline.settings.inputs import Crs, TransformSettings

Layer = str  # A key of LAYERS in products/rasters/layers.py.
Layers = Annotated[tuple[Layer, ...], BeforeValidator(parse_list), Field(min_length=1)]
RATE_LAYERS = {"rate", "rate_uncertainty"}  # These need a fit of each epoch.
MAX_FLOAT32 = 3.4028235e38


# The minimum step between two levels, in height units. It is finer than any survey measures.
MIN_INTERVAL = 0.001


class ArrayRaster(str):
    """An xarray object in place of a raster's name. Messages and metadata show it as the name of its type."""

    data: Any
    # Two arrays have the same text, so only an instance equals itself.
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Copy only the text, since tasks that are sent the settings never read the array."""
        return str, (str(self),)


def _accept_array(value: Any, validate: Callable[[Any], Any]) -> Any:
    if hasattr(value, "coords") and hasattr(value, "dims"):
        if value.dims:
            raster = ArrayRaster(type(value).__name__)
            raster.data = value
            return raster
        value = value.values[()]  # A reduction such as `dem.min()` gives a level, and a time gives a date.
    return value if isinstance(value, ArrayRaster) else validate(value)


type OrArray[Name] = Annotated[Name, WrapValidator(_accept_array), PlainSerializer(lambda value: value)]


class GridSettings(TransformSettings):
    """The cells and layers of a raster output."""

    bounds: tuple[Finite, Finite, Finite, Finite] | None = Field(
        None, description="Outer edges of the raster: W S E N. Default: the points' extent, snapped outward."
    )
    max_gap: float | None = Field(
        None,
        ge=0,
        description="Fill gaps narrower than this; inf fills all. Default: as is usual at each place.",
    )
    layers: Layers | None = Field(
        None, description="Such as elevation,slope,hillshade,count. A GeoTIFF has elevation alone by default."
    )
    to_crs: Crs | None = Field(
        None, description="The output's coordinate system, which --resolution and --bounds are then in."
    )
    like: OrArray[Path] | None = Field(None, description="Copy this raster's cells and coordinate system.")
    clip: str | Path | None = Field(
        None,
        description="Use only the ground inside these polygons: a GeoJSON, GeoPackage or shapefile, or WKT.",
    )
    tiles: int | None = Field(None, ge=16, description="Write GeoTIFFs of this many cells a side, and a VRT.")
    tile_index: str | Path | None = Field(
        None, description="Write a GeoTIFF for each polygon of this vector file, under its name, and a VRT."
    )
    nodata: float | None = Field(None, description="The value of empty cells. Default: NaN.")
    shoal_safe: bool = Field(default=False, description="Never put a cell below its highest point.")

    @field_validator("bounds")
    @classmethod
    def _check_bounds(cls, bounds: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if bounds and not (bounds[0] < bounds[2] and bounds[1] < bounds[3]):
            raise ValueError("the order is west, south, east, north, with west < east and south < north")
        return bounds

    @field_validator("nodata")
    @classmethod
    def _check_nodata(cls, nodata: float | None) -> float | None:
        if nodata and abs(nodata) > MAX_FLOAT32:
            raise ValueError("it must fit in a 32-bit float")
        return nodata


def _to_text(value: Any) -> Any:
    """Accept a date, a level or a path from Python or TOML, as the command line would spell it."""
    is_convertible = isinstance(value, dt.date | Real | PathLike) or type(value).__name__ == "datetime64"
    return str(value) if is_convertible and not isinstance(value, bool) else value


Text = Annotated[str, Field(min_length=1), BeforeValidator(_to_text)]


class ChangeSettings(SettingsGroup):
    """Which surveys an output shows, and what it is measured from."""

    as_of: Text | None = Field(
        None, description="Show the surface as it was after this survey, or on this date."
    )
    minus: OrArray[Text] | None = Field(
        None,
        description="Measure from this base: a survey, a date, a level, a raster, a LandXML or DXF design, "
        "toe for the surface across the edge of each --clip polygon, or lowest for that edge's lowest level.",
    )


class AlignSettings(SettingsGroup):
    """Whether a new survey is shifted onto the earlier ones, and which ground did not change."""

    align: bool = Field(
        default=False,
        description="Shift this survey onto the earlier surface, by the ground that did not change.",
    )
    stable: ShapeFiles | None = Field(
        None,
        description="Polygons of ground that did not change, for --align and for the errors of a difference. "
        "Default: the ground where the surveys agree.",
    )


class MeshSettings(SettingsGroup):
    """How closely a mesh follows the surface."""

    max_error: Finite | None = Field(
        None,
        ge=MIN_INTERVAL,
        description="The most that the mesh may differ from the surface at the cells' centres, in the "
        "output's height unit. Default: twice the noise, between a tenth and a half of the point spacing.",
    )


class ContourSettings(SettingsGroup):
    """Which contours to trace."""

    interval: Finite | None = Field(
        None, description="The height between contours, in the output's height unit."
    )
    base_contour: Finite = Field(
        0.0, ge=-1e6, le=1e6, description="The level that intervals are counted from."
    )
    index_every: int = Field(
        5, ge=0, le=1000, description="Mark one contour in this many as an index; 0 marks none."
    )
    levels: Annotated[tuple[Finite, ...], BeforeValidator(parse_list), Field(min_length=1)] | None = Field(
        None, description="Draw these levels, such as 2,5,10,20, in place of an interval."
    )
    min_length: Finite | None = Field(
        None,
        ge=0,
        description="Leave out lines shorter than this; 0 keeps all. Default: leave out the loops that are "
        "small in both size and relief.",
    )
    simplify: Finite | None = Field(
        None, ge=0, description="Remove vertices, moving no line by more than this. Lines still never cross."
    )

    @field_validator("interval")
    @classmethod
    def _check_interval(cls, interval: float | None) -> float | None:
        if interval is not None and interval < MIN_INTERVAL:
            raise ValueError(f"it must be at least {MIN_INTERVAL}")
        return interval

    @field_validator("levels")
    @classmethod
    def _check_levels(cls, levels: Any) -> Any:
        ordered = levels and tuple(sorted(set(levels)))
        if ordered and any(round(high - low, 9) < MIN_INTERVAL for low, high in pairwise(ordered)):
            raise ValueError(f"they must be at least {MIN_INTERVAL} apart")
        return ordered
