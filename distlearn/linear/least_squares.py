"""The exact minimum of a squared loss, from the normal equations of one pass."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import LARGE_RESULT_FAN_IN, Reduction
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.cholesky import MIN_JITTER, factor_cholesky, solve_triangular
from distlearn.linalg.gram import compute_gram_matrix
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linalg.moments import HessianMoments, MomentPlan
from distlearn.linear.hessian import compute_weighted_features
from distlearn.linear.problem import LinearObjective, LinearProblem
from distlearn.linear.sizes import has_low_rank_hessian
from distlearn.linear.whitener import Whitener
from distlearn.solvers.objective import NewtonStep
from distlearn.utils.types import FloatArray

# A pivot this far below its diagonal entry is noticeably affected by rounding and jitter.
MIN_PIVOT = 1e-7
# Where the jitter exceeds the curvature, each refinement gains little. So refinement continues
# until the gain is this fraction of the cost, which is close to rounding.
REFINEMENT_TOLERANCE = 1e-14
MAX_REFINEMENTS = 10
# Rounding in the sums degrades a fraction of a step. One that gains this much is repeated.
MIN_REPEATED_IMPROVEMENT = 1e-2
# Without an intercept, large means cancel in a step. One that leaves less of the cost is repeated.
MIN_REMAINING_COST = 1e-4


def _compute_normal_sums(block: Block, operator: FeatureOperator, *arguments: Any) -> tuple:
    return operator.compute_normal_equations(block, *arguments)


NORMAL_SUMS = Reduction("normal_sums/1", _compute_normal_sums, fan_in=LARGE_RESULT_FAN_IN)


class NormalEquations(NamedTuple):
    """The mean squared loss of some rows, exactly, as a quadratic around `origin`."""

    origin: FloatArray
    losses: FloatArray  # one per output
    gradient: FloatArray
    hessian: HessianMoments
    weight_sum: float

    @classmethod
    def from_sums(cls, plan: MomentPlan, origin: FloatArray, sums: tuple) -> Self:
        """From a result of `NORMAL_SUMS`, which is overwritten."""
        losses, gradient, weight_sum, first, second = sums
        hessian = plan.finalize_sums(weight_sum, first, second, divisor=weight_sum)
        return cls(origin, losses / weight_sum, gradient / weight_sum, hessian, weight_sum)

    @classmethod
    def from_rows(
        cls, problem: LinearProblem, rows: Block, plan: MomentPlan, origin: FloatArray
    ) -> Self:
        sums = problem.operator.compute_normal_equations(rows, plan, origin, problem.loss)
        return cls.from_sums(plan, origin, sums)

    def compute_losses(self, parameters: FloatArray) -> FloatArray:
        """Return the mean loss of each output."""
        steps = parameters - self.origin
        change = np.array([self.hessian.multiply_vector(step) for step in steps])
        return np.maximum(self.losses + np.vecdot(self.gradient + change / 2, steps), 0)

    def find_minimum(self, problem: LinearProblem) -> NewtonStep:
        """Return the minimum with `problem`'s penalty. Its `hessian` is a `Whitener`."""
        origin, penalty = self.origin, problem.penalty
        cost, gradient = problem.complete_cost(origin, self.losses, self.gradient)
        hessian = problem.complete_hessian(self.hessian)
        whitener = Whitener.from_hessian(hessian, penalty)
        step, improvement, is_resolved = _refine_newton_step(whitener, gradient, cost, penalty.l1)
        parameters: FloatArray = origin + step
        needs_refinement = False
        if penalty.l1:
            whitened = whitener.whiten_gradients(gradient)
            parameters = whitener.apply_proximal_operator(origin, whitened, penalty.l1)
            step = whitener.whiten_steps(parameters - origin)
            norm_change = np.sum(split_intercept(np.abs(parameters) - np.abs(origin))[0])
            improvement = -np.sum((whitened + step / 2) * step) - penalty.l1 * norm_change
        elif not is_resolved:
            # Only now, since less jitter lets more rounding into redundant features' coefficients.
            whitener = Whitener.from_hessian(hessian, penalty, MIN_JITTER)
            step, improvement, is_resolved = _refine_newton_step(whitener, gradient, cost)
            parameters = origin + step
            needs_refinement = improvement > MIN_REPEATED_IMPROVEMENT * cost
        if self.hessian.scatter.dtype != np.float64:
            # The rounding of float32 sums exceeds the jitter, which refinement cannot detect.
            dense = getattr(whitener.factor, "inner", whitener.factor)
            is_resolved = is_resolved and _has_large_pivots(dense.lower, dense.diagonal)
        if not penalty.has_intercept and cost - improvement < MIN_REMAINING_COST * cost:
            needs_refinement = True
        cost -= improvement
        return NewtonStep(parameters.ravel(), cost, is_resolved, needs_refinement, whitener)


