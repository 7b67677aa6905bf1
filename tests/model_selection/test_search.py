"""StreamingSearch, against GridSearchCV and separate fits."""

import json
import pickle
import threading

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

import distlearn as dl
from distlearn.data.block import Block
from distlearn.data.sampling import EARLY_STOPPING_SALT, generate_split_uniforms
from distlearn.engine.cache import ReductionCache
from distlearn.linear import fit
from distlearn.model_selection.folds import build_uniform_folds
from tests.model_selection.support import (
    ALPHAS,
    get_split_scores,
    make_classifier,
    make_regressor,
    make_search,
)
from tests.support import make_nonlinear_classification, make_nonlinear_regression

FEATURES = dl.RandomFourier(24, gamma=0.2, random_state=0)


@pytest.mark.parametrize(
    ("estimator", "grid", "scoring", "tolerance"),
    [
        (make_regressor(dtype="float64"), {"transformer__gamma": [0.1, 1], **ALPHAS}, None, 1e-7),
        (make_regressor(), {"fit_intercept": [True, False]}, "neg_mean_squared_error", 1e-4),
        (
            make_regressor(),
            {"l1_ratio": [0.5, 1], "alpha": [1e-3]},
            "neg_mean_absolute_error",
            1e-3,
        ),
        (make_regressor(), {"loss": ["huber", "squared", "quantile"]}, None, 5e-3),
        (make_regressor(), {"solver": ["lbfgs", "wgd", "sgd", "direct"]}, None, 1e-3),
        (make_regressor(), {"alpha": ["auto", 0.1]}, "neg_root_mean_squared_error", 1e-3),
        (dl.SGDRegressor(FEATURES, alpha=0.5), {"normalize": [True, False]}, None, 5e-3),
        (dl.SGDRegressor("passthrough", batch_size=1, random_state=0), ALPHAS, None, 0.03),
        (make_classifier(), {"l1_ratio": [0, 1], "alpha": [1e-3, 1e-2]}, "neg_log_loss", 5e-3),
        (make_classifier(), {"loss": ["squared", "squared_hinge"], **ALPHAS}, None, 0.011),
        (make_classifier(), {"class_weight": [None, {0: 9}]}, "neg_log_loss", 5e-3),
    ],
)
def test_scores_match_separate_fits(estimator, grid, scoring, tolerance):
    is_classifier = hasattr(estimator, "class_weight")
    X, y = (make_nonlinear_classification if is_classifier else make_nonlinear_regression)(600)
    sample_weight = np.random.default_rng(0).uniform(0.5, 2, 600)
    parameters = {"cv": KFold(3), "scoring": scoring, "refit": False}
    actual = make_search(estimator, grid, **parameters).fit(X, y, sample_weight)
    expected = GridSearchCV(estimator, grid, **parameters).fit(X, y, sample_weight=sample_weight)
    np.testing.assert_allclose(get_split_scores(actual), get_split_scores(expected), atol=tolerance)
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    assert set(actual.cv_results_) == {name for name in expected.cv_results_ if "time" not in name}


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize(("row_count", "fit_count"), [(900, 3), (4000, 1)])
def test_feature_maps_are_fitted_once_without_validation_rows(
    small_driver_sample, monkeypatch, row_count, fit_count, early_stopping
):
    fitted_rows, fit_transformer = [], fit.fit_transformer

    def record_rows(transformer, data, *arguments):
        fitted_rows.append(data.sample.rows.y[:, 0].astype(int))
        return fit_transformer(transformer, data, *arguments)

    monkeypatch.setattr(fit, "fit_transformer", record_rows)
    X = np.arange(row_count, dtype=float)[:, None]
    grid = {"alpha": [0.1, 1], "loss": ["squared", "huber"]}
    make_search(make_regressor(4, early_stopping=early_stopping), grid, refit=False).fit(X, X[:, 0])
    assert len(fitted_rows) == fit_count
    for i, fold in enumerate(build_uniform_folds(3, 500 / row_count, 0)):
        assert not fold.validation.compute_block_mask(Block(X))[fitted_rows[i % fit_count]].any()
    is_held_out = generate_split_uniforms(Block(X), EARLY_STOPPING_SALT) < 0.07  # of about 0.1
    assert is_held_out[np.concatenate(fitted_rows)].any() != early_stopping


