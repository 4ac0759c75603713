"""Time whole jobs, from LAZ files to a GeoTIFF of 0.5 m cells, beside PDAL. See docs/performance.md."""

import argparse
import json
import tempfile
from pathlib import Path

import laspy
import numpy as np

from benchmarks.scorecard import time_commands

SMRF_STAGE = {"type": "filters.smrf"}
TIN_STAGES = [
    {"type": "filters.expression", "expression": "Classification == 2"},
    {"type": "filters.delaunay"},
    {"type": "filters.faceraster", "resolution": 0.5},
]


def tile_mirrored(cloud, copy_count):
    """Tile `copy_count` x `copy_count` mirror images of `cloud`, so that the terrain stays continuous."""
    for axis in "XY":
        values, parts = np.asarray(cloud[axis]), []
        minimum, width = values.min(), np.ptp(values) + 1
        for copy_index in range(copy_count):
            parts.append(cloud.points.array.copy())
            parts[-1][axis] = (
                minimum
                + copy_index * width
                + (width - 1 - (values - minimum) if copy_index % 2 else values - minimum)
            )
        cloud.points = laspy.PackedPointRecord(np.concatenate(parts), cloud.point_format)
    return cloud


def compare_with_pdal(path, copy_count=1, file_count=1, *, is_unclassified=False, run_count=2):
    """Return each tool's minimum (seconds, MB) on `file_count` files made from the LAZ file at `path`.

    PDAL processes two files at a time, with no buffers between them.
    """
    cloud = tile_mirrored(laspy.read(path), copy_count)
    if is_unclassified:
        cloud.classification[:] = 1
    with tempfile.TemporaryDirectory() as directory_name:
        directory, width = Path(directory_name), np.ptp(np.asarray(cloud.X)) + 1
        (directory / "in").mkdir()
        for file_index in range(file_count):
            cloud.write(directory / f"in/{file_index}.laz")
            cloud.X += width
            stages = [
                f"in/{file_index}.laz",
                *[SMRF_STAGE] * is_unclassified,
                *TIN_STAGES,
                {"type": "writers.raster", "filename": f"{file_index}.tif"},
            ]
            (directory / f"{file_index}.json").write_text(json.dumps(stages))
        commands = {
            "terrafit": ["terrafit", "run", "in", "-o", "out.tif", "--resolution", 0.5, "--overwrite"],
            "pdal": ["bash", "-c", "ls *.json | xargs -n 1 -P 2 pdal pipeline"],
        }
        return {
            tool: min(time_commands([command], directory) for _ in range(run_count))
            for tool, command in commands.items()
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument(
        "--copies", type=int, default=1, help="mirror the file this many times along each axis"
    )
    parser.add_argument("--files", type=int, default=1, help="make a row of this many files")
    parser.add_argument("--raw", action="store_true", help="remove the classification")
    parser.add_argument("--runs", type=int, default=2, help="keep the fastest of this many")
    arguments = parser.parse_args()
    for tool, (seconds, megabytes) in compare_with_pdal(
        arguments.file,
        arguments.copies,
        arguments.files,
        is_unclassified=arguments.raw,
        run_count=arguments.runs,
    ).items():
        print(f"{tool:10}{seconds:7.2f} s{megabytes:7} MB")
