"""Limits and estimates for cores, memory and disk space."""

import re
import shutil
from types import SimpleNamespace

import pytest

from pipeline.runtime import budget
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import SILENT
from pipeline.settings import Settings
from terrafit_support import resources
from tests.pipeline.support import (
    compute_waves,
    get_cli_error,
    run_cli,
    sample_randomly,
    sample_regularly,
    write_las,
    write_npy,
)


@pytest.fixture
def survey(tmp_path):
    return write_npy(tmp_path / "a.npy", sample_regularly(compute_waves))


def test_slurm_allocation_overrides_host_resources(monkeypatch):
    monkeypatch.setattr(resources, "CPU_COUNT", 64)
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    for name, value in {"CPUS_PER_TASK": 3, "CPUS_ON_NODE": 3, "MEM_PER_CPU": 100}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (resources.count_cores(), resources.get_memory_limit()) == (3, 300 << 20)


def test_parent_cgroup_memory_limit_applies(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {
        "cgroup": "0::/job/step",
        "job/memory.max": "12345",
        "job/step/memory.max": "max",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    assert resources.get_memory_limit() == 12345


@pytest.mark.parametrize(
    ("files", "core_count"),
    [
        ({"cgroup": "0::/job", "job/cpu.max": "250000 100000", "cpu.max": "max 100000"}, 3),
        ({"cgroup": "4:cpu,cpuacct:/job", "cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "100"}, 5),
        ({"cgroup": "4:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, core_count):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "CPU_COUNT", 64)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    assert resources.count_cores() == core_count


def test_memory_budget_limits_thread_count(monkeypatch):
    monkeypatch.setattr(budget, "count_cores", lambda: 64)
    with Engine.start(Settings(memory=budget.estimate_local_memory(Settings(), 3) + 1), SILENT) as engine:
        assert engine.thread_count == 3


def test_insufficient_memory_budget_is_rejected(survey):
    assert "--memory is 100 MB" in get_cli_error(survey, "--memory", "100MB")


def test_a_run_too_large_for_the_disk_is_refused_before_it_reads(survey, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    assert "Ingesting these points needs 1.92 MB of disk" in get_cli_error(survey)


@pytest.mark.parametrize("chunk_size", [50_000, 500])
def test_dry_run_prints_estimates_and_writes_nothing(tmp_path, chunk_size):
    survey = write_las(tmp_path / "a.las", sample_randomly(compute_waves, 40_000, 200))
    command = ("run", survey, "-o", tmp_path / "a.tif", "--tile-size", 64, "--spacing", 1)
    plan = run_cli(*command, "--chunk-size", chunk_size, "--dry-run")
    assert list(tmp_path.iterdir()) == [survey]
    assert "40,000 in 1 input" in plan and "200 x 200 cells of 1\n" in plan
    assert "Memory    up to" in plan and "Disk      about 2.08 MB" in plan  # 26 bytes a point, twice
    assert 10 <= int(re.search(r"Tiles     about (\d+)", plan)[1]) <= 16
