import copy
import io
import pickle
import threading

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pytest
from dask.tokenize import tokenize
from sklearn.base import BaseEstimator, clone
from sklearn.preprocessing import PolynomialFeatures

import distlearn as dl
from distlearn.linear.summary import LazyHessians
from distlearn.utils.pickling import VERSIONED_STATE_KEY
from tests.persistence.support import list_internal_names, snapshot_value

X = np.random.default_rng(0).normal(size=(60, 4))
y = np.sin(X[:, 0])


def fit_regressor(transformer=None, cls=dl.RandomFeatureRegressor, **parameters):
    transformer = transformer or dl.RandomFourier(8)
    return cls(transformer, alpha=1e-3, random_state=0, **parameters).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return fit_regressor()


def copy_with_joblib(value):
    joblib.dump(value, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def copy_with_pickle(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


def copy_with_cloudpickle(value):
    return pickle.loads(cloudpickle.dumps(value))


COPY_FUNCTIONS = [
    copy.copy,
    copy.deepcopy,
    copy_with_pickle,
    copy_with_cloudpickle,
    copy_with_joblib,
]


@pytest.mark.parametrize("copy_value", [*COPY_FUNCTIONS, lambda value: copy_with_pickle(value, 0)])
def test_copy_equals_original(model, copy_value):
    before, duplicate = snapshot_value(model), copy_value(model)
    assert snapshot_value(duplicate) == snapshot_value(model) == before
    assert duplicate._model.transformer is duplicate.transformer_
    assert (duplicate.coef_ is model.coef_) == (copy_value is copy.copy)
    assert np.array_equal(duplicate.predict(X), model.predict(X))


def test_pickles_of_public_classes_name_no_internal_module():
    public = (getattr(dl, name) for name in dl.__all__ if name[0].isupper())
    for cls in (cls for cls in public if issubclass(cls, BaseEstimator)):
        value = cls(dl.SGDRegressor(), {}) if cls is dl.StreamingSearch else cls()
        data = pickle.dumps(value, 2)
        assert f"distlearn\n{cls.__name__}\n".encode() in data
        assert list_internal_names(data) == []
        assert snapshot_value(pickle.loads(data)) == snapshot_value(value)


def test_pickle_embeds_third_party_transformer():
    model = fit_regressor(PolynomialFeatures())
    assert list_internal_names(pickle.dumps(model)) == []
    assert np.array_equal(copy_with_pickle(model).predict(X), model.predict(X))


def test_pickle_holds_no_training_rows():
    model = fit_regressor(dl.RandomFourier(200))
    assert isinstance(model._model.summary.hessians, LazyHessians)
    data = pickle.dumps(model)
    assert not any(row.astype(dtype).tobytes() in data for row in X for dtype in ("f4", "f8"))
    expected = model.predict(X, return_std=True)
    assert np.array_equal(pickle.loads(data).predict(X, return_std=True), expected)


def test_dask_token_depends_only_on_contents(model):
    token = tokenize(model, ensure_deterministic=True)
    assert token == tokenize(copy.copy(model))
    assert token != tokenize(copy.copy(model).set_params(alpha=1.0))


class AnnotatedRegressor(dl.RandomFeatureRegressor):
    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return state


class UnversionedFourier(dl.RandomFourier):
    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("copy_value", COPY_FUNCTIONS[1:])
def test_subclass_keeps_extra_attributes_and_own_getstate(copy_value):
    model = fit_regressor(UnversionedFourier(8), AnnotatedRegressor)
    model.lock, model.notes = threading.Lock(), {"type": "array", "owner": model}
    duplicate = copy_value(model)
    assert type(duplicate) is AnnotatedRegressor
    assert duplicate.notes == {"type": "array", "owner": duplicate}
    assert not hasattr(duplicate, "lock")
    assert np.array_equal(duplicate.predict(X), model.predict(X))


def test_callback_is_copied_with_solver():
    solver = dl.LBFGS(callback=lambda state: state["nit"] > 2)
    assert copy.copy(solver).callback is clone(solver).callback is solver.callback
    assert copy_with_cloudpickle(solver).callback({"nit": 3})


def test_pickle_keeps_output_format():
    features = dl.RandomFourier(8).set_output(transform="pandas").fit(X)
    pd.testing.assert_frame_equal(copy_with_pickle(features).transform(X), features.transform(X))


def test_parameter_newer_than_pickle_gets_default():
    state = dl.LBFGS(memory=3).__getstate__()
    del state["max_passes"]
    solver = object.__new__(dl.LBFGS)
    solver.__setstate__(state)
    assert solver.get_params() == dl.LBFGS(memory=3).get_params()


def test_unpickling_rejects_newer_format():
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        dl.LBFGS().__setstate__({VERSIONED_STATE_KEY: {"format": 99}})
