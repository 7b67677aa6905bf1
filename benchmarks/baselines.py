"""Other methods that fit the same model, each tuned for speed."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import dask
import dask.array as da
import numpy as np
import scipy.linalg
import scipy.optimize
import sklearn
from dask.system import CPU_COUNT
from dask_glm.regularizers import L2
from dask_ml import linear_model as dask_linear_model
from dask_ml.wrappers import Incremental
from sklearn import linear_model
from sklearn.callback import FitCallback
from sklearn.kernel_approximation import RBFSampler
from threadpoolctl import ThreadpoolController

from benchmarks.evaluators import GAP_TOLERANCE
from benchmarks.methods import Callback, Method
from benchmarks.problem import Problem

TILE_SIZE = 2**20
MIN_TILE_ROW_COUNT = 1024  # syrk is slower on fewer rows
MIN_THREADED_TILE_ROW_COUNT = 8192  # amortizes NumPy's mirroring of the triangle
WARM_START_FRACTION = 1 / 16
FEATURE_CHUNK_SIZE = 2**25
SGD_PARAMETERS = {"learning_rate": "constant", "eta0": 0.3, "average": True}
THREAD_POOLS = ThreadpoolController()  # created once, since that takes milliseconds


class Solution(NamedTuple):
    """A baseline's coefficients, under the attribute names of a fitted model."""

    coef_: np.ndarray
    intercept_: np.ndarray | float


