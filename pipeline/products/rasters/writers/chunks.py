"""Splitting cells into a file's square chunks, and compressing them."""

from collections.abc import Iterator

import numpy as np
from isal import isal_zlib

from pipeline.spatial.tiling import TileGrid, Window


def deflate_array(data: np.ndarray) -> bytes:
    """Compress `data` to zlib's format with ISA-L, which is several times as fast as zlib."""
    return isal_zlib.compress(np.ascontiguousarray(data).data.cast("B"), 1)


def split_chunks(values: np.ndarray, side: int, fill_value: float) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the row, column and cells of each square chunk of the last two axes of `values`.

    Chunks are padded to `side` cells a side with `fill_value`.
    """
    full_window = Window.from_shape(values.shape)
    for window in TileGrid(side).split_window(full_window):
        chunk = cells = values[..., *window.get_slices(full_window)]
        if window.shape != (side, side):
            chunk = np.full((*cells.shape[:-2], side, side), fill_value, cells.dtype)
            chunk[..., : cells.shape[-2], : cells.shape[-1]] = cells
        yield window.row_start // side, window.column_start // side, chunk


def apply_float_predictor(bands: np.ndarray) -> np.ndarray:
    """Return the bytes of float32 `bands` (band, row, column) after TIFF's floating-point predictor.

    Each row has its values' most significant bytes first, and each byte minus that of the preceding cell.
    """
    band_count, row_count, _ = bands.shape
    cells = np.ascontiguousarray(bands.transpose(1, 2, 0), "<f4").view(np.uint8).reshape(row_count, -1, 4)
    planes = np.ascontiguousarray(cells[:, :, ::-1].transpose(0, 2, 1)).reshape(row_count, -1)
    differences = planes.copy()
    differences[:, band_count:] -= planes[:, :-band_count]
    return differences
