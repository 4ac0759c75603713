"""Conjugate gradients on the column-max scaled system, preconditioned by a multigrid V-cycle.

The solver is bound by memory traffic, so it works in place, in the precision of the block, and prepares each
level in one pass over its rows. Arrays carry the stencil's margin unless stated.
"""

import math
from typing import NamedTuple

import numpy as np

from conditioning.stencil import accumulate_row_column_max, scale_stencil, scale_stencil_row
from pipeline.spatial.point_arrays import allocate_zeros
from pipeline.surface.lattice.kernels.stencil import (
    INNER,
    PAD,
    factor_line,
    get_band_offsets,
    get_couplings,
    restore_row_sums,
    subtract_product,
    sweep_down,
    sweep_up,
)
from pipeline.surface.lattice.kernels.transfers import (
    allocate_coarse_band,
    allocate_coarsening_ring,
    coarsen_band_row,
    coarsen_vector,
    get_coarsening_stop,
    refine_vector,
    restrict,
    subtract_refined,
)
from terrafit_support.jit import fast_kernel

# A solve stops unconverged after this many iterations. It is a safety limit, not a tuned value.
MAX_ITERATIONS = 500
# Iterations between recomputations of the residual, because its single-precision updates drift. Each costs
# one more matrix product. The value is a heuristic trade-off between that cost and the drift.
RESIDUAL_REFRESH_INTERVAL = 5


class Solution(NamedTuple):
    """The coefficients of a solve, its iteration count, and whether it converged."""

    coefficients: np.ndarray
    iterations: int
    converged: bool


class ScaledSystem:
    """The system S A S, with S = diag(q^-1/2), and the chain of coarser systems below it.

    `band` is the stencil of A, which is scaled in place, and `weights` holds its row sums. Each coarser
    system is built from the unscaled rows, because subdivision suits heights and not scaled unknowns; the
    scaling goes into the transfers.
    """

    def __init__(self, band: np.ndarray, weights: np.ndarray) -> None:
        self.scaled, self.weights, self._couplings = band, weights, get_couplings(band)
        vectors = allocate_zeros((5, *weights.shape), band.dtype)
        self.scale, self.unscale, self._rhs, self._estimate, self._excess = vectors
        self._factors = allocate_zeros((len(band), 4, band.shape[3]), band.dtype)
        coarse_band = allocate_coarse_band(band)
        _prepare_level(band, get_band_offsets(band), self.scale, self.unscale, self._factors, coarse_band)
        self.coarser: ScaledSystem | None = None
        # A lattice that is no wider than the stencil is inverted directly. A coarser one would be no sparser.
        if max(weights.shape) > band.shape[2] + 2 * PAD:
            coarse_weights = coarsen_vector(weights)
            restore_row_sums(coarse_band, get_band_offsets(coarse_band), coarse_weights)
            self.coarser = ScaledSystem(coarse_band, coarse_weights)
        else:
            eigenvalues, eigenvectors = np.linalg.eigh(stencil_to_dense(band))
            is_resolved = eigenvalues > np.finfo(band.dtype).resolution * eigenvalues[-1]
            self._inverse = (
                eigenvectors[:, is_resolved] / eigenvalues[is_resolved] @ eigenvectors[:, is_resolved].T
            )

    def solve(self, rhs: np.ndarray, min_gain: float, start: np.ndarray | None = None) -> Solution:
        """Solve A c = `rhs`, until a step lowers cᵀAc - 2cᵀ`rhs` by at most `min_gain`.

        The solve starts from `start`, or else from the solution on the coarser levels. The coefficients have
        no margin. If single precision breaks down, the solve is repeated in double. If that does too, as when
        A is not positive definite, `converged` is false.
        """
        padded, iterations, converged = self._solve(rhs, min_gain, MAX_ITERATIONS, start)
        has_broken_down = not converged and iterations < MAX_ITERATIONS
        if has_broken_down and self.scaled.dtype != np.float64:
            band = scale_stencil(self.scaled, self.unscale)
            restore_row_sums(band, get_band_offsets(band), self.weights)
            retry = ScaledSystem(band, self.weights).solve(rhs, min_gain, start)
            return retry._replace(iterations=iterations + retry.iterations)
        return Solution(padded[INNER].copy(), iterations, converged)

    def _solve(
        self, rhs: np.ndarray, min_gain: float, max_iterations: int, start: np.ndarray | None = None
    ) -> Solution:
        """Conjugate gradients on the scaled system. `rhs`, `start` and the solution are not scaled.

        The steps are summed in the band's precision, and added to a solution and a residual in double
        precision. After a breakdown it returns unconverged, with fewer than `max_iterations` iterations.
        """
        solution, residual = allocate_zeros(rhs.shape), rhs.copy()
        correction, direction, image = allocate_zeros((3, *rhs.shape), self.scaled.dtype)
        if start is not None:
            correction[:] = start
        elif self.coarser:
            coarse = self.coarser._solve(coarsen_vector(rhs), 0.0, max_iterations=1).coefficients
            correction[:] = refine_vector(coarse, rhs.shape)
        vectors = correction, direction, image, self._rhs, self._estimate, self._excess, self.scale
        flat_vectors, energy = [vector.ravel() for vector in vectors], math.inf
        for iteration in range(max_iterations):
            if iteration % RESIDUAL_REFRESH_INTERVAL == 0:
                subtract_product(
                    self.scaled, self._couplings, self.unscale, self.weights, correction, residual
                )
                solution += correction
                correction.fill(0)
                np.multiply(residual, self.scale, out=self._rhs)
            self._run_v_cycle(with_excess=True)
            if not self.coarser:
                return Solution(solution + self._estimate * self.scale, 1, converged=True)
            energy, gain = _take_cg_step(1 / energy, *flat_vectors)
            if not 0 < gain < math.inf:
                # A residual of zero has no curvature either, but then the system is solved.
                return Solution(solution + correction, iteration, not self._rhs.any())
            if gain <= min_gain:
                return Solution(solution + correction, iteration + 1, converged=True)
        return Solution(solution + correction, max_iterations, converged=False)

    def _run_v_cycle(self, *, with_excess: bool = False) -> None:
        """Approximate the inverse times `_rhs`, into `_estimate`."""
        if (coarser := self.coarser) is None:
            self._estimate[INNER].flat = self._inverse @ self._rhs[INNER].ravel()
            return
        system = self.scaled, self._couplings, self._factors, self._rhs, self._estimate, self._excess
        sweep_up(*system)
        restrict(self._excess, self.unscale, coarser._rhs)
        coarser._rhs *= coarser.scale
        coarser._run_v_cycle()
        coarser._estimate *= coarser.scale
        subtract_refined(self._estimate, self.unscale, coarser._estimate)
        sweep_down(*system, with_excess)


