"""The overhead of a reduction round, and a projection from it to a billion rows.

The blocks are tiny, so all of the time is overhead. The driver, the scheduler and the two workers
are separate processes.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import zarr
from distributed import Client

from benchmarks.cases.decoding import measure_read_seconds
from benchmarks.cases.scaling import measure_kernel_seconds
from benchmarks.problem import Problem
from benchmarks.results import Row, format_seconds
from benchmarks.runner import Runner
from distlearn import read_zarr

# Lazy, so that the other cases also run against a release with other internals.
lazy from distlearn.data import layout
lazy from distlearn.data.block import Block
lazy from distlearn.data.dataset import BlockedDataset
lazy from distlearn.engine.engine import Engine
lazy from distlearn.engine.reduction import Reduction

BLOCK_ROW_COUNT, COEFFICIENT_COUNT = 8, 1025
COUNTERS = "Tasks", "Wall, ms", "Driver, CPU ms", "Scheduler, CPU ms", "Workers, CPU ms", "Sent, kB"
BILLION = 10**9

CLUSTER_SCRIPT = """
import sys
from distributed import LocalCluster
with LocalCluster(
    n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
) as cluster:
    print(cluster.scheduler_address, flush=True)
    sys.stdin.read()
"""


def time_rounds(runner: Runner) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory(dir=runner.directory) as directory,
        mock.patch.object(layout, "MAX_BLOCK_ROWS", BLOCK_ROW_COUNT),
        start_cluster_process() as client,
    ):
        for block_count in [16, 100] if runner.quick else [16, 100, 1000, 10_000]:
            store = Path(directory, f"{block_count}.zarr")
            data = np.ones((block_count * BLOCK_ROW_COUNT, 4), "float32")
            zarr.create_array(store, data=data, chunks=(BLOCK_ROW_COUNT, 4))
            for mode in ("resident", "streamed"):
                counters = _measure_round(client, store, block_count, mode == "resident")
                cells = {"Blocks": f"{block_count:,}", "Mode": mode}
                cells |= {name: f"{value:,.0f}" for name, value in counters.items()}
                yield Row("The cost of a round", cells)
    # The last round was the largest, and streamed.
    scheduler_seconds_per_block = counters["Scheduler, CPU ms"] / 1e3 / block_count
    yield from _project_pass_time(runner.make_problem(2_000_000), scheduler_seconds_per_block)


@contextmanager
def start_cluster_process() -> Iterator[Client]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", CLUSTER_SCRIPT], **pipes) as process,
        Client(process.stdout.readline().strip()) as client,
    ):
        yield client


def _measure_round(client: Client, store: Path, block_count: int, is_resident: bool) -> dict:
    def map_block(block: Block, constant: np.ndarray, coefficients: np.ndarray) -> tuple:
        """Local, so that it is pickled by value and the cluster imports no benchmark module."""
        return block.row_count, coefficients + constant[0]

    reduction, round_count = Reduction("sums/1", map_block), max(2, 400 // block_count)
    with Engine(BlockedDataset(read_zarr(store)), reused=is_resident) as engine:
        assert (engine.rows.block_count, engine.resident) == (block_count, is_resident)
        constant = engine.broadcast_value(np.zeros(32 * COEFFICIENT_COUNT))
        arguments = constant, np.zeros(COEFFICIENT_COUNT)
        engine.reduce(reduction, *arguments)
        before = read_counters(client)
        for _ in range(round_count):
            engine.reduce(reduction, *arguments)
        return dict(zip(COUNTERS, (read_counters(client) - before) / round_count, strict=True))


def read_counters(client: Client) -> np.ndarray:
    """Return the running totals of the `COUNTERS`."""
    task_count, scheduler_time = client.run_on_scheduler(
        lambda dask_scheduler: (dask_scheduler.n_tasks, time.process_time())
    )
    worker_time = sum(client.run(time.process_time).values())
    seconds = np.array([time.perf_counter(), time.process_time(), scheduler_time, worker_time])
    return np.array([task_count, *1e3 * seconds, client.scheduler_comm.byte_count / 1e3])


def _project_pass_time(problem: Problem, scheduler_seconds_per_block: float) -> Iterator[Row]:
    """In a streamed pass the kernel and the decoding are parallel, and the scheduler is serial."""
    dataset = problem.dataset
    row_bytes = 4 * dataset.column_count
    block_count = -(-BILLION // layout.select_block_row_count(BILLION, row_bytes))
    scheduler_seconds = block_count * scheduler_seconds_per_block
    measured_seconds = measure_read_seconds(dataset) + measure_kernel_seconds(problem)
    worker_seconds = measured_seconds * BILLION / dataset.row_count
    shape = problem.replace_dataset(row_count=BILLION)
    for thread_count in (8, 32, 128, 512):
        seconds = max(worker_seconds / thread_count, scheduler_seconds)
        cells = {
            "Worker threads": str(thread_count),
            "Kernel and decoding": format_seconds(worker_seconds / thread_count),
            "Scheduler": format_seconds(scheduler_seconds),
            "One pass": format_seconds(seconds),
            "Storage must deliver": f"{BILLION * row_bytes / seconds / 1e9:.0f} GB/s",
        }
        yield Row(f"A projection, not run: {shape}, in {block_count:,} blocks", cells)
