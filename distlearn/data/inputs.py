"""User input as an array or a table, in memory or lazy."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
lazy import dask
lazy import narwhals as nw
lazy from dask.array.utils import meta_from_array
lazy from dask.core import flatten
lazy from dask.task_spec import Task, TaskRef

from distlearn.data import layout
from distlearn.data.columns import check_input_columns, get_string_names, set_input_columns
from distlearn.data.cubes import Cube, convert_dataset
from distlearn.data.dask_frames import DaskTable
from distlearn.data.dimensions import convert_data_array
from distlearn.data.slicing import build_lazy_array, is_lazy
from distlearn.data.tables import LazyTable, Table
from distlearn.data.values import load_into_memory
from distlearn.utils.reporting import build_task_name
from distlearn.utils.types import ArrayLike
lazy from distlearn.io.zarr.reading import read_zarr

# The density of a lazy sparse array is unknown.
ASSUMED_SPARSE_ROW_BYTES = 1024


def convert_input(data: ArrayLike) -> tuple[ArrayLike, Any]:
    """Return a NumPy, CSR or Dask array, a `Table` or a `LazyTable`, and any column labels."""
    if type(data) is np.ndarray:
        return data, None
    if isinstance(data, Table | LazyTable) or _is_instance(data, "dask.array", "Array"):
        return data, getattr(data, "column_names", None)
    if _is_instance(data, "zarr", "Array", "Group"):
        return convert_input(read_zarr(data))
    if _is_instance(data, "dask.dataframe", "DataFrame", "Series"):
        return convert_input(DaskTable(data))
    if _is_instance(data, "xarray", "Dataset"):
        return convert_input(convert_dataset(data))
    if _is_instance(data, "xarray", "DataArray", "Variable"):
        return convert_data_array(data)
    if isinstance(data, str | os.PathLike):
        raise ValueError(
            f"Expected an array or a table, but got {data!r:.100}. Open a Zarr store with "
            "read_zarr, and Parquet or CSV files with read_table."
        )
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):  # it has no partitions, nor a fixed row order
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame):  # Arrow stores an unnamed pandas index as columns
        index_names = [name for name in frame.columns if str(name).startswith("__index_level_")]
        frame = frame.drop(index_names) if index_names else frame
    if isinstance(frame, nw.DataFrame | nw.Series):
        return convert_input(Table(frame))
    return load_into_memory(data), getattr(data, "column_names", getattr(data, "columns", None))


def convert_to_array(data: ArrayLike) -> ArrayLike:
    """Return a NumPy, CSR or Dask array. A table may hold text only if it has a single column."""
    return convert_table_to_array(convert_input(data)[0])


def convert_table_to_array(table: Any) -> ArrayLike:
    """Return a `Table` or a `LazyTable` as an array, and anything else unchanged."""
    if not isinstance(table, LazyTable):
        return table.to_array() if isinstance(table, Table) else table
    if isinstance(table, Cube) and not table.is_flat:
        raise ValueError(
            f"Expected an array or a table, but got a Dataset with dimensions {(*table.sizes,)}. "
            "Select one of its variables."
        )
    partitions, empty = table.build_partitions(), table.example.to_array()
    keys = flatten(partitions.__dask_keys__())
    tasks = [Task(None, Table.to_array, TaskRef(key)) for key in keys]
    sizes = partitions.chunks[0]
    array = build_lazy_array("values", tasks, sizes, empty.shape[1:], empty.dtype, [partitions])
    array.row_counts = getattr(partitions, "row_counts", None)
    return array


def _is_instance(data: Any, module_name: str, *class_names: str) -> bool:
    """Imports nothing: a module that is not loaded cannot have created `data`."""
    module = sys.modules.get(module_name)
    return any(isinstance(data, getattr(module, name, ())) for name in class_names)


def estimate_row_bytes(X: ArrayLike) -> float:
    if sparse.issparse(X):
        return 12 * X.nnz / max(X.shape[0], 1)
    dense_bytes = layout.get_dense_row_bytes(X)
    if is_lazy(X) and hasattr(meta_from_array(X), "tocsr"):
        return min(dense_bytes, ASSUMED_SPARSE_ROW_BYTES)
    return dense_bytes


def resolve_chunk_sizes(*arrays: ArrayLike) -> list[ArrayLike]:
    """Return `arrays` with known chunk sizes. One shared pass computes all that are unknown."""
    unknown = {id(a): a for a in arrays if is_lazy(a) and np.isnan(a.shape).any()}
    if not unknown:
        return list(arrays)
    shapes = dask.compute(*map(_build_chunk_shapes, unknown.values()))
    known = dict(
        zip(unknown, map(_assign_chunk_shapes, unknown.values(), shapes, strict=True), strict=True)
    )
    return [known.get(id(array), array) for array in arrays]


def _build_chunk_shapes(array: ArrayLike) -> ArrayLike:
    if row_counts := getattr(array, "row_counts", None):
        return [(count, *array.shape[1:]) for count in row_counts]
    tasks = [Task(None, _get_shape_row, TaskRef(key)) for key in flatten(array.__dask_keys__())]
    return build_lazy_array("shape", tasks, [1] * len(tasks), [array.ndim], int, [array])


def _get_shape_row(chunk: Any) -> Any:
    return np.array([chunk.shape])


def _assign_chunk_shapes(array: ArrayLike, shapes: Any) -> ArrayLike:
    grid = np.reshape(shapes, (*array.numblocks, array.ndim))
    chunks = tuple(
        tuple(np.moveaxis(grid[..., axis], axis, 0).reshape(count, -1)[:, 0].tolist())
        for axis, count in enumerate(array.numblocks)
    )
    name, meta = build_task_name("load-chunk"), meta_from_array(array)
    return array.map_blocks(load_into_memory, name=name, chunks=chunks, meta=meta)


def validate_matrix(estimator: Any, data: ArrayLike, reset: bool) -> ArrayLike:
    """Return X as a 2-D array or a table. Its columns are recorded (`reset`) or checked."""
    X, labels = convert_input(data)
    shape = X.shape[:1] if getattr(X, "is_series", False) else X.shape
    if len(shape) != 2:
        if len(shape) > 2 and _is_instance(data, "xarray", "DataArray"):
            raise ValueError(
                f"X has dimensions {data.dims}. Pass a cube as a Dataset, whose variables are the "
                "columns: X.to_dataset(name=...), or X.to_dataset(dim) if dim holds the columns."
            )
        if X.dtype.names or isinstance(data, Mapping):
            raise ValueError("X holds records or named columns. Make a data frame of them.")
        raise ValueError(
            f"X must have two dimensions, rows and columns, but its shape is {shape}. Reshape "
            "your data with X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if one row."
        )
    if not isinstance(X.shape[1], int | np.integer):
        (X,) = resolve_chunk_sizes(X)
    if X.shape[1] == 0:
        raise ValueError(f"X has 0 feature(s) (shape={X.shape}) while a minimum of 1 is required.")
    (set_input_columns if reset else check_input_columns)(
        estimator, X.shape[1], get_string_names(labels)
    )
    return X
