"""Applies a fitted model to every row. The result is lazy if X is, and aligns with X."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from dask.task_spec import Task, TaskRef

from distlearn.data import layout
from distlearn.data.cubes import Cube
from distlearn.data.inputs import estimate_row_bytes
from distlearn.data.slicing import build_chunk_row_task, build_constant, build_lazy_array, is_lazy
from distlearn.data.tables import LazyTable
from distlearn.data.values import validate_inputs
from distlearn.utils.partitions import compute_spans, split_by_size
from distlearn.utils.threads import limit_blas_threads, map_in_threads
from distlearn.utils.types import ArrayLike, Matrix

# A row chunk of X is split if its output would be larger than this, Dask's default chunk size.
MAX_OUTPUT_CHUNK_BYTES = 128 * 2**20


def map_rows(
    function: Callable[[Matrix], Any],
    X: ArrayLike,
    row_shape: tuple[int, ...],
    dtype: Any,
    encode_rows: Callable[[Any, int, str], Matrix] = validate_inputs,
    column_names: Any = None,
) -> ArrayLike:
    """Return `function` of the encoded X, which gives an array of `row_shape` and `dtype` per row.

    `encode_rows(rows, start, name)` validates rows whose first is row `start` of the data called
    `name`. `column_names` label the result's columns if X is a lazy table.
    """
    if not is_lazy(X) and 0 < X.shape[0] <= layout.MIN_BLOCK_ROWS:
        return function(encode_rows(X, 0, "X"))
    empty = np.empty((0, *row_shape), dtype)
    map_chunk = functools.partial(_map_blocks, function, encode_rows, empty)
    if isinstance(X, LazyTable):
        if len(row_shape) < 2 or isinstance(X, Cube):  # a frame has only two dimensions
            return X.map_partitions(map_chunk, empty, column_names)
        X = X.build_partitions()
    if is_lazy(X):
        return _map_chunks(map_chunk, X, empty)
    return map_chunk(X, "X", use_threads=True)


def _map_chunks(map_chunk: Callable[..., Any], X: ArrayLike, empty: Any) -> ArrayLike:
    max_size = max(MAX_OUTPUT_CHUNK_BYTES // layout.get_dense_row_bytes(empty), 1)
    constant = build_constant(map_chunk)
    tasks, sizes = [], []
    for index, (offset, end) in enumerate(compute_spans(X.chunks[0])):
        size = X.chunks[0][index]
        name, offset = (f"Chunk {index} of X", 0) if math.isnan(end) else ("X", offset)
        for start, stop in compute_spans(split_by_size(size, max_size) if size > 0 else [size]):
            rows = build_chunk_row_task(X, index, slice(start, stop if size > 0 else None))
            tasks.append(
                Task(None, operator.call, TaskRef(constant.key), rows, name, offset + start)
            )
            sizes.append(stop - start)
    return build_lazy_array("map-rows", tasks, sizes, empty.shape[1:], empty.dtype, [constant, X])


def _map_blocks(
    function: Callable[[Matrix], Any],
    encode_rows: Callable[[Any, int, str], Matrix],
    empty: Any,
    rows: Any,
    name: str,
    offset: int = 0,
    use_threads: bool = False,
) -> Any:
    """Process rows in memory a block at a time, which bounds the temporary arrays."""
    row_count = rows.shape[0]
    input_bytes, output_bytes = estimate_row_bytes(rows), layout.get_dense_row_bytes(empty)
    is_small = 0 < row_count * input_bytes <= layout.BLOCK_BYTES
    if is_small and not use_threads and row_count * output_bytes <= MAX_OUTPUT_CHUNK_BYTES:
        # One call saves a copy of the output.
        with limit_blas_threads():
            return np.asarray(function(encode_rows(rows, offset, name)), empty.dtype)
    output = np.empty((row_count, *empty.shape[1:]), empty.dtype)

    def fill_block(span: tuple[int, int]) -> None:
        output[slice(*span)] = function(encode_rows(rows[slice(*span)], offset + span[0], name))

    block_row_count = layout.select_block_row_count(row_count, input_bytes + output_bytes)
    sizes = split_by_size(row_count, block_row_count)
    with limit_blas_threads():
        list(
            (map_in_threads if use_threads else map)(fill_block, compute_spans(filter(None, sizes)))
        )
    return output
