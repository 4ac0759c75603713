"""The output of --tiles or --tile-index: the cells and names of its GeoTIFFs, and their VRT."""

import math
import ntpath
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np
lazy import shapely

from pipeline.errors import TerrafitError
from pipeline.formats.kinds import KNOWN_SUFFIXES
from pipeline.paths.outputs import Output
from pipeline.paths.presence import is_file
from pipeline.products.rasters.layout import RasterLayout
from pipeline.products.rasters.product import GRID_MAPPING, Product
from pipeline.products.rasters.writers.geotiff import build_band_tags, get_band_unit
from pipeline.spatial.boxes import Box
from pipeline.spatial.raster import Raster
from pipeline.spatial.tiling import TileGrid, Window
lazy from pipeline.formats.shapes import load_named_polygons

MAX_TILE_COUNT = 100_000  # A heuristic limit on the files in one directory.
# A tile is written whole, including its empty cells. A tile of this side length, in cells, takes several
# seconds to compress.
MAX_OVERSIZED_TILE_SIDE = 20_000
# The fields that name a tile of an index, in order of preference. `gdaltindex` writes `location`.
TILE_NAME_FIELDS = ("name", "tile_name", "tilename", "tile", "tile_id", "tileid", "sheet", "location", "text")


class Tile(NamedTuple):
    """The cells of one file, which may extend beyond the raster."""

    window: Window
    clip: bytes | None  # Replaces the layout's clipping polygons.


def get_tile_directory(output: Output) -> Output:
    """Return the directory for the tiles of `output`."""
    return output.with_name(f"{output.stem}_tiles")


def has_only_tiles(directory: Output, output: Output) -> bool:
    """Return whether each file in `directory` is a tile of `output`, or a tile's sidecar.

    A tile is listed in the VRT of `output`, or named by its corner, or by row and column as in version 0.1.
    """
    pattern = re.compile(re.escape(output.stem) + r"_(-?[\d.]+_-?[\d.]+|r\d+_c\d+)\.tif")
    text = vrt.read_bytes().decode(errors="replace") if is_file(vrt := output.with_suffix(".vrt")) else ""
    listed_names = set(re.findall(r"/([^/<>]+)</SourceFilename>", text))
    names = (file.name.removesuffix(".aux.xml").removesuffix(".ovr") for file in directory.iterdir())
    return all(name in listed_names or pattern.fullmatch(name) for name in names)


def read_tile_index(source: str | Path, crs: str | None = None) -> dict[str, Any]:
    """Return the Shapely polygons of the index `source` in `crs`, by file name.

    A name cannot refer to another directory. Raise TerrafitError if two names would be one file.
    """
    polygons: dict[str, Any] = {}
    labels_by_key: dict[str, str] = {}
    for label, polygon in load_named_polygons(source, "--tile-index", crs, None, TILE_NAME_FIELDS):
        # An index of a delivery gives the path of each file.
        stem = PureWindowsPath(label).stem if label.lower().endswith(KNOWN_SUFFIXES) else label
        name = re.sub(r"[^\w .+-]", "_", unicodedata.normalize("NFC", stem)).strip(" .") + ".tif"
        # File systems allow 255 bytes, and a draft's name is longer.
        if name == ".tif" or ntpath.isreserved(name) or len(name.encode()) > 200:
            raise TerrafitError(f"The tile {label!r:.80} of {source} cannot name a file. Rename it.")
        if (key := name.casefold()) in labels_by_key:
            raise TerrafitError(
                f"The tiles {labels_by_key[key]!r} and {label!r} of {source} would both be written to "
                f"{name}. Give each polygon its own value in a field called name, or one text inside it."
            )
        polygons[name], labels_by_key[key] = polygon, label
    return polygons


def plan_indexed_tiles(layout: RasterLayout, source: str | Path) -> dict[str, Tile]:
    """Return the tile of each polygon of the index `source` that intersects `layout`, by file name.

    A tile has the cells whose centres are in its polygon.
    """
    raster, tiles, clip = layout.raster, {}, shapely.from_wkb(layout.clip)
    width, _, west, _, height, north = raster.transform
    for name, polygon in read_tile_index(source, layout.view.reference.crs).items():
        polygon = layout.view.convert_polygons(polygon, layout.view.reference.crs)
        if not shapely.box(*raster.bounds).intersection(polygon).area:
            continue
        corners = (np.reshape(polygon.bounds, (2, 2)) - (west, north)) / (width, height)
        window = Window(*(math.ceil(edge - 0.5) for edge in Box.from_points(corners)))
        _check_tile_size(max(window.shape), raster, f"The tile {name} of {max(window.shape):,} cells a side")
        if not window.is_empty:
            # Testing every cell against a rectangle would only repeat what its window says.
            is_rectangle = polygon.equals(polygon.envelope)
            tiles[name] = Tile(
                window, layout.clip if is_rectangle else (polygon & clip if clip else polygon).wkb
            )
    if not tiles:
        raise TerrafitError(
            f"No polygon of {source} contains a cell of the grid ({raster.bounds.format_ranges()}). Check "
            "the coordinate system of --tile-index."
        )
    return tiles


