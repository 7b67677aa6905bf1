"""RandomFeatureRegressor on typical and degenerate data."""

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import Lasso, LinearRegression, QuantileRegressor, RidgeCV
from sklearn.metrics import r2_score

from distlearn import RandomFeatureRegressor, RandomFourier
from distlearn.engine.engine import Engine
from tests.linear_support import (
    ReferenceProblem,
    assert_at_minimum,
    compute_features,
    make_regressor,
    shrink_driver_sample,
)
from tests.support import make_nonlinear_regression

parametrize_losses = pytest.mark.parametrize("loss", ["squared", "huber", "quantile", "poisson"])
parametrize_alphas = pytest.mark.parametrize("alpha", [1e-4, "auto"])


@pytest.fixture(params=["complete", "sampled"])
def driver_sample(request, monkeypatch):
    if request.param == "sampled":
        shrink_driver_sample(monkeypatch)


def make_positive_regression(row_count):
    X, y = make_nonlinear_regression(row_count, noise=0.3)
    return X, np.exp(y.clip(max=3) / 2)


def test_auto_alpha_matches_ridge_cv_score():
    (X, y), test_data = make_nonlinear_regression(1000), make_nonlinear_regression(2000, seed=1)
    model = RandomFeatureRegressor(RandomFourier(128), random_state=0).fit(X, y)
    baseline = RidgeCV(np.logspace(-6, 1, 15)).fit(compute_features(model, X), y)
    assert (
        model.score(*test_data)
        > baseline.score(compute_features(model, test_data[0]), test_data[1]) - 0.02
    )


@pytest.mark.parametrize("kind", ["dask", "zarr"])
def test_lazy_input_gives_same_model_and_lazy_predictions(kind):
    X, y = make_nonlinear_regression(500)
    make_lazy_array = da.from_array if kind == "dask" else zarr.array
    lazy_X, lazy_y = make_lazy_array(X, chunks=(70, 3)), make_lazy_array(y, chunks=(110,))
    model, expected = make_regressor().fit(lazy_X, lazy_y), make_regressor().fit(X, y).predict(X)
    predictions = model.predict(lazy_X)
    assert isinstance(predictions, da.Array)
    assert predictions.dtype == np.float64
    assert_allclose(predictions.compute(), expected, atol=1e-4)
    assert model.score(lazy_X, lazy_y) == pytest.approx(r2_score(y, expected), abs=1e-5)


def test_score_applies_sample_weight_and_averages_targets():
    X, y = make_nonlinear_regression(5000)
    Y, sample_weight = np.column_stack([y + 1e8, X[:, 0]]), np.exp(X[:, 1])
    model = make_regressor().fit(X, Y)
    expected = r2_score(Y, model.predict(X), sample_weight=sample_weight)
    assert model.score(X, Y, sample_weight) == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["squared", "quantile", "poisson"])
def test_multi_output_fit_matches_separate_fits(loss):
    X, y = make_positive_regression(500)
    Y = np.column_stack([y, 1000 * np.exp(X[:, 0] / 2)])
    multi_output_model = make_regressor(loss=loss).fit(X, Y)
    assert (multi_output_model.coef_.shape, multi_output_model.intercept_.shape) == ((2, 32), (2,))
    for target, predictions in zip(Y.T, multi_output_model.predict(X).T, strict=True):
        assert r2_score(make_regressor(loss=loss).fit(X, target).predict(X), predictions) > 0.995


@parametrize_losses
@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_fit_accepts_sample_weight_outside_float32_range(loss, scale, driver_sample):
    X, y = make_positive_regression(2000)
    sample_weight = scale * np.random.default_rng(0).random(len(y))
    assert_at_minimum(make_regressor(16, loss=loss).fit(X, y, sample_weight), X, y, sample_weight)


@given(st.lists(st.integers(0, 3), min_size=20, max_size=20).filter(any))
def test_integer_sample_weight_equals_repeated_rows(counts):
    X, y = make_nonlinear_regression(20)
    weighted = make_regressor(transformer="passthrough").fit(X, y, counts)
    repeated = make_regressor(transformer="passthrough").fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-5)


