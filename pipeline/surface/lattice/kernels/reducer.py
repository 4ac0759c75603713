"""The reducer: to the sum of the blocks, add the penalty, scale by column maxima and solve."""

import numpy as np

from pipeline.spatial.labelling import select_components
from pipeline.spatial.morphology import dilate, make_disc
from pipeline.spatial.tiling import TileGrid
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.bounds import Bounds, enforce_bounds
from pipeline.surface.lattice.kernels.multigrid import ScaledSystem, Solution
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.tiling import get_blend_width

# Rows of outer nodes that are constrained to the coarser level. Two fix both the height and the slope.
BOUNDARY_WIDTH = 2
# The weight of those constraints, relative to the penalty: enough to fix the boundary, yet less than that of
# dense data.
BOUNDARY_STIFFNESS = 100.0
# The largest ratio of a node's weight to the penalty's that is solved in single precision. That has seven
# digits, so this leaves two for the penalty beside the heaviest data.
MAX_FLOAT32_WEIGHT_RATIO = 1e5


def constrain_boundary(
    total: Block, penalty: Penalty, boundary: np.ndarray, is_free: np.ndarray | None = None
) -> None:
    """Constrain the outer nodes of `total`, and those outside the mask `is_free`, to `boundary`.

    `boundary` holds coefficients. Both arrays cover the whole lattice. The weight scales with `penalty`.
    """
    weights = np.full(boundary.shape, BOUNDARY_STIFFNESS * penalty.smoothing * (1 + penalty.tension))
    weights[BOUNDARY_WIDTH:-BOUNDARY_WIDTH, BOUNDARY_WIDTH:-BOUNDARY_WIDTH] *= (
        0 if is_free is None else ~is_free[BOUNDARY_WIDTH:-BOUNDARY_WIDTH, BOUNDARY_WIDTH:-BOUNDARY_WIDTH]
    )
    total.add_soft_constraints(weights, boundary)


def flag_occupied_nodes(total: Block) -> np.ndarray:
    """Return a mask of the nodes of `total` whose support contains a point, without the margin."""
    return total.get_node_weights() > np.finfo(np.float32).eps


def constrain_open_gaps(total: Block, penalty: Penalty, parent: np.ndarray, tiling: TileGrid) -> None:
    """Pull each gap of `total` that is wider than the halo at its boundary towards coefficients `parent`.

    An adjacent tile has other points around such a gap, so the two would disagree along their shared edge,
    and a side that adjoins no tile would leave a crease against the parent.
    The pull starts at the distance within which both tiles of `tiling` have the same points, and the
    difference from `parent` decays over half the blend width.
    """
    is_occupied, blend_width = flag_occupied_nodes(total), get_blend_width(tiling)
    # A tile that ends half a halo beyond all its points adjoins no other, and the trend is better there.
    margin = int(tiling.halo) // 2
    if is_occupied[margin:-margin, margin:-margin].sum() == is_occupied.sum():
        return
    is_open = ~dilate(is_occupied, make_disc(tiling.halo))
    is_open[1:-1, 1:-1] = False
    if is_open.any():
        is_pulled = select_components(~dilate(is_occupied, make_disc(tiling.halo - blend_width)), is_open)
        wavenumber = 2 / blend_width
        weight = penalty.smoothing * wavenumber**2 * (wavenumber**2 + penalty.tension)
        total.add_soft_constraints(weight * is_pulled, parent)


def needs_double_precision(total: Block, penalty: Penalty) -> bool:
    """Return whether single precision would obscure `penalty` beside the points of `total`, or its tension.

    Rounding acts as a small tension of either sign, which dominates bending across a wide gap.
    """
    max_weight = MAX_FLOAT32_WEIGHT_RATIO * penalty.smoothing * (1 + penalty.tension)
    return bool(total.weights.max() > max_weight or MAX_FLOAT32_WEIGHT_RATIO * penalty.tension < 1)


def solve_block(
    total: Block,
    penalty: Penalty,
    tolerance: float,
    anisotropy: np.ndarray | None = None,
    bounds: Bounds | None = None,
    start: np.ndarray | None = None,
) -> Solution:
    """Add `penalty` with its `anisotropy` to `total`, and solve from `start`. Overwrites `total.band`.

    The solve stops when a step gains less than removing an error of `tolerance`, in height units, at every
    point would. `bounds` are then enforced. `start` has the stencil's margin.
    """
    penalty.add_to(total.band, anisotropy)
    system = ScaledSystem(total.band, total.weights)
    solution = system.solve(total.rhs, tolerance**2 * float(total.point_weight), start)
    if not bounds:
        return solution
    return solution._replace(
        coefficients=enforce_bounds(bounds, system, total.rhs, solution.coefficients, tolerance)
    )
