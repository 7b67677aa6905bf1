"""The exact solution of a small problem with a hinge, squared hinge or quantile loss."""

import numpy as np
from scipy import linalg

from distlearn.data.block import Block, to_dense
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linalg.interior_point import Ramps, minimize_piecewise_quadratic
from distlearn.linear.problem import LinearProblem
from distlearn.linear.sizes import MAX_FEATURE_BYTES
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import FloatArray

# For the Gram matrices of all outputs, in each of some tens of iterations.
MAX_GRAM_FLOPS = 2**35


def can_solve_piecewise(problem: LinearProblem, row_count: int) -> bool:
    feature_count = problem.feature_count
    variable_count = feature_count if problem.penalty.l1 else min(feature_count, row_count)
    flops = problem.output_count * max(row_count, variable_count) * variable_count**2
    fits_memory = 8 * row_count * feature_count <= MAX_FEATURE_BYTES
    return problem.loss.is_piecewise and flops <= MAX_GRAM_FLOPS and fits_memory


def solve_piecewise(
    problem: LinearProblem,
    rows: Block,
    start: FloatArray,
    linear_term: FloatArray | None = None,
    damping: float = 0.0,
) -> FloatArray:
    """`linear_term` is added to the gradient. `damping` is a ridge on the step from `start`."""
    loss, penalty = problem.loss, problem.penalty
    features = np.array(to_dense(problem.operator.compute_features(rows.X)), float)
    center = features.mean(axis=0) * (penalty.intercept == 0)
    features -= center
    row_space = None
    if len(features) < len(center) and not penalty.l1 and linear_term is None:
        # A ridge solution lies in the span of the rows.
        row_space, coordinates = linalg.qr(features.T, mode="economic")
        features = coordinates.T
    design, ones = append_intercept(features, penalty.has_intercept), np.ones(features.shape[1])
    ridge = append_intercept(penalty.l2 * ones, penalty.intercept if penalty.has_intercept else 1)
    fractions = rows.sample_weight / rows.sample_weight.sum()
    targets = loss.encode_targets(rows.y, problem.output_count)
    mean_squares = fractions @ design**2
    proximal_ridge = damping * np.where(mean_squares > 0, mean_squares, mean_squares.mean())
    start_coef, start_intercept = split_intercept(start)
    linear: FloatArray = np.zeros((problem.output_count, len(ridge)))
    if linear_term is not None:  # both terms move to the centered variables
        coef, intercept = split_intercept(linear_term)
        intercept_term = intercept * penalty.has_intercept
        linear = append_intercept(coef - intercept[:, None] * center, intercept_term)
        linear -= proximal_ridge * append_intercept(start_coef, start @ append_intercept(center, 1))
    hessian, l1 = np.diag(ridge + proximal_ridge), append_intercept(penalty.l1 * ones, 0)

    def solve_output(output: int) -> FloatArray:
        output_loss = loss.select_output(output)
        low, extent, smoothing = output_loss.get_ramp(targets[:, output])
        weights = fractions * output_loss.output_weight
        bounds = weights * low, weights * (low + extent)
        ramps = Ramps(design, targets[:, output], *bounds, smoothing / weights)
        constant = append_intercept(0 * ones, start_intercept[output])
        return minimize_piecewise_quadratic(hessian, linear[output], l1, constant, ramps)

    solutions = np.array(map_in_threads(solve_output, range(problem.output_count)))
    coef, intercept = split_intercept(solutions)
    coef = coef if row_space is None else coef @ row_space.T
    return append_intercept(coef, intercept - coef @ center)
