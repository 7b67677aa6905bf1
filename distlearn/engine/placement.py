"""Assignment of tasks to workers. It affects the speed of a round, never its result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def assign_keys_to_workers(
    keys: Sequence[Any], holders: Mapping[Any, Sequence[str]], thread_counts: Mapping[str, int]
) -> dict[Any, str]:
    """Return a worker per key, in proportion to `thread_counts`, moving few keys from `holders`."""
    if not thread_counts:
        return {}
    bounds = np.cumsum([0, *thread_counts.values()]) * len(keys) // sum(thread_counts.values())
    capacities = dict(zip(thread_counts, np.diff(bounds).tolist(), strict=True))
    workers = {}
    for key in keys:
        if holder := next(filter(capacities.get, holders.get(key, ())), None):
            workers[key] = holder
            capacities[holder] -= 1
    free_slots = (worker for worker, count in capacities.items() for _ in range(count))
    return workers | dict(zip([key for key in keys if key not in workers], free_slots, strict=True))


def select_preferred_workers(
    graph: Mapping[Any, Any],
    group_workers: Mapping[Any, str],
    independent_keys: Sequence[Any],
    thread_counts: Mapping[str, int],
) -> dict[Any, str]:
    """Return the preferred worker of each task that has one."""
    readers = {
        key: group_workers[group]
        for key, task in graph.items()
        for group in getattr(task, "dependencies", ())
        if group in group_workers
    }
    # Later steps of a scan have none, because their state may be larger than their block.
    workers = {
        key: readers[key] for key in readers if readers.keys().isdisjoint(graph[key].dependencies)
    }
    # Dask runs up to two tasks per thread beside a broadcast value, and queues any larger number.
    if len(independent_keys) <= 2 * sum(thread_counts.values()):
        workers |= assign_keys_to_workers(independent_keys, {}, thread_counts)
    return workers