def test_fit_reaches_minimum_with_few_nonzero_sample_weights(monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_nonlinear_regression(50_000)
    sample_weight = 1.0 * (np.abs(np.arange(len(y)) - 777) < 10)
    model = make_regressor(transformer="passthrough").fit(X, y, sample_weight)
    assert_at_minimum(model, X, y, sample_weight)


@parametrize_losses
def test_fit_without_intercept_reaches_minimum(loss, driver_sample):
    X, y = make_positive_regression(2000)
    model = make_regressor(16, loss=loss, fit_intercept=False).fit(X, y + 3)
    assert model.intercept_ == 0
    assert_at_minimum(model, X, y + 3)


@pytest.mark.parametrize("solver", ["auto", "sgd", "wgd", "lbfgs", "direct"])
def test_unpenalized_fit_handles_constant_and_collinear_columns(solver, driver_sample):
    X, y = make_nonlinear_regression(2000)
    X = np.column_stack([X, X[:, 0], np.full(len(X), 0.1), np.zeros(len(X)), X[:, 1] - X[:, 2]])
    model = make_regressor(transformer="passthrough", alpha=0, solver=solver).fit(X, y)
    assert model.score(X, y) == pytest.approx(LinearRegression().fit(X, y).score(X, y), abs=1e-3)
    assert np.abs(model.coef_).max() < 10


def test_unpenalized_fit_interpolates_fewer_rows_than_features():
    X, y = make_nonlinear_regression(20)
    assert_allclose(make_regressor(64, alpha=0).fit(X, y).predict(X), y, atol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "sgd", "direct"])
def test_lasso_matches_sklearn_support_and_coefficients(solver, driver_sample):
    X, _ = make_nonlinear_regression(3000, column_count=20)
    y = X[:, :3] @ [1, -2, 3] + np.random.default_rng(1).normal(size=len(X))
    model = make_regressor(transformer="passthrough", alpha=0.1, l1_ratio=1, solver=solver)
    model.fit(X, y)
    assert_array_equal(np.flatnonzero(model.coef_), [0, 1, 2])
    assert_allclose(model.coef_, Lasso(0.1).fit(X, y).coef_, atol=0.03)


def test_partial_fit_continues_from_lasso(driver_sample):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 50))
    y = X @ rng.normal(0, 0.1, 50) + rng.normal(size=400)
    model = make_regressor(transformer="passthrough", alpha=0.05, l1_ratio=1).fit(X[:200], y[:200])
    model.partial_fit(X[200:], y[200:])
    assert_allclose(model.coef_, Lasso(0.05, tol=1e-10).fit(X, y).coef_, atol=1e-4)


def test_partial_fit_can_enable_intercept(driver_sample):
    X, _ = make_nonlinear_regression(2000)
    y = X[:, 0] + 5
    model = make_regressor(transformer="passthrough", fit_intercept=False, solver="direct")
    model.fit(X, y).set_params(fit_intercept=True).partial_fit(X, y)
    assert model.intercept_ == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize(
    ("method", "parameters", "pass_count"),
    [
        ("fit", {}, 1),
        ("fit", {"l1_ratio": 1}, 2),
        ("fit", {"fit_intercept": False}, 1),
        ("partial_fit", {}, 2),
    ],
)
def test_pass_count_includes_loss_summary_pass(method, parameters, pass_count, monkeypatch):
    shrink_driver_sample(monkeypatch)
    calls, reduce = [], Engine.reduce
    monkeypatch.setattr(Engine, "reduce", lambda *a, **k: calls.append(1) or reduce(*a, **k))
    model = getattr(make_regressor(solver="direct", **parameters), method)(
        *make_nonlinear_regression(2000)
    )
    assert model.n_passes_ == len(calls) == pass_count


@parametrize_losses
def test_strong_l1_penalty_zeroes_all_coefficients(loss, driver_sample):
    model = make_regressor(loss=loss, alpha=10, l1_ratio=1).fit(*make_positive_regression(2000))
    assert not model.coef_.any()


@pytest.mark.parametrize("quantile", [0.01, 0.5, 0.9])
def test_quantile_regression_matches_sklearn(quantile):
    X, y = make_nonlinear_regression(1000)
    parameters = {"quantile": quantile, "alpha": 1e-3}
    model = make_regressor(transformer="passthrough", loss="quantile", l1_ratio=1, **parameters)
    model.fit(X, y)
    problem, baseline = ReferenceProblem(model, X, y), QuantileRegressor(**parameters).fit(X, y)
    assert problem.compute_cost(model) == pytest.approx(problem.compute_cost(baseline), rel=0.01)
    assert np.mean(y < model.predict(X)) == pytest.approx(quantile, abs=0.01)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
@parametrize_alphas
def test_robust_losses_ignore_gross_outliers(loss, alpha, driver_sample):
    X, y = make_nonlinear_regression(3000)
    contaminated_y = np.where(np.arange(len(y)) % 100 == 0, 1e6, y)
    clean_score, robust_score = (
        make_regressor(loss=loss, alpha=alpha).fit(X, t).score(X, y) for t in (y, contaminated_y)
    )
    assert robust_score > clean_score - 0.02


