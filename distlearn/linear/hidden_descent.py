"""Directions of descent that a preconditioner hides from the solvers.

A Gram matrix loses the curvature along nearly collinear features, or beside an extreme row, to
rounding. Its factor then understates the gradient in those directions, and a solver stops early.
A decomposition of the features themselves finds them. It is used only if they lower the cost, since
it lets rounding into the coefficients of features that are exactly redundant.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distlearn.data.block import to_dense
from distlearn.engine.driver_sample import DriverSample
from distlearn.linalg.factors import SpectralFactor
from distlearn.linear import sizes
from distlearn.linear.preconditioner import Preconditioner
from distlearn.linear.problem import COST_RESOLUTION, LinearProblem
from distlearn.linear.whitener import Whitener
from distlearn.utils.types import FloatArray

# As a fraction of the cost.
MIN_IMPROVEMENT = 1e-4
STEP_LENGTHS = (1, 0.1, 0.01)


class HiddenDescent(NamedTuple):
    preconditioner: Preconditioner  # one that resolves the direction
    improvement: float  # as a fraction of the sample's cost


def find_hidden_descent(
    problem: LinearProblem,
    sample: DriverSample,
    preconditioner: Preconditioner,
    parameters: FloatArray,
) -> HiddenDescent | None:
    """Try the part of the sample's Newton step from `parameters` that `preconditioner` misses."""
    rows, whiteners = sample.rows, preconditioner.whiteners
    if problem.summary or not any(whitener.factor.is_truncated for whitener in whiteners):
        return None
    if problem.operator.compute_features(rows.X[:1]).dtype != np.float64:
        return None  # such directions hold only the rounding of the features
    whiteners = [
        _refactor_whitener(whitener, problem, each.sample)
        if whitener.factor.is_truncated
        else whitener
        for whitener, each in zip(whiteners, preconditioner.samples, strict=True)
    ]
    precise = replace(preconditioner, whiteners=whiteners, rescaling=None)
    _, gradient = replace(problem, term_weights=1.0).compute_cost_gradient(rows, parameters)
    precise_step, visible_step = (
        each.unwhiten_steps(each.whiten_gradients(gradient))
        for each in (precise, replace(preconditioner, rescaling=None))
    )
    trials = (parameters - length * (precise_step - visible_step) for length in STEP_LENGTHS)
    cost, *trial_costs = (problem.compute_cost(rows, each, True) for each in (parameters, *trials))
    resolution = COST_RESOLUTION * problem.compute_cost(rows, problem.fit_constant(rows), True)
    improvement = (cost - min(trial_costs)) / (max(cost, resolution) or 1)
    return HiddenDescent(precise, improvement) if improvement > MIN_IMPROVEMENT else None


def _refactor_whitener(
    whitener: Whitener, problem: LinearProblem, sample: DriverSample
) -> Whitener:
    rows = sample.subsample_rows(sizes.MAX_FEATURE_BYTES // (8 * problem.feature_count)).rows
    penalty, weight_sum = problem.penalty, rows.sample_weight.sum()
    features = np.array(to_dense(problem.operator.compute_features(rows.X)), float)
    mean = features[0] + rows.sample_weight / weight_sum @ (features - features[0])
    absorbed = penalty.compute_absorbed_fraction(weight_sum)
    features -= (1 - math.sqrt(1 - absorbed)) * mean
    features *= np.sqrt(rows.sample_weight)[:, None]
    if whitener.hessian:  # features that are constant in the sample keep their assumed variance
        floor = whitener.regularization * ~whitener.hessian.is_varying
        features = np.vstack([features, np.diag(np.sqrt(floor))[floor > 0]])
    return whitener._replace(factor=SpectralFactor(features, penalty.l2), shift=absorbed * mean)
