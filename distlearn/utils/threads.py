"""Local threads, without oversubscription.

Work is split by array shapes alone. BLAS is limited to one thread meanwhile, which
also keeps its results independent of the number of cores.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any

import scipy.linalg  # noqa: F401  # loads SciPy's own BLAS before the libraries are listed
from joblib import cpu_count
from threadpoolctl import ThreadpoolController
lazy import dask
lazy from dask import threaded
lazy from dask.task_spec import Task
lazy from distributed import get_worker

# Dask's thread pool, like `map_in_threads`, propagates the context to its tasks.
_is_in_local_task = ContextVar("in_local_task", default=False)


def is_on_worker() -> bool:
    """Whether this thread is running a task for a Dask worker."""
    if "distributed.worker" not in sys.modules:  # slow to import, and a worker has done so
        return False
    try:
        get_worker()
    except ValueError:
        return False
    return True


class _BlasLimit:
    """The limit is process-wide, so the first thread to enter sets it and the last resets it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder_count = 0
        self.limit: Any = None
        self.thread_budget = 1

    @functools.cached_property
    def core_count(self) -> int:
        return cpu_count()  # respects a container's quota, without importing Dask

    @functools.cached_property
    def pools(self) -> ThreadpoolController:
        return ThreadpoolController()

    @functools.cached_property
    def blas(self) -> ThreadpoolController:
        return self.pools.select(user_api="blas")

    def _release_ownership(self) -> None:
        """threadpoolctl ignores other threads until the one that set a limit leaves a `with`."""
        with self.blas.limit(limits=None):
            pass

    @contextmanager
    def __call__(self) -> Iterator[int]:
        """Limit BLAS to one thread, and yield its previous count as the caller's thread budget.

        Dask's nanny, joblib and `threadpool_limits` all express their budgets that way. Inside
        a task the budget is one, since other tasks have the other cores.
        """
        with self.lock:
            if not self.holder_count:
                counts = [library["num_threads"] for library in self.blas.info()]
                self.thread_budget = min(max(counts, default=self.core_count), self.core_count)
                self.limit = self.blas.limit(limits=1)
                self._release_ownership()
            self.holder_count += 1
        try:
            if _is_in_local_task.get() or is_on_worker():
                with self.pools.limit(limits=1):  # OpenMP, and some BLAS, count per thread
                    yield 1
            else:
                yield self.thread_budget
        finally:
            with self.lock:
                self.holder_count -= 1
                if not self.holder_count:
                    self.limit.restore_original_limits()
                    self._release_ownership()


limit_blas_threads = _BlasLimit()


def run_local_graph(graph: dict[Any, Any], keys: list[Any], scheduler: Any = None) -> list[Any]:
    """Return the results at `keys`. `scheduler` is a Dask `get` function, or None for threads."""
    uses_threads = scheduler in (None, threaded.get)
    if uses_threads and all(isinstance(t, Task) and not t.dependencies for t in graph.values()):
        return map_in_threads(lambda key: graph[key](), keys)  # Dask's scheduler is slow to start
    with _reserve_threads() as (thread_count, context):
        if uses_threads:
            get = dask.get if thread_count == 1 else threaded.get
            scheduler = functools.partial(get, num_workers=thread_count)
        return list(context.run(scheduler, graph, keys))


def map_in_threads[T](function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Return `function` of each item, computed on local threads."""
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    with _reserve_threads() as (thread_count, context):
        if thread_count == 1:
            return [context.run(function, item) for item in items]
        pool = _get_thread_pool(os.getpid(), thread_count)
        return list(pool.map(lambda item: context.copy().run(function, item), items))


@functools.cache
def _get_thread_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return this process's pool, since a fork inherits no threads."""
    return ThreadPoolExecutor(thread_count, "distlearn")


@contextmanager
def _reserve_threads() -> Iterator[tuple[int, Context]]:
    """Yield the thread count, and a context in which tasks start no further threads."""
    context = copy_context()
    context.run(_is_in_local_task.set, True)
    with limit_blas_threads() as budget:
        is_configurable = budget > 1 and "dask" in sys.modules  # predicting does not import Dask
        yield dask.config.get("num_workers", budget) if is_configurable else budget, context
