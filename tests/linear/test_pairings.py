"""Every documented pairing of loss, penalty and solver, against an independent solver."""

import dask.array as da
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from distlearn.data.block import Block
from distlearn.linear import active_set
from tests.linear_support import (
    ReferenceProblem,
    assert_at_minimum,
    get_max_suboptimality,
    make_classifier,
    make_regressor,
    shrink_driver_sample,
)
from tests.support import make_nonlinear_classification, make_nonlinear_regression

ROW_COUNT, FEATURE_COUNT = 4000, 24
SOLVERS = ["auto", "sgd", "wgd", "lbfgs", "direct"]
REGRESSION_LOSSES = ["squared", "huber", "quantile", "poisson"]
CLASSIFICATION_LOSSES = ["logistic", "hinge", "squared_hinge", "squared"]

parametrize_penalties = pytest.mark.parametrize(
    "l1_ratio", [0, 0.5, 1], ids=["ridge", "net", "lasso"]
)


@pytest.fixture(params=["sampled", pytest.param("complete", marks=pytest.mark.slow)])
def driver_sample(request, monkeypatch):
    """A complete driver sample leaves the solvers no work."""
    if request.param == "sampled":
        shrink_driver_sample(monkeypatch)


def list_supported_solvers(loss, l1_ratio):
    solvers = ["auto", "sgd"] if l1_ratio else ["auto", "sgd", "wgd", "lbfgs"]
    return solvers + ["direct"] * (loss == "squared")


def make_shuffled_targets(row_count, loss):
    X, y = make_nonlinear_regression(row_count, noise=0.3)
    if loss == "poisson":
        return X, np.random.default_rng(1).poisson(np.exp(y.clip(max=3)))
    return X, y + 0.2 * np.random.default_rng(1).standard_t(3, row_count)


def make_sorted_targets(row_count, loss):
    return sort_by_target(*make_shuffled_targets(row_count, loss))


def make_sorted_labels(row_count):
    return sort_by_target(*make_nonlinear_classification(row_count, noise=0.3))


def make_nearly_separable_labels(row_count):
    X, _ = make_nonlinear_regression(row_count, column_count=3)
    y = X[:, 0] > 0
    X[:, 0] += np.where(y, 0.3, -0.3)
    y[::2000] ^= True
    return sort_by_target(X, y)


def make_rare_class(row_count):
    X, y = make_nonlinear_regression(row_count, noise=0.3)
    return sort_by_target(X, y > np.quantile(y, 0.999))


def sort_by_target(X, y):
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def assert_all_solvers_reach_minimum(model, X, y):
    suboptimalities, problem = {}, None
    for solver in list_supported_solvers(model.loss, model.l1_ratio):
        model.set_params(solver=solver).fit(X, y)
        if problem is None:
            problem = ReferenceProblem(model, X, y)
            min_cost = problem.compute_min_cost()
        assert model.converged_, solver
        suboptimalities[solver] = problem.compute_cost(model) / min_cost - 1
    tolerance = get_max_suboptimality(model)
    assert max(suboptimalities.values()) < tolerance, suboptimalities
    assert min(suboptimalities.values()) > -tolerance, "the reference solver did not converge"


@parametrize_penalties
@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
@pytest.mark.parametrize(
    "make_data", [pytest.param(make_shuffled_targets, marks=pytest.mark.slow), make_sorted_targets]
)
def test_regression_reaches_minimum(make_data, loss, l1_ratio, driver_sample):
    model = make_regressor(FEATURE_COUNT, loss=loss, l1_ratio=l1_ratio, alpha=1e-3, quantile=0.8)
    assert_all_solvers_reach_minimum(model, *make_data(ROW_COUNT, loss))


@parametrize_penalties
@pytest.mark.parametrize("loss", CLASSIFICATION_LOSSES)
@pytest.mark.parametrize(
    "make_data", [make_sorted_labels, make_nearly_separable_labels, make_rare_class]
)
def test_classification_reaches_minimum(make_data, loss, l1_ratio, driver_sample):
    alpha = 1e-3 if make_data is make_sorted_labels else 1e-5
    model = make_classifier(FEATURE_COUNT, loss=loss, l1_ratio=l1_ratio, alpha=alpha)
    assert_all_solvers_reach_minimum(model, *make_data(ROW_COUNT))


@pytest.mark.parametrize(("loss", "l1_ratio"), [("hinge", 0.5), ("hinge", 1), ("squared_hinge", 1)])
def test_hinge_with_weak_l1_penalty_takes_few_passes(loss, l1_ratio, driver_sample):
    model = make_classifier(FEATURE_COUNT, loss=loss, l1_ratio=l1_ratio, alpha=1e-5)
    assert_all_solvers_reach_minimum(model, *make_sorted_labels(ROW_COUNT))
    assert model.n_passes_ <= 30


