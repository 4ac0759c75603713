"""Blunders, cliffs, dense clusters, tracks and rasters, at default settings."""

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose

import terrafit
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import WEIGHT, XYZ, X, Z
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.reducer import solve_block
from pipeline.surface.lattice.kernels.regularization import Regularization, fit_coarse_estimates
from pipeline.surface.outliers.patches import Patches, PatchGrid
from pipeline.surface.outliers.search import OutlierCriteria, find_outliers, flag_outliers
from tests.pipeline.shapes import make_survey, sample_uniform_xy
from tests.pipeline.splitting import split_tiles
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_plane,
    compute_waves,
    run_cli,
    sample_randomly,
    to_local_xy,
)

NOISE = 0.03
U, V = (axis.ravel() for axis in np.meshgrid(*[np.arange(2.25, 98, 0.5)] * 2))


def predict_grid(surface):
    return surface.predict(WEST + U, SOUTH + V)


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def get_blunder_count(surface):
    return surface.info["fit"]["blunders"]


def add_blunders(points, fraction, seed=1):
    rng, points = np.random.default_rng(seed), points.copy()
    blunder_indices = rng.choice(len(points), round(fraction * len(points)), replace=False)
    points[blunder_indices, Z] += rng.uniform(5, 50, len(blunder_indices)) * rng.choice(
        [-1, 1], len(blunder_indices)
    )
    return points, blunder_indices


def sort_by_x(points):
    return points[np.argsort(points[:, X])]


@pytest.mark.parametrize(("count", "fraction"), [(10_000, 0.005), (10_000, 0.02), (100_000, 0.005)])
def test_blunders_are_counted_listed_and_excluded_from_fit(tmp_path, count, fraction):
    points = sample_randomly(compute_waves, count, noise=NOISE)
    contaminated, blunder_indices = add_blunders(points, fraction)
    clean = terrafit.fit(points, resolution=1, tile_size=64)
    surface = terrafit.fit(contaminated, tmp_path / "store", resolution=1, tile_size=64, classify="never")
    assert (get_blunder_count(clean), get_blunder_count(surface)) == (0, len(blunder_indices))
    run_cli("blunders", tmp_path / "store", "-o", tmp_path / "blunders.csv")
    for listed in (surface.blunders(), np.loadtxt(tmp_path / "blunders.csv", delimiter=",", skiprows=1)):
        assert_allclose(
            sort_by_x(listed)[:, XYZ], sort_by_x(contaminated[blunder_indices]), rtol=0, atol=1e-6
        )
    assert compute_rms(predict_grid(surface) - compute_waves(U, V)) < 1.15 * compute_rms(
        predict_grid(clean) - compute_waves(U, V)
    )
    assert surface.info["fit"]["residual"] < 1.2 * NOISE
    assert f"{len(blunder_indices):,} points left out" in run_cli("info", tmp_path / "store")


@pytest.mark.parametrize("method", ["shards", "refit"])
def test_blunders_in_update_are_excluded_from_fit(method):
    later, _ = add_blunders(sample_randomly(compute_waves, 2500, 50, NOISE, seed=2), 0.005)
    surface = terrafit.fit(sample_randomly(compute_waves, 10_000, noise=NOISE)).update(later, method=method)
    assert np.abs(predict_grid(surface) - compute_waves(U, V)).max() < 0.15


def test_duplicated_extreme_heights_are_outliers():
    points = sample_randomly(compute_waves, 10_000, noise=NOISE)
    points[:40, Z] = np.geomspace(1e3, 1e9, 40)
    surface = terrafit.fit(np.vstack([points, points[:40], points[:40]]))
    assert get_blunder_count(surface) == 120
    assert np.abs(predict_grid(surface) - compute_waves(U, V)).max() < 0.15


def test_cliff_with_blunders_is_independent_of_partitioning(monkeypatch):
    points, _ = add_blunders(
        sample_randomly(lambda u, v: compute_waves(u, v) + 10 * (u > v), 40_000, noise=NOISE), 0.005
    )
    unpartitioned = terrafit.fit(points, resolution=1)
    block_counts = split_tiles(monkeypatch, 9000)
    partitioned = terrafit.fit(sort_by_x(points), resolution=1, chunk_size=5000)
    assert max(block_counts, default=0) > 1
    assert get_blunder_count(unpartitioned) == get_blunder_count(partitioned) == 200
    assert_allclose(predict_grid(partitioned), predict_grid(unpartitioned), rtol=0, atol=0.001)


