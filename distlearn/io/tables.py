"""Parquet and CSV tables as Dask dataframes."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
lazy import dask
lazy import dask.dataframe as dd

from distlearn.io.csv import CsvOptions, scan_csv
from distlearn.io.files import Location, StorageOptions, redact_location
from distlearn.io.parquet import scan_parquet
from distlearn.io.table_files import (
    FileRange,
    TableFile,
    TableScan,
    check_column_present,
    find_table_files,
    parse_key_column,
)
from distlearn.utils.reporting import build_task_name

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
CSV_SUFFIXES = (".csv", ".tsv")


def read_table(
    location: Location,
    columns: Sequence[str] | None = None,
    *,
    storage_options: StorageOptions = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header_row: int | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    na_values: Sequence[str] | None = None,
    column_types: Mapping[str, str] | None = None,
) -> dd.DataFrame:
    """Open Parquet or CSV files as a lazy dataframe.

    Of Parquet files, this reads only the footers. CSV files are scanned once, so that every cell
    contributes to the types. The parameters after `storage_options` apply only to CSV.

    Parameters
    ----------
    location : str or path-like
        The path or fsspec URL of a file, a directory or a glob.
    columns : list of str, default=None
        The columns to read, in this order. By default, all stored columns and the partition keys
        of the `key=value` directories below `location`.
    storage_options : dict, default=None
        Options for the fsspec file system, such as credentials.
    encoding : str, default=None
        The encoding of files without a byte-order mark. By default UTF-8.
    delimiter : str, default=None
        The character between cells. By default a comma, semicolon, tab or bar is detected.
    header_row : int, default=None
        The row of the column names, counted from 1. By default the first row below any title.
    decimal : {".", ","}, default=None
        The decimal separator. The other character separates thousands. By default inferred.
    dayfirst : bool, default=None
        Whether 01/02/2024 is 1 February. By default inferred.
    na_values : list of str, default=None
        Spellings of a missing value, in addition to the usual ones.
    column_types : dict, default=None
        Maps names to "number" (also for booleans and durations), "datetime", "text", "category"
        (text, unless all cells are plain numbers or booleans) or "verbatim", which preserves the
        cells' spelling. The types of other columns are inferred.

    Returns
    -------
    table : dask.dataframe.DataFrame
        The rows of all files in natural order of their paths, with the row number as the index.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import distlearn as dl
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = pathlib.Path(directory, "trips.csv").write_text("zone;fare\\n007;1,5\\n012;2\\n")
    ...     dl.read_table(directory).compute().to_dict("list")
    {'zone': ['007', '012'], 'fare': [1.5, 2.0]}
    """
    options = CsvOptions(
        encoding, delimiter, header_row, decimal, dayfirst, na_values, column_types
    )
    return open_table(location, columns, options, storage_options)


def open_table(
    location: Location,
    columns: Sequence[str] | None,
    options: CsvOptions,
    storage_options: StorageOptions = None,
    allow_eager: bool = False,
) -> Any:
    """Return a Dask dataframe. If `allow_eager`, a table of one partition is a pandas frame."""
    if columns is not None and (isinstance(columns, str) or len(set(columns)) < len(columns)):
        raise ValueError(f"columns must be a list of distinct names; got {columns!r}.")
    files, column_types = find_table_files(location, storage_options), options.column_types
    stored_names, stored_schema, ranges = _scan_files(files, columns, options)
    if columns is None:
        key_names = [key for file in files for key in file.default_key_names]
        columns = list(dict.fromkeys([*stored_schema.names, *key_names]))
    available = dict.fromkeys([*stored_names, *(key for file in files for key in file.keys)])
    for name in [*columns, *(column_types or {})]:
        check_column_present(name, {redact_location(location): available})
    # A stored column takes precedence over a directory of the same name.
    keys = {
        name: parse_key_column(files, name, (column_types or {}).get(name) == "text")
        for name in columns
        if name not in stored_names
    }
    schema = pa.schema(
        {n: keys[n].type if n in keys else stored_schema.field(n).type for n in columns}
    )
    file_keys = {file: {n: keys[n][index] for n in keys} for index, file in enumerate(files)}
    starts = itertools.accumulate((part.row_count for part in ranges), initial=0)
    partitions = [
        _Partition(part, file_keys[part.file], start)
        for part, start in zip(ranges, starts, strict=False)
    ]
    if allow_eager and len(partitions) == 1:
        return _read_partition(partitions[0], schema.names)
    return _build_dataframe(partitions, schema)


def is_parquet(file: TableFile) -> bool:
    """Decide by the suffix, or else by the magic number."""
    for suffix in reversed(file.suffixes):
        if suffix in PARQUET_SUFFIXES + CSV_SUFFIXES:
            return suffix in PARQUET_SUFFIXES
    return file.open_stream().read(4) == b"PAR1"


def _scan_files(
    files: list[TableFile], columns: Collection[str] | None, options: CsvOptions
) -> TableScan:
    examples = {tuple(file.suffixes[-1:]): file for file in files}.values()
    formats = {is_parquet(file): file for file in examples}
    if len(formats) > 1:
        raise ValueError(f"{formats[True]} is Parquet, but {formats[False]} is not. Use a glob.")
    if False in formats:
        return scan_csv(files, columns, options)
    if given := [name for name, value in vars(options).items() if value is not None]:
        raise ValueError(f"{given[0]}=... applies to CSV, but {files[0]} is Parquet.")
    return scan_parquet(files, columns)


@dataclass(frozen=True, repr=False)
class _Partition:
    file_range: FileRange
    keys: dict[str, pa.Scalar]
    start: int

    def __dask_tokenize__(self) -> int:
        return self.start  # the dataframe's label is unique


def _build_dataframe(partitions: list[_Partition], schema: pa.Schema) -> dd.DataFrame:
    meta = _convert_to_pandas(schema.empty_table(), pd.RangeIndex(0))
    # The conversion would change the dtype of text, and decode columns of bytes.
    with dask.config.set({"dataframe.convert-string": False}):
        if not partitions:
            return dd.from_pandas(meta, npartitions=1)
        row_count = partitions[-1].start + partitions[-1].file_range.row_count
        return dd.from_map(
            _read_partition,
            partitions,
            meta=dd.utils.clear_known_categories(meta),
            divisions=(*(partition.start for partition in partitions), row_count - 1),
            # Unique, or a cluster could return its results for an earlier version of the files.
            label=build_task_name("read-table"),
            enforce_metadata=False,
        )


def _read_partition(partition: _Partition, columns: list[str]) -> pd.DataFrame:
    """Dask passes the `columns` that a computation needs. With none, no file is opened."""
    file, row_count, read = partition.file_range
    arrays = {n: pa.repeat(key, row_count) for n, key in partition.keys.items() if n in columns}
    if stored_names := [name for name in columns if name not in arrays]:
        table = read(stored_names)
        if len(table) != row_count:
            raise ValueError(f"{file} has changed since read_table opened it.")
        arrays |= zip(table.column_names, table.columns, strict=True)
    index = pd.RangeIndex(partition.start, partition.start + row_count)
    return _convert_to_pandas(pa.table({name: arrays[name] for name in columns}), index)


def _convert_to_pandas(table: pa.Table, index: pd.Index) -> pd.DataFrame:
    frame = table.to_pandas(types_mapper=_select_dtype, use_threads=False)
    return frame.set_axis(index) if table.num_columns else pd.DataFrame(index=index)


def _select_dtype(data_type: pa.DataType) -> Any:
    """Return a dtype that holds every value and null, or None if pandas' default does."""
    if pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return pd.array(np.empty(0, data_type.to_pandas_dtype())).dtype  # such as Int64
    has_default = (
        isinstance(data_type, pa.TimestampType | pa.DurationType | pa.DictionaryType)
        or pa.types.is_floating(data_type)
        or pa.types.is_large_string(data_type)
    )
    return None if has_default else pd.ArrowDtype(data_type)