def test_hinge_with_rare_class_takes_few_passes_on_cluster(client, monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_rare_class(ROW_COUNT)
    model = make_classifier(FEATURE_COUNT, loss="hinge", l1_ratio=1, alpha=1e-5)
    model.fit(da.from_array(X, chunks=(500, -1)), y)
    assert_at_minimum(model, X, y)
    assert model.n_passes_ <= 25


@pytest.mark.parametrize("seed", [6, 10, 11])
def test_hinge_reaches_minimum_if_sample_misses_rare_class(seed, monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_rare_class(12_000)
    weight = np.random.default_rng(0).exponential(size=len(y)) * (np.arange(len(y)) % 7 > 0)
    model = make_classifier(FEATURE_COUNT, loss="hinge", alpha=1e-6, random_state=seed)
    assert_at_minimum(model.fit(X, y, sample_weight=weight), X, y, weight)


def test_active_set_sample_estimates_total_loss(monkeypatch):
    shrink_driver_sample(monkeypatch)
    ratios, solve_subproblem = [], active_set._solve_subproblem

    def record_loss_ratio(problem, sample, current):
        def compute_loss(rows):
            margins = (2 * rows.y - 1) * problem.operator.predict_raw(rows.X, current.point)
            return rows.sample_weight @ (1 - margins[:, 0]).clip(0)

        assert sample.row_count < ROW_COUNT / 4
        ratios.append(compute_loss(sample) / compute_loss(Block(X, y[:, None], np.ones(ROW_COUNT))))
        return solve_subproblem(problem, sample, current)

    monkeypatch.setattr(active_set, "_solve_subproblem", record_loss_ratio)
    monkeypatch.setattr(
        active_set, "MAX_CONCENTRATED_FRACTION", 1
    )  # so that the solver always runs
    X, y = make_nonlinear_classification(ROW_COUNT, 2, noise=0.3)
    assert_at_minimum(make_classifier(FEATURE_COUNT, loss="hinge").fit(X, y), X, y)
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("limit", "value"), [("MAX_FEATURES", 0), ("MAX_ROUNDS", 1)])
def test_hinge_without_verified_minimum_warns(limit, value, monkeypatch):
    shrink_driver_sample(monkeypatch)
    monkeypatch.setattr(active_set, limit, value)
    model = make_classifier(FEATURE_COUNT, loss="hinge", l1_ratio=1, alpha=1e-5)
    with pytest.warns(ConvergenceWarning):
        model.fit(*make_rare_class(ROW_COUNT))
    assert not model.converged_


@pytest.mark.parametrize("l1_ratio", [0, 1], ids=["ridge", "lasso"])
@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
def test_regression_with_complete_sample_reaches_minimum(loss, l1_ratio):
    X, y = make_shuffled_targets(600, loss)
    model = make_regressor(FEATURE_COUNT, loss=loss, l1_ratio=l1_ratio, alpha=1e-3).fit(X, y)
    assert_at_minimum(model, X, y)


@pytest.mark.parametrize("l1_ratio", [0, 1], ids=["ridge", "lasso"])
@pytest.mark.parametrize("loss", CLASSIFICATION_LOSSES)
def test_classification_with_complete_sample_reaches_minimum(loss, l1_ratio):
    X, y = make_nonlinear_classification(600, noise=0.3)
    model = make_classifier(FEATURE_COUNT, loss=loss, l1_ratio=l1_ratio, alpha=1e-3).fit(X, y)
    assert_at_minimum(model, X, y)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared_hinge"])
@pytest.mark.parametrize("make_data", [make_nearly_separable_labels, make_rare_class])
@parametrize_penalties
def test_classification_beyond_default_sample_reaches_minimum(make_data, loss, l1_ratio):
    model = make_classifier(16, loss=loss, l1_ratio=l1_ratio, alpha=1e-6)
    assert_all_solvers_reach_minimum(model, *make_data(200_000))


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@pytest.mark.parametrize(
    ("make_estimator", "loss"),
    [(make_regressor, loss) for loss in REGRESSION_LOSSES]
    + [(make_classifier, loss) for loss in CLASSIFICATION_LOSSES],
)
def test_unsupported_pairing_is_rejected_before_reading(make_estimator, loss, l1_ratio):
    X = da.zeros((10, 2)).map_blocks(lambda _: pytest.fail("read"), meta=np.empty((0, 0)))
    for solver in set(SOLVERS) - set(list_supported_solvers(loss, l1_ratio)):
        with pytest.raises(ValueError, match=f"solver.*{loss}"):
            make_estimator(loss=loss, l1_ratio=l1_ratio, solver=solver).fit(X, X[:, 0])
