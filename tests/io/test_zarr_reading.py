import asyncio
import json
import os
import pickle
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import accuracy_score
from zarr import codecs
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

import distlearn as dl
from distlearn.data.dataset import BlockedDataset
from distlearn.engine.engine import Engine
from tests.data_support import (
    TABLE,
    build_classifier,
    build_regressor,
    create_zarr_array,
    load_block,
    read_files,
)

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

SHARDED = {"chunks": (50, 2), "shards": (100, 4)}
LAYOUTS = {
    "default": {},
    "split columns": {"chunks": (60, 4)},
    "one huge chunk": {"chunks": (1000, 10)},
    "shards": SHARDED,
    "index first": {
        "chunks": (100, 6),
        "serializer": codecs.ShardingCodec(chunk_shape=(25, 3), index_location="start"),
        "compressors": None,
    },
    "compressed shards": {
        "chunks": (100, 6),
        "serializer": codecs.ShardingCodec(chunk_shape=(25, 3)),
    },
    "raw": {"chunks": (60, 4), "compressors": None},
    "blosc": {"chunks": (60, 4), "compressors": codecs.BloscCodec()},
    "gzip and checksum": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
    "lzma": {"chunks": (60, 4), "compressors": zarr.codecs.numcodecs.LZMA()},
    "big-endian": {"chunks": (60, 4), "serializer": codecs.BytesCodec(endian="big")},
    "transposed": {"filters": [codecs.TransposeCodec(order=(1, 0))], **SHARDED},
    "dotted keys": {"chunks": (60, 4), "chunk_key_encoding": {"name": "default", "separator": "."}},
    "format 2": {"zarr_format": 2, "chunks": (60, 4), "fill_value": None},
    "format 2, Fortran": {"zarr_format": 2, "chunks": (60, 4), "order": "F"},
    "format 2, filtered and nested": {
        "zarr_format": 2,
        "chunks": (60, 4),
        "filters": [numcodecs.Shuffle(4)],
        "compressors": numcodecs.Blosc(),
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_same_rows(tmp_path, layout):
    X = dl.read_zarr(create_zarr_array(tmp_path, **LAYOUTS[layout]))
    assert_array_equal(X.compute(), TABLE, strict=True)
    assert_array_equal(X.reader(55, 201), TABLE[55:201])


@given(
    shape=st.lists(st.integers(0, 9), min_size=1, max_size=3),
    sharded=st.booleans(),
    data=st.data(),
)
def test_row_range_matches_numpy_on_any_grid(tmp_path_factory, shape, sharded, data):
    values = 1 + np.arange(np.prod(shape)).reshape(shape)
    chunks = tuple(data.draw(st.integers(2, 5)) for _ in shape)
    shards = tuple(2 * size for size in chunks) if sharded else None
    path = create_zarr_array(tmp_path_factory.mktemp("grid"), values, chunks=chunks, shards=shards)
    axis = data.draw(st.integers(0, len(shape) - 1))
    start, stop = sorted(data.draw(st.integers(0, shape[axis])) for _ in range(2))
    X, expected = dl.read_zarr(path, rows=axis), np.moveaxis(values, axis, 0)
    assert_array_equal(X.compute(), expected, strict=True)
    assert_array_equal(X.reader(start, stop), expected[start:stop])


@pytest.mark.parametrize("dtype", [">f4", ">i2", "f2", "u1", "i8", "?"])
def test_dtypes_give_same_model(tmp_path, dtype):
    X, y = np.floor(np.abs(TABLE) * 60), TABLE[:, 0]  # squares overflow float16 and uint8
    features = zarr.open_array(
        create_zarr_array(tmp_path / "X", X.astype(dtype), zarr_format=2), mode="r"
    )
    column = zarr.open_array(
        create_zarr_array(tmp_path / "y", y[:, None], chunks=(70, 1)), mode="r"
    )
    X = X.astype(dtype).astype(float)
    expected = build_regressor().fit(X, y).predict(X)
    assert_allclose(build_regressor().fit(features, column).predict(features), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["T", "U5", bool])
def test_label_dtypes_work_with_scikit_learn(tmp_path, zarr_format, dtype):
    labels = np.where(TABLE[:, 0] > 0, "große", "").astype(dtype)
    y = dl.read_zarr(create_zarr_array(tmp_path, labels, chunks=(60,), zarr_format=zarr_format))
    model = build_classifier().fit(TABLE, y)
    assert model.classes_.tolist() == np.unique(labels).tolist()
    assert accuracy_score(y.compute(), model.predict(TABLE)) == model.score(TABLE, y) > 0.7


def test_tiny_chunks_take_one_task_per_block(tmp_path):
    zarr.create_array(tmp_path, shape=(500_000, 4), chunks=(10, 4), dtype="f4")
    X = dl.read_zarr(tmp_path, missing_chunks="fill")
    tasks, graph, _ = BlockedDataset(X).build_load_tasks(lambda block: block)
    assert (len(X.dask), len(tasks), graph) == (16, 16, {})
    assert len(pickle.dumps(X.reader)) < 2000


@pytest.mark.slow
def test_fifty_thousand_chunks_give_the_same_model(tmp_path):
    X = np.tile(TABLE, (400, 1))
    model = build_regressor().fit(
        dl.read_zarr(create_zarr_array(tmp_path, X, chunks=(2, 6))), X[:, 0]
    )
    assert_allclose(
        model.predict(TABLE), build_regressor().fit(X, X[:, 0]).predict(TABLE), atol=1e-3
    )


def test_huge_chunk_is_decoded_once_for_all_blocks(tmp_path):
    values = np.ones((200_000, 1), np.float32)
    tasks, graph, _ = BlockedDataset(
        dl.read_zarr(create_zarr_array(tmp_path, values, chunks=values.shape))
    ).build_load_tasks(id)
    assert (len(tasks), len(graph)) == (16, 1)


def test_store_specifications_give_same_rows(tmp_path):
    group = zarr.open_group(tmp_path / "d", mode="w")
    group.create_array("in/X", data=TABLE)
    archive = shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d")
    memory = MemoryStore()
    create_zarr_array(memory, name="in/X")
    stores = [tmp_path / "d", f"file://{tmp_path}/d", archive, f"zip::{archive}", ZipStore(archive)]
    stores += [group, group.store, WrapperStore(group.store), memory]
    for store in stores:
        assert_array_equal(dl.read_zarr(store, "in/X"), TABLE)
    for store in (group["in/X"], tmp_path / "d/in/X"):
        assert_array_equal(dl.read_zarr(store), TABLE)


def test_memory_store_is_not_copied_into_every_task():
    values = np.random.default_rng(0).random((100_000, 1))
    X = dl.read_zarr(zarr.create_array({}, data=values, chunks=(10_000, 1)))
    assert max(len(pickle.dumps(task)) for task in X.dask.values()) < values.nbytes / 2


def test_writable_zip_store_is_not_truncated(tmp_path):
    with ZipStore(tmp_path / "d.zip", mode="w") as store:
        array = zarr.create_array(store, data=TABLE)
    assert_array_equal(pickle.loads(pickle.dumps(dl.read_zarr(array))), TABLE)


def test_name_list_stacks_named_columns(tmp_path):
    create_zarr_array(tmp_path / "age", np.arange(1, 251, dtype="i2"), chunks=(33,))
    create_zarr_array(tmp_path / "position", TABLE[:, :2], chunks=(100, 1))
    X = dl.read_zarr(tmp_path, ["age", "position"])
    assert_array_equal(X, np.column_stack([np.arange(1, 251), TABLE[:, :2]]))
    model = build_regressor().fit(X, TABLE[:, 0])
    assert model.feature_names_in_.tolist() == ["age", "position_0", "position_1"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(dl.read_zarr(tmp_path, ["position", "age"]))


def test_stacking_error_names_arrays(tmp_path):
    create_zarr_array(tmp_path / "a", TABLE[:, 0])
    create_zarr_array(tmp_path / "short", TABLE[:9, 0])
    create_zarr_array(tmp_path / "city", np.full(250, "Oslo").astype("T"))
    for names, message in [
        (["a", "short"], "'short': \\(9,"),
        (["a", "city"], "'city'"),
        ([], "one or"),
    ]:
        with pytest.raises(ValueError, match=message):
            dl.read_zarr(tmp_path, names)


def test_unknown_name_lists_arrays_and_creates_nothing(tmp_path):
    group = zarr.open_group(tmp_path / "d", mode="w")
    group.create_array("X", data=TABLE)
    group.create_array("more/y", data=TABLE)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileNotFoundError, match=r"no array 'x'.*\['X', 'more/y'\]"):
        dl.read_zarr(tmp_path / "d", "x")
    with pytest.raises(ValueError, match=r"is a group.*\['X', 'more/y'\]"):
        dl.read_zarr(tmp_path / "d")
    with pytest.raises(FileNotFoundError, match="omit the name"):
        dl.read_zarr(tmp_path / "d/X", "X")
    for typo in (tmp_path / "typo", tmp_path / "typo.zip", LocalStore(tmp_path / "typo")):
        with pytest.raises(FileNotFoundError, match=r"no Zarr array at .*typo"):
            dl.read_zarr(typo, "X")
    with pytest.raises(ValueError, match="missing_chunks must be"):
        dl.read_zarr(tmp_path / "d", "X", missing_chunks="zero")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "layout", [{"chunks": (50, 6)}, {"chunks": (50, 6), "zarr_format": 2}, SHARDED]
)
def test_absent_chunk_raises_unless_filled(tmp_path, layout):
    values = TABLE.copy()
    values[150:200] = 0  # which Zarr omits, also from a shard
    path = create_zarr_array(tmp_path / "features", values, **layout)
    message = r'features.* rows 150:200 .*absent.*lost.*omitted.*missing_chunks="fill"'
    with pytest.raises(ValueError, match=message):
        dl.read_zarr(path).compute()
    with pytest.raises(ValueError, match=message):
        build_regressor().fit(zarr.open_array(path, mode="r"), TABLE[:, 0])
    assert_array_equal(dl.read_zarr(path, missing_chunks="fill"), values)


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("dtype", ["f4", "?", "T", "u1", "U3", "m8[s]"])
def test_absent_chunk_is_detected_in_compressed_shard(tmp_path, dtype):
    values = np.ones(250).astype(dtype)
    inner = [codecs.VLenUTF8Codec() if dtype == "T" else codecs.BytesCodec()]
    layout = {"chunks": (100,), "serializer": codecs.ShardingCodec(chunk_shape=(25,), codecs=inner)}
    assert_array_equal(
        dl.read_zarr(create_zarr_array(tmp_path, values, **layout)).compute(), values
    )
    array = zarr.open_array(tmp_path)
    array[125:150] = np.full(25, array.fill_value, dtype)
    with pytest.raises(ValueError, match=r"rows 100:200 .*absent"):
        dl.read_zarr(tmp_path).compute()


def test_deleted_shard_is_reported_absent(tmp_path):
    (create_zarr_array(tmp_path, **SHARDED) / "c/2/1").unlink()
    with pytest.raises(ValueError, match=r"rows 200:250 .*c/2/1.*absent"):
        dl.read_zarr(tmp_path).compute()


@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.99])
@pytest.mark.parametrize(
    "layout", ["split columns", "raw", "blosc", "lzma", "shards", "index first"]
)
def test_truncated_chunk_raises_even_when_filling(tmp_path, layout, retained_fraction):
    noise = np.random.default_rng(0).integers(2**32, size=(250, 6), dtype="u4")
    file = create_zarr_array(tmp_path / "features", noise, **LAYOUTS[layout]) / "c/1/0"
    os.truncate(file, int(retained_fraction * file.stat().st_size))
    with pytest.raises(ValueError, match=r"features.* rows (60:120|1\d\d:\d+) .*damaged"):
        dl.read_zarr(tmp_path / "features", missing_chunks="fill").compute()


