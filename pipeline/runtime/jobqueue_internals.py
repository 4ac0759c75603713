"""Every use of the private parts of dask-jobqueue. A queue's workers start without any of them."""

from contextlib import ExitStack
from typing import Any

from distributed.deploy import spec


def make_error_capture_options(cluster_class: Any, errors: list[Exception]) -> dict[str, Any]:
    """Return options for `cluster_class` that make its jobs append submission errors to `errors`.

    Without them, Dask only logs a rejected job and keeps waiting. They are empty if the job class cannot be
    extended.
    """
    job_class: Any = getattr(cluster_class, "job_cls", None)
    process_class: Any = getattr(spec, "ProcessInterface", None)
    if not all(hasattr(base, method) for base in (job_class, process_class) for method in ("start", "close")):
        return {}

    class ErrorCapturingJob(job_class):  # type: ignore[misc]  # The base class is known only at run time.
        async def start(self) -> None:
            try:
                await super().start()
            except Exception as error:  # The local runner raises a plain Exception.
                errors.append(error)
                await process_class.start(self)

        async def close(self) -> None:
            # The cluster asserts that each job still in memory is marked as closed.
            await super().close()
            await process_class.close(self)

    return {"job_cls": ErrorCapturingJob}


def get_job_ids(cluster: Any) -> list[str]:
    """Return the queue's IDs of the jobs of `cluster`, or an empty list if they are unavailable."""
    return [str(job.job_id) for job in cluster.workers.values() if getattr(job, "job_id", None)]


def close_key_files(cluster: Any, stack: ExitStack) -> None:
    """Make `stack` close the key files of `cluster` before their directory is removed.

    Otherwise dask-jobqueue deletes them on garbage collection, and reports that they are missing.
    """
    for name, file in vars(cluster).items():
        if name.startswith("_job_") and hasattr(file, "close"):
            stack.callback(file.close)
