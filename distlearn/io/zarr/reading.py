"""Zarr arrays as Dask arrays of whole rows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import dask.array as da
import numpy as np
from dask.task_spec import Task
from zarr.storage import LocalStore, MemoryStore, ZipStore

from distlearn.data import layout
from distlearn.data.columns import find_common_dtype, stack_columns
from distlearn.data.dimensions import find_row_axis
from distlearn.data.slicing import build_lazy_array
from distlearn.data.stored import wrap_stored_array
from distlearn.io.files import StorageOptions
from distlearn.io.zarr.chunks import ChunkReader
from distlearn.io.zarr.conventions import CFDecoder
from distlearn.io.zarr.staging import find_committed_array
from distlearn.io.zarr.stores import Metadata, StoreLocation
from distlearn.utils.parameters import check_choice
from distlearn.utils.partitions import compute_spans

MAX_LISTED_ARRAYS = 200
MAX_CONCURRENT_VARIABLES = 8


class VariableReader:
    """Reads decoded row ranges of the array `name` in `root`. See `read_zarr` for the options."""

    def __init__(
        self,
        root: StoreLocation,
        name: str,
        rows: int | str | None,
        missing_chunks: str,
        ambiguous_zeros: str,
        is_stacked: bool = False,
    ) -> None:
        self.location = root / name
        committed_location = find_committed_array(self.location)
        metadata = committed_location.read_metadata()
        if not metadata or metadata["node_type"] != "array":
            raise _build_missing_array_error(root, name, is_group=bool(metadata))
        if not (shape := list(metadata["shape"])):
            raise ValueError(f"The Zarr array {self.location} is a single value, with no rows.")
        row_axis = 0
        if len(shape) > 1 or not is_stacked:
            row_axis = _select_row_axis(self.location, metadata, rows)
        self.chunks = ChunkReader(committed_location, metadata, row_axis, missing_chunks == "fill")
        self.shape, self.dtype = (shape.pop(row_axis), *shape), self.chunks.dtype
        self.chunk_rows, self.decoder = self.chunks.chunk_rows, None
        names = metadata.get("dimension_names") or []
        self.column_dimension = names[1 - row_axis] if len(names) == 2 else None
        # A plain Zarr array follows no conventions, so its fill value is an ordinary value.
        if names and self.dtype.kind in "iuf":
            try:
                fill_value = self.chunks.metadata.fill_value
                self.decoder = CFDecoder(metadata, self.dtype, fill_value, ambiguous_zeros)
                self.dtype = self.decoder.decode_values(np.zeros(1, self.dtype)).dtype
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"The attributes of the Zarr array {self.location} cannot be applied: {error}"
                ) from error

    def __call__(self, start: int, stop: int) -> Any:
        values = self.chunks.read_rows(start, stop)
        if self.decoder and self.decoder.rejects_zeros and not values.all():
            raise ValueError(
                f"The Zarr array {self.location} holds 0 in row "
                f"{start + np.argwhere(values == 0)[0, 0]}, and has fill_value=0, which xarray "
                'reads as missing in format 2. Pass read_zarr(..., ambiguous_zeros="keep") if its '
                'zeros are values, or ambiguous_zeros="missing" if they mark missing values.'
            )
        return self.decoder.decode_values(values) if self.decoder else values

    def read_column_names(self) -> list[str] | None:
        """xarray stores those of a matrix beside it, in an array named after their dimension."""
        group, name = self.location.parent, self.column_dimension
        metadata = (group / name).read_metadata() if name and self.location.path else None
        if not (name and metadata and metadata.get("shape") == [self.shape[1]]):
            return None
        labels = ChunkReader(group / name, metadata, 0, True).read_rows(0, self.shape[1]).tolist()
        return labels if all(isinstance(label, str) for label in labels) else None


class StackedReader:
    """Reads row ranges of several variables, as the columns of one matrix."""

    def __init__(self, variables: dict[str, VariableReader]) -> None:
        shapes = {name: variable.shape for name, variable in variables.items()}
        if len({shape[0] for shape in shapes.values()}) > 1 or max(map(len, shapes.values())) > 2:
            raise ValueError(
                f"Stacked arrays need equally many rows and one or two axes; got shapes {shapes}."
            )
        self.variables = variables
        first_variable = next(iter(variables.values()))
        self.location = first_variable.location
        self.dtype = find_common_dtype({name: each.dtype for name, each in variables.items()})
        self.shape = first_variable.shape[0], sum(math.prod(s[1:]) for s in shapes.values())
        self.chunk_rows = max(variable.chunk_rows for variable in variables.values())

    def __call__(self, start: int, stop: int) -> Any:
        variables = list(self.variables.values())
        parts = _map_variables(lambda variable: variable(start, stop), variables, self.location)
        return stack_columns(parts, self.dtype)

    def read_column_names(self) -> list[str]:
        return [
            name + "".join(f"_{i}" for i in column_index)
            for name, variable in self.variables.items()
            for column_index in np.ndindex(variable.shape[1:])
        ]


def _map_variables(
    function: Callable[[Any], Any], items: Sequence[Any], location: StoreLocation
) -> list[Any]:
    """Threads overlap network latency, but on a local store they would compete for a core."""
    is_local = isinstance(location.store, LocalStore | MemoryStore | ZipStore)
    with ThreadPoolExecutor(MAX_CONCURRENT_VARIABLES) as pool:
        return list((map if is_local else pool.map)(function, items))


def read_zarr(
    store: Any,
    name: str | Sequence[str] | None = None,
    *,
    storage_options: StorageOptions = None,
    missing_chunks: Literal["raise", "fill"] = "raise",
    ambiguous_zeros: Literal["raise", "keep", "missing"] = "raise",
    rows: int | str | None = None,
) -> da.Array:
    """Open a Zarr array as a lazy Dask array of whole rows, decoded if xarray wrote it.

    Parameters
    ----------
    store : str, path, Zarr store, Zarr group or Zarr array
        A directory, a zip file or an fsspec URL, or an open store, group or array.
    name : str or list of str, default=None
        The array within a group. A list stacks arrays as columns, which keep those names.
    storage_options : dict, default=None
        Passed to the URL's fsspec file system.
    missing_chunks : {"raise", "fill"}, default="raise"
        Whether an absent chunk is an error, or holds the array's fill value.
    ambiguous_zeros : {"raise", "keep", "missing"}, default="raise"
        Whether a zero is an error, a value or NaN in a format 2 array with named dimensions and
        `fill_value=0`. xarray masks such zeros, but 0 is also Zarr's default fill value.
    rows : int or str, default=None
        The index or name of the axis along which rows run. By default the first, unless the
        dimension names or the other arrays in the group show that it is the second.

    Returns
    -------
    dask.array.Array
        The array, with rows along its first axis.
    """
    check_choice("missing_chunks", missing_chunks, ("raise", "fill"))
    check_choice("ambiguous_zeros", ambiguous_zeros, ("raise", "keep", "missing"))
    root = StoreLocation.from_store(store, storage_options)
    options = rows, missing_chunks, ambiguous_zeros
    reader: VariableReader | StackedReader
    if name is None or isinstance(name, str):
        reader = VariableReader(root, name or "", *options)
    elif len(names := list(name)) == len(set(names)) > 0:
        variables = _map_variables(
            lambda each: VariableReader(root, each, *options, is_stacked=True), names, root
        )
        reader = StackedReader(dict(zip(names, variables, strict=True)))
    else:
        raise ValueError(f"name must list one or more arrays, each once; got {names}.")
    row_count, *row_shape = reader.shape
    chunk_count, remainder = divmod(row_count, reader.chunk_rows)
    block_rows = layout.select_block_row_count(row_count, layout.get_dense_row_bytes(reader))
    sizes = layout.merge_chunks([reader.chunk_rows] * chunk_count + [remainder], block_rows)
    # An in-memory store would be copied whole into every task.
    is_in_memory = isinstance(root.store, MemoryStore)
    tasks = [
        Task(None, np.asarray, reader(*span)) if is_in_memory else Task(None, reader, *span)
        for span in compute_spans(sizes)
    ]
    array = build_lazy_array("read-zarr", tasks, sizes, row_shape, reader.dtype)
    return wrap_stored_array(array, reader.read_column_names(), None if is_in_memory else reader)


def _build_missing_array_error(root: StoreLocation, name: str, is_group: bool) -> Exception:
    names = [each for each, _ in itertools.islice(_iterate_arrays(root), MAX_LISTED_ARRAYS)]
    if name and (root.read_metadata() or {}).get("node_type") == "array":
        return FileNotFoundError(f"{root} is itself an array, so omit the name {name!r}.")
    if names and is_group:
        return ValueError(f"{root / name} is a group. Name one of the arrays {names}.")
    if names:
        return FileNotFoundError(f"There is no array {name!r} in {root}, only {names}.")
    return FileNotFoundError(f"There is no Zarr array at {root / name}.")


def _iterate_arrays(group: StoreLocation) -> Iterator[tuple[str, Metadata]]:
    """Yield the name and metadata of the arrays in `group` and in its subgroups."""
    for name in group.list_children()[:MAX_LISTED_ARRAYS]:
        metadata = (group / name).read_metadata()
        if metadata and metadata["node_type"] == "array":
            yield name, metadata
        elif metadata:
            yield from ((f"{name}/{path}", each) for path, each in _iterate_arrays(group / name))


def _select_row_axis(location: StoreLocation, metadata: Metadata, rows: int | str | None) -> int:
    shape, names = metadata["shape"], list(metadata.get("dimension_names") or [])
    if rows is not None:
        check_choice("rows", rows, [*range(len(shape)), *filter(None, names)])
        return names.index(rows) if isinstance(rows, str) else rows
    if len(names) != 2 or not all(names):
        return 0
    if (axis := find_row_axis(names)) is not None:
        return axis
    if shape[0] >= shape[1]:
        return 0
    # A target beside the matrix has a value per row. A coordinate, named as its axis, may not.
    vector_dimensions = {
        dimensions[0]
        for name, sibling in (_iterate_arrays(location.parent) if location.path else ())
        if len(dimensions := sibling.get("dimension_names") or []) == 1 and dimensions != [name]
    }
    if len(candidates := vector_dimensions.intersection(names)) == 1:
        return names.index(candidates.pop())
    raise ValueError(
        f"The Zarr array {location} has axes {names} of lengths {shape}, and rows could run along "
        f"either. Specify which, as in read_zarr(..., rows={names[1]!r})."
    )
