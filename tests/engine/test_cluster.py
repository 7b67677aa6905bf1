import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import joblib
import numpy as np
import pytest
from distributed import Client, KilledWorker, Status, get_worker

import distlearn as dl
from distlearn.data import layout
from distlearn.data.dataset import BlockedDataset
from distlearn.engine import block_groups
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from tests.clusters import (
    build_small_model,
    get_model_bytes,
    is_cluster_empty,
    remove_worker,
    start_threaded_cluster,
    wait_until,
    write_store,
)

HOOKS = {}  # in-process workers read this


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 500)
    return write_store(tmp_path, 6000, 500)


def fit_with_callback(data, between_rounds):
    solver = dl.WaypointGradientDescent(
        max_runs=4, callback=lambda state: between_rounds(state["nit"]) and False
    )
    return get_model_bytes(build_small_model(solver).fit(*data))


def add_workers(client, count):
    expected_count = len(client.nthreads()) + count
    client.cluster.scale(len(client.cluster.worker_spec) + count)
    client.wait_for_workers(expected_count)


def run_hook(block):
    HOOKS["task"](block)
    return block


def count_rows(block):
    return (run_hook(block).row_count,)


def get_worker_address(block):
    return ([get_worker().address],)


def test_worker_loss_changes_no_bit(data, caplog):
    expected = fit_with_callback(data, lambda nit: None)
    with start_threaded_cluster(3) as client, ThreadPoolExecutor(1) as pool:
        replacements = []

        def replace_workers():
            wait_until(lambda: "no workers" in caplog.text)
            add_workers(client, 2)

        def remove_workers(nit):
            for address in list(client.nthreads())[: {1: 1, 2: 2}.get(nit, 0)]:
                remove_worker(client, address)
            if nit == 2:
                replacements.append(pool.submit(replace_workers))

        assert fit_with_callback(data, remove_workers) == expected
        replacements[0].result()
        wait_until(lambda: is_cluster_empty(client))


def test_blocks_are_rebalanced_over_busy_and_new_workers(data, monkeypatch):
    def count_blocks_per_worker():
        return np.unique(
            engine.reduce(Reduction("get_worker_address/1", get_worker_address))[0],
            return_counts=True,
        )[1].tolist()

    monkeypatch.setattr(block_groups, "MAX_GROUP_SIZE", 2)
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        start_threaded_cluster() as client,
        Engine(BlockedDataset(*data)) as engine,
    ):
        busy = client.submit(time.sleep, 0.5)
        count_blocks_per_worker()
        busy.result()
        assert count_blocks_per_worker() == count_blocks_per_worker() == [6, 6]
        add_workers(client, 1)
        assert count_blocks_per_worker() == [4, 4, 4]


@pytest.mark.parametrize("worker_count", [2, 3])
def test_streamed_tasks_are_balanced_despite_broadcast_value(data, worker_count):
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        start_threaded_cluster(worker_count),
        Engine(BlockedDataset(*data), reused=False) as engine,
    ):
        (workers,) = engine.reduce(
            Reduction("get_worker_address/1", lambda block, _: get_worker_address(block)),
            engine.broadcast_value("a constant"),
        )
    assert np.unique(workers, return_counts=True)[1].tolist() == [12 / worker_count] * worker_count


def test_round_survives_worker_loss_while_others_are_paused(data):
    def set_status(status):
        async def apply_status():
            survivor.status = status

        client.sync(apply_status)
        wait_until(lambda: scheduler.workers[survivor.address].status == status)

    def kill_worker(block):
        if get_worker() is lost_worker and lost_worker.address in scheduler.workers:
            set_status(Status.paused)
            remove_worker(client, lost_worker.address)
            set_status(Status.running)

    HOOKS["task"] = kill_worker
    with (
        dask.config.set({"distributed.worker.memory.pause": False}),
        start_threaded_cluster() as client,
        Engine(BlockedDataset(*data)) as engine,
    ):
        scheduler = client.cluster.scheduler
        lost_worker, survivor = client.cluster.workers.values()
        engine.reduce(Reduction("get_worker_address/1", get_worker_address))
        # With replicas, the lost worker's tasks stay ready.
        client.replicate(list(engine._runner.futures.values()))
        assert engine.reduce(Reduction("count_rows/1", count_rows)) == (6000,)
        assert list(scheduler.workers) == [survivor.address]


@pytest.fixture
def zero_failures_client():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        start_threaded_cluster(4) as client,
    ):
        yield client
        wait_until(lambda: is_cluster_empty(client))


