"""RandomFeatureClassifier's labels, probabilities and class weights."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight

from distlearn import RandomFeatureClassifier, RandomFourier
from tests.linear_support import (
    ReferenceProblem,
    assert_at_minimum,
    compute_features,
    make_classifier,
    shrink_driver_sample,
)
from tests.support import make_nonlinear_classification, make_nonlinear_regression

parametrize_losses = pytest.mark.parametrize(
    "loss", ["logistic", "hinge", "squared_hinge", "squared"]
)
parametrize_class_counts = pytest.mark.parametrize("class_count", [2, 3])


@parametrize_losses
def test_classifier_learns_nonlinear_boundary(loss):
    X, y = make_nonlinear_classification(1500, 2)
    model = RandomFeatureClassifier(RandomFourier(128), loss=loss, random_state=0)
    assert model.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.87


@parametrize_losses
@parametrize_class_counts
def test_decision_function_matches_fitted_attributes(loss, class_count):
    X, y = make_nonlinear_classification(300, class_count)
    model = make_classifier(loss=loss).fit(X, y)
    output_count = 1 if class_count == 2 else class_count
    assert (model.coef_.shape, model.intercept_.shape) == ((output_count, 32), (output_count,))
    scores = model.decision_function(X)
    raw_predictions = compute_features(model, X) @ model.coef_.T + model.intercept_
    assert_allclose(scores, raw_predictions.squeeze(), atol=1e-3)
    assert_array_equal(model.predict(X), scores > 0 if class_count == 2 else scores.argmax(axis=1))
    assert hasattr(model, "predict_proba") == (loss == "logistic")


@parametrize_class_counts
def test_predict_proba_matches_logistic_regression(class_count):
    X, y = make_nonlinear_classification(500, class_count)
    model = make_classifier(alpha=1e-3).fit(X, y)
    Z = compute_features(model, X)
    baseline = LogisticRegression(C=1 / (1e-3 * len(y)), tol=1e-8).fit(Z, y)
    assert_allclose(model.predict_proba(X), baseline.predict_proba(Z), atol=0.02)
    assert_allclose(model.predict_log_proba(X), np.log(model.predict_proba(X)), atol=1e-12)


@pytest.mark.parametrize("separable", [False, True])
def test_hinge_cost_matches_svc(separable):
    model, (X, y) = make_classifier(loss="hinge"), make_nonlinear_classification(500, 2)
    if separable:  # where rounding the hinge costs the most
        X, y = np.random.default_rng(0).normal(size=(40, 100)), np.arange(40) % 2
        model.set_params(transformer="passthrough", alpha=0.01)
    model.fit(X, y)
    problem = ReferenceProblem(model, X, y)
    baseline = SVC(kernel="linear", C=1 / (model.alpha * len(y)), tol=1e-6).fit(problem.Z, y)
    assert problem.compute_cost(model) == pytest.approx(problem.compute_cost(baseline), rel=0.01)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["b", "", "ä"]),
        np.array(["b", "a", "c"], object),
        np.array([7, -1, 2**62]),
        np.array([3.0, 1.0, 2.0]),
        np.array([True, False]),
    ],
    ids=lambda labels: labels.dtype.name,
)
def test_fit_accepts_any_label_dtype_in_single_class_chunks(labels):
    X, codes = make_nonlinear_classification(300, len(labels))
    X, y = X[np.argsort(codes)], labels[np.sort(codes)]
    lazy_X, lazy_y = da.from_array(X, (50, 3)), da.from_array(y, 100)
    model = make_classifier().fit(lazy_X, lazy_y)
    assert_array_equal(model.classes_, np.sort(labels))
    assert np.mean(model.predict(lazy_X).compute() == y) == model.score(lazy_X, lazy_y) > 0.7
    assert model.predict_proba(lazy_X).shape == (300, len(labels))


def test_fit_accepts_categorical_labels():
    X, codes = make_nonlinear_classification(300)
    y = pd.Series(pd.Categorical.from_codes(codes, ["z", "y", "x", "unused"]))
    model = make_classifier().fit(X, y)
    assert list(model.classes_) == ["x", "y", "z"]
    assert model.score(X, y) > 0.7


def test_score_applies_sample_weight_and_counts_unknown_labels_as_errors():
    X, y = make_nonlinear_classification(300)
    model, sample_weight = make_classifier().fit(X, y), np.exp(X[:, 0])
    y[:50] = 9
    expected = accuracy_score(y, model.predict(X), sample_weight=sample_weight)
    assert model.score(X, y, sample_weight) == pytest.approx(expected)


@parametrize_losses
@pytest.mark.parametrize("class_weight", ["balanced", {1: 20}], ids=str)
def test_class_weight_multiplies_sample_weight(loss, class_weight, monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, target = make_nonlinear_regression(3000, noise=0.5)
    y, sample_weight = (target > 1.5).astype(int), np.exp(X[:, 3] / 2)
    model = make_classifier(16, loss=loss, class_weight=class_weight).fit(X, y, sample_weight)
    if class_weight == "balanced":
        class_weight = dict(enumerate(1 / np.bincount(y, sample_weight)))
    assert_at_minimum(model, X, y, sample_weight * compute_sample_weight(class_weight, y))


@parametrize_losses
def test_predict_omits_zero_weight_class(loss):
    X, y = make_nonlinear_classification(300)
    assert set(make_classifier(loss=loss, class_weight={1: 0}).fit(X, y).predict(X)) == {0, 2}


@parametrize_losses
@pytest.mark.parametrize("alpha", [1e-4, "auto"])
def test_fit_finds_singleton_class_outside_driver_sample(loss, alpha, monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_nonlinear_classification(4000, 2)
    y[1234] = 5
    model = make_classifier(16, loss=loss, alpha=alpha).fit(X, y)
    assert list(model.classes_) == [0, 1, 5]
    assert model.score(X, y) > 0.65


@parametrize_losses
@parametrize_class_counts
def test_fit_without_intercept_reaches_minimum(loss, class_count):
    X, y = make_nonlinear_classification(400, class_count, noise=0.3)
    model = make_classifier(16, loss=loss, fit_intercept=False, alpha=1e-3).fit(X, y)
    assert not model.intercept_.any()
    assert_at_minimum(model, X, y)


@parametrize_losses
@pytest.mark.parametrize("alpha", [0, "auto"])
@pytest.mark.parametrize("row_count", [2, 200])
def test_fit_separates_separable_classes(loss, alpha, row_count):
    X, _ = make_nonlinear_regression(row_count)
    y = np.arange(row_count) % 2
    X[:, 0] += 20 * y
    model = make_classifier(transformer="passthrough", loss=loss, alpha=alpha).fit(X, y)
    assert model.score(X, y) == 1


def test_predict_proba_is_finite_for_extreme_inputs():
    X, y = make_nonlinear_classification(300)
    model = make_classifier(transformer="passthrough").fit(X, y)
    assert_allclose(model.predict_proba(1e12 * X).sum(axis=1), 1)
    assert np.isfinite(model.predict_log_proba(1e12 * X)).all()


def test_fit_reaches_minimum_with_many_classes(monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_nonlinear_classification(3000, 20)
    assert_at_minimum(make_classifier(8).fit(X, y), X, y)


@parametrize_class_counts
def test_fit_reaches_minimum_on_large_separable_data(class_count):
    X = np.random.default_rng(3).normal(size=(140_000, class_count))
    y = X.argmax(axis=1)
    model = make_classifier(transformer="passthrough", alpha=1e-7).fit(X, y)
    assert model.n_passes_ <= 4
    assert_at_minimum(model, X, y)


def test_partial_fit_recovers_from_small_hinge_fit():
    X, y = make_nonlinear_classification(4000)
    model = make_classifier(64, loss="hinge", alpha=1e-4)
    score = model.fit(X[:80], y[:80]).partial_fit(X[80:], y[80:]).score(X, y)
    # On the same features: a map that is fitted on other rows shifts the accuracy by up to 0.03.
    model.set_params(transformer=FrozenEstimator(model.transformer_))
    assert score > model.fit(X, y).score(X, y) - 0.005


def test_l1_fit_is_deterministic_on_large_driver_sample():
    X, y = make_nonlinear_regression(70_000)
    model = make_classifier(8, l1_ratio=1)
    assert model.fit(X, y > 0).coef_.tobytes() == model.fit(X, y > 0).coef_.tobytes()
