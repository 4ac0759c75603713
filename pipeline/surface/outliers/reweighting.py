"""Reweight the suspects of the robust fit by comparison with the terrain, which is the accepted points.

Suspects that continue the terrain join it. The others are linked into features, which are weighted as a
whole: a feature is kept if it hides the terrain, and has enough points for its height.
"""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import X, Y, Z
from pipeline.spatial.labelling import find_root
from pipeline.spatial.planes import compute_covariance, fit_robust_plane, sum_moments
from pipeline.surface.outliers.suspects import RobustFitParameters, compute_ridge
from terrafit_support.jit import exact_kernel

# The columns of a suspect's comparison with the terrain, which are NaN if there is too little terrain. EXCESS
# is its distance from the range of the terrain's heights about their plane. TOLERANCE is a multiple of their
# deviation, and LIMIT is the excess at which all weight is lost. DISTANCE is that of the nearest terrain.
EXCESS, TOLERANCE, LIMIT, HEIGHT, SLOPE_X, SLOPE_Y, DISTANCE = range(7)


class Suspects(NamedTuple):
    """Points whose weight is in question. Each field has one row per suspect."""

    indices: np.ndarray  # Into an array of points.
    neighbours: np.ndarray  # Indices too, in order of distance and padded with -1.
    noise: np.ndarray
    is_zero: np.ndarray  # A sounder logs a height of exactly zero when it loses the bed.


