"""Tasks that slice row ranges from an array, and Dask arrays made of such tasks."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
lazy import dask.array as da
lazy from dask.core import flatten
lazy from dask.delayed import Delayed
lazy from dask.highlevelgraph import HighLevelGraph
lazy from dask.task_spec import DataNode, List, Task, TaskRef

from distlearn.data import layout
from distlearn.data.block import concatenate_arrays
from distlearn.data.values import load_into_memory
from distlearn.utils.partitions import compute_spans
from distlearn.utils.reporting import build_task_name
from distlearn.utils.types import ArrayLike

type RowSlicer = Callable[[int, int], Any]
"""Maps a start and a stop index to a task argument that evaluates to those rows."""


def is_lazy(array: ArrayLike) -> bool:
    return hasattr(array, "__dask_graph__")


def build_constant(value: Any) -> Delayed:
    """Return `value` as one graph node, so that it is sent once and not with every task."""
    key = build_task_name("broadcast")
    return Delayed(key, {key: DataNode(key, value)})


def build_lazy_array(
    prefix: str,
    tasks: Iterable[Task],
    sizes: Sequence[float],
    row_shape: Sequence[int],
    dtype: Any,
    sources: Sequence[Any] = (),
) -> ArrayLike:
    """Return a Dask array with a chunk of whole rows per task. Tasks may refer to `sources`."""
    chunks = (tuple(sizes), *((int(length),) for length in row_shape))
    # The collection protocol builds an array from a graph with or without query planning, which
    # the constructor does not.
    template = da.empty(tuple(map(sum, chunks)), chunks=chunks, dtype=dtype).map_blocks(
        np.asarray, name=build_task_name(prefix), meta=np.empty((0,) * len(chunks), dtype)
    )
    keys = list(flatten(template.__dask_keys__()))
    layer = {key: Task(key, task.func, *task.args) for key, task in zip(keys, tasks, strict=True)}
    rebuild, arguments = template.__dask_postpersist__()
    return rebuild(HighLevelGraph.from_collections(keys[0][0], layer, sources), *arguments)


def is_read_by_chunk(array: ArrayLike, block_row_count: int, block_bytes: float) -> bool:
    """Whether blocks are sliced from Dask chunks, rather than from memory or from a store.

    Stored chunks that are much longer than a block are decoded once and shared.
    """
    # Item assignment renames a Dask array, which then differs from its store.
    if getattr(array, "reader", None) is None or array.name != array.original_name:
        return is_lazy(array)
    if any(layer.annotations for layer in getattr(array.dask, "layers", {}).values()):
        return True  # a direct read would bypass them
    excess_bytes = (array.reader.chunk_rows - block_row_count) * layout.get_dense_row_bytes(array)
    return excess_bytes > block_bytes / 4


def build_direct_slicer(array: ArrayLike) -> RowSlicer:
    if is_lazy(array):
        return lambda start, stop: Task(None, array.reader, start, stop)
    return lambda start, stop: None if array is None else array[start:stop]


def build_chunk_slicer(array: ArrayLike) -> RowSlicer:
    sizes = array.chunks[0]
    bounds = np.cumsum([0, *sizes])

    def slice_rows(start: int, stop: int) -> Task:
        tasks = [
            build_chunk_row_task(
                array, index, slice(int(max(start - bounds[index], 0)), int(stop - bounds[index]))
            )
            for index in range(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop))
            if sizes[index]
        ]
        empty = np.empty((0, *array.shape[1:]), array.dtype)
        return Task(None, concatenate_arrays, List(*tasks)) if tasks else empty

    return slice_rows


def build_chunk_row_task(array: ArrayLike, index: int, rows: slice = slice(None)) -> Task:
    """Return a task that takes `rows`, with all columns, from row `index` of the chunk grid."""
    if any(len(sizes) > 1 for sizes in array.chunks[2:]):
        raise ValueError(f"Only the first two axes may be chunked, but got {array.chunksize}.")
    shapes = list(itertools.product([array.chunks[0][index]], *array.chunks[1:]))
    keys = flatten([array.__dask_keys__()[index]])
    return Task(None, _concatenate_chunk_row, rows, shapes, *map(TaskRef, keys))


def _concatenate_chunk_row(rows: slice, shapes: list[tuple[float, ...]], *chunks: Any) -> Any:
    arrays = [load_into_memory(chunk) for chunk in chunks]
    for array, shape in zip(arrays, shapes, strict=True):
        lengths = zip(array.shape, shape, strict=False)
        if array.ndim != len(shape) or any(actual != expected >= 0 for actual, expected in lengths):
            raise ValueError(
                f"A chunk has shape {array.shape}, but its Dask array declares {shape}. Check the "
                "chunks= given to map_blocks, and that computing the array twice gives one result."
            )
    return concatenate_arrays([array[rows] for array in arrays], axis=1)


def slice_row_blocks(array: ArrayLike, sizes: Sequence[int]) -> tuple[list[Any], list[ArrayLike]]:
    """Return a task argument for each of the consecutive blocks, and the arrays they refer to."""
    max_size = max(sizes)
    by_chunk = is_read_by_chunk(array, max_size, max_size * layout.get_dense_row_bytes(array))
    slice_rows = build_chunk_slicer(array) if by_chunk else build_direct_slicer(array)
    return [slice_rows(*span) for span in compute_spans(sizes)], [array] * by_chunk
