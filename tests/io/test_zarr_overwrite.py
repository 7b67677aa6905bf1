"""What other readers see after each step of an overwrite."""

import itertools
import multiprocessing
import os
import signal
import threading

import fsspec
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import distlearn as dl
from distlearn.data import layout
from distlearn.io.zarr.stores import RetryingStore

pytestmark = pytest.mark.filterwarnings(
    "ignore::zarr.errors.ZarrUserWarning", "ignore:An overwrite of"
)

CHUNK_ROWS = 4
OLD_VALUES = np.arange(1.0, 11.0)
METADATA_NAMES = ("zarr.json", ".zarray", ".zattrs", ".zmetadata")
TRANSFORMS = {
    "values": lambda values: values + 100,
    "shape": lambda values: values[:6] + 100,
    "dtype": lambda values: values.astype("i8") + 100,  # chunks of the same size in bytes
    "ndim": lambda values: values[:, None] + 100,
}


class ArrayFixture:
    """The array `y` in a consolidated group, with a handle from each library opened on it."""

    def __init__(self, url, storage_options, zarr_format, is_sharded=False):
        self.url, self.options, self.zarr_format = url, storage_options, zarr_format
        self.filesystem, self.root = fsspec.url_to_fs(url, **(storage_options or {}))
        encoding = (
            {"chunks": (2,), "shards": (CHUNK_ROWS,)} if is_sharded else {"chunks": (CHUNK_ROWS,)}
        )
        xr.Dataset({"y": ("n", OLD_VALUES)}).to_zarr(
            url, zarr_format=zarr_format, encoding={"y": encoding}, storage_options=storage_options
        )
        self.handles = self.open_handles()

    def open_handles(self):
        """Return a function for each library that reads the array through an open handle."""
        return [self.open_array(), self.open_group(), self.open_xarray(), self.open_tensorstore()]

    def open_array(self):
        array = zarr.open_array(f"{self.url}/y", mode="r", storage_options=self.options)
        return lambda rows: array[rows]

    def open_group(self):
        group = zarr.open_group(
            self.url, mode="r", use_consolidated=True, storage_options=self.options
        )
        return lambda rows: group["y"][rows]

    def open_xarray(self):
        options = {
            "chunks": None,
            "cache": False,
            "consolidated": True,
            "storage_options": self.options,
        }
        dataset = xr.open_dataset(self.url, engine="zarr", zarr_format=self.zarr_format, **options)
        return lambda rows: dataset["y"][rows].to_numpy()

    def open_tensorstore(self):
        kvstore = {"driver": "file", "path": f"{self.root}/y/"}
        if self.options:
            bucket, _, path = self.root.partition("/")
            kvstore = {"driver": "s3", "bucket": bucket, "path": f"{path}/y/"}
            kvstore |= {"endpoint": self.options["endpoint_url"], "aws_region": "eu-west-1"}
            kvstore |= {"aws_credentials": {"type": "environment"}}
        driver = "zarr" if self.zarr_format == 2 else "zarr3"
        array = tensorstore.open({"driver": driver, "kvstore": kvstore}).result()
        return lambda rows: array[rows].read().result()

    def read_array(self):
        return dl.read_zarr(self.url, "y", storage_options=self.options)

    def write_array(self, values):
        dl.write_zarr(values, f"{self.url}/y", overwrite=True, storage_options=self.options)

    def check_readers(self, new_values, later_handles):
        """Assert that each chunk is old, new or an error, and that old and new never mix."""
        assert self.read_array().compute().tolist() in (OLD_VALUES.tolist(), new_values.tolist())
        for read_rows in self.handles + later_handles:
            versions = set()
            for start in range(0, len(OLD_VALUES), CHUNK_ROWS):
                rows = slice(start, min(start + CHUNK_ROWS, len(OLD_VALUES)))
                try:
                    actual = read_rows(rows).tolist()
                except ValueError, RuntimeError, IndexError:
                    continue
                assert actual in (OLD_VALUES[rows].tolist(), new_values[rows].tolist())
                versions |= {actual == OLD_VALUES[rows].tolist()} if actual else set()
            assert len(versions) < 2

    def check_completed_write(self, new_values):
        handles = self.open_handles()
        self.check_readers(new_values, handles)
        if (new_values.shape, new_values.dtype) == (OLD_VALUES.shape, OLD_VALUES.dtype):
            handles += self.handles
        for read_rows in handles:
            assert_array_equal(read_rows(slice(None)), new_values, strict=True)
        self.filesystem.invalidate_cache()
        assert not self.filesystem.find(f"{self.root}/y/.unfinished")


def intercept_mutations(monkeypatch, callback):
    """Call `callback(store, key, value)` before each write, and with value None each deletion."""
    for name in ("set", "set_sync", "delete"):
        original = getattr(RetryingStore, name)

        def intercept_call(store, key, *value, original=original):
            callback(store, key, value[0].to_bytes() if value else None)
            return original(store, key, *value)

        monkeypatch.setattr(RetryingStore, name, intercept_call)


