"""A job restores the state of its process, and needs no Linux-only features."""

import ctypes
import logging
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Event
from types import SimpleNamespace

import dask
import pytest
import scipy.linalg  # noqa: F401 (loads SciPy's own BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

import terrafit
from pipeline.runtime import engine, process
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT
from pipeline.settings import Settings
from terrafit_support import resources
from terrafit_support.process_settings import limit_blas_threads
from tests.pipeline.support import compute_waves, sample_randomly


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def get_process_state():
    levels = [handler.level for handler in logging.getLogger("distributed").handlers]
    return get_blas_thread_counts(), deepcopy(dask.config.config), levels, sys.getswitchinterval()


@pytest.mark.parametrize("small_job_points", [0, 1e9], ids=["dask", "threads"])
def test_overlapping_fits_restore_process_state(small_job_points, monkeypatch):
    points, original_init = sample_randomly(compute_waves, 500), Engine.__init__
    monkeypatch.setattr(engine, "SMALL_JOB_POINTS", small_job_points)
    terrafit.fit(points)  # Libraries add their defaults to Dask's settings when they are imported.
    first_started, second_started, first_finished, thread_counts = Event(), Event(), Event(), []

    def init_in_order(self, *arguments):
        """Make the first fit to start also finish first, so that the two overlap without nesting."""
        original_init(self, *arguments)
        if not first_started.is_set():
            first_started.set()
            assert second_started.wait(60)
        elif not second_started.is_set():
            second_started.set()
            assert first_finished.wait(60)
            thread_counts.append(get_blas_thread_counts())

    monkeypatch.setattr(Engine, "__init__", init_in_order)
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(2) as pool:
        with limit_blas_threads():
            pass  # Recent threadpoolctl would reserve the limit for this thread, and this releases it.
        before = get_process_state()
        first = pool.submit(terrafit.fit, points)
        assert first_started.wait(60)
        second = pool.submit(terrafit.fit, points)
        first.result()
        first_finished.set()
        second.result()
        assert thread_counts == [{1}]
        assert get_process_state() == before


def test_blas_limit_lasts_until_last_context_exits():
    with threadpool_limits(2, user_api="blas"):
        model, job = limit_blas_threads(), limit_blas_threads()
        assert model.__enter__() == 2
        with job:
            model.__exit__(None, None, None)
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == {2}


def test_worker_thread_limit_does_not_leak_into_callers_environment(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with Engine.start(Settings(workers=1), SILENT) as engine:
        assert engine.map("ask", os.getenv, ["OMP_NUM_THREADS"]) == ["1"]
    assert "OMP_NUM_THREADS" not in os.environ


def test_a_worker_may_start_outside_the_main_thread(monkeypatch):
    monkeypatch.setattr(process, "configure_process", lambda: None)
    before = signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(
            process.dask_setup, SimpleNamespace(memory_manager=SimpleNamespace(memory_limit=0))
        ).result()
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize(
    ("platform", "symbols", "is_tuned"),
    [
        ("linux", ["gnu_get_libc_version", "mallopt"], True),
        ("linux", ["gnu_get_libc_version"], False),
        ("linux", ["mallopt"], False),
        ("win32", ["gnu_get_libc_version", "mallopt"], False),
    ],
)
def test_only_glibcs_allocator_is_tuned(monkeypatch, platform, symbols, is_tuned):
    calls = []
    libc = SimpleNamespace(**dict.fromkeys(symbols, lambda *arguments: calls.append(arguments)))
    monkeypatch.setattr(ctypes, "CDLL", lambda _name: libc)
    monkeypatch.setattr(process, "sys", SimpleNamespace(platform=platform))
    process._configure_allocator()
    assert bool(calls) == is_tuned


def test_memory_is_known_where_cgroups_cannot_be_read(monkeypatch, tmp_path):
    # The path exists, but reading a directory fails.
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    assert resources.get_memory_limit() == 300 << 20
