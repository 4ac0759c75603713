"""The coordinate system in a LAS header. laspy's own parser drops heights, units and user-defined keys."""

import io
import math
import re
import warnings
from contextlib import suppress
from functools import lru_cache

import laspy
import numpy as np
import pyproj
from laspy.vlrs.known import GeoAsciiParamsVlr, GeoDoubleParamsVlr, GeoKeyDirectoryVlr, WktCoordinateSystemVlr
lazy import rasterio
lazy from PIL import Image, TiffImagePlugin, TiffTags

from pipeline.crs.systems import (
    EARTH_RADIUS,
    ELLIPSOID,
    complete_reference,
    convert_vertical_crs,
    find_vertical_systems,
    get_horizontal_crs,
    get_horizontal_unit,
    get_transformer,
    get_vertical_crs,
    get_vertical_datum,
    is_same_horizontal_crs,
    parse_crs,
)
from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.gdal import expose_proj_database
from pipeline.settings.inputs import parse_unit
from pipeline.store.reference import METRES_PER_Z_UNIT, UNIT_NAMES, Reference, ZUnit, find_z_unit

PROJECTION_USER_ID = "LASF_Projection"
GEO_KEYS, GEO_DOUBLES, GEO_TEXT, WKT = (
    record.official_record_ids()[0]
    for record in (GeoKeyDirectoryVlr, GeoDoubleParamsVlr, GeoAsciiParamsVlr, WktCoordinateSystemVlr)
)
WKT2 = 4224
VERTICAL_CRS, VERTICAL_DATUM, VERTICAL_UNIT, USER_DEFINED = 4096, 4098, 4099, 32767
UNIT_CODES: dict[int, ZUnit] = {9001: "m", 9002: "ft", 9003: "us-ft"}
# GeoTIFF 1.0 had codes of its own: these for ellipsoids, and datums' codes for the heights above them.
ELLIPSOID_CODES = range(5001, 5034)
METRES_PER_DEGREE = math.radians(EARTH_RADIUS)
# In metres: above the rounding of a projection's parameters, and below any real difference.
POSITION_TOLERANCE = 0.01


def read_las_reference(header: laspy.LasHeader, name: str) -> Reference:
    """Return the reference in `header`. If its WKT and GeoKeys disagree, its WKT bit selects one.

    `name` identifies the file in notices.
    """
    records, heights = _get_projection_records(header), read_vertical_reference(header)
    if heights.z_unit:
        key_reference = _parse_geokey_records(records, name)
        return key_reference if key_reference.crs else heights
    wkt_reference = _parse_wkt_records(records, name)
    # Point formats from 6 on may use only WKT, whether or not their writer set the bit.
    if wkt_reference and (header.global_encoding.wkt or header.point_format.id >= 6):
        return wkt_reference
    key_reference = _parse_geokey_records(records, name)
    if not (wkt_reference and key_reference.crs):
        return wkt_reference or key_reference
    if not _is_equivalent_crs(str(wkt_reference.crs), key_reference.crs, header):
        emit_notice(
            f"{name} has GeoKeys for {parse_crs(key_reference.crs).name} and WKT for "
            f"{parse_crs(str(wkt_reference.crs)).name}. Its header's WKT bit is not set, so the GeoKeys "
            "were used. --crs can correct it."
        )
        return key_reference
    # For the same horizontal CRS, the WKT has fuller names, and may have a vertical CRS that the keys lack.
    if complete_reference(key_reference).datum:
        return key_reference
    return wkt_reference.replace(z_unit=key_reference.z_unit or wkt_reference.z_unit)


def read_vertical_reference(header: laspy.LasHeader) -> Reference:
    """Return the height unit and datum if the WKT in `header` is a vertical CRS with no horizontal one."""
    wkt = _get_projection_records(header).get(WKT, b"").decode(errors="replace").strip("\0")
    with suppress(pyproj.exceptions.CRSError):
        if wkt.startswith("VERT"):
            heights = pyproj.CRS(wkt)
            return Reference(
                z_unit=find_z_unit(heights.axis_info[0].unit_conversion_factor),
                datum=get_vertical_datum(heights),
            )
    return Reference()


