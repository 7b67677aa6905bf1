"""Fits on the driver sample: the starting point of a linear fit, and the scale of residuals."""

from functools import partial

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.driver_sample import DriverSample
from distlearn.engine.training_data import ValidationSplit
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.intercept import split_intercept
from distlearn.linear import sizes
from distlearn.linear.hessian import build_preconditioner, draw_hessian_samples
from distlearn.linear.least_squares import NormalEquations
from distlearn.linear.leverage_sampling import draw_leverage_sample
from distlearn.linear.piecewise import can_solve_piecewise, solve_piecewise
from distlearn.linear.preconditioner import PreconditionedObjective, Preconditioner
from distlearn.linear.problem import LinearObjective, LinearProblem, Penalty
from distlearn.losses import SquaredLoss
from distlearn.solvers.averaged_sgd import AveragedSGD
from distlearn.solvers.lbfgs import LBFGS
from distlearn.utils.types import ArrayLike, FloatArray

PASSES_PER_STAGE = 12
COARSE_STAGE_COUNT = 2
FULL_STAGE_COUNT = 12
STAGES_BEFORE_EXACT_SOLUTION = 3
COARSE_PRECONDITIONER_COUNT = 4  # the first stages have a coarse preconditioner
# Continuation divides the smoothing by this factor in each stage.
SMOOTHING_DECAY = 4
# The support vectors of a hinge become apparent only near the minimum.
MARGIN_LOSS_DRAW_COUNT = 3


def initialize_parameters(
    objective: LinearObjective, sample: DriverSample, start: FloatArray | None
) -> tuple[FloatArray, Preconditioner, DriverSample]:
    """Return `start` or the sample's solution, the preconditioner there, and the best sample."""
    problem = objective.problem
    models: list[FloatArray] = []  # the solution on each sample so far
    is_solved = sizes.is_solved_by_sample(problem, sample)
    draw_count = MARGIN_LOSS_DRAW_COUNT if problem.loss.has_margin and start is None else 1
    while True:
        if start is not None:
            parameters, preconditioner = start, build_preconditioner(problem, sample, start)
        elif problem.loss.is_quadratic:
            parameters, preconditioner = solve_sample_least_squares(problem, sample)
        else:
            guess = models[-1] if models else None
            parameters = _solve_sample_iteratively(problem, sample, objective.row_count, guess)
            preconditioner = build_preconditioner(problem, sample, parameters, is_coarse=is_solved)
        models.append(parameters)
        can_redraw = not is_solved and len(models) <= draw_count
        drawn = can_redraw and draw_leverage_sample(objective, sample, models, preconditioner)
        if not drawn:
            return parameters, preconditioner, sample
        sample = drawn


def solve_sample_least_squares(
    problem: LinearProblem, sample: DriverSample
) -> tuple[FloatArray, Preconditioner]:
    """Take one Newton step on the rows that the Hessian comes from, which is exact for them."""
    constant = problem.fit_constant(sample.rows)
    (hessian_sample,) = draw_hessian_samples(problem, sample, None)
    rows = hessian_sample.sample.rows
    if sizes.has_dense_hessian(problem) and not sizes.has_low_rank_hessian(problem, rows.row_count):
        plan = problem.operator.plan_moments(rows, problem.penalty.l2)
        step = NormalEquations.from_rows(problem, rows, plan, constant).find_minimum(problem)
        if step.needs_refinement:
            origin = step.variables.reshape(problem.shape)
            step = NormalEquations.from_rows(problem, rows, plan, origin).find_minimum(problem)
        preconditioner = Preconditioner([step.hessian], [hessian_sample])
        return step.variables.reshape(problem.shape), preconditioner
    preconditioner = build_preconditioner(problem, sample, constant)
    whitened = preconditioner.whiten_gradients(problem.compute_cost_gradient(rows, constant)[1])
    return preconditioner.take_newton_step(constant, whitened, problem.penalty.l1), preconditioner


