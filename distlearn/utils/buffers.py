"""Allocation of aligned arrays."""

import math
from typing import Any

import numpy as np

CACHE_LINE = 64
HUGE_PAGE_BYTES = 2**21
MIN_HUGE_PAGE_BYTES = 2**18


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Any:
    """Return zeros that start on a cache line, so that no vector load straddles two."""
    memory = np.zeros(_count_bytes(shape, dtype) + CACHE_LINE, np.uint8)
    return _align_array(memory, CACHE_LINE, shape, dtype)


def allocate_scratch_array(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Any:
    """Return an uninitialized array that causes few page faults.

    Dask's nanny makes the allocator return freed memory at once, so each new buffer takes a
    page fault for every 4 kB, which costs as much as zstd does. A huge page takes one. NumPy asks
    for them from 4 MB up, and gets those that are aligned.
    """
    byte_count = _count_bytes(shape, dtype)
    if byte_count < MIN_HUGE_PAGE_BYTES or np.dtype(dtype).kind not in "biuf":
        return np.empty(shape, dtype)
    memory = np.empty(byte_count + 2 * HUGE_PAGE_BYTES, np.uint8)
    return _align_array(memory, HUGE_PAGE_BYTES, shape, dtype)


def _count_bytes(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _align_array(memory: Any, alignment: int, shape: tuple[int, ...], dtype: Any) -> Any:
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % alignment)
