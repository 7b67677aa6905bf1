"""Runs a method in its own process, where its time and memory are measured and it can be killed."""

import contextlib
import importlib
import logging
import multiprocessing
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import dask
import psutil
from distributed import Client

from benchmarks.problem import Problem

type Callback = Callable[[Any], None]

# Processes are forked from a server that has done the slow imports.
CONTEXT = multiprocessing.get_context("forkserver")

# Workers neither spill nor pause, so that the peak memory is what the method needs.
NO_SPILLING = {
    f"distributed.worker.memory.{key}": False for key in ("target", "spill", "pause", "terminate")
}
# By default a worker releases freed memory at once, and NumPy takes a page fault for every 4 kB.
NO_TRIMMING = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
MEMORY_POLL_INTERVAL_SECONDS = 0.025


class Method(NamedTuple):
    """`run(problem, callback)` passes each iterate to `callback`, whose time is not counted."""

    name: str
    run: Callable[[Problem, Callback], None]
    worker_count: int = 2  # 0 means no cluster, and all cores in one process
    memory_limit: str = "auto"
    trims_memory: bool = True  # Dask's default, which distlearn keeps and the baselines disable


class Iterate(NamedTuple):
    seconds: float
    value: Any
    peak_bytes: int


class MethodProcess:
    """A process in which `method` is warmed up and ready to run."""

    def __init__(self, method: Method, problem: Problem, worker_preload: str) -> None:
        problem.dataset.prepare_storage()
        problem.make_warm_up_problem().dataset.prepare_storage()
        self.pipe, child_pipe = CONTEXT.Pipe()
        arguments = child_pipe, method, problem, worker_preload
        self.process = CONTEXT.Process(target=_serve_runs, args=arguments)
        self.process.start()
        child_pipe.close()
        self.driver = psutil.Process(self.process.pid)
        self.is_idle = self.pipe.recv()
        self.peak_bytes = _sum_resident_bytes(self._list_processes())

    def stream_iterates(self, timeout: float) -> Iterator[Iterate]:
        """Yield the iterates of one run. `is_idle` stays false if the run times out."""
        seconds = 0.0
        with self._monitor_memory():
            self.is_idle = False
            self.pipe.send(True)
            while self.pipe.poll(max(timeout - seconds, 0)):
                if (message := self.pipe.recv()) is None:
                    self.is_idle = True
                    return
                seconds, value = message
                try:
                    yield Iterate(seconds, value, self.peak_bytes)
                except GeneratorExit:
                    self.pipe.send(False)
                    self.is_idle = self.pipe.recv() is None
                    raise
                self.pipe.send(True)

    @contextlib.contextmanager
    def _monitor_memory(self) -> Iterator[None]:
        """Keep `peak_bytes` at the peak resident memory of the driver and workers together."""
        stop_event = threading.Event()

        def poll_memory() -> None:
            while not stop_event.is_set():
                processes = self._list_processes()  # slow, so reused for many samples
                for _ in range(20):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self.peak_bytes = max(self.peak_bytes, _sum_resident_bytes(processes))
                    stop_event.wait(MEMORY_POLL_INTERVAL_SECONDS)

        thread = threading.Thread(target=poll_memory)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def _list_processes(self) -> list[psutil.Process]:
        return [self.driver, *self.driver.children(recursive=True)]

    def close(self) -> None:
        if self.is_idle:
            self.pipe.send(False)
        elif self.process.is_alive():
            for process in self._list_processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.join()


def _sum_resident_bytes(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


class _StopRun(Exception):
    """Ends a run from inside the method's callback."""


def _serve_runs(pipe: Connection, method: Method, problem: Problem, worker_preload: str) -> None:
    def import_preload() -> None:
        importlib.import_module(worker_preload)

    warnings.simplefilter("ignore")  # mostly from baselines that are stopped early on purpose
    config = NO_SPILLING | ({} if method.trims_memory else NO_TRIMMING)
    with dask.config.set(config), _start_cluster(method) as client:
        if client:
            client.run(import_preload)
        with contextlib.suppress(_StopRun):
            method.run(problem.make_warm_up_problem(), _stop_run)
        problem.dataset.prepare_storage()
        pipe.send(True)
        while pipe.recv():
            with contextlib.suppress(_StopRun):
                method.run(problem, _make_timed_callback(pipe))
            pipe.send(None)


def _start_cluster(method: Method) -> contextlib.AbstractContextManager:
    if not method.worker_count:
        return contextlib.nullcontext()
    return Client(
        n_workers=method.worker_count,
        threads_per_worker=1,
        memory_limit=method.memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )


def _stop_run(_: Any) -> None:
    raise _StopRun


def _make_timed_callback(pipe: Connection) -> Callback:
    start_time = time.perf_counter()

    def send_iterate(value: Any) -> None:
        nonlocal start_time
        seconds = time.perf_counter() - start_time
        pipe.send((seconds, value))
        if not pipe.recv():
            raise _StopRun
        start_time = time.perf_counter() - seconds

    return send_iterate
