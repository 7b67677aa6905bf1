"""A target's fit does not depend on the units of the targets beside it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distlearn as dl
from tests.linear_support import (
    compute_pointwise_loss,
    compute_suboptimality,
    make_regressor,
    shrink_driver_sample,
)


def make_targets(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    signals = np.c_[np.sin(2 * X[:, 0]) + X[:, 1], X[:, 2] / 3]
    return X, np.exp((signals + [0.1, 1] * rng.normal(size=signals.shape)) / 3)


@pytest.mark.parametrize("row_count", [300, 1200])
@pytest.mark.parametrize(
    ("loss", "l1_ratio"),
    [("squared", 0), ("huber", 0), ("huber", 1), ("quantile", 0), ("poisson", 0), ("tweedie", 0)],
)
def test_automatic_alpha_is_equivariant_to_units_of_each_target(loss, l1_ratio, row_count):
    X, Y = make_targets(row_count)
    model, scales = make_regressor(16, loss=loss, l1_ratio=l1_ratio, alpha="auto"), [1e-3, 1e5]
    expected = model.fit(X, Y).predict(X)
    assert_allclose(model.fit(X, scales * Y).predict(X) / scales, expected, atol=0.03)


@pytest.mark.parametrize(
    "parameters",
    [
        {"loss": "squared", "solver": "lbfgs"},
        {"loss": "squared", "solver": "sgd", "l1_ratio": 0.5},
        {"loss": "huber", "solver": "wgd"},
        {"loss": "quantile"},
        {"loss": "poisson"},
    ],
    ids=str,
)
def test_small_target_reaches_its_own_minimum(parameters, monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, Y = make_targets(3000)
    model = make_regressor(16, **parameters).fit(X, Y * [1, 1e4])
    assert model.converged_
    model.coef_, model.intercept_ = model.coef_[0], model.intercept_[0]
    if model.loss == "huber":
        assert 1e4 < model.epsilon_[1] / model.epsilon_[0] < 1e5
        model.epsilon_ = model.epsilon_[0]
    assert compute_suboptimality(model, X, Y[:, 0]) < (1e-2 if model.loss == "quantile" else 2e-3)


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile", "poisson"])
def test_constant_target_does_not_disturb_another(loss):
    X, Y = make_targets(1000)
    model = make_regressor(16, loss=loss, alpha="auto", solver="lbfgs")
    expected = model.fit(X, Y[:, 0]).score(X, Y[:, 0])
    predictions = model.fit(X, np.c_[Y[:, 0], np.full(len(X), 0.7)]).predict(X)
    assert 1 - np.mean((predictions[:, 0] - Y[:, 0]) ** 2) / Y[:, 0].var() > expected - 0.01
    assert_allclose(predictions[:, 1], 0.7, atol=0.01)


def test_summary_holds_unweighted_loss():
    X, Y = make_targets(500)
    model = make_regressor(16, solver=dl.LBFGS()).fit(X, Y * [1, 1e3])
    losses, _ = compute_pointwise_loss(model, model.predict(X), Y * [1, 1e3])
    assert model._model.summary.loss == pytest.approx(losses.mean(axis=0).sum(), rel=1e-6)
