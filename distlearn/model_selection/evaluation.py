"""The public function that computes a fitted model's metrics."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.exceptions import UndefinedMetricWarning

from distlearn.estimators.base import SupervisedEstimator, build_offset_argument, warn_caller
from distlearn.estimators.linear import LinearEstimator
from distlearn.inspection.metrics import FUNCTION_NAMES, METRICS, SCORERS, check_metric, get_task
from distlearn.losses import Loss
from distlearn.model_selection.search import StreamingSearch
from distlearn.utils.types import ArrayLike

# The first of each is what `score` returns.
DEFAULT_METRICS = {
    "regression": ["r2", "root_mean_squared_error", "mean_absolute_error"],
    "binary": ["accuracy", "balanced_accuracy", "roc_auc", "average_precision"],
    "multiclass": ["accuracy", "balanced_accuracy", "f1_macro"],
    "multilabel": ["accuracy", "f1_micro", "f1_macro"],
}
METRICS_BY_LOSS = {
    "quantile": "mean_pinball_loss",
    "poisson": "mean_poisson_deviance",
    "gamma": "mean_gamma_deviance",
    "tweedie": "mean_tweedie_deviance",
    "logistic": "log_loss",
    "softmax": "log_loss",
}


def evaluate_model(
    model: Any,
    X: ArrayLike,
    y: ArrayLike,
    metrics: str | Iterable[str] | None = None,
    *,
    sample_weight: ArrayLike = None,
    offset: ArrayLike = None,
) -> dict[str, Any]:
    """Compute metrics of a fitted model in one streaming pass, on the active Dask client if any.

    Parameters
    ----------
    model : estimator
        One of distlearn's fitted regressors or classifiers, or a refitted `StreamingSearch`.
    X : array-like or sparse matrix of shape (n_samples, n_features)
        The rows, in memory or lazy.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        The true labels, indicator matrix or targets.
    metrics : str, list of str or None, default=None
        For regressors: "r2", "mean_squared_error", "root_mean_squared_error",
        "mean_absolute_error", "mean_pinball_loss", "mean_poisson_deviance", "mean_gamma_deviance"
        and "mean_tweedie_deviance". For classifiers: "accuracy", "balanced_accuracy", "f1",
        "precision" and "recall" (each also with "_macro", "_micro" or "_weighted"), "log_loss",
        "brier_score", "roc_auc", "roc_auc_ovr", "average_precision" and "confusion_matrix".
        scikit-learn's other spellings, as in "r2_score" and "neg_log_loss", are accepted too. None
        selects the usual few for the model's task and loss.
    sample_weight : array-like of shape (n_samples,), default=None
        Non-negative weights of the rows. None weights all rows equally.
    offset : float or array-like of shape (n_samples,), default=None
        A known term that is added to a regressor's raw predictions, as in its `fit`. None is 0.

    Returns
    -------
    values : dict
        A float for each name, in the order of `metrics`. The confusion matrix is an array of
        weight sums with a row for each true class, in the order of `classes_`.

    Examples
    --------
    >>> from distlearn import RandomFeatureClassifier, evaluate_model
    >>> X, y = [[0], [1], [2], [3]], [0, 0, 1, 1]
    >>> model = RandomFeatureClassifier("passthrough", alpha=0.01).fit(X, y)
    >>> evaluate_model(model, X, [0, 1, 0, 1], ["accuracy", "roc_auc"])
    {'accuracy': 0.5, 'roc_auc': 0.75}
    """
    is_search = isinstance(model, StreamingSearch) and model.refit
    estimator = model._get_best_estimator() if is_search else model
    if not isinstance(estimator, SupervisedEstimator):
        raise TypeError(
            "model must be a regressor or classifier of distlearn, or a search with refit=True; "
            f"got {type(model).__name__}."
        )
    estimator._check_fitted()
    _, output_count, loss, _ = estimator._build_raw_predictor()
    task = get_task(loss, output_count)
    if metrics is None:
        metrics = _select_default_metrics(estimator, loss, task)
    if not (names := [metrics] if isinstance(metrics, str) else list(metrics)):
        raise ValueError("metrics must name at least one metric, or be None for the defaults.")
    for name in names:
        choices = SCORERS if str(name).startswith("neg_") else METRICS
        check_metric("metrics", FUNCTION_NAMES.get(str(name), name), choices, loss, task)
    offset_argument = build_offset_argument(estimator, offset)
    values = estimator._compute_metrics(X, y, sample_weight, names, **offset_argument)
    if undefined := [name for name, value in values.items() if np.isnan(value).any()]:
        message = (
            f"{', '.join(undefined)} is NaN, because y lacks a class or its rows have no weight."
        )
        warn_caller(message, UndefinedMetricWarning)
    return values


def _select_default_metrics(estimator: SupervisedEstimator, loss: Loss, task: str) -> list[str]:
    # The confidences of LVQ are not calibrated, so their log loss says little.
    if isinstance(estimator, LinearEstimator) and loss.name in METRICS_BY_LOSS:
        return [*DEFAULT_METRICS[task], METRICS_BY_LOSS[loss.name]]
    return DEFAULT_METRICS[task]
