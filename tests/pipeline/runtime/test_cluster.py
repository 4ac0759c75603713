"""Jobs on a real scheduler with real workers, and on workers that a queue starts."""

import os
import shutil
import stat
from contextlib import ExitStack
from types import SimpleNamespace
from typing import override
from urllib.request import urlopen

import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose

import terrafit
from pipeline.runtime import queue
from pipeline.runtime.dask_engine import DaskEngine
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from pipeline.workflows.run import run_pipeline
from tests.pipeline.servers import (
    DASK,
    SMALL_TILES,
    find_free_port,
    format_flags,
    get_listening_addresses,
    start_process,
    wait_until,
)
from tests.pipeline.support import (
    compute_waves,
    invoke_cli,
    read_heights,
    run_cli,
    sample_randomly,
    write_las,
    write_npy,
)

POINTS = sample_randomly(compute_waves, 40_000, 200, 0.03)
SETTINGS = SMALL_TILES | {"chunk_size": 5000}
LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    file = directory / "scheduler.json"
    with ExitStack() as stack:

        def start_dask(*command):
            return stack.enter_context(
                start_process(*DASK, *command, *LOOPBACK, "--scheduler-file", file, cwd=directory)
            )

        def ensure_workers():
            while len(workers) < 2:
                workers.append(start_dask("worker", "--nthreads", 1, "--no-nanny"))
            wait_until(lambda: set(client.run(os.getpid).values()) == {worker.pid for worker in workers})

        workers = []
        start_dask("scheduler", "--port", 0)
        wait_until(file.exists)
        client = stack.enter_context(Client(scheduler_file=file, set_as_default=False))
        yield SimpleNamespace(file=file, client=client, workers=workers, ensure_workers=ensure_workers)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return the survey, and the store and heights from an in-process run on it."""
    directory = tmp_path_factory.mktemp("reference")
    survey = write_npy(directory / "a.npy", POINTS)
    run_cli(
        "run", survey, "-o", directory / "a.tif", "--store", directory / "store", *format_flags(**SETTINGS)
    )
    return SimpleNamespace(
        survey=survey, store=directory / "store", heights=read_heights(directory / "a.tif")
    )


def assert_heights_match(path, heights):
    assert np.isfinite(heights).mean() > 0.9
    assert_allclose(read_heights(path), heights, rtol=0, atol=0.001)


@pytest.mark.slow
def test_two_workers_agree_with_threads_before_and_after_an_update(cluster, reference, tmp_path):
    cluster.ensure_workers()
    store, scheduler_flags = tmp_path / "store", ("--scheduler", cluster.file)
    run_cli(
        "run",
        reference.survey,
        "-o",
        tmp_path / "a.tif",
        "--store",
        store,
        *scheduler_flags,
        *format_flags(**SETTINGS),
    )
    assert_heights_match(tmp_path / "a.tif", reference.heights)
    assert all(cluster.client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    update_path = write_las(
        tmp_path / "later.las",
        sample_randomly(compute_waves, 900, 30, 0.03, 1) + np.array([50, 50, 2]),
        crs=None,
    )
    local = shutil.copytree(reference.store, tmp_path / "local")
    for path, engine_flags in ((local, ()), (store, ("--scheduler", cluster.client.scheduler.address))):
        run_cli("update", path, update_path, "--method", "shards", *engine_flags)
        run_cli("grid", path, "-o", path.with_suffix(".tif"), *engine_flags)
    updated = read_heights(local.with_suffix(".tif"))
    assert np.nanmax(updated - reference.heights) > 1.5
    assert_heights_match(store.with_suffix(".tif"), updated)


@pytest.mark.parametrize("kill_stage", ["read", "fit level 0"])
def test_run_survives_killed_worker(cluster, reference, tmp_path, kill_stage):
    class WorkerKillingProgress(Progress):
        @override
        def track(self, stage, finished, total):
            for done_count, item in enumerate(finished):
                if stage == kill_stage and done_count == 1:
                    cluster.workers[0].kill()
                    cluster.workers.pop(0).wait()
                yield item

    cluster.ensure_workers()
    run_pipeline(
        POINTS,
        tmp_path / "a.tif",
        None,
        Settings.load(client=cluster.client, **SETTINGS),
        WorkerKillingProgress(),
    )
    assert len(cluster.client.nthreads()) == 1
    assert_heights_match(tmp_path / "a.tif", reference.heights)


def test_tasks_are_idempotent(reference, tmp_path, monkeypatch):
    submit = DaskEngine.submit

    def submit_twice(self, name, task, *arguments, **options):
        return submit(
            self,
            name,
            lambda *task_arguments: [task(*task_arguments), task(*task_arguments)][1],
            *arguments,
            **options,
        )

    monkeypatch.setattr(DaskEngine, "submit", submit_twice)
    run_cli("run", reference.survey, "-o", tmp_path / "a.tif", *format_flags(**SETTINGS))
    assert_heights_match(tmp_path / "a.tif", reference.heights)


@pytest.mark.slow
def test_queue_workers_use_tls(reference, tmp_path, monkeypatch):
    class InspectingProgress(Progress):
        @override
        def track(self, stage, finished, total):
            if stage == "grid":
                (keys,) = tmp_path.glob(".terrafit-keys-*")
                observed.update(mode=stat.S_IMODE(keys.stat().st_mode), files=len(list(keys.iterdir())))
                observed.update(hosts={address.ip for address in get_listening_addresses() - before})
            return finished

    monkeypatch.chdir(tmp_path)
    table = {"kind": "local", "cores": 1, "memory": "2GB", "scheduler_options": {"host": "127.0.0.1"}}
    table["worker_extra_args"] = ["--host", "127.0.0.1"]
    table["nanny"] = False  # The local runner terminates only the process that it started.
    settings, observed, before = Settings.load(cluster=table, **SETTINGS), {}, get_listening_addresses()
    original_init = DaskEngine.__init__
    monkeypatch.setattr(
        DaskEngine,
        "__init__",
        lambda self, client, progress: (
            observed.update(address=client.scheduler.address) or original_init(self, client, progress)
        ),
    )
    run_pipeline(reference.survey, tmp_path / "a.tif", None, settings, InspectingProgress())
    assert observed.pop("address").startswith("tls://")
    assert observed == {"mode": 0o700, "files": 3, "hosts": {"127.0.0.1"}}
    assert_heights_match(tmp_path / "a.tif", reference.heights)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tif"]


def test_a_job_that_the_queue_refuses_ends_the_run(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho 'invalid partition specified' >&2\nexit 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    (tmp_path / "a.toml").write_text(
        '[cluster]\ncores = 1\nmemory = "2GB"\nscheduler_options = {host = "127.0.0.1"}'
    )
    result = invoke_cli("run", reference.survey, "-o", "a.tif", "--config", "a.toml")
    assert result.exit_code == 1 and "invalid partition" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.toml", "sbatch"]


@pytest.fixture
def run_on_mock_slurm(reference, tmp_path, monkeypatch):
    """Return a function that runs a failing job through mock SLURM commands, and returns its stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(queue, "SLURM_POLL_SECONDS", 1.0)

    def run_and_get_stderr(
        table, sbatch='cp "$1" job.$$; timeout 100 bash job.$$ >/dev/null 2>&1 &', squeue="echo 7"
    ):
        for name, script in {"sbatch": f"{sbatch}\necho 7", "squeue": squeue, "scancel": ""}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        default_options = 'cores = 1\nmemory = "2GB"\nscheduler_options = {host = "127.0.0.1"}'
        (tmp_path / "a.toml").write_text(f"[cluster]\n{default_options}\n{table}")
        result = invoke_cli(
            "run", reference.survey, "-o", "a.tif", "--config", "a.toml", *format_flags(**SETTINGS)
        )
        assert result.exit_code == 1 and not list(tmp_path.glob(".terrafit-keys-*"))
        return result.stderr

    return run_and_get_stderr


