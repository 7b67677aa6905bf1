"""The interface between models and solvers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distlearn.data.sampling import ALL_ROWS, RowSubset
from distlearn.engine.engine import Engine
from distlearn.utils.types import ArrayLike, FloatArray


class Evaluation(NamedTuple):
    """Costs and gradients at several points. From a batch, they estimate those of all rows."""

    costs: FloatArray
    gradients: FloatArray
    weight_sum: float  # of the batch; if it is zero, the other fields are meaningless

    @classmethod
    def from_empty_batch(cls, points: FloatArray) -> Evaluation:
        return cls(np.zeros(len(points)), np.zeros_like(points), 0.0)


class Estimate(NamedTuple):
    """The cost and gradient at `point`, on rows with a total weight of `weight_sum`."""

    point: FloatArray
    cost: float
    gradient: FloatArray
    weight_sum: float


class NewtonStep(NamedTuple):
    """The minimum of a quadratic objective, as far as the sums of one pass determine it."""

    variables: FloatArray
    cost: float
    is_resolved: bool  # whether rounding hid no direction that lowers the cost
    needs_refinement: bool = False  # whether another step, from new sums, may lower the cost
    hessian: Any = None  # in the objective's own form, if it was computed


class Objective(ABC):
    """A function of a flat vector of variables, summed over rows that the solver never sees."""

    engine: Engine

    groups: Sequence[int] | None = None
    """The sizes of consecutive groups of variables, each of which may have its own step size."""
    hessian_scale: float | None = None
    """If the objective is whitened, its Hessian is close to this multiple of the identity."""
    min_curvature_ratio: float = 1.0
    """The lowest curvature observed, as a fraction of `hessian_scale`. Solvers update it."""
    is_smooth: bool = True
    """If False, the cost has a term that the gradient omits and `take_step` handles."""
    has_discontinuous_gradient: bool = False
    is_constrained: bool = False
    """Whether `project_variables` may change the cost, so that solvers must call it."""
    min_cost_scale: float = 0.0
    max_cost_scale: float = math.inf
    """A relative tolerance applies to the cost clipped to these bounds."""

    _was_evaluated = False

    @property
    def row_count(self) -> int:
        return self.engine.row_count

    @property
    def pass_count(self) -> float:
        return self.engine.pass_count

    @property
    def has_gradient_steps(self) -> bool:
        """Whether `take_step` only moves against the gradient."""
        return self.is_smooth and not self.is_constrained

    def evaluate_points(self, points: ArrayLike, batch: RowSubset = ALL_ROWS) -> Evaluation:
        """Return the cost and gradient at each of `points`, from one read of `batch`."""
        evaluation = self._evaluate_points(np.array(points, float), batch)
        if not (self._was_evaluated or np.isfinite(evaluation.gradients[0]).all()):
            raise FloatingPointError("The gradient at the starting point is not finite.")
        self._was_evaluated = True
        return evaluation

    @abstractmethod
    def _evaluate_points(self, points: FloatArray, batch: RowSubset) -> Evaluation: ...

    def normalize_gradient(self, gradient: FloatArray) -> FloatArray:
        """Return the direction that waypoint gradient descent steps against."""
        return normalize_vectors(gradient)

    def project_variables(self, variables: FloatArray) -> FloatArray:
        """Return the nearest feasible point."""
        return variables

    def take_step(self, point: FloatArray, gradient: FloatArray, step_size: float) -> FloatArray:
        """Return the result of a projected or proximal gradient step."""
        return self.project_variables(point - step_size * gradient)

    def take_newton_step(self, variables: FloatArray) -> NewtonStep:
        """Return the minimum, from one pass. Only quadratic objectives implement it."""
        raise TypeError(f"The Direct solver needs a linear model, not a {type(self).__name__}.")


def normalize_vectors(vectors: FloatArray) -> FloatArray:
    """Scale each vector along the last axis to length one. A zero vector stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)
