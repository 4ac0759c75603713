"""The Dask cluster that a job starts."""

import operator
import os
import subprocess
import sys
from contextlib import nullcontext

import dask
import pytest
from distributed import Client, get_task_stream

import terrafit
from pipeline.runtime.engine import Engine
from pipeline.runtime.local_engines import InlineEngine
from pipeline.runtime.progress import SILENT, LogProgress
from pipeline.settings import Settings
from tests.pipeline.servers import get_listening_addresses
from tests.pipeline.support import compute_waves, sample_regularly


@pytest.mark.parametrize("workers", [None, 2])
def test_every_server_listens_on_loopback_only(workers):
    before = get_listening_addresses()
    with Engine.start(Settings(workers=workers), SILENT):
        assert {address.ip for address in get_listening_addresses() - before} == {"127.0.0.1"}
    assert get_listening_addresses() <= before


THREAD_COUNT_SCRIPT = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import scipy.linalg
from threadpoolctl import threadpool_info, threadpool_limits
from pipeline.runtime.progress import SILENT
from pipeline.settings import Settings
from pipeline.runtime.engine import Engine

def count_blas_threads(_=None):
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")

threadpool_limits(2)
with Engine.start(Settings(), SILENT) as engine:
    print(engine.thread_count * engine.map("count", count_blas_threads, [0])[0] <= 2)
print(count_blas_threads())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system cannot pin a process")
def test_blas_threads_are_limited_and_restored():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    result = subprocess.run(
        [sys.executable, "-c", THREAD_COUNT_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["True", "2"], result.stderr


def test_callers_client_runs_tasks_named_after_stages():
    loopback_options = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, **loopback_options) as client, get_task_stream(client) as stream:
        terrafit.fit(sample_regularly(compute_waves))
    stages = {task["key"].rpartition("-")[0] for task in stream.data}
    assert stages >= {"read", "sort", "tune", "summarise", "assemble-solve"}


@pytest.mark.parametrize("kind", ["inline", "threads", "dask"])
def test_every_engine_runs_every_kind_of_task_and_shows_progress(kind, tmp_path, capsys):
    @dask.delayed
    def compute_shared_pair():
        with (tmp_path / "calls").open("a") as file:
            file.write("x")
        return [10, 20]

    pair, progress = compute_shared_pair(), LogProgress(verbose=True)
    point_count = 1 if kind == "threads" else 1e9
    with (
        nullcontext(InlineEngine(progress))
        if kind == "inline"
        else Engine.start(Settings(), progress, point_count) as engine
    ):
        assert type(engine).__name__.lower().startswith(kind[:4])
        assert engine.map("add", operator.add, [1, 2, 3], 10) == [11, 12, 13]
        assert engine.map("many", operator.add, range(100), 1) == list(range(1, 101))
        chained = engine.submit("negate", operator.neg, engine.submit_data("sum", sum, (1, 2), 4))
        assert engine.gather("negate", [chained], 1) == [-7]
        lazy = engine.submit_lazy("lazy", operator.sub, [pair[0], pair[1]], [(1,), (2,)])
        assert engine.gather("lazy", lazy, 2) == [9, 18]
    assert (tmp_path / "calls").read_text() == "x"
    assert "add: 3 of 3 tasks" in capsys.readouterr().err
