"""The distribution of each encoded column, which a model keeps in place of training rows."""

from typing import Any

import numpy as np

from distlearn.data.block import Block, to_dense
from distlearn.data.tables import Table
from distlearn.linalg.statistics import resample_systematically
from distlearn.schema.schema import Schema
from distlearn.utils.types import FloatArray

MAX_COLUMNS = 1024
STRATUM_COUNT = 63
# The minimum, the midpoint of each equally probable stratum, and the maximum.
QUANTILE_LEVELS = np.r_[0, (np.arange(STRATUM_COUNT) + 0.5) / STRATUM_COUNT, 1]
MIN_SORTED_ROWS, MAX_SORTED_ROWS, MAX_SORTED_VALUES = 256, 8192, 2**16


def has_marginals(X: Any) -> bool:
    """Return whether the encoded X is numeric, and narrow enough to summarize by column."""
    return X.shape[1] <= MAX_COLUMNS and (not isinstance(X, Table) or X.is_numeric)


def convert_to_dense_numbers(X: Any) -> FloatArray:
    return X.to_numbers() if isinstance(X, Table) else to_dense(X)


def convert_training_rows(X: Any, schema: Schema) -> FloatArray:
    """Return a dense copy of encoded training rows, with category codes that select no fold."""
    X = convert_to_dense_numbers(X).astype(float)
    for column in schema.categorical_columns:
        X[:, column.column_index] %= column.code_count
    return X


def compute_column_quantiles(
    rows: Block, schema: Schema, previous: FloatArray | None, previous_fraction: float
) -> FloatArray | None:
    """Return the `QUANTILE_LEVELS` of each column as (column, level), with NaN sorted last.

    The `previous` quantiles stand for `previous_fraction` of the weight.
    """
    if not has_marginals(rows.X):
        return None
    size = min(max(MAX_SORTED_VALUES // rows.X.shape[1], MIN_SORTED_ROWS), MAX_SORTED_ROWS)
    size = min(size, max(rows.row_count * (4 if previous_fraction else 1), MIN_SORTED_ROWS))
    previous_size = 0 if previous is None else min(round(size * previous_fraction), size - 1)
    indices = resample_systematically(rows.sample_weight, size - previous_size)
    values = convert_training_rows(rows.X[indices], schema).T
    if previous is not None and previous_size:
        extremes = previous[:, [0, -1]]
        values = np.hstack([values, _select_midpoints(previous, previous_size), extremes])
    count = values.shape[1]
    return np.sort(values)[:, np.minimum(QUANTILE_LEVELS * count, count - 1).astype(int)]


def draw_latin_hypercube(quantiles: FloatArray, size: int, rng: np.random.Generator) -> FloatArray:
    """Return `size` rows of independent columns, each of which covers its distribution evenly."""
    return np.ascontiguousarray(rng.permuted(_select_midpoints(quantiles, size), axis=1).T)


def _select_midpoints(quantiles: FloatArray, size: int) -> FloatArray:
    return quantiles[:, 1 + resample_systematically(np.ones(STRATUM_COUNT), size)]