@pytest.mark.parametrize("change", ["in place", "other values", "other chunks", "last rows"])
def test_store_rewritten_after_opening_raises(tmp_path, change):
    X = dl.read_zarr(create_zarr_array(tmp_path, chunks=(60, 4)))
    if change == "in place":
        zarr.open_array(tmp_path)[:] = -TABLE
    elif change == "last rows":
        zarr.open_array(tmp_path)[200:] = 1
    else:
        chunks = (120, 2) if change == "other chunks" else (60, 4)
        create_zarr_array(
            tmp_path, TABLE + (change == "other values"), chunks=chunks, overwrite=True
        )
    with pytest.raises(RuntimeError, match="changed since it was opened"):
        load_block(X)


def test_store_rewritten_during_streaming_fit_raises(tmp_path):
    X = dl.read_zarr(
        create_zarr_array(tmp_path, np.arange(1.0, 100_001)[:, None], chunks=(10_000, 1))
    )
    with Engine(BlockedDataset(X), reused=False) as engine:
        assert engine.take_rows(np.array([50_000])).X == 50_001
        zarr.open_array(tmp_path)[:] = 7
        with pytest.raises(RuntimeError, match="changed since it was opened"):
            engine.take_rows(np.array([50_000]))


def test_stale_handles_and_consolidated_metadata_are_ignored(tmp_path):
    create_zarr_array(tmp_path, name="X", chunks=(60, 4))
    zarr.consolidate_metadata(tmp_path)
    stale = zarr.open_group(tmp_path, mode="r")["X"]
    zarr.open_array(tmp_path / "X").append(TABLE)
    for X in (stale, dl.read_zarr(tmp_path, "X")):
        assert_array_equal(load_block(X).X, np.vstack([TABLE, TABLE]))


