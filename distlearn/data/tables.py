"""Tables of any data frame library: rows through Narwhals, and columns through Arrow."""

import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy import narwhals as nw
lazy import pandas as pd
lazy import pyarrow as pa

from distlearn.data.columns import stack_columns
from distlearn.utils.types import ArrayLike, FloatArray, IntArray

TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class Table:
    """Rows in memory with typed columns. It is indexed and measured like a 2-D array."""

    ndim = 2

    def __init__(self, frame: Any) -> None:
        """Wrap an eager frame or series of pandas, Polars, PyArrow or Narwhals."""
        if not isinstance(frame, nw.DataFrame):
            frame = nw.from_native(frame, eager_only=True, allow_series=True)
        self.is_series = isinstance(frame, nw.Series)
        self.frame = frame.to_frame() if self.is_series else frame
        self.shape: tuple[int, int] = self.frame.shape

    @classmethod
    def from_tables(cls, tables: Sequence[Table]) -> Table:
        """Concatenate the rows of `tables`."""
        return cls(nw.concat([table.frame for table in tables]))

    def __getitem__(self, rows: Any) -> Table:
        return Table(self.frame[rows, :])

    def take_cells(self, row_indices: IntArray) -> Table:
        """Return a table whose cell (i, j) comes from row `row_indices[i, j]` of column j."""
        columns = map(operator.getitem, self.frame.iter_columns(), row_indices.T, strict=True)
        return Table(self.frame[row_indices[:, 0], :].with_columns(*columns))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def column_names(self) -> list[Any]:
        return self.frame.columns

    @cached_property
    def column_types(self) -> set[Any]:
        if self.frame.implementation.is_pandas():  # Narwhals would translate each column's type
            dtypes = set(self.frame.to_native().dtypes)
            if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
                return set(map(_translate_dtype, dtypes))
        return set(self.frame.schema.dtypes())

    @property
    def is_numeric(self) -> bool:
        return all(dtype.is_numeric() or dtype == nw.Boolean for dtype in self.column_types)

    @property
    def has_datetimes(self) -> bool:
        return any(isinstance(dtype, nw.Datetime | nw.Date) for dtype in self.column_types)

    @property
    def is_homogeneous(self) -> bool:
        """Whether all columns have one integer or float type, so that they convert in bulk."""
        types = self.column_types
        return len(types) == 1 and all(dtype.is_integer() or dtype.is_float() for dtype in types)

    @property
    def dtype(self) -> np.dtype[Any]:
        """float32 if that holds every column's numbers or category codes, and otherwise float64."""
        narrow_types: list[Any] = [nw.Boolean, nw.Int8, nw.UInt8, nw.Int16, nw.UInt16]
        narrow_types += [nw.Float16, nw.Float32, nw.String, nw.Categorical, nw.Enum]
        is_narrow = all(dtype in narrow_types for dtype in self.column_types)
        return np.dtype(np.float32 if is_narrow else np.float64)

    def generate_columns(self) -> Iterator[Any]:
        """Return each column in turn as an Arrow array."""
        if self.frame.implementation.is_pandas():
            return itertools.starmap(_convert_pandas_column, self.frame.to_native().items())
        return map(_convert_series, self.frame.iter_columns())

    def to_array(self) -> Any:
        """Return a single column's values, which may be text, or several columns as numbers."""
        if self.shape[1] > 1:
            return self.to_numbers()
        values = _convert_to_values(self)
        return values if self.is_series else values[:, None]

    def to_numbers(self) -> Any:
        """Return a matrix with times as seconds and NaN for missing values."""
        if self.is_homogeneous:
            return self.frame.to_numpy()
        columns = list(
            map(convert_to_floats, self.generate_columns(), self.column_names, strict=True)
        )
        return stack_columns(columns, np.result_type(*{column.dtype for column in columns}))


class LazyTable(ABC):
    """A table whose partitions are computed by Dask tasks."""

    ndim = 2

    example: Table
    """A table without rows that has the columns' names and types."""

    @property
    def shape(self) -> tuple[float, int]:
        return math.nan, self.example.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.example.dtype

    @property
    def column_names(self) -> list[Any]:
        return self.example.column_names

    @property
    def is_series(self) -> bool:
        return self.example.is_series

    @abstractmethod
    def build_partitions(self) -> ArrayLike:
        """Return a Dask array from `build_lazy_array` whose chunks are `Table`s.

        Unknown chunk sizes are NaN. They cost a pass, unless the array has the attribute
        `row_counts`, a list of cheaper `Delayed` integers.
        """

    @abstractmethod
    def map_partitions(
        self, function: Callable[[Table, str], Any], empty: Any, column_names: Any
    ) -> Any:
        """Return lazy `function(partition, name)` in a collection that aligns with this table.

        `name` identifies the partition in errors. The results are arrays with the type and row
        shape of `empty`, whose columns, if any, are called `column_names`.
        """


