"""NIST's Statistical Reference Datasets for linear regression, with their certified values."""

import re
from typing import NamedTuple

import dask.array as da
import numpy as np

from conditioning import lstsq, polyfit

POLYNOMIAL = ["Filip", "Norris", "Pontius", *(f"Wampler{k}" for k in range(1, 6))]
NAMES = sorted([*POLYNOMIAL, "Longley", "NoInt1", "NoInt2"])


class CertifiedDataset(NamedTuple):
    inputs: np.ndarray  # The x values for a polynomial, and otherwise the design matrix.
    values: np.ndarray
    coefficients: np.ndarray
    errors: np.ndarray
    deviation: float


def read_dataset(data_directory, name):
    path = data_directory / "nist" / f"{name}.dat"
    text, table = path.read_text(), np.loadtxt(path, skiprows=60)
    coefficients, errors = np.array(re.findall(r"^\s+B\d+\s+(\S+)\s+(\S+)", text, re.MULTILINE), float).T
    deviation = float(re.search(r"Residual\s+Standard Deviation\s+(\S+)", text)[1])
    if name == "Longley":
        table = np.insert(table, 1, 1.0, axis=1)
    return CertifiedDataset(
        table[:, 1] if name in POLYNOMIAL else table[:, 1:], table[:, 0], coefficients, errors, deviation
    )


def fit_dataset(certified, chunk_rows=None):
    """Fit at default settings, from NumPy arrays or from Dask chunks of `chunk_rows` rows."""
    inputs, values = (
        da.from_array(array, {0: chunk_rows}) if chunk_rows else array for array in certified[:2]
    )
    return (
        polyfit(inputs, values, len(certified.coefficients) - 1)
        if inputs.ndim == 1
        else lstsq(inputs, values)
    )
