"""The penalty that makes empty cells solvable: bending energy, plus a small stretching energy."""

from typing import NamedTuple

import numpy as np

from pipeline.surface.lattice.kernels.stencil import PAD
from terrafit_support.jit import fast_kernel
from terrafit_support.simd import add_weighted

_ONE = np.uint64(1)  # Unsigned indices avoid Numba's check for negative ones.


class Penalty(NamedTuple):
    """smoothing * Σ (tr(H D H D) + tension * det(D) * |∇c|²), where H is the Hessian of the coefficients.

    D is the anisotropy: a positive definite 2 x 2 matrix at each node. The identity gives a thin plate.
    """

    smoothing: float
    tension: float

    def coarsen(self, ratio: float) -> Penalty:
        """Return the penalty with the same energy on a lattice whose spacing is `ratio` times as large."""
        return Penalty(self.smoothing / ratio**2, self.tension * ratio**2)

    def add_to(self, band: np.ndarray, anisotropy: np.ndarray | None = None) -> None:
        """Add the penalty's matrix to the stencil `band`.

        `anisotropy` holds Dxx, Dxy and Dyy, each with the stencil's margin. The default is the identity.
        """
        if anisotropy is None:
            anisotropy = np.zeros((3, band.shape[0], band.shape[3]), band.dtype)
            anisotropy[::2] = 1
        tension, factors = band.dtype.type(self.tension), (self.smoothing * _FACTORS).astype(band.dtype)
        _add_products(band, anisotropy.astype(band.dtype, copy=False), tension, _TERM_OFFSETS, factors)

    def add_trend(self, surface: np.ndarray, anisotropy: np.ndarray, rhs: np.ndarray) -> None:
        """Add to `rhs` the term that makes tension act on the difference from `surface`.

        `surface`, `rhs` and each layer of `anisotropy` have the stencil's margin.
        """
        _add_stretching(surface, anisotropy, self.smoothing * self.tension, rhs)


@fast_kernel
def _add_stretching(surface: np.ndarray, anisotropy: np.ndarray, weight: float, rhs: np.ndarray) -> None:
    rows, columns = surface.shape
    determinants, forces = np.zeros((2, columns), anisotropy.dtype), np.zeros((3, columns))
    for y in range(PAD, rows - PAD + 1):
        current, previous = determinants[y & 1], determinants[y - 1 & 1]
        a, b, c = anisotropy[0, y], anisotropy[1, y], anisotropy[2, y]
        for x in range(columns):
            current[x] = a[x] * c[x] - b[x] * b[x]
        # The forces on the edges to the north and to the east of the nodes of row y - 1.
        north, south, east, below, above = (
            forces[y & 1],
            forces[y - 1 & 1],
            forces[2],
            surface[y - 1],
            surface[y],
        )
        has_north = PAD < y < rows - PAD
        for x in range(columns):
            north[x] = has_north * (previous[x] + current[x]) * (above[x] - below[x])
        for x in range(PAD, columns - PAD - 1):
            i = np.uint64(x)
            east[i] = (previous[i] + previous[i + _ONE]) * (below[i + _ONE] - below[i])
        target = rhs[y - 1]
        for x in range(PAD, columns - PAD if y > PAD else 0):
            i = np.uint64(x)
            target[i] += weight / 2 * (south[i] - north[i] + east[i - _ONE] - east[i])


