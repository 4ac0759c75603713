"""Continuous least squares: the polynomial nearest to a function on an interval."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.polynomial import Legendre
from numpy.typing import ArrayLike
from scipy.integrate import quad_vec

from conditioning.checks import require_integer
from conditioning.exact import MAX_SIZE, solve_exactly, to_fraction

MAX_DEGREE = 30
QUADRATURE_TOLERANCE = 1e-12
MAX_QUADRATURE_ERROR = 1e-8


@dataclass(frozen=True, eq=False)
class Approximation:
    """The polynomial P that minimises ∫ (f - P)² dx over an interval."""

    coefficients: np.ndarray  # Lowest power first.
    residual: float  # ∫ (f - P)² dx
    series: Legendre  # P as a Legendre series, whose terms do not cancel.

    def predict(self, x: ArrayLike) -> np.ndarray:
        """Return P(`x`), in the shape of `x`."""
        return self.series(np.asarray(x, dtype=float))


def _to_exact_interval(a: float, b: float) -> tuple[Fraction, Fraction]:
    if not -math.inf < a < b < math.inf:
        raise ValueError(f"The interval is ({a}, {b}). Pass finite ends with a < b.")
    return to_fraction(a), to_fraction(b)


def hilbert_matrix(size: int, a: float = 0, b: float = 1) -> np.ndarray:
    """Return H_ik = ∫ x^(i+k) dx over (`a`, `b`), of order `size`, as exact Fractions.

    `.astype(float)` rounds them.
    """
    require_integer("size", size, 1, MAX_SIZE)
    start, end = _to_exact_interval(a, b)
    integrals = np.array([(end**n - start**n) / n for n in range(1, 2 * int(size))], dtype=object)
    return integrals[np.add.outer(np.arange(size), np.arange(size))]


def _build_legendre_coefficients(size: int) -> np.ndarray:
    """Return the integer matrix whose row n has the coefficients of Legendre polynomial n on (0, 1)."""
    rows = [
        [(-1) ** (n + k) * math.comb(n, k) * math.comb(n + k, k) for k in range(size)] for n in range(size)
    ]
    return np.array(rows, dtype=object)


def _integrate(integrand: Callable[[float], Any]) -> tuple[Any, float]:
    """Return the integral of `integrand` over (0, 1), and a bound on its error."""
    integral, error = quad_vec(integrand, 0, 1, epsrel=QUADRATURE_TOLERANCE, limit=400)
    return integral, error


def approximate(function: Callable[[float], float], degree: int, a: float = 0, b: float = 1) -> Approximation:
    """Return the polynomial of `degree` nearest to `function` on (`a`, `b`), in the least-squares sense.

    This solves H c = (∫ x^k f dx)_k exactly. H would amplify any rounding error in those moments, so the
    quadrature is against Legendre polynomials, and the moments are exact combinations of its results. Both
    use t = (x - a) / (b - a), which is inverted exactly.
    """
    require_integer("degree", degree, 0, MAX_DEGREE)
    (start, end), size = _to_exact_interval(a, b), int(degree) + 1
    left, width = float(start), float(end - start)

    def evaluate_function(t: float) -> float:
        if not math.isfinite(value := function(left + width * t)):
            raise ValueError(
                f"`function` gave {value} at {left + width * t}. Use an interval where it is finite."
            )
        return value

    # The last entry gives the tolerance a scale even when f is orthogonal to every polynomial.
    integrals, error = _integrate(
        lambda t: np.append(
            (f := evaluate_function(t)) * np.polynomial.legendre.legvander(2 * t - 1, degree), abs(f)
        )
    )
    if not error <= MAX_QUADRATURE_ERROR * integrals[-1]:
        raise ValueError(
            f"The integrals of `function` over ({a}, {b}) did not converge: the error is {error:.3g}. "
            "Split the interval where it is singular or oscillates fast."
        )
    moments = solve_exactly(_build_legendre_coefficients(size), integrals[:-1, None])
    t_coefficients = solve_exactly(hilbert_matrix(size), moments)[:, 0]
    x_coefficients = [
        sum(
            t_coefficients[n] * math.comb(n, k) * (-start) ** (n - k) / (end - start) ** n
            for n in range(k, size)
        )
        for k in range(size)
    ]
    series = Legendre(integrals[:-1] * (2 * np.arange(size) + 1), domain=[left, float(end)])
    residual, _ = _integrate(lambda t: (evaluate_function(t) - series(left + width * t)) ** 2)
    return Approximation(np.array(x_coefficients, dtype=float), float(residual) * width, series)
