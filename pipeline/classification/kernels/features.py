"""The features of cell minima: their local shape, and their relation to the current ground estimate.

Features are lists of float32 tables with one row per minimum. The constants are heuristics that the shipped
weights were trained with, so changing any of them requires retraining.
"""

from itertools import chain

import numpy as np
lazy from scipy.ndimage import uniform_filter

from pipeline.classification.kernels import octants
from pipeline.classification.kernels.cell_minima import CellMinima
from pipeline.classification.kernels.octants import DIRECTIONS
from pipeline.classification.kernels.patches import FEATURE_SCALE, compute_patch_features
from pipeline.spatial.columns import Z
from pipeline.spatial.morphology import close_square, dilate_square, open_square
from pipeline.surface.smoothing_spline import SmoothingSpline
from terrafit_support.jit import exact_kernel

# A larger step between adjacent cells is a wall. A heuristic: steeper than the angle of repose.
MIN_WALL_HEIGHT = 1.2
WALL_FEATURE_COUNT = 4


# In cells. The largest opening removes a roof 160 cells wide, and depends on cells twice its radius away.
OPENING_RADII = (1, 2, 4, 8, 16, 32, 80)
# Narrow pits deeper than this are filled before the large openings, which they would lower.
MAX_PIT_DEPTH = 2.0
# The (step, slope) limits within which minima belong to one patch.
SHAPE_PATCH_LIMITS, GROUND_PATCH_LIMITS = ((0.15, 0.2), (0.4, 0.6)), ((0.15, 0.2), (0.3, 0.55))
SHAPE_NEIGHBOUR_COLUMNS = [
    *(octants.PLANE_RESIDUAL, octants.ROUGHNESS, octants.LEVEL_FRACTION, octants.COPLANAR_FRACTION),
    *(octants.MIN_RISE, octants.LOW_RISE, octants.HIGH_RISE, octants.MAX_RISE),
]
# The (spacing in cells, smoothing) of the splines through the estimated ground.
GROUND_SPLINES = ((2.5, 0.3), (7.0, 5.0))
TENSION, TOLERANCE = 0.02, 0.02


def apply_mean_filter(raster: np.ndarray, radius: int) -> np.ndarray:
    """Return the mean of the non-NaN cells of `raster` within `radius` cells, or 0 where there are none."""
    is_valid = ~np.isnan(raster)
    sums, counts = (uniform_filter(a, 2 * radius + 1) for a in (np.nan_to_num(raster), is_valid.astype("f4")))
    means: np.ndarray = sums / np.maximum(counts, 1e-4)
    return means


@exact_kernel
def compute_wall_features(
    heights: np.ndarray, indices: np.ndarray, minima_count: int, decay: float
) -> np.ndarray:
    """Scan the raster `heights` in eight directions, summing wall heights with a factor of `decay` per cell.

    `indices` is `CellMinima.indices`. The result, of shape (`minima_count`, 4), has the minimum, mean and
    maximum sum, and the largest sum that is reached from both ends of one line. The last is high on a bridge,
    and zero on a levee or above a cliff.
    """
    rows, columns = heights.shape
    wall_sums, scan_state = np.empty((minima_count, 8), np.float32), np.empty((2, columns + 2, 2), np.float32)
    for k in range(8):
        dy, dx = DIRECTIONS[k, 0], DIRECTIONS[k, 1]
        scan_state.fill(np.nan)
        for row_step in range(rows):
            i = rows - 1 - row_step if dy > 0 else row_step
            current_row, previous_row = scan_state[i & 1], scan_state[(i + dy) & 1]
            for column_step in range(columns):
                j = np.uint32(columns - 1 - column_step if dx > 0 else column_step)
                total, height = previous_row[np.uint32(j + 1 + dx), 0], previous_row[np.uint32(j + 1 + dx), 1]
                if indices[i, j] >= 0:
                    rise = heights[i, j] - height
                    total = np.float32(0) if np.isnan(rise) else np.float32(decay) * total
                    total, height = total + rise if abs(rise) > MIN_WALL_HEIGHT else total, heights[i, j]
                    wall_sums[np.uint32(indices[i, j]), k] = total
                current_row[j + 1, 0], current_row[j + 1, 1] = total, height
    out = np.empty((minima_count, WALL_FEATURE_COUNT), np.float32)
    for p in range(minima_count):
        min_sum, max_sum, two_sided_sum, total = np.inf, -np.inf, -np.inf, 0.0
        for k in range(4):
            forward, backward = wall_sums[p, k], wall_sums[p, k + 4]
            min_sum, max_sum, two_sided_sum = (
                min(min_sum, forward, backward),
                max(max_sum, forward, backward),
                max(two_sided_sum, min(forward, backward)),
            )
            total += forward + backward
        out[p, 0], out[p, 1], out[p, 2], out[p, 3] = min_sum, total / 8, max_sum, two_sided_sum
    return out


