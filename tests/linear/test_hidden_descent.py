"""Ill-conditioned fits reach the minimum, or report that they did not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from distlearn.linalg.factors import SpectralFactor
from tests.linear_support import (
    assert_at_minimum,
    make_classifier,
    make_regressor,
    shrink_driver_sample,
)


def make_intervals(row_count, resolution):
    """Return start and end times, whose difference is `resolution` times their spread."""
    rng = np.random.default_rng(0)
    start, duration = 1.6e9 + 1e7 * rng.random(row_count), rng.random(row_count)
    X = np.c_[start, start + 1e7 * resolution * duration, rng.normal(size=row_count)]
    return X, duration + 0.02 * rng.normal(size=row_count)


@pytest.mark.parametrize("resolution", [1e-8, 1e-10])
@pytest.mark.parametrize("solver", ["auto", "sgd", "wgd"])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_solver_resolves_collinear_columns(resolution, solver, is_sampled, monkeypatch):
    if is_sampled:
        shrink_driver_sample(monkeypatch)
    X, y = make_intervals(1500, resolution)
    model = make_regressor(transformer="passthrough", alpha=0, solver=solver).fit(X, y)
    assert model.converged_
    assert model.score(X, y) > 0.99


def test_classifier_resolves_collinear_columns():
    X, y = make_intervals(1000, 1e-9)
    model = make_classifier(transformer="passthrough", alpha=1e-12).fit(X, y > 0.5)
    assert model.converged_
    assert model.score(X, y > 0.5) > 0.97


@pytest.mark.parametrize("shape", [(40, 150), (150, 40)])
def test_solver_fits_other_rows_beside_extreme_row(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    X[7] *= 1e9
    coef = rng.normal(size=shape[1])
    y = X @ (coef - X[7] * (X[7] @ coef) / (X[7] @ X[7]))
    model = make_regressor(transformer="passthrough", alpha=1e-4).fit(X, y)
    assert model.converged_
    assert model.score(X, y) > 0.9999


def test_lasso_reports_hidden_descent():
    X = np.random.default_rng(0).normal(size=(500, 4))
    model = make_regressor(transformer="passthrough", l1_ratio=1, fit_intercept=False)
    with pytest.warns(ConvergenceWarning):
        assert not model.fit(X + 1e9, X[:, 2] - X[:, 3]).converged_


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_redundant_columns_converge_with_small_coefficients(l1_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    X, y = np.c_[X, X, X.sum(axis=1)], X[:, 0] + rng.normal(size=500)
    model = make_regressor(transformer="passthrough", alpha=1e-14, l1_ratio=l1_ratio, solver="sgd")
    assert model.fit(X, y).converged_
    assert np.abs(model.coef_).max() < 2


@pytest.mark.parametrize("column_count", [50, 3000])
def test_constant_column_in_sparse_rows_changes_nothing(column_count):
    X = sparse.random_array((400, column_count), density=10 / column_count, rng=0, format="csr")
    y = X @ np.random.default_rng(0).normal(size=column_count) > 0
    model = make_classifier(transformer="passthrough", alpha=1e-3)
    expected = model.fit(X, y).predict_proba(X)
    X = sparse.hstack([np.full((400, 1), 1.6e9), X], format="csr")
    assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=0.02)


@pytest.mark.parametrize("solver", ["auto", "sgd", "wgd"])
def test_poisson_fit_recovers_from_overflowing_step(solver):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=3000), np.arange(3000) < 3]
    y = rng.poisson(np.exp(6 * X[:, 1]))
    model = make_regressor(transformer="passthrough", loss="poisson", solver=solver)
    assert_at_minimum(model.fit(X, y), X, y)


@given(row_count=st.integers(1, 9), column_count=st.integers(1, 9), seed=st.integers(0, 99))
def test_spectral_factor_whitens_matrix(row_count, column_count, seed):
    rng, identity = np.random.default_rng(seed), np.eye(column_count)
    rows = rng.normal(size=(row_count, column_count)) * 10 ** rng.uniform(-1, 1, column_count)
    factor, matrix = SpectralFactor(rows, 0.1), rows.T @ rows + 0.1 * identity
    steps = factor.unwhiten_steps(identity)
    assert_allclose(factor.whiten_gradients(steps @ matrix), identity, atol=1e-9)
    assert_allclose(factor.whiten_steps(steps), identity, atol=1e-9)
