"""The nearest neighbour of each cell minimum in each of eight octants, and the features derived from them.

Like the neighbours in a triangulation, these surround a minimum across gaps of any width. Finding them takes
constant time per cell.
"""

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.planes import ZERO_MOMENTS, add_moments, solve_plane
from terrafit_support.jit import exact_kernel, fast_kernel

# The (row, column) offsets of the adjacent cells.
DIRECTIONS = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
NO_CELL = 20_000  # A row and column index far outside any window.
# A neighbour is level with a minimum if their heights differ by at most about `LEVEL_STEP` plus `LEVEL_SLOPE`
# times their distance in cells.
LEVEL_STEP, LEVEL_SLOPE = 0.2, 0.3
# The columns of `compute_neighbour_features`. Heights are those of the minimum above the reference.
PLANE_RESIDUAL, SLOPE, ROUGHNESS, DISTANCE, LEVEL_PLANE_RESIDUAL, LEVEL_FRACTION, EMPTY_FRACTION = range(7)
NEAREST_PLANE_RESIDUAL, COPLANAR_FRACTION, ABOVE_HIGHEST, ABOVE_LOWEST = range(7, 11)
MIN_RISE, LOW_RISE, HIGH_RISE, MAX_RISE, MIN_CHORD_RESIDUAL, MAX_CHORD_RESIDUAL, FEATURE_COUNT = range(11, 18)
MISSING_HEIGHT = 100.0  # The fill value for a height above neighbours that do not exist.