@pytest.mark.parametrize(("slope", "noise", "tile_size"), [(0, 0, 512), (0, NOISE, 64), (3, NOISE, 512)])
def test_a_cliff_does_not_overshoot(slope, noise, tile_size):
    def compute_cliff(u, v):
        return slope * compute_plane(u, v) + 10 * (0.8 * u + 0.6 * v > 70)

    surface = terrafit.fit(
        sample_randomly(compute_cliff, 10_000, noise=noise), resolution=1, tile_size=tile_size
    )
    step_heights = predict_grid(surface) - slope * compute_plane(U, V)
    assert step_heights.min() > -0.2 and step_heights.max() < 10.2
    assert np.abs(predict_grid(surface) - compute_cliff(U, V))[np.abs(0.8 * U + 0.6 * V - 70) > 4].max() < 0.2
    assert get_blunder_count(surface) == 0


def test_cliff_does_not_overshoot_in_void():
    points = sample_randomly(lambda u, _v: 10.0 * (u > 50), 10_000, noise=NOISE)
    u, v = to_local_xy(points)
    step_heights = predict_grid(terrafit.fit(points[np.hypot(u - 50, v - 50) > 10], resolution=1))
    assert step_heights.min() > -0.2 and step_heights.max() < 10.2


@pytest.mark.parametrize("height", [3, -3])
def test_wall_or_ditch_one_cell_wide_is_preserved(height):
    def compute_wall(u, v):
        return compute_plane(u, v) + height * (np.abs(u - 0.2 * v - 40) < 0.5)

    points = sample_randomly(compute_wall, 10_000, noise=NOISE)
    surface = terrafit.fit(points, resolution=1)
    wall = points[np.abs(points[:, Z] - compute_plane(*to_local_xy(points))) > 1]
    assert get_blunder_count(surface) <= 0.03 * len(wall)
    # One row of centres, bounded by the wall's top, gives about two thirds of its height.
    assert np.median((surface.predict(*wall[:, :2].T) - compute_plane(*to_local_xy(wall))) / height) > 0.6


def test_anisotropic_penalty_continues_ridge_through_void():
    points = sample_randomly(lambda u, v: 3 * np.exp(-(((u - v) / 6) ** 2)), 10_000, noise=NOISE)
    u, v = to_local_xy(points)
    rows = np.column_stack([u, v, points[:, Z], np.ones(len(u))])[np.hypot(u - 50, v - 50) > 9]
    block, penalty = Block.zeros(104, 104), Penalty(0.006, 0.003)
    block.add_points(rows)
    isotropic_error, anisotropic_error = (
        3 - solve_block(Block.from_sum([block]), penalty, 1e-4, anisotropy).coefficients[51, 51]
        for anisotropy in (None, fit_coarse_estimates(block, penalty, Regularization(NOISE, 1e-4)).anisotropy)
    )
    assert 0 < anisotropic_error < 0.7 * isotropic_error


def test_dense_cluster_does_not_distort_surroundings():
    """Simulate a scanned boulder, with 10,000 points on its steep face and none in its shadow."""
    points = sample_randomly(compute_waves, 10_000, noise=NOISE)
    u, v = to_local_xy(points)
    cluster = sample_randomly(
        lambda u, _v: compute_waves(50, 50) + 2 * (u - 0.25), 10_000, 0.5, NOISE
    ) + np.array([50, 50, 0])
    surface = terrafit.fit(np.vstack([points[np.hypot(u - 50, v - 50) > 3], cluster]), resolution=1)
    assert np.abs(predict_grid(surface) - compute_waves(U, V)).max() < 0.6


def test_equal_spikes_with_ground_between_them_do_not_support_each_other():
    u, v = (axis.ravel() for axis in np.mgrid[:60.0, :60.0])
    is_spike = (v == 30) & np.isin(u, (28, 30, 32))
    surface = terrafit.fit(make_survey(lambda u, v: compute_plane(u, v) + 8 * is_spike, u, v))
    assert get_blunder_count(surface) == 3


def test_spikes_in_blocks_of_few_points_are_found():
    """The plane of a block of three points fits a spike exactly."""
    u, v = sample_uniform_xy(0, 4000, 0, 0, 200, 200)
    is_spike = np.arange(len(u)) < 40
    points = np.column_stack([make_survey(lambda u, _v: 10.0 * is_spike + 0 * u, u, v), np.ones(len(u))])
    assert (flag_outliers(points, 1.0, OutlierCriteria(NOISE)) == is_spike).all()


