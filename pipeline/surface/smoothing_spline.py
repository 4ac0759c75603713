"""A smoothing spline on plain arrays: one lattice, with no tiles, tuning or outlier tests."""

from typing import NamedTuple

import numpy as np

from pipeline.spatial.columns import XY, X, Y, Z
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.basis import evaluate_basis
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.reducer import solve_block


class SmoothingSpline(NamedTuple):
    """A lattice surface over a rectangle that starts at the origin."""

    coefficients: np.ndarray
    spacing: float
    mean_height: float

    @classmethod
    def from_points(
        cls,
        points: np.ndarray,
        shape: tuple[int, ...],
        spacing: float,
        *,
        smoothing: float,
        tension: float,
        tolerance: float,
    ) -> SmoothingSpline:
        """Fit (n, 4) rows of (x, y, z, weight) that lie in a rectangle of `shape` (height, width).

        `spacing` is between nodes, in the unit of x and y. `tolerance` is that of `solve_block`, in the
        unit of z.
        """
        points = points.astype(float)
        mean_height = points[:, Z].mean()
        points[:, XY] /= spacing
        points[:, Z] -= mean_height
        rows, columns = (int(side / spacing) + 4 for side in shape)
        block = Block.zeros(rows, columns)
        block.add_points(points)
        return cls(
            solve_block(block, Penalty(smoothing, tension), tolerance).coefficients, spacing, mean_height
        )

    def compute_residuals(self, points: np.ndarray) -> np.ndarray:
        """Return the float32 height of each of (n, 3) `points` above the spline."""
        x, y = (points[:, axis].astype(float) / self.spacing for axis in (X, Y))
        residuals: np.ndarray = points[:, Z] - self.mean_height - evaluate_basis(self.coefficients, x, y)
        return residuals.astype(np.float32)
