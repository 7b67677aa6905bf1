"""Averaged stochastic gradient descent on the driver, over batches of growing size."""

import itertools
import math
from collections import deque
from collections.abc import Callable

import numpy as np
from sklearn.utils import check_random_state

from distlearn.data.sampling import ALL_ROWS, RowSubset, draw_seed
from distlearn.solvers.base import Solver, SolverMonitor, SolverResult
from distlearn.solvers.convergence import ConvergenceCriterion
from distlearn.solvers.gradient_averager import GradientAverager, select_initial_step
from distlearn.solvers.objective import Objective
from distlearn.solvers.secant import Secant
from distlearn.utils.parameters import check_count, check_flag, check_number, store_parameters
from distlearn.utils.types import Callback, FloatArray, Seed

# The cumulative fraction of the rows after each batch, by the minimum of rows per variable.
# Early batches grow as fast as steps remove error. Late ones shrink, since the remaining error is
# a fraction of the last batch's step. Fewer rows per variable need more batches.
BATCH_BOUNDS = {
    1000: (1 / 16, 3 / 16, 7 / 16, 3 / 4, 1),
    0: (1 / 16, 3 / 16, 7 / 16, 11 / 16, 7 / 8, 1),
}
MIN_ROWS_FOR_BATCHES = 65536
# The nonmonotone line search accepts a cost up to the highest of this many recent costs.
LINE_SEARCH_MEMORY = 6