def estimate_residual_scale(operator: FeatureOperator, sample: DriverSample) -> FloatArray:
    """Return each target's median absolute residual on rows that a ridge fit held out."""
    rows = sample.subsample_rows(8192).rows
    low, median, high = np.quantile(rows.y, [0.1, 0.5, 0.9], axis=0)
    residuals = rows.y - median
    if rows.row_count >= 10:
        rows = rows._replace(y=rows.y.clip(2 * low - median, 2 * high - median))
        training, validation = ValidationSplit.from_rows(rows, 0.2).split_rows(rows)
        penalty = Penalty(l2=0.1 / rows.row_count)
        ridge = LinearProblem(operator, SquaredLoss(), penalty, len(median))
        parameters, _ = solve_sample_least_squares(ridge, DriverSample(training, is_complete=True))
        residuals = validation.y - operator.predict_raw(validation.X, parameters)
    errors = np.abs(residuals) * (np.abs(residuals) > 1e-12 * np.abs(median))  # less is rounding
    deviations = np.abs(sample.rows.y - median).mean(axis=0)
    candidates = [np.median(errors, axis=0), errors.mean(axis=0), deviations]
    return np.select([each > 0 for each in candidates], candidates, 1.0)


def run_driver_solver(
    problem: LinearProblem,
    rows: Block,
    preconditioner: Preconditioner,
    start: FloatArray,
    cost: float,
    max_passes: int,
    tol: float,
) -> tuple[FloatArray, bool]:
    """Take a few preconditioned steps on `rows` from `start`, whose cost is about `cost`.

    Returns the parameters, and whether they converged.
    """
    inner = LinearObjective.from_rows(problem.balance_terms(rows, start), rows)
    objective = PreconditionedObjective(inner, preconditioner, start, cost)
    solver_class = LBFGS if objective.is_smooth else partial(AveragedSGD, random_state=0)
    result = solver_class(max_passes, tol).solve(objective, np.zeros(start.size))
    return objective.to_parameters(result.variables), result.converged


def _solve_sample_iteratively(
    problem: LinearProblem, sample: DriverSample, row_count: int, guess: FloatArray | None
) -> FloatArray:
    """Run stages of a few steps, each with a new preconditioner and less smoothing."""
    size = 2 * sizes.select_hessian_sample_size(problem.feature_count)
    subsample = sample.subsample_rows(size, np.ones(sample.rows.row_count))
    rows, is_precise = subsample.rows, subsample.is_complete or sample.leverage is not None
    if not is_precise:  # fewer rows need more regularization
        problem = problem.scale_penalty((row_count / rows.row_count) ** 0.5)
    constant = problem.fit_constant(sample.rows)
    is_exact = is_precise and can_solve_piecewise(problem, rows.row_count)
    if is_exact and problem.loss.is_nonsmooth:
        return solve_piecewise(problem, rows, constant)
    stage_count = FULL_STAGE_COUNT if is_precise else COARSE_STAGE_COUNT
    stage_count = STAGES_BEFORE_EXACT_SOLUTION if is_exact else stage_count
    cost_rows = subsample.subsample_rows(sizes.COST_SAMPLE_ROWS).rows
    parameters, tol = constant if guess is None else guess, 1e-4 if is_precise else 1e-2
    _, intercept = split_intercept(constant)
    initial_smoothing = problem.loss.get_initial_smoothing(sample.rows.y, intercept)
    schedule = _schedule_smoothing(initial_smoothing, problem.loss.smoothing, stage_count)
    for index, smoothing in enumerate(schedule):
        stage, is_coarse = problem.replace_smoothing(smoothing), index < COARSE_PRECONDITIONER_COUNT
        preconditioner = build_preconditioner(stage, subsample, parameters, is_coarse)
        cost = stage.compute_cost(cost_rows, parameters, is_typical=True)
        parameters, converged = run_driver_solver(
            stage, rows, preconditioner, parameters, cost, PASSES_PER_STAGE, tol
        )
        if converged and stage.loss == problem.loss:
            return parameters
    return solve_piecewise(problem, rows, constant) if is_exact else parameters


def _schedule_smoothing(
    smoothing: ArrayLike, final_smoothing: ArrayLike, stage_count: int
) -> list[ArrayLike]:
    schedule = []
    while np.any(np.divide(smoothing, SMOOTHING_DECAY) > final_smoothing):
        schedule.append(np.maximum(smoothing, final_smoothing))
        smoothing = smoothing / SMOOTHING_DECAY
    return schedule + [final_smoothing] * max(stage_count - len(schedule), 1)
