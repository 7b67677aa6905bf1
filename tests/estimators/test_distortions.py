"""The defaults on duplicated, grouped, drifting and dirty data."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import distlearn as dl
from distlearn.engine.training_data import MAX_SMALL_SAMPLE_ROWS
from distlearn.feature_learning.blending import MAX_PRIOR_ROWS

FILL_VALUE = 9.97e36
TEST_ROWS = 2000
SMALL_SIZES = [MAX_SMALL_SAMPLE_ROWS, MAX_SMALL_SAMPLE_ROWS + 1]
# A tenth of the rows is held out, so these lie on both sides of the threshold.
LARGE_SIZES = [
    pytest.param(int(MAX_PRIOR_ROWS * factor), marks=pytest.mark.slow) for factor in (1.05, 1.2)
]


def fit_regressor(X, y, **arguments):
    return dl.RandomFeatureRegressor(random_state=0).fit(X, y, **arguments)


def make_rows(row_count, rng):
    X = rng.normal(size=(row_count + TEST_ROWS, 5))
    return X, X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=len(X))


def duplicate_rows(X, y, row_count, rng):
    indices = np.r_[rng.permutation(row_count) // 2, row_count : len(X)]
    return X[indices], y[indices]


def group_rows(X, y, row_count, rng):
    groups = np.r_[np.arange(row_count) // 10, row_count : len(X)]
    attributes = X[groups, 2:]
    return np.c_[X[:, :2], attributes], y + attributes[:, 0] + rng.normal(size=len(X))[groups]


def shift_level(X, y, row_count, rng):
    steps = np.arange(len(X)) * np.where(np.arange(len(X)) < row_count, 1, 3)
    return np.c_[X, 1.7e9 + 3600 * steps], y + 2 * (steps > 0.8 * row_count)


def insert_fill_value(X, y, row_count, rng):
    X[rng.integers(row_count), 0] = FILL_VALUE
    return X, y


def add_noise_columns(X, y, row_count, rng):
    return np.c_[X, rng.standard_cauchy((len(X), 12))], y


def sort_by_target(X, y, row_count, rng):
    indices = np.r_[y[:row_count].argsort(), row_count : len(X)]
    return X[indices], y[indices]


DISTORTIONS = [
    duplicate_rows,
    group_rows,
    shift_level,
    insert_fill_value,
    add_noise_columns,
    sort_by_target,
]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 48))]
)
def test_default_is_never_clearly_worse_than_constant_or_ridge(seed):
    rng = np.random.default_rng(seed)
    row_count = round(20 * 1000 ** rng.random())
    distort = DISTORTIONS[seed % len(DISTORTIONS)]
    X, y = distort(*make_rows(row_count, rng), row_count, rng)
    training, (X_test, y_test) = (X[:row_count], y[:row_count]), (X[row_count:], y[row_count:])
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4, 13))).fit(*training)
    references = ridge.predict(X_test), np.full(TEST_ROWS, training[1].mean())
    expected = min(mean_squared_error(y_test, predictions) for predictions in references)
    actual = mean_squared_error(y_test, fit_regressor(*training).predict(X_test))
    # On few rows, the references' own errors vary by this much between samples.
    assert actual < (1.25 + 2 / row_count**0.5) * expected


@pytest.mark.parametrize("row_count", SMALL_SIZES + LARGE_SIZES)
def test_difference_of_timestamps_is_learned_at_every_size(row_count):
    rng = np.random.default_rng(0)
    start, hours = 1.6e9 + 4e7 * rng.random(row_count + 500), rng.gamma(2, size=row_count + 500)
    X, y = np.c_[start, start + 3600 * hours], hours + 0.1 * rng.normal(size=len(hours))
    assert fit_regressor(X[500:], y[500:]).score(X[:500], y[:500]) > 0.95


@pytest.mark.parametrize("row_count", SMALL_SIZES + LARGE_SIZES)
def test_fill_value_keeps_its_column_and_gives_bounded_prediction(row_count):
    X, y = make_rows(row_count, np.random.default_rng(0))
    X[-1, 0] = FILL_VALUE
    model = fit_regressor(X[TEST_ROWS:], y[TEST_ROWS:])
    assert model.score(X[:TEST_ROWS], y[:TEST_ROWS]) > 0.8
    assert np.abs(model.predict(FILL_VALUE * np.r_[np.eye(5), -np.eye(5)])).max() < 3 * y.max()


@pytest.mark.parametrize("row_count", SMALL_SIZES + LARGE_SIZES)
def test_later_dates_keep_last_level_and_daily_cycle(row_count):
    steps = np.arange(2 * row_count)
    X = pd.DataFrame({"time": pd.Timestamp("2020-01-01") + pd.to_timedelta(steps, "h")})
    expected = np.sin(2 * np.pi * steps / 24) + 2 * (steps > 0.85 * row_count)
    y = expected + 0.2 * np.random.default_rng(0).normal(size=len(X))
    errors = fit_regressor(X[:row_count], y[:row_count]).predict(X) - expected
    assert np.sqrt(np.mean(errors[row_count:] ** 2)) < 0.6


@pytest.mark.parametrize("passes_groups", [False, True])
def test_unseen_groups_are_predicted_about_as_well_as_by_a_line(passes_groups):
    rng = np.random.default_rng(1)
    groups = np.arange(400).repeat(15)
    X = np.c_[rng.normal(size=(400, 3))[groups], rng.normal(size=len(groups))]
    y = X[:, 0] - X[:, 3] + rng.normal(size=400)[groups] + 0.1 * rng.normal(size=len(X))
    expected = RidgeCV().fit(X[:1800], y[:1800]).score(X[1800:], y[1800:])
    model = fit_regressor(X[:1800], y[:1800], groups=groups[:1800] if passes_groups else None)
    assert model.score(X[1800:], y[1800:]) > expected - 0.05


@pytest.mark.slow
def test_indicator_that_driver_sample_misses_is_learned(monkeypatch):
    monkeypatch.setattr(dl.AdaptiveFourier, "sample_size", 2000)
    monkeypatch.setattr("distlearn.linear.config.LinearConfig.select_sample_size", lambda *_: 2000)
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=30_000), np.zeros((30_000, 6))]
    runs = [slice(start, start + 8) for start in range(1003, 30_000, 5000)]
    for column, run in enumerate(runs, 1):
        X[run, column] = 1
    model = fit_regressor(X, X[:, 0] + 10 * X[:, 1:].sum(axis=1) + 0.1 * rng.normal(size=len(X)))
    effects = [np.mean(model.predict(X[run]) - X[run, 0]) for run in runs]
    assert 8 < min(effects) <= max(effects) < 14  # from eight rows each


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [1024, 1025, 5000])
def test_wide_table_does_not_make_classifier_overconfident(column_count):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(1600, column_count))
    y = X[:, 3] - X[:, 7] + 0.5 * rng.normal(size=len(X)) > 0
    model = dl.RandomFeatureClassifier(random_state=0).fit(X[:600], y[:600])
    assert log_loss(y[600:], model.predict_proba(X[600:])) < 0.5
