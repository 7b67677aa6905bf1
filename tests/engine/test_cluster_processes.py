"""Real worker processes, killed or short of memory."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress

import dask
import numpy as np
import pytest
import zarr
from distributed import Client

import distlearn as dl
from distlearn.data import layout
from distlearn.engine.engine import Engine
from tests.clusters import build_small_model, get_model_bytes, wait_until, write_store
from tests.support import make_nonlinear_regression, start_loopback_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def forkserver_workers():
    """Workers fork from a server that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["distributed", "distlearn.estimators.random_feature"])
    first = context.Process()  # starts the server before Dask sets its own list
    first.start()
    first.join()
    settings = {"worker.multiprocessing-method": "forkserver", "deploy.lost-worker-timeout": "5m"}
    with dask.config.set({f"distributed.{name}": value for name, value in settings.items()}):
        yield


def kill_processes(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_fits_survive_random_worker_kills(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 10_000)
    X, y = write_store(tmp_path, 80_000, 10_000)
    rng, run = np.random.default_rng(0), Engine._run_tree
    steps = []  # what to do before each of a fit's rounds

    def run_step_and_round(engine, *arguments):
        if engine.rows.is_lazy:
            steps.pop(0)()
        return run(engine, *arguments)

    def fit_reference(model):
        steps[:] = [list] * 1000
        return model, get_model_bytes(model.fit(X, y)), 1000 - len(steps)

    monkeypatch.setattr(Engine, "_run_tree", run_step_and_round)
    solvers = [dl.WaypointGradientDescent(max_runs=5), "sgd", "lbfgs"]
    cases = [fit_reference(build_small_model(solver)) for solver in solvers]
    with start_loopback_cluster(3) as cluster, Client(cluster) as client:
        for i in range(20):
            model, expected, round_count = cases[i % 3]
            monkeypatch.setattr(Engine, "_fits_in_memory", lambda _, resident=i % 4 > 0: resident)
            client.wait_for_workers(3, timeout=120)
            pids = list(client.run(os.getpid).values())
            killed_pids = rng.choice(pids, rng.choice([1, 1, 1, 2, 3]), replace=False).tolist()
            killer = threading.Timer(rng.exponential(0.03), kill_processes, [killed_pids])
            # The last round waits for the killer, so that no fit escapes.
            steps[:] = [list] * (round_count - 1) + [killer.join]
            steps[rng.integers(round_count - 1)] = killer.start
            assert get_model_bytes(model.fit(X, y)) == expected
            assert not steps
            wait_until(lambda: not cluster.scheduler.tasks)


def test_fit_streams_store_four_times_worker_memory(tmp_path):
    limit, chunk_rows, column_count = 700 * 10**6, 2**16, 64
    X_chunk, y_chunk = make_nonlinear_regression(chunk_rows, column_count)
    X_chunk = X_chunk.astype("float32")
    row_count = chunk_rows * -(-4 * 2 * limit // X_chunk.nbytes)
    for name, chunk in {"X": X_chunk, "y": y_chunk}.items():
        shape, layout = (row_count, *chunk.shape[1:]), {"chunks": chunk.shape, "compressors": None}
        array = zarr.create_array(tmp_path / name, shape=shape, dtype=chunk.dtype, **layout)
        array[:chunk_rows] = chunk
        # Links to one chunk spare the disk; a reader cannot tell.
        key = "c/{}/0" if name == "X" else "c/{}"
        for i in range(1, row_count // chunk_rows):
            path = tmp_path / name / key.format(i)
            path.parent.mkdir(exist_ok=True)
            path.hardlink_to(tmp_path / name / key.format(0))
    X, y = dl.read_zarr(tmp_path / "X"), dl.read_zarr(tmp_path / "y")
    assert X.nbytes >= 4 * 2 * limit
    with start_loopback_cluster(2, memory_limit=limit) as cluster, Client(cluster) as client:
        pids = client.run(os.getpid)
        model = build_small_model("auto").fit(X, y)
        assert client.run(os.getpid) == pids
    assert model.converged_
    assert model.n_passes_ >= 1
    assert model.score(X_chunk, y_chunk) > 0