def test_jobs_that_die_at_the_start_end_the_run_with_their_error(run_on_mock_slurm):
    stderr = run_on_mock_slurm(
        'jobs = 2\npython = "/absent/python"\njob_script_prologue = ["echo loading >&2"]'
    )
    assert "Every worker's job in slurm has ended. The last one (exit status 127) said:\n  loading" in stderr
    assert "/absent/python: No such file" in stderr


def test_jobs_that_never_run_end_the_run(run_on_mock_slurm):
    assert "has ended. They left no message" in run_on_mock_slurm("", sbatch="", squeue="")
    assert "has connected in 0.03 minutes" in run_on_mock_slurm("wait_minutes = 0.03", sbatch="")


def test_losing_the_last_job_ends_the_run(run_on_mock_slurm, monkeypatch):
    def submit_exit(engine, name, *_, original_submit=DaskEngine.submit, **__):
        return original_submit(engine, name, os._exit, 3)

    monkeypatch.setattr(DaskEngine, "submit", submit_exit)
    assert "(exit status 3)" in run_on_mock_slurm(
        'nanny = false\nworker_extra_args = ["--host", "127.0.0.1"]'
    )


def test_worker_paused_at_memory_limit_resumes(tmp_path):
    def allocate_memory(dask_worker):
        dask_worker.large_arrays = [np.ones(10_000_000) for _ in range(11)]
        dask_worker.last_allocation = np.ones(1_000_000)  # This keeps the heap from shrinking.

    def get_worker_statuses():
        return set(client.run(lambda dask_worker: dask_worker.status.name).values())

    address_flags = (*LOOPBACK, "--scheduler-file", file := tmp_path / "scheduler.json")
    worker_flags = ("--no-nanny", "--memory-limit", "1GB", "--preload", "pipeline.runtime.process")
    with (
        start_process(*DASK, "scheduler", "--port", 0, *address_flags),
        start_process(*DASK, "worker", *worker_flags, *address_flags),
    ):
        wait_until(file.exists)
        with Client(scheduler_file=file, set_as_default=False) as client:
            client.wait_for_workers(1)
            client.run(allocate_memory)
            wait_until(lambda: get_worker_statuses() == {"paused"})
            client.run(lambda dask_worker: dask_worker.large_arrays.clear())
            assert client.submit(abs, -1).result(60) == 1


def test_a_missing_scheduler_file_is_refused(tmp_path):
    with pytest.raises(terrafit.TerrafitError, match="no scheduler file"):
        terrafit.fit(POINTS, scheduler=str(tmp_path / "absent.json"))


def test_dashboard_is_served_on_requested_port():
    port = find_free_port()
    with (
        Engine.start(Settings(dashboard=str(port)), SILENT),
        urlopen(f"http://127.0.0.1:{port}/status") as page,
    ):
        assert b"status-workers" in page.read()


def test_performance_report_is_written_and_not_overwritten(reference, tmp_path):
    command = ("grid", reference.store, "--performance-report", tmp_path / "report.html")
    run_cli(*command, "-o", tmp_path / "a.tif")
    page = (tmp_path / "report.html").read_text()
    assert "Dask Performance Report" in page and "grid-" in page
    assert "report.html already exists" in invoke_cli(*command, "-o", tmp_path / "b.tif").stderr
