"""Degenerate point sets on which other gridders have failed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import terrafit
from pipeline.spatial.columns import X, Y, Z
from tests.pipeline.support import (
    CELL_U,
    CELL_V,
    GRID,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    compute_waves,
    get_cli_error,
    grid_points,
    sample_randomly,
    sample_regularly,
    to_local_xy,
    write_npy,
)


def fit_and_grid(points, **settings):
    return terrafit.fit(points, resolution=1, **settings).to_xarray().elevation.values


def test_duplicate_points_reproduce_plane(tmp_path):
    heights, _ = grid_points(
        write_npy(tmp_path / "a.npy", np.tile(sample_regularly(compute_plane), (3, 1))), *GRID
    )
    assert_is_plane(heights)


@pytest.mark.parametrize("is_on_line", [lambda _u, v: v == 50.25, lambda u, v: u == v])
def test_collinear_points_are_refused(tmp_path, is_on_line):
    points = sample_regularly(compute_plane)
    message = get_cli_error(write_npy(tmp_path / "a.npy", points[is_on_line(*to_local_xy(points))]))
    assert "collinear" in message and "200" in message


def test_points_that_are_not_finite_are_counted(tmp_path):
    points, rows = sample_regularly(compute_plane), np.random.default_rng(0).permutation(40_000)
    points[rows[:400], Z], points[rows[400:410], Z], points[rows[410:420], X] = np.nan, np.inf, np.nan
    heights, printed = grid_points(write_npy(tmp_path / "a.npy", points), *GRID)
    assert_is_plane(heights)
    assert "39,580 used, 420 dropped" in printed


def test_masked_points_are_ignored():
    points = sample_regularly(compute_plane)
    points[::7, Z] = -9999
    assert_is_plane(fit_and_grid(np.ma.masked_equal(points, -9999)))


@pytest.mark.parametrize(("usable_count", "row_count"), [(0, 0), (1, 1), (2, 2), (1, 40_000), (0, 50)])
def test_too_few_points_are_refused(tmp_path, usable_count, row_count):
    points = sample_regularly(compute_plane)[:row_count]
    points[usable_count:, Z] = np.nan
    message = get_cli_error(write_npy(tmp_path / "a.npy", points))
    assert "Too few usable points" in message and f": {usable_count}" in message


def test_four_corner_points_reproduce_plane():
    corners = sample_regularly(compute_plane)[[0, 199, -200, -1]]
    assert_allclose(terrafit.fit(corners).predict(WEST + 50.5, SOUTH + 50.5), 115.15, atol=1e-6)


def test_isolated_point_is_reported_and_bounds_exclude_it(tmp_path):
    path = write_npy(tmp_path / "a.npy", np.vstack([sample_regularly(compute_plane), [0, 0, 0]]))
    message = get_cli_error(path, "--resolution", 1)
    assert all(part in message for part in ("(0, 0, 0)", "x 0 to 500099.75", "--bounds"))
    assert_is_plane(grid_points(path, *GRID)[0])


def test_narrow_corridor_is_fitted_and_masked():
    points = sample_regularly(compute_waves)
    points = points[np.abs(np.subtract(*to_local_xy(points))) <= 1.5]
    points[:, Z] += np.random.default_rng(0).normal(0, 0.03, len(points))
    errors = fit_and_grid(points) - compute_waves(CELL_U, CELL_V)
    assert 300 <= np.isfinite(errors).sum() <= 500
    assert np.nanmax(np.abs(errors)) < 0.15


def test_distant_sites_are_fitted_independently():
    near, far = (
        sample_regularly(compute_waves),
        sample_regularly(compute_waves)[::3] + np.array([500_000, 20_000, 1500]),
    )
    surface = terrafit.fit(np.vstack([near, far]), resolution=1)
    for site in (near, far):
        assert_allclose(surface.predict(site[:, X], site[:, Y]), site[:, Z], rtol=0, atol=0.03)


@pytest.mark.filterwarnings("error:.*did not settle")
@pytest.mark.parametrize("distance", [230_000, 1_800_000])
@pytest.mark.parametrize("seed", range(3))
def test_coarse_levels_converge_between_distant_sites(distance, seed):
    site = sample_randomly(compute_waves, 10_000, noise=0.03, seed=seed)
    surface = terrafit.fit(np.vstack([site, site + np.array([distance, distance, 0])]), water="none")
    assert surface.info["fit"]["residual"] < 0.04


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_fit_is_invariant_to_height_scale(scale):
    assert_allclose(
        fit_and_grid(sample_regularly(compute_waves) * (1, 1, scale)) / scale,
        fit_and_grid(sample_regularly(compute_waves)),
        rtol=0,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    "points", [sample_regularly(compute_waves), sample_randomly(compute_waves, 20_000, noise=0.1)]
)
def test_fit_is_invariant_to_origin(points):
    at_zero, far_north = (
        fit_and_grid(points - (WEST, SOUTH, 0)),
        fit_and_grid(points + np.array([0, 9e6 - SOUTH, 0])),
    )
    assert np.isfinite(at_zero).mean() > 0.99
    assert_allclose(far_north, at_zero, rtol=0, atol=1e-4)


def test_negative_heights_keep_their_sign():
    assert_is_plane(fit_and_grid(sample_regularly(compute_plane) - (0, 0, 200)), offset=-200)


def test_zero_heights_give_zero_surface():
    assert_allclose(fit_and_grid(sample_regularly(compute_plane) * (1, 1, 0)), 0, atol=1e-12)


def test_overwriting_fit_matches_fresh_fit(tmp_path):
    shifted = sample_regularly(compute_waves) + np.array([1000, 0, 0])
    terrafit.fit(sample_regularly(compute_plane), tmp_path / "store")
    overwritten, fresh = terrafit.fit(shifted, tmp_path / "store", overwrite=True), terrafit.fit(shifted)
    assert overwritten.info["settings"] == fresh.info["settings"]
    assert overwritten.info["fit"] == fresh.info["fit"]
    assert overwritten.to_xarray().equals(fresh.to_xarray())
