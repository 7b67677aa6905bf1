"""`batch_size=1` of the SGD estimators: a step after every row, as in pyrfm."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.extmath import row_norms

from distlearn.backends.specs import SGDRule, SGDState, StepSchedule
from distlearn.engine.reduction import Reduction
from distlearn.engine.training_data import TrainingData
from distlearn.features.wrappers import StandardizedOperator
from distlearn.linear.early_stopping import EarlyStopping
from distlearn.linear.epochs import SGDStepper, run_epoch
from distlearn.linear.model import (
    FittedLinearModel,
    LinearSolution,
    SampleWeightStatistics,
    SGDProgress,
)
from distlearn.linear.problem import LinearProblem
from distlearn.linear.scheduled_sgd import SGDSolver
from distlearn.solvers.base import FitReport
from distlearn.solvers.convergence import CostHistory
from distlearn.utils.types import Callback, FloatArray

# Without an average to cancel their noise, steps must be shorter by this factor.
UNAVERAGED_STEP_DIVISOR = 16
# With tol="auto", a run ends when a window of epochs gains less than this fraction of a constant
# model's cost. A window has about this many rows, in at most this many epochs.
MIN_IMPROVEMENT = 1e-3
WINDOW_ROWS, MAX_WINDOW_EPOCHS = 100_000, 20
# A run that multiplies the cost by this much has diverged, even if it is still finite.
DIVERGENCE_RATIO = 1e6
COST_SAMPLE_ROWS = 4096

WEIGHT_STATISTICS = Reduction(
    "weight_statistics/1",
    SampleWeightStatistics.from_block,
    SampleWeightStatistics.merge_statistics,
)


class SequentialSGD(SGDSolver):
    """The kernel standardizes features by running moments, so it works on the inner operator."""

    def solve(
        self,
        problem: LinearProblem,
        data: TrainingData,
        previous: FittedLinearModel | None,
        callback: Callback,
    ) -> LinearSolution:
        progress = previous.sgd_progress if previous else None
        statistics = data.engine.reduce(WEIGHT_STATISTICS)
        average_after = self.average + min(statistics.row_count, problem.feature_count)
        if seen := (progress.weight_statistics if progress and problem.summary else None):
            statistics = seen.merge_statistics(statistics)
        if not isinstance(self.eta0, str):
            eta0 = float(self.eta0)
        elif progress and seen:  # a later batch may be too small to measure the features on
            eta0 = progress.eta0 * seen.imbalance / statistics.imbalance
        else:
            eta0 = self._compute_stable_step(problem, data, statistics)
        rule = self._build_rule(problem, eta0, average_after)
        state = self._build_initial_state(problem, data, previous)
        if isinstance(problem.operator, StandardizedOperator):
            problem = replace(problem, operator=problem.operator.inner)
        problem = replace(problem, loss=rule.loss, summary=None)
        stepper = SGDStepper(problem.operator, rule, statistics.mean_weight)
        state, report = self._run_epochs(problem, data, stepper, state, callback)
        is_averaged = 0 < self.average < state.t
        parameters = state.average if is_averaged else state.iterate
        progress = SGDProgress(state.iterate, is_averaged, state.t, eta0, statistics)
        operator, cost = stepper.build_operator(state), report.history[-1]["fun"]
        return LinearSolution(operator, parameters, state.iterate, cost, report, None, progress)

    def _compute_stable_step(
        self, problem: LinearProblem, data: TrainingData, statistics: SampleWeightStatistics
    ) -> float:
        """Return the longest step that overshoots on hardly any row. The rule limits the rest."""
        penalty = problem.penalty
        features = problem.operator.compute_features(data.sample.subsample_rows(1024).rows.X)
        squared_norm = float(np.quantile(row_norms(features, squared=True), 0.99))
        squared_norm += penalty.has_intercept
        curvature = problem.loss.max_hessian * squared_norm * statistics.imbalance
        curvature += max(penalty.l2, penalty.intercept if penalty.has_intercept else 0)
        step_size = 1 / (curvature or 1) / (1 if self.average else UNAVERAGED_STEP_DIVISOR)
        if self.learning_rate == "inv_scaling":  # which would otherwise decay within a few rows
            step_size *= statistics.row_count ** min(self.power_t, 1)
        return step_size

    def _build_rule(self, problem: LinearProblem, eta0: float, average_after: int) -> SGDRule:
        loss, (l1, l2, intercept_decay) = problem.loss.replace_smoothing(0.0), problem.penalty
        penalties = float(l1), float(l2), float(intercept_decay)
        schedule = StepSchedule(self.learning_rate, eta0, float(self.power_t))
        normalize = isinstance(problem.operator, StandardizedOperator)
        # A step size that the user's parameters determine is never shortened.
        is_limited = (self.alpha if self.learning_rate == "pegasos" else self.eta0) == "auto"
        max_hessian = loss.max_hessian if is_limited else 0.0
        return SGDRule(loss, schedule, *penalties, normalize, float(average_after), max_hessian)

    def _build_initial_state(
        self, problem: LinearProblem, data: TrainingData, previous: FittedLinearModel | None
    ) -> SGDState:
        operator = problem.operator
        moments: FloatArray = np.zeros((2, problem.feature_count))
        if previous and (progress := previous.sgd_progress):
            iterate = problem.constrain_intercept(progress.last_iterate)
            average = problem.constrain_intercept(previous.parameters)
            moments = operator.matrix if isinstance(operator, StandardizedOperator) else moments
            return SGDState(iterate, average, moments, int(progress.t))
        if isinstance(operator, StandardizedOperator):
            # As in pyrfm, the running mean starts at a random row other than the first.
            count = data.engine.rows.row_count
            index = 1 + np.random.RandomState(data.seed).randint(count - 1) if count > 1 else 0
            row = data.engine.take_rows(np.array([index]))
            X = row.X if row.sample_weight.any() else data.sample.rows.X[:1]
            moments[0] = operator.inner.compute_features(X)[0]
        start: FloatArray = np.zeros(problem.shape)
        if self.intercept_decay is None:
            # From zero, the coefficients would absorb part of a large mean, and lose it slowly.
            start = problem.fit_constant(data.sample.rows)
        return SGDState(start, start, moments)

    def _run_epochs(
        self,
        problem: LinearProblem,
        data: TrainingData,
        stepper: SGDStepper,
        state: SGDState,
        callback: Callback,
    ) -> tuple[SGDState, FitReport]:
        """Return the last state, or with early stopping the best one."""
        rows, validation = data.sample.subsample_rows(COST_SAMPLE_ROWS).rows, data.validation_engine
        early_stopping = validation and EarlyStopping(problem, data, self.n_iter_no_change)

        def get_parameters(state: SGDState) -> FloatArray:
            return state.average if self.average else state.iterate

        def compute_cost(state: SGDState) -> float:
            current = replace(problem, operator=stepper.build_operator(state))
            return current.compute_cost(rows, get_parameters(state))

        constant_cost = problem.compute_cost(rows, problem.fit_constant(data.sample.rows))
        zero_cost = problem.compute_cost(rows, np.zeros(problem.shape))
        max_cost = DIVERGENCE_RATIO * max(compute_cost(state), zero_cost)
        history: list[dict[str, Any]] = []
        costs, best_state, converged = CostHistory(), state, False
        while not converged and len(history) < (1 if data.is_partial else self.max_iter):
            initial_t = state.t
            epoch = run_epoch(data.engine, stepper, state, data.seed if self.shuffle else None)
            for fraction, state in epoch:
                if not math.isfinite(state.loss + state.violation):
                    raise _build_divergence_error(stepper.rule.schedule, state)
                step_count = max(state.t - initial_t, 1)
                entry = {"fun": state.loss / step_count, "n_passes": len(history) + fraction}
                callback(entry)
            history.append({"nit": len(history) + 1, **entry, "violation": state.violation})
            if isinstance(self.tol, str):
                costs.add_cost(compute_cost(state))
                window = min(-(-WINDOW_ROWS // step_count), MAX_WINDOW_EPOCHS)
                converged = costs.compute_improvement(window) <= MIN_IMPROVEMENT * constant_cost
            else:
                converged = state.violation < (self.tol or 0)
            parameters = get_parameters(state)
            if isinstance(operator := stepper.build_operator(state), StandardizedOperator):
                parameters = operator.map_to_inner(parameters)
            if not early_stopping or early_stopping.record_loss(parameters):
                best_state = state
            converged = converged or bool(early_stopping and early_stopping.has_plateaued)
        if 0 < max_cost < compute_cost(best_state):
            raise _build_divergence_error(stepper.rule.schedule, state)
        report = FitReport(history, float(len(history)), converged, interrupted=not self.tol)
        return best_state, early_stopping.update_report(report) if early_stopping else report


def _build_divergence_error(schedule: StepSchedule, state: SGDState) -> FloatingPointError:
    advice = f"Lower eta0, which is {schedule.eta0:g}, or scale the features with normalize=True."
    if schedule.name == "pegasos":
        advice = 'The "pegasos" step is C/(alpha·t), whatever eta0 is. Raise alpha.'
    return FloatingPointError(f"Training diverged within {state.t - 1} steps. {advice}")
