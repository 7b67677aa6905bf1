"""Feature importances."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, PolynomialFeatures

import distlearn as dl
from distlearn.inspection import importances
from tests.inspection.support import make_regressor
from tests.support import make_nonlinear_classification, make_nonlinear_regression


def test_importances_are_total_effects():
    X, y = make_nonlinear_regression(40_000)
    effects = np.array([0.5, 0.25, 0.25, 0])  # of sin(2a) + bc/2
    actual = make_regressor(512).fit(X, y).feature_importances_
    np.testing.assert_allclose(actual, effects, atol=0.05)


@given(st.lists(st.integers(-20, 20), min_size=4, max_size=4), st.booleans())
def test_importances_are_invariant_to_column_scale(powers, passthrough):
    X, y = make_nonlinear_regression(200)
    model = dl.RandomFeatureRegressor("passthrough", alpha=0) if passthrough else make_regressor(32)
    expected = model.fit(X, y).feature_importances_
    actual = model.fit((X + 5) * 2.0 ** np.array(powers), y).feature_importances_
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize(
    "model",
    [
        dl.RandomFeatureClassifier(dl.Nystroem(64), alpha=1e-3),
        dl.RandomFeatureClassifier(PolynomialFeatures(), alpha=1e-3, loss="hinge"),
        dl.SGDClassifier(dl.RandomFourier(64), alpha=1e-3, normalize=True),
        dl.SGDRegressor("passthrough", alpha=1e-3, batch_size=1, max_iter=3, tol=None),
    ],
)
def test_importances_exist_for_all_linear_models(model):
    X, y = make_nonlinear_classification(1500)
    X = np.c_[X, np.ones(1500)]
    actual = model.set_params(random_state=0).fit(X, y).feature_importances_
    assert actual.sum() == pytest.approx(1)
    assert actual[0] > 0.25 and 0 <= actual[3] < 0.1 and actual[4] < 1e-9
    state = pickle.dumps(model)
    assert sum(row.tobytes() in state for row in X) <= 64  # only Nystroem's centers


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_importances_include_rare_category(container):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=20_000), rng.random((20_000, 2)) < [0.04, 0.5]])
    y = X[:, 0] + X[:, 1] / X[:, 1].std()
    actual = make_regressor(256).fit(container(X), y).feature_importances_
    np.testing.assert_allclose(actual, [0.5, 0.5, 0], atol=0.12)


@pytest.mark.parametrize("transformer", ["passthrough", MaxAbsScaler()])
def test_importances_of_wide_sparse_input_need_no_swaps(transformer, monkeypatch):
    monkeypatch.setattr(importances, "_compute_total_effects", None)
    X = sparse.random_array((2000, 20_000), density=2e-4, rng=0, format="lil")
    X[:, 7] = y = np.random.default_rng(0).integers(2, size=(2000, 1))
    model = dl.RandomFeatureRegressor(transformer, alpha=1e-3).fit(X.tocsr(), y[:, 0])
    assert model.feature_importances_[7] > 0.5


def test_importances_persist_after_small_partial_fit_batch():
    X, y = make_nonlinear_regression(1000)
    model = make_regressor().partial_fit(X, y)
    previous = model.feature_importances_
    np.testing.assert_allclose(
        model.partial_fit(X[:1], y[:1]).feature_importances_, previous, atol=2e-3
    )
