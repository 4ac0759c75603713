"""Products and line Gauss-Seidel sweeps for the 7 x 7 stencil matrices of `conditioning.stencil`.

A point touches 4 x 4 nodes, so the normal equations couple each node with those up to three away. The entry
`band[y, dy, k, x]` couples node (y, x) with node (y + dy, x + k - 3), for dy in 0..3 and k in 0..6.
"""

import numpy as np

from conditioning.stencil import get_coupling_offsets
from pipeline.surface.lattice.kernels.intrinsics import prefetch
from terrafit_support.jit import fast_kernel, ordered_kernel
from terrafit_support.simd import add_products, add_weighted, add_weighted_differences

PAD = 3  # the margin of zeros on each side of a matrix or a vector, in nodes
INNER = (slice(PAD, -PAD),) * 2  # a vector without its margin
# The relative error that rounding leaves in a diagonal entry is below this. A larger error of its row's sum
# comes from far larger couplings, as at a node that barely overlaps the finer lattice.
MAX_DIAGONAL_ROUNDING = np.float32(1e-5)

CENTRE_ROW_START, CENTRE_ROW_STOP = 21, 28  # The range of a node's couplings within its row.


def get_couplings(band: np.ndarray) -> np.ndarray:
    """Return the flat offsets of a node's couplings in the stencil `band`."""
    return get_coupling_offsets(PAD, band.shape[3])


def get_band_offsets(band: np.ndarray) -> np.ndarray:
    """Return a contiguous copy of the offsets into `band` among those of `get_couplings`."""
    return get_couplings(band)[:, 0].copy()


@fast_kernel
def _add_coupled(out: np.ndarray, band: np.ndarray, v: np.ndarray, y: int, starts: np.ndarray) -> None:
    """Add row `y` of `band` times `v` to `out`, for the couplings `starts` only."""
    add_products(out, band, 28 * y * v.shape[1] + PAD, v, y * v.shape[1] + PAD, starts)


@fast_kernel
def subtract_product(
    band: np.ndarray,
    starts: np.ndarray,
    unscale: np.ndarray,
    weights: np.ndarray,
    v: np.ndarray,
    residual: np.ndarray,
) -> None:
    """Subtract A `v` from `residual`, where `band` is the stencil of A divided by `unscale` on both sides.

    `weights` holds the row sums of A. The couplings are applied to differences between neighbours, so their
    rounding errors do not grow with `v`. `starts` comes from `get_couplings`.
    """
    width = v.shape[1]
    sums = np.empty(width - 2 * PAD, v.dtype)
    for y in range(PAD, len(v) - PAD):
        sums.fill(0)
        add_weighted_differences(sums, band, 28 * y * width + PAD, v, y * width + PAD, starts, unscale)
        target, values, row_sums, factors = residual[y, PAD:], v[y, PAD:], weights[y, PAD:], unscale[y, PAD:]
        for x in range(len(sums)):
            target[x] -= row_sums[x] * values[x] + factors[x] * sums[x]


