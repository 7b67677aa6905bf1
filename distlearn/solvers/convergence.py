"""Stopping rules."""

import math

import numpy as np

from distlearn.solvers.objective import Objective
from distlearn.solvers.secant import Secant
from distlearn.utils.types import FloatArray

# A plateau is detected over at least this many evaluations.
PLATEAU_LENGTH = 12
# Bounds the extrapolated improvement, in multiples of the recent improvement.
MAX_EXTRAPOLATION = 10
# In initial costs. The curvature at a point this much higher says nothing of that at the minimum.
MAX_OVERSHOOT = 1000


class CostHistory:
    """The running minimum of a sequence of costs, from which all plateaus are detected."""

    def __init__(self) -> None:
        self.minima: list[float] = []

    def __len__(self) -> int:
        return len(self.minima)

    @property
    def best(self) -> float:
        return self.minima[-1] if self.minima else math.inf

    def add_cost(self, cost: float) -> None:
        self.minima.append(min(self.best, cost))

    def compute_improvement(self, window: int, lag: int = 0) -> float:
        """Return the decrease over `window` costs, ending `lag` ago; infinity if too few exist."""
        if len(self) <= window + lag:
            return math.inf
        return self.minima[-1 - window - lag] - self.minima[-1 - lag]

    def extrapolate_improvement(self) -> float:
        """Return the remaining decrease, as a geometric series from two recent windows."""
        if len(self) <= PLATEAU_LENGTH:
            return math.inf
        # A longer run may progress more slowly, so its windows are longer.
        window = max(PLATEAU_LENGTH, len(self) // 2) // 2
        earlier, later = self.compute_improvement(window, window), self.compute_improvement(window)
        series = later**2 / max(earlier - later, later / MAX_EXTRAPOLATION) if later else 0.0
        return max(series, earlier + later)


class ConvergenceCriterion:
    """Decides whether the cost is within the relative tolerance `tol` of the minimum.

    On a whitened objective, the gradient and the lowest observed curvature bound the
    suboptimality. On any objective, a plateau counts unless the gradient shows that it is a stall.
    """

    def __init__(self, objective: Objective, tol: float | None) -> None:
        self.objective, self.tol = objective, tol
        self.max_curvature = objective.hessian_scale or 0.0
        self.costs = CostHistory()
        self.references: dict[int, tuple[FloatArray, FloatArray]] = {}  # by update interval
        self.best_squared_gradient = math.inf  # at the lowest cost

    def get_absolute_tolerance(self, cost: float) -> float:
        if self.tol is None:
            return -math.inf
        objective = self.objective
        return self.tol * max(min(abs(cost), objective.max_cost_scale), objective.min_cost_scale)

    def check_convergence(
        self,
        point: FloatArray,
        cost: float,
        gradient: FloatArray,
        projected: FloatArray | None = None,
    ) -> bool:
        """Record an evaluation on all rows, and return whether the run has converged.

        `projected` is the gradient mapping, if steps are projected or proximal.
        """
        if not (math.isfinite(cost) and np.isfinite(gradient).all()):
            return False
        if cost - self.costs.best <= MAX_OVERSHOOT * abs(self.costs.minima[0] if self.costs else 0):
            self._update_curvature_bounds(point, gradient)
        projected = gradient if projected is None else projected
        squared_gradient = float(projected @ projected)
        self.costs.add_cost(cost)
        if cost == self.costs.best:
            self.best_squared_gradient = squared_gradient
        suboptimality = math.inf if squared_gradient else 0.0
        if scale := self.objective.hessian_scale:
            # The true minimum curvature is lower than any that a few steps reveal.
            margin = 1 + PLATEAU_LENGTH / (len(self.costs) + 3)
            min_curvature = self.objective.min_curvature_ratio * scale
            suboptimality = margin * squared_gradient / (2 * min_curvature)
        is_within_tolerance = suboptimality <= self.get_absolute_tolerance(self.costs.best)
        return is_within_tolerance or self.has_plateaued(self.costs.extrapolate_improvement())

    def has_plateaued(self, remaining_improvement: float = 0.0) -> bool:
        """Return whether a run with this `remaining_improvement` is at a minimum, not stalled."""
        tolerance = self.get_absolute_tolerance(self.costs.best)
        if self.objective.is_constrained:  # the gradient need not vanish
            is_stationary = self.costs.best < self.costs.minima[0]
        else:
            is_stationary = self.best_squared_gradient <= 2 * self.max_curvature * tolerance
        return remaining_improvement <= tolerance and is_stationary

    def _update_curvature_bounds(self, point: FloatArray, gradient: FloatArray) -> None:
        objective = self.objective
        for reference_point, reference_gradient in self.references.values():
            secant = Secant(point - reference_point, gradient - reference_gradient)
            if not secant.curvature:
                continue
            self.max_curvature = max(self.max_curvature, 1 / secant.compute_bb2_step(math.inf))
            if scale := objective.hessian_scale:
                ratio = secant.curvature / float(secant.step @ secant.step) / scale
                objective.min_curvature_ratio = min(objective.min_curvature_ratio, ratio)
        # Oscillations cancel over many steps, which reveals the direction of low curvature.
        for interval in (1, 8, 32):
            if len(self.costs) % interval == 0:
                self.references[interval] = point, gradient