def overwrite_until_killed(url, storage_options, change, kill_step):
    steps, lock = itertools.count(), threading.Lock()

    def kill_at_step(*_):
        with lock:
            if next(steps) == kill_step:
                os.kill(os.getpid(), signal.SIGKILL)

    layout.MAX_BLOCK_ROWS = CHUNK_ROWS
    intercept_mutations(pytest.MonkeyPatch(), kill_at_step)
    values = TRANSFORMS[change](dl.read_zarr(url, "y", storage_options=storage_options))
    dl.write_zarr(values, f"{url}/y", overwrite=True, storage_options=storage_options)


@pytest.fixture
def store_root(request, tmp_path, monkeypatch):
    """The URL and storage options of a local directory or an S3 bucket."""
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", CHUNK_ROWS)
    if request.param == "local":
        return str(tmp_path), None
    return request.getfixturevalue("bucket"), request.getfixturevalue("s3_options")


def record_mutations(array, values):
    """Overwrite `array`, and return each key within the group with what was stored there."""
    mutations = []
    with pytest.MonkeyPatch.context() as patch:
        intercept_mutations(patch, lambda _, key, value: mutations.append((key, value)))
        array.write_array(values)
    return mutations


def apply_mutation(array, key, value):
    path = f"{array.root}/{key}"
    if value is not None:
        if not array.options:
            array.filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        array.filesystem.pipe_file(path, value)
    elif array.filesystem.exists(path):
        array.filesystem.rm_file(path)


@pytest.mark.parametrize(
    ("store_root", "zarr_format", "change"),
    [
        ("local", 3, "values"),
        ("local", 3, "ndim"),
        ("local", 2, "shape"),
        ("local", 2, "dtype"),
        ("s3", 3, "values"),
    ],
    indirect=["store_root"],
)
def test_readers_see_no_fill_value_after_any_step(store_root, zarr_format, change):
    (url, options), transform = store_root, TRANSFORMS[change]
    recorded = ArrayFixture(f"{url}/recorded", options, zarr_format)
    mutations = record_mutations(recorded, transform(recorded.read_array()))
    replayed = ArrayFixture(f"{url}/replayed", options, zarr_format)
    later_handles = []
    for key, value in mutations:
        apply_mutation(replayed, key, value)
        is_staged, is_metadata = ".unfinished" in key, key.endswith(METADATA_NAMES)
        if is_metadata and not is_staged:  # after any other step, a new handle equals the last
            later_handles = replayed.open_handles()
        if not is_staged or (is_metadata and value is None):
            replayed.check_readers(transform(OLD_VALUES), later_handles)
    replayed.check_completed_write(transform(OLD_VALUES))


@pytest.mark.parametrize("store_root", ["local"], indirect=True)
@pytest.mark.parametrize("change", ["values", "shape"])
def test_committed_array_survives_failed_write_and_is_republished(store_root, change):
    (url, options), new_values = store_root, TRANSFORMS[change](OLD_VALUES)
    mutations = record_mutations(ArrayFixture(f"{url}/recorded", options, 3), new_values)
    array = ArrayFixture(f"{url}/replayed", options, 3)
    for key, value in itertools.takewhile(lambda each: each[0] != "zarr.json", mutations):
        apply_mutation(array, key, value)
    with pytest.raises(ValueError, match="only strings"):
        array.write_array(np.array([None]))
    with pytest.warns(UserWarning, match="overwrite of .*y is unfinished"):
        assert_array_equal(array.read_array(), new_values)
    array.write_array(array.read_array())
    array.check_completed_write(new_values)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store_root", "zarr_format", "change", "is_sharded"),
    [
        *itertools.product(["local"], [2, 3], TRANSFORMS, [False]),
        ("local", 3, "values", True),
        ("local", 3, "shape", True),
        ("s3", 2, "values", False),
        ("s3", 3, "shape", False),
    ],
    indirect=["store_root"],
)
def test_readers_see_no_fill_value_after_sigkill(store_root, zarr_format, change, is_sharded):
    (url, options), new_values = store_root, TRANSFORMS[change](OLD_VALUES)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "distlearn.io.zarr.reading", "distlearn.io.zarr.writing", "s3fs"]
    )
    for kill_step in itertools.count():
        array = ArrayFixture(f"{url}/{kill_step}", options, zarr_format, is_sharded)
        arguments = array.url, options, change, kill_step
        process = context.Process(target=overwrite_until_killed, args=arguments)
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        array.check_readers(new_values, array.open_handles())
        array.write_array(new_values)
        array.check_completed_write(new_values)
    assert kill_step > 10
    array.check_completed_write(new_values)
