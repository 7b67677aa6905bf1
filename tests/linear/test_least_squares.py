"""Exact least squares, against scikit-learn's Ridge."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

import distlearn as dl
from distlearn.data.block import Block
from distlearn.engine.engine import Engine
from distlearn.features.wrappers import TransformerOperator
from distlearn.linear.least_squares import NormalEquations
from distlearn.linear.problem import LinearProblem, Penalty
from distlearn.losses import SquaredLoss
from tests.linear_support import (
    assert_at_minimum,
    make_regressor,
)
from tests.support import make_nonlinear_regression


@pytest.mark.parametrize("row_count", [40, 400])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-8)])
def test_small_problem_is_solved_without_reduction(
    row_count, fit_intercept, dtype, tolerance, monkeypatch
):
    monkeypatch.delattr(Engine, "reduce")
    X, y = make_nonlinear_regression(row_count)
    Y, sample_weight = (
        np.column_stack([y + 3, -2 * y]),
        np.random.default_rng(0).uniform(1, 9, row_count),
    )
    model = make_regressor(transformer=dl.RandomFourier(100), alpha=1e-3, dtype=dtype)
    model.set_params(fit_intercept=fit_intercept).fit(X, Y, sample_weight)
    features = model.transformer_.transform(X)
    ridge = Ridge(1e-3 * sample_weight.sum(), fit_intercept=fit_intercept).fit(
        features, Y, sample_weight
    )
    assert_allclose(model.predict(X), ridge.predict(features), atol=tolerance * np.ptp(Y))
    squares = np.sum((ridge.predict(features) - Y) ** 2, axis=1)
    cost = np.average(squares, weights=sample_weight) / 2 + 1e-3 * np.sum(ridge.coef_**2) / 2
    assert model.history_[-1]["fun"] == pytest.approx(cost, rel=10 * tolerance)


@pytest.mark.parametrize("solver", ["auto", "direct"])
@pytest.mark.parametrize("alpha", [1e-4, 1e-7])
def test_distant_warm_start_loses_no_precision(solver, alpha):
    X, y = make_nonlinear_regression(600)
    model = make_regressor(64, warm_start=True, solver=solver, alpha=alpha).fit(X, 1e5 * y + 1e7)
    assert_at_minimum(model.fit(X, y), X, y)


def test_extreme_row_triggers_another_pass():
    X, y = make_nonlinear_regression(2000, column_count=20)
    X[1] = 1e8
    model = make_regressor(transformer="passthrough", alpha=0.01).fit(X, y)
    assert model.n_passes_ > 1
    assert_at_minimum(model, X, y)


def assert_matches_svd(model, X, y):
    ridge = Ridge(model.alpha_ * len(y), fit_intercept=model.fit_intercept, solver="svd").fit(X, y)
    costs = [
        np.mean((fitted.predict(X) - y) ** 2) + model.alpha_ * np.sum(fitted.coef_**2)
        for fitted in (model, ridge)
    ]
    assert model.converged_
    assert costs[0] == pytest.approx(costs[1], rel=1e-4)
    assert 2 * model.history_[-1]["fun"] == pytest.approx(costs[1], rel=1e-3)


def make_collinear_timestamps(span):
    rng = np.random.default_rng(0)
    start, duration = 1.7e9 + span * rng.random(1000), 60 * rng.random(1000)
    return np.c_[start, start + duration], duration / 60 + 0.03 * rng.normal(size=1000)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("span", [3e7, 2e8])
def test_direct_resolves_nearly_collinear_columns(span, fit_intercept):
    X, y = make_collinear_timestamps(span)
    model = make_regressor(transformer="passthrough", alpha=1e-6, solver="direct")
    assert_matches_svd(model.set_params(fit_intercept=fit_intercept).fit(X, y), X, y)


def test_direct_warns_when_rounding_hides_collinearity():
    model = make_regressor(transformer="passthrough", alpha=1e-6, solver="direct")
    with pytest.warns(ConvergenceWarning):
        assert not model.fit(*make_collinear_timestamps(3e10)).converged_


def test_direct_splits_coefficient_between_duplicate_columns():
    X, y = make_nonlinear_regression(500)
    model = make_regressor(transformer="passthrough", alpha=0, solver="direct").fit(np.c_[X, X], y)
    assert model.converged_
    assert model.n_passes_ == 1
    assert_allclose(*np.split(model.coef_, 2), atol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "direct"])
@pytest.mark.parametrize(("shape", "offset"), [((1000, 20), 1.7e9), ((60, 100), 1e6)])
def test_large_means_without_intercept_match_svd(shape, offset, solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = X[:, 0] + X[:, 2] + 0.1 * rng.normal(size=len(X))
    X[:, :2] += offset
    model = make_regressor(
        transformer="passthrough", alpha=0.01, fit_intercept=False, solver=solver
    )
    assert_matches_svd(model.fit(X, y), X, y)


def test_constant_column_replaces_intercept():
    X, y = make_nonlinear_regression(500)
    X = np.c_[np.ones(500), 2020 + X]
    model = make_regressor(
        transformer="passthrough", alpha=1e-10, fit_intercept=False, solver="direct"
    )
    assert_matches_svd(model.fit(X, y), X, y)


def test_weak_ridge_converges_with_fewer_rows_than_features():
    X = np.random.default_rng(0).normal(size=(300, 4))
    model = make_regressor(transformer=None, alpha=1e-7).fit(X, np.sin(X[:, 0]))
    assert model.n_passes_ <= 3
    assert_at_minimum(model, X, np.sin(X[:, 0]))


@given(
    row_count=st.integers(1, 40),
    output_count=st.integers(1, 3),
    offset=st.sampled_from([0, 1e6]),
    seed=st.integers(0, 999),
)
def test_normal_equations_give_loss_of_any_parameters(row_count, output_count, offset, seed):
    rng = np.random.default_rng(seed)
    X, Y = offset + rng.normal(size=(row_count, 5)), rng.normal(size=(row_count, output_count))
    rows = Block(X, Y, rng.uniform(0.1, 3, row_count))
    origin, parameters = rng.normal(size=(2, output_count, 6))
    for model in (origin, parameters):
        model[:, -1] -= offset * model[:, :-1].sum(axis=1)  # keeps the residuals near 1
    operator = TransformerOperator.from_example(None, X)
    problem = LinearProblem(operator, SquaredLoss(), Penalty(), output_count)
    equations = NormalEquations.from_rows(problem, rows, operator.plan_moments(rows, 0.0), origin)
    residuals = X @ parameters[:, :-1].T + parameters[:, -1] - Y
    expected = np.average(residuals**2 / 2, axis=0, weights=rows.sample_weight)
    assert_allclose(equations.compute_losses(parameters), expected, atol=1e-12 + 1e-13 * offset)
