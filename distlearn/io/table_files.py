"""The files of a table, their Hive partition keys, and what a format's reader reports on them."""

import glob
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
lazy from dask.utils import natural_sort_key

from distlearn.io.files import (
    Location,
    StorageOptions,
    redact_errors,
    redact_location,
    resolve_location,
)
from distlearn.io.retries import retry_transient_errors

# The directories of these formats also keep the files of rows that were deleted or rewritten.
TRANSACTION_LOGS = {
    "Delta Lake": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/[v0-9]*.metadata.json",
}

# Hidden names, and the markers that represent directories on an object store.
IGNORED_NAME = re.compile(r"[_.].*|.*_\$folder\$|")

NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
KEY_TYPES = [
    pa.int64(),
    pa.uint64(),
    pa.float64(),
    pa.date32(),
    pa.timestamp("us"),
    pa.timestamp("us", "UTC"),
    pa.bool_(),
]

# A number would alter these: zero-padded codes (but not month=01), long integers and hexadecimal.
TEXT_KEY = re.compile(r"0\d\d+|\d{21,}|0[xX].*")


class TableFile:
    """One file of a table. Its repr, which Dask logs, omits credentials."""

    def __init__(self, filesystem: Any, path: str, root: str = "") -> None:
        self.filesystem, self.path = filesystem, path
        self.suffixes = PurePosixPath(path.partition("?")[0].lower()).suffixes
        self.keys = _parse_keys(path)
        self.default_key_names = list(_parse_keys(path.removeprefix(root)))

    def __repr__(self) -> str:
        return redact_location(self.path)

    def send_request(self, method_name: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the file system on this file, and retry after transient errors."""
        with redact_errors(self.path, self.filesystem.storage_options):
            method = retry_transient_errors(getattr(self.filesystem, method_name))
            return method(self.path, *arguments, **options)

    def open_stream(self, cache_type: str = "none") -> Any:
        """Return a seekable stream that calls `cat_file` for each read, which can be retried."""
        size = self.send_request("size") or len(self.send_request("cat_file"))
        return AbstractBufferedFile(self, repr(self), cache_type=cache_type, size=size)

    def cat_file(self, _: str, start: int, end: int) -> bytes:
        return self.send_request("cat_file", start=start, end=end)


class FileRange(NamedTuple):
    """Consecutive rows of one file, and the function that reads named columns of them."""

    file: TableFile
    row_count: int
    read: Callable[..., pa.Table]


class TableScan(NamedTuple):
    """The names of all stored columns, the schema of the selected ones, and the row ranges."""

    names: list[str]
    schema: pa.Schema
    ranges: list[FileRange]


def find_table_files(location: Location, storage_options: StorageOptions = None) -> list[TableFile]:
    """Return the files of a file, directory or glob in natural order, with 2 before 10."""
    filesystem, path = resolve_location(location, storage_options)
    with redact_errors(location, filesystem.storage_options):
        root, paths = retry_transient_errors(_find_paths)(filesystem, path)
        log = retry_transient_errors(_find_transaction_log)(filesystem, paths, root)
    if not paths:
        raise FileNotFoundError(f"There is no Parquet or CSV file at {redact_location(location)}.")
    if log:
        raise ValueError(
            f"{log[0]} is a table of {log[1]}, whose files may hold deleted rows. Export it as "
            "plain Parquet."
        )
    return [TableFile(filesystem, path, root) for path in sorted(paths, key=natural_sort_key)]


def _find_paths(filesystem: Any, path: str) -> tuple[str, list[str]]:
    """Return the table's root, which is the part of `path` before any wildcard, and its files."""
    if filesystem.isfile(path):
        return path, [path]
    is_directory = filesystem.isdir(path)
    root = f"{path.rstrip('/')}/" if is_directory else re.split(r"[^/]*[*?[]", path)[0]
    return root, [
        file_path
        for file_path in _list_files(filesystem, path, is_directory)
        if not any(map(IGNORED_NAME.fullmatch, file_path.removeprefix(root).split("/")))
    ]


def _list_files(filesystem: Any, path: str, is_directory: bool) -> set[str]:
    if not isinstance(filesystem, LocalFileSystem):
        matches = [path] if is_directory else filesystem.glob(path)
        return {file_path for match in matches for file_path in filesystem.find(match)}
    # fsspec does not follow symbolic links to directories, and would omit their rows.
    pattern = glob.escape(path) if is_directory else path
    matches = [*glob.iglob(pattern, recursive=True), *glob.iglob(f"{pattern}/**", recursive=True)]  # noqa: PTH207
    return {match for match in matches if not Path(match).is_dir()}


def _find_transaction_log(filesystem: Any, paths: list[str], root: str) -> tuple[str, str] | None:
    """Return the directory and the format of a transactional table that holds one of `paths`."""
    if "://" in root:
        return None  # HTTP has no directories
    for directory in {parent for path in paths for parent in PurePosixPath(path).parents[:-1]}:
        if str(directory).startswith(root) and "=" in directory.name:
            continue  # a partition has no log, and there can be thousands
        for format_name, pattern in TRANSACTION_LOGS.items():
            with suppress(PermissionError):  # access may be limited to the table's prefix
                if filesystem.glob(f"{glob.escape(str(directory))}/{pattern}"):
                    return str(directory), format_name
    return None


def _parse_keys(path: str) -> dict[str, str | None]:
    return {
        unquote(name): None if value == NULL_KEY else unquote(value)
        for name, value in re.findall(r"([^/=]+)=([^/]*)/", path.partition("?")[0])
    }


def parse_key_column(files: Sequence[TableFile], name: str, is_text: bool) -> pa.Array:
    """Return each file's value of the partition key `name`, in the first type that holds all."""
    check_column_present(name, {file: file.keys for file in files})
    values = [file.keys[name] for file in files]
    column = pa.array(values, pa.large_string())
    if not is_text and not any(map(TEXT_KEY.fullmatch, filter(None, values))):
        for data_type in KEY_TYPES:
            with suppress(pa.ArrowInvalid):
                return column.cast(data_type)
    return column


def select_stored_columns(
    names_by_file: Mapping[TableFile, Collection[str]], columns: Collection[str] | None
) -> tuple[list[str], list[str]]:
    """Return the names of all stored columns, and of those that `columns` selects."""
    names = list(dict.fromkeys(name for names in names_by_file.values() for name in names))
    selected = [name for name in names if is_selected(name, columns)]
    for name in selected:
        check_column_present(name, names_by_file)
    return names, selected


def is_selected(name: str, columns: Collection[str] | None) -> bool:
    """By default, the unnamed index that pandas or Dask stored is not a column."""
    if columns is None:
        return not re.fullmatch(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0", name)
    return name in columns


def check_column_present(name: str, names_by_file: Mapping[Any, Collection[str]]) -> None:
    for file, names in names_by_file.items():
        if name not in names:
            raise ValueError(f"{file} has no column {name!r}, only {list(names)}.")


def check_unique_names(file: TableFile, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"{file} has several columns named {max(names, key=names.count)!r}.")
