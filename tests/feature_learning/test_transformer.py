"""AdaptiveFourier as a transformer."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import distlearn as dl
from distlearn.data.block import Block
from distlearn.features.wrappers import ConcatenatedOperator
from distlearn.losses import SquaredLoss
from tests.support import make_nonlinear_classification, make_nonlinear_regression


def make_adaptive(n_components=192):
    return dl.AdaptiveFourier(n_components, random_state=0)


@pytest.fixture(scope="module")
def fitted_map():
    """900 rows are enough for a network beside the Gaussian process."""
    return make_adaptive().fit(*make_nonlinear_regression(900))


@parametrize_with_checks([dl.AdaptiveFourier()])
def test_transformer_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("row_count", [60, 900])
@pytest.mark.parametrize("n_components", [1, 7, 200])
def test_output_has_n_components_varying_columns(row_count, n_components):
    X, y = make_nonlinear_classification(row_count)
    features = make_adaptive(n_components).fit_transform(X, y)
    assert features.shape == (row_count, n_components)
    assert features.std(axis=0).min() > 1e-9


@pytest.mark.parametrize("n_components", [0, 2.5, "many", None])
def test_invalid_n_components_is_rejected(n_components):
    with pytest.raises(ValueError, match="n_components"):
        make_adaptive(n_components).fit(*make_nonlinear_regression(20))


def test_missing_target_error_names_row():
    X, y = make_nonlinear_regression(50)
    y[31] = np.nan
    with pytest.raises(ValueError, match="y contains NaN in row 31"):
        make_adaptive().fit(X, y)


def test_features_work_with_scikit_learn_ridge(fitted_map):
    (X, y), (X_test, y_test) = (make_nonlinear_regression(900, seed=seed) for seed in range(2))
    ridge = Ridge(0.1).fit(fitted_map.transform(X), y)
    assert ridge.score(fitted_map.transform(X_test), y_test) > 0.95


@pytest.mark.parametrize("offset", [0, 1e3, -1e5])
def test_constant_feature_replaces_intercept(offset):
    (X, y), (X_test, y_test) = (
        make_nonlinear_regression(300),
        make_nonlinear_regression(500, seed=1),
    )
    model = dl.RandomFeatureRegressor(make_adaptive(), fit_intercept=False).fit(X, y + offset)
    assert np.ptp(model.transformer_.transform(X), axis=0).min() == 0
    assert model.intercept_ == 0
    assert model.score(X_test, y_test + offset) > 0.8


@pytest.mark.parametrize(
    "map_class", [dl.AdaptiveFourier, dl.RandomFourier, dl.StructuredFourier, dl.Nystroem]
)
def test_oversized_map_is_rejected_before_any_read(map_class):
    unreadable = da.ones((10**7, 4), chunks=-1).map_blocks(lambda chunk: 1 / 0, dtype=float)
    with pytest.raises(MemoryError, match=r"4 columns need about [\d,.]+ GiB.*n_components"):
        map_class(10**11).fit(unreadable, unreadable[:, 0])


def test_features_are_independent_of_label_type():
    X, y = make_nonlinear_classification(100)
    expected = make_adaptive().fit_transform(X, y)
    names = np.array(["a", "b", "c"])[y]
    for labels in (names, names.astype(object), list(names), 10 * y - 3):
        np.testing.assert_array_equal(make_adaptive().fit_transform(X, labels), expected)


def test_integers_with_many_values_are_regression_targets():
    X, y = make_nonlinear_regression(200)
    counts = np.rint(100 * y)
    as_integers = make_adaptive().fit_transform(X, counts.astype(int))
    np.testing.assert_array_equal(as_integers, make_adaptive().fit_transform(X, counts))


def test_lazy_input_gives_same_features_lazily(client, fitted_map):
    X, y = make_nonlinear_regression(900)
    lazy = da.from_array(X, chunks=(250, 4))
    features = make_adaptive().fit(lazy, da.from_array(y, chunks=400)).transform(lazy)
    assert isinstance(features, da.Array)
    np.testing.assert_allclose(features.compute(), fitted_map.transform(X), atol=1e-12)


def test_sparse_and_dense_input_give_same_features():
    X, y = make_nonlinear_regression(200)
    X[np.abs(X) < 0.7] = 0
    from_sparse = make_adaptive().fit_transform(sparse.csr_array(X), y)
    np.testing.assert_allclose(from_sparse, make_adaptive().fit_transform(X, y), atol=1e-3)


def test_features_are_independent_of_thread_count_and_pickling():
    X, y = make_nonlinear_classification(1000)
    with threadpool_limits(1):
        expected = make_adaptive().fit(X, y).transform(X)
    with threadpool_limits(2):
        fitted = pickle.loads(pickle.dumps(make_adaptive().fit(X, y)))
    np.testing.assert_array_equal(fitted.transform(X), expected)


def test_operator_matches_its_features(monkeypatch, fitted_map):
    monkeypatch.setattr(ConcatenatedOperator, "tile_row_count", 256)
    X, y = make_nonlinear_regression(900)
    operator = fitted_map.build_operator("float64")
    coef, features = np.random.default_rng(0).normal(size=(1, 192)), operator.compute_features(X)
    raw, parameters = features @ coef.T + 1, np.c_[coef, 1]
    np.testing.assert_allclose(operator.predict_raw(X, parameters), raw, atol=1e-9)
    block = Block(X, y[:, None], np.ones(900))
    _, gradient = operator.compute_loss_gradient(block, parameters, SquaredLoss(), 1)
    np.testing.assert_allclose(gradient[:, :-1], (raw - block.y).T @ features, atol=1e-6)


@settings(max_examples=15)
@given(
    row_count=st.sampled_from([1, 2, 3, 12, 40, 820]),
    kinds=st.lists(
        st.sampled_from(["constant", "flag", "tail", "huge", "tiny"]), min_size=1, max_size=4
    ),
    constant_y=st.booleans(),
)
def test_degenerate_columns_give_finite_predictions(row_count, kinds, constant_y):
    rng = np.random.default_rng(0)
    columns = {
        "constant": np.full(row_count, 7.0),
        "flag": np.arange(row_count) == 1,
        "tail": rng.standard_cauchy(row_count) ** 3,
        "huge": 1e18 + 1e9 * rng.normal(size=row_count),
        "tiny": 1e-30 * rng.normal(size=row_count),
    }
    X = np.column_stack([columns[map_class] for map_class in kinds])
    y = np.full(row_count, 0.1) if constant_y else rng.normal(size=row_count)
    predictions = dl.RandomFeatureRegressor(make_adaptive(), random_state=0).fit(X, y).predict(X)
    assert np.mean((predictions - y) ** 2) <= y.var() * (1 + 1e-4) + 1e-12
