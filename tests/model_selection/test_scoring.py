"""The search's scores, its sampled candidates, and its report of missing classes."""

import numpy as np
import pytest
from scipy import stats
from sklearn.model_selection import GridSearchCV, KFold, ParameterSampler

import distlearn as dl
from tests.model_selection.support import (
    get_split_scores,
    make_classifier,
    make_regressor,
    make_search,
)
from tests.support import make_nonlinear_regression

X, VALUES = make_nonlinear_regression(300, noise=0.5)
GRID = {"alpha": [1e-2, 1]}
# The exact solver keeps rounding from reordering the rows.
CLASSIFIER = make_classifier(8, loss="squared", dtype="float64")


@pytest.mark.parametrize(
    ("estimator", "y", "scoring"),
    [
        (CLASSIFIER, VALUES > 0, "roc_auc"),
        (CLASSIFIER, np.digitize(VALUES, [-0.5, 0.5]), "f1_macro"),
        (CLASSIFIER, np.c_[VALUES > 0, VALUES > 1], "average_precision"),
        (make_classifier(8), VALUES > 0, "neg_brier_score"),
        (make_regressor(8, loss="gamma"), np.exp(VALUES), "neg_mean_gamma_deviance"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scores_match_grid_search(estimator, y, scoring):
    options = {"cv": KFold(2), "scoring": scoring, "refit": False}
    searches = make_search(estimator, GRID, **options), GridSearchCV(estimator, GRID, **options)
    np.testing.assert_allclose(*(get_split_scores(each.fit(X, y)) for each in searches), atol=2e-3)


def test_pinball_score_matches_evaluate_model():
    model = make_regressor(8, loss="quantile", quantile=[0.2, 0.9], alpha=0.01)
    name, split = "neg_mean_pinball_loss", (np.arange(200), np.arange(200, 300))
    search = make_search(model, {}, cv=[split], scoring=name).fit(X, VALUES)
    expected = dl.evaluate_model(model.fit(X[:200], VALUES[:200]), X[200:], VALUES[200:], name)
    assert search.best_score_ == pytest.approx(expected[name], rel=0.01)
    assert dl.evaluate_model(search, X, VALUES)["r2"] == search.score(X, VALUES)
    with pytest.raises(ValueError, match="different losses"):
        search.set_params(param_grid={"quantile": [0.1, 0.5]}).fit(X, VALUES)


@pytest.mark.parametrize(
    ("grid", "scoring"),
    [
        ({"loss": ["squared", "poisson"]}, "r2"),
        ({"loss": ["tweedie"], "power": [1.2, 1.8]}, "neg_mean_poisson_deviance"),
        ({"loss": ["poisson"]}, "neg_loss"),
    ],
)
def test_scores_with_offset_match_separate_fits(grid, scoring):
    rng, model = np.random.default_rng(0), make_regressor(8, alpha=0.05)
    offset = rng.uniform(0, 2, 300)
    y, (train, test) = rng.poisson(np.exp(VALUES / 2 + offset)), np.split(np.arange(300), [200])
    search = make_search(model, grid, cv=[(train, test)], scoring=scoring).fit(X, y, offset=offset)
    name, factor = ("neg_mean_poisson_deviance", 0.5) if scoring == "neg_loss" else (scoring, 1)
    for parameters, score in zip(
        search.cv_results_["params"], *get_split_scores(search), strict=True
    ):
        model.set_params(**parameters).fit(X[train], y[train], offset=offset[train])
        expected = dl.evaluate_model(model, X[test], y[test], name, offset=offset[test])[name]
        assert score == pytest.approx(factor * expected, rel=0.01)
    model.set_params(**search.best_params_).fit(X, y, offset=offset)
    assert search.score(X, y, offset=offset) == model.score(X, y, offset=offset)


def test_classifier_search_rejects_offset():
    with pytest.raises(ValueError, match="offset applies to regressors"):
        make_search(CLASSIFIER).fit(X, VALUES > 0, offset=VALUES)


def test_scoring_must_apply_to_number_of_classes():
    with pytest.raises(ValueError, match=r"For a multiclass task, scoring must be.*roc_auc_ovr"):
        make_search(CLASSIFIER, scoring="roc_auc").fit(X, np.arange(300) % 3)


def test_sketches_beyond_memory_limit_take_further_reads(monkeypatch):
    search = make_search(CLASSIFIER, GRID, scoring="roc_auc", refit=False)
    expected, pass_count = get_split_scores(search.fit(X, VALUES > 0)), search.n_passes_
    monkeypatch.setattr("distlearn.model_selection.scoring.MAX_RESULT_BYTES", 1)
    np.testing.assert_allclose(get_split_scores(search.fit(X, VALUES > 0)), expected)
    assert search.n_passes_ == pass_count + 5


def test_folds_that_lack_a_class_are_reported_and_skipped_by_auc():
    y = np.where(np.arange(300) < 5, "rare", "common")
    search = make_search(CLASSIFIER, GRID, cv=KFold(3), scoring="roc_auc", refit=False)
    expected = r"'rare' from the training rows of fold\(s\) \[0\].*validation rows.*\[1, 2\]"
    with pytest.warns(UserWarning, match=expected) as warnings:
        scores = get_split_scores(search.fit(X, y))
    assert len(warnings) == 1
    assert np.isnan(scores[1:]).all()
    assert search.best_score_ == scores[0].max()


@pytest.mark.filterwarnings("error")
def test_folds_with_every_class_give_no_warning():
    assert make_search(CLASSIFIER, refit=False).fit(X, VALUES > 0).n_passes_ == 2


@pytest.mark.parametrize(
    ("grid", "n_iter", "count"),
    [
        ({"alpha": stats.loguniform(1e-4, 1), "fit_intercept": [True, False]}, None, 10),
        ([{"alpha": [1, 2, 3, 4]}], 2, 2),
    ],
)
def test_candidates_are_sampled_with_seed(grid, n_iter, count):
    search = make_search(make_regressor(8), grid, n_iter=n_iter, refit=False).fit(X, VALUES)
    assert search.cv_results_["params"] == list(ParameterSampler(grid, count, random_state=0))


def test_search_over_distribution_resumes_and_saves(tmp_path):
    def run_search():
        distribution = stats.loguniform(1e-4, 1)
        distribution.random_state = np.random.default_rng()  # as in another process
        options = {"n_iter": 2, "random_state": None, "checkpoint": tmp_path / "checkpoint"}
        return make_search(make_regressor(8), {"alpha": distribution}, **options).fit(X, VALUES)

    search = run_search()
    assert run_search().cv_results_["params"] == search.cv_results_["params"]
    with pytest.warns(UserWarning, match="param_grid"):
        dl.save(search, tmp_path / "model")
    assert dl.load(tmp_path / "model").best_params_ == search.best_params_
