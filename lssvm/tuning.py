"""Selection of `C` and `sigma` by closed-form leave-one-out error."""

import numpy as np
from scipy.linalg import eigh
from scipy.spatial.distance import pdist

from lssvm.centres import compute_pivoted_cholesky, sample_indices
from lssvm.checks import Floats, check_two_samples
from lssvm.exact import compute_leave_one_out_errors
from lssvm.gram import Kernel, compute_inner_products

# The search's cost is cubic in the sample count, so it uses at most this many.
MAX_SAMPLES = 1000
# The search grid. Its ranges and steps are heuristics, wide enough for smooth or noisy targets.
_C_CANDIDATES = np.logspace(-2, 8, 31)
_MAX_SIGMA_RATIO = 8.0  # Relative to the median distance between samples.
_SIGMA_STEP = 2.0  # The ratio of consecutive sigmas.
_MAX_SIGMA_COUNT = 16
_REFINEMENT_COUNT = 2  # The number of finer searches around the best sigma.
# Normal equations square the spectrum, so a fixed-size model cannot use eigenvalues below this fraction of
# their sum.
_MIN_EIGENVALUE_FRACTION = 1e-7


def tune_hyperparameters(
    kernel_name: str,
    points: Floats,
    targets: Floats,
    weights: Floats,
    C: float | None = None,
    sigma: float | None = None,
    centre_count: int | None = None,
) -> tuple[float, float]:
    """Return the (`C`, `sigma`) that minimise the weighted leave-one-out squared error.

    Only those that are None are searched. The samples are `points` (n, features), `targets` (n, outputs) and
    `weights` (n,), and `kernel_name` selects the kernel. With `centre_count`, the errors are those of a
    fixed-size model with that many centres.
    """
    check_two_samples("Choosing C or sigma", len(points))
    indices = sample_indices(len(points), MAX_SAMPLES)
    points, targets, weights = points[indices], targets[indices], weights[indices]
    candidates = _C_CANDIDATES / weights.mean() if C is None else np.array([C])

    def score_sigma(length: float) -> tuple[float, float, float]:
        spectrum = _compute_spectrum(Kernel(kernel_name, length), points, weights, centre_count)
        errors = _compute_squared_errors(*spectrum, targets, weights, candidates)
        return float(errors.min()), float(candidates[errors.argmin()]), float(length)

    if sigma is not None:
        return score_sigma(sigma)[1:]
    lengths = _build_sigma_grid(points)
    best = min(map(score_sigma, lengths))
    step = lengths[1] / lengths[0]
    for _ in range(_REFINEMENT_COUNT):
        step = np.sqrt(step)
        best = min(best, score_sigma(best[2] / step), score_sigma(best[2] * step))
    return best[1:]


def _build_sigma_grid(points: Floats) -> Floats:
    distances = pdist(points)
    distances = distances[distances > 0]
    if not len(distances):
        raise ValueError(
            f"All {len(points)} samples lie at one point, so sigma cannot be chosen. Give a number."
        )
    # The lower quantile is about the distance to a sample's nearest neighbour.
    neighbour_distance, median_distance = np.quantile(distances, [1 / len(points), 0.5])
    min_sigma, max_sigma = neighbour_distance / 2, median_distance * _MAX_SIGMA_RATIO
    step_count = int(np.ceil(np.log(max_sigma / min_sigma) / np.log(_SIGMA_STEP)))
    return np.geomspace(min_sigma, max_sigma, min(step_count + 1, _MAX_SIGMA_COUNT))


def _compute_spectrum(
    kernel: Kernel, points: Floats, weights: Floats, centre_count: int | None
) -> tuple[Floats, Floats]:
    """Return the eigenvalues and eigenvectors of W^½ K W^½, which are reused for every C."""
    if centre_count is None or centre_count >= len(points):
        matrix = kernel.matrix(points, points)
    else:
        rows = compute_pivoted_cholesky(kernel, points, weights, centre_count)[1]
        matrix = compute_inner_products(rows.T, rows.T)
    sqrt_weights = np.sqrt(weights)
    eigenvalues, eigenvectors = eigh(
        sqrt_weights[:, None] * matrix * sqrt_weights, driver="evd", overwrite_a=True
    )
    min_eigenvalue = 0.0 if centre_count is None else _MIN_EIGENVALUE_FRACTION * eigenvalues.sum()
    return np.where(eigenvalues > min_eigenvalue, eigenvalues, 0.0), eigenvectors


def _compute_squared_errors(
    eigenvalues: Floats, eigenvectors: Floats, targets: Floats, weights: Floats, candidates: Floats
) -> Floats:
    # H⁻¹ = basis diag(1 / (eigenvalues + 1 / C)) basisᵀ
    basis = np.ascontiguousarray(np.sqrt(weights)[:, None] * eigenvectors)
    right_sides = compute_inner_products(
        np.vstack((np.ones(len(targets)), (targets - targets.mean(axis=0)).T)), basis.T
    )
    inverse_eigenvalues = 1.0 / (eigenvalues + 1.0 / candidates[:, None])
    errors = np.empty(len(candidates))
    for index, inverse_diagonal in enumerate(compute_inner_products(inverse_eigenvalues, basis**2)):
        solved = compute_inner_products(right_sides * inverse_eigenvalues[index], basis)
        ones, alpha = solved[0], solved[1:]
        alpha -= np.outer(alpha.sum(axis=1) / ones.sum(), ones)
        errors[index] = (
            weights[:, None] * compute_leave_one_out_errors(alpha, inverse_diagonal, ones) ** 2
        ).sum()
    return errors
