"""Time distlearn and its baselines, print every table and draw the chart.

On fixed features, a fit is timed from opening the store to the fitted model, after a warm-up of
imports and kernels, on two single-threaded workers. distlearn runs until its own convergence
criterion is met. A baseline runs until it is within 0.1% of the optimum on the same features, or
until its timeout. Short runs are repeated, and the fastest counts. Memory is the peak of the driver
and the workers together. Cases that do not run keep their saved results.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from pathlib import Path

from benchmarks import baselines, cases, estimators
from benchmarks.cases import CASES
from benchmarks.chart import draw_chart
from benchmarks.machine import describe_machine
from benchmarks.report import format_report
from benchmarks.results import ResultStore, Row, SkipCase
from benchmarks.runner import Runner

ROOT = Path(__file__).parents[1]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"all by default: {', '.join(CASES)}")
    add("--report", action="store_true", help="run nothing, and report the saved results")
    add("--quick", action="store_true", help="shrink every case; results go to the workdir")
    add(
        "--workdir",
        type=Path,
        default=Path(tempfile.gettempdir(), "distlearn-benchmarks"),
        help="the directory that caches the stores (about 5 GB) and the optima between runs",
    )
    add("--data", type=Path, metavar="DIRECTORY", help="the .npz files of the accuracy case")
    add("--tables", type=Path, metavar="DIRECTORY", help="a catalog.json and its raw tables")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the tables or data sets to fit; the saved rows of the others are kept",
    )
    add("--seeds", type=int, default=3, metavar="COUNT", help="the fits behind each test loss")
    add("--worker-memory", type=float, default=1.0, metavar="GB", help="of the out-of-core case")
    add("--sklvq-python", metavar="PATH", help="a Python with sklvq 0.1.2 and scikit-learn 1.5")
    add(
        "--baselines",
        choices=["none", "default", "all"],
        default="default",
        help="'all' adds the slowest baselines; with 'none', results go to the workdir",
    )
    add("--timeout", type=float, metavar="SECONDS", help="the timeout of every baseline's fit")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")
    if options.seeds < 1:
        parser.error(f"--seeds must be at least 1; got {options.seeds}")
    if options.data and not any(options.data.glob("*.npz")):
        parser.error(f"--data: there is no .npz file in {options.data}")
    if options.tables and not (options.tables / "catalog.json").exists():
        parser.error(f"--tables: there is no catalog.json in {options.tables}")
    if options.sklvq_python and not shutil.which(options.sklvq_python):
        parser.error(f"--sklvq-python: {options.sklvq_python} is not an executable")
    return options


def run_cases(names: Iterable[str], runner: Runner, store: ResultStore) -> dict[str, Exception]:
    """Run the cases, saving each result as it comes, and return the exceptions by case name."""
    errors = {}
    for name in names:
        print(name, file=sys.stderr)
        start_time, results = time.perf_counter(), []
        try:
            for result in CASES[name](runner):
                results.append(result)
                if isinstance(result, Row):
                    print(f"  | {' | '.join(result.cells.values())} |", file=sys.stderr)
                is_partial = runner.only and all(isinstance(each, Row) for each in results)
                saved = store.merge_rows(name, results) if is_partial else results
                store.save_case(name, saved, time.perf_counter() - start_time, describe_machine())
        except SkipCase as error:
            errors[name] = error
        except Exception as error:
            traceback.print_exc()
            errors[name] = error
    return errors


def main() -> None:
    options = parse_options()
    directory = options.workdir.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    results_path, chart_path = ROOT / "benchmarks/results.json", ROOT / "docs/images/speed.png"
    if options.quick or options.baselines == "none":
        stem = "quick" if options.quick else "no-baselines"
        results_path, chart_path = directory / f"{stem}.json", directory / f"{stem}.png"
    store = ResultStore(results_path, case_order=CASES)
    multiprocessing.set_forkserver_preload([estimators.__name__, baselines.__name__])
    runner = Runner(
        directory,
        worker_preload=cases.__name__,
        quick=options.quick,
        baseline_set=options.baselines,
        timeout=options.timeout,
        data_directory=options.data,
        tables_directory=options.tables,
        sklvq_python=options.sklvq_python,
        only=options.only,
        seed_count=1 if options.quick else options.seeds,
        worker_gigabytes=options.worker_memory,
    )

    names = [] if options.report else options.cases or CASES
    if names and "OPENBLAS_CORETYPE" in os.environ:
        print("Warning: OPENBLAS_CORETYPE is set, which may slow the baselines.", file=sys.stderr)
    errors = run_cases(names, runner, store)
    print(format_report(store))
    draw_chart(store.comparisons, chart_path)

    for name, error in errors.items():
        outcome = "was skipped" if isinstance(error, SkipCase) else "failed"
        print(f"The {name} case {outcome}: {error}", file=sys.stderr)
    sys.exit(not all(isinstance(error, SkipCase) for error in errors.values()))


if __name__ == "__main__":
    main()