def fit_ground_spline(
    minima: CellMinima, scores: np.ndarray, spacing: float, smoothing: float
) -> SmoothingSpline:
    """Fit the `minima` whose `scores` are positive, weighted by score. `spacing` is in cells."""
    points = np.column_stack([minima.points, np.minimum(scores + 0.1, 1) ** 2])[scores > 0]
    return SmoothingSpline.from_points(
        points, minima.indices.shape, spacing, smoothing=smoothing, tension=TENSION, tolerance=TOLERANCE
    )


def compute_shape_features(minima: CellMinima, selected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ground-independent features and the initial scores of `minima` at the indices `selected`."""
    points, z, all_members = minima.points, minima.points[:, Z], np.ones(len(minima.points), bool)
    raster, cells = minima.to_raster(z, np.nan), np.flatnonzero(minima.indices >= 0)[selected]
    closed = close_square(raster, 1)
    filled = np.where(closed - raster > MAX_PIT_DEPTH, closed, raster)
    openings = [open_square(raster if radius < 16 else filled, radius) for radius in OPENING_RADII]
    # Openings truncate hilltops, so some are repeated on the detrended raster.
    detrended = raster - apply_mean_filter(apply_mean_filter(openings[2], 6), 6)
    axis_openings = [open_square(filled, 20, (axis,)) for axis in (0, 1)]
    thicknesses = minima.to_raster(minima.max_heights - z, np.nan)
    rasters = chain(
        (
            raster - base
            for base in (
                *openings,
                np.fmin(*axis_openings),
                np.fmax(*axis_openings),
                closed,
                close_square(raster, 4),
            )
        ),
        (detrended - open_square(detrended, radius) for radius in (2, 8)),
        (detrended, raster - close_square(openings[1], 8), apply_mean_filter(np.minimum(thicknesses, 3), 3)),
        (apply_mean_filter(np.minimum(raster - openings[2], 3), 8), thicknesses),
    )
    tables = [np.column_stack([values.take(cells) for values in rasters])]
    elevations = np.minimum(z - minima.sample_raster(openings[-1]), 10)
    initial_scores = np.where(
        (detrended - open_square(detrended, 4)).take(cells) < 0.5, np.float32(0.5), np.float32(-0.5)
    )
    del openings, axis_openings, rasters
    neighbours = octants.find_octant_neighbours(minima.indices, all_members)
    tables.append(
        octants.compute_neighbour_features(points, neighbours)[0].take(selected, axis=0)[
            :, SHAPE_NEIGHBOUR_COLUMNS
        ]
    )
    tables += [
        compute_patch_features(points, neighbours, all_members, elevations, *limits).take(selected, axis=0)
        for limits in SHAPE_PATCH_LIMITS
    ]
    tables.append(compute_wall_features(raster, minima.indices, len(z), 0.995).take(selected, axis=0))
    return np.ascontiguousarray(np.hstack(tables)), initial_scores


def compute_ground_features(minima: CellMinima, scores: np.ndarray) -> list[np.ndarray]:
    """Return the features of `minima` relative to those whose `scores` are positive.

    `scores` has shape (n,) and ranges from -1 to 1. At least one must be positive.
    """
    points, z, is_ground = minima.points, minima.points[:, Z], scores > 0
    neighbours = octants.find_octant_neighbours(minima.indices, is_ground)
    ground = minima.to_raster(octants.get_nearest_member_heights(points, neighbours, is_ground), np.nan)
    score_raster = minima.to_raster(FEATURE_SCALE * scores, np.nan)
    columns = [
        *(
            fit_ground_spline(minima, scores, *lattice).compute_residuals(points)
            for lattice in GROUND_SPLINES
        ),
        *(
            z - minima.sample_raster(base)
            for base in (open_square(ground, 3), open_square(ground, 12), close_square(ground, 5))
        ),
        *(minima.sample_raster(apply_mean_filter(score_raster, radius)) for radius in (1, 6)),
        minima.sample_raster(dilate_square(score_raster, 2)),
        FEATURE_SCALE * scores,
    ]
    return [
        octants.compute_neighbour_features(points, neighbours)[0],
        np.column_stack(columns),
        *(
            compute_patch_features(points, neighbours, is_ground, FEATURE_SCALE * scores, *limits)
            for limits in GROUND_PATCH_LIMITS
        ),
        compute_wall_features(ground, minima.indices, len(z), 0.98),
    ]
