import functools
import operator
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

import distlearn as dl
from distlearn.data import layout
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RowSubset
from distlearn.engine.cluster import MAX_IDLE_ROUNDS
from distlearn.engine.engine import MAX_COPIED_BYTES, SCAN_WINDOW, Engine
from distlearn.engine.placement import assign_keys_to_workers
from distlearn.engine.reduction import Reduction, Scan
from distlearn.engine.runners import LocalRunner
from distlearn.io.zarr.chunks import ChunkReader
from distlearn.utils.partitions import compute_spans
from distlearn.utils.threads import limit_blas_threads, map_in_threads
from tests.clusters import (
    build_small_model,
    get_model_bytes,
    is_cluster_empty,
    start_threaded_cluster,
    wait_until,
    write_store,
)

EVENTS = []  # in-process workers write here


@pytest.fixture(params=["threads", "cluster"])
def any_scheduler(request):
    if request.param == "threads":
        yield
    else:
        with start_threaded_cluster():
            yield


def build_range_dataset(block_count):
    return BlockedDataset(da.arange(4.0 * block_count, chunks=4)[:, None], keep_chunks=True)


def sum_block(block, *weights):
    return (block.X.sum() * np.prod([each[0] for each in weights]),)


WEIGHTED_SUM = Reduction("weighted_sum/1", sum_block)


def nest_results(*parts):
    return parts


def get_start_row(block):
    return block.start


@given(st.integers(1, 150), st.sampled_from([2, 3, 4, 16]), st.integers(1, 9), st.booleans())
def test_tree_depends_only_on_block_count(block_count, fan_in, slot_count, resident):
    def pair_leaves(leaves):
        half = 2 ** ((len(leaves) - 1).bit_length() - 1)
        return (
            leaves[0]
            if len(leaves) == 1
            else (pair_leaves(leaves[:half]), pair_leaves(leaves[half:]))
        )

    def build_tree(leaves):
        """Complete subtrees, largest first, are combined from the left."""
        sizes = [2**bit for bit in reversed(range(8)) if len(leaves) >> bit & 1]
        return functools.reduce(
            nest_results, (pair_leaves(leaves[a:b]) for a, b in compute_spans(sizes))
        )

    with (
        mock.patch.object(LocalRunner, "count_task_slots", return_value=slot_count),
        Engine(build_range_dataset(block_count), reused=resident) as engine,
    ):
        actual = engine.reduce(
            Reduction("get_start_row/1", get_start_row, nest_results, fan_in=fan_in)
        )
    assert actual == build_tree(range(0, 4 * block_count, 4))


@pytest.mark.parametrize("block_count", [5, 70])
def test_batches_cover_every_row_once(block_count):
    with Engine(build_range_dataset(block_count)) as engine:
        parts = [
            engine.reduce(WEIGHTED_SUM, batch=RowSubset(i / 4, (i + 1) / 4, 7))[0] for i in range(4)
        ]
    assert min(parts) > 0
    assert sum(parts) == sum(range(4 * block_count))


@pytest.mark.parametrize("block_count", [8, 66])
def test_results_are_identical_on_all_schedulers(tmp_path, monkeypatch, block_count):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 66_000 // block_count)
    X, y = write_store(tmp_path, 66_000, 66_000 // block_count)
    assert BlockedDataset(X, y).block_count == block_count

    def fit_both_modes():
        for resident in (True, False):
            monkeypatch.setattr(Engine, "_fits_in_memory", lambda _, fits=resident: fits)
            yield tuple(
                get_model_bytes(build_small_model(solver).fit(X, y)) for solver in ("sgd", "direct")
            )

    results = set(fit_both_modes())
    for worker_count in (1, 3):
        with start_threaded_cluster(worker_count):
            results.update(fit_both_modes())
    assert len(results) == 1


def test_results_are_identical_on_worker_processes(tmp_path, monkeypatch, request):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 1000)
    X, y = write_store(tmp_path, 5000, 1000)
    expected = get_model_bytes(build_small_model().fit(X, y))
    request.getfixturevalue("client")
    assert get_model_bytes(build_small_model().fit(X, y)) == expected


