import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from conditioning import RankDeficientError, orthogonal_line, orthogonal_plane

UTM = np.array([500_000, 4_100_000, 300])
AXES = np.array([[2, 2, 1], [-2, 1, 2], [1, -2, 2]]) / 3


@given(st.integers(0, 999), st.integers(2, 5), st.sampled_from([orthogonal_line, orthogonal_plane]))
def test_matches_the_svd_of_centred_points(seed, dimensions, fit_subspace):
    rng = np.random.default_rng(seed)
    points = 50 + rng.normal(size=(40, dimensions)) @ rng.normal(size=(dimensions, dimensions))
    weights = rng.uniform(size=40)
    fit = fit_subspace(da.from_array(points, chunks=(15, 1)), weights)

    subspace_dimension, centroid = (
        1 if fit_subspace is orthogonal_line else dimensions - 1,
        weights @ points / weights.sum(),
    )
    _, singular_values, axes = np.linalg.svd((points - centroid) * np.sqrt(weights)[:, None])
    assert_allclose(fit.centroid, centroid, rtol=1e-14)
    assert_allclose(
        fit.directions.T @ fit.directions, axes[:subspace_dimension].T @ axes[:subspace_dimension], atol=1e-11
    )
    assert_allclose(
        [fit.residual, weights @ fit.distance(points) ** 2],
        np.sum(singular_values[subspace_dimension:] ** 2),
        rtol=1e-9,
    )


def test_vertical_line_is_fitted():
    fit = orthogonal_line([[3, 0], [3, 1], [3, 5]])
    assert_allclose([fit.centroid, *fit.directions, *fit.normals], [[3, 2], [0, 1], [1, 0]], atol=1e-15)


def test_normal_of_a_long_thin_strip_is_accurate():
    along, across = np.random.default_rng(0).uniform(size=(2, 500))
    fit = orthogonal_plane(UTM + np.outer(1e5 * along, AXES[0]) + np.outer(1e-3 * across, AXES[1]))
    assert np.linalg.norm(np.cross(fit.normals[0], AXES[2])) < 1e-6


def test_ambiguous_fits_are_reported():
    with pytest.raises(RankDeficientError, match="No one plane") as caught:
        orthogonal_plane(UTM + np.outer(np.linspace(0, 1, 50), AXES[0]))
    assert caught.value.rank == 1
    for points in [[0, 0], [1, 0], [0, 1], [1, 1]], [[2, 3]]:
        with pytest.raises(RankDeficientError, match="No one line"):
            orthogonal_line(points)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.ones((3, 500)), "500 columns"),
        (np.ones((0, 2)), "no row"),
        ([[0, 1], [np.nan, 2]], "nan in row 1"),
    ],
)
def test_invalid_input_raises(points, message):
    with pytest.raises(ValueError, match=message):
        orthogonal_line(points)
