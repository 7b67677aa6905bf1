import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, get_worker

import distlearn as dl
from distlearn.data.dataset import BlockedDataset
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.utils.threads import is_on_worker
from tests.support import start_loopback_cluster

ROW_SUM = Reduction("row_sum/1", lambda block: (block.X.sum(),))
both_modes = pytest.mark.parametrize("reused", [True, False], ids=["resident", "streamed"])


@pytest.fixture(scope="module")
def shared_cluster():
    with start_loopback_cluster(processes=False, protocol="tcp://") as cluster:
        cluster.sync(cluster.workers[1].set_resources, license=1)
        yield cluster


def build_indicator_rows(predicate):
    """Return 24 lazy rows that are 1 if `predicate()` holds where they are computed."""
    source = da.zeros((24, 1), chunks=3)
    return source.map_blocks(lambda chunk: chunk + predicate(), meta=np.empty((0, 0)))


def sum_rows(X, reused=True):
    with Engine(BlockedDataset(X, keep_chunks=True), reused=reused) as engine:
        return engine.reduce(ROW_SUM)[0]


@both_modes
def test_configured_client_is_used(shared_cluster, reused):
    X = build_indicator_rows(is_on_worker)
    with Client(shared_cluster, set_as_default=False) as client:
        assert sum_rows(X, reused) == 0
        with dask.config.set(scheduler=client):
            assert sum_rows(X, reused) == 24


@both_modes
def test_configured_local_scheduler_overrides_default_client(shared_cluster, reused):
    with Client(shared_cluster):
        with dask.config.set(scheduler="threads"):
            assert sum_rows(build_indicator_rows(is_on_worker), reused) == 0
        with dask.config.set(scheduler="synchronous"):
            X = build_indicator_rows(lambda: threading.current_thread() is threading.main_thread())
            assert sum_rows(X, reused) == 24
        with ThreadPoolExecutor(2, "custom") as pool, dask.config.set(scheduler=pool):
            X = build_indicator_rows(lambda: threading.current_thread().name.startswith("custom"))
            assert sum_rows(X, reused) == 24


@both_modes
@pytest.mark.parametrize("annotation", ["resources", "workers"])
def test_layer_annotations_restrict_workers(shared_cluster, reused, annotation):
    address = shared_cluster.workers[1].address
    values = {"resources": {"license": 1}, "workers": [address]}
    with dask.annotate(**{annotation: values[annotation]}):
        X = build_indicator_rows(lambda: get_worker().address == address)
    with Client(shared_cluster):
        assert sum_rows(2 * X, reused) == 48


def test_annotated_store_is_read_through_its_layer(tmp_path):
    zarr.create_array(tmp_path, data=np.ones((8, 1)), chunks=(4, 1))
    with dask.annotate(retries=2):
        X = dl.read_zarr(tmp_path)
    tasks, _, annotations = BlockedDataset(X).build_load_tasks(id)
    assert tasks[0].dependencies
    assert {annotations["retries"][key] for key in tasks[0].dependencies} == {2}


def test_asynchronous_client_is_refused_except_from_another_thread(shared_cluster):
    async def run_engine():
        X = build_indicator_rows(is_on_worker)
        async with Client(shared_cluster.scheduler_address, asynchronous=True):
            with pytest.raises(RuntimeError, match=r"asynchronous=True.*asyncio\.to_thread"):
                sum_rows(X)
            return await asyncio.to_thread(sum_rows, X)

    assert asyncio.run(run_engine()) == 24
