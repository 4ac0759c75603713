import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from lssvm import LSSVC, LSSVR, Kernel
from tests.lssvm import reference
from tests.lssvm.reference import make_samples

X, Y, WEIGHTS = make_samples(60)
Y = Y[:, 0]
SETTINGS = [{}, {"budget": 20}, {"budget": 20, "strategy": "prune"}, {"budget": 20, "strategy": "window"}]


def replace_last_row(values, value):
    values = values.copy()
    values[-1] = value
    return values


@parametrize_with_checks([LSSVR(), LSSVC(), LSSVR(sigma=5.0, budget=40), LSSVC(budget=40, kernel="matern32")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    grid = {"lssvc__sigma": [0.01, 3.0], "lssvc__budget": [None, 30]}
    search = GridSearchCV(make_pipeline(StandardScaler(), LSSVC()), grid, error_score="raise")
    search.fit(*load_iris(return_X_y=True))
    assert search.best_params_["lssvc__sigma"] == 3.0
    assert search.best_score_ > 0.9
    search = GridSearchCV(make_pipeline(StandardScaler(), LSSVR()), {"lssvr__C": [1e-3, 100]}).fit(X, Y)
    assert search.best_params_ == {"lssvr__C": 100}


def test_multiclass_matches_one_vs_rest_regression():
    points, codes = load_iris(return_X_y=True)
    labels = np.array(["setosa", "versicolor", "virginica"])[codes]
    model = LSSVC(10).partial_fit(points[:10], labels[:10], classes=np.unique(labels))
    model.partial_fit(points[10:], labels[10:]).remove(points[:5], labels[:5])
    expected = reference.predict(
        Kernel("gaussian", 1.0), 10, points[5:], 2 * np.eye(3)[codes[5:]] - 1, points
    )
    assert_allclose(model.decision_function(points), expected, atol=1e-9)
    assert_array_equal(model.predict(points), model.classes_[expected.argmax(axis=1)])


@pytest.mark.parametrize("settings", [{}, {"centres": X[:15]}])
def test_removal_undoes_learning(settings):
    model = LSSVR(sigma=0.3, **settings).fit(X[:40], Y[:40], WEIGHTS[:40])
    values, errors = model.predict(X), model.leave_one_out(X[5:9], Y[5:9], WEIGHTS[5:9])
    model.partial_fit(X[40:].tolist(), Y[40:].tolist(), WEIGHTS[40:])
    assert np.abs(model.predict(X) - values).max() > 0.01
    assert_allclose(model.remove(X[40:], Y[40:], WEIGHTS[40:]).predict(X), values, atol=1e-8)
    assert_allclose(Y[5] - model.remove(X[5:6], Y[5:6], WEIGHTS[5:6]).predict(X[5:6]), errors[0], atol=1e-8)


def test_emptied_model_raises_on_predict_and_accepts_new_samples():
    model = LSSVR().fit(X, Y).remove_at(range(60))
    with pytest.raises(ValueError, match="Every sample has been removed"):
        model.predict(X)
    assert_allclose(model.partial_fit(X, -Y).predict(X), LSSVR().fit(X, -Y).predict(X))


def test_a_model_shares_no_array_with_its_caller():
    points, targets = X.copy(), Y.copy()
    model = LSSVR().fit(points, targets)
    points[:] = targets[:] = model.support_vectors_[:] = model.dual_coef_[:] = 0.0
    assert_array_equal(model.remove_at([0]).predict(X), LSSVR().fit(X, Y).remove_at([0]).predict(X))


@pytest.mark.parametrize("settings", SETTINGS)
def test_unpickled_model_supports_partial_fit(settings):
    model = LSSVR(sigma=0.3, **settings).fit(X[:40], Y[:40])
    copy = pickle.loads(pickle.dumps(model))
    assert_allclose(copy.partial_fit(X[40:], Y[40:]).predict(X), model.partial_fit(X[40:], Y[40:]).predict(X))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("method", ["fit", "partial_fit", "remove"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((replace_last_row(X, np.nan), Y), "NaN"),
        ((X, replace_last_row(Y, np.inf)), "inf"),
        ((replace_last_row(X, 1e200), Y), r"Row 59 of the points holds 1e\+200"),
        ((X[:, 0], Y), "2D array"),
        ((X, Y[1:]), "60.*59"),
        ((X[:0], Y[:0]), "0 sample"),
        ((X, Y, replace_last_row(WEIGHTS, -1)), "Row 59 of the sample weights"),
        ((X, Y, WEIGHTS[1:]), "sample weights have shape"),
    ],
)
def test_invalid_samples_leave_the_model_unchanged(settings, method, arguments, message):
    model = LSSVR(**settings).fit(X, Y)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(*arguments)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"C": 0}, "C is 0"),
        ({"C": np.nan}, "C is nan"),
        ({"C": None}, "C is None"),
        ({"C": 1e30}, "Lower C"),
        ({"sigma": "scale"}, "sigma is 'scale'"),
        ({"sigma": -1.0}, "sigma is -1.0"),
        ({"kernel": "rbf"}, "Choose one of gaussian"),
        ({"kernel": "wendland"}, "up to 3 features"),
        ({"budget": 0}, "budget is 0"),
        ({"budget": 2.5}, "budget is 2.5"),
        ({"strategy": "oldest"}, "Choose one of fixed"),
        ({"strategy": "window"}, "Set budget"),
        ({"threshold": 0.5}, "is for pruning"),
        ({"threshold": -1}, "threshold is -1"),
        ({"centres": X}, "centres have shape"),
        ({"centres": np.eye(4), "budget": 2}, "4 centres do not suit"),
    ],
)
def test_invalid_parameters_leave_the_model_unchanged(settings, message):
    model = LSSVR().fit(X, Y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**settings).fit(np.ones((9, 4)), np.ones((9, 2)))
    with pytest.raises(ValueError, match="parameters have changed"):
        model.partial_fit(X, Y)
    assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LSSVR().fit(X, Y).partial_fit(X, X), r"targets have shape \(60, 2\)"),
        (lambda: LSSVR().fit(X, Y).remove(X[:1], Y[1:2]), "does not hold"),
        (lambda: LSSVR().fit(X, Y).remove_at([60]), "holds 60 samples"),
        (lambda: LSSVR().fit(X, Y).remove_at([0.5]), "Give integers"),
        (lambda: LSSVR().fit(X[:1], Y[:1]).predict(X, return_std=True), "at least 2 samples"),
        (lambda: LSSVR(budget=9).fit(X, Y).remove_at([0]), r"Call remove\(X, y\)"),
        (lambda: LSSVR(budget=9).fit(X, Y).leave_one_out(), r"Call leave_one_out\(X, y\)"),
        (lambda: LSSVC().partial_fit(X[:1], [1]), "classes="),
        (lambda: LSSVC().fit(X[:2], [0, 1]).partial_fit(X[:1], [2]), "label 2 is not among"),
        (lambda: LSSVC().fit(X[:2], [0, 1]).partial_fit(X[:1], np.array(["a"])), "label a is not among"),
        (lambda: LSSVC().fit(X[:2], [0, 1]).partial_fit(X[:1], [1], classes=[1, 2]), "Call fit"),
    ],
)
def test_invalid_calls_raise_descriptive_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unfitted_model_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        LSSVR().remove(X, Y)
