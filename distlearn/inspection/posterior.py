"""The noise of a model from release 0.1: a ridge fit, read as Bayesian linear regression."""

import numpy as np

from distlearn.inspection.noise_scale import NoiseScale
from distlearn.inspection.residuals import ROUNDING_LEVEL
from distlearn.inspection.uncertainty import NoiseModel, OutputNoise
from distlearn.linalg.intercept import split_intercept
from distlearn.linalg.moments import HessianMoments
from distlearn.linear.model import FittedLinearModel
from distlearn.linear.problem import Penalty
from distlearn.linear.whitener import Whitener
from distlearn.utils.types import FloatArray

# Keeps the noise finite when a model interpolates its rows.
MIN_DEGREES_OF_FREEDOM = 1e-6


def convert_posterior(
    model: FittedLinearModel, row_count: float, loss_fractions: FloatArray, optimism: FloatArray
) -> NoiseModel | None:
    """Return the noise model that gives the standard deviations of release 0.1.

    `row_count` is Kish's. Each target has its fraction of the loss, and a factor on its variance.
    """
    summary, penalty = model.summary, model.penalty
    if not any(hessian.scatter.ndim == 2 for hessian in summary.hessians):
        return None
    weight_sum, mean, scatter = summary.hessians[0]
    coef, _ = split_intercept(summary.parameters)
    # An L1 penalty fixes the other coefficients at zero.
    active = np.flatnonzero(coef.any(axis=0)) if penalty.l1 else np.arange(len(mean))
    coef, mean, scatter = coef[:, active], mean[active], scatter[np.ix_(active, active)]
    hessian = HessianMoments(weight_sum, mean, scatter)
    root = _compute_root(hessian, penalty)
    # The degrees of freedom of the fit are the sum of the training rows' leverages.
    coef_root, intercept_root = root[:-1], root[-1]
    used = np.sum(scatter @ coef_root * coef_root) + weight_sum * np.sum(
        (mean @ coef_root + intercept_root) ** 2
    )
    errors = 2 * max(summary.loss, 0) * loss_fractions
    if row_count - used < 1 and summary.loss < ROUNDING_LEVEL * np.sum(coef @ scatter * coef):
        root, noise = _regularize_interpolation(hessian, coef, penalty)
        noise = row_count * noise + errors
    else:
        noise = row_count * errors / max(row_count - used, MIN_DEGREES_OF_FREEDOM)
    sketch = np.zeros((root.shape[1], model.parameters.shape[1]))
    sketch[:, np.r_[active, -1]] = root.T / row_count**0.5
    scale, variances = NoiseScale.from_stumps([]), (noise * optimism)[:, None]
    outputs = [OutputNoise(scale, np.zeros(1), variance, None, 0.0) for variance in variances]
    return NoiseModel(np.zeros(model.parameters.shape), sketch, outputs, None, round(row_count))


def _compute_root(hessian: HessianMoments, penalty: Penalty) -> FloatArray:
    """Return a root of the inverse penalized Hessian. Its last row is the intercept's."""
    if not hessian.mean.size:
        return np.full((1, 1), (hessian.weight_sum + penalty.intercept) ** -0.5)
    return Whitener.from_hessian(hessian, penalty).whiten_gradients(np.eye(len(hessian.mean) + 1))


def _regularize_interpolation(
    hessian: HessianMoments, coef: FloatArray, penalty: Penalty
) -> tuple[FloatArray, FloatArray]:
    """Return the root and the noise per row of a model that fits its rows exactly.

    Its residuals and residual degrees of freedom are both rounding errors, so this takes those
    that a tiny ridge would leave.
    """
    weight_sum, mean, scatter = hessian
    ridge = ROUNDING_LEVEL * hessian.diagonal
    root = _compute_root(hessian._replace(scatter=scatter + np.diag(ridge)), penalty)
    coef_root, mean_root = root[:-1], mean @ root[:-1] + root[-1]
    hat = coef_root.T @ scatter @ coef_root + weight_sum * np.outer(mean_root, mean_root)
    leverages, directions = np.linalg.eigh(hat)
    leverages = leverages.clip(0, 1)  # which they exceed only by rounding
    gradient = coef * (penalty.l2 + ridge) @ coef_root @ directions
    return root, gradient**2 @ leverages / max(leverages @ (1 - leverages), ROUNDING_LEVEL)