@fast_kernel
def restore_row_sums(band: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> None:
    """Adjust the diagonal of `band` so that its row sums are `weights`.

    Otherwise their rounding errors would grow with each level. `offsets` comes from `get_band_offsets`.
    """
    width, ones = band.shape[3], np.ones(len(offsets), band.dtype)
    excess = np.empty(width - 2 * PAD, band.dtype)
    for y in range(PAD, len(band) - PAD):
        diagonal, row_sums = band[y, 0, PAD, PAD:], weights[y, PAD:]
        for x in range(len(excess)):
            excess[x] = -row_sums[x]
        add_weighted(excess, band, 28 * y * width + PAD, offsets, ones)
        for x in range(len(excess)):
            limit = MAX_DIAGONAL_ROUNDING * diagonal[x]
            diagonal[x] -= min(max(excess[x], -limit), limit)


@ordered_kernel
def factor_line(line: np.ndarray, factors: np.ndarray, next_band_row: np.ndarray) -> None:
    """Compute the LDLᵀ factors of a row's 7-diagonal block, whose couplings are `line`.

    `factors[:, x]` receives 1/d, followed by the three subdiagonals. Each step depends on the previous one,
    which leaves time to prefetch `next_band_row`.
    """
    d1 = d2 = d3 = a1 = a2 = a3 = b2 = b3 = c3 = np.float32(0)
    for x in range(PAD, line.shape[1] - PAD):
        prefetch(next_band_row, 28 * x)
        prefetch(next_band_row, 28 * x + 14)
        i = np.uint32(x)
        d = line[3, i] - c3 * c3 * d3 - b2 * b2 * d2 - a1 * d1 * a1
        inverse = np.float32(1) / d
        l1 = (line[4, i] - b2 * b3 * d2 - a1 * a2 * d1) * inverse
        l2 = (line[5, i] - a1 * a3 * d1) * inverse
        l3 = line[6, i] * inverse
        factors[0, i], factors[1, i], factors[2, i], factors[3, i] = inverse, l1, l2, l3
        d1, d2, d3, a1, a2, a3, b2, b3, c3 = d, d1, d2, l1, l2, l3, a2, a3, b3


@ordered_kernel
def _solve_line(
    factors: np.ndarray, rhs: np.ndarray, known: np.ndarray, out: np.ndarray, next_band_row: np.ndarray
) -> None:
    """Solve one row's block for `rhs` - `known` into `out`, using its `factors`. Overwrites `known`.

    Each step depends on the previous one, which leaves time to prefetch the band's row `next_band_row`.
    """
    inverse, l1, l2, l3 = factors[0], factors[1], factors[2], factors[3]
    t1 = t2 = t3 = np.float32(0)
    for x in range(len(known)):
        prefetch(next_band_row, 7 * len(out) + 11 * x)
        t = rhs[x + 3] - known[x] - l3[x] * t3 - l2[x + 1] * t2 - l1[x + 2] * t1
        known[x] = t
        t1, t2, t3 = t, t1, t2
    t1 = t2 = t3 = np.float32(0)
    for step in range(len(known)):
        prefetch(next_band_row, 17 * len(out) + 11 * step)
        # Unsigned indices avoid Numba's check for negative ones.
        x, padded_x = np.uint32(len(known) - 1 - step), np.uint32(len(known) + 2 - step)  # type: ignore[assignment]
        t = known[x] * inverse[padded_x] - l3[padded_x] * t3 - l2[padded_x] * t2 - l1[padded_x] * t1
        out[padded_x] = t
        t1, t2, t3 = t, t1, t2


@fast_kernel
def sweep_up(
    band: np.ndarray,
    starts: np.ndarray,
    factors: np.ndarray,
    rhs: np.ndarray,
    v: np.ndarray,
    excess: np.ndarray,
) -> None:
    """Run one line Gauss-Seidel sweep on `band` v = `rhs`, from zero, into `v`.

    `starts` comes from `get_couplings`, and `factors` from `factor_line`. `excess` receives band·v - rhs,
    which needs only the rows above.
    """
    known = np.empty(rhs.shape[1] - 2 * PAD, rhs.dtype)
    for y in range(PAD, len(v)):
        if y < len(v) - PAD:
            known.fill(0)
            _add_coupled(known, band, v, y, starts[:CENTRE_ROW_START])
            _solve_line(factors[y], rhs[y], known, v[y], band[y])
        if y >= 2 * PAD:
            row = excess[y - 3, PAD:-PAD]
            row.fill(0)
            _add_coupled(row, band, v, y - 3, starts[CENTRE_ROW_STOP:])


@fast_kernel
def sweep_down(
    band: np.ndarray,
    starts: np.ndarray,
    factors: np.ndarray,
    rhs: np.ndarray,
    v: np.ndarray,
    excess: np.ndarray,
    with_excess: bool,  # noqa: FBT001
) -> None:
    """Improve `v` by one sweep in the reverse order of `sweep_up`, which makes the pair symmetric.

    The arrays are as in `sweep_up`. If `with_excess`, `excess` receives band·v - rhs, which comes only from
    the change in the rows below.
    """
    known = np.empty(rhs.shape[1] - 2 * PAD, rhs.dtype)
    for y in range(len(v) - PAD - 1, -1, -1):
        if y >= PAD:
            row = excess[y, PAD:-PAD]
            known.fill(0)
            _add_coupled(known, band, v, y, starts[:CENTRE_ROW_START])
            for x in range(len(row)):
                row[x] = -known[x]
            _add_coupled(known, band, v, y, starts[CENTRE_ROW_STOP:])
            _solve_line(factors[y], rhs[y], known, v[y], band[max(y - 4, 0)])
        if with_excess and y < len(v) - 2 * PAD:
            _add_coupled(excess[y + 3, PAD:-PAD], band, v, y + 3, starts[:CENTRE_ROW_START])
