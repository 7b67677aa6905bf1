"""Run many fits in lockstep, so that one read of the data serves a round of each.

A fit is ordinary code that calls `engine.reduce`. Each has a thread, which acts as a coroutine:
one runs at a time, until it requests a reduction. When all are waiting, one read serves them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NamedTuple

from distlearn.data.sampling import RowSubset
from distlearn.data.subsets import SubsetUnion
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Job, Reduction, Scan

type JobRunner = Callable[[list[Job], RowSubset], list[Any]]


class _Request(NamedTuple):
    jobs: list[Job]  # one per part of the fit's row subset
    batch: RowSubset


class _Channel:
    """Queues between the thread of one fit and the coordinator. None closes either queue."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[_Request | None] = SimpleQueue()
        self.responses: SimpleQueue[list[Any] | None] = SimpleQueue()

    def request_results(self, request: _Request) -> list[Any]:
        self.requests.put(request)
        if (results := self.responses.get()) is None:
            raise CancelledError
        return results

    def run_fit(self, fit: Callable[[Engine], None], engine: Engine) -> None:
        try:
            fit(_LockstepEngine(engine, self))
        finally:
            self.requests.put(None)


class _LockstepEngine(Engine):
    """A view of `engine` whose reductions wait for those of the other fits."""

    def __init__(self, engine: Engine, channel: _Channel) -> None:
        vars(self).update(vars(engine.select_rows(engine.subset)))
        self._engine, self._channel = engine, channel

    def _run_reduction(
        self, reduction: Reduction, arguments: tuple[Any, ...], batch: RowSubset, whole_blocks: bool
    ) -> Any:
        parts = self.subset.parts if isinstance(self.subset, SubsetUnion) else (self.subset,)
        jobs = [Job(part, reduction, arguments) for part in parts]
        results = self._channel.request_results(_Request(jobs, batch))
        return None if results[0] is None else functools.reduce(reduction.combine_results, results)

    def scan(self, scan: Scan, state: Any, *arguments: Any, order: Iterable[int]) -> Any:
        """Scans have their own block orders, so they share no reads."""
        order = list(order)
        self._engine._count_passes(len(order) / self.rows.block_count)
        return super().scan(scan, state, *arguments, order=order)


def run_in_lockstep(
    engine: Engine, fits: Sequence[Callable[[Engine], None]], run_jobs: JobRunner
) -> None:
    """Call each of `fits` with its own view of `engine`. An error in one ends them all.

    `run_jobs(jobs, batch)` must return what `engine.reduce_jobs` would.
    """
    futures: dict[_Channel, Future[None]] = {}
    pending: dict[_Channel, _Request] = {}

    def wait_for_request(channel: _Channel) -> None:
        if request := channel.requests.get():
            pending[channel] = request
        else:
            futures[channel].result()

    channels = [_Channel() for _ in fits]
    with ThreadPoolExecutor(len(fits), "distlearn-fit") as pool:
        try:
            for channel, fit in zip(channels, fits, strict=True):
                futures[channel] = pool.submit(channel.run_fit, fit, engine)
                wait_for_request(channel)
            while pending:
                for channel, results in _serve_requests(pending, run_jobs).items():
                    del pending[channel]
                    channel.responses.put(results)
                    wait_for_request(channel)
        finally:
            for channel in channels:
                channel.responses.put(None)


def _serve_requests(
    pending: dict[_Channel, _Request], run_jobs: JobRunner
) -> dict[_Channel, list[Any]]:
    """Serve the requests for the smallest batch, so that fits in different rounds realign."""
    batch = min((request.batch for request in pending.values()), key=lambda each: each.fraction)
    served = {channel: request for channel, request in pending.items() if request.batch == batch}
    results = iter(run_jobs([job for request in served.values() for job in request.jobs], batch))
    return {channel: [next(results) for _ in request.jobs] for channel, request in served.items()}
