"""A site's dask-jobqueue configuration, combined with terrafit's options."""

import dask
import dask_jobqueue  # noqa: F401  (loads its default configuration)
import pytest

from pipeline.runtime.dashboard import LOOPBACK_OPTIONS
from pipeline.runtime.queue import start_queue_cluster
from pipeline.settings import Settings
from terrafit import TerrafitError


@pytest.fixture
def site_configuration(tmp_path, monkeypatch):
    """Configure SLURM as a site does. Its `sbatch` accepts each job and runs nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("sbatch", "scancel"):
        (tmp_path / name).write_text("#!/bin/sh\necho 7\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "site").mkdir()
    options = {
        "worker-extra-args": ["--lifetime", "55m"],
        "scheduler-options": {
            "host": "127.0.0.1",
            "allowed_failures": 17,
            "dashboard_address": "127.0.0.1:1",
        },
        "shared-temp-directory": str(tmp_path / "site"),
    }
    with dask.config.set({f"jobqueue.slurm.{name}": value for name, value in options.items()}):
        yield


def start_cluster(**table):
    return start_queue_cluster(
        Settings.load(cluster={"cores": 1, "memory": "2GB", **table}).cluster, LOOPBACK_OPTIONS
    )


@pytest.mark.usefixtures("site_configuration")
def test_the_site_configuration_applies(tmp_path):
    with start_cluster() as (cluster, _):
        script = cluster.job_script()
        assert "--lifetime 55m" in script and "--preload pipeline.runtime.process" in script
        assert f"--tls-key {tmp_path}/site/.terrafit-keys-" in script
        assert cluster.scheduler.allowed_failures == 17
        assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
        assert cluster.scheduler_spec["options"]["dashboard_address"] == LOOPBACK_OPTIONS["dashboard_address"]


@pytest.mark.usefixtures("site_configuration")
def test_the_table_overrides_the_site_configuration(tmp_path):
    with start_cluster(
        worker_extra_args=["--lifetime", "5m"],
        scheduler_options={"host": "127.0.0.1", "allowed_failures": 2},
        shared_temp_directory=str(tmp_path),
    ) as (cluster, _):
        script = cluster.job_script()
        assert "--lifetime 5m" in script and "55m" not in script
        assert f"--tls-key {tmp_path}/.terrafit-keys-" in script
        assert cluster.scheduler.allowed_failures == 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("scheduler-options", {"host": "127.0.0.1", "protocol": "tcp://"}, "Remove protocol"),
        ("shared-temp-directory", "absent", "absent is not a directory"),
    ],
)
@pytest.mark.usefixtures("site_configuration")
def test_an_unusable_site_configuration_is_refused(name, value, message):
    with (
        dask.config.set({f"jobqueue.slurm.{name}": value}),
        pytest.raises(TerrafitError, match=message),
        start_cluster(),
    ):
        pass
