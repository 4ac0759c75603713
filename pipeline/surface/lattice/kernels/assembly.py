"""Blocks of the normal equations AᵀWA c = AᵀWz, in the layout of `conditioning.stencil`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pipeline.spatial.boxes import compute_extent
from pipeline.spatial.cells import group_by_key
from pipeline.spatial.columns import WEIGHT, X, Y, Z
from pipeline.spatial.point_arrays import allocate_zeros
from pipeline.surface.lattice.kernels.basis import BASIS_BATCH_SIZE, compute_basis_weights
from pipeline.surface.lattice.kernels.intrinsics import (
    NODE_SUMS,
    TRANSPOSE_SIDE,
    add_cell_heights,
    add_cell_products,
    add_transposed,
    prefetch,
)
from pipeline.surface.lattice.kernels.stencil import INNER, PAD
from terrafit_support.jit import exact_kernel, fast_kernel


class Block(NamedTuple):
    """AᵀWA (`band`) and AᵀWz (`rhs`) for some of a lattice's points. Blocks of one lattice are additive.

    `band` is usually in single precision. `weights` holds its row sums in double precision, which lets the
    solver apply it to differences between neighbours, so that rounding errors do not grow with the heights.
    """

    band: np.ndarray
    rhs: np.ndarray
    weights: np.ndarray
    point_weight: np.ndarray  # The total weight of the points, without the constraints, of shape ().

    @classmethod
    def zeros(cls, rows: int, columns: int, precision: DTypeLike = np.float32) -> Block:
        """Return an empty block for a lattice of `rows` x `columns` nodes, whose band has `precision`."""
        height, width = rows + 2 * PAD, columns + 2 * PAD
        rhs, weights = allocate_zeros((2, height, width))
        return cls(allocate_zeros((height, 4, 7, width), precision), rhs, weights, np.zeros(()))

    @classmethod
    def from_sum(cls, blocks: Sequence[Block]) -> Block:
        """Return the sum of `blocks` in new arrays, so that a retried task sees the same input."""
        total = cls(*map(np.copy, blocks[0]))
        for block in blocks[1:]:
            for sums, terms in zip(total, block, strict=True):
                sums += terms
        return total

    def add_points(self, points: np.ndarray, west: int = 0, south: int = 0) -> None:
        """Add `points`, rows of (x, y, z, weight) in lattice units.

        x - `west` must lie in [0, columns - 3), and y - `south` in [0, rows - 3).
        """
        if len(points):
            left, bottom, right, top = (int(edge // 1) for edge in compute_extent(points))
            quarter = (right - left) // 4 + 1
            order, _ = group_by_key(
                _compute_cell_keys(points, left, bottom, quarter), 4 * quarter * (top - bottom + 1)
            )
            arrays = (array[bottom - south + PAD :] for array in (self.band, self.rhs, self.weights))
            _assemble(points, order, left, right, bottom, left - west + PAD, *arrays)
            self.point_weight[()] += points[:, WEIGHT].sum()

    def add_soft_constraints(self, weights: np.ndarray, targets: np.ndarray) -> None:
        """Add the term `weights` * (c - `targets`)². Both arrays cover the lattice, without the margin."""
        self.band[PAD:-PAD, 0, 3, PAD:-PAD] += weights
        self.weights[INNER] += weights
        self.rhs[INNER] += weights * targets

    def get_node_weights(self) -> np.ndarray:
        """Return the weight of the points at each node, without the margin."""
        weights: np.ndarray = np.maximum(self.weights[INNER], 0)
        return weights


@exact_kernel
def _compute_cell_keys(points: np.ndarray, left: int, bottom: int, quarter: int) -> np.ndarray:
    """Return keys that order a row's cells with a stride of four, since overlapping stores would stall."""
    keys = np.empty(len(points), np.int64)
    for p in range(len(points)):
        row, column = int(np.floor(points[p, Y])) - bottom, int(np.floor(points[p, X])) - left
        keys[p] = (4 * row + (column & 3)) * quarter + (column >> 2)
    return keys


