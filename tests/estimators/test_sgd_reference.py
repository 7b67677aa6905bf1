"""`batch_size=1` against pyrfm's recorded outputs, and against the recurrence in NumPy."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn.kernel_approximation import RBFSampler

import distlearn as dl
from distlearn.data import layout
from tests.support import load_reference

CASES = load_reference("sgd")["cases"]
STATE_ATTRIBUTES = [
    "coef_",
    "intercept_",
    "coef_average_",
    "intercept_average_",
    "mean_",
    "var_",
    "t_",
]


def chunk_unevenly(X, y):
    row_chunks = 1, len(y) // 2, len(y) - len(y) // 2 - 1
    return da.from_array(X, (row_chunks, 2)), da.from_array(y, 7)


def assert_matches(actual, expected, name):
    if expected is None:
        assert actual is None, name
    else:
        assert np.shape(actual) == np.shape(expected), name
        assert np.all(np.abs(actual - np.array(expected)) <= 1e-9 * np.maximum(np.abs(expected), 1))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("mode", ["numpy", "dask", "unfused"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_sequential_sgd_matches_pyrfm(case, mode, monkeypatch):
    if mode == "dask":  # otherwise the chunks are merged into one block
        monkeypatch.setattr(layout, "compute_block_sizes", lambda chunks, target: chunks)
    parameters = {
        key: case["feature_map"][key] for key in ("gamma", "n_components", "random_state")
    }
    model = getattr(dl, case["estimator"])(
        RBFSampler(**parameters),
        **case["params"],
        batch_size=1,
        dtype="float64",
        fast_solver=mode != "unfused",
    )
    X_test = np.array(case["X_test"])
    for call in case["fits"]:
        data, expected = (np.array(call["X"]), np.array(call["y"])), call["expected"]
        model.fit(*(chunk_unevenly(*data) if mode == "dask" else data))

        actual = {name: getattr(model, name) for name in STATE_ATTRIBUTES} | {
            "n_epochs": model.n_iter_,
            "epoch_loss": [epoch["fun"] for epoch in model.history_],
            "epoch_violation": [epoch["violation"] for epoch in model.history_],
            "predict": model.predict(X_test),
        }
        if "decision_function" in expected:
            actual["decision_function"] = model.decision_function(X_test)
        if hasattr(model, "predict_proba"):
            actual["proba_positive"] = model.predict_proba(X_test)[:, 1]
        if case["name"] == "average_never_starts":  # pyrfm predicts zero
            features = model.transformer_.transform(X_test)
            expected = expected | {"predict": features @ expected["coef_"] + expected["intercept_"]}
        for name, value in expected.items():
            assert_matches(actual[name], value, name)


def run_reference_epoch(Z, sample_weight, compute_gradient, output_count, eta, l1, l2):
    """Return the iterate and the average, with the intercept last."""
    weighted_rows = np.flatnonzero(sample_weight)
    iterate = average = np.zeros((output_count, Z.shape[1] + 1))
    for t, row in enumerate(weighted_rows, 1):
        z = np.append(Z[row], 1)
        relative_weight = sample_weight[row] / sample_weight[weighted_rows].mean()
        gradient = np.outer(relative_weight * compute_gradient(iterate @ z, row), z)
        gradient[:, :-1] += l2 * iterate[:, :-1]
        iterate = iterate - eta * gradient
        iterate[:, :-1] -= iterate[:, :-1].clip(-eta * l1, eta * l1)
        average = average + (iterate - average) / max(1, t - min(len(weighted_rows), Z.shape[1]))
    return iterate, average


@given(
    feature_count=st.integers(1, 140),
    row_count=st.integers(6, 90),
    task=st.sampled_from(["targets", "logistic", "hinge"]),
    use_fourier=st.booleans(),
    to_matrix=st.sampled_from([np.asarray, sparse.csr_array]),
    l1_ratio=st.sampled_from([0, 0.3]),
)
def test_weighted_multi_output_epoch_matches_recurrence(
    feature_count, row_count, task, use_fourier, to_matrix, l1_ratio
):
    rng = np.random.default_rng(feature_count)
    shape = row_count, feature_count
    X = rng.normal(size=shape) * (rng.random(shape) < 0.5) / feature_count**0.5
    sample_weight = rng.integers(0, 3, row_count) + (np.arange(row_count) == 0)
    y = rng.normal(size=(row_count, 3)) if task == "targets" else np.arange(row_count) % 3
    one_hot = np.eye(3)[np.arange(row_count) % 3]
    compute_gradient = {
        "targets": lambda p, row: p - y[row],
        "logistic": lambda p, row: special.softmax(p) - one_hot[row],
        "hinge": lambda p, row: (1 - 2 * one_hot[row]) * ((2 * one_hot[row] - 1) * p < 1),
    }[task]
    model = dl.SGDRegressor() if task == "targets" else dl.SGDClassifier(loss=task)
    sampler = RBFSampler(n_components=feature_count, random_state=0)
    model.set_params(
        transformer=sampler if use_fourier else "passthrough",
        batch_size=1,
        eta0=0.1,
        learning_rate="constant",
        alpha=0.05,
        l1_ratio=l1_ratio,
        intercept_decay=0,
        shuffle=False,
        dtype="float64",
    )
    model.partial_fit(to_matrix(X), y, sample_weight=sample_weight)

    Z = model.transformer_.transform(X) if use_fourier else X
    l1 = 0.05 * l1_ratio
    iterate, average = run_reference_epoch(
        Z, sample_weight, compute_gradient, 3, 0.1, l1, 0.05 - l1
    )
    assert_allclose(np.c_[model.coef_, model.intercept_], iterate, atol=1e-10)
    assert_allclose(np.c_[model.coef_average_, model.intercept_average_], average, atol=1e-10)
