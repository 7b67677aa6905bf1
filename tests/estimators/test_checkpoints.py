import json
import pickle
import signal
import subprocess
import sys

import dask.array as da
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.kernel_approximation import RBFSampler
from sklearn.utils.validation import check_is_fitted

import distlearn as dl
from distlearn.engine import driver_sample
from distlearn.engine.cache import ReductionCache
from tests.clusters import start_threaded_cluster
from tests.support import make_nonlinear_classification, make_nonlinear_regression

FEATURES = dl.RandomFourier(n_components=16)
MODELS = {
    "auto": dl.RandomFeatureClassifier(FEATURES),
    "wgd": dl.RandomFeatureRegressor(FEATURES, solver=dl.WaypointGradientDescent(max_runs=5)),
    "sgd": dl.RandomFeatureClassifier(FEATURES, solver="sgd", early_stopping=True),
    "direct": dl.RandomFeatureRegressor(RBFSampler(n_components=16), solver="direct", alpha=0),
    "batches": dl.SGDClassifier(FEATURES, normalize=True, max_iter=3, tol=None),
    "sequential": dl.SGDRegressor(FEATURES, batch_size=1, max_iter=3, tol=None),
    "lvq": dl.GMLVQ(solver_params={"max_runs": 5, "tol": None}, prototype_n_per_class=2),
}

pytestmark = pytest.mark.filterwarnings(
    "error:.*do not match this fit", "ignore::sklearn.exceptions.ConvergenceWarning"
)


def get_model_bytes(model):
    return (model.prototypes_ if hasattr(model, "prototypes_") else model.coef_).tobytes()


@pytest.mark.parametrize("name", MODELS)
def test_unseeded_fit_resumes_on_cluster(tmp_path, monkeypatch, name):
    X, y = map(da.from_array, make_nonlinear_classification(6000))
    model = clone(MODELS[name]).set_params(checkpoint=tmp_path)
    fetch_result, limit, was_stored = (
        ReductionCache.fetch_result,
        1 if name in ("auto", "direct") else 2,
        [],
    )

    def fetch_and_interrupt(cache, *arguments):
        count = len(cache.stored_names)
        result = fetch_result(cache, *arguments)
        was_stored.append(len(cache.stored_names) > count)
        if sum(was_stored) == limit:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(ReductionCache, "fetch_result", fetch_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    replay_count, limit, was_stored = len(was_stored), None, []
    with start_threaded_cluster():
        model.fit(X, y)
    assert not any(was_stored[:replay_count])
    seed = json.loads((tmp_path / "checkpoint.json").read_text())["seed"]
    assert get_model_bytes(model) == get_model_bytes(
        clone(MODELS[name]).set_params(random_state=seed).fit(X, y)
    )
    with pytest.raises(ValueError, match="other parameters: it differs in dtype"):
        model.set_params(dtype="float64").fit(X, y)


def test_fit_resumes_after_driver_is_killed(tmp_path):
    X, y = make_nonlinear_classification(6000)
    model = clone(MODELS["wgd"]).set_params(checkpoint=tmp_path, random_state=0)
    code = """
import os, pickle, sys
model, X, y = pickle.load(sys.stdin.buffer)
model.solver.callback = lambda state: state["nit"] == 3 and os.kill(os.getpid(), 9)
model.fit(X, y)
"""
    driver = subprocess.run([sys.executable, "-c", code], input=pickle.dumps((model, X, y)))
    assert driver.returncode == -signal.SIGKILL
    stored_count = len(list(tmp_path.glob("*.zip")))
    resumed = get_model_bytes(model.fit(X, y))
    assert (stored_count, len(list(tmp_path.glob("*.zip")))) == (4, 6)
    assert resumed == get_model_bytes(model.set_params(checkpoint=None).fit(X, y))


@pytest.mark.parametrize("is_search", [False, True])
def test_changed_target_outside_driver_sample_is_refused(tmp_path, monkeypatch, is_search):
    monkeypatch.setattr(driver_sample, "MAX_SAMPLE_BYTES", 0)
    X, y = make_nonlinear_regression(60_000)
    model = clone(MODELS["wgd"]).set_params(alpha=1e-3)
    if is_search:
        model = dl.StreamingSearch(model, {"alpha": [1e-3, 1e-2]}, cv=2, refit=False)
    model.set_params(checkpoint=tmp_path, random_state=0).fit(X, y)
    y[12_345] += 1
    fresh_model = clone(model)
    with pytest.raises(ValueError, match="sample_weight has changed in block 1"):
        fresh_model.fit(X, y)
    with pytest.raises(NotFittedError):
        check_is_fitted(fresh_model)


def test_partial_fit_ignores_checkpoint(tmp_path):
    clone(MODELS["wgd"]).set_params(checkpoint=tmp_path).partial_fit(
        *make_nonlinear_classification(500)
    )
    assert not list(tmp_path.iterdir())
