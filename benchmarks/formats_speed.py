"""Time the readers against their underlying libraries, a remote window, text to raster against GMT, and a
strip.

python -m benchmarks.formats_speed DIRECTORY make|read|grid|strip
python -m benchmarks.formats_speed DIRECTORY make-more|read-more --rows 1000000
python -m benchmarks.formats_speed DIRECTORY make-copc|window  (needs PDAL and TERRAFIT_TEST_DATA)
"""

import argparse
import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import laspy
import numpy as np
import pyarrow as pa
import pyogrio
import rasterio
import rasterio.shutil
import shapely
from dask.system import CPU_COUNT
from pyarrow import csv, parquet

import terrafit
from benchmarks.peers import read_raster
from pipeline.formats.inputs import open_sources
from pipeline.formats.source import read_coordinates
from pipeline.settings import Settings
from pipeline.workflows.run import run_pipeline
from tests.pipeline.web_server import serve_directory

SIDE = 1000
BASELINE_READERS = {
    "points.las": lambda path: laspy.read(path).xyz,
    "points.laz": lambda path: laspy.read(path, laz_backend=laspy.LazBackend.LazrsParallel).xyz,
    "points.csv": csv.read_csv,
    "points.parquet": parquet.read_table,
}


def read_baseline_layer(path):
    """Return the coordinates of the vector layer at `path`, read with pyogrio and Shapely."""
    return shapely.get_coordinates(shapely.from_wkb(pyogrio.raw.read(path)[2]), include_z=True)


def read_baseline_raster(path):
    """Return (x, y, z) at the centre of each valid cell of the raster at `path`, read with rasterio."""
    with rasterio.open(path) as raster:
        heights, (a, _, c, _, e, f) = raster.read(1, masked=True), raster.transform[:6]
    rows, columns = np.nonzero(~np.ma.getmaskarray(heights))
    return np.column_stack([c + a * (columns + 0.5), f + e * (rows + 0.5), heights.compressed()])


def make_zip_reader(reader):
    """Return a function that applies `reader` to the bytes of each member of a ZIP archive."""

    def read_members(path):
        with zipfile.ZipFile(path) as archive:
            return [reader(archive.read(name)) for name in archive.namelist()]

    return read_members


def read_baseline_ply(path):
    """Return the vertices of a PLY file from `write_extra_inputs`, read with Arrow or NumPy."""
    with path.open("rb") as file:
        is_text = b"ascii" in b"".join(file.readline() for _ in range(8))
        if is_text:
            return csv.read_csv(
                file, csv.ReadOptions(column_names=list("xyzc")), csv.ParseOptions(delimiter=" ")
            )
        vertices = np.fromfile(file, "<f8,<f8,<f8,u1")
    return np.column_stack([vertices[f"f{axis}"] for axis in range(3)])


EXTRA_BASELINE_READERS = {
    "points.gpkg": read_baseline_layer,
    "points.shp": read_baseline_layer,
    "grid.asc": read_baseline_raster,
    "grid.bag": read_baseline_raster,
    "grid.vrt": read_baseline_raster,
    "laz.zip": make_zip_reader(lambda content: laspy.read(content).xyz),
    "csv.zip": make_zip_reader(lambda content: csv.read_csv(pa.py_buffer(content))),
    "binary.ply": read_baseline_ply,
    "text.ply": read_baseline_ply,
    "ept": lambda path: [laspy.read(node).xyz for node in path.glob("ept-data/*.laz")],
}


def compute_terrain_heights(x, y):
    """Return the synthetic terrain's heights at `x` and `y`, in metres."""
    return 100 + 20 * np.sin(x / 90) * np.cos(y / 70) + 2 * np.sin(x / 8) * np.cos(y / 8)


def write_inputs(directory, row_count):
    """Write `row_count` random points to `directory`, in each format of `BASELINE_READERS`."""
    rng = np.random.default_rng(0)
    x, y = rng.random((2, row_count)) * SIDE
    columns = {
        "x": x.round(3),
        "y": y.round(3),
        "z": (compute_terrain_heights(x, y) + rng.normal(0, 0.05, row_count)).round(3),
    }
    directory.mkdir(parents=True, exist_ok=True)
    csv.write_csv(pa.table(columns), directory / "points.csv")
    parquet.write_table(pa.table(columns), directory / "points.parquet")
    cloud = laspy.create(point_format=6)
    cloud.header.scales = [0.001] * 3
    cloud.x, cloud.y, cloud.z = columns.values()
    for name in ("points.las", "points.laz"):
        cloud.write(directory / name)


