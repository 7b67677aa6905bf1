"""Parquet files as ranges of row groups. The footers give the types and lengths."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distlearn.data import layout
from distlearn.io.table_files import (
    FileRange,
    TableFile,
    TableScan,
    check_unique_names,
    select_stored_columns,
)
from distlearn.utils.partitions import compute_spans

FOOTER_THREAD_COUNT = 8
CATEGORY_TYPE = pa.dictionary(pa.int32(), pa.large_string())


class Footer(NamedTuple):
    types: dict[str, pa.DataType]
    group_sizes: list[int]
    byte_count: int
    dictionary_columns: list[int]


def scan_parquet(files: Sequence[TableFile], columns: Collection[str] | None) -> TableScan:
    """Read the footers of `files`."""
    with ThreadPoolExecutor(FOOTER_THREAD_COUNT) as pool:
        all_footers = dict(zip(files, pool.map(_read_footer, files), strict=True))
    # A writer may have guessed the types of an empty file.
    footers = {file: footer for file, footer in all_footers.items() if any(footer.group_sizes)}
    types = {file: footer.types for file, footer in (footers or all_footers).items()}
    names, selected = select_stored_columns(types, columns)
    schema = pa.schema({name: _unify_column_type(name, types) for name in selected})
    row_count = sum(sum(footer.group_sizes) for footer in footers.values())
    ranges = [part for item in footers.items() for part in _split_file(*item, schema, row_count)]
    return TableScan(names, schema, ranges)


@contextmanager
def _open_file(file: TableFile, **options: Any) -> Iterator[pq.ParquetFile]:
    try:
        # In nanoseconds, the default, INT96 dates outside 1677 to 2262 overflow.
        options |= {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
        yield pq.ParquetFile(file.open_stream(), **options)
    except (pa.ArrowInvalid, OSError) as error:
        if type(error) not in (pa.ArrowInvalid, OSError):
            raise  # from the file system, not from Arrow's decoder
        raise ValueError(f"{file} is truncated, damaged or not Parquet: {error}") from error


def _read_footer(file: TableFile) -> Footer:
    with _open_file(file) as reader:
        schema, metadata = reader.schema_arrow, reader.metadata
    check_unique_names(file, schema.names)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    return Footer(
        {field.name: field.type for field in schema},
        [group.num_rows for group in groups],
        sum(group.total_byte_size for group in groups),
        [index for index in range(metadata.num_columns) if _is_repetitive_text(groups, index)],
    )


def _is_repetitive_text(groups: list[pq.RowGroupMetaData], column_index: int) -> bool:
    """Text with few distinct values decodes faster as a dictionary."""
    return all(
        chunk.physical_type == "BYTE_ARRAY"
        and chunk.has_dictionary_page
        and chunk.total_uncompressed_size < 4 * chunk.num_values  # the least for plain text
        and "DELTA" not in "".join(chunk.encodings)
        for chunk in (group.column(column_index) for group in groups)
    )


def _unify_column_type(name: str, types: dict[TableFile, dict[str, pa.DataType]]) -> pa.DataType:
    """Return the type that holds every file's values, such as float64 for int64 and float64."""
    examples = {file_types[name]: file for file, file_types in types.items()}
    schemas = [pa.schema({name: _get_value_type(data_type)}) for data_type in examples]
    try:
        data_type = pa.unify_schemas(schemas, promote_options="permissive").field(name).type
    except pa.ArrowException as error:
        found = ", but ".join(f"{data_type} in {file}" for data_type, file in examples.items())
        raise ValueError(f"Column {name!r} is {found}.") from error
    if data_type == pa.large_string() and all(map(pa.types.is_dictionary, examples)):
        return CATEGORY_TYPE
    return pa.float64() if data_type == pa.null() else data_type


def _get_value_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(data_type):
        return _get_value_type(data_type.value_type)
    return pa.large_string() if data_type in (pa.string(), pa.string_view()) else data_type


def _split_file(
    file: TableFile, footer: Footer, schema: pa.Schema, table_row_count: int
) -> Iterator[FileRange]:
    """Merge small row groups. The result does not depend on the columns, so X and y align."""
    row_bytes = footer.byte_count / sum(footer.group_sizes)
    target_size = layout.select_block_row_count(table_row_count, row_bytes)
    starts = np.cumsum([0, *footer.group_sizes])
    for start, stop in compute_spans(layout.merge_chunks(footer.group_sizes, target_size)):
        group_indices = range(*starts.searchsorted([start, stop]))
        read = partial(_read_row_groups, file, footer.dictionary_columns, group_indices, schema)
        yield FileRange(file, stop - start, read)


def _read_row_groups(
    file: TableFile, dictionary_columns: list[int], groups: range, schema: Any, names: list[str]
) -> pa.Table:
    with _open_file(file, read_dictionary=dictionary_columns) as reader:
        table = reader.read_row_groups(groups, names, use_threads=False)
    try:
        return table.select(names).cast(pa.schema([schema.field(name) for name in names]))
    except pa.ArrowInvalid as error:
        raise ValueError(f"{file} has a value outside the table's types: {error}") from error
