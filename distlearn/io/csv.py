"""CSV files as byte ranges of whole records. One scan validates every cell and counts the rows."""

import codecs
import csv
import gzip
import io
import itertools
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from fsspec.compression import compr
from fsspec.utils import infer_compression
lazy import dask

from distlearn.io.cell_formats import (
    COLUMN_KINDS,
    NA_VALUES,
    NUMBER_LIKE,
    ColumnProfile,
    parse_cells,
    select_formats,
)
from distlearn.io.table_files import (
    FileRange,
    TableFile,
    TableScan,
    check_unique_names,
    is_selected,
    select_stored_columns,
)
from distlearn.utils.reporting import build_task_name

BLOCK_LENGTH = 2**24  # characters

# A task decompresses its file from the start. Long blocks and a size limit bound the repetition.
COMPRESSED_BLOCK_LENGTH = 2**27
MAX_DECOMPRESSED_BYTES = 2**30

SAMPLE_LENGTH = 2**17
SAMPLE_ROW_COUNT = 300
DELIMITERS = "\t;|,"  # in a tie, the comma is the likeliest to be part of a value
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True)
class CsvOptions:
    """The CSV parameters of `read_table`."""

    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    na_values: Sequence[str] | None = None
    column_types: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        kinds = set((self.column_types or {}).values())
        for name, is_valid, expected in [
            ("delimiter", len(self.delimiter or ",") == 1, "one character"),
            ("header_row", self.header_row is None or self.header_row >= 1, "at least 1"),
            ("decimal", self.decimal in (None, ".", ","), "'.' or ','"),
            ("dayfirst", self.dayfirst in (None, True, False), "True or False"),
            ("na_values", not isinstance(self.na_values, str), "a list of strings"),
            ("column_types", kinds <= set(COLUMN_KINDS), f"a dict with values in {COLUMN_KINDS}"),
        ]:
            if not is_valid:
                raise ValueError(f"{name} must be {expected}; got {getattr(self, name)!r}.")


class Dialect(NamedTuple):
    encoding: str
    delimiter: str
    names: list[str]


class FileScan(NamedTuple):
    dialect: Dialect
    profiles: dict[str, ColumnProfile]
    ranges: list[FileRange]  # whose functions take the parsers as their first argument


def scan_csv(
    files: Sequence[TableFile], columns: Collection[str] | None, options: CsvOptions
) -> TableScan:
    """Read `files` once, one task per file, and infer the types of `columns`."""
    tasks = [
        dask.delayed(partial(_scan_file, file, columns, options))(
            dask_key_name=build_task_name("scan-csv")
        )
        for file in files
    ]
    # Spark writes files without a header for empty partitions.
    scans = {f: scan for f, scan in zip(files, dask.compute(*tasks), strict=True) if scan}
    if not scans:
        raise ValueError(f"{files[0]} is empty.")
    names_by_file = {file: _list_used_names(scan) for file, scan in scans.items()}
    names, selected = select_stored_columns(names_by_file, columns)
    profiles = {
        name: reduce(ColumnProfile.merge_profile, (scan.profiles[name] for scan in scans.values()))
        for name in selected
    }
    has_commas = all(scan.dialect.delimiter == "," for scan in scans.values())
    formats = select_formats(profiles, vars(options), {"decimal": "."} if has_commas else {})
    parsers = {}
    for name, cell_format in formats.items():
        na_values = [*NA_VALUES, *(options.na_values or [])]
        if cell_format.kind == "text" and profiles[name].widths == {2}:
            na_values.remove("NA")  # among two-letter codes it is one, such as Namibia's
        parsers[name] = partial(parse_cells, cell_format, na_values)
    ranges = [
        FileRange(file, part.row_count, partial(part.read, parsers))
        for file, scan in scans.items()
        for part in scan.ranges
    ]
    return TableScan(names, pa.schema({name: f.data_type for name, f in formats.items()}), ranges)


def _list_used_names(scan: FileScan) -> list[str]:
    """A delimiter at the end of each line gives an empty column without a name."""
    empty = {name for name, profile in scan.profiles.items() if not profile.counts}
    return [n for n in scan.dialect.names if not (n.startswith("Unnamed: ") and n in empty)]


def _infer_compression(file: TableFile) -> str | None:
    return infer_compression("file" + "".join(file.suffixes))


