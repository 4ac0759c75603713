"""The process's command line, and its tuning of garbage collection, the allocator, threads and signals."""

import atexit
import ctypes
import gc
import mmap
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

lazy import dask
lazy import psutil
lazy from tornado.ioloop import PeriodicCallback

from pipeline.paths.redaction import redact_secrets
from terrafit_support.process_settings import hold_setting, override_setting

# How long a thread waits before it requests the GIL. Python's 5 ms is longer than most kernels run, so this
# is well below that. The exact value is a heuristic.
SWITCH_INTERVAL_SECONDS = 2e-4
# Allocations between garbage collections. Imports create about 300,000 long-lived objects, which Python's
# default of 700 would scan many times. With this value a short job runs no collection.
ALLOCATIONS_PER_COLLECTION = 400_000
# Option numbers from glibc's malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX, M_ARENA_MAX = -1, -2, -4, -8
# Retain freed memory for the next task: never trim the heap, never mmap an array, and share one arena between
# threads. These three values are the options' limits. The heap grows by 64 MiB at a time, a round number.
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 2**31 - 1, M_TOP_PAD: 1 << 26, M_MMAP_MAX: 0, M_ARENA_MAX: 1}
HUGE_PAGE_BYTES = 1 << 30  # The part of the heap that uses huge pages, enough for a few threads.
# A worker with a memory limit releases freed memory while its RSS exceeds this fraction of the limit. Dask
# spills at 0.7 and pauses at 0.8.
RELEASE_FRACTION = 0.5

_command: ContextVar[str | None] = ContextVar("command", default=None)


def configure_process() -> None:
    """Permanently tune garbage collection and the allocator. Call only in the command or a worker."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    _configure_allocator()
    # Tasks use one thread each, and the idle threads that OpenBLAS starts would spin for a while.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _configure_allocator() -> None:
    """Stop glibc from returning each task's arrays to the system. With another C library, do nothing."""
    with suppress(AttributeError):
        for option, value in MALLOC_OPTIONS.items():
            _load_glibc().mallopt(option, value)
        _request_huge_pages(_load_glibc())


def _request_huge_pages(libc: Any) -> None:
    """Grow the heap without touching it, and request pages of 2 MiB for it instead of 4 KiB."""
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(HUGE_PAGE_BYTES)):
        aligned = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(aligned, ctypes.c_size_t(HUGE_PAGE_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _load_glibc() -> Any:
    """Return the C library if it is glibc, and otherwise None."""
    with suppress(OSError):
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
            return libc
    return None


def _schedule_heap_trimming(memory_limit: int) -> None:
    """Release freed memory near `memory_limit` bytes, or Dask would pause the worker indefinitely."""
    process, libc = psutil.Process(), _load_glibc()

    def release() -> None:
        if process.memory_info().rss > RELEASE_FRACTION * memory_limit:
            libc.malloc_trim(0)

    if libc:
        interval = dask.utils.parse_timedelta(dask.config.get("distributed.worker.memory.monitor-interval"))
        PeriodicCallback(release, 1000 * interval).start()


def handle_signal(signal_number: int, handler: Callable[[int, Any], Any] | signal.Handlers) -> None:
    """Set the `handler` of `signal_number`.

    Do nothing outside the main thread, or if the system lacks the signal.
    """
    with suppress(ValueError, OSError):
        signal.signal(signal_number, handler)


def get_exit_status(interrupt: KeyboardInterrupt) -> int:
    """Return the shell's exit status for `interrupt`, whose argument is a signal number (default SIGINT)."""
    return 128 + (interrupt.args or [signal.SIGINT])[0]


def dask_setup(worker: Any) -> None:
    """Configure a `worker` that preloads this module. It ignores Ctrl-C, as the job stops its workers."""
    configure_process()
    if limit := worker.memory_manager.memory_limit:
        _schedule_heap_trimming(limit)
    handle_signal(signal.SIGINT, signal.SIG_IGN)


def shorten_switch_interval() -> AbstractContextManager[None]:
    """Shorten Python's switch interval, so that a thread that returns from a kernel soon gets the GIL."""
    return hold_setting(
        "switch interval",
        partial(override_setting, sys.getswitchinterval, _set_switch_interval, SWITCH_INTERVAL_SECONDS),
    )


def _set_switch_interval(seconds: float) -> None:
    # Python truncates to whole microseconds, so a value that it gave may come back one lower.
    sys.setswitchinterval(seconds + 1e-7)


@contextmanager
def record_invocation(arguments: Sequence[str]) -> Iterator[None]:
    """Record the `arguments` of the `terrafit` command, without credentials, while the block runs."""
    token = _command.set(shlex.join(["terrafit", *redact_secrets(list(arguments))]))
    try:
        yield
    finally:
        _command.reset(token)


def get_command_line() -> str | None:
    """Return the running command without credentials, or None if terrafit was called from Python."""
    return _command.get()
