"""Tables, grids, collections and directories as inputs."""

import dask.dataframe as dd
import geopandas
import laspy
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import terrafit
from pipeline.spatial.columns import X, Y, Z
from terrafit import TerrafitError
from tests.pipeline.support import (
    BOUNDS,
    CELL_U,
    CELL_V,
    GRID,
    PROBE,
    SOUTH,
    WEST,
    assert_is_plane,
    compute_plane,
    compute_waves,
    get_cli_error,
    grid_points,
    read_heights,
    read_points,
    run_cli,
    sample_randomly,
    sample_regularly,
    write_las,
    write_text,
)

POINTS = sample_randomly(compute_plane, 1000)
TABLE = pd.DataFrame(
    {"name": "p", "Elevation": POINTS[:, Z], "Northing": POINTS[:, Y], "Easting": POINTS[:, X]}
)
POINT_LAYER = geopandas.GeoDataFrame(geometry=geopandas.points_from_xy(*POINTS.T), crs=32610)
POINT_LAYER_2D = geopandas.GeoDataFrame({"z": POINTS[:, Z], "lon": 0.0}, geometry=POINT_LAYER.force_2d())
CELLS = xr.DataArray(
    compute_plane(CELL_U, CELL_V), {"y": SOUTH + CELL_V[:, 0], "x": WEST + CELL_U[0]}, ("y", "x")
)


def write_zarr_columns(path, points, zarr_format=3, **attributes):
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format, attributes=attributes)
    for name, column in zip("xyz", points.T, strict=True):
        group.create_array(name, data=column, chunks=(10_000,))
    return path


@pytest.mark.parametrize(
    "make_input",
    [
        lambda: TABLE,
        lambda: pd.DataFrame(POINTS),
        lambda: POINT_LAYER,
        lambda: POINT_LAYER_2D,
        lambda: dd.from_pandas(TABLE, 3),
        lambda: TABLE.to_xarray(),
        lambda: CELLS.T.where(CELLS.x != WEST + 20.5).chunk(30),
        lambda: [TABLE[:500], POINTS[500:]],
    ],
    ids=["pandas", "unnamed", "geopandas", "flat", "dask", "columns", "grid", "several"],
)
def test_in_memory_collections_are_fitted(make_input):
    surface = terrafit.fit(make_input(), chunk_size=4000)
    assert_is_plane(surface.to_xarray(1, BOUNDS, np.inf).elevation)
    assert not surface.info["dropped"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", lambda path: TABLE.to_parquet(path, row_group_size=70)),
        ("a.parquet", POINT_LAYER.to_parquet),
        ("a.parquet", POINT_LAYER_2D.to_parquet),
        ("a.parquet", lambda path: POINT_LAYER.to_parquet(path, geometry_encoding="geoarrow")),
        ("a.nc", TABLE.to_xarray().to_netcdf),
        ("a.zarr", lambda path: TABLE.drop(columns="name").to_xarray().to_zarr(path, consolidated=False)),
        ("a.zarr", lambda path: write_zarr_columns(path, POINTS, 2)),
        ("a.zarr", lambda path: zarr.save_array(path, POINTS)),
    ],
)
def test_point_files_are_read(tmp_path, name, write):
    write(tmp_path / name)
    assert_array_equal(read_points(tmp_path / name, chunk_size=300), POINTS)


def test_geoparquet_crs_is_read(tmp_path):
    POINT_LAYER.to_parquet(tmp_path / "a.parquet")
    assert "EPSG:32610" in grid_points(tmp_path / "a.parquet")[1]


def test_polygon_geometries_are_rejected():
    with pytest.raises(TerrafitError, match="Polygon"):
        terrafit.fit(POINT_LAYER_2D.set_geometry(POINT_LAYER.buffer(1)))


@pytest.mark.parametrize("name", ["a.parquet", "a.nc", "a.tiff"])
def test_error_names_damaged_file(tmp_path, name):
    (tmp_path / name).write_bytes(b"PAR1 and no more")
    assert f"{name} is truncated, damaged" in get_cli_error(tmp_path / name)


def test_positive_down_is_preserved(tmp_path):
    path = write_zarr_columns(
        tmp_path / "a.zarr", sample_regularly(compute_plane) - (0, 0, 80), positive="down"
    )
    assert_allclose(grid_points(path, *GRID)[0][PROBE], 35.15, atol=0.01)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert raster.tags(1)["positive"] == "down"


def test_missing_zarr_chunk_is_rejected(tmp_path):
    (write_zarr_columns(tmp_path / "a.zarr", sample_regularly(compute_plane)) / "z/c/2").unlink()
    assert "lacks 1 of the 4 chunks of z" in get_cli_error(tmp_path / "a.zarr")


@pytest.mark.parametrize("name", ["a.tiff", "a.nc"])
@pytest.mark.parametrize(("crs", "cell_size"), [(32610, (3, -3)), (32610, (3, 2)), (4326, (1e-4, -1e-4))])
def test_single_raster_keeps_its_grid_and_heights(tmp_path, name, crs, cell_size):
    import rioxarray  # noqa: F401

    x, y = np.array([[WEST + 0.7], [SOUTH]] if crs == 32610 else [[-123], [50]]) + np.outer(
        cell_size, np.arange(100)
    )
    heights = compute_waves(CELL_U, CELL_V) + np.random.default_rng(0).normal(0, 0.1, CELL_U.shape)
    heights[:8, :8] = np.nan
    grid = xr.DataArray(heights, {"y": y, "x": x}, ("y", "x"), "z").rio.write_crs(crs)
    grid.to_netcdf(tmp_path / name) if name == "a.nc" else grid.fillna(-1).rio.write_nodata(-1).rio.to_raster(
        tmp_path / name
    )
    result, _ = grid_points(tmp_path / name, "--max-gap", 0)
    assert_allclose(result, grid.sortby("y", ascending=False), atol=0.02)
    with rasterio.open(tmp_path / "a.tif") as raster:
        assert_allclose(raster.xy(0, 0), (x[0], y.max()), rtol=1e-12)
        assert raster.crs.to_epsg() == crs


@pytest.mark.parametrize("pattern", ["tiles", "tiles/**/*.*"])
def test_directory_of_tiles_is_read(tmp_path, pattern):
    (directory := tmp_path / "tiles/east").mkdir(parents=True)
    for index, part in enumerate(np.array_split(sample_regularly(compute_plane), 12)):
        write_las((directory, directory.parent)[index % 2] / f"{index}.laz", part)
    write_las(directory / "trees.las", POINTS + 5, 5)
    write_text(directory / "extra.csv", POINTS)
    (directory / "README.txt").write_text("Flown in May.\nNot for navigation.\n")
    if pattern == "tiles":
        (CELLS + 9).to_dataset(name="z").to_netcdf(directory / "old.nc")
    (directory / "index.shp").write_bytes(b"\0")
    cli_output = run_cli("run", tmp_path / pattern, "-o", tmp_path / "a.tif", *GRID)
    assert_is_plane(read_heights(tmp_path / "a.tif"))
    assert all(
        part in cli_output for part in ("41,000 used", "README.txt", "No points to fit came from trees.las")
    )


def test_point_records_override_zeroed_las_header(tmp_path):
    path = write_las(tmp_path / "a.las", sample_regularly(compute_plane), point_format=1)
    content = bytearray(path.read_bytes())
    content[107:111], content[179:227] = bytes(4), bytes(48)  # Zero the point count and the extent.
    path.write_bytes(content)
    assert laspy.read(path).header.point_count == 0
    assert_is_plane(grid_points(path, "--resolution", 1)[0])
