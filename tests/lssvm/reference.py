"""Plain NumPy versions of the formulas in "Online LS-SVM for function estimation and classification"."""

import numpy as np
from scipy.spatial.distance import cdist

PROFILES = {
    "gaussian": lambda q: np.exp(-(q**2)),
    "matern12": lambda q: np.exp(-q),
    "matern32": lambda q: (1 + 3**0.5 * q) * np.exp(-(3**0.5) * q),
    "matern52": lambda q: (1 + 5**0.5 * q + 5 * q**2 / 3) * np.exp(-(5**0.5) * q),
    "wendland": lambda q: np.where(q < 1, (1 - q) ** 4 * (4 * q + 1), 0.0),
}


def compute_kernel_matrix(kernel, points, centres):
    return PROFILES[kernel.name](cdist(points, centres) / kernel.sigma)


def build_bordered_system(kernel, C, points, weights=1.0):
    """Return the matrix of the paper's equation 5."""
    system = np.ones((len(points) + 1,) * 2)
    system[0, 0] = 0.0
    system[1:, 1:] = compute_kernel_matrix(kernel, points, points) + np.eye(len(points)) / (C * weights)
    return system


def solve(kernel, C, points, targets, weights=1.0):
    """Return alpha and the bias."""
    right_sides = np.insert(targets, 0, 0.0, axis=0)
    solution = np.linalg.solve(build_bordered_system(kernel, C, points, weights), right_sides)
    return solution[1:], solution[0]


def predict(kernel, C, points, targets, queries, weights=1.0):
    alpha, bias = solve(kernel, C, points, targets, weights)
    return compute_kernel_matrix(kernel, queries, points) @ alpha + bias


def predict_on_centres(kernel, C, centres, points, targets, weights, queries):
    """Return the fixed-size model's predictions by stacked least squares, with no normal equations."""
    design = np.insert(compute_kernel_matrix(kernel, points, centres), 0, 1.0, axis=1)
    penalty = np.insert(
        np.linalg.cholesky(compute_kernel_matrix(kernel, centres, centres) / C).T, 0, 0.0, axis=1
    )
    roots = np.sqrt(weights)[:, None]
    right_sides = np.pad(roots * targets, ((0, len(centres)), (0, 0)))
    solution = np.linalg.lstsq(np.vstack((roots * design, penalty)), right_sides)[0]
    return compute_kernel_matrix(kernel, queries, centres) @ solution[1:] + solution[0]


class ExplicitInverse:
    """The paper's online algorithm, with 1 / C in equation 13 and the bias included in equation 21."""

    def __init__(self, kernel, C, point, target):
        self.kernel, self.C, self.points, self.targets = kernel, C, point[None], np.array([target])
        self.inverse = np.linalg.inv(build_bordered_system(kernel, C, self.points))

    def add(self, point, target):
        border = np.append(1.0, compute_kernel_matrix(self.kernel, point[None], self.points))
        direction = np.append(self.inverse @ border, -1.0)
        delta = 1 / (1 + 1 / self.C - border @ self.inverse @ border)
        self.inverse = np.pad(self.inverse, (0, 1)) + delta * np.outer(direction, direction)
        self.points, self.targets = np.vstack((self.points, point)), np.append(self.targets, target)

    def remove(self, index):
        k = index + 1
        reduced = self.inverse - np.outer(self.inverse[:, k], self.inverse[k]) / self.inverse[k, k]
        self.inverse = np.delete(np.delete(reduced, k, axis=0), k, axis=1)
        self.points, self.targets = (
            np.delete(self.points, index, axis=0),
            np.delete(self.targets, index),
        )

    @property
    def alpha(self):
        return self.inverse[1:, 1:] @ self.targets

    @property
    def bias(self):
        return self.inverse[0, 1:] @ self.targets


def evaluate_true_function(points):
    return np.sin(6 * points[:, 0]) + np.cos(4 * points[:, -1])


def make_samples(count, seed=0, feature_count=2, output_count=1, noise=0.1):
    """Return points in the unit cube, noisy targets (count, outputs) and weights."""
    rng = np.random.default_rng(seed)
    points = rng.random((count, feature_count))
    targets = np.outer(evaluate_true_function(points), np.arange(1, output_count + 1)) + noise * rng.normal(
        size=(count, output_count)
    )
    return points, targets, rng.uniform(0.2, 3.0, count)


def compute_rmse(model):
    """Return the root mean square error of the estimator `model` against `evaluate_true_function`."""
    points = np.random.default_rng(99).random((2000, model.n_features_in_))
    return np.sqrt(np.mean((model.predict(points).ravel() - evaluate_true_function(points)) ** 2))
