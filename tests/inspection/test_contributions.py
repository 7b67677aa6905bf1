"""Shapley contributions of the source columns."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import distlearn as dl
from distlearn.features.fused import FusedOperator
from tests.inspection.support import make_regressor
from tests.persistence.support import save_and_load
from tests.support import make_nonlinear_classification, make_nonlinear_regression


def fit_exact_model(compute_terms, X):
    """Return a model whose prediction is the sum of `compute_terms(X)`."""
    model = dl.RandomFeatureRegressor(FunctionTransformer(compute_terms), alpha=0, random_state=0)
    return model.fit(X, compute_terms(X).sum(axis=1))


def make_table(row_count, noise_column_count=0):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, 1 + noise_column_count))).add_prefix("number")
    X["color"] = rng.choice(["red", "green", "blue"], row_count)
    X["code"] = rng.integers(80, size=row_count).astype(str)
    X["time"] = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(10**7, size=row_count), "s")
    X["sparse"] = np.where(rng.random(row_count) < 0.3, np.nan, rng.random(row_count))
    return X, X["number0"] + (X["color"] == "red") + X["sparse"].isna()


@pytest.mark.parametrize("column_count", [1, 2, 4, 17, 18, 50])
def test_contributions_recover_additive_terms(column_count):
    def compute_terms(X):
        return np.sin(X * np.linspace(1, 4, column_count) + np.arange(column_count))

    X = np.random.default_rng(0).uniform(-1, 1, (1200, column_count))
    contributions = fit_exact_model(compute_terms, X).predict_contributions(X)
    terms = compute_terms(X)
    assert_allclose(contributions[:, :-1], terms - terms.mean(axis=0), atol=0.03)
    assert_allclose(contributions[:, -1], terms.sum(axis=1).mean(), atol=0.05)
    assert_allclose(contributions.sum(axis=1), terms.sum(axis=1), atol=1e-6)


@pytest.mark.parametrize("column_count", [3, 12, 40])
def test_interaction_is_divided_equally_and_unused_columns_get_zero(column_count):
    X = np.random.default_rng(0).uniform(-1, 1, (2000, column_count))
    contributions = fit_exact_model(lambda X: X[:, :1] * X[:, -1:], X).predict_contributions(X)
    for index in (0, -2):
        assert_allclose(contributions[:, index], X[:, 0] * X[:, -1] / 2, atol=0.07)
    assert_allclose(contributions[:, 1:-2], 0, atol=1e-9)


@pytest.mark.parametrize("column_count", [4, 50])
def test_each_row_takes_at_most_33_predictions(column_count, monkeypatch):
    X, y = make_nonlinear_regression(200, column_count)
    model = make_regressor(16).fit(X, y)
    model.predict_contributions(X[:1])
    counts, predict_raw = [], FusedOperator.predict_raw
    monkeypatch.setattr(
        FusedOperator, "predict_raw", lambda *a: counts.append(len(a[1])) or predict_raw(*a)
    )
    model.predict_contributions(X)
    assert 0 < sum(counts) <= 33 * len(X)


def test_contributions_sum_to_raw_prediction_of_every_output():
    X, labels = make_nonlinear_classification(300)
    for y in (labels, labels > 0):
        model = dl.RandomFeatureClassifier(dl.RandomFourier(16), alpha=1e-3).fit(X, y)
        sums = model.predict_contributions(X).sum(axis=-1)
        assert_allclose(sums, model.decision_function(X), atol=1e-5)
    model = make_regressor(16, loss="poisson").fit(X, labels)
    sums = model.predict_contributions(X).sum(axis=1)
    assert_allclose(sums, np.log(model.predict(X)), atol=1e-5)
    model.intercept_ += 1
    assert_allclose(model.predict_contributions(X).sum(axis=1), sums + 1, atol=1e-5)


@pytest.mark.parametrize("column_count", [4, 30])
def test_contributions_do_not_depend_on_chunks_or_storage(column_count):
    X, y = make_nonlinear_regression(300, column_count)
    model = make_regressor(16).fit(X, np.column_stack([y, -y]))
    state, expected = pickle.dumps(model), model.predict_contributions(X)
    assert expected.shape == (300, 2, column_count + 1)
    lazy = model.predict_contributions(da.from_array(X, ((1, 0, 99, 200), 3)))
    assert_allclose(lazy.compute(scheduler="sync"), expected, atol=1e-5)
    assert_allclose(model.predict_contributions(sparse.csr_array(X)), expected, atol=1e-5)
    assert_array_equal(save_and_load(model).predict_contributions(X), expected)
    assert pickle.dumps(model) == state
    assert not any(row.tobytes() in state for row in X)


@pytest.mark.parametrize("noise_column_count", [0, 25])
def test_table_has_one_contribution_per_source_column(noise_column_count):
    X, y = make_table(1000, noise_column_count)
    # Columns of larger effect move the categorical and the incomplete one into the group.
    y += 2 * X.filter(like="number").sum(axis=1)
    model = dl.RandomFeatureRegressor("passthrough", alpha=1e-9, random_state=0).fit(X, y)
    lazy = model.predict_contributions(dd.from_pandas(X, npartitions=3))
    result = lazy.compute(scheduler="sync")
    assert list(result) == [*X, "base_value"]
    assert_allclose(result.sum(axis=1), model.predict(X), atol=1e-6)
    for name, term in {"color": X["color"] == "red", "sparse": X["sparse"].isna()}.items():
        assert_allclose(result[name], term - term.mean(), atol=0.02)
    assert_allclose(result[["code", "time"]], 0, atol=0.01)


def test_base_value_follows_all_batches_of_partial_fit():
    X = np.random.default_rng(0).normal(size=(900, 2)) + np.arange(900)[:, None] // 300
    model = dl.RandomFeatureRegressor("passthrough", alpha=1e-9)
    for batch in np.split(X, 3):
        model.partial_fit(batch, batch.sum(axis=1))
    assert_allclose(model.predict_contributions(X[:1])[0, -1], X.sum(axis=1).mean(), atol=0.1)


def test_search_delegates_contributions():
    X, y = make_nonlinear_regression(200)
    search = dl.StreamingSearch(make_regressor(16), {"alpha": [1e-3, 1.0]}, cv=2).fit(X, y)
    assert_allclose(search.predict_contributions(X).sum(axis=1), search.predict(X), atol=1e-5)


def test_contributions_are_rejected_without_column_quantiles():
    table, y = make_table(50)
    encoder = make_column_transformer((OneHotEncoder(), ["color"]))
    for transformer, X in ((encoder, table), ("passthrough", sparse.eye_array(50, 3000).tocsr())):
        model = dl.RandomFeatureRegressor(transformer, alpha=1.0).fit(X, y)
        with pytest.raises(ValueError, match="distribution of each column"):
            model.predict_contributions(X)
