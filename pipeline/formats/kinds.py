"""The registry of file formats. A new reader is one module in this package and one row in `FORMATS`."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from pipeline.formats.source import Source
from pipeline.paths.locations import Location, is_present, read_range
from pipeline.paths.presence import exists, is_dir
lazy from pipeline.formats.arrays import open_npy
lazy from pipeline.formats.datasets import open_netcdf, open_zarr
lazy from pipeline.formats.designs import open_design
lazy from pipeline.formats.ept import open_ept
lazy from pipeline.formats.gdal import open_raster_or_layer
lazy from pipeline.formats.las import open_las
lazy from pipeline.formats.parquet import open_parquet
lazy from pipeline.formats.ply import open_ply
lazy from pipeline.formats.rasters import open_raster
lazy from pipeline.formats.text import open_text
lazy from pipeline.formats.vectors import open_layer

# The number of leading bytes that are searched to distinguish formats that share a suffix.
SIGNATURE_BYTES = 1024
# Matches the headers of ESRI, GRASS and Surfer text grids, whose rows would otherwise parse as a table.
TEXT_GRID_PATTERN = rb'(?im)^(\xef\xbb\xbf)?[ \t"]*(n(cols|rows)[\s",;=]+\d|north:\s*\S+\s+south:|DSAA\s)'


class FormatRank(IntEnum):
    """The precedence of a format. In a directory, only the files of the first rank that has points are read.

    Next to point files, grids are images or earlier results, archives and meshes are copies, and vector
    layers are indexes or boundaries. A mosaic duplicates the grids next to it. A design is not a measurement.
    """

    POINTS = 0
    GRID = 1
    MOSAIC = 2
    ARCHIVE = 3
    MESH = 4
    LAYER = 5
    DESIGN = 6


class FileFormat(NamedTuple):
    """A file format: how it is recognized, and which function opens it."""

    # Returns the reader, which takes a path and the settings. Naming the reader outside a lambda would
    # resolve its lazy import when the table is built.
    load_reader: Callable[[], Callable[..., Source]] | None
    rank: FormatRank
    suffixes: str  # Separated by spaces.
    signature: bytes = b""  # A regular expression that must match in the file's leading bytes.
    marker_files: str = ""  # Any of these files makes a directory one input of this format.
    has_optional_heights: bool = False  # Whether the reader takes `needs_heights`.
    uses_xarray: bool = False  # xarray needs a local file or S3, and may find either points or a grid.
    reader_settings: str = "columns"  # Which of `columns` and `input_layer` the reader uses.


LAYER_SETTINGS = "columns input_layer"
# The first matching row gives a file's format. An archive has no reader: it is searched like a directory.
FORMATS = (
    FileFormat(lambda: open_las, FormatRank.POINTS, ".las .laz", reader_settings=""),
    FileFormat(lambda: open_ept, FormatRank.POINTS, "ept.json", marker_files="ept.json", reader_settings=""),
    FileFormat(
        lambda: open_raster,
        FormatRank.GRID,
        ".asc .txt .dat .xyz .csv",
        signature=TEXT_GRID_PATTERN,
        reader_settings="",
    ),
    FileFormat(
        lambda: open_text,
        FormatRank.POINTS,
        ".csv .tsv .txt .xyz .dat .pts .asc .gz",
        has_optional_heights=True,
    ),
    FileFormat(
        lambda: open_parquet, FormatRank.POINTS, ".parquet .geoparquet .pq", has_optional_heights=True
    ),
    FileFormat(lambda: open_npy, FormatRank.POINTS, ".npy", has_optional_heights=True, reader_settings=""),
    FileFormat(
        lambda: open_netcdf, FormatRank.POINTS, ".grd", signature=rb"\A(CDF|\x89HDF)", uses_xarray=True
    ),
    FileFormat(lambda: open_netcdf, FormatRank.POINTS, ".nc .nc4", uses_xarray=True),
    FileFormat(
        lambda: open_zarr,
        FormatRank.POINTS,
        ".zarr",
        marker_files="zarr.json .zgroup .zarray",
        uses_xarray=True,
    ),
    FileFormat(
        lambda: open_raster,
        FormatRank.GRID,
        ".tif .tiff .grd .bag .img .bil .flt .dem .hgt .dt0 .dt1 .dt2 .sdat .rst .bt",
        marker_files="hdr.adf",
        reader_settings="",
    ),
    FileFormat(
        lambda: open_raster_or_layer,
        FormatRank.MOSAIC,
        ".vrt",
        has_optional_heights=True,
        reader_settings=LAYER_SETTINGS,
    ),
    FileFormat(None, FormatRank.ARCHIVE, ".zip"),
    FileFormat(lambda: open_ply, FormatRank.MESH, ".ply"),
    FileFormat(
        lambda: open_raster_or_layer,
        FormatRank.LAYER,
        ".gpkg",
        has_optional_heights=True,
        reader_settings=LAYER_SETTINGS,
    ),
    FileFormat(
        lambda: open_layer,
        FormatRank.LAYER,
        ".shp .geojson .fgb .gml .kml .tab .mif",
        marker_files="gdb",
        reader_settings=LAYER_SETTINGS,
        has_optional_heights=True,
    ),
    FileFormat(
        lambda: open_design,
        FormatRank.LAYER,
        ".dxf",
        has_optional_heights=True,
        reader_settings=LAYER_SETTINGS,
    ),
    FileFormat(
        lambda: open_design,
        FormatRank.DESIGN,
        ".xml .landxml",
        signature=b"\0?".join(bytes([letter]) for letter in b"LandXML"),  # In UTF-8 or UTF-16.
        reader_settings="input_layer",
    ),
)
# The format of a file that is named explicitly and matches no row.
FALLBACK_FORMAT = FileFormat(
    lambda: open_raster_or_layer,
    FormatRank.LAYER,
    "",
    has_optional_heights=True,
    reader_settings=LAYER_SETTINGS,
)
KNOWN_SUFFIXES = tuple(dict.fromkeys(suffix for row in FORMATS for suffix in row.suffixes.split()))


def detect_format(path: Location) -> FileFormat | None:
    """Return the format of the file or single-input directory at `path`, or None if it matches none."""
    if is_dir(path):
        return next(
            (row for row in FORMATS if any(is_present(path / marker) for marker in row.marker_files.split())),
            None,
        )
    name = path.name.lower()
    inner_name = name.removesuffix(".gz")
    for file_format in FORMATS:
        suffixes = tuple(file_format.suffixes.split())
        if name.endswith(suffixes) and (
            not file_format.signature
            or (exists(path) and re.search(file_format.signature, read_range(path, 0, SIGNATURE_BYTES)))
        ):
            # Only text is read through gzip.
            is_compressed = inner_name != name and inner_name.endswith((*KNOWN_SUFFIXES, ".tar"))
            return None if is_compressed and not inner_name.endswith(suffixes) else file_format
    return None
