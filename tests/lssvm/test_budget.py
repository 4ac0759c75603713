import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lssvm import LSSVR, Kernel
from lssvm.budget import STRATEGIES
from tests.lssvm import reference
from tests.lssvm.reference import compute_rmse, make_samples

KERNEL = Kernel("gaussian", 0.4)
SPLIT_INDICES = st.sets(st.integers(1, 119), max_size=8).map(sorted)


def fit_in_batches(model, points, targets, split_indices):
    for batch in zip(np.split(points, split_indices), np.split(targets, split_indices), strict=True):
        assert len(model.partial_fit(*batch).support_vectors_) <= model.budget
    return model


@given(split_indices=SPLIT_INDICES, size=st.integers(1, 60))
def test_a_window_is_the_batch_solve_of_the_latest_samples(split_indices, size):
    points, targets, _ = make_samples(120)
    model = fit_in_batches(LSSVR(10, 0.4, size, strategy="window"), points, targets, split_indices)
    expected = reference.predict(KERNEL, 10, points[-size:], targets[-size:], points)
    assert_allclose(model.predict(points), expected, rtol=0, atol=1e-8)


@given(split_indices=SPLIT_INDICES, threshold=st.sampled_from([0.0, 0.3, 1.0]))
def test_pruning_matches_the_paper_for_any_batching(split_indices, threshold):
    points, targets, _ = make_samples(120)
    paper = reference.ExplicitInverse(KERNEL, 10, points[0], targets[0, 0])
    for point, target in zip(points[1:], targets[1:, 0], strict=True):
        paper.add(point, target)
        is_over_budget = len(paper.points) > 30
        while is_over_budget and (len(paper.points) > 30 or np.abs(paper.alpha).min() < threshold):
            paper.remove(np.abs(paper.alpha).argmin())
    model = fit_in_batches(
        LSSVR(10, 0.4, 30, strategy="prune", threshold=threshold), points, targets, split_indices
    )
    assert_array_equal(model.support_vectors_, paper.points)
    assert_allclose(model.dual_coef_[:, 0], paper.alpha, rtol=0, atol=1e-8)


def test_pruning_a_constant_keeps_one_vector():
    model = LSSVR(budget=9, strategy="prune", threshold=0.1).fit(make_samples(10)[0], np.full(10, 7.0))
    assert len(model.support_vectors_) == 1
    assert_allclose(model.predict([[0.5, 0.5]]), 7.0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_within_its_budget_a_model_is_exact(strategy):
    points, targets, _ = make_samples(50)
    model = LSSVR(10, 0.4, 50, strategy=strategy).fit(points, targets)
    assert_allclose(model.dual_coef_, reference.solve(KERNEL, 10, points, targets)[0], atol=1e-10)


def test_the_default_is_the_most_accurate_on_a_stationary_stream():
    points, targets, _ = make_samples(3000)
    default, *others = (
        compute_rmse(fit_in_batches(LSSVR(10, 0.4, 50, **settings), points, targets, range(10, 3000, 10)))
        for settings in ({}, {"strategy": "prune"}, {"strategy": "window"})
    )
    assert default < min(others) / 2


def test_window_tracks_a_changed_system():
    points, targets, _ = make_samples(1000)
    targets[:800] *= -1
    window, fixed = (LSSVR(10, 0.4, 150, strategy=name).fit(points, targets) for name in ("window", "fixed"))
    assert compute_rmse(window) < 0.1 < compute_rmse(fixed)


@pytest.mark.parametrize("settings", [{}, {"C": "auto"}, {"budget": 900_000}])
def test_oversized_fit_raises_memory_error(settings):
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GB.*budget=1000"):
        LSSVR(**settings).fit(np.zeros((1_000_000, 1)), np.zeros(1_000_000))


def test_oversized_update_raises_memory_error():
    model = LSSVR().fit([[0.0]], [1.0])
    with pytest.raises(MemoryError, match="1,000,001 vectors"):
        model.partial_fit(np.zeros((1_000_000, 1)), np.zeros(1_000_000))
    assert len(model.support_vectors_) == 1