@fast_kernel
def _assemble(
    points: np.ndarray,
    order: np.ndarray,
    left: int,
    right: int,
    bottom: int,
    offset: int,
    band: np.ndarray,
    rhs: np.ndarray,
    node_weights: np.ndarray,
) -> None:
    """Accumulate `points` in a ring buffer of four node-major rows, and flush each finished row to `band`."""
    ring = np.zeros(
        (4, (right - left + 3) // TRANSPOSE_SIDE * TRANSPOSE_SIDE + TRANSPOSE_SIDE, NODE_SUMS), band.dtype
    )
    batch, weighted = (
        np.zeros((41, BASIS_BATCH_SIZE), band.dtype),
        np.empty((BASIS_BATCH_SIZE, 16), band.dtype),
    )
    w, by_node, work, u, v, weights = batch[:16], batch[16:32], batch[32:38], batch[38], batch[39], batch[40]
    z, cells = np.empty(BASIS_BATCH_SIZE), np.empty((BASIS_BATCH_SIZE, 2), np.int64)
    finished = prefetch_index = 0
    for first in range(0, len(order), BASIS_BATCH_SIZE):
        count = min(BASIS_BATCH_SIZE, len(order) - first)
        for p in range(count):
            point_index = np.uint64(order[first + p])
            x, y = np.floor(points[point_index, X]), np.floor(points[point_index, Y])
            u[p], v[p] = points[point_index, X] - x, points[point_index, Y] - y
            z[p], weights[p] = points[point_index, Z], points[point_index, WEIGHT]
            cells[p, X], cells[p, Y] = x - left, y - bottom
        # Whole batches round alike for every point, so subtracting an outlier cancels its height exactly.
        compute_basis_weights(u, v, BASIS_BATCH_SIZE, w, work)
        for node in range(16):
            node_values, target = w[node], by_node[node]
            for p in range(len(target)):
                target[p] = weights[p] * node_values[p]
        weighted.fill(0.0)
        for p in range(0, count, TRANSPOSE_SIDE):
            for node in range(0, 16, TRANSPOSE_SIDE):
                source = BASIS_BATCH_SIZE * node + p
                add_transposed(weighted, 16 * p + node, 16, TRANSPOSE_SIDE, by_node, source, BASIS_BATCH_SIZE)
        start = 0
        for p in range(1, count + 1):
            if p == count or cells[p, X] != cells[start, X] or cells[p, Y] != cells[start, Y]:
                i, j = cells[start, Y], cells[start, X]
                if i > finished:
                    _flush_ring(ring, finished, min(i, finished + 4), band, offset)
                    finished, prefetch_index = i, 28 * i * band.shape[3]
                # Prefetch the band's row that is flushed next: about one band row per row of cells.
                for _ in range(4):
                    prefetch(band, prefetch_index := prefetch_index + 16)
                add_cell_products(ring, w, weighted, i, j, start, p)
                add_cell_heights(rhs, node_weights, weighted, z, i, offset + j, start, p)
                start = p
    _flush_ring(ring, finished, finished + 4, band, offset)


@fast_kernel
def _flush_ring(ring: np.ndarray, first: int, last: int, band: np.ndarray, offset: int) -> None:
    """Add rows `first` to `last` - 1 of `ring` to `band`, and clear them.

    The ring's width is a multiple of eight, so up to seven zeros are added to the entries that follow.
    """
    width = band.shape[3]
    for row in range(first, last):
        ring_row = ring[row & 3]
        for x in range(0, len(ring_row), TRANSPOSE_SIDE):
            for dy in range(band.shape[1]):
                target = (28 * row + 7 * dy) * width + offset + x
                add_transposed(band, target, width, 7, ring_row, NODE_SUMS * x + 8 * dy, NODE_SUMS)
        ring_row.fill(0.0)
