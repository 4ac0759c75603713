"""Coordinate systems, height units, signs and datums."""

import laspy
import numpy as np
import pyproj
import pytest
import rasterio
from numpy.testing import assert_allclose

import terrafit
from pipeline.spatial.columns import X
from tests.pipeline.crs.support import get_epsg_codes, make_geokey_vlr
from tests.pipeline.support import (
    GRID,
    PROBE,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    get_cli_error,
    grid_points,
    read_crs,
    reproject_points,
    run_cli,
    sample_randomly,
    sample_regularly,
    write_las,
    write_npy,
    write_text,
)

US_FOOT = 1200 / 3937
CENTRE_XY = np.array([[WEST + 50.5, SOUTH + 50.5]])
LEFT, RIGHT = (
    sample_regularly(compute_plane)[(sample_regularly(compute_plane)[:, X] > WEST + 50) == side]
    for side in (False, True)
)


def interpolate_raster(path, xy, crs):
    """Interpolate the raster at `path` at the position `xy`, which is in `crs`."""
    from scipy.ndimage import map_coordinates

    with rasterio.open(path) as raster:
        column, row = ~raster.transform @ tuple(reproject_points(xy, crs, read_crs(path))[0])
        return map_coordinates(raster.read(1), [[row - 0.5], [column - 0.5]], order=1)[0]


@pytest.mark.parametrize(
    ("keys", "expected", "warning"),
    [
        ({3072: 26910, 4096: 5703}, [26910, 5703], None),
        ({3072: 26910, 4096: 5103}, [26910, 5703], None),
        ({3072: 26910, 4096: 5703, 4099: 9003}, [26910, 6360], None),
        ({2048: 4326, 3072: 32610}, [32610], None),
        ({3072: 32610, 4096: 1234}, [32610], "code 1234, is not valid"),
    ],
)
def test_crs_is_read_from_geokeys(tmp_path, keys, expected, warning):
    _, cli_output = grid_points(
        write_las(tmp_path / "a.las", LEFT, point_format=1, crs=None, vlrs=[make_geokey_vlr(keys)])
    )
    assert get_epsg_codes(read_crs(tmp_path / "a.tif")) == expected
    assert warning in cli_output if warning else "Warning" not in cli_output


@pytest.mark.parametrize("keys", [{}, {3072: 32611}])
def test_wkt_overrides_geokeys_and_crs_setting_overrides_both(tmp_path, keys):
    wkt = laspy.VLR("LASF_Projection", 2112, record_data=pyproj.CRS(32610).to_wkt("WKT1_GDAL").encode())
    path = write_las(tmp_path / "a.las", LEFT, crs=None, vlrs=[make_geokey_vlr(keys), wkt])
    for flags, code in (([], 32610), (["--crs", "EPSG:32612", "--overwrite"], 32612)):
        grid_points(path, *flags)
        assert get_epsg_codes(read_crs(tmp_path / "a.tif")) == [code]


def test_heights_in_feet_stay_in_feet(tmp_path):
    heights, _ = grid_points(
        write_las(
            tmp_path / "a.las", sample_regularly(compute_plane) / (1, 1, US_FOOT), crs="EPSG:26910+6360"
        ),
        *GRID,
    )
    assert_allclose(heights[PROBE], 377.79, atol=0.03)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert raster.units == ("US survey foot",)


@pytest.mark.parametrize("form", ["array", "named", "0 to 360"])
def test_longitude_and_latitude_are_gridded_in_metres(tmp_path, form):
    points = reproject_points(sample_regularly(compute_plane), 32610, 4326) + np.array(
        [360 * (form == "0 to 360"), 0, 0]
    )
    if form == "array":
        heights, _ = grid_points(write_npy(tmp_path / "a.npy", points), "--crs", 4326, "--resolution", 1)
    else:
        heights, cli_output = grid_points(
            write_text(tmp_path / "a.csv", points, "longitude,latitude,z"), "--resolution", 1
        )
        assert "assumed to be in EPSG:4326" in cli_output
    assert heights.shape == (100, 100)
    assert_allclose(interpolate_raster(tmp_path / "a.tif", CENTRE_XY, 32610), 115.15, atol=0.01)


def test_surface_is_continuous_across_antimeridian(tmp_path):
    source_crs = f"+proj=tmerc +lon_0=180 +lat_0=52 +x_0={WEST + 50} +y_0={SOUTH + 50} +datum=WGS84"
    points = reproject_points(sample_regularly(compute_plane), source_crs, 4326)
    assert points[:, X].min() < 0 < points[:, X].max()
    heights, _ = grid_points(write_npy(tmp_path / "a.npy", points), "--crs", 4326, "--resolution", 1)
    assert_allclose(heights.shape, 100, atol=6)
    assert_allclose(interpolate_raster(tmp_path / "a.tif", CENTRE_XY, source_crs), 115.15, atol=0.01)


def test_projected_coordinates_labelled_lon_lat_are_rejected(tmp_path):
    assert "out of their range" in get_cli_error(write_text(tmp_path / "a.csv", LEFT, "lon,lat,z"))


@pytest.mark.parametrize(
    ("header", "crs", "scale"),
    [("lon,lat,z", 4326, 1), ("x,y,Elev (ft)", 32610, 1 / 0.3048), ("x,y,depth", 32610, -1)],
)
def test_a_second_input_is_converted_to_the_first(tmp_path, header, crs, scale):
    second = write_text(tmp_path / "b.csv", reproject_points(RIGHT, 32610, crs) * (1, 1, scale), header)
    assert_is_plane(grid_points(write_las(tmp_path / "a.las", LEFT), second, *GRID)[0])


def test_a_later_survey_is_converted_to_the_store(tmp_path):
    store = tmp_path / "store"
    run_cli("ingest", store, write_las(tmp_path / "a.las", LEFT, crs="EPSG:26910+5703"))
    update_path = write_npy(tmp_path / "b.npy", reproject_points(RIGHT, 26910, 2227) / (1, 1, US_FOOT))
    run_cli("ingest", store, update_path, "--crs", "EPSG:2227+6360")
    run_cli("fit", store)
    assert_is_plane(terrafit.open(store).to_xarray(1).elevation)


def test_another_vertical_datum_needs_an_offset(tmp_path):
    first = write_las(tmp_path / "a.las", LEFT, crs="EPSG:26910+5703")
    second = write_las(tmp_path / "b.las", RIGHT - (0, 0, 0.8), crs="EPSG:26910+7968")
    message = get_cli_error(first, second)
    assert all(part in message for part in ("b.las", "1929", "1988", "--z-offset"))
    assert_is_plane(grid_points(first, second, "--z-offset", 0.8, *GRID)[0])


def test_z_unit_overrides_header(tmp_path):
    grid_points(write_las(tmp_path / "a.las", LEFT, crs="EPSG:26910+5703"), "--z-unit", "feet")
    assert get_epsg_codes(read_crs(tmp_path / "a.tif")) == [26910, 8228]


def test_predict_accepts_lon_lat(tmp_path):
    terrafit.fit(sample_randomly(compute_plane, 300), tmp_path / "store", crs=32610)
    query_path = write_text(tmp_path / "at.csv", reproject_points(CENTRE_XY, 32610, 4326), "lon,lat")
    run_cli("predict", tmp_path / "store", query_path, "-o", tmp_path / "out.csv")
    assert_allclose(
        np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1), [-122.99943, 37.04668, 115.15], atol=1e-3
    )
