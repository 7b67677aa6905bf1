"""Disposable clusters, and functions that inspect them."""

import time
from contextlib import contextmanager

import zarr
from distributed import Client

import distlearn as dl
from tests.support import make_nonlinear_regression, start_loopback_cluster


@contextmanager
def start_threaded_cluster(n_workers=2, **options):
    """Yield a client of in-process workers, which start quickly and share a test's globals."""
    options = {"processes": False, "protocol": "tcp://", **options}
    with start_loopback_cluster(n_workers, **options) as cluster, Client(cluster) as client:
        yield client


def remove_worker(client, address):
    """Remove the worker from the scheduler, as if it had died."""
    scheduler = client.cluster.scheduler
    client.sync(scheduler.remove_worker, address, stimulus_id="test")


def wait_until(predicate, timeout=60):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_cluster_empty(client):
    scheduler = client.cluster.scheduler
    return not scheduler.tasks and not any(
        client.run(lambda dask_worker: len(dask_worker.data)).values()
    )


def write_store(directory, row_count, chunk_rows):
    """Write regression data to Zarr, and return it as lazy X and y."""
    for name, data in zip("Xy", make_nonlinear_regression(row_count), strict=True):
        zarr.create_array(directory / name, data=data, chunks=(chunk_rows, *data.shape[1:]))
    return dl.read_zarr(directory / "X"), dl.read_zarr(directory / "y")


def build_small_model(solver="wgd", **parameters):
    parameters = {"alpha": 1e-4, "random_state": 0, **parameters}
    return dl.RandomFeatureRegressor(dl.RandomFourier(n_components=16), solver=solver, **parameters)


def get_model_bytes(model):
    return model.coef_.tobytes(), model.intercept_.tobytes(), model.n_iter_
