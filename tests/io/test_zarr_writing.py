import multiprocessing

import dask
import dask.array as da
import numcodecs
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from zarr.storage import MemoryStore

import distlearn as dl
from distlearn.data import layout
from distlearn.io.zarr.staging import TOMBSTONE, StagedArrayWriter, build_metadata
from distlearn.io.zarr.stores import StoreLocation
from distlearn.io.zarr.writing import write_array
from tests.data_support import TABLE, create_zarr_array, read_files, record_chunk_reads

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "MAX_BLOCK_ROWS", 64)
        yield


def read_with_zarr(*location, **options):
    return zarr.open_array(*location, mode="r", **options)[...]


def build_failing_array():
    def fail_on_last_block(chunk, block_id=None):
        if block_id[0] == 3:
            raise ZeroDivisionError
        return chunk

    return da.from_array(-TABLE, (64, 6)).map_blocks(fail_on_last_block, meta=TABLE)


@given(
    boundaries=st.lists(st.integers(0, 250), max_size=6),
    chunk_columns=st.integers(2, 6),
    is_length_known=st.booleans(),
)
def test_any_chunking_is_stored_and_computed_once(
    tmp_path_factory, boundaries, chunk_columns, is_length_known
):
    path, calls = tmp_path_factory.mktemp("out"), []
    array = record_chunk_reads(
        da.from_array(TABLE, (tuple(np.diff([0, *sorted(boundaries), 250])), chunk_columns)), calls
    )
    dl.write_zarr(
        array if is_length_known else array[da.ones(250, dtype=bool, chunks=array.chunks[:1])], path
    )
    assert_array_equal(read_with_zarr(path), TABLE, strict=True)
    assert sum(calls) == 250 * array.numblocks[1]
    assert sorted(read_files(path)) == ["c/0/0", "c/1/0", "c/2/0", "c/3/0", "zarr.json"]


@pytest.mark.parametrize(
    "values",
    [
        np.zeros(200),
        np.zeros((0, 3)),
        np.ones((70, 2, 3), ">i2"),
        np.array(["", "cat", "größe"] * 50),
        np.array(["dog", "a longer name"], object),
        np.array([True, False]),
        np.array(["2020-01-01"], "M8[s]"),
    ],
)
def test_dtypes_and_shapes_round_trip(tmp_path, values):
    lazy = da.from_array(values, 40)
    unknown = lazy[da.ones(len(values), dtype=bool, chunks=40)] if len(values) else lazy
    for name, array in [("eager", values), ("lazy", lazy), ("unknown", unknown)]:
        dl.write_zarr(array, tmp_path, name)
        assert dl.read_zarr(tmp_path, name).compute().tolist() == values.tolist()
    assert sorted(zarr.open_group(tmp_path, mode="r")) == ["eager", "lazy", "unknown"]


def test_sparse_rows_are_stored_dense(tmp_path):
    dl.write_zarr(sparse.csr_array(TABLE), tmp_path)
    assert_array_equal(read_with_zarr(tmp_path), TABLE)


def test_lossy_conversions_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="only strings, but has None"):
        dl.write_zarr(np.array(["a", None]), tmp_path)
    for value in (0.5, 2**40):
        with pytest.raises(ValueError, match="does not fit its array's type, int32"):
            dl.write_zarr(da.full(3, value).map_blocks(np.copy, dtype="int32"), tmp_path)


@pytest.mark.parametrize(("zarr_format", "key"), [(2, "X/1.0"), (3, "X/c/1/0")])
def test_flipped_bit_is_detected(tmp_path, zarr_format, key):
    dl.write_zarr(TABLE, zarr.create_group(tmp_path, zarr_format=zarr_format), "X")
    data = bytearray((tmp_path / key).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / key).write_bytes(data)
    with pytest.raises(ValueError, match=r"rows 64:128 .*damaged"):
        dl.read_zarr(tmp_path, "X").compute()


@pytest.mark.parametrize("old", [{}, {"zarr_format": 2}, {"shards": (100, 6)}])
def test_array_is_replaced_only_by_completed_overwrite(tmp_path, old):
    before = read_files(create_zarr_array(tmp_path, chunks=(50, 3), **old))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        dl.write_zarr(-TABLE, tmp_path)
    with pytest.raises(ZeroDivisionError):
        dl.write_zarr(build_failing_array(), tmp_path, overwrite=True)
    assert read_files(tmp_path).items() >= before.items()
    assert_array_equal(dl.read_zarr(tmp_path), TABLE)
    (tmp_path / "notes.txt").write_text("user data")
    for values in (TABLE[:, 0], TABLE[:100], TABLE[:9, 1]):
        dl.write_zarr(values, tmp_path, overwrite=True)
        assert_array_equal(read_with_zarr(tmp_path), values)
    keys = {key for key, data in read_files(tmp_path).items() if data != TOMBSTONE}
    assert len(keys - {"notes.txt", ".zattrs", ".version"}) == 2
    assert (tmp_path / "notes.txt").read_text() == "user data"


