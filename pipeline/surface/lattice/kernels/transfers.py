"""Transfers between a lattice and the one twice as coarse, by cubic B-spline subdivision, P.

Coarse node J coincides with fine node 2J - 2. Arrays carry the stencil's margin unless stated.
"""

from itertools import product

import numpy as np

from pipeline.spatial.point_arrays import allocate_zeros
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.stencil import PAD, get_band_offsets, restore_row_sums
from terrafit_support.jit import fast_kernel
from terrafit_support.simd import make_run_combiner

SUBDIVISION = np.array([1, 4, 6, 4, 1], np.float32) / 8  # Exact, so it suits either precision.


def get_coarse_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the shape, on the next coarser lattice, of a vector of `shape`."""
    rows, columns = ((size - 2 * PAD + 3) // 2 + 1 + 2 * PAD for size in shape)
    return rows, columns


def allocate_coarse_band(band: np.ndarray) -> np.ndarray:
    """Return a stencil of zeros for the lattice twice as coarse as that of `band`."""
    rows, columns = get_coarse_shape((band.shape[0], band.shape[3]))
    return allocate_zeros((rows, 4, 7, columns), band.dtype)


def coarsen_block(block: Block) -> Block:
    """Return the Galerkin product PᵀAP of the matrix of `block`, with Pᵀ times its vectors."""
    band, weights = allocate_coarse_band(block.band), coarsen_vector(block.weights)
    _coarsen_band(block.band, band)
    restore_row_sums(band, get_band_offsets(band), weights)
    return Block(band, coarsen_vector(block.rhs), weights, block.point_weight)


def coarsen_vector(fine: np.ndarray) -> np.ndarray:
    """Return Pᵀ times the vector `fine`."""
    out = allocate_zeros(get_coarse_shape(fine.shape), fine.dtype)
    restrict(fine, None, out)
    return out


def refine_vector(coarse: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return P times the vector `coarse`, in an array of `shape`."""
    out = allocate_zeros(shape, coarse.dtype)
    subtract_refined(out, None, -coarse)
    return out


