"""Whitening of all outputs, and the linear objective in the whitened variables."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distlearn.data.sampling import RowSubset
from distlearn.engine.driver_sample import DriverSample
from distlearn.linalg.intercept import split_intercept
from distlearn.linear.problem import LinearObjective
from distlearn.linear.whitener import Whitener
from distlearn.solvers.objective import Evaluation, Objective
from distlearn.utils.types import FloatArray, IntArray

MIN_RESCALING, MAX_RESCALING = 2, 100
# With an L1 penalty, a coefficient this far below the largest is the rounding error of a zero.
ZERO_THRESHOLD = 1e-9


class HessianSample(NamedTuple):
    """The rows that estimate the Hessian of some `outputs`, weighted by second derivatives."""

    sample: DriverSample
    outputs: IntArray


@dataclass(eq=False)
class Preconditioner:
    """A whitener for each of the `samples`, or one for all outputs.

    If the loss `is_shift_invariant`, steps never add the same vector to all outputs.
    """

    whiteners: list[Whitener]
    samples: Sequence[HessianSample] = ()
    is_shift_invariant: bool = False
    rescaling: tuple[FloatArray, float] | None = None  # a direction and its factor

    def correct_curvature(self, step: FloatArray, curvature: float) -> None:
        """Rescale the direction of `step` if the whiteners overestimate its true `curvature`."""
        direction = self.whiten_steps(step)
        length = np.linalg.norm(direction)
        if 0 < curvature < (length / MIN_RESCALING) ** 2:
            self.rescaling = direction / length, min(length / curvature**0.5, MAX_RESCALING)

    def _rescale_direction(self, matrix: FloatArray, power: int = 1) -> FloatArray:
        if self.rescaling is None:
            return matrix
        direction, factor = self.rescaling
        return matrix + (factor**power - 1) * np.vdot(direction, matrix) * direction

    def _center_outputs(self, matrix: FloatArray) -> FloatArray:
        return matrix - matrix.mean(axis=0) if self.is_shift_invariant else matrix

    def map_whiteners(self, function: Callable, *matrices: FloatArray) -> FloatArray:
        """Stack `function(whitener, *its outputs' rows of the matrices)`."""
        if len(self.whiteners) == 1:
            return function(self.whiteners[0], *matrices)
        stacked = np.empty(matrices[0].shape)
        for whitener, (_, outputs) in zip(self.whiteners, self.samples, strict=True):
            stacked[outputs] = function(whitener, *(matrix[outputs] for matrix in matrices))
        return stacked

    def unwhiten_steps(self, steps: FloatArray) -> FloatArray:
        steps = self.map_whiteners(Whitener.unwhiten_steps, self._rescale_direction(steps))
        return self._center_outputs(steps)

    def whiten_gradients(self, gradients: FloatArray) -> FloatArray:
        gradients = self.map_whiteners(Whitener.whiten_gradients, self._center_outputs(gradients))
        return self._rescale_direction(gradients)

    def whiten_steps(self, steps: FloatArray) -> FloatArray:
        return self._rescale_direction(self.map_whiteners(Whitener.whiten_steps, steps), power=-1)

    def take_newton_step(
        self, parameters: FloatArray, whitened_gradients: FloatArray, l1: float
    ) -> FloatArray:
        """Return the minimum of the L1 penalty plus the quadratic model at `parameters`."""
        if not l1:
            return parameters - self.unwhiten_steps(whitened_gradients)
        apply = functools.partial(Whitener.apply_proximal_operator, l1=l1)
        return self.map_whiteners(apply, parameters, whitened_gradients)


class PreconditionedObjective(Objective):
    """parameters = origin + √cost·F·variables, where F is the `preconditioner`'s factor.

    `cost` is about the cost at `origin`, so a step of a given length changes the cost by the same
    fraction in any units of y. Each output's step is also divided by the root of its term's weight.
    This is only a change of variables: solvers run on it as published.
    """

    def __init__(
        self,
        inner: LinearObjective,
        preconditioner: Preconditioner,
        origin: FloatArray,
        cost: float,
    ) -> None:
        self.inner, self.preconditioner, self.origin = inner, preconditioner, origin
        self.engine, self.is_smooth = inner.engine, inner.is_smooth
        self.min_cost_scale = inner.min_cost_scale
        if inner.problem.loss.is_robust:  # gross outliers add a constant to the cost
            self.max_cost_scale = 2 * cost
        self.hessian_scale: float = max(cost, self.min_cost_scale) or 1.0
        self.scale = np.sqrt(self.hessian_scale / np.reshape(inner.problem.term_weights, (-1, 1)))

    def to_parameters(self, variables: FloatArray) -> FloatArray:
        step = self.scale * self.preconditioner.unwhiten_steps(variables.reshape(self.origin.shape))
        parameters = self.origin + step
        if not self.is_smooth:
            coef, _ = split_intercept(parameters)
            magnitudes, _ = split_intercept(np.abs(self.origin) + np.abs(step))
            deviations = self.preconditioner.map_whiteners(
                lambda whitener, ones: ones * whitener.factor.diagonal**0.5, np.ones_like(coef)
            )
            largest = (magnitudes * deviations / self.scale).max() * self.scale
            coef[np.abs(coef) * deviations <= ZERO_THRESHOLD * largest] = 0
        return parameters

    def _evaluate_points(self, points: FloatArray, batch: RowSubset) -> Evaluation:
        models = [self.to_parameters(point) for point in points]
        costs, gradients, weight_sum = self.inner.evaluate_points(models, batch)
        whitened = np.array([self.preconditioner.whiten_gradients(each) for each in gradients])
        return Evaluation(costs, (self.scale * whitened).reshape(points.shape), weight_sum)

    def take_step(self, point: FloatArray, gradient: FloatArray, step_size: float) -> FloatArray:
        """With an L1 penalty, take a proximal Newton step."""
        if self.is_smooth:
            return point - step_size * gradient
        whitened = step_size * self.scale * gradient.reshape(self.origin.shape)
        l1 = step_size * self.hessian_scale * self.inner.problem.penalty.l1
        updated = self.preconditioner.take_newton_step(self.to_parameters(point), whitened, l1)
        return (self.preconditioner.whiten_steps(updated - self.origin) / self.scale).ravel()
