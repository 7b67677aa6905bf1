"""Deviance losses, lists of quantiles and multilabel classification."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import accuracy_score, mean_pinball_loss, r2_score

import distlearn as dl
from distlearn.losses import REGRESSION_LOSSES
from tests.linear_support import (
    assert_at_minimum,
    make_classifier,
    make_regressor,
    shrink_driver_sample,
)

QUANTILES = [0.1, 0.45, 0.5, 0.9]


@pytest.fixture(scope="module")
def X():
    return np.random.default_rng(0).normal(size=(1500, 3))


def draw_amounts(X, has_zeros):
    rng = np.random.default_rng(1)
    amounts = rng.gamma(2, 300 * np.exp(np.sin(X[:, 0]) + X[:, 1] / 2))
    return amounts * rng.poisson(0.5, len(X)) if has_zeros else amounts


def draw_heteroscedastic_targets(X):
    return np.sin(X[:, 0]) + np.exp(X[:, 1] / 2) * np.random.default_rng(1).normal(size=len(X))


def draw_indicators(X, label_count=3):
    noise = np.random.default_rng(1).logistic(size=X.shape)
    return (3 * X + noise > [0, 2, -4]).astype(int)[:, :label_count]


@pytest.mark.parametrize(
    "parameters",
    [
        {"loss": "gamma"},
        {"loss": "gamma", "l1_ratio": 1, "alpha": 1e-3},
        {"loss": "tweedie"},
        {"loss": "tweedie", "power": 1.05, "solver": "sgd"},
        {"loss": "tweedie", "power": 1.9, "solver": "wgd"},
    ],
    ids=str,
)
def test_deviance_loss_reaches_scikit_learn_optimum(X, parameters, monkeypatch):
    shrink_driver_sample(monkeypatch)
    y = draw_amounts(X, has_zeros=parameters["loss"] == "tweedie")
    sample_weight = np.random.default_rng(2).uniform(0.2, 2, len(X))
    assert_at_minimum(make_regressor(**parameters).fit(X, y, sample_weight), X, y, sample_weight)


@pytest.mark.parametrize(("power", "loss"), [(1, "poisson"), (2, "gamma")])
def test_tweedie_loss_equals_its_limits(X, power, loss):
    y = draw_amounts(X, has_zeros=False)
    actual = make_regressor(loss="tweedie", power=power).fit(X, y)
    assert_array_equal(actual.coef_, make_regressor(loss=loss).fit(X, y).coef_)


@pytest.mark.parametrize("loss", ["gamma", "tweedie"])
@pytest.mark.parametrize("row_count", [300, 1500])
def test_deviance_loss_is_scale_equivariant(X, loss, row_count):
    X, y = X[:row_count], draw_amounts(X[:row_count], has_zeros=loss == "tweedie")
    model = make_regressor(loss=loss, alpha="auto")
    expected = model.fit(X, y).predict(X)
    assert_allclose(1e12 * model.fit(X, 1e-12 * y).predict(X), expected, rtol=0.02)


@pytest.mark.parametrize(
    ("parameters", "value", "message"),
    [
        ({"loss": "gamma"}, 0, "Gamma loss, y must be positive, but it is 0 in row 7"),
        ({"loss": "tweedie"}, -1, "Tweedie loss, y must not be negative, but it is in row 7"),
        ({"power": 2.5}, 1, r"power must be a number in \[1, 2\]"),
        ({"quantile": []}, 1, "increasing list"),
        ({"quantile": [0.9, 0.1]}, 1, "increasing list"),
        ({"quantile": [0.1, 1]}, 1, r"quantile must be a number in \(0, 1\); got 1"),
        ({"quantile": [[0.1, 0.2]]}, 1, "quantile must be a number"),
    ],
)
def test_regressor_rejects_invalid_targets_and_parameters(X, parameters, value, message):
    with pytest.raises(ValueError, match=message):
        make_regressor(**parameters).fit(X, np.where(np.arange(len(X)) == 7, value, 1.0))


@pytest.mark.parametrize("is_sampled", [False, True])
def test_quantile_list_matches_separate_fits_and_never_crosses(X, is_sampled, monkeypatch):
    if is_sampled:
        shrink_driver_sample(monkeypatch)
    y = draw_heteroscedastic_targets(X)
    model = make_regressor(16, loss="quantile", quantile=QUANTILES).fit(X, y)
    predictions = model.predict(X)
    assert model.converged_
    for level, column in zip(QUANTILES, predictions.T, strict=True):
        separate = clone(model).set_params(quantile=level).fit(X, y).predict(X)
        actual, expected = (mean_pinball_loss(y, each, alpha=level) for each in (column, separate))
        assert actual == pytest.approx(expected, rel=5e-3)
    assert model.score(X, y) == pytest.approx(r2_score(y, predictions[:, 2]))
    raw = model.transformer_.transform(5 * X) @ model.coef_.T + model.intercept_
    assert np.diff(raw).min() < 0 <= np.diff(model.predict(da.from_array(5 * X)).compute()).min()


@pytest.mark.parametrize("row_count", [300, 1500])
def test_quantile_list_is_calibrated_with_automatic_alpha(X, row_count):
    X = X[:row_count]
    y = draw_heteroscedastic_targets(X)
    model = make_regressor(16, loss="quantile", quantile=np.array(QUANTILES), alpha="auto")
    model.fit(X, y).partial_fit(X[:200], y[:200])
    assert_allclose(np.mean(y[:, None] < model.predict(X), axis=0), QUANTILES, atol=0.03)


def test_quantile_list_rejects_several_targets(X):
    with pytest.raises(ValueError, match="list of quantiles needs one target, but y has 3"):
        make_regressor(loss="quantile", quantile=[0.1, 0.5, 0.9]).fit(X, X)


@pytest.mark.parametrize("loss", ["logistic", "squared_hinge", "squared"])
@pytest.mark.parametrize("label_count", [2, 3])
def test_multilabel_fit_matches_separate_binary_fits(X, loss, label_count):
    Y, model = draw_indicators(X, label_count), make_classifier(16, loss=loss, alpha=1e-3)
    expected = np.column_stack([model.fit(X, y).decision_function(X) for y in Y.T])
    assert_allclose(model.fit(X, Y).decision_function(X), expected, atol=0.1)
    assert_array_equal(model.classes_, np.arange(label_count))
    assert model.score(X, Y, X[:, 0] ** 2) == pytest.approx(
        accuracy_score(Y, model.predict(X), sample_weight=X[:, 0] ** 2)
    )


@pytest.mark.parametrize(
    "model",
    [
        dl.RandomFeatureClassifier("passthrough"),
        dl.SGDClassifier("passthrough", loss="logistic", batch_size=1, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_multilabel_classifier_predicts_lazy_indicators_and_probabilities(X, model):
    lazy_X, Y = da.from_array(X, (400, -1)), np.c_[draw_indicators(X), np.zeros(len(X))]
    model.fit(lazy_X, da.from_array(Y.astype(bool), (500, 1)))
    probabilities = model.predict_proba(lazy_X).compute()
    assert_array_equal(model.predict(lazy_X).compute(), probabilities > 0.5)
    assert_allclose(model.predict_log_proba(X), np.log(probabilities))
    assert_allclose(probabilities.mean(axis=0), Y.mean(axis=0), atol=0.03)
    assert np.mean(model.predict(X) == Y) > 0.88


def test_multilabel_classifier_rejects_other_forms_of_y(X):
    Y = draw_indicators(X, 2)
    with pytest.raises(ValueError, match="indicator matrix, but it is not 0 or 1 in row 0"):
        make_classifier().fit(X, Y + 2)
    with pytest.raises(ValueError, match="class_weight needs one label per row"):
        make_classifier(class_weight="balanced").fit(X, Y)
    with pytest.raises(ValueError, match="fitted on one label per row"):
        make_classifier().fit(X, Y[:, 0]).partial_fit(X, Y)
    model = make_classifier().partial_fit(X, Y).partial_fit(X, Y)
    with pytest.raises(ValueError, match="y has 3 label columns"):
        model.partial_fit(X, draw_indicators(X))
    with pytest.raises(ValueError, match="y has 1 labels, but the model has 2"):
        model.score(X, Y[:, 0])


@pytest.mark.parametrize(
    ("model", "draw_targets"),
    [
        (make_regressor(16, loss="tweedie", power=1.2), lambda X: draw_amounts(X, False) / 300),
        (make_regressor(16, loss="quantile", quantile=QUANTILES), draw_heteroscedastic_targets),
        (make_classifier(16), lambda X: draw_indicators(X, 2)),
    ],
    ids=["tweedie", "quantiles", "multilabel"],
)
def test_targets_work_in_searches_and_model_files(X, model, draw_targets, tmp_path):
    X, y = X[:600], draw_targets(X[:600])
    search = dl.StreamingSearch(model, {"alpha": [1e4, 1e-3]}, cv=2, random_state=0).fit(X, y)
    assert search.best_params_ == {"alpha": 1e-3}
    assert search.best_score_ == pytest.approx(search.score(X, y), abs=0.15)
    dl.save(search, tmp_path / "model.distlearn")
    for copy in dl.load(tmp_path / "model.distlearn"), pickle.loads(pickle.dumps(search)):
        assert_array_equal(copy.predict(X), search.predict(X))


@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
@pytest.mark.parametrize("transformer", ["passthrough", dl.RandomFourier(16)], ids=str)
def test_fill_value_gives_finite_prediction(X, loss, transformer):
    model = make_regressor(transformer=transformer, loss=loss)
    model.fit(X[:100], draw_amounts(X[:100], has_zeros=False))
    rows = np.r_[np.eye(3), -np.eye(3), np.ones((1, 3))] * 9.97e36
    for predictions in model.predict(rows), model.predict(rows.astype(np.float32), offset=9.97e36):
        assert np.isfinite(predictions).all()
        assert not model._model.loss.has_log_link or predictions.min() > 0
