"""Surveys whose point spacing or noise varies with location."""

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import map_coordinates

import terrafit
from pipeline.spatial.columns import XY, X, Z
from pipeline.store.store import Store
from pipeline.surface.lattice import level_histograms
from pipeline.surface.lattice.kernels.quadtree import (
    COARSEST_LEVEL,
    FINEST_LEVEL,
    FULL_CELL_COUNT,
    Quadtree,
    compute_point_levels,
    keys_to_cells,
)
from tests.pipeline.support import SOUTH, WEST, sample_randomly, to_local_xy

parametrize_seeds = pytest.mark.parametrize("seed", [0, 1])


def sample_surface(rng, compute_height, count, box, noise):
    u, v = rng.uniform(box[:2], box[2:], (count, 2)).T
    return np.column_stack([WEST + u, SOUTH + v, compute_height(u, v) + rng.normal(0, noise, count)])


def fit_unclassified(points, *store, **options):
    return terrafit.fit(points, *store, classify="never", **options)


def sample_query_xy(box):
    return np.random.default_rng(0).uniform(box[:2], box[2:], (4000, 2)).T


def compute_rmse(surface, compute_height, box):
    u, v = sample_query_xy(box)
    return np.sqrt(np.mean((surface.predict(WEST + u, SOUTH + v) - compute_height(u, v)) ** 2))


def assert_as_accurate_as_separate_fits(parts, compute_height, boxes, max_error_ratio=1.2):
    combined = fit_unclassified(np.vstack(parts))
    for part, box in zip(parts, boxes, strict=True):
        assert (
            compute_rmse(combined, compute_height, box)
            < max_error_ratio * compute_rmse(fit_unclassified(part), compute_height, box) + 0.001
        )


def compute_ripple_patch(u, v):
    return (
        np.sin(u / 20)
        + np.cos(v / 31)
        + 0.1 * np.sin(3 * u) * np.exp(-((np.hypot(u - 210, v - 210) / 6) ** 4))
    )


@pytest.fixture(scope="module")
def airborne_and_drone():
    rng = np.random.default_rng(0)
    return sample_surface(rng, compute_ripple_patch, 6400, (0, 0, 400, 400), 0.05), sample_surface(
        rng, compute_ripple_patch, 20_000, (200, 200, 220, 220), 0.01
    )


@pytest.fixture(scope="module")
def zoned_fit(airborne_and_drone, tmp_path_factory):
    path = tmp_path_factory.mktemp("patched") / "store"
    return fit_unclassified(np.vstack(airborne_and_drone), path), path


@settings(max_examples=20)
@given(st.integers(1, 400), st.floats(1e-3, 1e3), st.integers(0, 99))
def test_point_level_is_that_of_smallest_full_cell(count, side, seed):
    tree, points = (
        Quadtree.from_origin((0.0, 0.0), 1.0),
        np.random.default_rng(seed).random((count, 2)) ** 3 * side,
    )
    assert_allclose(tree.compute_centres(tree.compute_keys(points)), points, atol=tree.finest_side)
    keys = np.unique(tree.compute_keys(points))
    expected = np.full(len(keys), COARSEST_LEVEL)
    for level in range(COARSEST_LEVEL, FINEST_LEVEL - 1, -1):
        _, cells, counts = np.unique(keys_to_cells(keys, level), return_inverse=True, return_counts=True)
        expected[counts[cells] >= FULL_CELL_COUNT] = level
    assert_array_equal(compute_point_levels(keys), expected)


def compute_shelf_height(u, v):
    ripples = 0.25 * np.sin(u / 1.5) * np.sin(v / 2) * np.exp(-((u / 50) ** 4))
    return ripples - 3 - 197 * (1 + np.tanh((u - 400) / 130)) / 2


def simulate_multibeam(seed):
    """Return soundings whose spacing and noise grow with depth, and the u of each."""
    rng, rows, u = np.random.default_rng(seed), [], 0.0
    while u < 1000:
        v = np.arange(0, 200 if u > 150 else 30, step := -0.1 * compute_shelf_height(u, 0))
        rows.append(np.column_stack([np.full(len(v), u), v]) + rng.uniform(0, 0.6 * step, (len(v), 2)))
        u += step
    u, v = np.vstack(rows).T
    return np.column_stack(
        [WEST + u, SOUTH + v, compute_shelf_height(u, v) * rng.normal(1, 0.002, len(u))]
    ), u


