"""Coordinate systems: parsing, comparing, and splitting or combining horizontal and vertical parts."""

import re
from functools import cache, lru_cache
from typing import Any

import numpy as np
lazy import pyproj
lazy from pyproj import CRS, Transformer, database, enums
lazy from pyproj.crs import CompoundCRS, Datum  # type: ignore[attr-defined]
lazy from pyproj.exceptions import CRSError

from pipeline.errors import TerrafitError
from pipeline.store.reference import METRES_PER_Z_UNIT, UNIT_NAMES, Reference, ZUnit, find_z_unit

# The vertical datum of ellipsoidal heights, on the ellipsoid of the reference's horizontal CRS.
ELLIPSOID = "the ellipsoid"
EARTH_RADIUS = 6_371_000.0  # The mean, in metres.


WGS84 = "EPSG:4326"
MEAN_SEA_LEVEL = "Mean Sea Level"


def get_vertical_datum(vertical_crs: CRS) -> str | None:
    """Return the EPSG name of the datum of `vertical_crs`, or else its stated name, or None if unknown."""
    fields = _get_crs_fields(vertical_crs)
    name = _get_datum_name(fields)
    if re.fullmatch(r"(the )?ellipsoid(al)?( heights?)?", name, re.IGNORECASE):
        return ELLIPSOID
    for definition, look_up in ((fields, CRS.from_epsg), (_get_datum_fields(fields), Datum.from_epsg)):
        if definition.get("id", {}).get("authority") == "EPSG":
            try:
                epsg_definition = look_up(definition["id"]["code"]).to_json_dict()
            except CRSError:
                continue
            if epsg_definition["type"].endswith(("VerticalCRS", "VerticalReferenceFrame", "DatumEnsemble")):
                return _get_datum_name(epsg_definition)
    if systems := find_vertical_systems(name):
        return _get_datum_name(systems[0].to_json_dict())
    # A geoid grid that the user names defines a datum, though PROJ calls it unknown.
    return None if re.search("unknown|unnamed", name, re.IGNORECASE) and not vertical_crs.is_bound else name


def find_vertical_systems(datum: str) -> list[CRS]:
    """Return EPSG's vertical systems on `datum`, a name or an abbreviation such as NAVD88."""
    return _index_vertical_systems().get(_normalize_datum_name(datum), [])


def convert_vertical_crs(vertical_crs: CRS, z_unit: ZUnit | None, up: int) -> CRS:
    """Return the CRS on the datum of `vertical_crs` with `z_unit` and direction `up` (1 or -1).

    It is an EPSG system if one matches. A `z_unit` of None keeps the current unit.
    """
    z_unit = z_unit or find_z_unit(vertical_crs.axis_info[0].unit_conversion_factor) or "m"
    direction, datum = "up" if up > 0 else "down", get_vertical_datum(vertical_crs)

    def has_requested_axis(crs: CRS) -> bool:
        return (find_z_unit(crs.axis_info[0].unit_conversion_factor), crs.axis_info[0].direction) == (
            z_unit,
            direction,
        )

    if has_requested_axis(vertical_crs) and "id" in vertical_crs.to_json_dict():
        return vertical_crs
    systems = find_vertical_systems(datum or "")
    if epsg_crs := next(filter(has_requested_axis, systems), None):
        return epsg_crs
    definition = (systems[0] if systems else vertical_crs).to_json_dict()
    fields = definition.get("source_crs", definition)
    axis_name = "Gravity-related height" if up > 0 else "Depth"
    fields["coordinate_system"]["axis"] = [
        {"name": axis_name, "abbreviation": "H"} | _make_height_axis(z_unit, up)
    ]
    fields["name"] = f"{datum} ({z_unit}, {direction})"
    fields.pop("id", None)
    return CRS.from_json_dict(definition)


def _make_height_axis(z_unit: ZUnit, up: int) -> dict[str, Any]:
    """Return the PROJJSON unit and direction of a height axis."""
    unit = {"type": "LinearUnit", "name": UNIT_NAMES[z_unit], "conversion_factor": METRES_PER_Z_UNIT[z_unit]}
    return {"direction": "up" if up > 0 else "down", "unit": unit}


@cache
def _index_vertical_systems() -> dict[str, list[CRS]]:
    """Index EPSG's vertical systems by datum name. PROJ's fuzzy name search would confuse datums."""
    by_datum: dict[str, list[CRS]] = {}
    abbreviations: dict[str, list[CRS]] = {}
    for entry in database.query_crs_info("EPSG", enums.PJType.VERTICAL_CRS):
        crs = CRS.from_epsg(entry.code)
        systems = by_datum.setdefault(_normalize_datum_name(_get_datum_name(crs.to_json_dict())), [])
        systems.append(crs)
        abbreviations[_normalize_datum_name(entry.name)] = systems
    return abbreviations | by_datum


