"""Newton's method on a quadratic objective: the normal equations."""

from dataclasses import replace

from distlearn.solvers.base import Solver, SolverMonitor, SolverResult
from distlearn.solvers.objective import Objective
from distlearn.utils.types import Callback, FloatArray

MAX_NEWTON_STEPS = 4


class Direct(Solver):
    """The exact minimum of a squared loss, from one pass that accumulates a D × D matrix.

    If features are so nearly collinear that rounding degrades the step, iterative refinement
    takes up to three more passes.

    Parameters
    ----------
    callback : callable, default=None
        Called once, with a dict of `variables`, `nit`, `fun` and `n_passes`.

    Examples
    --------
    >>> from distlearn import Direct, RandomFeatureRegressor
    >>> model = RandomFeatureRegressor("passthrough", alpha=0, solver=Direct())
    >>> model.fit([[0], [1], [2]], [1, 3, 5]).coef_.round(3)
    array([2.])
    """

    supports_l1 = True

    def __init__(self, callback: Callback | None = None) -> None:
        self.callback = callback

    def _minimize_objective(
        self, objective: Objective, start: FloatArray, monitor: SolverMonitor
    ) -> SolverResult:
        for _ in range(MAX_NEWTON_STEPS):
            step = objective.take_newton_step(start)
            start = step.variables
            if not step.needs_refinement:
                break
        monitor.record_round(step.variables, step.cost)
        result = monitor.build_result(step.variables, step.cost, step.is_resolved)
        return replace(result, hessian=step.hessian)
