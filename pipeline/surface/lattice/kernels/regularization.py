"""The solve of the finest lattice, with a penalty adapted from coarser fits of the same normal equations.

A plain thin plate extrapolates every slope at a gap's boundary, so a kerb or a ramp there makes a pit or a
dome. Here a stiff fit, the trend, interpolates the landforms. Tension acts on the difference from that trend,
so small relief decays within a few spacings of the last points.
"""

from typing import NamedTuple

import numpy as np

from pipeline.surface.lattice.kernels.anisotropy import Curvature
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.bounds import Bounds
from pipeline.surface.lattice.kernels.cross_sections import Crossings
from pipeline.surface.lattice.kernels.multigrid import Solution
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.reducer import flag_occupied_nodes, solve_block
from pipeline.surface.lattice.kernels.stencil import INNER, PAD
from pipeline.surface.lattice.kernels.transfers import coarsen_block, refine_vector


class RegularizationParameters(NamedTuple):
    """The thresholds of the adaptive penalty."""

    # The pilot fit's smoothing, relative to the fit's: chosen so that it shows the landforms and not the
    # noise.
    pilot_stiffness: float = 15.0
    # The coarser fits' tolerance, relative to the fit's. It can be looser, as they only adapt the penalty.
    pilot_tolerance: float = 3.0
    # Curvature under this fraction of the points' noise gives no anisotropy. It is a round number, far below
    # the noise.
    min_curvature: float = 0.01
    # The trend's smoothing, with one point per node. It removes wavelengths under about 9 point spacings.
    # Values from 2 to 30 gave much the same errors in wide voids.
    trend_smoothing: float = 5.0
    # The distance into a gap, in point spacings, over which the residual from the trend decays. With the
    # minimum tension t it is 2 / √t, which makes the penalty (k² + t / 2)², the prior of a Matérn field.
    decay_length: float = 14.0
    # Relief along a line is interpolated across a gap if its wavenumber exceeds this many radians per gap. At
    # about 5, a plate alone keeps half of it at the middle of the gap.
    min_relief_wavenumber: float = 1.5
    # The first fit decays quickly away from the lines, so their relief is measured again from the second.
    relief_pass_count: int = 2
    # The weight of the constraints across a gap, relative to the penalty: enough to dominate at every
    # wavelength of the lattice.
    relief_stiffness: float = 4.0
    # The weight of the points in one point's area that chance seldom exceeds.
    max_typical_weight: float = 2.0


REGULARIZATION_PARAMETERS = RegularizationParameters()


class Regularization(NamedTuple):
    """The properties of a tile's points that adapt its penalty."""

    noise: float
    tolerance: float
    point_spacing: float = 1.0  # in nodes
    gap_tension: float | None = None  # The trend's tension. If None, tension acts towards a plane.
    has_gaps: bool = True  # If false, the pilot fit serves as the trend.
    factors: np.ndarray | None = None  # The smoothing factor at each node.
    line_weights: np.ndarray | None = None  # The points' weight at each node, if they lie on lines.
    bounds: Bounds | None = None
    is_step: np.ndarray | None = None  # A mask of the nodes beside walls and cliffs.
    step_factor: float = 1.0  # The smoothing factor at those nodes.


class CoarseEstimates(NamedTuple):
    """What the coarser fits contribute to the finest. Each array has the stencil's margin."""

    anisotropy: np.ndarray
    trend: np.ndarray | None  # The coefficients that tension pulls towards, if not a plane.
    start: np.ndarray  # The coefficients that the solve starts from.


def solve_regularized(total: Block, penalty: Penalty, regularization: Regularization) -> Solution:
    """Solve the block `total` with `penalty`, adapted by `regularization`. Overwrites `total`."""
    anisotropy, trend, start = fit_coarse_estimates(total, penalty, regularization)
    if regularization.is_step is not None:
        # Points of high weight are already smoothed less, as where a later survey detected change.
        rows, columns = np.add(np.nonzero(regularization.is_step), PAD)
        weights = total.weights[rows, columns] * regularization.point_spacing**2
        factors = np.minimum(
            regularization.step_factor
            * np.maximum(weights / REGULARIZATION_PARAMETERS.max_typical_weight, 1),
            1,
        )
        anisotropy[:, rows, columns] *= np.sqrt(factors)
    crossings = (
        None
        if regularization.line_weights is None
        else Crossings.from_node_weights(regularization.line_weights)
    )
    stiff_plate = crossings and _fit_stiff_plate(total, crossings.gap, regularization)
    if trend is not None:
        penalty.add_trend(trend, anisotropy, total.rhs)
        if regularization.has_gaps and regularization.line_weights is None:
            # Tension alone would carry the mean residual of a gap's boundary all the way across it.
            decay_length = REGULARIZATION_PARAMETERS.decay_length * max(regularization.point_spacing, 1.0)
            weight = penalty.smoothing * penalty.tension / decay_length**2
            total.add_soft_constraints(weight * ~flag_occupied_nodes(total), trend[INNER])

    def solve(block: Block, start: np.ndarray) -> Solution:
        return solve_block(block, penalty, regularization.tolerance, anisotropy, regularization.bounds, start)

    if not crossings or stiff_plate is None:
        return solve(total, start)
    solution = solve(Block.from_sum([total]), start)
    for _ in range(REGULARIZATION_PARAMETERS.relief_pass_count):
        relief, confidence = crossings.interpolate_relief(solution.coefficients - stiff_plate)
        if not confidence.any():
            break
        constrained = Block.from_sum([total])
        constrained.add_soft_constraints(
            REGULARIZATION_PARAMETERS.relief_stiffness
            * penalty.smoothing
            * (1 + penalty.tension)
            * confidence**4,
            stiff_plate + relief,
        )
        solution = solve(constrained, np.pad(solution.coefficients, PAD))
    return solution


