import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, factorized

from conditioning import (
    RankDeficientError,
    ScaledCholesky,
    condition_numbers,
    estimate_condition,
    hilbert_matrix,
    symmetric_scale,
)


def make_scaled_laplacian(side, decades):
    """Return the Laplacian of a `side` x `side` lattice, scaled over `decades` powers of ten."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    units = sparse.diags_array(10 ** np.random.default_rng(0).uniform(0, decades, side**2))
    return (units @ sparse.kronsum(line, line) @ units).tocsc()


def assert_close_from_below(estimate, matrix):
    expected = condition_numbers(matrix)
    assert estimate.converged
    assert 0.9 < estimate.unscaled / expected.unscaled < 1.001
    assert 0.9 < estimate.symmetric / expected.symmetric < 1.001


def test_moderate_condition_converges_without_a_solver():
    matrix = make_scaled_laplacian(15, 0.7)
    for form in matrix, matrix.toarray():
        assert_close_from_below(estimate_condition(form), matrix.toarray())
    operator = aslinearoperator(matrix)
    assert_close_from_below(estimate_condition(operator, scale=symmetric_scale(matrix)), matrix.toarray())


def test_ill_conditioned_system_converges_only_with_a_solver():
    matrix = make_scaled_laplacian(15, 5)
    without_solver, with_solver = (
        estimate_condition(matrix),
        estimate_condition(matrix, solve=factorized(matrix)),
    )
    assert not without_solver.converged
    assert without_solver.unscaled < with_solver.unscaled
    assert_close_from_below(with_solver, matrix.toarray())


@pytest.mark.parametrize("size", [1, 2, 50])
def test_a_multiple_of_the_identity_has_condition_one(size):
    assert_close_from_below(estimate_condition(1e200 * np.eye(size)), np.eye(size))


@pytest.mark.parametrize("form", [np.ascontiguousarray, np.asfortranarray, sparse.csr_array])
def test_cholesky_matches_numpy_and_preserves_its_input(form):
    dense = make_scaled_laplacian(8, 4).toarray()
    matrix, right = form(dense.copy()), np.random.default_rng(1).normal(size=(64, 3))
    factor = ScaledCholesky(matrix)
    assert_allclose(factor.solve(right), np.linalg.solve(dense, right), rtol=1e-9)
    assert_allclose(factor.solve(right[:, 0]), np.linalg.solve(dense, right[:, 0]), rtol=1e-9)
    assert_close_from_below(factor.condition(), dense)
    assert_array_equal(sparse.csr_array(matrix).toarray(), dense)


def test_cholesky_measures_a_condition_beyond_1e16():
    matrix = hilbert_matrix(5, 0, 800).astype(float)
    assert_close_from_below(ScaledCholesky(matrix).condition(), matrix)


@pytest.mark.parametrize("order", "CF")
def test_overwrite_does_not_copy_the_matrix(order):
    matrix = make_scaled_laplacian(25, 1).toarray(order=order)
    right = matrix.sum(axis=1)
    tracemalloc.start()
    solution = ScaledCholesky(matrix, overwrite=True).solve(right)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_allclose(solution, 1, rtol=1e-11)
    assert peak < matrix.nbytes / 10


@pytest.mark.parametrize("seed", range(10))
def test_cholesky_reports_a_singular_matrix_regardless_of_rounding(seed):
    design = np.random.default_rng(seed).normal(size=(29, 30))
    with pytest.raises(RankDeficientError, match="singular"):
        ScaledCholesky(design.T @ design)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ScaledCholesky(np.triu(np.ones((3, 3)))), "not symmetric"),
        (lambda: ScaledCholesky(np.diag([1, np.nan])), "holds nan"),
        (lambda: ScaledCholesky(np.diag([1, 0, 1])), "at column 1"),
        (lambda: ScaledCholesky(sparse.eye_array(10**5)), "limit is 30000"),
        (lambda: ScaledCholesky(np.eye(2)).solve([1, 2, 3]), "Pass 2 rows"),
        (lambda: estimate_condition(aslinearoperator(np.eye(2))), "Pass `scale`"),
        (lambda: estimate_condition(np.eye(2), scale=[1, 0]), "column 1 is 0"),
        (lambda: estimate_condition(np.diag([1, -1])), "not positive definite"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
