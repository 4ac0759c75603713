"""The lattice kernels against dense reference implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear

from pipeline.spatial.columns import WEIGHT, XY, X, Z
from pipeline.surface.lattice.kernels.assembly import Block
from pipeline.surface.lattice.kernels.basis import evaluate_basis, evaluate_on_grid
from pipeline.surface.lattice.kernels.bounds import Bounds
from pipeline.surface.lattice.kernels.multigrid import ScaledSystem, stencil_to_dense
from pipeline.surface.lattice.kernels.penalty import Penalty
from pipeline.surface.lattice.kernels.reducer import constrain_boundary, needs_double_precision, solve_block

INNER = np.s_[3:-3, 3:-3]
sides, seeds = st.integers(4, 24), st.integers(0, 1000)


def sample_weighted_points(rows, columns, count, seed):
    return np.random.default_rng(seed).random((count, 4)) * (columns - 3, rows - 3, 10, 2)


def build_design_matrix(points, rows, columns):
    """Return the Wendland weights of `points`, corrected by moving least squares to reproduce planes."""
    y, x = np.indices((rows, columns)).reshape(2, -1) - 1.0
    design = []
    for u, v in points[:, XY]:
        r = np.hypot(x - u, y - v) / 2
        weights = np.maximum(1 - r, 0) ** 4 * (4 * r + 1)
        monomials = np.array([np.ones_like(x), x - u, y - v])
        design.append(np.linalg.solve((monomials * weights) @ monomials.T, monomials * weights)[0])
    return np.array(design)


def assemble_block(points, rows, columns, precision=np.float64):
    block = Block.zeros(rows, columns, precision)
    block.add_points(points)
    return block


def sum_with_boundary(blocks, penalty, boundary=None):
    total = Block.from_sum(blocks)
    if boundary is not None:
        constrain_boundary(total, penalty, boundary)
    return total


def sum_with_penalty(blocks, smoothing, tension, boundary=None):
    total = sum_with_boundary(blocks, Penalty(smoothing, tension), boundary)
    Penalty(smoothing, tension).add_to(total.band)
    return total


def solve_dense(total):
    return np.linalg.solve(stencil_to_dense(total.band), total.rhs[INNER].ravel())


def make_system(total):
    return ScaledSystem(total.band.copy(), total.weights)


def reduce_and_solve(blocks, smoothing, tension, tolerance, boundary=None):
    penalty = Penalty(smoothing, tension)
    return solve_block(sum_with_boundary(blocks, penalty, boundary), penalty, tolerance)


@pytest.mark.parametrize(("precision", "rtol", "atol"), [(np.float64, 1e-7, 1e-11), (np.float32, 1e-5, 2e-6)])
@given(sides, sides, st.integers(1, 9), seeds)
def test_chunked_blocks_sum_to_the_dense_normal_equations(
    precision, rtol, atol, rows, columns, chunk_count, seed
):
    points = sample_weighted_points(rows, columns, 300, seed)
    design = build_design_matrix(points, rows, columns)
    total = sum_with_penalty(
        [assemble_block(chunk, rows, columns, precision) for chunk in np.array_split(points, chunk_count)],
        0,
        0,
    )
    assert_allclose(stencil_to_dense(total.band), design.T * points[:, WEIGHT] @ design, rtol, atol)
    assert_allclose(total.weights[INNER].ravel(), design.T @ points[:, WEIGHT], rtol, atol)
    assert_allclose(total.rhs[INNER].ravel(), design.T @ (points[:, WEIGHT] * points[:, Z]), rtol, 10 * atol)


@given(sides, sides, seeds)
def test_evaluation_is_the_design_matrix_and_reproduces_planes(rows, columns, seed):
    points = sample_weighted_points(rows, columns, 300, seed)
    x, y = points[:, XY].T.copy()
    coefficients = np.random.default_rng(seed).normal(size=(rows, columns))
    assert_allclose(
        evaluate_basis(coefficients, x, y),
        build_design_matrix(points, rows, columns) @ coefficients.ravel(),
        atol=1e-12,
    )
    node_y, node_x = np.indices((rows, columns)) - 1.0
    assert_allclose(evaluate_basis(5 + 2 * node_x - 3 * node_y, x, y), 5 + 2 * x - 3 * y, atol=1e-11)


@given(st.sampled_from([0.5, 1 / 0.7, 0.9537, 3]), seeds)
def test_grid_evaluation_matches_point_evaluation(step, seed):
    coefficients = 8000 + np.random.default_rng(seed).normal(size=(20, 130))
    x, y = np.arange(seed / 1000, 127, step), np.arange(seed / 2000, 17, step)[::-1]
    expected = evaluate_basis(coefficients, *(axis.ravel() for axis in np.meshgrid(x, y)))
    assert_allclose(evaluate_on_grid(coefficients, x, y).ravel(), expected, rtol=0, atol=3e-6)


def test_the_penalty_is_bending_plus_stretching():
    c = np.random.default_rng(0).normal(size=(9, 12))
    twist = np.diff(np.diff(c, axis=0), axis=1)
    bending = sum((np.diff(c, 2, axis) ** 2).sum() for axis in (0, 1)) + 2 * (twist**2).sum()
    stretching = sum((np.diff(c, 1, axis) ** 2).sum() for axis in (0, 1))
    matrix = stencil_to_dense(sum_with_penalty([Block.zeros(9, 12, np.float64)], 0.3, 0.7).band)
    assert_allclose(c.ravel() @ matrix @ c.ravel(), 0.3 * (bending + 0.7 * stretching))


@given(st.floats(0.2, 5), st.floats(-0.9, 0.9), seeds)
def test_anisotropic_penalty_equals_bending_energy_of_quadratic(stretch, shear, seed):
    anisotropy = np.array([[stretch, shear], [shear, 1 / stretch]])
    xx, xy, yy = np.random.default_rng(seed).normal(size=3)
    transformed_hessian = np.array([[xx, xy], [xy, yy]]) @ anisotropy

    def compute_energy(rows, columns):
        band = Block.zeros(rows, columns, np.float64).band
        Penalty(1, 0).add_to(
            band, anisotropy.ravel()[[0, 1, 3], None, None] * np.ones((rows + 6, columns + 6))
        )
        y, x = np.indices((rows, columns)).reshape(2, -1)
        c = xx * x * x / 2 + xy * x * y + yy * y * y / 2
        return c @ stencil_to_dense(band) @ c

    # This difference cancels the boundary terms, and leaves the energy of one interior node.
    assert_allclose(
        compute_energy(7, 7) - compute_energy(6, 7) - compute_energy(7, 6) + compute_energy(6, 6),
        np.trace(transformed_hessian @ transformed_hessian),
        atol=1e-7,
    )


@given(sides, sides, seeds)
def test_penalty_is_positive_semidefinite_for_any_anisotropy(rows, columns, seed):
    rng, band = np.random.default_rng(seed), Block.zeros(rows, columns, np.float64).band
    roots = rng.normal(size=(rows + 6, columns + 6, 2, 2)) * rng.lognormal(size=(rows + 6, columns + 6, 1, 1))
    anisotropy = (roots @ roots.swapaxes(2, 3)).reshape(rows + 6, columns + 6, 4)[..., [0, 1, 3]]
    Penalty(1, 0).add_to(band, anisotropy.transpose(2, 0, 1).copy())
    eigenvalues = np.linalg.eigvalsh(stencil_to_dense(band))
    assert eigenvalues[0] > -1e-12 * eigenvalues[-1]


def test_bounded_coefficients_equal_bounded_least_squares():
    points = sample_weighted_points(9, 9, 400, 0)
    points[:, Z] = 10 * (points[:, X] > 3.3)
    blocks, penalty = [assemble_block(points, 9, 9)], Penalty(0.1, 0.03)
    band, rhs, *_ = sum_with_penalty(blocks, *penalty)
    root = np.linalg.cholesky(stencil_to_dense(band))
    expected = lsq_linear(root.T, np.linalg.solve(root, rhs[INNER].ravel()), (0, 10), method="bvls").x
    bounds = Bounds(np.zeros((9, 9)), np.full((9, 9), 10.0))
    assert reduce_and_solve(blocks, *penalty, 1e-8).coefficients.max() > 11
    solution = solve_block(sum_with_boundary(blocks, penalty), penalty, 1e-8, bounds=bounds)
    assert_allclose(solution.coefficients.ravel(), expected, atol=1e-3)


@given(st.integers(5, 36), st.integers(5, 36), st.sampled_from([10, 3000]), st.booleans(), seeds)
def test_multigrid_equals_a_direct_solve(rows, columns, count, has_boundary, seed):
    blocks = [assemble_block(sample_weighted_points(rows, columns, count, seed), rows, columns)]
    boundary = np.random.default_rng(seed).normal(size=(rows, columns)) if has_boundary else None
    expected = solve_dense(sum_with_penalty(blocks, 0.01, 0.03, boundary))
    solution = reduce_and_solve(blocks, 0.01, 0.03, 1e-10, boundary)
    assert solution.converged
    assert_allclose(solution.coefficients.ravel(), expected, atol=1e-7)


@given(st.integers(12, 36), st.sampled_from([10, 1000]), st.sampled_from([0, 8000]), seeds)
def test_single_precision_error_does_not_grow_with_height(side, count, height, seed):
    points = sample_weighted_points(side, side, count, seed)
    points[:, Z] = height + np.sin(points[:, X] / 3)
    expected = solve_dense(sum_with_penalty([assemble_block(points, side, side)], 0.01, 0.03))
    solution = reduce_and_solve([assemble_block(points, side, side, np.float32)], 0.01, 0.03, 1e-7)
    assert solution.converged
    assert_allclose(solution.coefficients.ravel(), expected, rtol=0, atol=1e-3)


def test_subtracting_a_huge_outlier_restores_the_fit():
    points = sample_weighted_points(20, 20, 500, 0)
    points[7, Z] = 1e7
    block = assemble_block(points, 20, 20, np.float32)
    block.add_points(points[7:8] * (1, 1, 1, -1))
    expected = solve_dense(sum_with_penalty([assemble_block(np.delete(points, 7, 0), 20, 20)], 0.01, 0.03))
    assert_allclose(reduce_and_solve([block], 0.01, 0.03, 1e-7).coefficients.ravel(), expected, atol=1e-3)


@pytest.mark.parametrize("columns", range(250, 258))
def test_single_precision_hierarchy_stays_definite_at_any_width(columns):
    """The coarse nodes that barely overlap the lattice have diagonals below the rounding of their rows."""
    block = assemble_block(sample_weighted_points(40, columns, 20_000, columns), 40, columns, np.float32)
    system = make_system(sum_with_penalty([block], 0.01, 0.03))
    while system.coarser:
        assert (system._factors[3:-3, 0, 3:-3] > 0).all()
        system = system.coarser


@pytest.mark.parametrize("smoothing", [1e-6, 1e-2, 1e4])
def test_multigrid_solves_dense_cluster_among_empty_cells(smoothing):
    points = sample_weighted_points(30, 30, 10_100, 0)
    points[100:, XY] = 13 + points[100:, XY] / 27
    total = sum_with_penalty([assemble_block(points, 30, 30)], smoothing, 0.03)
    assert needs_double_precision(total, Penalty(smoothing, 0.03)) == (smoothing < 1)
    solution = make_system(total).solve(total.rhs, 1e-16)
    assert_allclose(solution.coefficients.ravel(), solve_dense(total), atol=1e-3)


@pytest.fixture
def total():
    return sum_with_penalty([assemble_block(sample_weighted_points(30, 30, 3000, 0), 30, 30)], 0.01, 0.03)


def test_the_solver_works_on_the_column_max_scaled_system(total):
    matrix = stencil_to_dense(total.band)
    scale = np.abs(matrix).max(axis=0) ** -0.5
    assert_allclose(stencil_to_dense(make_system(total).scaled), scale[:, None] * matrix * scale, rtol=1e-7)


def test_reducer_is_repeatable_on_the_same_blocks():
    blocks = [assemble_block(sample_weighted_points(12, 12, 200, 0), 12, 12, np.float32)]
    first, second = (reduce_and_solve(blocks, 0.01, 0.03, 1e-6).coefficients for _ in range(2))
    assert_array_equal(first, second)


def test_a_breakdown_in_single_precision_is_solved_again_in_double(total):
    system = ScaledSystem(total.band.astype(np.float32), total.weights)
    system._factors *= -1  # Simulate a loss of definiteness by rounding in single precision.
    solution = system.solve(total.rhs, 1e-16)
    assert solution.converged
    assert_allclose(solution.coefficients.ravel(), solve_dense(total), atol=1e-4)


def test_an_indefinite_system_does_not_count_as_converged(total):
    excess = 0.3 * total.band[:, 0, 3]
    total.band[:, 0, 3] -= excess
    assert np.linalg.eigvalsh(stencil_to_dense(total.band))[0] < 0
    assert not ScaledSystem(total.band, total.weights - excess).solve(total.rhs, 1e-16).converged


def test_zero_right_hand_side_converges(total):
    solution = make_system(total).solve(0 * total.rhs, 1e-16)
    assert solution.converged and not solution.coefficients.any()
