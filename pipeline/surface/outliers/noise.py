"""The smoothing that the local noise of the heights requires."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.local_statistics import MIN_NOISE_FRACTION, NoiseMap, compute_lower_percentile
from pipeline.spatial.morphology import dilate_square
from pipeline.surface.outliers.patches import COUNT, RMS_RESIDUAL, Patches, PatchGrid

CELL_PATCHES = 6  # Patches along a cell's side. A cell has about 150 points of a uniform cloud.
# Unless it is tuned, smoothing is proportional to the noise variance to this power. Theory gives 1 for rough
# terrain and 2/3 for smooth.
POWER = 0.85
# The minimum that local noise reduces the smoothing to, with one node per point. It is typical of
# low-noise LiDAR.
LIGHT_SMOOTHING = 0.02


class LocalNoiseParameters(NamedTuple):
    """The thresholds of the smoothing that follows the local noise."""

    # Relief multiplies the residual variance by at least this in a block of twice the side. The factor is 3
    # to 4 on real terrain, and 16 on smooth terrain.
    min_relief_growth: float = 2.5
    # The maximum that local noise raises the smoothing to, with one node per point. It smooths over about 20
    # point spacings.
    max_smoothing: float = 60.0
    # Variances within this factor of the default keep the default smoothing, so sampling error has no effect.
    variance_tolerance: float = 2.0


LOCAL_NOISE_PARAMETERS = LocalNoiseParameters()


def estimate_outlier_noise(grid: PatchGrid, planes: np.ndarray, default_noise: float) -> np.ndarray:
    """Return the noise that outliers are compared with at each patch of `grid`, estimated from `planes`.

    It is `default_noise` unless all adjacent cells have less, since many outliers would inflate it.
    """
    noise = _map_noise(grid, planes, CELL_PATCHES)
    cells = np.fmin(dilate_square(np.nan_to_num(noise.cells, nan=-1)), default_noise)
    return noise.expand_cells(
        np.where(cells < 0, default_noise, cells.clip(MIN_NOISE_FRACTION * default_noise))
    )


def estimate_background_noise(grid: PatchGrid, planes: np.ndarray, default_noise: float) -> np.ndarray:
    """Return `NoiseMap.estimate_background` of `default_noise` at each patch of `grid`, from `planes`."""
    return _map_noise(grid, planes, CELL_PATCHES).estimate_background(default_noise)


def compute_smoothing_factors(
    patches: Patches,
    planes: np.ndarray,
    default_noise: float,
    smoothing: float,
    powers: tuple[float, float],
    node_rows: range,
    node_columns: range,
) -> np.ndarray | None:
    """Return the factor on `smoothing` at `node_rows` by `node_columns`, or None if it is 1 everywhere.

    `smoothing`, for one node per point, suits `default_noise`. Areas of `patches` with less noise need less.
    Areas with larger residuals from `planes` need more only if those are noise, which unlike relief does not
    grow with the block size. `powers` are the exponents of the variance ratio for the two cases.
    """
    limits = min(LIGHT_SMOOTHING / smoothing, 1), max(LOCAL_NOISE_PARAMETERS.max_smoothing / smoothing, 1)
    grid, coarse_patches = patches.grid, patches.coarsen()
    narrow = _map_noise(grid, planes, CELL_PATCHES)
    wide = _map_noise(coarse_patches.grid, coarse_patches.fit_planes(), CELL_PATCHES // 2)
    narrow_variances = (narrow.cells / default_noise) ** 2
    wide_variances = (wide.cells[: len(narrow.cells), : narrow.cells.shape[1]] / default_noise) ** 2
    white_variances = narrow_variances - np.maximum(wide_variances - narrow_variances, 0) / (
        LOCAL_NOISE_PARAMETERS.min_relief_growth - 1
    )
    white_variances = np.minimum(white_variances, compute_lower_percentile(white_variances))
    with np.errstate(invalid="ignore", divide="ignore"):
        logs = np.log(np.where(narrow_variances < 1, narrow_variances, np.maximum(white_variances, 1)))
    logs = np.sign(logs) * np.clip(
        2 * (np.abs(logs) - np.log(LOCAL_NOISE_PARAMETERS.variance_tolerance)), 0, np.abs(logs)
    )
    logs = _smooth_cells(np.clip(np.where(logs < 0, *powers) * logs, *np.log(limits)))
    if not logs.any():
        return None
    row_offset, column_offset = narrow.offset
    rows = _build_interpolation_matrix(
        ((np.array(node_rows) - grid.south) / grid.side + row_offset) / CELL_PATCHES, len(logs)
    )
    columns = _build_interpolation_matrix(
        ((np.array(node_columns) - grid.west) / grid.side + column_offset) / CELL_PATCHES, logs.shape[1]
    )
    factors: np.ndarray = np.exp(rows @ logs @ columns.T)
    return factors


def _map_noise(grid: PatchGrid, planes: np.ndarray, cell_side: int) -> NoiseMap:
    origin = round(grid.south / grid.side), round(grid.west / grid.side)
    return NoiseMap.from_residuals(planes[..., RMS_RESIDUAL], planes[..., COUNT], origin, cell_side)


def _smooth_cells(cells: np.ndarray) -> np.ndarray:
    """Return a weighted mean of the finite `cells` around each, to reduce variance and fill gaps."""
    sums = np.stack([np.nan_to_num(cells), np.isfinite(cells)])
    for _ in range(2):
        padded = np.pad(sums, ((0, 0), (1, 1), (0, 0)))
        sums = (padded[:, :-2] + 4 * padded[:, 1:-1] + padded[:, 2:]).swapaxes(1, 2)
    return np.asarray(sums[0] / np.maximum(sums[1], 1))


def _build_interpolation_matrix(positions: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the matrix that interpolates between `cell_count` cell centres at `positions`, in cells."""
    offsets = np.clip(positions - 0.5, 0, cell_count - 1)[:, None] - np.arange(cell_count)
    weights: np.ndarray = np.maximum(1 - np.abs(offsets), 0)
    return weights
