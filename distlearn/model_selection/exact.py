"""Solve all trials with a squared loss from the normal equations of their features and folds."""

from copy import deepcopy
from typing import Any

import numpy as np

from distlearn.data.sampling import RowSelector
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Job, add_results
from distlearn.inspection.metrics import RESIDUALS, SCORERS
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linalg.moments import MomentPlan
from distlearn.linear.least_squares import NORMAL_SUMS, NormalEquations
from distlearn.model_selection.scoring import MAX_RESULT_BYTES
from distlearn.model_selection.trials import Trial
from distlearn.utils.grouping import batch_by_size, group_by_key
from distlearn.utils.threads import map_in_threads

# A variance below this fraction of the mean square that it came from has too few correct digits.
MIN_VARIANCE_FRACTION = 1e-9


def solve_exact_trials(engine: Engine, trials: list[Trial], scoring: str) -> None:
    """Set the parameters and scores of the `trials`, where the sums give them precisely."""
    by_operator = group_by_key(trials, lambda trial: trial.problem.operator)
    groups = [_TrialGroup(each, scoring) for each in by_operator]
    for batch in batch_by_size(groups, lambda group: group.result_bytes, MAX_RESULT_BYTES):
        jobs = [job for group in batch for job in group.build_jobs(engine)]
        results = iter(engine.reduce_jobs(jobs))
        for group in batch:
            group.solve_trials({subset: next(results) for subset in group.subsets})


class _TrialGroup:
    """The trials that share a feature map, and the subsets of rows whose sums they need."""

    def __init__(self, trials: list[Trial], scoring: str) -> None:
        self.trials, self.metric = trials, SCORERS[scoring]
        # With an offset, the sums are those of y minus the offset.
        has_offset = trials[0].data.engine.rows.offset is not None
        self.is_scored_by_sums = self.metric.summary is RESIDUALS and not has_offset
        self.problem = problem = trials[0].problem
        # Sums around typical features and targets preserve precision.
        rows = trials[0].data.sample.rows
        rows = rows.take_rows(slice(None, None, -(-rows.row_count // 64)))
        center = np.median(problem.operator.compute_features(rows.X), axis=0)
        self.plan = MomentPlan(center.astype(float), np.float64)
        intercept = np.median(problem.loss.encode_targets(rows.y, problem.output_count), axis=0)
        coef = np.zeros((problem.output_count, problem.feature_count))
        self.origin = append_intercept(coef, intercept * problem.penalty.has_intercept)
        subsets = [part for trial in trials for part in trial.fold.training.parts]
        if self.is_scored_by_sums:
            subsets += [trial.fold.validation for trial in trials]
        self.subsets = list(dict.fromkeys(subsets))
        self.result_bytes = 6 * problem.feature_count**2 * len(self.subsets)  # packed float64

    def build_jobs(self, engine: Engine) -> list[Job]:
        operator = engine.broadcast_value(self.problem.operator)
        arguments = operator, self.plan, self.origin, self.problem.loss
        return [Job(subset, NORMAL_SUMS._replace(fan_in=2), arguments) for subset in self.subsets]

    def solve_trials(self, sums: dict[RowSelector, Any]) -> None:
        for trials in group_by_key(self.trials, lambda trial: trial.fold):
            fold = trials[0].fold
            training = self._build_equations(*(sums[part] for part in fold.training.parts))
            map_in_threads(lambda trial: _solve_trial(trial, training), trials)  # noqa: B023
            if self.is_scored_by_sums:
                solved = [trial for trial in trials if trial.parameters is not None]
                self._score_trials(solved, sums[fold.validation])

    def _score_trials(self, trials: list[Trial], sums: Any) -> None:
        """Leave the scores to the scoring pass if the `sums` have no weight or lack precision."""
        _, _, weight_sum, _, _ = sums
        if not weight_sum:
            return
        equations = self._build_equations(sums)
        # The origin is a constant model, so its residuals are the targets minus a constant.
        (_, constant), (_, bias) = map(split_intercept, (equations.origin, equations.gradient))
        variance = 2 * equations.losses - bias**2
        if (variance < MIN_VARIANCE_FRACTION * equations.losses).any():
            return
        for trial in trials:
            errors = 2 * equations.compute_losses(trial.parameters)
            trial.score = self.metric.compute_value((1.0, constant - bias, variance, errors), 1.0)

    def _build_equations(self, *sums: Any) -> NormalEquations:
        return NormalEquations.from_sums(self.plan, self.origin, deepcopy(add_results(*sums)))


def _solve_trial(trial: Trial, equations: NormalEquations) -> None:
    step = equations.find_minimum(trial.problem)
    # With an intercept the sums are centered, and `is_resolved` tells whether they suffice.
    # Without one, large means cancel, and the trial's own solver must make further passes.
    if step.needs_refinement and not trial.problem.penalty.has_intercept:
        return
    trial.parameters = step.variables.reshape(trial.problem.shape)
    trial.converged = step.is_resolved
