"""Measure the serial part of a job, and the speed-up from one worker to two. See docs/scale.md.

Usage: python -m benchmarks.client_share [POINTS:SIDE]

The scheduler and the workers are separate processes, so the CPU time of each is measured separately.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from distributed import Client

from benchmarks.scale import make_lazy_points
from pipeline.runtime.process import configure_process
from pipeline.settings import Settings
from pipeline.workflows.run import run_pipeline
from tests.pipeline.servers import DASK, start_process, wait_until

LOOPBACK_FLAGS = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
WORKER_FLAGS = ("--nthreads", 1, "--no-nanny", "--memory-limit", 0, "--preload", "pipeline.runtime.process")
# The point count and the side, large enough that every worker loads every kernel.
WARM_UP_CASE = 5_000_000, 700


def time_job(client, scheduler, point_count, side, directory):
    """Return the wall, client CPU and scheduler CPU seconds of a job of `point_count` points."""

    def read_clocks():
        return time.perf_counter(), time.process_time(), sum(scheduler.cpu_times()[:2])

    settings, before = Settings.load(client=client, resolution=1, overwrite=True), read_clocks()
    run_pipeline(make_lazy_points(point_count, side), directory / "dem.tif", None, settings)
    return [after - start for after, start in zip(read_clocks(), before, strict=True)]


def main(case="4e7:2000"):
    configure_process()
    point_count, side = (int(float(field)) for field in case.split(":"))
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        connection_flags, seconds = (
            (*LOOPBACK_FLAGS, "--scheduler-file", scheduler_file := Path(directory) / "scheduler.json"),
            [],
        )
        scheduler = psutil.Process(
            stack.enter_context(start_process(*DASK, "scheduler", "--port", 0, *connection_flags)).pid
        )
        wait_until(scheduler_file.exists)
        client = stack.enter_context(Client(scheduler_file=scheduler_file, set_as_default=False))
        for worker_count in (1, 2):
            stack.enter_context(start_process(*DASK, "worker", *WORKER_FLAGS, *connection_flags))
            client.wait_for_workers(worker_count)
            time_job(client, scheduler, *WARM_UP_CASE, Path(directory))
            wall, *cpu_times = time_job(client, scheduler, point_count, side, Path(directory))
            client_milliseconds, scheduler_milliseconds = (
                cpu_time * 1e9 / point_count for cpu_time in cpu_times
            )
            print(f"{worker_count} worker(s): {wall:.1f} s. CPU for a million points: ", end="")
            print(f"client {client_milliseconds:.1f} ms, scheduler {scheduler_milliseconds:.1f} ms")
            seconds.append(wall)
    print(f"Two workers are {seconds[0] / seconds[1]:.2f} times as fast as one.")


if __name__ == "__main__":
    main(*sys.argv[1:])
