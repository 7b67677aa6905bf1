"""An active-set method for hinge losses, on which gradient steps can plateau above the minimum.

Each round samples the rows near the margin, and adds a linear term that gives their cost the
gradient of all rows. The driver solves that subproblem exactly. Its improvement estimates the
suboptimality of the whole problem.
"""

import math
from copy import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.sampling import SAMPLING_STRIDE, generate_row_uniforms
from distlearn.engine.driver_sample import DriverSample
from distlearn.engine.reduction import Reduction
from distlearn.features.operator import FeatureOperator
from distlearn.linear import sizes
from distlearn.linear.piecewise import MAX_GRAM_FLOPS, solve_piecewise
from distlearn.linear.problem import LinearObjective, LinearProblem
from distlearn.losses import Loss
from distlearn.solvers.base import Solver, SolverMonitor, SolverResult
from distlearn.solvers.convergence import PLATEAU_LENGTH, ConvergenceCriterion
from distlearn.solvers.objective import Estimate, Objective
from distlearn.utils.parameters import store_parameters
from distlearn.utils.types import Callback, FloatArray

# Beyond this, the driver's memory holds fewer than eight rows per feature.
MAX_FEATURES = math.isqrt(sizes.MAX_FEATURE_BYTES // 64)
# A loss is concentrated if its effective number of rows is below this fraction.
MAX_CONCENTRATED_FRACTION = 0.02
# Rows this close to the margin are sampled alike, since a step may move any of them onto it.
MARGIN_RADIUS = 0.1
# With one active-set round, these are still fewer passes than a plateau takes.
GRADIENT_PASSES = PLATEAU_LENGTH - 2
# The line search evaluates these step lengths in one pass.
STEP_LENGTHS = np.append(0.4 ** np.arange(9), 0)
MAX_ROUNDS = 20
# Rows that violated the margin after one of this many full steps are sampled, to prevent cycling.
TRIAL_MEMORY = 4
# A sample that lacks some rows on the margin overestimates the improvement by up to this factor.
MAX_OVERESTIMATE = 8
# A subproblem may be unbounded, so moving a prediction by one costs this fraction of the cost.
DAMPING = 1e-7


class SolverPlan(NamedTuple):
    """Solvers to run in turn, and how far their reports of convergence are valid."""

    stages: list[Solver]
    may_stop_early: bool = True
    max_converged_rounds: float = math.inf  # a longer fit never counts as converged


def add_active_set_stage(
    stages: list[Solver], problem: LinearProblem, sample: DriverSample, start: FloatArray
) -> SolverPlan:
    """For a hinge loss, hand over to `ActiveSetSolver` before any of the `stages` can plateau."""
    if not problem.loss.has_margin:
        return SolverPlan(stages)
    is_concentrated = _is_loss_concentrated(problem, sample, start)
    limits = [getattr(stage, stage.pass_limit_name, 0) for stage in stages]
    index = next((index for index, limit in enumerate(limits) if limit > PLATEAU_LENGTH), None)
    tol = None if index is None else getattr(stages[index], "tol", None)
    if index is None or tol is None or problem.feature_count > MAX_FEATURES or problem.summary:
        return SolverPlan(stages, max_converged_rounds=0 if is_concentrated else PLATEAU_LENGTH)
    shortened = copy(stages[index]).set_params(**{stages[index].pass_limit_name: GRADIENT_PASSES})
    stages, remaining_passes = [*stages[:index], shortened], sum(limits[index:]) - GRADIENT_PASSES
    final = ActiveSetSolver(sample.rows, remaining_passes, tol, shortened.callback)
    if is_concentrated:
        return SolverPlan([stages[0], final], may_stop_early=False)
    return SolverPlan([*stages, final])


def _is_loss_concentrated(
    problem: LinearProblem, sample: DriverSample, parameters: FloatArray
) -> bool:
    """If few rows carry a hinge's loss, its curvature does not bound the suboptimality."""
    if not problem.loss.is_nonsmooth or sizes.is_solved_by_sample(problem, sample):
        return False
    rows = sample.rows
    (violations,) = _compute_violations(rows, problem.operator, problem.loss, parameters[None])
    losses = violations.clip(0).sum(axis=1)
    mean, square = (np.average(losses**power, weights=rows.sample_weight) for power in (1, 2))
    return bool(mean**2 <= MAX_CONCENTRATED_FRACTION * square)


class ActiveSetSolver(Solver):
    """Two passes per round: a line search, and a draw of rows. `rows` is an initial sample."""

    supports_l1 = True
    needs_whitening = False

    def __init__(self, rows: Block, max_passes: int, tol: float, callback: Callback | None) -> None:
        store_parameters(self, locals())

    def _minimize_objective(
        self, objective: Objective, start: FloatArray, monitor: SolverMonitor
    ) -> SolverResult:
        assert isinstance(objective, LinearObjective)
        problem, criterion = objective.problem, ConvergenceCriterion(objective, self.tol)
        rows, points = self.rows, objective.to_parameters(start)[None]
        trials: list[FloatArray] = []
        for round_index in range(min(self.max_passes // 2, MAX_ROUNDS)):
            costs, gradients, weight_sum = objective.evaluate_points(points)
            best = np.argmin(costs)
            parameters, cost = points[best], costs[best]
            monitor.record_round(parameters.ravel(), cost)
            if monitor.interrupted:
                break
            trials = [points[0], *trials][:TRIAL_MEMORY]
            rows = _draw_active_rows(objective, rows, np.array([parameters, *trials]), round_index)
            current = Estimate(parameters, cost, gradients[best], weight_sum)
            step, improvement = _solve_subproblem(problem, rows, current)
            tolerance = criterion.get_absolute_tolerance(cost)
            if round_index and costs[-1] - cost <= tolerance and problem.loss.is_nonsmooth:
                tolerance *= MAX_OVERESTIMATE  # the line search has stalled
            if abs(improvement) <= tolerance:
                return monitor.build_best_result(converged=True)
            points = parameters + STEP_LENGTHS[:, None, None] * step
        return monitor.build_best_result(converged=False)


def _solve_subproblem(
    problem: LinearProblem, rows: Block, current: Estimate
) -> tuple[FloatArray, float]:
    """Return the step from the `current` evaluation on all rows, and its improvement."""
    start, cost, gradient, weight_sum = current
    scale = weight_sum / rows.sample_weight.sum()  # a problem averages over its own rows' weight
    problem = problem.scale_penalty(scale)
    sample_cost, sample_gradient = problem.compute_cost_gradient(rows, start)
    correction = scale * gradient - sample_gradient
    step = solve_piecewise(problem, rows, start, correction, DAMPING * cost) - start
    new_cost = problem.compute_cost(rows, start + step)
    improvement = (sample_cost - new_cost - np.vdot(correction, step)) / scale
    if improvement > cost:  # impossible, so the correction is noise, as for a class on the margin
        step = solve_piecewise(problem, rows, start, 0 * correction, DAMPING * cost) - start
    return step, improvement


class PrioritySample(NamedTuple):
    """Rows with their sampling weights, in descending order of weight / uniform."""

    rows: Block
    weights: FloatArray
    priorities: FloatArray


def _draw_active_rows(
    objective: LinearObjective, previous_rows: Block, models: FloatArray, seed: int
) -> Block:
    """Priority sampling: the first row left out sets the inclusion probabilities."""
    problem, feature_count = objective.problem, objective.problem.feature_count
    size = min(
        max(16 * feature_count * problem.output_count, 4096),
        max(MAX_GRAM_FLOPS // (problem.output_count * feature_count**2), 4 * feature_count),
        2 * sizes.select_hessian_sample_size(feature_count),
        sizes.MAX_FEATURE_BYTES // (8 * feature_count),
    )
    totals = _compute_sampling_scores(previous_rows, problem.operator, problem.loss, models).sum(0)
    totals[2:] += totals[1]  # the trials were fitted to these rows, so few of them violate
    score_scales = 1 / np.where(totals > 0, totals, 1)
    reduction = Reduction("active_rows/1", _draw_block_rows, partial(_select_top_rows, size + 1))
    arguments = objective.operator_handle, problem.loss, models, score_scales, seed, size + 1
    rows, weights, priorities = objective.engine.reduce(reduction, *arguments)
    if len(priorities) > size:
        inverse_probabilities = np.maximum(priorities[size] / weights, 1)
        rows = rows._replace(sample_weight=rows.sample_weight * inverse_probabilities)
    return rows.take_rows(slice(size))


def _compute_violations(
    rows: Block, operator: FeatureOperator, loss: Loss, models: FloatArray
) -> list[FloatArray]:
    """Return 1 − margin for each of the `models`, as (row, output)."""
    targets = loss.encode_targets(rows.y, models.shape[1])
    raw = operator.predict_raw(rows.X, np.concatenate(models))
    return [1 - targets * part for part in np.hsplit(raw, len(models))]


def _compute_sampling_scores(
    rows: Block, operator: FeatureOperator, loss: Loss, models: FloatArray
) -> FloatArray:
    """Return a column each for proximity to the margin, the loss, and new loss in each trial."""
    current, *trials = _compute_violations(rows, operator, loss, models)
    distances = np.abs(current) if loss.is_nonsmooth else np.maximum(-current, 0)
    new_losses = (trial.clip(0) * (current < MARGIN_RADIUS) for trial in trials)
    scores = np.maximum(distances, MARGIN_RADIUS) ** -2, current.clip(0), *new_losses
    return rows.sample_weight[:, None] * np.sum(scores, axis=2).T


def _draw_block_rows(
    block: Block,
    operator: FeatureOperator,
    loss: Loss,
    models: FloatArray,
    score_scales: FloatArray,
    seed: int,
    size: int,
) -> PrioritySample:
    weights = _compute_sampling_scores(block, operator, loss, models) @ score_scales
    uniforms = 1 - generate_row_uniforms(block.start, block.row_count, seed, SAMPLING_STRIDE)
    return _select_top_rows(size, PrioritySample(block, weights, weights / uniforms))


def _select_top_rows(size: int, *samples: PrioritySample) -> PrioritySample:
    blocks, *columns = zip(*samples, strict=True)
    weights, priorities = map(np.concatenate, columns)
    top = np.argsort(-priorities, kind="stable")[: min(size, np.count_nonzero(priorities))]
    return PrioritySample(concatenate_blocks(*blocks).take_rows(top), weights[top], priorities[top])
