"""Block sizes. They depend only on shapes, so the cluster cannot change a result."""

import math
from collections.abc import Iterable
from typing import Any

from distlearn.utils.partitions import split_by_size

BLOCK_BYTES = 16 * 2**20
MAX_BLOCK_ROWS = 2**18
TARGET_BLOCK_COUNT = 16

# Below this, the overhead of a block exceeds the work on its rows.
MIN_BLOCK_ROWS = 8192


def get_dense_row_bytes(array: Any) -> int:
    """Types narrower than float32 count as float32, to which they are converted."""
    return math.prod(array.shape[1:]) * max(array.dtype.itemsize, 4)


def select_block_row_count(row_count: int, row_bytes: float) -> int:
    size = min(max(-(-row_count // TARGET_BLOCK_COUNT), MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    return max(1, min(size, int(BLOCK_BYTES / max(row_bytes, 1))))


def merge_chunks(chunks: Iterable[int], target_size: int) -> list[int]:
    """Return sizes near `target_size` that consist of whole chunks, so none is decoded twice."""
    sizes = [0]
    for chunk in filter(None, chunks):
        if sizes[-1] and sizes[-1] + chunk / 2 > target_size:
            sizes.append(0)
        sizes[-1] += chunk
    return sizes


def compute_block_sizes(chunks: Iterable[int], target_size: int) -> list[int]:
    """Merge small chunks and split large ones."""
    merged = merge_chunks(chunks, target_size)
    return [
        part
        for size in merged
        for part in (split_by_size(size, target_size) if size > 2 * target_size else [size])
    ]
