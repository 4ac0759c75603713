"""Starting workers through a batch queue, and detecting that their jobs have ended.

The scheduler is exposed to the network, so all connections use TLS. dask-jobqueue never polls the queue, and
would wait indefinitely for jobs that have ended.
"""

import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import dask
from distributed import Security, SpecCluster

from pipeline.errors import MAX_LISTED_ITEMS, TerrafitError
from pipeline.paths.presence import exists, is_dir
from pipeline.runtime.dashboard import LOOPBACK_OPTIONS
from pipeline.runtime.dask_settings import silence_logs
from pipeline.runtime.jobqueue_internals import close_key_files, get_job_ids, make_error_capture_options
from pipeline.settings.run import QueueSettings

# The interval between squeue calls, which SLURM administrators ask to be infrequent.
SLURM_POLL_SECONDS = 10.0


_CLUSTER_CLASS_PREFIXES = {"moab": "Moab", "htcondor": "HTCondor", "local": "Local"}


class QueueMonitor:
    """Detects ended jobs from the files that their scripts write to a shared `directory`, and from SLURM."""

    def __init__(self, queue: QueueSettings, directory: Path) -> None:
        self._queue, self._directory = queue, directory
        self.job_ids: list[str] = []
        self._last_worker_time = self._last_poll_time = time.monotonic()

    def make_prologue(self) -> list[str]:
        """Return Bash lines that copy a job's standard error to a file and record its exit status."""
        return [
            f'TERRAFIT_LOG="$(mktemp {shlex.quote(str(self._directory))}/job-XXXXXX)"',
            'exec 2> >(tee -a "$TERRAFIT_LOG" >&2)',
            """trap 'echo $? > "$TERRAFIT_LOG.ended"' EXIT""",
        ]

    def check_jobs(self, worker_count: int) -> None:
        """Raise ConnectionError if `worker_count` is 0, and every job has ended or the wait has timed out."""
        queue, now = self._queue, time.monotonic()
        if worker_count:
            self._last_worker_time = now
        elif len(list(self._directory.glob("job-*.ended"))) >= queue.jobs or self._is_slurm_queue_empty(now):
            raise ConnectionError(
                f"Every worker's job in {queue.kind} has ended. {self._read_log_tail()}\n"
                "Correct the [cluster] table, then run the same command to resume."
            )
        elif now - self._last_worker_time > 60 * queue.wait_minutes:
            raise ConnectionError(
                f"No worker from {queue.kind} has connected in {queue.wait_minutes:g} minutes. "
                f"{self._read_log_tail()}\nCheck that the nodes can reach this host, or raise wait_minutes "
                "in the [cluster] table."
            )

    def _is_slurm_queue_empty(self, now: float) -> bool:
        """Return whether SLURM lists none of the jobs, polling at most once in SLURM_POLL_SECONDS.

        A job writes no file if it is cancelled, or if its node cannot start it or access the directory.
        """
        if self._queue.kind != "slurm" or not self.job_ids or now < self._last_poll_time + SLURM_POLL_SECONDS:
            return False
        self._last_poll_time, command = now, ["squeue", "--noheader", "--jobs", ",".join(self.job_ids)]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=SLURM_POLL_SECONDS)
        except OSError, subprocess.TimeoutExpired:
            return False
        return "Invalid job id" in result.stderr if result.returncode else not result.stdout.strip()

    def _read_log_tail(self) -> str:
        """Return the exit status and last errors of the job that wrote last."""
        if not (logs := list(self._directory.glob("job-??????"))):
            return "They left no message: see the queue's own logs and log_directory."
        log = max(logs, key=lambda log: log.stat().st_mtime)
        status = (
            f" (exit status {end.read_text().strip()})" if exists(end := log.with_suffix(".ended")) else ""
        )
        lines = log.read_text(errors="replace").strip().splitlines()[-MAX_LISTED_ITEMS:] or ["nothing"]
        return f"The last one{status} said:\n" + "\n".join(f"  {line}" for line in lines)


