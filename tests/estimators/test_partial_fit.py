"""The refits of `partial_fit` on its reservoir."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import distlearn as dl
from distlearn.estimators import partial_fit, reservoir

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(3000, 3)), 0.1 * RNG.normal(size=3000)
ROWS = np.arange(len(X))


@pytest.fixture
def small_reservoir(monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_ROWS", 600)


def build_regressor(transformer="passthrough", **parameters):
    return dl.RandomFeatureRegressor(transformer, random_state=0, **parameters)


def fit_in_batches(model, X, y, batch_count, **options):
    for rows in np.array_split(np.arange(len(y)), batch_count):
        model.partial_fit(X.iloc[rows] if hasattr(X, "iloc") else X[rows], y[rows], **options)
    return model


@pytest.mark.parametrize("capacity", [600, 3000])
def test_batches_of_one_class_are_all_retained(capacity, monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_ROWS", capacity)
    labels = np.digitize(np.sin(2 * X[:, 0]) + X[:, 1] + 3 * NOISE, [-0.5, 0.5])
    model = dl.RandomFeatureClassifier(dl.RandomFourier(64, gamma=0.5), random_state=0)
    expected = model.fit(X[:1500], labels[:1500]).score(X[1500:], labels[1500:])
    model, order = type(model)(**model.get_params(deep=False)), labels[:1500].argsort()
    fit_in_batches(model, X[order], labels[order], 5, classes=[0, 1, 2])
    assert model.score(X[1500:], labels[1500:]) > expected - 0.04


@pytest.mark.parametrize("transformer", [dl.RandomFourier(64), dl.AdaptiveFourier(64)])
def test_column_that_varies_only_between_batches_is_learned(transformer, small_reservoir):
    inputs = np.c_[X[:, :2], ROWS // 200][:1000]
    y = inputs[:, 0] + inputs[:, 2] + NOISE[:1000]
    assert fit_in_batches(build_regressor(transformer), inputs, y, 5).score(inputs, y) > 0.95


@pytest.mark.parametrize("capacity", [600, 3000])
def test_late_categories_and_columns_are_learned(capacity, monkeypatch):
    monkeypatch.setattr(reservoir, "MAX_ROWS", capacity)
    is_late, codes = ROWS >= 2700, ROWS % 2 + 2 * (ROWS >= 2700)
    time = pd.Series(pd.Timestamp("2024") + pd.to_timedelta(ROWS % 24, "h")).where(ROWS % 7 > 0)
    table = pd.DataFrame({"code": codes, "late": np.where(is_late, X[:, 0], np.nan), "time": time})
    y = np.array([0, 1, 3, -3])[codes] + 2 * X[:, 0] * is_late + NOISE
    model = fit_in_batches(build_regressor(categorical_features=["code"]), table, y, 10)
    assert model.schema_.kinds == ["category", "number", "datetime"]
    assert list(model.feature_names_in_) == list(table)
    assert model.score(table[is_late], y[is_late]) > 0.99


def test_batches_may_differ_in_frame_library_and_types():
    batches = [
        pd.DataFrame({"code": pd.Categorical([1, 2] * 10), "text": None, "x": range(20)}),
        pa.table({"code": ["3", "1"] * 20, "text": ["a", None] * 20, "x": np.arange(40.0)}),
    ]
    model = build_regressor(alpha=1e-9)
    for batch in batches:
        model.partial_fit(batch, np.asarray(batch["x"]))
    assert [column.categories for column in model.schema_.categorical_columns] == [
        ("1", "3", "2"),
        ("a",),
    ]


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array, lambda X: da.from_array(X, 70)])
def test_refit_on_all_rows_equals_fit(convert):
    weights, offset, y = 1 + ROWS[:400] % 3, X[:400, 2], X[:400] @ [1, 2, 1] + NOISE[:400]
    model = build_regressor().partial_fit(convert(X[:150]), y[:150], weights[:150], offset[:150])
    model.partial_fit(convert(X[150:400]), y[150:], weights[150:], offset[150:])
    expected = build_regressor().fit(X[:400], y, weights, offset=offset)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-6)


def test_refit_on_a_sample_does_not_replace_a_better_model(small_reservoir):
    inputs = np.random.default_rng(1).normal(size=(3000, 200))
    y = inputs.sum(axis=1) + NOISE
    model = fit_in_batches(build_regressor(alpha=1e-6), inputs, y, 5)
    assert_allclose(model.coef_, build_regressor(alpha=1e-6).fit(inputs, y).coef_, atol=1e-4)
    assert model.reservoir_.rows.row_count == pytest.approx(600, abs=5)
    assert np.isin(y[:600], model.reservoir_.rows.y).sum() == pytest.approx(120, abs=5)


@pytest.mark.parametrize(("drift", "max_ratio"), [(0, 3), (1, 14)])
def test_refits_take_linear_time(drift, max_ratio, monkeypatch):
    row_counts, refit_model = [], partial_fit._refit_model

    def count_rows(model, rows, inputs):
        row_counts.append(rows.row_count)
        return refit_model(model, rows, inputs)

    monkeypatch.setattr(partial_fit, "_refit_model", count_rows)
    fit_in_batches(build_regressor(), X, X[:, 0] + NOISE + drift * 1.005**ROWS, 60)
    assert len(X) / 2 < sum(row_counts) <= max_ratio * len(X)


def test_rows_are_stored_only_by_partial_fit_and_saved_only_on_request(tmp_path):
    table, y, path = pd.DataFrame({"x": X[:, 0], "text": "a"}), X[:, 0] + NOISE, tmp_path / "model"
    model = build_regressor().partial_fit(table[:500], y[:500])
    dl.save(model, path)
    assert dl.load(path).reservoir_ is None
    assert y[7].tobytes() not in path.read_bytes()
    dl.save(model, path, include_reservoir=True)
    assert y[7].tobytes() in path.read_bytes()
    copies = dl.load(path), pickle.loads(pickle.dumps(model))
    model.partial_fit(table[500:], y[500:])
    for copy in copies:
        assert_array_equal(copy.partial_fit(table[500:], y[500:]).coef_, model.coef_)
    assert y[7].tobytes() not in pickle.dumps(model.fit(table, y))
    assert model.partial_fit(table, y).reservoir_ is None


def test_sequential_sgd_keeps_no_reservoir():
    model = dl.SGDRegressor("passthrough", batch_size=1).partial_fit(X, NOISE).partial_fit(X, NOISE)
    assert (model.reservoir_, model.t_) == (None, 2 * len(X) + 1)
