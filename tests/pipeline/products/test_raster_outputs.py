"""Formats, layers and layouts of the output."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import rioxarray  # noqa: F401
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.spatial.columns import X, Z
from pipeline.surface.model import Model
from terrafit.xarray_backend import TerrafitBackend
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
    invoke_cli,
    read_crs,
    read_heights,
    reproject_points,
    run_cli,
    sample_randomly,
    sample_regularly,
    to_local_xy,
    write_las,
    write_npy,
    write_text,
)

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    terrafit.fit(
        sample_regularly(compute_plane),
        path := tmp_path_factory.mktemp("plane") / "store",
        crs=32610,
        resolution=1,
    )
    return path


@pytest.fixture(scope="module")
def waves_store(tmp_path_factory):
    terrafit.fit(
        sample_regularly(compute_waves),
        path := tmp_path_factory.mktemp("waves") / "store",
        crs=32610,
        resolution=1,
    )
    return path


def assert_is_plane_in_any_crs(path):
    """Assert that each filled cell has the plane's height at its centre, and that the cells span BOUNDS."""
    with rasterio.open(path) as raster:
        rows, columns = np.nonzero(np.isfinite(heights := raster.read(1)))
        centres = reproject_points(np.column_stack(raster.xy(rows, columns)), read_crs(path), 32610)
    assert_allclose(heights[rows, columns], compute_plane(*to_local_xy(centres)), atol=0.01)
    assert_allclose([centres.min(axis=0), centres.max(axis=0)], np.reshape(BOUNDS, (2, 2)), rtol=0, atol=3)


@pytest.mark.parametrize(
    ("name", "gdal_template"),
    [("a.tif", "{}"), ("a.zarr", 'ZARR:"{}":/elevation'), ("a.nc", "netcdf:{}:elevation")],
)
def test_xarray_and_gdal_agree_on_georeferencing(store, tmp_path, name, gdal_template):
    for flags in ([], ["--overwrite", "--max-gap", "inf"]):
        run_cli("grid", store, "-o", tmp_path / name, *flags)
    dataset = xr.open_dataset(tmp_path / name)
    heights = dataset["band_data" if name == "a.tif" else "elevation"]
    assert heights.rio.crs.to_epsg() == 32610
    assert_allclose(heights.sel(x=500000.5, y=4100099.5), 110.05, atol=0.01)
    with rasterio.open(gdal_template.format(tmp_path / name)) as raster:
        assert (raster.crs.to_epsg(), raster.bounds) == (32610, BOUNDS)
        assert_is_plane(raster.read(1))
        assert "terrafit" in (raster.tags() if name == "a.tif" else dataset.attrs)["software"]
    assert_is_plane(
        grid_points(tmp_path / name if name != "a.tif" else (tmp_path / name).rename(tmp_path / "a.tiff"))[0]
    )


