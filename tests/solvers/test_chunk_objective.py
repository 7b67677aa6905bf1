"""User-defined objectives, with every solver."""

import os

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

import distlearn as dl
from tests.support import make_nonlinear_regression

SOLVERS = [dl.AveragedSGD(), dl.LBFGS(), dl.WaypointGradientDescent(max_runs=2000, tol=1e-4)]

each_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)


def compute_squared_loss(theta, X, y):
    residual = X @ theta - y
    return residual @ residual / 2, residual @ X


def compute_logistic_loss(theta, X, y):
    raw = X @ theta
    return np.sum(np.logaddexp(0, raw) - y * raw), (special.expit(raw) - y) @ X


def compute_ridge_penalty(theta):
    return theta @ theta / 2, theta


@each_solver
@pytest.mark.parametrize("row_count", [400, 80_000])
def test_logistic_regression_converges_on_rows_sorted_by_label(solver, row_count):
    X, y = make_nonlinear_regression(row_count)
    X, y = X[np.argsort(y)], np.sort(y) > 0
    expected = LogisticRegression(fit_intercept=False, tol=1e-10).fit(X, y).coef_[0]
    with dl.ChunkObjective(
        compute_logistic_loss, da.from_array(X, row_count // 8), y, penalty=compute_ridge_penalty
    ) as objective:
        result = solver.solve(objective, np.zeros(4))
    assert result.converged
    assert result.fun == pytest.approx(
        compute_logistic_loss(expected, X, y)[0] + compute_ridge_penalty(expected)[0], rel=1e-3
    )


@each_solver
def test_ill_conditioned_plateau_is_not_reported_as_convergence(solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6)) * np.logspace(0, -5, 6)
    y = X @ np.logspace(0, 5, 6) + rng.normal(size=200)
    result = solver.solve(dl.ChunkObjective(compute_squared_loss, X, y), np.zeros(6))
    minimum, _ = compute_squared_loss(np.linalg.lstsq(X, y)[0], X, y)
    assert not result.converged or result.fun < 1.01 * minimum


@each_solver
@pytest.mark.filterwarnings("ignore:invalid value")
def test_step_outside_cost_domain_is_rejected(solver):
    def compute_log_barrier(theta, X, _):
        return np.sum(100 * theta - np.log(theta)), 100 - 1 / theta

    result = solver.solve(dl.ChunkObjective(compute_log_barrier, np.ones(1)), [0.55])
    assert result.fun == pytest.approx(1 + np.log(100), rel=1e-3)


@each_solver
def test_wrong_gradient_is_not_reported_as_convergence(solver):
    objective = dl.ChunkObjective(lambda theta, X, _: (theta @ theta, -2 * theta), np.ones(1))
    assert not solver.solve(objective, [1.0, 2.0]).converged


@pytest.mark.parametrize("solver", [SOLVERS[0], SOLVERS[2]], ids=["sgd", "wgd"])
def test_projection_solves_non_negative_least_squares(solver):
    X, _ = make_nonlinear_regression(300)
    y = X @ [1, -0.2, 2, -0.1]
    objective = dl.ChunkObjective(compute_squared_loss, X, y, project=lambda theta: theta.clip(0))
    result = solver.solve(objective, np.ones(4))
    assert result.variables.min() == 0
    assert result.fun == pytest.approx(optimize.nnls(X, y)[1] ** 2 / 2, rel=1e-3)


def test_solvers_reject_unsupported_objectives():
    objective = dl.ChunkObjective(
        compute_squared_loss, *make_nonlinear_regression(10), project=np.abs
    )
    with pytest.raises(ValueError, match="projection"):
        dl.LBFGS().solve(objective, np.zeros(4))
    with pytest.raises(TypeError, match="linear model"):
        dl.Direct().solve(objective, np.zeros(4))


def test_chunks_keep_stored_dtype_and_whole_rows():
    calls = []

    def record_call(theta, X, y):
        calls.append((X.shape, X.dtype.name, y))
        return 0.0, theta

    X = da.ones((10, 3, 2), chunks=((3, 0, 7), 1, 2), dtype=np.int8)
    dl.ChunkObjective(record_call, X).evaluate_points([np.zeros(1)])
    assert sorted(calls) == [((3, 3, 2), "int8", None), ((7, 3, 2), "int8", None)]


def test_sums_accumulate_in_float64():
    X = da.from_array(np.float32([2**24, 1, 1, 1]), chunks=1)
    costs, gradients, _ = dl.ChunkObjective(lambda _, X, y: (X[0], X), X).evaluate_points(
        [np.zeros(1)]
    )
    assert costs[0] == gradients[0, 0] == 2**24 + 3


def test_function_may_mutate_theta():
    def mutate_theta(theta, X, _):
        theta += 1
        return theta.sum(), theta

    costs, gradients, _ = dl.ChunkObjective(mutate_theta, da.ones(3, chunks=1)).evaluate_points(
        [np.zeros(2)]
    )
    assert_allclose([*costs, *gradients[0]], [6, 3, 3])


def test_chunks_are_evaluated_on_workers(client):
    driver_pid = os.getpid()
    X = da.ones(4, chunks=1)
    with dl.ChunkObjective(lambda t, X, _: (os.getpid() != driver_pid, t), X) as objective:
        assert objective.evaluate_points([np.zeros(1)]).costs[0] == 4


@pytest.mark.parametrize("returned", [1.0, (1.0, np.zeros(3)), (np.zeros(2), np.zeros(2)), None])
def test_malformed_return_value_is_rejected(returned):
    with pytest.raises(ValueError, match=r"must return \(cost, gradient\)"):
        dl.LBFGS().solve(dl.ChunkObjective(lambda *_: returned, np.ones(1)), np.zeros(2))


@each_solver
@pytest.mark.parametrize("returned", [(np.nan, np.zeros(1)), (1.0, np.full(1, np.nan))])
def test_nan_at_initial_point_is_rejected(solver, returned):
    with pytest.raises(FloatingPointError, match="start"):
        solver.solve(dl.ChunkObjective(lambda *_: returned, np.ones(1)), np.zeros(1))


def test_invalid_arguments_are_rejected():
    X, y = make_nonlinear_regression(10)
    with pytest.raises(ValueError, match="inconsistent lengths"):
        dl.ChunkObjective(compute_squared_loss, X, y[1:])
    with dl.ChunkObjective(compute_squared_loss, X, y, groups=[1, 2]) as objective:
        with pytest.raises(ValueError, match="flat vector"):
            dl.LBFGS().solve(objective, np.zeros((2, 2)))
        with pytest.raises(ValueError, match="groups hold 3"):
            dl.WaypointGradientDescent().solve(objective, np.zeros(4))
    with pytest.raises(ValueError, match="closed"):
        dl.LBFGS().solve(objective, np.zeros(4))