@parametrize_seeds
def test_multibeam_survey_is_accurate_on_shelf_and_in_deep_water(seed):
    points, u = simulate_multibeam(seed)
    boxes = [(2, 3, 50, 27), (500, 20, 950, 180)]
    assert_as_accurate_as_separate_fits([points[u < 300], points[u >= 300]], compute_shelf_height, boxes, 1.3)


@pytest.mark.xfail(
    strict=True, reason="The middle depths have 1.7 times the error that they have when fitted alone."
)
def test_multibeam_survey_is_accurate_at_intermediate_depths():
    points, u = simulate_multibeam(0)
    combined, separate = (
        compute_rmse(fit_unclassified(part), compute_shelf_height, (160, 20, 280, 180))
        for part in (points, points[(u > 150) & (u < 450)])
    )
    assert combined < 1.3 * separate + 0.001


def test_swath_and_single_lines_in_one_survey_are_as_accurate_as_separate_fits():
    def compute_bed(u, v):
        return -20 - 0.01 * u + np.sin(u / 40) * np.cos(v / 55) + 0.3 * np.sin(u / 9 + v / 13)

    rng, (u, v) = np.random.default_rng(1), np.mgrid[90:331:20.0, 0:150].reshape(2, -1)
    u += np.sin(v / 30 + u)
    lines = np.column_stack([WEST + u, SOUTH + v, compute_bed(u, v) + rng.normal(0, 0.1, len(u))])
    swath = sample_surface(rng, compute_bed, 9000, (0, 0, 80, 150), 0.05)
    assert_as_accurate_as_separate_fits([swath, lines], compute_bed, [(5, 5, 75, 145), (100, 10, 320, 140)])


def test_dense_patch_and_sparse_survey_are_as_accurate_as_separate_fits(airborne_and_drone, zoned_fit):
    parts = list(map(fit_unclassified, airborne_and_drone))
    for separate, box in zip(parts, [(20, 20, 180, 380), (202, 202, 218, 218)], strict=True):
        assert (
            compute_rmse(zoned_fit[0], compute_ripple_patch, box)
            < 1.2 * compute_rmse(separate, compute_ripple_patch, box) + 0.001
        )
    assert zoned_fit[0].info["fit"]["centres"] < 2 * sum(
        separate.info["fit"]["centres"] for separate in parts
    )
    spacings = [zone.frame.point_spacing for zone in Store.open(zoned_fit[1]).manifest.fit.zones]
    assert_allclose(spacings, [5, 0.14], rtol=0.15)


def test_zones_meet_without_a_seam(zoned_fit):
    u = np.arange(216.5, 260, 0.01)
    heights = zoned_fit[0].predict(WEST + u, SOUTH + 205 + 0.1 * (u - 216))
    assert np.abs(np.diff(heights)).max() < 0.002
    assert np.abs(heights - compute_ripple_patch(u, 205 + 0.1 * (u - 216))).max() < 0.1


def test_zoned_raster_matches_predict(zoned_fit):
    raster = zoned_fit[0].to_xarray(0.5, (WEST + 180, SOUTH + 180, WEST + 240, SOUTH + 240)).elevation
    assert_allclose(raster, zoned_fit[0].predict(*np.meshgrid(raster.x, raster.y)), rtol=0, atol=1e-5)


def test_zones_are_independent_of_order_and_chunks(airborne_and_drone, zoned_fit, monkeypatch):
    monkeypatch.setattr(level_histograms, "MAX_PARTS", 1)
    monkeypatch.setattr(level_histograms, "MIN_TASK_LEVEL", 6)
    shuffled = fit_unclassified(
        np.random.default_rng(1).permutation(np.vstack(airborne_and_drone)), chunk_size=5000
    )
    u, v = np.hstack([sample_query_xy((0, 0, 400, 400)), sample_query_xy((190, 190, 230, 230))])
    assert_allclose(
        shuffled.predict(WEST + u, SOUTH + v), zoned_fit[0].predict(WEST + u, SOUTH + v), rtol=0, atol=1e-3
    )


