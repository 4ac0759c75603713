"""Diagnostics of a dense matrix: 2-norm condition numbers before and after scaling, and bivector areas."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from conditioning import double_double as dd
from conditioning.checks import as_finite_array, require_integer, require_square
from conditioning.estimate import MIN_EIGENVALUE_RATIO, estimate_extreme_eigenvalues
from conditioning.exact import MAX_SIZE, solve_bareiss
from conditioning.gram import add_design_rows
from conditioning.rows import iter_batches
from conditioning.scaling import scale_columns, scale_symmetric
from terrafit_support.jit import exact_kernel

# An SVD in doubles computes a condition number κ with a relative error of about 1e-16 κ.
MAX_ACCURATE_CONDITION = 1e9
MAX_MEASURABLE_CONDITION = 1 / MIN_EIGENVALUE_RATIO
MAX_SVD_SIZE = 200  # The norm of a larger matrix comes from Lanczos iteration.

MAX_BIVECTOR_ROWS = 4000
MIN_SINE = 1e-14  # Its square is just above the rounding error of the sums.


@dataclass(frozen=True)
class ConditionNumbers:
    """The 2-norm condition numbers of a matrix B whose column maxima are q."""

    unscaled: float  # Of B.
    column_max: float  # Of B / q.
    symmetric: float  # Of q^-1/2 B q^-1/2.


SINGULAR = ConditionNumbers(math.inf, math.inf, math.inf)


def _compute_spectral_norm(matrix: np.ndarray) -> float:
    largest = float(np.abs(matrix).max())
    if not 0 < largest < math.inf:
        return math.inf
    normalised = matrix / largest
    if len(normalised) <= MAX_SVD_SIZE:
        return largest * float(np.linalg.norm(normalised, 2))
    _, squared_norm = estimate_extreme_eigenvalues(
        lambda vector: normalised @ vector @ normalised, len(normalised), max_steps=100, tolerance=1e-3
    )
    return largest * math.sqrt(squared_norm.value)


def compute_conditions_from_inverse(matrix: np.ndarray, inverse: np.ndarray) -> ConditionNumbers:
    """Return ‖B‖ ‖B⁻¹‖ at each scaling, for B = `matrix` and B⁻¹ = `inverse`.

    Only the largest singular values are needed, and doubles resolve those, so the result is as accurate as
    `inverse`.
    """
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):  # Overflow counts as infinite.
        (column_scaled, q), (symmetric_scaled, scale) = scale_columns(matrix), scale_symmetric(matrix)
        return ConditionNumbers(
            _compute_spectral_norm(matrix) * _compute_spectral_norm(inverse),
            _compute_spectral_norm(column_scaled) * _compute_spectral_norm(inverse * q[:, None]),
            _compute_spectral_norm(symmetric_scaled)
            * _compute_spectral_norm(inverse / scale / scale[:, None]),
        )


def _round_to_doubles(exact: np.ndarray, subject: str) -> np.ndarray:
    try:
        return exact.astype(float)
    except OverflowError:
        raise ValueError(
            f"{subject} has entries beyond 1e308. Use units that bring it nearer to 1."
        ) from None


def condition_numbers(matrix: ArrayLike) -> ConditionNumbers:
    """Return the condition numbers of a dense square `matrix` of floats, integers or Fractions.

    Up to 64 rows they are accurate at any magnitude, through an exact inverse, and infinite for a singular
    matrix. A larger matrix raises ValueError if one of them exceeds 1e14, which doubles cannot measure.
    """
    entries = as_finite_array("matrix", matrix, 2)
    require_square(entries.shape)
    rounded = _round_to_doubles(entries, "The matrix")
    scalings = rounded, scale_columns(rounded)[0], scale_symmetric(rounded)[0]
    measured = [float(np.linalg.cond(scaling)) for scaling in scalings]
    if max(measured) < (MAX_ACCURATE_CONDITION if len(rounded) <= MAX_SIZE else MAX_MEASURABLE_CONDITION):
        return ConditionNumbers(*measured)
    if len(rounded) > MAX_SIZE:
        raise ValueError(
            f"The condition number is above {MAX_MEASURABLE_CONDITION:g}, and {len(rounded)} rows are too "
            f"many to measure it exactly (the limit is {MAX_SIZE}). Use estimate_condition with a solver."
        )
    _, inverse = solve_bareiss(entries, np.eye(len(entries), dtype=int))
    if inverse is None:
        return SINGULAR
    return compute_conditions_from_inverse(rounded, _round_to_doubles(inverse, "The inverse"))


class AreaHistogram(NamedTuple):
    """The `counts` of bivector areas between consecutive `edges`, and the number of zero areas."""

    counts: np.ndarray
    edges: np.ndarray  # Logarithmically spaced, from one power of ten to another.
    zeros: int  # The number of pairs with zero area, which fall in no bin.


@exact_kernel
def _fill_squared_areas(squares: np.ndarray, gram: np.ndarray, row_count: int) -> None:
    pair_index = 0
    for i in range(row_count):
        for j in range(i + 1, row_count):
            norm_product, inner_product = (
                dd.multiply(dd.get_entry(gram, i, i), dd.get_entry(gram, j, j)),
                dd.get_entry(gram, i, j),
            )
            square = dd.add(norm_product, dd.negate(dd.multiply(inner_product, inner_product)))[0]
            squares[pair_index] = square if square > MIN_SINE**2 * norm_product[0] else 0.0
            pair_index += 1


def bivector_areas(matrix: ArrayLike) -> np.ndarray:
    """Return ‖β_i ∧ β_j‖ = √(|β_i|² |β_j|² - (β_i · β_j)²) for each pair of rows i < j of `matrix`.

    The pairs are in `numpy.triu_indices` order. Rows within 1e-14 radians of parallel give 0. Skala uses
    these areas to show the effect of scaling.
    """
    rows = as_finite_array("matrix", matrix, 2).astype(float)
    if not 2 <= len(rows) <= MAX_BIVECTOR_ROWS or rows.size == 0:
        raise ValueError(
            f"`matrix` has shape {rows.shape}. Pass 2 to {MAX_BIVECTOR_ROWS} rows, or a sample of them."
        )
    # Scaling by powers of two keeps the squares in range, and is exact.
    _, exponents = np.frexp(np.abs(rows).max(axis=1))
    columns = np.ldexp(rows, -exponents[:, None]).T
    gram, (first, second) = np.zeros((2, len(rows), len(rows))), np.triu_indices(len(rows), 1)
    for batch in iter_batches(len(rows), columns[:, :-1], columns[:, -1], None):
        add_design_rows(gram, *batch)
    squares = np.empty(len(first))
    _fill_squared_areas(squares, gram, len(rows))
    areas: np.ndarray = np.ldexp(np.sqrt(squares), exponents[first] + exponents[second])
    return areas


def bivector_histogram(matrix: ArrayLike, bins: int = 40) -> AreaHistogram:
    """Count the bivector areas of the rows of `matrix` in `bins` logarithmic bins."""
    require_integer("bins", bins, 1, 10_000)
    areas = bivector_areas(matrix)
    log_areas = np.log10(areas[areas > 0])
    log_range = (np.floor(log_areas.min()), np.floor(log_areas.max()) + 1) if len(log_areas) else (0, 1)
    counts, edges = np.histogram(log_areas, bins, log_range)
    return AreaHistogram(counts, 10.0**edges, len(areas) - len(log_areas))
