"""The notations of values in CSV cells, and the inference of a column's notation."""

import bisect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# Missing in any column. The second list could be categories in a text column.
NA_VALUES = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", r"\N"]
NON_TEXT_NA_VALUES = [
    spell(word)
    for word in ["na", "n.a.", "nan", "NaT", "null", "none", "nil", "-", "--", "–", "?", "."]
    for spell in (str, str.lower, str.upper, str.title)
]

# Integers beyond 64 bits are identifiers only if all values have at least this many digits.
MIN_IDENTIFIER_DIGITS = 16

SIGN = "[-+−]?"
GROUP_SPACE = "[ '’\u00a0\u202f]"
UTC_DATETIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d(?::?\d\d)?)"
NUMERIC_DATE = r"\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?"
MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
TIME_SUFFIX = r"(?:,?[T ]+\d\d?:\d\d.*)?"
DURATION = r"(?:-?\d+ days?,? \+?)?\d+:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
NUMERIC_CODE = r"-?(?:0|[1-9]\d{0,8})(?:\.\d{0,3}[1-9])?"  # a float preserves its spelling
TIME_FORMATS = ["%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p"]

# A number or date in any notation, also with a currency or unit, which no format accepts.
NUMBER_LIKE = rf"[-+−(]?[$€£¥]? ?-?\d*(?:(?:[.,]|{GROUP_SPACE})\d\d\d?)*[.,]?\d+(?:e[-+]?\d+)?"
VALUE_LIKE = (
    rf"{NUMBER_LIKE}(?: ?[-%$€£)]| [a-z]{{1,3}})?|\d\d?:\d\d.*"
    rf"|(?:\d{{4}}[-/.]\d\d?(?:[-/.]\d\d?)?|\d\d?[-/.] ?\d\d?[-/.] ?\d{{2,4}})(?:,?[T ].*)?"
    rf"|(?:[a-z]+,? )?(?:\d\d?[a-z]*\W+{MONTH}\W+\d\d|{MONTH}\W+\d\d).*|true|false"
)


class CellFormat(NamedTuple):
    """A notation. `convert` maps text that matches to `data_type`, or raises ValueError."""

    kind: str
    data_type: pa.DataType
    pattern: str
    convert: Callable[[pa.Array, pa.DataType], pa.Array] = pc.cast
    convention: tuple[str, Any] | None = None  # the parameter and value that this format assumes


def _match_pattern(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, f"(?is)^(?:{pattern})$")


