"""Measure time and memory from a Dask array to a GeoTIFF, for large or skewed jobs. See docs/scale.md."""

import argparse
import json
import resource
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import rasterio

from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import LogProgress
from pipeline.settings import Settings
from pipeline.spatial.columns import X, Y, Z
from pipeline.workflows.run import run_pipeline

BLOCK_POINT_COUNT = 2_000_000
WEST, SOUTH = 560_000.0, 5_110_000.0
SHAPES = ("square", "corridor", "sites", "crowd")


def compute_heights(x, y):
    """Return the true heights at `x` and `y`. The formula is cheap, as generating points is timed too."""
    x, y = x.astype(np.float32), y.astype(np.float32)
    return 800 + 20 * np.sin(x / 310) * np.cos(y / 270) + 0.5 * np.sin(x / 9 + y / 13)


def generate_block(side, shape, block_info=None):
    """Return a block of noisy points in random order over the whole area, the worst case for sorting."""
    rng = np.random.default_rng(block_info[None]["chunk-location"][0])
    point_count = block_info[None]["chunk-shape"][0]
    x, y = rng.random((2, point_count)) * side
    if shape == "corridor":  # A diagonal strip 100 m wide, with the square's area.
        x, y = (along := x * side / 100) + y * 100 / side, along
    elif shape == "sites":  # Two halves, 500 km apart.
        x += 500_000 * (x > side / 2)
    elif shape == "crowd":  # Half of the points are in a square of 200 m.
        x[::2], y[::2] = side / 2 + x[::2] * 200 / side, side / 2 + y[::2] * 200 / side
    points = np.empty((point_count, 3))
    points[:, X], points[:, Y] = x + WEST, y + SOUTH
    points[:, Z] = compute_heights(x, y) + 0.03 * rng.standard_normal(point_count, np.float32)
    return points


def make_lazy_points(point_count, side, shape="square"):
    """Return a Dask array of shape (point_count, 3), over the area of a square of `side` metres.

    `shape` is one of `SHAPES`.
    """
    chunks = da.core.normalize_chunks((BLOCK_POINT_COUNT, 3), (point_count, 3))
    return da.map_blocks(generate_block, side, shape, chunks=chunks, meta=np.empty((0, 3)))


class StageTimer(LogProgress):
    """Accumulates the wall seconds and the task count of each stage."""

    def __init__(self):
        super().__init__()
        self.seconds, self.tasks = defaultdict(float), defaultdict(int)

    def track(self, stage, finished, total):
        start = time.perf_counter()
        yield from super().track(stage, finished, total)
        self.seconds[stage] += time.perf_counter() - start
        self.tasks[stage] += total


def record_task_statistics():
    """Patch `Engine.start`, and return a dictionary that receives a job's task count and mean task time."""
    statistics, original_start = {}, Engine.start

    @contextmanager
    def start_and_record(settings, progress, _points):
        with original_start(settings, progress) as engine:
            yield engine
            prefixes = engine.client.cluster.scheduler.task_prefixes.values()
            statistics["tasks"] = sum(prefix.state_counts["memory"] for prefix in prefixes)
            seconds = sum(prefix.all_durations["compute"] for prefix in prefixes)
            statistics["mean task seconds"] = round(seconds / statistics["tasks"], 3)

    Engine.start = start_and_record
    return statistics


def measure_case(case, directory, **settings):
    """Run `case`, POINTS:SIDE[:SHAPE], under `directory`, and return its time, memory and error."""
    point_count, side, shape = (*case.split(":"), "square")[:3]
    point_count, progress, task_statistics = int(float(point_count)), StageTimer(), record_task_statistics()
    with tempfile.TemporaryDirectory(dir=directory) as working_directory:
        output, start = Path(working_directory) / "dem.tif", time.perf_counter()
        summary = run_pipeline(
            make_lazy_points(point_count, int(side), shape), output, None, Settings.load(**settings), progress
        )
        seconds, peak_kilobytes = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        with rasterio.open(output) as raster:
            rows, columns = np.mgrid[max(raster.height - 500, 0) : raster.height, : min(500, raster.width)]
            x, y = raster.transform @ (columns + 0.5, rows + 0.5)
            heights = raster.read(
                1, window=((rows.min(), raster.height), (0, columns.max() + 1)), masked=True
            )
    return {
        "case": case,
        "seconds": round(seconds, 1),
        "ns a point": round(seconds / point_count * 1e9),
        # This is the peak of this process, so it excludes those of --workers.
        "peak GB": round(peak_kilobytes * 1024 / 1e9, 2),
        "corner rmse": round(
            float(np.sqrt(np.mean((heights - compute_heights(x - WEST, y - SOUTH)) ** 2))), 4
        ),
        "grid": summary["grid"]["shape"],
        "spacing": summary["settings"]["spacing"],
        "stages": {
            name: [progress.tasks[name], round(stage_seconds, 1)]
            for name, stage_seconds in progress.seconds.items()
        },
    } | task_statistics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", help=f"POINTS:SIDE[:SHAPE], such as 1e9:10000. Shapes: {', '.join(SHAPES)}")
    parser.add_argument("--directory", help="the working directory, which needs 48 bytes per point")
    parser.add_argument("--resolution", default=1.0)
    parser.add_argument("--workers")
    parser.add_argument("--memory")
    print(json.dumps(measure_case(**vars(parser.parse_args()))))
