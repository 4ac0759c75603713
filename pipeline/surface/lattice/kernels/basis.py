"""The lattice basis: Wendland C2 functions with a support of two spacings.

Coordinates are in lattice units. A point in cell (i, j) touches nodes i..i+3 and j..j+3,
so node n lies at coordinate n - 1.
"""

from typing import Any

import numpy as np

from lssvm.kernels import wendland_c2
from terrafit_support.jit import fast_kernel

BASIS_BATCH_SIZE = 96  # A batch fits the L1 cache, and rows of this length cause no conflict misses.
NODE_VARIANCE = 0.262  # The variance of a node's weights along either axis, in squared spacings.


@fast_kernel
def compute_basis_weights(
    u: np.ndarray, v: np.ndarray, count: int, out: np.ndarray, work: np.ndarray
) -> None:
    """Fill `out[:16, :count]` with the weights at offsets (`u`, `v`) into a cell. `work` has 6 rows.

    Raw Wendland functions ripple by 3.8% of the height, so each weight is multiplied by the
    linear factor that makes the 16 reproduce planes. The arithmetic has the precision of the arrays.
    """
    total, mx, my, xx, xy, yy = work[0], work[1], work[2], work[3], work[4], work[5]
    for row in range(6):
        for p in range(count):
            work[row, p] = 0.0
    for node in range(16):
        w, x, y = out[node], np.float32(node % 4 - 1), np.float32(node // 4 - 1)
        # LLVM vectorises these loops only if they are short and use few arrays.
        for p in range(count):
            w[p] = wendland_c2(np.float32(0.5) * np.sqrt((x - u[p]) * (x - u[p]) + (y - v[p]) * (y - v[p])))
        for p in range(count):
            total[p] += w[p]
            mx[p] += w[p] * x
            my[p] += w[p] * y
        for p in range(count):
            xx[p] += w[p] * (x * x)
            xy[p] += w[p] * (x * y)
            yy[p] += w[p] * (y * y)
    for p in range(count):
        q = np.float32(1) / total[p]
        ax, ay = mx[p] * q, my[p] * q
        a, b, c = xx[p] * q - ax * ax, xy[p] * q - ax * ay, yy[p] * q - ay * ay
        d = q / (a * c - b * b)
        ex, ey = ax - u[p], ay - v[p]
        gx, gy = (c * ex - b * ey) * d, (a * ey - b * ex) * d
        total[p], mx[p], my[p] = q + gx * ax + gy * ay, gx, gy
    for node in range(16):
        w, x, y = out[node], np.float32(node % 4 - 1), np.float32(node // 4 - 1)
        for p in range(count):
            w[p] *= total[p] - mx[p] * x - my[p] * y


@fast_kernel
def evaluate_on_grid(coefficients: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Evaluate `coefficients` at every pair of `y` and `x`, which lie as for `evaluate_basis`.

    The weights are in single precision, and apply to differences from a node beside each point.
    """
    heights, batch = np.empty((len(y), len(x))), np.zeros((8, BASIS_BATCH_SIZE), np.float32)
    work, u, v = batch[:6], batch[6], batch[7]
    # The last weights of the even and the odd rows, which recur if two cells span whole spacings.
    cached_weights, cached_offsets = np.empty((2, 16, BASIS_BATCH_SIZE), np.float32), np.empty(2, np.float32)
    # A ring of four rows of nodes, each gathered at the four offsets from the batch's columns.
    gathered, gathered_rows = np.empty((16, BASIS_BATCH_SIZE)), np.empty(4, np.int64)
    for first in range(0, len(x), BASIS_BATCH_SIZE):
        xs = x[first : first + BASIS_BATCH_SIZE]
        for p in range(len(xs)):
            u[p] = xs[p] - np.floor(xs[p])
        gathered_rows.fill(-1)
        cached_offsets.fill(-1)
        for row in range(len(y)):
            i, out = int(y[row]), heights[row, first : first + BASIS_BATCH_SIZE]
            for node_row in range(i, i + 4):
                if gathered_rows[node_row & 3] != node_row:
                    gathered_rows[node_row & 3] = node_row
                    for b in range(4):
                        source, target = coefficients[node_row, b:], gathered[4 * (node_row & 3) + b]
                        for p in range(len(xs)):
                            target[p] = source[np.uint32(xs[p])]
            w, offset = cached_weights[row & 1], np.float32(y[row] - i)
            if cached_offsets[row & 1] != offset:
                cached_offsets[row & 1] = offset
                v.fill(offset)
                compute_basis_weights(u, v, BASIS_BATCH_SIZE, w, work)
            base = gathered[4 * (i + 1 & 3) + 1]
            for p in range(len(out)):
                out[p] = base[p]
            for node in range(16):
                weights, values = w[node], gathered[4 * i + node & 15]
                for p in range(len(out)):
                    out[p] += weights[p] * (values[p] - base[p])
    return heights


@fast_kernel
def _sum_weighted_nodes(coefficients: np.ndarray, i: Any, j: Any, w: np.ndarray, p: Any) -> float:
    height = 0.0
    for a in range(4):
        for b in range(4):
            height += w[4 * a + b, p] * coefficients[i + a, j + b]
    return height


@fast_kernel
def evaluate_basis(coefficients: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Evaluate `coefficients` at (`x`, `y`), which must lie in [0, columns - 3) and [0, rows - 3)."""
    heights = np.empty(len(x))
    u, v, w, work = (
        np.empty(BASIS_BATCH_SIZE),
        np.empty(BASIS_BATCH_SIZE),
        np.empty((16, BASIS_BATCH_SIZE)),
        np.empty((6, BASIS_BATCH_SIZE)),
    )
    for first in range(0, len(x), BASIS_BATCH_SIZE):
        xs, ys, out = (
            x[first : first + BASIS_BATCH_SIZE],
            y[first : first + BASIS_BATCH_SIZE],
            heights[first : first + BASIS_BATCH_SIZE],
        )
        for p in range(len(xs)):
            u[p], v[p] = xs[p] - np.floor(xs[p]), ys[p] - np.floor(ys[p])
        compute_basis_weights(u, v, len(xs), w, work)
        for p in range(len(xs)):
            out[p] = _sum_weighted_nodes(coefficients, np.uint32(ys[p]), np.uint32(xs[p]), w, np.uint32(p))
    return heights


def heights_to_coefficients(heights: np.ndarray) -> np.ndarray:
    """Return the coefficients that reproduce smooth `heights` at the nodes, without the outermost nodes."""
    middle = heights[1:-1, 1:-1]
    laplacian = heights[:-2, 1:-1] + heights[2:, 1:-1] + heights[1:-1, :-2] + heights[1:-1, 2:] - 4 * middle
    coefficients: np.ndarray = middle - NODE_VARIANCE / 2 * laplacian
    return coefficients
