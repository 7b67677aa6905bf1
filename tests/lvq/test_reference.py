"""The models against outputs recorded from sklvq 0.1.2."""

import dask.array as da
import numpy as np
import pytest

import distlearn as dl
from distlearn.data import layout
from distlearn.lvq.objective import LVQObjective
from tests.support import load_reference

RECORDED = load_reference("wgd")
each_trace = pytest.mark.parametrize("case", RECORDED["lvq"], ids=lambda case: case["name"])
each_point = pytest.mark.parametrize("case", RECORDED["lvq_points"], ids=lambda case: case["name"])


@pytest.fixture(params=["numpy", "cluster"])
def to_input(request, monkeypatch):
    """Return a converter to a NumPy array, or to two uneven blocks on a cluster."""
    if request.param == "numpy":
        return np.array
    request.getfixturevalue("client")
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 26)
    return lambda rows: da.from_array(np.array(rows), chunks={0: 26})


def assert_close(actual, expected, tolerance=1e-9):
    assert np.shape(actual) == np.shape(expected)
    assert np.all(np.abs(np.subtract(actual, expected)) <= tolerance * np.fmax(1, np.abs(expected)))


def build_model(case, **solver_params):
    initial_values = {"prototype_init": case["initial_prototypes"]}
    if case["model"] != "GLVQ":
        initial_values["relevance_init"] = case["initial_omega"]
    model_class = getattr(dl, case["model"])
    return model_class(
        **case["params"], **initial_values, solver_params=solver_params, dtype="float64"
    )


@each_trace
def test_trace_matches_sklvq(case, to_input):
    states = []
    model = build_model(case, **case["solver_params"], callback=states.append)
    model.fit(to_input(case["X"]), to_input(case["y"]))

    assert model.n_passes_ == model.n_iter_ + 1 == len(case["trace"])
    for state, recorded in zip(states, case["trace"], strict=True):
        for key in ("variables", "fun", "nfun", "tfun", "step_size"):
            if recorded[key] is None:
                assert state[key] is None
            else:
                assert_close(state[key], recorded[key])

    expected = case["expected"]
    for name in ("prototypes_", "omega_", "lambda_", "eigenvalues_"):
        if expected.get(name) is not None:
            assert_close(getattr(model, name), expected[name])
    assert model.prototypes_labels_.tolist() == case["prototypes_labels"]
    assert np.asarray(model.predict(to_input(case["X_test"]))).tolist() == expected["predict"]
    assert np.asarray(model.predict(to_input(case["X"]))).tolist() == expected["predict_train"]

    distances = np.array(expected["test_distances"])
    class_masks = [model.prototypes_labels_ == label for label in range(len(model.classes_))]
    margins = np.transpose(
        [distances[:, ~mask].min(1) - distances[:, mask].min(1) for mask in class_masks]
    )
    scores = np.asarray(model.decision_function(to_input(case["X_test"])))
    assert_close(scores, margins[:, 1] if len(class_masks) == 2 else margins)
    odds = np.exp(margins / 100)
    assert_close(model.predict_proba(case["X_test"]), odds / odds.sum(axis=1, keepdims=True))


@each_point
def test_cost_and_gradient_match_sklvq(case, to_input, monkeypatch):
    evaluations, evaluate = [], LVQObjective.evaluate_points

    def record_evaluation(*arguments):
        evaluations.append(evaluate(*arguments))
        return evaluations[-1]

    monkeypatch.setattr(LVQObjective, "evaluate_points", record_evaluation)
    model = build_model(case, step_size=0.1, callback=lambda state: True)
    model.fit(to_input(case["X"]), to_input(case["y"]))

    (((cost,), (gradient,), _),) = evaluations
    assert_close(cost, case["cost"])
    if case["gradient"] is None:
        assert_close(gradient, case["gradient_finite_difference"], 1e-6)
    else:
        assert_close(gradient, case["gradient"])