def compute_rejections(
    points: np.ndarray,
    suspects: Suspects,
    patch_side: float,
    noise: float,
    unit: float,
    parameters: RobustFitParameters,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of its weight that each of the (n, 4) `points` loses. Only `suspects` lose any.

    Also return the kept suspects that had too little terrain around them to be tested individually. `noise`
    is the survey's. `patch_side` is in the unit of x and y, which is `unit` map units long.
    """
    rejections = np.zeros(len(points))
    for growth_pass in range(parameters.growth_pass_count + 1):
        slots = np.full(len(points), -1)
        slots[suspects.indices] = np.arange(len(suspects.indices))
        comparison = _compare_with_terrain(points, suspects, slots, patch_side, parameters)
        is_attached = 2 * comparison[:, EXCESS] <= comparison[:, TOLERANCE]
        if not is_attached.any() or growth_pass == parameters.growth_pass_count:
            break
        suspects = Suspects(*(field[~is_attached] for field in suspects))
    labels, votes, resultants = _link_features(points, suspects, slots, comparison, parameters)

    def compute_means(values: np.ndarray) -> np.ndarray:
        """Return the mean of the finite `values` in each suspect's feature, or NaN if there are none."""
        counts = np.bincount(labels, np.isfinite(values))
        return np.take(np.bincount(labels, np.nan_to_num(values)) / np.where(counts, counts, np.nan), labels)

    # The weight falls linearly from half the limit. A feature takes the greatest loss of its points.
    losses = np.nan_to_num(2 * comparison[:, EXCESS] / comparison[:, LIMIT] - 1).clip(0, 1)
    is_detached = compute_means(np.sign(losses) - is_attached) > 0
    supported_heights = parameters.support_deviations * noise + unit * comparison[:, DISTANCE]
    is_unsupported = (
        compute_means(comparison[:, EXCESS] / supported_heights) > np.bincount(labels, votes)[labels]
    )
    feature_resultants, terrain_resultants = map(compute_means, resultants)
    contact_resultants = compute_means(np.where(np.isnan(resultants[0]), np.nan, resultants[1]))
    # A prior of half a one-sided contact keeps a single contact from rejecting a thin wall by chance.
    contact_counts = np.bincount(labels, np.isfinite(resultants[0]))[labels]
    separations = 1 - (1 - np.maximum(feature_resultants, contact_resultants)) * contact_counts / (
        contact_counts + 0.5
    )
    is_competing = separations < parameters.min_resultant
    is_run = feature_resultants > parameters.min_run_resultant
    is_dropout = suspects.is_zero & (is_run | (2 * terrain_resultants < parameters.min_resultant))
    np.maximum.at(feature_losses := np.zeros(len(labels)), labels, losses)
    is_rejected = is_detached & ~is_attached & (is_unsupported | is_competing | is_dropout)
    rejections[suspects.indices] = is_rejected * feature_losses[labels]
    return rejections, points[suspects.indices[~is_rejected & np.isnan(comparison[:, EXCESS])]]


@exact_kernel
def _compare_with_terrain(
    points: np.ndarray,
    suspects: Suspects,
    slots: np.ndarray,
    patch_side: float,
    parameters: RobustFitParameters,
) -> np.ndarray:
    """Compare each suspect with its nearest terrain points, whose `slots` among the suspects are -1."""
    comparison = np.full((len(suspects.indices), DISTANCE + 1), np.nan)
    offsets, weights = np.empty((suspects.neighbours.shape[1] // 2, 3)), np.ones(suspects.neighbours.shape[1])
    for slot, p in enumerate(suspects.indices):
        count = 0
        for q in suspects.neighbours[slot]:
            if q >= 0 and slots[q] < 0 and count < len(offsets):
                for axis in range(3):
                    offsets[count, axis] = points[q, axis] - points[p, axis]
                count += 1
        if 2 * count < len(offsets):
            continue
        terrain, low, high = offsets[:count], np.inf, -np.inf
        ridge, distance = compute_ridge(terrain), np.hypot(terrain[0, X], terrain[0, Y])
        height, slope_x, slope_y, spread = fit_robust_plane(terrain, ridge)
        for q in range(count):
            level = terrain[q, Z] - slope_x * terrain[q, X] - slope_y * terrain[q, Y]
            low, high = min(low, level), max(high, level)
        x, y, xx, xy, yy = compute_covariance(sum_moments(terrain, weights))
        xx, yy = xx + ridge, yy + ridge
        leverage = (yy * x * x - 2 * xy * x * y + xx * y * y) / (xx * yy - xy * xy)
        # The terrain can also vary more between an isolated point and its nearest neighbour.
        extrapolation = np.sqrt(1 + leverage) * max(distance / (2 * patch_side), 1.0)
        excess = max(low, -high, 0.0)
        tolerance = parameters.max_deviations * max(suspects.noise[slot], spread)
        # Where some of the terrain deviates half as far as the suspect, the spread understates its noise.
        limit = max(tolerance * extrapolation, abs(height) - excess)
        for column, value in enumerate((excess, tolerance, limit, height, slope_x, slope_y, distance)):
            comparison[slot, column] = value
    return comparison


@exact_kernel
def _link_features(
    points: np.ndarray,
    suspects: Suspects,
    slots: np.ndarray,
    comparison: np.ndarray,
    parameters: RobustFitParameters,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Link suspects that are nearer to each other in height than to the terrain, and label the features.

    Also return each suspect's vote for its feature. That is 1 if it is linked to its nearest neighbour, or is
    linked and lies beside the terrain, or shares its height with most adjacent suspects, and otherwise -1.
    The last result, of shape (2, m), has the mean resultant lengths of the directions from the nearest
    neighbour to the feature, if that neighbour is terrain, and from the suspect to the terrain, or else NaN.
    """
    labels = np.arange(len(suspects.indices))
    votes, resultants = np.empty(len(labels)), np.full((2, len(labels)), np.nan)
    for slot, p in enumerate(suspects.indices):
        nearest, is_compared = suspects.neighbours[slot, 0], np.isfinite(comparison[slot, EXCESS])
        is_contact = nearest >= 0 and slots[nearest] < 0
        tolerance = comparison[slot, TOLERANCE]
        heading = complex(points[p, X] - points[nearest, X], points[p, Y] - points[nearest, Y])
        # The feature's directions are relative to `heading`, which is that of the suspect itself.
        feature_sum, feature_count, min_angle, max_angle = 1 + 0j, 1, 0.0, 0.0
        terrain_sum, terrain_count, agreement, is_supported = 0j, 0, 0, False
        for q in suspects.neighbours[slot]:
            if q < 0:
                break
            offset = complex(points[q, X] - points[p, X], points[q, Y] - points[p, Y])
            if slots[q] < 0:
                terrain_sum, terrain_count = terrain_sum + offset / abs(offset), terrain_count + 1
                continue
            rise = comparison[slot, SLOPE_X] * offset.real + comparison[slot, SLOPE_Y] * offset.imag
            difference = abs(points[q, Z] - points[p, Z] - rise)
            agreement += 1 if difference < tolerance else -1
            if is_compared:
                is_linked = difference <= max(abs(comparison[slot, HEIGHT]) / 2, tolerance)
            else:
                is_linked = np.isnan(comparison[slots[q], EXCESS])
            if not is_linked or suspects.is_zero[slot] != suspects.is_zero[slots[q]]:
                continue
            labels[find_root(labels, slot)] = find_root(labels, slots[q])
            is_supported |= q == nearest
            feature_count += 1
            if is_contact:
                direction = 1 + offset / heading
                angle = np.arctan2(direction.imag, direction.real)
                feature_sum += direction / abs(direction)
                min_angle, max_angle = min(min_angle, angle), max(max_angle, angle)
        is_beside = feature_count > 1 and abs(terrain_sum) > parameters.min_resultant * terrain_count
        votes[slot] = 1 if is_supported or is_beside or agreement > 0 else -1
        if is_contact:
            # A prior of two points on one side keeps a few points from surrounding the terrain by chance.
            is_enclosed = max_angle - min_angle > np.pi
            resultants[0, slot] = 0 if is_enclosed else (abs(feature_sum) + 2) / (feature_count + 2)
        if terrain_count:
            resultants[1, slot] = abs(terrain_sum) / terrain_count
    for slot in range(len(labels)):
        labels[slot] = find_root(labels, slot)
    return labels, votes, resultants
