"""Any scikit-learn transformer inside an estimator."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import kernel_approximation, preprocessing
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import RBFSampler
from sklearn.pipeline import make_pipeline

from distlearn import Nystroem, RandomFourier
from tests.linear_support import (
    assert_at_minimum,
    compute_features,
    make_classifier,
    make_regressor,
    shrink_driver_sample,
)
from tests.support import make_nonlinear_classification, make_nonlinear_regression

TRANSFORMERS = {
    "fourier": RandomFourier(33, kernel="matern"),
    "nystroem": Nystroem(33),
    "sampler": RBFSampler(gamma=0.3, n_components=33),
    "sklearn nystroem": kernel_approximation.Nystroem(n_components=33),
    "polynomial nystroem": kernel_approximation.Nystroem("poly", n_components=20),
    "polynomial": preprocessing.PolynomialFeatures(3),
    "pipeline": make_pipeline(preprocessing.StandardScaler(), RBFSampler(n_components=33)),
    "fourier pipeline": make_pipeline(preprocessing.RobustScaler(), RandomFourier(33)),
    "sparse": preprocessing.SplineTransformer(sparse_output=True),
    "trees": RandomTreesEmbedding(3, max_depth=3),
    "supervised": SelectKBest(f_regression, k=2),
    "frames": preprocessing.StandardScaler().set_output(transform="pandas"),
    "fourier frames": RandomFourier(33).set_output(transform="pandas"),
    "passthrough": "passthrough",
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_model_is_linear_in_any_transformer_output(name, monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_nonlinear_regression(3000)
    model = make_regressor(transformer=TRANSFORMERS[name], solver="lbfgs").fit(X, y)
    assert_allclose(
        model.predict(X), compute_features(model, X) @ model.coef_ + model.intercept_, atol=1e-3
    )
    assert_at_minimum(model, X, y)
    assert_array_equal(clone(model).fit(X, y).coef_, model.coef_)
    assert not hasattr(TRANSFORMERS[name], "n_features_in_")


@pytest.mark.parametrize("name", ["sampler", "sklearn nystroem"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-6)])
def test_scikit_learn_maps_use_fused_kernel(name, dtype, tolerance, monkeypatch):
    X, y = make_nonlinear_regression(500)
    X += 1000
    with monkeypatch.context() as patch:
        patch.setattr(type(TRANSFORMERS[name]), "transform", lambda *_: pytest.fail("not fused"))
        model = make_regressor(transformer=TRANSFORMERS[name], dtype=dtype).fit(X, y)
        predictions = model.predict(X)
    assert_allclose(
        predictions, compute_features(model, X) @ model.coef_ + model.intercept_, atol=tolerance
    )


def test_subclass_transform_is_not_replaced():
    class DoubledSampler(RBFSampler):
        def transform(self, X):
            return 2 * super().transform(X)

    X, y = make_nonlinear_regression(200)
    assert_at_minimum(make_regressor(transformer=DoubledSampler(n_components=20)).fit(X, y), X, y)


def test_estimator_seeds_only_unseeded_transformer():
    X, y = make_nonlinear_regression(50)

    def fit_frequencies(transformer_seed, estimator_seed):
        model = make_regressor(
            transformer=RandomFourier(8, random_state=transformer_seed), random_state=estimator_seed
        )
        return model.fit(X, y).transformer_.random_weights_

    assert_array_equal(fit_frequencies(5, 0), fit_frequencies(5, 1))
    assert not np.allclose(fit_frequencies(None, 0), fit_frequencies(None, 1))


@pytest.mark.parametrize("name", ["fourier", "sampler", "pipeline"])
def test_frozen_transformer_is_not_refitted(name):
    X, y = make_nonlinear_regression(200)
    fitted = clone(TRANSFORMERS[name]).fit(3 * X[:50])
    expected = fitted.transform(X)
    model = clone(make_regressor(transformer=FrozenEstimator(fitted))).fit(X, y)
    assert_array_equal(fitted.transform(X), expected)
    assert_allclose(model.predict(X), expected @ model.coef_ + model.intercept_, atol=1e-3)


def test_supervised_transformer_receives_original_labels():
    class LabelRecorder(preprocessing.StandardScaler):
        def fit(self, X, y):
            self.labels_ = set(y)
            return super().fit(X)

    X, codes = make_nonlinear_classification(100)
    model = make_classifier(transformer=LabelRecorder()).fit(X, np.array(["a", "b", "c"])[codes])
    assert model.transformer_.labels_ == {"a", "b", "c"}


def test_transformer_can_select_columns_by_name():
    X, y = make_nonlinear_regression(200)
    frame = pd.DataFrame(X, columns=list("abcd"))
    transformer = make_column_transformer((preprocessing.PolynomialFeatures(), ["b", "c"]))
    assert_at_minimum(make_regressor(transformer=transformer).fit(frame, y), frame, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["fourier", "sampler", "polynomial"])
def test_fitted_transformer_accepts_training_frame(name):
    X, y = make_nonlinear_regression(200)
    frame = pd.DataFrame(X, columns=list("abcd"))
    assert_at_minimum(make_regressor(transformer=TRANSFORMERS[name]).fit(frame, y), frame, y)


def test_third_party_transformer_runs_on_worker_processes(client):
    X, y = make_nonlinear_regression(500)
    model = make_regressor(transformer=TRANSFORMERS["pipeline"]).fit(da.from_array(X, 100), y)
    assert_at_minimum(model, X, y)
