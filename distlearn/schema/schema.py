"""The schema, and its two steps: raw rows to an encoded matrix, and that to model inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from distlearn.data.block import Block
from distlearn.data.columns import stack_columns
from distlearn.data.sampling import CROSS_FIT_SALT, generate_split_uniforms
from distlearn.data.tables import Table, convert_to_arrow, convert_to_floats, get_column_kind
from distlearn.data.values import MissingInputError, validate_finite, validate_inputs
from distlearn.schema.categories import CategoricalColumn
from distlearn.utils.types import FloatArray, IntArray, Matrix

SECONDS_PER_DAY = 86400

# The mean hour of the day, weekday and day of the year, which stand in for a missing datetime.
CALENDAR_MEANS = np.array([12.0, 3.0, 183.0])


@dataclass(frozen=True, eq=False)
class Schema:
    """What a model knows of the columns of X.

    Attributes
    ----------
    means : ndarray of shape (n_features_in_,)
        What replaces a missing number or datetime. If they are NaN, a missing value is an error.
    missing_indices : tuple of int
        The columns that had missing values in `fit`. Each adds an indicator to the model inputs.
    datetime_indices : tuple of int
        The datetime columns. Each adds the hour of the day, the weekday and the day of the year.
    categorical_columns : tuple of CategoricalColumn
        The `column_index` and `categories` of each categorical column.
    is_raw : bool
        Whether X goes unchanged to a transformer that does its own encoding.
    """

    means: FloatArray
    missing_indices: tuple[int, ...] = ()
    datetime_indices: tuple[int, ...] = ()
    categorical_columns: tuple[CategoricalColumn, ...] = ()
    is_raw: bool = False

    @classmethod
    def from_column_count(cls, column_count: int, is_raw: bool = False) -> Schema:
        """Return a schema of numbers that are assumed to be complete."""
        # A view, because the memory check of a wide sparse X comes later.
        return cls(np.broadcast_to(np.nan, column_count), is_raw=is_raw)

    @property
    def is_identity(self) -> bool:
        """Whether the encoded matrix holds the model inputs already."""
        return not (self.missing_indices or self.datetime_indices or self.categorical_columns)

    @property
    def is_provisional(self) -> bool:
        """Whether X is assumed to be complete, so that a missing value raises an error."""
        return not self.is_raw and bool(np.isnan(self.means[0]))

    @property
    def kinds(self) -> list[str]:
        """Each column's kind: "number", "datetime" or "category"."""
        kinds = dict.fromkeys(self.datetime_indices, "datetime")
        kinds |= {column.column_index: "category" for column in self.categorical_columns}
        return [kinds.get(index, "number") for index in range(len(self.means))]

    @cached_property
    def _number_indices(self) -> IntArray:
        categorical = [column.column_index for column in self.categorical_columns]
        return np.delete(np.arange(len(self.means)), categorical)

    @property
    def input_sources(self) -> IntArray:
        """For each model input, the index of its column in X."""
        sources: list[Any] = [self._number_indices, self.missing_indices]
        sources += [[index] * len(CALENDAR_MEANS) for index in self.datetime_indices]
        sources += [[c.column_index] * c.inputs.shape[1] for c in self.categorical_columns]
        return np.concatenate(sources).astype(np.intp)

    @property
    def input_count(self) -> int:
        return len(self.means if self.is_identity else self.input_sources)

    def sum_by_column(self, values: FloatArray) -> FloatArray:
        """Sum `values`, whose first axis is the model inputs, over each column's inputs."""
        sums = np.zeros((len(self.means), *values.shape[1:]))
        np.add.at(sums, self.input_sources, values)
        return sums

    def estimate_means(self, sample: Block) -> Schema:
        """Return this schema with the means of `sample`, if it was assumed to be complete."""
        if not self.is_provisional:
            return self
        fractions = sample.sample_weight / sample.sample_weight.sum()
        return replace(self, means=(fractions.astype(sample.X.dtype) @ sample.X).astype(float))

    def encode_rows(self, X: Any, start: int = 0, name: str = "X") -> Matrix:
        """Return numbers, seconds and category codes in the shape of X, with NaN where missing.

        The first row of X is row `start` of the data called `name`, for error messages.
        """
        if self.is_raw:
            return X if isinstance(X, Table) else validate_inputs(X, start, name, allow_nan=True)
        # A provisional schema, as of a model from release 0.1, does not know its datetime columns.
        if (
            self.categorical_columns
            or self.datetime_indices
            or (isinstance(X, Table) and not self.is_provisional and X.has_datetimes)
        ):
            columns = list(self._encode_columns(X, start, name))
            return stack_columns(columns, np.result_type(*{column.dtype for column in columns}))
        if self.missing_indices:
            return validate_inputs(X, start, name, allow_nan=True)
        try:
            return validate_inputs(X, start, name)
        except MissingInputError:  # no later step imputes
            if self.is_provisional:
                raise
            return _impute_missing(validate_inputs(X, start, name, allow_nan=True), self.means)

    def encode_training_rows(self, X: Any, start: int, groups: Any = None) -> Matrix:
        """Do as `encode_rows`, with codes that select target statistics of the other folds."""
        matrix = self.encode_rows(X, start)
        if columns := [column for column in self.categorical_columns if column.fold_count]:
            uniforms = generate_split_uniforms(Block(matrix, groups=groups), CROSS_FIT_SALT)
            for column in columns:
                folds = np.ceil(column.fold_count * (1 - uniforms))
                matrix[:, column.column_index] += column.code_count * folds
        return matrix

    def _encode_columns(self, X: Any, start: int, data_name: str) -> Iterator[FloatArray]:
        categorical = {column.column_index: column for column in self.categorical_columns}
        for index, (name, column) in enumerate(generate_named_columns(X)):
            if index in categorical:
                yield categorical[index].encode_column(column, name)
                continue
            kind = get_column_kind(column, name)
            expected = "datetime" if index in self.datetime_indices else "number"
            if {kind, expected} == {"number", "datetime"}:
                raise ValueError(f"Column {name!r} holds {kind}s, but it held {expected}s in fit.")
            yield validate_numbers(column, name, start, data_name)

    def expand_inputs(self, matrix: Matrix) -> Matrix:
        """Return the model inputs of encoded rows, in the order of `input_sources`."""
        if self.is_identity:
            return matrix
        if sparse.issparse(matrix):
            indicators = matrix[:, list(self.missing_indices)]
            indicators.data = np.isnan(indicators.data).astype(matrix.dtype)
            return sparse.hstack([_impute_missing(matrix, self.means), indicators], format="csr")
        numbers = self._number_indices
        inputs = [_impute_missing(matrix[:, numbers], self.means[numbers])]
        inputs += [np.isnan(matrix[:, self.missing_indices])]
        inputs += [_compute_calendar(matrix[:, index]) for index in self.datetime_indices]
        inputs += [c.lookup_inputs(matrix[:, c.column_index]) for c in self.categorical_columns]
        output = np.empty((len(matrix), sum(part.shape[1] for part in inputs)), matrix.dtype)
        return np.concatenate(inputs, axis=1, out=output)

    __call__ = expand_inputs  # operators store the schema itself as their preprocessing step

    def compute_training_inputs(self, X: Any, start: int, groups: Any = None) -> Matrix:
        return self.expand_inputs(self.encode_training_rows(X, start, groups))


