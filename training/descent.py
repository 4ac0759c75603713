"""Optimization of a round's projection and centres by gradient descent on the LS-SVM loss."""

import numpy as np

from lssvm import FixedSizeModel
from pipeline.classification.kernels.classifier import (
    KERNEL,
    C,
    ClassifierRound,
    TrainingSamples,
    squash_features,
)

BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 512, 0.012, 0.02
# Noise added to the features, in standard deviations, so that a round does not depend on any one feature.
JITTER = 0.15


def train_round(
    samples: TrainingSamples, dimension_count: int, centre_count: int, step_count: int
) -> ClassifierRound:
    """Return a round trained on `samples`, with `centre_count` centres in `dimension_count` dimensions.

    Run `step_count` steps of Adam on the squared error inside the margin, and then solve the LS-SVM on the
    resulting centres.
    """
    rng, inputs = np.random.default_rng(0), squash_features(samples.features)
    mean, scale = inputs.mean(axis=0), inputs.std(axis=0) + 0.02
    inputs = (inputs - mean) / scale
    weights = samples.weights / samples.weights.mean()
    targets = samples.targets.astype(np.float32).reshape(len(inputs), -1)
    projection = rng.normal(
        0, 0.8 / np.sqrt(inputs.shape[1] * dimension_count), (inputs.shape[1], dimension_count)
    )
    centre_rows = rng.choice(len(inputs), centre_count, replace=False)
    initial_parameters = (
        projection,
        inputs[centre_rows] @ projection,
        0.1 * (targets[centre_rows] - (bias := targets.mean(axis=0) * (targets.shape[1] > 1))),
        bias,
    )
    parameters = [array.astype(np.float32) for array in initial_parameters]
    first_moments, second_moments = ([np.zeros_like(array) for array in parameters] for _ in range(2))
    # Sampling in proportion to the weights spends no steps on samples of negligible weight.
    batches = rng.choice(len(inputs), (step_count, BATCH_SIZE), p=weights / weights.sum(dtype=float))
    jitter = JITTER * rng.standard_normal((BATCH_SIZE + 97, inputs.shape[1]), np.float32)
    for step, rows in enumerate(batches):
        rate = LEARNING_RATE * min((step + 1) / 100, 1) * (1 - step / step_count)
        gradients = _compute_gradients(
            inputs[rows] + jitter[step % 97 :][:BATCH_SIZE], targets[rows], *parameters
        )
        for parameter, gradient, first_moment, second_moment, rate_factor in zip(
            parameters, gradients, first_moments, second_moments, (0.3, 1, 3, 1), strict=True
        ):
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient**2 - second_moment)
            parameter -= rate * (
                rate_factor * first_moment / (np.sqrt(second_moment) + 1e-7) + WEIGHT_DECAY * parameter
            )
    projection, centres, alpha, bias = parameters
    blocks = np.array_split(inputs, len(inputs) // 4096 + 1)
    scores = np.concatenate(
        [_evaluate_kernel(block @ projection, centres) @ alpha + bias for block in blocks]
    )
    projection = projection / scale[:, None]
    model = FixedSizeModel.empty(KERNEL, C, centres + mean @ projection, targets.shape[1])
    untrained = ClassifierRound(projection, model)
    return untrained.partial_fit(samples._replace(weights=weights), scores, refit_count=1)


def _evaluate_kernel(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return exp(-|point - centre|^2) for each pair of `points` and `centres`."""
    exponents = 2 * points @ centres.T
    exponents -= np.vecdot(centres, centres)
    exponents -= np.vecdot(points, points)[:, None]
    # The lower bound keeps subnormal numbers, which are slow, out of the products.
    return np.exp(np.maximum(exponents, -30, out=exponents), out=exponents)


def _compute_gradients(
    inputs: np.ndarray,
    targets: np.ndarray,
    projection: np.ndarray,
    centres: np.ndarray,
    alpha: np.ndarray,
    bias: np.ndarray,
) -> list[np.ndarray]:
    """Return the loss's gradients with respect to `projection`, `centres`, `alpha` and `bias`."""
    points = inputs @ projection
    kernel = _evaluate_kernel(points, centres)
    errors = kernel @ alpha + bias - targets
    errors *= (errors * targets < 0) / np.float32(len(errors))  # A score beyond its target has no loss.
    inputs, points, kernel, errors = (array[errors.any(axis=1)] for array in (inputs, points, kernel, errors))
    coefficients = 2 * (errors @ alpha.T) * kernel
    point_gradients = coefficients @ centres - coefficients.sum(axis=1)[:, None] * points
    centre_gradients = coefficients.T @ points - coefficients.sum(axis=0)[:, None] * centres
    return [inputs.T @ point_gradients, centre_gradients, kernel.T @ errors, errors.sum(axis=0)]
