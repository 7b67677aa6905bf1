"""Selection of the regularization strength, with alpha="auto"."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance, mean_squared_error

import distlearn as dl
from distlearn.linear.alpha_grid import select_grid_alpha
from tests.support import make_nonlinear_classification, make_nonlinear_regression

# One size for leave-one-out errors, and one for held-out rows.
each_selection_method = pytest.mark.parametrize("row_count", [400, 3000])


def make_regressor(transformer=None, **options):
    return dl.RandomFeatureRegressor(transformer or dl.RandomFourier(96), random_state=0, **options)


def get_max_regret(row_count):
    """Validation on a few hundred rows is itself noisy."""
    return 1.2 if row_count < 1000 else 1.1


def compute_regret(model, X, y, row_count, metric, sample_weight=None, method="predict"):
    """Return the selected alpha's test error over the minimum for 0.01 to 100 times that alpha."""

    def compute_test_error(model):
        model.fit(X[:row_count], y[:row_count], sample_weight)
        return metric(y[row_count:], getattr(model, method)(X[row_count:]))

    selected_error = compute_test_error(model)
    others = [clone(model).set_params(alpha=model.alpha_ * k) for k in (0.01, 0.1, 10, 100)]
    return selected_error / min(map(compute_test_error, others))


@each_selection_method
@pytest.mark.parametrize(
    ("options", "metric"),
    [
        ({}, mean_squared_error),
        ({"l1_ratio": 0.5}, mean_squared_error),
        ({"fit_intercept": False}, mean_squared_error),
        ({"loss": "huber"}, mean_squared_error),
        ({"loss": "quantile", "quantile": 0.8}, lambda *y: mean_pinball_loss(*y, alpha=0.8)),
        ({"loss": "poisson"}, mean_poisson_deviance),
    ],
)
def test_regression_alpha_is_near_optimal(row_count, options, metric):
    X, y = make_nonlinear_regression(row_count + 2000, noise=0.7)
    y = 10 * np.exp(y / 4)
    assert compute_regret(make_regressor(**options), X, y, row_count, metric) < get_max_regret(
        row_count
    )


@each_selection_method
@pytest.mark.parametrize("class_count", [2, 4])
def test_logistic_alpha_is_near_optimal(row_count, class_count):
    model = dl.RandomFeatureClassifier(dl.RandomFourier(96), random_state=0)
    X, y = make_nonlinear_classification(row_count + 2000, class_count, noise=0.4)
    assert compute_regret(model, X, y, row_count, log_loss, method="predict_proba") < 1.1


@each_selection_method
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge", "squared"])
def test_margin_loss_alpha_is_near_optimal(row_count, loss):
    model = dl.RandomFeatureClassifier(dl.RandomFourier(96), loss=loss, random_state=0)
    X, y = make_nonlinear_classification(row_count + 2000, 2, noise=0.4)
    assert compute_regret(model, X, y, row_count, lambda y, labels: np.mean(y != labels)) < 1.15


@each_selection_method
def test_alpha_is_near_optimal_with_uneven_weights(row_count):
    sample_weight = np.random.default_rng(0).lognormal(0, 1.5, row_count)
    X, y = make_nonlinear_regression(row_count + 2000, noise=0.7)
    ratio = compute_regret(make_regressor(), X, y, row_count, mean_squared_error, sample_weight)
    assert ratio < get_max_regret(row_count)


@each_selection_method
def test_alpha_is_near_optimal_on_wide_sparse_rows(row_count):
    rng = np.random.default_rng(0)
    X = sparse.random_array((row_count + 1000, 5000), density=0.004, rng=rng, format="csr")
    y = X @ rng.normal(size=5000) + rng.normal(size=X.shape[0])
    assert compute_regret(make_regressor("passthrough"), X, y, row_count, mean_squared_error) < 1.05


@pytest.mark.parametrize("model_class", [dl.RandomFeatureRegressor, dl.RandomFeatureClassifier])
@pytest.mark.parametrize("origin", [2020, 1e6])
def test_sparse_and_dense_alphas_agree_with_large_mean(model_class, origin):
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((150, 200)) < np.repeat([0.5, 0.01], [5, 195]))
    X[:, -1] = origin + rng.integers(5, size=150)
    y = X[:, :5].sum(axis=1) + 0.1 * rng.normal(size=150)
    y = y > 2.5 if model_class is dl.RandomFeatureClassifier else y
    model = model_class("passthrough", random_state=0)
    expected = model.fit(X, y).alpha_
    assert model.fit(sparse.csr_array(X), y).alpha_ == pytest.approx(expected, rel=1e-3)


