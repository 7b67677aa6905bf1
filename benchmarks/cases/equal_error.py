"""Models with different features, compared by their time to the same test error."""

import copy
import itertools
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy as np
import sklearn
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

from benchmarks.baselines import make_local_baseline
from benchmarks.estimators import DISTLEARN_DEFAULTS, make_distlearn_method
from benchmarks.evaluators import GAP_TOLERANCE, ErrorEvaluator
from benchmarks.methods import Callback
from benchmarks.problem import Problem
from benchmarks.results import Comparison, Row, SkipCase
from benchmarks.runner import Runner

FEATURE_COUNT_FACTORS = (1, 1.25, 1.5, 2, 4)
MLP_PARAMETERS = {"hidden_layer_sizes": (64, 64), "activation": "tanh", "learning_rate_init": 3e-3}
INITIAL_BATCH_SIZE, ROWS_PER_SNAPSHOT = 512, 2**14


def compare_xgpr(runner: Runner) -> Iterator[Comparison | Row]:
    """Increase distlearn's feature count until it reaches the test error of xGPR's exact fit."""
    if not find_spec("xGPR"):
        raise SkipCase("xGPR is not installed.")
    _import_xgpr()  # before its model is unpickled in this process
    problem = runner.make_problem(500_000)
    xgpr_timing, model = runner.time_method(make_local_baseline("xGPR", _fit_xgpr), problem)
    evaluator = ErrorEvaluator(problem, model)
    for factor in FEATURE_COUNT_FACTORS:
        scaled = replace(problem, feature_count=int(factor * problem.feature_count))
        timing, model = runner.time_method(make_distlearn_method(worker_count=0), scaled)
        timing.converged = evaluator.compute_gap(model) <= GAP_TOLERANCE
        if timing.converged:
            break
    job = "Regression to xGPR's test error, local threads"
    yield Comparison(job, str(scaled), timing, [xgpr_timing])
    yield Row.from_figure(
        "Test mean squared error beside xGPR",
        f"{evaluator.compute_error(model):.4f} at D = {scaled.feature_count:,}; "
        f"xGPR has {evaluator.reference_error:.4f} at D = {problem.feature_count:,}",
    )


def compare_defaults(runner: Runner) -> Iterator[Comparison | Row]:
    """Time baselines to the test error of distlearn's defaults, which fixed features miss."""
    problem = runner.make_problem(2_000_000)
    timing, model = runner.time_method(DISTLEARN_DEFAULTS, problem)
    evaluator = ErrorEvaluator(problem, model)
    baselines = [
        make_local_baseline("scikit-learn MLP", _fit_mlp),
        make_local_baseline("scikit-learn boosting", _fit_boosting),
    ]
    timings = runner.time_baselines(baselines, problem, evaluator, timeout=40)
    job = "All defaults, to their test error, local threads"
    yield Comparison(job, str(problem.dataset), timing, timings)
    error = evaluator.reference_error
    texts = [f"{t.method} has {error * (1 + t.gap):.4f}" for t in timings if t.gap is not None]
    if timings and not any(t.converged for t in timings):
        texts.append("no baseline reached it within the timeout")
    measured = "; ".join([f"{error:.4f}", *texts])
    yield Row.from_figure("Test mean squared error of the defaults", measured)


def _import_xgpr() -> ModuleType:
    with redirect_stdout(sys.stderr):  # it prints on import, and stdout is the report
        return import_module("xGPR")


def _fit_xgpr(problem: Problem, callback: Callback) -> None:
    xGPR = _import_xgpr()
    X, y = problem.dataset.load_arrays()
    dataset = xGPR.build_regression_dataset(X, y.astype(float))
    model = xGPR.xGPRegression(problem.feature_count, variance_rffs=2, verbose=False)
    noise, inverse_length_scale = (problem.alpha * len(y)) ** 0.5, (2 * problem.gamma) ** 0.5
    model.set_hyperparams(np.log([noise, inverse_length_scale]), dataset)
    model.fit(dataset, mode="exact", suppress_var=True)
    callback(model)


def _fit_mlp(problem: Problem, callback: Callback) -> None:
    """Adam with weights averaged per epoch. A growing batch size replaces learning rate decay."""
    X, y = problem.dataset.load_arrays()
    model = MLPRegressor(**MLP_PARAMETERS, alpha=0, shuffle=False, random_state=0)
    # The matrix products are too small for several threads.
    with threadpool_limits(1), sklearn.config_context(assume_finite=True):
        for epoch in itertools.count():
            model.batch_size, snapshots = INITIAL_BATCH_SIZE * 2 ** min(epoch // 4, 3), []
            for start in range(0, len(y), ROWS_PER_SNAPSHOT):
                rows = slice(start, start + ROWS_PER_SNAPSHOT)
                model.partial_fit(X[rows], y[rows])
                snapshots.append([array.copy() for array in model.coefs_ + model.intercepts_])
            means = [np.mean(arrays, axis=0) for arrays in zip(*snapshots, strict=True)]
            averaged, layer_count = copy.copy(model), len(model.coefs_)
            averaged.coefs_, averaged.intercepts_ = means[:layer_count], means[layer_count:]
            callback(averaged)


def _fit_boosting(problem: Problem, callback: Callback) -> None:
    """The tree count doubles between iterates, since each `fit` bins the rows again."""
    X, y = problem.dataset.load_arrays()
    model = HistGradientBoostingRegressor(
        learning_rate=0.15, max_iter=50, max_leaf_nodes=255, early_stopping=False, warm_start=True
    )
    while True:
        callback(model.fit(X, y))
        model.max_iter *= 2
