"""The default models, on datasets where data-independent random features are inaccurate."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import train_test_split

import distlearn as dl
from tests.support import make_nonlinear_regression


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_default_model(X, y, sample_weight=None, **parameters):
    model = dl.RandomFeatureClassifier if y.dtype.kind in "ib" else dl.RandomFeatureRegressor
    return model(random_state=0, **parameters).fit(X, y, sample_weight)


def compute_test_score(X, y, row_count, **parameters):
    X, X_test, y, y_test = train_test_split(X, y, train_size=row_count, random_state=0)
    return fit_default_model(X, y, **parameters).score(X_test, y_test)


@pytest.mark.parametrize(
    ("load_dataset", "row_count", "min_score"),
    [
        (datasets.load_diabetes, 300, 0.36),
        (datasets.load_breast_cancer, 300, 0.95),
        (datasets.load_wine, 90, 0.92),
        (datasets.load_digits, 300, 0.93),
    ],
)
def test_scores_on_scikit_learn_datasets(load_dataset, row_count, min_score):
    assert compute_test_score(*load_dataset(return_X_y=True), row_count) > min_score


def test_irrelevant_columns_are_ignored():
    assert (
        compute_test_score(*datasets.make_friedman1(2000, 60, noise=1, random_state=0), 400) > 0.92
    )


def test_daily_and_weekly_periods_are_detected(rng):
    seconds = 1.6e9 + rng.uniform(0, 3e7, 4000)
    hour, weekend = seconds / 3600 % 24, seconds // 86400 % 7 > 4
    y = np.exp(-((hour - 9) ** 2) / 8) * np.where(weekend, 0.3, 1) + rng.normal(0, 0.03, 4000)
    assert compute_test_score(np.column_stack([seconds, rng.normal(size=4000)]), y, 3000) > 0.93


def test_period_is_detected_in_integers(rng):
    X = rng.integers(2000, size=(1500, 3))
    y = (X[:, 0] % 7 > 4) + X[:, 1] / 2000 + rng.normal(0, 0.05, 1500)
    assert compute_test_score(X, y, 500) > 0.95


def test_integer_codes_get_individual_effects(rng):
    code, x = rng.integers(150, size=5000), rng.normal(size=5000)
    y = rng.normal(size=150)[code] + np.sin(x) + rng.normal(0, 0.1, 5000)
    assert compute_test_score(np.column_stack([code, x]), y, 4000) > 0.95


def test_heavy_tailed_columns_are_learned(rng):
    X = rng.lognormal(0, 3, (2000, 4))
    assert compute_test_score(X, np.log(X[:, 0]) * np.tanh(np.log(X[:, 1])), 600) > 0.9


def test_predictions_stay_bounded_at_new_extremes():
    rng = np.random.default_rng(1)
    logs = rng.normal(size=(2200, 4))
    X, y = np.exp(3 * logs), np.sin(2 * logs[:, 0]) + logs[:, 1] + 0.2 * rng.normal(size=2200)
    assert fit_default_model(X[:200], y[:200]).score(X[200:], y[200:]) > 0.9


def test_heavy_tailed_linear_target_is_extrapolated(rng):
    X = rng.lognormal(0, 2, (300, 2))
    X_far = 3 * X.max(axis=0, keepdims=True)
    assert fit_default_model(X, X.sum(axis=1)).predict(X_far) > 2 * X.sum(axis=1).max()


def test_linear_extrapolation_is_monotonic(rng):
    X = rng.normal(size=(200, 1))
    predictions = fit_default_model(X, X[:, 0]).predict(np.logspace(0, 9, 50)[:, None])
    assert np.diff(predictions).min() > -1e-3


def test_linear_target_is_exact_and_extrapolates(rng):
    X, coef = rng.normal(size=(200, 6)), rng.normal(size=6)
    assert fit_default_model(X, X @ coef).score(3 * X, 3 * X @ coef) > 0.999


@pytest.mark.parametrize("row_count", [200, 1000])
def test_noise_is_not_learned(rng, row_count):
    assert compute_test_score(rng.normal(size=(3000, 8)), rng.normal(size=3000), row_count) > -0.06


def test_twenty_rows_suffice_for_simple_target(rng):
    X = rng.normal(size=(500, 3))
    assert compute_test_score(X, X[:, 0] + np.sin(X[:, 1]) + rng.normal(0, 0.1, 500), 20) > 0.85


def test_many_equally_relevant_columns_are_learned(rng):
    X = rng.normal(size=(2500, 300))
    assert compute_test_score(X, X.sum(axis=1) + rng.normal(0, 5, 2500), 1500) > 0.88


def test_quadratic_in_many_columns_is_learned(rng):
    X = rng.normal(size=(1500, 150))
    assert compute_test_score(X, np.square(X).sum(axis=1) + rng.normal(0, 3, 1500), 500) > 0.9


def test_wide_sparse_rows_match_linear_model(rng):
    columns = (20000 * rng.random((3000, 20)) ** 5).astype(int)
    X = sparse.csr_array((np.ones(60000), columns.ravel(), np.arange(0, 60001, 20)), (3000, 20000))
    X.sum_duplicates()
    y = X.sign() @ rng.normal(size=20000) > 0
    assert (
        compute_test_score(X.sign(), y, 2000)
        > compute_test_score(X.sign(), y, 2000, transformer="passthrough") - 0.03
    )


def test_targets_of_different_scales_are_learned():
    X, y = make_nonlinear_regression(2000)
    assert compute_test_score(X, np.column_stack([1e4 * y, np.abs(X[:, 3])]), 1000) > 0.96


@pytest.mark.parametrize("row_count", [400, 1500])
def test_outliers_do_not_degrade_features(row_count):
    X, y = make_nonlinear_regression(row_count)
    y[::25] += 1000
    assert (
        fit_default_model(X, y, loss="huber").score(*make_nonlinear_regression(1000, seed=1)) > 0.85
    )


@pytest.mark.parametrize("row_count", [600, 2000])
def test_rows_of_tiny_weight_have_little_effect(rng, row_count):
    X, y = make_nonlinear_regression(row_count)
    is_corrupted = rng.random(row_count) < 0.5
    model = fit_default_model(
        X, np.where(is_corrupted, 3 * X[:, 3], y), np.where(is_corrupted, 1e-6, 1)
    )
    assert model.score(*make_nonlinear_regression(1000, seed=1)) > 0.9


def test_rare_class_does_not_cause_overconfidence():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(8000, 8))
    risk = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=8000)
    y = risk > np.quantile(risk, 0.995)
    probabilities = fit_default_model(X[:2000], y[:2000]).predict_proba(X[2000:])
    assert log_loss(y[2000:], probabilities) < 0.025  # a constant has 0.031


def test_single_row_class_does_not_degrade_accuracy():
    X, y = make_nonlinear_regression(1000)
    labels = np.where(np.arange(1000) == 0, 2, y > 0)
    X_test, y_test = make_nonlinear_regression(1000, seed=1)
    assert fit_default_model(X, labels).score(X_test, (y_test > 0).astype(int)) > 0.9


def test_fit_is_invariant_to_column_and_target_units():
    X, y = make_nonlinear_regression(300)
    X_rescaled = X * [1e-6, 1, 1e3, 60] + [0, 5, 0, 1.7e9]
    predictions = fit_default_model(X_rescaled, 1e6 * y + 3e8).predict(X_rescaled)
    assert r2_score(fit_default_model(X, y).predict(X), (predictions - 3e8) / 1e6) > 0.9999


@pytest.mark.slow
def test_multiclass_accuracy_exceeds_random_features():
    parameters = {"n_informative": 60, "n_redundant": 0, "n_classes": 10, "class_sep": 1.5}
    X, y = datasets.make_classification(9000, 60, random_state=0, **parameters)
    assert (
        compute_test_score(X, y, 6000)
        > compute_test_score(X, y, 6000, transformer=dl.RandomFourier()) + 0.05
    )


def test_offset_target_is_learned_without_intercept():
    X, y = make_nonlinear_regression(800)
    assert compute_test_score(X, y + 1e3, 300, fit_intercept=False) > 0.9
