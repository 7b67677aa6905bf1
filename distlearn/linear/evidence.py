"""Check an alpha from the driver sample against the solution on all rows, and lower it if needed.

The sample's prior may exclude large effects that only rare rows show. The solution then has larger
coefficients than that prior allows, which MacKay's update of the marginal likelihood detects.
"""

import itertools
from dataclasses import replace

import numpy as np

from distlearn.backends import cpu
from distlearn.data.sampling import compute_split_keys
from distlearn.data.splits import estimate_collision_probability
from distlearn.engine.training_data import MAX_SMALL_SAMPLE_ROWS, TrainingData
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linalg.moments import HessianMoments
from distlearn.linear.model import LinearSolution
from distlearn.linear.problem import LinearProblem, Penalty
from distlearn.linear.whitener import Whitener
from distlearn.utils.types import FloatArray

# An update that divides the ridge by less than this is not made.
MIN_RIDGE_RATIO = 4
MAX_UPDATES = 4
# Another solve must be expected to lower an output's loss on new rows by about this fraction.
MIN_IMPROVEMENT = 1e-2
DISPERSION_ROWS = 1024


def compute_ridge_correction(
    problem: LinearProblem, data: TrainingData, solution: LinearSolution
) -> float:
    """Return a factor on the ridge of `problem`, which is 1 unless the solution refutes it."""
    hessians, penalty = solution.hessians, problem.penalty
    if (
        not (hessians and solution.report.converged)
        or penalty.l1
        or not penalty.l2
        or problem.summary
    ):
        return 1.0
    if data.validation_sample is not None or data.engine.row_count <= MAX_SMALL_SAMPLE_ROWS:
        return 1.0
    # Copies of a row, and the rows of a group, are not independent observations.
    collision_probability = estimate_collision_probability(compute_split_keys(data.sample.rows))
    row_count = 1 / max(collision_probability, 1 / data.engine.row_count)
    problem = replace(problem, operator=solution.operator)
    dispersions = _estimate_dispersions(problem, data, solution.parameters, hessians)
    coef, ridge, improvement = split_intercept(solution.parameters)[0], penalty.l2, 0.0
    gradient = append_intercept(-ridge * coef, 0.0)  # of the loss
    for _ in range(MAX_UPDATES):
        # Every coefficient counts as determined by the data, which errs toward a larger ridge.
        ratio = row_count * ridge * np.mean(coef**2 / dispersions[:, None])
        if not ratio > MIN_RIDGE_RATIO:
            break
        ridge /= ratio
        steps = _solve_ridge(
            hessians, penalty._replace(l2=ridge), gradient * (1 - ridge / penalty.l2)
        )
        changes = [
            each.multiply_vector(step) for each, step in zip(itertools.cycle(hessians), steps)
        ]
        improvement = np.max(-np.vecdot(2 * gradient + changes, steps) / dispersions)
        coef = split_intercept(solution.parameters + steps)[0]
    optimism = 2 * problem.feature_count / row_count  # as in Mallows's Cp
    return ridge / penalty.l2 if improvement - optimism > MIN_IMPROVEMENT else 1.0


def _estimate_dispersions(
    problem: LinearProblem,
    data: TrainingData,
    parameters: FloatArray,
    hessians: list[HessianMoments],
) -> FloatArray:
    """Return each output's squared gradient over its curvature: a noise variance, or infinity."""
    rows = data.sample.rows
    rows = rows.take_rows(slice(None, None, -(-rows.row_count // DISPERSION_ROWS)))
    raw, weight = problem.operator.predict_raw(rows.X, parameters), rows.sample_weight
    _, gradients, _ = cpu.compute_loss_derivatives(
        problem.loss, raw, rows.y, weight / weight.mean()
    )
    curvatures = np.resize([hessian.weight_sum for hessian in hessians], len(parameters))
    dispersions = np.mean(gradients**2, axis=0) / curvatures
    return np.where(dispersions > 0, dispersions, np.inf)


def _solve_ridge(
    hessians: list[HessianMoments], penalty: Penalty, gradient: FloatArray
) -> FloatArray:
    """Return the Newton step of each output."""
    steps = np.empty_like(gradient)
    for index, hessian in enumerate(hessians):
        whitener, outputs = (
            Whitener.from_hessian(hessian, penalty),
            slice(index, None, len(hessians)),
        )
        steps[outputs] = -whitener.unwhiten_steps(whitener.whiten_gradients(gradient[outputs]))
    return steps
