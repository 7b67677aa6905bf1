"""`predict`, `score` and `transform`, against RBFSampler and a matrix product on Dask."""

import copy
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import distlearn as dl
from benchmarks.baselines import iterate_feature_tiles, make_cluster_baseline, transform_lazily
from benchmarks.estimators import make_estimator
from benchmarks.evaluators import get_fourier_parameters
from benchmarks.methods import Callback, Method
from benchmarks.problem import Problem
from benchmarks.results import Comparison, Row
from benchmarks.runner import Runner


def time_prediction(runner: Runner) -> Iterator[Comparison | Row]:
    problem = runner.make_problem(2_000_000)
    X, y = problem.dataset.generate_rows(0, 10_000)
    model = make_estimator(problem, transformer=dl.RandomFourier(problem.feature_count)).fit(X, y)
    sampler = copy.copy(problem.sampler)
    W, c = get_fourier_parameters(model.transformer_)
    sampler.random_weights_, sampler.random_offset_ = W.astype("f"), c.astype("f")
    baseline_model = TiledDaskModel(sampler, model.coef_.astype("f"), float(model.intercept_))

    operations = {"predict": _predict_rows, "score": _score_rows, "transform": _transform_rows}
    for job, operation in operations.items():
        method = Method("distlearn", partial(_run_operation, operation, model))
        timing, actual = runner.time_method(method, problem)
        comparison = Comparison(job, str(problem), timing)
        if runner.baseline_set != "none":
            run = partial(_run_operation, operation, baseline_model)
            baseline = make_cluster_baseline("RBFSampler on Dask", run)
            baseline_timing, expected = runner.time_method(baseline, problem)
            np.testing.assert_allclose(actual, expected, atol=1e-3)
            comparison.baselines.append(baseline_timing)
        yield comparison

    row = X[:1]
    microseconds = np.median(timeit.repeat(lambda: model.predict(row), number=1, repeat=2000)) * 1e6
    yield Row.from_figure("predict, one NumPy row", f"{microseconds:.0f} µs")


class TiledDaskModel:
    """The same model with Dask and NumPy alone, in float32 tiles."""

    def __init__(self, sampler: Any, coef: np.ndarray, intercept: float) -> None:
        self.sampler, self.coef, self.intercept = sampler, coef, intercept
        self.transformer_ = self

    def predict(self, X: Any) -> Any:
        return X.map_blocks(self._predict_chunk, drop_axis=1, meta=np.empty(0, "f"))

    def _predict_chunk(self, X: np.ndarray) -> np.ndarray:
        tiles = [tile @ self.coef for _, tile in iterate_feature_tiles(self.sampler, X)]
        return np.concatenate(tiles) + self.intercept

    def score(self, X: Any, y: Any) -> float:
        return (1 - ((self.predict(X) - y) ** 2).mean() / y.var()).compute()

    def transform(self, X: Any) -> Any:
        return transform_lazily(X, self.sampler)


def _predict_rows(model: Any, X: Any, y: Any) -> Any:
    return model.predict(X).compute()


def _score_rows(model: Any, X: Any, y: Any) -> float:
    return model.score(X, y)


def _transform_rows(model: Any, X: Any, y: Any) -> Any:
    """Compute all features, but transfer only the first."""
    return model.transformer_.transform(X)[:, 0].compute()


def _run_operation(operation: Callable, model: Any, problem: Problem, callback: Callback) -> None:
    dataset, is_baseline = problem.dataset, isinstance(model, TiledDaskModel)
    X, y = dataset.open_dask_arrays() if is_baseline else dataset.open_arrays()
    callback(operation(model, X, y))
