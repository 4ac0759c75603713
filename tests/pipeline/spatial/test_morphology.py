"""Morphology, against a loop over the cells."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

from pipeline.spatial.morphology import (
    close_square,
    dilate,
    dilate_square,
    erode_square,
    make_disc,
    open_square,
)

SHAPES, SEEDS = st.tuples(st.integers(1, 14), st.integers(1, 40)), st.integers(0, 999)


def reduce_neighbourhoods(combine, values, radius, axes):
    expected = np.empty_like(values)
    for cell in np.ndindex(values.shape):
        radii = [radius * (axis in axes) for axis in range(values.ndim)]
        square = tuple(slice(max(index - r, 0), index + r + 1) for index, r in zip(cell, radii, strict=True))
        expected[cell] = combine.reduce(values[square], axis=None)
    return expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, bool])
@given(SHAPES, st.integers(0, 20), st.sampled_from([(0,), (1,), (0, 1)]), SEEDS)
def test_square_filters_match_a_loop_and_skip_nan(dtype, shape, radius, axes, seed):
    rng = np.random.default_rng(seed)
    values = rng.random(shape) < rng.random() if dtype is bool else rng.normal(0, 99, shape).astype(dtype)
    if values.dtype.kind == "f":
        values[rng.random(shape) < rng.random()] = np.nan
    values = values.T  # which is not contiguous
    original = values.copy()
    for function, combine in ((dilate_square, np.fmax), (erode_square, np.fmin)):
        expected = reduce_neighbourhoods(combine, original, radius, axes)
        assert_array_equal(function(values, radius, axes), expected, strict=True)
    assert_array_equal(values, original)


@given(SHAPES, st.integers(0, 9), SEEDS)
def test_layers_of_a_stack_are_filtered_independently(shape, radius, seed):
    layers = np.random.default_rng(seed).random((3, *shape), np.float32)
    assert_array_equal(dilate_square(layers, radius, (1, 2)), [dilate_square(one, radius) for one in layers])


@given(SHAPES, st.integers(0, 9), SEEDS)
def test_opening_and_closing_match_scipy(shape, radius, seed):
    values, size = np.random.default_rng(seed).random(shape), 2 * radius + 1
    assert_array_equal(open_square(values, radius), ndimage.grey_opening(values, size, mode="nearest"))
    assert_array_equal(close_square(values, radius), ndimage.grey_closing(values, size, mode="nearest"))


@settings(max_examples=150)
@given(st.integers(1, 20), st.integers(1, 200), st.floats(0, 24), st.floats(0.2, 9), st.integers(0, 999))
def test_dilation_is_the_shape_laid_on_every_cell(rows, columns, radius, stretch, seed):
    rng, half_widths = np.random.default_rng(seed), make_disc(radius, stretch)
    cells = np.zeros((rows, columns), bool)
    # Cells on the edges are where a shift could carry into the next row.
    cells[rng.integers(0, rows, 3), rng.integers(-columns, 2 * columns, 3).clip(0, columns - 1)] = True
    expected = np.zeros_like(cells)
    for y, x in np.argwhere(cells):
        down, across = np.abs(np.arange(rows) - y), np.abs(np.arange(columns) - x)
        expected |= across <= np.append(half_widths, -1).take(down, mode="clip")[:, None]
    assert_array_equal(dilate(cells, half_widths), expected)
