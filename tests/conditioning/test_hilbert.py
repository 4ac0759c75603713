import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from conditioning import approximate, hilbert_matrix


def test_matrix_entries_are_integrals_of_powers():
    assert_array_equal(hilbert_matrix(6).astype(float), scipy.linalg.hilbert(6))
    assert hilbert_matrix(2, -1, 2).tolist() == [[3, Fraction(3, 2)], [Fraction(3, 2), 3]]
    assert hilbert_matrix(10, np.int64(0), np.int64(800))[9, 9] == Fraction(800**19, 19)


def test_linear_approximation_of_exp_matches_closed_form():
    fit, e = approximate(math.exp, 1), math.e
    assert_allclose(fit.coefficients, [4 * e - 10, 18 - 6 * e], rtol=1e-14)
    assert fit.residual == pytest.approx((e**2 - 1) / 2 - fit.coefficients @ [e - 1, 1], rel=1e-11)


def test_non_smooth_function_is_integrated():
    fit = approximate(abs, 2, -3, 3)
    assert_allclose(fit.coefficients, [9 / 16, 0, 5 / 16], atol=1e-13)
    assert fit.residual == pytest.approx(27 / 96, rel=1e-12)


def test_a_quartic_is_recovered_on_the_papers_interval():
    expected = [7, -3e-2, 2e-4, -5e-7, 4e-10]
    assert_allclose(
        approximate(np.polynomial.Polynomial(expected), 4, 0, 800).coefficients, expected, rtol=1e-11
    )


def test_coefficients_match_predict_on_an_offset_interval():
    fit, x = approximate(math.log, 5, 0.3, 1.7), np.linspace(0.3, 1.7, 9)
    assert_allclose(np.polynomial.Polynomial(fit.coefficients)(x), fit.predict(x), atol=1e-13)


def test_a_high_degree_far_from_zero_predicts_to_rounding():
    x = np.linspace(1000, 1010, 99)
    assert_allclose(approximate(math.sin, 30, 1000, 1010).predict(x), np.sin(x), atol=1e-11)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((abs, 2, 1, 1), "a < b"),
        ((abs, 2, 0, math.inf), "finite ends"),
        ((abs, 31), "`degree` is 31"),
        ((lambda _: math.nan, 2), "gave nan"),
        ((lambda x: math.sin(1e7 * x), 0), "did not converge"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        approximate(*arguments)
