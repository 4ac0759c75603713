"""Every use of Numba's private interfaces. If they change, each process compiles for itself.

Numba's public `cache=True` is no fallback: it would run stale code after an edit to another file.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

# What the functions here raise if Numba's private interfaces have changed.
INTERFACE_ERRORS = (ImportError, AttributeError, TypeError, ValueError)


def install_cache(kernel: Any, kernel_cache: Any) -> None:
    """Make `kernel` use the `compile`, `load_overload` and `save_overload` methods of `kernel_cache`."""
    # A cache must not be installed if it would fail at its first use.
    get_compiler_lock()
    get_compilation_target()
    _replace_attribute(kernel, "_cache", kernel_cache)
    _replace_attribute(kernel, "compile", kernel_cache.compile)


@cache
def get_compiler_lock() -> AbstractContextManager[None]:
    """Return the reentrant lock that a thread holds while Numba compiles or loads a function."""
    from numba.core.compiler_lock import global_compiler_lock

    return global_compiler_lock


@cache
def get_compilation_target() -> tuple[str, str, str]:
    """Return the LLVM triple, CPU name and CPU features, such as "+avx,-sha", that Numba compiles for."""
    from numba.core.registry import cpu_target

    triple, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, cpu_name, features


def find_writable_directory(function: Callable[..., Any]) -> Path | None:
    """Return the cache directory that Numba selects for `function`, or None if none is writable."""
    try:
        from numba.core.caching import FunctionCache

        return Path(FunctionCache(function).cache_path)
    except (RuntimeError, OSError, *INTERFACE_ERRORS):
        return None


def serialize_closure(function: Any) -> bytes:
    """Return the pickle of the free variables of `function`, which Numba compiles as constants."""
    from numba.core.serialize import dumps

    data: bytes = dumps([cell.cell_contents for cell in function.__closure__])
    return data


def serialize_overload(signature: Any, overload: Any) -> bytes | None:
    """Return the pickles of `signature` and `overload`, or None if that has addresses of this process."""
    from numba.core.serialize import dumps

    if overload.library.has_dynamic_globals:
        return None
    # The annotated source is a third of the size, and only `inspect_types` reads it.
    data: bytes = dumps(signature) + dumps(overload._replace(type_annotation=None)._reduce())
    return data


def rebuild_overload(state: tuple[Any, ...], target_context: Any) -> Any:
    """Load the `state` that `serialize_overload` pickled into `target_context`, and return the overload.

    Numba's own loader first imports all of its implementations. It then parses each overload's bitcode and
    lists its symbols, which takes most of the time, although only the compilation of a caller needs them.
    """
    from numba.core.compiler import CompileResult
    from numba.core.runtime import rtsys  # type: ignore[attr-defined]

    (name, kind, (object_code, bitcode)), descriptor, *remaining_state = state
    rtsys.initialize(target_context)
    symbols = {descriptor.llvm_func_name, descriptor.llvm_cpython_wrapper_name}
    target_context.codegen()._engine._defined_symbols.update(symbols)
    library_state = name, kind, (object_code, _build_empty_bitcode())
    overload = CompileResult._rebuild(target_context, library_state, descriptor, *remaining_state)
    _replace_attribute(
        overload.library, "_get_module_for_linking", cache(partial(llvm.parse_bitcode, bitcode))
    )
    return overload


@cache
def _build_empty_bitcode() -> Any:
    return llvm.parse_assembly("").as_bitcode()


def _replace_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute that must exist already. If Numba renamed it, setting it would do nothing."""
    getattr(owner, name)
    setattr(owner, name, value)
