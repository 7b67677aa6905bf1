"""`evaluate_model`, against scikit-learn's metrics of the same predictions."""

import functools

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.exceptions import NotFittedError, UndefinedMetricWarning
from sklearn.linear_model import Ridge

import distlearn as dl
from distlearn.inspection.metrics import METRICS, SCORERS
from tests.model_selection.support import make_classifier, make_regressor, make_search
from tests.support import make_nonlinear_regression, make_unreadable_array

ROW_COUNT = 200
X, VALUES = make_nonlinear_regression(ROW_COUNT, noise=0.5)
X = X.round()  # so that predictions are tied
POSITIVE = np.exp(VALUES)
BINARY = np.where(VALUES > 0.5, "yes", "no")
MULTICLASS = np.digitize(VALUES, [-0.5, 0.5]) * 10
MULTILABEL = np.column_stack([VALUES > 0, VALUES > 1, X[:, 3] > VALUES]).astype(int)
CASES = {
    "squared": (make_regressor(8), np.column_stack([VALUES, 1e6 + POSITIVE])),
    "tweedie": (make_regressor(8, loss="tweedie", power=1.3), POSITIVE),
    "quantiles": (make_regressor(8, loss="quantile", quantile=[0.1, 0.6]), VALUES),
    "binary": (make_classifier(8), BINARY),
    "multiclass": (make_classifier(8), MULTICLASS),
    "multilabel": (make_classifier(8), MULTILABEL),
    "binary lvq": (dl.GLVQ(random_state=0), BINARY),
    "multiclass lvq": (dl.GLVQ(random_state=0), MULTICLASS),
}


@functools.cache
def fit_case(name):
    model, y = CASES[name]
    return model.fit(X, y), y


def compute_regression_metrics(model, y, **options):
    predictions = means = model.predict(X)
    pinball_losses = (
        [metrics.mean_pinball_loss(y, means, **options)] if y.shape == means.shape else []
    )
    if model.loss == "quantile":
        means = predictions[:, 1]
        pinball_losses = [
            metrics.mean_pinball_loss(y, column, alpha=level, **options)
            for column, level in zip(predictions.T, model.quantile, strict=True)
        ]
    names = ["r2_score", "mean_squared_error", "root_mean_squared_error", "mean_absolute_error"]
    values = {"mean_pinball_loss": np.mean(pinball_losses)}
    if model.loss == "tweedie":
        names += ["mean_poisson_deviance", "mean_gamma_deviance"]
        deviance = metrics.mean_tweedie_deviance(y, means, power=model.power, **options)
        values["mean_tweedie_deviance"] = deviance
    return values | {name: getattr(metrics, name)(y, means, **options) for name in names}


def compute_classification_metrics(model, y, **options):
    labels, probabilities = model.predict(X), model.predict_proba(X)
    scores, is_binary = model.decision_function(X), len(model.classes_) == 2
    values = {
        "accuracy": metrics.accuracy_score(y, labels, **options),
        "average_precision": metrics.average_precision_score(
            y == "yes" if is_binary else y, scores, **options
        ),
    }
    for average in ["macro", "micro", "weighted"] + ["binary"] * is_binary:
        positive_label = "yes" if average == "binary" else 1
        results = metrics.precision_recall_fscore_support(
            y, labels, average=average, pos_label=positive_label, zero_division=0, **options
        )
        for name, value in zip(["precision", "recall", "f1"], results, strict=False):
            values[f"{name}_{average}".removesuffix("_binary")] = value
    if scores.ndim == 1 or y.ndim == 2:
        values["roc_auc"] = values["roc_auc_ovr"] = metrics.roc_auc_score(y, scores, **options)
    else:
        values["roc_auc_ovr"] = metrics.roc_auc_score(
            y, probabilities, multi_class="ovr", **options
        )
    pairs = list(zip(y.T, probabilities.T, strict=True)) if y.ndim == 2 else [(y, probabilities)]
    for name in ["log_loss", "brier_score_loss"]:
        values[name] = np.mean([getattr(metrics, name)(*pair, **options) for pair in pairs])
    if y.ndim == 1:
        values["balanced_accuracy"] = metrics.balanced_accuracy_score(y, labels, **options)
        values["confusion_matrix"] = metrics.confusion_matrix(y, labels, **options)
    return values


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**16), block_rows=st.integers(20, 250), tile_size=st.integers(10, 500))
def test_metrics_match_scikit_learn_in_any_chunking(name, seed, block_rows, tile_size):
    (model, y), rng = fit_case(name), np.random.default_rng(seed)
    weights = rng.exponential(size=ROW_COUNT) if seed else None
    if seed:
        weights[:block_rows][:100] = 0
    is_classifier = hasattr(model, "classes_")
    compute = compute_classification_metrics if is_classifier else compute_regression_metrics
    expected = compute(model, y, sample_weight=weights)
    sizes = np.diff([0, *np.sort(rng.integers(ROW_COUNT, size=3)), ROW_COUNT])
    lazy = da.from_array(X, (tuple(sizes.tolist()), -1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distlearn.data.layout.MAX_BLOCK_ROWS", block_rows)
        patch.setattr("distlearn.inspection.evaluation.MAX_TILE_PREDICTIONS", tile_size)
        actual = dl.evaluate_model(model, lazy, y, expected, sample_weight=weights)
    assert list(actual) == list(expected)
    for metric, value in expected.items():
        np.testing.assert_allclose(actual[metric], value, rtol=1e-6, err_msg=metric)


def test_all_metrics_take_one_read(streamed_input):
    (reads, to_streamed), (model, y) = streamed_input, fit_case("binary")
    names = [name for name, metric in METRICS.items() if "binary" in metric.tasks]
    values = dl.evaluate_model(model, to_streamed(X), y, [*names, "neg_log_loss"])
    assert sum(reads) == ROW_COUNT
    assert values["neg_log_loss"] == -values["log_loss"]
    assert values["accuracy"] == model.score(X, y)


def test_cluster_values_equal_local_values(client):
    model, y = fit_case("binary")
    assert dl.evaluate_model(model, da.from_array(X), y) == dl.evaluate_model(model, X, y)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("squared", "r2 root_mean_squared_error mean_absolute_error"),
        ("tweedie", "r2 root_mean_squared_error mean_absolute_error mean_tweedie_deviance"),
        ("binary", "accuracy balanced_accuracy roc_auc average_precision log_loss"),
        ("multiclass lvq", "accuracy balanced_accuracy f1_macro"),
        ("multilabel", "accuracy f1_micro f1_macro log_loss"),
    ],
)
def test_default_metrics_follow_task_and_loss(name, expected):
    model, y = fit_case(name)
    values = dl.evaluate_model(model, X, y)
    assert list(values) == expected.split()
    assert next(iter(values.values())) == model.score(X, y)


