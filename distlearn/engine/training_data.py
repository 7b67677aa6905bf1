"""The rows of one fit: training rows, validation rows and the driver sample."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import (
    ALL_ROWS,
    EARLY_STOPPING_SALT,
    VALIDATION_STRIDE,
    RowSelector,
    RowSubset,
    compute_split_keys,
    generate_split_uniforms,
)
from distlearn.data.splits import (
    SplitSubset,
    estimate_collision_probability,
    has_discrete_inputs,
    partition_rows,
)
from distlearn.engine.checkpoint import Checkpoint
from distlearn.engine.driver_sample import DriverSample, draw_driver_sample
from distlearn.engine.engine import Engine
from distlearn.engine.targets import Targets
from distlearn.utils.reporting import logger

# The validation rows' fraction of a driver sample.
VALIDATION_FRACTION = 0.1
# A sample of up to this many rows cannot spare validation rows.
MAX_SMALL_SAMPLE_ROWS = 800
# Bounds on the expected size of `TrainingData.validation_rows`.
MAX_VALIDATION_ROWS = 32768
MAX_VALIDATION_BYTES = 64 * 2**20
MIN_VALIDATION_ROWS = 1024
# Groups, and not rows, are the independent observations, so the holdout has this many if it can.
MIN_VALIDATION_GROUPS = 64
# The held-out rows that a sample needs to estimate their fraction.
MIN_SAMPLED_ROWS = 16


class ValidationSplit(NamedTuple):
    """Which rows of a driver sample validate.

    Learned features overfit their training rows, so alpha and the noise are estimated on the rows
    that feature learning held out.
    """

    mask: NDArray[np.bool_]

    @classmethod
    def from_rows(cls, rows: Block, fraction: float = VALIDATION_FRACTION) -> ValidationSplit:
        """Hold out whole groups, or sets of equal inputs. Both sides get rows, if there are two."""
        rows = rows._replace(groups=compute_split_keys(rows))  # hashed once
        held_out, _ = partition_rows([fraction], 0, rows)
        if not held_out.fraction:  # all rows have one key
            return cls(np.arange(rows.row_count) < fraction * rows.row_count)
        return cls(held_out.compute_block_mask(rows))

    def split_rows(self, rows: Block) -> tuple[Block, Block]:
        """Return the training rows and the validation rows."""
        return rows.take_rows(np.flatnonzero(~self.mask)), rows.take_rows(np.flatnonzero(self.mask))


@dataclass(frozen=True)
class TrainingData:
    engine: Engine  # over the training rows
    sample: DriverSample  # of the training rows
    targets: Targets
    seed: int
    schema: Any  # the `Schema` that encoded the rows
    column_names: Any = None
    validation_engine: Engine | None = None  # over the rows held out for early stopping
    is_partial: bool = False  # whether these rows are one batch of `partial_fit`
    validation_sample: Block | None = None  # of X_val, if it was given

    @cached_property
    def sample_split(self) -> ValidationSplit:
        return ValidationSplit.from_rows(self.sample.rows)

    @cached_property
    def holdout_fraction(self) -> float:
        """The split uniform below which a row is held out from feature learning.

        It is 0 with X_val, and for a single row or group. Otherwise it is the fraction that gives
        `MAX_VALIDATION_ROWS`, at most 0.1. With few rows or groups it is adjusted, so that both
        sides have rows of positive weight in about that proportion. If the inputs are discrete,
        each row of the engine's blocks is a group of its own.
        """
        if self.validation_sample is not None:
            return 0.0
        rows, dataset = self.sample.rows, self.engine.rows
        fraction = select_validation_size(dataset) / self.engine.row_count
        if dataset.groups is not None:
            group_fraction = estimate_collision_probability(rows.groups)
            fraction = max(fraction, MIN_VALIDATION_GROUPS * group_fraction)
        fraction = min(fraction, VALIDATION_FRACTION)
        return partition_rows([fraction], 0, rows, self.sample.is_complete)[0].high

    @cached_property
    def validation_rows(self) -> Block:
        """A sample of X_val, or else the rows whose split uniform is below `holdout_fraction`.

        There is at least one, and all have positive weights, whose scale is arbitrary. Where large
        groups exceed twice the size bound, these are a uniform sample of the held-out rows. Only
        if no row of positive weight can be held out are they training rows. Unless the driver
        sample is complete, the first access reads all blocks, which does not count as a pass.
        """
        if self.validation_sample is not None:
            return self.validation_sample
        rows, threshold = self.sample.rows, self.holdout_fraction
        size = select_validation_size(self.engine.rows)
        is_held_out = generate_split_uniforms(rows) < threshold
        if self.sample.is_complete:
            held_out = rows.take_rows(np.flatnonzero(is_held_out))
        else:
            fraction = is_held_out.mean() if is_held_out.sum() >= MIN_SAMPLED_ROWS else threshold
            rate = 2 * size / (fraction * self.engine.row_count or 1)
            held_out = self.engine.gather_rows(_mask_held_out_rows, threshold, rate)
        return held_out if held_out.row_count else subsample_block(rows, size)


def _mask_held_out_rows(block: Block, threshold: float, rate: float) -> NDArray[np.bool_]:
    mask = (generate_split_uniforms(block) < threshold) & (block.sample_weight > 0)
    if rate < 1:
        mask &= RowSubset(0.0, rate, 0, VALIDATION_STRIDE).compute_mask(block.start, len(mask))
    return mask


def select_validation_size(dataset: BlockedDataset) -> int:
    size = int(MAX_VALIDATION_BYTES / max(dataset.input_row_bytes, 1))
    return min(max(size, MIN_VALIDATION_ROWS), MAX_VALIDATION_ROWS)


@contextmanager
def name_validation_errors() -> Iterator[None]:
    """Say that an error's X, y or sample_weight are the validation rows."""
    try:
        yield
    except ValueError as error:
        error.args = (f"In X_val, y_val or sample_weight_val: {error}",)
        raise


