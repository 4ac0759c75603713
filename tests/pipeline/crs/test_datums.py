"""Horizontal and vertical datum transformations, with synthetic grids."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.crs.conversion import Conversion, compute_median_xy
from pipeline.crs.projections import compute_ground_scale
from pipeline.crs.systems import ELLIPSOID, complete_reference
from pipeline.formats.separation import SeparationGrid
from pipeline.spatial.columns import XY, X, Z
from pipeline.store.reference import Reference
from terrafit import TerrafitError
from tests.pipeline.crs.support import get_epsg_codes, make_geokey_vlr
from tests.pipeline.support import (
    CELL_U,
    CELL_V,
    GRID,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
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

POINTS = sample_regularly(compute_plane)
LEFT, RIGHT = (POINTS[(POINTS[:, X] > WEST + 50) == side] for side in (False, True))
CELL_XY = np.column_stack([WEST + CELL_U.ravel(), SOUTH + CELL_V.ravel()])
EGM96, ELLIPSOIDAL_CRS = "EPSG:32610+5773", "EPSG:32610+4979"


def write_grid(path, values, transform, crs, **profile):
    rows, columns = values.shape
    with rasterio.open(
        path, "w", "GTiff", columns, rows, 1, crs=crs, transform=transform, dtype="float32", **profile
    ) as grid:
        grid.write(values.astype(np.float32), 1)
    return path


def compute_undulation(longitude, latitude):
    """Return a geoid height with an exaggerated gradient, so that position errors are detectable."""
    return -32 + 200 * (longitude + 123) - 100 * (latitude - 37)


def compute_geoid_heights(points):
    return compute_undulation(*reproject_points(points[:, XY], 32610, 4326).T)


def to_ellipsoidal(points):
    """Convert `points` from UTM with geoid heights to EPSG:4979, as GNSS measures them."""
    return reproject_points(points, 32610, 4326) + compute_geoid_heights(points)[:, None] * (0, 0, 1)


@pytest.fixture(scope="module")
def grid_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grids")
    values = compute_undulation(*np.meshgrid(np.linspace(-123.1, -122.9, 21), np.linspace(37.1, 36.9, 21)))
    for name in ("us_nga_egm96_15.tif", "custom geoid.tif", "custom.tif"):
        write_grid(directory / name, values, rasterio.Affine(0.01, 0, -123.105, 0, -0.01, 37.105), 4326)
    return directory


@pytest.fixture(autouse=True)
def isolate_proj_grids(grid_directory, monkeypatch):
    monkeypatch.setenv("PROJ_DATA", str(grid_directory))
    monkeypatch.setattr("pipeline.crs.operations.DEFAULT_GRID_DIRECTORIES", ())


@pytest.fixture
def store(tmp_path):
    terrafit.fit(POINTS, tmp_path / "store", crs=EGM96, resolution=1)
    return tmp_path / "store"


def read_tags(path):
    with rasterio.open(path) as raster:
        return raster.tags()


def read_table(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([float(row[name] or "nan") for row in rows]) for name in rows[0]}


def test_ballpark_transformation_is_never_used(tmp_path):
    path = write_npy(tmp_path / "a.npy", np.add(POINTS, (0, 1_250_000, 0)))
    grid_points(path, "--crs", 20255, "--to-crs", 7855, "--transform-accuracy", 5)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert_allclose(raster.bounds[:2], (500_112, 5_350_183), rtol=0, atol=5)
    assert "PROJ knows no change of datum" in get_cli_error(
        write_npy(tmp_path / "b.npy", POINTS), "--crs", "+proj=utm +zone=10 +ellps=intl", "--to-crs", 32610
    )


def test_unnamed_datum_on_same_ellipsoid_is_assumed_equal(tmp_path):
    flags = "--crs", "+proj=utm +zone=10 +ellps=GRS80", "--to-crs", 26910
    heights, cli_output = grid_points(write_npy(tmp_path / "a.npy", POINTS), *flags, *GRID)
    assert_is_plane(heights)
    assert "names no datum" in cli_output


def test_inaccurate_transformation_is_rejected_if_a_better_grid_exists(tmp_path):
    path, flags = write_npy(tmp_path / "a.npy", POINTS), ("--crs", 26710, "--to-crs", 26910)
    message = get_cli_error(path, *flags, "--resolution", 1)
    parts = "us_noaa_", pyproj.datadir.get_user_data_dir(), "--transform-accuracy 11"
    assert all(part in message for part in parts)
    assert "is 5" in get_cli_error(path, *flags, "--resolution", 20, "--transform-accuracy", 5)
    assert "good to only 11 m" in grid_points(path, *flags, "--resolution", 20)[1]
    assert "Warning" not in grid_points(path, *flags, "--transform-accuracy", 11, "--overwrite")[1]
    (transformation,) = json.loads(read_tags(tmp_path / "a.tif")["transformations"])
    assert transformation["accuracy"] == 11 and "NAD27" in transformation["name"]


def test_update_accuracy_limit_depends_on_store_resolution(tmp_path):
    update = write_npy(tmp_path / "b.npy", reproject_points(RIGHT, 26910, 26710))
    for resolution, exit_code in ((1, 1), (20, 0)):
        terrafit.fit(LEFT, tmp_path / f"{resolution}", crs=26910, resolution=resolution)
        result = invoke_cli("update", tmp_path / f"{resolution}", update, "--crs", 26710)
        assert result.exit_code == exit_code and "good to only 11 m" in result.stderr


def test_the_error_of_wgs84_gives_only_a_notice(tmp_path):
    second = write_las(tmp_path / "b.las", RIGHT, crs="EPSG:26910")
    heights, cli_output = grid_points(write_las(tmp_path / "a.las", LEFT), second, *GRID)
    assert_is_plane(heights)
    assert "good to only 4 m" in cli_output


def test_ellipsoidal_heights_are_converted_to_geoid_on_output(tmp_path):
    path, before = write_npy(tmp_path / "a.npy", to_ellipsoidal(POINTS)), pyproj.datadir.get_data_dir()
    layers = "--layers", "elevation,highest"
    heights, cli_output = grid_points(path, "--crs", "EPSG:4979", "--to-crs", EGM96, *GRID, *layers)
    assert_allclose(heights, compute_plane(CELL_U, CELL_V), rtol=0, atol=0.001)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert np.nanmax(np.abs(raster.read(2) - heights)) < 0.1
    assert get_epsg_codes(read_crs(tmp_path / "a.tif")) == [32610, 5773] and "Warning" not in cli_output
    assert pyproj.datadir.get_data_dir() == before


def test_update_and_check_points_are_converted_to_store_datum(store, tmp_path):
    update = write_npy(tmp_path / "b.npy", to_ellipsoidal(sample_randomly(compute_plane, 500)))
    run_cli("update", store, update, "--crs", 4979)
    run_cli("grid", store, "-o", tmp_path / "a.tif", *GRID)
    assert_allclose(read_heights(tmp_path / "a.tif"), compute_plane(CELL_U, CELL_V), rtol=0, atol=0.001)
    (adjustment,) = json.loads(read_tags(tmp_path / "a.tif")["sources"])[1]["adjustments"]
    assert "EGM96" in adjustment["transformation"]["name"] and adjustment["transformation"]["accuracy"] == 1
    check_path = write_npy(tmp_path / "c.npy", to_ellipsoidal(sample_randomly(compute_plane, 40, seed=3)))
    assert (
        json.loads(invoke_cli("validate", store, check_path, "--crs", 4979, "--json").stdout)["rmse"] < 0.001
    )
    # A change has no datum, so the geoid must not be added to it.
    run_cli("grid", store, "-o", tmp_path / "change.tif", "--minus", "array", "--to-crs", ELLIPSOIDAL_CRS)
    assert np.nanmax(np.abs(read_heights(tmp_path / "change.tif"))) < 0.01


def test_a_datum_shift_with_heights_matches_proj_high_on_a_slope():
    stored, requested = "+proj=utm +zone=10 +ellps=intl +towgs84=-87,-98,-121", ELLIPSOIDAL_CRS
    stored = pyproj.CRS(stored).to_3d().to_wkt()
    grid = terrafit.fit(POINTS * (1, 1, 20), crs=stored).to_xarray(10, to_crs=requested, layers=["elevation"])
    cells = grid.elevation.stack(cell=("x", "y")).dropna("cell")
    transformer = pyproj.Transformer.from_crs(requested, stored)
    stored_points = np.column_stack(transformer.transform(cells.x.values, cells.y.values, cells.values))
    assert_allclose(stored_points[:, Z], 20 * compute_plane(*to_local_xy(stored_points)), rtol=0, atol=0.001)


def test_predict_returns_heights_in_query_crs(store, tmp_path):
    ellipsoidal_points = to_ellipsoidal(points := sample_randomly(compute_plane, 20))
    path = write_text(tmp_path / "at.csv", ellipsoidal_points[:, XY], "lon,lat")
    for crs, expected in ((4979, ellipsoidal_points), (4326, points)):
        run_cli("predict", store, path, "-o", tmp_path / "out.csv", "--crs", crs, "--overwrite")
        assert_allclose(read_table(tmp_path / "out.csv")["z"], expected[:, Z], rtol=0, atol=0.001)


@pytest.mark.parametrize("name", ["custom.tif", "custom geoid.tif"])
def test_custom_geoid_grid_is_applied(tmp_path, grid_directory, name):
    crs = f'+proj=utm +zone=10 +datum=WGS84 +geoidgrids="{grid_directory / name}" +vunits=ft'
    heights, _ = grid_points(
        write_npy(tmp_path / "a.npy", to_ellipsoidal(POINTS)), "--crs", 4979, "--to-crs", crs, *GRID
    )
    assert_is_plane(heights * 0.3048)


def test_grid_in_default_directory_is_found(grid_directory, monkeypatch):
    convert = Conversion.from_references(
        *(complete_reference(Reference(crs=crs)) for crs in (ELLIPSOIDAL_CRS, EGM96))
    )
    monkeypatch.delenv("PROJ_DATA")
    monkeypatch.setattr(
        "pipeline.crs.operations.DEFAULT_GRID_DIRECTORIES", ("/no/such/directory", str(grid_directory))
    )
    assert_allclose(convert(LEFT)[:, Z], LEFT[:, Z] - compute_geoid_heights(LEFT), rtol=0, atol=0.001)


def test_a_missing_grid_and_a_point_beyond_a_grid_are_refused(store, tmp_path):
    message = get_cli_error(
        write_npy(tmp_path / "a.npy", POINTS), "--crs", "EPSG:6339+6319", "--to-crs", "EPSG:6339+5703"
    )
    assert all(part in message for part in ("us_noaa_g2018u0.tif", "cdn.proj.org", "PROJ_NETWORK=ON"))
    outside_path = write_npy(tmp_path / "b.npy", np.vstack([POINTS, [WEST + 30_000, SOUTH, 0]]))
    result = invoke_cli("update", store, outside_path, "--crs", ELLIPSOIDAL_CRS)
    assert result.exit_code == 1 and "(530000, 4100000) is outside the grid" in result.stderr


def test_interpolated_heights_match_proj_in_any_order_and_thread(tmp_path):
    rng = np.random.default_rng(0)
    # The grid is rough in the west and smooth in the east, so that both code paths run.
    values = rng.normal(0, 1, (60, 60)) * (np.arange(60) < 30)
    grid = write_grid(
        tmp_path / "rough.tif", values, rasterio.Affine(1e-3, 0, -123.02, 0, -1e-3, 37.08), 4326
    )
    target = f"+proj=utm +zone=10 +datum=WGS84 +geoidgrids={grid} +vunits=m"
    points = sample_randomly(compute_plane, 20_000, side=2000)
    convert = Conversion.from_references(
        *(complete_reference(Reference(crs=crs)) for crs in (ELLIPSOIDAL_CRS, target))
    )
    convert = convert.select_operation(lambda: compute_median_xy(points))
    expected = np.column_stack(pyproj.Transformer.from_crs(ELLIPSOIDAL_CRS, target).transform(*points.T))
    assert_allclose(unchunked := convert(points), expected, rtol=0, atol=0.001)
    order = rng.permutation(len(points))
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(
            np.concatenate(list(pool.map(convert, np.array_split(points[order], 7)))), unchunked[order]
        )


@pytest.mark.parametrize("crs", [32610, 4326])
def test_a_separation_grid_is_applied_at_each_point(tmp_path, crs):
    corner = (WEST - 10, SOUTH + 110) if crs == 32610 else (236.9995, 37.0475)
    size = 10 if crs == 32610 else 2e-4
    transform = rasterio.Affine(size, 0, corner[0], 0, -size, corner[1])
    centres = np.column_stack(transform @ tuple(np.indices((12, 12))[::-1].reshape(2, -1) + 0.5))
    u, v = to_local_xy(reproject_points(centres, crs, 32610))
    grid = write_grid(tmp_path / "sep.tif", (3 + 0.01 * u - 0.02 * v).reshape(12, 12), transform, crs)
    path = write_text(tmp_path / "a.csv", POINTS * (1, 1, -1), "x,y,depth")
    flags = "--crs", 32610, "--z-offset", grid, "--store", tmp_path / "store", *GRID
    assert_is_plane(-grid_points(path, *flags)[0], 3 + 0.01 * CELL_U - 0.02 * CELL_V)
    (adjustment,) = json.loads(read_tags(tmp_path / "a.tif")["sources"])[0]["adjustments"]
    assert adjustment["z_offset_grid"]["path"] == str(grid) and adjustment["z_offset_grid"]["sha256"]
    write_grid(grid, np.ones((12, 12)), transform, crs)
    assert_is_plane(-grid_points(path, *flags, "--overwrite")[0], 1)
    outside_path = write_npy(tmp_path / "b.npy", np.add(POINTS, (200, 0, 0)))
    assert "off the --z-offset grid" in get_cli_error(outside_path, *flags[:4])
    assert "neither a number nor a raster" in get_cli_error(outside_path, "--z-offset", tmp_path / "none.tif")


def test_error_names_disjoint_separation_grid(tmp_path):
    grid = write_grid(tmp_path / "sep.tif", np.ones((4, 4)), rasterio.Affine(9, 0, 4e5, 0, -9, 3e5), 27700)
    message = get_cli_error(write_npy(tmp_path / "a.npy", POINTS), "--crs", 32610, "--z-offset", grid)
    assert f"--z-offset grid {grid}" in message


def test_raster_heights_in_centimetres_are_converted(tmp_path):
    cells = rasterio.Affine(10, 0, WEST - 10, 0, -10, SOUTH + 110)
    grid = write_grid(tmp_path / "cm.tiff", np.full((12, 12), 250), cells, 32610)
    with rasterio.open(grid, "r+") as raster:
        raster.units = ["cm"]
    assert_allclose(grid_points(grid, *GRID)[0], 2.5, atol=1e-3)
    assert_allclose(grid_points(grid, *GRID, "--z-unit", "m", "--overwrite")[0], 250, atol=1e-3)
    points = write_npy(tmp_path / "a.npy", POINTS)
    assert_is_plane(grid_points(points, "--crs", 32610, "--z-offset", grid, *GRID)[0], 2.5)


def test_large_separation_grid_is_read_in_windows(tmp_path, monkeypatch):
    values = np.random.default_rng(0).random((100, 100))
    values[:10, :10] = -9
    path = write_grid(
        tmp_path / "a.tif", values, rasterio.Affine(1, 0, WEST, 0, -1, SOUTH + 100), None, nodata=-9
    )
    grid, points = SeparationGrid.open(path), sample_randomly(compute_plane, 500, side=90)
    unchunked = grid.compute_offsets(points, None)
    monkeypatch.setattr("pipeline.formats.rasters.MAX_WINDOW_CELLS", 900)
    assert_allclose(grid.compute_offsets(points, None), unchunked, rtol=0, atol=1e-9)
    with pytest.raises(TerrafitError, match="empty cells"):
        grid.compute_offsets(np.array([[WEST + 5, SOUTH + 95, 0]]), None)


@pytest.mark.parametrize(
    ("keys", "datum"),
    [
        ({3072: 25832, 4096: 5799}, "Dansk Vertikal Reference 1990 ensemble"),
        ({3072: 32610, 4096: 4979}, ELLIPSOID),
        ({3072: 25832, 4096: 32767, 4098: 5109}, "Normaal Amsterdams Peil"),
    ],
)
def test_a_vertical_datum_in_geokeys_is_kept(tmp_path, keys, datum):
    path = write_las(tmp_path / "a.las", LEFT, point_format=1, crs=None, vlrs=[make_geokey_vlr(keys)])
    grid_points(path)
    assert complete_reference(Reference(crs=read_crs(tmp_path / "a.tif").to_wkt())).datum == datum
    other = make_geokey_vlr({3072: keys[3072], 4096: 5703 if datum == ELLIPSOID else 4937})
    assert "datum" in get_cli_error(
        write_las(tmp_path / "b.las", RIGHT, point_format=1, crs=None, vlrs=[other]), path
    )


@pytest.mark.parametrize("unit", ["m", "ft"])
def test_ellipsoidal_heights_survive_a_geotiff(tmp_path, unit):
    scale = 0.3048 if unit == "ft" else 1
    grid_points(
        write_npy(tmp_path / "a.npy", POINTS / (1, 1, scale)),
        "--crs",
        ELLIPSOIDAL_CRS,
        "--z-unit",
        unit,
        *GRID,
    )
    run_cli("run", tmp_path / "a.tif", "-o", tmp_path / "b.tif", "--to-crs", EGM96, *GRID)
    assert_is_plane(read_heights(tmp_path / "b.tif"), -compute_geoid_heights(CELL_XY).reshape(100, 100))
    with rasterio.Env(GDAL_PAM_ENABLED=False):
        assert read_crs(tmp_path / "a.tif").to_2d().to_epsg() == 32610


@pytest.mark.parametrize("epoch", [None, 2024.5])
def test_heights_on_another_ellipsoid_are_converted(tmp_path, epoch):
    transformer = pyproj.Transformer.from_crs(pyproj.CRS(6339).to_3d(), 7912, always_xy=True)
    update = np.column_stack(transformer.transform(*RIGHT.T, np.full(len(RIGHT), epoch or 2010))[:3])
    assert np.abs(update[:, Z] - RIGHT[:, Z]).min() > 0.5
    run_cli("ingest", tmp_path / "store", write_npy(tmp_path / "a.npy", LEFT), "--crs", "EPSG:6339+6319")
    crs = f"EPSG:7912@{epoch}" if epoch else "EPSG:7912"
    cli_output = run_cli("ingest", tmp_path / "store", write_npy(tmp_path / "b.npy", update), "--crs", crs)
    assert ("epoch" in cli_output) == (epoch is None)
    run_cli("fit", tmp_path / "store")
    heights = terrafit.open(tmp_path / "store").predict(*RIGHT[:, XY].T)
    assert_allclose(heights, RIGHT[:, Z], rtol=0, atol=0.001)


@pytest.mark.parametrize(
    "datum",
    ['"NAVD88",2005,AUTHORITY["EPSG","5103"]', '"NAVD 88",2005', '"North_American_Vertical_Datum_1988",2005'],
)
def test_datum_aliases_are_equivalent(tmp_path, datum):
    heights = f'VERT_CS["Geoid12B",VERT_DATUM[{datum}],UNIT["metre",1],AXIS["Up",UP]]'
    wkt = f'COMPD_CS["a",{pyproj.CRS(26910).to_wkt("WKT1_GDAL")},{heights}]'
    first = write_las(
        tmp_path / "a.las", LEFT, crs=None, vlrs=[laspy.VLR("LASF_Projection", 2112, "", wkt.encode())]
    )
    assert_is_plane(grid_points(first, write_las(tmp_path / "b.las", RIGHT, crs="EPSG:26910+5703"), *GRID)[0])
    assert get_epsg_codes(read_crs(tmp_path / "a.tif")) == [26910, 5703]


@pytest.mark.parametrize("crs", [32632, 3857, 6933, "+proj=sinu +lon_0=-40 +datum=WGS84"])
def test_slopes_and_areas_use_ground_distances(crs):
    local_crs = f"+proj=tmerc +lon_0=9 +lat_0=60 +x_0={WEST} +y_0={SOUTH} +datum=WGS84"
    points = reproject_points(POINTS, local_crs, crs)
    grid = terrafit.fit(points, crs=crs).to_xarray(5, layers=["slope"])
    assert_allclose(np.nanmedian(grid.slope.values), np.degrees(np.arctan(np.hypot(0.2, 0.1))), rtol=1e-3)
    corner, east, north = reproject_points(np.add([[0, 0], [1, 0], [0, 1]], (WEST, SOUTH)), local_crs, crs)
    scale = compute_ground_scale(pyproj.CRS(crs).to_wkt(), *corner)
    assert_allclose(scale.compute_length(*(east - corner)), 1, rtol=1e-4)
    assert_allclose(scale.area * np.linalg.det([east - corner, north - corner]), 1, rtol=1e-4)


def test_the_wkt_bit_decides_between_geokeys_and_wkt(tmp_path):
    stale = laspy.VLR("LASF_Projection", 2112, "", pyproj.CRS(32610).to_wkt("WKT1_GDAL").encode())
    path = write_las(
        tmp_path / "a.las", LEFT, point_format=1, crs=None, vlrs=[make_geokey_vlr({3072: 32611}), stale]
    )
    assert "GeoKeys were used" in grid_points(path)[1]
    assert get_epsg_codes(read_crs(tmp_path / "a.tif")) == [32611]


def test_wkt2_and_its_epoch_are_read(tmp_path):
    wkt = f"COORDINATEMETADATA[{pyproj.CRS(32611).to_wkt()},EPOCH[2021.5]]"
    grid_points(
        write_las(
            tmp_path / "a.las", LEFT, crs=None, vlrs=[laspy.VLR("LASF_Projection", 4224, "", wkt.encode())]
        )
    )
    assert get_epsg_codes(read_crs(tmp_path / "a.tif")) == [32611]
    assert read_tags(tmp_path / "a.tif")["coordinate_epoch"] == "2021.5"


@pytest.mark.parametrize(
    "crs", ["+proj=eqearth +lon_0=10 +datum=WGS84", "+proj=longlat +ellps=intl +towgs84=-87,-98,-121"]
)
def test_gdal_reads_an_unusual_system_back(tmp_path, crs):
    grid_points(write_npy(tmp_path / "a.npy", reproject_points(POINTS, 32610, crs)), "--crs", crs)
    with rasterio.open(tmp_path / "a.tif") as raster:
        rows, columns = np.nonzero(np.isfinite(heights := raster.read(1)))
        centres = reproject_points(
            np.column_stack(raster.xy(rows, columns)), read_crs(tmp_path / "a.tif"), 32610
        )
    assert_allclose(heights[rows, columns], compute_plane(*to_local_xy(centres)), atol=0.01)
    grid_points(write_npy(tmp_path / "a.npy", POINTS), "--crs", 32610, "--overwrite")
    assert read_crs(tmp_path / "a.tif").to_epsg() == 32610


def write_geographic_grid(path, names, longitude_offset):
    """Write a grid as GMT does, where only the axes' units indicate degrees. Return its heights."""
    axes = np.arange(-122.9999, -122.999, 2e-5) + longitude_offset, np.arange(37.0463, 37.047, 2e-5)
    xy = reproject_points(np.column_stack([axis.ravel() for axis in np.meshgrid(*axes)]), 4326, 32610)
    heights = compute_plane(*to_local_xy(xy)).reshape(len(axes[1]), -1)
    units = {"units": "degrees_east"}, {"units": "degrees_north"}
    coordinates = {name: (name, axis, unit) for name, axis, unit in zip(names, axes, units, strict=True)}
    xr.Dataset({"z": (names[::-1], heights)}, coordinates).to_netcdf(path)
    return heights[::-1]


