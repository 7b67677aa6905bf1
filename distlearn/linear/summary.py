"""Summarize the loss on a fit's rows, so that `partial_fit` can add rows without them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distlearn.engine.training_data import TrainingData
from distlearn.linalg.intercept import split_intercept
from distlearn.linalg.moments import HessianMoments
from distlearn.linear.hessian import (
    compute_hessians,
    draw_hessian_samples,
    predict_unless_quadratic,
)
from distlearn.linear.model import LinearSolution
from distlearn.linear.preconditioner import HessianSample
from distlearn.linear.problem import (
    LOSS_SUMS,
    LinearProblem,
    Penalty,
    QuadraticLossSummary,
    compute_loss_sums,
)
from distlearn.linear.sizes import is_on_driver
from distlearn.utils.threads import limit_blas_threads
from distlearn.utils.types import FloatArray


def summarize_loss(
    problem: LinearProblem, data: TrainingData, solution: LinearSolution
) -> QuadraticLossSummary:
    problem, parameters = replace(problem, operator=solution.operator), solution.parameters
    weight_sum = data.sample.rows.sample_weight.sum()
    weight_sum += problem.summary.weight_sum if problem.summary else 0
    if solution.hessians is None:
        gradient: FloatArray = np.zeros(problem.shape)
        return QuadraticLossSummary(parameters, solution.cost, gradient, [], weight_sum)
    # Later batches correct the solver's remaining error; an L1 penalty's zeros hide the gradient.
    if data.is_partial or problem.penalty.l1:
        loss, gradient = _measure_loss(problem, data, parameters)
    else:
        loss, gradient = _infer_loss(problem, data, solution)
    hessians = _summarize_hessians(problem, data, solution)
    return QuadraticLossSummary(parameters, loss, gradient, hessians, weight_sum)


def _infer_loss(
    problem: LinearProblem, data: TrainingData, solution: LinearSolution
) -> tuple[float, FloatArray]:
    """Without a pass: at a minimum, the gradient of the loss cancels that of the ridge."""
    penalty, parameters = problem.penalty, solution.parameters
    gradient = -penalty.compute_gradient(parameters)
    if not penalty.has_intercept:  # at the constraint, the gradient need not vanish
        model = problem.operator, parameters[None], problem.loss
        _, (sampled,), weight_sum = compute_loss_sums(data.sample.rows, *model)
        split_intercept(gradient)[1][:] = split_intercept(sampled)[1] / weight_sum
    return solution.cost - penalty.compute_cost(parameters), gradient


def _measure_loss(
    problem: LinearProblem, data: TrainingData, parameters: FloatArray
) -> tuple[float, FloatArray]:
    engine, model = data.engine, (parameters[None], problem.loss)
    if is_on_driver(problem, data.sample):
        sums = engine.run_on_driver(compute_loss_sums, data.sample.rows, problem.operator, *model)
    else:
        sums = engine.reduce(LOSS_SUMS, engine.broadcast_value(problem.operator), *model)
    (loss,), (gradient,), weight_sum = sums
    unpenalized = replace(problem, penalty=Penalty())
    return unpenalized.complete_cost(parameters, loss / weight_sum, gradient / weight_sum)


def _summarize_hessians(
    problem: LinearProblem, data: TrainingData, solution: LinearSolution
) -> Sequence[HessianMoments]:
    """After `fit`, all outputs share one Hessian, which keeps the model small."""
    # The solver's Hessians hold only near its solution, and may freeze the model.
    is_reestimated = not problem.loss.is_quadratic if data.is_partial else problem.loss.is_nonsmooth
    if solution.hessians and not is_reestimated:
        mean, *others = solution.hessians
        for count, other in enumerate(others, 2):
            mean = mean.interpolate_moments(other, 1 / count)
        return [mean]
    raw = predict_unless_quadratic(problem, data.sample, solution.parameters)
    sharing_ratio = 1.0 if data.is_partial else math.inf
    samples = draw_hessian_samples(problem, data.sample, raw, sharing_ratio, is_reestimated)
    if solution.hessians or data.is_partial:
        return compute_hessians(problem, samples)
    return LazyHessians(problem, samples)


class LazyHessians(Sequence[HessianMoments]):
    """Hessians of fewer rows than features, which take longer than the fit and are rarely needed.

    They are computed on first use. A copy or a saved model gets them instead of the rows.
    """

    def __init__(self, problem: LinearProblem, samples: list[HessianSample]) -> None:
        self.problem, self.samples = problem, samples

    @functools.cached_property
    def hessians(self) -> list[HessianMoments]:
        with limit_blas_threads():
            return compute_hessians(self.problem, self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        return self.hessians[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.hessians,)