@exact_kernel
def find_octant_neighbours(indices: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return the index of each minimum's nearest other member in each octant, or -1, with shape (n, 8).

    `indices` is `CellMinima.indices`, and `is_member` has shape (n,). Opposite octants are 4 columns apart.
    The nearest member in a cell's octant is the cell itself, or the nearest member of one of the two adjacent
    cells in that octant, so one sweep finds them all.
    """
    rows, columns = indices.shape
    neighbours = np.empty((len(is_member), 8), np.int32)
    nearest_cells = np.full((rows + 2, columns + 2, 2), NO_CELL, np.int16)
    for k in range(8):
        ay, ax, by, bx = (
            DIRECTIONS[k, 0],
            DIRECTIONS[k, 1],
            DIRECTIONS[(k + 1) % 8, 0],
            DIRECTIONS[(k + 1) % 8, 1],
        )
        for row_step in range(rows):
            i = rows - 1 - row_step if ay + by > 0 else row_step
            current_row, first, second = (
                nearest_cells[i + 1],
                nearest_cells[i + 1 + ay],
                nearest_cells[i + 1 + by],
            )
            for column_step in range(columns):
                j = columns - 1 - column_step if ax + bx > 0 else column_step
                a, b, minimum_index = np.uint32(j + 1 + ax), np.uint32(j + 1 + bx), indices[i, np.uint32(j)]
                y, x, v, u = first[a, 0], first[a, 1], second[b, 0], second[b, 1]
                if minimum_index >= 0:
                    neighbours[np.uint32(minimum_index), k] = (
                        -1 if y == NO_CELL else indices[np.uint32(y), np.uint32(x)]
                    )
                if minimum_index >= 0 and is_member[np.uint32(minimum_index)]:
                    y, x = np.int16(i), np.int16(j)
                elif (v - i) * (v - i) + (u - j) * (u - j) < (y - i) * (y - i) + (x - j) * (x - j):
                    y, x = v, u
                current_row[np.uint32(j + 1), 0], current_row[np.uint32(j + 1), 1] = y, x
    return neighbours


@fast_kernel
def _fit_plane(offsets: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """Return the height at the origin, and the gradient, of the weighted plane through (3, 8) offsets."""
    moments = add_moments(ZERO_MOMENTS, 0.0, 0.0, 0.0, 1e-12)  # This keeps the total weight positive.
    for k in range(8):
        x, y, z = np.float64(offsets[X, k]), np.float64(offsets[Y, k]), np.float64(offsets[Z, k])
        moments = add_moments(moments, x, y, z, np.float64(weights[k]))
    # The small ridge keeps the plane level across neighbours that lie on one line.
    return solve_plane(moments, 0.02)[:3]


@fast_kernel
def compute_neighbour_features(points: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the features (n, `FEATURE_COUNT`) and gradients (n, 2) of `points`.

    `neighbours` has shape (n, 8). Each gradient is that of the ground on the point's side of any break line.
    """
    out, gradients = (
        np.empty((len(points), FEATURE_COUNT), np.float32),
        np.empty((len(points), 2), np.float32),
    )
    offsets, work = np.empty((3, 8), np.float32), np.empty((4, 8), np.float32)
    distances, weights, level_weights, exists = work[0], work[1], work[2], work[3]
    for p in range(len(points)):
        for k in range(8):
            exists[k], other = (
                neighbours[p, k] >= 0,
                np.uint32(p if neighbours[p, k] < 0 else neighbours[p, k]),
            )
            for axis in range(3):
                offsets[axis, k] = points[other, axis] - points[p, axis]
        count = distance_sum = support = np.float32(0)
        for k in range(8):
            squared_distance = offsets[X, k] ** 2 + offsets[Y, k] ** 2
            distances[k], weights[k] = (
                np.sqrt(squared_distance),
                exists[k] / (squared_distance + np.float32(0.5)),
            )
            misfit = offsets[Z, k] / (np.float32(LEVEL_STEP) + np.float32(LEVEL_SLOPE) * distances[k])
            similarity = exists[k] / (np.float32(1) + misfit * misfit) ** 2
            level_weights[k] = similarity * weights[k]
            count, distance_sum, support = (
                count + exists[k],
                distance_sum + distances[k],
                support + similarity,
            )
        height, slope_x, slope_y = _fit_plane(offsets, weights)
        scatter, total = 0.0, 1e-12
        for k in range(8):
            scatter += (
                weights[k] * (offsets[Z, k] - height - slope_x * offsets[X, k] - slope_y * offsets[Y, k]) ** 2
            )
            total += weights[k]
        out[p, PLANE_RESIDUAL], out[p, SLOPE] = -height, np.sqrt(slope_x * slope_x + slope_y * slope_y)
        out[p, ROUGHNESS], out[p, DISTANCE] = (
            np.sqrt(scatter / total),
            0.1 * distance_sum / np.maximum(count, 1),
        )
        height, gradients[p, X], gradients[p, Y] = _fit_plane(offsets, level_weights)
        out[p, LEVEL_PLANE_RESIDUAL], out[p, LEVEL_FRACTION], out[p, EMPTY_FRACTION] = (
            -height,
            support / 8,
            1 - count / 8,
        )
        _fill_extreme_features(offsets[Z], distances, exists, out[p])
    for p in range(len(points)):
        x, y, z = points[p, X], points[p, Y], points[p, Z]
        out[p, NEAREST_PLANE_RESIDUAL], out[p, COPLANAR_FRACTION] = compare_with_neighbour_planes(
            x, y, z, neighbours[p], points, gradients
        )
    return out, gradients


@fast_kernel
def _fill_extreme_features(
    heights: np.ndarray, distances: np.ndarray, exists: np.ndarray, out: np.ndarray
) -> None:
    """Write the features that are extremes over the neighbours into `out`.

    They are the heights above the highest and lowest neighbours, the two smallest and two largest rises from
    neighbours, and the minimum and maximum height above the chords between opposite neighbours.
    """
    highest, lowest, min_rise, second_min_rise, second_max_rise, max_rise = (
        -MISSING_HEIGHT,
        MISSING_HEIGHT,
        MISSING_HEIGHT,
        MISSING_HEIGHT,
        -MISSING_HEIGHT,
        -MISSING_HEIGHT,
    )
    for k in range(8):
        if exists[k]:
            highest, lowest, rise = (
                max(highest, heights[k]),
                min(lowest, heights[k]),
                -heights[k] / (distances[k] + 0.5),
            )
            min_rise, second_min_rise = min(min_rise, rise), min(second_min_rise, max(min_rise, rise))
            max_rise, second_max_rise = max(max_rise, rise), max(second_max_rise, min(max_rise, rise))
    min_residual, max_residual = MISSING_HEIGHT, -MISSING_HEIGHT
    for k in range(4):
        if exists[k] and exists[k + 4]:
            chord = (heights[k] * distances[k + 4] + heights[k + 4] * distances[k]) / (
                distances[k] + distances[k + 4] + 1e-6
            )
            min_residual, max_residual = min(min_residual, -chord), max(max_residual, -chord)
    out[ABOVE_HIGHEST], out[ABOVE_LOWEST] = -highest, -lowest
    out[MIN_RISE], out[LOW_RISE], out[HIGH_RISE], out[MAX_RISE] = (
        min_rise,
        min(second_min_rise, max_rise),
        max(second_max_rise, min_rise),
        max_rise,
    )
    out[MIN_CHORD_RESIDUAL], out[MAX_CHORD_RESIDUAL] = (
        (min_residual, max_residual)
        if min_residual <= max_residual
        else (out[PLANE_RESIDUAL], out[PLANE_RESIDUAL])
    )


@fast_kernel
def compare_with_neighbour_planes(
    x: float, y: float, z: float, neighbours: np.ndarray, points: np.ndarray, gradients: np.ndarray
) -> tuple[np.float32, np.float32]:
    """Return the residual of (`x`, `y`, `z`) from the closest plane of its `neighbours`.

    Also return the fraction of the planes that fit it. The planes pass through `points` with `gradients`. A
    cliff edge lies on the planes of the ground behind it, although it is far from the plane through all its
    neighbours.
    """
    closest, fraction = np.float32(MISSING_HEIGHT), np.float32(0)
    for k in range(8):
        if neighbours[k] >= 0:
            neighbour = np.uint32(neighbours[k])
            residual = (
                z
                - points[neighbour, Z]
                - gradients[neighbour, X] * (x - points[neighbour, X])
                - gradients[neighbour, Y] * (y - points[neighbour, Y])
            )
            closest = residual if abs(residual) < abs(closest) else closest
            fraction += np.float32(1) / (np.float32(8) + np.float32(8 / LEVEL_STEP**2) * residual * residual)
    return closest, fraction


@fast_kernel
def get_nearest_member_heights(
    points: np.ndarray, neighbours: np.ndarray, is_member: np.ndarray
) -> np.ndarray:
    """Return the z of each of `points` where `is_member`, or else that of its nearest neighbour.

    `neighbours` has shape (n, 8), and holds indices into `points`.
    """
    heights = np.empty(len(points), np.float32)
    for p in range(len(points)):
        heights[p], min_squared_distance = points[p, Z], 1e30
        for k in range(0 if is_member[p] else 8):
            neighbour = neighbours[p, k]
            if neighbour >= 0:
                squared_distance = (points[neighbour, X] - points[p, X]) ** 2 + (
                    points[neighbour, Y] - points[p, Y]
                ) ** 2
                if squared_distance < min_squared_distance:
                    heights[p], min_squared_distance = points[neighbour, Z], squared_distance
    return heights
