"""The objective of a linear model: a weighted mean loss plus a penalty."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RowSubset
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.engine.training_data import subsample_block
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linalg.moments import HessianMoments
from distlearn.linalg.statistics import clip_outliers
from distlearn.losses import Loss, PerOutput, to_per_output
from distlearn.solvers.objective import Evaluation, Objective
from distlearn.utils.types import ArrayLike, FloatArray

# In median absolute residuals.
MAX_TYPICAL_RESIDUAL = 30
# Features in float32 cannot resolve a cost below this fraction of a constant model's.
COST_RESOLUTION = 1e-9
# The rows from which the costs of several targets are compared.
BALANCING_ROWS = 4096


class Penalty(NamedTuple):
    """l1·‖w‖₁ + ½·l2·‖w‖² + ½·intercept·b². An infinite `intercept` fixes b at zero."""

    l1: float = 0.0
    l2: float = 0.0
    intercept: float = 0.0

    @property
    def has_intercept(self) -> bool:
        return bool(np.isfinite(self.intercept))

    def compute_absorbed_fraction(self, weight_sum: float) -> float:
        """Return the fraction of the features' mean that the intercept absorbs."""
        return weight_sum / (weight_sum + self.intercept)

    def replace_alpha(self, alpha: float, l1_ratio: float) -> Penalty:
        l1 = alpha * l1_ratio
        return self._replace(l1=l1, l2=alpha - l1)

    def scale_strengths(self, factor: float) -> Penalty:
        return Penalty(*(factor * strength for strength in self))

    def compute_cost(self, parameters: FloatArray) -> float:
        return float(self.compute_output_costs(parameters).sum())

    def compute_output_costs(self, parameters: FloatArray) -> FloatArray:
        ridge = np.sum(parameters * self.compute_gradient(parameters), axis=-1) / 2
        return ridge + self.l1 * np.abs(split_intercept(parameters)[0]).sum(axis=-1)

    def compute_gradient(self, parameters: FloatArray) -> FloatArray:
        """Return the gradient of the smooth terms."""
        coef, intercept = split_intercept(parameters)
        intercept_gradient = self.intercept * intercept if self.has_intercept else 0
        return append_intercept(self.l2 * coef, intercept_gradient)


