"""A bounded uniform sample of the raw rows of all `partial_fit` batches."""

import itertools
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from distlearn.data.block import Block, concatenate_arrays, to_dense
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RESERVOIR_STRIDE, generate_row_uniforms
from distlearn.data.tables import Table, convert_to_floats, get_column_kind
from distlearn.data.values import validate_inputs, validate_sample_weight
from distlearn.engine.engine import Engine
from distlearn.schema.categories import factorize_column
from distlearn.schema.schema import generate_named_columns
from distlearn.utils.types import FloatArray, IntArray, Matrix

MAX_ROWS, MIN_ROWS = 65536, 1024
MAX_BYTES = 32 * 2**20

type Inputs = Matrix | dict[int, Any]
"""A matrix of numbers, or by index the columns that have values, as floats, datetimes or text."""


class SampledRows(NamedTuple):
    """Of `seen_count` rows, those of positive weight whose uniform is below `rate`."""

    X: Inputs
    y: Any  # as it was passed, but with two dimensions
    sample_weight: FloatArray
    offset: FloatArray
    uniforms: FloatArray
    seen_count: int = 0
    rate: float = 1.0

    @property
    def row_count(self) -> int:
        return len(self.uniforms)

    def take_rows(self, indices: IntArray) -> SampledRows:
        X = self.X
        X = {key: X[key][indices] for key in X} if isinstance(X, dict) else X[indices]
        return SampledRows._make((X, *(array[indices] for array in self[1:5]), *self[5:]))

    def to_frame(self) -> Any:
        return pd.DataFrame(to_dense(self.X), range(self.row_count))

    def to_dataset(self, column_count: int) -> BlockedDataset:
        """Return the rows, weighted to estimate sums over all that were seen."""
        X = self.X
        if isinstance(X, dict):
            X = self.to_frame().reindex(columns=range(column_count))
        y = self.y[:, 0] if self.y.shape[1] == 1 else self.y
        weight, offset = self.sample_weight / self.rate, self.offset if self.offset.any() else None
        return BlockedDataset(X, y, None if (weight == 1).all() else weight, offset=offset)


def update_reservoir(
    previous: SampledRows | None, batch: BlockedDataset, categorical_indices: tuple[int, ...]
) -> SampledRows:
    """Return the sample of the rows of `previous` and `batch`, from one read of `batch`."""
    start, rate = (previous.seen_count, previous.rate) if previous else (0, 1.0)
    seen_count = start + batch.row_count
    capacity = min(max(MAX_BYTES / max(batch.row_bytes, 1), MIN_ROWS), MAX_ROWS)
    rate = min(rate, capacity / seen_count)
    parts = [previous.take_rows(np.flatnonzero(previous.uniforms < rate))] if previous else []
    indices, uniforms = _select_rows(batch, start, rate)
    if indices.size:
        with Engine(batch, reused=False) as engine:
            rows = _convert_block(engine.take_rows(indices), uniforms, categorical_indices)
        parts.append(rows.take_rows(np.flatnonzero(rows.sample_weight)))
    arrays = map(np.concatenate, zip(*(part[1:5] for part in parts), strict=True))
    return SampledRows._make((_concatenate_inputs(parts), *arrays, seen_count, rate))


def _select_rows(batch: BlockedDataset, start: int, rate: float) -> tuple[IntArray, FloatArray]:
    """Return the indices and uniforms of the sampled rows. Memory is that of one block."""
    indices, uniforms = [], []
    for low, high in itertools.pairwise(batch.bounds):
        values = generate_row_uniforms(start + low, high - low, 0, RESERVOIR_STRIDE)
        indices.append(low + np.flatnonzero(values < rate))
        uniforms.append(values[values < rate])
    return np.concatenate(indices), np.concatenate(uniforms)


def _convert_block(
    block: Block, uniforms: FloatArray, categorical_indices: tuple[int, ...]
) -> SampledRows:
    X, y = _normalize_inputs(block.X, categorical_indices), block.y.reshape(block.row_count, -1)
    offset = np.zeros(block.row_count) if block.offset is None else block.offset.astype(float)
    return SampledRows(X, y, validate_sample_weight(block), offset, uniforms)


def _normalize_inputs(X: Any, categorical_indices: tuple[int, ...]) -> Inputs:
    """Return X in types that do not depend on the frame library or on the batch."""
    if not categorical_indices and (not isinstance(X, Table) or X.is_numeric):
        return validate_inputs(X, 0, allow_nan=True)
    columns = {}
    for index, (name, column) in enumerate(generate_named_columns(X)):
        if (kind := get_column_kind(column, name)) is None:
            continue
        if kind == "category" or index in categorical_indices:
            codes, values = factorize_column(column, name)
            columns[index] = values.take(codes).to_numpy(zero_copy_only=False)
        elif kind == "datetime":
            columns[index] = np.round(1e6 * convert_to_floats(column, name)).astype("M8[us]")
        else:
            columns[index] = convert_to_floats(column, name)
    return columns


def _concatenate_inputs(parts: list[SampledRows]) -> Inputs:
    if not any(isinstance(part.X, dict) for part in parts):
        return concatenate_arrays([part.X for part in parts])
    # A column without values has no type, and takes that of the other parts.
    frames = [part.to_frame().dropna(axis=1, how="all") for part in parts]
    return {index: column.to_numpy() for index, column in pd.concat(frames).items()}