def iterate_feature_tiles(
    sampler: RBFSampler, X: Any, min_row_count: int = MIN_TILE_ROW_COUNT
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield row slices and their float32 features, in tiles that fit in the CPU cache."""
    tile_row_count = max(TILE_SIZE // sampler.n_components, min_row_count)
    with sklearn.config_context(assume_finite=True):
        for start in range(0, X.shape[0], tile_row_count):
            rows = slice(start, start + tile_row_count)
            yield rows, sampler.transform(X[rows].astype(np.float32, copy=False))


def compute_features(X: Any, sampler: RBFSampler, out: np.ndarray | None = None) -> np.ndarray:
    out = np.empty((X.shape[0], sampler.n_components), np.float32) if out is None else out
    for rows, tile in iterate_feature_tiles(sampler, X):
        out[rows] = tile
    return out


def _fit_normal_equations(problem: Problem, callback: Callback, threaded: bool = False) -> None:
    callback(_solve_ridge(problem, *_reduce_moments(_build_moment_tasks(problem, threaded))))


def _fit_subsampled_equations(problem: Problem, callback: Callback) -> None:
    """Read only the first chunks, which requires rows in random order.

    Least squares on m of n rows has a gap of about D/m - D/n. Start with the m at which this
    equals the tolerance, and then add one chunk per worker at a time.
    """
    dataset, tasks = problem.dataset, _build_moment_tasks(problem, threaded=False)
    sample_size = 1 / (GAP_TOLERANCE / problem.feature_count + 1 / dataset.row_count)
    initial_chunk_count = 2 * max(round(sample_size / dataset.chunk_row_count / 2), 1)
    moments = _reduce_moments(tasks[:initial_chunk_count])
    callback(_solve_ridge(problem, *moments))
    for start in range(initial_chunk_count, len(tasks), 2):
        moments = _add_moments(moments, _reduce_moments(tasks[start : start + 2]))
        callback(_solve_ridge(problem, *moments))


def _build_moment_tasks(problem: Problem, threaded: bool) -> list:
    X, y = problem.dataset.open_dask_arrays()
    sampler = dask.delayed(problem.sampler)
    chunks = zip(X.to_delayed().ravel(), y.to_delayed(), strict=True)
    return [dask.delayed(_compute_moments)(*chunk, sampler, threaded) for chunk in chunks]


def _compute_moments(X: Any, y: np.ndarray, sampler: RBFSampler, threaded: bool) -> tuple:
    """Return ZᵀZ (at least its lower triangle), Zᵀy, the sums of Z and y, and the row count."""
    D = sampler.n_components
    gram, sums = np.zeros((D, D), np.float32, "F"), np.zeros((2, D))
    y_and_ones = np.stack([y, np.ones_like(y)], dtype=np.float32)
    min_row_count = MIN_THREADED_TILE_ROW_COUNT if threaded else MIN_TILE_ROW_COUNT
    for rows, tile in iterate_feature_tiles(sampler, X, min_row_count):
        if threaded:  # SciPy's syrk is faster, but holds the GIL
            gram += (tile.T @ tile).T
        else:
            scipy.linalg.blas.ssyrk(1, tile.T, beta=1, c=gram, lower=True, overwrite_c=True)
        sums += y_and_ones[:, rows] @ tile
    return gram, *sums, y.sum(dtype=float), len(y)


def _reduce_moments(tasks: list) -> tuple:
    while len(tasks) > 1:
        tasks = [dask.delayed(_add_moments)(*tasks[i : i + 4]) for i in range(0, len(tasks), 4)]
    with THREAD_POOLS.limit(limits=1):
        return tasks[0].compute()


def _add_moments(first: tuple, *others: tuple) -> tuple:
    totals = [np.array(term, float) for term in first]
    for other in others:
        for total, term in zip(totals, other, strict=True):
            total += term
    return tuple(totals)


def _solve_ridge(
    problem: Problem, gram: np.ndarray, Zy: np.ndarray, Z_sum: np.ndarray, y_sum: float, n: int
) -> Solution:
    centered = scipy.linalg.blas.dsyr(-1 / n, Z_sum, a=gram, lower=True)
    centered[np.diag_indices_from(centered)] += n * problem.alpha
    factor = scipy.linalg.cho_factor(centered, lower=True, overwrite_a=True, check_finite=False)
    coef = scipy.linalg.cho_solve(factor, Zy - Z_sum * y_sum / n, check_finite=False)
    return Solution(coef, (y_sum - Z_sum @ coef) / n)


def _load_features(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    X, y = problem.dataset.load_arrays()
    Z, step = np.empty((len(y), problem.feature_count), np.float32), problem.dataset.chunk_row_count

    def fill_chunk(start: int) -> None:
        compute_features(X[start : start + step], problem.sampler, Z[start : start + step])

    with THREAD_POOLS.limit(limits=1), ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(fill_chunk, range(0, len(y), step)))
    return Z, y


@sklearn.config_context(assume_finite=True)
def _fit_ridge(problem: Problem, callback: Callback) -> None:
    model = linear_model.Ridge(problem.alpha * problem.dataset.row_count, copy_X=False)
    callback(model.fit(*_load_features(problem)))


@sklearn.config_context(assume_finite=True)
def _fit_untiled_ridge(problem: Problem, callback: Callback) -> None:
    """For small data, where tiling costs more than it saves."""
    X, y = problem.dataset.load_arrays()
    model = linear_model.Ridge(problem.alpha * len(y), copy_X=False)
    callback(model.fit(problem.sampler.transform(X), y))


def _fit_serial_ridge(problem: Problem, callback: Callback) -> None:
    """NumPy and SciPy each load a BLAS, whose spinning idle threads slow the other."""
    with THREAD_POOLS.limit(limits=1):
        _fit_untiled_ridge(problem, callback)


class _IterateCallback(FitCallback):
    """A scikit-learn callback that passes each iterate to `callback`."""

    def __init__(self, callback: Callback) -> None:
        self.callback = callback

    def on_fit_task_end(
        self, estimator: Any, context: Any, *, fitted_estimator: Any = None
    ) -> None:
        if hasattr(fitted_estimator, "coef_"):
            self.callback(Solution(fitted_estimator.coef_, fitted_estimator.intercept_))

    def on_fit_task_begin(self, estimator: Any, context: Any) -> None:
        """Omits `fitted_estimator`, so that scikit-learn does not build one for this hook."""


def _compute_inverse_penalty(problem: Problem) -> float:
    return 1 / (problem.alpha * problem.dataset.row_count)


@sklearn.config_context(assume_finite=True)
def _fit_logistic_lbfgs(problem: Problem, callback: Callback) -> None:
    C = _compute_inverse_penalty(problem)
    model = linear_model.LogisticRegression(C=C, tol=0, max_iter=10_000)
    model.set_callbacks(_IterateCallback(callback))
    model.fit(*_load_features(problem))


@sklearn.config_context(assume_finite=True)
def _fit_logistic_newton(
    problem: Problem, callback: Callback, solver: str = "newton-cholesky", subsample: bool = False
) -> None:
    """Newton's method is stateless, so one step per call gives the iterates of a single fit."""
    Z, y = _load_features(problem)
    model = linear_model.LogisticRegression(
        C=_compute_inverse_penalty(problem), solver=solver, tol=1e-3, warm_start=True
    )
    if subsample:
        rows = slice(int(len(y) * WARM_START_FRACTION))
        model.fit(Z[rows], y[rows])
    model.set_params(tol=0, max_iter=1)
    while True:
        callback(model.fit(Z, y))


def _build_dask_features(problem: Problem) -> tuple[da.Array, da.Array]:
    row_chunks = {0: FEATURE_CHUNK_SIZE // problem.feature_count}
    X, y = (array.rechunk(row_chunks) for array in problem.dataset.open_dask_arrays())
    return transform_lazily(X, problem.sampler), y


def transform_lazily(X: da.Array, sampler: RBFSampler) -> da.Array:
    chunks, meta = (X.chunks[0], (sampler.n_components,)), np.empty((0, 0), np.float32)
    return X.map_blocks(compute_features, dask.delayed(sampler), chunks=chunks, meta=meta)


def _fit_incremental(problem: Problem, callback: Callback) -> None:
    Z, y = dask.persist(*_build_dask_features(problem))
    sgd = linear_model.SGDRegressor(alpha=problem.alpha, random_state=0, **SGD_PARAMETERS)
    model = Incremental(sgd, random_state=0)
    while True:
        callback(model.partial_fit(Z, y).estimator_)


class _CallbackPenalty(L2):
    """dask-ml has no callback, but its L-BFGS and ADMM pass each iterate to the penalty."""

    def __init__(self, callback: Callback) -> None:
        self.callback = callback

    def f(self, beta: Any) -> Any:
        self.callback(_split_intercept(beta))
        return super().f(beta)

    def proximal_operator(self, beta: np.ndarray, t: float) -> np.ndarray:
        self.callback(_split_intercept(iterate := super().proximal_operator(beta, t)))
        return iterate


def _split_intercept(beta: Any) -> Solution:
    beta = np.asarray(beta)
    return Solution(beta[:-1], beta[-1])


def _minimize_lbfgs(*arguments: Any, iprint: int | None = None, **options: Any) -> tuple:
    """dask-glm 0.4 passes the logging option `iprint`, which SciPy 1.18 no longer has."""
    return scipy.optimize.fmin_l_bfgs_b(*arguments, **options)


@mock.patch("dask_glm.algorithms.fmin_l_bfgs_b", _minimize_lbfgs)
def _fit_dask_logistic(
    problem: Problem, callback: Callback, solver: str, max_iter: int = 10_000
) -> None:
    Z, y = _build_dask_features(problem)
    # The ones also promote Z to float64, which dask-ml would otherwise do on every pass.
    with_ones = da.hstack([Z, da.ones((len(y), 1), chunks=(Z.chunks[0], 1))]).rechunk({1: -1})
    model = dask_linear_model.LogisticRegression(
        penalty=_CallbackPenalty(callback),
        C=_compute_inverse_penalty(problem),
        solver=solver,
        fit_intercept=False,
        tol=0,
        max_iter=max_iter,
        solver_kwargs={"normalize": False},  # normalization would change the penalty
    )
    callback(_split_intercept(model.fit(*dask.persist(with_ones, y)).coef_))


make_cluster_baseline = partial(Method, trims_memory=False)
make_local_baseline = partial(Method, worker_count=0)

NORMAL_EQUATIONS = make_cluster_baseline("Dask normal equations", _fit_normal_equations)
SUBSAMPLED_EQUATIONS = make_cluster_baseline(
    "Normal equations on a subsample", _fit_subsampled_equations
)
THREADED_EQUATIONS = make_local_baseline(
    "Dask normal equations, threads", partial(_fit_normal_equations, threaded=True)
)
INCREMENTAL = make_cluster_baseline("dask-ml Incremental", _fit_incremental)
RIDGE = make_local_baseline("scikit-learn Ridge", _fit_ridge)
UNTILED_RIDGE = make_local_baseline("RBFSampler + Ridge", _fit_untiled_ridge)
SERIAL_RIDGE = make_local_baseline("RBFSampler + Ridge, one thread", _fit_serial_ridge)

LBFGS = make_local_baseline("scikit-learn lbfgs", _fit_logistic_lbfgs)
NEWTON = make_local_baseline("scikit-learn newton-cholesky", _fit_logistic_newton)
NEWTON_CG = make_local_baseline(
    "scikit-learn newton-cg", partial(_fit_logistic_newton, solver="newton-cg")
)
SUBSAMPLED_NEWTON = make_local_baseline(
    "newton-cholesky from a sample's fit", partial(_fit_logistic_newton, subsample=True)
)
DASK_LBFGS = make_cluster_baseline("dask-ml lbfgs", partial(_fit_dask_logistic, solver="lbfgs"))
DASK_ADMM = make_cluster_baseline("dask-ml admm", partial(_fit_dask_logistic, solver="admm"))
# This solver ignores the penalty, so only its final iterate reaches the callback.
DASK_NEWTON = make_cluster_baseline(
    "dask-ml newton", partial(_fit_dask_logistic, solver="newton", max_iter=5)
)
