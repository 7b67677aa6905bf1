"""Waypoint gradient descent, against sklvq's recorded traces and its own contract."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from distlearn import ChunkObjective, WaypointGradientDescent
from tests.support import load_reference

CASES = load_reference("wgd")["least_squares"]
TARGET = np.array([1.0, -2.0, 3.0, 0.5])

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def assert_follows_trace(case, Z, y):
    row_count, l2, states = len(case["y"]), case["l2"], []

    def compute_squared_loss(theta, Z, y):
        residual = Z @ theta - y
        return residual @ residual / (2 * row_count), residual @ Z / row_count

    def record_state(state):
        states.append(state)
        return state["nit"] == case["stop_at_nit"]

    solver = WaypointGradientDescent(**case["solver_params"], callback=record_state)
    with ChunkObjective(
        compute_squared_loss, Z, y, penalty=lambda t: (l2 * t @ t / 2, l2 * t)
    ) as problem:
        result = solver.solve(problem, case["initial_variables"])

    assert [state["nit"] for state in states] == list(range(len(case["trace"])))
    for state, expected in zip(states, case["trace"], strict=True):
        for name in ("variables", "fun", "nfun", "tfun", "step_size"):
            if expected[name] is None:
                assert state[name] is None
            else:
                assert_allclose(state[name], expected[name], rtol=1e-9, atol=1e-9, err_msg=name)
    assert_allclose(result.variables, case["final_variables"], rtol=1e-9, atol=1e-9)
    assert (result.fun, result.nit) == (states[-1]["fun"], states[-1]["nit"])
    assert result.interrupted == (case["stop_at_nit"] is not None)


@each_case
@pytest.mark.parametrize("chunks", [None, (100, 100), (7, 3), (4, 100)], ids=str)
def test_trace_matches_sklvq(case, chunks):
    Z, y = np.array(case["Z"]), np.array(case["y"])
    if chunks:
        Z, y = da.from_array(Z, chunks), da.from_array(y, 5)
    assert_follows_trace(case, Z, y)


@each_case
def test_trace_matches_sklvq_on_worker_processes(case, client):
    Z, y = da.from_array(np.array(case["Z"]), (7, 3)), da.from_array(np.array(case["y"]), 11)
    assert_follows_trace(case, Z, y)


@settings(max_examples=10)
@given(st.sampled_from(CASES), st.lists(st.integers(0, 8), max_size=4))
def test_trace_matches_sklvq_for_any_chunking(case, boundaries):
    sizes = tuple(np.diff([0, *sorted(boundaries), len(case["y"])]).tolist())
    assert_follows_trace(case, da.from_array(np.array(case["Z"]), (sizes, -1)), np.array(case["y"]))


def make_quadratic_objective(**options):
    def compute_squared_distance(theta, X, _):
        return np.sum((theta - X[0]) ** 2), 2 * (theta - X[0])

    return ChunkObjective(compute_squared_distance, TARGET[None], **options)


def test_defaults_match_sklvq():
    expected = {"max_runs": 10, "step_size": 0.1, "loss": 2 / 3, "gain": 1.1, "k": 3}
    assert WaypointGradientDescent().get_params() == expected | {"callback": None, "tol": None}


def test_iteration_takes_one_pass(monkeypatch):
    monkeypatch.setattr("distlearn.engine.engine.Engine._fits_in_memory", lambda _: False)
    reads = []

    def read_chunk(chunk):
        reads.append(chunk)
        return chunk

    X = da.ones((6, 4), chunks=(2, 4)).map_blocks(read_chunk, meta=np.empty((0, 0)))
    objective = ChunkObjective(lambda theta, X, _: (theta @ theta, 2 * theta), X)
    result = WaypointGradientDescent(max_runs=9).solve(objective, TARGET)
    assert result.n_passes == 1 + 9
    assert len(reads) == X.npartitions * result.n_passes


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_step_length_is_independent_of_gradient_scale(scale):
    objective = ChunkObjective(lambda t, X, _: (scale * t @ TARGET, scale * TARGET), np.ones(1))
    result = WaypointGradientDescent(max_runs=3, step_size=0.5, k=3).solve(objective, np.zeros(4))
    assert_allclose(result.variables, -1.5 * TARGET / np.linalg.norm(TARGET))
    assert [state["tfun"] for state in result.history] == [None] * 4


def test_groups_have_separate_step_sizes():
    solver = WaypointGradientDescent(max_runs=4, step_size=[0.1, 0.01])
    result = solver.solve(make_quadratic_objective(groups=[1, 3], normalise=np.sign), np.zeros(4))
    assert_allclose(result.variables, [0.4, -0.04, 0.04, 0.04])
    assert_allclose(
        [state["step_size"] for state in result.history[3:]], [[0.1, 0.01], [0.11, 0.011]]
    )
    assert solver.step_size == [0.1, 0.01]


@pytest.mark.parametrize("tol", [None, 1e-6])
def test_zero_gradient_converges(tol):
    result = WaypointGradientDescent(tol=tol).solve(make_quadratic_objective(), TARGET)
    assert_array_equal(result.variables, TARGET)
    assert result.converged


def test_result_is_last_point_or_best_point_with_tolerance():
    start, overshooting = TARGET + 0.01, {"max_runs": 3, "step_size": 5.0}
    last = WaypointGradientDescent(**overshooting).solve(make_quadratic_objective(), start)
    best = WaypointGradientDescent(**overshooting, tol=1e-9).solve(
        make_quadratic_objective(), start
    )
    assert last.fun == last.history[-1]["fun"] > 20
    assert best.fun == min(state["fun"] for state in best.history) < 0.001
    assert_allclose(best.variables, start)


def test_tolerance_stops_near_minimum():
    objective = make_quadratic_objective(penalty=lambda theta: (theta @ theta, 2 * theta))
    result = WaypointGradientDescent(max_runs=1000, tol=1e-6).solve(objective, np.zeros(4))
    assert result.converged
    assert result.nit < 100
    assert result.fun == pytest.approx(TARGET @ TARGET / 2, rel=1e-6)


def test_oscillation_far_from_minimum_is_not_convergence():
    solver = WaypointGradientDescent(max_runs=40, step_size=5.0, loss=1, gain=1, k=1, tol=1e-6)
    result = solver.solve(make_quadratic_objective(), np.zeros(4))
    assert result.fun > 1
    assert not result.converged


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_runs": 0}, "max_runs"),
        ({"k": 0}, "k must"),
        ({"k": 2.5}, "k must"),
        ({"loss": 0}, "loss"),
        ({"loss": 1.5}, "loss"),
        ({"gain": 0.5}, "gain"),
        ({"tol": -1}, "tol"),
        ({"step_size": 0}, "step_size"),
        ({"step_size": [0.1, np.nan]}, "step_size"),
        ({"step_size": [0.1, 0.2]}, "2 entries.*1 group"),
        ({"step_size": "auto"}, "whitened"),
        ({"callback": 3}, "callback"),
    ],
)
def test_invalid_parameters_are_rejected_before_any_pass(parameters, message):
    objective = make_quadratic_objective()
    with pytest.raises(ValueError, match=message):
        WaypointGradientDescent(**parameters).solve(objective, np.zeros(4))
    assert objective.pass_count == 0
