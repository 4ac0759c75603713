import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from lssvm import ExactModel, Kernel
from lssvm.gram import KERNEL_NAMES, MATERN32, evaluate, fill_kernel
from lssvm.packed import append, delete, solve_dual
from tests.lssvm import reference
from tests.lssvm.reference import make_samples

KERNEL = Kernel("matern32", 0.5)
# Sizes on both sides of the switch from compiled loops to LAPACK.
STEPS = st.lists(st.tuples(st.booleans(), st.sampled_from([1, 2, 5, 40, 110, 330])), min_size=3, max_size=10)


def fit_model(points, targets, weights=None, kernel=KERNEL, C=50.0):
    return ExactModel.empty(kernel, C, points.shape[1], targets.shape[1]).add(points, targets, weights)


def assert_equals_batch(model, points, targets, weights):
    alpha, bias = reference.solve(model.kernel, model.C, points, targets, weights)
    assert_array_equal(model.points, points)
    assert_allclose(model.coefficients()[0].T, alpha, rtol=0, atol=1e-8)
    assert_allclose(model.coefficients()[1], bias, rtol=0, atol=1e-8)
    queries = points[:20] + 0.03
    expected = reference.compute_kernel_matrix(model.kernel, queries, points) @ alpha + bias
    assert_allclose(model.predict(queries), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", KERNEL_NAMES)
@given(seed=st.integers(0, 2**32), steps=STEPS, C=st.floats(0.1, 100), outputs=st.sampled_from([1, 2, 6]))
def test_any_adds_and_removes_equal_the_batch_solve(name, seed, steps, C, outputs):
    rng = np.random.default_rng(seed)
    pool = make_samples(400, seed, output_count=outputs)
    model, stored_indices = ExactModel.empty(Kernel(name, 0.5), C, 2, outputs), np.empty(0, int)
    for is_addition, count in steps:
        if is_addition or not len(stored_indices):
            new_indices = rng.integers(400, size=count)  # Indices may repeat.
            model, stored_indices = (
                model.add(*(array[new_indices] for array in pool)),
                np.append(stored_indices, new_indices),
            )
        else:
            positions = rng.permutation(len(stored_indices))[:count]
            model, stored_indices = model.remove_at(positions), np.delete(stored_indices, positions)
        assert len(model) == len(stored_indices)
        if len(stored_indices):
            assert_equals_batch(model, *(array[stored_indices] for array in pool))


@pytest.mark.parametrize("features", [2, 30])
def test_large_blocks_equal_the_batch_solve(features):
    points, targets, weights = make_samples(900, feature_count=features)
    model = fit_model(points[:600], targets[:600], weights[:600], Kernel("matern12", features**0.5))
    model = model.add(points[600:], targets[600:], weights[600:]).remove(points[::3], targets[::3])
    assert_equals_batch(
        model, *(np.delete(array, np.s_[::3], axis=0) for array in (points, targets, weights))
    )


def test_no_drift_after_20000_steps():
    kernel, C, size = Kernel("gaussian", 0.5), 1e6, 200
    points, targets, _ = make_samples(size + 20_000)
    model = fit_model(points[:size], targets[:size], kernel=kernel, C=C)
    for new, old in enumerate(np.random.default_rng(1).integers(size, size=20_000), start=size):
        model = model.add(points[new : new + 1], targets[new : new + 1]).remove_at(old)
    alpha, bias = reference.solve(kernel, C, model.points, model.targets)
    expected = reference.compute_kernel_matrix(kernel, points[:1000], model.points) @ alpha + bias
    assert np.abs(model.predict(points[:1000]) - expected).max() < 1e-6
    assert np.abs(model.coefficients()[0].T - alpha).max() < 1e-6 * np.abs(alpha).max()


def test_each_step_matches_the_explicit_inverse():
    points, targets, _ = make_samples(60)
    paper = reference.ExplicitInverse(KERNEL, 50.0, points[0], targets[0, 0])
    model = fit_model(points[:1], targets[:1])
    for new in range(1, 60):
        paper.add(points[new], targets[new, 0])
        model = model.add(points[new : new + 1], targets[new])
        if new % 3 == 0:
            paper.remove(new // 4)
            model = model.remove_at(new // 4)
        assert_allclose(np.append(*model.coefficients()), np.append(paper.alpha, paper.bias), atol=1e-9)


def test_leave_one_out_equals_refitting_without_each_sample():
    points, targets, weights = make_samples(30, output_count=2)
    expected = []
    for others in ~np.eye(30, dtype=bool):
        rest = points[others], targets[others]
        expected.append(
            targets[~others] - reference.predict(KERNEL, 50.0, *rest, points[~others], weights[others])
        )
    assert_allclose(fit_model(points, targets, weights).leave_one_out(), np.vstack(expected), atol=1e-10)


def test_std_is_that_of_ordinary_kriging():
    points, targets, weights = make_samples(40, output_count=2)
    queries = 3 * make_samples(25, seed=1)[0] - 1
    border = np.insert(reference.compute_kernel_matrix(KERNEL, points, queries), 0, 1.0, axis=0)
    system = reference.build_bordered_system(KERNEL, 50.0, points, weights)
    variance = 1 + 1 / 50.0 - (border * np.linalg.solve(system, border)).sum(axis=0)
    amplitude = (reference.solve(KERNEL, 50.0, points, targets, weights)[0] * targets).sum(axis=0) / 39
    assert_allclose(
        fit_model(points, targets, weights).predict_std(queries) ** 2, np.outer(variance, amplitude)
    )


def test_state_round_trips_through_a_file_and_accepts_new_samples(tmp_path):
    points, targets, weights = make_samples(50)
    np.savez(tmp_path / "model.npz", **fit_model(points[:30], targets[:30], weights[:30]).state())
    with np.load(tmp_path / "model.npz") as state:
        model = ExactModel.restore(KERNEL, 50.0, state)
    assert_equals_batch(model.add(points[30:], targets[30:], weights[30:]), points, targets, weights)
    with pytest.raises(ValueError, match="shapes do not match"):
        ExactModel.restore(KERNEL, 50.0, model.state() | {"factor": model.factor[1:]})


def test_removal_by_value_removes_one_duplicate_at_a_time():
    model = fit_model(np.zeros((3, 2)), np.ones((3, 1)), np.array([1.0, 2.0, 3.0]))
    assert model.remove([[0, 0]], [1]).weights.tolist() == [2.0, 3.0]
    assert model.remove([[0, 0]], [1], [2]).weights.tolist() == [1.0, 3.0]
    assert model.remove(np.zeros((3, 2)), np.ones(3)).predict([[0, 0]]).tolist() == [[0.0]]
    with pytest.raises(ValueError, match="does not hold"):
        model.remove(np.zeros((4, 2)), np.ones(4))


@pytest.mark.parametrize("count", [5, 400])
def test_singular_matrix_raises(count):
    with pytest.raises(ValueError, match="Lower C"):
        fit_model(np.zeros((count, 2)), np.ones((count, 1)), C=1e20)


def test_the_kernels_compose_inside_numba():
    @njit
    def fit_shrink_and_predict(points, targets, ridges, keep, kept_points, queries):
        rows = np.empty((len(points), len(points)))
        fill_kernel(MATERN32, 0.5, points, points, rows)
        factor, is_valid = append(np.empty(0), rows, ridges)
        alpha, bias = solve_dual(delete(factor, keep), targets)
        return evaluate(MATERN32, 0.5, queries, kept_points, alpha, bias), is_valid

    points, targets, weights = make_samples(30)
    keep = np.arange(30) % 4 > 0
    values, is_valid = fit_shrink_and_predict(
        points, targets[keep], 1 / (50 * weights), keep, points[keep], points
    )
    assert is_valid
    assert_allclose(
        values, reference.predict(KERNEL, 50.0, points[keep], targets[keep], points, weights[keep])
    )
