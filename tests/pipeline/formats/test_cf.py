"""NetCDF files are read according to the CF conventions."""

import numpy as np
import pyproj
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from pipeline.crs.systems import ELLIPSOID
from pipeline.formats.inputs import open_file
from pipeline.settings import Settings
from pipeline.spatial.columns import Z
from tests.pipeline.support import (
    SOUTH,
    WEST,
    compute_plane,
    grid_points,
    read_crs,
    read_points,
    reproject_points,
)

U = np.arange(20) * 5 + 2.5
HEIGHTS = compute_plane(*np.meshgrid(U, U))
CELL_XY = np.column_stack([axis.ravel() for axis in np.meshgrid(WEST + U, SOUTH + U)])
POINTS = np.column_stack([CELL_XY, HEIGHTS.ravel()])


def make_dataset(values=HEIGHTS, unit="m", mapping=None, **attributes):
    """Return a dataset with uninformative variable names, projected axes and 2-D longitudes and latitudes."""
    metres_per_unit = {"m": 1, "km": 1000}[unit]
    degrees = reproject_points(CELL_XY, 32610, 4326).T.reshape(2, 20, 20)
    return xr.Dataset(
        {
            "b": (
                ("j", "i"),
                values,
                {"grid_mapping": "p", "standard_name": "surface_altitude"} | attributes,
            ),
            "quality": (("j", "i"), np.ones((20, 20))),
            "p": ((), 0, pyproj.CRS(32610).to_cf() if mapping is None else mapping),
        },
        {
            "i": (
                "i",
                (WEST + U) / metres_per_unit,
                {"standard_name": "projection_x_coordinate", "units": unit},
            ),
            "j": (
                "j",
                (SOUTH + U) / metres_per_unit,
                {"standard_name": "projection_y_coordinate", "units": unit},
            ),
            "lon": (("j", "i"), degrees[0], {"units": "degrees_east"}),
            "lat": (("j", "i"), degrees[1], {"units": "degrees_north"}),
        },
    )


def write_netcdf(cf_dataset, directory, **encoding):
    cf_dataset.to_netcdf(directory / "a.nc", encoding={"b": encoding})
    return directory / "a.nc"


@pytest.mark.parametrize("has_wkt", [True, False])
def test_projected_axes_in_kilometres_take_precedence_over_lon_lat(tmp_path, has_wkt):
    mapping = pyproj.CRS(32610).to_cf() | {"false_easting": 500.0}
    if not has_wkt:
        del mapping["crs_wkt"]
    heights, _ = grid_points(write_netcdf(make_dataset(unit="km", mapping=mapping), tmp_path))
    assert_allclose(heights, HEIGHTS[::-1], atol=0.01)
    assert_allclose(
        reproject_points(CELL_XY, read_crs(tmp_path / "a.tif"), 32610), CELL_XY, rtol=0, atol=0.001
    )


@pytest.mark.parametrize("mapping", [{}, {"grid_mapping_name": "rotated_latitude_longitude"}])
def test_lon_lat_locate_cells_without_projection(tmp_path, mapping):
    with pytest.warns(match="EPSG:4326"):
        points = read_points(write_netcdf(make_dataset(mapping=mapping), tmp_path))
    assert_allclose(reproject_points(points, 4326, 32610), POINTS, rtol=0, atol=0.001)


@pytest.mark.parametrize(
    ("attributes", "encoding"),
    [
        ({"valid_range": [0.0, 120.1]}, {}),
        ({"valid_max": 120.1}, {}),
        (
            {"valid_range": np.int16([0, 2010])},
            {"dtype": "int16", "scale_factor": 0.01, "add_offset": 100, "_FillValue": -1},
        ),
    ],
)
def test_values_outside_the_valid_range_are_empty(tmp_path, attributes, encoding):
    points = read_points(write_netcdf(make_dataset(**attributes), tmp_path, **encoding))
    assert_allclose(points, POINTS[POINTS[:, Z] <= 120.1], rtol=0, atol=0.006)


@pytest.mark.parametrize(
    ("unit", "metres_per_unit"), [("cm", 0.01), ("millimetres", 0.001), ("km", 1000), ("fathoms", 1.8288)]
)
def test_other_height_units_become_metres(tmp_path, unit, metres_per_unit):
    path = write_netcdf(make_dataset(HEIGHTS / metres_per_unit, units=unit), tmp_path)
    assert_allclose(read_points(path), POINTS, rtol=0, atol=1e-6)
    assert open_file(path, Settings()).reference.z_unit == "m"
    assert_allclose(read_points(path, z_unit="ft")[:, Z], POINTS[:, Z] / metres_per_unit)


@pytest.mark.parametrize(
    ("name", "positive", "datum"),
    [
        ("sea_floor_depth_below_mean_sea_level", "down", "Mean Sea Level"),
        ("sea_floor_depth_below_sea_surface", "down", None),
        ("height_above_reference_ellipsoid", "up", ELLIPSOID),
    ],
)
def test_a_standard_name_gives_the_sign_and_the_datum(tmp_path, name, positive, datum):
    reference = open_file(write_netcdf(make_dataset(standard_name=name), tmp_path), Settings()).reference
    assert (reference.positive, reference.datum) == (positive, datum)


def test_columns_setting_overrides_standard_name(tmp_path):
    assert (read_points(write_netcdf(make_dataset(), tmp_path), columns="z=quality")[:, Z] == 1).all()


@pytest.mark.parametrize("attributes", [{}, {"units": "cm"}])
def test_a_unit_in_a_variables_name_is_applied_once(attributes):
    variables = {"x": ("n", [0.0, 1.0]), "y": ("n", [0.0, 1.0]), "z_cm": ("n", [250.0, 250.0], attributes)}
    assert_allclose(read_points(xr.Dataset(variables))[:, Z], 2.5)
