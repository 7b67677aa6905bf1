import os
import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

import distlearn as dl
from distlearn.data import layout
from distlearn.data.dataset import BlockedDataset
from distlearn.engine.rowwise import map_rows
from tests.data_support import (
    TABLE,
    build_regressor,
    create_zarr_array,
    forbid_computation,
    load_block,
    record_chunk_reads,
)

row_chunks = st.lists(st.integers(0, 250), max_size=8).map(
    lambda bounds: tuple(np.diff([0, *sorted(bounds), 250]).tolist())
)


def get_first_column(X):
    assert X.shape[0]
    return X[:, 0]


@given(chunks=st.lists(st.integers(0, 50)).filter(any), target=st.integers(1, 20))
def test_block_sizes_cover_rows_and_are_bounded(chunks, target):
    sizes = layout.compute_block_sizes(chunks, target)
    assert sum(sizes) == sum(chunks)
    assert 0 < min(sizes) <= max(sizes) <= 2 * target
    assert set(np.cumsum(layout.merge_chunks(chunks, target))) <= set(np.cumsum(chunks))


@given(row_chunks, row_chunks, st.integers(1, 6), st.booleans())
def test_blocks_align_arrays_with_any_chunks(X_chunks, y_chunks, column_chunk_size, keep_chunks):
    X, y = (
        da.from_array(TABLE, (X_chunks, column_chunk_size)),
        da.from_array(np.arange(250), (y_chunks,)),
    )
    block = load_block(X, y, np.arange(250.0), keep_chunks=keep_chunks)
    for actual, expected in zip(block[:3], [TABLE, np.arange(250), np.arange(250)], strict=True):
        assert_array_equal(actual, expected)
    assert np.diff(BlockedDataset(X, keep_chunks=True).bounds).tolist() == [
        n for n in X_chunks if n
    ]
    result = map_rows(get_first_column, X, (), "f4")
    assert result.chunks == (X_chunks,)
    assert_array_equal(result, TABLE[:, 0])


def test_unknown_chunk_sizes_take_one_shared_pass():
    calls = []
    table = record_chunk_reads(da.from_array(TABLE, (5, 6)), calls)
    filtered = table[table[:, 0] > 1]
    X, y = filtered[:, 1:], filtered[:, 0]
    rows = BlockedDataset(X, y)
    BlockedDataset(rows.y)
    assert sum(calls) == 250
    assert np.isnan([X.shape[0], y.shape[0]]).all()
    assert_array_equal(load_block(rows.X, rows.y).y, TABLE[TABLE[:, 0] > 1, 0])


def test_map_rows_accepts_unknown_and_empty_chunks_lazily():
    X = da.from_array(TABLE, (5, 4))
    with forbid_computation():
        result = map_rows(get_first_column, X[X[:, 0] > 1], (), "f4")
    assert_array_equal(result.compute(), TABLE[TABLE[:, 0] > 1, 0])
    for empty in (X[:0], TABLE[:0]):
        assert np.asarray(map_rows(get_first_column, empty, (), "f4")).shape == (0,)


def test_unknown_column_count_is_computed():
    X = da.from_array(TABLE, (100, 4))
    assert build_regressor().fit(X[:, da.arange(6, chunks=4) > 1], TABLE[:, 0]).n_features_in_ == 4


def test_chunk_shape_mismatch_raises():
    X = da.from_array(TABLE, (100, 6)).map_blocks(lambda chunk: chunk[1:], meta=TABLE)
    with pytest.raises(ValueError, match=r"shape \(\d9, 6\), but its Dask array declares"):
        build_regressor().fit(X, TABLE[:, 0])


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_array", "pydata"])
def test_sparse_chunks_stay_sparse(kind):
    convert = pytest.importorskip("sparse").COO if kind == "pydata" else getattr(sparse, kind)
    values = TABLE * (TABLE > 0)
    X = da.from_array(values, (100, 4)).map_blocks(convert, meta=convert(values[:1]))
    assert_array_equal(load_block(X).X.toarray(), values)
    model = build_regressor().fit(X, TABLE[:, 0])
    assert_array_equal(model.predict(X), model.predict(convert(values)))


@pytest.mark.parametrize("wrap", [np.asanyarray, lambda array: da.from_array(array, 100)])
def test_masked_entries_are_missing(wrap):
    X = np.ma.array((TABLE * 10).astype(int))
    model = build_regressor().fit(wrap(X), TABLE[:, 0])
    X[123, 4] = np.ma.masked
    expected = X.astype(float).filled(np.nan)
    assert_array_equal(model.predict(wrap(X)), model.predict(expected))
    assert build_regressor().fit(wrap(X), TABLE[:, 0]).schema_.missing_indices == (4,)


def test_map_rows_stores_the_model_in_one_task():
    coefficients = np.ones(100_000)
    X = da.ones((1000, 2), chunks=(100, 2))
    graph = map_rows(coefficients.dot, X, (), float).dask
    sizes = sorted(len(pickle.dumps(graph[key])) for key in graph.keys() - X.dask.keys())
    assert len(sizes) == 10 + 1
    assert sizes[-2] < coefficients.nbytes / 8 < sizes[-1]


def test_map_rows_splits_chunks_of_wide_output(tmp_path):
    X = dl.read_zarr(create_zarr_array(tmp_path, np.ones((50_000, 1), "f4")))
    result = map_rows(np.negative, X, (4096,), "f4")
    assert max(result.chunks[0]) * 4096 * 4 <= 128 * 2**20  # the size that Dask aims at


def test_persisted_chunks_are_predicted_on_the_cluster(client):
    X = da.from_array(TABLE, (100, 4)).persist()
    model = build_regressor().fit(X, X[:, 0])
    assert_array_equal(model.predict(X), model.predict(TABLE))


def test_path_input_error_names_read_zarr():
    with pytest.raises(ValueError, match="read_zarr"):
        build_regressor().fit("train.zarr", TABLE[:, 0])


def test_numpy_input_imports_no_optional_reader():
    script = """
import sys, numpy, distlearn.engine.rowwise
from distlearn.data.dataset import BlockedDataset
BlockedDataset(numpy.eye(2), [1, 2])
print({"zarr", "dask.array", "pandas"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_array_query_planning_is_supported(tmp_path):
    script = """
import sys, dask.array as da, numpy as np, distlearn as dl
assert da.array_expr_enabled()
values = np.random.default_rng(0).normal(size=(50, 2))
for name, array in {"X": da.from_array(values, (20, 1)) * 2, "y": values[:, 0]}.items():
    dl.write_zarr(array, sys.argv[1], name)
X, y = (dl.read_zarr(sys.argv[1], name) for name in "Xy")
model = dl.RandomFeatureRegressor("passthrough", alpha=0).fit((X + 1).rechunk(7), y)
print(np.allclose((model.predict(X + 1) - y).compute(), 0, atol=1e-6))
"""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    command = [sys.executable, "-c", script, str(tmp_path)]
    assert subprocess.check_output(command, text=True, env=environment) == "True\n"