@pytest.mark.parametrize(("resident", "reads"), [(True, 1), (False, 3)])
def test_chunks_are_read_once_per_load(any_scheduler, tmp_path, monkeypatch, resident, reads):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 20)
    zarr.create_array(tmp_path, data=np.ones((120, 2)), chunks=(10, 2))
    rows, keys, read = BlockedDataset(dl.read_zarr(tmp_path)), [], zarr.storage.LocalStore.get_sync

    def record_read(store, key, **options):
        if not options.get("byte_range"):  # the check for changes reads only a prefix
            keys.append(key)
        return read(store, key, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get_sync", record_read)
    with Engine(rows, reused=resident) as engine:
        assert [engine.reduce(WEIGHTED_SUM) for _ in range(3)] == [(240,)] * 3
    chunks = Counter(key for key in keys if key.startswith("c/"))
    assert chunks == {f"c/{i}/0": reads for i in range(12)}


@pytest.mark.parametrize(("block_count", "task_count"), [(2, 2), (16, 2), (40, 6), (160, 20 + 2)])
def test_round_has_one_task_per_block_group(block_count, task_count):
    with start_threaded_cluster() as client, Engine(build_range_dataset(block_count)) as engine:
        engine.reduce(WEIGHTED_SUM)
        before = client.cluster.scheduler.n_tasks
        assert engine.reduce(WEIGHTED_SUM) == (sum(range(4 * block_count)),)
        assert client.cluster.scheduler.n_tasks - before == task_count


def test_constants_and_large_arguments_are_sent_once():
    weights = np.full(MAX_COPIED_BYTES // 8 // 2, 2.0)
    with start_threaded_cluster() as client, Engine(build_range_dataset(40)) as engine:
        constant = engine.broadcast_value(np.full(10**6, 3.0))
        engine.reduce(WEIGHTED_SUM, constant)
        sent = client.scheduler_comm.byte_count
        assert engine.reduce(WEIGHTED_SUM, constant, weights) == (6 * sum(range(160)),)
        assert client.scheduler_comm.byte_count - sent < 1.2 * weights.nbytes


def test_broadcast_value_is_released_when_idle_and_resent_on_use():
    def count_broadcasts():
        return sum(
            str(key).startswith("distlearn-broadcast") for key in client.cluster.scheduler.tasks
        )

    with start_threaded_cluster() as client, Engine(build_range_dataset(4)) as engine:
        value = (2.0,)
        handle = engine.broadcast_value(value)
        assert engine.broadcast_value(value) is handle
        assert engine.reduce(WEIGHTED_SUM, handle) == (240,)
        for factor in range(3 * MAX_IDLE_ROUNDS):
            assert engine.reduce(WEIGHTED_SUM, engine.broadcast_value([factor])) == (120 * factor,)
        for _ in range(MAX_IDLE_ROUNDS + 1):
            engine.reduce(WEIGHTED_SUM)
        wait_until(lambda: count_broadcasts() == 0)
        assert engine.reduce(WEIGHTED_SUM, handle) == (240,)
        assert count_broadcasts() == 1


def test_streaming_task_holds_one_block_at_a_time(tmp_path, monkeypatch):
    def record_read(*arguments):
        EVENTS.append(1)
        return original_read(*arguments)

    EVENTS.clear()
    original_read = ChunkReader.read_rows
    monkeypatch.setattr(ChunkReader, "read_rows", record_read)
    zarr.create_array(tmp_path, data=np.ones((64, 1)), chunks=(4, 1))
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 4)
    rows = BlockedDataset(dl.read_zarr(tmp_path))
    with start_threaded_cluster(1) as client, Engine(rows, reused=False) as engine:
        assert len(engine.reduce(Reduction("record_visit/1", record_visit, operator.add), ())) == 16
        assert client.cluster.scheduler.n_tasks == 2
    assert EVENTS == [1, -1] * 16


def test_persisted_input_is_used_and_not_released():
    with start_threaded_cluster() as client:
        X = da.ones((40, 2), chunks=(4, 1)).persist()
        for resident in (True, False):
            with Engine(BlockedDataset(X, keep_chunks=True), reused=resident) as engine:
                assert engine.reduce(WEIGHTED_SUM) == engine.reduce(WEIGHTED_SUM) == (80,)
        assert X.sum().compute() == 80
        del X, engine
        wait_until(lambda: is_cluster_empty(client))


def record_load(chunk):
    EVENTS.append(1)
    return chunk


def record_visit(block, state):
    EVENTS.append(-1)
    return *state, block.start // 4


@pytest.mark.parametrize("resident", [True, False])
def test_scan_keeps_order_and_bounds_prefetching(any_scheduler, resident):
    EVENTS.clear()
    X = da.ones((200, 1), chunks=4).map_blocks(record_load, meta=np.empty((0, 0)))
    order = np.random.default_rng(0).permutation(50)
    with Engine(BlockedDataset(X, keep_chunks=True), reused=resident) as engine:
        assert engine.scan(Scan("record_visit/1", record_visit), (), order=order) == tuple(order)
        assert engine.scan(Scan("record_visit/1", record_visit), "initial", order=[]) == "initial"
    assert EVENTS.count(1) == 50
    assert resident or np.cumsum(EVENTS).max() <= SCAN_WINDOW


@given(
    st.integers(0, 60),
    st.dictionaries(st.sampled_from("abcde"), st.integers(1, 8), min_size=1),
    st.dictionaries(st.integers(0, 59), st.lists(st.sampled_from("abcdef"), max_size=2)),
)
def test_assignment_is_proportional_to_threads_and_stable(block_count, threads, holders):
    workers = assign_keys_to_workers(range(block_count), holders, threads)
    assert sorted(workers) == list(range(block_count))
    counts = Counter(workers.values())
    for worker, count in threads.items():
        assert abs(counts[worker] - block_count * count / sum(threads.values())) < 1
    assert (
        assign_keys_to_workers(range(block_count), {b: [w] for b, w in workers.items()}, threads)
        == workers
    )


def find_extra_threads(_):
    """Return the extra threads that nested tasks, BLAS and scikit-learn may use."""

    def inspect_threads(_):
        pools = [each for each in threadpool_info() if "scikit_learn" in each["filepath"]]
        pools += [each for each in threadpool_info() if each["user_api"] == "blas"]
        return threading.get_ident(), max(each["num_threads"] for each in pools)

    return set(map_in_threads(inspect_threads, range(4))) - {(threading.get_ident(), 1)}


def test_tasks_start_no_nested_threads():
    before = threadpool_info()
    assert not any(map_in_threads(find_extra_threads, range(2)))
    with start_threaded_cluster() as client:
        assert not client.submit(find_extra_threads, None).result()
    assert all(library in threadpool_info() for library in before)


def test_blas_limit_is_restored_by_last_exiting_thread():
    before, limit = threadpool_info(), limit_blas_threads()
    with ThreadPoolExecutor(1) as other:
        with limit_blas_threads():
            other.submit(limit.__enter__).result()
        assert {
            each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"
        } == {1}
        other.submit(limit.__exit__, None, None, None).result()
        assert threadpool_info() == before
