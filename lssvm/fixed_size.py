"""The fixed-size LS-SVM: a limited set of centres, whose normal equations accumulate every sample."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import blas

from lssvm import cholesky, packed
from lssvm.centres import MIN_NOVELTY, Centres, sample_indices
from lssvm.checks import (
    Floats,
    Samples,
    as_floats,
    check_memory,
    check_positive,
    check_rows,
    check_samples,
    check_two_samples,
)
from lssvm.gram import MAX_DIRECT_FEATURES, Kernel, choose_block_rows, iter_row_blocks
from terrafit_support.process_settings import limit_blas_threads

# Peak memory, in square matrices.
FIXED_SIZE_MATRICES = 8.0
# A sample replaces the least novel centre when it is this many times as novel. In a stationary stream such a
# sample is only an outlier, so the centres should stay; in a drifting one it is the first of many.
_STATIONARY_NOVELTY_RATIO = 100.0
_DRIFTING_NOVELTY_RATIO = 2.0
_MIN_STATIONARY_FAMILIARITY = 0.9
_FAMILIARITY_DECAY_SAMPLES = 200
# With more centres, BLAS parallelises the product well itself, and a matrix per thread would cost memory.
_MAX_THREADED_CENTRES = 512
# Rounding can make normal equations indefinite. The diagonal is increased by the first of these fractions
# that makes them positive definite.
_JITTER_FRACTIONS = (1e-14, 1e-12, 1e-10)


@dataclass(eq=False)
class FixedSizeModel:
    """The LS-SVM with w restricted to the span of the centres. Its size does not grow with the stream.

    As with `ExactModel`, `add` and `remove` return a new model. Create it with `empty` or `restore`.
    """

    C: float
    centres: Centres
    # Shape (outputs,). It is subtracted from the targets, so that their squares keep their precision.
    offset: Floats
    # The upper triangle of Σ weight r rᵀ, for r = (target - offset, 1, kernel at each centre).
    moments: Floats
    count: int = 0  # The number of samples.
    moved: bool = False  # Whether the centres have changed since the first sample.
    # The recent samples' mean kernel vector relative to the whole stream's: 1 if stationary, less if
    # drifting.
    familiarity: float = 1.0
    _factor: Floats | None = field(default=None, repr=False)
    _solution: tuple[Floats, Floats] | None = field(default=None, init=False, repr=False)

    @classmethod
    def empty(cls, kernel: Kernel, C: float, centres: ArrayLike, n_outputs: int = 1) -> Self:
        """Return a model with `kernel`, `C` and `n_outputs` but no samples, on `centres` (m, features)."""
        centres = as_floats(centres)
        if centres.ndim != 2 or not centres.size:
            raise ValueError(f"The centres have shape {centres.shape}. Give at least one row of features.")
        kernel.check_features(centres.shape[1])
        check_memory(len(centres), FIXED_SIZE_MATRICES)
        basis = Centres.from_points(kernel, check_rows("centres", centres, centres.shape[1]).copy())
        moments = np.zeros((n_outputs + 1 + len(centres),) * 2)
        return cls(check_positive("C", C), basis, np.zeros(n_outputs), moments)

    @classmethod
    def restore(cls, kernel: Kernel, C: float, state: Mapping[str, ArrayLike]) -> Self:
        """Return the model whose `state()` was `state`. `kernel` and `C` must be those of that model."""
        offset, moments = as_floats(state["offset"]), as_floats(state["moments"])
        empty_model = cls.empty(kernel, C, state["centres"], offset.size)
        if moments.shape != empty_model.moments.shape:
            raise ValueError(
                f"The state's moments have shape {moments.shape}, not {empty_model.moments.shape}. "
                "Give the arrays that one call of state() returned."
            )
        count, has_moved, familiarity = np.asarray(state["history"]).tolist()
        return cls(
            empty_model.C, empty_model.centres, offset, moments, int(count), bool(has_moved), familiarity
        )

    def state(self) -> dict[str, Floats]:
        """Return the four arrays that, with the kernel and `C`, define the model. Do not modify them."""
        history = np.array([self.count, self.moved, self.familiarity])
        return {"centres": self.points, "offset": self.offset, "moments": self.moments, "history": history}

    def __reduce__(self) -> tuple[Any, ...]:
        return self.restore, (self.kernel, self.C, self.state())

    def __len__(self) -> int:
        return self.count

    @property
    def kernel(self) -> Kernel:
        """The kernel of the centres."""
        return self.centres.kernel

    @property
    def points(self) -> Floats:
        """The centres, of shape (m, features)."""
        return self.centres.points

    def validate_samples(self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None) -> Samples:
        """Return `points`, `targets` and `weights` validated for this model's shapes, or raise ValueError."""
        return check_samples(points, targets, weights, self.points.shape[1], len(self.offset))

    def add(self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None) -> FixedSizeModel:
        """Return the model with `points` (k, features), `targets` (k, outputs) and `weights` (k,) added.

        The centres do not move.
        """
        points, targets, weights = self.validate_samples(points, targets, weights)
        if not len(points):
            return self
        offset = self.offset if self.count else targets.mean(axis=0)
        moments = self._accumulate_moments((points, targets - offset, weights), sign=1.0)
        model = replace(self, offset=offset, moments=moments, count=self.count + len(points), _factor=None)
        # For a few samples, rotating them into the factor is cheaper than factorising again.
        if self._factor is not None and len(points) <= len(self.points) // 32:
            model._factor = self._factor.copy()
            packed.update_factor(model._factor, self._build_design_matrix(points) * np.sqrt(weights)[:, None])
        return model

    def remove(
        self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> FixedSizeModel:
        """Return the model without `points` and `targets`, which must have been added with `weights`.

        The model stores no samples, so it detects one that was never added only if the sample count becomes
        negative or the moments indefinite.
        """
        points, targets, weights = self.validate_samples(points, targets, weights)
        if self.moved:
            raise ValueError(
                "The centres have moved to follow the stream, so a sample can no longer be removed exactly. "
                "Pin them with centres=, or use strategy='window' or 'prune'."
            )
        moments = self._accumulate_moments((points, targets - self.offset, weights), sign=-1.0)
        count = self.count - len(points)
        rounding = np.diag(_JITTER_FRACTIONS[-1] * self.moments.diagonal() + np.finfo(float).tiny)
        if count < 0 or cholesky.factorise(moments + rounding) is None:
            raise ValueError(
                f"Not all of these {len(points)} samples are among the {self.count} that the model learnt. "
                "Give each sample exactly as it was added, with its weight."
            )
        model = replace(self, moments=moments * (count > 0), count=count, _factor=None)
        model.coefficients()  # If too much precision is lost, fail now and not at the next prediction.
        return model

    def cover_points(self, points: Floats, budget: int) -> FixedSizeModel:
        """Return the model with centres added where `points` (n, features) are poorly covered.

        Beyond `budget` centres, each new one replaces the least novel. Earlier samples are not stored, so
        their kernel at a new centre is interpolated from the old centres.
        """
        centres, moments = self.centres, self.moments
        first_centre_row = len(self.offset) + 1
        probes = points[sample_indices(len(points), budget)]
        familiarity = self._compute_familiarity(probes)
        novelty_ratio = (
            _DRIFTING_NOVELTY_RATIO
            if familiarity < _MIN_STATIONARY_FAMILIARITY
            else _STATIONARY_NOVELTY_RATIO
        )
        # If started here, BLAS's threads would still be spinning when `add` needs their cores.
        with limit_blas_threads() if self._should_use_threads(len(points)) else nullcontext():
            novelty = centres.compute_novelty(probes)
        for probe in probes[novelty > _compute_novelty_threshold(centres, budget, novelty_ratio)]:
            if centres.compute_novelty(probe[None])[0] <= _compute_novelty_threshold(
                centres, budget, novelty_ratio
            ):
                continue
            centres, projection = centres.add_centre(probe)
            border = blas.dsymv(1.0, moments.T, np.append(np.zeros(first_centre_row), projection), lower=True)
            moments = np.pad(moments, (0, 1))
            moments[:, -1] = np.append(border, border[first_centre_row:] @ projection)
            if len(centres.points) > budget:
                least_novel_index = int(centres.inverse_diagonal.argmax())
                centres = centres.remove_centre(least_novel_index)
                moments = np.delete(
                    np.delete(moments, first_centre_row + least_novel_index, axis=0),
                    first_centre_row + least_novel_index,
                    axis=1,
                )
        if centres is self.centres:
            return replace(self, familiarity=familiarity)
        return FixedSizeModel(self.C, centres, self.offset, moments, self.count, self.count > 0, familiarity)

    def coefficients(self) -> tuple[Floats, Floats]:
        """Return alpha (outputs, m) and bias (outputs,). They are computed on first use, and cached."""
        if self._solution is None:
            output_count = len(self.offset)
            right_sides = self.moments[:output_count, output_count:]
            solution = np.array(
                [cholesky.solve(self._get_factor(), right_side) for right_side in right_sides]
                if self.count
                else right_sides
            )
            self._solution = solution[:, 1:].copy(), solution[:, 0] + self.offset * (self.count > 0)
        return self._solution

    def predict(self, points: ArrayLike) -> Floats:
        """Return the model's values at `points` (n, features), of shape (n, outputs)."""
        points = check_rows("points", points, self.points.shape[1])
        return self.kernel.expansion(points, self.points, *self.coefficients())

    def predict_std(self, points: ArrayLike) -> Floats:
        """Return the standard deviation of a new target at `points`, as `ExactModel.predict_std` does.

        The variance that the centres cannot represent is included.
        """
        check_two_samples("A standard deviation", self.count)
        points = check_rows("points", points, self.points.shape[1])
        output_count = len(self.offset)
        explained = cholesky.whiten_rows(
            self._get_factor(), self.moments[:output_count, output_count:].copy()
        )
        misfit = self.moments.diagonal()[:output_count] - np.vecdot(explained, explained)
        variance = 1.0 + self._compute_leverage(points)
        for block in iter_row_blocks(len(points), len(self.points)):
            variance[block] += self.C * self.centres.compute_novelty(points[block])
        return np.sqrt(np.outer(variance, np.maximum(misfit, 0.0) / (self.count - 1)))

    def leave_one_out(
        self, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> Floats:
        """Return each of `targets` minus its prediction from all the other samples, of shape (n, outputs).

        `points`, `targets` and `weights` must be samples that were added.
        """
        check_two_samples("A leave-one-out error", self.count)
        points, targets, weights = self.validate_samples(points, targets, weights)
        return (targets - self.predict(points)) / (1.0 - weights * self._compute_leverage(points))[:, None]

    def _compute_familiarity(self, points: Floats) -> float:
        """Return `familiarity`, an exponential moving average, updated with `points`."""
        bias_row = len(self.offset)
        sums = self.moments[bias_row, bias_row + 1 :]
        if not (len(points) and sums.any()):
            return self.familiarity
        stream_mean = sums / self.moments[bias_row, bias_row]
        batch_familiarity = (
            self.kernel.matrix(points, self.points).sum(axis=0)
            @ stream_mean
            / (len(points) * (stream_mean @ stream_mean))
        )
        decay = math.exp(-len(points) / _FAMILIARITY_DECAY_SAMPLES)
        return float(decay * self.familiarity + (1.0 - decay) * batch_familiarity)

    def _build_design_matrix(self, points: Floats) -> Floats:
        return np.concatenate((np.ones((len(points), 1)), self.kernel.matrix(points, self.points)), axis=1)

    def _compute_leverage(self, points: Floats) -> Floats:
        leverage = np.empty(len(points))
        for block in iter_row_blocks(len(points), len(self.points)):
            rows = cholesky.whiten_rows(self._get_factor(), self._build_design_matrix(points[block]))
            leverage[block] = np.vecdot(rows, rows)
        return leverage

    def _accumulate_moments(self, samples: Samples, sign: float) -> Floats:
        """Return a copy of `moments` with `samples` added (`sign` = 1) or subtracted (`sign` = -1)."""
        moments, sample_count = self.moments.copy(), len(samples[0])
        if not self._should_use_threads(sample_count):
            for columns in self._iter_weighted_columns(samples):
                blas.dsyrk(sign, columns.T, beta=1.0, c=moments.T, trans=True, lower=True, overwrite_c=True)
            return moments

        def compute_moments(partition: Samples) -> Floats:
            # NumPy's product, unlike SciPy's, releases the GIL.
            return sum(
                (columns @ columns.T for columns in self._iter_weighted_columns(partition)),
                np.zeros_like(moments),
            )

        with limit_blas_threads() as thread_count, ThreadPoolExecutor(thread_count) as pool:
            partition_count = min(thread_count, sample_count // choose_block_rows(len(moments)))
            for partial_moments in pool.map(
                compute_moments,
                zip(*(np.array_split(array, partition_count) for array in samples), strict=True),
            ):
                moments += sign * np.triu(partial_moments)
        return moments

    def _should_use_threads(self, sample_count: int) -> bool:
        centre_count, feature_count = self.points.shape
        # With more features the kernel goes through SciPy's BLAS, which holds the GIL.
        is_parallelisable = centre_count <= _MAX_THREADED_CENTRES and feature_count <= MAX_DIRECT_FEATURES
        return is_parallelisable and sample_count >= 2 * choose_block_rows(len(self.moments))

    def _iter_weighted_columns(self, samples: Samples) -> Iterator[Floats]:
        """Yield √weight r in blocks that share one buffer. A sample is a column, so inner loops are long."""
        first_centre_row, order = len(self.offset) + 1, len(self.moments)
        buffer = np.empty(order * min(len(samples[0]), choose_block_rows(order)))
        for block in iter_row_blocks(len(samples[0]), order):
            points, targets, weights = (array[block] for array in samples)
            columns = buffer[: order * len(points)].reshape(order, len(points))
            columns[: first_centre_row - 1], columns[first_centre_row - 1] = targets.T, 1.0
            self.kernel.fill(self.points, points, columns[first_centre_row:])
            if (weights != 1.0).any():
                columns *= np.sqrt(weights)
            yield columns

    def _get_factor(self) -> Floats:
        """Return the cached factor of the normal matrix of (bias, coefficients), with the penalty K / C."""
        if self._factor is not None:
            return self._factor
        output_count = len(self.offset)
        normal = self.moments[output_count:, output_count:].copy()
        normal[1:, 1:] += self.kernel.upper_triangle(self.points) / self.C
        for jitter in _JITTER_FRACTIONS:
            self._factor = cholesky.factorise(normal + np.diag(jitter * normal.diagonal()))
            if self._factor is not None:
                return self._factor
        raise ValueError(
            f"The normal equations of {self.count} samples are singular in double precision at "
            f"C = {self.C:g}. Fit again with a lower C or sigma."
        )


def _compute_novelty_threshold(centres: Centres, budget: int, novelty_ratio: float) -> float:
    if len(centres.points) < budget:
        return MIN_NOVELTY
    return max(novelty_ratio / centres.inverse_diagonal.max(), MIN_NOVELTY)
