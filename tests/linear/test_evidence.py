"""All rows correct an alpha that was selected on a few of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distlearn as dl
from distlearn.linear import fit
from tests.linear_support import make_regressor, shrink_driver_sample

ROW_COUNT, RARE_ROW_COUNT = 40_000, 8


@pytest.fixture(autouse=True)
def small_driver_sample(monkeypatch):
    shrink_driver_sample(monkeypatch)


@pytest.fixture
def corrections(monkeypatch):
    factors, compute = [], fit.compute_ridge_correction

    def record_correction(*arguments):
        factors.append(compute(*arguments))
        return factors[-1]

    monkeypatch.setattr(fit, "compute_ridge_correction", record_correction)
    return factors


def make_rare_categories():
    """Return two numeric columns, and three indicators of which each has a few rows."""
    rng, X = np.random.default_rng(0), np.zeros((ROW_COUNT, 5))
    X[:, :2] = rng.normal(size=(ROW_COUNT, 2))
    X[rng.choice(ROW_COUNT, (RARE_ROW_COUNT, 3), replace=False), [2, 3, 4]] = 1
    return X, rng


@pytest.mark.parametrize("slope", [0, 1])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_rare_categories_keep_their_effects(slope, scale):
    X, rng = make_rare_categories()
    coef = np.array([slope, 0, 20, -30, 40])
    y = scale * (X @ coef + 0.2 * rng.normal(size=ROW_COUNT))
    model = make_regressor(transformer="passthrough", alpha="auto").fit(X, y)
    assert_allclose(model.coef_ / scale, coef, atol=0.5)
    expected = make_regressor(transformer="passthrough", alpha=model.alpha_).fit(X, y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-3)


def test_rare_categories_keep_their_effects_on_counts():
    X, rng = make_rare_categories()
    coef = np.array([0, 0, 4, 4, 5])
    model = make_regressor(transformer="passthrough", alpha="auto", loss="poisson")
    assert_allclose(model.fit(X, rng.poisson(np.exp(X @ coef))).coef_, coef, atol=0.2)


@pytest.mark.parametrize("slope", [0, 1])
def test_typical_sample_needs_no_second_solve(slope, corrections):
    X, rng = make_rare_categories()
    make_regressor(alpha="auto").fit(X, slope * np.sin(X[:, 0]) + rng.normal(size=ROW_COUNT))
    assert corrections == [1]


def test_copied_rows_are_not_evidence(corrections):
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(200, 8)), (100, 1)), np.tile(rng.normal(size=200), 100)
    dl.RandomFeatureRegressor(dl.RandomFourier(128), random_state=0).fit(X, y)
    assert corrections == [1]
