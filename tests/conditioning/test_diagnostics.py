from dataclasses import astuple
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conditioning import (
    bivector_areas,
    bivector_histogram,
    condition_numbers,
    fit_surface,
    hilbert_matrix,
    lstsq,
)
from tests.conditioning import reference


def round_to_four_digits(condition):
    return [float(f"{value:.3e}") for value in astuple(condition)]


@pytest.mark.parametrize(
    ("surface", "columns", "expected"),
    [("plane", 3, [1.468e9, 5.662e4, 2.394e4]), ("bilinear", 4, [1.004e18, 1.068e9, 2.670e8])],
)
def test_condition_numbers_on_the_papers_mesh(surface, columns, expected):
    x, y = reference.make_paper_mesh()
    design = np.column_stack([x**0, x, y, x * y])[:, :columns]
    assert round_to_four_digits(condition_numbers(design.T @ design)) == expected
    assert round_to_four_digits(lstsq(design, x).condition) == expected
    assert round_to_four_digits(fit_surface(x, y, x, surface).condition) == expected


@pytest.mark.parametrize("dtype", [object, float])
def test_condition_numbers_of_the_papers_hilbert_matrix(dtype):
    matrix = hilbert_matrix(5, 0, 800).astype(dtype)
    assert round_to_four_digits(condition_numbers(matrix)) == [4.661e23, 2.254e14, 2.377e12]


def test_condition_numbers_beyond_double_precision():
    # The determinant is 1, so the condition number is the squared norm, which is 4n² to many digits.
    n = 10**30
    assert condition_numbers([[n, n - 1], [n + 1, n]]).unscaled == pytest.approx(4e60, rel=1e-14)
    assert astuple(condition_numbers([[1.0, 2.0], [2.0, 4.0]])) == (np.inf,) * 3


def test_a_general_matrix_matches_numpy():
    matrix = np.random.default_rng(0).normal(size=(6, 6)) * np.logspace(0, 9, 6)
    q = np.abs(matrix).max(axis=0)
    expected = [np.linalg.cond(form) for form in (matrix, matrix / q, matrix / np.sqrt(np.outer(q, q)))]
    assert_allclose(astuple(condition_numbers(matrix)), expected, rtol=1e-4)


def test_bivector_areas_match_the_sum_of_squared_minors():
    matrix = np.random.default_rng(0).normal(size=(5, 4)) * np.logspace(-30, 30, 5)[:, None]
    matrix[1] = matrix[0] + 1e-24 * matrix[1]
    squares = [
        np.sum((np.outer(a, b) - np.outer(b, a)) ** 2) / 2
        for a, b in combinations(reference.to_fractions(matrix), 2)
    ]
    assert_allclose(bivector_areas(matrix), np.sqrt(np.array(squares, dtype=float)), rtol=1e-11)


def test_histogram_counts_parallel_rows_separately():
    histogram = bivector_histogram([[2, 0], [0, 3], [0, 200]], bins=3)
    assert_array_equal(histogram.counts, [1, 0, 1])
    assert_allclose(histogram.edges, [1, 10, 100, 1000])
    assert histogram.zeros == 1
    assert bivector_histogram(np.ones((3, 3))).zeros == 3


@pytest.mark.parametrize(
    ("function", "matrix", "message"),
    [
        (condition_numbers, np.ones((2, 3)), "square"),
        (condition_numbers, [[1, 0], [0, np.nan]], "nan in row 1"),
        (condition_numbers, [[10**400]], "beyond 1e308"),
        (condition_numbers, np.diag(np.logspace(0, 20, 65)), "65 rows are too many"),
        (condition_numbers, np.ones((50, 1)) * np.logspace(-100, 100, 50), "too long"),
        (bivector_areas, np.ones((5000, 2)), "2 to 4000 rows"),
    ],
)
def test_invalid_input_raises(function, matrix, message):
    with pytest.raises(ValueError, match=message):
        function(matrix)
