"""Solvers inside estimators, on more rows than the driver sample holds."""

import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import distlearn as dl
from tests.linear_support import (
    ITERATIVE_SOLVERS,
    ReferenceProblem,
    assert_at_minimum,
    compute_suboptimality,
    get_max_suboptimality,
    make_classifier,
    make_regressor,
    shrink_driver_sample,
)
from tests.support import make_nonlinear_classification, make_nonlinear_regression

SOLVERS = [dl.AveragedSGD(), dl.LBFGS(), dl.WaypointGradientDescent(max_runs=500, tol=5e-4)]

each_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)


@pytest.fixture(autouse=True)
def small_driver_sample(monkeypatch):
    shrink_driver_sample(monkeypatch)


def make_heavy_tailed_regression(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(2, (row_count, 4))
    return X, np.tanh(X[:, 0]) + 0.1 * np.abs(X[:, 1]) + 0.3 * rng.standard_t(3, row_count)


def make_rare_indicator_regression(row_count, seed=0):
    """Return indicator columns that are nonzero in so few rows that the driver sample has none."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(row_count, 3)), rng.random((row_count, 5)) < 3e-4])
    return X, X @ [1, 2, 3, 20, -20, 20, -20, 20] + rng.normal(size=row_count)


def sort_into_blocks(X, y, key, monkeypatch, block_count=80):
    monkeypatch.setattr("distlearn.data.layout.MAX_BLOCK_ROWS", len(y) // block_count)
    order = np.argsort(key)
    return da.from_array(X[order], (len(y) // block_count, -1)), y[order]


def assert_all_at_minimum(models, X, y):
    """The `models` differ only in their solver, so they share one reference solution."""
    problem = ReferenceProblem(models[0], X, y)
    min_cost = problem.compute_min_cost()
    for model in models:
        assert model.converged_, model.solver
        suboptimality = problem.compute_cost(model) / min_cost - 1
        assert abs(suboptimality) < get_max_suboptimality(model), model.solver


@pytest.mark.parametrize(
    ("make_data", "transformer"),
    [
        (make_heavy_tailed_regression, dl.RandomFourier(32)),
        (make_heavy_tailed_regression, "passthrough"),
        (make_rare_indicator_regression, dl.RandomFourier(32)),
        (
            make_rare_indicator_regression,
            "passthrough",
        ),  # columns that are constant in the driver sample
    ],
)
def test_solvers_converge_on_rows_outside_driver_sample(make_data, transformer):
    X, y = make_data(70_000)
    models = [
        make_regressor(transformer=transformer, solver=solver, alpha=1e-7).fit(X, y)
        for solver in ["auto", *ITERATIVE_SOLVERS]
    ]
    assert_all_at_minimum(models, X, y)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("make_data", [make_nonlinear_regression, make_heavy_tailed_regression])
def test_sgd_continues_after_noisy_first_pass(make_data, seed, monkeypatch):
    monkeypatch.setattr("distlearn.solvers.averaged_sgd.MIN_ROWS_FOR_BATCHES", 0)
    X, y = make_data(6000, seed=seed)
    model = make_regressor(transformer=dl.RandomFourier(96, gamma=1), solver="sgd", alpha=1e-6)
    assert model.fit(X, y).n_passes_ > 1
    assert_at_minimum(model, X, y)


@pytest.mark.parametrize("sort_key", ["target", "column"])
def test_solvers_converge_on_sorted_blocks(sort_key, monkeypatch):
    X, y = make_nonlinear_regression(80_000)
    lazy = sort_into_blocks(X, y, y if sort_key == "target" else X[:, 0], monkeypatch)
    models = [make_regressor(solver=solver).fit(*lazy) for solver in ITERATIVE_SOLVERS]
    assert_all_at_minimum(models, X, y)


def test_sgd_converges_on_blocks_sorted_by_label(monkeypatch):
    X, _ = make_nonlinear_regression(80_000)
    y = X[:, 0] > 0
    model = make_classifier(solver="sgd").fit(*sort_into_blocks(X, y, y, monkeypatch))
    assert_at_minimum(model, X, y)


@pytest.mark.parametrize("solver", ["direct", *ITERATIVE_SOLVERS])
def test_solvers_converge_with_large_target_mean(solver):
    X, y = make_nonlinear_regression(5000)
    assert_at_minimum(make_regressor(solver=solver).fit(X, y + 1e6), X, y + 1e6)


def test_pass_count_is_small_on_shuffled_rows(monkeypatch):
    monkeypatch.undo()  # restores the default driver sample size
    X, y = make_nonlinear_regression(400_000)
    max_pass_counts = {"sgd": 2, "wgd": 15, "lbfgs": 8, "direct": 1}
    models = [make_regressor(solver=solver).fit(X, y) for solver in max_pass_counts]
    assert_all_at_minimum(models, X, y)
    for model in models:
        assert model.n_passes_ <= max_pass_counts[model.solver], model.solver


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("order", ["shuffled", "sorted"])
@pytest.mark.parametrize(
    "make_data",
    [make_nonlinear_regression, make_heavy_tailed_regression, make_rare_indicator_regression],
)
def test_convergence_reported_after_one_pass_is_correct(make_data, order, monkeypatch):
    for seed in range(3):
        X, y = make_data(80_000, seed=seed)
        inputs = sort_into_blocks(X, y, y, monkeypatch) if order == "sorted" else (X, y)
        solver = dl.AveragedSGD(max_passes=1)
        model = make_regressor(16, solver=solver, alpha=1e-6, random_state=seed).fit(*inputs)
        assert not model.converged_ or compute_suboptimality(model, X, y) < 1e-3


def test_sgd_parameters_change_trajectory_but_not_minimum():
    X, y = make_nonlinear_regression(70_000)
    variants = [
        {"average": False},
        {"average": 3},
        {"shuffle": False},
        {"schedule": lambda t: 1 / t},
    ]
    baseline = make_regressor(16, solver="sgd").fit(X, y)
    models = [make_regressor(16, solver=dl.AveragedSGD(**each)).fit(X, y) for each in variants]
    assert_all_at_minimum(models, X, y)
    for model in models:
        assert not np.array_equal(model.coef_, baseline.coef_), model.solver


@each_solver
def test_solvers_reach_tighter_tolerance(solver):
    X, y = make_nonlinear_classification(4000)
    model = make_classifier(solver=clone(solver).set_params(tol=1e-8), dtype="float64").fit(X, y)
    assert abs(compute_suboptimality(model, X, y)) < 1e-7


@pytest.mark.parametrize(
    "solver", [dl.AveragedSGD(2), dl.LBFGS(2), dl.WaypointGradientDescent(1, step_size=1e-4)]
)
def test_iteration_limit_raises_convergence_warning(solver):
    model = make_regressor(solver=solver)
    with pytest.warns(ConvergenceWarning, match="passes") as warnings:
        model.fit(*make_nonlinear_regression(4000))
    assert not model.converged_
    assert warnings[0].filename == __file__


@pytest.mark.parametrize("solver", ["auto", "direct", *ITERATIVE_SOLVERS])
def test_history_ends_at_model_cost(solver):
    X, y = make_nonlinear_regression(4000)
    model = make_regressor(solver=solver).fit(X, y)
    cost = np.mean((model.predict(X) - y) ** 2) / 2 + model.alpha * model.coef_ @ model.coef_ / 2
    assert min(state["fun"] for state in model.history_) == pytest.approx(cost, rel=1e-4)
    assert [state["nit"] for state in model.history_] == list(range(model.n_iter_))
    assert model.history_[-1]["n_passes"] == model.n_passes_


class RecordingCallback:
    def __init__(self, last_iteration):
        self.last_iteration, self.iterations = last_iteration, []

    def __call__(self, state):
        self.iterations.append(state["nit"])
        state["variables"][:] = np.nan
        return state["nit"] == self.last_iteration


@each_solver
def test_callback_receives_each_iteration_and_can_interrupt(solver):
    callback = RecordingCallback(last_iteration=1)
    model = make_regressor(solver=clone(solver).set_params(callback=callback))
    model.fit(*make_nonlinear_regression(4000))
    assert callback.iterations == [0, 1]
    assert model.n_iter_ == 2
    assert not model.converged_
    assert np.isfinite(model.coef_).all()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_waypoint_step_size_is_invariant_to_target_scale(scale):
    X, y = make_nonlinear_regression(4000)
    model = make_regressor(solver=SOLVERS[2])
    baseline, scaled = ([s["fun"] for s in model.fit(X, t).history_[:6]] for t in (y, scale * y))
    assert np.array(scaled) / scale**2 == pytest.approx(baseline, rel=1e-3)
