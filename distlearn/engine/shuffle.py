"""An order of all rows in which each batch mixes rows from across the data, however it is stored.

Blocks are dealt into interleaved sets, and each set's rows are cut into shards. A shard is small
enough to shuffle in memory. Up to `MAX_SHARDS_PER_READ` of them come from one read of the set, so a
streamed epoch reads each block a few times.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RowSelector, RowSubset

# Shards that are used together share `WINDOW_BYTES`, within these bounds for each.
MIN_SHARD_BYTES, MAX_SHARD_BYTES, WINDOW_BYTES = 8 * 2**20, 24 * 2**20, 96 * 2**20
MAX_SHARDS_PER_READ = 16
# Of sorted data, a shard holds rows of between this many ranges and twice as many.
MIN_BLOCKS_PER_SET = 16


class Shard(NamedTuple):
    block_indices: range
    rows: RowSubset
    seed: int


class ShardLayout(NamedTuple):
    """An epoch is `window_count` windows, each of `shard_count` shards that are used together."""

    block_count: int
    set_count: int
    shard_count: int
    window_count: int

    @classmethod
    def from_dataset(cls, dataset: BlockedDataset, shard_count: int) -> ShardLayout:
        # Both counts are powers of two, so that one divides the other.
        set_count = 1 << max(dataset.block_count // MIN_BLOCKS_PER_SET, 1).bit_length() - 1
        byte_count = dataset.row_count * (dataset.row_bytes + 16)
        shard_bytes = min(max(WINDOW_BYTES / shard_count, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
        multiple = max(set_count * min(shard_count, MAX_SHARDS_PER_READ), shard_count)
        total = multiple * math.ceil(byte_count / shard_bytes / multiple)
        return cls(dataset.block_count, set_count, shard_count, total // shard_count)

    @property
    def shards_per_read(self) -> int:
        return min(self.shard_count, MAX_SHARDS_PER_READ)

    def list_shards(self, window_index: int, seed: int) -> list[Shard]:
        """Return the shards of a window, whose index counts on from one epoch to the next."""
        epoch, window = divmod(window_index, self.window_count)
        rng = np.random.default_rng([seed, epoch])
        total = self.window_count * self.shard_count
        part_count, row_seed = total // self.set_count, int(rng.integers(2**31))
        shards = []
        reads = rng.permutation(total // self.shards_per_read).reshape(self.window_count, -1)[
            window
        ]
        for index in (
            np.add.outer(reads * self.shards_per_read, range(self.shards_per_read)).ravel().tolist()
        ):
            first_block, part = divmod(index, part_count)
            rows = RowSubset(part / part_count, (part + 1) / part_count, row_seed)
            blocks = range(first_block, self.block_count, self.set_count)
            shards.append(Shard(blocks, rows, row_seed + index))
        return shards


def select_shard_rows(
    blocks: Iterable[Block],
    view: RowSelector,
    shards: list[Shard],
    compute_mask: Callable[..., Any],
) -> list[list[Block]]:
    """Return the rows of each block for each of the `shards`."""
    parts: list[list[Block]] = [[] for _ in shards]
    for block in blocks:
        is_in_view = view.fraction >= 1 or view.compute_block_mask(block)
        for shard, shard_parts in zip(shards, parts, strict=True):
            rows = block.take_rows(
                np.flatnonzero(shard.rows.compute_block_mask(block) & is_in_view)
            )
            # `take_rows` would give each of these many small parts a huge page.
            kept = np.flatnonzero(compute_mask(rows))
            shard_parts.append(Block(**{name: array[kept] for name, array in rows.arrays.items()}))
    return parts


def permute_rows(seed: int, index: int, *parts: list[list[Block]]) -> Block:
    """Return shard `index` of the results of `select_shard_rows`."""
    rows = concatenate_blocks(*(block for part in parts for block in part[index]))
    order = np.random.default_rng(seed).permutation(rows.row_count)
    return rows.take_rows(order)._replace(start=seed)
