"""The default model on local Dask clusters."""

import importlib
import os
import time
from collections.abc import Iterator

from distributed import Client

import distlearn as dl
from benchmarks.data import Dataset
from benchmarks.raw_tables import Fit, compute_test_loss, fit_distlearn, load_tables
from benchmarks.results import Row
from benchmarks.runner import Runner

STORE_TO_MEMORY_RATIO, COLUMN_COUNT, TEST_ROW_COUNT = 4, 32, 20_000


def _start_cluster(worker_count: int, thread_count: int, memory_limit: int | str) -> Client:
    client = Client(
        n_workers=worker_count,
        threads_per_worker=thread_count,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    client.run(lambda: importlib.import_module("distlearn.feature_learning.embedding") and None)
    return client


def time_worker_processes(runner: Runner) -> Iterator[Row]:
    """Each worker has one thread. The driver may use all cores in every fit."""
    for table in load_tables(runner, "flights_3m"):
        title = f"Worker processes on {table.name}"
        yield Row(title, {"Runs on": "Local threads", "Test loss": str(fit_distlearn(table))})
        for name, worker_count in {"Two workers": 2, "One worker": 1}.items():
            with _start_cluster(worker_count, 1, "auto"):
                fit = fit_distlearn(table)
            yield Row(title, {"Runs on": name, "Test loss": str(fit)})


def measure_out_of_core_fit(runner: Runner) -> Iterator[Row]:
    """One epoch on a worker of two threads, which Dask may pause or restart as usual."""
    memory_limit, row_bytes = int(runner.worker_gigabytes * 1e9), 4 * COLUMN_COUNT
    row_count = runner.scale_row_count(STORE_TO_MEMORY_RATIO * memory_limit // row_bytes)
    dataset = Dataset(runner.directory, row_count, COLUMN_COUNT)
    dataset.prepare_storage()
    model = dl.RandomFeatureRegressor(dl.AdaptiveFourier(max_epochs=1), random_state=0)
    with _start_cluster(1, 2, memory_limit) as client:
        process_ids, start_time = client.run(os.getpid), time.perf_counter()
        model.fit(*dataset.open_arrays())
        seconds, has_restarted = (
            time.perf_counter() - start_time,
            client.run(os.getpid) != process_ids,
        )
        (peak_bytes,) = client.run(
            lambda dask_worker: max(dask_worker.monitor.quantities["memory"])
        ).values()
    loss = compute_test_loss(model, *dataset.generate_rows(row_count, row_count + TEST_ROW_COUNT))
    cells = {
        "Rows × columns": str(dataset),
        "Decoded size": f"{row_count * row_bytes / 1e9:.1f} GB",
        "Worker's limit": f"{memory_limit / 1e9:.1f} GB",
        "Its peak": f"{peak_bytes / 1e9:.2f} GB",
        "Restarted": "yes" if has_restarted else "no",
        "Test loss": str(Fit(loss, seconds)),
    }
    yield Row("A store larger than the worker's memory", cells)
