"""The layers dsm and chm."""

import laspy
import numpy as np
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose
from scipy import ndimage

import terrafit
from pipeline.products.canopy import surface
from pipeline.spatial.columns import X, Y, Z
from tests.pipeline.scenes import compute_crown_heights, compute_terrain, make_points, make_village
from tests.pipeline.support import BOUNDS, GRID, SOUTH, WEST, run_cli, sample_randomly, to_local_xy, write_las

ROOF_HEIGHT = compute_terrain(30, 25) + 8


@pytest.fixture(scope="module")
def cloud_path(tmp_path_factory):
    """A LAZ file with 0.5 m point spacing, and a flock, single birds and three 12 m high wires in class 1."""
    points, is_ground = make_village(density=4)
    rng, along = np.random.default_rng(3), np.tile(np.arange(0, 99, 0.4), 3)
    across = 38 + 0.05 * along + np.repeat([0, 2.5, 5], len(along) // 3)
    wires = make_points(along, across, compute_terrain(along, across) + 12) + rng.normal(
        0, 0.02, (len(along), 3)
    )
    birds = make_points(*rng.uniform(5, 95, (2, 10)), rng.uniform(135, 200, 10))
    flock = make_points(70, 20, 170) + rng.normal(0, 0.4, (15, 3))
    noise_points = np.vstack([wires, birds, flock])
    classes = np.r_[1 + is_ground, np.ones(len(noise_points), int)]
    return write_las(tmp_path_factory.mktemp("canopy") / "a.laz", np.vstack([points, noise_points]), classes)


@pytest.fixture(scope="module")
def fitted_surface(cloud_path):
    return terrafit.fit(cloud_path, resolution=1, max_gap=np.inf)


@pytest.mark.parametrize("resolution", [0.25, 1])
def test_dsm_contains_only_crowns_and_roofs(fitted_surface, resolution):
    grid = fitted_surface.to_xarray(resolution, BOUNDS)[["elevation", "dsm", "chm"]].compute()
    u, v = np.meshgrid(grid.x - WEST, grid.y - SOUTH)
    dsm, chm = grid.dsm.values, grid.chm.values
    assert_allclose(chm, dsm - grid.elevation.values, atol=1e-4)
    assert chm.min() >= 0 and not np.isnan(chm).any()
    stem_distance = np.where(v > 50, np.hypot(u % 25 - 12.5, v % 25 - 12.5), np.inf)
    wall_distance = np.maximum(np.abs(u - 30) - 10, np.abs(v - 25) - 7)
    assert_allclose(chm[stem_distance < 3.5], compute_crown_heights(u, v)[stem_distance < 3.5], atol=1.5)
    assert_allclose(dsm[wall_distance < -1], ROOF_HEIGHT, atol=0.01)
    assert chm[(stem_distance > 6.2) & (wall_distance > 1.2)].max() < 0.01
    # At the roof's edge, each cell has the roof height or the ground height, never an intermediate one.
    assert ((np.abs(dsm - ROOF_HEIGHT) < 0.01) | (chm < 0.01))[wall_distance < 3].all()


def test_dsm_spans_a_skylight_that_gave_no_returns(tmp_path):
    points, is_ground = make_village(density=4)
    u, v = to_local_xy(points)
    mask = np.hypot(u - 30, v - 25) > 2
    path = write_las(tmp_path / "a.laz", points[mask], 1 + is_ground[mask])
    bounds = WEST + 28, SOUTH + 23, WEST + 32, SOUTH + 27
    assert_allclose(terrafit.fit(path).to_xarray(0.5, bounds, np.inf).dsm, ROOF_HEIGHT, atol=0.1)


def compute_chm(path, points, is_ground):
    return terrafit.fit(write_las(path, points, 1 + is_ground)).to_xarray(1, BOUNDS, np.inf).chm.values


@pytest.mark.parametrize("seed", range(2))
def test_cloud_is_removed_and_tall_objects_under_it_are_kept(tmp_path, seed):
    (points, is_ground), rng = make_village(density=3, seed=seed), np.random.default_rng(seed)
    points[:, Z] += np.where((to_local_xy(points)[1] > 50) & ~is_ground, 30, 0)
    # A deck 90 m high, with ground returns under it.
    deck = make_points(*rng.uniform((75, 0), (85, 40), (2400, 2)).T, 200)
    points, is_ground = np.vstack([points, deck]), np.r_[is_ground, np.zeros(len(deck), bool)]
    expected = compute_chm(tmp_path / "a.las", points, is_ground)
    assert expected[:50].max() > 44 and expected[65:95, 77:83].min() > 89
    cloud = make_points(37, 62, 260) + rng.normal(0, (8, 8, 6), (1500, 3))
    actual = compute_chm(tmp_path / "b.las", np.vstack([points, cloud]), np.r_[is_ground, [False] * 1500])
    assert actual[:55].max() < 46 and np.mean(np.abs(actual - expected) > 1.5) < 0.02


@pytest.mark.parametrize("seed", range(2))
def test_spires_and_snags_are_kept(tmp_path, seed):
    points, rng = sample_randomly(compute_terrain, 48_000, seed=seed), np.random.default_rng(seed)
    u, v = to_local_xy(points)
    spires = 27 - 12 * np.hypot(u % 20 - 10, v % 20 - 10)
    heights = np.maximum(rng.normal(12, 0.4, len(u)), spires) * (rng.random(len(u)) < 0.7)
    snag = make_points(20.2, 40.2, compute_terrain(20.2, 40.2) + np.array([25, 22, 18, 15]))
    points = np.vstack([points + np.outer(heights, [0, 0, 1]), snag])
    chm = compute_chm(tmp_path / "a.las", points, np.r_[heights == 0, [False] * 4])
    assert chm[59, 20] == pytest.approx(25, abs=0.2)
    expected = np.zeros((5, 5))
    np.maximum.at(expected, ((v // 20).astype(int), (u // 20).astype(int)), heights)
    assert np.sum(chm[::-1].reshape(5, 20, 5, 20).max(axis=(1, 3)) < expected - 1) <= 1


def test_crowns_of_a_sparse_cloud_are_not_removed_as_wires(data):
    path = data / "corpus/fr_0906_forest.laz"
    dsm = terrafit.fit(path).to_xarray().dsm.compute()
    x, y, z = map(xr.DataArray, laspy.read(path).xyz.T)
    assert (dsm.sel(x=x, y=y, method="nearest") < z - 2).mean() < 0.01


def test_dsm_of_a_dense_cloud_has_few_pits(data):
    dsm = terrafit.fit(data / "corpus/fr_0436_trees.laz").to_xarray().dsm.fillna(0).values
    assert np.mean(ndimage.grey_closing(dsm, 3) > dsm + 2) < 0.0075


def test_dsm_is_independent_of_blocks_and_windows(fitted_surface, monkeypatch):
    full_dsm = fitted_surface.to_xarray(0.5, BOUNDS).dsm.values
    monkeypatch.setattr(surface, "BLOCK_SIDE", 70)
    cropped_dsm = fitted_surface.to_xarray(0.5, (WEST + 12, SOUTH + 20, WEST + 100, SOUTH + 64)).dsm.values
    assert_allclose(cropped_dsm, full_dsm[72:160, 24:], atol=1e-5)


def test_run_without_store_matches_fitted_chm(cloud_path, fitted_surface, tmp_path):
    run_cli("run", cloud_path, "-o", tmp_path / "a.tif", "--layers", "chm", "--max-gap", "inf", *GRID)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert_allclose(raster.read(1), fitted_surface.to_xarray(1, BOUNDS).chm, atol=1e-4)


def test_chm_drops_where_later_survey_has_no_trees(cloud_path, tmp_path):
    points = make_village(density=4, seed=7, penetration_rate=1)[0]
    u, v = to_local_xy(points)
    felled_path = write_las(tmp_path / "b.laz", points[(u < 50) & (v > 50)])
    chm = terrafit.fit(cloud_path).update(felled_path, method="refit").to_xarray(1, BOUNDS, np.inf).chm.values
    assert chm[:48, :48].max() < 0.1 and chm[:48, 52:].max() > 14


def test_real_canopy_height_matches_highest_returns(data):
    cloud = laspy.read(data / "terrain/topography.laz")
    grid = terrafit.fit(cloud).to_xarray(2)[["elevation", "chm"]].compute()
    highest = np.full(grid.chm.shape, np.nan)
    cells = (grid.y.values[0] + 1 - cloud.xyz[:, Y]) // 2, (cloud.xyz[:, X] - grid.x.values[0] + 1) // 2
    np.fmax.at(highest, tuple(np.array(cells, int)), cloud.xyz[:, Z])
    expected = highest - grid.elevation.values
    actual = grid.chm.values[~np.isnan(expected)]
    assert np.percentile(actual, 95) == pytest.approx(np.nanpercentile(expected, 95), rel=0.05)