@contextmanager
def _open_stream(file: TableFile, encoding: str | None) -> Iterator[IO[bytes]]:
    stream, compression = file.open_stream("readahead"), _infer_compression(file)
    try:
        if compression == "zip":  # fsspec would read the first member and omit the others
            archive = zipfile.ZipFile(stream)
            names = [n for n in archive.namelist() if not re.match(r"__MACOSX/|.*/$", n)]
            if len(names) != 1:
                raise ValueError(f"{file} must hold one file, but has {names!r:.200}. Extract it.")
            yield archive.open(names[0])
        else:
            yield compr[compression](stream, mode="rb")
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from error
    except UnicodeError as error:
        raise ValueError(
            f"{file} is not a CSV file in encoding {encoding or 'utf-8'!r} ({error}). If Excel on "
            "Windows saved it, pass encoding='cp1252'."
        ) from None


def _scan_file(
    file: TableFile, columns: Collection[str] | None, options: CsvOptions
) -> FileScan | None:
    with _open_stream(file, options.encoding) as stream:
        mark = next(filter(stream.read(3).startswith, BYTE_ORDER_MARKS), b"")
        if _infer_compression(file) and stream.seek(MAX_DECOMPRESSED_BYTES) and stream.read(1):
            raise ValueError(
                f"{file} decompresses to over {MAX_DECOMPRESSED_BYTES:,} bytes, and cannot be read "
                "in parts. Decompress it, or split it into several files."
            )
        stream.seek(len(mark))
        encoding = BYTE_ORDER_MARKS.get(mark, options.encoding or "utf-8").removesuffix("-sig")
        text_stream = io.TextIOWrapper(stream, encoding, newline="")
        sample = text_stream.read(SAMPLE_LENGTH) + text_stream.readline()
        delimiter, names, header_length = _parse_header(file, sample, options)
        if not names:
            return None
        dialect, kinds = Dialect(encoding, delimiter, names), options.column_types or {}
        na_values = [*NA_VALUES, *(options.na_values or [])]
        profiles = {n: ColumnProfile(kinds.get(n)) for n in names if is_selected(n, columns)}
        start, row_count = len(mark) + len(sample[:header_length].encode(encoding)), 0
        ranges = []
        edge_rows: list[dict[str, str]] = []  # the first and the last
        for text in _split_records(file, sample[header_length:], text_stream, delimiter):
            data = text.encode(encoding)
            if cells := _parse_records(file, data, dialect):
                read = partial(_read_range, file, dialect, start, len(data), zlib.crc32(data))
                ranges.append(FileRange(file, len(cells), read))
                edge_rows = [*(edge_rows[:1] or cells[:1].to_pylist()), *cells[-1:].to_pylist()]
            for name, profile in profiles.items():
                profile.add_cells(cells[name].combine_chunks(), na_values, row_count, str(file))
            start, row_count = start + len(data), row_count + len(cells)
    if edge_rows and len(names) > 1:
        _check_edge_rows(file, *([cell.strip() for cell in row.values()] for row in edge_rows))
    return FileScan(dialect, profiles, ranges)


def _check_edge_rows(file: TableFile, first_row: list[str], last_row: list[str]) -> None:
    """Reject the rows that are not data, but whose cells are all valid."""
    if not "".join(first_row).strip("-–—"):
        raise ValueError(f"The row below the header of {file} holds only dashes. Delete it.")
    if "" in last_row and re.fullmatch(r"(?i)(grand )?totals?:?", next(filter(None, last_row), "")):
        raise ValueError(f"The last row of {file} holds totals, not data. Delete it.")


def _parse_header(file: TableFile, sample: str, options: CsvOptions) -> tuple[str, list[str], int]:
    """Return the delimiter, the column names, and the index in `sample` after the header."""
    if "\0" in sample:
        raise UnicodeError("it contains null characters")
    delimiter = options.delimiter or max(DELIMITERS, key=partial(_score_delimiter, sample))
    records = list(_parse_sample(sample, delimiter))
    # A title row fills at most half of the columns. Only the index column may lack a name.
    counts = [any(cells) + sum(map(bool, cells[1:])) for cells, _ in records]
    if not any(counts):
        return delimiter, [], len(sample)
    if options.header_row is None:
        min_count = max(counts) // 2 + 1
        header_row = next(i for i, count in enumerate(counts, 1) if count >= min_count)
    elif (header_row := options.header_row) > len(records):
        raise ValueError(f"header_row={header_row} is beyond the first rows of {file}.")
    cells, header_length = records[header_row - 1]
    numbers = [cell for cell in cells if cell and re.fullmatch(NUMBER_LIKE, cell)]
    is_range = numbers == [str(index) for index in range(len(numbers))] and len(numbers) != 1
    if options.header_row is None and not is_range:
        raise ValueError(
            f"{file} needs a header, but row {header_row} holds the number {numbers[0]}. Add the "
            f"column names, or pass header_row={header_row} if that row has them."
        )
    names = [
        unicodedata.normalize("NFC", cell) or f"Unnamed: {index}"
        for index, cell in enumerate(cells)
    ]
    check_unique_names(file, names)
    return delimiter, names, header_length


