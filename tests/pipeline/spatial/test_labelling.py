"""Connected components, against scipy.ndimage."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

from pipeline.spatial.labelling import find_holes, label_components, select_components


@st.composite
def masks(draw):
    shape = draw(st.tuples(st.integers(1, 30), st.integers(1, 30)))
    fraction = draw(st.sampled_from([0, 0.2, 0.5, 0.6, 0.7, 0.9, 1]))
    return np.random.default_rng(draw(st.integers(0, 999))).random(shape) < fraction


@settings(max_examples=200)
@given(masks())
def test_labels_match_scipy(mask):
    (labels, count), (expected, expected_count) = label_components(mask.T), ndimage.label(mask.T)
    assert count == expected_count
    assert_array_equal(labels, expected)


@settings(max_examples=200)
@given(masks(), st.integers(0, 999))
def test_selected_components_are_those_that_contain_a_seed(mask, seed):
    seeds, labels = np.random.default_rng([seed, 1]).random(mask.shape) < 0.05, ndimage.label(mask)[0]
    assert_array_equal(select_components(mask, seeds), np.isin(labels, labels[seeds & mask]), strict=True)


@settings(max_examples=100)
@given(masks())
def test_holes_match_scipy(mask):
    assert_array_equal(find_holes(mask), ndimage.binary_fill_holes(mask) & ~mask)
