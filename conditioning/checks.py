"""Validation of the arguments that several functions share."""

from numbers import Integral, Rational, Real
from typing import Any

import numpy as np
lazy import dask.array


def is_lazy(array: Any) -> bool:
    """Return whether `array` is a Dask collection or an xarray wrapper of one, without importing Dask."""
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


def as_real_array(name: str, array: Any, ndim: int) -> Any:
    """Return `array` as a NumPy or Dask array of real numbers with `ndim` axes, or raise ValueError.

    An array is neither computed nor copied. `name` identifies the argument in error messages.
    """
    if is_lazy(array):
        array = dask.array.asarray(array)
    elif np.ma.is_masked(array):
        raise ValueError(f"`{name}` has {np.ma.count_masked(array)} masked entries. Drop those rows first.")
    else:
        array = _as_numpy(array)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"`{name}` has dtype {array.dtype}. Pass a dense array of real numbers.")
    if array.ndim != ndim:
        raise ValueError(f"`{name}` has shape {array.shape}. Pass a {ndim}-D array.")
    return array


def _as_numpy(array: Any) -> np.ndarray:
    """Convert `array` to NumPy. A table of mixed numeric dtypes becomes float64, not object."""
    if hasattr(array, "to_numpy") and hasattr(array, "dtypes") and hasattr(array, "ndim"):
        dtypes = list(array.dtypes) if array.ndim == 2 else [array.dtypes]
        is_numeric = all(getattr(dtype, "kind", "O") in "biuf" for dtype in dtypes)
        if is_numeric and (len(set(dtypes)) > 1 or not all(isinstance(d, np.dtype) for d in dtypes)):
            return np.asarray(array.to_numpy(dtype=float, na_value=np.nan))
    return np.asarray(array)


def require_finite(name: str, array: np.ndarray) -> None:
    """Raise ValueError if `array`, the argument called `name`, contains NaN or infinity."""
    is_invalid = ~np.isfinite(array)
    if is_invalid.any():
        index = tuple(np.argwhere(is_invalid)[0])
        raise ValueError(f"`{name}` holds {array[index]} in row {index[0]}. Drop or replace such entries.")


def require_square(shape: tuple[int, ...]) -> None:
    """Raise ValueError unless `shape` is that of a non-empty square matrix."""
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] == 0:
        raise ValueError(f"`matrix` has shape {shape}. Pass a square matrix with one row or more.")


def require_integer(name: str, value: Any, minimum: int, maximum: int) -> None:
    """Raise ValueError that cites `name` unless `value` is an integer in [`minimum`, `maximum`]."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise ValueError(f"`{name}` is {value!r}. Pass an integer from {minimum} to {maximum}.")


def as_finite_array(name: str, array: Any, ndim: int) -> np.ndarray:
    """Return `array` as a finite NumPy array with `ndim` axes, or raise ValueError that cites `name`.

    Python integers and Fractions are preserved, in an array of dtype object.
    """
    numbers = np.asarray(array)
    has_python_numbers = numbers.dtype == object and all(isinstance(x, Real) for x in numbers.flat)
    # Integers and Fractions are finite even where they are too large for a double.
    inexact = [0.0 if isinstance(x, Rational) else x for x in numbers.flat] if has_python_numbers else numbers
    require_finite(name, as_real_array(name, np.reshape(inexact, numbers.shape), ndim))
    return numbers
