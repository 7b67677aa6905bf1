"""An objective from a user's function of a chunk of rows."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RowSubset
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.solvers.objective import Evaluation, Objective, normalize_vectors
from distlearn.utils.types import ArrayLike, FloatArray

type CostAndGradient = tuple[float, FloatArray]


class ChunkObjective(Objective):
    """The sum of `fn(theta, X_chunk, y_chunk) -> (cost, gradient)` over chunks of rows.

    Chunks have whole rows and their stored dtype, and the sums are in float64. Lazy input is
    evaluated on the client that is active at construction. If it fits, it stays on the workers
    until `close()`, the end of a `with` block, or the deletion of the objective.

    Parameters
    ----------
    fn : callable
        The cost and gradient of one chunk. `theta` is a flat float64 vector. It must not modify
        the chunks.
    X : array-like of shape (n_samples, ...)
        The rows, in memory or lazy.
    y : array-like of shape (n_samples, ...), default=None
        The targets. With None, `fn` receives None as `y_chunk`.
    penalty : callable, default=None
        `penalty(theta) -> (cost, gradient)`, which is added once, on the driver.
    groups : sequence of int, default=None
        The sizes of consecutive parts of `theta`, for a `step_size` with one entry per part.
    normalise : callable, default=None
        Maps a gradient to the direction of a waypoint step. None scales it to unit length.
    project : callable, default=None
        Maps `theta` to the nearest feasible point after each step.

    Examples
    --------
    >>> import numpy as np
    >>> from distlearn import LBFGS, ChunkObjective
    >>> def compute_cost(theta, X, y):
    ...     return np.sum((X - theta) ** 2) / 2, np.sum(theta - X, axis=0)
    >>> with ChunkObjective(compute_cost, np.array([[1.0], [3.0]])) as objective:
    ...     LBFGS().solve(objective, [0.0]).variables.round(3)
    array([2.])
    """

    def __init__(
        self,
        fn: Callable[[FloatArray, Any, Any], CostAndGradient],
        X: ArrayLike,
        y: ArrayLike = None,
        *,
        penalty: Callable[[FloatArray], CostAndGradient] | None = None,
        groups: Sequence[int] | None = None,
        normalise: Callable[[FloatArray], FloatArray] | None = None,
        project: Callable[[FloatArray], FloatArray] | None = None,
    ) -> None:
        self.engine = Engine(BlockedDataset(X, y, keep_chunks=True))
        self.close = weakref.finalize(self, self.engine.__exit__)
        self._function = self.engine.broadcast_value(fn)
        self._penalty, self._project = penalty, project
        self._normalize = normalise or normalize_vectors
        self.groups, self.is_constrained = groups, project is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _evaluate_points(self, points: FloatArray, batch: RowSubset) -> Evaluation:
        if not self.close.alive:
            raise ValueError("This ChunkObjective is closed.")
        engine = self.engine
        sums = engine.reduce(CHUNK_SUMS, self._function, points, batch=batch, whole_blocks=True)
        costs, gradients, row_count = sums or Evaluation.from_empty_batch(points)
        scale = self.row_count / max(row_count, 1)
        costs, gradients = costs * scale, gradients * scale
        if self._penalty:
            penalty_costs, penalty_gradients = _evaluate_function(self._penalty, points)
            costs, gradients = costs + penalty_costs, gradients + penalty_gradients
        return Evaluation(costs, gradients, row_count)

    def normalize_gradient(self, gradient: FloatArray) -> FloatArray:
        return np.asarray(self._normalize(gradient.copy()), float)

    def project_variables(self, variables: FloatArray) -> FloatArray:
        return np.asarray(self._project(variables.copy()), float) if self._project else variables


def _evaluate_chunk(
    block: Block, function: Callable[..., Any], points: FloatArray
) -> tuple[FloatArray, FloatArray, int]:
    return *_evaluate_function(function, points, block.X, block.y), block.row_count


CHUNK_SUMS = Reduction("chunk_objective/1", _evaluate_chunk)


def _evaluate_function(
    function: Callable[..., Any], points: FloatArray, *data: Any
) -> tuple[FloatArray, FloatArray]:
    costs, gradients = np.empty(len(points)), np.empty_like(points)
    for index, point in enumerate(points):
        # A copy, because all tasks on a worker share one array of points.
        result = function(point.copy(), *data)
        if not isinstance(result, tuple | list) or list(map(np.shape, result)) != [(), point.shape]:
            raise ValueError(
                "The function must return (cost, gradient): a number and an array of shape "
                f"{point.shape}, like theta's. It returned {result!r:.200}."
            )
        costs[index], gradients[index] = result
    return costs, gradients
