"""Point clouds with known surfaces, and helpers that pass them to the command line."""

import laspy
import numpy as np
import pyproj
import rasterio
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from pipeline.cli.app import app
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import read_coordinates
from pipeline.settings import Settings
from pipeline.spatial.columns import XY, X, Y

WEST, SOUTH = 500_000.0, 4_100_000.0
BOUNDS = (WEST, SOUTH, WEST + 100, SOUTH + 100)
GRID = ("--resolution", 1, "--bounds", *BOUNDS)
PROBE = (49, 50)  # The row and column of the cell centred on u = v = 50.5.
CELL_U, CELL_V = np.meshgrid(np.arange(100) + 0.5, np.arange(100)[::-1] + 0.5)


def compute_plane(u, v):
    return 100 + 0.2 * u + 0.1 * v


def compute_waves(u, v):
    return compute_plane(u, v) + 2 * np.sin(u / 8) * np.cos(v / 8)


def sample_regularly(surface):
    """Return 40,000 points of `surface` on a grid with a spacing of 0.5 m."""
    u, v = (axis.ravel() for axis in np.meshgrid(*[np.arange(0.25, 100, 0.5)] * 2))
    return np.column_stack([WEST + u, SOUTH + v, surface(u, v)])


def sample_randomly(surface, count, side=100, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    u, v = rng.random((2, count)) * side
    return np.column_stack([WEST + u, SOUTH + v, surface(u, v) + rng.normal(0, noise, count)])


def to_local_xy(points):
    return points[:, X] - WEST, points[:, Y] - SOUTH


def write_las(path, points, classes=2, *, withheld=False, point_format=6, crs="EPSG:32610", vlrs=()):
    header = laspy.LasHeader(point_format=point_format, version="1.4" if point_format >= 6 else "1.2")
    header.scales, header.offsets = [0.001] * 3, [WEST, SOUTH, 0]
    if crs:
        header.add_crs(pyproj.CRS(crs))
    header.vlrs.extend(vlrs)
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points.T
    cloud.classification = np.broadcast_to(classes, len(points))
    cloud.withheld = np.broadcast_to(withheld, len(points))
    cloud.write(path)
    return path


def write_npy(path, points):
    np.save(path, points)
    return path


def invoke_cli(*arguments):
    """Run the command in this process. An exception that would show a traceback fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_cli(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def read_heights(path):
    with rasterio.open(path) as raster:
        return raster.read(1).astype(float)


def grid_points(source, *flags):
    """Grid `source` to a GeoTIFF in the same directory. Return the heights and the command's output."""
    output_path = source.with_suffix(".tif")
    cli_output = run_cli("run", source, "-o", output_path, *flags)
    return read_heights(output_path), cli_output


def get_cli_error(source, *flags):
    """Return the single error message for `source`, and assert that the command leaves no files."""
    before = set(source.parent.iterdir())
    result = invoke_cli("run", source, "-o", source.with_suffix(".tif"), *flags)
    assert result.exit_code == 1
    assert set(source.parent.iterdir()) == before
    (message,) = [line for line in result.stderr.splitlines() if not line[:2].isdigit()]
    return message


def assert_is_plane(heights, offset=0):
    assert_allclose(heights, compute_plane(CELL_U, CELL_V) + offset, rtol=0, atol=0.01)


def read_crs(path):
    with rasterio.open(path) as raster:
        return raster.crs and pyproj.CRS(raster.crs.to_wkt(version="WKT2_2019"))


def reproject_points(points, source, target):
    """Return `points` with x and y transformed from the CRS `source` to `target`."""
    x, y = pyproj.Transformer.from_crs(source, target, always_xy=True).transform(*points[:, XY].T)
    return np.column_stack([x, y, points[:, 2:]])


def write_text(path, points, header="x,y,z"):
    np.savetxt(path, points, "%.12g", ",", header=header, comments="")
    return path


def read_points(source, **settings):
    """Return every row that the readers yield for `source`, before filtering and conversion."""
    sources = open_sources(source, Settings.load(**settings))
    return np.concatenate([rows for source in sources for rows in read_coordinates(source.chunks)])