def draw_training_sample(engine: Engine, targets: Targets, size: int, seed: int) -> DriverSample:
    row_counts = targets.class_counts.counts if targets.class_counts else None
    # On a view of its own, because drawing the sample does not count as a pass.
    return draw_driver_sample(engine.select_rows(engine.subset), size, seed, row_counts)


@contextmanager
def open_sampled_engine(
    dataset: BlockedDataset, targets: Targets, size: int, seed: int, subset: RowSelector = ALL_ROWS
) -> Iterator[tuple[Engine, DriverSample]]:
    """Yield an engine over all rows, and a driver sample of `subset`.

    If the sample shows discrete inputs, the blocks are loaded again with a split key for each row.
    """
    with Engine(dataset, targets.prepare) as engine:
        view = engine.select_rows(subset)
        sample = draw_training_sample(view, targets, size, seed)
        rows, has_fixed_keys = (
            sample.rows,
            dataset.groups is not None or dataset.key_source == "index",
        )
        row_count = rows.row_count if sample.is_complete else view.row_count
        if has_fixed_keys or (rows.row_count and not has_discrete_inputs(rows, row_count)):
            yield engine, sample
            return
    logger.debug("The inputs are discrete, so splits separate rows with equal inputs.")
    dataset = dataset.attach_split_keys("index")
    with open_sampled_engine(dataset, targets, size, seed, subset) as opened:
        yield opened


def split_holdout(sample: DriverSample, fraction: float, seed: int) -> list[SplitSubset]:
    """Return the rows that early stopping validates on, and the training rows."""
    parts = partition_rows([fraction], seed + EARLY_STOPPING_SALT, sample.rows, sample.is_complete)
    row_count = sample.rows.row_count
    is_tiny = sample.is_complete and not 0 < round(fraction * row_count) < row_count
    if is_tiny or not parts[0].fraction:
        raise ValueError(
            f"With validation_fraction={fraction}, all or none of {row_count} rows would be held "
            "out. Early stopping needs more rows, and at least two groups."
        )
    return parts


@contextmanager
def open_training_data(
    dataset: BlockedDataset,
    targets: Targets,
    sample_size: int,
    checkpoint: Checkpoint,
    validation_fraction: float | None = None,
    **fields: Any,
) -> Iterator[TrainingData]:
    """Load the blocks and draw the sample. `fields` are further ones of `TrainingData`."""
    seed, validation = checkpoint.seed, None
    if held_out_fraction := 0.0 if dataset.validation else validation_fraction or 0.0:
        dataset = dataset.attach_split_keys("inputs")
    sample_size = int(sample_size / (1 - held_out_fraction))
    with (
        open_sampled_engine(dataset, targets, sample_size, seed) as (engine, sample),
        ExitStack() as stack,
    ):
        if dataset.validation:
            rows = dataset.validation.attach_encoder(fields["schema"].encode_rows)
            explicit = stack.enter_context(Engine(rows, targets.prepare, bool(validation_fraction)))
            with name_validation_errors():
                size = select_validation_size(dataset)
                fields["validation_sample"] = draw_driver_sample(explicit, size, seed).rows
            validation = explicit if validation_fraction else None
        elif held_out_fraction:
            held_out, kept = split_holdout(sample, held_out_fraction, seed)
            engine, validation = engine.select_rows(kept), engine.select_rows(held_out)
            sample = sample.select_rows(kept)
        logger.debug(
            "The driver sample has %d of %d rows.", sample.rows.row_count, engine.row_count
        )
        checkpoint.attach_engine(engine, sample, is_split=bool(held_out_fraction))
        yield TrainingData(engine, sample, targets, seed, validation_engine=validation, **fields)


def subsample_block(rows: Block, size: int) -> Block:
    """Return about `size` of the `rows`, reweighted to estimate sums over all of them."""
    return DriverSample(rows, is_complete=False).subsample_rows(size).rows
