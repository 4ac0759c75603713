"""The georeferencing and coverage mask of output rasters."""

import numpy as np
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import terrafit
from tests.pipeline.support import (
    BOUNDS,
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
    read_heights,
    run_cli,
    sample_randomly,
    sample_regularly,
    to_local_xy,
    write_las,
    write_npy,
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("plane") / "store"
    terrafit.fit(sample_regularly(compute_plane), path, crs="EPSG:32610", resolution=1)
    return path


def test_cells_are_sampled_at_centres_with_north_up(tmp_path):
    heights, _ = grid_points(write_las(tmp_path / "a.laz", sample_regularly(compute_plane)), *GRID)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert raster.transform[:6] == (1, 0, WEST, 0, -1, SOUTH + 100)
        assert raster.crs.to_epsg() == 32610
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
    assert_allclose(heights[[0, -1], 0], [110.05, 100.15], atol=0.01)


@pytest.mark.parametrize(("resolution", "side"), [(1, 100), (50, 2), (0.1, 1000)])
def test_shape_and_bounds_match_request(tmp_path, resolution, side):
    heights, _ = grid_points(
        write_npy(tmp_path / "a.npy", sample_regularly(compute_plane)), "--resolution", resolution, *GRID[2:]
    )
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert (raster.shape, raster.bounds) == ((side, side), BOUNDS)
    centre_offset = (side // 2 + 0.5) * resolution
    assert_allclose(
        heights[side // 2, side // 2], compute_plane(centre_offset, 100 - centre_offset), atol=0.01
    )


def test_default_resolution_and_bounds_derive_from_points():
    grid = terrafit.fit(sample_randomly(compute_plane, 3000)).to_xarray()
    assert (grid.rio.resolution(), grid.rio.bounds()) == ((2, -2), BOUNDS)


def test_four_input_files_match_one_merged_file(tmp_path):
    points = sample_regularly(compute_waves)
    u, v = to_local_xy(points)
    quadrant = 2 * (u < 50) + (v < 50)
    paths = [write_las(tmp_path / f"{index}.las", points[quadrant == index]) for index in range(4)]
    run_cli("run", *paths, "-o", tmp_path / "four.tif", *GRID)
    expected, _ = grid_points(write_las(tmp_path / "whole.las", points), *GRID)
    assert np.isfinite(expected).all()
    assert_allclose(read_heights(tmp_path / "four.tif"), expected, rtol=0, atol=0.001)


def test_bounds_crop_the_raster(tmp_path):
    crop = (WEST + 20, SOUTH + 20, WEST + 60, SOUTH + 60)
    heights, _ = grid_points(write_npy(tmp_path / "a.npy", sample_regularly(compute_plane)), *GRID[:3], *crop)
    assert_allclose(heights, compute_plane(CELL_U, CELL_V)[40:80, 20:60], rtol=0, atol=0.01)


def test_bounds_disjoint_from_points_are_rejected(tmp_path):
    assert "miss the points" in get_cli_error(
        write_npy(tmp_path / "a.npy", sample_regularly(compute_plane)), "--bounds", 0, 0, 9, 9
    )


def test_unaligned_bounds_expand_with_notice(store):
    with pytest.warns(terrafit.TerrafitNotice, match="whole number of cells"):
        grid = terrafit.open(store).to_xarray(3, BOUNDS)
    assert grid.rio.bounds() == (WEST, SOUTH - 2, WEST + 102, SOUTH + 100)


def test_overviews_average_the_filled_cells(store, tmp_path):
    bounds = (WEST - 1.9, SOUTH - 2.4, WEST + 100.5, SOUTH + 100)
    run_cli("grid", store, "-o", tmp_path / "a.tif", "--resolution", 0.1, "--bounds", *bounds)
    blocks = np.ma.masked_invalid(read_heights(tmp_path / "a.tif")).reshape(512, 2, 512, 2)
    with rasterio.open(tmp_path / "a.tif", overview_level=0) as overview:
        assert_allclose(overview.read(1), blocks.mean(axis=(1, 3)).filled(np.nan), rtol=0, atol=1e-4)


def test_narrow_gaps_are_filled_and_wide_ones_are_not():
    points = sample_regularly(compute_plane)
    u, v = to_local_xy(points)
    surface = terrafit.fit(
        points[(np.hypot(u - 25, v - 50) > 5) & (np.hypot(u - 70, v - 50) > 15)], soundings="yes"
    )
    wider = (WEST - 20, SOUTH - 20, WEST + 120, SOUTH + 120)
    heights = surface.to_xarray(1, wider).elevation.values
    assert_allclose(heights[69, 45], compute_plane(25.5, 50.5), atol=0.01)
    assert np.isnan(heights[60:80, 80:100]).all()
    assert np.isfinite(heights).sum() == np.isfinite(heights[20:120, 20:120]).sum()
    for max_gap in (40, 5000, np.inf):
        assert_is_plane(surface.to_xarray(1, max_gap=max_gap).elevation)


def test_mask_matches_global_morphological_closing():
    points = sample_randomly(compute_plane, 4000)
    grid = terrafit.fit(points).to_xarray(0.08, BOUNDS, max_gap=2.01).compute()
    occupied, radius = np.pad(grid["count"].values > 0, 30), 2.01 / 2 / 0.08
    expected = ndimage.distance_transform_edt(ndimage.distance_transform_edt(~occupied) <= radius) > radius
    assert grid["count"].sum() == 4000
    assert_array_equal(np.isfinite(grid.elevation), expected[30:-30, 30:-30])


def test_points_on_the_outer_edge_are_counted():
    grid = terrafit.fit(sample_regularly(compute_plane) - (0.25, 0.25, 0)).to_xarray(0.5)
    assert grid["count"].sum() == 40_000


def test_the_dataset_agrees_with_the_geotiff_and_predict(store, tmp_path):
    run_cli("grid", store, "-o", tmp_path / "a.tif", "--layers", "elevation,count")
    surface = terrafit.open(store)
    grid = surface.to_xarray()
    assert grid.elevation.chunks is not None and grid.elevation.dims == ("y", "x")
    assert grid.elevation.rio.crs.to_epsg() == 32610
    assert_allclose(grid.elevation, surface.predict(*np.meshgrid(grid.x, grid.y)), rtol=0, atol=1e-9)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert raster.descriptions == ("elevation", "count")
        assert_allclose(raster.read(), [grid.elevation, grid["count"]], rtol=1e-6)