def build_refinement_matrix(fine: range, coarse: range, ratio: int) -> np.ndarray:
    """Return the matrix from `coarse` to `fine` nodes. Coarse node J is fine node `ratio` * J."""
    mask = np.ones(1)
    for _ in range(ratio.bit_length() - 1):
        upsampled = np.zeros(2 * len(mask) - 1)
        upsampled[::2] = mask
        mask = np.convolve(upsampled, SUBDIVISION)
    mask = np.pad(mask, 1)
    offsets = np.subtract.outer(np.asarray(fine), ratio * np.asarray(coarse))
    matrix: np.ndarray = mask.take(offsets + len(mask) // 2, mode="clip")
    return matrix


def _list_galerkin_terms() -> list[tuple[int, int, int, float]]:
    """Return the terms of PᵀAP along one axis.

    Each has the offset of the coarse node's neighbour and that of the fine node's, both plus 3, then the fine
    node's index among the five around the coarse one, and its weight.
    """
    return [
        (coarse, fine, tap, float(SUBDIVISION[tap] * SUBDIVISION[other]))
        for fine, tap, other in product(range(7), range(5), range(5))
        for coarse, odd in [divmod(fine + tap - other + 3, 2)]
        if not odd
    ]


_coarsen_along_x = make_run_combiner(_list_galerkin_terms(), stride=2)
_coarsen_along_y = make_run_combiner(
    [(k - 3, 7 * row + dy, 0, weight) for k, dy, row, weight in _list_galerkin_terms() if k >= 3]
)


@fast_kernel
def _coarsen_band(band: np.ndarray, out: np.ndarray) -> None:
    ring = allocate_coarsening_ring(out)
    for y in range(PAD, get_coarsening_stop(out)):
        coarsen_band_row(band, y, ring, out)


@fast_kernel
def allocate_coarsening_ring(out: np.ndarray) -> np.ndarray:
    """Return the buffer that `coarsen_band_row` needs to fill the coarse stencil `out`."""
    return np.zeros((8, 28 * out.shape[3]), out.dtype)


@fast_kernel
def get_coarsening_stop(out: np.ndarray) -> int:
    """Return the row at which `coarsen_band_row` has filled `out`. It is past the fine lattice's margin."""
    return 2 * (len(out) - 2 * PAD) + PAD - 1


@fast_kernel
def coarsen_band_row(band: np.ndarray, y: int, ring: np.ndarray, out: np.ndarray) -> None:
    """Add row `y` of `band` to the Galerkin product `out`. Rows must come in order, from the first node's.

    The row is coarsened in x, into `ring`, which holds the last eight. Every second row then completes a row
    of `out`.
    """
    width, half = band.shape[3], out.shape[3]
    starts, targets = np.empty(35, np.int64), np.empty(7, np.int64)
    if y >= len(band) - PAD:
        ring[y & 7].fill(0.0)
    for dy in range(band.shape[1] if y < len(band) - PAD else 0):
        for k in range(7):
            starts[k] = (28 * y + 7 * dy + k) * width + PAD - 4
            targets[k] = (28 * (y & 7) + 7 * dy + k) * half + PAD
        _coarsen_along_x(ring, targets, band, starts, half - 2 * PAD)
    for k in range(band.shape[2] if (y - PAD) % 2 == 0 else 0):
        for n in range(35):
            row, dy = y - 4 + n // 7, n % 7 - 3
            direct, mirrored = 28 * (row & 7) + 7 * dy + k, 28 * (row + dy & 7) - 7 * dy + 6 - k
            starts[n] = direct * half + PAD if dy >= 0 else mirrored * half + k
        for dy in range(4):
            targets[dy] = (28 * ((y - PAD) // 2 + PAD) + 7 * dy + k) * half + PAD
        _coarsen_along_y(out, targets, ring, starts, half - 2 * PAD)


@fast_kernel
def restrict(fine: np.ndarray, weights: np.ndarray | None, out: np.ndarray) -> None:
    """Set `out` to Pᵀ(`weights` * `fine`). Without `weights`, they are 1."""
    merged = np.empty(2 * out.shape[1], out.dtype)
    for row in range(len(out) - 2 * PAD):
        merged.fill(0)
        first = 2 * row - 4 + PAD
        for y in range(max(first, PAD), min(first + 5, len(fine) - PAD)):
            target, source, tap = merged[1:], fine[y], SUBDIVISION[y - first]
            for x in range(len(source)):
                target[x] += tap * source[x] if weights is None else tap * source[x] * weights[y, x]
        target = out[row + PAD, PAD:-PAD]
        for x in range(len(target)):
            total = np.float32(0)
            for a in range(5):
                total += SUBDIVISION[a] * merged[2 * x + a]
            target[x] = total


@fast_kernel
def subtract_refined(fine: np.ndarray, weights: np.ndarray | None, coarse: np.ndarray) -> None:
    """Subtract `weights` * (P `coarse`) from `fine`. Without `weights`, they are 1."""
    row_refined = np.empty(coarse.shape[1] - 2 * PAD + 1, coarse.dtype)
    refined = np.empty(2 * coarse.shape[1], coarse.dtype)
    for y in range(len(fine) - 2 * PAD):
        row_refined.fill(0.0)
        for a in range(y % 2, 5, 2):
            source = coarse[(y + 4 - a) // 2 + PAD, PAD:]
            for x in range(len(row_refined)):
                row_refined[x] += SUBDIVISION[a] * source[x]
        for x in range(len(row_refined) - 2):
            refined[2 * x] = (
                SUBDIVISION[0] * (row_refined[x] + row_refined[x + 2]) + SUBDIVISION[2] * row_refined[x + 1]
            )
            refined[2 * x + 1] = SUBDIVISION[1] * (row_refined[x + 1] + row_refined[x + 2])
        target = fine[y + PAD, PAD:-PAD]
        for x in range(len(target)):
            target[x] -= refined[x] if weights is None else weights[y + PAD, x + PAD] * refined[x]
