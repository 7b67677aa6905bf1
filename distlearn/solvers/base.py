"""The base class of solvers, the monitor of a run, and its result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from distlearn.solvers.objective import Objective
from distlearn.utils.pickling import VersionedEstimator
from distlearn.utils.types import ArrayLike, Callback, FloatArray


@dataclass(frozen=True)
class SolverResult:
    """The outcome of `Solver.solve`.

    `history` holds what the callback received in each round, without the variables. `converged`
    is True only if the solver's tolerance was met, and `interrupted` if a callback ended the run.
    """

    variables: FloatArray
    fun: float
    nit: int
    history: list[dict[str, Any]]
    n_passes: float
    converged: bool
    interrupted: bool
    last_iterate: FloatArray  # differs from `variables` if those are an average or an earlier best
    hessian: Any = None  # that of a Newton step


class SolverMonitor:
    """Records the history and the best point of one run, and calls the callbacks."""

    def __init__(self, objective: Objective, callbacks: list[Callback]) -> None:
        self.objective, self.callbacks = objective, callbacks
        self.history: list[dict[str, Any]] = []
        self.interrupted = False
        self.initial_pass_count = objective.pass_count
        self.best: tuple[FloatArray, float] | None = None

    @property
    def pass_count(self) -> float:
        return round(self.objective.pass_count - self.initial_pass_count, 9)

    def record_round(
        self, variables: FloatArray, cost: float, is_exact: bool = True, **details: Any
    ) -> None:
        """Record the `cost` at `variables`, which is an estimate unless `is_exact`."""
        if not self.history and not np.isfinite(cost):
            raise FloatingPointError(f"The cost at the starting point is {cost}.")
        state = {"nit": len(self.history), "fun": float(cost), "n_passes": self.pass_count}
        self.history.append(state := state | details)
        if is_exact and (self.best is None or cost < self.best[1]):
            self.best = variables, cost
        stops = [callback({"variables": variables.copy()} | state) for callback in self.callbacks]
        self.interrupted = any(stops)

    def build_result(
        self, point: FloatArray, cost: float, converged: bool, iterate: FloatArray | None = None
    ) -> SolverResult:
        """`iterate` is the last one, if `point` is an average."""
        nit = len(self.history) - 1
        if not (np.isfinite(cost) and np.isfinite(point).all()):
            raise FloatingPointError(f"The solver diverged after {nit} rounds: the cost is {cost}.")
        progress = nit, self.history, self.pass_count, converged, self.interrupted
        return SolverResult(point, float(cost), *progress, point if iterate is None else iterate)

    def build_best_result(self, converged: bool) -> SolverResult:
        assert self.best is not None
        return self.build_result(*self.best, converged)


class Solver(VersionedEstimator, ABC):
    """Parameters only: a solver keeps no state between runs, and is cloned like an estimator."""

    supports_l1: ClassVar[bool] = False
    pass_limit_name: ClassVar[str] = "max_passes"  # the parameter that bounds the passes
    needs_whitening: ClassVar[bool] = True  # whether it profits from a preconditioned objective

    callback: Callback | None

    def solve(
        self, objective: Objective, start: ArrayLike, monitor: Callback | None = None
    ) -> SolverResult:
        """Minimize an objective.

        Parameters
        ----------
        objective : ChunkObjective
            The function to minimize.
        start : array-like of shape (n_variables,)
            The starting point.
        monitor : callable, default=None
            A second callback, called like `callback`.

        Returns
        -------
        result : SolverResult
            Has `variables`, `fun`, `nit`, `n_passes`, `history`, `converged` and `interrupted`.
        """
        self.validate_parameters()
        variables = np.array(start, float)
        if variables.ndim != 1 or not np.isfinite(variables).all():
            raise ValueError(f"The start must be a flat vector of finite numbers; got {start!r}.")
        if not objective.is_smooth and not self.supports_l1:
            raise ValueError(f"{type(self).__name__} needs a smooth objective.")
        callbacks = [each for each in (self.callback, monitor) if each is not None]
        return self._minimize_objective(objective, variables, SolverMonitor(objective, callbacks))

    def validate_parameters(self) -> None:
        """Raise a ValueError if a parameter is invalid."""
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function or None; got {self.callback!r}.")

    @abstractmethod
    def _minimize_objective(
        self, objective: Objective, start: FloatArray, monitor: SolverMonitor
    ) -> SolverResult: ...


class FitReport(NamedTuple):
    """How the solvers of a fit ended."""

    history: list[dict[str, Any]]
    pass_count: float
    converged: bool
    interrupted: bool = False  # by the user's choice, so that missing convergence is no warning
    validation_losses: FloatArray | None = None
