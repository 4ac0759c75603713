"""Time the LS-SVM estimators against their peers, and compare the budget strategies.

    python benchmarks/lssvm_speed.py [single] [batches] [million] [fit] [budgets] [options]

Each method runs in turn, several times after a warm-up, and its median time is reported. Both use the
libraries' default threads. Errors are root mean squares against the noise-free function, on test points.
"""

import argparse
import copy
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from lssvm import LSSVR

Floats = NDArray[np.float64]
Predictor = Callable[[Floats], Any]

C = 10.0
NOISE = 0.1
BATCH_SIZE = 100
STREAM_CHUNK_SIZE = 10_000


class RegressionProblem:
    """A smooth function of points in a cube, sampled with noise."""

    def __init__(self, sample_count: int, feature_count: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.directions = rng.normal(size=(feature_count, 3)) * 2 / np.sqrt(feature_count)
        self.sigma = 0.5 * np.sqrt(feature_count)
        self.inputs, self.test_inputs = (
            rng.uniform(-1, 1, (sample_count, feature_count)),
            rng.uniform(-1, 1, (5000, feature_count)),
        )
        self.targets = self.evaluate_function(self.inputs) + NOISE * rng.normal(size=sample_count)

    def evaluate_function(self, inputs: Floats) -> Floats:
        """Return the noise-free function at `inputs`, of shape (n, feature_count)."""
        return np.sin(inputs @ self.directions).sum(axis=1)

    def compute_rmse(self, predict: Predictor) -> float:
        """Return the RMSE of `predict` against the noise-free function, at the test inputs."""
        return float(
            np.sqrt(np.mean((predict(self.test_inputs) - self.evaluate_function(self.test_inputs)) ** 2))
        )

    def make_lssvr(self, **settings: Any) -> LSSVR:
        """Return an unfitted `LSSVR` for this problem, with further `settings`."""
        return LSSVR(C=C, sigma=self.sigma, **settings)

    def make_kernel_ridge(self) -> KernelRidge:
        """Return an unfitted `KernelRidge` with the same kernel and regularization."""
        return KernelRidge(alpha=1 / C, kernel="rbf", gamma=self.sigma**-2)

    def evaluate_kernel(self, points: Floats, centres: Floats) -> Floats:
        """Return the Gaussian kernel matrix between `points` and `centres`."""
        return np.exp(-((points[:, None] - centres) ** 2).sum(axis=2) / self.sigma**2)


def compare_methods(
    title: str,
    problem: RegressionProblem,
    unit_count: int,
    repeat_count: int,
    **methods: Callable[[], Predictor],
) -> None:
    """Print the time per unit and the RMSE of two `methods`, of which the first is `LSSVR`.

    Each method processes `unit_count` steps or samples of `problem`, and returns a predictor.
    """
    errors = {name: problem.compute_rmse(run()) for name, run in methods.items()}
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(repeat_count):
        for name, run in methods.items():
            start = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - start) / unit_count)
    print(title)
    for name, seconds in times.items():
        minimum, median, maximum = np.quantile(seconds, [0, 0.5, 1]) * 1e6
        print(f"  {name:14}{median:12,.2f} µs ({minimum:,.2f} to {maximum:,.2f}), error {errors[name]:.5f}")
    (lssvr_seconds, peer_seconds), (lssvr_error, peer_error) = map(np.median, times.values()), errors.values()
    print(
        f"  {peer_seconds / lssvr_seconds:.1f} times as fast, "
        f"at {lssvr_error / peer_error:.3f} times the error"
    )


