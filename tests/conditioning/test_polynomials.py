import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from conditioning import RankDeficientError, fit_surface, polyfit
from tests.conditioning import reference


@given(st.integers(0, 6), st.sampled_from([0, -40, 2000, 1.7e9]), st.integers(3, 30), st.booleans())
def test_polyfit_matches_rational_arithmetic_at_any_offset_and_chunking(degree, offset, chunk_rows, weighted):
    rng = np.random.default_rng(degree)
    x, values = offset + np.sort(rng.uniform(0, 10, 30)), rng.normal(size=30)
    weights = rng.uniform(size=30) * (np.arange(30) > 5) if weighted else None
    fit = polyfit(da.from_array(x, chunks=chunk_rows), values, degree, weights)
    design = reference.evaluate_monomials([(k,) for k in range(degree + 1)], x)
    coefficients, errors, residual = reference.solve_least_squares(design, values, weights)
    assert_allclose(fit.coefficients, coefficients, rtol=1e-14)
    assert_allclose([*fit.standard_errors, fit.residual], [*errors, residual], rtol=1e-14)


@pytest.mark.parametrize(
    ("degree", "powers"),
    [
        ("plane", [(0, 0), (1, 0), (0, 1)]),
        ("bilinear", [(0, 0), (1, 0), (0, 1), (1, 1)]),
        (3, [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2), (3, 0), (2, 1), (1, 2), (0, 3)]),
    ],
)
@pytest.mark.parametrize("chunk_rows", [7, 40])
def test_surfaces_in_utm_coordinates_match_rational_arithmetic(degree, powers, chunk_rows):
    u, v, z = np.random.default_rng(0).uniform(0, 100, (3, 40))
    x, y = 500_000 + u, 4_100_000 + v
    fit = fit_surface(da.from_array(x, chunks=chunk_rows), y, z, degree)
    coefficients, errors, residual = reference.solve_least_squares(
        reference.evaluate_monomials(powers, x, y), z
    )
    assert list(fit.powers) == powers
    assert_allclose([fit.coefficients, fit.standard_errors], [coefficients, errors], rtol=1e-14)
    assert np.sum((fit.predict(x, y) - z) ** 2) == pytest.approx(residual, rel=1e-12)


def test_many_batches_reproduce_a_polynomial():
    x = np.arange(-70_000, 80_001)
    fit = polyfit(x, 5 - 3 * x + 2 * x**2, 2, weights=1 + x % 3)
    assert_allclose(fit.coefficients, [5, -3, 2], rtol=1e-15)
    assert_allclose(fit.predict([[1e5], [2e5]]), [[2e10 - 3e5 + 5], [8e10 - 6e5 + 5]], rtol=1e-15)


def test_too_few_distinct_abscissae_are_reported():
    x = np.tile([10.1, 10.2, 10.7], 9)
    with pytest.raises(RankDeficientError, match="have rank 3"):
        polyfit(x, x**2, 4)
    fit = polyfit(x, x**2, 4, drop_dependent=True)
    assert fit.dependent == (3, 4)
    assert_allclose(fit.coefficients, [0, 0, 1, 0, 0], atol=1e-10)


@pytest.mark.parametrize("length", [0.01, 10, 1e4])
@pytest.mark.parametrize(("degree", "rank"), [("plane", 2), (2, 3)])
def test_collinear_utm_points_are_detected_despite_rounding(length, degree, rank):
    t, z = np.random.default_rng(0).uniform(0, length, (2, 500))
    with pytest.raises(RankDeficientError) as caught:
        fit_surface(500_000 + 0.8 * t, 4_100_000 + 0.6 * t, z, degree)
    assert caught.value.rank == rank


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: polyfit([1, 2], [1, 2], -1), "`degree` is -1"),
        (lambda: polyfit([1, 2], [1, 2], 1.5), "`degree` is 1.5"),
        (lambda: polyfit([1, np.inf], [1, 2], 1), "`x` holds inf in row 1"),
        (lambda: polyfit([1, np.nan], [1, 2], 0), "`x` holds nan in row 1"),
        (lambda: polyfit([], [], 1), "no row"),
        (lambda: polyfit([1, 2], [1, 2], 1).predict(1, 2), "Got 2 coordinate arrays"),
        (lambda: fit_surface([1], [1], [1], "cubic"), "'cubic'"),
        (lambda: fit_surface([1], [1], [1], 200), "20301 terms"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
