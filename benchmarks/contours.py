"""Time `terrafit contours` on a store against `gdal_contour` on the same surface's GeoTIFF."""

import argparse
import resource
import tempfile
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from benchmarks.scorecard import load_case, time_commands


def prepare_surface(case, directory):
    """Fit the scorecard's `case`, and write its store and GeoTIFF to `directory`."""
    points, _, grid = load_case(case, seed=0)
    np.save(directory / "points.npy", points)
    command = [
        "terrafit",
        "run",
        "points.npy",
        "-o",
        "surface.tif",
        "--store",
        "store",
        "--crs",
        "EPSG:32610",
    ]
    time_commands([[*command, "--resolution", grid.resolution]], directory)
    (directory / "points.npy").unlink()


def measure_command(command, directory):
    """Run `command` in `directory`, and return its wall seconds, CPU seconds and peak MB."""
    (directory / "lines.gpkg").unlink(missing_ok=True)
    cpu_start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, peak_megabytes = time_commands([command], directory)
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_start, peak_megabytes


def main(case, intervals, run_count, directory):
    if not (directory / "surface.tif").exists():
        prepare_surface(case, directory)
    for interval in intervals:
        commands = [
            ["terrafit", "contours", "store", "-o", "lines.gpkg", "--interval", interval],
            ["gdal_contour", "-3d", "-a", "elevation", "-i", interval, "surface.tif", "lines.gpkg"],
        ]
        for command in commands:
            seconds, cpu_seconds, peak_megabytes = min(
                measure_command(command, directory) for _ in range(run_count)
            )
            lines = shapely.from_wkb(pyogrio.raw.read(directory / "lines.gpkg")[2])
            print(
                f"interval {interval:<5g}{command[0]:<13}{seconds:6.1f} s {cpu_seconds:6.1f} s of CPU "
                f"{peak_megabytes:5} MB "
                f"{len(lines):9,} lines {shapely.get_num_coordinates(lines).sum():11,} vertices",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="1.6e7:4000", help="as the scorecard takes it")
    parser.add_argument("--intervals", type=float, nargs="+", default=[5, 1, 0.25])
    parser.add_argument("--runs", type=int, default=2, help="the fastest is shown")
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the surface between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.case, arguments.intervals, arguments.runs, arguments.keep or Path(temporary_directory))
