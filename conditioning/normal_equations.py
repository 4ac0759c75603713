"""Mergeable, weighted normal equations, and `lstsq`, which is built on them."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from conditioning import double_double as dd
from conditioning.checks import require_integer
from conditioning.diagnostics import SINGULAR, ConditionNumbers, compute_conditions_from_inverse
from conditioning.errors import AccuracyWarning, RankDeficientError
from conditioning.gram import GramSolution, add_design_rows, solve_double, solve_double_double
from conditioning.rows import (
    NamedArrays,
    count_rows,
    iter_batches,
    require_finite_sums,
    sum_rows,
    validate_row_arrays,
)

Precision = Literal["auto", "double-double", "double"]

MAX_AUTO_DOUBLE_DOUBLE_COLUMNS = 128  # With more columns, "auto" uses BLAS in doubles.
MAX_COLUMNS = {"double-double": 1000, "double": 5000}
# The rounding error of a sum, relative to the norms of its two columns.
ROUNDING_ERROR = {"double-double": 1e-30, "double": 1e-16}
# Within these bounds on a sum of squares, neither its low part nor the inverse leaves the range of doubles.
MAX_SUM_OF_SQUARES = 1e250
MIN_SUM_OF_SQUARES = 1 / MAX_SUM_OF_SQUARES


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of a least-squares fit."""

    coefficients: np.ndarray
    standard_errors: np.ndarray  # NaN for a dropped column, and when no degree of freedom is left.
    residual: float  # Σ w (y - fitted)²
    residual_deviation: float  # √(residual / (rows - rank))
    rows: int  # The number of rows with a positive weight.
    rank: int
    dependent: tuple[int, ...]  # The columns that were dropped, whose coefficients are 0.
    condition: ConditionNumbers  # Of AᵀWA, so infinite if a column was dropped.
    precision: str


def _choose_precision(precision: Precision, column_count: int) -> str:
    if precision not in ("auto", *MAX_COLUMNS):
        raise ValueError(f"`precision` is {precision!r}. Pass 'auto', 'double-double' or 'double'.")
    resolved = (
        precision
        if precision != "auto"
        else "double"
        if column_count > MAX_AUTO_DOUBLE_DOUBLE_COLUMNS
        else "double-double"
    )
    if not 1 <= column_count <= MAX_COLUMNS[resolved]:
        raise ValueError(
            f"`design` has {column_count} columns, and {resolved} precision "
            f"takes 1 to {MAX_COLUMNS[resolved]}. "
            "Give one column for each coefficient; for more, solve the normal matrix with ScaledCholesky."
        )
    return resolved