def test_assignment_to_lazy_array_is_applied(tmp_path):
    X = dl.read_zarr(create_zarr_array(tmp_path))
    before = read_files(tmp_path)
    X[:, 0] = 7
    assert (load_block(X).X[:, 0] == 7).all()
    assert read_files(tmp_path) == before


def test_store_rewritten_between_fits_is_reread(tmp_path, client):
    persisted = dl.read_zarr(create_zarr_array(tmp_path)).persist()
    assert_array_equal(load_block(persisted).X, TABLE)
    reopened = dl.read_zarr(create_zarr_array(tmp_path, -TABLE, overwrite=True))
    assert_array_equal(reopened.compute(), -TABLE)
    assert_array_equal(load_block(reopened).X, -TABLE)


def test_relative_paths_resolve_on_workers(tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.make_archive("X", "zip", create_zarr_array("X"))
    for X in (dl.read_zarr("X"), dl.read_zarr("X.zip"), zarr.open_array("X", mode="r")):
        assert_array_equal(load_block(X).X, TABLE)


@pytest.mark.parametrize("name", ["X", "X.zip"])
def test_store_inaccessible_to_workers_raises(tmp_path, client, name):
    shutil.make_archive(tmp_path / "X", "zip", create_zarr_array(tmp_path / "X", np.zeros((9, 2))))
    X = dl.read_zarr(tmp_path / name, missing_chunks="fill")
    (tmp_path / name).rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match=r"cannot be seen from .* Every worker"):
        load_block(X)


