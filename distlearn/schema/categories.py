"""Categories by value: counting them in bounded memory, and encoding them as codes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from distlearn.data.tables import convert_to_floats, is_text
from distlearn.utils.types import FloatArray

MAX_CATEGORIES = 2**16
MAX_ONE_HOT_CATEGORIES = 64
FOLD_COUNT = 8
NUMBER_PATTERN = r"(?i)^(-?[\d.]+(e[-+]?\d+)?|true|false)$"


class CategoricalColumn(NamedTuple):
    """The categories of column `column_index` of X, as text, the most frequent first.

    A category's code is its position. Any other value has the code `len(categories)`, and a
    missing value NaN. Row `code` of `inputs` holds the model inputs, and the last row those of NaN.
    Target statistics are cross-fitted: `inputs` then has further rows for the codes of each fold.
    """

    column_index: int
    categories: tuple[str, ...]
    inputs: FloatArray

    @classmethod
    def from_counts(
        cls, column_index: int, counts: Any, row_count: int, has_missing: bool
    ) -> CategoricalColumn:
        """Return a one-hot encoding of the most frequent categories in `counts`.

        An unknown category gets the mean of that encoding, which is neutral.
        """
        if len(counts) > MAX_ONE_HOT_CATEGORIES:  # identifiers tell nothing about other rows
            counts = counts.filter(pc.field("count") > 1)
        counts = counts.sort_by([("count", "descending"), ("value", "ascending")])
        mean = counts["count"].to_numpy()[:MAX_ONE_HOT_CATEGORIES] / row_count
        inputs = np.vstack([np.eye(len(counts), len(mean)), mean, mean * (not has_missing)])
        return cls(column_index, tuple(counts["value"].to_pylist()), inputs.astype(np.float32))

    def reserve_target_statistics(self) -> CategoricalColumn:
        """If the categories are too many for one-hot, return rows for all folds, without inputs."""
        if len(self.categories) <= MAX_ONE_HOT_CATEGORIES:
            return self
        return self._replace(inputs=np.empty((self.code_count * (FOLD_COUNT + 1) + 1, 0)))

    @property
    def fold_count(self) -> int:
        return (len(self.inputs) - 1) // self.code_count - 1

    @property
    def code_count(self) -> int:
        """The number of codes in one fold."""
        return len(self.categories) + 1

    def encode_column(self, column: Any, name: Any) -> FloatArray:
        """Return the float32 codes of an Arrow array."""
        indices, values = factorize_column(column, name)
        categories = _convert_categories(self.categories)
        if not is_text(column) and _has_match(values, NUMBER_PATTERN):
            _check_numeric_categories(categories, name)
        codes = pc.index_in(values, categories)
        if codes.null_count and len(categories):
            normalized = map(_normalize_spelling, (values, categories))
            codes = pc.coalesce(codes, pc.index_in(*normalized))
        codes = np.fmin(codes.to_numpy(zero_copy_only=False), len(categories), dtype=np.float32)
        if values.null_count:
            codes[values.is_null().to_numpy(zero_copy_only=False)] = np.nan
        if indices.null_count:
            return pa.array(codes).take(indices).to_numpy(zero_copy_only=False)
        return codes.take(indices.to_numpy())

    def lookup_inputs(self, codes: FloatArray) -> FloatArray:
        return self.inputs.take(np.fmin(codes, len(self.inputs) - 1).astype(np.intp), axis=0)


@functools.lru_cache(256)  # the conversion would dominate the prediction of a single row
def _convert_categories(categories: tuple[str, ...]) -> Any:
    return pa.array(categories, pa.large_string())


def factorize_column(column: Any, name: Any) -> tuple[Any, Any]:
    """Return Arrow arrays of each row's index into the distinct values, and of those as text.

    A dictionary-encoded column is not hashed again.
    """
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.int32()), pa.array([], pa.large_string())
    column = column.dictionary_encode()
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.indices, _format_values(column.dictionary, name)


def _format_values(values: Any, name: Any) -> Any:
    """Return text that is equal for equal values of any type, such as 3, 3.0 and "3"."""
    if is_text(values) or pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        return values.cast(pa.large_string())
    if isinstance(values, pa.ExtensionArray):  # such as the intervals of `pandas.cut`
        return pa.array(map(str, values.storage.to_pylist()), pa.large_string())
    numbers = convert_to_floats(values, name)
    is_integer = (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**63)
    integers = pa.array(np.where(is_integer, numbers, 0).astype(np.int64)).cast(pa.large_string())
    fractions = pa.array(numbers, from_pandas=True).cast(pa.large_string())
    return pc.if_else(is_integer, integers, fractions)


def _normalize_spelling(values: Any) -> Any:
    """Return text in which "3.0" is "3", and booleans are "0" and "1"."""
    for pattern, replacement in (
        (r"^(-?\d+)\.0+$", r"\1"),
        ("(?i)^false$", "0"),
        ("(?i)^true$", "1"),
    ):
        values = pc.replace_substring_regex(values, pattern, replacement)
    return values


def _has_match(values: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(values, pattern)).as_py())


def _check_numeric_categories(categories: Any, name: Any) -> None:
    """Raise an error if numbers cannot match `categories`, and so would all count as unseen."""
    if _has_match(categories, r"^0\d+$"):
        raise ValueError(
            f"Column {name!r} holds numbers, but it was text with leading zeros in fit. Read it "
            "as text."
        )
    if len(categories) and not _has_match(categories, NUMBER_PATTERN):
        raise ValueError(
            f"Column {name!r} holds numbers or times, but it held text such as "
            f"{categories[0].as_py()!r} in fit."
        )


def count_categories(column: Any, name: Any) -> Any:
    """Return an Arrow table of the `value` and `count` of each category that occurs."""
    indices, values = factorize_column(column, name)
    counts = np.bincount(indices.drop_null().to_numpy().astype(np.intp), minlength=len(values))
    return pa.table({"value": values, "count": counts}).filter(counts > 0).drop_null()


def merge_category_counts(tables: Sequence[Any]) -> Any:
    """Add counts, and keep at most `MAX_CATEGORIES` as a Misra-Gries summary does.

    The counts are exact if there are no more categories. Otherwise, every category with more
    than 1 / `MAX_CATEGORIES` of the rows is kept.
    """
    grouped = pa.concat_tables(tables).group_by("value", use_threads=False)
    totals = grouped.aggregate([("count", "sum")])
    counts = totals["count_sum"].to_numpy()
    if len(counts) > MAX_CATEGORIES:
        counts = counts - np.partition(counts, -MAX_CATEGORIES - 1)[-MAX_CATEGORIES - 1]
    return pa.table({"value": totals["value"], "count": counts}).filter(counts > 0)
