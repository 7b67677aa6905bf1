"""Shards: a random order of all rows."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlearn.data import layout
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RowSubset
from distlearn.engine import shuffle
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.engine.shuffle import ShardLayout
from tests.clusters import start_threaded_cluster, wait_until

LIST_ROWS = Reduction("list_rows/1", lambda block: ([block.X[:, 0].astype(int).tolist()],))


def make_index_dataset(row_count, convert=np.asarray):
    return BlockedDataset(convert(np.arange(row_count, dtype=float)[:, None]))


def mask_rows(block):
    return block.X[:, 0] % 5 != 4


def read_epoch(engine, shard_count, epoch=0, seed=0):
    """Return the row indices in each shard."""
    shard_layout, shards = ShardLayout.from_dataset(engine.rows, shard_count), []
    for window in range(shard_layout.window_count):
        window_shards = shard_layout.list_shards(epoch * shard_layout.window_count + window, seed)
        assert len(window_shards) == shard_count
        with engine.shuffle_rows(window_shards, mask_rows) as reduce:
            shards += reduce(LIST_ROWS)[0]
    return shards


@given(
    row_count=st.integers(1, 700),
    block_rows=st.sampled_from([10, 97, 1000]),
    shard_bytes=st.sampled_from([1500, 10**6]),
    shard_count=st.sampled_from([1, 2, 8]),
    epoch=st.integers(0, 3),
    subset=st.sampled_from([RowSubset(), RowSubset(0.3, 1.0, 5)]),
)
def test_epoch_covers_each_selected_row_once(
    row_count, block_rows, shard_bytes, shard_count, epoch, subset
):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", block_rows)
        monkeypatch.setattr(shuffle, "MAX_SHARD_BYTES", shard_bytes)
        with Engine(make_index_dataset(row_count)) as engine:
            shards = read_epoch(engine.select_rows(subset), shard_count, epoch)
    is_selected = subset.compute_mask(0, row_count) & (np.arange(row_count) % 5 != 4)
    assert sorted(row for shard in shards for row in shard) == np.flatnonzero(is_selected).tolist()


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 100)
    monkeypatch.setattr(shuffle, "MAX_SHARD_BYTES", 20_000)


@pytest.mark.usefixtures("small_shards")
def test_batches_mix_sorted_rows_differently_in_each_epoch():
    with Engine(make_index_dataset(6400)) as engine:
        shards, next_epoch = read_epoch(engine, 2), read_epoch(engine, 2, epoch=1)
        assert read_epoch(engine, 2) == shards != read_epoch(engine, 2, seed=1)
    for shard in shards:
        assert len(shard) == pytest.approx(0.8 * 6400 / len(shards), rel=0.1)
        assert len(shard) * 24 <= shuffle.MAX_SHARD_BYTES
        assert len({row // 800 for row in shard[:100]}) == 8
        assert set(shard) not in map(set, next_epoch)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("is_resident", [True, False])
def test_cluster_builds_same_shards_and_releases_them(is_resident):
    with Engine(make_index_dataset(3200)) as engine:
        expected = read_epoch(engine, 2)
    dataset = make_index_dataset(3200, lambda X: da.from_array(X, chunks=100))
    with start_threaded_cluster() as client, Engine(dataset, reused=is_resident) as engine:
        engine.reduce(LIST_ROWS)
        tasks = client.cluster.scheduler.tasks

        def count_loaded_groups():
            stored = (key for key, task in list(tasks.items()) if task.state == "memory")
            return sum("load-blocks" in str(key) for key in stored)

        resident_count = count_loaded_groups()
        assert read_epoch(engine, 2) == expected
        engine.reduce(LIST_ROWS)
        wait_until(lambda: count_loaded_groups() == resident_count, timeout=10)