def test_poisson_regression_predicts_means():
    X, _ = make_nonlinear_regression(2000)
    y = np.random.default_rng(1).poisson(1000 * np.exp(X[:, 0]))
    model = make_regressor(loss="poisson").fit(X, y)
    assert_allclose(
        model.predict(X), np.exp(compute_features(model, X) @ model.coef_ + model.intercept_), 1e-4
    )
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=1e-3)


@parametrize_losses
@parametrize_alphas
@pytest.mark.parametrize("value", [0.0, 0.1, 1e9])
def test_fit_recovers_constant_target(loss, alpha, value):
    X, _ = make_nonlinear_regression(100)
    model = make_regressor(loss=loss, alpha=alpha).fit(X, np.full(len(X), value))
    assert_allclose(model.predict(X), value, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
@pytest.mark.parametrize("alpha", [0, "auto"])
def test_fit_recovers_noiseless_coefficients(loss, alpha, driver_sample):
    X, _ = make_nonlinear_regression(2000)
    model = make_regressor(transformer="passthrough", loss=loss, alpha=alpha)
    assert_allclose(model.fit(X, X @ [1, 2, 3, 4] + 5).coef_, [1, 2, 3, 4], rtol=1e-3)


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_score_is_invariant_to_target_scale(loss, scale, driver_sample):
    X, y = make_nonlinear_regression(1500)
    model = make_regressor(16, loss=loss, alpha="auto")
    expected = model.fit(X, y).score(X, y)
    assert model.fit(X, scale * y).score(X, scale * y) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
@pytest.mark.parametrize("scale", [1e-50, 1e50])
def test_targets_outside_float32_range_require_float64(loss, scale):
    X, y = make_nonlinear_regression(300)
    with pytest.raises(ValueError, match=r"for float32. Rescale y"):
        make_regressor(loss=loss).fit(X, scale * y)
    model = make_regressor(loss=loss, dtype="float64", alpha="auto").fit(X, scale * y)
    assert model.score(X, scale * y) > 0.4


@pytest.mark.parametrize(
    ("solver", "alpha"), [("auto", 0), ("sgd", 0), ("lbfgs", 0), ("direct", 0), ("auto", "auto")]
)
@pytest.mark.parametrize("unit", [1, 1e9])
def test_passthrough_fit_handles_timestamp_column(solver, unit, driver_sample, alpha):
    rng = np.random.default_rng(0)
    seconds, covariate = np.arange(3000) * 60.0, rng.normal(size=3000)
    X = np.column_stack([(1.7e9 + seconds) * unit, covariate])
    y = seconds / 5e4 + covariate + 0.1 * rng.normal(size=3000)
    model = make_regressor(transformer="passthrough", alpha=alpha, solver=solver).fit(X, y)
    assert model.score(X, y) > 0.99


def test_feature_map_is_invariant_to_column_scale_and_offset():
    X, y = make_nonlinear_regression(500)
    transformed_X = X * [1e-12, 1, 1e3, 1e12] + [0, 1e9, 1.7e9, 0]
    expected = make_regressor().fit(X, y).predict(X)
    assert_allclose(
        make_regressor().fit(transformed_X, y).predict(transformed_X), expected, atol=1e-3
    )


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(1e-4, 0), (3e-4, 1), ("auto", 0)])
def test_wide_sparse_input_is_not_densified(alpha, l1_ratio):
    """A dense X would take 16 GB, and its Gram matrix 80 GB."""
    rng = np.random.default_rng(0)
    row_count, column_count = 20_000, 100_000
    indices = np.arange(row_count).repeat(8), rng.zipf(1.3, 8 * row_count) % column_count
    X = sparse.csr_array((np.ones(8 * row_count), indices), (row_count, column_count))
    y = X @ rng.normal(size=column_count) + 0.3 * rng.normal(size=row_count)
    model = make_regressor(transformer="passthrough", alpha=alpha, l1_ratio=l1_ratio).fit(X, y)
    assert model.converged_
    assert model.score(X, y) > 0.8


def test_underdetermined_fit_handles_large_magnitude_column():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 150))
    X[:, -1] = rng.uniform(1.7e18, 1.73e18, 100)
    model = make_regressor(transformer="passthrough", alpha=1e-3).fit(X, X[:, 0])
    assert model.score(X, X[:, 0]) > 0.99


@pytest.mark.parametrize("row_count", [1, 9])
def test_unpenalized_quantile_fit_accepts_constant_column(row_count):
    X = np.c_[np.ones(row_count), np.arange(row_count)]
    model = RandomFeatureRegressor("passthrough", loss="quantile", alpha=0)
    assert_allclose(model.fit(X, 3 + X[:, 1]).predict(X), 3 + X[:, 1], atol=0.05)
