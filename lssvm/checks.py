"""Validation of parameters, samples and memory use, which runs before a model is updated."""

import os
from functools import cache
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from terrafit_support.jit import exact_kernel

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Samples = tuple[Floats, Floats, Floats]  # Points, targets and weights.

# Within this range no squared distance over sigma^2, and no weighted square of a target, overflows.
MAX_MAGNITUDE = 1e60
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_positive(name: str, value: object) -> float:
    """Return `value` as a float, or raise ValueError that cites `name` unless it is from 1e-60 to 1e60."""
    if (
        isinstance(value, float | Real)
        and not isinstance(value, bool)
        and 1 / MAX_MAGNITUDE <= float(value) <= MAX_MAGNITUDE
    ):
        return float(value)
    raise ValueError(
        f"{name} is {value!r}. Give a positive number, from {1 / MAX_MAGNITUDE:g} to {MAX_MAGNITUDE:g}."
    )


def as_floats(values: ArrayLike) -> Floats:
    """Return `values` as a contiguous, writable float64 array, the type that the kernels are compiled for."""
    array = np.asarray(values, dtype=np.float64, order="C")
    return array if array.flags.writeable else array.copy()


@exact_kernel
def _find_out_of_range(values: Floats, minimum: float) -> int:
    """Return the index of the first of `values` outside [`minimum`, `MAX_MAGNITUDE`], or -1."""
    for index in range(len(values)):
        if not minimum <= values[index] <= MAX_MAGNITUDE:
            return index
    return -1


def _check_range(name: str, values: Floats, minimum: float = -MAX_MAGNITUDE) -> None:
    if (index := _find_out_of_range(values.ravel(), minimum)) >= 0:
        value = values.flat[index]
        raise ValueError(
            f"Row {index // (values.size // len(values))} of the {name} holds "
            f"{'NaN' if np.isnan(value) else value}, but values must lie between {minimum:g} and "
            f"{MAX_MAGNITUDE:g}. Drop or correct that row."
        )


def check_rows(name: str, values: ArrayLike, column_count: int) -> Floats:
    """Return `values` as a finite (n, `column_count`) array, or raise ValueError that cites `name`."""
    array = as_floats(values)
    if array.ndim != 2 or array.shape[1] != column_count:
        raise ValueError(
            f"The {name} have shape {array.shape}, but the model needs (n, {column_count}). "
            "Give one row per sample."
        )
    _check_range(name, array)
    return array


def check_samples(
    points: ArrayLike, targets: ArrayLike, weights: ArrayLike | None, n_features: int, n_outputs: int
) -> Samples:
    """Return validated `points` (n, `n_features`), `targets` (n, `n_outputs`) and `weights` (n,).

    Samples of weight zero are dropped. `weights` may be a scalar, or None for ones.
    """
    points = check_rows("points", points, n_features)
    targets = as_floats(targets)
    targets = check_rows("targets", targets[:, None] if targets.ndim == 1 else targets, n_outputs)
    if len(targets) != len(points):
        raise ValueError(
            f"There are {len(points)} points but {len(targets)} targets. Give one for each point."
        )
    if weights is None:
        return points, targets, np.ones(len(points))
    weights = as_floats(weights)
    if weights.ndim == 0:
        weights = np.full(len(points), weights)
    if weights.shape != (len(points),):
        raise ValueError(
            f"The sample weights have shape {weights.shape}. Give one for each of the {len(points)} points."
        )
    _check_range("sample weights", weights, minimum=0.0)
    has_weight = weights > 1 / MAX_MAGNITUDE
    if has_weight.all():
        return points, targets, weights
    return points[has_weight], targets[has_weight], weights[has_weight]


def check_two_samples(operation: str, sample_count: int) -> None:
    """Raise ValueError that cites `operation` if `sample_count` is below 2."""
    if sample_count < 2:
        raise ValueError(f"{operation} needs at least 2 samples, not {sample_count} sample(s). Give more.")


@cache
def get_memory_limit() -> int:
    """Return the bytes that one model may use: half of the machine's memory, or of the container's."""
    # Windows has no sysconf; assume a small machine there.
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 << 30]
    for path in map(Path, _CGROUP_LIMIT_PATHS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            sizes.append(int(text))
    return min(sizes) // 2


def check_memory(vector_count: int, matrix_count: float) -> None:
    """Raise MemoryError if `matrix_count` square matrices of order `vector_count` exceed the memory limit."""
    if (required_bytes := 8 * matrix_count * vector_count * vector_count) > get_memory_limit():
        raise MemoryError(
            f"A model of {vector_count:,} vectors needs {required_bytes / 1e9:,.1f} GB, and the limit is "
            f"{get_memory_limit() / 1e9:,.1f} GB, half of this machine's memory. Set a smaller budget, "
            "such as budget=1000: the fixed-size model learns from any number of samples."
        )