@pytest.mark.parametrize("kind", ["ridge", "lasso", "logistic"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_read_count_is_independent_of_grid_size(small_driver_sample, streamed_input, kind):
    reads, to_streamed = streamed_input
    X, y = make_nonlinear_classification(3000, 2)
    estimator = {
        "ridge": make_regressor(),
        "lasso": make_regressor(l1_ratio=1),
        "logistic": make_classifier(solver=dl.LBFGS(4, tol=None)),
    }[kind]
    pass_counts = []
    for grid in [{"alpha": [1e-3]}, {"transformer__gamma": [0.1, 0.3, 1], **ALPHAS}]:
        reads.clear()
        fitted = make_search(estimator, grid, refit=False).fit(to_streamed(X), y)
        assert sum(reads) == 3000 * (fitted.n_passes_ + 1)  # one more for the driver sample
        pass_counts.append(fitted.n_passes_)
    assert pass_counts == [5 if kind == "logistic" else 1] * 2


@pytest.mark.parametrize("block_rows", [6000, 90], ids=["row batches", "block batches"])
def test_minibatch_solvers_share_reads(small_driver_sample, monkeypatch, block_rows):
    monkeypatch.setattr("distlearn.data.layout.MAX_BLOCK_ROWS", block_rows)
    monkeypatch.setattr("distlearn.solvers.averaged_sgd.MIN_ROWS_FOR_BATCHES", 400)
    X, y = make_nonlinear_regression(6000)
    X, y = X[y.argsort()], np.sort(y)
    exact = make_search(make_regressor(), refit=False).fit(X, y)
    joint = make_search(make_regressor(solver="sgd"), refit=False).fit(X, y)
    separate = [
        make_search(make_regressor(solver="sgd", alpha=a), {}, refit=False) for a in ALPHAS["alpha"]
    ]
    assert joint.n_passes_ == max(each.fit(X, y).n_passes_ for each in separate)
    np.testing.assert_allclose(get_split_scores(joint), get_split_scores(exact), atol=5e-3)


@pytest.mark.parametrize(
    ("loss", "limit_name"),
    [("squared", "exact.MAX_RESULT"), ("huber", "cross_validation.MAX_SOLVER")],
)
def test_grid_beyond_memory_limit_runs_in_batches(monkeypatch, loss, limit_name):
    X, y = make_nonlinear_regression(400)
    parameters = make_regressor(loss=loss), {"transformer__gamma": [0.1, 1]}
    unbatched = make_search(*parameters).fit(X, y)
    monkeypatch.setattr(f"distlearn.model_selection.{limit_name}_BYTES", 1)
    batched = make_search(*parameters).fit(X, y)
    assert batched.n_passes_ > unbatched.n_passes_
    np.testing.assert_allclose(get_split_scores(batched), get_split_scores(unbatched), atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "cv"),
    [(make_regressor(), ShuffleSplit(1, random_state=0)), (make_classifier(), 0.2)],
)
def test_cluster_scores_equal_local_scores(cluster, estimator, cv):
    X, y = make_nonlinear_classification(70_000, 2)
    X = da.from_array(X, (10_000, -1))
    local = make_search(estimator, {"alpha": [1e-3, 1]}, cv=cv).fit(X, y)
    with Client(cluster):
        remote = make_search(estimator, {"alpha": [1e-3, 1]}, cv=cv).fit(X, y)
        assert isinstance(remote.predict(X), da.Array)
    np.testing.assert_array_equal(get_split_scores(remote), get_split_scores(local))


def test_search_publishes_results_and_delegates_methods():
    X, y = make_nonlinear_classification(500)
    X, y = pd.DataFrame(X, columns=list("abcd")), np.array(["u", "v", "w"])[y]
    maps = [dl.Nystroem(40), "passthrough"]
    grid = [{"transformer": maps, "alpha": [1e-4]}, {"alpha": [10.0]}]
    fitted = pickle.loads(
        pickle.dumps(make_search(make_classifier(random_state=None), grid).fit(X, y))
    )
    assert fitted.best_index_ == 0
    assert fitted.best_score_ == fitted.cv_results_["mean_test_score"].max()
    assert fitted.cv_results_["param_transformer"].mask.tolist() == [False, False, True]
    assert len(pd.DataFrame(fitted.cv_results_)) == 3
    assert not hasattr(maps[0], "components_")
    refitted = make_classifier(alpha=1e-4).set_params(transformer=maps[0]).fit(X, y)
    np.testing.assert_array_equal(fitted.predict_proba(X), refitted.predict_proba(X))
    assert fitted.score(X, y) == refitted.score(X, y)
    assert fitted.classes_.tolist() == ["u", "v", "w"]
    assert fitted.best_estimator_.feature_names_in_.tolist() == list("abcd")
    assert not hasattr(make_search(make_classifier(loss="hinge")), "predict_proba")
    assert not hasattr(fitted.set_params(refit=False).fit(X, y), "best_estimator_")
    assert not hasattr(fitted, "predict")


def test_default_transformer_parameters_are_searchable():
    X, y = make_nonlinear_regression(300)
    grid = {"transformer__n_components": [2, 48]}
    fitted = make_search(dl.RandomFeatureRegressor(), grid, cv=0.3).fit(X, y)
    assert fitted.best_estimator_.transformer_.n_components == 48


def test_neg_loss_scores_quantile_model():
    X, y = make_nonlinear_regression(600)
    fitted = make_search(
        make_regressor(loss="quantile", quantile=0.9), scoring="neg_loss", cv=0.25
    ).fit(X, y)
    test = build_uniform_folds(0.25, 1, 0)[0].validation.compute_block_mask(Block(X))
    model = make_regressor(loss="quantile", quantile=0.9, alpha=1.0).fit(X[~test], y[~test])
    errors = y[test] - model.predict(X[test])
    pinball = np.maximum(0.9 * errors, -0.1 * errors).mean()
    assert fitted.cv_results_["mean_test_score"][2] == pytest.approx(-pinball, rel=0.01)


def test_search_supports_sparse_input_and_early_stopping():
    X, y = make_nonlinear_regression(900)
    linear_model = dl.RandomFeatureRegressor("passthrough")
    dense = make_search(linear_model).fit(X, y)
    np.testing.assert_allclose(
        get_split_scores(make_search(linear_model).fit(sparse.csr_array(X), y)),
        get_split_scores(dense),
        atol=1e-6,
    )
    stopped = make_search(linear_model.set_params(early_stopping=True)).fit(X, y)
    np.testing.assert_allclose(get_split_scores(stopped), get_split_scores(dense), atol=0.03)
    assert not np.allclose(get_split_scores(stopped), get_split_scores(dense), atol=1e-5)


def test_unconverged_fits_raise_one_warning():
    with pytest.warns(ConvergenceWarning, match="In 9 of 9 fits") as warnings:
        make_search(make_classifier(solver=dl.LBFGS(1, tol=None)), refit=False).fit(
            *make_nonlinear_classification(300)
        )
    assert len(warnings) == 1


def test_diverging_candidate_ranks_last():
    model = dl.SGDRegressor(FEATURES, alpha=1e-5, batch_size=1, max_iter=2, tol=None)
    with pytest.warns(FitFailedWarning, match="1 candidate.*diverged.*eta0, which is 100"):
        fitted = make_search(model, {"eta0": [100, 0.1]}).fit(*make_nonlinear_regression(300))
    assert fitted.cv_results_["rank_test_score"].tolist() == [2, 1]
    assert np.isnan(get_split_scores(fitted)[:, 0]).all()
    with pytest.raises(FloatingPointError, match="eta0"):
        make_search(model, {"eta0": [100]}, refit=False).fit(*make_nonlinear_regression(300))


def test_error_in_one_fit_stops_all_threads():
    def raise_error(state):
        if state["nit"]:
            raise KeyError("from the callback")

    solvers = [dl.LBFGS(9, tol=None), dl.LBFGS(9, tol=None, callback=raise_error)]
    failing = make_search(make_classifier(), {"solver": solvers})
    with pytest.raises(KeyError, match="from the callback"):
        failing.fit(*make_nonlinear_classification(300))
    assert not hasattr(failing, "n_features_in_")
    assert not [each for each in threading.enumerate() if each.name.startswith("distlearn-fit")]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"estimator": Ridge()}, "random-feature or SGD"),
        ({"param_grid": {"alpha": [1, -1]}}, "alpha must be"),
        ({"param_grid": {"alhpa": [1]}}, "Invalid parameter 'alhpa'"),
        ({"param_grid": []}, "no candidates"),
        ({"param_grid": {"loss": ["huber"], "solver": ["direct"]}}, "needs loss"),
        ({"param_grid": {"loss": ["huber", "squared"]}, "scoring": "neg_loss"}, "different loss"),
        (
            {"param_grid": {"loss": ["huber"], "epsilon": [1, 2]}, "scoring": "neg_loss"},
            "different loss",
        ),
        ({"scoring": "accuracy"}, "scoring must be"),
        ({"param_grid": {"checkpoint": ["directory"]}}, "checkpoint to StreamingSearch"),
        ({"cv": 1}, "cv must be"),
        ({"cv": 2.5}, "cv, if not"),
        ({"cv": 200}, "more rows"),
        ({"cv": []}, "no splits"),
        ({"cv": [([0, 0], [1])]}, "none twice"),
    ],
)
def test_invalid_parameters_are_rejected_before_any_read(streamed_input, parameters, message):
    reads, to_streamed = streamed_input
    X, y = make_nonlinear_regression(100)
    with pytest.raises((ValueError, TypeError), match=message):
        make_search(make_regressor()).set_params(**parameters).fit(to_streamed(X), y)
    assert not reads