@pytest.mark.parametrize(("heights", "density"), [((1.5, 1.5), 16), ((1.8, 1.5), 1)])
def test_a_rock_of_two_points_is_kept_at_any_density_or_tilt(heights, density):
    u, v = sample_uniform_xy(0, 4000, 0, 0, 63 / density**0.5, 63 / density**0.5)
    u[:2], v[:2] = (10, 10.1), (10, 10.1)
    points = make_survey(compute_plane, u, v)
    points[:2, Z] += heights
    assert get_blunder_count(terrafit.fit(points)) == 0


def test_a_clump_too_small_for_a_zone_does_not_tilt_its_surroundings():
    clump = sample_randomly(lambda u, _v: compute_waves(50, 50) + 2 * (u - 0.25), 300, 0.5, NOISE)
    points = np.vstack([sample_randomly(compute_waves, 10_000, noise=NOISE), clump + np.array([50, 50, 0])])
    errors = predict_grid(terrafit.fit(points)) - compute_waves(U, V)
    assert np.abs(errors[np.hypot(U - 50, V - 50) > 1]).max() < 0.45


def sample_tracks(compute_height):
    """Return soundings 0.4 m apart on lines that are 12 m apart in both directions."""
    rng = np.random.default_rng(0)
    along, across = (axis.ravel() for axis in np.meshgrid(np.arange(0, 100, 0.4), np.arange(2.0, 100, 12)))
    u, v = np.r_[along, across] + rng.normal(0, 0.02, 2 * len(along)), np.r_[across, along]
    return np.column_stack([WEST + u, SOUTH + v, compute_height(u, v) + rng.normal(0, NOISE, len(u))])


def test_track_segment_contradicted_by_crossing_tracks_is_rejected():
    points = sample_tracks(compute_plane)
    u, v = to_local_xy(points)
    is_in_segment = (
        (np.arange(len(points)) < len(points) / 2) & (np.abs(v - 50) < 0.1) & (np.abs(u - 50) < 30)
    )
    points[is_in_segment, Z] -= 8
    surface = terrafit.fit(points)
    assert get_blunder_count(surface) == is_in_segment.sum()
    assert np.abs(predict_grid(surface) - compute_plane(U, V)).max() < 0.15


def test_trench_confirmed_by_crossing_tracks_is_preserved():
    surface = terrafit.fit(sample_tracks(lambda u, v: compute_plane(u, v) - 8 * (np.abs(v - 50) < 1)))
    assert get_blunder_count(surface) == 0
    assert surface.predict(WEST + 44, SOUTH + 50) < compute_plane(44, 50) - 6


def test_relief_between_tracks_is_preserved():
    assert compute_rms(predict_grid(terrafit.fit(sample_tracks(compute_waves))) - compute_waves(U, V)) < 0.1


def test_ship_tracks_stay_within_the_range_of_their_soundings(data):
    depths = np.loadtxt(data / "terrain/baja.csv.gz", delimiter=",", skiprows=1)[:, 2]
    surface = terrafit.fit(data / "terrain/baja.csv.gz")
    grid, margin = surface.to_xarray().elevation.compute(), 0.02 * np.ptp(depths)
    assert grid.rio.crs.linear_units == "metre"
    assert depths.min() - margin < grid.min() < grid.max() < depths.max() + margin
    assert 200 < get_blunder_count(surface) < 0.01 * len(depths)


def test_raster_input_is_reproduced(data):
    with rasterio.open(data / "st_helens/2000-09-25.tif") as raster:
        cells, bounds = raster.read(1, masked=True).filled(np.nan), tuple(raster.bounds)
    surface = terrafit.fit(data / "st_helens/2000-09-25.tif")
    residuals = surface.to_xarray(bounds=bounds).elevation.values - cells
    assert compute_rms(residuals[np.isfinite(cells)]) < 0.05


def flag_rejected(u, v, heights, point_spacing=1.0, noise=NOISE):
    """Return a mask of the outliers among noisy `heights`. Exact zeros stay exact."""
    z = heights + np.random.default_rng(len(u)).normal(0, noise, len(u)) * (heights != 0)
    rows = np.column_stack([u / point_spacing, v / point_spacing, z, np.ones(len(u))])
    return flag_outliers(rows, 1.0, OutlierCriteria(noise, (0.0, 0.0, 0.0), unit=point_spacing))


@pytest.mark.parametrize("seed", range(3))
def test_fish_are_removed_and_wreck_is_kept(seed):
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(0, 100, (2, 40_000))
    is_fish = (np.hypot(u - 70, v - 30) < 3) & (rng.random(len(u)) < 0.3)
    rises = 4 * ((np.abs(u - 30) < 6) & (np.abs(v - 50) < 1.5)) + is_fish * rng.uniform(2, 6, len(u))
    surface = terrafit.fit(make_survey(lambda _u, _v: rises - 20, u, v, 0.05), classify="never")
    heights = predict_grid(surface)
    assert get_blunder_count(surface) == is_fish.sum()
    assert heights[np.hypot(U - 70, V - 30) < 5].max() < -19.7
    assert heights.max() == pytest.approx(-16, abs=0.2)
    assert surface.to_xarray(shoal_safe=True).elevation.max() > rises[is_fish].max() - 20.2


