"""scikit-learn's conventions: `partial_fit`, warm starts, early stopping and pickling."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

import distlearn as dl
from tests.linear_support import (
    assert_at_minimum,
    compute_suboptimality,
    make_classifier,
    make_regressor,
    shrink_driver_sample,
)
from tests.support import make_nonlinear_classification, make_nonlinear_regression

FROZEN_TRANSFORMER = FrozenEstimator(
    dl.RandomFourier(24, random_state=0).fit(make_nonlinear_regression(1000)[0])
)
MODELS_AND_LOSSES = [
    *((make_regressor, loss) for loss in ("squared", "huber", "quantile", "poisson")),
    *((make_classifier, loss) for loss in ("logistic", "hinge", "squared_hinge", "squared")),
]

parametrize_losses = pytest.mark.parametrize(("make_model", "loss"), MODELS_AND_LOSSES)
parametrize_estimators = pytest.mark.parametrize("make_model", [make_regressor, make_classifier])


def make_dataset(make_model, row_count, **options):
    """Return three classes, or for a regressor a non-negative target derived from them."""
    X, y = make_nonlinear_classification(row_count, noise=0.3, **options)
    return X, y if make_model is make_classifier else y + np.random.default_rng(0).random(row_count)


def fit_in_batches(model, X, y, batch_count, use_reservoir=False):
    """Without the reservoir, only the quadratic summary represents earlier batches."""
    options = {"classes": np.unique(y)} if hasattr(model, "class_weight") else {}
    for rows in np.array_split(np.arange(len(y)), batch_count):
        model.partial_fit(X[rows], y[rows], **options)
        model.reservoir_ = model.reservoir_ if use_reservoir else None
    return model


@parametrize_losses
def test_partial_fit_approaches_minimum(make_model, loss):
    X, y = make_dataset(make_model, 3000)
    model = make_model(transformer=FROZEN_TRANSFORMER, loss=loss, alpha=1e-3)
    fit_in_batches(model, X, y, 6)
    assert compute_suboptimality(model, X, y) < (1e-6 if loss == "squared" else 0.02)


@pytest.mark.parametrize(
    "parameters", [{}, {"l1_ratio": 1}, {"fit_intercept": False}, {"solver": "direct"}], ids=str
)
def test_partial_fit_of_least_squares_is_order_invariant(parameters):
    X, y = make_nonlinear_regression(2000)
    X, y = X[np.argsort(y)], np.sort(y)
    model = fit_in_batches(make_regressor(transformer=FROZEN_TRANSFORMER, **parameters), X, y, 10)
    assert compute_suboptimality(model, X, y) < 1e-3


@parametrize_losses
def test_partial_fit_retains_early_batches_of_sorted_rows(make_model, loss):
    X, y = make_dataset(make_model, 1800)
    model = make_model(transformer=FROZEN_TRANSFORMER, loss=loss, alpha=1e-3)
    expected = clone(model).fit(X, y).score(X, y)
    fit_in_batches(model, X[np.argsort(y)], np.sort(y), 6, use_reservoir=loss == "logistic")
    assert model.score(X, y) > expected - 0.1


@parametrize_losses
def test_partial_fit_approaches_minimum_with_single_row_batches(make_model, loss):
    X, y = make_dataset(make_model, 60)
    model = fit_in_batches(make_model(transformer="passthrough", loss=loss, alpha=0.03), X, y, 60)
    assert compute_suboptimality(model, X, y) < (1e-6 if loss == "squared" else 0.1)


@parametrize_estimators
@pytest.mark.parametrize("first_batch_size", [1, 10, 300])
def test_partial_fit_with_auto_alpha_recovers_from_small_first_batch(make_model, first_batch_size):
    X, y = make_dataset(make_model, 3000)
    model = make_model(transformer=FROZEN_TRANSFORMER, alpha="auto")
    expected = clone(model).fit(X, y).score(X, y)
    options = {"classes": [0, 1, 2]} if make_model is make_classifier else {}
    model.partial_fit(X[:first_batch_size], y[:first_batch_size], **options)
    fit_in_batches(model, X[first_batch_size:], y[first_batch_size:], 5)
    assert model.score(X, y) > expected - 0.03


@parametrize_losses
def test_partial_fit_continues_from_fit(make_model, loss):
    X, y = make_dataset(make_model, 2000)
    model = make_model(24, loss=loss, alpha=1e-3).fit(X[:1500], y[:1500])
    assert compute_suboptimality(model.partial_fit(X[1500:], y[1500:]), X, y) < 0.01


def test_partial_fit_applies_sample_weight_across_batches():
    X, y = make_nonlinear_regression(400)
    y[200:] += 1
    sample_weight = np.repeat([1.0, 9.0], 200)
    model = make_regressor()
    for rows in (slice(200), slice(200, None)):
        model.partial_fit(X[rows], y[rows], sample_weight[rows])
    assert compute_suboptimality(model, X, y, sample_weight) < 1e-6


@parametrize_estimators
def test_fit_resets_partial_fit_state(make_model):
    X, y = make_dataset(make_model, 200)
    model = make_model().partial_fit(X[:50, :3], y[:50]).fit(X, y)
    assert_array_equal(model.coef_, make_model().fit(X, y).coef_)


@parametrize_estimators
def test_warm_start_reuses_features_and_reduces_passes(make_model, monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_dataset(make_model, 4000)
    model = make_model(solver="lbfgs", warm_start=True, random_state=np.random.RandomState(0))
    model.fit(X, y)
    frequencies, pass_count = model.transformer_.random_weights_, model.n_passes_
    assert model.fit(X, y).n_passes_ < pass_count
    assert_array_equal(model.transformer_.random_weights_, frequencies)


@parametrize_losses
def test_warm_start_reaches_minimum_for_new_data_and_alpha(make_model, loss):
    model = make_model(16, loss=loss, warm_start=True, alpha=1e-2)
    model.fit(*make_dataset(make_model, 300, seed=1))
    X, y = make_dataset(make_model, 500)
    assert_at_minimum(model.set_params(alpha=1e-3).fit(X, y), X, y)


def test_early_stopping_restores_best_pass_after_n_iter_no_change(monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_nonlinear_regression(4000)
    solver = dl.WaypointGradientDescent(max_runs=500)
    model = make_regressor(solver=solver, early_stopping=True, n_iter_no_change=3).fit(X, y)
    losses = model.validation_losses_
    assert model.converged_
    assert model.n_passes_ < 30
    assert losses[-4:].min() > (1 - 1e-4) * losses[:-4].min()
    assert np.mean((model.predict(X) - y) ** 2) / 2 == pytest.approx(losses.min(), rel=0.3)


def test_validation_rows_are_chunking_invariant_and_excluded_from_training():
    X, y = np.eye(200), np.random.default_rng(0).choice([-1.0, 1.0], 200)
    parameters = {"transformer": "passthrough", "fit_intercept": False, "alpha": 1e-6}
    model = make_regressor(**parameters, early_stopping=True, validation_fraction=0.25)
    is_validation_row = np.abs(model.fit(X, y).coef_) < 0.01
    assert is_validation_row.sum() == pytest.approx(50, abs=3)
    assert_array_equal(np.abs(model.fit(da.from_array(X, 33), y).coef_) < 0.01, is_validation_row)
    model.set_params(random_state=1).fit(X, y)
    assert (is_validation_row != (np.abs(model.coef_) < 0.01)).any()


@parametrize_losses
def test_early_stopping_preserves_score_on_sorted_rows(make_model, loss):
    X, y = make_dataset(make_model, 1000)
    X, y = X[np.argsort(y)], np.sort(y)
    model = make_model(16, loss=loss, early_stopping=True).fit(X, y)
    assert model.score(X, y) > make_model(16, loss=loss).fit(X, y).score(X, y) - 0.03


@pytest.mark.parametrize(("verbose", "is_shown"), [(True, True), (False, False), (None, False)])
def test_verbose_controls_progress_bar(verbose, is_shown, capsys):
    make_regressor(verbose=verbose).fit(*make_nonlinear_regression(100))
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert ("1.00 passes" in stderr and "cost" in stderr) if is_shown else not stderr


def test_set_params_configures_solver_and_transformer():
    model = make_regressor(solver=dl.WaypointGradientDescent(step_size=1e-3))
    model = clone(model.set_params(solver__k=5, transformer__n_components=7))
    model.fit(*make_nonlinear_regression(100))
    assert model.coef_.shape == (7,)
    assert [state["tfun"] is None for state in model.history_] == [True] * 6 + [False] * 5


@parametrize_estimators
@pytest.mark.parametrize("transformer", [dl.RandomFourier(16), dl.Nystroem(16), "passthrough"])
def test_pickle_preserves_model_and_omits_training_rows(make_model, transformer):
    X, y = make_dataset(make_model, 3000)
    model = make_model(transformer=transformer).fit(da.from_array(X, 1000), y)
    pickled = pickle.dumps(model)
    assert len(pickled) < X.nbytes / 4
    copy = pickle.loads(pickled)
    assert_array_equal(copy.predict(X), model.predict(X))
    expected = model.partial_fit(X[:99], y[:99]).coef_
    assert_array_equal(copy.partial_fit(X[:99], y[:99]).coef_, expected)


def test_lazy_prediction_is_unaffected_by_later_fit():
    X, y = make_nonlinear_regression(100)
    model = make_regressor().fit(X, y)
    expected, lazy_predictions = model.predict(X), model.predict(da.from_array(X))
    model.partial_fit(X, -y)
    assert_allclose(lazy_predictions.compute(), expected)


def test_feature_names_are_stored_and_validated():
    X, y = make_nonlinear_regression(100)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = make_regressor().fit(frame, y)
    assert list(model.feature_names_in_) == list("abcd")
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("bacd")])
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@parametrize_losses
def test_fit_does_not_mutate_inputs(make_model, loss):
    X, y = make_dataset(make_model, 100)
    arrays = X, y, np.linspace(1, 2, 100)
    copies = [array.copy() for array in arrays]
    make_model(transformer="passthrough", loss=loss, alpha="auto").fit(*arrays).partial_fit(X, y)
    for array, copy in zip(arrays, copies, strict=True):
        assert_array_equal(array, copy)
