"""Dask's dashboard and performance report, and the job status page that the scheduler serves at /job."""

import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import dask
from distributed import Client, performance_report
from tornado import web

from pipeline.paths.outputs import open_draft
from pipeline.runtime.distributed_internals import add_routes
from pipeline.runtime.progress import Progress
from terrafit_support.process_settings import hold_setting

# Schedulers and workers start an HTTP server even without a dashboard, by default on every interface.
LOOPBACK_OPTIONS = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}

POLL_SECONDS = 0.5  # The interval between checks for workers, and between a job's status messages.
# A task or a job that reports nothing for this long is given up. A heuristic: longer than a task should take.
RESPONSE_TIMEOUT_SECONDS = 60.0
EXTENSION_NAME = "terrafit-jobs"

JobStatuses = dict[str, tuple[float, dict[str, Any]]]  # The time and content of each job's latest status.


def make_scheduler_options(address: str | None) -> dict[str, Any]:
    """Return a scheduler's options. With an `address`, [HOST:]PORT, the dashboard starts immediately."""
    host, _, port = (address or "0").rpartition(":")
    return {"dashboard": bool(address), "dashboard_address": f"{host or '127.0.0.1'}:{port}"}


def get_dashboard_url(client: Client, address: str) -> str:
    """Return the URL of the dashboard of `client` at `address`. Dask's link may name another interface."""
    host = make_scheduler_options(address)["dashboard_address"].rpartition(":")[0]
    return f"http://{host}:{client.scheduler_info()['services']['dashboard']}/status"


@contextmanager
def record_performance_report(client: Client, path: Path) -> Iterator[None]:
    """If the block succeeds, save the performance report of `client` to `path`, as self-contained HTML."""
    with open_draft(path) as draft:
        report = performance_report(str(draft), mode="inline")
        with _set_current_client(client):
            report.__enter__()
        yield
        with _set_current_client(client):
            report.__exit__(None, None, None)


@contextmanager
def _set_current_client(client: Client) -> Iterator[None]:
    """Make `client` the current one. Dask then changes its `scheduler` setting for the whole process."""
    with (
        hold_setting("dask scheduler", lambda: dask.config.set(scheduler="dask.distributed")),
        client.as_current(),
    ):
        yield


@contextmanager
def publish_status(client: Client, progress: Progress) -> Iterator[bool]:
    """Send `progress.status` to the scheduler of `client` periodically. Yield whether it serves /job."""
    job_id, ended = uuid.uuid4().hex, threading.Event()

    def send(status: dict[str, Any] | None) -> bool:
        # Ignore errors: the job reports a lost scheduler itself, and can run on one that rejects the page.
        with suppress(Exception, CancelledError):
            return client.status == "running" and client.run_on_scheduler(_receive_status, job_id, status)
        return False

    def send_periodically() -> None:
        while not ended.wait(POLL_SECONDS):
            send(progress.status.to_json())
        send(None)

    is_served = send(progress.status.to_json())
    (sender := threading.Thread(target=send_periodically, name="terrafit-job-page", daemon=True)).start()
    try:
        yield is_served
    finally:
        ended.set()
        sender.join(POLL_SECONDS)


def _receive_status(job_id: str, status: dict[str, Any] | None, dask_scheduler: Any) -> bool:
    """On the scheduler, store the `status` of `job_id`, or remove the job if `status` is None."""
    if EXTENSION_NAME not in dask_scheduler.extensions:
        jobs: JobStatuses = {}
        if not add_routes(
            dask_scheduler, [("/job", _JobPageHandler), (r"/job\.json", _JobStatusHandler, {"jobs": jobs})]
        ):
            return False
        dask_scheduler.extensions[EXTENSION_NAME] = jobs
    jobs = dask_scheduler.extensions[EXTENSION_NAME]
    if status is None:
        jobs.pop(job_id, None)
    else:
        jobs[job_id] = time.monotonic(), status
    return True


class _JobPageHandler(web.RequestHandler):
    def get(self) -> None:
        self.write(files("pipeline.runtime").joinpath("job_page.html").read_text(encoding="utf-8"))


class _JobStatusHandler(web.RequestHandler):
    def initialize(self, jobs: JobStatuses) -> None:
        self.jobs = jobs

    def get(self) -> None:
        cutoff = time.monotonic() - RESPONSE_TIMEOUT_SECONDS
        self.write({"jobs": [status for sent_time, status in self.jobs.values() if sent_time > cutoff]})
