"""Infers a schema from all rows, with statistics that are bounded and mergeable."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
lazy import pyarrow as pa

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.tables import Table, get_column_kind
from distlearn.data.values import MissingInputError, validate_inputs
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import LARGE_RESULT_FAN_IN, Reduction
from distlearn.schema.categories import CategoricalColumn, count_categories, merge_category_counts
from distlearn.schema.schema import Schema, generate_named_columns, validate_numbers
from distlearn.utils.reporting import logger
from distlearn.utils.types import FloatArray

type SchemaSource = Schema | tuple[int, ...]
"""A schema that is already fixed, or the columns that are categorical whatever their type."""


class ColumnStatistics(NamedTuple):
    present_counts: FloatArray
    sums: FloatArray
    kinds: dict[int, tuple[Any, str]]  # the name and kind of each column that has a value
    category_counts: dict[int, Any]


def fit_with_schema[T](
    fit: Callable[[BlockedDataset, Schema], T],
    dataset: BlockedDataset,
    source: SchemaSource,
    is_supervised: bool = True,
) -> T:
    """Return `fit(encoded_dataset, schema)`. If `is_supervised`, it calls `complete_schema`.

    Numbers are assumed to be complete, which saves a pass. If a block turns out to have NaN, the
    schema is inferred and `fit` is called again.
    """
    if not isinstance(source, Schema):
        if not source and (dataset.example is None or dataset.example.is_numeric):
            with suppress(MissingInputError):
                return fit(dataset, Schema.from_column_count(dataset.X.shape[1]))
        source = infer_schema(dataset, source)
        if not source.input_count:
            raise ValueError("X has only identifiers and empty columns, so nothing can be learned.")
        if is_supervised:
            columns = (column.reserve_target_statistics() for column in source.categorical_columns)
            source = replace(source, categorical_columns=tuple(columns))
    dataset = dataset.attach_encoder(source.encode_training_rows)
    dataset.input_row_bytes += 8 * max(source.input_count - len(source.means), 0)
    return fit(dataset, source)


def infer_schema(dataset: BlockedDataset, categorical_indices: tuple[int, ...] = ()) -> Schema:
    """Return the schema of X from one pass. `categorical_indices` override the columns' types."""
    logger.info("Inferring the schema of X.")
    with Engine(BlockedDataset(dataset.X), reused=False) as engine:
        present_counts, sums, kinds, counts = engine.reduce(COLUMN_STATISTICS, categorical_indices)
    has_missing = (present_counts > 0) & (present_counts < dataset.row_count)
    # A column without values has no categories, and so no model inputs.
    for index in np.flatnonzero(present_counts == 0).tolist():
        counts[index] = count_categories(pa.nulls(0), index)
    return Schema(
        means=sums / np.maximum(present_counts, 1),
        missing_indices=tuple(np.flatnonzero(has_missing).tolist()),
        datetime_indices=tuple(index for index in sorted(kinds) if kinds[index][1] == "datetime"),
        categorical_columns=tuple(
            CategoricalColumn.from_counts(index, table, dataset.row_count, has_missing[index])
            for index, table in sorted(counts.items())
        ),
    )


def resolve_categorical_features(features: Any, attributes: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the indices that `categorical_features` selects, given X's fitted `attributes`."""
    column_count, names = attributes["n_features_in_"], attributes.get("feature_names_in_", ())
    if isinstance(features, str) and features == "from_dtype":
        return ()
    if isinstance(features, str) or not isinstance(features, Iterable):
        raise ValueError(
            'categorical_features must be "from_dtype", or a list of column names, of column '
            f"indices, or of one boolean per column; got {features!r}."
        )
    features = list(features)
    if all(isinstance(feature, bool | np.bool_) for feature in features):
        if len(features) not in (0, column_count):
            raise ValueError(
                f"categorical_features has {len(features)} booleans for {column_count} columns."
            )
        return tuple(np.flatnonzero(features).tolist())
    indices: dict[Any, int] = {index: index for index in range(column_count)}
    indices |= {name: index for index, name in enumerate(names)}
    if unknown := [feature for feature in features if feature not in indices]:
        raise ValueError(f"categorical_features names columns that X does not have: {unknown}.")
    return tuple(sorted({indices[feature] for feature in features}))


def _compute_statistics(block: Block, categorical_indices: tuple[int, ...]) -> ColumnStatistics:
    if not (categorical_indices or isinstance(block.X, Table)):
        matrix = validate_inputs(block.X, block.start, allow_nan=True)
        return ColumnStatistics(*_sum_columns(matrix), {}, {})
    column_count = block.X.shape[1]
    statistics = ColumnStatistics(np.zeros(column_count), np.zeros(column_count), {}, {})
    for index, (name, column) in enumerate(generate_named_columns(block.X)):
        if (kind := get_column_kind(column, name)) is None:
            continue
        if kind == "category" or index in categorical_indices:
            kind, counts = "category", count_categories(column, name)
            statistics.present_counts[index] = counts["count"].to_numpy().sum()
            statistics.category_counts[index] = merge_category_counts([counts])
        else:
            values = validate_numbers(column, name, block.start)
            (statistics.present_counts[index],), (statistics.sums[index],) = _sum_columns(values)
        if statistics.present_counts[index]:
            statistics.kinds[index] = name, kind
    return statistics


def _sum_columns(matrix: Any) -> tuple[FloatArray, FloatArray]:
    """Return the count and the sum of each column's values that are not NaN."""
    if not sparse.issparse(matrix):
        is_present = ~np.isnan(matrix)
        return is_present.sum(axis=0), matrix.sum(axis=0, dtype=float, where=is_present)
    missing_counts, sums = (
        np.bincount(matrix.indices, weights, matrix.shape[1])
        for weights in (np.isnan(matrix.data), np.nan_to_num(matrix.data))
    )
    return matrix.shape[0] - missing_counts, sums


def _merge_statistics(*parts: ColumnStatistics) -> ColumnStatistics:
    kinds: dict[int, tuple[Any, str]] = {}
    counts: dict[int, list[Any]] = {}
    for part in parts:
        for index, (name, kind) in part.kinds.items():
            if (other_kind := kinds.setdefault(index, (name, kind))[1]) != kind:
                raise ValueError(
                    f"Column {name!r} is a {other_kind} in some rows and a {kind} in others."
                )
        for index, table in part.category_counts.items():
            counts.setdefault(index, []).append(table)
    return ColumnStatistics(
        np.sum([part.present_counts for part in parts], axis=0),
        np.sum([part.sums for part in parts], axis=0),
        kinds,
        {index: merge_category_counts(tables) for index, tables in counts.items()},
    )


COLUMN_STATISTICS = Reduction(
    "column_statistics/1", _compute_statistics, _merge_statistics, LARGE_RESULT_FAN_IN
)
