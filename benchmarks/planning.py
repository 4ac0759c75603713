"""Measure the client's and scheduler's cost of planning a very large job, with no worker to run it.

Each stage's tasks are built by that stage's code, from stubs of the previous stage's results.
"""

import argparse
import math
import resource
import time
from contextlib import contextmanager

import numpy as np
from distributed import Client, LocalCluster

from benchmarks.scale import make_lazy_points
from pipeline.change.active_points import ActivePoints, ActiveSurvey
from pipeline.change.kernels.precedence import SurveyStatistics
from pipeline.crs.conversion import Conversion
from pipeline.formats.inputs import open_sources
from pipeline.ingest import reading
from pipeline.ingest.chunks import spill_chunk
from pipeline.ingest.spills import RowFormat, Spill, SpillWriter, plan_regrouping
from pipeline.runtime.dask_engine import DaskEngine
from pipeline.runtime.progress import SILENT
from pipeline.settings import Settings
from pipeline.spatial.boxes import Box
from pipeline.spatial.buckets import partition_plane
from pipeline.spatial.raster import Raster
from pipeline.spatial.tiling import BLOCK_SIDE, TileGrid
from pipeline.store.files import Files
from pipeline.store.fit_record import FitParameters
from pipeline.store.points import Part
from pipeline.surface.lattice import levels
from pipeline.surface.lattice import summaries as summary
from pipeline.surface.lattice.kernels.tiling import (
    TileIndex,
    find_level_tiles,
    find_tile_nodes,
    make_tile_grid,
)
from pipeline.surface.lattice.stored_tiles import StoredTiles
from pipeline.surface.lattice.summaries import TileSummary

SETTINGS, FILES, SPACING = Settings(), Files.create_temporary(), 2.0


@contextmanager
def time_stage(stage, totals):
    """Yield a list for the task count of `stage`, and record that count and the seconds in `totals`."""
    start, task_counts = time.perf_counter(), []
    yield task_counts
    totals[stage] = task_counts[0], time.perf_counter() - start
    print(f"{stage}: {task_counts[0]:,} tasks planned in {totals[stage][1]:.1f} s", flush=True)


def submit_read_tasks(client, point_count, side):
    """Submit the tasks that read `point_count` points, wait for the scheduler, and return their futures."""
    (source,) = open_sources(make_lazy_points(point_count, side), SETTINGS)
    arguments = [
        (Conversion(None), RowFormat(has_weights=False, has_tags=False), SpillWriter(FILES, 32))
    ] * len(source.chunks)
    futures = list(DaskEngine(client, SILENT).submit_lazy("read", spill_chunk, source.chunks, arguments))
    while not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.05)
    return futures


def make_stub_spills(chunk_count, point_count, side):
    """Return the spills of `chunk_count` chunks, each spread over the whole square of this `side`."""
    rng, extent = np.random.default_rng(0), Box(0, 0, side, side)
    sample_count = int(np.clip(reading.TOTAL_SAMPLE_SIZE // chunk_count, *reading.SPILL_SAMPLE_SIZE_RANGE))
    samples = rng.random((chunk_count, sample_count, 3)) * (side, side, 0) + (
        0,
        0,
        point_count / chunk_count / sample_count,
    )
    return [
        Spill(f"scratch/{index:032}", None, point_count // chunk_count, extent, sample, (0, 0), 0, 0)
        for index, sample in enumerate(samples)
    ]


class StubEngine:
    """Stands in for the engine, and returns the tiles near each of `boxes` without running a task."""

    def __init__(self, boxes, side, tiling):
        lattice_boxes = np.clip(boxes, 0, side) / SPACING
        self.tiles = [
            set(find_level_tiles(tiling, 0, Box(*box).buffer(tiling.halo))) for box in lattice_boxes.tolist()
        ]

    def map(self, *_):
        return [self.tiles]


def plan_tiles(engine, tiling):
    """Build the fitting job of each tile of `tiling` that has points, and return the tile count."""
    placeholders = dict.fromkeys(
        ("smoothing", "step_smoothing", "tension", "noise", "tolerance", "resolution"), 1
    )
    frame = FitParameters(
        **placeholders,
        origin=(0, 0),
        plane=(0, 0, 0),
        spacing=SPACING,
        tile_size=tiling.size,
        halo=tiling.halo,
        point_spacing=0.3,
        requested={},
    )
    parts = tuple(Part(FILES, f"surveys/a/fitted/{index}") for index in range(len(engine.tiles)))
    sources = summary.group_sources_by_tile(
        engine, ActivePoints(frame, (ActiveSurvey("a", 1, SurveyStatistics(1, 1, 1, 1), parts),))
    )
    for tile, source in sources.items():
        window = find_tile_nodes(tiling, tile, tiling.get_halo_box(tile.position))
        tile_summary = TileSummary(TileIndex(*tile), window, 1, 1, 0, np.empty((0, 4)))
        levels._make_job(
            frame, summary.SummarisedTile(tile_summary, source, None), 3, StoredTiles(FILES), None
        )
    return len(sources)


def main(point_count):
    side, totals, tiling = math.sqrt(point_count / 10), {}, make_tile_grid(SETTINGS.tile_size, 32)
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
        time_stage("read", totals) as task_counts,
    ):
        futures = submit_read_tasks(client, point_count, side)
        task_counts.append(len(futures))
    spills = make_stub_spills(totals["read"][0], point_count, side)
    with time_stage("regroup", totals) as task_counts:
        task_counts.append(len(plan_regrouping(spills, SETTINGS.chunk_size)))
    with time_stage("sort", totals) as task_counts:
        task_counts.append(
            len(
                boxes := partition_plane(
                    np.concatenate([spill.sample for spill in spills]), SETTINGS.chunk_size
                )
            )
        )
    engine = StubEngine(boxes, side, tiling)
    with time_stage("summarise and fit", totals) as task_counts:
        task_counts.append(2 * plan_tiles(engine, tiling))
    with time_stage("grid", totals) as task_counts:
        task_counts.append(
            len(TileGrid(BLOCK_SIDE).split_window(Raster.from_extent(Box(0, 0, side, side), 1).window))
        )
    task_count, seconds = np.sum(list(totals.values()), axis=0)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"in all: {task_count:,.0f} tasks in {seconds:.1f} s and {peak_gigabytes:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "points", nargs="?", type=float, default=1e11, help="the point count, at ten points per cell"
    )
    main(int(parser.parse_args().points))
