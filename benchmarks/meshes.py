"""Time `terrafit mesh` against the fit of the same store, and read the mesh back. See docs/cad.md."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from benchmarks.contours import measure_command
from benchmarks.scorecard import load_case


def report_command(label, command, directory):
    """Run `command` in `directory`, and print its cost."""
    seconds, cpu_seconds, peak_megabytes = measure_command(["terrafit", *command], directory)
    print(f"{label:<12}{seconds:7.1f} s {cpu_seconds:7.1f} s of CPU {peak_megabytes:6} MB", flush=True)


def measure_volume(base, directory):
    """Return the net volume of the store in `directory` over `base`."""
    command = ["terrafit", "volume", "store", "--minus", str(base), "--json"]
    return json.loads(subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout)[0][
        "net"
    ]


def compare_volumes(level, directory):
    """Print the volume of the surface over `level`, and how the meshes in `directory` differ from it."""
    expected = measure_volume(level, directory)
    faces = shapely.from_wkb(pyogrio.raw.read(directory / "mesh.dxf", columns=[])[2])
    heights = shapely.get_coordinates(faces, include_z=True).reshape(-1, 4, 3)[:, :3, 2].mean(axis=1)
    print(f"{len(faces):,} faces, and a volume of {expected:,.0f} over {level:.0f}")
    print(f"mesh.dxf by GDAL     {shapely.area(faces) @ (heights - level) / expected - 1:+.4%}")
    print(f"mesh.xml by terrafit {-measure_volume('mesh.xml', directory) / expected:+.4%}")


def main(case, formats, resolution, directory):
    points, _, grid = load_case(case, seed=0)
    np.save(directory / "points.npy", points)
    level, resolution = points[:, 2].min().round(), resolution or grid.resolution
    del points
    report_command("ingest", ["ingest", "store", "points.npy"], directory)
    report_command("fit", ["fit", "store"], directory)
    for suffix in formats:
        command = ["mesh", "store", "-o", f"mesh.{suffix}", "--resolution", resolution]
        report_command(f"mesh.{suffix}", command, directory)
    if {"xml", "dxf"} <= set(formats):
        compare_volumes(level, directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", default="4e6:2000", help="as the scorecard takes it")
    parser.add_argument(
        "--formats", nargs="+", default=["xml", "dxf", "obj"], help="xml and dxf are read back"
    )
    parser.add_argument("--resolution", type=float, help="the cell size, if not the case's own")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.case, arguments.formats, arguments.resolution, Path(temporary_directory))
