"""The rows and the loss for which features are learned."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import generate_split_uniforms
from distlearn.data.splits import merge_duplicate_rows
from distlearn.engine.engine import Engine
from distlearn.engine.training_data import TrainingData, subsample_block
from distlearn.features.base import LinearHead
from distlearn.linalg.statistics import compute_column_moments, winsorize_targets
from distlearn.losses import HuberLoss, Loss, to_per_output
from distlearn.schema.schema import Schema
from distlearn.utils.types import Callback, FloatArray

MAX_SUBSAMPLE_ROWS = 16384
MAX_SKETCH_COLUMNS = 32
# In standard deviations of the winsorized targets. Larger ones would swamp the optimizer's moments.
MAX_TARGET = 1000.0
# A typical median absolute residual of standardized targets, which sets Huber's threshold.
RESIDUAL_SCALE = 0.3


class StandardizedLoss(NamedTuple):
    """The estimator's loss on (y − center) / scale, as a function of raw − `constant`.

    So each target counts equally, and weights have the mean 1.
    """

    loss: Loss
    center: FloatArray
    scale: FloatArray
    mean_weight: float
    constant: FloatArray

    @classmethod
    def from_rows(cls, loss: Loss, rows: Block, output_count: int, row_count: float) -> Any:
        """`rows` are a sample whose weights sum to those of `row_count` rows."""
        y, weight = rows.y, rows.sample_weight
        center: FloatArray = np.zeros(1)
        scale: FloatArray = np.ones(1)
        if loss.has_log_link:
            scale = np.where(y.any(axis=0), weight @ y / weight.sum(), 1)
        elif not loss.has_labels:
            center, scale = compute_column_moments(winsorize_targets(y), weight)
        if isinstance(loss, HuberLoss) and loss.level:
            loss = replace(loss, level=to_per_output(loss.level / scale))
        loss = loss.adapt_to_data(output_count, lambda: RESIDUAL_SCALE)
        constant = loss.fit_constant((y - center) / scale, weight, output_count)
        return cls(loss, center, scale, weight.sum() / row_count, constant)

    def standardize_rows(self, rows: Block) -> Block:
        y = rows.y
        if not self.loss.has_labels:
            y = ((y - self.center) / self.scale).clip(-MAX_TARGET, MAX_TARGET)
        return rows._replace(y=y, sample_weight=rows.sample_weight / self.mean_weight)

    def compute_gradient(self, outputs: FloatArray, rows: Block) -> tuple[float, FloatArray]:
        """Return the summed loss on standardized `rows`, and its gradient in the `outputs`."""
        raw = outputs + self.constant
        (cost,), gradient, _ = cpu.compute_loss_derivatives(
            self.loss, raw, rows.y, rows.sample_weight
        )
        return cost, gradient


class RowSource(NamedTuple):
    """The rows of `engine` whose split uniform is at least `holdout_fraction`."""

    engine: Engine
    holdout_fraction: float

    @property
    def row_count(self) -> int:
        return max(round(self.engine.row_count * (1 - self.holdout_fraction)), 1)

    @property
    def compute_mask(self) -> Any:
        return partial(mask_training_rows, self.holdout_fraction)


def mask_training_rows(holdout_fraction: float, block: Block) -> Any:
    mask = block.sample_weight > 0
    return mask & (generate_split_uniforms(block) >= holdout_fraction) if holdout_fraction else mask


@dataclass(frozen=True)
class LearningTask:
    """`sample` and `validation` are standardized by `objective`; the sources' rows are not."""

    objective: StandardizedLoss
    sample: Block  # the driver sample's training rows
    validation: Block
    sample_source: RowSource
    source: RowSource  # all training rows
    schema: Schema
    has_groups: bool
    seed: int
    callback: Callback

    @classmethod
    def from_data(
        cls, data: TrainingData, head: LinearHead, seed: int, holds_out: bool
    ) -> LearningTask:
        """Unless it `holds_out` rows, the task has no validation rows."""
        rows, fraction = data.sample.rows, data.holdout_fraction if holds_out else 0.0
        row_count = rows.row_count if data.sample.is_complete else data.engine.row_count
        objective = StandardizedLoss.from_rows(
            head.loss, rows, data.targets.output_count, row_count
        )
        validation = data.validation_rows if holds_out else rows.take_rows(slice(0))
        # The sample's weights make it represent all rows.
        weight = rows.sample_weight * (rows.row_count / row_count)
        sample = rows._replace(sample_weight=weight)
        sample = sample.take_rows(np.flatnonzero(mask_training_rows(fraction, sample)))
        sample_source = source = RowSource(Engine(BlockedDataset(*sample[:3])), 0.0)
        if not data.sample.is_complete:
            # A view of its own, because these are not passes of the solver.
            source = RowSource(data.engine.select_rows(data.engine.subset), fraction)
        blocks = map(objective.standardize_rows, (sample, validation))
        dataset = data.engine.rows  # with a key source, the groups are only rows or equal inputs
        has_groups = dataset.groups is not None or (
            rows.groups is not None and not dataset.key_source
        )
        context = data.schema, has_groups, seed, head.callback
        return cls(objective, next(blocks), next(blocks), sample_source, source, *context)

    @property
    def output_count(self) -> int:
        return len(self.objective.constant)

    def subsample_rows(self) -> Block:
        """Return enough distinct training rows for the steps that fit few parameters."""
        rows = subsample_block(merge_duplicate_rows(self.sample), MAX_SUBSAMPLE_ROWS)
        return rows._replace(sample_weight=rows.sample_weight / rows.sample_weight.mean())

    def encode_targets(self, rows: Block) -> FloatArray:
        """Return a centered column for each output, for least squares."""
        loss = self.objective.loss
        targets = loss.encode_targets(rows.y, self.output_count)
        if loss.has_labels:
            return _standardize_targets(targets, rows.sample_weight)
        return _standardize_targets(winsorize_targets(targets), rows.sample_weight, axis=0)

    def sketch_targets(self, rows: Block, rng: np.random.RandomState) -> FloatArray:
        """Return the encoded targets, or a Gaussian random projection if there are many."""
        targets = self.encode_targets(rows)
        if self.output_count <= MAX_SKETCH_COLUMNS:
            return targets
        projection = rng.standard_normal((self.output_count, MAX_SKETCH_COLUMNS))
        return _standardize_targets(targets @ projection, rows.sample_weight)


def _standardize_targets(y: FloatArray, weight: FloatArray, axis: int | None = None) -> FloatArray:
    """Center `y`, and scale each column (`axis=0`) or the columns' mean to unit variance."""
    centered = y - y[0]  # exactly zero in a constant column
    centered -= np.average(centered, axis=0, weights=weight)
    variance = np.average(centered**2, axis=0, weights=weight, keepdims=True).mean(axis=axis)
    return centered / np.sqrt(np.where(variance > 0, variance, 1))