def test_round_is_retried_after_killed_worker(data, zero_failures_client):
    def kill_worker_once(block):
        if block.start == 0 and len(zero_failures_client.cluster.scheduler.workers) == 4:
            remove_worker(zero_failures_client, get_worker().address)

    HOOKS["task"] = kill_worker_once
    with Engine(BlockedDataset(*data), run_hook) as engine:
        assert len(engine.reduce(Reduction("get_worker_address/1", get_worker_address))[0]) == 12
    assert len(zero_failures_client.nthreads()) == 3


def test_task_that_kills_every_worker_raises(data, zero_failures_client):
    HOOKS["task"] = lambda block: (
        block.start or remove_worker(zero_failures_client, get_worker().address)
    )
    with pytest.raises(KilledWorker), Engine(BlockedDataset(*data)) as engine:
        engine.reduce(Reduction("count_rows/1", count_rows))
    assert len(zero_failures_client.nthreads()) == 2


def test_lost_scattered_rows_are_named_in_error():
    with start_threaded_cluster() as client:
        rows = client.scatter(np.eye(9))
        X = da.from_delayed(rows, (9, 9), float)
        remove_worker(client, client.who_has(rows)[rows.key][0])
        with pytest.raises(ConnectionError, match="scattered to a worker that died"):
            build_small_model().fit(X, np.arange(9.0))


def test_interrupt_cancels_round_and_leaves_client_usable(data):
    started, resume_event = [], threading.Event()

    def send_interrupt(block):
        started.append(block.start)
        if len(started) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        resume_event.wait(60)

    HOOKS["task"] = send_interrupt
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_threaded_cluster(1) as client:
        with pytest.raises(KeyboardInterrupt), Engine(BlockedDataset(*data)) as engine:
            engine.reduce(Reduction("count_rows/1", count_rows))
        signal.signal(signal.SIGINT, previous)
        (worker,) = client.cluster.workers.values()
        wait_until(lambda: not client.cluster.scheduler.tasks and not worker.state.ready)
        resume_event.set()
        wait_until(lambda: is_cluster_empty(client))
        assert len(started) == 6  # the blocks of the one task that had begun
        assert build_small_model().fit(*data).converged_


def test_cluster_is_empty_after_fit_or_failure(data):
    X, y = data
    with start_threaded_cluster() as client:
        build_small_model().fit(X, y).score(X, y)
        wait_until(lambda: is_cluster_empty(client))
        with pytest.raises(ValueError, match="NaN") as failure:  # which holds the fit's frames
            build_small_model().fit(X, y * np.nan)
        wait_until(lambda: is_cluster_empty(client))
        assert failure.traceback


def test_engine_submits_nothing_before_first_round(data):
    with start_threaded_cluster() as client:
        engine = Engine(BlockedDataset(*data))
        engine.broadcast_value("a constant")
        assert client.submit(int).result() == 0
        assert engine.resident
        assert client.cluster.scheduler.n_tasks == 1


def test_fits_share_a_client_and_nest_in_tasks(data):
    def fit_model(alpha):
        return get_model_bytes(build_small_model(alpha=alpha).fit(*data))

    alphas = [1e-4, 1e-3, 1e-2]
    expected = list(map(fit_model, alphas))
    with start_threaded_cluster() as client:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(fit_model, alphas)) == expected
        # More fits than threads, so they finish only if they secede while waiting.
        with joblib.parallel_config("dask"):
            assert joblib.Parallel(3)(map(joblib.delayed(fit_model), alphas)) == expected
        wait_until(lambda: is_cluster_empty(client))


@pytest.mark.parametrize("when", ["in a round", "between rounds"])
def test_lost_scheduler_raises(data, when):
    def disconnect(block=None):
        if not block or block.start == 0:
            scheduler.loop.add_callback(scheduler.stop)
            scheduler.loop.add_callback(scheduler.client_comms[client.id].abort)

    HOOKS["task"] = disconnect
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        start_threaded_cluster(1) as owner,
        Client(owner.scheduler.address) as client,
    ):
        scheduler = owner.cluster.scheduler
        with Engine(BlockedDataset(*data)) as engine:
            engine.reduce(Reduction("get_worker_address/1", get_worker_address))
            if when == "between rounds":
                disconnect()
                wait_until(lambda: client.status != "running")
            with pytest.raises(ConnectionError, match="scheduler was lost"):
                engine.reduce(Reduction("count_rows/1", count_rows))
