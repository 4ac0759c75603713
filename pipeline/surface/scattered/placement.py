"""Place scattered centres over a thinned sample of the points, and compute their radii."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XY, Z
from pipeline.spatial.local_statistics import QUADRATIC_TERM_COUNT, LocalStatistics, compute_residuals


class PlacementParameters(NamedTuple):
    """The heuristics that place scattered centres and set their radii."""

    # The local spacing is the mean distance to this many neighbours, as in a hexagonal packing.
    neighbour_count: int = 6
    # Steps of Lloyd's iteration, which evens out the centres.
    lloyd_step_count: int = 8
    # The density of centres is proportional to the pilot fit's mean squared residual, raised to this power.
    roughness_power: float = 0.4
    # Rough terrain gets at most one centre per this many sample points.
    min_points_per_centre: float = 2.0
    # One centre in this many is wide, and its radius is multiplied by this factor.
    centres_per_wide_centre: int = 64
    wide_radius_factor: float = 5.0


PLACEMENT_PARAMETERS = PlacementParameters()


def place_centres(sample: np.ndarray, centre_count: int, is_adaptive: bool) -> np.ndarray:  # noqa: FBT001
    """Return (`centre_count`, 2) centres over the area of the (n, 3) `sample`.

    If `is_adaptive`, they are denser where the terrain is rough.
    """
    sample = sample[np.lexsort(sample.T)]
    xy, index = sample[:, XY].copy(), CellIndex.from_points(sample)
    areas = _compute_spacings(xy) ** 2
    quotas = _normalize_quotas(areas, centre_count)
    density = np.ones(len(sample))
    if is_adaptive:
        roughness = _estimate_roughness(sample, index, _bisect_points(xy, quotas, centre_count))
        density = roughness**PLACEMENT_PARAMETERS.roughness_power
        quotas = _normalize_quotas(areas * density, centre_count)
    # Lloyd's iteration settles at a density that is the square root of its weight.
    return _run_lloyd_iterations(_bisect_points(xy, quotas, centre_count), xy, quotas * density)


def compute_radii(centres: np.ndarray, support: float) -> np.ndarray:
    """Return the radius of each of (n, 2) `centres`, which is `support` local spacings.

    A few evenly spread centres are wider. They span voids, where the surface would otherwise revert to the
    polynomial.
    """
    radii: np.ndarray = support * _compute_spacings(centres)
    if wide_count := len(centres) // PLACEMENT_PARAMETERS.centres_per_wide_centre:
        radii[
            np.unique(_find_nearest_rows(centres, _bisect_points(centres, np.ones(len(centres)), wide_count)))
        ] *= PLACEMENT_PARAMETERS.wide_radius_factor
    return radii


def _compute_spacings(xy: np.ndarray) -> np.ndarray:
    """Return the mean distance from each row of `xy` (n, 2) to its nearest neighbours."""
    distances, _ = CellIndex.from_points(xy).find_nearest(xy, PLACEMENT_PARAMETERS.neighbour_count + 1)
    return distances[:, 1:].mean(axis=1, where=np.isfinite(distances[:, 1:]))


def _find_nearest_rows(centres: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the row of `centres` that is nearest to each of `queries`."""
    return CellIndex.from_points(centres).find_nearest(queries)[1][:, 0]


def _normalize_quotas(quotas: np.ndarray, centre_count: int) -> np.ndarray:
    """Scale `quotas` to sum to `centre_count`, and cap each so that every centre has enough points."""
    max_quota = max(1 / PLACEMENT_PARAMETERS.min_points_per_centre, centre_count / len(quotas))
    descending = np.sort(quotas)[::-1]
    # Factor k is correct if exactly the first k quotas are capped. The true factor is the largest.
    factors = (centre_count - max_quota * np.arange(len(quotas))) / np.cumsum(descending[::-1])[::-1]
    capped: np.ndarray = np.minimum(quotas * factors.max(), max_quota)
    return capped


def _bisect_points(xy: np.ndarray, quotas: np.ndarray, centre_count: int) -> np.ndarray:
    """Bisect `xy` recursively into `centre_count` cells of equal total quota, and return their centroids."""
    if centre_count == 1:
        return np.atleast_2d(np.asarray(quotas @ xy / quotas.sum()))
    # The axis is slightly rotated, so that gridded points do not tie.
    x, y = xy.T
    projection = x + np.pi / 1000 * y if np.ptp(x) > (1 + np.pi / 1000) * np.ptp(y) else y + np.pi / 1000 * x
    order, first_count = np.argsort(projection), centre_count // 2
    cumulative = np.cumsum(quotas[order])
    split_index = int(np.searchsorted(cumulative, cumulative[-1] * (first_count / centre_count + 1e-9)))
    split_index = min(max(split_index, first_count), len(order) - (centre_count - first_count))
    halves = (order[:split_index], first_count), (order[split_index:], centre_count - first_count)
    return np.concatenate([_bisect_points(xy[rows], quotas[rows], cell_count) for rows, cell_count in halves])


def _estimate_roughness(sample: np.ndarray, index: CellIndex, pilots: np.ndarray) -> np.ndarray:
    """Return at each point the mean squared residual of a pilot fit: a weighted quadratic at each pilot."""
    # A quadratic spans the area of one centre for each of its terms, and so is as flexible as the final fit.
    neighbour_count = min(max(QUADRATIC_TERM_COUNT * len(sample) // len(pilots), 16), len(sample))
    squares = []
    for pilot_batch in np.array_split(pilots, -(-len(pilots) // 500)):
        local = LocalStatistics.from_neighbours(index.find_neighbours(pilot_batch, neighbour_count))
        weights = (1 + 1e-6 - (local.distances / local.distances[:, -1:]) ** 2) ** 2
        residuals, _ = compute_residuals(local.neighbours, 2, weights)
        squares.append(np.average(residuals**2, axis=1, weights=weights))
    # The floor is for exact planes, whose only residual is rounding.
    floor = (1e-6 * np.ptp(sample[:, Z])) ** 2 or 1.0
    roughness: np.ndarray = np.maximum(np.concatenate(squares), floor)
    return roughness.take(_find_nearest_rows(pilots, sample))


def _run_lloyd_iterations(centres: np.ndarray, xy: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Move each of `centres` to the weighted mean of the `xy` nearest to it, repeatedly."""
    for _ in range(PLACEMENT_PARAMETERS.lloyd_step_count):
        nearest_centres = _find_nearest_rows(centres, xy)
        mass, *moments = (np.bincount(nearest_centres, weights * v, len(centres)) for v in (1, *xy.T))
        np.divide(np.transpose(moments), mass[:, None], out=centres, where=mass[:, None] > 0)
    return centres
