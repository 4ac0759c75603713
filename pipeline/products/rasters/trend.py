"""The linear trend of each cell's height over the epochs that measured it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class EpochHeights(NamedTuple):
    """One epoch's heights and their standard deviations, in one shape and unit, with NaN where unmeasured."""

    year: float
    heights: np.ndarray
    deviations: np.ndarray


def fit_trend(epochs: Iterable[EpochHeights], shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted least-squares slope per year of `epochs`, and its standard deviation.

    Both have `shape`, and are NaN where fewer than two epochs have a height. The deviation is increased where
    the heights scatter about the line by more than their own deviations.
    """
    count, total_weight, mean_year, mean_height, year_squares, products, height_squares = np.zeros(
        (7, *shape)
    )
    for year, heights, deviations in epochs:
        is_measured = np.isfinite(heights + deviations)
        weight = np.where(is_measured, deviations**-2.0, 0.0)
        year_offset, height_offset = year - mean_year, np.where(is_measured, heights - mean_height, 0.0)
        # Welford's update keeps the sums centred.
        fraction = np.divide(weight, total_weight + weight, out=np.zeros(shape), where=is_measured)
        year_squares += fraction * total_weight * year_offset**2
        products += fraction * total_weight * year_offset * height_offset
        height_squares += fraction * total_weight * height_offset**2
        mean_year += fraction * year_offset
        mean_height += fraction * height_offset
        total_weight += weight
        count += is_measured
    year_squares[count < 2] = np.nan
    rates = products / year_squares
    mean_squares = (height_squares - rates * products) / np.maximum(count - 2, 1) * (count > 2)
    return rates, np.sqrt(np.maximum(mean_squares, 1) / year_squares)
