"""Time the commands and functions, each against a peer or a lower bound. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import laspy
import numpy as np
import pyproj
from scipy.ndimage import map_coordinates

import terrafit
from benchmarks.scorecard import NOISE, compute_synthetic_heights, make_synthetic_case
from pipeline.spatial.columns import X, Y

COMMANDS = (
    "run before.laz -o run.tif",
    "ingest store before.laz",
    "fit store",
    "info store",
    "grid store -o dem.tif",
    "grid store -o dem.nc",
    "grid store -o relief.tif --layers hillshade,slope",
    "grid store -o canopy.tif --layers dsm,chm",
    "grid store -o uncertainty.tif --layers uncertainty",
    "grid store -o geographic.tif --to-crs EPSG:4326",
    "predict store check.npy -o heights.csv",
    "contours store -o contours.gpkg --interval 1",
    "mesh store -o mesh.xml",
    "lines store",
    "blunders store -o blunders.csv",
    "validate store check.npy",
    "validate store",
    "report store -o report.html",
    "update store after.laz",
    "volume store --minus before",
    "withdraw store after",
    "classify before.laz -o classified.laz --classify always",
)


def measure_min_seconds(function, run_count=3):
    """Return the minimum wall seconds of `run_count` calls of `function`."""
    times = []
    for _ in range(run_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def time_command(*arguments, run_count=3, **options):
    """Return the minimum wall seconds of the command `arguments`. `options` go to `subprocess.run`."""
    return measure_min_seconds(
        lambda: subprocess.run([*map(str, arguments)], check=True, capture_output=True, **options), run_count
    )


def time_run(source, *flags, run_count=3, **options):
    """Return the minimum wall seconds of `terrafit run` on the file `source`, with `flags`."""
    output = source.with_suffix(".tif")
    return time_command(
        "terrafit", "run", source, "-o", output, "--overwrite", *flags, run_count=run_count, **options
    )


def save_points(path, points):
    """Save `points` to the .npy file `path`, and return the path."""
    np.save(path, points)
    return path


def measure_small_job(directory):
    """Yield the times of a job of 35,000 points, of `--help` and of `info`."""
    points = make_synthetic_case(35_000, 187, 3)[0]
    seconds = time_run(save_points(directory / "small.npy", points), run_count=5)
    import_seconds = time_command(
        sys.executable, "-c", "import numba, distributed, zarr, rasterio", run_count=5
    )
    yield (
        f"35,000 points as a command {seconds:.2f} s, "
        f"{seconds / import_seconds:.2f}x the imports' {import_seconds:.2f} s"
    )
    yield f"35,000 points through Python {measure_min_seconds(lambda: terrafit.fit(points), 9):.3f} s"
    terrafit.fit(points, directory / "store", crs="EPSG:32610")
    yield f"--help {time_command('terrafit', '--help', run_count=5):.2f} s"
    yield f"info {time_command('terrafit', 'info', directory / 'store', run_count=5):.2f} s"


def measure_first_runs(directory):
    """Yield the time to build a wheel, and the first two times of five commands after it is installed."""
    root = Path(__file__).parents[1]
    seconds = time_command(
        sys.executable, "-m", "pip", "wheel", "--no-deps", root, run_count=1, cwd=directory
    )
    [wheel] = directory.glob("*.whl")
    yield f"{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB, built in {seconds:.0f} s"
    yield from measure_installed_wheel(wheel, directory)


def measure_installed_wheel(wheel, directory):
    """Install `wheel` in a new environment under `directory`, and yield each command's first two times.

    The cloud is a real one, so that it is not what the wheel's kernels were discovered with.
    """
    environment = {name: os.environ[name] for name in os.environ.keys() - {"PYTHONPATH", "NUMBA_CACHE_DIR"}}
    options, prefix = {"run_count": 1, "cwd": directory, "env": environment}, directory / "venv"
    time_command(sys.executable, "-m", "venv", prefix, **options)
    time_command(prefix / "bin/pip", "install", wheel, **options)
    cloud = laspy.read(Path(os.environ["TERRAFIT_TEST_DATA"], "terrain/autzen.laz"))
    cloud.write(directory / "before.laz")
    cloud.points = cloud.points[cloud.x < np.quantile(cloud.x, 0.1)]
    cloud.z += 3
    cloud.write(directory / "after.laz")
    for command in (
        "run before.laz -o dem{0}.tif --store store{0}",
        "classify before.laz -o classified{0}.laz --classify always",
        "contours store{0} -o contours{0}.gpkg --interval 2",
        "update store{0} after.laz",
        "volume store{0} --minus before",
    ):
        file_count = len(list(prefix.rglob("*.nbc")))
        first_seconds, second_seconds = (
            time_command(prefix / "bin/terrafit", *command.format(index).split(), **options)
            for index in (1, 2)
        )
        yield (
            f"{command.split()[0]}: first {first_seconds:.1f} s, second {second_seconds:.1f} s, "
            f"{len(list(prefix.rglob('*.nbc'))) - file_count} overloads compiled"
        )


def measure_prediction(_directory):
    """Yield the time to predict 10,000,000 heights, against SciPy's cubic interpolation of a raster."""
    points, _, grid = make_synthetic_case(16_000_000, 4000, 3)
    offsets = np.random.default_rng(0).random((2, 10_000_000)) * 4000
    x, y = offsets[0] + grid.west, offsets[1] + grid.south
    for spacing in (None, 1):
        surface = terrafit.fit(points, spacing=spacing)
        heights = surface.to_xarray(1, grid.bounds).elevation.values
        scipy_seconds = measure_min_seconds(
            lambda heights=heights: map_coordinates(heights, offsets, order=3, prefilter=False), 2
        )
        terrafit_seconds = measure_min_seconds(lambda surface=surface: surface.predict(x, y))
        lattice = f"centres {surface.info['settings']['spacing']:g} apart"
        yield (
            f"predict, {lattice}: {terrafit_seconds:.2f} s, "
            f"{scipy_seconds / terrafit_seconds:.1f}x as fast as SciPy's {scipy_seconds:.2f} s"
        )