@each_selection_method
def test_large_scale_column_does_not_suppress_others(row_count):
    X = np.random.default_rng(0).normal(size=(row_count, 3))
    model = make_regressor("passthrough").fit(X * [1e8, 1, 1], X[:, 1])
    assert model.coef_[1] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("row_count", "column_count", "l1_ratio", "unit"),
    [
        *itertools.product([40, 900], [1, 4], [0, 1], [1, 1e9]),
        (100, 150, 0, 1),
    ],
)
def test_timestamp_column_does_not_suppress_others(row_count, column_count, l1_ratio, unit):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, column_count))
    y = X[:, 0] + 0.05 * X[:, 0].std() * rng.normal(size=row_count)
    X = np.column_stack([unit * rng.uniform(1.7e9, 1.73e9, row_count), X])
    assert make_regressor("passthrough", l1_ratio=l1_ratio).fit(X, y).score(X, y) > 0.98


@each_selection_method
def test_lasso_selects_informative_columns(row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 100))
    y = X[:, :3].sum(axis=1) + rng.normal(size=row_count)
    coef = make_regressor("passthrough", l1_ratio=1).fit(X, y).coef_
    assert coef[:3].min() > 0.75
    assert np.count_nonzero(coef) < 40


@pytest.mark.parametrize("column_count", [40, 120])
def test_alpha_matches_scikit_learn_leave_one_out(column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, column_count))
    y = X @ rng.normal(size=column_count) + rng.normal(0, 8, 100)
    expected = RidgeCV(np.logspace(-2, 4, 200)).fit(X, y).alpha_
    assert 100 * make_regressor("passthrough").fit(X, y).alpha_ == pytest.approx(expected, rel=0.3)


@settings(max_examples=12)
@given(
    st.sampled_from([100, 1000]),
    st.sampled_from(
        [({}, 0), ({"loss": "huber"}, 0), ({"loss": "quantile"}, -1), ({"l1_ratio": 1}, 1)]
    ),
    st.sampled_from([1e-6, 1e3, 1e9]),
)
def test_alpha_scales_with_target(row_count, case, factor):
    (X, y), (options, power) = make_nonlinear_regression(row_count, noise=0.5), case
    baseline, scaled = (
        make_regressor(dl.RandomFourier(32), **options).fit(X, k * y) for k in (1, factor)
    )
    assert scaled.alpha_ / factor**power == pytest.approx(baseline.alpha_, rel=0.3)


def test_alpha_accounts_for_rows_outside_driver_sample():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400_000, 20))
    y = X @ rng.normal(size=20) + rng.normal(0, 30, len(X))
    # Coefficients of variance 1 under noise of variance 900 imply alpha·n = 900.
    assert 90 < make_regressor("passthrough").fit(X, y).alpha_ * len(X) < 9000


@pytest.mark.parametrize("row_count", [100_000, 300_000])
def test_signal_too_weak_for_driver_sample_is_kept(row_count):
    X, y = make_nonlinear_regression(row_count, 3, noise=12)
    model = make_regressor(dl.RandomFourier(1024)).fit(X, y)
    assert model.score(*make_nonlinear_regression(2000, 3, noise=0)) > 0.75


def test_partial_fit_keeps_prior_constant_between_refits():
    X, y = make_nonlinear_regression(1200, noise=0.5)
    model = make_regressor().partial_fit(X[:300], y[:300])
    first = model.alpha_
    model.reservoir_ = None
    assert model.partial_fit(X[300:], y[300:]).alpha_ == pytest.approx(first / 4)


def test_warm_start_on_same_rows_changes_nothing():
    X, y = make_nonlinear_regression(1000, noise=0.5)
    model = make_regressor(dl.AdaptiveFourier(192), warm_start=True).fit(X, y)
    alpha, predictions = model.alpha_, model.predict(X)
    assert model.fit(X, y).alpha_ == alpha
    np.testing.assert_allclose(model.predict(X), predictions, atol=1e-3)


@pytest.mark.parametrize("row_count", [1, 2, 15, 900])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_constant_data_gives_finite_alpha(row_count, l1_ratio):
    model = make_regressor("passthrough", l1_ratio=l1_ratio).fit(
        np.ones((row_count, 2)), np.full(row_count, 3.0)
    )
    assert 0 < model.alpha_ < np.inf
    np.testing.assert_allclose(model.predict(np.ones((1, 2))), 3)


def test_largest_of_equally_good_alphas_is_selected():
    alphas, losses = 10.0 ** -np.arange(5), np.array([3, 1.0001, 1, 1, 1])
    assert select_grid_alpha(alphas, losses) == pytest.approx(0.1)


def test_unknown_alpha_string_is_rejected():
    with pytest.raises(ValueError, match=r"alpha must be .* or 'auto'"):
        make_regressor(alpha="best").fit(*make_nonlinear_regression(20))
