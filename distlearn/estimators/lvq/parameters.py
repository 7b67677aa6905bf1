"""Validate sklvq's parameters, and convert them to solvers, margins and arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distlearn.backends.specs import MAX_PROTOTYPES, MarginSpec
from distlearn.solvers.base import Solver
from distlearn.solvers.direct import Direct
from distlearn.solvers.registry import SOLVERS, resolve_solver
from distlearn.utils.parameters import check_choice, check_count, check_number
from distlearn.utils.types import ArrayLike, FloatArray, IntArray

MAX_PASSES = 2000
# In sklvq, "sgd" means steepest gradient descent, which is not implemented.
SOLVER_NAMES = [name for name in SOLVERS if name not in ("sgd", "direct")]
ACTIVATIONS = {
    "identity": "identity",
    "sigmoid": "sigmoid",
    "soft+": "soft_plus",
    "soft-plus": "soft_plus",
    "swish": "swish",
}
# sklvq has these parameters too. Only their defaults are implemented.
FIXED_PARAMETERS = {
    "distance_params": None,
    "discriminant_type": "relative-distance",
    "discriminant_params": None,
    "relevance_regularization": 0,
    "force_all_finite": True,
}


def build_solver(
    solver_type: Any, solver_params: Any, row_count: int, activation_type: str
) -> Solver:
    if not isinstance(solver_type, Solver):
        check_choice("solver_type", solver_type, SOLVER_NAMES)
    solver = resolve_solver("solver_type", solver_type)
    if isinstance(solver, Direct):
        raise ValueError('solver_type cannot be Direct. Use "wgd", "lbfgs" or "averaged-sgd".')
    params = _validate_options("solver_params", solver_params, list(solver.get_params(deep=False)))
    if isinstance(solver_type, str):
        # About the sampling error of the mean cost, since smaller gains fit the noise.
        cost_range = 2 if activation_type == "identity" else 1
        tol = cost_range * float(np.clip(0.15 / np.sqrt(row_count), 1e-3, 1e-2))
        # As in sklvq, all of `max_runs` are made.
        params = {
            solver.pass_limit_name: MAX_PASSES,
            "tol": None if "max_runs" in params else tol,
        } | params
    solver.set_params(**params).validate_parameters()
    return solver


def build_margin(
    activation_type: Any, activation_params: Any, sigmoid_beta: float, is_squared: bool
) -> MarginSpec:
    check_choice("activation_type", activation_type, ACTIVATIONS)
    options = _validate_options("activation_params", activation_params, ["beta"])
    if options and activation_type == "identity":
        raise ValueError('activation_params has a beta, but activation_type="identity" takes none.')
    beta = options.get("beta", sigmoid_beta if activation_type == "sigmoid" else 1.0)
    check_number("beta", beta, strict=True)
    return MarginSpec(ACTIVATIONS[activation_type], float(beta), is_squared)


def _validate_options(name: str, options: Any, keys: list[str]) -> dict[str, Any]:
    if options is not None and not (isinstance(options, Mapping) and set(options) <= set(keys)):
        raise ValueError(f"{name} must be None or a dict with keys among {keys}; got {options!r}.")
    return dict(options or {})


def build_prototype_labels(counts: Any, class_count: int) -> IntArray:
    if np.shape(counts) not in [(), (class_count,)]:
        raise ValueError(
            f"prototype_n_per_class must be one count, or one for each of the {class_count} "
            f"classes; got {counts!r}."
        )
    for count in np.ravel(counts).tolist():
        check_count("prototype_n_per_class", count)
    if (total := sum(np.broadcast_to(counts, class_count).tolist())) > MAX_PROTOTYPES:
        raise ValueError(
            f"prototype_n_per_class asks for {total:,} prototypes; the limit is {MAX_PROTOTYPES:,}."
        )
    return np.repeat(np.arange(class_count), counts)


def validate_init(name: str, init: ArrayLike, choices: list[str], *shapes: Any) -> str | FloatArray:
    """Return one of the `choices`, or a finite array with one of the `shapes`."""
    if np.ndim(init) == 0:
        check_choice(name, init, choices)
        return init
    array = np.array(init, float)
    if array.shape not in shapes:
        raise ValueError(f"{name} must have shape {shapes[0]}, but it has {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    return array
