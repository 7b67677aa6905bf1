import dataclasses
import pickletools
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator

import distlearn as dl
from distlearn.inspection.calibration import LazyNoiseModel
from distlearn.linear.summary import LazyHessians

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
OUTPUT_METHODS = ("predict", "predict_proba", "decision_function", "transform")


def snapshot_value(value):
    """Return all contents of a value, in a form that == compares exactly."""
    if isinstance(value, BaseEstimator):
        # RBFSampler uses `_gamma` only while fitting.
        return type(value), {k: snapshot_value(v) for k, v in vars(value).items() if k != "_gamma"}
    if isinstance(value, LazyNoiseModel):
        return snapshot_value(value.value)
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return type(value), [snapshot_value(getattr(value, field.name)) for field in fields]
    if isinstance(value, np.random.RandomState):
        return snapshot_value(value.get_state())
    if isinstance(value, np.ndarray):
        items = snapshot_value(value.tolist()) if value.dtype == object else value.tobytes()
        return type(value), value.dtype, value.shape, items
    if isinstance(value, LazyHessians):
        return snapshot_value(list(value))
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value), [snapshot_value(item) for item in items]
    return type(value), repr(value)


def compute_outputs(model, X):
    outputs = {name: getattr(model, name)(X) for name in OUTPUT_METHODS if hasattr(model, name)}
    if isinstance(model, dl.RandomFeatureRegressor) and model.loss == "squared":
        outputs["std"] = model.predict(X, return_std=True)[1]
    return outputs


def assert_outputs_match(model, X, expected_outputs):
    outputs = compute_outputs(model, X)
    assert expected_outputs
    for name, expected in expected_outputs.items():
        if outputs[name].dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], expected, rtol=1e-3, atol=1e-3, err_msg=name)
        else:
            assert outputs[name].tolist() == expected


def list_internal_names(data):
    """Return the strings in a pickle that name a module below `distlearn`."""
    arguments = (argument for _, argument, _ in pickletools.genops(data))
    return [text for text in arguments if isinstance(text, str) and "distlearn." in text]


def save_and_load(model):
    dl.save(model, "memory://model", include_reservoir=True)
    return dl.load("memory://model")
