"""An xarray Dataset as a table of cells, with a partition per chunk and C order within each."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
lazy import dask.array as da
lazy import pandas as pd
lazy import xarray as xr
lazy from dask.core import flatten
lazy from dask.task_spec import Task, TaskRef

from distlearn.data.dimensions import align_coordinates, is_xarray
from distlearn.data.slicing import build_lazy_array
from distlearn.data.tables import LazyTable, Table
from distlearn.utils.reporting import build_task_name
from distlearn.utils.types import ArrayLike

# A chunk is split if its variables, once broadcast, and its output would be larger than this.
MAX_PARTITION_BYTES = 128 * 2**20


def convert_dataset(dataset: Any) -> Table | Cube:
    """Return a `Cube`, or a `Table` if the variables are in memory and have one dimension."""
    cube = Cube(dataset)
    if not cube.is_flat or any(variable.chunks for variable in cube.variables):
        return cube
    mask = np.ones(tuple(cube.sizes.values()), bool)
    return cube.build_table(mask, *map(np.asarray, cube.variables))


class Cube(LazyTable):
    """The rows are the cells in which `mask` is true. By default, those have an input."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        dtypes = dict(dataset.dtypes)
        self.variables = [_convert_variable(dataset.variables[name]) for name in dtypes]
        by_size = sorted(self.variables, key=lambda variable: (-variable.ndim, -variable.size))
        self.sizes = {name: size for each in by_size for name, size in each.sizes.items()}
        if not self.sizes:
            raise ValueError("The Dataset has no data variables with dimensions.")
        self.chunks = {name: (size,) for name, size in self.sizes.items()}
        for variable in reversed(by_size):  # the largest variable is not rechunked
            self.chunks |= variable.chunksizes
        self.build_table = functools.partial(_build_table, dtypes)
        empty_columns = (np.empty(0, variable.dtype) for variable in self.variables)
        self.example = self.build_table(np.empty(0, bool), *empty_columns)
        self.chunks = self._split_chunks(0)
        self.mask: ArrayLike = None

    @property
    def is_flat(self) -> bool:
        """Whether it has one dimension, and so is a table: no row is skipped or labeled."""
        return len(self.sizes) == 1

    @property
    def skipped_count(self) -> int:
        return math.prod(self.sizes.values()) - sum(self._row_counts)

    def select_targets(self, y: ArrayLike) -> ArrayLike:
        """Restrict the rows to the cells that have every target, and return their targets."""
        y = self._align_array(y, "y")
        y = y.to_dataarray("target") if isinstance(y, xr.Dataset) else y
        extra_names = [name for name in y.dims if name not in self.sizes]
        if len(extra_names) > 1 or y.ndim != len(self.sizes) + len(extra_names):
            raise ValueError(
                f"y must have the dimensions of X, {tuple(self.sizes)}, and at most one more for "
                f"several targets; got {y.dims}."
            )
        targets = self._chunk_variable(y.variable, self.chunks, extra_names)
        is_present = _mask_present(targets)
        self.mask = is_present.all(-1) if extra_names else is_present
        if not any(self._row_counts):
            raise ValueError(f"y has no value in any of the {self.skipped_count} cells.")
        return self._gather_rows(_select_cells, [targets], targets.shape[len(self.sizes) :])

    def select_values(self, array: ArrayLike, name: str) -> ArrayLike:
        """Return the value in each row of `array`, which is broadcast against the cube."""
        if array is None or np.isscalar(array):
            return array
        variable = self._align_values(array, name)
        return self._gather_rows(_select_cells, [self._chunk_variable(variable, self.chunks)])

    def broadcast_values(self, array: ArrayLike, name: str, result: Any) -> Any:
        """Return `array` as an operand for arithmetic with a `result` of `map_partitions`."""
        if np.isscalar(array):
            return np.asarray(array, float)
        variable = self._align_values(array, name).to_base_variable()
        return variable.chunk({each: result.chunksizes[each] for each in variable.dims})

    def _align_values(self, array: ArrayLike, name: str) -> Any:
        array = self._align_array(array, name)
        if isinstance(array, xr.Dataset) or not set(array.dims) <= set(self.sizes):
            raise ValueError(
                f"{name} must be a DataArray with dimensions among those of X, "
                f"{tuple(self.sizes)}; got a {type(array).__name__} with {tuple(array.dims)}."
            )
        return array.variable

    def build_partitions(self) -> ArrayLike:
        arrays = [self._chunk_variable(variable, self.chunks) for variable in self.variables]
        return self._gather_rows(self.build_table, arrays, self.shape[1:], self.dtype)

    def map_partitions(
        self, function: Callable[[Table, str], Any], empty: Any, column_names: Any
    ) -> Any:
        if not self.is_flat and empty.dtype.kind not in "fmM":  # it cannot hold NaN
            empty = empty.astype(float if empty.dtype.kind in "biu" else object)
        row_shape = empty.shape[1:]
        chunks = self._split_chunks(math.prod(row_shape) * empty.itemsize)
        # An array of one item, which is sent once. Query planning would drop a `Delayed`.
        item = np.array([functools.partial(_fill_cells, function, self.build_table, empty)])
        values = da.map_blocks(
            _map_cells,
            da.from_array(item, 1, name=build_task_name("model")),
            self._build_input_mask(chunks),
            *(self._chunk_variable(variable, chunks) for variable in self.variables),
            name=build_task_name("map-rows"),
            chunks=(*chunks.values(), *row_shape),
            new_axis=list(range(len(chunks), len(chunks) + len(row_shape))),
            meta=np.empty((0,) * (len(chunks) + len(row_shape)), empty.dtype),
        )
        if self.is_flat:
            return values
        is_labeled = row_shape and column_names is not None
        axes = ["target", "output"] if is_labeled and row_shape[1:] else ["output", "matrix"]
        dimensions = [*self.sizes, *axes[: len(row_shape)]]
        coordinates = self.dataset.drop_dims(set(self.dataset.dims) - set(self.sizes)).coords
        result = xr.DataArray(values, coordinates, dimensions, "prediction")
        return result.assign_coords(output=column_names) if is_labeled else result

    def _align_array(self, array: ArrayLike, name: str) -> Any:
        if not is_xarray(array):
            raise TypeError(
                f"X is a cube with dimensions {tuple(self.sizes)}, so {name} must be an xarray "
                f"DataArray, whose coordinates identify the cells; got {type(array).__name__}."
            )
        return align_coordinates(array, self.dataset, list(self.sizes), name)

    def _split_chunks(self, output_bytes: int) -> dict[Hashable, Any]:
        chunks = dict(self.chunks)
        cell_bytes = output_bytes + sum(variable.dtype.itemsize for variable in self.variables)
        for name, sizes in chunks.items():
            chunk_bytes = cell_bytes * math.prod(map(max, chunks.values()))
            if chunk_bytes > MAX_PARTITION_BYTES:
                # Of equal size, because xarray's `to_zarr` rejects irregular chunks.
                size = max(max(sizes) * MAX_PARTITION_BYTES // chunk_bytes, 1)
                chunks[name] = da.empty(self.sizes[name], chunks=size).chunks[0]
        return chunks

    def _chunk_variable(
        self, variable: Any, chunks: dict[Hashable, Any], extra_names: Sequence[Hashable] = ()
    ) -> ArrayLike:
        """Return a Dask array on the grid of `chunks`, of length 1 in dimensions that it lacks."""
        variable = variable.to_base_variable()
        variable = variable.chunk({name: chunks.get(name, -1) for name in variable.dims})
        return variable.set_dims([*chunks, *extra_names]).data

    def _build_input_mask(self, chunks: dict[Hashable, Any]) -> ArrayLike:
        """Return where any variable with all the dimensions has a value."""
        masks = [
            _mask_present(self._chunk_variable(variable, chunks))
            for variable in self.variables
            if variable.ndim == len(chunks) > 1
        ]
        if masks:
            return functools.reduce(operator.or_, masks)
        return da.ones(tuple(self.sizes.values()), dtype=bool, chunks=tuple(chunks.values()))

    def _get_mask(self) -> ArrayLike:
        return self._build_input_mask(self.chunks) if self.mask is None else self.mask

    @functools.cached_property
    def _row_counts(self) -> list[int]:
        if self.is_flat:
            return list(*self.chunks.values())
        mask = self._get_mask()
        name, chunks = build_task_name("count-rows"), (1,) * mask.ndim
        counts = mask.map_blocks(np.sum, keepdims=True, name=name, chunks=chunks, dtype=int)
        return counts.compute().ravel().tolist()

    def _gather_rows(
        self, function: Any, arrays: list[ArrayLike], row_shape: Any = (), dtype: Any = None
    ) -> ArrayLike:
        """Return the concatenation of `function(mask, *arrays)` over the chunks."""
        sources = [self._get_mask(), *arrays]
        grid_shape, columns = sources[0].numblocks, []
        for source in sources:
            keys = np.fromiter(flatten(source.__dask_keys__()), object)
            keys = keys.reshape(source.numblocks[: len(grid_shape)])
            columns.append(map(TaskRef, np.broadcast_to(keys, grid_shape).flat))
        tasks = [Task(None, function, *chunks) for chunks in zip(*columns, strict=True)]
        dtype = dtype or arrays[0].dtype
        return build_lazy_array("cells", tasks, self._row_counts, row_shape, dtype, sources)


def _mask_present(array: ArrayLike) -> ArrayLike:
    return array.map_blocks(pd.notna, name=build_task_name("mask"), dtype=bool)


def _convert_variable(variable: Any) -> Any:
    """Return `variable` in a NumPy type, which Dask needs. A categorical one gives its codes."""
    if isinstance(variable.dtype, np.dtype):
        return variable
    series = pd.Series(variable.data)
    is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
    return xr.Variable(variable.dims, (series.cat.codes if is_categorical else series).to_numpy())


def _select_cells(mask: Any, chunk: Any) -> Any:
    return np.broadcast_to(chunk, mask.shape + chunk.shape[mask.ndim :])[mask]


def _build_table(dtypes: dict[Hashable, Any], mask: Any, *chunks: Any) -> Table:
    columns = {}
    for (name, dtype), chunk in zip(dtypes.items(), chunks, strict=True):
        if isinstance(dtype, pd.CategoricalDtype):
            columns[name] = pd.Categorical.from_codes(_select_cells(mask, chunk), dtype=dtype)
        elif chunk.dtype.kind in "OSTU":  # converted before it is broadcast, which is faster
            indices = _select_cells(mask, np.arange(chunk.size).reshape(chunk.shape))
            columns[name] = pd.Series(chunk.ravel().astype(object)).array.take(indices)
        else:
            columns[name] = _select_cells(mask, chunk)
    return Table(pd.DataFrame(columns, copy=False))


def _map_cells(item: Any, mask: Any, *chunks: Any, block_id: tuple[int, ...] = ()) -> Any:
    return item[0](f"Chunk {block_id[: mask.ndim]} of X", mask, chunks)


def _fill_cells(
    function: Callable[[Table, str], Any],
    build_table: Callable[..., Table],
    empty: Any,
    name: str,
    mask: Any,
    chunks: Sequence[Any],
) -> Any:
    output = np.empty(mask.shape + empty.shape[1:], empty.dtype)
    output[mask] = function(build_table(mask, *chunks), name)
    if not mask.all():
        output[~mask] = "NaT" if empty.dtype.kind in "mM" else np.nan
    return output