@functools.cache
def _translate_dtype(dtype: np.dtype[Any]) -> Any:
    return nw.Schema.from_pandas_like({"column": dtype})["column"]


def _convert_series(series: Any) -> Any:
    return convert_to_arrow(
        series.to_numpy() if series.dtype == nw.Unknown else series, series.name
    )


def _convert_pandas_column(name: Any, series: Any) -> Any:
    """The usual types bypass Narwhals, whose cost per column would dominate for a single row."""
    if isinstance(dtype := series.dtype, np.dtype) and dtype.kind in "biufM":
        return convert_to_arrow(series.values, name)
    if isinstance(dtype, pd.StringDtype | pd.CategoricalDtype | pd.ArrowDtype):
        return convert_to_arrow(series.array, name)
    return _convert_series(nw.from_native(series, series_only=True))


def convert_to_arrow(column: Any, name: Any) -> Any:
    """Return a Narwhals series or a 1-D NumPy or pandas array in Arrow, with NaN as null."""
    try:
        if isinstance(column, np.ndarray):
            return pa.array(
                column.astype(column.dtype.newbyteorder("="), copy=False), from_pandas=True
            )
        return (
            column.to_arrow()
            if isinstance(column, nw.Series)
            else pa.array(column, from_pandas=True)
        )
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(
            f"Column {name!r} must hold numbers, text or times, and only one of them: {error}"
        ) from error


def get_column_kind(column: Any, name: Any) -> str | None:
    """Return "number", "category" or "datetime" for an Arrow array; None if it is all null."""
    if column.null_count == len(column):
        return None
    value_type = _get_value_type(column)
    if pa.types.is_timestamp(value_type) or pa.types.is_date(value_type):
        return "datetime"
    if pa.types.is_dictionary(column.type) or is_text(column):
        return "category"
    if pa.types.is_primitive(value_type) or pa.types.is_decimal(value_type):
        return "number"
    raise ValueError(f"Column {name!r} has the unsupported type {column.type}. Drop or convert it.")


def is_text(column: Any) -> bool:
    return _get_value_type(column) in (
        *(pa.string(), pa.large_string(), pa.string_view()),
        *(pa.binary(), pa.large_binary(), pa.binary_view()),
    )


def convert_to_floats(column: Any, name: Any) -> FloatArray:
    """Return an Arrow array as floats, with times as seconds and NaN for null.

    The precision follows from the type alone, so that all partitions agree.
    """
    if column.type in (pa.float32(), pa.float64()):
        return column.to_numpy(zero_copy_only=False)
    if get_column_kind(column, name) is None:
        return np.full(len(column), np.nan, _select_float_type(column.type).to_pandas_dtype())
    if is_text(column):
        raise ValueError(f"Column {name!r} must hold numbers, but it holds text.")
    column = column.cast(_get_value_type(column))
    if not pa.types.is_temporal(column.type):
        return column.cast(_select_float_type(column.type), safe=False).to_numpy(
            zero_copy_only=False
        )
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    ticks = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return ticks.to_numpy(zero_copy_only=False) / TICKS_PER_SECOND[column.type.unit]


def _select_float_type(source_type: Any) -> Any:
    is_narrow = pa.types.is_primitive(source_type) and source_type != pa.null()
    is_narrow = is_narrow and (source_type.bit_width <= 16 or source_type == pa.float32())
    return pa.float32() if is_narrow else pa.float64()


def _get_value_type(column: Any) -> Any:
    return column.type.value_type if pa.types.is_dictionary(column.type) else column.type


def _convert_to_values(table: Table) -> Any:
    """Return the only column in a NumPy type, with NaN, NaT or None for missing values."""
    try:
        (column,) = table.generate_columns()
    except ValueError:  # objects of several types, which the check of the labels locates
        return table.frame.to_numpy()[:, 0]
    return column.cast(_get_value_type(column)).to_numpy(zero_copy_only=False)
