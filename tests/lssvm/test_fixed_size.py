import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

from lssvm import LSSVR, ExactModel, FixedSizeModel, Kernel
from lssvm.centres import Centres
from tests.lssvm import reference
from tests.lssvm.reference import compute_rmse, make_samples

KERNEL = Kernel("matern32", 0.2)
CENTRES = make_samples(70, seed=5)[0]


def fit_model(points, targets, weights=None, centres=CENTRES):
    return FixedSizeModel.empty(KERNEL, 20.0, centres, targets.shape[1]).add(points, targets, weights)


def fit_in_batches(model, points, targets, batch_size):
    for start in range(0, len(points), batch_size):
        model.partial_fit(points[start : start + batch_size], targets[start : start + batch_size])
    return model


@given(
    seed=st.integers(0, 2**32), steps=st.lists(st.sampled_from([1, 2, 30, -1, -7]), min_size=2, max_size=8)
)
def test_any_adds_and_removes_equal_least_squares(seed, steps):
    pool = make_samples(400, seed, output_count=2)
    first, last = 0, 100
    model = fit_model(*(array[:last] for array in pool))
    for step in steps:
        if step > 0:
            model, last = model.add(*(array[last : last + step] for array in pool)), last + step
        else:
            model, first = model.remove(*(array[first : first - step] for array in pool)), first - step
        samples_in_model = (array[first:last] for array in pool)
        expected = reference.predict_on_centres(KERNEL, 20.0, CENTRES, *samples_in_model, pool[0])
        assert_allclose(model.predict(pool[0]), expected, rtol=0, atol=1e-8)


def test_many_blocks_and_a_large_offset_preserve_accuracy():
    points, targets, weights = make_samples(9000)
    expected = reference.predict_on_centres(KERNEL, 20.0, CENTRES, points, targets, weights, CENTRES)
    assert_allclose(
        fit_model(points, targets + 1e6, weights).predict(CENTRES) - 1e6, expected, rtol=0, atol=1e-8
    )


def test_concurrent_fits_agree_and_restore_blas_threads():
    samples_in_model = make_samples(12_000)
    expected = reference.predict_on_centres(
        KERNEL, 20.0, CENTRES, *(array[8000:] for array in samples_in_model), CENTRES
    )
    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(3) as pool:
        before = threadpool_info()
        for model in list(pool.map(lambda _: fit_model(*samples_in_model), range(3))):
            remainder = model.remove(*(array[:8000] for array in samples_in_model))
            assert_allclose(remainder.predict(CENTRES), expected, rtol=0, atol=1e-8)
        assert threadpool_info() == before


def test_matches_the_exact_model_when_every_sample_is_a_centre():
    samples_in_model = make_samples(40, output_count=2)
    exact, fixed = (
        ExactModel.empty(KERNEL, 20.0, 2, 2).add(*samples_in_model),
        fit_model(*samples_in_model, centres=samples_in_model[0]),
    )
    assert_allclose(fixed.predict(CENTRES), exact.predict(CENTRES), atol=1e-8)
    assert_allclose(fixed.predict_std(CENTRES), exact.predict_std(CENTRES), atol=1e-8)


def test_leave_one_out_equals_removing_each_sample():
    points, targets, weights = make_samples(100)
    model = fit_model(points, targets, weights)
    rows = [(points[[i]], targets[[i]], weights[[i]]) for i in range(20)]
    expected = np.vstack([row[1] - model.remove(*row).predict(row[0]) for row in rows])
    assert_allclose(model.leave_one_out(points, targets, weights)[:20], expected, atol=1e-8)


def test_state_round_trips_through_a_file(tmp_path):
    points, targets, _ = make_samples(200)
    model = fit_model(points, targets).cover_points(points + 1.0, 80)
    np.savez(tmp_path / "model.npz", **model.state())
    with np.load(tmp_path / "model.npz") as state:
        restored = FixedSizeModel.restore(KERNEL, 20.0, state)
    assert (len(restored), restored.moved, restored.familiarity) == (200, True, model.familiarity)
    assert_allclose(restored.predict_std(points), model.predict_std(points))
    assert_allclose(restored.predict(points), model.predict(points))


def test_invalid_removals_raise():
    points, targets, _ = make_samples(100)
    model = fit_model(points, targets)
    with pytest.raises(ValueError, match="Not all of these"):
        model.remove(points[:1], targets[:1] + 50)
    with pytest.raises(ValueError, match="centres have moved"):
        model.cover_points(points + 1.0, 80).remove(points[:1], targets[:1])


def test_removing_everything_leaves_an_empty_model():
    points, targets, _ = make_samples(100)
    emptied = fit_model(points, targets).remove(points, targets)
    assert not emptied.predict(points).any()
    assert_allclose(
        emptied.add(points, -targets).predict(points), fit_model(points, -targets).predict(points)
    )


def test_updated_centres_match_a_direct_inverse():
    changed = Centres.from_points(KERNEL, CENTRES[:-1]).add_centre(CENTRES[-1])[0].remove_centre(3)
    kept = np.delete(CENTRES, 3, axis=0)
    inverse = np.linalg.inv(reference.compute_kernel_matrix(KERNEL, kept, kept))
    assert_allclose(changed.inverse_diagonal, inverse.diagonal(), rtol=1e-6)
    border = reference.compute_kernel_matrix(KERNEL, CENTRES[3:4], kept)[0]
    assert_allclose(changed.compute_novelty(CENTRES[3:4]), 1 - border @ inverse @ border, rtol=1e-6)


@pytest.mark.parametrize("batch_size", [1, 100])
def test_centres_follow_a_stream_that_sweeps_the_domain(batch_size):
    points, targets, _ = make_samples(3000)
    order = points[:, 0].argsort()
    model = fit_in_batches(LSSVR(sigma=0.4, budget=40), points[order], targets[order], batch_size)
    assert len(model.support_vectors_) == 40
    assert compute_rmse(model) < 2 * compute_rmse(LSSVR(sigma=0.4, budget=40).fit(points, targets))


def test_selected_centres_are_more_accurate_than_random_ones():
    points, targets, _ = make_samples(5000, feature_count=5)
    random_errors = [
        compute_rmse(LSSVR(centres=points[start::50]).fit(points, targets)) for start in range(3)
    ]
    assert compute_rmse(LSSVR(budget=100).fit(points, targets)) < min(random_errors)


def test_large_budget_approximates_the_exact_model():
    points, targets, _ = make_samples(800)
    exact, fixed = (LSSVR(10, 0.3, size, kernel="matern32").fit(points, targets) for size in (None, 600))
    assert len(fixed.support_vectors_) == 600
    assert_allclose(fixed.predict(points), exact.predict(points), atol=0.01)


def test_a_stream_that_starts_at_one_point_recovers():
    points, targets, _ = make_samples(2000)
    model = LSSVR(sigma=0.4, budget=40).fit(points[[0] * 50], targets[[0] * 50])
    assert len(model.support_vectors_) == 1
    assert compute_rmse(fit_in_batches(model, points, targets, 100)) < 0.03


def test_memory_does_not_grow_with_the_stream():
    points, targets, _ = make_samples(5000)
    model = LSSVR(sigma=0.4, budget=40).fit(points, targets)
    peaks = []
    for repeats in (2, 20):
        tracemalloc.start()
        for _ in range(repeats):
            model.partial_fit(points, targets)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0]
