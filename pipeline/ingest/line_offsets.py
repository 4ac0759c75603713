"""The vertical offsets of survey lines, by robust least squares on their differences where they overlap.

Near a site, heights are modelled as one quadratic plus a constant for each line. Eliminating the quadratic
leaves a tie: the difference between two lines' constants. The offsets x then minimise

    sum over ties of w (x[first] - x[second] - difference)²  +  sum over lines of (x / prior deviation)².
"""

from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from conditioning.scaling import scale_symmetric
from pipeline.ingest.statistics import GOLDEN_RATIO_CONJUGATE
from pipeline.spatial.cell_index import CellIndex
from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.spatial.labelling import find_root
from terrafit_support.jit import exact_kernel

LINE = Z + 1  # The column of a point's line number. Lines count from 1, and 0 stands for no line.


class LineParameters(NamedTuple):
    """The heuristics of measuring and removing line offsets."""

    # The points in one quadratic. A cell that holds this many in a swath has one site.
    neighbour_count: int = 32
    # Lines are tied only if the quadratic inflates their difference's variance by at most this factor. It is
    # 2.25 at a crossing and about 10 at a T-junction. Between parallel lines, relief resembles an offset.
    max_variance_inflation: float = 16.0
    # Errors such as roll do not average out, so two lines' ties count as at most this many independent ones.
    max_independent_ties: int = 8
    iteration_count: int = 8  # of the reweighting
    # The probability of moving any line of a group that has no offsets.
    significance_level: float = 1e-3
    # The points that are sampled for each line.
    sample_size: int = 1 << 12
    # In a table of tracks, a new one starts at a step this many times as long as both adjacent steps.
    min_jump_ratio: float = 10.0


LINE_PARAMETERS = LineParameters()


class Ties(NamedTuple):
    """Differences between pairs of lines. Each field has shape (n,)."""

    x: np.ndarray
    y: np.ndarray
    first: np.ndarray  # The lower line number.
    second: np.ndarray
    differences: np.ndarray  # The first line's z minus the second's.
    weights: np.ndarray  # Inverse variances.


def find_ties(points: np.ndarray, cell_size: float, noise: float) -> Ties:
    """Return the ties among `points`, rows of (x, y, z, line), at one site in each cell with several lines.

    A tie depends only on the points within three cells. `noise` is a lower limit on the standard deviation of
    z. A site with a point of no line among its neighbours has no ties.
    """
    # The index merges coincident points, so they are separated by a negligible distance.
    jitter = (points[:, Z] / noise + points[:, LINE]) * GOLDEN_RATIO_CONJUGATE % 1 * (cell_size * 1e-5)
    index = CellIndex.from_points(points[:, XY] + jitter[:, None], cell_size)
    lines, starts = points[:, LINE].take(index.order), index.starts[:-1]
    sites = index.compute_means()[np.minimum.reduceat(lines, starts) < np.maximum.reduceat(lines, starts)]
    size = LINE_PARAMETERS.neighbour_count
    rows = index.find_nearest(sites, size, 2 * cell_size)[1]
    is_found = rows < len(points)
    neighbours = points.take(rows, axis=0, mode="clip")
    is_usable = (is_found.sum(axis=1) > size / 2) & (~is_found | (neighbours[..., LINE] > 0)).all(axis=1)
    neighbours, sites, is_found = neighbours[is_usable], sites[is_usable], is_found[is_usable]

    # A group is the neighbours of one site that share a line.
    u, v = ((neighbours[..., axis] - sites[:, axis, None]) / cell_size for axis in (X, Y))
    terms = np.stack([u, v, u * u, u * v, v * v, neighbours[..., Z] - neighbours[:, :1, Z]]) * is_found
    stride = int(lines.max(initial=0)) + 1
    keys = np.arange(len(sites))[:, None] * stride + neighbours[..., LINE].astype(int) * is_found
    keys, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    means = np.array([np.bincount(groups.ravel(), term.ravel(), len(keys)) for term in terms]) / counts
    centred = (terms - means[:, groups]).transpose(1, 0, 2)
    gram = centred @ centred.transpose(0, 2, 1)
    inverses = np.linalg.inv(gram[:, :-1, :-1] + 1e-9 * np.eye(len(terms) - 1))
    coefficients = np.matvec(inverses, gram[:, :-1, -1])
    group_sites, group_lines = np.divmod(keys, stride)
    freedom = is_found.sum(axis=1) - np.bincount(group_sites, group_lines > 0, len(sites)) - (len(terms) - 1)
    variances = (gram[:, -1, -1] - np.vecdot(coefficients, gram[:, :-1, -1])) / np.maximum(freedom, 1)

    # Each group is tied to the largest at its site.
    order = np.lexsort((counts * (group_lines > 0), group_sites))
    largest = order[np.searchsorted(group_sites, group_sites, "right") - 1]
    others = np.flatnonzero((group_lines > 0) & (largest != np.arange(len(keys))))
    first, second = np.sort([others, largest[others]], axis=0)
    site, steps = group_sites[first], (means[:, first] - means[:, second]).T
    base_factors = 1 / counts[first] + 1 / counts[second]
    factors = base_factors + np.vecdot(steps[:, :-1], np.matvec(inverses[site], steps[:, :-1]))
    # Lines of constant height are contours, which differ by design.
    is_tied = (factors < LINE_PARAMETERS.max_variance_inflation * base_factors) & (gram[site, -1, -1] > 1e-18)
    ties = (
        *sites[site].T,
        group_lines[first],
        group_lines[second],
        steps[:, -1] - np.vecdot(steps[:, :-1], coefficients[site]),
        1 / (factors * (np.maximum(variances[site], 0) + noise**2)),
    )
    return Ties._make(column[is_tied & (freedom[site] > 0)] for column in ties)


