"""How inputs are read, and what is known of a survey beyond its points."""

import datetime as dt
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from pipeline.paths.presence import exists
from pipeline.settings.base import Finite, Positive, SettingsGroup, accept_booleans, parse_list

UNIT_SPELLINGS = {
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), "m"),
    **dict.fromkeys(("ft", "foot", "feet", "ift", "internationalfoot", "internationalfeet"), "ft"),
    **dict.fromkeys(("usft", "ftus", "sft", "footus", "usfeet", "ussurveyfoot", "ussurveyfeet"), "us-ft"),
}
MIN_CHUNK_SIZE = 100


Classes = Annotated[tuple[Annotated[int, Field(ge=0, le=255)], ...], Field(min_length=1)]


def parse_unit(text: object) -> Any:
    """Return the height unit that `text` spells, which is "m", "ft" or "us-ft", or else None."""
    return UNIT_SPELLINGS.get("".join(filter(str.isalpha, str(text).lower())))


def _parse_offset(value: Any) -> float | Path:
    try:
        number = float(value)
    except TypeError, ValueError:
        if isinstance(value, str | os.PathLike) and exists(path := Path(value).expanduser()):
            return path
        raise ValueError("it is neither a number nor a raster file that exists") from None
    if not math.isfinite(number):
        raise ValueError("it must be finite")
    return number


Offset = Annotated[float | Path, BeforeValidator(_parse_offset)]
Crs = Annotated[str, Field(min_length=1), BeforeValidator(str)]
ZUnit = Annotated[Literal["m", "ft", "us-ft"], BeforeValidator(lambda text: parse_unit(text) or text)]


class TransformSettings(SettingsGroup):
    """The limit on a change of datum, which inputs and outputs share."""

    transform_accuracy: float | None = Field(
        None,
        ge=0,
        description="Accept a change of datum that is good to this many metres, and refuse a worse one. "
        "Default: refuse one that is worse than a cell, if a missing grid would improve it.",
    )


class DatumSettings(TransformSettings):
    """The coordinate system, unit and datum of the inputs."""

    crs: Crs | None = Field(
        None, description="The inputs' coordinate system, such as EPSG:32610. It overrides their headers."
    )
    z_unit: ZUnit | None = Field(
        None, description="The unit of the inputs' heights: m, ft or us-ft. It overrides their headers."
    )
    z_offset: Offset | None = Field(
        None,
        description="Raise the inputs that are on another vertical datum by this much, or by a raster's "
        "value at each point.",
    )


class ClassSettings(SettingsGroup):
    """Which of a survey's returns are fitted, and whether terrafit classifies the ground among them."""

    classes: Classes | Literal["all"] | None = Field(
        None,
        description="LAS classes to fit, such as 2,9, or all. "
        "Default: ground and seabed, with water that has no seabed under it.",
    )
    classify: Annotated[Literal["auto", "always", "never"], accept_booleans("always", "never")] = Field(
        "auto", description="Whether to find the ground: auto does where points have no ground class."
    )
    model: Path | None = Field(
        None, description="Find the ground with a model from `classify --save-model`. Default: the built-in."
    )
    soundings: Annotated[Literal["auto", "yes", "no"], accept_booleans("yes", "no")] = Field(
        "auto", description="Whether the points are soundings, which are neither classified nor flattened."
    )

    @field_validator("classes", mode="wrap")
    @classmethod
    def _parse_classes(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value if isinstance(value, str) and value == "all" else parse_list(value))
        except ValidationError:
            raise ValueError("give LAS class numbers from 0 to 255, such as 2,9, or all") from None


def _parse_columns(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{role}={column}" for role, column in value.items()]
    entries = value.split(",") if isinstance(value, str) else value
    return [str(entry).strip() for entry in entries] if isinstance(entries, list | tuple) else value


def _parse_numbers(value: Any) -> Any:
    return [value] if isinstance(value, float) else parse_list(value)


class InputSettings(ClassSettings, DatumSettings):
    """How a survey's files are read."""

    columns: Annotated[tuple[str, ...], BeforeValidator(_parse_columns)] | None = Field(
        None,
        description="A table's columns by name or number, such as x=3,y=2,z=Level. "
        "Other roles: lon, lat, depth, class, line, weight, sigma.",
    )
    adjust_lines: Annotated[Literal["auto", "no"], accept_booleans("auto", "no")] = Field(
        "auto", description="Whether to remove the significant vertical offsets of flight lines and tracks."
    )
    input_layer: str | None = Field(None, description="The layer to read, in a vector file that has several.")
    input_nodata: Annotated[tuple[Finite, ...], BeforeValidator(_parse_numbers)] | None = Field(
        None, description="Heights that mark a missing point, such as 0,-99, besides -9999 and the like."
    )
    chunk_size: int = Field(
        1 << 21, ge=MIN_CHUNK_SIZE, le=1 << 26, description="Points that one task reads or sorts."
    )


class SurveySettings(SettingsGroup):
    """What is known of a survey beyond its points."""

    date: dt.datetime | None = Field(
        None, description="When the survey was made, such as 2024-05-31. Default: after those already there."
    )
    accuracy: Positive | None = Field(
        None, description="Standard deviation of the survey's heights, which weighs it against others."
    )
    priority: int = Field(
        0, description="Where surveys overlap, a higher number wins, whatever their dates and accuracies."
    )

    @field_validator("date", mode="before")
    @classmethod
    def _parse_date(cls, date: Any) -> Any:
        """Pydantic would read 2024 or 20240531 as seconds since 1970."""
        try:
            return dt.datetime.fromisoformat(str(date)) if isinstance(date, str | int | float) else date
        except ValueError:
            raise ValueError("write the year, the month and the day, as in 2024-05-31") from None

    @field_validator("date")
    @classmethod
    def _convert_to_utc(cls, date: dt.datetime | None) -> dt.datetime | None:
        return date.astimezone(dt.UTC).replace(tzinfo=None) if date and date.tzinfo else date
