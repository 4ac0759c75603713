"""Selection, accuracy checks and execution of PROJ transformations, and the search for their grid files."""

import math
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np
lazy from pyproj import CRS, Transformer, datadir
lazy from pyproj.aoi import AreaOfInterest
lazy from pyproj.crs import CoordinateOperation  # type: ignore[attr-defined]
lazy from pyproj.exceptions import ProjError
lazy from pyproj.transformer import TransformerGroup

from pipeline.crs.systems import (
    ELLIPSOID,
    WGS84,
    get_horizontal_crs,
    get_transformer,
    get_vertical_crs,
    get_vertical_datum,
    has_same_horizontal_datum,
    parse_crs,
)
from pipeline.errors import TerrafitError, emit_notice

# pyproj's wheel has no grids, and searches only its own directory and the user's. These are where conda,
# Homebrew, a source build and a Linux distribution install them.
DEFAULT_GRID_DIRECTORIES = (
    f"{sys.prefix}/share/proj",
    f"{sys.prefix}/Library/share/proj",
    "/opt/homebrew/share/proj",
    "/usr/local/share/proj",
    "/usr/share/proj",
)
_search_path_lock = threading.RLock()


WGS84_ACCURACY = 4.0  # In metres. EPSG assigns this accuracy to datums that it treats as equal to WGS 84.
# A datum shift with an error of this many metres or more gets a notice at any cell size. It also substitutes
# for an unknown cell size. A heuristic: the typical cell size of airborne LiDAR.
NOTICE_ACCURACY = 1.0
# In degrees (about 10 m): the half-width of the area of interest that is passed to PROJ.
AREA_OF_INTEREST_RADIUS = 1e-4
GRID_PATTERN = re.compile(r'(grids|file|model)=("[^"]*"|\S+)')  # Matches a grid file in a PROJ pipeline.
TRIVIAL_STEP_PATTERN = re.compile(r"axis order change|Conversion from|Null geographic offset")


@contextmanager
def _extend_grid_search_path() -> Iterator[None]:
    """Temporarily add PROJ_DATA and DEFAULT_GRID_DIRECTORIES to this thread's PROJ search path.

    pyproj's directory stays first, because the database in the others may have another version.
    """
    with _search_path_lock:
        original = datadir.get_data_dir()
        configured = os.environ.get("PROJ_DATA", os.environ.get("PROJ_LIB", "")).split(os.pathsep)
        datadir.set_data_dir(
            os.pathsep.join([original, *filter(os.path.isdir, [*configured, *DEFAULT_GRID_DIRECTORIES])])
        )
        try:
            yield
        finally:
            datadir.set_data_dir(original)


def _format_install_hint(grids: Sequence[str], *, is_published: bool = True) -> str:
    """Return a sentence that says where to download and install `grids`."""
    pronoun, source = (
        "them" if grids[1:] else "it",
        "https://cdn.proj.org" if is_published else "its publisher",
    )
    directory = datadir.get_user_data_dir()  # type: ignore[attr-defined]
    network_hint = f", or set PROJ_NETWORK=ON to let PROJ fetch {pronoun}" if is_published else ""
    return (
        f"Get {' and '.join(grids)} from {source} and put {pronoun} in {directory} or in a "
        f"directory named by PROJ_DATA{network_hint}."
    )


class NoTransformationError(TerrafitError):
    """PROJ has no transformation between two datums, or lacks the grid for it."""


