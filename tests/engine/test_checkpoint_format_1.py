"""Checkpoints of fits that were interrupted in release 0.1. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold
from sklearn.preprocessing import FunctionTransformer

import distlearn as dl
from distlearn import migrations
from distlearn.engine.checkpoint import Checkpoint
from tests.data_support import read_files

FIXTURES = Path(__file__).parents[1] / "fixtures" / "checkpoint-1-fits"
with np.load(FIXTURES / "expected.npz") as archive:
    ARRAYS = dict(archive)
X = ARRAYS["X"]

FEATURES, SOLVER = dl.RandomFourier(16), dl.WaypointGradientDescent(max_runs=5)
CLASSIFIER = dl.RandomFeatureClassifier(FEATURES, alpha=1e-2, solver="lbfgs", dtype="float64")
MODELS = {
    "regressor": dl.RandomFeatureRegressor(
        FEATURES, alpha=1e-3, solver=SOLVER, dtype=np.float64, random_state=0
    ),
    "classifier": clone(CLASSIFIER).set_params(solver=SOLVER, class_weight="balanced"),
    "glvq": dl.GLVQ(solver_params={"max_runs": 5, "tol": None}, dtype="float64", random_state=1),
    "search": dl.StreamingSearch(CLASSIFIER, {"class_weight": [None, {"low": 2}]}, cv=KFold(2)),
}
CHANGED_PARAMETERS = {
    "regressor": {"transformer__n_components": 17},
    "classifier": {"solver__max_runs": 6},
    "glvq": {"prototype_n_per_class": 2},
    "search": {"param_grid": {"class_weight": [None, {"low": 3}]}},
}

pytestmark = pytest.mark.filterwarnings(
    "error:.*do not match this fit", "ignore::sklearn.exceptions.ConvergenceWarning"
)


@pytest.mark.parametrize("name", MODELS)
def test_format_1_checkpoint_resumes_to_same_model(tmp_path, name):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    model = clone(MODELS[name]).set_params(checkpoint=tmp_path)
    y, old_files = ARRAYS["y" if name == "regressor" else "labels"], read_files(tmp_path)
    seed = json.loads((tmp_path / "checkpoint.json").read_text())["seed"]
    assert Checkpoint(model, tmp_path).seed == seed

    with pytest.raises(ValueError, match="other parameters"):
        clone(model).set_params(**CHANGED_PARAMETERS[name]).fit(X, y)
    with pytest.raises(ValueError, match="other data: it differs in sampled rows"):
        model.fit(X + 1, y)
    assert read_files(tmp_path) == old_files

    model.fit(X, y)
    actual = model.predict(X[:40]) if name == "regressor" else model.decision_function(X[:40])
    np.testing.assert_allclose(actual, ARRAYS[name], atol=1e-6)
    new_files = read_files(tmp_path)
    assert old_files.items() < new_files.items()
    model.fit(X, y)
    assert read_files(tmp_path) == new_files


def find_changed_names(transformer, stored_hash):
    estimator = dl.RandomFeatureRegressor(transformer)
    stored = {"transformer": stored_hash}
    actual = migrations.hash_parameters_v1(estimator, stored)
    return [name for name in stored if actual[name] != stored[name]]


@pytest.mark.parametrize("name", migrations.V1_PARAMETER_NAMES)
def test_format_1_hash_of_default_instance_is_reproduced(name):
    stored_hash = json.loads((FIXTURES / "default-hashes.json").read_text())[name]
    assert find_changed_names(getattr(dl, name)(), stored_hash) == []
    assert find_changed_names(getattr(dl, name)(), "0" * 32) == ["transformer"]


def test_format_1_hash_of_function_or_fitted_map_is_not_checked():
    for transformer in (FunctionTransformer(lambda X: X), dl.RandomFourier(4).fit(X)):
        assert find_changed_names(transformer, "0" * 32) == []
