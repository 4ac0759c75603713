"""Polynomial curves and surfaces. Powers are taken about the data's mean, so an offset costs no digits."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations_with_replacement
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from conditioning import double_double as dd
from conditioning.checks import is_lazy, require_integer
from conditioning.gram import add_monomial_rows
from conditioning.normal_equations import Fit, NormalEquations
from conditioning.rows import NamedArrays, iter_batches, require_finite_sums, sum_rows, validate_row_arrays
from terrafit_support.jit import exact_kernel

MAX_TERMS = 300


@exact_kernel
def _fill_translation(
    matrix: np.ndarray, recurrence: np.ndarray, product_indices: np.ndarray, shift: np.ndarray
) -> None:
    """Fill `matrix` with the expansion of each monomial of u + `shift`: its parent's times one factor."""
    for k in range(1, len(recurrence)):
        parent, axis = recurrence[k, 0], recurrence[k, 1]
        for j in range(parent + 1):
            term = dd.get_entry(matrix, parent, j)
            if term[0] != 0:
                dd.add_to_entry(matrix, k, product_indices[j, axis], term)
                dd.add_to_entry(matrix, k, j, dd.multiply(term, dd.get_entry(shift, 0, axis)))


@dataclass(frozen=True)
class Monomials:
    """One tuple of powers for each monomial. Every divisor of a monomial comes before it."""

    powers: tuple[tuple[int, ...], ...]

    @classmethod
    def from_degree(cls, degree: int, axis_count: int) -> Self:
        """Return the monomials in `axis_count` variables up to total `degree`: 1, x, y, x², xy, y², ..."""
        require_integer("degree", degree, 0, MAX_TERMS - 1)
        if (term_count := math.comb(degree + axis_count, axis_count)) > MAX_TERMS:
            raise ValueError(
                f"Degree {degree} in {axis_count} variables has {term_count} terms, "
                f"and the limit is {MAX_TERMS}. Use a lower degree or fewer variables."
            )
        products = (p for n in range(degree + 1) for p in combinations_with_replacement(range(axis_count), n))
        return cls(tuple(tuple(product.count(axis) for axis in range(axis_count)) for product in products))

    @cached_property
    def _product_indices(self) -> np.ndarray:
        """The index of monomial k times each variable, or -1 if that product is not in the set."""
        index_by_power = {power: k for k, power in enumerate(self.powers)}
        unit_powers = np.eye(len(self.powers[0]), dtype=int)
        return np.array(
            [[index_by_power.get(tuple(row), -1) for row in power + unit_powers] for power in self.powers]
        )

    @cached_property
    def recurrence(self) -> np.ndarray:
        """A (terms, 2) table: each non-constant monomial's parent, and the axis that multiplies it."""
        recurrence = np.zeros((len(self.powers), 2), dtype=np.int64)
        for parent, axis in np.argwhere(self._product_indices >= 0):
            recurrence[self._product_indices[parent, axis]] = parent, axis
        return recurrence

    def compute_sensitivity(self, squares: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Return the squared change in each monomial when the points move by `shifts` along the axes.

        `squares` holds each monomial's sum of squares over the points, and the result is summed likewise.
        """
        change = np.zeros(len(self.powers))
        for parent, axis in np.argwhere(self._product_indices >= 0):
            k = self._product_indices[parent, axis]
            change[k] += (self.powers[k][axis] * shifts[axis]) ** 2 * squares[parent]
        return change

    def build_translation(self, old_origin: np.ndarray, new_origin: np.ndarray) -> np.ndarray:
        """Return the double-double T with monomials(x - `new_origin`) = T monomials(x - `old_origin`)."""
        shift = dd.add_matrices(dd.from_doubles(old_origin[None]), dd.from_doubles(-new_origin[None]))
        matrix = np.zeros((2, len(self.powers), len(self.powers)))
        matrix[0, 0, 0] = 1
        _fill_translation(matrix, self.recurrence, self._product_indices, shift)
        return matrix


BILINEAR = Monomials(((0, 0), (1, 0), (0, 1), (1, 1)))


@dataclass(frozen=True, eq=False)
class PolynomialFit(Fit):
    """A fit whose coefficient k multiplies the coordinates raised to `powers[k]`."""

    powers: tuple[tuple[int, ...], ...]
    origin: np.ndarray
    centred_coefficients: np.ndarray  # For powers of the coordinates minus `origin`.

    def predict(self, *coordinates: ArrayLike) -> np.ndarray:
        """Evaluate the polynomial at `coordinates`, one array for each axis, broadcast together.

        This uses the centred form, because far from zero the terms of the uncentred form cancel.
        """
        if len(coordinates) != len(self.origin):
            raise ValueError(
                f"Got {len(coordinates)} coordinate arrays. Pass {len(self.origin)}, as in the fit."
            )
        centred = [
            (axis if is_lazy(axis) else np.asarray(axis)) - origin
            for axis, origin in zip(coordinates, self.origin, strict=True)
        ]
        total: Any = 0.0
        for term, powers in zip(self.centred_coefficients, self.powers, strict=True):
            for axis, power in zip(centred, powers, strict=True):
                term = term * axis**power
            total = total + term
        values: np.ndarray = total
        return values


@dataclass(frozen=True, eq=False)
class PolynomialEquations:
    """Normal equations in monomials about `origin`. Merging translates both operands to their common mean."""

    sums: NormalEquations
    monomials: Monomials
    origin: np.ndarray

    @property
    def total_weight(self) -> float:
        """The sum of the rows' weights."""
        return float(self.sums.gram[0, 0, 0])

    def translate_to(self, origin: np.ndarray) -> NormalEquations:
        """Return the equations of the same rows in monomials about `origin` (axes,)."""
        transform = dd.from_doubles(np.eye(self.sums.gram.shape[1]))
        transform[:, :-1, :-1] = self.monomials.build_translation(self.origin, origin)
        return replace(self.sums, gram=dd.change_basis(self.sums.gram, transform))

    def __add__(self, other: PolynomialEquations) -> PolynomialEquations:
        if self.total_weight == 0 or other.total_weight == 0:
            return self if other.total_weight == 0 else other
        origin = self.origin + (other.origin - self.origin) * (
            other.total_weight / (self.total_weight + other.total_weight)
        )
        return PolynomialEquations(
            self.translate_to(origin) + other.translate_to(origin), self.monomials, origin
        )

    def solve(self, *, drop_dependent: bool = False) -> PolynomialFit:
        """Return the fit. Raise RankDeficientError unless the rank is full or `drop_dependent` is set."""
        # Far from zero, rounding moves collinear points off their line, which must not be fitted as a slope.
        noise = self.monomials.compute_sensitivity(
            self.sums.matrix.diagonal(), 4 * np.spacing(np.abs(self.origin))
        )
        remedy = "Use a lower degree, or add points at other positions."
        centred, zero = self.sums.eliminate(drop_dependent, remedy, noise), np.zeros_like(self.origin)
        uncentring = self.monomials.build_translation(zero, self.origin).mT
        uncentred = centred._replace(
            coefficients=dd.multiply_matrices(uncentring, centred.coefficients),
            inverse=dd.change_basis(centred.inverse, uncentring),
        )
        return PolynomialFit(
            **vars(self.sums.describe(uncentred, self.translate_to(zero).matrix)),
            powers=self.monomials.powers,
            origin=self.origin,
            centred_coefficients=centred.coefficients[0, :, 0].copy(),
        )


def _compute_weighted_mean(coordinates: list[np.ndarray], weights: np.ndarray | None) -> np.ndarray:
    """Return the weighted mean of each array in `coordinates`, or zeros if the total weight is 0."""
    weighted_sums, total_weight = np.zeros(len(coordinates)), 0.0
    with np.errstate(invalid="ignore", over="ignore"):  # `require_finite_sums` reports the cause.
        for *axes, batch_weights in iter_batches(len(coordinates), *coordinates, weights):
            weighted_sums += [
                axis.sum() if weights is None else (axis * batch_weights).sum() for axis in axes
            ]
            total_weight += len(axes[0]) if weights is None else batch_weights.sum()
        return weighted_sums / total_weight if total_weight > 0 else np.zeros(len(coordinates))


def sum_monomials(
    monomials: Monomials, coordinates: list[np.ndarray], arrays: NamedArrays
) -> PolynomialEquations:
    """Return the normal equations of `monomials` for in-memory `coordinates`, one array (n,) for each axis.

    `arrays` has all the inputs by name, including "values" and any "weights".
    """
    size, weights = len(monomials.powers) + 1, arrays.get("weights")
    gram, origin = np.zeros((2, size, size)), _compute_weighted_mean(coordinates, weights)
    require_finite_sums(origin, arrays)
    for *axes, values, batch_weights in iter_batches(size, *coordinates, arrays["values"], weights):
        add_monomial_rows(gram, np.stack(axes), values, batch_weights, origin, monomials.recurrence)
    sums = NormalEquations.from_upper_triangle(gram, arrays, "double-double")
    return PolynomialEquations(sums, monomials, origin)


def _validate_vectors(weights: Any = None, **vectors: Any) -> NamedArrays:
    return validate_row_arrays(weights, **{name: (vector, 1) for name, vector in vectors.items()})


def _sum_vectors(monomials: Monomials, **vectors: np.ndarray) -> PolynomialEquations:
    arrays = _validate_vectors(**vectors)
    return sum_monomials(monomials, [arrays[name] for name in "xy" if name in arrays], arrays)


def _build_equations(monomials: Monomials, **vectors: Any) -> PolynomialEquations:
    return sum_rows(partial(_sum_vectors, monomials), _validate_vectors(**vectors))


def polyfit(
    x: ArrayLike,
    values: ArrayLike,
    degree: int,
    weights: ArrayLike | None = None,
    *,
    drop_dependent: bool = False,
) -> PolynomialFit:
    """Fit c₀ + c₁x + c₂x² + ..., up to `degree`, to `values` at `x`, both of shape (rows,).

    Array types, `weights`, `drop_dependent` and errors are as in `lstsq`.
    """
    return _build_equations(Monomials.from_degree(degree, 1), x=x, values=values, weights=weights).solve(
        drop_dependent=drop_dependent
    )


def fit_surface(
    x: ArrayLike,
    y: ArrayLike,
    values: ArrayLike,
    degree: int | str,
    weights: ArrayLike | None = None,
    *,
    drop_dependent: bool = False,
) -> PolynomialFit:
    """Fit a polynomial in `x` and `y` to `values`, all of shape (rows,).

    `degree` is "plane" (1, x, y), "bilinear" (1, x, y, xy) or a total degree (1, x, y, x², xy, y², ...).
    Array types, `weights`, `drop_dependent` and errors are as in `lstsq`.
    """
    named_monomials = {"plane": Monomials.from_degree(1, 2), "bilinear": BILINEAR}
    if isinstance(degree, str) and degree not in named_monomials:
        raise ValueError(f"`degree` is {degree!r}. Pass 'plane', 'bilinear' or an integer.")
    monomials = named_monomials[degree] if isinstance(degree, str) else Monomials.from_degree(degree, 2)
    return _build_equations(monomials, x=x, y=y, values=values, weights=weights).solve(
        drop_dependent=drop_dependent
    )
