"""Compiled kernels on disk: those that a wheel bundles, and those that are compiled on this machine.

Each overload is one file, named KERNEL-SIGNATURE-TARGET-STAMP.nbc. The last three fields are hashes: of the
argument types, of the compiler and the processor, and of the source. So a file is valid if it exists, and
processes can write concurrently, which Numba's own index files do not allow. It holds two pickles: the
signature, and the code.
"""

import hashlib
import logging
import os
import pickle
import random
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import llvmlite
import numba
lazy import filelock
lazy import typer

from terrafit_support import numba_internals
from terrafit_support.resources import count_cores
from terrafit_support.source_stamp import compute_source_stamp

BUNDLE_DIRECTORY = Path(__file__).with_name("compiled_kernels")  # Only a wheel has it.
# The microarchitecture levels of the x86-64 psABI that a wheel bundles, best first, with LLVM's features.
_V3_FEATURES = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
CPU_LEVELS = {
    "x86-64-v4": f"{_V3_FEATURES} avx512bw avx512cd avx512dq avx512f avx512vl",
    "x86-64-v3": _V3_FEATURES,
}
# Starting a compiler process costs about as much as compiling this many overloads.
MIN_OVERLOADS_PER_PROCESS = 10
# Longer than any compilation, so only a suspended process holds a lock for this long.
LOCK_TIMEOUT_SECONDS = 300
_UNCACHED_WARNING = "Kernels cannot be cached with this Numba, so each run compiles them. Try an older one."

_numba_config: Any = numba.config
_caches: dict[str, KernelCache] = {}  # By kernel name, for the modules that have been imported.
_submitted_names: set[str] = set()  # The kernels that this process has passed to compiler processes.
_is_compiler_process = False


def attach_cache(kernel: Any) -> None:
    """Keep the overloads of `kernel` on disk, until its file or one that it imports is edited."""
    try:
        kernel_cache = KernelCache(kernel)
        numba_internals.install_cache(kernel, kernel_cache)
        _caches[kernel_cache.name] = kernel_cache
    except OSError:
        pass  # The function has no source file.
    except numba_internals.INTERFACE_ERRORS:
        _warn_once(_UNCACHED_WARNING)


class KernelCache:
    """The files of one kernel. Numba calls the public methods, with a tuple of types as the `signature`."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self._function, self._compile_or_load = kernel, kernel.py_func, kernel.compile
        self.name = f"{self._function.__module__}.{self._function.__name__}"
        if self._function.__closure__:
            self.name += f"_{_compute_hash(numba_internals.serialize_closure(self._function))}"
        self._source_path = Path(self._function.__code__.co_filename)
        # Stamped at import, so that a later edit cannot be credited to the code that is in memory.
        self._stamp = _compute_hash(compute_source_stamp(str(self._source_path), self._function.__module__))

    @cached_property
    def cache_path(self) -> Path | None:
        """The directory for new files, or None if none is writable."""
        return numba_internals.find_writable_directory(self._function)

    def compile(self, signature: Any) -> Any:
        """Load or compile the overload for `signature`. If another process is compiling it, wait for that."""
        # Numba's lock comes first, as it does for a callee, or two threads could deadlock.
        with numba_internals.get_compiler_lock():
            if signature in self.kernel.overloads or self.has_file(key := self._format_key(signature)):
                return self._compile_or_load(signature)
            if self.cache_path is None:
                _warn_once("Each run compiles kernels, as no cache is writable. Set NUMBA_CACHE_DIR.")
                return self._compile_or_load(signature)
            _warn_once("Compiling kernels for this machine. Later runs will reuse them.")
            if not _is_compiler_process and self.name not in _submitted_names:
                _replace_unusable_bundle(key)
            with _hold_file_lock(self.cache_path / f"{key}.lock"):
                return self._compile_or_load(signature)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the overload for `signature`, loaded into `target_context`, or None if no file is usable."""
        for path in self._iterate_files(self._format_key(signature)):
            try:
                with path.open("rb") as file:
                    saved_signature, state = pickle.load(file), pickle.load(file)
            except OSError, EOFError, pickle.UnpicklingError, ImportError, AttributeError:
                continue  # The file is damaged, or names a type that has moved.
            try:
                if saved_signature == signature:  # Two classes of tuple may have the same name.
                    return numba_internals.rebuild_overload(state, target_context)
            except numba_internals.INTERFACE_ERRORS:
                _warn_once(_UNCACHED_WARNING)
        return None

    def save_overload(self, signature: Any, overload: Any) -> None:
        """Write `overload` atomically, and delete this kernel's files for other versions of the source."""
        if self.cache_path is None:
            return
        target, temporary_path = _list_targets()[0], self.cache_path / f"{uuid.uuid4().hex}.tmp"
        try:
            for path in self.cache_path.glob(f"{self.name}-*-{target}-*.nbc"):
                if not path.stem.endswith(self._stamp):
                    path.unlink(missing_ok=True)
            if data := numba_internals.serialize_overload(signature, overload):
                temporary_path.write_bytes(data)
                temporary_path.replace(
                    self.cache_path / f"{self._format_key(signature)}-{target}-{self._stamp}.nbc"
                )
        except OSError as error:
            _warn_once(f"Compiled kernels could not be saved: {error.strerror}.")
        except numba_internals.INTERFACE_ERRORS:
            _warn_once(_UNCACHED_WARNING)
        finally:
            with suppress(OSError):
                temporary_path.unlink()

    def has_file(self, key: str) -> bool:
        """Return whether the overload `key` has a current file that this processor can run."""
        return any(self._iterate_files(key))

    def _iterate_files(self, key: str) -> Iterator[Path]:
        for directory in self._iterate_directories():
            for target in _list_targets():
                if os.access(path := directory / f"{key}-{target}-{self._stamp}.nbc", os.R_OK):
                    yield path

    def _iterate_directories(self) -> Iterator[Path]:
        yield BUNDLE_DIRECTORY
        if not _numba_config.CACHE_DIR:
            yield self._source_path.with_name("__pycache__")  # Even if it has since become read-only.
        if self.cache_path:
            yield self.cache_path

    def _format_key(self, signature: Any) -> str:
        type_names = map(str, signature) if isinstance(signature, tuple) else [str(signature)]
        return f"{self.name}-{_compute_hash(self._function.__code__.co_firstlineno, *type_names)}"


