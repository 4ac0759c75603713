"""Kill a command part-way, and check the resulting store. benchmarks/kills.py also uses this module."""

import multiprocessing
import os
import shutil
import signal
import time
from itertools import count
from unittest import mock

import numpy as np

from pipeline.spatial.boxes import UNBOUNDED_BOX
from pipeline.store.points import PointSet
from pipeline.store.store import Store
from pipeline.surface.model import Model
from tests.pipeline.support import SOUTH, WEST, compute_waves, run_cli, sample_randomly, write_npy

QUERY_XY = np.random.default_rng(0).random((2, 2000)) * 100 + [[WEST], [SOUTH]]


class CrashScenarios:
    """A sequence of commands, each with its initial store and its expected final state."""

    def __init__(self, directory):
        self.directory, self.steps, self.sync_counts = directory, [], []
        first_path = write_npy(directory / "first.npy", sample_randomly(compute_waves, 10_000, noise=0.05))
        update_paths = [
            write_npy(
                directory / f"later{n}.npy",
                sample_randomly(compute_waves, 900, 30, 0.05, n) + np.array([0, 0, n]),
            )
            for n in (1, 2)
        ]
        store = directory / "store"
        for step_index, command in enumerate(
            [
                ("ingest", first_path, "--chunk-size", 3000),
                ("fit", "--spacing", 1, "--smoothing", 0.01, "--tension", 0.01, "--tile-size", 64),
                ("update", update_paths[0], "--method", "shards"),
                ("update", update_paths[1], "--method", "shards"),
                ("withdraw", "later2"),
                ("fit",),
                ("update", update_paths[1], "--method", "refit"),
                ("withdraw", "later1"),
            ]
        ):
            initial_store, old_state = directory / f"before{step_index}", read_state(store)
            if store.exists():
                shutil.copytree(store, initial_store)
            start_time = time.perf_counter()
            with mock.patch("os.fsync", wraps=os.fsync) as fsync:
                run_cli(command[0], store, *command[1:])
            self.sync_counts.append(fsync.call_count)
            self.steps.append(
                (command, initial_store, old_state, read_state(store), time.perf_counter() - start_time)
            )

    def interrupt(self, step_index, interruption):
        """Run step `step_index` through `interruption(arguments, seconds)`, then check that a rerun completes
        it.

        Return "old" or "new" for the state after the interruption, or None if the command finished first.
        """
        (command, initial_store, old_state, new_state, seconds), store = (
            self.steps[step_index],
            self.directory / f"try{time.time_ns()}",
        )
        if initial_store.exists():
            shutil.copytree(initial_store, store)
        arguments = (command[0], store, *command[1:])
        has_completed = interruption(arguments, seconds) is False
        actual_state = read_state(store)
        assert is_same_state(actual_state, old_state) or is_same_state(actual_state, new_state)
        run_cli(*arguments)
        assert is_same_state(read_state(store), new_state)
        shutil.rmtree(store)
        return None if has_completed else "new" if is_same_state(actual_state, new_state) else "old"


def read_state(path):
    """Return each survey's name and count of readable points, and the heights at QUERY_XY if fitted."""
    if not list(path.glob("manifests/*")):
        return [], np.empty(0)
    store = Store.open(path)
    surveys = [
        (survey.name, sum(map(len, PointSet.from_fitted(store.files, [survey]).read(UNBOUNDED_BOX))))
        for survey in store.manifest.surveys
    ]
    return surveys, Model.from_store(store).evaluate(*QUERY_XY) if store.manifest.is_fitted else np.empty(0)


def is_same_state(first, second):
    return (
        first[0] == second[0]
        and first[1].shape == second[1].shape
        and np.allclose(first[1], second[1], 0, 1e-6)
    )


def kill_after_fraction(fraction):
    """Return an interruption that sends SIGKILL after `fraction` of the command's duration."""

    def interrupt(arguments, seconds):
        context = _get_process_context()
        start_event = context.Event()
        process = context.Process(target=_run_with_start_event, args=(arguments, start_event))
        process.start()
        assert start_event.wait(120)
        process.join(fraction * seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode != 0

    return interrupt


def kill_at_sync(sync_index):
    """Return an interruption that sends SIGKILL instead of the fsync call with index `sync_index`."""

    def interrupt(arguments, _):
        process = _get_process_context().Process(target=_run_until_sync, args=(arguments, sync_index))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL

    return interrupt


def _get_process_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.crashes", "pipeline.workflows.update"])
    return context


def _run_until_sync(arguments, sync_index):
    calls = count()
    os.fsync = lambda _: next(calls) == sync_index and os.kill(os.getpid(), signal.SIGKILL)
    run_cli(*arguments)


def _run_with_start_event(arguments, start_event):
    """Set `start_event` when the store is opened for writing, so that kills do not all occur in start-up."""
    original = Store.open_for_writing

    def set_event_and_open(files):
        start_event.set()
        return original(files)

    Store.open_for_writing = set_event_and_open
    run_cli(*arguments)
