"""Memory estimates, and the errors for fits that exceed memory or the dtype's range."""

import tracemalloc

import numpy as np
import pytest
import zarr
from scipy import sparse
from threadpoolctl import threadpool_limits

import distlearn as dl
from distlearn.engine.memory import MemoryEstimate
from distlearn.linear.config import estimate_memory
from tests.clusters import start_threaded_cluster
from tests.support import make_nonlinear_regression, make_unreadable_array


def measure_peak_bytes(model, X, y):
    tracemalloc.start()
    try:
        with threadpool_limits(1):
            model.fit(X, y)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("estimator_class", [dl.RandomFeatureRegressor, dl.RandomFeatureClassifier])
@pytest.mark.parametrize(
    "transformer_class", [dl.RandomFourier, dl.AdaptiveFourier, dl.StructuredFourier]
)
def test_fit_rejects_excessive_n_components_before_reading(estimator_class, transformer_class):
    model = estimator_class(transformer_class(10**11))
    with pytest.raises(MemoryError, match=r"about [\d,.]+ GiB on this machine.*n_components"):
        model.fit(make_unreadable_array(100, 4), make_unreadable_array(100))


def test_memory_error_omits_n_components_for_passthrough():
    with pytest.raises(MemoryError, match="Use fewer features"):
        dl.SGDRegressor("passthrough").fit(sparse.csr_array((9, 10**11)), np.ones(9))


def test_direct_solver_limits_feature_count():
    model = dl.RandomFeatureRegressor(dl.RandomFourier(10_000), solver="direct")
    with pytest.raises(ValueError, match="up to 8192 features, not 10000"):
        model.fit(make_unreadable_array(100, 4), make_unreadable_array(100))


def test_fit_rejects_task_exceeding_memory_per_worker_thread():
    model = dl.RandomFeatureRegressor(dl.RandomFourier(4096), solver="direct")
    with (
        start_threaded_cluster(1, threads_per_worker=16, memory_limit="8GiB"),
        pytest.raises(MemoryError, match=r"about 0\.9 GiB on each worker thread"),
    ):
        model.fit(make_unreadable_array(100, 4), make_unreadable_array(100))


def test_fit_rejects_stored_chunks_exceeding_memory(tmp_path):
    X = zarr.create_array(tmp_path, shape=(10**9, 10**4), chunks=(10**9, 1), dtype="float32")
    with pytest.raises(MemoryError, match=r"1,000,000,000 rows.*shorter chunks"):
        dl.RandomFeatureRegressor().fit(X, np.broadcast_to(1.0, 10**9))


@pytest.mark.parametrize("solver", ["auto", "direct"])
def test_linear_peak_memory_is_within_estimate(solver):
    X, y = make_nonlinear_regression(2000)
    model = dl.RandomFeatureRegressor(dl.RandomFourier(16), solver=solver, alpha=1e-3).fit(X, y)
    peak_bytes = measure_peak_bytes(model.set_params(transformer__n_components=2048), X, y)
    estimated_bytes = sum(estimate_memory(4 * 2048, 2048, 1, solver == "direct"))
    assert estimated_bytes / 10 < peak_bytes < estimated_bytes


def test_lvq_rejects_excessive_prototype_count_before_reading():
    model = dl.GLVQ(prototype_n_per_class=5 * 10**6)
    with pytest.raises(MemoryError, match=r"10,000,000 prototypes of 9,000 columns need.*fewer"):
        model.fit(make_unreadable_array(100, 9000), np.arange(100) % 2)


def test_lvq_rejects_local_matrices_exceeding_worker_memory():
    with (
        start_threaded_cluster(1, threads_per_worker=16, memory_limit="8GiB"),
        pytest.raises(MemoryError, match=r"20 relevance.*each worker thread.*n_components"),
    ):
        dl.LGMLVQ(prototype_n_per_class=10).fit(make_unreadable_array(100, 500), np.arange(100) % 2)


@pytest.mark.parametrize("solver", [dl.LBFGS(3), dl.WaypointGradientDescent(10, "auto")])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_lvq_peak_memory_is_within_estimate(solver, monkeypatch):
    X, y = make_nonlinear_regression(60, 100)[0], np.arange(60) % 10
    model = dl.LGMLVQ(solver_type=solver).fit(X[:, :2], y)
    estimates = []
    monkeypatch.setattr(MemoryEstimate, "check_memory", lambda self, *_: estimates.append(self))
    peak_bytes = measure_peak_bytes(model, X, y)
    (estimate,) = estimates
    assert estimate.driver / 2 < peak_bytes < estimate.driver


@pytest.mark.parametrize(
    ("X_scale", "y_scale", "message"),
    [(1e120, 1, "X's values are too large"), (1, 1e40, "too large for"), (1, 1e-40, "too small")],
)
def test_fit_rejects_values_outside_dtype_range(X_scale, y_scale, message):
    X, y = make_nonlinear_regression(100)
    with pytest.raises(ValueError, match=message):
        dl.RandomFeatureRegressor(dl.RandomFourier(16)).fit(X * X_scale, y * y_scale)