@pytest.mark.parametrize(("names", "longitude_offset"), [(("x", "y"), 0), (("lon", "lat"), 360)])
def test_like_setting_accepts_geographic_grid(store, tmp_path, names, longitude_offset):
    expected = write_geographic_grid(tmp_path / "gmt.grd", names, longitude_offset)
    run_cli("grid", store, "-o", tmp_path / "a.tif", "--like", tmp_path / "gmt.grd")
    assert_allclose(read_heights(tmp_path / "a.tif"), expected, atol=0.01)


def test_clip_applies_to_longitudes_from_0_to_360(tmp_path):
    expected = write_geographic_grid(tmp_path / "a.nc", ("lon", "lat"), 360)
    ring = [[-124, 37], [-122.99951, 37], [-122.99951, 38], [-124, 38], [-124, 37]]
    (tmp_path / "a.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    heights, _ = grid_points(tmp_path / "a.nc", "--clip", tmp_path / "a.geojson")
    assert_allclose(heights, np.where(np.arange(expected.shape[1]) < 20, expected, np.nan), atol=0.01)


def test_blunders_are_reported_in_input_coordinates(tmp_path):
    points = reproject_points(sample_randomly(compute_plane, 5000, noise=0.02), 32610, 4326) + np.array(
        [360, 0, 0]
    )
    points[7, Z] += 30
    terrafit.fit(points, tmp_path / "store", crs=4326)
    run_cli("blunders", tmp_path / "store", "-o", tmp_path / "out.csv")
    table = read_table(tmp_path / "out.csv")
    actual = np.column_stack([table["longitude"], table["latitude"]])
    assert_allclose(actual, points[7:8, XY], rtol=0, atol=1e-8)
