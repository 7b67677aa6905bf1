"""Checks and conversions of the values in a block. An error names the first invalid row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
lazy import pandas as pd

from distlearn.data.block import Block
from distlearn.data.columns import convert_to_seconds
from distlearn.data.tables import Table
from distlearn.utils.types import FloatArray, Matrix


class MissingInputError(ValueError):
    """X contains NaN where it was required, or assumed, to be complete."""


def select_float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 if it holds every value of `dtype`, and otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def load_into_memory(data: Any) -> Matrix:
    """Return a NumPy or CSR array, or a `Table`. Masked entries become NaN, or None in text."""
    if type(data) in (np.ndarray, Table):
        return data
    if hasattr(data, "tocsr"):  # SciPy's, or the sparse package's
        if getattr(data, "fill_value", 0) != 0:
            return data.todense()
        return sparse.csr_array(data if sparse.issparse(data) else data.tocsr())
    if np.ma.is_masked(data):
        values = convert_to_seconds(data.data)
        return np.where(data.mask, np.nan if values.dtype.kind in "biufc" else None, values)
    return np.asarray(data)


def convert_to_numbers(array: Any) -> Any:
    """Return an array that casts to floats, with times as seconds and missing objects as NaN."""
    if array.dtype != object:
        return convert_to_seconds(array)
    values = array.ravel()
    match pd.api.types.infer_dtype(values):
        case "date" | "datetime":
            values = pd.to_datetime(values, utc=True).tz_localize(None).to_numpy()
        case "timedelta":
            values = pd.to_timedelta(values).to_numpy()
        case _:
            values = np.where(pd.isna(values), np.nan, values)
    return convert_to_seconds(values).reshape(array.shape)


def validate_finite(
    array: Any,
    name: str,
    start: int,
    dtype: np.typing.DTypeLike | None = None,
    column_names: Sequence[Any] | None = None,
    allow_nan: bool = False,
) -> Matrix:
    """Return `array` as native floats. Its first row is row `start` of the data called `name`."""
    dtype = np.dtype(dtype or select_float_dtype(array.dtype))
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, but {name} has dtype {array.dtype}.")
    if is_sparse := sparse.issparse(array):
        array = sparse.csr_array(array, dtype=dtype)
        if not array.has_canonical_format:
            array = array.copy()
            array.sum_duplicates()
    else:
        array = _convert_to_dense_floats(array, name, dtype)
    values = array.data if is_sparse else array
    if math.isfinite(values.min(initial=0)) and math.isfinite(values.max(initial=0)):
        return array
    is_invalid = np.isinf(values) if allow_nan else ~np.isfinite(values)
    if not is_invalid.any():
        return array
    first = is_invalid.argmax()
    if is_sparse:
        index = (np.searchsorted(array.indptr, first, "right") - 1, array.indices[first])
    else:
        index = np.unravel_index(first, array.shape)
    location = f"row {start + index[0]}"
    if len(index) > 1:
        location += (
            f", column {column_names[index[1]]!r}" if column_names else f", column {index[1]}"
        )
    if np.isnan(values.flat[first]):
        error_type = MissingInputError if name.endswith("X") else ValueError
        raise error_type(f"{name} contains NaN in {location}.")
    raise ValueError(f"{name} contains infinity in {location}.")


def _convert_to_dense_floats(array: Any, name: str, dtype: np.dtype[Any]) -> FloatArray:
    try:
        return np.ascontiguousarray(convert_to_numbers(array), dtype)
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError  # as in scikit-learn
        raise error_type(f"{name} must hold numbers: {error}.") from error


def validate_inputs(X: Any, start: int, name: str = "X", allow_nan: bool = False) -> Matrix:
    """Return an array, or a table of numbers and times, as a float matrix."""
    if isinstance(X, Table):
        return validate_finite(X.to_numbers(), name, start, None, X.column_names, allow_nan)
    return validate_finite(X, name, start, None, None, allow_nan)


def check_targets_present(y: Any, start: int, column_names: Sequence[Any]) -> None:
    """Raise an error that names the column and row of a missing or infinite value in `y`."""
    y = y.reshape(len(y), len(column_names))
    values = y if y.dtype.kind == "f" else np.where(pd.isna(y), np.nan, 0)
    validate_finite(values, "y", start, None, column_names)


def validate_sample_weight(block: Block) -> FloatArray:
    if block.sample_weight is None:
        return np.ones(block.row_count)
    weight = validate_finite(block.sample_weight, "sample_weight", block.start, float)
    check_non_negative(weight, "sample_weight", block.start)
    return weight


def check_weight_sum(total: float) -> None:
    if not total:
        raise ValueError("The weights are zero in all rows.")


def check_non_negative(values: FloatArray, name: str, start: int) -> None:
    check_rows(values < 0, f"{name} must not be negative, but it is", start)


def check_rows(is_invalid: Any, message: str, start: int) -> None:
    """Raise `message`, followed by the first row in which `is_invalid` has a true value."""
    if is_invalid.any():
        raise ValueError(f"{message} in row {start + np.nonzero(is_invalid)[0][0]}.")


def prepare_inputs(block: Block) -> Block:
    """Return the block with X and any offset as finite floats, and a weight for every row."""
    if block.offset is not None:
        block = block._replace(offset=validate_finite(block.offset, "offset", block.start, float))
    return block._replace(
        X=validate_inputs(block.X, block.start), sample_weight=validate_sample_weight(block)
    )


def validate_targets(block: Block) -> FloatArray:
    """Return y as a float64 array of (row, target)."""
    y = validate_finite(block.y, "y", block.start, float)
    return y[:, None] if y.ndim == 1 else y


def prepare_targets(block: Block) -> Block:
    """Do as `prepare_inputs`, and validate y."""
    y = validate_targets(block)
    return prepare_inputs(block)._replace(y=y)
