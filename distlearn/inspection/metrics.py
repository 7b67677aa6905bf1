"""The metrics, under scikit-learn's names: the summary of each, and its value from that."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distlearn.inspection import metric_sums
from distlearn.inspection.metric_sums import Summary, Sums
from distlearn.inspection.ranking import compute_average_precision, compute_roc_auc
from distlearn.losses import Loss

REGRESSION = ("regression",)
CLASSIFICATION = ("binary", "multiclass", "multilabel")

RESIDUALS = Summary(metric_sums.sum_residuals, metric_sums.merge_residual_sums)
CLASS_OUTCOMES = Summary(metric_sums.sum_class_outcomes)
SCORE_SKETCHES = Summary(metric_sums.sketch_scores, metric_sums.merge_score_sketches)
PROBABILITY_SKETCHES = SCORE_SKETCHES._replace(
    compute_sums=partial(metric_sums.sketch_scores, uses_probabilities=True)
)


class Metric(NamedTuple):
    summary: Summary
    compute_value: Callable[[Sums, float], Any]  # from the merged sums and their weight
    tasks: tuple[str, ...]
    is_error: bool = False  # whether lower is better
    needs_probabilities: bool = False


def _compute_mean(sums: Sums, weight_sum: float) -> float:
    return float(sums[0] / weight_sum)


def _compute_r2(sums: Sums, _: float) -> float:
    """As in scikit-learn, a constant target scores 1 or 0."""
    total_squares, residual_squares = sums[2:]
    is_varying = total_squares > 0
    unexplained = residual_squares / np.where(is_varying, total_squares, 1)
    return float(np.mean(np.where(is_varying, 1 - unexplained, residual_squares == 0)))


def _compute_squared_error(sums: Sums, weight_sum: float, exponent: float = 1) -> float:
    return float(np.mean((sums[-1] / weight_sum) ** exponent))


def _compute_balanced_accuracy(sums: Sums, _: float) -> float:
    correct, true = sums[:2]
    return float(np.mean(correct[true > 0] / true[true > 0]))


def _compute_f_score(sums: Sums, _: float, recall_weight: float, average: str) -> float:
    """Return the weighted harmonic mean of recall and precision, with 0 / 0 as 0."""
    correct, true, predicted, occurrence_counts = sums
    totals = recall_weight * true + (1 - recall_weight) * predicted
    if average == "micro":
        return float(correct.sum() / (totals.sum() or 1))
    scores = correct / np.where(totals > 0, totals, 1)
    if average == "binary":
        return float(scores[1])
    weights = true if average == "weighted" else occurrence_counts > 0
    return float(scores @ weights / (weights.sum() or 1))


def _average_outputs(compute_value: Callable[..., float], sums: Sums, _: float) -> float:
    return float(
        np.mean([compute_value(*pair) for pair in itertools.batched(sums, 2, strict=True)])
    )


def _build_mean_error(compute_sums: Any, tasks: tuple[str, ...] = REGRESSION) -> Metric:
    return Metric(Summary(compute_sums), _compute_mean, tasks, is_error=True)


def _build_probability_error(compute_sums: Any) -> Metric:
    return _build_mean_error(compute_sums, CLASSIFICATION)._replace(needs_probabilities=True)


def _build_f_scores(name: str, recall_weight: float) -> dict[str, Metric]:
    compute_value = partial(_compute_f_score, recall_weight=recall_weight)
    return {name: Metric(CLASS_OUTCOMES, partial(compute_value, average="binary"), ("binary",))} | {
        f"{name}_{each}": Metric(
            CLASS_OUTCOMES, partial(compute_value, average=each), CLASSIFICATION
        )
        for each in ("macro", "micro", "weighted")
    }


_compute_mean_auc = partial(_average_outputs, compute_roc_auc)

METRICS = {
    "r2": Metric(RESIDUALS, _compute_r2, REGRESSION),
    "mean_squared_error": Metric(RESIDUALS, _compute_squared_error, REGRESSION, True),
    "root_mean_squared_error": Metric(
        RESIDUALS, partial(_compute_squared_error, exponent=0.5), REGRESSION, True
    ),
    "mean_absolute_error": _build_mean_error(metric_sums.sum_absolute_errors),
    "mean_pinball_loss": _build_mean_error(metric_sums.sum_pinball_losses),
    "mean_poisson_deviance": _build_mean_error(partial(metric_sums.sum_deviances, power=1)),
    "mean_gamma_deviance": _build_mean_error(partial(metric_sums.sum_deviances, power=2)),
    "mean_tweedie_deviance": _build_mean_error(metric_sums.sum_deviances),
    "accuracy": Metric(Summary(metric_sums.sum_correct_rows), _compute_mean, CLASSIFICATION),
    "balanced_accuracy": Metric(
        CLASS_OUTCOMES, _compute_balanced_accuracy, ("binary", "multiclass")
    ),
    **_build_f_scores("f1", 0.5),
    **_build_f_scores("precision", 0),
    **_build_f_scores("recall", 1),
    "log_loss": _build_probability_error(metric_sums.sum_log_losses),
    "brier_score": _build_probability_error(metric_sums.sum_brier_scores),
    "roc_auc": Metric(SCORE_SKETCHES, _compute_mean_auc, ("binary", "multilabel")),
    "roc_auc_ovr": Metric(
        PROBABILITY_SKETCHES, _compute_mean_auc, CLASSIFICATION, needs_probabilities=True
    ),
    "average_precision": Metric(
        SCORE_SKETCHES, partial(_average_outputs, compute_average_precision), CLASSIFICATION
    ),
    "confusion_matrix": Metric(
        Summary(metric_sums.sum_confusions),
        lambda sums, _: sums[0].astype(float),
        ("binary", "multiclass"),
    ),
}
# The estimator's own loss, which only the search offers.
TRAINING_LOSS = _build_mean_error(metric_sums.sum_training_losses, REGRESSION + CLASSIFICATION)


def _negate_value(compute_value: Callable[..., float], *arguments: Any) -> float:
    return -compute_value(*arguments)


# Scorers' names, for which higher is better.
SCORERS = {
    f"neg_{name}" if metric.is_error else name: (
        metric._replace(compute_value=partial(_negate_value, metric.compute_value))
        if metric.is_error
        else metric
    )
    for name, metric in (METRICS | {"loss": TRAINING_LOSS}).items()
    if name != "confusion_matrix"
}
# Where the name of scikit-learn's function differs from that of its scorer.
FUNCTION_NAMES = {f"{name}_score": name for name in METRICS if name in SCORERS} | {
    "brier_score_loss": "brier_score"
}


def get_metric(name: str) -> Metric:
    return METRICS.get(FUNCTION_NAMES.get(name, name)) or SCORERS[name]


def get_task(loss: Loss, output_count: int) -> str:
    if not loss.has_labels:
        return "regression"
    return "multilabel" if loss.is_multilabel else "binary" if output_count == 1 else "multiclass"


def check_metric(
    parameter: str, name: Any, metrics: dict[str, Metric], loss: Loss, task: str
) -> None:
    """Raise an error unless `name` is among the `metrics`, and applies to such a model."""
    choices = [each for each, metric in metrics.items() if task in metric.tasks]
    if not isinstance(name, str) or name not in choices:
        scope = f"For a {task} task, " if isinstance(name, str) and name in metrics else ""
        raise ValueError(f"{scope}{parameter} must be one of {', '.join(choices)}; got {name!r}.")
    if metrics[name].needs_probabilities and not loss.has_probabilities:
        raise ValueError(f"{parameter}={name!r} needs probabilities, and so the logistic loss.")
    if name.endswith("tweedie_deviance") and not loss.has_log_link:
        raise ValueError(
            f"{parameter}={name!r} takes its power from a Poisson, Gamma or Tweedie loss, but the "
            f"model has loss={loss.name!r}."
        )
