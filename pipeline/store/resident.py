"""Arrays that a short run without a store holds in memory, in place of writing them and reading them back.

They are registered by the store's root, since tasks and caches construct their own `Files`.
"""

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np

# This holds 14 million points, and keeps a job on two cores under 1 GB. Further arrays are written.
MAX_RESIDENT_BYTES = 320 << 20


class ResidentArrays:
    """Arrays by their names in a store, of at most `max_bytes` in total."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._arrays, self._lock = max_bytes, dict[str, np.ndarray](), threading.Lock()

    def add(self, name: str, values: np.ndarray) -> bool:
        """Hold `values`, which must not change afterwards, as `name`. Return False if they do not fit."""
        with self._lock:
            if fits := sum(array.nbytes for array in (values, *self._arrays.values())) <= self.max_bytes:
                self._arrays[name] = values
        return fits

    def get(self, name: str) -> np.ndarray | None:
        """Return the array `name`, or None if it is not held."""
        return self._arrays.get(name)

    def pop_directory(self, directory: str) -> dict[str, np.ndarray]:
        """Remove and return the arrays under `directory`, by name. The store's own directory is ""."""
        with self._lock:
            names = [name for name in self._arrays if not directory or name.startswith(f"{directory}/")]
            return {name: self._arrays.pop(name) for name in names}

    def rename_directory(self, source: str, target: str) -> None:
        """Move the arrays under the directory `source` to the directory `target`."""
        for name, values in self.pop_directory(source).items():
            self._arrays[target + name.removeprefix(source)] = values


_by_root: dict[Hashable, ResidentArrays] = {}


def get_resident_arrays(root: Hashable) -> ResidentArrays:
    """Return the arrays of the store at `root`. Outside `hold_arrays`, it has none and accepts none."""
    return _by_root.get(root) or ResidentArrays(0)


@contextmanager
def hold_arrays(root: Hashable, max_bytes: float) -> Iterator[None]:
    """Let the store at `root` hold up to `max_bytes`, within MAX_RESIDENT_BYTES, until the block ends."""
    _by_root[root] = ResidentArrays(int(min(max_bytes, MAX_RESIDENT_BYTES)))
    try:
        yield
    finally:
        del _by_root[root]