def list_supported_levels() -> list[str]:
    """Return the names in `CPU_LEVELS` whose features Numba may all use on this machine, best first."""
    features = numba_internals.get_compilation_target()[2].split(",")
    return [
        level for level, names in CPU_LEVELS.items() if all(f"+{name}" in features for name in names.split())
    ]


def get_overload_key(path: Path) -> str:
    """Return the KERNEL-SIGNATURE part of the name of the cache file `path`."""
    return path.name.rsplit("-", 2)[0]


def compile_in_parallel(paths: Sequence[Path], environment: Mapping[str, str]) -> None:
    """Compile the overloads in the cache files `paths` again, on all cores, and show a progress bar.

    The processes run with the variables `environment`, which can select another processor or cache directory.
    They skip any overload that fails.
    """
    process_count = min(count_cores(), max(len(paths) // MIN_OVERLOADS_PER_PROCESS, 1))
    # Each process must import the same files as this one. pip's build isolation would filter a PYTHONPATH.
    script = "import sys; sys.path[:] = sys.argv[1:]; "
    script += f"from {__name__} import _run_compiler_process as run; run()"
    command = [sys.executable, "-c", script, *sys.path]
    read_descriptor, write_descriptor = os.pipe()
    with ExitStack() as stack, os.fdopen(read_descriptor, "rb") as finished_lines:
        with os.fdopen(write_descriptor, "wb") as pipe:
            processes = []
            for _ in range(process_count):
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=pipe, stderr=subprocess.DEVNULL, env=environment
                )
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
        for process in processes:
            process.stdin.write(pickle.dumps(list(paths)))  # type: ignore[union-attr]
            process.stdin.flush()  # type: ignore[union-attr]
        finished: set[bytes] = set()
        with typer.progressbar(length=len(paths), label="Compiling", show_pos=True, file=sys.stderr) as bar:
            for line in finished_lines:
                bar.update(int(line not in finished))
                finished.add(line)


def _run_compiler_process() -> None:
    """Compile the overloads whose files are pickled on standard input, and print the index of each."""
    global _is_compiler_process
    _is_compiler_process = True
    tasks = list(enumerate(pickle.load(sys.stdin.buffer)))
    # Every process has the whole list and skips what is cached, so different orders balance the load.
    random.shuffle(tasks)
    for index, path in tasks:
        key = get_overload_key(path)
        name = key.rpartition("-")[0]
        # The signature may come from another Numba. A process that needs the overload reports any error.
        with suppress(Exception), path.open("rb") as file:
            import_module(name.rpartition(".")[0])
            if not _caches[name].has_file(key):
                _caches[name].compile(pickle.load(file))
        os.write(sys.stdout.fileno(), b"%d\n" % index)


def _replace_unusable_bundle(missing_key: str) -> None:
    """If the overload `missing_key` is bundled, compile every missing one of the imported kernels.

    That occurs with another Numba or processor than the bundle's, whose signatures are still the right ones.
    """
    paths = {get_overload_key(path): path for path in BUNDLE_DIRECTORY.glob("*.nbc")}
    if missing_key not in paths or count_cores() == 1:
        return
    caches = {key: kernel_cache for key in paths if (kernel_cache := _caches.get(key.rpartition("-")[0]))}
    _submitted_names.update(kernel_cache.name for kernel_cache in caches.values())
    # The lock stops each of a cluster's workers from starting a process on every core.
    if directory := numba_internals.find_writable_directory(attach_cache):
        with suppress(OSError), _hold_file_lock(directory / "compilation.lock"):
            missing_paths = [paths[key] for key in caches if not caches[key].has_file(key)]
            if len(missing_paths) > MIN_OVERLOADS_PER_PROCESS:
                compile_in_parallel(missing_paths, os.environ)


@contextmanager
def _hold_file_lock(path: Path) -> Iterator[None]:
    """Lock `path` if possible. The lock only prevents duplicate work, so a failure to get it is ignored."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path, LOCK_TIMEOUT_SECONDS, fallback_to_soft=False))
        yield
        with suppress(OSError):
            path.unlink()


@cache
def _list_targets() -> list[str]:
    """Return the hashes of the targets whose code this process can run. It compiles for the first."""
    triple, cpu_name, features = numba_internals.get_compilation_target()
    compiler = numba.__version__, llvmlite.__version__, EXTENSION_SUFFIXES[0], _numba_config.BOUNDSCHECK
    processors = [(cpu_name, features), *((level, "") for level in list_supported_levels())]
    return [_compute_hash(*compiler, triple, *processor) for processor in processors]


def _compute_hash(*values: Any) -> str:
    """Return a short hash of the `repr` of `values`."""
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("terrafit").warning(message)
