"""Executors of task graphs, and the choice between them."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

lazy import dask
lazy from dask.base import get_scheduler
lazy from dask.system import CPU_COUNT
lazy from distributed import Client
lazy from distributed.system import MEMORY_LIMIT  # which respects a container's limit

from distlearn.utils.threads import run_local_graph
lazy from distlearn.engine.cluster import ClusterRunner

type Graph = dict[Any, Any]
type Runner = LocalRunner | ClusterRunner


@dataclass
class LocalRunner:
    """Runs graphs with one of Dask's local `get` functions, or by default on a thread pool."""

    scheduler: Callable[..., Any] | None = None
    annotations: Any = None  # as in Dask, only a cluster applies them

    def run_graph(self, graph: Graph, keys: list[Any], independent_keys: Sequence[Any] = ()) -> Any:
        """Return the results at `keys`. Tasks at `independent_keys` read no persisted group."""
        return run_local_graph(graph, keys, self.scheduler)

    def persist_groups(self, graph: Graph, keys: list[Any]) -> list[Any]:
        """Keep the block groups at `keys` in memory, and return task arguments for them."""
        groups = self.run_graph(graph, keys)
        if self.scheduler is not dask.get:  # a process pool would copy the groups in every round
            self.scheduler = None
        return groups

    def persist_temporarily(self) -> AbstractContextManager[None]:
        """Return a context at whose end the groups that were persisted in it are released."""
        return nullcontext()

    def broadcast_value(self, value: Any) -> Any:
        return value

    def resolve_arguments(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def count_task_slots(self) -> int:
        """Return the number of tasks that keeps all threads busy."""
        return 8 * CPU_COUNT  # local tasks are cheap, and short ones balance unequal cores

    def get_spare_memory(self) -> float:
        """Return the number of bytes that may be persisted."""
        return MEMORY_LIMIT / 4

    def get_memory_limit(self) -> float:
        """Return the number of bytes that one task may use."""
        return MEMORY_LIMIT

    def close(self) -> None:
        """Local data is freed by the garbage collector."""


def select_runner(is_lazy: bool) -> Runner:
    """Return a runner for the scheduler that `Array.compute` would use, if the data `is_lazy`."""
    # Dask would import distributed, which is slow, to look for a client that cannot exist.
    if not (
        is_lazy and ("distributed.client" in sys.modules or dask.config.get("scheduler", None))
    ):
        return LocalRunner()
    try:
        scheduler = get_scheduler()
    except RuntimeError as error:
        raise RuntimeError(
            "distlearn needs a blocking Client or a local scheduler. With "
            f"Client(asynchronous=True), call it through asyncio.to_thread. Dask reports: {error}"
        ) from None
    client = getattr(scheduler, "__self__", None)
    if client is not None and isinstance(client, Client):
        return ClusterRunner(client)
    return LocalRunner(scheduler)
