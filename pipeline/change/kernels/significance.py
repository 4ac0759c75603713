"""The test of whether a difference between two surveys is significant, for points and for raster cells.

Differences are tested singly, and then by their sums in windows of increasing size, so that a narrow pit and
a thin, wide layer are both found. The caller supplies the windows.
"""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from pipeline.spatial.variogram import MAX_DEVIATIONS

# Converts the median absolute deviation (MAD) of a normal distribution to its standard deviation.
NMAD_FACTOR = 1 / NormalDist().inv_cdf(0.75)


class SignificanceParameters(NamedTuple):
    """The thresholds of the significance test."""

    # In standard deviations. A window's sum exceeds this by chance 7 times in a million.
    window_threshold: float = 4.5
    # Single differences above this many standard deviations are a narrow change.
    single_threshold: float = 4.0
    # Each difference is clipped to this in a sum, so that a few outliers cannot decide it.
    clip_deviations: float = MAX_DEVIATIONS
    # The maximum variance of standardised differences on unchanged ground, even with 5% of outliers.
    max_null_variance: float = 1.5


SIGNIFICANCE_PARAMETERS = SignificanceParameters()


class WindowScale(NamedTuple):
    """One size of window."""

    # Given some arrays of the differences' shape, returns the sum of each over the window of each difference.
    sum_windows: Callable[..., Sequence[np.ndarray] | np.ndarray]
    # Errors that are correlated across a window multiply the variance of its mean, and then add to it.
    variance_factor: float = 1.0
    shared_variance: float = 0.0


def estimate_mode(values: np.ndarray, fraction: float) -> tuple[float, float]:
    """Return the median of the shortest interval that holds `fraction` of `values` (n,), and its spread.

    The spread is the standard deviation of the normal distribution that has such an interval.
    """
    ordered, count = np.sort(values), max(int(fraction * len(values)), 1)
    first = np.argmin(ordered[count:] - ordered[:-count])
    core = ordered[first : first + count + 1]
    return float(np.median(core)), float(np.ptp(core)) / 2 / NormalDist().inv_cdf((1 + fraction) / 2)


def find_change_signs(
    differences: np.ndarray,
    deviations: np.ndarray,
    scales: Sequence[WindowScale],
    *,
    min_count: int = 1,
    inclusive: bool = False,
) -> np.ndarray:
    """Return an int8 array with 1 or -1 at each significant difference, and 0 at the others.

    `differences` and their standard `deviations` have one shape and unit. Both are 0 where nothing was
    measured. `scales` increase in size. A narrow change needs `min_count` differences of one sign in a window
    of the first scale.

    Differences that are significant at one scale are left out of the wider ones, so a tall pile does not
    spread its sign. `inclusive` is for callers to whom a missed change costs more than a false one. It also
    accepts the remainder of a significant window if that has about half the window's mean, and windows whose
    variance shows relief that has moved, such as sand waves. It assumes similar, independent errors.
    """
    is_above, is_below = (
        sign * differences > SIGNIFICANCE_PARAMETERS.single_threshold * deviations for sign in (1, -1)
    )
    signs: np.ndarray = is_above.astype(np.int8) - is_below
    if min_count > 1 and signs.any():
        above, below = np.rint(scales[0].sum_windows(is_above, is_below))
        signs *= np.where(is_above, above, below) >= min_count
    clipped, variances = (
        np.clip(
            differences,
            -SIGNIFICANCE_PARAMETERS.clip_deviations * deviations,
            SIGNIFICANCE_PARAMETERS.clip_deviations * deviations,
        ),
        deviations**2,
    )
    for sum_windows, variance_factor, shared_variance in scales:
        if not (is_undecided := (signs == 0) & (deviations > 0)).any():
            break
        remainder = clipped * is_undecided
        extra_terms = (clipped, variances, remainder**2) if inclusive else ()
        total, variance, *extra_sums = sum_windows(remainder, variances * is_undecided, *extra_terms)
        # A running sum can lose a tiny variance beside a huge one.
        variance = np.maximum(variance, variances)
        counts = sum_windows(is_undecided)[0] if shared_variance else 0.0
        error = np.sqrt(variance_factor * variance + shared_variance * counts**2)
        is_significant = np.abs(total) > SIGNIFICANCE_PARAMETERS.window_threshold * error
        if inclusive:
            whole_total, whole_variance, squares = extra_sums
            is_significant = whole_total**2 > SIGNIFICANCE_PARAMETERS.window_threshold**2 * whole_variance
            expected_total = variance * np.abs(whole_total) / whole_variance
            is_significant &= np.sign(whole_total) * total + error >= expected_total / 2
            tolerance = SIGNIFICANCE_PARAMETERS.window_threshold * deviations * np.sqrt(2 * variance)
            is_significant |= squares > SIGNIFICANCE_PARAMETERS.max_null_variance * variance + tolerance
        is_significant &= is_undecided
        signs[is_significant] = np.copysign(1, total[is_significant])
    return signs
