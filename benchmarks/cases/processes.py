"""The wall time of whole processes, from start to exit."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.methods import Callback, Method
from benchmarks.problem import Problem
from benchmarks.results import Comparison, Row
from benchmarks.runner import Runner

EXECUTABLE = Path(sysconfig.get_path("scripts"), "distlearn")
STORE = "STORE"  # a placeholder for the store's path, which differs in the warm-up

FIT_SCRIPT = """
import distlearn as dl
from sklearn.datasets import make_friedman1

dl.RandomFeatureRegressor(random_state=0).fit(*make_friedman1(1000, random_state=0))
"""


def time_start_up(runner: Runner) -> Iterator[Row]:
    commands = {
        "`import distlearn`": [sys.executable, "-c", "import distlearn"],
        "`distlearn --help`": [EXECUTABLE, "--help"],
    }
    for job, arguments in commands.items():
        seconds = min(_time_process(*arguments) for _ in range(3))
        yield Row.from_figure(job, f"{seconds:.2f} s")

    with tempfile.TemporaryDirectory(dir=runner.directory) as cache_directory:
        cold_seconds, cold_kernel_count = _time_fit_script(cache_directory)
        warm_seconds, warm_kernel_count = _time_fit_script(cache_directory)
    seconds = cold_seconds - warm_seconds
    measured = f"{seconds:.1f} s of {cold_seconds:.1f} s"
    yield Row.from_figure("The first fit: compiling", measured)
    compiled_count = warm_kernel_count - cold_kernel_count
    measured = f"{compiled_count} kernels, in a run of {warm_seconds:.1f} s"
    yield Row.from_figure("A second process: compiling", measured)


def _time_fit_script(cache_directory: str) -> tuple[float, int]:
    """Return the seconds, and the number of compiled kernels in the cache afterwards."""
    seconds = _time_process(sys.executable, "-c", FIT_SCRIPT, NUMBA_CACHE_DIR=cache_directory)
    return seconds, len(list(Path(cache_directory).rglob("*.nbc")))


def time_commands(runner: Runner) -> Iterator[Comparison]:
    """The times include the imports. `predict` and `score` use the model with fixed features."""
    problem = runner.make_problem(2_000_000)
    fixed_map = ["transformer=RandomFourier", f"transformer__n_components={problem.feature_count}"]
    with tempfile.TemporaryDirectory(dir=runner.directory) as directory:
        model, output = Path(directory, "model.distlearn"), Path(directory, "predictions.zarr")
        fit = ["fit", STORE, "--x", "X", "--y", "y", "--output", model, "--overwrite"]
        predict = ["predict", model, STORE, "--output", output, "--overwrite"]
        for job, shape, arguments in [
            ("`distlearn fit`, all defaults", problem.dataset, fit),
            ("`distlearn fit`, fixed features", problem, [*fit, "--set", *fixed_map]),
            ("`distlearn predict`", problem, predict),
            ("`distlearn score`", problem, ["score", model, STORE, "--y", "y"]),
        ]:
            method = Method("distlearn", partial(_run_command, arguments), worker_count=0)
            yield Comparison(job, str(shape), runner.time_method(method, problem)[0])


def _run_command(arguments: list[str | Path], problem: Problem, callback: Callback) -> None:
    _time_process(EXECUTABLE, *(problem.dataset.path if a == STORE else a for a in arguments))
    callback(None)


def _time_process(*arguments: str | Path, **environment: str) -> float:
    start_time = time.perf_counter()
    subprocess.run(arguments, env=os.environ | environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start_time
