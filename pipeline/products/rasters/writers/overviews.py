"""Resampling a window of one GeoTIFF level to the next, which has half as many cells a side, rounded up.

Every level spans the same extent. Along an odd side an overview cell is therefore slightly under two source
cells wide, and cell j overlaps the source cells 2j - 1, 2j and 2j + 1.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from terrafit_support.jit import exact_kernel

type Resampling = Literal["mean", "circular_mean", "mode", "max", "min"]


def halve_range(cells: range) -> range:
    """Return the overview indices that the source indices `cells` determine. They start at 0 or are odd."""
    return range((cells.start + 1) // 2, (cells.stop + 1) // 2)


def resample_bands(
    bands: np.ndarray, window: Sequence[range], level_shape: Sequence[int], methods: Sequence[Resampling]
) -> np.ndarray:
    """Return the overview of bands[band, row, column], which hold `window` of a level. NaN is left out."""
    (rows, row_weights), (columns, column_weights) = map(_compute_overlaps, window, level_shape, strict=True)
    overlaps = rows, row_weights, columns, column_weights
    overview = np.empty((len(bands), len(rows), len(columns)), np.float32)
    for source, target, method in zip(bands, overview, methods, strict=True):
        match method:
            case "mean":
                target[:] = _compute_means(source, *overlaps)
            case "circular_mean":
                sines, cosines = (_compute_means(f(np.radians(source)), *overlaps) for f in (np.sin, np.cos))
                target[:] = np.degrees(np.arctan2(sines, cosines)) % 360
            case "mode":
                target[:] = _compute_modes(source, *overlaps)
            case "max" | "min":
                # A source cell without overlap is replaced by the middle one, which always overlaps.
                extreme = np.fmax if method == "max" else np.fmin
                by_row = extreme.reduce(source[np.where(row_weights, rows, rows[:, 1:2])], 1)
                target[:] = extreme.reduce(by_row[:, np.where(column_weights, columns, columns[:, 1:2])], 2)
    return overview


def _compute_overlaps(cells: range, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each overview cell's three indices into `cells`, and the fraction of it that each covers."""
    targets, overview_size = np.array(halve_range(cells))[:, None], (size + 1) // 2
    sources = 2 * targets + np.arange(-1, 2)
    # In units of 1 / (size * overview_size) of the side, every edge is an integer.
    starts = np.maximum(sources * overview_size, targets * size)
    stops = np.minimum((sources + 1) * overview_size, (targets + 1) * size)
    # Unsigned indices spare the kernels a test for negative ones, and 32-bit weights double the vector width.
    indices = np.clip(sources - cells.start, 0, len(cells) - 1).astype(np.uint32)
    return indices, (np.maximum(stops - starts, 0) / size).astype(np.float32)


@exact_kernel
def _compute_means(
    band: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
) -> np.ndarray:
    """Return the area-weighted mean of the source cells under each overview cell."""
    means = np.empty((len(rows), len(columns)), np.float32)
    sums, areas, zero = np.empty_like(band[0]), np.empty_like(band[0]), np.float32(0)
    for i in range(len(rows)):
        first, second, third = band[rows[i, 0]], band[rows[i, 1]], band[rows[i, 2]]
        a, b, c = row_weights[i, 0], row_weights[i, 1], row_weights[i, 2]
        for k in range(len(sums)):
            x, y, z = first[k], second[k], third[k]
            sums[k] = (a * x if x == x else zero) + (b * y if y == y else zero) + (c * z if z == z else zero)
            areas[k] = (a if x == x else zero) + (b if y == y else zero) + (c if z == z else zero)
        for j in range(len(columns)):
            left, middle, right = columns[j, 0], columns[j, 1], columns[j, 2]
            a, b, c = column_weights[j, 0], column_weights[j, 1], column_weights[j, 2]
            area = a * areas[left] + b * areas[middle] + c * areas[right]
            means[i, j] = (a * sums[left] + b * sums[middle] + c * sums[right]) / area if area else np.nan
    return means


@exact_kernel
def _compute_modes(
    band: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
) -> np.ndarray:
    """Return the value that covers the largest area of each overview cell, or the first of several."""
    modes = np.empty((len(rows), len(columns)), np.float32)
    values, areas = np.empty(9, np.float32), np.empty(9)
    for i in range(len(rows)):
        for j in range(len(columns)):
            for k in range(9):
                values[k] = band[rows[i, k // 3], columns[j, k % 3]]
                areas[k] = row_weights[i, k // 3] * column_weights[j, k % 3]
            mode, largest_area = np.nan, 0.0
            for k in range(9):
                if values[k] != mode:
                    area = 0.0
                    for other in range(k, 9):
                        area += areas[other] if values[other] == values[k] else 0.0
                    if area > largest_area:
                        mode, largest_area = values[k], area
            modes[i, j] = mode
    return modes
