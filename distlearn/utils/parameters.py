"""Checks of users' parameters, with messages that name the parameter and its valid values."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not (np.isscalar(value) or value is None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_flag(name: str, value: Any) -> None:
    check_choice(name, value, (True, False))


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def check_number(
    name: str,
    value: Any,
    low: float = 0.0,
    high: float = math.inf,
    *,
    strict: bool = False,
    alternatives: Collection[str | None] = (),
) -> None:
    """Require a finite number in [low, high] (open if `strict`), or one of `alternatives`."""
    if isinstance(value, Real) and math.isfinite(value):
        if low < float(value) < high or (not strict and value in (low, high)):
            return
    elif isinstance(value, str | None) and value in alternatives:
        return
    span = f"{'(' if strict else '['}{low:g}, {high:g}{')' if strict or high == math.inf else ']'}"
    accepted = " or ".join([f"a number in {span}", *map(repr, alternatives)])
    raise ValueError(f"{name} must be {accepted}; got {value!r}.")


def check_dtype(dtype: Any) -> None:
    try:
        name = None if dtype is None else np.dtype(dtype).name
    except TypeError:
        name = dtype
    if not isinstance(name, str) or name not in ("float32", "float64"):
        raise ValueError(f"dtype must be one of 'float32', 'float64'; got {dtype!r}.")


def store_parameters(estimator: Any, arguments: dict[str, Any]) -> None:
    """Keep the `locals()` of a constructor as attributes, as scikit-learn asks."""
    vars(estimator).update({name: value for name, value in arguments.items() if name != "self"})
