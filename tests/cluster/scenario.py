"""The client process of test_hosts.py: start the servers, run the jobs, and save the results."""

import json
import shutil
import sys
from pathlib import Path

import boto3
from botocore.exceptions import ClientError
from distributed import Client

import terrafit
from pipeline.runtime.progress import LogProgress
from pipeline.settings import Settings
from pipeline.workflows.run import run_pipeline
from tests.cluster import hosts
from tests.cluster.hosts import ADDRESSES, MINIO_PORT, SCHEDULER_PORT
from tests.pipeline import support
from tests.pipeline.servers import DASK, SMALL_TILES, wait_until

# These settings give at least 16 fitted tiles, and four raster blocks.
SETTINGS = SMALL_TILES | {"chunk_size": 5000, "resolution": 0.1}
SCHEDULER_ADDRESS = f"tls://{ADDRESSES['scheduler']}:{SCHEDULER_PORT}"
NO_DASHBOARD_FLAGS = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")


class FaultInjector(LogProgress):
    """Calls each stage's function in `faults` when its first task finishes, while the others are running."""

    def __init__(self, faults):
        super().__init__(verbose=True)
        self.faults = faults

    def track(self, stage, finished, total):
        for item in super().track(stage, finished, total):
            if total > 6 and (fault := self.faults.pop(stage, None)):
                fault()
            yield item


def start_servers(directory):
    """Start MinIO, the scheduler and the workers, and return the workers' processes by host name."""

    def start_on_host(host, *command):
        return hosts.start_process(host, directory / "disk", directory / "logs", *command)

    minio_flags = ("--address", f"{ADDRESSES['minio']}:{MINIO_PORT}", "--certs-dir", directory / "keys")
    minio = start_on_host("minio", "minio", "server", "objects", *minio_flags)
    scheduler = start_on_host(
        "scheduler", *DASK, "scheduler", "--host", SCHEDULER_ADDRESS, *NO_DASHBOARD_FLAGS
    )
    worker_flags = (
        "--nthreads",
        1,
        "--no-nanny",
        "--memory-limit",
        0,
        "--interface",
        "eth0",
        *NO_DASHBOARD_FLAGS,
    )
    hosts.wait_for_port("scheduler", SCHEDULER_PORT, scheduler)
    workers = {
        host: start_on_host(host, *DASK, "worker", SCHEDULER_ADDRESS, *worker_flags)
        for host in hosts.HOST_NAMES[3:]
    }
    hosts.wait_for_port("minio", MINIO_PORT, minio)
    return workers


def make_bucket(s3):
    """Create the bucket with the client `s3`, or return None if MinIO is not yet initialized."""
    try:
        return s3.create_bucket(Bucket="survey")
    except ClientError as error:
        assert "NotInitialized" in str(error), error


def main(directory):
    hosts.create_hosts(directory / "disk")
    workers, s3, results = start_servers(directory), boto3.client("s3"), directory / "results"
    wait_until(lambda: make_bucket(s3))
    for path in (directory / "inputs").iterdir():
        s3.upload_file(path, "survey", f"inputs/{path.name}")
    with Client(SCHEDULER_ADDRESS, set_as_default=False) as client:
        client.wait_for_workers(3, timeout=120)
        observations = {"workers": sorted(client.nthreads())}
        try:
            terrafit.fit("s3://survey/inputs/*.laz", client=client)
        except terrafit.TerrafitError as error:
            observations["temporary store"] = str(error)
        observations["tasks before the error"] = sum(get_executed_counts(client).values())

        def disconnect_worker():
            observations["tasks before the faults"] = get_executed_counts(client)
            hosts.disconnect_host("worker-1")

        injector = FaultInjector({"fit level 0": workers["worker-2"].kill, "sort": disconnect_worker})
        settings = Settings.load(scheduler=SCHEDULER_ADDRESS, **SETTINGS)
        run_pipeline(
            ["s3://survey/inputs/*.laz"],
            Path("s3://survey/out/dem.tif"),
            "s3://survey/store",
            settings,
            injector,
        )
        observations |= {"faults left": list(injector.faults), "workers left": list(client.nthreads())}

    grid_arguments = (
        "grid",
        "s3://survey/store",
        "--scheduler",
        SCHEDULER_ADDRESS,
        "--resolution",
        0.1,
        "--layers",
        "elevation",
    )
    support.run_cli(*grid_arguments, "-o", "s3://survey/out/dem.zarr")
    support.run_cli(*grid_arguments, "-o", "s3://survey/out/dem.vrt", "--tiles", 1000)
    support.run_cli(*grid_arguments, "-o", "client.zarr")
    shutil.copytree("client.zarr", results / "client.zarr")
    observations["local tiles error"] = support.invoke_cli(
        *grid_arguments, "-o", "client.vrt", "--tiles", 1000
    ).stderr
    for entry in s3.list_objects_v2(Bucket="survey", Prefix="out/")["Contents"]:
        (path := results / entry["Key"].removeprefix("out/")).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file("survey", entry["Key"], path)
    (directory / "observations.json").write_text(json.dumps(observations))


def get_executed_counts(client):
    """Return the number of tasks that each worker of `client` has executed."""
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
