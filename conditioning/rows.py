"""Single-pass reduction over the rows of NumPy or Dask arrays: sum each chunk, then add the partial sums."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
lazy import dask.array

from conditioning.checks import as_real_array, is_lazy, require_finite

NamedArrays = dict[str, Any]

# A batch that must be converted is copied, so it is kept small enough for the cache.
BATCH_ELEMENTS = 2**18
MIN_BATCH_ROWS = 4096


def validate_row_arrays(weights: Any = None, **arrays: tuple[Any, int]) -> NamedArrays:
    """Return `arrays` and any `weights` by name, after checking that they are real and of equal length.

    Each value of `arrays` is a pair (array, ndim).
    """
    if weights is not None:
        arrays["weights"] = weights, 1
    validated = {name: as_real_array(name, array, ndim) for name, (array, ndim) in arrays.items()}
    lengths = {name: array.shape[0] for name, array in validated.items() if not math.isnan(array.shape[0])}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays differ in length: {lengths}. Give each one entry for every row.")
    return validated


def iter_batches(column_count: int, *arrays: np.ndarray | None) -> Iterator[list[np.ndarray]]:
    """Yield the same slice of rows from each of `arrays`, sized for `column_count` values per row.

    Every slice is contiguous, read-only and float64, so that a kernel compiles once. None becomes an empty
    array.
    """
    sources = [np.empty(0) if array is None else array for array in arrays]
    batch_rows = max(MIN_BATCH_ROWS, BATCH_ELEMENTS // column_count)
    for start in range(0, len(sources[0]), batch_rows):
        batch = [np.ascontiguousarray(array[start : start + batch_rows], dtype=float) for array in sources]
        for array in batch:
            array.flags.writeable = False
        yield batch


def count_rows(arrays: NamedArrays) -> int:
    """Return the number of rows in `arrays` that have a non-zero weight."""
    return int(np.count_nonzero(arrays["weights"])) if "weights" in arrays else len(arrays["values"])


def require_finite_sums(sums: np.ndarray, arrays: NamedArrays) -> None:
    """Raise ValueError unless `sums` is finite, naming the entry of `arrays` that is the cause.

    Every invalid entry makes the sums non-finite, so valid data need no separate validation pass.
    """
    if np.isfinite(sums).all():
        return
    for name, array in arrays.items():
        require_finite(name, array)
    if "weights" in arrays and (min_weight := arrays["weights"].min()) < 0:
        raise ValueError(f"`weights` holds {min_weight} in row {arrays['weights'].argmin()}. Pass 0 or more.")
    max_magnitude = max(np.abs(array).max() for array in arrays.values())
    raise ValueError(f"The sums of squares overflow: the data reach {max_magnitude:.3g}. Use larger units.")


def _sum_chunk(summarise: Callable[..., Any], names: list[str], *chunks: np.ndarray) -> np.ndarray:
    try:
        return np.array([summarise(**dict(zip(names, chunks, strict=True)))], dtype=object)
    except ValueError as error:
        error.add_note("Rows are counted from the start of their Dask chunk.")
        raise


def sum_rows[Sums](summarise: Callable[..., Sums], arrays: NamedArrays) -> Sums:
    """Return `summarise(**arrays)`. With Dask arrays, call it on each chunk of rows and add the results."""
    lazy_arrays = [array for array in arrays.values() if is_lazy(array)]
    if not lazy_arrays:
        return summarise(**arrays)

    # After a lazy filter the chunks' lengths are unknown, so chunks are paired by index.
    has_known_lengths = not any(math.isnan(array.shape[0]) for array in lazy_arrays)
    if not has_known_lengths and (
        len(lazy_arrays) < len(arrays) or len({array.numblocks[0] for array in lazy_arrays}) > 1
    ):
        raise ValueError("Cannot pair rows in chunks of unknown length. Call compute_chunk_sizes() first.")
    operands = []
    for array in arrays.values():
        chunked = (
            array if is_lazy(array) else dask.array.from_array(array, chunks={0: lazy_arrays[0].chunks[0]})
        )
        operands += [chunked, "ij"[: array.ndim]]
    partial_sums = dask.array.blockwise(
        partial(_sum_chunk, summarise, list(arrays)),
        "i",
        *operands,
        token="normal-equations",
        concatenate=True,
        align_arrays=has_known_lengths,
        adjust_chunks={"i": 1},
        meta=np.empty(0, dtype=object),
    )
    total: Sums = partial_sums.sum(dtype=object, keepdims=True).compute()[0]
    return total
