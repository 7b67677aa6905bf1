"""One epoch of sequential SGD, whose state passes from block to block."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.backends.specs import SGDRule, SGDState
from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.sampling import generate_row_uniforms
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Scan
from distlearn.features.fused import FusedOperator
from distlearn.features.operator import FeatureOperator
from distlearn.features.wrappers import StandardizedOperator, select_tile_row_count

# The iterate follows the last few rows, so a block of one class would undo earlier steps. Rows
# are therefore shuffled across this many blocks, which are spread evenly over the data.
SHUFFLE_BLOCK_COUNT = 16
# Blocks are shuffled in parts of about this many rows, so that they are never copied whole.
SHUFFLE_ROW_COUNT = 16384


class SGDStepper(NamedTuple):
    """A row's gradient is scaled by its weight over `mean_weight`."""

    operator: FeatureOperator
    rule: SGDRule
    mean_weight: float

    def build_operator(self, state: SGDState) -> FeatureOperator:
        """Return the operator to which the parameters in `state` apply."""
        operator = self.operator
        return StandardizedOperator(operator, state.moments) if self.rule.normalize else operator

    def take_steps(self, block: Block, state: SGDState) -> SGDState:
        operator, rule, mean_weight = self
        y, weight = block.y, block.sample_weight / mean_weight
        if isinstance(operator, FusedOperator):
            return cpu.run_sgd_steps(operator.compiled, block.X, y, weight, state, rule)
        tile_row_count = select_tile_row_count(8 * operator.feature_count)
        for start in range(0, block.row_count, tile_row_count):
            rows = slice(start, start + tile_row_count)
            features = operator.compute_features(block.X[rows])
            state = cpu.run_sgd_steps(None, features, y[rows], weight[rows], state, rule)
        return state


def run_epoch(
    engine: Engine, stepper: SGDStepper, state: SGDState, seed: int | None
) -> Iterator[tuple[float, SGDState]]:
    """Yield the completed fraction and the state at intervals. With no `seed`, keep the order."""
    state, handle = state._replace(loss=0.0, violation=0.0), engine.broadcast_value(stepper)
    block_count, completed_count = engine.rows.block_count, 0
    order = np.arange(block_count)
    if seed is not None:
        rng = np.random.default_rng([seed, state.t])
        order = generate_row_uniforms(0, block_count, int(rng.integers(2**31))).argsort()
    for group in np.array_split(order, -(-block_count // SHUFFLE_BLOCK_COUNT)):
        if seed is None:
            state = engine.scan(ORDERED_STEPS, state, handle, order=group)
        else:
            state, *_ = engine.scan(SHUFFLED_STEPS, (state,), handle, len(group), seed, order=group)
        completed_count += len(group)
        yield completed_count / block_count, state


def _take_ordered_steps(block: Block, state: SGDState, stepper: SGDStepper) -> SGDState:
    return stepper.take_steps(block, state)


type ShuffleBuffer = tuple[SGDState, *tuple[Block, ...]]


def _take_shuffled_steps(
    block: Block, buffer: ShuffleBuffer, stepper: SGDStepper, block_count: int, seed: int
) -> ShuffleBuffer:
    """Buffer blocks until there are `block_count`, then step through their shuffled rows."""
    state, *blocks = *buffer, block
    if len(blocks) < block_count:
        return state, *blocks
    rng = np.random.default_rng([seed, state.t, block_count])
    part_count = sum(each.row_count for each in blocks) // SHUFFLE_ROW_COUNT + 1
    splits = (np.array_split(rng.permutation(each.row_count), part_count) for each in blocks)
    for indices in zip(*splits, strict=True):
        part = concatenate_blocks(*map(Block.take_rows, blocks, indices, strict=True))
        state = stepper.take_steps(part.take_rows(rng.permutation(part.row_count)), state)
    return (state,)


ORDERED_STEPS = Scan("ordered_sgd_steps/1", _take_ordered_steps)
SHUFFLED_STEPS = Scan("shuffled_sgd_steps/1", _take_shuffled_steps)
