"""The experiments of "Online LS-SVM for function estimation and classification"."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lssvm import LSSVC, LSSVR, Kernel
from tests.lssvm import reference


@pytest.fixture
def spirals():
    i = np.arange(97)
    arm = 6.5 * (104 - i) / 104 * np.array([np.sin(i * np.pi / 16), np.cos(i * np.pi / 16)])
    return np.vstack((arm.T, -arm.T)), np.repeat([1, -1], 97)


@pytest.mark.parametrize(("standardise", "expected"), [(False, 0.602372), (True, 0.394620)])
def test_boston_in_batch_and_online(data, standardise, expected):
    table = np.loadtxt(data / "boston.csv", delimiter=",", skiprows=1)[:350]
    X, y = table[:, :-1], table[:, -1]
    if standardise:
        X = (X - X.mean(axis=0)) / X.std(axis=0)
    online = LSSVR(C=10, sigma=1)
    for row in range(350):
        online.partial_fit(X[[row]], y[[row]])
    for model in (online, LSSVR(C=10, sigma=1).fit(X, y)):
        assert np.mean((model.predict(X) - y) ** 2) == pytest.approx(expected, abs=5e-7)


def test_spirals_online_solve_the_classifier_of_equation_23(spirals):
    X, y = spirals
    model = LSSVC(C=1, sigma=1)
    for row in range(194):
        model.partial_fit(X[[row]], y[[row]], classes=[-1, 1])
    signs = np.append(1, y)
    system = np.outer(signs, signs) * reference.build_bordered_system(Kernel("gaussian", 1.0), 1.0, X)
    solution = np.linalg.solve(system, np.append(0.0, np.ones(194)))
    assert_allclose(np.append(model.intercept_, model.dual_coef_ * y), solution, atol=1e-12)
    assert model.score(X, y) == 1.0


def test_spirals_pruned(spirals):
    model = LSSVC(C=1, sigma=1, budget=193, strategy="prune", threshold=0.5).fit(*spirals)
    assert len(model.support_vectors_) == 152
    assert model.score(*spirals) == 1.0