@contextmanager
def start_queue_cluster(
    queue: QueueSettings, scheduler_options: dict[str, Any]
) -> Iterator[tuple[SpecCluster, QueueMonitor]]:
    """Submit the jobs that `queue` describes, and yield their cluster and its monitor.

    `scheduler_options` override Dask's configuration, and are overridden by those in `queue`.
    """
    module = import_module(f"dask_jobqueue.{queue.kind}")
    cluster_class = getattr(module, f"{_CLUSTER_CLASS_PREFIXES.get(queue.kind, queue.kind.upper())}Cluster")
    options = {name.replace("-", "_"): value for name, value in (queue.model_extra or {}).items()}
    # dask-jobqueue reads its configuration only for arguments that are None, so those set here are merged.
    configured = _get_option(queue, options, "scheduler_options") or {}
    scheduler_options = configured | scheduler_options | options.pop("scheduler_options", {})
    if reserved := {"security", "protocol"} & {*options, *scheduler_options}:
        raise TerrafitError(
            f"[cluster] always uses TLS with keys of its own. Remove {min(reserved)} from it, or from the "
            "scheduler-options of Dask's jobqueue configuration."
        )
    arguments = [
        "--preload",
        "pipeline.runtime.process",
        "--no-dashboard",
        "--dashboard-address",
        LOOPBACK_OPTIONS["dashboard_address"],
    ]
    # `extra` and `env_extra` are dask-jobqueue's former names, which it still reads.
    arguments += (
        _get_option(queue, options, "worker_extra_args") or _get_option(queue, options, "extra") or ()
    )
    options["worker_extra_args"] = arguments
    shared_directory = (
        Path(_get_option(queue, options, "shared_temp_directory") or ".").expanduser().absolute()
    )
    options.pop("shared_temp_directory", None)
    if not is_dir(shared_directory):
        raise TerrafitError(
            f"The shared_temp_directory {shared_directory} is not a directory. Create it, "
            "or set another in "
            "[cluster]."
        )
    errors: list[Exception] = []
    # The workers read their key from a directory that only this user can access.
    with (
        tempfile.TemporaryDirectory(prefix=".terrafit-keys-", dir=shared_directory) as key_directory,
        ExitStack() as stack,
    ):
        if "silence_logs" not in options:
            stack.enter_context(silence_logs())
        monitor = QueueMonitor(queue, Path(key_directory))
        if _uses_bash(queue, options):
            prologue = options.pop("env_extra", None) or _get_option(queue, options, "job_script_prologue")
            prologue = prologue or _get_option(queue, options, "env_extra")
            options["job_script_prologue"] = [*monitor.make_prologue(), *(prologue or ())]
        try:
            cluster = cluster_class(
                security=Security.temporary(),
                shared_temp_directory=key_directory,
                scheduler_options=scheduler_options,
                **make_error_capture_options(cluster_class, errors) | {"silence_logs": False} | options,
            )
        except (ValueError, TypeError, RuntimeError) as error:
            raise _make_submission_error(queue, error) from None
        close_key_files(cluster, stack)
        with cluster:
            cluster.scale(jobs=queue.jobs)
            cluster.sync(_wait_for_submission, cluster)
            if errors:
                raise _make_submission_error(queue, errors[0])
            monitor.job_ids = get_job_ids(cluster)
            yield cluster, monitor


def _get_option(queue: QueueSettings, options: dict[str, Any], name: str) -> Any:
    """Return the option `name` as dask-jobqueue would: from `options`, or else Dask's configuration."""
    return options.get(
        name, dask.config.get(f"jobqueue.{options.get('config_name', queue.kind)}.{name}", None)
    )


def _uses_bash(queue: QueueSettings, options: dict[str, Any]) -> bool:
    """Return whether Bash runs the job script. HTCondor and the local runner extract its command."""
    return queue.kind not in ("htcondor", "local") and "bash" in (
        _get_option(queue, options, "shebang") or ""
    )


async def _wait_for_submission(cluster: SpecCluster) -> None:
    await cluster


def _make_submission_error(queue: QueueSettings, error: Exception) -> TerrafitError:
    cause = str(error).rpartition("stderr:")[2].partition("job_kwargs=")[0].strip()
    return TerrafitError(f"Cannot start workers through {queue.kind}: {cause} Correct the [cluster] table.")