def _normalize_datum_name(name: str) -> str:
    """Reduce "NAVD88 height (ftUS)" and "NAVD_88" to "navd88"."""
    words = re.sub(r" (height|depth)\b.*| ensemble$", "", name.lower().replace("_", " "))
    return re.sub(r"\bof\b|\W", "", words)


def _get_crs_fields(vertical_crs: CRS) -> dict[str, Any]:
    """Return the PROJJSON of `vertical_crs`, or of its source CRS if it is bound."""
    fields = vertical_crs.to_json_dict()
    return dict(fields.get("source_crs", fields))


def _get_datum_name(fields: dict[str, Any]) -> str:
    return str(_get_datum_fields(fields)["name"])


def _get_datum_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the datum or ensemble in PROJJSON `fields`, or `fields` itself if it describes a datum.

    pyproj's `datum` attribute is None for an ensemble.
    """
    return fields.get("datum") or fields.get("datum_ensemble") or fields


@lru_cache(maxsize=256)
def parse_crs(text: str) -> CRS:
    """Parse `text`, a code, WKT or a PROJ string. Raise TerrafitError if it has no horizontal CRS."""
    try:
        crs = pyproj.CRS(split_epoch(text)[0])
    except pyproj.exceptions.CRSError:
        raise TerrafitError(
            f"{text[:80]} is not a coordinate system. Give a code such as EPSG:32610."
        ) from None
    if not (crs.is_projected or crs.is_geographic or crs.is_engineering):
        remedy = "Join it to one, as in EPSG:32610+5773" if crs.is_vertical else "Give one with --crs"
        raise TerrafitError(f"{crs.name} is neither a map projection nor longitude and latitude. {remedy}.")
    return crs


@lru_cache(maxsize=256)
def get_horizontal_crs(text: str) -> CRS:
    """Return the 2-D part of the CRS `text`."""
    crs = parse_crs(text)
    crs = _strip_datum_shift(crs.sub_crs_list[0] if crs.sub_crs_list else crs)
    return crs.to_2d() if len(crs.axis_info) > 2 else crs


@lru_cache(maxsize=256)
def get_vertical_crs(text: str | None) -> CRS | None:
    """Return the vertical part of the CRS `text`, or None if it has none or its datum is unknown."""
    parts = parse_crs(text).sub_crs_list if text else []
    return parts[1] if len(parts) > 1 and parts[1].is_vertical and get_vertical_datum(parts[1]) else None


@lru_cache(maxsize=256)
def complete_reference(reference: Reference) -> Reference:
    """Return `reference` with the vertical datum, unit, direction and epoch that its CRS states."""
    if not reference.crs:
        return reference
    text, epoch = split_epoch(reference.crs)
    reference = reference.replace(crs=text, epoch=epoch or reference.epoch)
    if len((crs := parse_crs(text)).axis_info) < 3:
        return reference
    vertical_crs, axis = get_vertical_crs(text), crs.axis_info[2]
    datum = get_vertical_datum(vertical_crs) if vertical_crs else None if crs.sub_crs_list else ELLIPSOID
    return reference.replace(
        datum=datum or reference.datum,
        z_unit=reference.z_unit or find_z_unit(axis.unit_conversion_factor),
        positive="down" if axis.direction == "down" else reference.positive or "up",
    )


def split_epoch(text: str) -> tuple[str, float | None]:
    """Split `text`, such as "EPSG:7912@2024.4" or WKT2, into a CRS and a decimal year, or None if absent."""
    match = re.fullmatch(
        r"\s*(?:COORDINATEMETADATA\[(.*),\s*EPOCH\[([\d.]+)\]\s*\]|(.*?)\s*@\s*(\d{4}(?:\.\d*)?))\s*",
        text,
        re.DOTALL,
    )
    return (match[1] or match[3], float(match[2] or match[4])) if match else (text, None)


def get_horizontal_unit(crs: str | None) -> float | None:
    """Return the horizontal unit of `crs` in metres, or 1 for a geographic CRS, which is fitted in metres."""
    if crs is None:
        return None
    return (
        1.0
        if get_horizontal_crs(crs).is_geographic
        else get_horizontal_crs(crs).axis_info[0].unit_conversion_factor
    )


def get_height_unit(reference: Reference) -> float | None:
    """Return the height unit of `reference` in metres. It defaults to the horizontal unit."""
    return METRES_PER_Z_UNIT[reference.z_unit] if reference.z_unit else get_horizontal_unit(reference.crs)


@lru_cache(maxsize=64)
def combine_crs(crs: str, reference: Reference) -> str:
    """Return the WKT of the horizontal part of `crs` combined with the vertical part of `reference`.

    The vertical part is the datum, unit and direction of the heights.
    """
    horizontal_crs = get_horizontal_crs(crs)
    if reference.datum == ELLIPSOID:
        z_unit = reference.z_unit or find_z_unit(get_horizontal_unit(crs) or 1.0) or "m"
        if (z_unit, reference.up_sign) == ("m", 1):
            return horizontal_crs.to_3d().to_wkt()
        definition = horizontal_crs.to_3d().to_json_dict()
        fields = definition.get("source_crs", definition)
        fields["coordinate_system"]["axis"][2] |= _make_height_axis(z_unit, reference.up_sign)
        fields.pop("id", None)
        return CRS.from_json_dict(definition).to_wkt()
    if (stated := get_vertical_crs(reference.crs)) is None:
        return horizontal_crs.to_wkt()
    vertical_crs = convert_vertical_crs(stated, reference.z_unit, reference.up_sign)
    return CompoundCRS(
        f"{horizontal_crs.name} + {vertical_crs.name}", [horizontal_crs, vertical_crs]
    ).to_wkt()


def build_metric_3d_crs(crs: str, reference: Reference) -> str:
    """Return the WKT of `crs` with heights in metres above the datum of `reference`, for use by PROJ."""
    if reference.datum != ELLIPSOID and not get_vertical_crs(reference.crs):
        # The datum is known by its name alone, as from a CF standard name.
        vertical_wkt = f'VERT_CS["{reference.datum}",VERT_DATUM["{reference.datum}",2005],UNIT["metre",1]]'
        reference = reference.replace(crs=CompoundCRS("", [get_horizontal_crs(crs), vertical_wkt]).to_wkt())
    return combine_crs(crs, reference.replace(z_unit="m", positive="up"))


@lru_cache(maxsize=256)
def has_same_horizontal_datum(first: str, second: str) -> bool:
    """Return whether the systems `first` and `second` differ horizontally by at most a projection."""
    bases = [get_horizontal_crs(crs).geodetic_crs for crs in (first, second)]
    return not (bases[0] and bases[1]) or bases[0].to_2d().equals(bases[1].to_2d(), ignore_axis_order=True)


@lru_cache(maxsize=256)
def is_dynamic(crs: str) -> bool:
    """Return whether ground coordinates in `crs` change with time, as in an ITRF or WGS 84."""
    if (base := get_horizontal_crs(crs).geodetic_crs) is None:
        return False
    # WKT1 does not record that a frame is dynamic, and EPSG's definition does.
    datum = (CRS.from_epsg(code) if (code := base.to_epsg()) else base).datum
    return datum is not None and (
        datum.type_name.startswith("Dynamic") or datum.name.startswith("World Geodetic System 1984")
    )


@lru_cache(maxsize=256)
def is_same_horizontal_crs(first: str | None, second: str | None) -> bool:
    """Return whether `first` and `second` need no reprojection, which is assumed if either is None."""
    if not first or not second or first == second:
        return True
    return get_horizontal_crs(first).equals(get_horizontal_crs(second), ignore_axis_order=True)


@lru_cache(maxsize=64)
def get_transformer(source: str, target: str) -> Transformer:
    """Return PROJ's default 2-D transformer from `source` to `target`.

    It may be a ballpark transformation if the datums differ, so use it only for approximate locations. To
    convert data, use a `Conversion`.
    """
    try:
        return pyproj.Transformer.from_crs(
            get_horizontal_crs(source), get_horizontal_crs(target), always_xy=True
        )
    except pyproj.exceptions.ProjError:
        raise TerrafitError(
            f"There is no transformation from {parse_crs(source).name} to {parse_crs(target).name}. "
            "Correct it with --crs."
        ) from None


def _strip_datum_shift(crs: CRS) -> CRS:
    """Remove a header's datum shift, so that PROJ selects one. A CRS without a code must keep it."""
    inner = crs.source_crs if crs.is_bound else None
    return inner if inner and "id" in inner.to_json_dict() else crs


def get_metre_factors(reference: Reference) -> np.ndarray:
    """Return the factors, of shape (3,), from (x, y, z) in `reference` to metres with z up.

    Unspecified units are assumed to be metres.
    """
    horizontal, vertical = get_horizontal_unit(reference.crs), get_height_unit(reference)
    horizontal = horizontal or vertical or 1.0
    return np.array([horizontal, horizontal, reference.up_sign * (vertical or horizontal)])
