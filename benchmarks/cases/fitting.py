"""The time to come within 0.1% of the optimum."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.baselines import (
    DASK_ADMM,
    DASK_LBFGS,
    DASK_NEWTON,
    INCREMENTAL,
    LBFGS,
    NEWTON,
    NEWTON_CG,
    NORMAL_EQUATIONS,
    RIDGE,
    SERIAL_RIDGE,
    SUBSAMPLED_EQUATIONS,
    SUBSAMPLED_NEWTON,
    THREADED_EQUATIONS,
    UNTILED_RIDGE,
)
from benchmarks.estimators import make_distlearn_method
from benchmarks.results import Comparison
from benchmarks.runner import Runner

# Row, column and feature counts.
ODD_SHAPES = [(1_000_003, 4, 256), (500_009, 13, 700), (200_003, 100, 1500), (60_013, 784, 3000)]
SMALL_SHAPES = list(itertools.product([1000, 10_000], [32], [256, 1024, 4096]))
SMALL_ODD_SHAPES = [(2000, 8, 100), (3001, 17, 700), (7919, 61, 1900)]
EQUATIONS = [NORMAL_EQUATIONS, THREADED_EQUATIONS]


def time_paired_features(runner: Runner) -> Iterator[Comparison]:
    """`RandomFourier`'s cosine-sine pairs share a projection, in the baselines too."""
    job = "Regression on RandomFourier"
    problem = replace(runner.make_problem(2_000_000), is_paired=True)
    yield from runner.compare_methods(
        job, problem, EQUATIONS, timeout=60, subsampling=SUBSAMPLED_EQUATIONS
    )
    for shape in ODD_SHAPES[:-1]:  # the last has too few features per column for pairs
        problem = replace(runner.make_problem(*shape), is_paired=True)
        yield from runner.compare_methods(f"{job}, odd shape", problem, EQUATIONS, timeout=30)


def time_regression(runner: Runner) -> Iterator[Comparison]:
    yield from runner.compare_methods(
        "Regression",
        runner.make_problem(2_000_000),
        [*EQUATIONS, RIDGE, INCREMENTAL],
        timeout=60,
        subsampling=SUBSAMPLED_EQUATIONS,
    )


def time_regression_variants(runner: Runner) -> Iterator[Comparison]:
    problem = runner.make_problem(2_000_000)
    timing, evaluator = runner.time_fit(make_distlearn_method(worker_count=0), problem)
    baseline_timings = runner.time_baselines(EQUATIONS, problem, evaluator, timeout=60)
    yield Comparison("Regression, local threads", str(problem), timing, baseline_timings)

    # No variant would speed up the baselines, so their timings are reused.
    variants = {
        'solver="sgd"': (make_distlearn_method(solver="sgd"), problem),
        'solver="wgd"': (make_distlearn_method(solver="wgd"), problem),
        'alpha="auto"': (make_distlearn_method(alpha="auto"), problem),
        "sorted rows": (make_distlearn_method(), problem.replace_dataset(is_sorted=True)),
        "float64 store": (make_distlearn_method(), problem.replace_dataset(dtype="float64")),
    }
    for name, variant in variants.items():
        timing, _ = runner.time_fit(*variant)
        yield Comparison(f"Regression, {name} †", str(problem), timing, baseline_timings)


def time_wide_regression(runner: Runner) -> Iterator[Comparison]:
    """The feature matrix would take 33 GB, which excludes the baselines that store it."""
    problem = runner.make_problem(2_000_000, feature_count=4096)
    yield from runner.compare_methods("Regression", problem, [NORMAL_EQUATIONS], timeout=200)


def time_tall_regression(runner: Runner) -> Iterator[Comparison]:
    problem = runner.make_problem(20_000_000)
    yield from runner.compare_methods(
        "Regression", problem, [NORMAL_EQUATIONS], timeout=150, subsampling=SUBSAMPLED_EQUATIONS
    )


def time_binary_logistic(runner: Runner) -> Iterator[Comparison]:
    yield from runner.compare_methods(
        "Logistic, 2 classes",
        runner.make_problem(1_000_000, class_count=2),
        [LBFGS, NEWTON, DASK_LBFGS],
        [NEWTON_CG, DASK_ADMM, DASK_NEWTON],
        timeout=60,
        subsampling=SUBSAMPLED_NEWTON,
    )


def time_10_classes(runner: Runner) -> Iterator[Comparison]:
    """dask-ml has no multinomial loss, and a Newton step takes 55 Gram matrices."""
    job, problem = "Logistic, 10 classes", runner.make_problem(1_000_000, class_count=10)
    yield from runner.compare_methods(job, problem, [NEWTON_CG, LBFGS], [NEWTON], timeout=150)


def time_100_classes(runner: Runner) -> Iterator[Comparison]:
    job = "Logistic, 100 classes"
    problem = runner.make_problem(100_000, feature_count=512, class_count=100)
    yield from runner.compare_methods(job, problem, [NEWTON_CG, LBFGS], timeout=40)


def time_small_data(runner: Runner) -> Iterator[Comparison]:
    baselines = [UNTILED_RIDGE, SERIAL_RIDGE]
    for shape in SMALL_SHAPES + SMALL_ODD_SHAPES:
        job = "Small data" if shape in SMALL_SHAPES else "Small data, odd shape"
        problem = runner.make_problem(*shape, storage="numpy")
        yield from runner.compare_methods(job, problem, baselines, timeout=20, worker_count=0)


def time_odd_shapes(runner: Runner) -> Iterator[Comparison]:
    for shape in ODD_SHAPES:
        job, problem = "Regression, odd shape", runner.make_problem(*shape)
        yield from runner.compare_methods(job, problem, EQUATIONS, [RIDGE, INCREMENTAL], timeout=30)


def time_sparse_regression(runner: Runner) -> Iterator[Comparison]:
    job, baselines = "Regression, sparse in memory", [THREADED_EQUATIONS, RIDGE]
    problem = runner.make_problem(500_000, 5000, storage="sparse")
    yield from runner.compare_methods(job, problem, baselines, timeout=30, worker_count=0)
