"""Estimate the translation or vertical offset of points from a surface, using unchanged patches."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.change.kernels.significance import NMAD_FACTOR, estimate_mode
from pipeline.spatial.boxes import Box
from pipeline.spatial.columns import XY, Z
from pipeline.spatial.tiling import TileGrid

HeightFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

# The standard error of the median of n normal values, in MADs over sqrt(n).
MEDIAN_ERROR_FACTOR = math.sqrt(math.pi / 2) * NMAD_FACTOR


class ShiftParameters(NamedTuple):
    """Heuristic thresholds, checked by benchmarks/alignment.py. Lengths are in point spacings."""

    # Patches are accepted or rejected whole, since the noise of single points hides a thin layer.
    patch_size: float = 8.0
    # Slopes are measured over twice this, so that they are not dominated by noise.
    slope_step: float = 1.0
    # A horizontal direction is used only if its standard error is below this.
    max_standard_error: float = 0.15
    # The iteration stops at a horizontal step below this, or after `max_step_count` steps.
    step_tolerance: float = 0.002
    max_step_count: int = 40
    # Tukey's biweight is zero for a point, or a patch, beyond this many standard deviations.
    cutoff: float = 3.0
    min_patch_points: int = 8
    min_patch_count: int = 6


SHIFT_PARAMETERS = ShiftParameters()


class OffsetParameters(NamedTuple):
    """The thresholds of the test for a common vertical offset."""

    # The ground is divided into 2^split_count patches, of which `min_agreeing_fraction` must agree. A bias is
    # then detected beside a pile or a pit, and a layer over half the ground is not mistaken for one.
    split_count: int = 4
    min_agreeing_fraction: float = 0.8
    # A patch agrees if it is within this fraction of the offset, or within `max_standard_errors`. The offset
    # must exceed that many standard errors of a patch, so that an unchanged patch disagrees.
    relative_tolerance: float = 0.25
    max_standard_errors: float = 2.5

    @property
    def min_point_count(self) -> int:
        """The number of differences that gives every patch enough points."""
        return SHIFT_PARAMETERS.min_patch_points << self.split_count


OFFSET_PARAMETERS = OffsetParameters()


class ShiftEstimate(NamedTuple):
    """A translation that aligns points to a surface, with its diagnostics."""

    shift: np.ndarray  # To be added to x, y and z.
    z_deviation: float
    unchanged_fraction: float  # The fraction of the points in patches that were used.
    direction_count: int  # The number of horizontal directions that the relief constrains: 0, 1 or 2.


class _LinearSystem(NamedTuple):
    """The weighted least-squares problem at one shift."""

    design: np.ndarray  # rows of (slope east, slope north, -1)
    residuals: np.ndarray  # The heights of the shifted points above the surface.
    weights: np.ndarray


def estimate_shift(
    points: np.ndarray, compute_heights: HeightFunction, spacing: float, min_error: float
) -> ShiftEstimate | None:
    """Return the shift that puts `points` (n, 3) on the surface `compute_heights`.

    Return None if they fill too few patches.

    `spacing` is the point spacing, and `min_error` the positive minimum error of a height. A horizontal
    direction without relief above the noise gets no shift. That includes a uniform slope, along which a shift
    equals a rise.
    """
    grid = TileGrid(SHIFT_PARAMETERS.patch_size * spacing, origin=Box.from_points(points)[:2])
    patches = [
        rows
        for _, rows in grid.group_points(*points[:, XY].T)
        if len(rows) >= SHIFT_PARAMETERS.min_patch_points
    ]
    if len(patches) < SHIFT_PARAMETERS.min_patch_count:
        return None
    problem = _ShiftProblem(
        points[np.concatenate(patches)],
        np.array(list(map(len, patches))),
        compute_heights,
        spacing,
        min_error,
    )
    shift, state = problem.solve(np.eye(3))
    variances, axes = np.linalg.eigh(problem.estimate_covariance(shift, state)[:2, :2])
    constrained_axes = axes[:, variances < (SHIFT_PARAMETERS.max_standard_error * spacing) ** 2]
    basis = np.zeros((3, constrained_axes.shape[1] + 1))
    basis[:2, :-1], basis[2, -1] = constrained_axes, 1
    if constrained_axes.shape[1] < 2:
        shift, state = problem.solve(basis)
    is_used = problem.sum_by_patch(state.weights) > 0
    scores = problem.sum_by_patch(state.weights * state.residuals)
    # The biweight's influence grows more slowly than its weight, which about doubles the naive error.
    deviation = 2 * np.sqrt(scores @ scores) / state.weights.sum()
    return ShiftEstimate(
        shift,
        float(deviation),
        float(problem.sizes[is_used].sum() / problem.sizes.sum()),
        len(constrained_axes.T),
    )


class _ShiftProblem:
    def __init__(
        self,
        points: np.ndarray,
        sizes: np.ndarray,
        compute_heights: HeightFunction,
        spacing: float,
        min_error: float,
    ) -> None:
        self.points, self.sizes, self.compute_heights, self.spacing, self.min_error = (
            points,
            sizes,
            compute_heights,
            spacing,
            min_error,
        )

    def sum_by_patch(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, which has a row per point, over each patch."""
        return np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes)

    def solve(self, basis: np.ndarray) -> tuple[np.ndarray, _LinearSystem]:
        """Take reweighted Gauss-Newton steps, along the columns of `basis` only."""
        shift = np.zeros(3)
        for _ in range(SHIFT_PARAMETERS.max_step_count):
            design, residuals = self._linearise(shift)
            level, weights = self._compute_weights(residuals)
            weighted = (design @ basis).T * weights
            step = basis @ np.linalg.lstsq(weighted @ design @ basis, weighted @ residuals, rcond=1e-10)[0]
            # The slopes are valid only within their finite-difference step.
            step /= max(np.hypot(*step[:2]) / (SHIFT_PARAMETERS.slope_step * self.spacing), 1)
            shift += step
            if (
                np.hypot(*step[:2]) < SHIFT_PARAMETERS.step_tolerance * self.spacing
                and abs(level) < self.min_error
            ):
                break
        return shift, _LinearSystem(design, residuals - design @ step, weights)

    def estimate_covariance(self, shift: np.ndarray, state: _LinearSystem) -> np.ndarray:
        """Return the covariance of `shift`, from finite differences of the estimating equations in `state`.

        A noisy surface has slopes even on flat ground, which the normal equations would mistake for relief.
        Unlike real slopes, those do not restore displaced points.
        """

        def compute_gradient(trial_shift: np.ndarray) -> np.ndarray:
            design, residuals = self._linearise(trial_shift)
            gradient: np.ndarray = design.T @ (state.weights * residuals)
            return gradient

        steps = np.diag([self.spacing, self.spacing, self.min_error])
        jacobian = np.array(
            [
                (compute_gradient(shift - step) - compute_gradient(shift + step)) / (2 * step.sum())
                for step in steps
            ]
        ).T
        scores = self.sum_by_patch(state.design * (state.weights * state.residuals)[:, None])
        spread = scores.T @ scores + np.eye(3) * self.min_error**2 * state.weights.sum() * 1e-6
        return np.linalg.inv(
            jacobian.T @ np.linalg.solve(spread, jacobian) + np.eye(3) * (1e-3 / self.spacing) ** 2
        )

    def _linearise(self, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (x, y, z), step = (self.points + shift).T, SHIFT_PARAMETERS.slope_step * self.spacing
        dx, dy = np.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]])[:, :, None] * step
        centre, east, west, north, south = self.compute_heights((x + dx).ravel(), (y + dy).ravel()).reshape(
            5, -1
        )
        return np.column_stack([east - west, north - south, np.full(len(x), -2 * step)]) / (
            2 * step
        ), z - centre

    def _compute_weights(self, residuals: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the level that most patches share, and each point's weight."""
        groups = np.split(residuals, np.cumsum(self.sizes)[:-1])
        levels = np.array([np.median(group) for group in groups])
        centred = residuals - np.repeat(levels, self.sizes)
        noises = np.array(
            [np.median(np.abs(group - median)) for group, median in zip(groups, levels, strict=True)]
        )
        # Rough patches get less weight. Smooth ones get no more than the median patch, since flat ground is
        # smooth at any shift.
        noises = np.maximum(noises, max(np.median(noises), self.min_error)) * NMAD_FACTOR
        # The shortest half of the levels is taken as unchanged ground.
        level, deviation = estimate_mode(levels, 0.5)
        spread = max(deviation, self.min_error) * noises / noises.min()
        patch_weights = (
            _compute_biweight((levels - level) / (SHIFT_PARAMETERS.cutoff * spread))
            / noises**2
            * noises.min() ** 2
        )
        point_weights = _compute_biweight(centred / np.repeat(SHIFT_PARAMETERS.cutoff * noises, self.sizes))
        return level, np.repeat(patch_weights, self.sizes) * point_weights


def _compute_biweight(ratios: np.ndarray) -> np.ndarray:
    weights: np.ndarray = np.maximum(1 - ratios**2, 0) ** 2
    return weights


def find_common_offset(differences: np.ndarray) -> float | None:
    """Return the vertical offset that nearly all patches share, as with a bias, or None.

    `differences` has rows of (x, y, dz).
    """
    if len(differences) < OFFSET_PARAMETERS.min_point_count:
        return None
    patches = [differences]
    for _ in range(OFFSET_PARAMETERS.split_count):
        patches = [half for patch in patches for half in _bisect_points(patch)]
    medians = np.array([np.median(patch[:, Z]) for patch in patches])
    spreads = [
        np.median(np.abs(patch[:, Z] - median)) for patch, median in zip(patches, medians, strict=True)
    ]
    error = MEDIAN_ERROR_FACTOR * float(np.median(spreads)) / np.sqrt(len(patches[0]))
    offset = float(np.median(medians))
    is_consistent = np.abs(medians - offset) <= max(
        OFFSET_PARAMETERS.relative_tolerance * abs(offset), OFFSET_PARAMETERS.max_standard_errors * error
    )
    return (
        offset
        if abs(offset) > OFFSET_PARAMETERS.max_standard_errors * error
        and is_consistent.mean() >= OFFSET_PARAMETERS.min_agreeing_fraction
        else None
    )


def _bisect_points(rows: np.ndarray) -> list[np.ndarray]:
    coordinates = rows[:, np.ptp(rows[:, XY], axis=0).argmax()]
    return np.array_split(rows[np.argsort(coordinates, kind="stable")], 2)
