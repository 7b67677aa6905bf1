"""Waypoint gradient descent."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from distlearn.solvers.base import Solver, SolverMonitor, SolverResult
from distlearn.solvers.convergence import ConvergenceCriterion
from distlearn.solvers.objective import Objective
from distlearn.utils.parameters import check_count, check_number, store_parameters
from distlearn.utils.types import ArrayLike, Callback, FloatArray

# Decides `converged` if `tol` is None.
DEFAULT_TOLERANCE = 1e-3


class Waypoints(NamedTuple):
    """The last `k` points of a descent, whose mean competes with its next point."""

    k: int
    points: tuple[FloatArray, ...] = ()

    def add_point(self, point: FloatArray) -> Waypoints:
        return Waypoints(self.k, (*self.points, point)[-self.k :])

    def list_candidates(self, iterate: FloatArray) -> list[FloatArray]:
        """Return `iterate`, and then the mean if there are `k` points."""
        return [iterate, np.mean(self.points, axis=0)] if len(self.points) == self.k else [iterate]


def compare_candidates(costs: Sequence[float] | FloatArray) -> tuple[int, dict[str, Any]]:
    """Return the index of the better of `list_candidates`, and the history's names for `costs`."""
    has_mean = len(costs) > 1
    best = int(has_mean and (costs[1] < costs[0] or np.isnan(costs[0])))
    return best, {"nfun": float(costs[0]), "tfun": float(costs[1]) if has_mean else None}


class WaypointGradientDescent(Solver):
    """Normalized gradient steps whose size is controlled by averaging recent points.

    After `k` plain steps, each run compares a gradient step with the mean of the last `k` points.
    If the mean has the lower cost, the descent is oscillating: the solver moves there and
    multiplies the step size by `loss`. Otherwise it takes the step and multiplies by `gain`. Both
    candidates are evaluated in the same pass over the data.

    Parameters
    ----------
    max_runs : int, default=10
        The maximum number of runs. Each is one pass, and the starting point takes one more.
    step_size : float, array-like of shape (n_groups,) or "auto", default=0.1
        The length of the first steps, for all variables or for each group. "auto" is half a
        Newton step, and needs a whitened objective.
    loss : float, default=2/3
        The factor on the step size after a move to the mean, in (0, 1].
    gain : float, default=1.1
        The factor on the step size after a gradient step, at least 1.
    k : int, default=3
        The number of points that are averaged.
    callback : callable, default=None
        Receives a dict of `variables`, `nit`, `fun`, `nfun` (the gradient step's cost), `tfun`
        (the mean's cost), `step_size` and `n_passes`, first with `nit` 0. Returning True ends the
        run.
    tol : float, default=None
        Stop when the cost is within about this fraction of the minimum, and return the best
        point. With None, all runs are made and the last point is returned.

    Examples
    --------
    >>> from distlearn import RandomFeatureRegressor, WaypointGradientDescent
    >>> solver = WaypointGradientDescent(max_runs=200, step_size="auto", tol=1e-4)
    >>> model = RandomFeatureRegressor("passthrough", alpha=0, solver=solver)
    >>> model.fit([[0], [1], [2]], [1, 3, 5]).coef_.round(3)
    array([2.])
    """

    pass_limit_name = "max_runs"

    def __init__(
        self,
        max_runs: int = 10,
        step_size: ArrayLike = 0.1,
        loss: float = 2 / 3,
        gain: float = 1.1,
        k: int = 3,
        callback: Callback | None = None,
        tol: float | None = None,
    ) -> None:
        store_parameters(self, locals())

    def validate_parameters(self) -> None:
        super().validate_parameters()
        check_count("max_runs", self.max_runs)
        check_count("k", self.k)
        check_number("loss", self.loss, strict=True)
        check_number("loss", self.loss, high=1)
        check_number("gain", self.gain, low=1)
        check_number("tol", self.tol, alternatives=[None])
        for size in self.step_size if np.ndim(self.step_size) else [self.step_size]:
            check_number("step_size", size, strict=True, alternatives=["auto"])

    def _minimize_objective(
        self, objective: Objective, start: FloatArray, monitor: SolverMonitor
    ) -> SolverResult:
        self._validate_step_size(objective, start)
        tol, point = DEFAULT_TOLERANCE if self.tol is None else self.tol, start
        criterion = ConvergenceCriterion(objective, tol)
        (cost,), (gradient,), _ = objective.evaluate_points([point])
        step_size = self._select_initial_step(objective, gradient)
        monitor.record_round(point, cost, nfun=float(cost), tfun=None, step_size=None)
        converged = criterion.check_convergence(point, cost, gradient)
        waypoints = Waypoints(self.k)
        for _run in range(self.max_runs):
            if monitor.interrupted or np.isnan(point).any() or (converged and self.tol is not None):
                break
            sizes = step_size
            if np.size(step_size) > 1:
                sizes = np.repeat(step_size, objective.groups or [])
            candidates = waypoints.list_candidates(
                point - sizes * objective.normalize_gradient(gradient)
            )
            candidates = [objective.project_variables(candidate) for candidate in candidates]
            costs, gradients, _ = objective.evaluate_points(candidates)
            best, named_costs = compare_candidates(costs)
            point, cost, gradient = candidates[best], costs[best], gradients[best]
            if len(candidates) > 1:
                step_size = step_size * (self.loss if best else self.gain)
            waypoints = waypoints.add_point(point)
            monitor.record_round(point, cost, **named_costs, step_size=step_size)
            converged = criterion.check_convergence(point, cost, gradient)
        if self.tol is None:
            return monitor.build_result(point, cost, converged)
        return monitor.build_best_result(converged)

    def _validate_step_size(self, objective: Objective, start: FloatArray) -> None:
        groups = objective.groups or [len(start)]
        if sum(groups) != len(start):
            raise ValueError(f"The groups hold {sum(groups)} variables, the start {len(start)}.")
        if np.size(self.step_size) not in (1, len(groups)):
            raise ValueError(
                f"step_size has {np.size(self.step_size)} entries, but the objective has "
                f"{len(groups)} group(s) of variables."
            )
        if isinstance(self.step_size, str) and objective.hessian_scale is None:
            raise ValueError('step_size="auto" needs a whitened objective; give a number.')

    def _select_initial_step(self, objective: Objective, gradient: FloatArray) -> ArrayLike:
        if isinstance(self.step_size, str):
            assert objective.hessian_scale is not None
            return float(np.linalg.norm(gradient)) / (2 * objective.hessian_scale)
        return np.array(self.step_size, float) if np.ndim(self.step_size) else float(self.step_size)