def create_projection_records(reference: Reference) -> list[laspy.VLR]:
    """Return the VLRs that state the CRS, datum, height unit and epoch of `reference`, positive up.

    LAS 1.4 specifies WKT1. That has no syntax for an epoch, which goes in a second record, in WKT2.
    """
    wkt = _format_vertical_wkt(reference)
    if reference.crs:
        horizontal_crs = get_horizontal_crs(reference.crs)
        try:
            horizontal_wkt = horizontal_crs.to_wkt("WKT1_GDAL")
        except pyproj.exceptions.CRSError:  # WKT1 cannot express every projection method.
            horizontal_wkt = horizontal_crs.to_wkt()
        wkt = (
            f'COMPD_CS["{horizontal_crs.name} + {wkt.split('"')[1]}",{horizontal_wkt},{wkt}]'
            if wkt
            else horizontal_wkt
        )
    texts = {WKT: wkt} if wkt else {}
    if reference.crs and reference.epoch:
        texts[WKT2] = f"COORDINATEMETADATA[{pyproj.CRS(wkt).to_wkt()},EPOCH[{reference.epoch}]]"
    return [
        laspy.VLR(PROJECTION_USER_ID, record_id, "OGC coordinate system WKT", f"{text}\0".encode())
        for record_id, text in texts.items()
    ]


def _format_vertical_wkt(reference: Reference) -> str | None:
    """Return the vertical WKT1 of `reference`, or None if it has no datum and its CRS implies the unit."""
    implied_unit = find_z_unit(get_horizontal_unit(reference.crs) or 0)
    if not reference.datum and reference.z_unit in (None, implied_unit):
        return None
    z_unit = reference.z_unit or implied_unit or "m"
    if heights := get_vertical_crs(reference.crs):
        return convert_vertical_crs(heights, z_unit, 1).to_wkt("WKT1_GDAL")
    # OGC 01-009 gives ellipsoidal heights the datum type 2002, and heights above a geoid 2005.
    datum, datum_type = (
        ("Ellipsoid", 2002) if reference.datum == ELLIPSOID else (reference.datum or "unknown", 2005)
    )
    unit = f'UNIT["{UNIT_NAMES[z_unit]}",{METRES_PER_Z_UNIT[z_unit]}]'
    return f'VERT_CS["{datum}",VERT_DATUM["{datum}",{datum_type}],{unit},AXIS["Up",UP]]'


def _get_projection_records(header: laspy.LasHeader) -> dict[int, bytes]:
    return {
        record.record_id: bytes(record.record_data_bytes())
        for record in [*header.vlrs, *(header.evlrs or [])]
        if record.user_id == PROJECTION_USER_ID
    }


def _is_equivalent_crs(first: str, second: str, header: laspy.LasHeader) -> bool:
    """Compare two CRSs by transforming a corner of `header`, since one CRS can be written in many ways."""
    if is_same_horizontal_crs(first, second):
        return True
    horizontal_systems = get_horizontal_crs(first), get_horizontal_crs(second)
    if not all(crs.geodetic_crs for crs in horizontal_systems) or all(
        "id" in crs.to_json_dict() for crs in horizontal_systems
    ):
        return False
    corner = header.mins[:2]
    metres_per_unit = (
        METRES_PER_DEGREE if get_horizontal_crs(first).is_geographic else get_horizontal_unit(first) or 1.0
    )
    return (
        math.dist(get_transformer(first, second).transform(*corner), corner) * metres_per_unit
        < POSITION_TOLERANCE
    )


def _parse_wkt_records(records: dict[int, bytes], name: str) -> Reference | None:
    for record in (WKT2, WKT):
        if wkt := records.get(record, b"").decode(errors="replace").strip("\0 \r\n'\""):
            try:
                return _parse_wkt(wkt)
            except pyproj.exceptions.CRSError, TerrafitError:
                emit_notice(f"The WKT coordinate system in {name} is not valid, and was ignored.")
    return None


