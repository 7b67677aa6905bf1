"""How time and memory change with the worker, row and feature counts."""

from collections.abc import Iterator

import numpy as np

import distlearn as dl
from benchmarks.cases.decoding import measure_read_seconds
from benchmarks.estimators import make_distlearn_method
from benchmarks.operators import make_gradient_function
from benchmarks.problem import Problem
from benchmarks.results import Comparison, Row
from benchmarks.runner import Runner
from benchmarks.timing import measure_cpu_seconds

LONG_FIT_PASS_COUNT = 15

# Below a worker's own memory use, so that no rows are cached between passes.
STREAMING = make_distlearn_method()._replace(memory_limit="200MB")


def measure_overhead(runner: Runner) -> Iterator[Row]:
    problem = runner.make_problem(2_000_000)
    solver = dl.LBFGS(LONG_FIT_PASS_COUNT, tol=1e-15)
    methods = (make_distlearn_method(worker_count, solver=solver) for worker_count in (1, 2))
    serial, parallel = (runner.time_method(method, problem)[0] for method in methods)
    job = f"A fit of {parallel.pass_count:g} passes, {problem}"

    kernel_seconds = parallel.pass_count * measure_kernel_seconds(problem)
    utilization = (measure_read_seconds(problem.dataset) + kernel_seconds) / (2 * parallel.seconds)
    measured = f"{utilization:.0%} of two cores for {parallel.seconds:.1f} s"
    yield Row.from_figure(f"{job}: kernels and decoding", measured)

    ratio = serial.seconds / parallel.seconds
    yield Row.from_figure(f"{job}: two workers against one", f"{ratio:.2f}×")


def measure_kernel_seconds(problem: Problem) -> float:
    """Return the CPU time of the kernel alone, for one pass."""
    X, y = problem.dataset.load_arrays()
    y, coef = y.astype(float)[:, None], np.zeros((1, problem.feature_count))
    return measure_cpu_seconds(make_gradient_function(problem.transformer, X, y, coef), run_count=3)


def measure_row_scaling(runner: Runner) -> Iterator[Row]:
    problems = runner.make_problem(2_000_000), runner.make_problem(20_000_000)
    small, large = (runner.time_method(STREAMING, problem)[0] for problem in problems)
    job = f"Streaming, from {problems[0].dataset.row_count:,} rows to {problems[1]}"

    ratio = large.seconds / small.seconds
    measured = f"{ratio:.1f}× ({small.seconds:.1f} s to {large.seconds:.1f} s)"
    yield Row.from_figure(f"{job}: time", measured)

    ratio = large.peak_bytes / small.peak_bytes
    measured = f"{ratio:.2f}× ({small.peak_bytes / 1e9:.2f} GB to {large.peak_bytes / 1e9:.2f} GB)"
    yield Row.from_figure(f"{job}: peak memory", measured)


def time_very_wide_regression(runner: Runner) -> Iterator[Comparison]:
    """No baseline runs: one Gram matrix would take 8.6 GB, and the feature matrix 26 GB."""
    problem = runner.make_problem(200_000, feature_count=32_768)
    timing, _ = runner.time_fit(make_distlearn_method(), problem)
    yield Comparison("Regression", str(problem), timing)
