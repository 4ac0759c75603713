"""Symmetric matrices that couple each node of a lattice with those up to r rows and columns away.

Half of the stencil is stored, with a margin of r zeros on every side of the lattice:
`band[y, dy, k, x]` couples node (y, x) with node (y + dy, x + k - r), for dy in 0..r and k in 0..2r.
Couplings within a row are stored in both directions. Vectors are arrays of shape (y, x) with the same margin.
"""

from functools import lru_cache

import numpy as np
lazy from scipy import sparse

from terrafit_support.jit import fast_kernel
from terrafit_support.simd import accumulate_max_abs


@lru_cache(maxsize=256)
def get_coupling_offsets(pad: int, width: int) -> np.ndarray:
    """Return two offsets for each neighbour of a node, from the south-west, in shape ((2 `pad` + 1)², 2).

    `pad` is the stencil's radius, and `width` is the lattice's width with margins. The first offset locates
    the coupling in the flattened stencil, relative to the node's band[y, 0, 0, x]. The second locates the
    neighbour in a flattened vector, relative to the node. The table is cached, so do not modify it.
    """
    side = 2 * pad + 1
    dy, dx = np.indices((side, side)).reshape(2, -1) - pad
    direct = (dy * side + pad + dx) * width
    mirrored = ((dy * (pad + 1) - dy) * side + pad - dx) * width + dx
    return np.column_stack([np.where(dy < 0, mirrored, direct), dy * width + dx])


def compute_stencil_column_max(band: np.ndarray) -> np.ndarray:
    """Return the maximum magnitude in each node's column of the stencil `band`, in shape (y, x)."""
    maxima, offsets = (
        np.zeros((band.shape[0], band.shape[3])),
        get_coupling_offsets(band.shape[1] - 1, band.shape[3]),
    )
    _fill_column_max(np.ascontiguousarray(band, float), offsets[:, 0].copy(), maxima)
    return maxima


@fast_kernel
def _fill_column_max(band: np.ndarray, offsets: np.ndarray, maxima: np.ndarray) -> None:
    for y in range(band.shape[1] - 1, len(band) - band.shape[1] + 1):
        accumulate_row_column_max(band, offsets, y, maxima[y])


@fast_kernel
def accumulate_row_column_max(band: np.ndarray, offsets: np.ndarray, y: int, maxima: np.ndarray) -> None:
    """Raise `maxima` to the column maxima of the nodes in row `y` of `band`, which it covers with the margin.

    `offsets` is a contiguous copy of the first column of `get_coupling_offsets`.
    """
    pad, stride = band.shape[1] - 1, band.shape[1] * band.shape[2] * band.shape[3]
    accumulate_max_abs(maxima[pad : band.shape[3] - pad], band, y * stride + pad, offsets)


def scale_stencil(band: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the stencil of S B S in double precision, for B = `band` and S = diag(`scale`).

    `scale` has the lattice's shape, (y, x).
    """
    out = np.array(band, float, order="C")
    _scale_rows(out, np.ascontiguousarray(scale, float))
    return out


@fast_kernel
def _scale_rows(band: np.ndarray, scale: np.ndarray) -> None:
    for y in range(band.shape[1] - 1, len(band) - band.shape[1] + 1):
        scale_stencil_row(band, scale, y)


@fast_kernel
def scale_stencil_row(band: np.ndarray, scale: np.ndarray, y: int) -> None:
    """Scale row `y` of `band`, which is not in the margin, on both sides by `scale`, in place.

    Loop bounds come from the shapes, because LLVM would unroll loops of constant length and compile for
    seconds.
    """
    pad = band.shape[1] - 1
    node_scale = scale[y, pad:]
    for dy in range(band.shape[1]):
        for k in range(band.shape[2]):
            entries, neighbour_scale = band[y, dy, k, pad : band.shape[3] - pad], scale[y + dy, k:]
            for x in range(len(entries)):
                entries[x] *= node_scale[x] * neighbour_scale[x]


def stencil_to_sparse(band: np.ndarray) -> sparse.csr_array:
    """Return the full symmetric matrix of the stencil `band`, over the nodes inside its margin.

    The nodes are in row-major order.
    """
    pad = band.shape[1] - 1
    height, width = band.shape[0] - 2 * pad, band.shape[3] - 2 * pad
    node_indices = np.arange(height * width).reshape(height, width)
    padded_indices = np.pad(node_indices, pad, constant_values=-1)
    rows, columns, entries = [], [], []
    for dy, k in np.ndindex(band.shape[1:3]):
        neighbour_indices = padded_indices[pad + dy : pad + dy + height, k : k + width]
        is_inside = neighbour_indices >= 0
        first, second, coupling = (
            node_indices[is_inside],
            neighbour_indices[is_inside],
            band[pad:-pad, dy, k, pad:-pad][is_inside],
        )
        # Couplings within a lattice row are stored in both directions, the others only once.
        rows += [first, second] if dy else [first]
        columns += [second, first] if dy else [second]
        entries += [coupling, coupling] if dy else [coupling]
    positions = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array(
        (np.concatenate(entries), positions), shape=(node_indices.size, node_indices.size)
    )
