import numpy as np
import pytest

from lssvm import LSSVC, LSSVR
from tests.lssvm.reference import compute_rmse, make_samples


def compute_leave_one_out_loss(C, sigma, points, targets, weights):
    return (weights @ LSSVR(C, sigma).fit(points, targets, weights).leave_one_out() ** 2).sum()


@pytest.mark.parametrize(("C", "sigma"), [("auto", "auto"), ("auto", 0.3), (5.0, "auto")])
def test_tuning_is_as_accurate_as_a_grid_search(C, sigma):
    samples_in_model = make_samples(80, output_count=2)
    model = LSSVR(C, sigma).fit(*samples_in_model)
    assert C in ("auto", model.C_)
    assert sigma in ("auto", model.sigma_)
    grid = [
        compute_leave_one_out_loss(candidate_c, candidate_sigma, *samples_in_model)
        for candidate_c in (np.logspace(-1, 6, 15) if C == "auto" else [C])
        for candidate_sigma in (np.geomspace(0.05, 3, 15) if sigma == "auto" else [sigma])
    ]
    assert compute_leave_one_out_loss(model.C_, model.sigma_, *samples_in_model) < 1.02 * min(grid)


def test_tuned_parameters_scale_with_the_units():
    points, targets, weights = make_samples(80)
    unscaled = LSSVR("auto", "auto").fit(points, targets, weights)
    scaled = LSSVR("auto", "auto").fit(1000 * points + 4e5, 50 * targets + 2000, 100 * weights)
    assert (100 * scaled.C_, scaled.sigma_ / 1000) == pytest.approx((unscaled.C_, unscaled.sigma_))


@pytest.mark.parametrize("budget", [None, 40])
def test_a_tuned_model_is_accurate_and_its_intervals_cover(budget):
    points, targets, _ = make_samples(3300)
    model = LSSVR("auto", "auto", budget).fit(points[:300], targets[:300])
    values, std = model.predict(points[300:], return_std=True)
    assert compute_rmse(model) < 0.05
    assert 0.92 < np.mean(np.abs(values - targets[300:]) < 1.96 * std) < 0.98


def test_a_classifier_can_be_tuned():
    points, targets, _ = make_samples(600, noise=0.0)
    points, labels = 500 * points, targets[:, 0] > 0
    assert LSSVC("auto", "auto").fit(points[:200], labels[:200]).score(points[200:], labels[200:]) > 0.95


def test_sigma_cannot_be_chosen_from_one_point():
    with pytest.raises(ValueError, match="lie at one point"):
        LSSVR(sigma="auto").fit(np.ones((5, 2)), np.arange(5))
