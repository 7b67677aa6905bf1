"""`batch_size=1`, against RBFSampler with scikit-learn's averaged SGDRegressor.

Both run one shuffled epoch with the same features and learning rate, in float32 on one core.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import sklearn
from sklearn import linear_model
from sklearn.kernel_approximation import RBFSampler
from sklearn.metrics import r2_score

import distlearn as dl
from benchmarks.results import Row
from benchmarks.runner import Runner
from benchmarks.timing import measure_cpu_seconds

COLUMN_COUNT, FEATURE_COUNT, TEST_ROW_COUNT = 32, 1024, 10_000
SGD_PARAMETERS = {"learning_rate": "constant", "eta0": 0.1, "alpha": 1e-6, "average": True}

# scikit-learn needs the features in memory, and the fastest of these batch sizes counts.
BATCH_SIZES = (1024, 4096, 32768)


def time_sequential_sgd(runner: Runner) -> Iterator[Row]:
    row_count, rng = runner.scale_row_count(500_000), np.random.default_rng(0)
    X = rng.standard_normal((row_count + TEST_ROW_COUNT, COLUMN_COUNT), np.float32)
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + rng.standard_normal(len(X), np.float32) / 10
    job = f"Sequential SGD on one core, {row_count:,} × {COLUMN_COUNT}, D = {FEATURE_COUNT:,}"
    methods = {"distlearn": _fit_distlearn} | {
        f"scikit-learn, batches of {size:,}": partial(_fit_scikit_learn, batch_size=size)
        for size in BATCH_SIZES
    }
    for name, fit in methods.items():
        rate, score = _evaluate_method(fit, X, y)
        cells = {"Rows per second": f"{rate:,.0f}", "Test R²": f"{score:.4f}"}
        yield Row(job, {"Method": name} | cells)


def _evaluate_method(fit: Callable, X: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the training rows per CPU second, and the test R²."""
    (X_test, X), (y_test, y) = np.split(X, [TEST_ROW_COUNT]), np.split(y, [TEST_ROW_COUNT])
    predictors = []
    seconds = measure_cpu_seconds(lambda: predictors.append(fit(X, y)), run_count=3)
    return len(X) / seconds, r2_score(y_test, predictors[0](X_test))


def _make_sampler() -> RBFSampler:
    return RBFSampler(gamma=0.01, n_components=FEATURE_COUNT, random_state=0)


def _fit_distlearn(X: np.ndarray, y: np.ndarray) -> Callable:
    model = dl.SGDRegressor(
        _make_sampler(), batch_size=1, max_iter=1, tol=None, random_state=0, **SGD_PARAMETERS
    )
    return model.fit(X, y).predict


@sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
def _fit_scikit_learn(X: np.ndarray, y: np.ndarray, batch_size: int) -> Callable:
    sampler = _make_sampler().fit(X[:1])
    model = linear_model.SGDRegressor(random_state=0, **SGD_PARAMETERS)
    for start in range(0, len(X), batch_size):
        rows = slice(start, start + batch_size)
        model.partial_fit(sampler.transform(X[rows]), y[rows])
    return lambda X: model.predict(sampler.transform(X))