def _parse_sample(sample: str, delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Yield the cells of each record, and the index in `sample` after it."""
    stream = io.StringIO(sample[:SAMPLE_LENGTH], newline="")  # within csv's field size limit
    for cells in itertools.islice(csv.reader(stream, delimiter=delimiter), SAMPLE_ROW_COUNT):
        yield [cell.strip() for cell in cells], stream.tell()


def _score_delimiter(sample: str, delimiter: str) -> tuple[int, bool]:
    """Count the records of the modal width. `csv.Sniffer` fails on titles and decimal commas."""
    widths = Counter(len(cells) for cells, _ in _parse_sample(sample, delimiter) if any(cells))
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
    return (count, False) if width > 1 else (0, delimiter == ",")


def _split_records(file: TableFile, text: str, stream: IO[str], delimiter: str) -> Iterator[str]:
    """Yield `text` and the rest of `stream` in blocks that end outside quotes, at a newline."""
    boundary = rf"{re.escape(delimiter)}\r\n"
    quoted_cell = rf'(?<![^{boundary}])"(?:[^"]++|"")*+" *+(?![^{boundary}])'
    record = rf'(?:[^"\r\n]++|{quoted_cell}|(?<=[^{boundary}])")*+(?:[\r\n]|\Z)'
    records = re.compile(f"(?:{record})*+")
    length = COMPRESSED_BLOCK_LENGTH if _infer_compression(file) else BLOCK_LENGTH
    while True:
        addition = stream.read(length) + stream.readline()
        if not (text := text + addition):
            return
        end = records.match(text).end() if '"' in text else len(text)  # type: ignore[union-attr]
        if end:
            yield text[:end]
        elif not addition or len(text) > BLOCK_LENGTH + SAMPLE_LENGTH:
            raise ValueError(f"{file} has an unmatched quote in the row {text[:80]!r}.")
        text = text[end:]


def _parse_records(file: TableFile, data: bytes, dialect: Dialect) -> pa.Table:
    """Return the cells of the nonempty rows as text."""
    try:
        cells = arrow_csv.read_csv(
            pa.py_buffer(data),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=3 * len(data),
                column_names=dialect.names,
                encoding=dialect.encoding,
            ),
            arrow_csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: (
                    "error" if row.text.replace(dialect.delimiter, "").strip() else "skip"
                ),
            ),
            arrow_csv.ConvertOptions(default_column_type=pa.string(), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        cause = re.sub(r".*?Row #\d+: ", "", str(error), count=1)  # it counts within the block
        raise ValueError(
            f"A row of {file} does not match the header {dialect.names!r:.200} ({cause}). Correct "
            "the row, or pass delimiter=... or header_row=... if the header is wrong."
        ) from None
    if cells.num_columns == 1:
        return cells  # Arrow skips empty lines, and a quoted empty cell is a missing value
    is_empty = pa.repeat(True, len(cells))
    for column in cells.columns:
        is_empty = pc.and_(is_empty, pc.equal(pc.utf8_trim_whitespace(column), ""))
        if not pc.any(is_empty).as_py():
            return cells
    return cells.filter(pc.invert(is_empty))


def _read_range(
    file: TableFile,
    dialect: Dialect,
    start: int,
    size: int,
    checksum: int,
    parsers: Mapping[str, Callable[[pa.Array], pa.Array]],
    names: list[str],
) -> pa.Table:
    with _open_stream(file, dialect.encoding) as stream:
        stream.seek(start)
        data = stream.read(size)
    if zlib.crc32(data) != checksum:
        raise ValueError(f"{file} has changed since read_table opened it.")
    cells = _parse_records(file, data, dialect)
    return pa.table({name: parsers[name](cells[name].combine_chunks()) for name in names})