def measure_single_updates(size: int = 200, features: int = 4, seed: int = 0) -> None:
    """Time adding and removing one sample at `size` support vectors, against refitting `KernelRidge`."""
    step_count = max(20, min(1000, 40_000_000 // size**2))
    problem = RegressionProblem(size + step_count, features, seed)
    inputs, targets = problem.inputs, problem.targets
    initial_model = problem.make_lssvr().fit(inputs[:size], targets[:size])

    def run_lssvr() -> Predictor:
        model = copy.copy(initial_model)
        for old_index in range(step_count):
            new_index = old_index + size
            model.partial_fit(inputs[new_index : new_index + 1], targets[new_index : new_index + 1])
            model.remove(inputs[old_index : old_index + 1], targets[old_index : old_index + 1])
            _ = model.dual_coef_  # Alpha is solved lazily, and the peer's time includes that solve.
        return model.predict

    def run_peer() -> Predictor:
        model = problem.make_kernel_ridge()
        for first in range(1, step_count + 1):
            model.fit(inputs[first : first + size], targets[first : first + size])
        return model.predict

    compare_methods(
        f"One in and one out at {size} vectors, a step",
        problem,
        step_count,
        5,
        LSSVR=run_lssvr,
        KernelRidge=run_peer,
    )


def measure_batch_updates(size: int = 200, features: int = 4, seed: int = 0) -> None:
    """Time adding and removing batches at `size` support vectors, against the paper's rank-one updates."""
    step_count = BATCH_SIZE * max(1, min(20, 800_000 // size**2))
    problem = RegressionProblem(size + step_count, features, seed)
    inputs, targets = problem.inputs, problem.targets
    initial_model = problem.make_lssvr().fit(inputs[:size], targets[:size])
    system = np.ones((size + 1, size + 1))
    system[0, 0], system[1:, 1:] = (
        0.0,
        problem.evaluate_kernel(inputs[:size], inputs[:size]) + np.eye(size) / C,
    )
    initial_inverse = np.linalg.inv(system)

    def run_lssvr() -> Predictor:
        model = copy.copy(initial_model)
        for old_index in range(0, step_count, BATCH_SIZE):
            new_index = old_index + size
            model.partial_fit(
                inputs[new_index : new_index + BATCH_SIZE], targets[new_index : new_index + BATCH_SIZE]
            )
            model.remove(
                inputs[old_index : old_index + BATCH_SIZE], targets[old_index : old_index + BATCH_SIZE]
            )
            _ = model.dual_coef_
        return model.predict

    def run_peer() -> Predictor:
        inverse, bordered = initial_inverse, np.empty((size + 2, size + 2))
        for old_index in range(step_count):
            new_index = old_index + size
            border = np.append(
                1.0, problem.evaluate_kernel(inputs[new_index : new_index + 1], inputs[old_index:new_index])
            )
            direction = np.append(inverse @ border, -1.0)
            # equation 20
            np.outer(direction, direction / (1 + 1 / C - border @ direction[:-1]), out=bordered)
            bordered[:-1, :-1] += inverse
            # Swap the bias with the oldest sample, so that a slice drops the sample.
            bordered[[0, 1]] = bordered[[1, 0]]
            bordered[:, [0, 1]] = bordered[:, [1, 0]]
            # equation 21
            inverse = bordered[1:, 1:] - np.outer(bordered[1:, 0], bordered[0, 1:] / bordered[0, 0])
            if (old_index + 1) % BATCH_SIZE == 0:
                solution = inverse[:, 1:] @ targets[old_index + 1 : new_index + 1]
        return lambda points: (
            problem.evaluate_kernel(points, inputs[step_count:]) @ solution[1:] + solution[0]
        )

    compare_methods(
        f"Batches of {BATCH_SIZE} at {size} vectors, a sample",
        problem,
        step_count,
        5,
        LSSVR=run_lssvr,
        formulas=run_peer,
    )


def measure_streaming(size: int = 1_000_000, features: int = 4, seed: int = 0) -> None:
    """Time streaming `size` samples onto 200 centres against `Nystroem`, and print the peak allocation."""
    problem = RegressionProblem(size, features, seed)

    def run_lssvr(sample_count: int = size) -> Predictor:
        model = problem.make_lssvr(budget=200)
        for start in range(0, sample_count, STREAM_CHUNK_SIZE):
            model.partial_fit(
                problem.inputs[start : start + STREAM_CHUNK_SIZE],
                problem.targets[start : start + STREAM_CHUNK_SIZE],
            )
        _ = model.dual_coef_
        return model.predict

    def run_peer() -> Predictor:
        mapping = Nystroem(gamma=problem.sigma**-2, n_components=200, random_state=0)
        return make_pipeline(mapping, Ridge(alpha=1 / C)).fit(problem.inputs, problem.targets).predict

    compare_methods(
        f"{size:,} samples on 200 centres, a sample", problem, size, 3, LSSVR=run_lssvr, Nystroem=run_peer
    )
    for sample_count in (size // 10, size):
        tracemalloc.start()
        run_lssvr(sample_count)
        print(
            f"  peak allocation over {sample_count:,} samples: "
            f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB"
        )
        tracemalloc.stop()


def measure_fit(size: int = 5000, features: int = 4, seed: int = 0) -> None:
    """Time fitting and predicting `size` samples, against `KernelRidge`."""
    problem = RegressionProblem(size, features, seed)

    def fit_and_predict(model: Any) -> Predictor:
        model.fit(problem.inputs, problem.targets).predict(problem.inputs)
        return model.predict

    compare_methods(
        f"Fit and predict {size:,} samples, a sample",
        problem,
        size,
        5,
        LSSVR=lambda: fit_and_predict(problem.make_lssvr()),
        KernelRidge=lambda: fit_and_predict(problem.make_kernel_ridge()),
    )


def measure_budget_strategies(size: int = 20_000, features: int = 4, seed: int = 0) -> None:
    """Print the time per sample and the RMSE of each budget strategy, after `size` samples."""
    problem = RegressionProblem(size, features, seed)
    print(f"200 vectors after {size:,} samples, one a call")
    for strategy in ("fixed", "prune", "window"):
        model = problem.make_lssvr(budget=200, strategy=strategy)
        start = time.perf_counter()
        for row in range(size):
            model.partial_fit(problem.inputs[row : row + 1], problem.targets[row : row + 1])
        seconds = (time.perf_counter() - start) / size
        print(f"  {strategy:14}{seconds * 1e6:12,.2f} µs, error {problem.compute_rmse(model.predict):.5f}")


def main() -> None:
    cases = {
        "single": measure_single_updates,
        "batches": measure_batch_updates,
        "million": measure_streaming,
        "fit": measure_fit,
        "budgets": measure_budget_strategies,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--size", type=int, default=argparse.SUPPRESS, help="vectors or samples")
    parser.add_argument("--features", type=int, default=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=argparse.SUPPRESS, help="of the function and the samples")
    options = vars(parser.parse_args())
    for name in options.pop("cases") or cases:
        if name not in cases:
            parser.error(f"there is no case {name!r}; choose from {', '.join(cases)}")
        cases[name](**options)


if __name__ == "__main__":
    main()