def test_failed_write_leaves_no_array_and_can_be_repeated(tmp_path):
    with pytest.raises(ZeroDivisionError), dask.config.set(scheduler="synchronous"):
        dl.write_zarr(build_failing_array(), tmp_path / "out")
    with pytest.raises(FileNotFoundError):
        read_with_zarr(tmp_path / "out")
    dl.write_zarr(TABLE, tmp_path / "out")
    assert_array_equal(read_with_zarr(tmp_path / "out"), TABLE)


def test_write_takes_lock_from_killed_write(tmp_path):
    killed = StagedArrayWriter(StoreLocation.from_store(tmp_path, read_only=False), False)
    metadata = build_metadata((900, 6), TABLE.dtype, (100, 6), 3, None)
    killed.__enter__().write_values(metadata, [800], TABLE[:100])
    dl.write_zarr(TABLE[:9], tmp_path)
    with pytest.raises(FileNotFoundError, match="nobody else write"):
        killed.write_values(metadata, [0], -TABLE[:100])
    assert sorted(read_files(tmp_path)) == ["c/0/0", "zarr.json"]
    assert_array_equal(read_with_zarr(tmp_path), TABLE[:9])


def test_new_array_does_not_replace_one_created_meanwhile(tmp_path):
    writer = StagedArrayWriter(StoreLocation.from_store(tmp_path, read_only=False), False)
    dl.write_zarr(TABLE, tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match="Another write"), writer:
        pass
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("file", ["thesis.tex", "c/main.c", "0", "2024/1"])
def test_overwrite_preserves_everything_but_arrays(tmp_path, file):
    (tmp_path / "directory" / file).parent.mkdir(parents=True)
    (tmp_path / "directory" / file).write_text("user data")
    create_zarr_array(tmp_path / "group", name="X")
    before = read_files(tmp_path)
    for arguments in [
        ("directory",),
        ("", "directory"),
        ("group",),
        ("group/X", "y"),
        ("group", "X/y"),
    ]:
        with pytest.raises(FileExistsError):
            dl.write_zarr(TABLE, tmp_path / arguments[0], *arguments[1:], overwrite=True)
    for arguments in [(f"directory/{file}",), ("new.zip",), ("group", "../directory")]:
        with pytest.raises(ValueError, match=r"is a file or a zip|cannot contain"):
            dl.write_zarr(TABLE, tmp_path / arguments[0], *arguments[1:], overwrite=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_store_stays_readable_and_current(tmp_path, zarr_format):
    xr.Dataset({"y": ("n", TABLE[:, 0])}).to_zarr(tmp_path, zarr_format=zarr_format)
    dl.write_zarr(np.arange(250), tmp_path, "prediction")
    dl.write_zarr(2 * dl.read_zarr(tmp_path, "y"), tmp_path / "y", overwrite=True)
    data = xr.open_zarr(tmp_path, consolidated=True)
    assert_array_equal(data["prediction"], np.arange(250))
    assert_array_equal(data["y"], 2 * TABLE[:, 0])
    assert data["y"].dims == ("n",)


def test_workers_replace_their_input_at_relative_path(tmp_path, client, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X = dl.read_zarr(create_zarr_array("X", chunks=(50, 3)))
    dl.write_zarr(X[::-1][X[::-1, 0] > 0], "X", overwrite=True)
    assert_array_equal(read_with_zarr(tmp_path / "X"), TABLE[::-1][TABLE[::-1, 0] > 0])


def test_store_inaccessible_to_workers_raises(tmp_path, client):
    for store in (MemoryStore(), f"memory://{tmp_path}"):
        with pytest.raises(FileNotFoundError, match=r"did not arrive|cannot be seen"):
            dl.write_zarr(da.from_array(TABLE), store)
        dl.write_zarr(TABLE, store)  # rows in memory are written from here
        assert_array_equal(dl.read_zarr(store).compute(scheduler="sync"), TABLE)


def test_chunks_without_metadata_require_overwrite(tmp_path):
    (create_zarr_array(tmp_path, chunks=(50, 3)) / "zarr.json").unlink()
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match=r"without metadata.*overwrite=True"):
        dl.write_zarr(TABLE[:9], tmp_path)
    assert read_files(tmp_path) == before
    dl.write_zarr(TABLE[:9], tmp_path, overwrite=True)
    assert_array_equal(read_with_zarr(tmp_path), TABLE[:9])


def test_transposed_square_array_is_replaced_untransposed(tmp_path):
    values = np.arange(9.0).reshape(3, 3)
    zarr.create_array(tmp_path / "a", data=values, dimension_names=["feature", "row"])
    dl.write_zarr(values, tmp_path / "a", overwrite=True)
    assert (dl.read_zarr(tmp_path / "a").compute() == values).all()


@pytest.mark.parametrize(("zarr_format", "driver"), [(2, "zarr"), (3, "zarr3")])
def test_tensorstore_reads_written_array(tmp_path, zarr_format, driver):
    dl.write_zarr(TABLE, zarr.create_group(tmp_path, zarr_format=zarr_format), "X")
    array = tensorstore.open({"driver": driver, "kvstore": f"file://{tmp_path}/X/"}).result()
    assert_array_equal(array.read().result(), TABLE)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_cube_keeps_dimension_names_and_attributes(tmp_path, zarr_format):
    cube = xr.DataArray(TABLE.reshape(125, 4, 3), dims=["t", "y", "x"], attrs={"units": "K"})
    group = StoreLocation.from_store(
        zarr.create_group(tmp_path, zarr_format=zarr_format), None, False
    )
    for overwrite in (False, True):
        write_array(
            da.from_array(cube.data, (50, 3, 2)), group / "T", overwrite, cube.dims, cube.attrs
        )
        xr.testing.assert_identical(
            xr.open_zarr(tmp_path, consolidated=False)["T"], cube.rename("T")
        )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_numpy_write_completes_after_fork(tmp_path):
    dl.write_zarr(TABLE, tmp_path / "parent")
    context = multiprocessing.get_context("fork")
    process = context.Process(target=dl.write_zarr, args=(TABLE, tmp_path / "child"))
    process.start()
    process.join(timeout=60)
    process.kill()
    assert_array_equal(read_with_zarr(tmp_path / "child"), TABLE)


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_key_encoding": {"name": "default", "separator": "."}},  # as 0.1 left an overwrite
        {"chunks": (10, 4), "shards": (50, 4), "compressors": zarr.codecs.BloscCodec()},
        {"chunks": (100, 4), "compressors": None},
        {"zarr_format": 2, "order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    ],
)
def test_open_handle_reads_replacement_in_its_own_layout(tmp_path, options):
    handle = zarr.create_array(tmp_path, data=TABLE, **options)
    dl.write_zarr(2 * dl.read_zarr(tmp_path), tmp_path, overwrite=True)
    assert_array_equal(handle[...], 2 * TABLE)
    assert_array_equal(dl.read_zarr(tmp_path), 2 * TABLE)
    assert TOMBSTONE not in read_files(tmp_path).values()


def test_lossy_filters_are_not_reused(tmp_path):
    create_zarr_array(tmp_path, zarr_format=2, filters=[numcodecs.Quantize(1, "f4")])
    dl.write_zarr(TABLE, tmp_path, overwrite=True)
    assert_array_equal(read_with_zarr(tmp_path), TABLE)


def test_nested_format_2_matrix_is_not_replaced_by_vector(tmp_path):
    before = read_files(
        create_zarr_array(
            tmp_path, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"}
        )
    )
    with pytest.raises(ValueError, match="dimension_separator"):
        dl.write_zarr(TABLE[:, 0], tmp_path, overwrite=True)
    assert read_files(tmp_path) == before


def test_overwrite_of_middle_chunk_invalidates_lazy_array(tmp_path):
    dl.write_zarr(TABLE, tmp_path)
    X, corrected = dl.read_zarr(tmp_path), TABLE.copy()
    corrected[100] = 1
    dl.write_zarr(corrected, tmp_path, overwrite=True)
    for rows in (X, X[64:128]):
        with pytest.raises(RuntimeError, match="changed since it was opened"):
            rows.compute()


def test_vector_replaces_matrix_that_replaced_nested_format_2_matrix(tmp_path):
    create_zarr_array(tmp_path, zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"})
    for values in (TABLE[:100], TABLE[:, 0]):
        dl.write_zarr(values, tmp_path, overwrite=True)
        assert_array_equal(read_with_zarr(tmp_path), values)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_overwrite_refreshes_every_enclosing_group(tmp_path, zarr_format):
    create_zarr_array(tmp_path, name="outer/inner/X", zarr_format=zarr_format)
    names = {"outer/inner": "X", "": "outer/inner/X"}
    for group in names:
        zarr.consolidate_metadata(tmp_path, group)
    path = tmp_path / "outer/inner/X"
    dl.write_zarr(dl.read_zarr(path)[:9, 0], path, overwrite=True)
    for group, name in names.items():
        assert_array_equal(zarr.open_consolidated(tmp_path / group, mode="r")[name], TABLE[:9, 0])
