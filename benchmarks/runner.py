"""Times all methods by the same protocol."""

import bisect
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from benchmarks.data import Dataset
from benchmarks.estimators import make_distlearn_method
from benchmarks.evaluators import GAP_TOLERANCE, Evaluator, ObjectiveEvaluator
from benchmarks.methods import Iterate, Method, MethodProcess
from benchmarks.problem import Problem
from benchmarks.results import Comparison, Timing

# A method with a single iterate is repeated until it reaches either limit; the fastest run counts.
MAX_RUN_COUNT, REPEAT_SECONDS = 5, 3.0

# Iterates are evaluated whenever the elapsed time has grown by this factor, then by bisection.
EVALUATION_TIME_FACTOR = 1.4

NO_TIMEOUT = 86400.0


@dataclass(frozen=True)
class Runner:
    """The command's options, and the measurements that depend on them."""

    directory: Path
    worker_preload: str  # the module that Dask workers import before the warm-up
    quick: bool
    baseline_set: Literal["none", "default", "all"]
    timeout: float | None  # overrides each case's timeout
    data_directory: Path | None
    tables_directory: Path | None
    sklvq_python: str | None
    only: Sequence[str]  # names of tables or data sets; empty for each case's own
    seed_count: int
    worker_gigabytes: float

    def scale_row_count(self, row_count: int) -> int:
        return max(row_count // 50, min(row_count, 5000)) if self.quick else row_count

    def make_problem(
        self, row_count: int, column_count: int = 32, feature_count: int = 1024, **options: Any
    ) -> Problem:
        """`options` are fields of `Dataset`."""
        dataset = Dataset(self.directory, self.scale_row_count(row_count), column_count, **options)
        return Problem(dataset, feature_count // 16 if self.quick else feature_count)

    def time_method(self, method: Method, problem: Problem) -> tuple[Timing, Any]:
        """Return the timing and the result of a method with a single iterate."""
        with closing(MethodProcess(method, problem, self.worker_preload)) as process:
            (iterate,) = process.stream_iterates(NO_TIMEOUT)
            seconds = _measure_best_time(process, iterate.seconds)
        pass_count = getattr(iterate.value, "n_passes_", None)
        timing = Timing(method.name, seconds, iterate.peak_bytes, pass_count=pass_count)
        _log_timing(timing)
        return timing, iterate.value

    def time_fit(self, method: Method, problem: Problem) -> tuple[Timing, ObjectiveEvaluator]:
        """Return the timing of a distlearn fit, and an evaluator for its features and penalty."""
        timing, model = self.time_method(method, problem)
        evaluator = ObjectiveEvaluator(problem, model)
        gap = evaluator.compute_gap(model)
        return replace(timing, gap=gap, converged=gap <= GAP_TOLERANCE), evaluator

    def time_baselines(
        self, baselines: Sequence[Method], problem: Problem, evaluator: Evaluator, timeout: float
    ) -> list[Timing]:
        """Unless `baseline_set` is "all", the fastest time so far lowers the timeout."""
        if self.baseline_set == "none":
            return []
        timeout = self.timeout or (min(timeout, 5) if self.quick else timeout)
        timings = []
        for baseline in baselines:
            timings.append(timing := self._time_baseline(baseline, problem, evaluator, timeout))
            _log_timing(timing)
            if timing.converged and self.baseline_set != "all":
                timeout = min(timeout, max(timing.seconds, REPEAT_SECONDS))
        return timings

    def compare_methods(
        self,
        job: str,
        problem: Problem,
        baselines: Sequence[Method],
        slow_baselines: Sequence[Method] = (),
        *,
        timeout: float,
        worker_count: int = 2,
        subsampling: Method | None = None,
    ) -> Iterator[Comparison]:
        """Compare distlearn with `baselines`, and separately with the `subsampling` baseline.

        `slow_baselines` run only if `baseline_set` is "all".
        """
        timing, evaluator = self.time_fit(make_distlearn_method(worker_count), problem)
        groups = {job: [*baselines, *slow_baselines] if self.baseline_set == "all" else baselines}
        if subsampling and self.baseline_set != "none":
            groups[f"{job}, if the baseline subsamples"] = [subsampling]
        for name, methods in groups.items():
            baseline_timings = self.time_baselines(methods, problem, evaluator, timeout)
            yield Comparison(name, str(problem), timing, baseline_timings)

    def _time_baseline(
        self, baseline: Method, problem: Problem, evaluator: Evaluator, timeout: float
    ) -> Timing:
        """Return the time to the baseline's first iterate within the tolerance."""
        iterates: list[Iterate] = []
        get_gap = functools.cache(lambda index: evaluator.compute_gap(iterates[index].value))

        def is_converged(index: int) -> bool:
            return get_gap(index) <= GAP_TOLERANCE

        with closing(MethodProcess(baseline, problem, self.worker_preload)) as process:
            with closing(process.stream_iterates(timeout)) as stream:
                unconverged_count = _collect_iterates(stream, iterates, is_converged)
            last = len(iterates) - 1
            if not iterates or not is_converged(last):
                gap = get_gap(last) if iterates else None
                return Timing(baseline.name, timeout, process.peak_bytes, converged=False, gap=gap)
            first = bisect.bisect_left(range(last), True, unconverged_count, key=is_converged)
            seconds, _, peak_bytes = iterates[first]
            if first == 0 and process.is_idle:
                seconds = _measure_best_time(process, seconds)
        return Timing(baseline.name, seconds, peak_bytes, gap=get_gap(first))


def _collect_iterates(
    stream: Iterable[Iterate], iterates: list[Iterate], is_converged: Callable[[int], bool]
) -> int:
    """Append to `iterates` until one has converged. Return how many are known not to have."""
    unconverged_count, evaluation_time = 0, 0.0
    for iterate in stream:
        iterates.append(iterate)
        if iterate.seconds >= EVALUATION_TIME_FACTOR * evaluation_time:
            if is_converged(len(iterates) - 1):
                break
            unconverged_count, evaluation_time = len(iterates), iterate.seconds
    return unconverged_count


def _measure_best_time(process: MethodProcess, first_seconds: float) -> float:
    times = [first_seconds]
    while len(times) < MAX_RUN_COUNT and sum(times) < REPEAT_SECONDS:
        with closing(process.stream_iterates(NO_TIMEOUT)) as stream:
            times.append(next(stream).seconds)
    return min(times)


def _log_timing(timing: Timing) -> None:
    suffix = "" if timing.converged else ", not converged"
    print(f"  {timing.method}: {timing.seconds:.3g} s{suffix}", file=sys.stderr)