@dataclass(frozen=True)
class ProjOperation:
    """A transformation, fixed as a PROJ pipeline so that every point and every worker uses the same one."""

    pipeline: str
    name: str
    accuracy: float | None  # In metres, or None if unknown.
    shifts_datum: bool = False  # Whether the horizontal datum changes.
    involves_wgs84: bool = False  # Whether the source or the target is on WGS 84.
    epoch: float | None = None  # The coordinate epoch, as a decimal year.
    # The accuracy in metres that missing grids would give, and instructions for installing them.
    grid_upgrade: tuple[float, str] | None = None

    @property
    def grids(self) -> list[str]:
        """The grid files that the pipeline reads."""
        return list(dict.fromkeys(name.strip('"') for _, name in GRID_PATTERN.findall(self.pipeline)))

    @property
    def transformer(self) -> Transformer:
        """The cached pyproj transformer of the pipeline."""
        try:
            return _build_transformer(self.pipeline)
        except ProjError:
            raise TerrafitError(
                f"PROJ cannot open {' or '.join(self.grids)} for {self.name}. If it is damaged, copy it "
                "again. Give every worker the same file at the same path."
            ) from None

    def __call__(self, *axes: np.ndarray, direction: str = "FORWARD") -> tuple[np.ndarray, ...]:
        """Transform `axes`: x, y and optionally z in metres. A point that fails becomes infinite."""
        if self.epoch is None:
            return tuple(self.transformer.transform(*axes, direction=direction))  # type: ignore[call-overload]
        x, y, z = *axes[:2], axes[2] if axes[2:] else np.zeros(np.shape(axes[0]))
        epochs = np.full(np.shape(x), self.epoch)
        return self.transformer.transform(x, y, z, epochs, direction=direction)[: len(axes)]

    def check_accuracy(self, subject: str, cell_size: float | None, tolerance: float | None) -> None:
        """Raise TerrafitError if the accuracy is insufficient, or issue a notice if it is marginal.

        `cell_size` and `tolerance` (--transform-accuracy) are in metres. `subject` names the data in
        messages.
        """
        if self.epoch is None and "t_epoch=" in self.pipeline:
            emit_notice(
                f"{self.name} changes with time, and the epoch of {subject} is not stated, so the "
                "transformation's own was used. State it in --crs, as in EPSG:7912@2024.4."
            )
        if self.accuracy is None:
            return
        cell_size = cell_size or NOTICE_ACCURACY
        text = f"The transformation of {subject}, {self.name}, is good to only {self.accuracy:g} m"
        remedy = (
            f" A grid would give {self.grid_upgrade[0]:g} m. {self.grid_upgrade[1]}"
            if self.grid_upgrade
            else ""
        )
        accept = f"To accept the error, give --transform-accuracy {self.accuracy:g}."
        if tolerance is not None:
            if self.accuracy > tolerance:
                raise TerrafitError(f"{text}, and --transform-accuracy is {tolerance:g}.{remedy} {accept}")
        elif self.grid_upgrade and self.accuracy > max(cell_size, WGS84_ACCURACY * self.involves_wgs84):
            raise TerrafitError(f"{text}, which may be more than a cell.{remedy} {accept}")
        elif self.accuracy >= min(cell_size, NOTICE_ACCURACY) and (self.shifts_datum or self.grid_upgrade):
            emit_notice(f"{text}.{remedy}")


def is_location_dependent(source: str, target: str, *, with_heights: bool) -> bool:
    """Return whether the best transformation from `source` to `target` can depend on location.

    It always can if `with_heights`, which means that the vertical datum changes.
    """
    return with_heights or not has_same_horizontal_datum(source, target)


def find_best_operation(
    source: str, target: str, xy: tuple[float, float], *, with_heights: bool, epoch: float | None = None
) -> ProjOperation:
    """Return the best available operation from `source` to `target` at `xy`, in source coordinates.

    It is the one that cs2cs selects there, and never a ballpark transformation. If `with_heights`, both
    systems must have heights in metres, positive up. `epoch` is the coordinate epoch, as a decimal year.
    """
    if not is_location_dependent(source, target, with_heights=with_heights):
        return _describe_transformer(get_transformer(source, target))
    first, second = (parse_crs(crs) if with_heights else get_horizontal_crs(crs) for crs in (source, target))
    longitude, latitude = get_transformer(source, WGS84).transform(*xy)
    if not abs(latitude) <= 90:
        raise TerrafitError(
            f"Points near ({xy[0]:.10g}, {xy[1]:.10g}) cannot be in {first.name}. Check --crs."
        )
    longitude = (longitude + 180) % 360 - 180
    edges = np.clip(
        np.add([longitude, latitude] * 2, [-AREA_OF_INTEREST_RADIUS] * 2 + [AREA_OF_INTEREST_RADIUS] * 2),
        [-180, -90] * 2,
        [180, 90] * 2,
    )
    area = AreaOfInterest(*edges)
    with _extend_grid_search_path():
        operation = _find_available_operation(first, second, area, xy)
        missing = _find_missing_grids(first, second, area, prefer_simplest=operation is None)
    if operation is None:
        if not missing and not with_heights and _is_same_ellipsoid_unnamed(first, second):
            emit_notice(
                f"A coordinate system names no datum, so it is taken to be {_get_datum_name(first, second)}."
            )
            return replace(_describe_transformer(get_transformer(source, target)), accuracy=None)
        raise _make_no_transformation_error(
            first, second, f"{longitude:.2f}, {latitude:.2f}", missing, with_heights=with_heights
        )
    is_improvement = missing and operation.accuracy and missing[0] < operation.accuracy
    return replace(
        operation,
        shifts_datum=not has_same_horizontal_datum(source, target),
        involves_wgs84=any(has_same_horizontal_datum(crs, WGS84) for crs in (source, target)),
        epoch=epoch if "t_epoch=" in operation.pipeline else None,
        grid_upgrade=missing if is_improvement else None,
    )


@lru_cache(maxsize=64)
def _build_transformer(pipeline: str) -> Transformer:
    return Transformer.from_pipeline(pipeline)


