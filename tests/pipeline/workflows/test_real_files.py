"""Unmodified public data files."""

import laspy
import numpy as np
import pytest
import rasterio
from numpy.testing import assert_array_equal

from pipeline.spatial.columns import XY, Z
from tests.pipeline.support import invoke_cli, read_crs, read_heights, read_points, reproject_points, run_cli

MISSISSIPPI, OREGON = (-91.7, 30.1, -88.1, 35.0), (-124.6, 42.0, -116.4, 46.3)


@pytest.fixture
def grid_file(data, tmp_path):
    path = tmp_path / "a.tif"
    return lambda name, *flags: (path, run_cli("run", data / name, "-o", path, *flags))


def compute_absolute_residuals(path, points):
    with rasterio.open(path) as raster:
        rows, columns = rasterio.transform.rowcol(raster.transform, *points[:, XY].T)
        return np.abs(
            raster.read(1)[np.minimum(rows, raster.height - 1), np.minimum(columns, raster.width - 1)]
            - points[:, Z]
        )


@pytest.mark.parametrize(
    ("name", "state_bounds"),
    [
        ("formats/mvk-thin.las", MISSISSIPPI),
        ("formats/autzen-thin-srs.las", OREGON),
        ("terrain/autzen.laz", OREGON),
    ],
)
def test_files_in_feet_lie_in_their_state(grid_file, name, state_bounds):
    path, cli_output = grid_file(name)
    with rasterio.open(path) as raster:
        corner = reproject_points(np.array([raster.bounds[:2]]), read_crs(path), 4326)[0]
    assert (
        (state_bounds[:2] < corner).all()
        and (corner < state_bounds[2:]).all()
        and "area of use" not in cli_output
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(
            f"formats/{name}"
            for name in ("extrabytes.las", "v11_pf1.las", "v12_pf0_lonlat.las", "v14_pf8.laz")
        ),
        *(f"formats/{name}" for name in ("v14_pf6_withheld.las", "no_header.xyz")),
        *(f"terrain/{name}.laz" for name in ("coromandel", "hexbin", "ign_0292")),
    ],
)
def test_the_surface_follows_the_points(grid_file, data, name):
    path, _ = grid_file(name)
    points = read_points(data / name)
    if not name.endswith("xyz"):
        cloud = laspy.read(data / name)
        is_ground = (np.asarray(cloud.classification) == 2) & ~np.asarray(cloud.withheld, bool)
        points = points[is_ground] if is_ground.any() else reproject_points(points, 4326, read_crs(path))
    errors, heights = compute_absolute_residuals(path, points), points[:, Z]
    if "lonlat" in name:
        # Unclassified treetops, with about a quarter of the points on the ground.
        assert np.nanquantile(errors, 0.2) < 0.2 * heights.std() and np.nanmedian(errors) > heights.std()
    elif name.endswith("xyz"):
        # The heights are mostly noise, so the error need only be below that of a constant surface.
        assert np.nanmean(errors) < np.abs(heights - heights.mean()).mean()
    else:
        assert np.median(errors) < 0.3 * heights.std()


def test_header_in_wrong_unit_gives_warning(grid_file):
    path, cli_output = grid_file("formats/v14_pf7.copc.laz")
    assert "area of use" in cli_output and np.isfinite(read_heights(path)).any()


def test_copc_is_read_in_chunks(data):
    path = data / "formats/v14_pf7.copc.laz"
    assert_array_equal(read_points(path, chunk_size=100), laspy.read(path).xyz)


def test_a_nested_vertical_system_is_kept(grid_file):
    assert "1988" in read_crs(grid_file("formats/v14_pf6_evlr.laz")[0]).sub_crs_list[1].datum.name


def test_empty_wkt_gives_no_crs(grid_file):
    path, cli_output = grid_file("formats/warsaw_small.las")
    assert read_crs(path) is None and "no coordinate system" in cli_output


@pytest.mark.parametrize(
    "name", ["srs_vertcs.las", "v10_pf1.laz", "v12_pf2.las", "v13_pf4.las", "comma_crlf.txt", "spaces.txt"]
)
def test_files_with_too_few_or_collinear_points_are_rejected(data, tmp_path, name):
    result = invoke_cli("run", data / "formats" / name, "-o", tmp_path / "a.tif")
    assert result.exit_code == 1 and ("Too few" in result.stderr or "collinear" in result.stderr)
    assert not any(tmp_path.iterdir())


def test_water_is_level_with_its_returns(grid_file, data):
    cloud = laspy.read(data / "terrain/topography.laz")
    assert (
        np.mean(
            compute_absolute_residuals(
                grid_file("terrain/topography.laz")[0], cloud.xyz[cloud.classification == 9]
            )
            < 0.2
        )
        >= 0.95
    )


def test_soundings_in_degrees_get_projected_crs(grid_file):
    path, _ = grid_file("terrain/baja.csv.gz", "--spacing", 10_000)
    with rasterio.open(path) as raster:
        west, south = reproject_points(np.array([raster.bounds[:2]]), read_crs(path), 4326)[0]
    assert read_crs(path).axis_info[0].unit_name == "metre" and -116 < west < -114 and 19 < south < 21


def test_raster_round_trip(grid_file, data):
    source = data / "st_helens/2000-09-25.tif"
    with rasterio.open(source) as before, rasterio.open(grid_file(source)[0]) as after:
        assert (after.shape, after.transform, after.crs) == (before.shape, before.transform, before.crs)
        assert np.sqrt(np.mean((after.read(1) - before.read(1, masked=True)) ** 2)) < 0.05