def _check_tile_size(side: int, raster: Raster, description: str) -> None:
    if side > max(MAX_OVERSIZED_TILE_SIDE, 2 * max(raster.shape)):
        raise TerrafitError(
            f"{description} is far more than the grid's {raster.columns:,} x {raster.rows:,} cells. "
            "Give a smaller size, or leave it out."
        )


def plan_tiles(layout: RasterLayout, tile_size: int, stem: str) -> dict[str, Tile]:
    """Return the square tiles of `layout`, by file name.

    A name is `stem` followed by the tile's south-west corner. Tiles are `tile_size` cells wide and are
    aligned to multiples of their size, or to the nearest cell edges, so the outer tiles extend beyond the
    raster.
    """
    raster = layout.raster
    _check_tile_size(tile_size, raster, f"--tiles {tile_size}")
    column = round(raster.west / raster.resolution) % tile_size
    row = round(-raster.north / raster.cell_height) % tile_size
    tile_count = math.ceil((raster.rows + row) / tile_size) * math.ceil((raster.columns + column) / tile_size)
    if tile_count > MAX_TILE_COUNT:
        raise TerrafitError(
            f"--tiles {tile_size} makes {tile_count:,} files, and the limit is {MAX_TILE_COUNT:,}. "
            "Give a larger size."
        )
    grid = TileGrid(tile_size, origin=(-column, -row))
    windows = map(grid.get_window, grid.find_tiles(raster.window.pad(0, -1)))
    return {
        f"{stem}_{'_'.join(_format_corner(raster.crop(*tile.ranges)))}.tif": Tile(tile, layout.clip)
        for tile in windows
    }


def _format_corner(tile: Raster) -> Iterator[str]:
    """Return the west and south edges of `tile` to seven decimals, which is a centimetre even in degrees."""
    # Adding 0.0 converts -0.0 to 0.0.
    return (f"{round(edge, 7) + 0.0:.7f}".rstrip("0").rstrip(".") for edge in tile.bounds[:2])


def write_vrt(path: Path, product: Product, tiles: Mapping[str, Window]) -> None:
    """Write a VRT of `product` to `path`.

    `tiles` maps each file's path, relative to the VRT's directory, to its rows and columns. These may extend
    beyond the raster.
    """
    root = Element(
        "VRTDataset", rasterXSize=str(product.raster.columns), rasterYSize=str(product.raster.rows)
    )
    if product.reference.crs:
        epoch = {"coordinateEpoch": str(product.reference.epoch)} if product.reference.epoch else {}
        SubElement(root, "SRS", epoch).text = product.reference.crs
    SubElement(root, "GeoTransform").text = (
        product.build_coordinates()[GRID_MAPPING].attributes["GeoTransform"].replace(" ", ",")
    )
    _add_tags(root, product.tags)
    for band_number, layer in enumerate(product.layers, 1):
        band = SubElement(root, "VRTRasterBand", dataType="Float32", band=str(band_number))
        for tag, text in (
            ("Description", product.get_title(layer)),
            ("NoDataValue", repr(product.nodata)),
            ("UnitType", get_band_unit(product, layer)),
        ):
            SubElement(band, tag).text = text
        _add_tags(band, build_band_tags(product, layer, None))
        for name, window in tiles.items():
            # The empty cells of a tile must not hide another tile whose window overlaps them.
            source = SubElement(band, "ComplexSource")
            SubElement(source, "SourceFilename", relativeToVRT="1").text = name
            SubElement(source, "SourceBand").text = str(band_number)
            visible_rows, visible_columns = window.intersection(product.raster.window).ranges
            size = {"xSize": str(len(visible_columns)), "ySize": str(len(visible_rows))}
            source_offset = {
                "xOff": str(visible_columns.start - window.column_start),
                "yOff": str(visible_rows.start - window.row_start),
            }
            SubElement(source, "SrcRect", size | source_offset)
            SubElement(source, "DstRect", size, xOff=str(visible_columns.start), yOff=str(visible_rows.start))
            SubElement(source, "NODATA").text = repr(product.nodata)
    indent(root)
    ElementTree(root).write(path, encoding="utf-8")


def _add_tags(parent: Element, tags: Mapping[str, object]) -> None:
    metadata = SubElement(parent, "Metadata")
    for key, value in tags.items():
        SubElement(metadata, "MDI", key=key).text = str(value)
