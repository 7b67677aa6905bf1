"""The one bounded sample of rows that reaches the driver."""

from typing import NamedTuple

import numpy as np

from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.sampling import (
    SAMPLING_STRIDE,
    RowSelector,
    draw_importance_sample,
    draw_sample_indices,
    generate_row_uniforms,
)
from distlearn.data.values import check_weight_sum
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.utils.types import FloatArray

MAX_SAMPLE_BYTES = 256 * 2**20
MIN_SAMPLE_ROWS = 1024

# Classes, or nonzero weights, that are rarer than uniform by this factor are oversampled.
RARITY_FACTOR = 16


class DriverSample(NamedTuple):
    """Sampled rows, with weights divided by their inclusion probabilities."""

    rows: Block
    is_complete: bool  # whether these are all the rows that have any weight
    leverage: FloatArray | None = None  # each row's leverage score, if computed

    def select_rows(self, subset: RowSelector) -> DriverSample:
        """Return the sample of a `subset` that is determined by split keys."""
        indices = np.flatnonzero(subset.compute_block_mask(self.rows))
        return DriverSample(self.rows.take_rows(indices), self.is_complete)

    def subsample_rows(self, size: int, importance: FloatArray | None = None) -> DriverSample:
        """Return about `size` rows, drawn in proportion to `importance` or else to their weight."""
        indices, probabilities = draw_importance_sample(
            self.rows.sample_weight if importance is None else importance, size
        )
        if len(indices) == self.rows.row_count:
            return self
        rows = self.rows.take_rows(indices)
        return DriverSample(
            rows._replace(sample_weight=rows.sample_weight / probabilities),
            self.is_complete and bool(probabilities.min() == 1),
            None if self.leverage is None else self.leverage[indices],
        )


def draw_driver_sample(
    engine: Engine, size: int, seed: int, class_counts: FloatArray | None = None
) -> DriverSample:
    """Return about `size` rows from across the data. Rare classes are oversampled."""
    max_size = int(MAX_SAMPLE_BYTES / max(engine.rows.input_row_bytes, 1))
    size = min(size, max(max_size, MIN_SAMPLE_ROWS))
    row_count = engine.rows.row_count
    indices = draw_sample_indices(row_count, int(size / engine.subset.fraction), seed)
    rows = engine.take_rows(indices)
    rows = rows._replace(sample_weight=rows.sample_weight * (row_count / len(indices)))
    is_complete = len(indices) == row_count
    if class_counts is not None and not is_complete:
        expected_counts = class_counts * len(indices) / row_count
        rows = _oversample_rare_classes(rows, engine, expected_counts, class_counts, seed)
    if not is_complete and np.count_nonzero(rows.sample_weight) < rows.row_count / RARITY_FACTOR:
        return _sample_by_weight(engine, size, seed)
    if rows.row_count:  # a subset of few split keys may have none
        check_weight_sum(rows.sample_weight.sum())
    if not rows.sample_weight.all():
        rows = rows.take_rows(np.flatnonzero(rows.sample_weight))
    return DriverSample(rows, is_complete)


def _oversample_rare_classes(
    rows: Block, engine: Engine, expected_counts: FloatArray, counts: FloatArray, seed: int
) -> Block:
    quota = rows.row_count / (RARITY_FACTOR * len(counts))
    if not (is_rare := expected_counts < quota).any():
        return rows
    probabilities = np.minimum(quota / np.maximum(counts, 1), 1) * is_rare
    rare_rows = engine.gather_rows(_mask_by_class, probabilities, seed)
    weights = rare_rows.sample_weight / _index_by_class(rare_rows, probabilities)
    common_rows = rows.take_rows(np.flatnonzero(_index_by_class(rows, probabilities) == 0))
    return concatenate_blocks(common_rows, rare_rows._replace(sample_weight=weights))


def _sample_by_weight(engine: Engine, size: int, seed: int) -> DriverSample:
    """Return a threshold sample, for data in which most weights are zero."""
    weight_sum, nonzero_count = engine.reduce(Reduction("weight_sums/1", _sum_weights))
    check_weight_sum(weight_sum)
    threshold = 0.0 if nonzero_count <= size else weight_sum / size
    rows = engine.gather_rows(_mask_by_weight, threshold, seed)
    weights = np.maximum(rows.sample_weight, threshold)
    return DriverSample(rows._replace(sample_weight=weights), is_complete=not threshold)


def _sum_weights(block: Block) -> tuple[float, int]:
    return block.sample_weight.sum(), int(np.count_nonzero(block.sample_weight))


def _index_by_class(block: Block, class_values: FloatArray) -> FloatArray:
    return class_values[block.y[:, 0].astype(int)]


def _mask_by_weight(block: Block, threshold: float, seed: int) -> np.ndarray:
    uniforms = generate_row_uniforms(block.start, block.row_count, seed + 1, SAMPLING_STRIDE)
    return uniforms * threshold < block.sample_weight


def _mask_by_class(block: Block, probabilities: FloatArray, seed: int) -> np.ndarray:
    uniforms = generate_row_uniforms(block.start, block.row_count, seed + 1, SAMPLING_STRIDE)
    return uniforms < _index_by_class(block, probabilities)