def _make_difference_taps(y_taps: list[float], x_taps: list[float]) -> list[tuple[int, int, float]]:
    """Return rows of (dy, dx, tap). Three taps are centred on a node, and two start at it."""
    return [
        (dy - len(y_taps) // 3, dx - len(x_taps) // 3, tap)
        for (dy, dx), tap in np.ndenumerate(np.outer(y_taps, x_taps))
        if tap
    ]


def _build_product_table() -> tuple[np.ndarray, np.ndarray]:
    """Return each product's (term, y, x, dy, dx), as offsets from its node, and its factor.

    The products are sorted by the stencil entry (dy, dx) that they are added to.
    """
    first, second, centred = [-1.0, 1], [1.0, -2, 1], [-0.5, 0, 0.5]
    xx, yy, xy = (
        _make_difference_taps([1], second),
        _make_difference_taps(second, [1]),
        _make_difference_taps(centred, centred),
    )
    twist, x, y = (
        _make_difference_taps(first, first),
        _make_difference_taps([1], first),
        _make_difference_taps(first, [1]),
    )
    table: dict[tuple[int, ...], float] = {}
    terms = [(xx, xx), (yy, yy), (twist, twist), (x, x), (y, y), (xx, yy), (xx, xy), (yy, xy)]
    for term, (left, right) in enumerate(terms):
        for one, other in ((left, right), (right, left)):
            for ay, ax, a in one:
                for by, bx, b in other:
                    if by >= ay:
                        offset = (term, ay, ax, by - ay, bx - ax)
                        table[offset] = table.get(offset, 0) + a * b / 2
    offsets = sorted(table, key=lambda offset: offset[3:])
    return np.array(offsets), np.array([table[offset] for offset in offsets])


_TERM_OFFSETS, _FACTORS = _build_product_table()


@fast_kernel
def _compute_term_weights(anisotropy: np.ndarray, y: int, tension: float, out: np.ndarray) -> None:
    """Set `out` to the weights of the terms of `_build_product_table` along row `y`.

    A weight is zero where the term's taps leave the lattice. A twist takes the mean weight of its four
    corners, which keeps the matrix positive definite.
    """
    a, b, c = anisotropy[0, y, PAD:-PAD], anisotropy[1, y, PAD:-PAD], anisotropy[2, y, PAD:-PAD]
    a_up, b_up, c_up = (
        anisotropy[0, y + 1, PAD:-PAD],
        anisotropy[1, y + 1, PAD:-PAD],
        anisotropy[2, y + 1, PAD:-PAD],
    )
    has_next_row = np.float32(y < anisotropy.shape[1] - PAD - 1)
    is_inner_row = np.float32(y > PAD) * has_next_row
    twists, stretches = np.empty_like(a), np.empty_like(a)
    half = np.float32(0.5)  # Single-precision constants keep the precision of the arrays.
    for x in range(len(a)):
        twists[x] = a[x] * c[x] + b[x] * b[x] + a_up[x] * c_up[x] + b_up[x] * b_up[x]
    for x in range(len(a)):
        stretches[x] = tension * (a[x] * c[x] - b[x] * b[x])
    for x in range(len(a)):
        out[1, x + PAD] = is_inner_row * c[x] * c[x]
        out[4, x + PAD] = (
            has_next_row * (stretches[x] + tension * (a_up[x] * c_up[x] - b_up[x] * b_up[x])) * half
        )
    for x in range(len(a) - 1):
        out[2, x + PAD] = has_next_row * (twists[x] + twists[x + 1]) * half
        out[3, x + PAD] = (stretches[x] + stretches[x + 1]) * half
    for x in range(1, len(a) - 1):
        out[0, x + PAD], out[5, x + PAD] = a[x] * a[x], is_inner_row * np.float32(2) * b[x] * b[x]
        out[6, x + PAD], out[7, x + PAD] = (
            is_inner_row * np.float32(4) * a[x] * b[x],
            is_inner_row * np.float32(4) * b[x] * c[x],
        )


@fast_kernel
def _add_products(
    band: np.ndarray, anisotropy: np.ndarray, tension: float, offsets: np.ndarray, factors: np.ndarray
) -> None:
    """Add the products to `band` row by row, from a ring buffer of the adjacent rows' term weights."""
    width = band.shape[3]
    ring, starts = np.zeros((4, 8, width), band.dtype), np.empty(len(offsets), np.int64)
    for y in range(PAD - 1, len(band) - PAD):
        if y + 1 < len(band) - PAD:
            _compute_term_weights(anisotropy, y + 1, tension, ring[y + 1 & 3])
        else:
            ring[y + 1 & 3].fill(0.0)
        first = 0
        for n in range(len(offsets) if y >= PAD else 0):
            term, dy, dx = offsets[n, 0], offsets[n, 3], offsets[n, 4]
            starts[n] = (8 * (y - offsets[n, 1] & 3) + term) * width - offsets[n, 2]
            if n + 1 == len(offsets) or offsets[n + 1, 3] != dy or offsets[n + 1, 4] != dx:
                target = band[y, dy, 3 + dx, PAD:-PAD]
                add_weighted(target, ring, PAD, starts[first : n + 1], factors[first:])
                first = n + 1
