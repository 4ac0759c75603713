"""Measure `conditioning`. Run from the repository's root: python -m benchmarks.conditioning_speed PART

speed   lstsq and polyfit against NumPy, at many shapes
memory  100,000,000 rows from Dask, and the process's peak memory
large   a dense solve and condition estimates
digits  correct digits on the NIST sets in the directory that TERRAFIT_TEST_DATA names
"""

import argparse
import os
import resource
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

import conditioning
from tests.conditioning import nist

SHAPES = [
    (100, 4),
    (10_000, 7),
    (10**6, 25),
    (10**7, 4),
    (10**7, 10),
    (3 * 10**7, 2),
    (10**5, 128),
    (20_000, 1000),
]


def measure_min_seconds(call: Callable[[], Any]) -> float:
    """Return the minimum time of three runs of `call`, which excludes compilation."""
    return min(timeit.repeat(call, number=1, repeat=3))


def compare_with_numpy(
    case: str, conditioning_call: Callable[[], Any], numpy_call: Callable[[], Any]
) -> None:
    """Print the times of `conditioning_call` and `numpy_call`, labelled `case`."""
    conditioning_seconds, numpy_seconds = (
        measure_min_seconds(conditioning_call),
        measure_min_seconds(numpy_call),
    )
    print(
        f"{case:32} {1e3 * conditioning_seconds:9.2f} ms   "
        f"NumPy {1e3 * numpy_seconds:9.2f} ms   {numpy_seconds / conditioning_seconds:5.2f}x",
        flush=True,
    )


def measure_speed() -> None:
    """Time `lstsq` and `polyfit` against NumPy."""
    rng = np.random.default_rng(0)
    for row_count, column_count in SHAPES:
        arrays = rng.random((row_count, column_count)), rng.random(row_count)
        conditioning_call, numpy_call = (
            partial(conditioning.lstsq, *arrays),
            partial(np.linalg.lstsq, *arrays),
        )
        compare_with_numpy(f"lstsq {row_count:,} x {column_count}", conditioning_call, numpy_call)
    x, values = rng.random((2, 10**7))
    for degree in 3, 9:
        conditioning_call = partial(conditioning.polyfit, x, values, degree)
        numpy_call = partial(np.polynomial.polynomial.polyfit, x, values, degree)
        compare_with_numpy(f"polyfit {len(x):,}, degree {degree}", conditioning_call, numpy_call)


def measure_memory() -> None:
    """Print the time and peak memory of `lstsq` on 100,000,000 rows from Dask."""
    for column_count in 4, 10:
        design = da.random.default_rng(0).random((10**8, column_count), chunks=(10**6, -1))
        expected, start = np.arange(1.0, column_count + 1), time.perf_counter()
        fit = conditioning.lstsq(design, design @ expected)
        seconds, error = time.perf_counter() - start, np.abs(fit.coefficients - expected).max()
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        print(
            f"{fit.rows:,} x {column_count}: {seconds:.1f} s, peak {peak_bytes / 1e6:.0f} MB, "
            f"error {error:.1e}"
        )


def run_timed(label: str, call: Callable[[], Any]) -> Any:
    """Return the result of `call`, and print its time after `label`."""
    start = time.perf_counter()
    result = call()
    print(f"{label}: {time.perf_counter() - start:.2f} s", flush=True)
    return result


def build_laplacian(side: int) -> sparse.csr_array:
    """Return the five-point Laplacian of a grid of `side` x `side` nodes."""
    second_difference = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.kronsum(second_difference, second_difference, format="csr")


def measure_large_systems() -> None:
    """Time condition estimates and a Cholesky solve on large Laplacians."""
    for side in 100, 1000:
        matrix, true_condition = build_laplacian(side), 1 / np.tan(np.pi / (2 * side + 2)) ** 2
        estimate = run_timed(
            f"estimate_condition, {side**2:,} rows", partial(conditioning.estimate_condition, matrix)
        )
        print(f"    {estimate}; true {true_condition:.0f}")
    factor = run_timed(
        "ScaledCholesky, 10,000 rows", partial(conditioning.ScaledCholesky, build_laplacian(100))
    )
    run_timed("    solve", partial(factor.solve, np.ones(10_000)))
    print("   ", run_timed("    condition", factor.condition))


def measure_correct_digits() -> None:
    """Print the correct digits of the coefficients on each NIST data set."""
    print(f"{'set':10} whole  chunks of 7  NumPy")
    for name in nist.NAMES:
        certified = nist.read_dataset(Path(os.environ["TERRAFIT_TEST_DATA"]), name)
        inputs, expected = certified.inputs, certified.coefficients
        design = np.vander(inputs, len(expected), increasing=True) if inputs.ndim == 1 else inputs
        solutions = [nist.fit_dataset(certified, chunk_size).coefficients for chunk_size in (None, 7)]
        solutions.append(np.linalg.lstsq(design, certified.values)[0])
        # NIST certifies 15 digits.
        max_errors = np.clip(np.abs(np.array(solutions) / expected - 1).max(axis=1), 1e-15, 1)
        print(f"{name:10}", *(f"{digit_count:5.1f}    " for digit_count in np.log10(1 / max_errors)))


if __name__ == "__main__":
    parts = {
        "speed": measure_speed,
        "memory": measure_memory,
        "large": measure_large_systems,
        "digits": measure_correct_digits,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
