import pickle
from dataclasses import astuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from conditioning import AccuracyWarning, NormalEquations, RankDeficientError, condition_numbers, lstsq
from tests.conditioning import reference

PRECISIONS = ["double-double", "double"]


def make_problem(row_count=60, column_count=4, seed=0):
    rng = np.random.default_rng(seed)
    return (
        rng.normal(size=(row_count, column_count)),
        rng.normal(size=row_count),
        rng.uniform(0.1, 9, row_count),
    )


@given(st.integers(0, 999), st.integers(1, 5), st.booleans())
def test_matches_rational_arithmetic_at_any_scale_and_offset(seed, columns, weighted):
    design, values, weights = make_problem(20, columns, seed)
    design = (design + 1e6) * 10.0 ** np.random.default_rng(seed).integers(-60, 60, columns)
    weights = weights if weighted else None
    fit = lstsq(design, values, weights)
    coefficients, errors, residual = reference.solve_least_squares(design, values, weights)
    assert_allclose(fit.coefficients, coefficients, rtol=1e-14)
    assert_allclose([*fit.standard_errors, fit.residual], [*errors, residual], rtol=1e-14)


@pytest.mark.parametrize("rows", [1, 255, 256, 257, 700])
def test_sums_have_thirty_digits(rows):
    design, values, _ = make_problem(rows, 2)
    table = reference.to_fractions(np.column_stack([design + 7, values + 3]))
    gram = reference.to_fractions(NormalEquations.from_rows(design + 7, values + 3).gram).sum(axis=0)
    assert np.abs(gram / (table.T @ table) - 1).max() < 1e-29


@pytest.mark.parametrize("precision", PRECISIONS)
def test_many_batches_match_numpy(precision):
    design, values, weights = make_problem(150_001, 5)
    roots = np.sqrt(weights)
    expected, residual, *_ = np.linalg.lstsq(design * roots[:, None], values * roots)
    fit = lstsq(design, values, weights, precision=precision)
    assert_allclose(fit.coefficients, expected, atol=1e-14)
    assert fit.residual == pytest.approx(residual[0], rel=1e-12)


@given(st.lists(st.integers(0, 60), max_size=5), st.sampled_from(PRECISIONS))
def test_merged_partitions_match_a_single_fit(split_indices, precision):
    arrays = make_problem()
    partitions = np.split(np.random.default_rng(1).permutation(60), sorted(split_indices))
    total = NormalEquations.empty(4, precision)
    for partition in partitions:
        total = NormalEquations.from_rows(*(array[partition] for array in arrays), precision) + total
    assert total.rows == 60
    assert_allclose(total.solve().coefficients, lstsq(*arrays).coefficients, rtol=1e-12)


def test_a_weight_repeats_a_row_and_zero_removes_it():
    design, values, _ = make_problem()
    counts = np.arange(60) % 4
    fit = lstsq(design, values, counts)
    repeated = lstsq(design.repeat(counts, axis=0), values.repeat(counts))
    assert_allclose(
        [*fit.coefficients, fit.residual], [*repeated.coefficients, repeated.residual], rtol=1e-15
    )
    assert fit.rows == 45


def test_result_is_independent_of_layout_and_dtype_and_inputs_stay_writeable():
    design, values = np.random.default_rng(0).integers(-99, 99, (2, 50, 3)).astype(float)
    values = values[:, 0].copy()
    expected = lstsq(design, values).coefficients
    for other in np.asfortranarray(design), design.astype("f4"), design.astype("i1"), design.tolist():
        assert_array_equal(lstsq(other, values).coefficients, expected)
    assert design.flags.writeable and values.flags.writeable


def test_dask_reads_each_chunk_once():
    design, values, _ = make_problem()
    reads = []

    def read(start):
        reads.append(start)
        return np.column_stack([design, values])[start : start + 6]

    table = da.concatenate([da.from_delayed(dask.delayed(read)(k), (6, 5), float) for k in range(0, 60, 6)])
    fit = lstsq(table[:, :4], table[:, 4])
    assert sorted(reads) == list(range(0, 60, 6))
    assert_allclose(fit.coefficients, lstsq(design, values).coefficients, rtol=1e-15)


def test_dask_arrays_may_be_chunked_differently_wrapped_or_mixed_with_numpy():
    design, values, weights = make_problem()
    fit = lstsq(da.from_array(design, chunks=(7, 3)), xr.DataArray(values).chunk(25), weights)
    assert_allclose(fit.coefficients, lstsq(design, values, weights).coefficients, rtol=1e-15)


def test_dask_chunks_may_have_unknown_and_zero_lengths():
    design, values, _ = make_problem()
    lazy_design, lazy_values = da.from_array(design, chunks=(3, -1)), da.from_array(values, chunks=3)
    fit = lstsq(lazy_design[lazy_values > 0.5], lazy_values[lazy_values > 0.5])
    assert_allclose(
        fit.coefficients, lstsq(design[values > 0.5], values[values > 0.5]).coefficients, rtol=1e-15
    )
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        lstsq(lazy_design[lazy_values > 0.5], values[values > 0.5])