def test_irregular_chunk_grid_is_rejected(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path, shape=(9,), chunks=[[2, 7]], dtype="f4")
    with pytest.raises(ValueError, match="rectilinear chunk grid"):
        dl.read_zarr(tmp_path)


@pytest.mark.parametrize("codec", [zarr.codecs.ZstdCodec(), zarr.codecs.BloscCodec()])
@pytest.mark.parametrize("row_count", [30_000, 50_000])
def test_large_chunk_of_wrong_length_is_reported_damaged(tmp_path, codec, row_count):
    values = np.arange(120_000.0)
    zarr.create_array(tmp_path / "a", data=values, chunks=(40_000,), compressors=codec)
    zarr.create_array(tmp_path / "b", data=values, chunks=(row_count,), compressors=codec)
    (tmp_path / "b/c/1").replace(tmp_path / "a/c/1")
    with pytest.raises(ValueError, match=r"rows 40000:80000.*damaged"):
        dl.read_zarr(tmp_path / "a").compute()


def test_persisted_columns_keep_their_names(tmp_path):
    for name, column in zip("ab", TABLE.T, strict=False):
        create_zarr_array(tmp_path / name, column)
    X, swapped = (dl.read_zarr(tmp_path, list(names)).persist() for names in ("ab", "ba"))
    (tmp_path / "a/c/0").unlink()
    model = build_regressor().fit(X, TABLE[:, 2])
    with pytest.raises(ValueError, match="same order"):
        model.predict(swapped)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<i2"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("compressor", [numcodecs.Zstd(), numcodecs.Blosc()], ids=str)
