"""Estimators whose features come from a network, on ordinary and on degenerate tables."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import Ridge

import distlearn as dl
from distlearn.backends.specs import Position
from distlearn.feature_learning import blending
from tests.feature_learning.support import (
    make_crossed_regression,
    make_crossed_table,
    make_network_map,
    make_network_regressor,
    shrink_learner,
)
from tests.persistence.support import save_and_load
from tests.support import make_nonlinear_classification, make_nonlinear_regression

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TABLE, TARGETS = make_crossed_table(6000)
TEST_TABLE, TEST_TARGETS = make_crossed_table(2000, seed=1)
MIN_CROSSED_SCORE = 0.7  # without the effects of the pairs, R² is below 0.5


@pytest.fixture(scope="module", autouse=True)
def small_learner():
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_learner(monkeypatch)
        yield


@pytest.fixture(scope="module")
def model(small_learner):
    return make_network_regressor().fit(TABLE, TARGETS)


def test_crosses_explain_pair_effects(model):
    assert model.transformer_.embedding_.encoder.crosses
    assert model.score(TEST_TABLE, TEST_TARGETS) > MIN_CROSSED_SCORE


def test_predictions_are_linear_in_transformed_rows(model):
    expected = model.transformer_.transform(TEST_TABLE) @ model.coef_ + model.intercept_
    np.testing.assert_allclose(model.predict(TEST_TABLE), expected, atol=1e-4)
    np.testing.assert_allclose(model.predict(TEST_TABLE[7:8]), expected[7:8], atol=1e-4)


def test_files_and_pickles_preserve_predictions(model):
    for copy in save_and_load(model), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.predict(TEST_TABLE), model.predict(TEST_TABLE))
        assert copy.transformer_.history_ == model.transformer_.history_
    expected = model.transformer_.transform(TEST_TABLE)
    np.testing.assert_array_equal(save_and_load(model.transformer_).transform(TEST_TABLE), expected)


def test_intervals_and_contributions_hold_on_new_rows(model):
    low, high = model.predict_interval(TEST_TABLE, coverage=0.9).T
    assert np.mean((low <= TEST_TARGETS) & (high >= TEST_TARGETS)) == pytest.approx(0.9, abs=0.04)
    contributions = model.predict_contributions(TEST_TABLE[:20])
    np.testing.assert_allclose(contributions.sum(axis=1), model.predict(TEST_TABLE[:20]), atol=1e-4)
    assert set(np.argsort(model.feature_importances_)[-3:]) == {0, 1, 2}


@pytest.mark.parametrize(
    "values",
    [
        {"origin": "unseen", "agent": "unseen"},
        {"origin": None, "destination": None, "agent": None},
        {"distance": np.nan, "time": pd.NaT},
        {"distance": 1e30, "weight": -1e30},
        {"time": pd.Timestamp("2100")},
    ],
    ids=["unseen", "missing categories", "missing numbers", "extreme", "future"],
)
def test_unusual_rows_get_predictions_in_target_range(model, values):
    predictions = model.predict(TEST_TABLE[:50].assign(**values))
    assert np.abs(predictions).max() < 1.5 * np.abs(TARGETS).max()


def test_positions_mark_missing_and_out_of_range_values():
    X, y = make_nonlinear_regression(200, 3)
    X[:20, 0] = np.nan
    encoder = make_network_map().fit(X, y).embedding_.encoder
    low, high = np.nanmin(X, axis=0), np.nanmax(X, axis=0)
    positions = encoder.compute_positions(np.array([low - 1, high + 1, low, high, low * np.nan]))
    below, above, first, last, missing = positions[:, len(encoder.variables.periods) :]
    assert (set(below), set(above)) == ({Position.BELOW_RANGE}, {Position.ABOVE_RANGE})
    assert not first.any()
    assert missing[0] == Position.MISSING
    # No embedding was trained for a missing value in the other columns, so they get their mean.
    assert ((missing[1:] > 0) & (missing[1:] < last[1:])).all()


def test_fit_transform_is_cross_fitted():
    X, y = make_crossed_regression(4000)
    X_test, y_test = make_crossed_regression(2000, seed=1)
    transformer = make_network_map(categorical_features=[0, 1])
    features = transformer.fit_transform(X, y)
    ridge = Ridge(0.01).fit(features, y)
    test_score = ridge.score(transformer.transform(X_test), y_test)
    assert ridge.score(features, y) < test_score + 0.01 < ridge.score(transformer.transform(X), y)
    assert test_score > MIN_CROSSED_SCORE


LEAKS_TARGETS = pytest.mark.xfail(reason="A model's cell statistics include all training targets.")


@pytest.mark.parametrize("method", [pytest.param("fit", marks=LEAKS_TARGETS), "partial_fit"])
def test_continued_fit_on_same_rows_keeps_test_error(model, method):
    continued = save_and_load(model).set_params(warm_start=True)
    getattr(continued, method)(TABLE, TARGETS)
    error = 1 - model.score(TEST_TABLE, TEST_TARGETS)
    assert 1 - continued.score(TEST_TABLE, TEST_TARGETS) < 1.05 * error


def test_groups_disable_crosses():
    model = make_network_regressor().fit(TABLE, TARGETS, groups=np.arange(len(TABLE)) // 20)
    assert not model.transformer_.embedding_.encoder.crosses
    assert model.score(TEST_TABLE, TEST_TARGETS) > 0.4


def test_validation_rows_select_waypoint():
    (X, y), (X_val, y_val) = (make_nonlinear_regression(3000, seed=seed) for seed in range(2))
    matching, opposite = (
        make_network_regressor().fit(X, y, X_val=X_val, y_val=sign * y_val) for sign in (1, -1)
    )
    assert matching.score(X_val, y_val) > 0.8
    constant_loss = np.mean((y_val + y.mean()) ** 2) / 2 / y.var()
    assert matching.transformer_.history_[-1]["fun"] < 0.6 * constant_loss
    assert opposite.transformer_.history_[-1]["fun"] == pytest.approx(constant_loss, rel=0.05)


def test_hidden_layer_sizes_and_max_epochs_are_followed():
    transformer = make_network_map(hidden_layer_sizes=[9, 600, 5], max_epochs=2.5)
    transformer.fit(*make_nonlinear_regression(1100))
    assert transformer.embedding_.widths[:-2] == (9, 600, 5)
    assert transformer.history_[-1]["n_passes"] == pytest.approx(2.5, abs=0.25)


@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden_layer_sizes", v) for v in (64, (), (8, 1), (2.5,), "wide", None, [(8,), 8])]
    + [("max_epochs", v) for v in (0, -1, np.nan, np.inf, "many", None)],
)
def test_invalid_effort_is_rejected(name, value):
    with pytest.raises(ValueError, match=name):
        make_network_map(**{name: value}).fit(*make_nonlinear_regression(20))


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("count", "uses_prior"), [(1, 0), (2, 0), (4, 0), (5, 1), (37, 1)])
def test_feature_count_is_n_components(monkeypatch, count, uses_prior, fit_intercept):
    monkeypatch.setattr(blending, "MAX_PRIOR_ROWS", 1000 * uses_prior)
    X, y = make_nonlinear_regression(100)
    model = make_network_regressor(make_network_map(count), fit_intercept=fit_intercept).fit(X, y)
    assert model.transformer_.transform(X).shape == (100, count)
    np.testing.assert_array_equal(save_and_load(model).predict(X), model.predict(X))


def test_constant_unit_replaces_intercept():
    X, y = make_nonlinear_regression(4000)
    model = make_network_regressor(fit_intercept=False).fit(X[:3000], y[:3000] + 1e3)
    assert model.intercept_ == 0
    assert model.score(X[3000:], y[3000:] + 1e3) > 0.8


@pytest.mark.parametrize("column_count", [4, 80])
def test_sparse_rows_are_learned_and_predict_as_dense_rows(column_count):
    X, _ = make_nonlinear_regression(4000, column_count)
    X[np.abs(X) < 0.7] = 0
    y = X[:, 0] + np.abs(X[:, -1])
    model = make_network_regressor().fit(sparse.csr_array(X[:3000]), y[:3000])
    assert model.score(X[3000:], y[3000:]) > 0.9
    np.testing.assert_allclose(model.predict(sparse.csr_array(X[:9])), model.predict(X[:9]))


def test_table_of_only_categories_is_learned():
    columns = ["origin", "destination"]
    y, y_test = TARGETS - TABLE.distance, TEST_TARGETS - TEST_TABLE.distance
    model = make_network_regressor().fit(TABLE[columns], y + (TABLE.origin < "from 2") * 3)
    assert model.score(TEST_TABLE[columns], y_test + (TEST_TABLE.origin < "from 2") * 3) > 0.6


@pytest.mark.parametrize("row_count", [1, 3, 3000])
@pytest.mark.parametrize("value", [7.0, "text", pd.Timestamp("2020")], ids=str)
def test_constant_columns_predict_mean(row_count, value):
    X, y = pd.DataFrame({"a": [value] * row_count}), TARGETS[:row_count]
    model = save_and_load(make_network_regressor(make_network_map(max_epochs=1)).fit(X, y))
    np.testing.assert_allclose(model.predict(X), y.mean(), atol=1e-3)


def test_shards_without_weighted_rows_are_skipped():
    X, y = make_nonlinear_regression(40_000)  # its blocks form two sets, and one has no weight
    weight = np.arange(len(X)) // 1000 % 8 == 0
    model = make_network_regressor().fit(X, np.where(weight, y, 1e6), weight)
    assert model.score(*make_nonlinear_regression(1000, seed=1)) > 0.7


def test_hundred_classes_are_learned():
    rng = np.random.default_rng(0)
    y = rng.integers(100, size=2000)
    X = rng.normal(size=(100, 8))[y] + rng.normal(0, 0.3, (2000, 8))
    model = dl.RandomFeatureClassifier(make_network_map(), random_state=0).fit(X[:1000], y[:1000])
    assert model.coef_.shape == (100, 32)
    assert model.score(X[1000:], y[1000:]) > 0.9


@pytest.mark.parametrize(
    "parameters",
    [
        {"loss": "huber"},
        {"loss": "quantile", "quantile": [0.1, 0.5, 0.9]},
        {"loss": "poisson"},
        {"loss": "gamma"},
        {"loss": "tweedie"},
        {"early_stopping": True, "solver": "lbfgs"},
        {"l1_ratio": 1, "dtype": "float64"},
    ],
    ids=lambda parameters: str(next(iter(parameters.values()))),
)
def test_regressor_options_work_with_crosses(parameters):
    y, y_test = 1e3 * np.exp(TARGETS / 5), 1e3 * np.exp(TEST_TARGETS / 5)
    model = make_network_regressor(**parameters).fit(TABLE, y)
    assert model.score(TEST_TABLE, y_test) > MIN_CROSSED_SCORE


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge", "squared"])
def test_classifier_losses_train_network(loss):
    X, y = make_nonlinear_classification(4000)
    model = dl.RandomFeatureClassifier(make_network_map(), loss=loss, random_state=0)
    assert model.fit(X[:3000], y[:3000]).score(X[3000:], y[3000:]) > 0.75


def test_sgd_and_search_work_with_crosses(model, monkeypatch):
    # As by default. On half the rows, the first stage's crosses go to the linear term.
    monkeypatch.setattr("distlearn.feature_learning.embedding.CROSS_STAGES", 2)
    sgd = dl.SGDRegressor(make_network_map(), normalize=True, random_state=0).fit(TABLE, TARGETS)
    assert save_and_load(sgd).score(TEST_TABLE, TEST_TARGETS) > MIN_CROSSED_SCORE
    search = dl.StreamingSearch(clone(model), {"alpha": [1e3, 1e-4]}, cv=2, random_state=0)
    assert search.fit(TABLE, TARGETS).best_params_ == {"alpha": 1e-4}
    assert 0.6 < search.best_score_ < search.score(TEST_TABLE, TEST_TARGETS)
