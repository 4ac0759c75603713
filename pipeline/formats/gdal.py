"""Files that GDAL opens: choosing between a raster and a layer, and configuring GDAL to stay offline.

terrafit fetches remote inputs itself, so GDAL never needs the network. Some files would make it connect: a
VRT can name any URL, and a few lines of XML can describe a web service.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

lazy import pyogrio
lazy from rasterio.env import PROJDataFinder

from pipeline.errors import TerrafitError
from pipeline.formats.source import Source, UnreadableFileError, translate_read_errors
from pipeline.paths.locations import Location, is_present, read_range
from pipeline.paths.presence import exists, is_dir
from pipeline.paths.redaction import redact_secrets
from pipeline.settings import InputSettings
from terrafit_support.process_settings import hold_setting
lazy from pipeline.formats.rasters import open_raster
lazy from pipeline.formats.vectors import open_layer

# For links that `find_linked_files` cannot detect: no URL may be opened as a file, and curl rejects this
# proxy's scheme before it connects.
OFFLINE_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "offline://none",
    "GDAL_HTTPS_PROXY": "offline://none",
}
# The leading bytes that are searched. GDAL's drivers examine the first 1,024, or a few times that.
PROBE_BYTES = 1 << 14
# The suffixes of the files that are read with a file, by its own suffix.
SIDECAR_SUFFIXES = {
    ".shp": ".shx .dbf .prj .cpg",
    ".tab": ".dat .map .id",
    ".mif": ".mid",
    ".gml": ".xsd",
    ".gpkg": ".gpkg-wal",
    ".tif": ".tfw",
    ".tiff": ".tfw",
    ".vrt": "",
    ".img": ".ige .hdr",
    ".sdat": ".sgrd .prj",
    ".rst": ".rdc .ref",
}
DEFAULT_SIDECAR_SUFFIXES = ".prj .hdr"
_VRT = re.compile(rb"<(VRTDataset|OGRVRTDataSource)", re.IGNORECASE)
_SERVICE = re.compile(
    rb"<(\w+:)?(GDAL_WM|WCS_GDAL|OGRWFS|GDALTileIndex|TileMap|CachedSource|NetworkLink|\w*Capabilities)"
    rb'|"(stac_version|gdal_streamed_alg)"|"crs"\s*:\s*\{[^}]*"(href|url)"',
    re.IGNORECASE,
)
_LINK_TAGS = ("sourcefilename", "sourcedataset", "srcdatasource", "dempath")

_options_lock = threading.Lock()
# For each thread that is reading a layer, pyogrio's options before the first of them began.
_saved_options: list[dict[str, Any]] = []


def open_raster_or_layer(path: Location, settings: InputSettings, *, needs_heights: bool = True) -> Source:
    """Open `path` as a raster, or else as a vector layer, in which z is optional unless `needs_heights`."""
    try:
        return open_raster(path, settings)
    except UnreadableFileError:
        pass
    try:
        return open_layer(path, settings, needs_heights=needs_heights)
    except UnreadableFileError:
        raise TerrafitError(
            f"Cannot read {path}: it is truncated, damaged, or not a raster or vector layer that GDAL opens. "
            "If it is a table of points in text, give it a name that ends in .txt."
        ) from None


@contextmanager
def guard_vector_read(path: Path) -> Iterator[None]:
    """Keep pyogrio offline, and translate its errors about `path`. Its options are shared by all threads."""
    with _options_lock:
        _saved_options.append(
            _saved_options[0]
            if _saved_options
            else {key: pyogrio.get_gdal_config_option(key) for key in OFFLINE_OPTIONS}
        )
        pyogrio.set_gdal_config_options(OFFLINE_OPTIONS)
    try:
        with translate_read_errors(
            path, "vector", pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError
        ):
            yield
    finally:
        with _options_lock:
            options = _saved_options.pop()
            if not _saved_options:
                pyogrio.set_gdal_config_options(options)


def find_sidecars(path: Location) -> list[Location]:
    """Return the sidecar files of `path`. Each name is tested, since a server may not list directories."""
    suffixes = SIDECAR_SUFFIXES.get(path.suffix.lower(), DEFAULT_SIDECAR_SUFFIXES)
    names = [
        path.stem + suffix for suffix in (suffixes.upper() if path.suffix.isupper() else suffixes).split()
    ]
    return [path.parent / name for name in (*names, f"{path.name}.aux.xml") if is_present(path.parent / name)]


def find_linked_files(path: Location) -> list[Location]:
    """Return the files that a VRT at `path` refers to, recursively. Raise if one refers to the network."""
    visited, pending = {path.resolve(): None}, [path]
    while pending:
        for link in _read_links(pending.pop()):
            if link.resolve() not in visited:
                visited[link.resolve()] = None
                pending.append(link)
    return list(visited)[1:]


def _read_links(path: Location) -> Iterator[Location]:
    start = b"" if is_dir(path) else read_range(path, 0, PROBE_BYTES).partition(b"\0")[0]
    if not _VRT.search(start):
        if _SERVICE.search(start):
            raise TerrafitError(
                f"{path} refers to a web service or to other addresses, which terrafit does not follow. Save "
                "the data itself as a GeoTIFF or GeoPackage, with gdal_translate or ogr2ogr."
            )
        return
    with translate_read_errors(path, "VRT", ElementTree.ParseError):
        root = ElementTree.fromstring(path.read_bytes())
    for element in root.iter():
        # GDAL reads names in any case, and takes an attribute for an element.
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        is_relative = attributes.get("relativetovrt", "0").lower() not in ("0", "no", "false", "off")
        for name, text in {**attributes, element.tag.rpartition("}")[2].lower(): element.text}.items():
            if name in _LINK_TAGS:
                yield _resolve_link(path, (text or "").strip(), is_relative=is_relative)


def _resolve_link(vrt: Location, text: str, *, is_relative: bool) -> Location:
    # A variable in a file is written like NETCDF:"survey.nc":z.
    name = match[1] if (match := re.fullmatch(r'(?:NETCDF|HDF5|BAG):"([^"]+)":.*', text, re.I)) else text
    is_local = isinstance(vrt, Path)
    if not re.search(r":/|^/vsi", name.partition(":")[2] if Path(name).drive else name) and (
        is_local or (is_relative and not Path(name).is_absolute())
    ):
        link = vrt.parent / name if is_relative else Path(name)
        if name and exists(link):
            return link
    redacted = redact_secrets(text)
    raise TerrafitError(
        f"{vrt} refers to {redacted}, which is not a file {'on this machine' if is_local else 'beside it'}. "
        "A VRT may not reach the network. Correct the path, or give a URL as an input of its own."
    )


def expose_proj_database() -> AbstractContextManager[None]:
    """Put the database of rasterio's wheel on PROJ_DATA while a GeoTIFF is opened.

    GDAL looks up a unit other than the metre and the foot in a new PROJ context. That context ignores the
    search path that rasterio sets, and prints "Cannot find proj.db".
    """
    return hold_setting("PROJ_DATA", _prepend_database_directory)


@contextmanager
def _prepend_database_directory() -> Iterator[None]:
    original = os.environ.get("PROJ_DATA")
    directories = PROJDataFinder().search_wheel(), original or os.environ.get("PROJ_LIB")
    os.environ["PROJ_DATA"] = os.pathsep.join(filter(None, directories))
    try:
        yield
    finally:
        if original is None:
            del os.environ["PROJ_DATA"]
        else:
            os.environ["PROJ_DATA"] = original
