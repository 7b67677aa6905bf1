"""StructuredFourier, against dense matrix products and RandomFourier."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse
from sklearn.datasets import load_digits
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.linear_model import RidgeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from distlearn import RandomFeatureRegressor, RandomFourier, StructuredFourier
from tests.support import make_nonlinear_regression


def compute_reference_features(fitted, X):
    size = fitted.signs_.shape[2]
    hadamard = linalg.hadamard(size) / np.sqrt(size)
    padded = np.pad((X - fitted.mean_) / fitted.scale_, [(0, 0), (0, size - X.shape[1])])
    blocks = [
        (((padded * a) @ hadamard * b) @ hadamard * c) @ hadamard for a, b, c in fitted.signs_
    ]
    angles = np.hstack(blocks)[:, : fitted.n_components] * fitted.radii_ + fitted.random_offset_
    return np.sqrt(2 / fitted.n_components) * np.cos(angles)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@given(
    row_count=st.sampled_from([1, 3, 33, 70]),
    column_count=st.sampled_from([1, 2, 63, 64, 65, 200, 300, 784]),
    feature_count=st.sampled_from([1, 63, 64, 65, 500, 1100]),
    to_format=st.sampled_from([np.asarray, sparse.csr_array]),
)
def test_features_match_dense_hadamard_products(
    dtype, tolerance, row_count, column_count, feature_count, to_format
):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(80, column_count)) * (rng.random((80, column_count)) < 0.5)).astype(dtype)
    fitted = StructuredFourier(feature_count, random_state=0).fit(to_format(X))
    features = fitted.transform(to_format(X[:row_count]))
    assert features.dtype == dtype
    expected = compute_reference_features(fitted, X[:row_count])
    np.testing.assert_allclose(features, expected, rtol=0, atol=tolerance / np.sqrt(feature_count))


@pytest.mark.parametrize("to_format", [np.asarray, sparse.csr_array])
def test_timestamp_column_keeps_precision_in_float32(to_format):
    X = make_nonlinear_regression(50)[0] + [1.7e9, 0, 0, 0]
    fitted = StructuredFourier(128, random_state=0).fit(X)
    features = fitted.build_operator("float32").compute_features(to_format(X))
    np.testing.assert_allclose(features, compute_reference_features(fitted, X), atol=2e-6)


@pytest.mark.parametrize("column_count", [1, 2, 5, 64, 300])
@pytest.mark.parametrize(
    ("parameters", "compute_kernel"),
    [
        ({}, RBF(2.0)),
        ({"kernel": "matern", "nu": 0.5}, Matern(2.0, nu=0.5)),
        ({"kernel": "matern", "nu": 2.5}, Matern(2.0, nu=2.5)),
    ],
)
def test_inner_products_approximate_kernel(column_count, parameters, compute_kernel):
    # Rows that differ in a single column are the hardest for a structured map.
    random_rows = (
        np.random.default_rng(0).normal(size=(20, column_count)) * 2 / np.sqrt(column_count)
    )
    X = np.vstack([random_rows, np.outer(np.arange(20), np.eye(column_count)[0])])
    feature_count = 2**16
    fitted = StructuredFourier(
        feature_count, gamma=1 / 8, standardize=False, random_state=0, **parameters
    )
    features = fitted.fit_transform(X)
    error = (features @ features.T - compute_kernel(X)) * np.sqrt(feature_count)
    assert np.sqrt(np.mean(error**2)) < 1.3  # independent frequencies give up to 1 on average
    assert abs(error).max() < 5


def test_digits_accuracy_matches_dense_features():
    X, y = load_digits(return_X_y=True)

    def compute_error(map_class, seed):
        features = map_class(500, standardize=False, random_state=seed).fit_transform(X)
        return 1 - RidgeClassifier(0.1).fit(features[::2], y[::2]).score(features[1::2], y[1::2])

    structured, dense = (
        np.mean([compute_error(map_class, seed) for seed in range(20)])
        for map_class in (StructuredFourier, RandomFourier)
    )
    assert structured < dense + 0.004 < 0.03


def test_regression_on_lazy_rows_matches_dense_features():
    X, y = make_nonlinear_regression(6000)
    lazy = da.from_array(X[1000:], (1300, -1)), da.from_array(y[1000:], 1300)
    models = [
        RandomFeatureRegressor(map_class(500), random_state=0).fit(*lazy)
        for map_class in (StructuredFourier, RandomFourier)
    ]
    structured, dense = (model.score(X[:1000], y[:1000]) for model in models)
    assert structured > dense - 0.01 > 0.9
    copy = pickle.loads(pickle.dumps(models[0]))
    np.testing.assert_array_equal(copy.predict(X), models[0].predict(X))


def test_fitted_map_is_small_for_wide_rows():
    X = sparse.random_array((20, 100_000), density=1e-4, format="csr", rng=0)
    fitted = StructuredFourier(4096, random_state=0).fit(X)
    assert len(pickle.dumps(fitted)) < 3e6
    np.testing.assert_allclose(np.square(fitted.transform(X)).sum(axis=1), 1, atol=0.05)


def test_laplacian_kernel_is_rejected():
    with pytest.raises(ValueError, match="kernel must be one of 'rbf', 'matern'"):
        StructuredFourier(kernel="laplacian").fit(np.eye(3))


@parametrize_with_checks([StructuredFourier(70)])
def test_map_passes_scikit_learn_checks(estimator, check):
    check(estimator)