def test_wide_systems_use_blas_at_any_column_scale():
    design, values, _ = make_problem(600, 210)
    units = np.logspace(-2, 2, 210)
    fit = lstsq(da.from_array(design * units, chunks=(250, -1)), values)
    assert (fit.precision, fit.rank) == ("double", 210)
    assert_allclose(fit.coefficients * units, np.linalg.lstsq(design, values)[0], atol=1e-13)
    variances = np.linalg.inv(design.T @ design).diagonal() * fit.residual / 390
    assert_allclose(fit.standard_errors * units, np.sqrt(variances), rtol=1e-12)
    expected = condition_numbers((design * units).T @ (design * units))
    assert_allclose(astuple(fit.condition), astuple(expected), rtol=0.01)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("combination", [(0, 0, 0, 0), (0, 1, 0, 0), (0.1, 0.7, 0, -3.3)])
def test_a_dependent_column_is_reported(precision, combination):
    design, values, _ = make_problem(5000)
    padded = np.column_stack([design, design @ combination])
    with pytest.raises(RankDeficientError, match="have rank 4") as caught:
        lstsq(padded, values, precision=precision)
    assert pickle.loads(pickle.dumps(caught.value)).rank == 4

    fit = lstsq(padded, values, precision=precision, drop_dependent=True)
    (dropped,) = fit.dependent
    assert (fit.rank, fit.coefficients[dropped], fit.condition.symmetric) == (4, 0, np.inf)
    assert np.isnan(fit.standard_errors[dropped])
    assert_allclose(padded @ fit.coefficients, design @ lstsq(design, values).coefficients, atol=1e-13)


def test_dependence_is_found_where_no_pivot_is_small():
    triangle = np.eye(60) - np.triu(np.ones((60, 60)), 1)
    with pytest.raises(RankDeficientError):
        lstsq(triangle, np.ones(60))


@pytest.mark.parametrize(("precision", "gap"), [("double-double", 1e-11), ("double", 2e-5)])
def test_a_nearly_dependent_column_warns(precision, gap):
    design, values, _ = make_problem()
    design[:, 3] = design[:, 2] + gap * design[:, 3]
    with pytest.warns(AccuracyWarning, match="digits"):
        fit = lstsq(design, values, precision=precision)
    assert_allclose(fit.coefficients, reference.solve_least_squares(design, values)[0], rtol=1e-4)


def test_a_column_may_underflow_in_one_chunk():
    fit = lstsq(da.from_array([[1e-200], [1e-200], [1], [2]], chunks=2), [0, 0, 3, 6])
    assert_array_equal(fit.coefficients, [3])


def test_a_square_system_has_no_standard_errors():
    fit = lstsq([[2, 0], [1, 1]], [4, 5])
    assert_array_equal(fit.coefficients, [2, 3])
    assert np.isnan(fit.standard_errors).all()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("array", "entry", "message"),
    [
        (0, np.nan, "`design` holds nan in row 9"),
        (1, np.inf, "`values` holds inf in row 9"),
        (2, np.nan, "`weights` holds nan in row 9"),
        (2, -1, "`weights` holds -1.0 in row 9"),
        (0, 1e200, "overflow"),
        (1, 1e140, "sum of squares of the values"),
    ],
)
def test_error_names_the_invalid_entry(array, entry, message, precision):
    arrays = make_problem()
    arrays[array][9] = entry
    with pytest.raises(ValueError, match=message):
        lstsq(*arrays, precision=precision)
    with pytest.raises(ValueError, match=message):
        lstsq(*(da.from_array(array, chunks=20) for array in arrays), precision=precision)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lstsq(np.ones((3, 1)), np.ones(4)), "differ in length"),
        (lambda: lstsq(np.ones(3), np.ones(3)), "Pass a 2-D array"),
        (lambda: lstsq(np.ones((3, 1), complex), np.ones(3)), "dtype complex128"),
        (lambda: lstsq(np.ones((3, 1)), np.ma.masked_equal([1, 2, 3], 2)), "1 masked"),
        (lambda: lstsq(np.ones((0, 2)), np.ones(0)), "no row"),
        (lambda: lstsq([[1e-170]], [1]), "sum of squares of column 0"),
        (lambda: lstsq([[1]], [1e-170]), "sum of squares of the values"),
        (lambda: lstsq([[1, 2, 3]], [1]), "have rank 1"),
        (lambda: lstsq(np.zeros((3, 1)), np.ones(3), precision="double", drop_dependent=True), "have rank 0"),
        (lambda: lstsq(np.ones((3, 10**5)), np.ones(3)), "100000 columns"),
        (lambda: lstsq([[1]], [1], precision="quad"), "'quad'"),
        (lambda: NormalEquations.empty(2) + NormalEquations.empty(3), "Cannot merge"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("boolean_dtype", [bool, "boolean"])
def test_a_table_of_floats_and_booleans_is_fitted(boolean_dtype):
    table = pd.DataFrame(
        {"x": np.arange(20.0), "wet": pd.Series(np.arange(20) % 3 == 0, dtype=boolean_dtype)}
    )
    values = 2 * np.arange(20.0) + 5 * (np.arange(20) % 3 == 0)
    assert_allclose(lstsq(table, values).coefficients, [2, 5])
    with pytest.raises(ValueError, match="dtype object"):
        lstsq(table.assign(name="7"), values)