def sum_ties(ties: Ties, tile_size: float) -> Ties:
    """Return the normal equations of `ties` as one tie for each pair of lines in each tile of `tile_size`.

    Ties in a tile share their errors, so the result has the weight of the best.
    """
    keys = np.column_stack([ties.x // tile_size, ties.y // tile_size, ties.first, ties.second])
    keys, groups = np.unique(keys, axis=0, return_inverse=True)
    weights = np.zeros(len(keys))
    np.maximum.at(weights, groups, ties.weights)
    differences = np.bincount(groups, ties.weights * ties.differences) / np.bincount(groups, ties.weights)
    return Ties._make([*keys[:, XY].T * tile_size, *keys[:, Z:].T.astype(int), differences, weights])


class LineOffsets(NamedTuple):
    """The solution. Each field has an entry for each line, which is 0 or False if the line has no ties."""

    offsets: np.ndarray  # The mean over the points of each connected group of lines is zero.
    deviations: np.ndarray  # The standard errors of `offsets`.
    corrections: np.ndarray  # What removes the significant offsets, and keeps the mean height of each group.
    is_removed: np.ndarray  # Whether the line's own offset is among those.


def solve_offsets(ties: Ties, point_counts: np.ndarray) -> LineOffsets:
    """Return the offsets that best explain `ties`, for lines with `point_counts`, indexed by line number.

    Ties that disagree with the others, as on vegetation or real change, are reweighted by Cauchy's loss.
    """
    line_count = len(point_counts)
    keys, pair_indices, tie_counts = np.unique(
        ties.first * line_count + ties.second, return_inverse=True, return_counts=True
    )
    first, second = np.divmod(keys, line_count)
    groups = _label_groups(first, second, line_count)
    threshold = -NormalDist().inv_cdf(LINE_PARAMETERS.significance_level / 2 / line_count)
    sum_by_line = partial(np.bincount, np.concatenate([first, second]), minlength=line_count)

    def centre(values: np.ndarray) -> np.ndarray:
        sums, totals = (np.bincount(groups, point_counts * factor, line_count) for factor in (values, 1))
        centred: np.ndarray = values - (sums / np.maximum(totals, 1))[groups]
        return centred

    # A line's prior deviation is the typical difference, plus any on which all its own ties agree. The prior
    # stops errors from accumulating along a chain of lines, and holds a line whose error is not a constant.
    means, squares = (
        average_by_line(ties, ties.differences**power, (-1) ** power, line_count) for power in (1, 2)
    )
    agreed_squares = np.nan_to_num(np.maximum(means**2 - threshold**2 * (squares - means**2), 0))
    # Each pair's median is a start that no minority of its ties can move.
    order = np.lexsort((ties.differences, pair_indices))
    predicted = ties.differences[order[np.cumsum(tie_counts) - (tie_counts + 1) // 2]]
    unknown_count, redundancies = len(keys), 1 + (tie_counts - 1) / LINE_PARAMETERS.max_independent_ties
    for _ in range(LINE_PARAMETERS.iteration_count):
        squares = (ties.differences - predicted[pair_indices]) ** 2 * ties.weights
        # As many residuals as there are unknowns can be zero, whatever the errors.
        redundant_squares = np.append(np.sort(squares)[unknown_count:], 0)
        variance = max(np.median(redundant_squares) / NormalDist().inv_cdf(0.75) ** 2, 1)
        tie_weights = ties.weights / (variance + squares / 4)
        weights = np.bincount(pair_indices, tie_weights)
        differences = np.bincount(pair_indices, tie_weights * ties.differences) / weights
        weights /= redundancies
        forces = weights * differences
        prior_weights = 1 / (max(forces @ differences, len(keys)) / weights.sum() + agreed_squares)
        solve = _factorize(first, second, weights, sum_by_line(np.tile(weights, 2)) + prior_weights)
        offsets = solve(sum_by_line(np.concatenate([forces, -forces])))
        predicted, unknown_count = offsets[first] - offsets[second], line_count - len(np.unique(groups))

    # Solutions for random errors give the covariance's diagonal, to about a tenth, without a dense inverse.
    rng, variances, draw_count = np.random.default_rng(0), np.zeros(line_count), 32
    for _ in range(draw_count):
        errors, prior_errors = (
            np.copysign(np.sqrt(w), rng.random(len(w)) - 0.5) for w in (weights, prior_weights)
        )
        variances += centre(solve(sum_by_line(np.concatenate([errors, -errors])) + prior_errors)) ** 2
    offsets, deviations = centre(offsets), np.sqrt(variances / draw_count)
    # A tie votes for the offsets if they halve its squared difference, and leave no outlier. One that is
    # within its standard error of zero abstains.
    before, after = (1 + ties.weights * (ties.differences - d) ** 2 for d in (0, predicted[pair_indices]))
    is_outlier = after > threshold**2 * variance
    votes = np.where((2 * after < before) & ~is_outlier, 1, -1) * (before > 2)
    # Where outliers are common, a few ties can agree by chance.
    chances = is_outlier.mean() ** sum_by_line(np.tile(tie_counts / redundancies, 2))
    is_real = (average_by_line(ties, votes, 1, line_count) > 0) & (
        chances < LINE_PARAMETERS.significance_level
    )
    is_real &= np.isin(groups, groups[is_real & (np.abs(offsets) > threshold * deviations)])
    # A pair's difference is removed on two of three grounds. Otherwise its lines move together.
    is_supported = np.bincount(pair_indices, ties.weights * votes) > 0
    # A pair whose few ties may agree by chance says nothing of how a line without an offset should move.
    weights *= (is_outlier.mean() ** (tie_counts / redundancies) < LINE_PARAMETERS.significance_level) | (
        is_real[first] & is_real[second]
    )
    solve = _factorize(first, second, weights, sum_by_line(np.tile(weights, 2)) + prior_weights)
    forces = weights * predicted * (np.sum([is_real[first], is_real[second], is_supported], axis=0) > 1)
    corrections = -centre(solve(sum_by_line(np.concatenate([forces, -forces]))))
    is_followed = np.abs(corrections) > np.maximum(np.abs(offsets + corrections), threshold * deviations)
    return LineOffsets(offsets, deviations, corrections, is_real | is_followed)


def average_by_line(ties: Ties, values: np.ndarray, second_sign: int, line_count: int) -> np.ndarray:
    """Return each line's weighted mean of `values`, which has one for each of `ties`, or NaN if it has none.

    A value is multiplied by `second_sign` for the tie's second line.
    """
    lines, products = np.append(ties.first, ties.second), ties.weights * values
    totals = np.bincount(lines, np.tile(ties.weights, 2), line_count)
    sums = np.bincount(lines, np.append(products, second_sign * products), line_count)
    return sums / np.where(totals, totals, np.nan)


@exact_kernel
def _label_groups(first: np.ndarray, second: np.ndarray, line_count: int) -> np.ndarray:
    """Return the lowest line that each line is connected to through the pairs of `first` and `second`."""
    parents = np.arange(line_count)
    for pair in range(len(first)):
        root, other_root = find_root(parents, first[pair]), find_root(parents, second[pair])
        parents[max(root, other_root)] = min(root, other_root)
    for line in range(line_count):
        parents[line] = parents[parents[line]]
    return parents


def _factorize(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray, diagonal: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a solver for the symmetric matrix with `diagonal`, and -`weights` at (`first`, `second`).

    The matrix is scaled by its column maxima. A small one is dense, which spares the import of SciPy.
    """
    size, lines = len(diagonal), np.arange(len(diagonal))
    values = np.concatenate([diagonal, -weights, -weights])
    indices = np.concatenate([lines, first, second]), np.concatenate([lines, second, first])
    if size > 512:
        scaled, scale = scale_symmetric(sparse.coo_array((values, indices)))
        factors = splu(scaled.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        return lambda right_side: scale * factors.solve(scale * right_side)
    matrix = np.zeros((size, size))
    matrix[indices] = values
    scaled, scale = scale_symmetric(matrix)
    inverse = np.linalg.inv(scaled)
    return lambda right_side: scale * (inverse @ (scale * right_side))