def measure_laz(directory):
    """Yield the time to grid 16,000,000 points of LAZ, against PDAL's TIN."""
    points, _, grid = make_synthetic_case(16_000_000, 4000, 3)
    header = laspy.LasHeader(point_format=6)
    header.scales, header.offsets = [0.001] * 3, [grid.west, grid.south, 0]
    header.add_crs(pyproj.CRS("EPSG:32610"))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = points[np.lexsort((points[:, X], points[:, Y] // 1))].T  # Scan-line order.
    cloud.classification[:] = 2
    cloud.write(directory / "points.laz")
    stages = ["points.laz", {"type": "filters.delaunay"}, {"type": "filters.faceraster", "resolution": 1}]
    (directory / "tin.json").write_text(
        json.dumps([*stages, {"type": "writers.raster", "filename": "tin.tif"}])
    )
    terrafit_seconds, pdal_seconds = (
        time_run(directory / "points.laz"),
        time_command("pdal", "pipeline", "tin.json", run_count=1, cwd=directory),
    )
    yield (
        f"16,000,000 points of LAZ {terrafit_seconds:.1f} s, "
        f"{pdal_seconds / terrafit_seconds:.1f}x as fast as PDAL's {pdal_seconds:.1f} s"
    )


def measure_uncertainty(directory):
    """Yield the time that the uncertainty layer adds to jobs of three sizes."""
    for point_count, side in ((35_000, 187), (2_000_000, 1414), (16_000_000, 4000)):
        source = save_points(directory / "points.npy", make_synthetic_case(point_count, side, 3)[0])
        elevation_seconds, uncertainty_seconds = (
            time_run(source, run_count=2),
            time_run(source, "--layers", "elevation,uncertainty", run_count=2),
        )
        yield (
            f"{point_count:,} points {elevation_seconds:.1f} s, "
            f"with uncertainty {uncertainty_seconds:.1f} s: "
            f"{uncertainty_seconds / elevation_seconds - 1:+.0%}"
        )


def measure_layouts(directory, point_count=2_000_000):
    """Yield the time to grid `point_count` points in several spatial distributions and orders."""
    rng = np.random.default_rng(3)
    u, v = rng.random((2, point_count))
    clusters = rng.random((2, 200)).repeat(point_count // 200, axis=1) * 5000 + rng.normal(
        0, 15, (2, point_count)
    )
    layouts = {
        "shuffled": (1414 * u, 1414 * v),
        "in scan order": np.array([1414 * u, 1414 * v])[:, np.lexsort((u, v * 1414 // 1))],
        "dense, 20 a cell": (316 * u, 316 * v),
        "sparse, 1 in 9 cells": (4243 * u, 4243 * v),
        "in 200 clumps": clusters,
        "in a diagonal corridor": (10_000 * u + 200 * v, 10_000 * u),
    }
    for name, (x, y) in layouts.items():
        points = np.column_stack(
            [x, y, compute_synthetic_heights(x, y, 3) + rng.normal(0, NOISE, point_count)]
        )
        seconds = time_run(save_points(directory / "a.npy", points), "--resolution", 1, run_count=1)
        yield f"{point_count:,} points {name}: {seconds:.1f} s"


def measure_entry_points(directory, point_count=2_000_000):
    """Yield the times of the other commands and functions, on one store of `point_count` points."""
    points, check_points, _ = make_synthetic_case(point_count, 1414, 3)
    store, source, query_path = (
        directory / "store",
        save_points(directory / "a.npy", points),
        save_points(directory / "b.npy", check_points),
    )
    jobs = {
        "ingest": ("ingest", store, source),
        "fit": ("fit", store),
        **{
            f"grid to {kind}": ("grid", store, "-o", directory / f"a{kind}")
            for kind in (".tif", ".zarr", ".nc")
        },
        "grid a hillshade": ("grid", store, "-o", directory / "b.tif", "--layers", "hillshade"),
        "predict 200,000": ("predict", store, query_path, "-o", directory / "a.csv"),
        "validate at 200,000": ("validate", store, query_path),
        "cross-validate": ("validate", store),
        "report": ("report", store, "-o", directory / "a.html"),
    }
    for name, arguments in jobs.items():
        yield f"{name} {time_command('terrafit', *arguments, run_count=1):.1f} s"
    surface, (x, y, _) = terrafit.open(store), check_points.T
    calls = {
        "open": lambda: terrafit.open(store),
        "predict one location": lambda: surface.predict(x[0], y[0]),
        "predict 200,000": lambda: surface.predict(x, y),
        "to_xarray, all heights": lambda: surface.to_xarray().elevation.values,
        "to_xarray, 100 x 100": lambda: surface.to_xarray().elevation[:100, :100].values,
    }
    for name, call in calls.items():
        yield f"{name} {measure_min_seconds(call) * 1000:.1f} ms"


def measure_commands(directory):
    """Yield the wall and CPU seconds of every command, on a small and a large real cloud."""
    for name in ("terrain/topography.laz", "corpus/fr_alps_2021.laz"):
        cloud, site = laspy.read(Path(os.environ["TERRAFIT_TEST_DATA"], name)), directory / Path(name).stem
        site.mkdir()
        cloud.write(site / "before.laz")
        yield f"{name}, {len(cloud):,} points"
        cloud.points = cloud.points[(cloud.classification == 2) & (cloud.x < np.quantile(cloud.x, 0.1))]
        save_points(site / "check.npy", cloud.xyz + 0.1)
        cloud.z += 3
        cloud.write(site / "after.laz")
        for command in COMMANDS:
            cpu_start = sum(os.times()[2:4])
            seconds = time_command("terrafit", *command.split(), run_count=1, cwd=site)
            yield f"{seconds:6.1f} s, {sum(os.times()[2:4]) - cpu_start:5.1f} s of CPU: {command}"


def measure_workers(directory):
    """Yield the times of a job of 100,000,000 points on one worker and on two."""
    source = save_points(directory / "points.npy", make_synthetic_case(100_000_000, 3162, 0)[0])
    one_worker_seconds, two_worker_seconds = (
        time_run(source, "--resolution", 1, "--workers", worker_count, run_count=1) for worker_count in (1, 2)
    )
    yield (
        f"1e8:3162 on one worker {one_worker_seconds:.1f} s, "
        f"on two {two_worker_seconds:.1f} s: {one_worker_seconds / two_worker_seconds:.2f}x"
    )


MEASURES = {
    "small": measure_small_job,
    "first_run": measure_first_runs,
    "predict": measure_prediction,
    "laz": measure_laz,
    "uncertainty": measure_uncertainty,
    "shapes": measure_layouts,
    "doors": measure_entry_points,
    "commands": measure_commands,
    "workers": measure_workers,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; default: all")
    warnings.simplefilter("ignore", terrafit.TerrafitNotice)
    for measure in parser.parse_args().measures or MEASURES:
        with tempfile.TemporaryDirectory() as directory:
            for line in MEASURES[measure](Path(directory)):
                print(line, flush=True)
