"""The anisotropy of the ground: its principal direction and slope breaks, estimated from a pilot surface.

Ridges, valleys and banks have high curvature across their axis and little along it. A penalty aligned with
them continues them through gaps, and one that weakens at a slope break keeps that slope from affecting the
ground nearby.
"""

from typing import NamedTuple

import numpy as np

from pipeline.surface.lattice.kernels.stencil import INNER, PAD
from pipeline.surface.lattice.kernels.transfers import coarsen_vector
from terrafit_support.jit import fast_kernel

_MARGINS = (0, 0), (PAD, PAD), (PAD, PAD)


class AnisotropyParameters(NamedTuple):
    """The thresholds of the anisotropy estimate."""

    # Standard deviations of the blurs, in the pilot's nodes. Their radius must stay inside a tile's halo.
    # They were chosen by the errors in voids of five LiDAR files: the wide one continues a valley across a
    # wide void.
    direction_sigma: float = 1.5
    break_sigma: float = 0.7
    background_sigma: float = 3.0
    trend_sigma: float = 5.0
    # These are below 1, so that some stiffness remains across the straightest ridge.
    max_anisotropy: float = 0.9
    max_trend_anisotropy: float = 0.93
    # Ground that is far smoother than its surroundings is at most the inverse of this times as stiff.
    min_break_ratio: float = 0.1


ANISOTROPY_PARAMETERS = AnisotropyParameters()


class Curvature(NamedTuple):
    """The second differences of a pilot surface, in single precision."""

    squares: np.ndarray  # The xx, xy and yy entries of the squared Hessian, of shape (3, rows, columns).
    break_ratios: np.ndarray  # The bending at each node, over that of its surroundings.
    min_bending: np.float32  # Less bending gives no anisotropy.

    @classmethod
    def from_pilot(cls, pilot: np.ndarray, min_curvature: float) -> Curvature:
        """Measure the coefficients `pilot`. Second differences under `min_curvature` count as level."""
        squares, min_bending = _compute_squared_hessians(pilot), np.float32(min_curvature**2)
        bending = squares[0] + squares[2] + min_bending
        near, far = (
            gaussian_blur(bending, sigma)
            for sigma in (ANISOTROPY_PARAMETERS.break_sigma, ANISOTROPY_PARAMETERS.background_sigma)
        )
        return cls(squares, near / far, min_bending)

    def estimate_anisotropy(self) -> np.ndarray:
        """Return Dxx, Dxy and Dyy of `Penalty` on the pilot's lattice, each with the stencil's margin."""
        return self._compute_tensor(
            ANISOTROPY_PARAMETERS.direction_sigma, ANISOTROPY_PARAMETERS.max_anisotropy
        )

    def estimate_trend_anisotropy(self, unit: float) -> np.ndarray:
        """Return the same for the trend, whose lattice is twice as coarse as the pilot's.

        `unit` is the point spacing in finest nodes, and at least 1.
        """
        layers = np.pad([*self.squares, self.break_ratios, np.ones_like(self.break_ratios)], _MARGINS)
        *sums, counts = (coarsen_vector(layer)[INNER] for layer in layers)
        means = np.divide(sums, counts)
        return Curvature(means[:3], means[3], self.min_bending)._compute_tensor(
            ANISOTROPY_PARAMETERS.trend_sigma * min(unit, 2.0) / 2, ANISOTROPY_PARAMETERS.max_trend_anisotropy
        )

    def _compute_tensor(self, sigma: float, max_anisotropy: float) -> np.ndarray:
        xx, xy, yy = (gaussian_blur(square, sigma) for square in self.squares)
        scale = max_anisotropy / (xx + yy + self.min_bending)
        along_x, diagonal = scale * (yy - xx), -2 * scale * xy
        size = np.sqrt(
            (1 + ANISOTROPY_PARAMETERS.min_break_ratio)
            / ((self.break_ratios + ANISOTROPY_PARAMETERS.min_break_ratio) * (1 - along_x**2 - diagonal**2))
        )
        return np.pad([size * (1 + along_x), size * diagonal, size * (1 - along_x)], _MARGINS)


def gaussian_blur(values: np.ndarray, sigma: float) -> np.ndarray:
    """Return the 2D `values` blurred with a standard deviation of `sigma` nodes, with edge padding."""
    radius = round(2.5 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return _convolve(values, (taps / taps.sum()).astype(values.dtype))


@fast_kernel
def _convolve(values: np.ndarray, taps: np.ndarray) -> np.ndarray:
    (rows, columns), radius = values.shape, len(taps) // 2
    out, line = np.zeros_like(values), np.empty(columns + 2 * radius, values.dtype)
    for y in range(rows):
        line[:] = 0.0
        for k in range(len(taps)):
            source, target = values[min(max(y + k - radius, 0), rows - 1)], line[radius:]
            for x in range(columns):
                target[x] += taps[k] * source[x]
        for k in range(radius):
            line[k], line[radius + columns + k] = line[radius], line[radius + columns - 1]
        for k in range(len(taps)):
            source, target = line[k:], out[y]
            for x in range(columns):
                target[x] += taps[k] * source[x]
    return out


@fast_kernel
def _compute_squared_hessians(coefficients: np.ndarray) -> np.ndarray:
    """Return the xx, xy and yy entries of the squared Hessian. Edge nodes copy their neighbour's."""
    rows, columns = coefficients.shape
    out = np.empty((3, rows, columns), np.float32)
    for row in range(rows):
        y = min(max(row, 1), rows - 2)
        for column in range(columns):
            x = min(max(column, 1), columns - 2)
            xx, yy = (
                coefficients[y, x - 1] - 2 * coefficients[y, x] + coefficients[y, x + 1],
                coefficients[y - 1, x] - 2 * coefficients[y, x] + coefficients[y + 1, x],
            )
            xy = (
                coefficients[y + 1, x + 1]
                - coefficients[y + 1, x - 1]
                - coefficients[y - 1, x + 1]
                + coefficients[y - 1, x - 1]
            ) / 4
            out[0, row, column], out[2, row, column] = xx * xx + xy * xy, yy * yy + xy * xy
            out[1, row, column] = xy * (xx + yy)
    return out