def generate_named_columns(X: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the name, or else the index, of each column of X, and its Arrow array."""
    if sparse.issparse(X):
        raise ValueError("X must be dense if it has categorical or datetime columns.")
    if isinstance(X, Table):
        return zip(X.column_names, X.generate_columns(), strict=True)
    return ((index, convert_to_arrow(column, index)) for index, column in enumerate(X.T))


def validate_numbers(column: Any, name: Any, start: int, data_name: str = "X") -> FloatArray:
    """Return an Arrow array as a matrix of one column, which may contain NaN but not infinity."""
    values = convert_to_floats(column, name)[:, None]
    return validate_finite(values, data_name, start, None, [name], allow_nan=True)


def _impute_missing(matrix: Matrix, means: FloatArray) -> Matrix:
    if not sparse.issparse(matrix):
        return np.where(np.isnan(matrix), means.astype(matrix.dtype), matrix)
    values = _impute_missing(matrix.data, means[matrix.indices])
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


def _compute_calendar(seconds: FloatArray) -> FloatArray:
    """Return the hour of the day, the weekday (Monday is 0) and the day of the year, in UTC."""
    is_missing = np.isnan(seconds)
    days = np.floor(np.where(is_missing, 0, seconds) / SECONDS_PER_DAY).astype(np.int64)
    new_year_days = days.view("M8[D]").astype("M8[Y]").astype("M8[D]").view(np.int64)
    hours = (seconds - days * SECONDS_PER_DAY) / 3600
    calendar = np.column_stack([hours, (days + 3) % 7, days - new_year_days + 1])
    calendar[is_missing] = CALENDAR_MEANS
    return calendar
