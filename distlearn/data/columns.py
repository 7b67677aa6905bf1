"""Named columns: stacking them as numbers, and checking them against those of a fitted model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distlearn.utils.partitions import compute_spans, generate_slices

MAX_LISTED_NAMES = 5
TILE_BYTES = 2**19


def convert_to_seconds(array: Any) -> Any:
    """Return durations in seconds and dates in seconds since 1970; other values unchanged."""
    if array.dtype.kind == "M":
        array = array - np.datetime64(0, "s")
    return array / np.timedelta64(1, "s") if array.dtype.kind == "m" else array


def find_common_dtype(dtypes: Mapping[Any, np.dtype[Any]]) -> np.dtype[Any]:
    """Return the type that holds every column, with times as seconds."""
    for name, dtype in dtypes.items():
        if dtype.kind not in "biufcmM":
            raise ValueError(f"Column {name!r} must hold numbers (its type is {dtype}).")
    return np.result_type(*{float if dtype.kind in "mM" else dtype for dtype in dtypes.values()})


def stack_columns(parts: Sequence[Any], dtype: np.dtype[Any]) -> Any:
    """Concatenate vectors and matrices along the columns, with times as seconds."""
    matrices = [convert_to_seconds(part[:, None] if part.ndim == 1 else part) for part in parts]
    spans = compute_spans(matrix.shape[1] for matrix in matrices)
    out = np.empty((len(parts[0]), spans[-1][1]), dtype)
    # Writing a column touches every cache line of the rows, so a tile must fit in the cache.
    tile_row_count = max(TILE_BYTES // max(out[:1].nbytes, 1), 1024)
    for rows in generate_slices(len(out), tile_row_count):
        for matrix, (start, stop) in zip(matrices, spans, strict=True):
            out[rows, start:stop] = matrix[rows]
    return out


def get_string_names(labels: Any) -> list[str] | None:
    """Return the column labels if they are strings, and otherwise None."""
    if labels is None:
        return None
    labels = list(labels)
    is_string = [isinstance(label, str) for label in labels]
    if any(is_string) and not all(is_string):
        raise TypeError(
            "Feature names are only supported if all columns have string names. Convert them with "
            "X.columns = X.columns.astype(str)."
        )
    return labels if any(is_string) else None


def set_input_columns(estimator: Any, count: int, names: list[str] | None) -> None:
    estimator.n_features_in_ = count
    if names is not None:
        estimator.feature_names_in_ = np.array(names, object)
    elif hasattr(estimator, "feature_names_in_"):
        del estimator.feature_names_in_


def check_input_columns(estimator: Any, count: int, names: list[str] | None) -> None:
    """scikit-learn's check and messages. Its own version finds no names on lazy inputs."""
    class_name = type(estimator).__name__
    fitted = getattr(estimator, "feature_names_in_", None)
    if names is not None and fitted is not None:
        _check_same_names(fitted.tolist(), names)
    elif names is not None:
        warnings.warn(
            f"X has feature names, but {class_name} was fitted without feature names", stacklevel=5
        )
    elif fitted is not None:
        warnings.warn(
            f"X does not have valid feature names, but {class_name} was fitted with feature names",
            stacklevel=5,
        )
    if count != (expected := getattr(estimator, "n_features_in_", count)):
        raise ValueError(
            f"X has {count} features, but {class_name} is expecting {expected} features as input."
        )


def _check_same_names(fitted: list[str], actual: list[str]) -> None:
    if fitted == actual:
        return
    differences = {
        "unseen at fit time": set(actual) - set(fitted),
        "seen at fit time, yet now missing": set(fitted) - set(actual),
    }
    details = "".join(
        f"Feature names {description}:\n" + _format_name_list(sorted(names))
        for description, names in differences.items()
        if names
    )
    raise ValueError(
        "The feature names should match those that were passed during fit.\n"
        + (details or "Feature names must be in the same order as they were in fit.\n")
    )


def _format_name_list(names: list[str]) -> str:
    listed = names[:MAX_LISTED_NAMES] + ["..."] * (len(names) > MAX_LISTED_NAMES)
    return "".join(f"- {name}\n" for name in listed)
