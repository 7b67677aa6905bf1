"""Steps against a running average of batch gradients, with an estimate of the suboptimality."""

import math

import numpy as np

from distlearn.data.sampling import ALL_ROWS, RowSubset
from distlearn.solvers.objective import Estimate, Objective
from distlearn.solvers.secant import Secant
from distlearn.utils.types import FloatArray

# There is no estimate if the last step left more than this fraction of the squared gradient.
MAX_CONTRACTION = 0.4
# At least this fraction of a step's improvement is assumed to remain after it.
MIN_REMAINING_FRACTION = 0.3
# For heavy tails and rare categories, whose samples are noisier than their size suggests.
NOISE_MARGIN = 1.5


class GradientAverager:
    """Alternates `evaluate_batch` and `take_step`, averaging from `first_averaged_round` on."""

    mean: Estimate

    def __init__(self, objective: Objective, start: FloatArray, first_averaged_round: int) -> None:
        self.objective, self.first_averaged_round = objective, first_averaged_round
        self.point = self.iterate = start  # the next point to evaluate, and that of plain SGD
        self.step_size = self.noise = 0.0
        self.contraction = math.inf  # of the squared gradient, by the last step

    def evaluate_batch(self, batch: RowSubset, round_index: int) -> bool:
        """Return whether `batch` had any weight."""
        points = [self.point, self.mean.point] if round_index else [self.point]
        costs, gradients, weight_sum = self.objective.evaluate_points(points, batch)
        if not weight_sum:
            return False
        self.latest = Estimate(self.point, costs[0], gradients[0], weight_sum)
        if not round_index:
            self.mean, self.direction = self.latest, self.latest.gradient
            self.step_size = select_initial_step(self.objective, self.point, self.direction)
            return True
        mean, secant = self.mean, Secant(self.point - self.mean.point, gradients[0] - gradients[1])
        predicted = mean.gradient + secant.gradient_change
        self.contraction = float(predicted @ predicted / (mean.gradient @ mean.gradient or 1))
        self.noise = 0.0 if batch == ALL_ROWS else self.noise + self._estimate_noise(secant, batch)
        is_averaged = 0 < self.first_averaged_round <= round_index and batch != ALL_ROWS
        # Merge the batch into the mean at the point with the lower cost.
        best = self.latest
        if not costs[0] <= costs[1]:
            best = Estimate(mean.point, costs[1], gradients[1], weight_sum)
        total_weight = weight_sum + is_averaged * mean.weight_sum
        old_fraction = 1 - weight_sum / total_weight
        cost = best.cost + old_fraction * (mean.cost - costs[1])
        gradient = best.gradient + old_fraction * (mean.gradient - gradients[1])
        self.mean = Estimate(best.point, cost, gradient, total_weight)
        default_step = self.step_size / (1 if np.isfinite(costs[0]) else 10)
        self.step_size = secant.compute_bb2_step(default_step)
        self.direction = self.mean.gradient
        if self.objective.has_gradient_steps:
            self.direction = secant.apply_bfgs_update(self.direction, self.step_size)
        return True

    def take_step(self, step_size: float) -> None:
        objective, latest = self.objective, self.latest
        self.point = self.iterate = objective.take_step(self.mean.point, self.direction, step_size)
        if objective.is_smooth and self.first_averaged_round:
            self.iterate = objective.take_step(latest.point, latest.gradient, self.step_size)

    def estimate_suboptimality(self) -> tuple[float, float]:
        """Return the cost at the next point and its suboptimality, which is infinite if unknown."""
        objective, contraction = self.objective, self.contraction
        if not (objective.hessian_scale and objective.is_smooth and contraction <= MAX_CONTRACTION):
            return self.mean.cost, math.inf
        improvement = self.step_size * float(self.direction @ self.mean.gradient) / 2
        remaining = improvement * max(2 * contraction, MIN_REMAINING_FRACTION)
        remaining += NOISE_MARGIN * self.noise
        return self.mean.cost - improvement, remaining / objective.min_curvature_ratio

    def _estimate_noise(self, secant: Secant, batch: RowSubset) -> float:
        """Return the suboptimality from updating earlier rows' gradient by this batch's curvature.

        Both are samples, and the squared error of a Hessian from m rows is about variables / m.
        """
        variables_per_row = len(secant.step) / self.objective.row_count
        return secant.curvature / 2 * variables_per_row * batch.low * batch.high / batch.fraction


def select_initial_step(objective: Objective, point: FloatArray, gradient: FloatArray) -> float:
    if objective.hessian_scale:
        return 0.75 / objective.hessian_scale  # the inverse of a sampled Hessian is biased upward
    # A short step, from which the curvature is measured.
    return float(1e-3 * (np.linalg.norm(point) or 1) / (np.linalg.norm(gradient) or 1))
