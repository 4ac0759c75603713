"""The exact LS-SVM, which stores every sample as a support vector."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lssvm import cholesky, packed
from lssvm.checks import (
    Floats,
    Indices,
    Samples,
    as_floats,
    check_positive,
    check_rows,
    check_samples,
    check_two_samples,
)
from lssvm.gram import Kernel, iter_row_blocks
from terrafit_support.jit import exact_kernel

# This width gives blocks of enough rows to amortise unpacking the factor for a triangular solve.
_STD_BLOCK_WIDTH = 256


@exact_kernel
def _are_rows_equal(left: Floats, i: int, right: Floats, j: int) -> bool:
    column = 0
    while column < left.shape[1] and left[i, column] == right[j, column]:
        column += 1
    column_count: int = left.shape[1]
    return column == column_count


@exact_kernel
def _find_samples(stored: Samples, queries: Samples, match_weights: bool) -> Indices:  # noqa: FBT001
    """Return the index in `stored` of each sample in `queries`, stopping at the first that is not found."""
    (points, targets, weights), (query_points, query_targets, query_weights) = stored, queries
    indices = np.empty(len(query_points), np.intp)
    is_matched = np.zeros(len(points), np.bool_)
    for i in range(len(query_points)):
        for j in range(len(points)):
            if is_matched[j] or (match_weights and weights[j] != query_weights[i]):
                continue
            if _are_rows_equal(points, j, query_points, i) and _are_rows_equal(targets, j, query_targets, i):
                indices[i], is_matched[j] = j, True
                break
        else:
            return indices[:i]
    return indices


@dataclass(eq=False, slots=True)
class ExactModel:
    """The minimiser of |w|² + C Σ weight (target - wᵀφ(point) - bias)², for each output.

    A model is immutable: `add` and `remove` return a new one, so a failure leaves the old one intact. Create
    it with `empty` or `restore`, which validate their arguments.
    """

    kernel: Kernel
    C: float
    points: Floats  # Shape (n, features), oldest first.
    targets: Floats  # Shape (n, outputs).
    weights: Floats  # Shape (n,).
    factor: Floats  # The packed Cholesky factor of K + diag(1 / (C weights)).
    _solution: tuple[Floats, Floats] | None = field(default=None, init=False, repr=False)

    @classmethod
    def empty(cls, kernel: Kernel, C: float, n_features: int, n_outputs: int = 1) -> Self:
        """Return a model with `kernel`, `C`, `n_features` and `n_outputs` but no samples. It predicts 0."""
        kernel.check_features(n_features)
        points, targets = np.empty((0, n_features)), np.empty((0, n_outputs))
        return cls(kernel, check_positive("C", C), points, targets, np.empty(0), np.empty(0))

    @classmethod
    def restore(cls, kernel: Kernel, C: float, state: Mapping[str, ArrayLike]) -> Self:
        """Return the model whose `state()` was `state`. `kernel` and `C` must be those of that model."""
        points, targets, weights, factor = (
            as_floats(state[name]) for name in ("points", "targets", "weights", "factor")
        )
        sample_count = weights.size
        shapes = points.shape[:-1], targets.shape[:-1], weights.shape, factor.shape
        if shapes != (
            (sample_count,),
            (sample_count,),
            (sample_count,),
            (sample_count * (sample_count + 1) // 2,),
        ):
            raise ValueError(
                f"The state's shapes do not match: points {points.shape}, targets {targets.shape}, weights "
                f"{weights.shape}, factor {factor.shape}. Give the arrays that one call of state() returned."
            )
        return cls(kernel, check_positive("C", C), points, targets, weights, factor)

    def state(self) -> dict[str, Floats]:
        """Return the four arrays that, with the kernel and `C`, define the model. Do not modify them."""
        return {
            "points": self.points,
            "targets": self.targets,
            "weights": self.weights,
            "factor": self.factor,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return self.restore, (self.kernel, self.C, self.state())

    def __len__(self) -> int:
        return len(self.points)

    def validate_samples(self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None) -> Samples:
        """Return `points`, `targets` and `weights` validated for this model's shapes, or raise ValueError."""
        return check_samples(points, targets, weights, self.points.shape[1], self.targets.shape[1])

    def add(self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None) -> ExactModel:
        """Return the model with `points` (k, features), `targets` (k, outputs) and `weights` (k,) appended.

        Samples of weight zero are skipped. For a single output, `targets` may have shape (k,).
        """
        points, targets, weights = self.validate_samples(points, targets, weights)
        points = np.concatenate((self.points, points))
        factor = cholesky.extend(self.factor, self.kernel, points, (1.0 / self.C) / weights)
        targets, weights = np.concatenate((self.targets, targets)), np.concatenate((self.weights, weights))
        if factor is None:
            raise ValueError(
                f"C times the largest weight is {self.C * weights.max():g}, too large for samples this close "
                "together: their kernel matrix is singular in double precision. Lower C or sigma."
            )
        return ExactModel(self.kernel, self.C, points, targets, weights, factor)

    def remove_at(self, positions: ArrayLike) -> ExactModel:
        """Return the model without the samples at the indices `positions`. The rest keep their order."""
        positions = np.asarray(positions)
        if not positions.size:
            return self
        if positions.dtype.kind not in "iu":
            raise ValueError(f"The positions have type {positions.dtype}. Give integers.")
        is_removed = np.zeros(len(self), dtype=bool)
        try:
            is_removed[positions] = True
        except IndexError:
            raise ValueError(
                f"The positions run from {positions.min()} to {positions.max()}, but the model holds "
                f"{len(self)} samples. Give positions below that."
            ) from None
        keep = ~is_removed
        points, targets = self.points.compress(keep, axis=0), self.targets.compress(keep, axis=0)
        factor = cholesky.delete(self.factor, keep)
        return ExactModel(self.kernel, self.C, points, targets, self.weights[keep], factor)

    def remove(self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None) -> ExactModel:
        """Return the model without the samples that match `points`, `targets` and `weights`, as in `find`."""
        return self.remove_at(self.find(points, targets, weights))

    def find(self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None) -> Indices:
        """Return a distinct index for each sample in `points` and `targets`.

        Of equal samples, the oldest matches first. `weights`, if passed, must match too. Raise ValueError if
        a sample is not in the model.
        """
        queries = self.validate_samples(points, targets, weights)
        indices = _find_samples((self.points, self.targets, self.weights), queries, weights is not None)
        if len(indices) < len(queries[0]):
            raise ValueError(
                f"The model does not hold the sample at {queries[0][len(indices)]} with that target and "
                "weight. Give each sample exactly as it was added, and none that a budget has dropped."
            )
        return indices

    def coefficients(self) -> tuple[Floats, Floats]:
        """Return alpha (outputs, n) and bias (outputs,). They are computed on first use, and cached."""
        if self._solution is None:
            self._solution = packed.solve_dual(self.factor, self.targets)
        return self._solution

    def predict(self, points: ArrayLike) -> Floats:
        """Return the model's values at `points` (m, features), of shape (m, outputs)."""
        points = check_rows("points", points, self.points.shape[1])
        return self.kernel.expansion(points, self.points, *self.coefficients())

    def predict_std(self, points: ArrayLike) -> Floats:
        """Return the standard deviation (m, outputs) of a new target of weight 1 at `points` (m, features).

        This treats the model as a Gaussian process with an unknown mean, whose amplitude is estimated by
        restricted maximum likelihood.
        """
        check_two_samples("A standard deviation", len(self))
        points = check_rows("points", points, self.points.shape[1])
        alpha, bias = self.coefficients()
        amplitude = np.vecdot(alpha, (self.targets - bias).T) / (len(self) - 1)
        ones = cholesky.whiten_rows(self.factor, np.ones((1, len(self))))[0]
        variance = np.empty(len(points))
        for block in iter_row_blocks(len(points), _STD_BLOCK_WIDTH):
            rows = cholesky.whiten_rows(self.factor, self.kernel.matrix(points[block], self.points))
            unexplained = np.maximum(1.0 - np.vecdot(rows, rows), 0.0)
            variance[block] = unexplained + (1.0 - np.vecdot(rows, ones)) ** 2 / (ones @ ones) + 1.0 / self.C
        return np.sqrt(np.outer(variance, np.maximum(amplitude, 0.0)))

    def leave_one_out(self) -> Floats:
        """Return each target minus its prediction from all the other samples, of shape (n, outputs)."""
        check_two_samples("A leave-one-out error", len(self))
        ones = cholesky.solve(self.factor, np.ones(len(self)))
        return compute_leave_one_out_errors(
            self.coefficients()[0], cholesky.compute_inverse_diagonal(self.factor), ones
        )


def compute_leave_one_out_errors(alpha: Floats, inverse_diagonal: Floats, inverse_ones: Floats) -> Floats:
    """Return leave-one-out errors (n, outputs) from `alpha` (outputs, n).

    `inverse_diagonal` (n,) is the diagonal of H⁻¹, and `inverse_ones` (n,) is H⁻¹ 1.
    """
    return (alpha / (inverse_diagonal - inverse_ones**2 / inverse_ones.sum())).T
