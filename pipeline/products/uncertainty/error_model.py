"""A model of a surface's error variance, fitted to the errors at held-out points.

variance = scale(gap)² Σ weight[i, j] roughness[i] min(gap, GAPS[j])³, with one roughness that is always 1.
The weights are non-negative, so the sum cannot fall as the gap widens or the ground gets rougher.
"""

from typing import NamedTuple

import numpy as np

from pipeline.products.uncertainty.features import ErrorFeatures
from terrafit_support.jit import fast_kernel

Z95 = 1.96
MIN_ERROR_COUNT = 10  # The spread of fewer errors is too imprecise to use.
# Gaps, in point spacings, at which a term stops growing. The last is just over the widest held-out disc.
GAPS = np.array([1.0, 2.0, 3.0, 5.0, 8.0, 12.0])
# Beyond the widest gap that is held out, errors are taken to grow as this power of it, as relief does.
GROWTH_EXPONENT = 0.75
ITERATION_COUNT = 40  # Iterations of the likelihood maximization; a heuristic.
# Gaps wider than this are scaled separately, if both sides have enough errors for a stable 95th percentile.
# With one scale, the deviations of an overfitted surface cover 91% of the errors.
WIDE_GAP, MIN_BAND_COUNT = 3.5, 300


class ErrorModel(NamedTuple):
    """The fitted coefficients of the module's variance formula."""

    weights: np.ndarray
    band_gaps: np.ndarray  # The median gap of each band.
    scales: np.ndarray  # The scale factor at each of `band_gaps`.
    min_deviation: float

    @classmethod
    def fit(
        cls, features: ErrorFeatures, errors: np.ndarray, sample_weights: np.ndarray, min_deviation: float
    ) -> ErrorModel:
        """Return the model that puts 95% of `errors` within 1.96 deviations, in each band of gaps.

        `features`, `errors` and `sample_weights` have one row for each held-out point. `min_deviation` is
        positive, and in height units.
        """
        magnitudes = np.maximum(np.abs(errors), min_deviation)
        weights = _maximize_likelihood(features, magnitudes, sample_weights)
        ratios, band_gaps, scales = magnitudes / _evaluate_deviations(*features, weights), [], []
        for rows in _group_by_band(features.gap):
            band_gaps.append(np.median(features.gap[rows]))
            scales.append(compute_weighted_quantile(ratios[rows], 0.95, sample_weights[rows]) / Z95)
        return cls(weights, np.array(band_gaps), np.array(scales), min_deviation)

    def predict_deviations(self, features: ErrorFeatures) -> np.ndarray:
        """Return the standard deviation, in height units, for each row of `features`."""
        scale = np.interp(features.gap, self.band_gaps, self.scales)
        deviations: np.ndarray = np.maximum(
            scale * _evaluate_deviations(*features, self.weights), self.min_deviation
        )
        return deviations


def compute_weighted_quantile(values: np.ndarray, level: float, weights: np.ndarray) -> float:
    """Return the quantile at `level`, from 0 to 1, of `values` with `weights` of the same shape."""
    return float(np.quantile(values, level, weights=weights, method="inverted_cdf"))


def _maximize_likelihood(
    features: ErrorFeatures, magnitudes: np.ndarray, sample_weights: np.ndarray
) -> np.ndarray:
    """Return the weights that maximize a Laplace likelihood. Multiplicative updates keep them positive."""
    roughness = np.column_stack([features.roughness, np.ones(len(magnitudes))])
    gap_terms = np.minimum(features.gap[:, None], GAPS) ** 3
    weights = np.median(magnitudes) ** 2 / np.outer(roughness.mean(axis=0), gap_terms.mean(axis=0))
    weights /= weights.size
    for _ in range(ITERATION_COUNT):
        variances = np.einsum("pj,pj->p", roughness @ weights, gap_terms)
        denominators = sample_weights / variances
        numerators = denominators * magnitudes / np.sqrt(variances)
        weights *= ((roughness.T * numerators) @ gap_terms / ((roughness.T * denominators) @ gap_terms)) ** 2
    return np.asarray(weights)


def _group_by_band(gaps: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of the narrow and of the wide `gaps`, or all rows if either are too few."""
    bands = [np.flatnonzero(gaps < WIDE_GAP), np.flatnonzero(gaps >= WIDE_GAP)]
    return bands if min(map(len, bands)) >= MIN_BAND_COUNT else [np.arange(len(gaps))]


@fast_kernel
def _evaluate_deviations(gaps: np.ndarray, roughness: np.ndarray, weights: np.ndarray) -> np.ndarray:
    deviations = np.empty(len(gaps))
    for p in range(len(gaps)):
        variance = 0.0
        for j in range(len(GAPS)):
            weight = weights[-1, j]
            for i in range(roughness.shape[1]):
                weight += weights[i, j] * roughness[p, i]
            variance += weight * min(gaps[p], GAPS[j]) ** 3
        deviations[p] = np.sqrt(variance)
        if gaps[p] > GAPS[-1]:
            deviations[p] *= (gaps[p] / GAPS[-1]) ** GROWTH_EXPONENT
    return deviations
