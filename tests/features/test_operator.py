"""Each operator's fused computations, against NumPy on its explicit features."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn.preprocessing import PolynomialFeatures, SplineTransformer

import distlearn as dl
from distlearn.data.block import Block, to_dense
from distlearn.features.wrappers import (
    AugmentedOperator,
    LinearMapOperator,
    PreprocessedOperator,
    StandardizedOperator,
    TransformerOperator,
)
from distlearn.losses import SoftmaxLoss, SquaredLoss
from tests.support import make_nonlinear_regression

X, y = make_nonlinear_regression(90)
MATRIX = np.random.default_rng(0).uniform(0.1, 1, (3, 20))


def build_fused(map_class=dl.RandomFourier):
    return map_class(20, random_state=0).fit(X, y).build_operator("float64")


def build_tiled(transformer):
    return replace(TransformerOperator.from_example(transformer, X), tile_row_count=16)


BUILDERS = {
    "fourier": build_fused,
    "structured": lambda: build_fused(dl.StructuredFourier),
    "nystroem": lambda: build_fused(dl.Nystroem),
    "adaptive": lambda: build_fused(dl.AdaptiveFourier),
    "passthrough": lambda: build_tiled(None),
    "transformer": lambda: build_tiled(PolynomialFeatures().fit(X)),
    "sparse": lambda: build_tiled(SplineTransformer(sparse_output=True).fit(X)),
    "preprocessed": lambda: PreprocessedOperator(build_fused(), np.tanh, 16),
    "linear map": lambda: LinearMapOperator(build_fused(), MATRIX),
    "augmented": lambda: AugmentedOperator(build_fused(), MATRIX),
    "standardized": lambda: StandardizedOperator(build_fused(), MATRIX[:2]),
}


@pytest.fixture(scope="module", params=BUILDERS)
def operator(request):
    return BUILDERS[request.param]()


def compute_dense_features(operator, X):
    features = operator.compute_features(X)
    assert sparse.issparse(features) == operator.is_sparse
    assert features.shape == (len(X), operator.feature_count)
    return to_dense(features)


@settings(max_examples=8)
@given(row_count=st.integers(1, 90), model_count=st.integers(1, 2), has_labels=st.booleans())
def test_loss_gradient_matches_features(operator, row_count, model_count, has_labels):
    rng = np.random.default_rng(row_count)
    sample_weight = rng.uniform(0.1, 3, row_count)
    parameters = rng.normal(size=(3 * model_count, operator.feature_count + 1))
    design = np.c_[compute_dense_features(operator, X[:row_count]), np.ones(row_count)]
    raw = (design @ parameters.T).reshape(row_count, model_count, 3)
    if has_labels:
        loss, targets = SoftmaxLoss(has_labels=True), 1.0 * rng.integers(3, size=(row_count, 1))
        is_target = targets[:, None] == np.arange(3)
        values = -special.log_softmax(raw, axis=2) * is_target
        derivatives = special.softmax(raw, axis=2) - is_target
    else:
        loss, targets = SquaredLoss(), rng.normal(size=(row_count, 3))
        derivatives = raw - targets[:, None]
        values = derivatives**2 / 2

    block = Block(X[:row_count], targets, sample_weight)
    losses, gradient = operator.compute_loss_gradient(block, parameters, loss, model_count)
    assert_allclose(operator.predict_raw(block.X, parameters), design @ parameters.T, atol=1e-9)
    assert_allclose(losses, sample_weight @ values.sum(axis=2), rtol=1e-9, atol=1e-9)
    expected = (sample_weight * derivatives.reshape(row_count, -1).T) @ design
    assert_allclose(gradient, expected, rtol=1e-9, atol=1e-8)


@settings(max_examples=8)
@given(
    row_count=st.integers(1, 90),
    weight_scale=st.sampled_from([1e-60, 1, 1e60]),
    is_diagonal=st.booleans(),
)
def test_hessian_moments_match_features(operator, row_count, weight_scale, is_diagonal):
    weights = np.random.default_rng(row_count).uniform(0.1, 3, row_count)
    weights[1::5] = 0
    features = compute_dense_features(operator, X[:row_count])
    mean = np.average(features, axis=0, weights=weights)
    scatter = weights * (features - mean).T @ (features - mean)

    block = Block(X[:row_count], y[:row_count, None], weight_scale * weights)
    moments = operator.compute_hessian_moments(block, 0.0, is_diagonal)
    assert moments.weight_sum / weight_scale == pytest.approx(weights.sum())
    assert_allclose(moments.mean, mean, atol=1e-10)
    expected = scatter.diagonal() if is_diagonal else scatter
    assert_allclose(moments.scatter / weight_scale, expected, atol=1e-9)