@pytest.mark.skipif(not shutil.which("gmt"), reason="GMT is not installed")
@pytest.mark.parametrize("name", ["a.tif", "a.nc"])
def test_gmt_agrees_on_georeferencing(store, tmp_path, name):
    run_cli("grid", store, "-o", tmp_path / name)
    xyz_result = subprocess.run(
        ["gmt", "grd2xyz", name], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert_allclose(
        np.loadtxt(xyz_result.stdout.splitlines())[0], [500000.5, 4100099.5, 110.05], rtol=0, atol=0.01
    )
    info = subprocess.run(
        ["gmt", "grdinfo", "-Cn", name], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert list(map(float, info.stdout.split()[:4])) == [WEST, WEST + 100, SOUTH, SOUTH + 100]


def test_non_zarr_directory_is_never_overwritten(store, tmp_path):
    (tmp_path / "a.zarr").mkdir()
    assert invoke_cli("grid", store, "-o", tmp_path / "a.zarr", "--overwrite").exit_code == 1


@pytest.mark.parametrize(("header", "scale"), [("x,y,z", 1), ("x,y,depth (ft)", -1 / 0.3048)])
def test_slopes_follow_the_formula_in_any_unit_and_sign(tmp_path, header, scale):
    grid = terrafit.fit(
        write_text(tmp_path / "a.csv", sample_regularly(compute_waves) * (1, 1, scale), header), crs=32610
    ).to_xarray(1)
    east = 0.2 + np.cos(CELL_U / 8) * np.cos(CELL_V / 8) / 4
    north = 0.1 - np.sin(CELL_U / 8) * np.sin(CELL_V / 8) / 4
    slope, aspect = np.radians(grid.slope.values), np.radians(grid.aspect.values)
    assert_allclose(
        [-np.tan(slope) * np.sin(aspect), -np.tan(slope) * np.cos(aspect)], [east, north], atol=0.02
    )
    light = (np.cos(slope) + np.sin(slope) * np.cos(np.radians(315) - aspect)) / np.sqrt(2)
    assert_allclose(grid.hillshade, 1 + 254 * light, atol=0.01)


@pytest.mark.parametrize(("header", "z_sign"), [("x,y,z", 1), ("x,y,depth", -1)])
def test_extreme_layers_and_shoal_safe_elevation_match_points(tmp_path, header, z_sign):
    points = sample_randomly(compute_waves, 20_000, noise=0.3).round(4)
    cells = (99 - to_local_xy(points)[1].astype(int), to_local_xy(points)[0].astype(int))
    highest, lowest = np.full((2, 100, 100), np.nan)
    np.fmax.at(highest, cells, points[:, Z])
    np.fmin.at(lowest, cells, points[:, Z])
    path = write_text(tmp_path / "a.csv", points * (1, 1, z_sign), header)
    grid_points(path, "--config", CONFIGS / "bathymetry.toml", "--layers", "elevation,highest,lowest", *GRID)
    with rasterio.open(tmp_path / "a.tif") as raster:
        bands = z_sign * raster.read().astype(float)
    assert np.isclose(bands[1:], [highest, lowest], rtol=0, atol=1e-4, equal_nan=True).mean() > 0.999
    assert np.mean(bands[0] < highest) < 0.001 and not (bands[0] < bands[1]).any()
    assert (bands[0] > bands[1] + 0.01).any()


@pytest.mark.parametrize("flags", [[4326], [4326, "--resolution", 1e-5], [32611, "--resolution", 2], [2227]])
def test_to_crs_reprojects_raster(tmp_path, flags):
    grid_points(write_las(tmp_path / "a.las", sample_regularly(compute_plane)), "--to-crs", *flags)
    assert read_crs(tmp_path / "a.tif").to_epsg() == flags[0]
    assert_is_plane_in_any_crs(tmp_path / "a.tif")


def test_longitudes_are_continuous_across_antimeridian():
    points = reproject_points(
        sample_randomly(compute_plane, 2000), f"+proj=tmerc +lon_0=180 +x_0={WEST + 50} +datum=WGS84", 4326
    )
    grid = terrafit.fit(points, crs=4326).to_xarray(to_crs=4326)
    assert np.ptp(grid.x.values) < 0.01 and grid["count"].sum() == 2000


def test_to_crs_converts_the_height_unit_and_needs_a_grid_for_the_datum(tmp_path):
    path = write_las(tmp_path / "a.las", sample_regularly(compute_plane), crs="EPSG:26910+5703")
    assert "datum" in get_cli_error(path, "--to-crs", "EPSG:26910+7968")
    assert "degrees" in get_cli_error(path, "--to-crs", 4326, "--resolution", 1)
    assert_is_plane(grid_points(path, "--to-crs", "EPSG:26910+6360", *GRID)[0] * 1200 / 3937)


def test_like_copies_a_grid(tmp_path):
    west, north = reproject_points(np.array([[WEST - 20, SOUTH + 120]]), 32610, 4326)[0]
    grid = {
        "crs": "EPSG:4326",
        "transform": rasterio.Affine(2e-5, 0, west, 0, -1e-5, north),
        "width": 80,
        "height": 130,
    }
    rasterio.open(tmp_path / "old.tif", "w", count=1, dtype="uint8", **grid).close()
    grid_points(
        write_las(tmp_path / "a.las", sample_regularly(compute_plane)), "--like", tmp_path / "old.tif"
    )
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert {name: raster.profile[name] for name in grid} == grid
    assert_is_plane_in_any_crs(tmp_path / "a.tif")


@pytest.mark.parametrize("crs", [32610, 4326])
def test_cells_outside_clip_polygon_are_nodata(store, tmp_path, crs):
    corners = reproject_points(np.array([[0, 0], [60.2, 0], [0, 60.2], [0, 0]]) + BOUNDS[:2], 32610, crs)
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [corners.tolist()]}))
    run_cli("grid", store, "-o", tmp_path / "a.tif", "--clip", tmp_path / "a.geojson", "--nodata", -9999)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert (raster.nodata, raster.shape) == (-9999, (61, 61))
        expected = np.where(CELL_U + CELL_V < 60.2, compute_plane(CELL_U, CELL_V), -9999)[-61:, :61]
        assert_allclose(raster.read(1), expected, atol=0.01)


