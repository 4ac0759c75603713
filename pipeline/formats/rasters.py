"""Rasters that GDAL opens: reading their cells as points, and sampling them at scattered positions."""

import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import rasterio
from rasterio.windows import Window

from pipeline.crs.bilinear import interpolate_raster
from pipeline.crs.systems import combine_crs, complete_reference
from pipeline.errors import TerrafitError, emit_notice
from pipeline.formats.gdal import OFFLINE_OPTIONS, expose_proj_database, find_linked_files, find_sidecars
from pipeline.formats.local_copies import open_via_local_copy
from pipeline.formats.source import Batch, ReadWindow, Source, UnreadableFileError, translate_read_errors
from pipeline.paths.locations import Location, is_present
from pipeline.settings import InputSettings
from pipeline.spatial.columns import X, Y, Z
from pipeline.store.reference import Reference, get_stored_unit, get_stored_unit_factor
from pipeline.store.survey import Grid

ASCII_BLOCK_BYTES = 1 << 18
_ASCII_HEADER = re.compile(
    rb"(\s*(\xef\xbb\xbf)?(?!nan|inf|null)[a-z_]{2,}[ \t]+\S+[ \t]*[\r\n])*", re.IGNORECASE
)
_ASCII_VALUE = re.compile(rb"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)|null|\x1a", re.IGNORECASE)


# Formats in which a row is found by parsing all those before it. One task reads such a file.
SEQUENTIAL_DRIVERS = ("AAIGrid", "GRASSASCIIGrid", "GSAG", "GXF", "ISG", "PNG", "USGSDEM", "XYZ", "ZMap")
# Remote files with these suffixes are read by byte ranges. Others are copied whole.
RANGE_READ_SUFFIXES = (".tif", ".tiff", ".bag", ".vrt")
# The names of the height band in terrafit's rasters and in BAG files.
HEIGHT_BANDS = ("elevation", "depth", "change")
# GDAL would round grids in text to 32 bits, and leave out a GeoTIFF's vertical system.
READ_OPTIONS = {
    "AAIGRID_DATATYPE": "Float64",
    "GRASSASCIIGRID_DATATYPE": "Float64",
    "GTIFF_REPORT_COMPD_CS": True,
}


MAX_WINDOW_CELLS = 1 << 22  # The limit for one read: 32 MB, which is less than a batch of points.


def _check_ascii_grid(path: Path, row_count: int, column_count: int) -> None:
    """Raise unless the ESRI ASCII grid at `path` has exactly one number for each cell.

    GDAL reads a non-numeric token as 0, and shifts the rows if they are too long.
    """
    value_count, partial_token = 0, b""
    with path.open("rb") as file:
        header = _ASCII_HEADER.match(file.read(ASCII_BLOCK_BYTES))
        file.seek(header.end() if header else 0)
        while block := file.read(ASCII_BLOCK_BYTES) or b" " * bool(partial_token):
            text = partial_token + block
            codes = np.frombuffer(text, np.uint8)
            is_token = codes > ord(" ")
            value_count += int(np.count_nonzero(is_token[:-1] > is_token[1:]))
            # A token that the block truncates is carried to the next block.
            end = len(text) - int(is_token[::-1].argmin())
            text, partial_token = text[:end], text[end:]
            if text and (codes.max() > ord("9") or any(sign in text for sign in b"*#/")):
                _check_ascii_tokens(path, text)
    if value_count != row_count * column_count:
        raise TerrafitError(
            f"{path} has {value_count:,} values, and its header declares {row_count:,} rows of "
            f"{column_count:,}, separated by spaces. It may be truncated. Correct its header, or export it "
            "again."
        )


def _check_ascii_tokens(path: Path, text: bytes) -> None:
    for token in set(text.split()) if text.translate(None, b"0123456789.,+-eE \t\r\n") else ():
        if not _ASCII_VALUE.fullmatch(token):
            raise TerrafitError(
                f"{path} has {token[:20].decode(errors='replace')!r} instead of a height. Replace it with "
                "the grid's NODATA_value."
            )


@dataclass(frozen=True)
class RasterChunk:
    """The cells in some `windows` of one band."""

    path: Location
    band_index: int  # Zero-based.
    windows: list[tuple[int, int, int, int]]  # The column, row, width and height of each.
    factor: float  # Converts from the band's unit to the stored unit.

    def read(self) -> Iterator[Batch]:
        """Yield one batch for each window, with a point at the centre of each valid cell."""
        with _open_unchecked(self.path) as raster:
            scale, offset = (
                self.factor * raster.scales[self.band_index],
                self.factor * raster.offsets[self.band_index],
            )
            a, b, c, d, e, f = raster.transform[:6]
            for window in self.windows:
                values = raster.read(self.band_index + 1, window=Window(*window), masked=True)
                is_valid = ~np.ma.getmaskarray(values) & ~np.isnan(values.data)
                columns, rows = (
                    np.arange(window[2]) + (window[0] + 0.5),
                    np.arange(window[3]) + (window[1] + 0.5),
                )
                cells = np.empty((*is_valid.shape, 3))
                np.add(a * columns, (b * rows + c)[:, None], out=cells[..., X])
                np.add(d * columns, (e * rows + f)[:, None], out=cells[..., Y])
                cells[..., Z] = values.data
                if (scale, offset) != (1, 0):
                    cells[..., Z] = cells[..., Z] * scale + offset
                points = cells.reshape(-1, 3)
                yield Batch(points if is_valid.all() else points.compress(is_valid.ravel(), axis=0))


