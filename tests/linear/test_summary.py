"""The loss summary that a fitted model keeps."""

import copy
import pickle

from numpy.testing import assert_allclose, assert_array_equal

import distlearn as dl
from distlearn.features.operator import FeatureOperator
from tests.linear_support import (
    make_regressor,
)
from tests.support import make_nonlinear_regression


def test_wide_model_computes_summary_lazily_and_stores_no_rows(monkeypatch, tmp_path):
    calls, compute_moments = [], FeatureOperator.compute_hessian_moments

    def record_call(*arguments):
        calls.append(1)
        return compute_moments(*arguments)

    monkeypatch.setattr(FeatureOperator, "compute_hessian_moments", record_call)
    X, y = make_nonlinear_regression(40)
    model = make_regressor(transformer=dl.RandomFourier(100), alpha=1e-3).fit(X, y)
    row, X_copy = X[7].tobytes(), X.copy()
    X[:] = 0  # the caller may overwrite its array
    assert not calls
    dl.save(model, tmp_path / "model")
    assert row not in pickle.dumps(model)
    expected = model.predict(X_copy, return_std=True)
    for other in (dl.load(tmp_path / "model"), copy.deepcopy(model)):
        assert_array_equal(other.predict(X_copy, return_std=True), expected)
    assert len(calls) == 1
    assert_allclose(model.fit(X_copy, y).predict(X_copy, return_std=True), expected)


def test_default_model_file_is_small_and_continues_as_the_original(tmp_path):
    X, y = make_nonlinear_regression(2000)
    model = dl.RandomFeatureRegressor(random_state=0).fit(X[:300], y[:300])
    dl.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 2e6
    loaded = dl.load(tmp_path / "model")
    assert_array_equal(loaded.predict(X, return_std=True), model.predict(X, return_std=True))
    dl.save(loaded, tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_size < 2e6
    expected, actual = (
        1 - each.partial_fit(X[300:400], y[300:400]).score(X[400:], y[400:])
        for each in (model, loaded)
    )
    assert actual < 1.05 * expected
