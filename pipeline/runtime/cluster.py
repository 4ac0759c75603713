"""Connecting to or starting the Dask cluster. Threads and local processes listen on loopback only."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from distributed import Client, Nanny, Scheduler, SpecCluster, Worker, default_client

from pipeline.errors import TerrafitError, emit_notice
from pipeline.paths.presence import is_file
from pipeline.paths.reservation import plan_file, reserve_paths
from pipeline.runtime import dashboard
from pipeline.runtime.budget import PROCESS_BYTES, estimate_task_memory, format_bytes, select_thread_count
from pipeline.runtime.dashboard import LOOPBACK_OPTIONS, POLL_SECONDS
from pipeline.runtime.dask_settings import disable_profiler, preserve_environment, silence_logs
from pipeline.runtime.distributed_internals import disable_message_batching, serve_dashboard_on_demand
from pipeline.runtime.process import shorten_switch_interval
from pipeline.runtime.progress import Progress
from pipeline.runtime.queue import QueueMonitor
from pipeline.settings import Settings
from terrafit_support.process_settings import limit_blas_threads
lazy from pipeline.runtime.queue import start_queue_cluster


@contextmanager
def connect(settings: Settings, progress: Progress) -> Iterator[Client]:
    """Yield a Dask client.

    It is that of the cluster in `settings`, or else the caller's default client, or else that of a local
    cluster.
    """
    with ExitStack() as stack:
        if report := settings.performance_report:
            stack.enter_context(
                reserve_paths([], [plan_file(report, [".html"])], [], overwrite=settings.overwrite)
            )
        monitor = None
        if client := _find_existing_client(settings, stack):
            address = client.dashboard_link
        else:
            cluster, monitor = _start_cluster(settings, stack)
            client = stack.enter_context(Client(cluster, set_as_default=False))
            if settings.dashboard:
                address = dashboard.get_dashboard_url(client, settings.dashboard)
            else:
                address = serve_dashboard_on_demand(cluster.scheduler)
            if client.scheduler.address.startswith("inproc://"):
                disable_message_batching(client, cluster)
        has_job_page = stack.enter_context(dashboard.publish_status(client, progress))
        if address:
            address = re.sub("/status$", "/job", address) if has_job_page else address
            progress.log_message(f"dashboard: {address}")
        if settings.has_remote_workers:
            _wait_for_workers(client, settings, progress, monitor)
        if monitor:
            stack.enter_context(_monitor_queue(client, monitor))
        if report:
            stack.enter_context(dashboard.record_performance_report(client, report))
        stack.enter_context(limit_blas_threads())
        yield client


def _find_existing_client(settings: Settings, stack: ExitStack) -> Client | None:
    if settings.client is not None:
        if not isinstance(settings.client, Client):
            raise TerrafitError(f"client must be a Dask Client, not {settings.client!r}. Use scheduler.")
        return settings.client
    if scheduler := settings.scheduler:
        is_scheduler_file = ":" not in scheduler or is_file(Path(scheduler))
        # Dask would wait for a missing file for ever.
        if is_scheduler_file and not is_file(Path(scheduler)):
            raise TerrafitError(f"There is no scheduler file {scheduler}. Give one, or tcp://HOST:PORT.")
        try:
            options = {"scheduler_file" if is_scheduler_file else "address": scheduler}
            connected: Client = stack.enter_context(Client(**options, set_as_default=False))
            return connected
        except (OSError, ValueError, TypeError) as error:
            raise TerrafitError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from None
    client = None
    if not (settings.workers or settings.cluster):
        with suppress(ValueError):
            client = default_client()
    if client and settings.dashboard:
        raise TerrafitError(
            f"The setting dashboard (--dashboard) = {settings.dashboard} has no effect on the default Dask "
            f"client, whose dashboard is at {client.dashboard_link}. Remove it, or give workers."
        )
    return client


def _start_cluster(settings: Settings, stack: ExitStack) -> tuple[SpecCluster, QueueMonitor | None]:
    scheduler = dashboard.make_scheduler_options(settings.dashboard)
    if settings.cluster and not settings.workers:
        return stack.enter_context(start_queue_cluster(settings.cluster, scheduler))
    # No memory limit: a worker would pause on counting the caller's own arrays. Task sizes bound memory.
    thread_count, options = select_thread_count(settings), LOOPBACK_OPTIONS | {"memory_limit": 0}
    stack.enter_context(silence_logs())
    if settings.workers:
        stack.enter_context(preserve_environment())
        network: dict[str, Any] = {"protocol": "tcp://", "host": "127.0.0.1"}
        options |= network | {
            "nthreads": 1,
            "silence_logs": logging.CRITICAL,
            "preload": ["pipeline.runtime.process"],
        }
        scheduler, workers = (
            scheduler | network | {"port": 0},
            [{"cls": Nanny, "options": options}] * thread_count,
        )
    else:
        stack.enter_context(shorten_switch_interval())
        if not (settings.performance_report or settings.dashboard):
            stack.enter_context(disable_profiler())
        network = {"protocol": "inproc://"}
        options |= network | {"nthreads": thread_count}
        scheduler, workers = scheduler | network, [{"cls": Worker, "options": options}]
    try:
        cluster = SpecCluster(
            scheduler={"cls": Scheduler, "options": scheduler},
            workers=dict(enumerate(workers)),
        )
    except RuntimeError as error:
        if not settings.dashboard:
            raise
        raise TerrafitError(f"Cannot serve the dashboard at {settings.dashboard}. {error}") from None
    return stack.enter_context(cluster), None


@contextmanager
def _monitor_queue(client: Client, monitor: QueueMonitor) -> Iterator[None]:
    """If the queue's last job ends in the block, close `client` to cancel its tasks, and raise the cause."""
    ended, failures = threading.Event(), list[ConnectionError]()
    cluster: Any = client.cluster

    def poll_queue() -> None:
        while not (failures or ended.wait(POLL_SECONDS)):
            try:
                monitor.check_jobs(len(cluster.scheduler.workers))
            except ConnectionError as failure:
                failures.append(failure)
                client.close()

    (thread := threading.Thread(target=poll_queue, daemon=True)).start()
    try:
        yield
    except Exception:
        if failures:
            raise failures[0] from None
        raise
    finally:
        ended.set()
        thread.join()


def _wait_for_workers(
    client: Client, settings: Settings, progress: Progress, monitor: QueueMonitor | None
) -> None:
    """Wait for the first worker, and issue a notice if a worker has too little memory."""
    if not client.nthreads():
        progress.log_message("waiting for the first worker")
    while not client.nthreads():
        time.sleep(POLL_SECONDS)
        if monitor:
            monitor.check_jobs(len(client.nthreads()))
    for worker in client.scheduler_info()["workers"].values():
        required_bytes = PROCESS_BYTES + worker["nthreads"] * estimate_task_memory(settings)
        if 0 < (limit := worker["memory_limit"] or 0) < required_bytes:
            emit_notice(
                f"A worker has {format_bytes(limit)} of memory, and its tasks may need "
                f"{format_bytes(required_bytes)}. Give it more, or fewer threads."
            )
            return
