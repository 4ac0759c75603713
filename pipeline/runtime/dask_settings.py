"""Process-wide settings that a cluster changes while it runs. Concurrent jobs share each one."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import dask

from terrafit_support.process_settings import hold_setting


def silence_logs() -> AbstractContextManager[None]:
    """Suppress Dask's and Bokeh's logs, like Dask's option of this name. A job reports its own failures."""
    return hold_setting("dask logs", _raise_log_levels)


def disable_profiler() -> AbstractContextManager[None]:
    """Turn off the profiler, which holds the GIL to walk every thread's stack a hundred times a second."""
    return hold_setting(
        "dask profiler", lambda: dask.config.set({"distributed.worker.profile.enabled": False})
    )


def preserve_environment() -> AbstractContextManager[None]:
    """On exit, restore the variables, such as OMP_NUM_THREADS, that Dask sets for its workers."""
    return hold_setting("dask environment", _restore_environment)


@contextmanager
def _raise_log_levels() -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("distributed", "bokeh"):
            for handler in logging.getLogger(name).handlers:
                if isinstance(handler, logging.StreamHandler):
                    stack.callback(handler.setLevel, handler.level)
                    handler.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _restore_environment() -> Iterator[None]:
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ", {}), "PYTHONHASHSEED"]
    original = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in original.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
