"""The project's Numba settings. Kernels release the GIL, so Dask's threads run them side by side."""

from collections.abc import Callable
from typing import Any, cast

from numba import extending, njit

from terrafit_support.kernel_cache import attach_cache

intrinsic: Any = extending.intrinsic  # whose wrapper hides the first argument, which mypy cannot see


def exact_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with IEEE arithmetic: for code that tests for NaN or depends on how sums round."""
    return _compile_kernel(function, fastmath=False)


def fast_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with reordered arithmetic, so that loops vectorise. Inputs must be finite."""
    return _compile_kernel(function, fastmath=True)


def ordered_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with fused products, but sums in the order written, which decides a recurrence's speed."""
    return _compile_kernel(function, fastmath={"contract"})


def _compile_kernel[Function: Callable[..., Any]](
    function: Function, *, fastmath: bool | set[str]
) -> Function:
    options: Any = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "fastmath": fastmath}
    kernel: Any = njit(**options)(function)
    attach_cache(kernel)
    return cast(Function, kernel)
