"""The scikit-learn estimators. No other module of the package imports scikit-learn."""

from typing import Any, Self, override

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from lssvm.budget import Budget, Model
from lssvm.checks import Floats, check_positive, check_rows, check_samples
from lssvm.exact import ExactModel
from lssvm.fixed_size import FixedSizeModel
from lssvm.gram import Kernel
from lssvm.tuning import tune_hyperparameters


def _parse_hyperparameter(name: str, value: object) -> float | None:
    """Return `value`, the parameter called `name`, as a positive float, or None for "auto"."""
    if not isinstance(value, str):
        return check_positive(name, value)
    if value != "auto":
        raise ValueError(
            f"{name} is {value!r}. Give a positive number, or 'auto' to choose it from the data."
        )
    return None


class _OnlineLSSVM(BaseEstimator):  # type: ignore[misc]  # scikit-learn is untyped.
    """The base of regression and classification, which differ only in how `y` is encoded as targets."""

    model_: Model
    _flat: bool  # Whether there is a single output, returned without an output axis.

    def __init__(
        self,
        C: float | str = 100.0,
        sigma: float | str = 1.0,
        budget: int | None = None,
        *,
        kernel: str = "gaussian",
        strategy: str = "fixed",
        threshold: float = 0.0,
        centres: ArrayLike | None = None,
    ) -> None:
        self.C = C
        self.sigma = sigma
        self.budget = budget
        self.kernel = kernel
        self.strategy = strategy
        self.threshold = threshold
        self.centres = centres

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Discard any earlier fit, and fit `X` (n, features) to `y` (n,) or, for regression, (n, outputs).

        `sample_weight` (n,) multiplies each sample's squared error.
        """
        return self._fit(X, y, sample_weight, classes=None)

    def remove(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Unlearn samples exactly. Pass the same `X`, `y` and `sample_weight` as when they were learnt."""
        self.model_ = self._get_fitted_model().remove(*self._prepare_samples(X, y), sample_weight)
        return self

    def remove_at(self, positions: ArrayLike) -> Self:
        """Unlearn the samples at the indices `positions` in `support_vectors_`, which is oldest first."""
        self.model_ = self._get_exact_model("remove(X, y)").remove_at(positions)
        return self

    def leave_one_out(
        self, X: ArrayLike | None = None, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Floats:
        """Return each target minus its prediction from all the other samples, in closed form.

        There is one row for each support vector or, if they are passed, for each learnt sample in `X`, `y`
        and `sample_weight`. A fixed-size model stores no samples, so it requires them. A classifier's targets
        are ±1.
        """
        if X is None:
            return self._squeeze_outputs(self._get_exact_model("leave_one_out(X, y)").leave_one_out())
        model = self._get_fitted_model()
        samples = (*self._prepare_samples(X, y), sample_weight)
        if isinstance(model, FixedSizeModel):
            return self._squeeze_outputs(model.leave_one_out(*samples))
        return self._squeeze_outputs(model.leave_one_out()[model.find(*samples)])

    @property
    def support_vectors_(self) -> Floats:
        """The stored samples, oldest first, or a fixed-size model's centres."""
        return self._get_fitted_model().points.copy()

    @property
    def dual_coef_(self) -> Floats:
        """Alpha: one row for each support vector."""
        return self._squeeze_outputs(self._get_fitted_model().coefficients()[0].T.copy())

    @property
    def intercept_(self) -> Floats:
        """The bias: a number, or one for each output."""
        bias: Floats = self._squeeze_outputs(self._get_fitted_model().coefficients()[1][None].copy())[0]
        return bias

    def _init_outputs(self, y: NDArray[Any], classes: ArrayLike | None) -> bool:
        """Set up the outputs from the first `y` and `classes`, and return the value of `_flat`."""
        raise NotImplementedError

    def _encode_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        raise NotImplementedError

    def _squeeze_outputs(self, values: Floats) -> Floats:
        return values[:, 0] if self._flat else values

    def _snapshot_settings(self) -> tuple[Any, ...]:
        centres = None if self.centres is None else np.asarray(self.centres).tobytes()
        return self.C, self.sigma, self.budget, self.kernel, self.strategy, self.threshold, centres

    def _fit(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, classes: ArrayLike | None) -> Self:
        previous_state = self.__dict__.copy()
        try:
            X, labels = self._validate_with_sklearn(X, y, reset=True)
            self._flat = self._init_outputs(labels, classes)
            targets = self._encode_targets(labels).reshape(len(labels), -1)
            self._fit_new_model(*check_samples(X, targets, weights, self.n_features_in_, targets.shape[1]))
        except BaseException:
            self.__dict__ = previous_state
            raise
        return self

    def _fit_new_model(self, points: Floats, targets: Floats, weights: Floats) -> None:
        if not len(points):
            raise ValueError("Every sample weight is zero. Give at least one sample a positive weight.")
        C, sigma = _parse_hyperparameter("C", self.C), _parse_hyperparameter("sigma", self.sigma)
        Kernel(self.kernel, 1.0).check_features(points.shape[1])
        budget = Budget(self.budget, self.strategy, self.threshold)
        centres = self._validate_centres(budget)
        if centres is None:
            budget.check_memory(len(points))
        if C is None or sigma is None:
            # A window retains only the latest samples, and a fixed-size model's rank is its centre count.
            retained = slice(-budget.size if budget.size and budget.strategy == "window" else 0, None)
            rank = (
                len(centres) if centres is not None else budget.size if budget.strategy == "fixed" else None
            )
            C, sigma = tune_hyperparameters(
                self.kernel, points[retained], targets[retained], weights[retained], C, sigma, rank
            )
        kernel = Kernel(self.kernel, sigma)
        model: Model = ExactModel.empty(kernel, C, points.shape[1], targets.shape[1])
        if centres is not None:
            model, budget = FixedSizeModel.empty(kernel, C, centres, targets.shape[1]), Budget()
        self.model_ = budget.add(model, points, targets, weights)
        self.model_.coefficients()
        self.C_, self.sigma_, self._budget, self._fitted_settings = (
            C,
            sigma,
            budget,
            self._snapshot_settings(),
        )

    def _validate_centres(self, budget: Budget) -> Floats | None:
        if self.centres is None:
            return None
        centres = check_rows("centres", self.centres, self.n_features_in_)
        if budget.strategy != "fixed" or len(centres) > (budget.size or len(centres)):
            raise ValueError(
                f"{len(centres)} centres do not suit budget={budget.size} and strategy={budget.strategy!r}. "
                "Leave both at their defaults: the centres set the size."
            )
        return centres

    def _partial_fit(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, classes: ArrayLike | None = None
    ) -> Self:
        if not hasattr(self, "model_"):
            return self._fit(X, y, weights, classes)
        if self._snapshot_settings() != self._fitted_settings:
            raise ValueError(
                f"The parameters have changed since the model was fitted: it is now {self!r}. "
                "Call fit to start again, or set them back."
            )
        self.model_ = self._budget.add(self.model_, *self._prepare_samples(X, y), weights)
        return self

    def _get_fitted_model(self) -> Model:
        if not hasattr(self, "model_"):
            check_is_fitted(self, "model_")
        return self.model_

    def _get_exact_model(self, remedy: str) -> ExactModel:
        if isinstance(model := self._get_fitted_model(), FixedSizeModel):
            raise ValueError(f"A fixed-size model keeps none of its {len(model)} samples. Call {remedy}.")
        return model

    def _can_skip_validation(self, X: Any) -> bool:
        """Return whether `X` can skip scikit-learn's validation, which costs more than a one-sample update.

        The core still checks its values.
        """
        return (
            type(X) is np.ndarray
            and X.dtype.kind in "fiu"
            and X.shape[1:] == (self.n_features_in_,)
            and len(X) > 0
            and not hasattr(self, "feature_names_in_")
        )

    def _validate_with_sklearn(self, X: Any, y: Any, *, reset: bool) -> tuple[Floats, NDArray[Any]]:
        is_regression = isinstance(self, RegressorMixin)
        validated: tuple[Floats, NDArray[Any]] = validate_data(
            self,
            X,
            y,
            reset=reset,
            dtype=np.float64,
            order="C",
            multi_output=is_regression,
            y_numeric=is_regression,
        )
        return validated

    def _prepare_samples(self, X: Any, y: Any) -> tuple[Floats, NDArray[Any]]:
        is_simple_y = (
            type(y) is np.ndarray and y.dtype.kind in "fiubU" and y.ndim == (1 if self._flat else y.ndim)
        )
        if not (is_simple_y and self._can_skip_validation(X)):
            X, y = self._validate_with_sklearn(X, y, reset=False)
        return X, self._encode_targets(y)

    def _prepare_queries(self, X: Any) -> Floats:
        if not len(self._get_fitted_model()):
            raise ValueError("Every sample has been removed, so there is nothing to predict from. Add some.")
        points: Floats = (
            X
            if self._can_skip_validation(X)
            else validate_data(self, X, reset=False, dtype=np.float64, order="C")
        )
        return points


class LSSVR(MultiOutputMixin, RegressorMixin, _OnlineLSSVM):  # type: ignore[misc]
    """Least-squares support vector regression that learns and unlearns samples without refitting.

    - `C` weighs the squared errors against smoothness. "auto" chooses it by leave-one-out error.
    - `sigma` is the kernel's length in the unit of X, or "auto". The Gaussian is exp(-distance² / sigma²).
    - `kernel` is "gaussian", "matern12", "matern32", "matern52" or "wendland".
    - `budget` is the maximum number of support vectors, or None.
    - `strategy` applies beyond the budget. "fixed" accumulates all samples on that many centres, "prune"
      drops the vector of smallest |alpha|, and "window" drops the oldest.
    - `threshold` makes pruning also drop every vector whose |alpha| is below it.
    - `centres`, of shape (m, features), are those of a fixed-size model. They never move.

    After a fit, `C_` and `sigma_` are the values in use, and `model_` is an ExactModel or a FixedSizeModel.
    """

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add the samples `X` and `y`, with `sample_weight`, as in `fit`. The first call is a `fit`."""
        return self._partial_fit(X, y, sample_weight)

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,  # noqa: FBT001, FBT002
    ) -> Floats | tuple[Floats, Floats]:
        """Return the predictions at `X` (n, features).

        With `return_std`, also return the standard deviation of a new target about each.
        """
        points = self._prepare_queries(X)
        values = self._squeeze_outputs(self.model_.predict(points))
        return (values, self._squeeze_outputs(self.model_.predict_std(points))) if return_std else values

    @override
    def _init_outputs(self, y: NDArray[Any], classes: ArrayLike | None) -> bool:
        return y.ndim == 1

    @override
    def _encode_targets(self, y: NDArray[Any]) -> NDArray[Any]:
        if not isinstance(y, np.ndarray):
            raise TypeError(f"y is a sparse {type(y).__name__}. Convert it with toarray().")
        return y


class LSSVC(ClassifierMixin, _OnlineLSSVM):  # type: ignore[misc]
    """Least-squares support vector classification that learns and unlearns samples without refitting.

    Two classes use one regression on ±1. More classes use one-vs-rest regressions that share one Cholesky
    factor. The parameters and attributes are those of `LSSVR`, with `classes_`.
    """

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add the samples `X` and labels `y`, with optional `sample_weight`, as in `fit`.

        Unless the first `y` contains every class, list them all in `classes`.
        """
        if (
            classes is not None
            and hasattr(self, "model_")
            and not np.array_equal(np.unique(classes), self.classes_)
        ):
            raise ValueError(
                f"classes is {classes!r}, but the model has {self.classes_}. Call fit to change them."
            )
        return self._partial_fit(X, y, sample_weight, classes)

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return the scores of `X`, of shape (n, classes).

        With two classes the shape is (n,), and a positive score means `classes_[1]`.
        """
        points = self._prepare_queries(X)
        return self._squeeze_outputs(self.model_.predict(points))

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the class with the highest score for each row of `X` (n, features)."""
        scores = self.decision_function(X)
        labels: NDArray[Any] = self.classes_[
            (scores > 0).astype(np.intp) if self._flat else scores.argmax(axis=1)
        ]
        return labels

    @override
    def _init_outputs(self, y: NDArray[Any], classes: ArrayLike | None) -> bool:
        check_classification_targets(y)
        self.classes_ = unique_labels(y if classes is None else classes)
        if len(self.classes_) < 2:
            raise ValueError(
                f"There is only one class, {self.classes_}. Give samples of two, or list them all with "
                "partial_fit(X, y, classes=...)."
            )
        return len(self.classes_) == 2

    @override
    def _encode_targets(self, y: NDArray[Any]) -> Floats:
        if y.ndim != 1:
            raise ValueError(f"y has shape {y.shape}. Give one label per sample.")
        is_member = y[:, None] == self.classes_
        if np.count_nonzero(is_member) != len(y):
            raise ValueError(
                f"The label {y[is_member.any(axis=1).argmin()]} is not among the classes {self.classes_}. "
                "List them all in the first call of partial_fit, with classes=."
            )
        return np.where(is_member[:, 1:] if self._flat else is_member, 1.0, -1.0)
