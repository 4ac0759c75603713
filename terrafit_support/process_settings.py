"""Temporary changes to process-wide settings, from threads that may overlap."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from threading import RLock
from typing import Any

lazy from threadpoolctl import ThreadpoolController

_LOCK = RLock()
_HOLDERS: Counter[Hashable] = Counter()
_UNDO: dict[Hashable, ExitStack] = {}


@contextmanager
def hold_setting(setting: Hashable, change: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Enter `change()` for the first holder of `setting`, and leave it when the last holder leaves.

    If each thread saved and restored the setting itself, the second would save the first one's value,
    and might restore that for good.
    """
    with _LOCK:
        if not _HOLDERS[setting]:
            undo = ExitStack()
            undo.enter_context(change())
            _UNDO[setting] = undo
        _HOLDERS[setting] += 1
    try:
        yield
    finally:
        with _LOCK:
            _HOLDERS[setting] -= 1
            if not _HOLDERS[setting]:
                del _HOLDERS[setting]
                _UNDO.pop(setting).close()


@contextmanager
def override_setting(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    """Call `write(value)`, and on exit restore the value that `read()` returned beforehand."""
    previous = read()
    write(value)
    try:
        yield
    finally:
        write(previous)


@contextmanager
def limit_blas_threads() -> Iterator[int]:
    """Limit each loaded BLAS to one thread. Yield their minimum previous count: 1 if already limited."""
    libraries = _find_blas_libraries(frozenset(sys.modules.keys() & {"numpy", "scipy.linalg"}))
    with ExitStack() as stack:
        with _LOCK:
            count = min((library.get_num_threads() or 1 for library in libraries), default=1)
            # Each library is held by itself, because SciPy's may be loaded while NumPy's is held.
            for library in libraries:
                change = partial(override_setting, library.get_num_threads, partial(_set_threads, library), 1)
                stack.enter_context(hold_setting(("blas", library.filepath), change))
        yield count


def _set_threads(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # Recent threadpoolctl ignores other threads until this one lets go, and the last holder may be another.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@cache
def _find_blas_libraries(_imported_modules: frozenset[str]) -> list[Any]:
    """Find the loaded BLAS libraries. That is slow, so `_imported_modules` serves as a cache key."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)
