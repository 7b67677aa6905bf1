"""Step sizes from the secant equation."""

import math
from typing import NamedTuple

from distlearn.utils.types import FloatArray


class Secant(NamedTuple):
    """A step, and the change in the gradient that it caused on the same rows."""

    step: FloatArray
    gradient_change: FloatArray

    @property
    def curvature(self) -> float:
        """stepᵀ·Hessian·step, or zero unless that is positive and finite."""
        curvature = float(self.step @ self.gradient_change)
        return curvature if 0 < curvature < math.inf else 0.0

    def compute_bb1_step(self, default: float) -> float:
        """Return the long Barzilai-Borwein step size, or `default` without positive curvature."""
        return float(self.step @ self.step) / self.curvature if self.curvature else default

    def compute_bb2_step(self, default: float) -> float:
        """Return the short Barzilai-Borwein step size, or `default` without positive curvature."""
        change = self.gradient_change
        return self.curvature / float(change @ change) if self.curvature else default

    def compute_adaptive_bb_step(self, default: float) -> float:
        """Return BB2 if it is under half of BB1, which indicates ill-conditioning, else BB1."""
        bb1_step, bb2_step = self.compute_bb1_step(default), self.compute_bb2_step(default)
        return bb2_step if bb2_step < bb1_step / 2 else bb1_step

    def apply_bfgs_update(self, gradient: FloatArray, step_size: float) -> FloatArray:
        """Return the memoryless BFGS direction for `gradient`, in units of `step_size`."""
        if not self.curvature:
            return gradient
        along_step = self.step @ gradient / self.curvature
        remainder = gradient - along_step * self.gradient_change
        correction = along_step / step_size - self.gradient_change @ remainder / self.curvature
        return remainder + correction * self.step