def write_extra_inputs(directory, row_count):
    """Write inputs of about `row_count` points to `directory`, in each format of `EXTRA_BASELINE_READERS`."""
    from tests.pipeline.formats.support import write_ept
    from tests.pipeline.support import SOUTH, WEST

    write_inputs(source_directory := directory / "small", row_count)
    points = laspy.read(source_directory / "points.las").xyz.round(3)
    for name in ("points.gpkg", "points.shp"):
        shapes = shapely.to_wkb(shapely.points(points))
        options = {"layer_options": {"SPATIAL_INDEX": "NO"}, "geometry_type": "Point Z", "crs": "EPSG:32610"}
        pyogrio.raw.write(directory / name, shapes, [], [], **options)
    side = int(row_count**0.5)
    layout = {"crs": "EPSG:32610", "transform": rasterio.Affine(1, 0, WEST, 0, -1, SOUTH), "dtype": "float32"}
    with rasterio.open(
        directory / "grid.tif", "w", "GTiff", side, side, 1, compress="deflate", **layout
    ) as raster:
        raster.write(compute_terrain_heights(*np.indices((side, side))), 1)
    for suffix, driver in {"asc": "AAIGrid", "bag": "BAG", "vrt": "VRT"}.items():
        rasterio.shutil.copy(directory / "grid.tif", directory / f"grid.{suffix}", driver=driver)
    for kind in ("laz", "csv"):
        with zipfile.ZipFile(
            directory / f"{kind}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive:
            for copy in "ab":
                archive.write(source_directory / f"points.{kind}", f"{copy}.{kind}")
    fields = "".join(f"property {field}\n" for field in ("double x", "double y", "double z", "uchar red"))
    vertices = np.rec.fromarrays([*points.T, np.zeros(row_count, np.uint8)], names=list("xyzc"))
    for name, encoding in {"binary.ply": "binary_little_endian", "text.ply": "ascii"}.items():
        with (directory / name).open("wb") as file:
            file.write(
                f"ply\nformat {encoding} 1.0\nelement vertex {row_count}\n{fields}end_header\n".encode()
            )
            if encoding == "ascii":
                table = pa.table({name: vertices[name] for name in "xyzc"})
                csv.write_csv(table, file, csv.WriteOptions(include_header=False, delimiter=" "))
            else:
                file.write(vertices.tobytes())
    write_ept(directory / "ept", points * (0.4, 0.4, 1) + (WEST, SOUTH, 0))


def write_copc(directory, _):
    """Write a COPC file of 13.4 million points to `directory`: four copies of a 500 m square of forest."""
    cloud = laspy.read(Path(os.environ["TERRAFIT_TEST_DATA"]) / "clouds/hawaii_quarter.laz")
    header, x, y = cloud.header, cloud.X.copy(), cloud.Y.copy()
    x_step, y_step = ((header.maxs - header.mins) / header.scales)[:2].astype(int) + 1
    with laspy.open(las_path := directory / "big.las", "w", header=header) as writer:
        for column, row in np.ndindex(2, 2):
            cloud.X, cloud.Y = x + column * x_step, y + row * y_step
            writer.write_points(cloud.points)
    subprocess.run(
        ["pdal", "translate", las_path, directory / "big.copc.laz", "--writers.copc.forward=all"], check=True
    )
    las_path.unlink()


def measure_remote_windows(directory, _):
    """Grid 200 m windows of the COPC file in `directory`, served on loopback, and count the bytes sent.

    Each window is compared with the same cells fitted from all the points within 150 m. The terrain is
    discontinuous between the copies. The first window crosses that boundary, and the fourth touches it.
    """
    path = directory / "big.copc.laz"
    with laspy.open(path) as reader, serve_directory(directory) as server:
        print(f"{reader.header.point_count:,} points, {path.stat().st_size:,} bytes")
        for offset in ((400, 400), (100, 100), (250, 600), (650, 300), (520, 710)):
            corner = reader.header.mins[:2].round() + offset
            settings = Settings.load(bounds=(*corner, *corner + 200), resolution=1, overwrite=True)
            server.sent_sizes.clear()
            run_pipeline(f"{server.url}/{path.name}", directory / "window.tif", None, settings)
            sent_fraction, request_count = (
                sum(server.sent_sizes) / path.stat().st_size,
                len(server.sent_sizes),
            )
            run_pipeline(path, directory / "wide.tif", None, settings.replace(max_gap=150))
            change = np.abs(read_raster(directory / "window.tif") - read_raster(directory / "wide.tif"))
            boundary_change = np.concatenate([change[[0, -1]].ravel(), change[:, [0, -1]].ravel()])
            overall_rms, boundary_rms = (np.sqrt(np.nanmean(cells**2)) for cells in (change, boundary_change))
            print(
                f"at {offset}: {sent_fraction:.1%} in {request_count} requests; "
                f"RMS change {overall_rms:.4f} m, on the boundary "
                f"{boundary_rms:.4f} m, maximum {np.nanmax(change):.3f} m; {np.isnan(change).sum()} empty"
            )


def time_call(function, *arguments, **keywords):
    """Return the wall seconds of one call of `function`."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def read_in_chunks(path):
    """Read `path` to rows of (x, y, z) as ingest does, one chunk per thread, and return the row count."""
    chunks = [chunk for source in open_sources(path, Settings.load()) for chunk in source.chunks]
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return sum(pool.map(lambda chunk: sum(map(len, read_coordinates([chunk]))), chunks))


def time_reader(reader, path):
    """Return the wall and CPU seconds of `reader(path)`."""
    start = time.process_time()
    return time_call(reader, path), time.process_time() - start


def compare_readers(directory, _, baseline_readers=BASELINE_READERS):
    """Time terrafit against each of `baseline_readers`, which maps file names in `directory` to functions."""
    for name, baseline_reader in baseline_readers.items():
        times = [
            [time_reader(reader, directory / name) for reader in (read_in_chunks, baseline_reader)]
            for _ in range(3)
        ]
        (terrafit_seconds, terrafit_cpu), (library_seconds, library_cpu) = np.min(times, axis=0)
        print(
            f"{name:15} terrafit {terrafit_seconds:.2f} s, library {library_seconds:.2f} s, "
            f"ratio {terrafit_seconds / library_seconds:.2f}; "
            f"CPU {terrafit_cpu:.2f} s, {library_cpu:.2f} s, ratio {terrafit_cpu / library_cpu:.2f}"
        )


def compare_with_gmt(directory, _):
    """Print the time and RMSE of terrafit and of GMT, from the CSV file in `directory` to a raster."""
    region = f"-R0.5/{SIDE - 0.5}/0.5/{SIDE - 0.5} -I1"
    terrafit_command = (
        f"{Path(sys.executable).with_name('terrafit')} run points.csv -o terrafit.tif --overwrite"
    )
    commands = {
        "terrafit.tif": f"{terrafit_command} --resolution 1 --bounds 0 0 {SIDE} {SIDE}",
        "gmt.nc": f"gmt blockmean points.csv -hi1 {region} -bo3d"
        f" | gmt surface -bi3d {region} -T0.35 -Ggmt.nc",
    }
    truth = compute_terrain_heights(*np.meshgrid(*[np.arange(SIDE) + 0.5] * 2))
    for output, command in commands.items():
        times = [
            time_call(subprocess.run, command, shell=True, cwd=directory, check=True, capture_output=True)
            for _ in range(2)
        ]
        error = np.sqrt(np.mean((read_raster(directory / output) - truth) ** 2))
        print(f"{output:15} {min(times):.1f} s, RMSE {error:.4f}")


def compare_strip_with_square(*_):
    """Time the fit of 160,000 points, one per square metre, in a square and in a strip."""
    for sides in ((400, 400), (40, 4000)):
        xy = np.random.default_rng(0).random((160_000, 2)) * sides
        points = np.column_stack([xy, compute_terrain_heights(*xy.T)])
        print(f"{sides} {min(time_call(terrafit.fit, points) for _ in range(3)):.2f} s")


if __name__ == "__main__":
    steps = {
        "make": write_inputs,
        "read": compare_readers,
        "grid": compare_with_gmt,
        "strip": compare_strip_with_square,
    }
    steps |= {
        "make-more": write_extra_inputs,
        "read-more": partial(compare_readers, baseline_readers=EXTRA_BASELINE_READERS),
    }
    steps |= {"make-copc": write_copc, "window": measure_remote_windows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    steps[options.step](options.directory, options.rows)