class QuadraticLossSummary(NamedTuple):
    """The mean loss on previous batches, to second order around the `parameters` they led to."""

    parameters: FloatArray
    loss: float
    gradient: FloatArray
    hessians: Sequence[HessianMoments]  # one per output, or one for all
    weight_sum: float

    def compute_change(self, parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return what each output adds to `loss` at `parameters`, and the gradient there."""
        steps = parameters - self.parameters
        pairs = zip(itertools.cycle(self.hessians), steps)
        change = np.array([hessian.multiply_vector(step) for hessian, step in pairs])
        return np.vecdot(self.gradient + change / 2, steps), self.gradient + change


@dataclass(frozen=True)
class LinearProblem:
    """The `summary` of previous batches, if any, is `summary_fraction` of the mean loss.

    The cost is a sum of independent terms: one for each output of a regressor, and one in all for
    a classifier. `term_weights` multiply them, penalty included, and so do not move the minimum.
    """

    operator: FeatureOperator
    loss: Loss
    penalty: Penalty
    output_count: int
    summary: QuadraticLossSummary | None = None
    summary_fraction: float = 0.0
    term_weights: PerOutput = 1.0

    @property
    def feature_count(self) -> int:
        return self.operator.feature_count

    @property
    def shape(self) -> tuple[int, int]:
        """That of the parameters."""
        return self.output_count, self.feature_count + 1

    @property
    def is_shift_invariant(self) -> bool:
        """Whether the minimum's outputs sum to zero, so that steps can keep them so."""
        return self.loss.is_shift_invariant and not self.penalty.l1

    def constrain_intercept(self, parameters: FloatArray) -> FloatArray:
        """Return a copy of `parameters`, with zero intercepts if the problem has none."""
        coef, intercept = split_intercept(parameters)
        return append_intercept(coef, intercept if self.penalty.has_intercept else 0)

    def scale_penalty(self, factor: float) -> LinearProblem:
        return replace(self, penalty=self.penalty.scale_strengths(factor))

    def replace_smoothing(self, smoothing: ArrayLike) -> LinearProblem:
        return replace(self, loss=self.loss.replace_smoothing(smoothing))

    def balance_terms(self, rows: Block, parameters: FloatArray) -> LinearProblem:
        """Weight the terms to equal parts of the cost, so that a tolerance holds for each."""
        if self.loss.count_terms(self.output_count) == 1:
            return self
        rows = subsample_block(rows, BALANCING_ROWS)
        costs = self.compute_losses(rows, parameters, is_typical=True)
        costs += self.penalty.compute_output_costs(parameters)
        constant_costs = self.compute_losses(rows, self.fit_constant(rows), is_typical=True)
        costs = np.maximum(costs, COST_RESOLUTION * constant_costs)
        if not (is_varying := (np.ptp(rows.y, axis=0) > 0) & (costs > 0)).any():
            return self
        mean = costs[is_varying].mean()
        return replace(self, term_weights=to_per_output(mean / np.where(is_varying, costs, mean)))

    def complete_cost(
        self, parameters: FloatArray, losses: FloatArray, gradient: FloatArray
    ) -> tuple[float, FloatArray]:
        """Add the summary and the penalty to the terms' mean `losses`, and to their gradient."""
        weights = np.array(self.term_weights, ndmin=1)
        loss = np.sum(weights * losses)
        if self.summary:
            changes, previous_gradient = self.summary.compute_change(parameters)
            loss += self.summary_fraction * (self.summary.loss + np.sum(weights * changes) - loss)
            gradient = gradient + self.summary_fraction * (previous_gradient - gradient)
        cost = loss + np.sum(weights * self.penalty.compute_output_costs(parameters))
        return cost, weights[:, None] * (gradient + self.penalty.compute_gradient(parameters))

    def complete_hessian(self, hessian: HessianMoments, output: int = 0) -> HessianMoments:
        """Add the summary to the Hessian of these rows."""
        if not self.summary:
            return hessian
        previous = self.summary.hessians[output % len(self.summary.hessians)]
        return hessian.interpolate_moments(previous, self.summary_fraction)

    def fit_constant(self, rows: Block) -> FloatArray:
        """Return the parameters of the best model without features."""
        intercept: FloatArray | float = 0.0
        if self.penalty.has_intercept:
            intercept = self.loss.fit_constant(rows.y, rows.sample_weight, self.output_count)
        return append_intercept(np.zeros((self.output_count, self.feature_count)), intercept)

    def compute_losses(
        self, rows: Block, parameters: FloatArray, is_typical: bool = False
    ) -> FloatArray:
        """Return the terms' mean losses on a few rows. `is_typical` clips outliers, if robust."""
        raw, y = self.operator.predict_raw(rows.X, parameters), rows.y
        if is_typical and self.loss.is_robust:
            y = clip_outliers(y, raw, MAX_TYPICAL_RESIDUAL)
        term_count = self.loss.count_terms(self.output_count)
        losses, _, _ = cpu.compute_loss_derivatives(
            self.loss, raw, y, rows.sample_weight, term_count
        )
        return losses / rows.sample_weight.sum()

    def compute_cost(self, rows: Block, parameters: FloatArray, is_typical: bool = False) -> float:
        losses = self.compute_losses(rows, parameters, is_typical)
        return self.complete_cost(parameters, losses, np.zeros_like(parameters))[0]

    def compute_cost_gradient(self, rows: Block, point: FloatArray) -> tuple[float, FloatArray]:
        """Return the cost on `rows`, and the gradient of its smooth terms."""
        (cost,), (gradient,), _ = LinearObjective.from_rows(self, rows).evaluate_points([point])
        return cost, gradient


class LinearObjective(Objective):
    """A linear problem on the rows of `engine`. Points are parameters, flattened or not."""

    def __init__(self, problem: LinearProblem, engine: Engine) -> None:
        self.problem, self.engine = problem, engine
        self.is_smooth = not problem.penalty.l1
        self.operator_handle = engine.broadcast_value(problem.operator)

    @classmethod
    def from_rows(cls, problem: LinearProblem, rows: Block) -> LinearObjective:
        return cls(problem, Engine(BlockedDataset(rows.X, rows.y, rows.sample_weight)))

    def to_parameters(self, variables: FloatArray) -> FloatArray:
        return variables.reshape(self.problem.shape)

    def _evaluate_points(self, points: FloatArray, batch: RowSubset) -> Evaluation:
        models = points.reshape(-1, *self.problem.shape)
        arguments = self.operator_handle, models, self.problem.loss
        sums = self.engine.reduce(LOSS_SUMS, *arguments, batch=batch)
        if not sums or not sums[-1]:
            return Evaluation.from_empty_batch(points)
        losses, gradients, weight_sum = sums
        means = zip(models, losses / weight_sum, gradients / weight_sum, strict=True)
        pairs = itertools.starmap(self.problem.complete_cost, means)
        costs, gradients = map(np.array, zip(*pairs, strict=True))
        return Evaluation(costs, gradients.reshape(points.shape), weight_sum)


def compute_loss_sums(
    block: Block, operator: FeatureOperator, models: FloatArray, loss: Loss
) -> tuple[FloatArray, FloatArray, float]:
    """Return the summed losses, as (model, term), the models' gradients and the summed weight."""
    unit = block.sample_weight.max(initial=0) or 1.0  # weights of any size must fit float32
    scaled = block._replace(sample_weight=block.sample_weight / unit)
    parameters, term_count = np.concatenate(models), len(models) * loss.count_terms(models.shape[1])
    losses, gradient = operator.compute_loss_gradient(scaled, parameters, loss, term_count)
    losses = losses.reshape(len(models), -1)
    return unit * losses, unit * gradient.reshape(models.shape), block.sample_weight.sum()


LOSS_SUMS = Reduction("loss_sums/2", compute_loss_sums)