class AveragedSGD(Solver):
    """Averaged steps from batches of chunks, with a step size that is measured on the data.

    In the first pass, each batch's gradient joins a running average, weighted by its rows. Each
    batch is also evaluated at the previous point, which measures the curvature and moves the
    average to the current point. On a perfectly whitened problem that equals averaging the
    iterates; on a real one it leaves less error. On large data one pass usually suffices.
    Otherwise each further round is a Barzilai-Borwein step on all rows, so that sorted rows
    converge too.

    Parameters
    ----------
    max_passes : int, default=500
        The maximum number of passes over the rows.
    tol : float or None, default=5e-4
        Stop when the cost is within about this fraction of the minimum. None makes all passes.
    average : bool or int, default=True
        Whether to average. An int is the first round that is averaged.
    schedule : callable, default=None
        Maps the round, from 1, to the step size as a fraction of the measured one, which caps it.
        The reduction is halved with each pass, since full passes have no noise to suppress.
    shuffle : bool, default=True
        Whether `random_state` decides which rows are in which batch.
    random_state : int, RandomState or None, default=None
        Seeds the batches. In an estimator, None means the estimator's seed.
    callback : callable, default=None
        Receives a dict of `variables`, `nit`, `fun`, `step_size` and `n_passes` in each round.
        During the first pass `fun` is an estimate. Returning True ends the run.

    Examples
    --------
    >>> from distlearn import AveragedSGD, RandomFeatureRegressor
    >>> model = RandomFeatureRegressor("passthrough", alpha=0, solver=AveragedSGD(max_passes=50))
    >>> model.fit([[0], [1], [2]], [1, 3, 5]).coef_.round(3)
    array([2.])
    """

    supports_l1 = True

    def __init__(
        self,
        max_passes: int = 500,
        tol: float | None = 5e-4,
        average: bool | int = True,
        schedule: Callable[[int], float] | None = None,
        shuffle: bool = True,
        random_state: Seed = None,
        callback: Callback | None = None,
    ) -> None:
        store_parameters(self, locals())

    def validate_parameters(self) -> None:
        super().validate_parameters()
        check_count("max_passes", self.max_passes)
        check_number("tol", self.tol, alternatives=[None])
        check_flag("shuffle", self.shuffle)
        check_random_state(self.random_state)
        if not isinstance(self.average, bool | np.bool_):
            check_count("average", self.average, minimum=0)
        if self.schedule is not None and not callable(self.schedule):
            raise ValueError(f"schedule must be a function or None; got {self.schedule!r}.")

    def _minimize_objective(
        self, objective: Objective, start: FloatArray, monitor: SolverMonitor
    ) -> SolverResult:
        if not (batches := self._plan_batches(objective.row_count, len(start))):
            return self._run_full_passes(objective, [start], monitor)
        criterion = ConvergenceCriterion(objective, self.tol)
        averager = GradientAverager(objective, start, self.average)
        while True:
            for batch in batches:
                if not averager.evaluate_batch(batch, len(monitor.history)):
                    continue
                point, cost, *_ = averager.mean
                monitor.record_round(point, cost, batch == ALL_ROWS, step_size=averager.step_size)
                if monitor.interrupted:
                    return monitor.build_result(point, cost, False, averager.iterate)
                averager.take_step(self._apply_schedule(averager.step_size, monitor))
            # The estimate needs a full step from the average over all rows.
            cost, suboptimality = averager.mean.cost, math.inf
            if self._apply_schedule(1.0, monitor) > 0.9 and int(self.average) in (1, 2):
                cost, suboptimality = averager.estimate_suboptimality()
            converged = suboptimality <= criterion.get_absolute_tolerance(cost)
            if converged or monitor.pass_count >= self.max_passes:
                return monitor.build_result(averager.point, cost, converged, averager.iterate)
            if suboptimality == math.inf:
                return self._run_full_passes(objective, [start, averager.point], monitor)
            batches = [ALL_ROWS]

    def _plan_batches(self, row_count: int, variable_count: int) -> list[RowSubset]:
        if row_count < MIN_ROWS_FOR_BATCHES:
            return []
        plans = BATCH_BOUNDS.items()
        bounds = next(list(plan) for ratio, plan in plans if row_count >= ratio * variable_count)
        while bounds[0] * row_count > 4 * max(MIN_ROWS_FOR_BATCHES, 32 * variable_count):
            bounds.insert(0, bounds[0] / 4)
        seed = draw_seed(self.random_state) + 1 if self.shuffle else 0
        return [RowSubset(low, high, seed) for low, high in itertools.pairwise([0.0, *bounds])]

    def _apply_schedule(self, step_size: float, monitor: SolverMonitor) -> float:
        if self.schedule is None:
            return step_size
        reduction = 1 - min(self.schedule(len(monitor.history)), 1)
        return step_size * (1 - reduction / 2 ** max(math.ceil(monitor.pass_count) - 1, 0))

    def _run_full_passes(
        self, objective: Objective, candidates: list[FloatArray], monitor: SolverMonitor
    ) -> SolverResult:
        """Run the spectral projected gradient method from the best of `candidates`."""
        criterion = ConvergenceCriterion(objective, self.tol)
        costs, gradients, _ = objective.evaluate_points(candidates)
        best = int(costs[-1] < costs[0])
        point, cost, gradient = candidates[best], costs[best], gradients[best]
        step_size = monitor.history[-1]["step_size"] if monitor.history else 0
        step_size = step_size or select_initial_step(objective, point, gradient)
        recent_costs = deque([cost], maxlen=LINE_SEARCH_MEMORY)
        while True:
            monitor.record_round(point, cost, step_size=step_size)
            scheduled = self._apply_schedule(step_size, monitor)
            trial = objective.take_step(point, gradient, scheduled)
            projected = gradient if objective.has_gradient_steps else (point - trial) / scheduled
            converged = criterion.check_convergence(point, cost, gradient, projected)
            if converged or monitor.interrupted or monitor.pass_count >= self.max_passes:
                return monitor.build_best_result(converged)
            (trial_cost,), (trial_gradient,), _ = objective.evaluate_points([trial])
            secant = Secant(trial - point, trial_gradient - gradient)
            if trial_cost <= max(recent_costs):
                point, cost, gradient = trial, trial_cost, trial_gradient
                recent_costs.append(cost)
                default = min(2 * step_size, 1e100)
                if objective.has_discontinuous_gradient:  # which would shrink BB2 steps to zero
                    step_size = secant.compute_bb1_step(default)
                else:
                    step_size = secant.compute_adaptive_bb_step(default)
            else:
                shorter = secant.compute_adaptive_bb_step(0.0)
                step_size = float(np.clip(shorter, scheduled / 100, scheduled / 2)) or step_size
