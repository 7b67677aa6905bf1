"""Write an array to Zarr."""

import io
import itertools
import math
import posixpath
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import zarr
from dask.core import flatten
from dask.system import CPU_COUNT
from dask.task_spec import List, Task, TaskRef
from zarr.storage import FsspecStore, LocalStore

from distlearn.data import layout
from distlearn.data.block import to_dense
from distlearn.data.dimensions import find_row_axis, is_xarray
from distlearn.data.inputs import convert_to_array, resolve_chunk_sizes
from distlearn.data.slicing import build_chunk_row_task, build_lazy_array, is_lazy, slice_row_blocks
from distlearn.io.files import StorageOptions
from distlearn.io.zarr.labeled import ArrayLabels
from distlearn.io.zarr.staging import (
    STAGING_PREFIX,
    StagedArrayWriter,
    build_metadata,
    has_only_chunks,
)
from distlearn.io.zarr.stores import Metadata, StoreLocation
from distlearn.utils.parameters import check_flag
from distlearn.utils.types import ArrayLike


def write_zarr(
    array: ArrayLike,
    store: Any,
    name: str | None = None,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Compute an array and store it, so that no reader sees part of it.

    Parameters
    ----------
    array : array-like of numbers, times or strings
        If it is lazy, the workers write it. It may be computed from the array that it replaces.
        An xarray DataArray keeps its dimensions, coordinates and attributes.
    store : str, path, Zarr store or Zarr group
        A directory or an fsspec URL, or an open store or group.
    name : str, default=None
        The array's name within a group, which is created if it does not exist. A cube
        defaults to its own name.
    overwrite : bool, default=False
        Whether to replace an existing array. Nothing else is ever replaced.
    storage_options : dict, default=None
        Passed to the URL's fsspec file system.
    """
    check_flag("overwrite", overwrite)
    location = StoreLocation.from_store(store, storage_options, read_only=False)
    location = _extend_to_enclosing_groups(location / (name or ""))
    is_labeled = is_xarray(array) and not hasattr(array, "data_vars")
    if is_labeled and not location.path and _is_cube(array):  # coordinates need a group
        if not array.name:
            raise ValueError("write_zarr needs a name for a DataArray that has none.")
        location /= str(array.name)
    if is_labeled and location.path:
        labels = ArrayLabels(array, location)
        options = array.dims, labels.attributes, labels.write_coordinates
        write_array(labels.values, location, overwrite, *options)
    else:
        write_array(convert_to_array(array), location, overwrite)


def _is_cube(array: Any) -> bool:
    is_matrix = array.ndim < 2 or (array.ndim == 2 and find_row_axis(array.dims) is not None)
    return not is_matrix and bool(array.name or array.coords)


def write_array(
    array: ArrayLike,
    location: StoreLocation,
    overwrite: bool,
    dimension_names: Sequence[str] | None = None,
    attributes: dict[str, Any] | None = None,
    write_coordinates: Callable[[], None] = lambda: None,
) -> None:
    """Write a NumPy, SciPy or Dask array of one or more dimensions.

    `attributes` must be JSON values. Without `dimension_names`, an array in a group gets defaults.
    With them, a lazy array keeps its chunks. `write_coordinates` is called while xarray can read
    neither the old nor the new values.
    """
    if array.ndim == 0:
        raise ValueError("write_zarr needs an array with rows, but got a single value.")
    groups = _read_ancestor_metadata(location)
    was_interrupted = STAGING_PREFIX in location.list_children()
    old_metadata = _check_destination(location, overwrite, was_interrupted)
    existing = filter(None, [old_metadata, *(metadata for _, metadata in groups)])
    zarr_format = next(existing, {"zarr_format": 3})["zarr_format"]
    dtype = np.dtypes.StringDType() if array.dtype.kind in "OSTU" else array.dtype.newbyteorder("=")
    if np.isnan(array.shape[1:]).any():
        (array,) = resolve_chunk_sizes(array)
    keeps_chunks = is_lazy(array) and array.ndim > 1 and bool(dimension_names)
    if is_lazy(array) and not keeps_chunks:
        array = array.rechunk(dict.fromkeys(range(2, array.ndim), -1))
    if not old_metadata:
        write_coordinates()

    with StagedArrayWriter(location, is_replacement=bool(old_metadata)) as writer:
        if np.isnan(array.shape[0]):
            array = _spill_blocks(array, writer, dtype)
        row_count = array.shape[0]
        block_rows = layout.select_block_row_count(row_count, layout.get_dense_row_bytes(array))
        block_rows = min(block_rows, max(row_count, 1))
        chunk_shape = [*map(max, array.chunks)] if keeps_chunks else [block_rows, *array.shape[1:]]
        metadata = build_metadata(array.shape, dtype, chunk_shape, zarr_format, old_metadata)
        metadata["attributes"] = attributes or {}
        if names := dimension_names or _select_dimension_names(location, array, old_metadata):
            metadata["dimension_names"] = list(names)
        if keeps_chunks and array.size:
            keys_by_block = _write_chunks(array, writer, metadata, dtype)
        else:
            keys_by_block = _write_blocks(array, writer, metadata, block_rows, dtype)
    chunk_keys = set(itertools.chain(*keys_by_block))
    writer.commit_array(metadata, chunk_keys)
    if old_metadata:
        if was_interrupted:  # consolidated metadata may refer to keys that are about to be reused
            _update_groups(groups, zarr_format)
        writer.replace_metadata(old_metadata, metadata, chunk_keys)
        write_coordinates()
    _update_groups(groups, zarr_format)
    if old_metadata:
        _run_tasks([Task(None, writer.copy_chunks, keys) for keys in keys_by_block], array)
    writer.delete_staging()


def _extend_to_enclosing_groups(location: StoreLocation) -> StoreLocation:
    """Move the root of a store like `data.zarr/X` up, so that its groups are kept up to date."""
    store = location.store
    if type(store) is LocalStore:
        parent, name = str(store.root.parent), store.root.name
        parent_store: Any = LocalStore(parent, read_only=True)
    elif type(store) is FsspecStore:
        parent, name = posixpath.split(store.path.rstrip("/"))
        parent_store = FsspecStore(store.fs, True, parent, store.allowed_exceptions)
    else:
        return location
    with suppress(PermissionError):  # credentials may be limited to the given prefix
        if parent and name and StoreLocation(parent_store).read_metadata():
            root = StoreLocation(parent_store.with_read_only(store.read_only))
            return _extend_to_enclosing_groups(root / name / location.path)
    return location


def _read_ancestor_metadata(location: StoreLocation) -> list[tuple[StoreLocation, Metadata | None]]:
    """Return the groups from the nearest to the root, with their metadata if they exist."""
    groups = []
    while location.path:
        location = location.parent
        metadata = location.read_metadata()
        if metadata and metadata["node_type"] != "group":
            raise FileExistsError(f"{location} is an array, so it cannot hold another.")
        groups.append((location, metadata))
    return groups


def _check_destination(
    location: StoreLocation, overwrite: bool, was_interrupted: bool
) -> Metadata | None:
    """Return the metadata of the array to replace, if any. Raise if other data would be lost."""
    metadata = location.read_metadata()
    if metadata and metadata["node_type"] == "group":
        raise FileExistsError(f"{location} is a Zarr group. Give the array a name within it.")
    if metadata and not overwrite:
        raise FileExistsError(f"{location} exists. Pass overwrite=True to replace it.")
    if metadata or was_interrupted:
        return metadata
    if not has_only_chunks(location):
        raise FileExistsError(f"{location} holds files and is not a Zarr array. Write elsewhere.")
    if not overwrite and location.list_keys():
        raise FileExistsError(
            f"{location} holds chunks without metadata, as an unfinished copy or write does. "
            "Pass overwrite=True to replace them."
        )
    return None


def _select_dimension_names(
    location: StoreLocation, array: ArrayLike, old_metadata: Metadata | None
) -> list[str] | None:
    """xarray refuses a whole group if one of its arrays has no dimension names."""
    is_same_shape = old_metadata and tuple(old_metadata["shape"]) == array.shape
    if old_metadata and is_same_shape and (old_names := old_metadata.get("dimension_names")):
        # The old array's rows may have run along its second axis; the new one's never do.
        if array.ndim != 2 or find_row_axis(old_names) != 1:
            return old_names
        if array.shape[0] == array.shape[1]:
            return old_names[::-1]
    suffixes = ["row", "column", *map(str, range(2, array.ndim))][: array.ndim]
    array_name = posixpath.basename(location.path)
    return [f"{array_name}_{suffix}" for suffix in suffixes] if array_name else None


def _update_groups(groups: list[tuple[StoreLocation, Metadata | None]], zarr_format: Any) -> None:
    """Create the missing groups, and refresh consolidated metadata."""
    for group, metadata in groups:
        if not metadata:
            zarr.open_group(group.store_path, mode="a", zarr_format=zarr_format)
        elif metadata.get("consolidated_metadata") or group.read_objects(".zmetadata")[0]:
            zarr.consolidate_metadata(group.store_path, zarr_format=metadata["zarr_format"])


def _write_blocks(
    array: ArrayLike, writer: StagedArrayWriter, metadata: Metadata, block_rows: int, dtype: Any
) -> list[list[str]]:
    """Write blocks of whole chunks, so that no two tasks share one. Return each block's keys."""
    if not math.prod(array.shape):
        return []
    destination = writer.location.open_array(metadata)
    chunk_shape = destination.shards or destination.chunks
    chunk_ranges = [range(-(-n // size)) for n, size in zip(array.shape, chunk_shape, strict=True)]
    chunks_per_block = max(block_rows // chunk_shape[0], 1)
    block_rows, row_count = chunks_per_block * chunk_shape[0], array.shape[0]
    starts = range(0, row_count, block_rows)
    blocks, sources = slice_row_blocks(array, [min(block_rows, row_count - i) for i in starts])
    tasks = [
        Task(None, writer.write_values, metadata, [start], Task(None, _convert_rows, rows, dtype))
        for start, rows in zip(starts, blocks, strict=True)
    ]
    _run_tasks(tasks, array, sources)
    encode_key = destination.metadata.encode_chunk_key
    return [
        list(map(encode_key, itertools.product(batch, *chunk_ranges[1:])))
        for batch in itertools.batched(chunk_ranges[0], chunks_per_block, strict=False)
    ]


def _write_chunks(
    array: ArrayLike, writer: StagedArrayWriter, metadata: Metadata, dtype: Any
) -> list[list[str]]:
    """Do as `_write_blocks`, with a task per stored chunk."""
    destination = writer.location.open_array(metadata)
    chunk_shape = destination.shards or destination.chunks
    array = array.rechunk(chunk_shape)
    indices = list(np.ndindex(array.numblocks))
    origins = np.multiply(indices, chunk_shape).tolist()
    chunks = map(TaskRef, flatten(array.__dask_keys__()))
    tasks = [
        Task(None, writer.write_values, metadata, origin, Task(None, _convert_rows, chunk, dtype))
        for origin, chunk in zip(origins, chunks, strict=True)
    ]
    _run_tasks(tasks, array, [array])
    return [[destination.metadata.encode_chunk_key(index)] for index in indices]


def _spill_blocks(array: ArrayLike, writer: StagedArrayWriter, dtype: Any) -> ArrayLike:
    """Store each Dask chunk in a temporary file, to learn the row count in one computation."""
    staging = writer.location / writer.staging_prefix
    locations = [staging / f"spilled/{i}" for i in range(array.numblocks[0])]
    spill_tasks = [
        Task(None, _spill_block, writer, location, build_chunk_row_task(array, i), dtype)
        for i, location in enumerate(locations)
    ]
    sizes = _run_tasks(spill_tasks, array, [array])
    load_tasks = [Task(None, _load_block, location) for location in locations]
    return build_lazy_array("load", load_tasks, sizes, array.shape[1:], array.dtype)


def _run_tasks(tasks: list[Task], array: ArrayLike, sources: Sequence[ArrayLike] = ()) -> list[Any]:
    """Return each task's result. An in-memory `array` stays off the cluster."""
    if not tasks:
        return []
    chunks = (Task(None, np.array, List(task), object) for task in tasks)
    results = build_lazy_array("write-zarr", chunks, [1] * len(tasks), (), object, sources)
    # A new pool, because Dask's shared one has no threads after a fork.
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return results.compute(scheduler=None if is_lazy(array) else pool).tolist()


def _spill_block(writer: StagedArrayWriter, location: StoreLocation, rows: Any, dtype: Any) -> int:
    values, file = _convert_rows(rows, dtype), io.BytesIO()
    np.save(file, values.astype(object).astype(str) if dtype.kind == "T" else values)
    writer.check_lock()
    location.write_objects({"block.npy": file.getvalue()})
    return len(values)


def _load_block(location: StoreLocation) -> Any:
    if (data := location.read_objects("block.npy")[0]) is None:
        raise FileNotFoundError(f"The workers' chunks did not arrive in {location}.")
    return np.load(io.BytesIO(data))


def _convert_rows(rows: Any, dtype: Any) -> Any:
    rows = to_dense(rows)
    if rows.dtype == object and dtype.kind == "T":
        for value in rows.flat:
            if not isinstance(value, str):
                raise ValueError(f"An array of objects must hold only strings, but has {value!r}.")
        return rows.astype(dtype)
    is_integer = dtype.kind in "iu"  # integers would wrap around, where floats only round
    # A chunk may not be of the declared type, as when missing values turn integers into floats.
    if rows.size and not np.can_cast(rows.dtype, dtype, "safe" if is_integer else "same_kind"):
        raise ValueError(
            f"A chunk holds {rows.dtype}, which does not fit its array's type, {dtype}. It may "
            "have missing values. Convert the array with astype, or correct its dtype."
        )
    return rows.astype(dtype, copy=False)
