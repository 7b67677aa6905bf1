"""Mehrotra's interior-point method, for small non-smooth problems that stall gradient methods."""

from typing import NamedTuple

import numpy as np

from distlearn.linalg.cholesky import factor_cholesky, solve_cholesky
from distlearn.utils.types import FloatArray

MAX_ITERATIONS = 200
TOLERANCE = 1e-6
MAX_ROUNDING_COST = 1e-5  # the fraction of the cost that rounding a variable to zero may add
SIGNS = np.array([[1.0], [-1.0]])


class Ramps(NamedTuple):
    """For each row, max(low·x, high·x) at x = design @ w − offset, smoothed as the losses are."""

    design: FloatArray
    offset: FloatArray
    low: FloatArray
    high: FloatArray
    smoothing: FloatArray


def minimize_piecewise_quadratic(
    hessian: FloatArray,
    linear: FloatArray,
    l1: FloatArray,
    start: FloatArray,
    ramps: Ramps | None = None,
) -> FloatArray:
    """Return the w that minimizes ½wᵀ·hessian·w + linear·w + Σ l1·|w| + the `ramps`.

    Each |w| is one more ramp. A ramp's argument is the difference of two positive `parts`, and its
    multiplier has two positive `slacks` to its bounds. Their products are driven to zero together.
    """
    penalized = np.flatnonzero(l1)
    design, *ramp_terms = ramps or Ramps(np.empty((0, len(start))), *np.empty((4, 0)))
    offset, low, high, smoothing = (
        np.append(ramp_term, l1_term[penalized])
        for ramp_term, l1_term in zip(ramp_terms, (0 * l1, -l1, l1, 0 * l1), strict=True)
    )
    row_count = len(design)

    def apply_design(variables: FloatArray) -> FloatArray:
        return np.append(design @ variables, variables[penalized])

    def apply_transpose(values: FloatArray) -> FloatArray:
        return values[:row_count] @ design + np.bincount(penalized, values[row_count:], len(start))

    point = start.copy()
    arguments = apply_design(point) - offset
    parts = np.maximum(SIGNS * arguments, 0) + (np.abs(arguments).max() or 1.0)
    slacks = np.tile((high - low) / 2, (2, 1))
    infeasibility, initial_gap = 1.0, np.vdot(parts, slacks)
    for _ in range(MAX_ITERATIONS):
        multipliers, arguments = high - slacks[0], apply_design(point) - offset
        gap = np.vdot(parts, slacks)
        cost_scale = np.abs(multipliers) @ np.abs(arguments)
        if infeasibility < TOLERANCE and gap < TOLERANCE * (cost_scale + TOLERANCE * initial_gap):
            break
        dual_residual = hessian @ point + linear + apply_transpose(multipliers)
        primal_residual = arguments - smoothing * multipliers - parts[0] + parts[1]
        weights = 1 / ((parts / slacks).sum(axis=0) + smoothing)
        scaled = design * np.sqrt(weights[:row_count, None])
        matrix = hessian + scaled.T @ scaled
        matrix[penalized, penalized] += weights[row_count:]
        # An unpenalized variable whose column of the design is zero keeps its value.
        factor = factor_cholesky(matrix, 1.0 * (matrix.diagonal() == 0))
        target = np.zeros_like(parts)
        for _stage in ("predictor", "corrector"):
            centering = target / slacks - parts
            right_side = weights * (primal_residual - centering[0] + centering[1])
            step = -solve_cholesky(factor, dual_residual + apply_transpose(right_side))
            slack_steps = -SIGNS * (weights * apply_design(step) + right_side)
            part_steps = centering - parts / slacks * slack_steps
            length = 0.99 / max(0.99, (-part_steps / parts).max(), (-slack_steps / slacks).max())
            updated = parts + length * part_steps, slacks + length * slack_steps
            target = (np.vdot(*updated) / gap) ** 3 * gap / parts.size - part_steps * slack_steps
        point += length * step
        parts, slacks = updated
        infeasibility *= 1 - length

    # By complementarity, either a penalized variable or its multiplier's slack is nearly zero.
    relative_slack = slacks[:, row_count:].min(axis=0) / l1[penalized]
    cost_fraction = (l1 * np.abs(point))[penalized] / (cost_scale + gap / TOLERANCE)
    # Under a weak penalty all these fractions are small, even where the ramps need the variable.
    rounding_cost = (np.einsum("ij,ij->j", scaled, scaled) * point**2)[penalized]
    is_zero = (cost_fraction < relative_slack) & (rounding_cost <= MAX_ROUNDING_COST * cost_scale)
    point[penalized[is_zero]] = 0
    return point