def _parse_geokey_records(records: dict[int, bytes], name: str) -> Reference:
    """Return the reference in the GeoKeys. A unit key overrides the unit of the vertical CRS's code."""
    directory = records.get(GEO_KEYS, b"")
    rows = np.frombuffer(directory[: len(directory) // 8 * 8], "<u2").reshape(-1, 4)[1:].tolist()
    values = {row[0]: row[3] for row in rows}
    map_keys = tuple(tuple(row) for row in rows if 0 < row[0] < VERTICAL_CRS)
    crs = _decode_geokeys(map_keys, records.get(GEO_DOUBLES, b""), records.get(GEO_TEXT, b""))
    unit = UNIT_CODES.get(values.get(VERTICAL_UNIT, 0))
    codes = (values.get(key, 0) for key in (VERTICAL_CRS, VERTICAL_DATUM))
    code = next((code for code in codes if code not in (0, USER_DEFINED)), 0)
    if code in ELLIPSOID_CODES:
        return Reference(crs=crs, z_unit=unit, datum=ELLIPSOID)
    if crs and code:
        if reference := _add_vertical_crs(crs, code, unit):
            return reference
        emit_notice(f"The vertical coordinate system in {name}, code {code}, is not valid, and was ignored.")
    return Reference(crs=crs, z_unit=unit)


@lru_cache
def _parse_wkt(wkt: str) -> Reference:
    crs = parse_crs(wkt)
    # Some writers nest the vertical CRS inside the projected one, where PROJ ignores it.
    if crs.is_compound or not (nested := re.search(r"VERT_?CS\[.*", wkt, re.DOTALL)):
        return Reference(crs=wkt)
    unit = re.search(r'UNIT\["([^"]*)"', nested[0])
    codes = re.findall(r'AUTHORITY\["EPSG",\s*"?(\d+)', nested[0])
    z_unit = unit and parse_unit(unit[1])
    candidates = (_add_vertical_crs(wkt, int(code), z_unit) for code in reversed(codes))
    return next(filter(None, candidates), Reference(crs=wkt, z_unit=z_unit))


@lru_cache
def _add_vertical_crs(crs: str, code: int, unit: ZUnit | None) -> Reference | None:
    """Combine `crs` with the heights that the EPSG `code` defines, or return None if it defines none."""
    if heights := _find_vertical_crs(code):
        return Reference(
            crs=pyproj.crs.CompoundCRS("", [get_horizontal_crs(crs), heights]).to_wkt(), z_unit=unit
        )
    with suppress(pyproj.exceptions.CRSError):
        # GeoTIFF 1.1 gives ellipsoidal heights the code of a 3-D geographic system, such as 4979.
        if (geographic_crs := pyproj.CRS.from_epsg(code)).is_geographic and len(
            geographic_crs.axis_info
        ) == 3:
            return Reference(crs=crs, z_unit=unit or "m", datum=ELLIPSOID, positive="up")
    return None


@lru_cache
def _find_vertical_crs(code: int) -> pyproj.CRS | None:
    """Return the vertical system with this code, or else one on the vertical datum with this code."""
    with suppress(pyproj.exceptions.CRSError):
        if (heights := pyproj.CRS.from_epsg(code)).is_vertical and not heights.is_compound:
            return heights
    with suppress(pyproj.exceptions.CRSError):
        datum = pyproj.crs.Datum.from_epsg(code)  # type: ignore[attr-defined]
        if candidates := find_vertical_systems(datum.name):
            return convert_vertical_crs(candidates[0], "m", 1)
    return None


@lru_cache
def _decode_geokeys(rows: tuple[tuple[int, ...], ...], doubles: bytes, text: bytes) -> str | None:
    """Return the WKT of the GeoKeys in `rows`.

    They are GeoTIFF tags, so GDAL reads them from a one-pixel TIFF.
    """
    if not (keys := {row[0]: row for row in rows}):
        return None
    # LAS writers often leave out the model type, without which GDAL ignores the rest.
    keys.setdefault(1024, (1024, 0, 1, 1 if 3072 in keys else 2))
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    for tag, tag_type, value in (
        (GEO_KEYS, TiffTags.SHORT, (1, 1, 0, len(keys), *(n for key in sorted(keys) for n in keys[key]))),
        (GEO_DOUBLES, TiffTags.DOUBLE, tuple(np.frombuffer(doubles, "<f8", len(doubles) // 8).tolist())),
        (GEO_TEXT, TiffTags.ASCII, text.replace(b"\0", b"|")),
    ):
        if value:
            tags.tagtype[tag], tags[tag] = tag_type, value
    tiff = io.BytesIO()
    Image.new("L", (1, 1)).save(tiff, "TIFF", tiffinfo=tags)
    with warnings.catch_warnings(), expose_proj_database():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.MemoryFile(tiff.getvalue()) as memory, memory.open() as raster:
            crs = pyproj.CRS.from_wkt(raster.crs.to_wkt(version="WKT2_2019")) if raster.crs else None
    return crs.to_wkt() if crs and (crs.is_projected or crs.is_geographic) else None
