"""Named dimensions: which one holds the rows, and how xarray objects align."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from distlearn.utils.types import ArrayLike

ROW_NAMES = {"obs", "observation", "observations", "row", "rows", "sample", "samples"}
COLUMN_NAMES = {"col", "cols", "column", "columns", "feature", "features", "variable", "variables"}


def find_row_axis(dimensions: Sequence[Any]) -> int | None:
    """Return a matrix's row axis if the suffixes of the dimension names identify it."""
    first, second = (str(name).lower().rpartition("_")[2] for name in dimensions)
    if first in ROW_NAMES or second in COLUMN_NAMES:
        return 0
    return 1 if second in ROW_NAMES or first in COLUMN_NAMES else None


def is_xarray(data: Any) -> bool:
    """Whether `data` is a DataArray or a Dataset. It does not import xarray."""
    module = sys.modules.get("xarray")
    return any(isinstance(data, getattr(module, name, ())) for name in ("DataArray", "Dataset"))


def convert_data_array(data: Any) -> tuple[ArrayLike, list[Any] | None]:
    """Return the values with rows first, lazy if they are chunked, and the column labels."""
    if data.ndim != 2:
        return data.data, None
    data = data.T if find_row_axis(data.dims) else data
    labels = getattr(data, "indexes", {}).get(data.dims[1])
    return data.data, None if labels is None else list(labels)


def align_rows(array: ArrayLike, X: ArrayLike, name: str) -> ArrayLike:
    """Return `array` in the row order of X, if X is an xarray matrix or table and both have labels.

    A cube aligns its arrays itself.
    """
    if not (is_xarray(array) and is_xarray(X)):
        _check_index_order(array, X, name)
        return array
    if not hasattr(X, "data_vars"):
        dimensions = [X.dims[find_row_axis(X.dims) or 0]] if X.ndim == 2 else []
    elif len(dimensions := [*{each for column in X.values() for each in column.dims}]) > 1:
        return array
    return align_coordinates(array, X, dimensions, name)


def _get_pandas_index(data: Any) -> Any:
    pandas = sys.modules.get("pandas")
    is_frame = any(isinstance(data, getattr(pandas, name, ())) for name in ("DataFrame", "Series"))
    return data.index if is_frame else None


def _check_index_order(array: ArrayLike, X: ArrayLike, name: str) -> None:
    """Rows of frames pair up by position. Report indexes that suggest another order."""
    actual, expected = _get_pandas_index(array), _get_pandas_index(X)
    for data, index in (X, actual), (array, expected):
        is_unsorted = index is not None and not index.is_monotonic_increasing
        if is_unsorted and getattr(data, "known_divisions", False):
            raise ValueError(
                f"Of X and {name}, the Dask frame is sorted by its index, as by from_pandas, and "
                "the pandas one is not, but rows pair up by position. Call sort_index() before "
                "from_pandas, or to_numpy() if the order is correct."
            )
    if actual is None or expected is None or actual.equals(expected):
        return
    if actual.nlevels == expected.nlevels and actual.isin(expected).all():
        warnings.warn(
            f"X and {name} have the same index labels in different orders, but rows pair up by "
            f"position. Pass {name}.loc[X.index] to align them, or {name}.to_numpy() if the order "
            "is correct.",
            stacklevel=2,
        )


def align_coordinates(array: Any, X: Any, dimensions: Sequence[Any], name: str) -> Any:
    """Return `array`, which is called `name`, with X's coordinates along `dimensions`, or raise."""
    shared = [dimension for dimension in dimensions if dimension in array.dims]
    for dimension in shared:
        if (size := array.sizes[dimension]) != X.sizes[dimension]:
            raise ValueError(
                f"The dimension {dimension!r} has length {X.sizes[dimension]} in X, but {size} in "
                f'{name}. Select the common coordinates with xarray.align(X, {name}, join="inner").'
            )
        actual, expected = array.indexes.get(dimension), X.indexes.get(dimension)
        if actual is None or expected is None or actual.equals(expected):
            continue
        if not (actual.is_unique and expected.is_unique):
            raise ValueError(
                f"The coordinate {dimension!r} differs between X and {name}, and has duplicates."
            )
        if len(expected.names) > 1 and set(actual.names) == set(expected.names):
            actual = actual.reorder_levels(expected.names)
        indices = actual.get_indexer(expected)
        if (indices < 0).any():
            raise ValueError(
                f"The coordinate {dimension!r} differs between X and {name}: {name} lacks "
                f"{expected[indices.argmin()]}, and has {actual[~actual.isin(expected)][0]}."
            )
        is_reversed = (np.diff(indices) < 0).all()  # a slice needs no shuffle
        array = array.isel({dimension: slice(None, None, -1) if is_reversed else indices})
    aligned = array.indexes.keys() & X.indexes.keys() & set(shared)
    for key in array.coords.keys() & X.coords.keys():  # such as those of a curvilinear grid
        actual, expected = array.coords[key].variable, X.coords[key].variable
        is_comparable = actual.dims and {*actual.dims, *expected.dims} <= set(shared)
        if is_comparable and key not in aligned and not actual.broadcast_equals(expected):
            raise ValueError(f"The coordinate {key!r} differs between X and {name}.")
    return array