@parametrize_with_checks(
    [
        make_search(model, {"alpha": [0.1, 0.3]}, cv=2)
        for model in (
            dl.RandomFeatureRegressor("passthrough"),
            # One check compares two fits to 1e-7, which iterative solvers do not promise.
            dl.RandomFeatureClassifier("passthrough", loss="squared"),
        )
    ]
)
def test_search_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (make_regressor(8), {"loss": ["squared", "huber"]}),
        (make_classifier(8, random_state=None), {"class_weight": [None, {0: 9}]}),
        (dl.SGDRegressor(FEATURES, batch_size=1, max_iter=2, tol=None), {"alpha": [0.1, 1]}),
    ],
)
@pytest.mark.filterwarnings("error:.*do not match this fit")
def test_unseeded_search_resumes_from_checkpoint(tmp_path, monkeypatch, estimator, grid):
    X, y = make_nonlinear_classification(300)
    model = make_search(estimator, grid, cv=KFold(2), random_state=None, checkpoint=tmp_path)
    fetch_result, computed, limit = ReductionCache.fetch_result, [], 2

    def fetch_until_limit(cache, key, indices, compute):
        if len(computed) == limit:
            raise KeyboardInterrupt
        return fetch_result(
            cache, key, indices, lambda verify: computed.append(1) or compute(verify)
        )

    monkeypatch.setattr(ReductionCache, "fetch_result", fetch_until_limit)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    limit = None
    resumed = get_split_scores(model.fit(X, y)), model.best_estimator_.coef_
    model.fit(X, y)
    assert len(computed) == len(list(tmp_path.rglob("*.zip")))
    assert list(tmp_path.glob("refit/*.zip"))
    seed = json.loads((tmp_path / "checkpoint.json").read_text())["seed"]
    model.set_params(random_state=seed, checkpoint=None).fit(X, y)
    np.testing.assert_equal(resumed, (get_split_scores(model), model.best_estimator_.coef_))
    with pytest.raises(ValueError, match="other parameters: it differs in cv"):
        model.set_params(cv=3, random_state=None, checkpoint=tmp_path).fit(X, y)


def test_groups_are_passed_to_splitter():
    X, y = make_nonlinear_regression(200)
    groups = da.arange(200) % 7
    indexed = make_search(
        make_regressor(), cv=list(GroupKFold(2).split(X, y, groups.compute()))
    ).fit(X, y)
    by_group = make_search(make_regressor(), cv=GroupKFold(2)).fit(X, y, groups=groups)
    np.testing.assert_array_equal(get_split_scores(by_group), get_split_scores(indexed))


def test_transformer_can_select_columns_by_name():
    X, _ = make_nonlinear_regression(100)
    selectors = [make_column_transformer(("passthrough", [name])) for name in "ab"]
    fitted = make_search(make_regressor(), {"transformer": selectors})
    assert fitted.fit(pd.DataFrame(X, columns=list("abcd")), X[:, 1]).best_index_ == 1
