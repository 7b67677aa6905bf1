"""RandomFourier and Nystroem as transformers."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

from distlearn import Nystroem, RandomFourier
from tests.linear_support import (
    make_regressor,
)
from tests.support import make_nonlinear_regression

each_feature_map = pytest.mark.parametrize("map_class", [RandomFourier, Nystroem])


@pytest.mark.parametrize(
    ("parameters", "compute_kernel"),
    [
        ({"kernel": "rbf"}, lambda U: rbf_kernel(U, gamma=0.2)),
        ({"kernel": "laplacian"}, lambda U: laplacian_kernel(U, gamma=0.2)),
        ({"kernel": "matern", "nu": 0.5}, Matern(0.4**-0.5, nu=0.5)),
        ({"kernel": "matern", "nu": 2.5}, Matern(0.4**-0.5, nu=2.5)),
    ],
)
@pytest.mark.parametrize("standardize", [True, False])
def test_fourier_features_approximate_kernel(parameters, compute_kernel, standardize):
    X = make_nonlinear_regression(30)[0] * [0.5, 1, 2, 3] + 100
    Z = RandomFourier(20_000, gamma=0.2, standardize=standardize, random_state=0, **parameters)
    Z = Z.fit_transform(X)
    assert_allclose(Z @ Z.T, compute_kernel(X / X.std(axis=0) if standardize else X), atol=0.03)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "matern"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-3)])
def test_fourier_features_match_fitted_attributes(kernel, dtype, tolerance):
    X = make_nonlinear_regression(50)[0].astype(dtype)
    fitted = RandomFourier(70, kernel=kernel, random_state=0).fit(X)
    angles = (X - fitted.mean_) / fitted.scale_ @ fitted.random_weights_ + fitted.random_offset_
    assert fitted.transform(X).dtype == dtype
    assert_allclose(fitted.transform(X), np.sqrt(2 / 70) * np.cos(angles), atol=tolerance)


@pytest.mark.parametrize(
    ("feature_count", "projection_count"), [(64, 64), (65, 64), (200, 128), (1024, 512)]
)
def test_fourier_feature_pairs_share_projections(feature_count, projection_count):
    fitted = RandomFourier(feature_count, random_state=0).fit(make_nonlinear_regression(50)[0])
    assert fitted.build_operator("float32").compiled.packed.weights[:, 0].size == projection_count
    fitted.random_weights_[0, -1] += 1
    assert fitted.build_operator("float32").compiled.packed.weights[:, 0].size >= feature_count


def test_fourier_frequencies_have_full_rank():
    X = np.random.default_rng(0).normal(size=(50, 200))
    assert np.linalg.matrix_rank(RandomFourier(256, random_state=0).fit(X).random_weights_) == 200


def test_nystroem_with_all_rows_as_centers_is_exact():
    X = make_nonlinear_regression(30)[0] * [0.5, 1, 2, 3] + 100
    Z = Nystroem(100, gamma=0.2).fit_transform(X)
    assert Z.shape == (30, 30)
    assert_allclose(Z @ Z.T, rbf_kernel(X / X.std(axis=0), gamma=0.2), atol=1e-4)


def test_nystroem_centers_cover_sorted_rows():
    X = da.arange(100_000.0, chunks=10_000)[:, None]
    centers = Nystroem(200, random_state=0).fit(X).components_
    assert np.histogram(centers, 10, (0, 100_000))[0].min() >= 8


@each_feature_map
def test_automatic_gamma_follows_data_scale(map_class):
    X, _ = make_nonlinear_regression(300)
    small, large = (map_class(8, standardize=False, random_state=0).fit(s * X) for s in (1, 1000))
    assert small.gamma_ == pytest.approx(1e6 * large.gamma_)


@each_feature_map
def test_lazy_and_sparse_input_give_same_features(map_class):
    X = make_nonlinear_regression(200)[0].clip(0)
    expected = map_class(20, random_state=0).fit_transform(X)
    lazy = map_class(20, random_state=0).fit_transform(da.from_array(X, (70, 3)))
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), expected, atol=1e-9)
    assert_allclose(
        map_class(20, random_state=0).fit_transform(sparse.csr_array(X)), expected, atol=1e-9
    )


@each_feature_map
def test_feature_maps_handle_constant_columns_and_duplicate_rows(map_class):
    X, y = make_nonlinear_regression(10)
    X, y = np.column_stack([X, np.full(10, 0.1)]).repeat(30, axis=0), y.repeat(30)
    assert make_regressor(transformer=map_class(100), alpha=1e-7).fit(X, y).score(X, y) > 0.999
