"""Solvers by name."""

import copy
from typing import Any

from distlearn.solvers.averaged_sgd import AveragedSGD
from distlearn.solvers.base import Solver
from distlearn.solvers.direct import Direct
from distlearn.solvers.lbfgs import LBFGS
from distlearn.solvers.waypoint import WaypointGradientDescent
from distlearn.utils.parameters import check_choice

SOLVERS: dict[str, Solver] = {
    "sgd": AveragedSGD(),
    "wgd": WaypointGradientDescent(max_runs=2000, step_size="auto", tol=5e-4),
    "lbfgs": LBFGS(),
    "direct": Direct(),
}
# The spellings of `solver_type`, after sklvq.
SOLVERS |= {
    "averaged-sgd": SOLVERS["sgd"],
    "waypoint-gradient-descent": SOLVERS["wgd"],
    "limited-memory-bfgs": SOLVERS["lbfgs"],
}


def resolve_solver(parameter_name: str, value: Any, other_names: tuple[str, ...] = ()) -> Solver:
    """Return a copy of the solver that `value` is or names. Errors also list `other_names`."""
    if not isinstance(value, Solver):
        check_choice(parameter_name, value, [*other_names, *SOLVERS])
        value = SOLVERS[value]
    return copy.copy(value)  # a clone would call a copy of the callback


def seed_solver(solver: Solver, seed: int) -> Solver:
    """Return `solver`, or a copy with `seed` if it has a `random_state` of None."""
    if getattr(solver, "random_state", 0) is not None:
        return solver
    return copy.copy(solver).set_params(random_state=seed)
