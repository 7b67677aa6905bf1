"""Descriptions of the work that an engine runs over blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from distlearn.data.sampling import RowSelector

# The number of tasks whose results go to one other task, or to the driver.
FAN_IN, LARGE_RESULT_FAN_IN = 16, 4


def add_results(*results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the elementwise sum of tuples of numbers or arrays, added from left to right."""
    return tuple(sum(terms[1:], terms[0]) for terms in zip(*results, strict=True))


class Reduction(NamedTuple):
    """`map_block(block, *arguments)` on each block, and `combine_results` over the results.

    `key` names the computation in checkpoints. It ends in a version, as in "loss_gradient/1",
    which must be raised whenever equal arguments give another result.
    """

    key: str
    map_block: Callable[..., Any]
    combine_results: Callable[..., Any] = add_results
    fan_in: int = FAN_IN


class Scan(NamedTuple):
    """`state = update_state(block, state, *arguments)` on each block. `key` is as in Reduction."""

    key: str
    update_state: Callable[..., Any]


@dataclass(eq=False)
class Broadcast:
    """A handle to a constant argument, which a cluster stores under `key` while rounds use it."""

    value: Any
    key: str = ""


class Job(NamedTuple):
    """A reduction over a subset of the rows, which shares its read with other jobs."""

    subset: RowSelector
    reduction: Reduction
    arguments: tuple[Any, ...]
