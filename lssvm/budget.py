"""Three strategies for learning from a stream with a limited number of support vectors."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from lssvm.centres import choose_centres
from lssvm.checks import Floats, check_memory
from lssvm.cholesky import FIT_MATRICES
from lssvm.exact import ExactModel
from lssvm.fixed_size import FIXED_SIZE_MATRICES, FixedSizeModel

Model = ExactModel | FixedSizeModel
STRATEGIES = ("fixed", "prune", "window")


@dataclass(frozen=True)
class Budget:
    """A limit of `size` support vectors, or None for no limit.

    The model is exact until the limit is exceeded. After that, `strategy` applies:

    - "fixed" converts it to a `FixedSizeModel`, whose centres follow the stream;
    - "prune" removes the vectors of smallest |alpha|, and also all those below `threshold`;
    - "window" removes the oldest.
    """

    size: int | None = None
    strategy: str = "fixed"
    threshold: float = 0.0

    def __post_init__(self) -> None:
        size, threshold = self.size, self.threshold
        if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or size < 1):
            raise ValueError(f"budget is {size!r}. Give a positive integer, or None for no limit.")
        if not isinstance(self.strategy, str) or self.strategy not in STRATEGIES:
            raise ValueError(f"strategy is {self.strategy!r}. Choose one of {', '.join(STRATEGIES)}.")
        if not isinstance(threshold, Real) or not 0 <= threshold < np.inf:
            raise ValueError(f"threshold is {threshold!r}. Give a finite number, 0 or more.")
        if size is None and self.strategy != "fixed":
            raise ValueError(
                f"strategy={self.strategy!r} acts once a budget is exceeded. Set budget as well."
            )
        if threshold and self.strategy != "prune":
            raise ValueError(f"threshold={threshold!r} is for pruning. Set strategy='prune' and a budget.")

    def check_memory(self, samples: int) -> None:
        """Raise MemoryError if a fit to a count of `samples` would exceed the memory limit."""
        if self.size is None or samples <= self.size:
            check_memory(samples, FIT_MATRICES)
        else:
            check_memory(self.size, FIXED_SIZE_MATRICES if self.strategy == "fixed" else FIT_MATRICES)

    def add(
        self, model: Model, points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> Model:
        """Return `model` with samples added, within the budget. The arrays are as in `ExactModel.add`."""
        if self.size is None:
            return model.add(points, targets, weights)
        samples = model.validate_samples(points, targets, weights)
        if isinstance(model, FixedSizeModel):
            return model.cover_points(samples[0], self.size).add(*samples)
        if len(model) + len(samples[0]) <= self.size:
            return model.add(*samples)
        self.check_memory(len(model) + len(samples[0]))
        if self.strategy == "window":
            return _slide_window(model, samples, self.size)
        if self.strategy == "prune":
            return _add_and_prune(model, samples, self.size, self.threshold)
        return _convert_to_fixed_size(model, samples, self.size)


def prune_vectors(model: ExactModel, size: int, threshold: float = 0.0) -> ExactModel:
    """Return `model` pruned until at most `size` vectors remain and no |alpha| is below `threshold`.

    Each step removes the vector of smallest |alpha|, and updates alpha. With several outputs, |alpha| is the
    norm over them. One vector always remains.
    """
    while len(model) > 1 and (len(model) > size or threshold):
        alpha = model.coefficients()[0].T
        squared_norms = np.vecdot(alpha, alpha)
        smallest_index = squared_norms.argmin()
        if len(model) <= size and np.sqrt(squared_norms[smallest_index]) >= threshold:
            break
        model = model.remove_at(smallest_index)
    return model


def _add_and_prune(model: ExactModel, samples: tuple[Floats, ...], size: int, threshold: float) -> ExactModel:
    start = 0
    while start < len(samples[0]):
        # Nothing is pruned until the budget is exceeded, so the samples up to then are added as one block.
        stop = start + max(size + 1 - len(model), 1)
        model = model.add(*(array[start:stop] for array in samples))
        if len(model) > size:
            model = prune_vectors(model, size, threshold)
        start = stop
    return model


def _slide_window(model: ExactModel, samples: tuple[Floats, ...], size: int) -> ExactModel:
    points, targets, weights = (array[-size:] for array in samples)
    return model.remove_at(np.arange(len(model) + len(points) - size)).add(points, targets, weights)


def _convert_to_fixed_size(model: ExactModel, samples: tuple[Floats, ...], size: int) -> FixedSizeModel:
    if len(model):
        samples = tuple(
            map(np.concatenate, zip((model.points, model.targets, model.weights), samples, strict=True))
        )
    points, targets, weights = samples
    centres = choose_centres(model.kernel, model.C, (points, targets, weights), size)
    return FixedSizeModel.empty(model.kernel, model.C, centres, targets.shape[1]).add(
        points, targets, weights
    )
