"""SciPy's L-BFGS on an objective."""

import numpy as np
lazy from scipy.optimize import minimize

from distlearn.solvers.base import Solver, SolverMonitor, SolverResult
from distlearn.solvers.convergence import ConvergenceCriterion
from distlearn.solvers.objective import Objective
from distlearn.utils.parameters import check_count, check_number, store_parameters
from distlearn.utils.types import Callback, FloatArray

# In expected decreases. After a larger increase, as of an exponential, SciPy's next step vanishes.
MAX_INCREASE = 1e10


class _StopMinimization(Exception):
    """Leaves SciPy's loop, which a callback could only leave between line searches."""


class LBFGS(Solver):
    """Limited-memory BFGS. Each evaluation is one pass, so the order of the rows is irrelevant.

    Parameters
    ----------
    max_passes : int, default=500
        The maximum number of passes over the rows.
    tol : float or None, default=4e-4
        Stop when the cost is within about this fraction of the minimum. With None, stop only at
        `max_passes` or when no step lowers the cost.
    memory : int, default=20
        The number of previous steps that approximate the Hessian.
    callback : callable, default=None
        Receives a dict of `variables`, `nit`, `fun` and `n_passes` in each round. Returning True
        ends the run.

    Examples
    --------
    >>> from distlearn import LBFGS, RandomFeatureRegressor
    >>> model = RandomFeatureRegressor("passthrough", alpha=0, solver=LBFGS(memory=10))
    >>> model.fit([[0], [1], [2]], [1, 3, 5]).coef_.round(3)
    array([2.])
    """

    def __init__(
        self,
        max_passes: int = 500,
        tol: float | None = 4e-4,
        memory: int = 20,
        callback: Callback | None = None,
    ) -> None:
        store_parameters(self, locals())

    def validate_parameters(self) -> None:
        super().validate_parameters()
        check_count("max_passes", self.max_passes)
        check_count("memory", self.memory)
        check_number("tol", self.tol, alternatives=[None])

    def _minimize_objective(
        self, objective: Objective, start: FloatArray, monitor: SolverMonitor
    ) -> SolverResult:
        if objective.is_constrained:
            raise ValueError("LBFGS cannot follow a projection. Use another solver.")
        criterion = ConvergenceCriterion(objective, self.tol)

        def evaluate_point(point: FloatArray) -> tuple[float, FloatArray]:
            (cost,), (gradient,), _ = objective.evaluate_points([point])
            monitor.record_round(point, cost)
            converged = criterion.check_convergence(point, cost, gradient)
            if converged or monitor.interrupted or monitor.pass_count >= self.max_passes:
                raise _StopMinimization(converged)
            return cost, gradient

        def evaluate_scaled_step(step: FloatArray) -> tuple[float, FloatArray]:
            cost, gradient = evaluate_point(start + length * step) if step.any() else initial
            increase = (cost - initial[0]) / (norm * length)
            if not (-np.inf < increase < MAX_INCREASE and np.isfinite(gradient).all()):
                # SciPy would stop. A steep increase makes its line search backtrack instead.
                return float(step @ step) + abs(initial[0]) / (norm * length), 2 * step
            return increase, gradient / norm

        limit = 2 * self.max_passes
        options = {"maxcor": self.memory, "ftol": 0, "gtol": 0, "maxiter": limit, "maxfun": limit}
        try:
            initial = evaluate_point(start)
            # SciPy's first step has length one, so the unit is the length of a Newton step.
            norm = float(np.linalg.norm(initial[1])) or 1.0
            length = norm / objective.hessian_scale if objective.hessian_scale else 1.0
            origin = np.zeros_like(start)
            minimize(evaluate_scaled_step, origin, jac=True, method="L-BFGS-B", options=options)
        except _StopMinimization as stop:
            return monitor.build_best_result(converged=stop.args[0])
        return monitor.build_best_result(criterion.has_plateaued())  # no step lowered the cost
