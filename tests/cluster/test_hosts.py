"""A scheduler, three workers and MinIO on hosts with no shared disk, over TLS. Run `make test-cluster`."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from tests.cluster.hosts import ADDRESSES, UNSHARE_COMMAND, make_environment
from tests.cluster.scenario import SETTINGS
from tests.pipeline.servers import format_flags
from tests.pipeline.support import compute_waves, read_heights, run_cli, sample_randomly, write_las

TIMEOUT_SECONDS = 600  # For the whole scenario, which takes a tenth of this on an idle machine.
PERMISSION_PROBE = (
    "mount -t tmpfs none /run && ip netns add a && ip link add name a type veth peer name b netns a"
)
PERMISSION_PROBE += " && ip link add name c type bridge"

pytestmark = pytest.mark.timeout(2 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    for program in ("setpriv", "unshare", "ip", "minio"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed. `make test-cluster` installs it where it can")
    probe = subprocess.run([*UNSHARE_COMMAND, "sh", "-c", PERMISSION_PROBE], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"this user may not make network namespaces: {probe.stderr.strip()}")

    directory = tmp_path_factory.mktemp("hosts")
    for name in ("disk", "inputs", "keys", "logs", "results"):
        (directory / name).mkdir()
    for seed in range(8):
        write_las(directory / f"inputs/{seed}.laz", sample_randomly(compute_waves, 5000, 200, 0.03, seed))
    # This also compiles the kernels, which the workers then find in the cache.
    run_cli(
        "run",
        directory / "inputs",
        "-o",
        directory / "local.tif",
        "--store",
        directory / "store",
        *format_flags(**SETTINGS),
    )
    with (directory / "logs/client.log").open("w") as log:
        command = [*UNSHARE_COMMAND, sys.executable, "-m", "tests.cluster.scenario", directory]
        variables = make_environment(directory / "keys", directory / "disk")
        try:
            subprocess.run(
                command, env=variables, stdout=log, stderr=log, timeout=TIMEOUT_SECONDS, check=True
            )
        except subprocess.SubprocessError as error:
            logs = (f"--- {path.name}\n{path.read_text()[-4000:]}" for path in (directory / "logs").iterdir())
            pytest.fail("\n".join([str(error), *logs]), pytrace=False)
    observations = json.loads((directory / "observations.json").read_text())
    return SimpleNamespace(
        observations=observations,
        results=directory / "results",
        expected=read_heights(directory / "local.tif"),
    )


def strip_ports(addresses):
    return [address.rpartition(":")[0] for address in addresses]


def test_three_hosts_work_over_tls(job):
    assert strip_ports(job.observations["workers"]) == [
        f"tls://{ADDRESSES[f'worker-{n}']}" for n in (1, 2, 3)
    ]
    assert len(job.observations["tasks before the faults"]) == 3 and all(
        job.observations["tasks before the faults"].values()
    )


def test_disconnected_and_killed_workers_do_not_change_heights(job):
    assert job.observations["faults left"] == []
    assert strip_ports(job.observations["workers left"]) == [f"tls://{ADDRESSES['worker-3']}"]
    assert np.isfinite(job.expected).mean() > 0.9
    assert_allclose(read_heights(job.results / "dem.tif"), job.expected, rtol=0, atol=0.001)


@pytest.mark.parametrize("name", ["dem.zarr", "client.zarr"])
def test_zarr_is_written_to_s3_or_to_the_client_disk(job, name):
    with xr.open_zarr(job.results / name, chunks=None) as dataset:
        assert_allclose(dataset.elevation, job.expected, rtol=0, atol=0.001)
    assert not list(job.results.rglob("terrafit-unfinished"))


def test_tiles_require_storage_that_workers_can_access(job):
    assert_allclose(read_heights(job.results / "dem.vrt"), job.expected, rtol=0, atol=0.001)
    assert "cannot access the directory of client.vrt" in job.observations["local tiles error"]


def test_temporary_store_is_rejected_before_any_task_runs(job):
    assert "workers cannot see the temporary store" in job.observations["temporary store"]
    assert job.observations["tasks before the error"] == 0