def stencil_to_dense(band: np.ndarray) -> np.ndarray:
    """Return the small stencil matrix `band` as a dense matrix, with its nodes in row order."""
    rows, columns = band.shape[0] - 2 * PAD, band.shape[3] - 2 * PAD
    inner = band[PAD:-PAD, :, :, PAD:-PAD]
    y, dy, k, x = np.nonzero(inner)
    node, other = y * columns + x, (y + dy) * columns + x + k - 3
    matrix = np.zeros((rows * columns, rows * columns))
    matrix[node, other] = matrix[other, node] = inner[y, dy, k, x]
    return matrix


@fast_kernel
def _prepare_level(
    band: np.ndarray,
    offsets: np.ndarray,
    scale: np.ndarray,
    unscale: np.ndarray,
    factors: np.ndarray,
    coarse_band: np.ndarray,
) -> None:
    """Coarsen `band`, scale it by its column maxima and factor its lines, while each row is in the cache.

    A row is scaled once the three rows after it have their maxima. The other arrays start as zeros.
    """
    ring = allocate_coarsening_ring(coarse_band)
    for y in range(PAD, get_coarsening_stop(coarse_band)):
        coarsen_band_row(band, y, ring, coarse_band)
        if y < len(band) - PAD:
            accumulate_row_column_max(band, offsets, y, unscale[y])
            roots, inverse_roots = unscale[y, PAD:-PAD], scale[y, PAD:-PAD]
            for x in range(len(roots)):
                roots[x] = np.sqrt(roots[x])
                inverse_roots[x] = np.float32(1) / roots[x]
        if 2 * PAD <= y < len(band):
            scale_stencil_row(band, scale, y - PAD)
            factor_line(band[y - PAD, 0], factors[y - PAD], band[min(y + 1, len(band) - 1)])


@fast_kernel
def _take_cg_step(
    inverse_previous_energy: float,
    correction: np.ndarray,
    direction: np.ndarray,
    image: np.ndarray,
    residual: np.ndarray,
    estimate: np.ndarray,
    excess: np.ndarray,
    scale: np.ndarray,
) -> tuple[float, float]:
    """Step to the minimum along the next conjugate direction, whose `image` follows from the cycle's excess.

    Return the residual's energy, and the decrease in the objective. If the energy or the curvature is not
    positive, take no step and return a decrease of zero. Only `correction` is not scaled.
    """
    to_precision = residual.dtype.type
    energy = slope = curvature = to_precision(0)
    for i in range(len(image)):
        energy += residual[i] * estimate[i]
    beta = to_precision(energy * inverse_previous_energy)
    for i in range(len(image)):
        direction[i] = component = estimate[i] + beta * direction[i]
        image[i] = product = residual[i] + excess[i] + beta * image[i]
        slope += component * residual[i]
        curvature += component * product
    if energy <= 0 or curvature <= 0:
        return energy, 0.0
    length = slope / curvature
    for i in range(len(image)):
        correction[i] += length * direction[i] * scale[i]
        residual[i] -= length * image[i]
    return energy, length * slope
