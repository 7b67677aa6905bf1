import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import RBFSampler
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import OneHotEncoder

import distlearn as dl
from distlearn.data import layout
from distlearn.engine.engine import Engine
from distlearn.schema import inference


def generate_table(row_count, seed):
    rng = np.random.default_rng(seed)
    load, region, shop = rng.normal(size=row_count), *rng.integers(0, [[3], [80]], (2, row_count))
    is_missing = rng.random(row_count) < 0.2
    X = pd.DataFrame(
        {
            "load": np.where(is_missing, np.nan, load),
            "region": np.array(["02139", "50001", "94103"])[region],
            "shop": shop.astype(str),
            "time": pd.Timestamp("2024") + pd.to_timedelta(rng.integers(0, 10**7, row_count), "s"),
        }
    )
    return X, np.where(is_missing, 2, load) + np.array([2, -3, 1])[region] + 2 * (shop % 2)


X, Y = generate_table(700, seed=0)
X_TEST, Y_TEST = generate_table(200, seed=1)


def build_linear_model(transformer="passthrough", **parameters):
    return dl.RandomFeatureRegressor(transformer, random_state=0, **parameters)


def build_encoder():
    return make_column_transformer(
        (OneHotEncoder(sparse_output=False, handle_unknown="ignore"), ["region", "shop"]),
        (SimpleImputer(add_indicator=True), ["load"]),
    )


@pytest.fixture(scope="module")
def model():
    return build_linear_model().fit(X, Y)


@pytest.mark.parametrize(
    "estimator",
    [
        dl.RandomFeatureRegressor(),
        dl.RandomFeatureRegressor(dl.Nystroem(128)),
        dl.RandomFeatureClassifier(dl.StructuredFourier(256)),
        dl.SGDRegressor(dl.RandomFourier(256), fast_solver=False, normalize=True),
        dl.SGDClassifier(dl.RandomFourier(256), early_stopping=True),
        dl.GMLVQ(),
    ],
    ids=repr,
)
def test_estimators_fit_score_and_store_a_raw_table(estimator, tmp_path):
    y, y_test = (Y > 1, Y_TEST > 1) if is_classifier(estimator) else (Y, Y_TEST)
    model = clone(estimator).set_params(random_state=0).fit(X, y)
    assert model.schema_.kinds == ["number", "category", "category", "datetime"]
    assert model.score(X_TEST, y_test) > 0.85
    dl.save(model, tmp_path / "model")
    for restored in dl.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(restored.predict(pl.from_pandas(X_TEST)), model.predict(X_TEST))


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: pl.from_pandas(frame).lazy(),
        lambda frame: dd.from_pandas(frame, npartitions=3).astype({"shop": "category"}),
    ],
)
def test_libraries_give_the_same_model(model, convert):
    other = build_linear_model().fit(convert(X), Y)
    assert_allclose(np.asarray(other.predict(convert(X_TEST))), model.predict(X_TEST), atol=1e-6)


def test_cluster_and_threads_give_the_same_bits(client, monkeypatch):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 100)
    frame = dd.from_pandas(X.assign(y=Y), npartitions=7)
    on_cluster = build_linear_model().fit(frame[list(X)], frame["y"])
    assert_array_equal(on_cluster.coef_, build_linear_model().fit(X, Y).coef_)
    _, deviations = on_cluster.predict(frame[list(X)], return_std=True)
    assert_allclose(deviations.compute(), on_cluster.predict(X, return_std=True)[1])


def test_unseen_category_gives_the_mean_prediction(model):
    expected = np.mean(
        [model.predict(X_TEST[:1].assign(region=value)) for value in X["region"][:50]]
    )
    for value in ("unseen", None):
        assert model.predict(X_TEST[:1].assign(region=value)) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("transformer", ["passthrough", build_encoder()])
def test_importances_are_per_source_column(transformer):
    importances = build_linear_model(transformer).fit(*generate_table(2500, 0)).feature_importances_
    assert_allclose(importances, np.array([1.44, 4.67, 1, 0]) / 7.11, atol=0.08)


def test_wide_array_importances_include_the_missing_indicator():
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(700, 200))
    wide[::2, 7] = np.nan
    model = build_linear_model().fit(wide, np.isnan(wide[:, 7]) + 0.0)
    assert model.feature_importances_[7] > 0.9


@pytest.mark.parametrize(
    ("convert", "expected_type"),
    [
        (lambda frame: frame, pd.DataFrame),
        (pl.from_pandas, pl.DataFrame),
        (lambda frame: dd.from_pandas(frame, npartitions=3), pd.DataFrame),
    ],
)
def test_custom_transformer_receives_the_original_frame(convert, expected_type):
    types = set()

    class RecordingEncoder(OneHotEncoder):
        def transform(self, X):
            types.add(type(X))
            return super().transform(X)

    encoder = build_encoder().set_params(onehotencoder=RecordingEncoder())
    assert build_linear_model(encoder).fit(convert(X), Y).score(convert(X_TEST), Y_TEST) > 0.99
    assert types == {expected_type}


