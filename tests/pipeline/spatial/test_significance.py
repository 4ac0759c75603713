"""The test of significant change, against a plain loop and on changes of known volume."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pipeline.change.kernels.significance import WindowScale, find_change_signs
from pipeline.products.volumes.significance import SharedErrors, compute_change_signs

RADII = (1, 4, 13)


def make_scales(count, *variance_terms):
    """Return windows along a line of `count` differences."""
    distances = np.abs(np.subtract.outer(np.arange(count), np.arange(count)))
    return [
        WindowScale(lambda *arrays, near=distances <= radius: np.array(arrays, float) @ near, *variance_terms)
        for radius in RADII
    ]


def find_signs_by_loop(differences, deviations, variance_factor, shared_variance):
    signs = np.sign(differences) * (np.abs(differences) > 4 * deviations)
    clipped = np.clip(differences, -3 * deviations, 3 * deviations)
    for radius in RADII:
        is_undecided = signs == 0
        for index in np.flatnonzero(is_undecided):
            window = is_undecided & (np.abs(np.arange(len(signs)) - index) <= radius)
            score = clipped[window].sum() / np.sqrt(
                variance_factor * np.sum(deviations[window] ** 2) + shared_variance * window.sum() ** 2
            )
            signs[index] = np.sign(score) * (abs(score) > 4.5)
    return signs


@pytest.mark.parametrize("seed", range(6))
def test_signs_match_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    deviations, variance_terms = rng.uniform(0.5, 1.5, 400), rng.uniform((1, 0), (2, 0.1))
    differences = rng.normal(np.repeat(rng.normal(0, 2, 20), 20), deviations)
    expected = find_signs_by_loop(differences, deviations, *variance_terms)
    assert set(expected) == {-1, 0, 1}
    signs = find_change_signs(differences, deviations, make_scales(400, *variance_terms))
    assert_array_equal(signs, expected)


def test_inclusive_accepts_the_foot_of_a_pile_and_not_the_level_ground():
    differences = np.zeros(100)
    differences[41:59] = 2
    differences[42:58] = 9
    arguments = differences, np.ones(100), make_scales(100)
    assert_array_equal(find_change_signs(*arguments) > 0, differences == 9)
    signs = find_change_signs(*arguments, inclusive=True)
    assert (signs[41:59] == 1).all() and not signs[:35].any()


def test_a_narrow_change_needs_min_count_differences_of_one_sign():
    differences = np.zeros(200)
    differences[[20, 60, 61, 100, 101]] = 9, 9, -9, -9, -9
    signs = find_change_signs(differences, np.ones(200), make_scales(200), min_count=2)
    assert np.flatnonzero(signs).tolist() == [100, 101]


def test_moved_relief_shows_only_in_the_variance():
    arguments = np.tile([2.5, -2.5], 50), np.ones(100), make_scales(100)
    assert not find_change_signs(*arguments).any()
    assert find_change_signs(*arguments, inclusive=True).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_pile_and_a_pit_keep_their_volumes_and_unmeasured_cells_have_no_sign(seed):
    y, x = np.mgrid[-80:80, -80:80]
    pile, pit = (h * np.maximum(1 - np.hypot(x - centre, y) / 30, 0) for h, centre in ((20, 35), (-8, -35)))
    change = np.random.default_rng(seed).normal(pile + pit, 0.5)
    change[80, 115] = np.nan
    signs = compute_change_signs(change, np.ones(change.shape), SharedErrors(), 1.0)
    assert signs[80, 115] == 0 and not signs[np.abs(y) > 45].any()
    assert (change[signs > 0].sum(), change[signs < 0].sum()) == pytest.approx(
        (pile.sum(), pit.sum()), rel=0.015
    )
