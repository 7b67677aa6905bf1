"""The change of variables that makes the Hessian of one output the identity."""

from typing import Any, NamedTuple

import numpy as np

from distlearn.data.block import to_dense
from distlearn.linalg.cholesky import JITTER
from distlearn.linalg.factors import DenseFactor, DiagonalFactor, RankOneUpdateFactor
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linalg.moments import MIN_FLOAT32_RIDGE, HessianMoments, add_outer_product
from distlearn.linear.lasso import solve_lasso
from distlearn.linear.problem import Penalty
from distlearn.utils.types import FloatArray, Matrix

# The assumed relative variance of a feature that is constant in the sample.
UNSEEN_VARIANCE = 1e-3


class Whitener(NamedTuple):
    """`factor` whitens the coefficients. Centering at `shift` decouples them from the intercept."""

    factor: Any
    shift: FloatArray
    intercept_scale: float
    hessian: HessianMoments | None = None
    regularization: FloatArray | float = 0.0  # what a dense factor adds to the Hessian's diagonal

    @classmethod
    def from_hessian(
        cls, hessian: HessianMoments, penalty: Penalty, jitter: float = JITTER
    ) -> Whitener:
        weight_sum, mean, scatter = hessian
        diagonal, is_varying = hessian.diagonal, hessian.is_varying
        absorbed = penalty.compute_absorbed_fraction(weight_sum)
        # The rest of the mean adds update·updateᵀ to the scatter.
        update = ((1 - absorbed) * weight_sum) ** 0.5 * mean
        if absorbed < 1 or penalty.l1 or penalty.l2 < MIN_FLOAT32_RIDGE * diagonal.mean():
            scatter = scatter.astype(float, copy=False)
        # A lasso needs the sum as one matrix.
        is_update_separate = absorbed < 1 and scatter.ndim == 2 and not penalty.l1
        if absorbed < 1 and not is_update_separate:
            scatter, diagonal = add_outer_product(scatter.copy(), 1.0, update), diagonal + update**2
        # A feature that is constant in the sample may vary in other rows.
        floor = ~is_varying * (diagonal[is_varying].min() if is_varying.any() else 1.0)
        centering = absorbed * mean, (weight_sum + penalty.intercept) ** -0.5
        if scatter.ndim == 1:
            return cls(DiagonalFactor(diagonal + penalty.l2 + floor), *centering, hessian)
        floor = floor * UNSEEN_VARIANCE
        if jitter < JITTER:  # the constant feature may replace the intercept
            floor = np.where(update, ~is_varying * jitter * update**2, floor)
        dense = DenseFactor(scatter, penalty.l2 + floor, jitter)
        factor = RankOneUpdateFactor(dense, update) if is_update_separate else dense
        return cls(factor, *centering, hessian, floor + dense.jitter * dense.diagonal)

    def unwhiten_steps(self, steps: FloatArray) -> FloatArray:
        coef, intercept = split_intercept(steps)
        coef = self.factor.unwhiten_steps(coef).astype(float, copy=False)
        return append_intercept(coef, self.intercept_scale * intercept - coef @ self.shift)

    def whiten_gradients(self, gradients: FloatArray) -> FloatArray:
        coef, intercept = split_intercept(gradients)
        coef = self.factor.whiten_gradients(coef - intercept[:, None] * self.shift)
        return append_intercept(coef, self.intercept_scale * intercept)

    def whiten_steps(self, steps: FloatArray) -> FloatArray:
        coef, intercept = split_intercept(steps)
        intercept = (intercept + coef @ self.shift) / (self.intercept_scale or 1)
        return append_intercept(self.factor.whiten_steps(coef), intercept)

    def compute_leverage(self, features: Matrix) -> FloatArray:
        """Return zᵀH⁻¹z for each row z of `features`, including the intercept's term."""
        return np.sum(self.whiten_gradients(append_intercept(to_dense(features), 1)) ** 2, axis=1)

    def apply_proximal_operator(
        self, parameters: FloatArray, whitened_gradients: FloatArray, l1: float
    ) -> FloatArray:
        """Return the minimum of the L1 penalty plus the quadratic model at `parameters`."""
        coef, intercept = split_intercept(parameters)
        coef_gradients, intercept_gradients = split_intercept(whitened_gradients)
        updated = solve_lasso(self.factor, self.factor.unwhiten_gradients(coef_gradients), coef, l1)
        intercept_step = -self.intercept_scale * intercept_gradients - (updated - coef) @ self.shift
        return append_intercept(updated, intercept + intercept_step)
