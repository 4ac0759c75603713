"""Radial kernels, each written once for the whole project.

Each takes q = distance / length, q >= 0, is 1 at q = 0, and inlines into the Numba code that calls it.
"""

import math

import numpy as np

from terrafit_support.jit import fast_kernel

_LN2 = math.log(2.0)
_SQRT3 = math.sqrt(3.0)
_SQRT5 = math.sqrt(5.0)
# exp(-230) is 1e-100. Smaller values would produce subnormal numbers, which are slow, in later products.
_MAX_EXPONENT = 230.0


@fast_kernel
def _compute_negative_exp(t: float) -> float:
    """Return exp(-t) for t >= 0. Unlike a call to the C library, this lets the caller's loop vectorise."""
    clipped = min(t, _MAX_EXPONENT)
    halvings = np.int32(clipped / _LN2 + 0.5)
    r = halvings * _LN2 - clipped
    r2 = r * r
    # This is the Taylor series to r^12 in Estrin's scheme, whose short dependency chains run in parallel.
    low = (1.0 + r) + r2 * (1 / 2 + r * (1 / 6))
    middle = (1 / 24 + r * (1 / 120)) + r2 * (1 / 720 + r * (1 / 5040))
    high = (1 / 40320 + r * (1 / 362880)) + r2 * (1 / 3628800 + r * (1 / 39916800) + r2 * (1 / 479001600))
    series = low + (r2 * r2) * (middle + (r2 * r2) * high)
    power_of_two = np.int64((1023 - halvings) << 52).view(np.float64)
    return series * power_of_two if t < _MAX_EXPONENT else 0.0


@fast_kernel
def gaussian(q: float) -> float:
    """Return exp(-q^2). There is no factor 2."""
    return _compute_negative_exp(q * q)


@fast_kernel
def matern12(q: float) -> float:
    """Return exp(-q)."""
    return _compute_negative_exp(q)


@fast_kernel
def matern32(q: float) -> float:
    """Return (1 + s) exp(-s) for s = √3 q."""
    s = _SQRT3 * q
    return (1.0 + s) * _compute_negative_exp(s)


@fast_kernel
def matern52(q: float) -> float:
    """Return (1 + s + s^2 / 3) exp(-s) for s = √5 q."""
    s = _SQRT5 * q
    return (1.0 + s + s * s / 3.0) * _compute_negative_exp(s)


@fast_kernel
def wendland_c2(q: float) -> float:
    """Return (1 - q)^4 (4q + 1), and 0 where q >= 1, for q = distance / support radius."""
    # Single-precision constants keep the precision of q, whichever it is.
    t = max(np.float32(1) - q, np.float32(0))
    return (t * t) * (t * t) * (np.float32(4) * q + np.float32(1))  # type: ignore[return-value]