def test_unknown_label_is_a_class_with_zero_probability():
    model, y = fit_case("multiclass")
    y, labels = np.where(np.arange(ROW_COUNT) < 9, 30, y), model.predict(X)
    probabilities = np.column_stack([model.predict_proba(X), np.zeros(ROW_COUNT)])
    expected = {
        "accuracy": metrics.accuracy_score(y, labels),
        "f1_macro": metrics.f1_score(y, labels, average="macro"),
        "log_loss": metrics.log_loss(y, probabilities),
        "brier_score": metrics.brier_score_loss(y, probabilities),
    }
    assert dl.evaluate_model(model, X, y, expected) == pytest.approx(expected)
    (matrix,) = dl.evaluate_model(model, X, y, "confusion_matrix").values()
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(y, labels)[:3, :3])


def test_auc_of_one_class_is_nan_with_warning():
    model, _ = fit_case("binary")
    with pytest.warns(UndefinedMetricWarning, match="roc_auc is NaN"):
        values = dl.evaluate_model(model, X, ["no"] * ROW_COUNT, ["roc_auc", "average_precision"])
    np.testing.assert_equal(values, {"roc_auc": np.nan, "average_precision": 0})


def test_deviances_handle_zero_targets_and_negative_predictions():
    model, y = fit_case("tweedie")
    y, means = np.floor(y), model.predict(X)
    expected = {
        "mean_poisson_deviance": metrics.mean_poisson_deviance(y, means),
        "mean_tweedie_deviance": metrics.mean_tweedie_deviance(y, means, power=1.3),
    }
    assert dl.evaluate_model(model, X, y, expected) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"power=2 needs a positive y; got 0"):
        dl.evaluate_model(model, X, y, "mean_gamma_deviance")
    (value,) = dl.evaluate_model(fit_case("quantiles")[0], X, y, "mean_poisson_deviance").values()
    assert value == np.inf


@pytest.mark.parametrize(
    ("name", "names", "message"),
    [
        ("squared", "accuracy", "For a regression task, metrics must be one of r2"),
        ("squared", "mean_tweedie_deviance", "takes its power"),
        ("multiclass", ["accuracy", "f1"], "For a multiclass task.*f1_macro"),
        ("binary", "auc", "roc_auc.*got 'auc'"),
        ("binary", [metrics.f1_score], "must be one of"),
        ("binary", [], "at least one"),
        ("quantiles", None, "y has 2 targets, but the model has 1"),
        ("multilabel", None, "y has 2 labels, but the model has 3"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_read(name, names, message):
    with pytest.raises(ValueError, match=message):
        dl.evaluate_model(fit_case(name)[0], make_unreadable_array(5, 4), np.ones((5, 2)), names)


def test_model_must_be_fitted_and_have_the_needed_outputs():
    with pytest.raises(TypeError, match="got Ridge"):
        dl.evaluate_model(Ridge(), X, VALUES)
    with pytest.raises(TypeError, match="refit=True"):
        dl.evaluate_model(make_search(make_regressor(), refit=False).fit(X, VALUES), X, VALUES)
    for model in (make_regressor(), make_search(make_regressor())):
        with pytest.raises(NotFittedError):
            dl.evaluate_model(model, X, VALUES)
    with pytest.raises(ValueError, match="needs probabilities"):
        dl.evaluate_model(make_classifier(loss="squared").fit(X, BINARY), X, BINARY, "log_loss")


def test_scorer_names_are_those_of_scikit_learn():
    own_names = {"neg_loss", "neg_mean_pinball_loss", "neg_mean_tweedie_deviance"}
    assert SCORERS.keys() - set(metrics.get_scorer_names()) == own_names