@pytest.mark.parametrize("level", [0, 255, -4321.5, 0.1])
def test_valid_height_equal_to_nodata_is_not_masked(tmp_path, level):
    points = sample_regularly(lambda u, _v: np.full(len(u), level))
    heights, _ = grid_points(write_npy(tmp_path / "a.npy", points), "--nodata", level)
    assert_allclose(heights, level, rtol=2e-6, atol=1e-9)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert raster.read_masks(1).all()


def test_a_bag_has_elevation_and_uncertainty_in_metres(tmp_path):
    points = sample_randomly(compute_plane, 9000, noise=0.02)
    points = points[points[:, X] < WEST + 80] * (1, 1, 1 / 0.3048)
    path = write_text(tmp_path / "a.csv", points, "x,y,depth (ft)")
    assert "--crs" in invoke_cli("run", path, "-o", tmp_path / "none.bag").stderr
    run_cli("run", path, "-o", tmp_path / "a.bag", "--crs", "EPSG:32610+5866", "--z-unit", "ft", *GRID)
    with rasterio.open(tmp_path / "a.bag") as bag:
        assert (bag.driver, bag.descriptions, bag.bounds) == ("BAG", ("elevation", "uncertainty"), BOUNDS)
        heights, deviations = bag.read(masked=True)
        horizontal, vertical = pyproj.CRS(bag.crs.to_wkt()).sub_crs_list
    assert horizontal.to_epsg() == 32610 and vertical.datum.name == "Mean Lower Low Water"
    assert heights.mask[:, 81:].all() and heights.mask[5:95, 5:75].sum() == 0
    assert np.abs(heights + compute_plane(CELL_U, CELL_V)).max() < 0.05
    assert 0.001 < np.ma.median(deviations) < 0.04


@pytest.mark.parametrize("crs", ["EPSG:32610", "EPSG:32610+4979"])
def test_bag_round_trip_preserves_heights(tmp_path, crs):
    run_cli(
        "run",
        write_npy(tmp_path / "a.npy", sample_regularly(compute_plane)),
        "-o",
        tmp_path / "a.bag",
        "--crs",
        crs,
        *GRID,
    )
    heights, printed = grid_points(tmp_path / "a.bag", "--to-crs", crs, *GRID)
    assert_is_plane(heights)
    assert "positive up" in printed


@pytest.fixture(scope="module")
def deepened_store(tmp_path_factory):
    directory, points = tmp_path_factory.mktemp("deepened"), sample_regularly(compute_plane)
    may, june = (
        write_text(directory / name, np.add(points, (0, 0, change)), "x,y,depth (m)")
        for name, change in (("may.csv", 0), ("june.csv", 2))
    )
    terrafit.fit(may, directory / "store", crs=32610).update(june)
    return directory / "store"