def _add_rows_with_blas(
    gram: np.ndarray, design: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> None:
    with np.errstate(invalid="ignore", over="ignore"):  # `require_finite_sums` reports the cause.
        if len(weights):
            roots = np.sqrt(weights)
            design, values = design * roots[:, None], values * roots
        gram[0, :-1, :-1] += design.T @ design
        gram[0, :-1, -1] += values @ design
        gram[0, -1, -1] += values @ values


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """The sums [A | y]ᵀ W [A | y] of a set of rows: create with `from_rows`, merge with `+`, then `solve`."""

    gram: np.ndarray  # Double-double, of shape (2, columns + 1, columns + 1).
    rows: int
    precision: str

    @classmethod
    def empty(cls, columns: int, precision: Precision = "auto") -> Self:
        """Return the sums of no rows for `columns` unknowns at `precision`: the identity of `+`."""
        require_integer("columns", columns, 1, max(MAX_COLUMNS.values()))
        return cls(np.zeros((2, columns + 1, columns + 1)), 0, _choose_precision(precision, columns))

    @classmethod
    def from_rows(
        cls, design: Any, values: Any, weights: Any = None, precision: Precision = "auto"
    ) -> NormalEquations:
        """Sum `design` (rows, columns), `values` (rows,) and optional `weights` (rows,) in one pass.

        The arrays are NumPy or Dask. `precision` is as in `lstsq`.
        """
        arrays = validate_row_arrays(weights, design=(design, 2), values=(values, 1))
        resolved_precision = _choose_precision(precision, arrays["design"].shape[1])
        return sum_rows(partial(_sum_design, resolved_precision), arrays)

    @classmethod
    def from_upper_triangle(cls, gram: np.ndarray, arrays: NamedArrays, precision: str) -> Self:
        """Return the equations whose upper triangle, `gram`, was summed from `arrays` at `precision`.

        Raises ValueError, naming the invalid input, if a sum is not finite.
        """
        require_finite_sums(gram, arrays)
        return cls(np.triu(gram) + np.triu(gram, 1).mT, count_rows(arrays), precision)

    @property
    def matrix(self) -> np.ndarray:
        """AᵀWA, rounded to doubles."""
        return self.gram[0, :-1, :-1].copy()

    @property
    def right_side(self) -> np.ndarray:
        """AᵀWy, rounded to doubles."""
        return self.gram[0, :-1, -1].copy()

    def __add__(self, other: NormalEquations) -> NormalEquations:
        if not isinstance(other, NormalEquations):
            return NotImplemented
        descriptions = [
            f"{sums.gram.shape[1] - 1} columns in {sums.precision} precision" for sums in (self, other)
        ]
        if descriptions[0] != descriptions[1]:
            raise ValueError(
                f"Cannot merge sums of {descriptions[0]} with sums of {descriptions[1]}. "
                "Use the same columns and precision."
            )
        return NormalEquations(dd.add_matrices(self.gram, other.gram), self.rows + other.rows, self.precision)

    def solve(self, drop_dependent: bool = False) -> Fit:  # noqa: FBT001, FBT002
        """Return the fit. Raise RankDeficientError unless the rank is full or `drop_dependent` is set."""
        remedy = "Centre the columns, or use fewer."
        if self.precision == "double":
            remedy = "Pass precision='double-double', centre the columns, or use fewer."
        return self.describe(self.eliminate(drop_dependent, remedy), self.matrix)

    def require_in_range(self) -> None:
        """Raise RankDeficientError for no rows, or ValueError if a sum of squares is out of range."""
        if self.rows == 0:
            raise RankDeficientError("Cannot fit: no row has a weight above zero. Pass some data.", 0)
        for column, square in enumerate(self.gram[0].diagonal()):
            if square != 0 and not MIN_SUM_OF_SQUARES < square < MAX_SUM_OF_SQUARES:
                name = f"column {column}" if column < self.gram.shape[1] - 1 else "the values"
                raise ValueError(
                    f"The sum of squares of {name} is {square:.3g}, outside {MIN_SUM_OF_SQUARES:g} to "
                    f"{MAX_SUM_OF_SQUARES:g}. Use units that bring the data nearer to 1."
                )

    def eliminate(
        self,
        drop_dependent: bool,  # noqa: FBT001
        remedy: str,
        noise: np.ndarray | float = 0.0,
    ) -> GramSolution:
        """Solve the equations, and issue AccuracyWarning if fewer than 8 digits may be correct.

        Dependent columns raise RankDeficientError unless `drop_dependent` is set. `remedy` is the advice in
        both messages. `noise` is the sum of squares in each column that may be due to rounding of the input.
        """
        self.require_in_range()
        is_double = self.precision == "double"
        solution = solve_double(self.gram) if is_double else solve_double_double(self.gram, noise)
        rank, dependent = (
            int(solution.is_independent.sum()),
            np.flatnonzero(~solution.is_independent).tolist(),
        )
        if rank == 0 or (dependent and not drop_dependent):
            raise RankDeficientError(
                f"Cannot fit {len(solution.is_independent)} coefficients: "
                f"the {self.rows} rows have rank {rank}. "
                f"To working precision, columns {dependent[:20]} are zero or combinations of the others. "
                f"{remedy} Or pass drop_dependent=True to fit without them.",
                rank,
                dependent,
            )
        # This trace is within a factor of the column count of the condition number on a unit diagonal.
        variance_inflation = solution.inverse[0].diagonal() @ self.gram[0].diagonal()[:-1]
        if (error := variance_inflation * ROUNDING_ERROR[self.precision]) > 1e-8:
            warnings.warn(
                f"The columns are nearly dependent, so only about {-math.log10(error):.0f} digits of the "
                f"coefficients are reliable. {remedy}",
                AccuracyWarning,
                stacklevel=4,
            )
        return solution

    def describe(self, solution: GramSolution, matrix: np.ndarray) -> Fit:
        """Return the statistics of `solution`, where `matrix` is AᵀWA in the same basis."""
        rank = int(solution.is_independent.sum())
        deviation = math.sqrt(solution.residual / (self.rows - rank)) if self.rows > rank else math.nan
        errors = deviation * np.sqrt(solution.inverse[0].diagonal())
        return Fit(
            coefficients=solution.coefficients[0, :, 0].copy(),
            standard_errors=np.where(solution.is_independent, errors, np.nan),
            residual=solution.residual,
            residual_deviation=deviation,
            rows=self.rows,
            rank=rank,
            dependent=tuple(np.flatnonzero(~solution.is_independent).tolist()),
            condition=compute_conditions_from_inverse(matrix, solution.inverse[0])
            if solution.is_independent.all()
            else SINGULAR,
            precision=self.precision,
        )


def _sum_design(precision: str, design: Any, values: Any, weights: Any = None) -> NormalEquations:
    arrays = validate_row_arrays(weights, design=(design, 2), values=(values, 1))
    size = design.shape[1] + 1
    gram = np.zeros((2, size, size))
    add_rows = _add_rows_with_blas if precision == "double" else add_design_rows
    for batch in iter_batches(size, design, values, weights):
        add_rows(gram, *batch)
    # A column whose squares all underflow must not be mistaken for zeros, so mark it for `require_in_range`.
    for k in np.flatnonzero(gram[0].diagonal() == 0):
        column = values if k == size - 1 else design[:, k]
        if column.any(where=True if weights is None else weights > 0):
            gram[0, k, k] = math.ulp(0.0)
    return NormalEquations.from_upper_triangle(gram, arrays, precision)


def lstsq(
    design: ArrayLike,
    values: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    precision: Precision = "auto",
    drop_dependent: bool = False,
) -> Fit:
    """Minimise Σ w (values - design @ coefficients)², in one pass over NumPy or Dask arrays.

    `design` is (rows, columns); `values` and `weights` are (rows,). The `precision` "auto" means
    "double-double" up to 128 columns, and "double" beyond. Raises RankDeficientError when columns are
    dependent, unless `drop_dependent` is set.
    """
    return NormalEquations.from_rows(design, values, weights, precision).solve(drop_dependent)