def test_outliers_of_each_zone_are_listed_once(airborne_and_drone):
    airborne, drone = (points.copy() for points in airborne_and_drone)
    airborne[:10, Z] += np.arange(5, 55, 5)
    drone[:10, Z] -= np.arange(1, 11) / 2
    blunders = fit_unclassified(np.vstack([airborne, drone])).blunders()
    assert_allclose(
        np.sort(blunders[:, X]), np.sort(np.r_[airborne[:10, X], drone[:10, X]]), rtol=0, atol=1e-6
    )


def test_the_uncertainty_is_calibrated_in_each_zone(zoned_fit):
    rng = np.random.default_rng(5)
    for box, noise in ((20, 20, 180, 380), 0.05), ((201, 201, 219, 219), 0.01):
        x, y, z = sample_surface(rng, compute_ripple_patch, 3000, box, noise).T
        heights, deviations = zoned_fit[0].predict(x, y, uncertainty=True)
        assert 0.91 < np.mean(np.abs(heights - z) < 1.96 * deviations) < 0.985


def compute_fine_waves(u, v):
    return np.sin(u / 12) + np.cos(v / 17) + 0.05 * np.sin(u / 1.1 + v / 1.7)


@pytest.mark.parametrize("edge", [60, 200])
def test_smoothing_adapts_to_local_noise(edge):
    rng = np.random.default_rng(edge)
    lidar = sample_surface(rng, compute_fine_waves, 120 * edge, (0, 0, edge, 120), 0.02)
    sonar = sample_surface(rng, compute_fine_waves, 120 * (250 - edge), (edge, 0, 250, 120), 0.3)
    assert_as_accurate_as_separate_fits(
        [lidar, sonar], compute_fine_waves, [(5, 5, edge - 15, 115), (edge + 15, 5, 245, 115)], 1.25
    )


def test_outlier_threshold_adapts_to_local_noise():
    rng = np.random.default_rng(0)
    lidar, sonar = (
        sample_surface(rng, compute_fine_waves, 10_000, (0, 0, 100, 100), 0.02),
        sample_surface(rng, compute_fine_waves, 10_000, (100, 0, 200, 100), 0.3),
    )
    spikes = np.flatnonzero(to_local_xy(lidar)[0] < 70)[:5]
    lidar[spikes, Z] += 1
    assert_allclose(
        np.sort(fit_unclassified(np.vstack([lidar, sonar])).blunders()[:, X]),
        np.sort(lidar[spikes, X]),
        rtol=0,
        atol=1e-6,
    )


@parametrize_seeds
def test_accuracy_is_insensitive_to_survey_order(seed):
    def compute_ground(u, v):
        return 3 * np.sin(u / 60) + 2 * np.cos(v / 45 + u / 110)

    rng, boxes = np.random.default_rng(seed), [(5, 5, 45, 45), (100, 50, 500, 450)]
    surveys = (
        sample_surface(rng, compute_ground, 10_000, (0, 0, 50, 50), 0.03),
        sample_surface(rng, compute_ground, 625, (50, 0, 550, 500), 0.1),
    )
    separate = [
        compute_rmse(fit_unclassified(points), compute_ground, box)
        for points, box in zip(surveys, boxes, strict=True)
    ]
    for first, second in surveys, surveys[::-1]:
        surface = fit_unclassified(first).update(second, classify="never")
        assert np.less(
            [compute_rmse(surface, compute_ground, box) for box in boxes], 1.3 * np.array(separate)
        ).all()


def test_withdrawing_dense_survey_removes_its_zone(airborne_and_drone):
    surface, (u, v) = fit_unclassified(airborne_and_drone[0]), sample_query_xy((190, 190, 230, 230))
    before = surface.predict(WEST + u, SOUTH + v)
    surface.update(airborne_and_drone[1], name="drone", method="refit", classify="never")
    assert compute_rmse(surface, compute_ripple_patch, (202, 202, 218, 218)) < 0.01
    assert_allclose(surface.withdraw("drone").predict(WEST + u, SOUTH + v), before, rtol=0, atol=1e-9)


