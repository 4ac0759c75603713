"""The cores and memory available to this process. cgroups and SLURM may allocate less than the host has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

lazy import psutil

# Dask counts these too, but importing it would add a tenth to a small job.
CPU_COUNT = os.process_cpu_count() or 1
CGROUP_MEMBERSHIP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def count_cores() -> int:
    """Return the number of cores allowed by CPU affinity, cgroup quotas and SLURM, which may set neither."""
    quotas = _read_cgroup_limits({"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]})
    allotted = _get_slurm_variable("CPUS_PER_TASK") or _get_slurm_variable("CPUS_ON_NODE") or CPU_COUNT
    return min([CPU_COUNT, allotted, *(math.ceil(quota / period) for quota, period in quotas)])


def get_memory_limit() -> int:
    """Return the usable memory in bytes. A batch job's limit is in its own cgroup, and not the root one."""
    megabytes = _get_slurm_variable("MEM_PER_NODE") or _get_slurm_variable(
        "MEM_PER_CPU"
    ) * _get_slurm_variable("CPUS_ON_NODE")
    limits = _read_cgroup_limits({"": ["memory.max"], "memory": ["memory.limit_in_bytes"]})
    total: int = psutil.virtual_memory().total
    return min([total, megabytes << 20 or total, *(limit for (limit,) in limits)])


def _get_slurm_variable(name: str) -> int:
    """Return the value of a SLURM_ environment variable, or 0 if it is not set."""
    return int(os.environ.get(f"SLURM_{name}") or 0)


def _read_cgroup_limits(file_names: dict[str, list[str]]) -> Iterator[list[int]]:
    """Yield the limits set by this process's cgroup and its ancestors. Only Linux has any.

    `file_names` maps each controller to its files. cgroup v2 has one controller, whose name is empty.
    """
    for line in _read_system_file(CGROUP_MEMBERSHIP_FILE).splitlines():
        _, controllers, path = line.split(":", 2)
        cgroup = Path(path.lstrip("/"))
        for controller in file_names.keys() & controllers.split(","):
            for directory in (CGROUP_ROOT / controller / group for group in (cgroup, *cgroup.parents)):
                words = [
                    word
                    for name in file_names[controller]
                    for word in _read_system_file(directory / name).split()
                ]
                # With no limit, a file has "max" or -1.
                if words and all(word.isdecimal() for word in words):
                    yield [int(word) for word in words]


def _read_system_file(path: Path) -> str:
    """Return the text of `path`, or an empty string if it is missing or unreadable."""
    try:
        return path.read_text()
    except OSError:
        return ""