def _convert_text(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Text that looks the same must be one category, whichever system wrote it."""
    return pc.utf8_normalize(pc.replace_substring(values, "\u00a0", " "), "NFC").cast(data_type)


def _convert_numbers(decimal: str, values: pa.Array, data_type: pa.DataType) -> pa.Array:
    if decimal == ".":
        with suppress(pa.ArrowInvalid):
            return values.cast(data_type)
    values = pc.replace_substring(values, "−", "-")
    values = pc.replace_substring_regex(values, rf"[^-\w{decimal}]", "")
    return pc.replace_substring(values, ",", ".").cast(data_type)


def _build_number_format(data_type: pa.DataType, decimal: str | None = None) -> CellFormat:
    """With `decimal` None, the format accepts only numbers without a point or comma."""
    separator = {".": "|,", ",": r"|\.", None: ""}[decimal]
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{GROUP_SPACE}{separator})\d{{3}}){{1,5}}"
    if decimal == ".":
        grouped += r"|[1-9]\d?(?:,\d\d){1,8},\d{3}"  # the Indian system, as in 12,34,567
    digits = rf"(?:\d{{1,20}}|{grouped})"
    if data_type == pa.float64():
        fraction = rf"|(?:{digits}|\d+)[{decimal}]\d*|[{decimal}]\d+" if decimal else ""
        digits = rf"(?:(?:{digits}{fraction})(?:e[-+]?\d+)?|inf|infinity)"
    convert = partial(_convert_numbers, decimal or ".")
    convention = ("decimal", decimal) if decimal else None
    return CellFormat("number", data_type, SIGN + digits, convert, convention)


def _convert_utc_datetimes(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    return pc.replace_substring_regex(values, r"(\.\d{6})\d+", r"\1").cast(data_type)


def _convert_durations(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    text = pc.replace_substring_regex(values, r"^([^:]*:\d\d)$", r"\1:00")
    return pa.array(pd.to_timedelta(text.to_pandas()), data_type, safe=False)


def _convert_datetimes(formats: list[str], values: pa.Array, data_type: pa.DataType) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return values.cast(data_type)  # ISO 8601
    # The date and the time are parsed separately, since each has far fewer distinct values.
    parts = pc.extract_regex(values, r"(?s)^(?P<date>.*?)(?:,?[T ]+(?P<time>\d\d?:\d\d.*))?$")
    dates = pc.replace_substring_regex(parts.field("date"), "[-/., ]+", " ")
    times = pc.replace_substring_regex(parts.field("time"), "^$", "00:00")
    offsets = _parse_first_format(times, TIME_FORMATS) - np.datetime64("1900-01-01")
    result = pa.array(_parse_first_format(dates, formats) + offsets)
    if result.null_count > values.null_count:
        raise ValueError("A date or time is invalid.")
    return result


def _parse_first_format(values: pa.Array, formats: Sequence[str]) -> Any:
    codes, distinct = pd.factorize(values.to_pandas(), use_na_sentinel=False)
    result = np.full(len(distinct), "NaT", "M8[us]")
    for date_format in formats:
        missing = np.isnat(result)
        result[missing] = pd.to_datetime(distinct[missing], format=date_format, errors="coerce")
    return result[codes]


def _build_datetime_format(pattern: str, formats: str, dayfirst: bool | None = None) -> CellFormat:
    convert = partial(_convert_datetimes, formats.split("|"))
    convention = None if dayfirst is None else ("dayfirst", dayfirst)
    pattern = f"(?:{pattern}){TIME_SUFFIX}"
    return CellFormat("datetime", pa.timestamp("us"), pattern, convert, convention)


VERBATIM_TEXT = CellFormat("verbatim", pa.large_string(), ".*")
TEXT = CellFormat("text", pa.large_string(), ".*", _convert_text)
DIGITS = TEXT._replace(pattern=r"\d+")

# In order of preference. Formats that assume no convention come before those that do.
FORMATS = [
    CellFormat("number", pa.bool_(), "true|false"),
    _build_number_format(pa.int64()),
    _build_number_format(pa.uint64()),
    DIGITS,
    _build_number_format(pa.float64()),
    *(_build_number_format(kind, mark) for kind in (pa.int64(), pa.float64()) for mark in ".,"),
    _build_datetime_format(
        r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-\d\d|\d\d?\. ?\d\d?\. ?\d\d(?:\d\d)?",
        "%Y %m %d|%d %m %Y|%d %m %y|%Y %m",
    ),
    _build_datetime_format(
        rf"(?:\d\d?\W+{MONTH}|{MONTH}\W+\d\d?)\W+\d\d(?:\d\d)?",
        "%d %b %Y|%d %B %Y|%b %d %Y|%B %d %Y|%d %b %y",
    ),
    CellFormat("datetime", pa.timestamp("us", "UTC"), UTC_DATETIME, _convert_utc_datetimes),
    _build_datetime_format(NUMERIC_DATE, "%d %m %Y|%d %m %y", dayfirst=True),
    _build_datetime_format(NUMERIC_DATE, "%m %d %Y|%m %d %y", dayfirst=False),
    CellFormat("number", pa.duration("us"), DURATION, _convert_durations),
    CellFormat("category", pa.bool_(), "true|false"),
    CellFormat("category", pa.float64(), rf"{NUMERIC_CODE}|-?(?:0|[1-9]\d{{0,8}})\.0"),
    CellFormat("verbatim", pa.int64(), r"0|-?[1-9]\d*"),
]
TEXT_KINDS = ["text", "category"]
COLUMN_KINDS = ["number", "datetime", *TEXT_KINDS, "verbatim"]


def parse_cells(cell_format: CellFormat, na_values: Sequence[str], cells: pa.Array) -> pa.Array:
    """Convert `cells`, which the inference has validated."""
    encoded = cells.dictionary_encode()
    values = _mask_missing(encoded.dictionary, na_values, cell_format.kind)
    return cell_format.convert(values, cell_format.data_type).take(encoded.indices)


def select_category_kind(categories: Sequence[str]) -> str:
    """Return the column kind under which the cells of `categories` give those categories."""
    values = pa.array(categories, TEXT.data_type)
    if _convert_text(_mask_missing(values, NA_VALUES, "text"), values.type) != values:
        return "verbatim"
    return (
        "text"
        if _match_pattern(values, f"(?-i){NUMERIC_CODE}|true|false").false_count
        else "category"
    )


def _mask_missing(values: pa.Array, na_values: Sequence[str], kind: str | None) -> pa.Array:
    """Return `values` without surrounding whitespace, and with null for each missing one."""
    markers = [""]
    if kind != "verbatim":
        values = pc.utf8_trim_whitespace(values)
        markers += na_values if kind in TEXT_KINDS else [*na_values, *NON_TEXT_NA_VALUES]
    return pc.if_else(pc.is_in(values, pa.array(markers)), None, values)


class Cell(NamedTuple):
    file: str
    row_number: int  # from 1, below the header
    text: str

    def __str__(self) -> str:
        return f"{self.text!r:.60} in data row {self.row_number} of {self.file}"


@dataclass
class ColumnProfile:
    """Mergeable evidence for a column's format. Counts are of each block's distinct values."""

    kind: str | None  # as the user declared it
    rejections: dict[int, Cell] = field(default_factory=dict)  # by index in FORMATS
    counts: Counter[str] = field(default_factory=Counter)  # of "all", "value_like", "zero_padded"
    zero_padded_cell: Cell | None = None
    widths: set[int] = field(default_factory=set)  # the least and greatest length of each block

    def list_candidates(self) -> list[int]:
        """Return the indices of the formats that accept every value so far."""
        kinds = [self.kind] if self.kind else ["number", "datetime", "text"]
        return [i for i, f in enumerate(FORMATS) if f.kind in kinds and i not in self.rejections]

    def add_cells(self, cells: pa.Array, na_values: Sequence[str], start: int, file: str) -> None:
        """Include `cells`, of which the first has row index `start` in `file`."""
        raw_values = cells.unique()
        masked_values = _mask_missing(raw_values, na_values, self.kind)
        if not (values := masked_values.drop_null()):
            return

        def locate_value(value: pa.Scalar) -> Cell:
            row_index = cells.index(raw_values[masked_values.index(value).as_py()]).as_py()
            return Cell(file, start + row_index + 1, value.as_py())

        widths, is_digits = pc.binary_length(values).to_numpy(), pc.ascii_is_decimal(values)
        is_zero_padded = np.logical_and(is_digits, pc.starts_with(values, "0")) & (widths > 1)
        if is_zero_padded.any():
            self.zero_padded_cell = locate_value(values[is_zero_padded.argmax()])
        # Each format accepts all short integers or none, so the first represents the others.
        is_short_integer = np.logical_and(is_digits, widths < 10) & ~is_zero_padded
        is_short_integer[is_short_integer.argmax()] = False
        tested_values = values.filter(~is_short_integer)
        for index in self.list_candidates():
            if (value := _find_invalid_value(tested_values, FORMATS[index])) is not None:
                self.rejections[index] = locate_value(value)
        value_like = values
        if not self.list_candidates():
            value_like = values.filter(_match_pattern(values, VALUE_LIKE))
        self.counts.update(
            all=len(values), value_like=len(value_like), zero_padded=is_zero_padded.sum()
        )
        self.widths |= {widths.min(), widths.max()}

    def merge_profile(self, other: ColumnProfile) -> ColumnProfile:
        return ColumnProfile(
            self.kind,
            other.rejections | self.rejections,
            self.counts + other.counts,
            self.zero_padded_cell or other.zero_padded_cell,
            self.widths | other.widths,
        )

    def find_last_rejection(self, declared: Mapping[str, Any]) -> Cell:
        """The format that was rejected last is the one that fits the column best."""
        return max(c for i, c in self.rejections.items() if _is_permitted(FORMATS[i], declared))


def _find_invalid_value(values: pa.Array, cell_format: CellFormat) -> pa.Scalar | None:
    """Return the first value that `cell_format` rejects."""

    def is_rejected(prefix_length: int) -> bool:
        with suppress(ValueError):
            if not _match_pattern(values[:prefix_length], cell_format.pattern).false_count:
                cell_format.convert(values[:prefix_length], cell_format.data_type)
                return False
        return True

    for length in (8, len(values)):  # most formats fail at once, which a prefix shows cheaply
        if is_rejected(length):
            return values[bisect.bisect_left(range(1, length), True, key=is_rejected)]
    return None


def select_formats(
    profiles: Mapping[str, ColumnProfile], declared: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, CellFormat]:
    """Return each column's format, or raise ValueError.

    A convention such as `decimal` comes from `declared`, or else from the column's own values,
    or else from the unambiguous columns and `defaults`, if those agree.
    """
    candidates = {name: _list_formats(profile, declared) for name, profile in profiles.items()}
    if mixed := {name: profiles[name] for name, formats in candidates.items() if not formats}:
        raise _build_mixed_column_error(mixed, declared)
    observed = {formats[0].convention for formats in candidates.values() if len(formats) == 1}
    selected = {}
    for name, formats in candidates.items():
        known = [f for f in formats if f.convention in {*observed, *defaults.items()}] or formats
        if len(known) > 1:
            cell = profiles[name].find_last_rejection(declared)
            options = " or ".join("{}={!r}".format(*f.convention or ()) for f in formats)
            raise ValueError(f"Column {name!r} is ambiguous: it has {cell}. Pass {options}.")
        selected[name] = known[0]
    return selected


def _list_formats(profile: ColumnProfile, declared: Mapping[str, Any]) -> list[CellFormat]:
    """Return the best format of the column, or the best for each convention that fits it."""
    counts, kind = profile.counts, profile.kind
    formats = [FORMATS[i] for i in profile.list_candidates() if _is_permitted(FORMATS[i], declared)]
    if not counts["all"] and kind in (None, "number"):
        return [_build_number_format(pa.float64())]
    if counts["zero_padded"] and formats and not kind:
        # One value with a leading zero among numbers of other lengths may be a stray cell.
        is_code = DIGITS in formats and (counts["zero_padded"] > 1 or len(profile.widths) == 1)
        return [DIGITS] if is_code else []
    if min(profile.widths, default=0) < MIN_IDENTIFIER_DIGITS:
        formats = [f for f in formats if f is not DIGITS]
    if formats and not formats[0].convention:
        return formats[:1]
    if formats:
        return sorted({f.convention: f for f in reversed(formats)}.values(), key=FORMATS.index)
    if kind == "verbatim":
        return [VERBATIM_TEXT]
    is_mostly_text = kind is None and 2 * counts["value_like"] < counts["all"]
    return [TEXT] if kind in TEXT_KINDS or is_mostly_text else []


def _is_permitted(cell_format: CellFormat, declared: Mapping[str, Any]) -> bool:
    parameter, value = cell_format.convention or ("", None)
    return declared.get(parameter) in (None, value)


def _build_mixed_column_error(
    profiles: Mapping[str, ColumnProfile], declared: Mapping[str, Any]
) -> ValueError:
    """Describe the first column, and name all, so that one more attempt can succeed."""
    name, profile = next(iter(profiles.items()))
    stray_cell = profile.list_candidates() and not profile.kind and profile.zero_padded_cell
    cell = stray_cell or profile.find_last_rejection(declared)
    expected = f"must hold {profile.kind} values" if profile.kind else "looks like numbers or dates"
    fault = "has a leading zero" if stray_cell else "cannot be read as one"
    as_text = {key: "text" for key, each in profiles.items() if not each.kind}
    return ValueError(
        f"Column {name!r} {expected}, but {cell} {fault}. Correct the value, or pass "
        f"na_values=[{cell.text!r:.60}] if it is missing."
        + (f" If these columns hold codes, pass column_types={as_text}." if as_text else "")
    )
