"""The spatial reference of a survey's x, y and z."""

import math
import re
from typing import Any, Literal

from pipeline.settings.inputs import parse_unit
from pipeline.store.record import Record

ZUnit = Literal["m", "ft", "us-ft"]
METRES_PER_Z_UNIT: dict[ZUnit, float] = {"m": 1.0, "ft": 0.3048, "us-ft": 1200 / 3937}
UNIT_NAMES: dict[ZUnit, str] = {"m": "metre", "ft": "foot", "us-ft": "US survey foot"}

# By the pattern of the unit's name. A store supports none of these, so they are converted on reading.
METRES_PER_UNIT = {
    "km|kilomet(er|re)s?": 1000.0,
    "dm|decimet(er|re)s?": 0.1,
    "cm|centimet(er|re)s?": 0.01,
    "mm|millimet(er|re)s?": 0.001,
    "fathoms?": 1.8288,
}


def find_z_unit(metres: float) -> ZUnit | None:
    """Return the height unit whose length is `metres`, or None if there is none."""
    return next(
        (unit for unit, size in METRES_PER_Z_UNIT.items() if math.isclose(size, metres, rel_tol=1e-7)), None
    )


class Reference(Record):
    """A coordinate system, and the datum, unit and sign of heights. Unspecified fields are None."""

    crs: str | None = None  # WKT
    datum: str | None = None  # The vertical datum, by its EPSG name if it has one.
    z_unit: ZUnit | None = None
    positive: Literal["up", "down"] | None = None
    epoch: float | None = None  # The decimal year of the coordinates, on a dynamic datum.

    @property
    def up_sign(self) -> int:
        """The sign of an upward change in z: 1 for heights, and -1 for depths."""
        return -1 if self.positive == "down" else 1


class Transformation(Record):
    """A PROJ coordinate operation that was applied to a survey."""

    name: str
    accuracy: float | None  # in metres, if it is known
    pipeline: str  # The PROJ pipeline string, which `cct` can run.
    epoch: float | None = None  # the decimal year that it was run for, if it changes with time


def get_metres_per_unit(units: Any) -> float | None:
    """Return the length in metres of the unit named `units`, or None if it is not a known length."""
    if known := parse_unit(units):
        return METRES_PER_Z_UNIT[known]
    return next(
        (size for name, size in METRES_PER_UNIT.items() if re.fullmatch(name, str(units).strip().lower())),
        None,
    )


def get_stored_unit(units: Any) -> Any:
    """Return the unit in which heights in `units` are stored, or None if it is not a known length."""
    return parse_unit(units) or ("m" if get_metres_per_unit(units) else None)


def get_stored_unit_factor(units: Any) -> float:
    """Return the factor that converts heights from `units` to `get_stored_unit(units)`."""
    return 1.0 if parse_unit(units) else get_metres_per_unit(units) or 1.0