@pytest.mark.parametrize("seed", range(3))
def test_cloud_returns_on_a_track_make_no_mountain(seed):
    rng = np.random.default_rng(seed)
    steps = np.arange(-4000, 4000, 18.0) * np.exp(1j * rng.uniform(0, np.pi, (8, 1)))
    positions = (steps + rng.uniform(-2000, 2000, (8, 2)) @ [[1], [1j]]).ravel()
    points = make_survey(
        lambda u, v: 500 + 60 * np.sin(u / 700) * np.cos(v / 900), positions.real, positions.imag, 0.3
    )
    points[1000:1004, Z] += rng.normal(700, 5, 4)
    surface = terrafit.fit(points, resolution=30, classify="never")
    assert_allclose(sort_by_x(surface.blunders()), sort_by_x(points[1000:1004]), rtol=0, atol=1e-6)
    assert surface.to_xarray().elevation.max() < 620


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("fraction", "radius", "low", "high"),
    [
        (0.15, 6, 2, 6),
        (0.6, 3, 2, 6),
        (0.4, 10, 2, 6),
        (0.4, 4, -2, -2),
        (0.3, 3, -3, -0.6),
        (0.1, 99, 5, 50),
    ],
)
def test_points_with_terrain_among_them_are_rejected(fraction, radius, low, high, seed):
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(-25, 25, (2, 10_000))
    is_outlier = (np.hypot(u, v) < radius) & (rng.random(len(u)) < fraction)
    is_rejected = flag_rejected(u, v, 9 + is_outlier * rng.uniform(low, high, len(u)), 0.5)
    assert not is_rejected[~is_outlier].any()
    assert is_rejected[is_outlier].mean() > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_rough_wreck_and_quay_face_that_hide_the_terrain_are_kept(seed):
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(-25, 25, (2, 10_000))
    is_feature = (np.abs(u) < 6) & (np.abs(v) < 1.5) | (u > 24.4)
    assert (
        flag_rejected(u, v, 9 + is_feature * rng.uniform(2, 4, len(u)), 0.5).sum() <= 0.02 * is_feature.sum()
    )


def test_zeros_are_kept_as_a_sea_or_a_quay_line_and_rejected_as_a_ping():
    u, v = np.random.default_rng(0).uniform(0, 100, (2, 10_000))
    assert not flag_rejected(u, v, 5.0 * (u < 60 + 15 * np.sin(v / 5))).any()
    u, v = np.mgrid[:60.0, :60.0].reshape(2, -1)
    assert not flag_rejected(u, v, 5.0 * (v < 59)).any()
    assert (flag_rejected(u, v, 5.0 * (v != 30)) == (v == 30)).all()


def test_feature_in_exact_heights_is_kept():
    u, v = np.mgrid[:60.0, :60.0].reshape(2, -1)
    assert not flag_rejected(
        u, v, 1.0 + 5 * (np.maximum(np.abs(u - 30), np.abs(v - 30)) < 2), noise=1e-6
    ).any()


def test_weight_falls_gradually_with_the_residual():
    u, v = np.mgrid[:40.0, :40.0].reshape(2, -1)
    losses = []
    for deviations in (4, 9, 14):
        z = NOISE * np.where((u == 20) & (v == 20), deviations, (-1) ** (u + v))
        rows = np.column_stack([u, v, z, np.ones(len(u))])
        patches = Patches.empty(PatchGrid.from_extent(Box.from_points(rows), 1.0))
        patches.add_points(rows)
        result = find_outliers(patches, lambda box, rows=rows: [box.select(rows)], OutlierCriteria(NOISE))
        losses.append(result.lost_weights[:, WEIGHT].sum())
    assert 0 == losses[0] < losses[1] < losses[2] == 1


def test_rejections_do_not_depend_on_point_order():
    rng = np.random.default_rng(0)
    rows = np.column_stack(
        [rng.integers(0, 120, (20_000, 2)) / 4, rng.standard_cauchy(20_000), np.ones(20_000)]
    )
    order = rng.permutation(len(rows))
    is_rejected = flag_outliers(rows, 1.0, OutlierCriteria(1.0))
    assert is_rejected.any()
    assert (flag_outliers(rows[order], 1.0, OutlierCriteria(1.0)) == is_rejected[order]).all()
