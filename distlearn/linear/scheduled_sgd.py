"""`batch_size="auto"` of the SGD estimators: `AveragedSGD` with pyrfm's parameters."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from distlearn.backends import cpu
from distlearn.backends.specs import StepSchedule
from distlearn.data.block import Block
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.engine.training_data import TrainingData
from distlearn.features.operator import FeatureOperator
from distlearn.features.wrappers import StandardizedOperator
from distlearn.linalg.moments import HessianMoments, MomentPlan
from distlearn.linear.batch_solver import BatchSolver
from distlearn.linear.model import FittedLinearModel, LinearSolution, LinearSolver, SGDProgress
from distlearn.linear.problem import LinearProblem
from distlearn.solvers.averaged_sgd import AveragedSGD
from distlearn.utils.types import Callback


@dataclass(frozen=True)
class SGDSolver(LinearSolver):
    """The parameters that both solvers of the SGD estimators take, under the estimators' names."""

    eta0: float | str
    learning_rate: str
    power_t: float
    average: bool | int
    shuffle: bool
    max_iter: int
    tol: float | str | None
    n_iter_no_change: int
    alpha: float | str
    intercept_decay: float | None


class ScheduledSGD(SGDSolver):
    def solve(
        self,
        problem: LinearProblem,
        data: TrainingData,
        previous: FittedLinearModel | None,
        callback: Callback,
    ) -> LinearSolution:
        if isinstance(problem.operator, StandardizedOperator) and not previous:
            problem = replace(problem, operator=_standardize_exactly(problem.operator, data.engine))
        t = previous.sgd_progress.t if previous and previous.sgd_progress else 1
        eta0 = 1.0 if isinstance(self.eta0, str) else float(self.eta0)
        schedule = StepSchedule(self.learning_rate, eta0, float(self.power_t))
        step_size = functools.partial(cpu.compute_step_size, schedule, problem.penalty.l2)
        solver = AveragedSGD(self.max_iter, average=self.average, shuffle=self.shuffle)
        solver.set_params(schedule=lambda round_index: step_size(t - 1 + round_index))
        if self.tol != "auto":
            solver.set_params(tol=self.tol)
        batch_solver = BatchSolver(solver, self.n_iter_no_change)
        solution = batch_solver.solve(problem, data, previous, callback)
        report = solution.report._replace(interrupted=solution.report.interrupted or not self.tol)
        t += len(report.history)
        progress = SGDProgress(solution.last_iterate, bool(self.average), t, eta0)
        return solution._replace(report=report, sgd_progress=progress)


def build_standardized_operator(
    operator: FeatureOperator, moments: HessianMoments
) -> StandardizedOperator:
    variance = np.maximum(moments.scatter / moments.weight_sum, 0)
    return StandardizedOperator(operator, np.array([moments.mean, variance]))


def _standardize_exactly(operator: StandardizedOperator, engine: Engine) -> StandardizedOperator:
    """Replace the sample's moments by those of all rows, from one pass."""
    plan = MomentPlan(operator.matrix[0], np.float64, is_diagonal=True)
    sums = engine.reduce(MOMENT_SUMS, engine.broadcast_value(operator.inner), plan)
    return build_standardized_operator(operator.inner, plan.finalize_sums(*sums))


def _compute_moment_sums(block: Block, operator: FeatureOperator, plan: MomentPlan) -> tuple:
    return operator.compute_moment_sums(block, plan)


MOMENT_SUMS = Reduction("moment_sums/1", _compute_moment_sums)
