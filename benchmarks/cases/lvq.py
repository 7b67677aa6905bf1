"""Seconds per run of waypoint gradient descent on one core, against sklvq 0.1.2 on the same rows.

sklvq computes in float64, and distlearn by default in float32.
"""

import sys
from collections.abc import Iterator

from benchmarks.cases.lvq_timing import CLASS_COUNT, COLUMN_COUNT, time_runs
from benchmarks.results import Row, SkipCase, format_seconds
from benchmarks.runner import Runner
from benchmarks.timing import call_in_subprocess

TITLE = f"LVQ: a run on one core, with {COLUMN_COUNT} float64 columns and {CLASS_COUNT} classes"
JOBS = [
    ("GLVQ", 100_000),
    ("GLVQ", 1_000_000),
    ("GMLVQ", 100_000),
    ("GMLVQ", 1_000_000),
    ("LGMLVQ", 100_000),
]
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def time_lvq(runner: Runner) -> Iterator[Row]:
    if not runner.sklvq_python:
        raise SkipCase("it needs --sklvq-python PATH, a Python with sklvq and scikit-learn 1.5.")
    implementations = [
        (sys.executable, "distlearn", {}),
        (sys.executable, "distlearn", {"dtype": "float64"}),
        (runner.sklvq_python, "sklvq", {}),
    ]
    for model, row_count in JOBS:
        row_count = runner.scale_row_count(row_count)
        (seconds, cost), (float64_seconds, _), (sklvq_seconds, sklvq_cost) = (
            call_in_subprocess(python, time_runs, library, model, row_count, params, **ONE_THREAD)
            for python, library, params in implementations
        )
        speedup, float64_speedup = sklvq_seconds / seconds, sklvq_seconds / float64_seconds
        cells = {
            "Model": model,
            "Rows": f"{row_count:,}",
            "distlearn": format_seconds(seconds),
            "sklvq": format_seconds(sklvq_seconds),
            "Speed-up": f"{speedup:.0f}×",
            "In float64": f"{format_seconds(float64_seconds)} ({float64_speedup:.0f}×)",
            "Mean cost, and sklvq's": f"{cost:.6f}, {sklvq_cost:.6f}",
        }
        yield Row(TITLE, cells)
