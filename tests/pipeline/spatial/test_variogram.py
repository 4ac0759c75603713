"""The fitted variogram, and the variance of a mean that follows from it."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

from pipeline.spatial.variogram import Blocks, Variogram


def make_cells(values, variance):
    xy = np.indices(values.shape).reshape(2, -1).T + 0.5
    return Blocks(xy, np.ones(len(xy)), values.ravel(), np.full(len(xy), variance))


@pytest.mark.parametrize("correlation_range", [0.7, 3, 20])
@pytest.mark.parametrize("shape", [(24, 24), (4, 100)])
def test_variance_of_a_mean_matches_the_sum_over_all_pairs(correlation_range, shape):
    cells = make_cells(np.zeros(shape), 1.0)
    expected = np.exp(-cdist(cells.xy, cells.xy, "sqeuclidean") / (2 * correlation_range**2)).mean()
    variogram, blocks = Variogram(np.array([correlation_range]), np.array([[1.0], [2.0]])), cells.merge(2)
    assert variogram.integrate(blocks.xy, blocks.areas) == pytest.approx([expected, 2 * expected], rel=0.1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sill", [0, 0.05, 4])
def test_fit_predicts_the_variance_of_a_square_under_noise(seed, sill):
    rng, width = np.random.default_rng(seed), 3
    field = ndimage.gaussian_filter(rng.normal(size=(256, 256)), width, mode="wrap")
    cells = make_cells(sill**0.5 * field / field.std() + rng.normal(size=field.shape), 1.0)
    square = make_cells(np.zeros((20, 20)), 1.0)
    expected = sill * np.exp(-cdist(square.xy, square.xy, "sqeuclidean") / (4 * width**2)).mean()
    variance = (
        Variogram.fit(cells.select(rng.permutation(256**2)), 1).integrate(square.xy, square.areas).sum()
    )
    assert variance == pytest.approx(expected, rel=0.4)
