"""The centres of a fixed-size model: their initial selection, their coverage of a point, and updates to them.

The initial centres are the pivots of a randomly pivoted Cholesky factorisation.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas

from lssvm import cholesky
from lssvm.checks import Floats, Indices, Samples
from lssvm.gram import Kernel, compute_inner_products

# This keeps the centres' kernel matrix positive definite, even if centres repeat.
_RIDGE = 1e-11
# A point whose novelty is below this adds nothing that normal equations could resolve.
MIN_NOVELTY = 1e-9
# A downdate that shrinks an entry by more than this factor has lost too many digits to cancellation.
_MAX_DOWNDATE_RATIO = 1e4

# Centres are chosen among this many samples, or this many per centre if that is more, and each is the best of
# this many draws. All three are heuristics that trade accuracy against selection time.
_CANDIDATE_COUNT = 4000
_MIN_CANDIDATES_PER_CENTRE = 2
_DRAWS_PER_PIVOT = 8
# Comparing draws costs several times the factorisation, so later pivots take their first draw.
_MAX_COMPARED_PIVOTS = 512


@dataclass(frozen=True, eq=False)
class Centres:
    """Centres with the factor of their kernel matrix K.

    A point's novelty, 1 - kᵀ K⁻¹ k, is its squared distance in feature space from the centres' span.
    """

    kernel: Kernel
    points: Floats
    factor: Floats
    inverse_diagonal: Floats  # Of K: the reciprocal of each centre's novelty with respect to the others.

    @classmethod
    def from_points(cls, kernel: Kernel, points: Floats) -> Centres:
        """Return centres at `points` (m, features), with the factor of their matrix under `kernel`."""
        factor = _extend_factor(np.empty(0), kernel, points, len(points))
        return cls(kernel, points, factor, cholesky.compute_inverse_diagonal(factor))

    def compute_novelty(self, points: Floats) -> Floats:
        """Return the novelty of each of `points` (n, features), from 0 to 1."""
        rows = cholesky.whiten_rows(self.factor, self.kernel.matrix(points, self.points))
        explained: Floats = np.vecdot(rows, rows)
        return np.maximum(1.0 - explained, 0.0)

    def add_centre(self, point: Floats) -> tuple[Centres, Floats]:
        """Return new centres with `point` (features,) appended, and its projection on the old ones.

        The projection, of shape (m,), is the combination of the old centres' kernels that is nearest to the
        new one's.
        """
        points = np.vstack((self.points, point))
        factor = _extend_factor(self.factor, self.kernel, points, 1)
        projection = cholesky.solve(self.factor, self.kernel.matrix(points[-1:], self.points)[0])
        diagonal = np.append(self.inverse_diagonal, 0.0) + (np.append(projection, 1.0) / factor[-1]) ** 2
        return Centres(self.kernel, points, factor, diagonal), projection

    def remove_centre(self, index: int) -> Centres:
        """Return new centres without the one at `index`."""
        keep = np.arange(len(self.points)) != index
        factor = cholesky.delete(self.factor, keep)
        column = cholesky.solve(self.factor, 1.0 - keep)
        diagonal = self.inverse_diagonal[keep] - column[keep] ** 2 / column[index]
        if (diagonal * _MAX_DOWNDATE_RATIO < self.inverse_diagonal[keep]).any():
            diagonal = cholesky.compute_inverse_diagonal(factor)
        return Centres(self.kernel, self.points[keep], factor, diagonal)


def _extend_factor(factor: Floats, kernel: Kernel, points: Floats, new_count: int) -> Floats:
    extended = cholesky.extend(factor, kernel, points, np.full(new_count, _RIDGE))
    if extended is None:
        raise ValueError(
            f"{len(points)} centres are too close together to distinguish at sigma = {kernel.sigma:g}. "
            "Use fewer centres or a smaller sigma."
        )
    return extended


def sample_indices(count: int, limit: int) -> Indices:
    """Return up to `limit` sorted indices below `count`, at random to avoid aliasing with periodic data."""
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, limit, replace=False))


def _combine_rows(coefficients: Floats, rows: Floats) -> Floats:
    """Return `coefficients` @ `rows`, with the same BLAS as `compute_inner_products`."""
    transposed: Floats = blas.dgemm(1.0, rows.T, coefficients.T)
    return transposed.T


class _GreedyObjective:
    """The LS-SVM's objective under greedy feature selection, updated by Gram-Schmidt.

    Each feature has a column for each sample, and a separate column for its penalty.
    """

    def __init__(self, targets: Floats, weights: Floats, C: float, feature_count: int) -> None:
        self.sqrt_weights, self.penalty, self.feature_count = np.sqrt(weights), C**-0.5, feature_count
        self.basis = np.zeros((feature_count + 1, len(weights) + feature_count))
        self.basis[0, : len(weights)] = self.sqrt_weights / np.sqrt(weights.sum())  # The bias.
        centred = targets - np.average(targets, axis=0, weights=weights)
        self.targets = np.pad(centred.T * self.sqrt_weights, ((0, 0), (0, feature_count)))

    def select_best_feature(self, rank: int, candidates: Floats) -> int:
        """Accept as feature `rank` the row of `candidates` that minimises the objective. Return its index."""
        sample_count, basis = len(self.sqrt_weights), self.basis[: rank + 1]
        directions = np.zeros((len(candidates), basis.shape[1]))
        directions[:, :sample_count], directions[:, sample_count + rank] = (
            candidates * self.sqrt_weights,
            self.penalty,
        )
        directions -= _combine_rows(compute_inner_products(directions, basis), basis)
        directions /= np.sqrt(np.vecdot(directions, directions))[:, None]
        best_index = int((compute_inner_products(directions, self.targets) ** 2).sum(axis=1).argmax())
        self.basis[rank + 1] = directions[best_index]
        return best_index


def compute_pivoted_cholesky(
    kernel: Kernel, points: Floats, weights: Floats, budget: int, objective: _GreedyObjective | None = None
) -> tuple[list[int], Floats]:
    """Return up to `budget` pivot indices into `points`, and a low-rank factor F of shape (pivots, n).

    FᵀF approximates the `kernel` matrix of `points`. Pivots are drawn in proportion to `weights` times
    novelty, since taking the most novel would favour outliers. With `objective`, each pivot is the best of
    several draws.
    """
    rows = np.empty((min(budget, len(points)), len(points)))
    novelty = np.ones(len(points))
    pivots: list[int] = []
    for rank, draws in enumerate(np.random.default_rng(0).random((len(rows), _DRAWS_PER_PIVOT))):
        cumulative_weights = np.cumsum(np.where(novelty > MIN_NOVELTY, novelty * weights, 0.0))
        if cumulative_weights[-1] == 0.0:
            break
        active_objective = objective if objective is not None and rank < objective.feature_count else None
        drawn_indices = np.searchsorted(
            cumulative_weights,
            (draws if active_objective else draws[:1]) * cumulative_weights[-1],
            side="right",
        )
        candidates = kernel.matrix(points[drawn_indices], points)
        if rank:
            candidates -= _combine_rows(rows[:rank, drawn_indices].T, rows[:rank])
        candidates /= np.sqrt(novelty[drawn_indices])[:, None]
        best_index = active_objective.select_best_feature(rank, candidates) if active_objective else 0
        rows[rank] = candidates[best_index]
        novelty -= rows[rank] ** 2
        pivots.append(int(drawn_indices[best_index]))
    return pivots, rows[: len(pivots)]


def choose_centres(kernel: Kernel, C: float, samples: Samples, budget: int) -> Floats:
    """Return up to `budget` of the points of `samples`, or fewer if those cover all points to rounding error.

    Each centre is the one of a few random pivots that best fits the targets, given `kernel` and `C`.
    """
    candidate_indices = sample_indices(
        len(samples[0]), max(_CANDIDATE_COUNT, _MIN_CANDIDATES_PER_CENTRE * budget)
    )
    points, targets, weights = (array[candidate_indices] for array in samples)
    objective = _GreedyObjective(targets, weights, C, min(budget, _MAX_COMPARED_PIVOTS))
    return points[compute_pivoted_cholesky(kernel, points, weights, budget, objective)[0]]
