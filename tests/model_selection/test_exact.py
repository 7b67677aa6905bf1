"""Trials that are solved and scored from the normal equations."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold

import distlearn as dl
from distlearn.data.block import Block
from distlearn.model_selection.folds import build_uniform_folds
from tests.model_selection.support import (
    ALPHAS,
    get_split_scores,
    make_search,
)
from tests.support import make_nonlinear_regression


def test_exact_scores_match_ridge_on_sorted_rows_with_large_mean(small_driver_sample):
    X, y = make_nonlinear_regression(5000)
    X, Y = X[y.argsort()], 1e6 + np.column_stack([y, X[:, 0] + y])[y.argsort()]
    fitted = make_search(dl.RandomFeatureRegressor("passthrough")).fit(X, Y)
    for fold, scores in zip(build_uniform_folds(3, 0.1, 0), get_split_scores(fitted), strict=True):
        train, test = (side.compute_block_mask(Block(X)) for side in fold[:2])
        ridges = [Ridge(alpha * train.sum()).fit(X[train], Y[train]) for alpha in ALPHAS["alpha"]]
        np.testing.assert_allclose(scores, [r.score(X[test], Y[test]) for r in ridges], atol=1e-8)
    assert fitted.n_passes_ == 1


def test_exact_search_resolves_collinear_columns_or_warns():
    rng = np.random.default_rng(0)
    start, duration = 3e7 * rng.random(1000), 60 * rng.random(1000)
    X, y = 1.7e9 + np.c_[start, start + duration], duration / 60 + 0.03 * rng.normal(size=1000)
    model, alphas = dl.RandomFeatureRegressor("passthrough"), np.array([1e-6, 1, 100])
    fitted = make_search(model, {"alpha": alphas}, cv=KFold(4)).fit(X, y)
    exact = GridSearchCV(Ridge(solver="svd"), {"alpha": 750 * alphas}, cv=KFold(4)).fit(X, y)
    assert get_split_scores(fitted) == pytest.approx(get_split_scores(exact), abs=1e-3)
    assert fitted.n_passes_ == 1
    with pytest.warns(ConvergenceWarning, match="In 3 of 3 fits"):
        make_search(model, {"alpha": [1e-6]}, refit=False).fit(X + 1000 * start[:, None], y)


def fit_both_searches(X, y, sample_weight=None, scoring=None, **parameters):
    """Return the split scores of StreamingSearch and of GridSearchCV."""
    model = dl.RandomFeatureRegressor("passthrough", **parameters)
    options = {"cv": KFold(3), "scoring": scoring, "refit": False}
    searches = make_search(model, **options), GridSearchCV(model, ALPHAS, **options)
    return [get_split_scores(each.fit(X, y, sample_weight=sample_weight)) for each in searches]


def test_validation_fold_without_weight_scores_nan():
    X, y = make_nonlinear_regression(90)
    search = make_search(dl.RandomFeatureRegressor("passthrough"), cv=KFold(3), refit=False)
    scores = get_split_scores(search.fit(X, y, np.arange(90) >= 30))
    assert np.isnan(scores[0]).all()
    expected = get_split_scores(search.set_params(cv=KFold(2)).fit(X[30:], y[30:]))
    np.testing.assert_allclose(scores[1:], expected, atol=1e-9)


@pytest.mark.parametrize("constant", [0, 0.1, 1e9 / 7])
def test_constant_target_scores_one(constant):
    X, _ = make_nonlinear_regression(90)
    search = make_search(dl.RandomFeatureRegressor("passthrough"), refit=False)
    np.testing.assert_array_equal(get_split_scores(search.fit(X, np.full(90, constant))), 1)


@pytest.mark.parametrize("constant", [0.5, 2.0**27])
def test_scores_match_separate_fits_when_one_fold_is_constant(constant):
    X, y = make_nonlinear_regression(90)
    y[:30] = constant
    np.testing.assert_allclose(*fit_both_searches(X, y), rtol=1e-6)


@pytest.mark.parametrize("scoring", ["r2", "neg_mean_squared_error"])
@pytest.mark.parametrize("mean", [1e3, 1e7])
def test_scores_match_separate_fits_with_large_mean_and_no_intercept(scoring, mean):
    X, y = make_nonlinear_regression(90)
    scores = fit_both_searches(X, y + mean, scoring=scoring, fit_intercept=False)
    np.testing.assert_allclose(*scores, rtol=1e-6)


@pytest.mark.parametrize("shift", [1e9, [1e9, 0, 0, 0]], ids=["all columns", "one column"])
def test_scores_match_svd_with_huge_means_and_no_intercept(shift):
    X, y = make_nonlinear_regression(300)
    X, y = X + shift, y + 1e9
    ridge, grid = (
        Ridge(solver="svd", fit_intercept=False),
        {"alpha": 200 * np.array(*ALPHAS.values())},
    )
    expected = get_split_scores(GridSearchCV(ridge, grid, cv=KFold(3)).fit(X, y))
    for scores in fit_both_searches(X, y, fit_intercept=False):
        np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_scores_match_separate_fits_with_duplicate_and_constant_columns():
    X, y = make_nonlinear_regression(90)
    sample_weight = 1e60 * np.random.default_rng(0).uniform(0.5, 2, 90)
    scores = fit_both_searches(np.c_[X, X, np.ones(90)], np.c_[y, X[:, 0] + y], sample_weight)
    np.testing.assert_allclose(*scores, atol=1e-7)