class LeastSquaresObjective(LinearObjective):
    """A linear objective that `Direct` can minimize. `driver_rows`, if given, are all the rows."""

    def __init__(
        self, problem: LinearProblem, engine: Engine, plan: MomentPlan, driver_rows: Block | None
    ) -> None:
        super().__init__(problem, engine)
        self.plan, self.driver_rows = plan, driver_rows

    def take_newton_step(self, variables: FloatArray) -> NewtonStep:
        problem, engine, plan = self.problem, self.engine, self.plan
        origin = self.to_parameters(variables)
        if (rows := self.driver_rows) is None:
            sums = engine.reduce(NORMAL_SUMS, self.operator_handle, plan, origin, problem.loss)
            return NormalEquations.from_sums(plan, origin, sums).find_minimum(problem)
        if has_low_rank_hessian(problem, rows.row_count):
            return engine.run_on_driver(_solve_dual_problem, problem, rows, plan.dtype)
        equations = engine.run_on_driver(NormalEquations.from_rows, problem, rows, plan, origin)
        return equations.find_minimum(problem)


def _refine_newton_step(
    whitener: Whitener, gradient: FloatArray, cost: float, l1: float = 0.0
) -> tuple[FloatArray, float, bool]:
    """Remove the effect of the whitener's regularization from a step, by iterative refinement.

    Returns the step, its improvement, and whether the residual gradient vanished or is below `l1`.
    """
    initial = whitened = whitener.whiten_gradients(gradient)
    step, improvement = np.zeros(gradient.shape), 0.0
    for _ in range(MAX_REFINEMENTS):
        correction = whitener.unwhiten_steps(whitened)
        step -= correction
        improvement += np.vdot(initial, whitened) / 2
        residual = append_intercept(split_intercept(correction)[0] * whitener.regularization, 0)
        whitened = whitener.whiten_gradients(residual)
        has_vanished = np.vdot(whitened, whitened) <= REFINEMENT_TOLERANCE * abs(cost)
        if has_vanished or np.abs(residual).max() < l1:
            return step, improvement, True
    return step, improvement, False


def _solve_dual_problem(problem: LinearProblem, rows: Block, dtype: Any) -> NewtonStep:
    """With fewer rows than features, solve for a ridge solution as a combination of the rows."""
    penalty, operator = problem.penalty, problem.operator
    fractions = rows.sample_weight / rows.sample_weight.sum()
    absorbed = penalty.compute_absorbed_fraction(1.0)
    # The ridge dominates the rounding of the remaining mean, at least in float64.
    centering, dtype = 1 - math.sqrt(1 - absorbed), dtype if absorbed == 1 else np.float64
    features, mean = compute_weighted_features(operator, rows.X, fractions, dtype, centering)
    targets = problem.loss.encode_targets(rows.y, problem.output_count).T
    target_mean = targets @ fractions
    targets = np.sqrt(fractions) * (targets - centering * target_mean[:, None])
    gram = compute_gram_matrix(features)
    factor = factor_cholesky(gram, penalty.l2)
    whitened = solve_triangular(factor, targets, transpose=False)
    coef = (solve_triangular(factor, whitened, transpose=True) @ features).astype(float)
    parameters = append_intercept(coef, absorbed * (target_mean - coef @ mean))
    cost = penalty.l2 * np.square(whitened, dtype=float).sum() / 2
    return NewtonStep(parameters.ravel(), cost, _has_large_pivots(factor, gram.diagonal()))


def _has_large_pivots(factor: FloatArray, diagonal: FloatArray) -> bool:
    return bool((factor.diagonal() ** 2 >= MIN_PIVOT * diagonal).all())
