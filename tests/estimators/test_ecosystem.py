"""scikit-learn's estimator checks, and the meta-estimators of scikit-learn and dask-ml."""

import dask.array as da
import joblib
import numpy as np
import pytest
from dask_ml import model_selection, wrappers
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import distlearn as dl
from tests.linear_support import compute_suboptimality, make_classifier, make_regressor
from tests.support import make_nonlinear_classification, make_nonlinear_regression

GRID = {"alpha": [1e-4, 1.0], "transformer__n_components": [2, 32]}
BEST_PARAMETERS = {"alpha": 1e-4, "transformer__n_components": 32}

parametrize_tasks = pytest.mark.parametrize(
    ("make_model", "make_dataset"),
    [(make_regressor, make_nonlinear_regression), (make_classifier, make_nonlinear_classification)],
)


def get_expected_failures(estimator):
    if not hasattr(estimator, "alpha"):
        return {}
    reason = "The automatic gamma and alpha depend on sampled rows, so repeated rows change them."
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        make_regressor(128, alpha="auto"),
        make_classifier(64, alpha="auto"),
        dl.RandomFourier(16),
        dl.Nystroem(16),
    ],
    expected_failed_checks=get_expected_failures,
    xfail_strict=True,
)
def test_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [dl.RandomFeatureRegressor(), dl.RandomFeatureClassifier()],
    expected_failed_checks=get_expected_failures,
)
def test_default_estimator_passes_sklearn_check(estimator, check):
    check(estimator)


@parametrize_tasks
def test_grid_search_scores_match_under_joblib_dask_backend(make_model, make_dataset, client):
    X, y = make_dataset(300)
    local = GridSearchCV(make_model(), GRID, cv=2, error_score="raise").fit(X, y)
    with joblib.parallel_config("dask"):
        remote = clone(local).set_params(n_jobs=-1).fit(X, y)
    assert local.best_params_ == BEST_PARAMETERS
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in (local, remote)))


def test_nested_lazy_fits_on_all_workers_do_not_deadlock(client):
    X, y = make_nonlinear_regression(300)
    search = GridSearchCV(make_regressor(), GRID, cv=2, n_jobs=-1, error_score="raise")
    with joblib.parallel_config("dask"):
        assert search.fit(da.from_array(X, 100), y).best_params_ == BEST_PARAMETERS


@parametrize_tasks
def test_dask_ml_grid_search_selects_best_parameters(make_model, make_dataset, client):
    X, y = (da.from_array(array, 100) for array in make_dataset(300))
    search = model_selection.GridSearchCV(make_model(), GRID, cv=KFold(2)).fit(X, y)
    assert search.best_params_ == BEST_PARAMETERS


@parametrize_tasks
def test_dask_ml_incremental_approaches_minimum(make_model, make_dataset, client):
    X, y = make_dataset(900)
    options = {"classes": [0, 1, 2]} if make_model is make_classifier else {}
    lazy = da.from_array(X, (300, -1)), da.from_array(y, 300)
    wrapper = wrappers.Incremental(make_model(alpha=1e-3), random_state=0).fit(*lazy, **options)
    assert compute_suboptimality(wrapper.estimator_, X, y) < 0.01
    assert wrapper.score(*lazy) == pytest.approx(wrapper.estimator_.score(X, y))


@parametrize_tasks
def test_dask_ml_parallel_post_fit_matches_estimator(make_model, make_dataset, client):
    X, y = make_dataset(300)
    wrapper = wrappers.ParallelPostFit(make_model()).fit(X, y)
    for method in ["predict", "predict_proba"] if make_model is make_classifier else ["predict"]:
        lazy = getattr(wrapper, method)(da.from_array(X, (100, -1)))
        assert_allclose(lazy.compute(), getattr(wrapper.estimator, method)(X), atol=1e-6)


def test_pipeline_of_distlearn_steps_stays_lazy():
    X, y = make_nonlinear_regression(300)
    pipeline = make_pipeline(
        dl.RandomFourier(32, random_state=0), make_regressor(transformer="passthrough")
    )
    expected = clone(pipeline).fit(X, y).predict(X)
    lazy = da.from_array(X, 100)
    assert_allclose(pipeline.fit(lazy, y).predict(lazy).compute(), expected, atol=1e-6)


def test_hinge_classifier_supports_calibration():
    X, y = make_nonlinear_classification(300)
    pipeline = make_pipeline(StandardScaler(), make_classifier(loss="hinge"))
    probabilities = CalibratedClassifierCV(pipeline, cv=2).fit(X, y).predict_proba(X)
    assert np.mean(probabilities.argmax(axis=1) == y) > 0.7