def test_a_dense_survey_leaves_no_seam_on_the_steep_ground_around_it(data):
    with rasterio.open(data / "st_helens/2005-04-19.tif") as raster:
        crater = raster.read(1)[::-1].T.astype(float)

    def compute_ground(u, v):
        return map_coordinates(crater, [u / 10, v / 10], mode="nearest")

    rng, (u, v) = np.random.default_rng(0), np.mgrid[200:2300:10, 200:1800:10].reshape(2, -1)
    surface = fit_unclassified(sample_surface(rng, compute_ground, 50_000, (0, 0, 2500, 2000), 0))
    before = np.abs(surface.predict(WEST + u, SOUTH + v) - compute_ground(u, v))
    surface.update(sample_surface(rng, compute_ground, 256_000, (490, 520, 2100, 1520), 0))
    after = np.abs(surface.predict(WEST + u, SOUTH + v) - compute_ground(u, v))
    assert after.max() < 1.2 * before.max() and (after**2).mean() < (before**2).mean()


def test_denser_survey_of_rough_terrain_is_as_accurate_as_separate_fit():
    def compute_rough_terrain(u, v):
        return 3 * np.sin(u / 1.1) * np.cos(v / 1.3)

    sparse, dense, check_points = (
        sample_randomly(compute_rough_terrain, *size, seed=seed)
        for seed, size in enumerate([(10_000, 100), (26_000, 40), (3000, 30)])
    )
    check_points = check_points[(check_points[:, XY] > check_points[:, XY].min(axis=0) + 5).all(axis=1)]
    updated = terrafit.fit(sparse).update(dense, method="refit")
    combined, separate = (
        np.std(surface.predict(*check_points[:, XY].T) - check_points[:, Z])
        for surface in (updated, terrafit.fit(dense))
    )
    assert len(updated.info["zones"]) == 2 and combined < 1.1 * separate, (combined, separate)


def compute_swell(u, v):
    return 5 * np.sin(u / 40) * np.cos(v / 55)


@pytest.mark.parametrize(("shot_count", "position_error"), [(8, 0.01), (40, 0.1), (300, 0.02)])
def test_repeated_shots_get_the_spacing_of_their_stations(shot_count, position_error):
    rng = np.random.default_rng(shot_count)
    stations = sample_surface(rng, compute_swell, 150, (0, 0, 120, 120), 0)
    shots = stations.repeat(shot_count, axis=0)
    shots += rng.normal(0, (position_error, position_error, 0.02), shots.shape)
    surface, expected = fit_unclassified(shots), fit_unclassified(shots[::shot_count])
    assert surface.info["fit"]["centres"] < 2 * expected.info["fit"]["centres"]
    box = (15, 15, 105, 105)
    assert compute_rmse(surface, compute_swell, box) < compute_rmse(expected, compute_swell, box)


def test_isolated_plots_with_relief_are_not_stations():
    def compute_height(u, v):
        return 0.5 * np.sin(u / 2) * np.cos(v / 2)

    rng, corners = np.random.default_rng(0), np.indices((5, 4)).reshape(2, -1).T * 80
    plots = [sample_surface(rng, compute_height, 300, (*xy, *(xy + 12)), 0.02) for xy in corners]
    assert compute_rmse(fit_unclassified(np.vstack(plots)), compute_height, (82, 82, 90, 90)) < 0.03


def test_slope_does_not_raise_the_noise_of_repeated_shots(tmp_path):
    rng = np.random.default_rng(0)
    shots = sample_surface(rng, lambda u, _v: 0.5 * u, 150, (0, 0, 120, 120), 0).repeat(10, axis=0)
    fit_unclassified(shots + rng.normal(0, (0.005, 0.005, 0.02), shots.shape), tmp_path / "store")
    manifest = Store.open(tmp_path / "store").manifest
    assert_allclose([manifest.frame.noise, manifest.surveys[0].spacing.noise], 0.02, rtol=0.3)
