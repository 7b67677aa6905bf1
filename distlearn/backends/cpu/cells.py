"""Sums over the cells of feature crosses: hashing, aggregation, lookup and screening."""

from typing import Any

import numpy as np

from distlearn.backends.cpu.compiler import compile_kernel
from distlearn.backends.cpu.simd import prefetch_element
from distlearn.backends.specs import FOLD_BITS
from distlearn.utils.types import FloatArray, IntArray

# Cells with more rows than this are not told apart when a cross is scored.
MAX_CELL_SIZE = 32
PREFETCH_ROWS = 12


@compile_kernel
def hash_cells(positions: FloatArray, variables: IntArray, scales: FloatArray) -> Any:
    """Return a uint32 key of each row's bins, whose lowest `FOLD_BITS` bits are 0."""
    keys = np.empty(len(positions), np.uint32)
    for row in range(len(positions)):
        key = np.uint64(0x9E3779B97F4A7C15)
        for k in range(len(variables)):
            position = positions[row, variables[k]]
            key += np.uint64(np.int64(position * scales[k] if position >= 0 else position))
            key *= np.uint64(0xBF58476D1CE4E5B9)
            key ^= key >> np.uint64(29)
        key *= np.uint64(0x94D049BB133111EB)
        keys[row] = key >> np.uint64(32 + FOLD_BITS) << np.uint64(FOLD_BITS)
    return keys


def sum_by_key(keys: Any, values: FloatArray) -> tuple[Any, FloatArray]:
    """Return the sorted distinct uint32 `keys`, and the float32 sums of their rows of `values`."""
    # Sorting the indices inside the keys is several times faster than a stable argsort.
    packed = keys.astype(np.uint64) << 32 | np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    return _sum_runs(packed, np.ascontiguousarray(values, np.float32))


@compile_kernel
def _sum_runs(packed: Any, values: FloatArray) -> tuple[Any, FloatArray]:
    keys, sums, count = np.empty(len(packed), np.uint32), np.zeros_like(values), 0
    for item in packed:
        key, row = np.uint32(item >> np.uint64(32)), np.uint32(item)
        count += count == 0 or key != keys[count - 1]
        keys[count - 1] = key
        for k in range(values.shape[1]):
            sums[count - 1, k] += values[row, k]
    return keys[:count].copy(), sums[:count].copy()


@compile_kernel
def gather_cell_sums(table: tuple, queries: Any, skips_fold: bool) -> FloatArray:
    """Return the sums of each query's cell, without those of its own fold if `skips_fold`.

    `table` holds sorted keys, their sums, and the first key's index in each of equal key ranges.
    """
    keys, sums, starts = table
    out = np.zeros((len(queries), sums.shape[1]), np.float32)
    # A separate loop, so that the cache misses of many rows overlap.
    spans = np.empty((len(queries), 2), np.uint32)
    for row in range(len(queries)):
        bucket = np.uint64(queries[row] >> FOLD_BITS) * np.uint64(len(starts) - 1)
        bucket >>= np.uint64(32 - FOLD_BITS)
        spans[row, 0], spans[row, 1] = starts[bucket], starts[bucket + np.uint64(1)]
    for row in range(len(queries)):
        ahead = spans[min(row + PREFETCH_ROWS, len(queries) - 1), 0]
        prefetch_element(keys, (ahead,))
        prefetch_element(sums, (ahead, 0))
        prefetch_element(sums, (ahead + 5, 0))
        for entry in range(spans[row, 0], spans[row, 1]):
            difference = keys[entry] ^ queries[row]
            if difference >> FOLD_BITS == 0 and (difference or not skips_fold):
                for k in range(sums.shape[1]):
                    out[row, k] += sums[entry, k]
    return out


@compile_kernel
def compute_cell_covariances(
    bins: Any, candidates: IntArray, rows: IntArray, cells: Any, residuals: FloatArray
) -> tuple[FloatArray, IntArray]:
    """Score the refinements of a cross by each of the `candidates`, which are rows of `bins`.

    `rows` are sorted by their `cells` in that cross, which are positive. A product is a row's
    residual times the mean of the earlier ones in its refined cell. Returns the sum of the products
    and of their squares, and the number of rows by the count of earlier ones.
    """
    moments = np.zeros((len(candidates), 2))
    histograms = np.zeros((len(candidates), MAX_CELL_SIZE + 1), np.intp)
    owners, counts = np.empty(2**16, np.uint32), np.zeros(2**16, np.uint32)
    means = np.zeros(2**16, np.float32)
    for index, candidate in enumerate(candidates):
        owners[:] = 0
        total = square_total = np.float32(0)
        for i in range(len(rows)):
            slot, residual = bins[candidate, rows[i]], residuals[i]
            is_occupied = owners[slot] == cells[i]
            count, mean = counts[slot] * is_occupied, means[slot] * np.float32(is_occupied)
            total += residual * mean
            square_total += (residual * mean) ** 2
            histograms[index, min(count, MAX_CELL_SIZE)] += 1
            owners[slot], counts[slot] = cells[i], count + 1
            means[slot] = mean + (residual - mean) / np.float32(count + 1)
        moments[index] = total, square_total
    return moments, histograms