def test_large_chunks_decode_in_any_byte_and_memory_order(tmp_path, dtype, order, compressor):
    values = np.arange(90_000 * 4).reshape(-1, 4).astype(dtype)
    parameters = {"zarr_format": 2, "order": order, "compressors": compressor}
    zarr.create_array(tmp_path, data=values, chunks=(40_000, 4), **parameters)
    read = dl.read_zarr(tmp_path).reader
    for start, stop in [(0, 90_000), (40_000, 80_000), (100, 40_100)]:
        assert_array_equal(read(start, stop), values[start:stop])
    (tmp_path / "1.0").write_bytes(compressor.encode(values[:39_000].copy()))
    with pytest.raises(ValueError, match="rows 40000:80000"):
        read(40_000, 80_000)


@pytest.mark.parametrize("override", [{"chunk_key_encoding": "default"}, {"codecs": ["bytes"]}])
def test_shorthand_extension_names_are_read_and_replaced(tmp_path, override):
    values = np.arange(1, 7, dtype="u1")
    document = create_zarr_array(tmp_path, values, compressors=None) / "zarr.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | override))
    assert_array_equal(dl.read_zarr(tmp_path), values)
    for replacement in (2 * values, values[:4]):
        dl.write_zarr(replacement, tmp_path, overwrite=True)
        assert_array_equal(dl.read_zarr(tmp_path), replacement)


@pytest.mark.parametrize(("dtype", "expected"), [(str, ["1", ""]), ("f4", [1, 0])])
def test_null_fill_value_reads_as_dtype_default(tmp_path, dtype, expected):
    options = {"shape": 2, "chunks": 1, "dtype": dtype, "fill_value": None, "zarr_format": 2}
    zarr.create_array(tmp_path, **options)[:1] = expected[:1]
    assert dl.read_zarr(tmp_path, missing_chunks="fill").compute().tolist() == expected


@pytest.mark.parametrize("value", [np.uint8(ord("q")), np.True_, "q"])
def test_shard_values_equal_to_sentinel_are_not_reported_absent(tmp_path, value):
    values = np.full(8, value, "T" if value == "q" else None)
    assert (
        dl.read_zarr(create_zarr_array(tmp_path, values, chunks=2, shards=4)).compute().tolist()
        == [value] * 8
    )


def test_reading_leaves_zarr_configuration_unchanged(tmp_path):
    before = zarr.config.to_dict()
    assert_array_equal(dl.read_zarr(create_zarr_array(tmp_path)), TABLE)
    assert zarr.config.to_dict() == before


class LatencyStore(WrapperStore):
    """Delays each read, and records the largest number of concurrent ones."""

    active_count = peak_count = 0

    async def get(self, *arguments, **options):
        self.active_count += 1
        self.peak_count = max(self.peak_count, self.active_count)
        await asyncio.sleep(0.01)
        self.active_count -= 1
        return await super().get(*arguments, **options)


@pytest.mark.parametrize(("settings", "expected"), [({}, 32), ({"async.concurrency": 5}, 5)])
def test_remote_requests_are_concurrent(settings, expected):
    store = LatencyStore(create_zarr_array(MemoryStore(), chunks=(5, 6)))
    with zarr.config.set(settings):
        assert_array_equal(dl.read_zarr(store), TABLE)
    assert store.peak_count == expected
