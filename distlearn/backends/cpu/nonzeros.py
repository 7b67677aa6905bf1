"""Products of four rows with a panel that skip the columns where all four rows are zero.

One-hot columns are mostly zero, and many data sets have few other columns.
"""

from typing import Any

import numpy as np

from distlearn.backends.cpu.compiler import compile_inline, compile_subroutine
from distlearn.backends.cpu.simd import fma, load_vector, store_vector
from distlearn.utils.types import FloatArray, IntArray


def allocate_nonzeros(row_count: int, column_count: int) -> tuple[IntArray, IntArray]:
    """Return column indices and their count for each group of four rows, initially all columns."""
    columns = np.tile(np.arange(column_count, dtype=np.uintp), (row_count // 4, 1))
    return columns, np.full(row_count // 4, column_count)


@compile_subroutine
def find_nonzeros(left: FloatArray, count: int, dense_count: int, nonzeros: Any) -> None:
    """Update `nonzeros` for `count` rows. The first `dense_count` columns are always included."""
    columns, lengths = nonzeros
    for group in range((count + 3) // 4):
        row, length = 4 * group, np.uintp(dense_count)
        for k in range(np.uintp(dense_count), np.uintp(left.shape[1])):
            norm = abs(left[row, k]) + abs(left[row + 1, k])
            norm += abs(left[row + 2, k]) + abs(left[row + 3, k])
            columns[group, length] = k
            length += np.uintp(norm != 0)
        lengths[group] = length


@compile_inline
def multiply_nonzeros(
    sums: Any,
    left: FloatArray,
    row: int,
    columns: IntArray,
    span: Any,
    right: FloatArray,
    index: Any,
) -> tuple[Any, Any, Any, Any]:
    """Return sums + left[row : row + 4] @ right, over the (start, stop) `span` of `columns`.

    `index` is the panel and the first lane of one vector's columns in `right`.
    """
    (a, b, c, d), (panel, lane) = sums, index
    for i in range(np.uintp(span[0]), np.uintp(span[1])):
        k = columns[row // 4, i]
        vector = load_vector(right, (panel, k, lane))
        a = fma(vector, left[row, k], a)
        b = fma(vector, left[row + 1, k], b)
        c = fma(vector, left[row + 2, k], c)
        d = fma(vector, left[row + 3, k], d)
    return a, b, c, d


@compile_inline
def add_transposed_product(
    sums: FloatArray, index: Any, left: FloatArray, row: int, nonzeros: Any, vectors: Any
) -> None:
    """Add left[row : row + 4]ᵀ @ vectors to `sums`, at the (panel, lane) `index`."""
    (columns, lengths), (panel, lane) = nonzeros, index
    for i in range(lengths[row // 4]):
        k = columns[row // 4, i]
        total = fma(vectors[0], left[row, k], load_vector(sums, (panel, k, lane)))
        total = fma(vectors[1], left[row + 1, k], total)
        total = fma(vectors[2], left[row + 2, k], total)
        store_vector(sums, (panel, k, lane), fma(vectors[3], left[row + 3, k], total))
