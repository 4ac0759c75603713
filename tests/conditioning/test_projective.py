from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from conditioning import (
    RankDeficientError,
    hilbert_matrix,
    homogeneous_system,
    outer_product,
    solve_projective,
)


def compute_determinant(matrix):
    """Return the determinant of `matrix` by Laplace expansion, with Python integers."""
    if len(matrix) == 0:
        return 1
    return sum(
        (-1) ** j * x * compute_determinant(np.delete(matrix[1:], j, axis=1)) for j, x in enumerate(matrix[0])
    )


@pytest.mark.parametrize("bound", [1, 2**63 - 1])
@given(st.data(), st.integers(1, 4))
def test_the_outer_product_of_integers_is_exact(bound, drawn, size):
    rows = drawn.draw(arrays("i8", (size, size + 1), elements=st.integers(-bound, bound), fill=st.nothing()))
    expected = [
        (-1) ** j * compute_determinant(np.delete(rows.astype(object), j, axis=1)) for j in range(size + 1)
    ]
    product = outer_product(rows)
    assert list(product) == expected
    assert all(type(entry) is int for entry in product)


def test_two_float_rows_give_the_cross_product():
    rows = np.random.default_rng(0).normal(size=(2, 3))
    assert_allclose(outer_product(rows), np.cross(*rows), rtol=1e-13)


def test_the_right_side_is_negated_once():
    matrix, right = np.array([[2, 1], [1, 3]], dtype="u1"), np.array([1, 2], dtype="u1")
    assert_array_equal(homogeneous_system(matrix, right), [[-1, 2, 1], [-2, 1, 3]])
    assert list(solve_projective(matrix, right)) == [Fraction(1, 5), Fraction(3, 5)]


def test_fractions_solve_a_hilbert_system_exactly():
    matrix, expected = hilbert_matrix(15), np.arange(15).astype(object)
    assert_array_equal(solve_projective(matrix, matrix @ expected), expected)


@pytest.mark.parametrize("scaled", [True, False])
def test_floats_match_lu(scaled):
    rng = np.random.default_rng(0)
    matrix, right = rng.normal(size=(5, 5)) * np.logspace(0, 20, 5), 1e7 * rng.normal(size=5)
    assert_allclose(
        solve_projective(matrix, right, scaled=scaled), np.linalg.solve(matrix, right), rtol=1e-11
    )


def test_scaling_prevents_overflow():
    matrix = 1e90 * (np.eye(4) + 1)
    with pytest.raises(OverflowError, match="Scale the columns"):
        solve_projective(matrix, matrix @ [1, 2, 3, 4], scaled=False)
    assert_allclose(solve_projective(matrix, matrix @ [1, 2, 3, 4]), [1, 2, 3, 4], rtol=1e-13)


@pytest.mark.parametrize("unit", [1, 1.0, 0.1])
def test_a_singular_matrix_is_reported(unit):
    with pytest.raises(RankDeficientError, match="singular"):
        solve_projective(unit * np.arange(1, 10).reshape(3, 3), [1, 0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: outer_product(np.eye(3)), "m rows of length m"),
        (lambda: solve_projective(np.eye(3), [1, 2]), "2 entries"),
        (lambda: solve_projective(np.eye(65), np.ones(65)), "up to 64"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
