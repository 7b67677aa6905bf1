"""The scores that rank candidates, and the classes that their folds lack."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Job, Reduction
from distlearn.features.operator import FeatureOperator
from distlearn.inspection.evaluation import (
    RawPredictor,
    build_metric_reduction,
    estimate_summary_bytes,
    finalize_metrics,
    summarize_block,
)
from distlearn.inspection.metric_sums import get_quantile_levels
from distlearn.inspection.metrics import SCORERS, check_metric, get_task
from distlearn.losses import Loss
from distlearn.model_selection.trials import Trial
from distlearn.utils.grouping import batch_by_size, group_by_key
from distlearn.utils.types import FloatArray

# The limit on the result of one task. A larger grid takes more reads.
MAX_RESULT_BYTES = 3 * 2**27


def resolve_scoring(scoring: Any, losses: Sequence[Loss], output_count: int = 1) -> str:
    """Validate `scoring` for candidates with these `losses`.

    Every classification metric applies to one output, so that serves until the classes are counted.
    """
    if scoring is None:
        return "accuracy" if losses[0].has_labels else "r2"
    for loss in losses:
        check_metric("scoring", scoring, SCORERS, loss, get_task(loss, output_count))
    if len({_get_score_parameters(scoring, loss) for loss in losses}) > 1:
        raise ValueError(
            f"scoring={scoring!r} depends on the loss and its parameters, so it cannot compare "
            "candidates with different losses."
        )
    return scoring


def _get_score_parameters(scoring: str, loss: Loss) -> Any:
    return {
        "neg_loss": loss,
        "neg_mean_pinball_loss": get_quantile_levels(loss),
        "neg_mean_tweedie_deviance": loss.power,
    }.get(scoring)


def score_trials(engine: Engine, trials: list[Trial], scoring: str) -> None:
    """Score all trials that have no score yet, and find the classes that their folds lack."""

    def estimate_bytes(trial: Trial) -> int:
        row_count = engine.select_rows(trial.fold.validation).row_count
        return estimate_summary_bytes([scoring], row_count, trial.problem.output_count)

    unscored = (trial for trial in trials if trial.score is None)
    for batch in batch_by_size(unscored, estimate_bytes, MAX_RESULT_BYTES):
        groups = group_by_key(
            batch, lambda trial: (trial.fold.validation, trial.problem.operator, trial.problem.loss)
        )
        class_jobs = _build_class_jobs(batch)
        jobs = [_build_score_job(engine, group, scoring) for group in groups]
        results = engine.reduce_jobs([*jobs, *class_jobs])
        for group, group_sums in zip(groups, results, strict=False):
            for trial, sums in zip(group, group_sums, strict=True):
                trial.score = finalize_metrics(sums, [scoring])[scoring]
        if class_jobs:
            subsets = (job.subset for job in class_jobs)
            _record_missing_classes(batch, dict(zip(subsets, results[len(jobs) :], strict=True)))


def _build_score_job(engine: Engine, trials: list[Trial], scoring: str) -> Job:
    problem, models = trials[0].problem, np.array([trial.parameters for trial in trials])
    reduction = build_metric_reduction([scoring])
    reduction = reduction._replace(key="trial_metrics/1", map_block=_summarize_models)
    arguments = engine.broadcast_value(problem.operator), models, problem.loss, [scoring]
    return Job(trials[0].fold.validation, reduction, arguments)


def _summarize_models(
    block: Block, operator: FeatureOperator, models: FloatArray, loss: Loss, names: list[str]
) -> list[Any]:
    predict_raw = functools.partial(operator.predict_raw, parameters=np.concatenate(models))
    model_count, output_count, _ = models.shape
    return summarize_block(block, RawPredictor(predict_raw, output_count, loss, model_count), names)


def _build_class_jobs(trials: list[Trial]) -> list[Job]:
    if not trials[0].problem.loss.has_labels:
        return []
    reduction = Reduction("class_weights/1", _sum_class_weights)
    arguments = (max(trials[0].problem.output_count, 2),)
    subsets = (rows for trial in trials for rows in (trial.fold.training, trial.fold.validation))
    return [Job(rows, reduction, arguments) for rows in dict.fromkeys(subsets)]


def _sum_class_weights(block: Block, class_count: int) -> tuple[FloatArray]:
    if block.y.shape[1] > 1:
        return (block.sample_weight @ block.y,)
    return (np.bincount(block.y[:, 0].astype(int), block.sample_weight, class_count),)


def _record_missing_classes(trials: list[Trial], sums: dict[Any, tuple[FloatArray]]) -> None:
    targets = trials[0].data.targets
    classes = targets.classes if targets.class_counts else np.arange(targets.output_count)
    for trial in trials:
        for role in ("training", "validation"):
            (weights,) = sums[getattr(trial.fold, role)]
            trial.missing_classes[role] = classes[weights == 0].tolist()