def fit_coarse_estimates(total: Block, penalty: Penalty, regularization: Regularization) -> CoarseEstimates:
    """Return the anisotropy, the trend and the initial guess for the block `total`.

    They come from a pilot fit on every second node and the trend's fit on every fourth, whose stiffness
    derives from `penalty` and `regularization`.
    """
    pilot_block, shape = coarsen_block(total), total.rhs.shape
    pilot_shape = pilot_block.rhs.shape
    tolerance, unit = (
        REGULARIZATION_PARAMETERS.pilot_tolerance * regularization.tolerance,
        max(regularization.point_spacing, 1.0),
    )
    tension = penalty.tension if regularization.gap_tension is None else regularization.gap_tension
    has_trend = regularization.gap_tension is not None and regularization.has_gaps
    trend_block = coarsen_block(pilot_block) if has_trend else None
    node_scales = isotropic = None
    if regularization.factors is not None:
        node_scales = np.pad(np.sqrt(regularization.factors, dtype=np.float32), PAD, mode="edge")
        isotropic = np.multiply.outer(np.array([1, 0, 1], np.float32), _subsample(node_scales, pilot_shape))
    pilot_penalty = Penalty(REGULARIZATION_PARAMETERS.pilot_stiffness * penalty.smoothing, tension)
    pilot = solve_block(pilot_block, pilot_penalty.coarsen(2), tolerance, isotropic).coefficients
    curvature = Curvature.from_pilot(pilot, REGULARIZATION_PARAMETERS.min_curvature * regularization.noise)
    anisotropy = np.stack([refine_vector(layer, shape) for layer in curvature.estimate_anisotropy()])
    if node_scales is not None:
        anisotropy *= node_scales
    pilot = np.pad(pilot, PAD)
    if trend_block is None:
        start = refine_vector(pilot, shape)
        return CoarseEstimates(anisotropy, None if regularization.gap_tension is None else start, start)
    smoothing = max(
        REGULARIZATION_PARAMETERS.trend_smoothing * unit**4 / regularization.point_spacing**2,
        pilot_penalty.smoothing,
    )
    trend = solve_block(
        trend_block,
        Penalty(smoothing, tension).coarsen(4),
        tolerance,
        curvature.estimate_trend_anisotropy(unit),
    ).coefficients
    trend = refine_vector(np.pad(trend, PAD), pilot_shape)
    # The pilot is the better guess wherever points reach, and the trend in the gaps.
    start = np.where(pilot_block.weights > np.finfo(np.float32).eps, pilot, trend)
    return CoarseEstimates(anisotropy, refine_vector(trend, shape), refine_vector(start, shape))


def _subsample(fine: np.ndarray, coarse_shape: tuple[int, ...]) -> np.ndarray:
    """Return the values of `fine` at the nodes of the coarser lattice. Both have the stencil's margin."""
    rows, columns = (2 * np.arange(size) - PAD - 2 for size in coarse_shape)
    return fine.take(rows, 0, mode="clip").take(columns, 1, mode="clip")


def _fit_stiff_plate(total: Block, gap: float, regularization: Regularization) -> np.ndarray:
    """Return the coefficients of a plate too stiff to follow features much narrower than `gap` nodes."""
    # A line of w points per node bends a plate of smoothing s up to the wavenumber (w / 4s)^(1/3).
    weights = regularization.line_weights
    assert weights is not None
    line_weight = float((weights**2).sum() / weights.sum()) * 2
    penalty = Penalty(line_weight / 4 * (gap / REGULARIZATION_PARAMETERS.min_relief_wavenumber) ** 3, 0)
    block = coarsen_block(total)
    # In single precision, so stiff a penalty would obscure the points.
    block = block._replace(band=block.band.astype(np.float64))
    solution = solve_block(block, penalty.coarsen(2), regularization.tolerance)
    return refine_vector(np.pad(solution.coefficients, PAD), total.rhs.shape)[INNER]
