"""Interrupt a job, and resume it with the same command."""

import os
import signal
import subprocess
from collections import Counter
from typing import override

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pipeline.ingest.distribute
import pipeline.runtime.engine
import pipeline.surface.lattice.summaries
import pipeline.workflows.run
from pipeline.formats.arrays import NpyChunk
from pipeline.runtime.progress import Progress
from pipeline.settings import Settings
from pipeline.store.points import Part
from pipeline.workflows.run import run_pipeline
from tests.pipeline.servers import SMALL_TILES, TERRAFIT, format_flags, start_process, wait_until
from tests.pipeline.support import compute_waves, read_heights, sample_randomly, write_npy

SETTINGS = SMALL_TILES | {"chunk_size": 2000}
SURVEYS = [sample_randomly(compute_waves, 2000, 160, 0.03, seed) for seed in range(12)]


class InterruptibleJob(Progress):
    """A run on twelve files that can be interrupted within a stage, and that counts each stage's tasks."""

    def __init__(self, directory):
        self.inputs = [write_npy(directory / f"{n:02}.npy", points) for n, points in enumerate(SURVEYS)]
        self.output, self.work_directory = directory / "a.tif", directory / "a.tif.work"

    def __call__(self, interrupt_stage=None, **settings):
        self.interrupt_stage, self.totals = interrupt_stage, Counter()
        run_pipeline(self.inputs, self.output, None, Settings.load(**SETTINGS | settings), self)
        assert not self.work_directory.exists()
        return read_heights(self.output)

    def interrupt_in(self, stage):
        with pytest.raises(KeyboardInterrupt):
            self(stage)
        assert not self.output.exists()

    @override
    def track(self, stage, finished, total):
        self.totals[stage] += total
        for done_count, item in enumerate(finished):
            if stage == self.interrupt_stage and done_count == total // 3:
                finished.throw(KeyboardInterrupt)
            yield item


@pytest.fixture
def job(tmp_path):
    return InterruptibleJob(tmp_path)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Return the heights and the task counts of an uninterrupted run."""
    job = InterruptibleJob(tmp_path_factory.mktemp("baseline"))
    return job(), job.totals


@pytest.fixture
def calls(monkeypatch):
    """Record the chunks that are read and the parts that are written."""
    calls = {"read": [], "write": []}
    for owner, name in ((NpyChunk, "read"), (Part, "write")):
        original = getattr(owner, name)

        def record_call(self, *arguments, name=name, method=original, **keywords):
            calls[name].append(self)
            return method(self, *arguments, **keywords)

        monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize(
    ("stage", "is_sorted"),
    [("read", False), ("sort", False), ("sort", True), ("measure", False), ("fit level 0", False)],
)
def test_resume_skips_finished_tasks(job, baseline, calls, monkeypatch, stage, is_sorted):
    if is_sorted:
        monkeypatch.setattr(pipeline.ingest.distribute, "MAX_OVERLAPPING_SPILLS", 0)
    job.interrupt_in(stage)
    solved_count = len(list(job.work_directory.glob("tiles/*")))
    assert_allclose(job(), baseline[0], rtol=0, atol=0.001)
    assert sorted(chunk.path for chunk in calls["read"]) == job.inputs
    assert len(calls["write"]) == is_sorted * job.totals["sort"]
    fit_counts = [
        sum(n for name, n in totals.items() if name.startswith("fit")) for totals in (job.totals, baseline[1])
    ]
    assert fit_counts[0] + solved_count == fit_counts[1]


@pytest.mark.parametrize("stage", ["sort", "fit level 0"])
def test_changed_files_are_read_again_though_size_and_time_are_the_same(job, baseline, stage):
    job.interrupt_in(stage)
    for path, points in zip(job.inputs, SURVEYS, strict=True):
        before = path.stat()
        write_npy(path, points + np.array([0, 0, 5]))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_allclose(job(), baseline[0] + 5, rtol=0, atol=0.001)


def test_changed_settings_are_not_resumed(job, baseline, tmp_path_factory):
    job.interrupt_in("fit level 0")
    expected = InterruptibleJob(tmp_path_factory.mktemp("smooth"))(smoothing=100)
    assert np.nanmax(np.abs(expected - baseline[0])) > 0.05
    assert_allclose(job(smoothing=100), expected, rtol=0, atol=0.001)


def test_damaged_spill_files_are_read_again(job, baseline, calls):
    job.interrupt_in("sort")
    first, second = sorted(job.work_directory.glob("pending/*/points/c.0.0"))[:2]
    first.write_bytes(first.read_bytes()[:4096].ljust(first.stat().st_size, b"\0"))
    second.write_bytes(b"")
    assert_allclose(job(), baseline[0], rtol=0, atol=0.001)
    assert len(calls["read"]) == len(SURVEYS) + 2


@pytest.mark.parametrize("stage", ["sort", "measure", "fit level 0"])
def test_points_lost_from_memory_are_read_again(job, baseline, monkeypatch, stage):
    # As after SIGKILL, the arrays in memory are never written.
    monkeypatch.setattr(pipeline.workflows.run, "write_resident_arrays", lambda _files: None)
    job.interrupt_in(stage)
    assert_allclose(job(), baseline[0], rtol=0, atol=0.001)


def test_large_job_code_paths_give_same_heights(job, baseline, monkeypatch):
    monkeypatch.setattr(pipeline.ingest.distribute, "MAX_OVERLAPPING_SPILLS", 4)
    monkeypatch.setattr(pipeline.ingest.distribute, "MAX_SPILLS_PER_PART", 4)
    monkeypatch.setattr(pipeline.runtime.engine, "SMALL_ITEMS_PER_TASK", 8)
    monkeypatch.setattr(pipeline.surface.lattice.summaries, "MAX_TILES_IN_CLIENT", 1)
    job.interrupt_in("regroup")
    assert_allclose(job(), baseline[0], rtol=0, atol=0.001)
    assert job.totals["regroup"] and job.totals["free"]


@pytest.mark.parametrize(
    ("signal_number", "engine_flags"),
    [(signal.SIGTERM, ()), (signal.SIGINT, ("--workers", 1)), (signal.SIGKILL, ())],
)
def test_run_resumes_after_signal(job, baseline, signal_number, engine_flags):
    command = (*TERRAFIT, "run", *job.inputs, "-o", job.output, *format_flags(**SETTINGS), *engine_flags)
    with start_process(*command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: list(job.work_directory.glob("pending/*.json")))
        os.killpg(process.pid, signal_number)  # Terminals and batch queues signal the whole group.
        messages = [
            line for line in process.communicate(timeout=60)[1].splitlines() if not line[:2].isdigit()
        ]
    if signal_number != signal.SIGKILL:
        assert (process.returncode, messages) == (
            128 + signal_number,
            ["Stopped. Run the same command to resume."],
        )
    assert not job.output.exists() and list(job.work_directory.glob("pending/*.json"))
    assert_allclose(job(), baseline[0], rtol=0, atol=0.001)
