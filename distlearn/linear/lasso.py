"""The proximal step of an L1 penalty in the metric of a Hessian, with exact zeros."""

import numpy as np

from distlearn.backends import cpu
from distlearn.linalg.cholesky import factor_cholesky, solve_cholesky
from distlearn.linalg.factors import DenseFactor, DiagonalFactor
from distlearn.linalg.interior_point import minimize_piecewise_quadratic
from distlearn.utils.types import FloatArray

MAX_ROUNDS = 20
SWEEPS_PER_ROUND = 5
# On the violation of the optimality conditions, relative to the penalty.
TOLERANCE = 1e-4


def solve_lasso(
    factor: DenseFactor | DiagonalFactor, gradients: FloatArray, coef: FloatArray, l1: float
) -> FloatArray:
    """For each row, minimize gradient·Δ + ½Δᵀ·S·Δ + l1·‖coef + Δ‖₁, and return coef + Δ."""
    if isinstance(factor, DiagonalFactor):
        unpenalized, threshold = coef - gradients / factor.diagonal, l1 / factor.diagonal
        return unpenalized - np.clip(unpenalized, -threshold, threshold)
    pairs = zip(gradients, coef, strict=True)
    return np.array([_solve_dense_lasso(factor.matrix, *pair, l1) for pair in pairs])


def _solve_dense_lasso(
    hessian: FloatArray, start_gradient: FloatArray, start: FloatArray, l1: float
) -> FloatArray:
    """Coordinate descent proposes the active set, but is slow on correlated features, so Newton's
    method then solves the problem on that set."""
    point, gradient = start.copy(), start_gradient.copy()
    best_point, best_cost = start, np.inf
    for _ in range(MAX_ROUNDS):
        cpu.run_coordinate_descent(hessian, gradient, point, l1, SWEEPS_PER_ROUND)
        penalty = l1 * np.abs(point).sum()
        cost = (start_gradient + gradient) @ (point - start) / 2 + penalty
        if (improvement := best_cost - cost) > 0:
            best_point, best_cost = point.copy(), cost
        violations = np.where(point, np.abs(gradient + l1 * np.sign(point)), np.abs(gradient) - l1)
        if violations.max() <= TOLERANCE * l1 or improvement <= TOLERANCE**1.5 * penalty:
            break
        active = np.flatnonzero((point != 0) | (violations > 0))
        rows = hessian[active]
        step = _compute_exact_step(rows[:, active], gradient[active], point[active], l1)
        point[active] += step
        gradient += step @ rows
    return best_point


def _compute_exact_step(
    hessian: FloatArray, gradient: FloatArray, point: FloatArray, l1: float
) -> FloatArray:
    signs = np.sign(np.where(point, point, -gradient))
    step = -solve_cholesky(factor_cholesky(hessian), gradient + l1 * signs)
    if (np.sign(point + step) == signs).all():
        return step
    linear, strengths = gradient - hessian @ point, np.full(len(point), l1)
    return minimize_piecewise_quadratic(hessian, linear, strengths, point) - point