def _describe_transformer(
    proj_transformer: Transformer, paths: dict[str, str] | None = None
) -> ProjOperation:
    """Build an operation whose grids have their full `paths`, so that it runs without a search path."""

    def substitute_path(match: re.Match[str]) -> str:
        path = (paths or {}).get(match[2].strip('"'))
        return f'{match[1]}="{path}"' if path and "://" not in path else match[0]

    steps = [
        step for step in proj_transformer.description.split(" + ") if not TRIVIAL_STEP_PATTERN.search(step)
    ]
    accuracy = proj_transformer.accuracy if proj_transformer.accuracy >= 0 else None
    return ProjOperation(
        GRID_PATTERN.sub(substitute_path, proj_transformer.to_proj4()), " + ".join(steps), accuracy
    )


def _find_available_operation(
    source: CRS, target: CRS, area: Any, xy: tuple[float, float]
) -> ProjOperation | None:
    """Return the best operation at `xy` whose grids are installed, or None.

    Unlike a TransformerGroup, this also tries a route through a third datum when a grid is missing.
    """
    with suppress(ProjError):
        candidate = Transformer.from_crs(
            source, target, always_xy=True, area_of_interest=area, allow_ballpark=False
        )
        # With several candidate operations, PROJ selects one only when it transforms a point.
        if candidate.definition.startswith("unavailable"):
            candidate.transform(*xy, errcheck=True)
            candidate = candidate.get_last_used_operation()
        grids = CoordinateOperation.from_string(candidate.to_proj4()).grids
        if all(grid.available for grid in grids):
            return _describe_transformer(candidate, {grid.short_name: grid.full_name for grid in grids})
    return None


def _find_missing_grids(
    source: CRS, target: CRS, area: Any, *, prefer_simplest: bool
) -> tuple[float, str] | None:
    """Return the accuracy and installation hint of the best or simplest operation that lacks grids."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Best transformation is not available")
        group = TransformerGroup(source, target, area_of_interest=area, allow_ballpark=False)
    options = [
        (
            not all(grid.url for grid in grids),
            operation.accuracy if operation.accuracy >= 0 else math.inf,
            len(grids),
            grids,
        )
        for operation in group.unavailable_operations
        if (grids := [grid for grid in operation.grids if not grid.available])
    ]
    if not options:
        return None
    is_unpublished, accuracy, _, grids = min(
        options, key=itemgetter(0, 2, 1) if prefer_simplest else itemgetter(0, 1, 2)
    )
    return accuracy, _format_install_hint(
        [grid.short_name for grid in grids], is_published=not is_unpublished
    )


def _is_same_ellipsoid_unnamed(first: CRS, second: CRS) -> bool:
    """Return whether the ellipsoids match and a datum is unnamed, as with +ellps=GRS80 and no +datum.

    No datum shift is then known to be needed.
    """
    a, b = first.get_geod(), second.get_geod()
    is_same = bool(a and b and abs(a.a - b.a) + abs(a.b - b.b) < 0.001)
    return is_same and not all(map(_has_named_datum, (first, second)))


def _has_named_datum(crs: CRS) -> bool:
    return not re.search("unknown|not.specified|unnamed", crs.datum.name if crs.datum else "", re.IGNORECASE)


def _get_datum_name(*systems: CRS) -> str:
    return next((crs.datum.name for crs in systems if crs.datum and _has_named_datum(crs)), "the other's")


def _make_no_transformation_error(
    source: CRS, target: CRS, location: str, missing: tuple[float, str] | None, *, with_heights: bool
) -> NoTransformationError:
    change = f"from {_describe_crs(source)} to {_describe_crs(target)}"
    offset = " For an input, --z-offset can give the difference as a number or a grid." * with_heights
    remedy = offset or " It can state the shift, as a PROJ string with +towgs84 or +nadgrids."
    if missing:
        return NoTransformationError(
            f"The change of datum {change} needs a grid that is not installed. {missing[1]}{offset}"
        )
    return NoTransformationError(
        f"PROJ knows no change of datum {change} at longitude and latitude {location}, and a guess could be "
        f"far off. Check --crs.{remedy}"
    )


def _describe_crs(crs: CRS) -> str:
    horizontal_crs, vertical_crs = get_horizontal_crs(crs.to_wkt()), get_vertical_crs(crs.to_wkt())
    name = (
        horizontal_crs.datum.name
        if horizontal_crs.name == "unknown" and horizontal_crs.datum
        else horizontal_crs.name
    )
    return (
        f"{name} with heights on {get_vertical_datum(vertical_crs) if vertical_crs else ELLIPSOID}"
        if crs.axis_info[2:]
        else name
    )