def test_custom_transformer_rejects_categorical_features():
    with pytest.raises(ValueError, match="categorical_features does not apply"):
        build_linear_model(build_encoder(), categorical_features=["load"]).fit(X, Y)


def test_scikit_learn_kernel_map_receives_model_inputs():
    model = build_linear_model(RBFSampler(gamma=0.1)).fit(X.drop(columns="time"), Y)
    assert model.score(X_TEST.drop(columns="time"), Y_TEST) > 0.9


def test_frozen_feature_map_keeps_its_schema():
    feature_map = dl.RandomFourier(64, random_state=0).fit(X)
    model = build_linear_model(FrozenEstimator(feature_map)).fit(X_TEST, Y_TEST)
    assert model.schema_ is feature_map.schema_
    features = feature_map.transform(dd.from_pandas(X, npartitions=2)).compute()
    assert list(features) == feature_map.get_feature_names_out().tolist()
    assert_allclose(features @ model.coef_ + model.intercept_, model.predict(X), atol=1e-3)


@pytest.mark.parametrize(
    "estimator",
    [
        build_linear_model(categorical_features=[1]),
        build_linear_model(dl.RandomFourier(64, categorical_features=[1])),
    ],
)
def test_categorical_features_apply_to_arrays(estimator):
    codes = np.arange(300) % 5
    array = np.column_stack([np.ones(300), codes])
    assert estimator.fit(array, codes % 2).score(array, codes % 2) > 0.99
    assert estimator.schema_.kinds == ["number", "category"]


def test_identifier_does_not_leak_the_target():
    noise = np.random.default_rng(5).normal(size=len(X))
    frame = pd.DataFrame({"pair": (np.arange(len(X)) // 2).astype(str), "load": X["load"]})
    model = build_linear_model().fit(frame, noise)
    assert model.predict(frame).std() < 0.2
    with pytest.raises(ValueError, match="only identifiers"):
        model.fit(pd.DataFrame({"id": np.arange(len(X)).astype(str)}), noise)


def test_complete_array_takes_no_schema_pass_and_imputes_later(monkeypatch):
    monkeypatch.delattr(inference, "infer_schema")
    array = np.column_stack([Y, Y**2])
    model = build_linear_model().fit(da.from_array(array, 100), Y)
    assert_allclose(model.predict([[np.nan, 1]]), model.predict([[Y.mean(), 1]]))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_nan_outside_the_driver_sample_restarts_the_fit(convert, monkeypatch, tmp_path):
    monkeypatch.setattr(Engine, "_fits_in_memory", lambda self: False)
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 100)
    monkeypatch.setattr(
        "distlearn.engine.driver_sample.draw_sample_indices", lambda *_: np.arange(200)
    )
    array, y = (
        np.where(np.arange(700) < 690, Y, np.nan)[:, None],
        np.where(np.arange(700) < 690, Y, 9),
    )
    model = build_linear_model(alpha=1e-6, checkpoint=tmp_path).fit(convert(array), y)
    assert_allclose(model.predict(convert(array)), y, atol=0.01)
    assert_array_equal(clone(model).fit(convert(array), y).coef_, model.coef_)


def test_partial_fit_keeps_the_schema_between_refits():
    online = build_linear_model().partial_fit(X[:500], Y[:500])
    schema = online.schema_
    online.partial_fit(X[500:].astype({"region": "category"}), Y[500:])
    assert online.schema_ is schema
    assert online.score(X_TEST, Y_TEST) > 0.9


def test_search_compares_encodings():
    grid = {"transformer": ["passthrough", build_encoder()]}
    search = dl.StreamingSearch(build_linear_model(), grid, cv=3, random_state=0).fit(X, Y)
    assert (search.cv_results_["mean_test_score"] > [0.9, 0.99]).all()
    assert search.schema_.is_raw
    assert search.score(X_TEST, Y_TEST) > 0.99


def test_search_hides_validation_targets_from_target_statistics():
    y = X["shop"].astype(int) % 2 + 0.0
    search = dl.StreamingSearch(build_linear_model(), {"alpha": [1e-6]}, cv=GroupKFold(2))
    assert search.fit(X, y, groups=X["shop"]).best_score_ < 0.1
    search.set_params(cv=list(GroupKFold(2).split(X, groups=X["shop"])))
    assert search.fit(X, y).best_score_ < 0.1
    assert search.score(X, y) > 0.99
