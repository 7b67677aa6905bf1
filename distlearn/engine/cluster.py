"""Runs rounds on a Dask cluster.

Everything is a task, so the scheduler can recompute the data of a lost worker. Block groups load on
any free worker, which is uneven. Each then gets a preferred worker, where its readers run.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import dask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.optimization import cull
from dask.task_spec import Task, TaskRef
from distributed import Client, KilledWorker, worker_client
from distributed.system import MEMORY_LIMIT

from distlearn.engine.placement import assign_keys_to_workers, select_preferred_workers
from distlearn.engine.reduction import Broadcast
from distlearn.utils.reporting import build_task_name, logger
from distlearn.utils.threads import is_on_worker

# How often a long round checks that its preferred workers still exist.
POLL_INTERVAL_SECONDS = 1

SLOT_COUNT_WITHOUT_WORKERS = 64

# A broadcast value is released after this many rounds without use, and sent again if needed.
MAX_IDLE_ROUNDS = 4

# Dask's configuration is global, and several fits may submit concurrently.
_SUBMIT_LOCK = threading.Lock()


class _PreferredWorkerLostError(Exception):
    """Dask never reschedules a task that prefers a lost worker, if no other was running then."""


class ClusterRunner:
    """The methods are those of `LocalRunner`. `annotations` maps names to values by input key."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.annotations: dict[str, dict[Any, Any]] = {}
        self.persisted_graph: dict[Any, Any] = {}
        self.group_keys: list[Any] = []
        self.pending_keys: list[Any] = []  # persisted, and to be submitted with the next round
        self.futures: dict[Any, Any] = {}  # of the other persisted keys
        self.stale_futures: list[Any] = []  # to be released once the next round is submitted
        self.thread_counts: dict[str, int] | None = None
        self.group_workers: dict[Any, str] = {}
        self.handles: WeakValueDictionary[int, Broadcast] = WeakValueDictionary()  # by id(value)
        self.last_rounds: dict[Broadcast, int] = {}  # in which each persisted value was used
        self.round_count = 0

    def persist_groups(self, graph: dict[Any, Any], keys: list[Any]) -> list[Any]:
        self.persisted_graph |= graph
        self.group_keys += keys
        self.pending_keys += keys
        return [TaskRef(key) for key in keys]

    @contextmanager
    def persist_temporarily(self) -> Iterator[None]:
        # Meanwhile only the new groups are in use, so they alone are spread over the workers.
        outer_keys, outer_workers = self.group_keys, self.group_workers
        known_keys = set(self.persisted_graph)
        self.group_keys, self.group_workers = [], {}
        try:
            yield
        finally:
            keys = self.persisted_graph.keys() - known_keys - {h.key for h in self.last_rounds}
            for key in keys:
                del self.persisted_graph[key]
            _release_futures(self.futures.pop(key) for key in keys & self.futures.keys())
            self.pending_keys = [key for key in self.pending_keys if key not in keys]
            self.group_keys, self.group_workers = outer_keys, outer_workers

    def broadcast_value(self, value: Any) -> Broadcast:
        return self.handles.setdefault(id(value), Broadcast(value))

    def resolve_arguments(self, arguments: Sequence[Any]) -> list[Any]:
        """Start a round: persist the broadcast values in `arguments`, and release idle ones."""
        self.round_count += 1
        for handle in (argument for argument in arguments if isinstance(argument, Broadcast)):
            if handle not in self.last_rounds:
                handle.key = build_task_name("broadcast")
                self.persisted_graph[handle.key] = Task(handle.key, _return_value, handle.value)
                self.pending_keys.append(handle.key)
            self.last_rounds[handle] = self.round_count
        for handle, last_round in list(self.last_rounds.items()):
            if self.round_count - last_round >= MAX_IDLE_ROUNDS and handle.key in self.futures:
                del self.last_rounds[handle], self.persisted_graph[handle.key]
                self.stale_futures.append(self.futures.pop(handle.key))
        return [TaskRef(each.key) if isinstance(each, Broadcast) else each for each in arguments]

    def run_graph(
        self, graph: dict[Any, Any], keys: list[Any], independent_keys: Sequence[Any] = ()
    ) -> Any:
        # A fit inside a task frees its thread for the tasks that it waits for.
        with self._check_connection(), worker_client() if is_on_worker() else nullcontext():
            try:
                return self._run_round(graph, keys, independent_keys)
            except KilledWorker as error:
                # Dask counts a worker's death against all its tasks, and persisted ones keep that
                # count. Resubmitting resets it; a task that kills workers will do so again.
                logger.warning("Workers died while %s waited or ran. Trying again.", error.task)
                self._release_all_futures()
                return self._run_round(graph, keys, independent_keys)

    def count_task_slots(self) -> int:
        with self._check_connection():
            return sum(self.client.nthreads().values()) or SLOT_COUNT_WITHOUT_WORKERS

    def get_spare_memory(self) -> float:
        # Workers start to spill at 60% of their limit.
        spare_bytes = [limit / 2 - used for limit, used in self._get_thread_memory()]
        return min(spare_bytes, default=0) * len(spare_bytes)

    def get_memory_limit(self) -> float:
        return min((limit for limit, _ in self._get_thread_memory()), default=math.inf)

    def _get_thread_memory(self) -> Iterator[tuple[float, float]]:
        """Yield each thread's fraction of its worker's memory limit and memory use."""
        with self._check_connection():
            workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        worker_counts = Counter(worker["host"] for worker in workers)
        for worker in workers:
            limit = worker["memory_limit"] or MEMORY_LIMIT / worker_counts[worker["host"]]
            count = worker["nthreads"]
            yield from [(limit / count, worker["metrics"]["memory"] / count)] * count

    def close(self) -> None:
        self._release_all_futures()
        self.persisted_graph, self.group_keys, self.pending_keys, self.last_rounds = {}, [], [], {}

    def _run_round(
        self, graph: dict[Any, Any], keys: list[Any], independent_keys: Sequence[Any]
    ) -> Any:
        while True:
            thread_counts = self._assign_groups()
            workers = select_preferred_workers(
                graph, self.group_workers, independent_keys, thread_counts
            )
            futures = self._submit_graph(graph, keys, workers)
            try:
                return self._gather_results(futures, set(workers.values()))
            except BaseException as error:
                _release_futures(futures)  # which cancels the round's other tasks
                if not isinstance(error, _PreferredWorkerLostError):
                    raise

    def _gather_results(self, futures: list[Any], preferred_workers: set[str]) -> list[Any]:
        for future in futures:
            while not future.done() and all(other.status != "error" for other in futures):
                try:
                    future.exception(POLL_INTERVAL_SECONDS)  # `result` would abort a slow download
                except TimeoutError:
                    workers = self.client.nthreads().keys()
                    if not preferred_workers <= workers or (self.thread_counts and not workers):
                        raise _PreferredWorkerLostError from None
        return self.client.gather(futures)

    def _assign_groups(self) -> dict[str, int]:
        """Reassign groups if workers changed or some are unassigned. Return the thread counts."""
        # Each runner has its own order, or fits with few groups would all pick the same workers.
        counts = dict(
            sorted(self.client.nthreads().items(), key=lambda item: hash((item, id(self))))
        )
        if not counts and counts != self.thread_counts:
            logger.warning("The Dask cluster has no workers. Waiting for some.")
        if counts != self.thread_counts or len(self.group_workers) < len(self.group_keys):
            futures = [self.futures[key] for key in self.group_keys if key in self.futures]
            holders = self.client.who_has(futures) if futures else {}
            loaded_keys = [key for key in self.group_keys if holders.get(key)]
            self.group_workers = assign_keys_to_workers(loaded_keys, holders, counts)
        self.thread_counts = counts
        return counts

    def _submit_graph(self, graph: dict[Any, Any], keys: list[Any], workers: dict[Any, str]) -> Any:
        if self.pending_keys:
            graph = cull(self.persisted_graph, self.pending_keys)[0] | graph
        values: dict[str, dict[Any, Any]] = {
            name: {key: by_key[key] for key in graph if key in by_key}
            for name, by_key in self.annotations.items()
        }
        values.setdefault("workers", {}).update(workers)
        values.setdefault("allow_other_workers", {}).update(dict.fromkeys(workers, True))
        annotations = {name: by_key.get for name, by_key in values.items()}
        # Unlike a dict, a high-level graph carries annotations and is not hashed task by task.
        layers = HighLevelGraph({"round": MaterializedLayer(graph, annotations)}, {"round": set()})
        # Dask's advice for a large graph is to scatter, which would not survive a lost worker.
        config = {"distributed.admin.large-graph-warning-threshold": "1TB"}
        with _SUBMIT_LOCK, dask.config.set(config):
            futures = self.client.get(layers, [*self.pending_keys, *keys], sync=False)
        self.futures.update(zip(self.pending_keys, futures, strict=False))
        # Released only now: a client that has just sent a message delays the next by 10 ms.
        _release_futures(self.stale_futures)
        self.stale_futures, self.pending_keys = futures[len(self.pending_keys) :], []
        return self.stale_futures

    def _release_all_futures(self) -> None:
        _release_futures([*self.stale_futures, *self.futures.values()])
        self.pending_keys += self.futures
        self.futures, self.stale_futures, self.thread_counts = {}, [], None

    @contextmanager
    def _check_connection(self) -> Iterator[None]:
        message = (
            "The connection to the Dask scheduler was lost, or the cluster was closed or "
            "restarted. A fit that has a checkpoint resumes when it is called again."
        )
        if self.client.status != "running":
            raise ConnectionError(message)
        try:
            yield
        except Exception as error:
            if getattr(error, "reason", None) == "lost dependencies":
                message = (
                    "The cluster lost data that it cannot compute again. Either it was restarted, "
                    "or X or y was scattered to a worker that died: read them from a store instead."
                )
            if isinstance(error, CancelledError) or self.client.status != "running":
                raise ConnectionError(f"{message} Dask reports: {error}") from error
            raise


def _release_futures(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()


def _return_value(value: Any) -> Any:
    return value