@dataclass(frozen=True)
class _RasterPartitioner:
    """Divides a raster among tasks, by whole blocks where they fit, so that each is decompressed once."""

    path: Location
    band_index: int
    shape: tuple[int, int]  # Rows and columns.
    block_shape: tuple[int, int]
    transform: Any
    is_sequential: bool
    chunk_size: int
    factor: float

    def select_chunks(self, read_window: ReadWindow | None = None) -> list[RasterChunk]:
        """Return the chunks that intersect `read_window`, or all of them if it is None."""
        (height, width), first, last = self.block_shape, (0, 0), self.shape[::-1]
        if box := read_window and read_window.box:
            corners = (
                np.array([(x, y, 1) for x in box[::2] for y in box[1::2]])
                @ np.reshape(~self.transform, (3, 3))[:2].T
            )
            first = (
                np.clip(corners.min(axis=0) // (width, height) * (width, height), 0, last)
                .astype(int)
                .tolist()
            )
            last = np.clip(np.ceil(corners.max(axis=0)), 0, last).astype(int).tolist()
        width = max(min(max(self.chunk_size // (height * width), 1) * width, last[0] - first[0]), 1)
        height = max(self.chunk_size // width // height * height, min(height, self.chunk_size // width), 1)
        windows = [
            (column, row, min(width, last[0] - column), min(height, last[1] - row))
            for row in range(first[1], last[1], height)
            for column in range(first[0], last[0], width)
        ]
        partitions = [windows] if self.is_sequential else [[window] for window in windows]
        return [
            RasterChunk(self.path, self.band_index, partition, self.factor)
            for partition in partitions
            if partition
        ]


def open_raster(path: Location, settings: InputSettings) -> Source:
    """Open the height band of the raster at `path`."""
    companions = find_sidecars(path)
    # Through rasterio's `opener`, GDAL silently reads a text file such as a .prj as empty.
    supports_range_reads = path.suffix.lower() in RANGE_READ_SUFFIXES and all(
        c.suffix == ".xml" for c in companions
    )
    if isinstance(path, Path) or supports_range_reads:
        return _open_without_copy(path, settings, companions)
    return open_via_local_copy(
        path, companions, partial(_open_without_copy, settings=settings, companions=[])
    )


def _open_without_copy(path: Location, settings: InputSettings, companions: list[Location]) -> Source:
    companions = [*companions, *find_linked_files(path)]
    with _open_unchecked(path) as raster:
        if not raster.count:
            raise UnreadableFileError(
                f"{path} holds several rasters, or none. Save one of them with gdal_translate."
            )
        if raster.driver == "AAIGrid" and isinstance(path, Path):
            _check_ascii_grid(path, *raster.shape)
        if raster.count >= 3 and raster.dtypes[0] == "uint8":
            raise TerrafitError(f"{path} is a colour image, not a grid of heights.")
        band_index = next(
            (index for index, name in enumerate(raster.descriptions) if name in HEIGHT_BANDS), 0
        )
        if raster.count > 1 and raster.driver != "BAG":
            emit_notice(
                f"Band {band_index + 1} of the {raster.count} in {path.name} was taken as the heights."
            )
        grid, reference = get_raster_grid(raster), _read_reference(raster, band_index)
        block_shape, is_sequential = raster.block_shapes[band_index], raster.driver in SEQUENTIAL_DRIVERS
        factor = 1.0 if settings.z_unit else get_stored_unit_factor(raster.units[band_index])
        partitioner = _RasterPartitioner(
            path,
            band_index,
            raster.shape,
            block_shape,
            raster.transform,
            is_sequential,
            settings.chunk_size,
            factor,
        )
    select_chunks = partitioner.select_chunks if grid else None
    return Source(
        path.name,
        partitioner.select_chunks(),
        reference,
        path,
        grid,
        companions=companions,
        select_chunks=select_chunks,
    )


def _read_reference(raster: Any, band_index: int) -> Reference:
    tags, crs = raster.tags() | raster.tags(band_index + 1), _get_wkt(raster)
    if raster.driver == "BAG" and crs:
        # A BAG contains elevations in metres, although GDAL gives most of them a depth axis.
        heights = complete_reference(Reference(crs=crs)).replace(z_unit="m", positive="up")
        return heights.replace(crs=combine_crs(crs, heights))
    return Reference(
        crs=crs,
        datum=tags.get("vertical_datum"),  # terrafit writes this tag for a datum that GeoKeys cannot express.
        z_unit=get_stored_unit(raster.units[band_index]),
        positive="down" if tags.get("positive") == "down" else None,
    )


def get_raster_grid(raster: Any) -> Grid | None:
    """Return the grid of an open `raster`, or None if it is rotated."""
    width, x_skew, x, y_skew, height, y = raster.transform[:6]
    if raster.transform.is_identity:
        raise TerrafitError(f"{raster.name} does not say where its cells lie. Georeference it first.")
    if x_skew or y_skew:
        return None
    return Grid(
        crs=_get_wkt(raster),
        west=min(x, x + width * raster.width),
        north=max(y, y + height * raster.height),
        width=abs(width),
        height=abs(height),
        rows=raster.height,
        columns=raster.width,
    )


def open_raster_dataset(path: Location) -> AbstractContextManager[Any]:
    """Open `path` with rasterio, after checking that it does not refer to the network."""
    find_linked_files(path)
    return _open_unchecked(path)


@contextmanager
def _open_unchecked(path: Location) -> Iterator[Any]:
    """Yield an open raster. A remote one is fetched by terrafit, with its own credentials and retries."""
    failures: list[OSError] = []
    try:
        with (
            translate_read_errors(path, "raster", rasterio.errors.RasterioError),
            rasterio.Env(**READ_OPTIONS, **OFFLINE_OPTIONS),
            _open_with_rasterio(path, failures) as raster,
        ):
            yield raster
    except UnreadableFileError:
        if not failures:
            raise
    if failures:
        raise failures[0]


def _open_with_rasterio(path: Location, failures: list[OSError]) -> Any:
    if isinstance(path, Path):
        with expose_proj_database():
            return rasterio.open(path)

    def open_remote_file(name: str, mode: str = "rb") -> Any:  # noqa: ARG001
        if not (name and is_present(file := path if name == path.name else path.parent / name)):
            raise FileNotFoundError(name)
        return _ErrorRecordingFile(file.open("rb"), failures)

    with expose_proj_database():
        return rasterio.open(path.name, opener=open_remote_file)


class _ErrorRecordingFile(io.RawIOBase):
    """A file that records failed reads. GDAL would report a lost connection as damage, or not at all."""

    def __init__(self, file: IO[bytes], failures: list[OSError]) -> None:
        self.file, self.failures = file, failures

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        try:
            return self.file.read(size)
        except OSError as error:
            self.failures.append(error)
            return b""


def _get_wkt(raster: Any) -> str | None:
    return raster.crs.to_wkt(version="WKT2_2019") if raster.crs else None


def sample_raster(
    raster: Any, band_index: int, x: np.ndarray, y: np.ndarray, *, in_degrees: bool = False
) -> np.ndarray:
    """Interpolate the zero-based `band_index` of an open `raster` bilinearly between its cell centres.

    `x` and `y` have shape (N,) and are in the raster's CRS. Longitudes are wrapped if that is geographic, or
    if `in_degrees`. A position in an empty cell or outside the raster gives NaN. Values are in the unit that
    `get_stored_unit` returns for the band.
    """
    if not len(x):
        return np.empty(0)
    a, b, c, d, e, f = (~raster.transform)[:6]
    with np.errstate(invalid="ignore"):
        if in_degrees or (raster.crs and raster.crs.is_geographic):
            west = min(raster.bounds.left, raster.bounds.right)
            x = west + (x - west) % 360
        columns, rows = a * x + b * y + c, d * x + e * y + f
        if not np.isfinite(columns + rows).all():
            columns, rows = (np.nan_to_num(axis, nan=-1, posinf=-1, neginf=-1) for axis in (columns, rows))
    values: np.ndarray = (
        _interpolate_window(raster, band_index, columns, rows) * raster.scales[band_index]
        + raster.offsets[band_index]
    )
    values *= get_stored_unit_factor(raster.units[band_index])
    return values


def _interpolate_window(raster: Any, band_index: int, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Interpolate at fractional `columns` and `rows`, reading only their window, in parts if it is large."""
    (left, right), (top, bottom) = (
        (int(np.clip(axis.min() - 2, 0, size - 1)), int(np.clip(axis.max() + 3, 1, size)))
        for axis, size in ((columns, raster.width), (rows, raster.height))
    )
    if (right - left) * (bottom - top) > MAX_WINDOW_CELLS:
        in_first_half = (
            columns < (left + right) / 2 if right - left > bottom - top else rows < (top + bottom) / 2
        )
        result = np.empty(len(rows))
        for mask in (in_first_half, ~in_first_half):
            result[mask] = _interpolate_window(raster, band_index, columns[mask], rows[mask])
        return result
    values = raster.read(band_index + 1, window=Window(left, top, right - left, bottom - top), masked=True)
    return interpolate_raster(values.astype(float).filled(np.nan), columns - left, rows - top)