@pytest.mark.parametrize("name", ["a.tif", "a.nc", "a.zarr"])
def test_metadata_labels_depths_and_changes(deepened_store, tmp_path, name):
    output = tmp_path / name
    for flags, title in (([], "depth"), (["--minus", "may"], "change")):
        run_cli("grid", deepened_store, "-o", output, *GRID, *flags, "--overwrite")
        if name == "a.tif":
            with rasterio.open(output) as raster:
                assert (raster.descriptions, raster.units) == ((title,), ("metre",))
                values, metadata = raster.read(1), raster.tags(1)
            extremes = [float(metadata[f"STATISTICS_{statistic}"]) for statistic in ("MINIMUM", "MAXIMUM")]
            assert_allclose(float(metadata["STATISTICS_STDDEV"]), values.astype(float).std(), atol=1e-9)
        else:
            with xr.open_dataset(output) as dataset:
                values, metadata = dataset.elevation.values, dataset.elevation.attrs
            extremes = metadata["actual_range"]
            assert metadata["units"] == "m"
        assert metadata["long_name"].startswith(title) and metadata["positive"] == "down"
        assert list(extremes) == [values.min(), values.max()]
        assert_allclose(values.mean(), 2 if flags else 117, atol=0.01)
        if name == "a.nc" and shutil.which("gmt"):
            info = subprocess.check_output(["gmt", "grdinfo", "-Cn", name], cwd=tmp_path, text=True)
            assert_allclose(list(map(float, info.split()[4:6])), extremes)


def test_tiles_lie_on_multiples_of_their_size(store, tmp_path):
    bounds = WEST + 30, SOUTH + 30, WEST + 70, SOUTH + 90
    run_cli("grid", store, "-o", tmp_path / "a.vrt", "--tiles", 25, "--resolution", 2, "--bounds", *bounds)
    corners = [(west, south) for west in (500000, 500050) for south in (4100000, 4100050)]
    assert {tile.name for tile in tmp_path.glob("a_tiles/*")} == {f"a_{x}_{y}.tif" for x, y in corners}
    for west, south in corners:
        with rasterio.open(tmp_path / f"a_tiles/a_{west}_{south}.tif") as tile:
            assert tile.bounds == (west, south, west + 50, south + 50)
    assert sum(np.isfinite(read_heights(tile)).sum() for tile in tmp_path.glob("a_tiles/*")) == 20 * 30
    assert_allclose(read_heights(tmp_path / "a.vrt")[0, 0], compute_plane(31, 89), atol=0.01)


def test_tile_mosaic_equals_single_raster(waves_store, tmp_path):
    run_cli("grid", waves_store, "-o", tmp_path / "whole.tif")
    for size in (16, 40):
        run_cli("grid", waves_store, "-o", tmp_path / "a & b.vrt", "--tiles", size, "--overwrite")
    assert_array_equal(read_heights(tmp_path / "a & b.vrt"), read_heights(tmp_path / "whole.tif"))
    assert read_crs(tmp_path / "a & b.vrt").to_epsg() == 32610 and len(list(tmp_path.glob("*_tiles/*"))) == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--resolution", 1e-2, "--tiles", 16], "100,000"),
        (["--tiles", 10**6], "smaller size"),
        (["--bounds", 0, SOUTH, 2e7, SOUTH + 1], "too many"),
    ],
)
def test_oversized_grid_or_tiling_is_rejected(store, tmp_path, flags, message):
    assert message in invoke_cli("grid", store, "-o", tmp_path / "a.tif", *flags).stderr
    assert not any(tmp_path.iterdir())


def test_the_backend_computes_only_the_window(waves_store, monkeypatch):
    evaluated_counts, evaluate = [], Model.evaluate
    monkeypatch.setattr(
        Model, "evaluate", lambda model, x, y: evaluated_counts.append(len(x)) or evaluate(model, x, y)
    )
    grid = xr.open_dataset(waves_store, engine=TerrafitBackend, resolution=0.05, max_gap=np.inf)
    assert (grid.elevation.shape, grid.elevation.rio.crs.to_epsg(), evaluated_counts) == (
        (1990, 1990),
        32610,
        [],
    )
    for window in (grid.elevation[1020:1030, 5:9], grid.elevation[[1500, 3], 7], grid.elevation[9:4:-2, :1]):
        x, y = xr.broadcast(window.x, window.y)
        assert_allclose(window, compute_waves(x - WEST, y - SOUTH).transpose(*window.dims), atol=0.02)
    assert sum(evaluated_counts) < 60


def test_html_repr_escapes_survey_names(tmp_path):
    html = terrafit.fit(write_npy(tmp_path / "<i>.npy", sample_randomly(compute_plane, 99)))._repr_html_()
    assert "<td>&lt;i&gt;</td>" in html and "99 points in 1 survey" in html and "<i>" not in html
