"""Encoded rows as the inputs of the network: embedding indices, numbers and cell statistics.

A variable is a column, or a column modulo a period. Its position is a category's code, or a
number's fractional index among its knots.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.backends.specs import FOLD_BITS, Position
from distlearn.data.block import to_dense
from distlearn.data.sampling import hash_rows
from distlearn.feature_learning.crosses import CellTable
from distlearn.feature_learning.warp import Tables
from distlearn.schema.categories import CategoricalColumn
from distlearn.utils.types import FloatArray, IntArray, Matrix

# Whitened numbers approach this bound smoothly.
SOFT_BOUND = 4.0


class Variables(NamedTuple):
    """The numbers that have knots come first, then the other numbers, then the categories."""

    columns: IntArray  # of X, for each number
    periods: FloatArray  # of the first numbers, which are phases
    fill_values: FloatArray  # replace NaN, unless they are NaN because training saw it too
    knots: Tables  # from a number to its position
    categories: tuple[CategoricalColumn, ...]

    def extract_numbers(self, X: Matrix) -> FloatArray:
        numbers = np.ascontiguousarray(to_dense(X[:, self.columns]), float)
        numbers[:, : len(self.periods)] %= self.periods
        np.copyto(numbers, self.fill_values, where=np.isnan(numbers))
        return numbers

    def compute_positions(self, X: Matrix, numbers: FloatArray) -> FloatArray:
        """Return the positions of the numbers that have knots, and then of the categories."""
        count = len(self.knots.sources)
        positions = np.empty((len(numbers), count + len(self.categories)))
        positions[:, :count] = self.knots(numbers)
        positions[:, :count][np.isnan(numbers[:, :count])] = Position.MISSING
        for index, column in enumerate(self.categories, count):
            codes = np.nan_to_num(X[:, column.column_index], nan=Position.MISSING)
            positions[:, index] = np.fmod(codes, column.code_count)  # without the fold
        return positions


class Standardizer(NamedTuple):
    """Clips numbers to their range in training, scales them, and decorrelates the first ones."""

    bounds: FloatArray
    mean: FloatArray
    scale: FloatArray
    whitener: FloatArray

    def __call__(self, numbers: FloatArray) -> FloatArray:
        kept = np.arange(len(self.mean))
        numbers = np.where(np.isnan(numbers), self.mean, numbers)
        values = cpu.standardize_columns(numbers, kept, self.mean, self.scale, self.bounds)
        values[:, : len(self.whitener)] = values[:, : len(self.whitener)] @ self.whitener
        values = values.astype(np.float32)
        return values / np.sqrt(1 + np.square(values / SOFT_BOUND))


class EmbeddingTables(NamedTuple):
    """Table t is indexed by the position of variables[t] times scales[t]."""

    variables: IntArray
    scales: FloatArray
    offsets: IntArray  # of each table's first entry, and of the end


class NetworkInputs(NamedTuple):
    indices: FloatArray  # of the embeddings, as (row, table)
    values: FloatArray  # the standardized numbers, then the statistics

    def take_rows(self, rows: slice) -> NetworkInputs:
        return NetworkInputs(self.indices[rows], self.values[rows])


@dataclass(frozen=True, eq=False)
class InputEncoder:
    variables: Variables
    standardizer: Standardizer
    tables: EmbeddingTables
    target_scales: tuple[FloatArray, ...]  # for the schema's target statistics of each category
    crosses: tuple[CellTable, ...] = ()

    @property
    def value_count(self) -> int:
        own_count = len(self.standardizer.mean) + sum(map(len, self.target_scales))
        return own_count + sum(len(cross.scales) for cross in self.crosses)

    def compute_positions(self, X: Matrix) -> FloatArray:
        return self.variables.compute_positions(X, self.variables.extract_numbers(X))

    def encode_rows(self, X: Matrix) -> NetworkInputs:
        numbers = self.variables.extract_numbers(X)
        positions = self.variables.compute_positions(X, numbers)
        values = [self.standardizer(numbers)]
        for column, scales in zip(self.variables.categories, self.target_scales, strict=True):
            if len(scales):
                values.append(column.lookup_inputs(X[:, column.column_index]) * scales)
        folds = assign_folds(X) if any(cross.has_folds for cross in self.crosses) else None
        values += [cross.compute_statistics(positions, folds) for cross in self.crosses]
        indices = cpu.index_embeddings(positions, *self.tables)
        return NetworkInputs(indices, np.concatenate(values, axis=1, dtype=np.float32))

    def merge_folds(self) -> InputEncoder:
        return replace(self, crosses=tuple(cross.merged for cross in self.crosses))


def assign_folds(X: Matrix) -> IntArray:
    """Return each row's cross-fitting fold. Equal rows share one, so that they cannot leak."""
    return (hash_rows(X) >> 64 - FOLD_BITS).astype(np.uint32)
