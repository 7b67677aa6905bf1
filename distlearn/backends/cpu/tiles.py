"""Tiles of features, and their matrix products.

A matrix with one column per feature is stored in panels, as (panel, row, PANEL_WIDTH), so that a
product reads memory sequentially. A tile is such a matrix for the few rows that fit in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload
from scipy import sparse

from distlearn.backends.cpu.compiler import (
    SUBROUTINE_OPTIONS,
    compile_inline,
    compile_subroutine,
    to_readonly,
)
from distlearn.backends.cpu.simd import (
    create_zero_register,
    create_zero_vector,
    fma,
    get_lane_count,
    get_register_lane_count,
    load_register,
    load_vector,
    store_vector,
    sum_lanes,
)
from distlearn.backends.specs import PANEL_WIDTH
from distlearn.utils.buffers import allocate_aligned_zeros
from distlearn.utils.types import FloatArray, IntArray, Matrix

# `predict_tile` reads this much of each row at a time, so that four rows stay in the L1 cache.
SEGMENT_BYTES = 4096

# Gradients of this many rows are summed in the kernel's precision, and then added in float64.
ROWS_PER_PARTIAL_SUM = 2048

type PackedFeatures = Any
"""A named tuple of arrays, with a function registered by `register_fill` and with a method
`allocate_workspace(row_count)` that returns the scratch arrays of that function."""


class SparseRows(NamedTuple):
    """CSR without duplicate entries."""

    data: FloatArray
    indices: IntArray
    indptr: IntArray


def to_kernel_rows(X: Matrix) -> FloatArray | SparseRows:
    """Convert X, which holds float32 or float64, to a type that kernels accept."""
    if not sparse.issparse(X):
        return to_readonly(X)
    indices, indptr = to_readonly(X.indices, int), to_readonly(X.indptr, int)
    return SparseRows(to_readonly(X.data, float), indices, indptr)


def fill_tile(
    features: PackedFeatures, X: Any, start: int, count: int, workspace: Any, tile: FloatArray
) -> None:
    """Write the features of X[start : start + count] into the first rows of `tile`.

    The rows up to the next multiple of four, and the columns up to the end of the last panel, may
    receive any finite values.
    """
    raise TypeError("fill_tile can only be called from a kernel.")


def register_fill(packed_type: type, *, is_sparse: bool) -> Callable[[Any], Any]:
    """Register the decorated function as `fill_tile` for `packed_type` on dense or sparse rows."""

    def register_function(function: Any) -> Any:
        @overload(fill_tile, jit_options=SUBROUTINE_OPTIONS, strict=False)
        def select_function(
            features: Any, X: Any, start: Any, count: Any, workspace: Any, tile: Any
        ) -> Any:
            has_format = is_sparse == (getattr(X, "instance_class", None) is SparseRows)
            return function if features.instance_class is packed_type and has_format else None

        return function

    return register_function


def to_panels(matrix: FloatArray, dtype: np.typing.DTypeLike) -> FloatArray:
    row_count, column_count = matrix.shape
    full_count, remainder = divmod(column_count, PANEL_WIDTH)
    panels = allocate_aligned_zeros((full_count + (remainder > 0), row_count, PANEL_WIDTH), dtype)
    full_columns = matrix[:, : column_count - remainder]
    panels[:full_count] = full_columns.reshape(row_count, full_count, PANEL_WIDTH).swapaxes(0, 1)
    panels[full_count:, :, :remainder] = matrix[:, column_count - remainder :]
    return panels


def from_panels(panels: FloatArray, column_count: int) -> FloatArray:
    return panels.swapaxes(0, 1).reshape(panels.shape[1], -1)[:, :column_count]


def allocate_tile(row_count: int, feature_count: int, dtype: np.typing.DTypeLike) -> FloatArray:
    # One extra row keeps the panels from mapping to the same cache sets.
    panel_count = -(-feature_count // PANEL_WIDTH)
    return allocate_aligned_zeros((panel_count, row_count + 1, PANEL_WIDTH), dtype)


@compile_subroutine
def flush_partial_sums(partial_sums: FloatArray, sums: FloatArray) -> None:
    source, target = partial_sums.ravel(), sums.ravel()
    for i in range(len(source)):
        target[i] += source[i]
        source[i] = 0


@compile_inline
def multiply_four_rows(
    left: FloatArray,
    row: int,
    inner_size: int,
    right: FloatArray,
    panel: int,
    lane: int,
    initial: Any,
) -> tuple[Any, Any, Any, Any]:
    """Return initial + left[row : row + 4, :inner_size] @ one vector's columns of a panel."""
    a = b = c = d = initial
    for k in range(inner_size):
        vector = load_vector(right, (panel, k, lane))
        a = fma(vector, left[row, k], a)
        b = fma(vector, left[row + 1, k], b)
        c = fma(vector, left[row + 2, k], c)
        d = fma(vector, left[row + 3, k], d)
    return a, b, c, d


@compile_inline
def _add_products(sums: Any, rows: Any, coef: FloatArray, output: int) -> Any:
    tile, panel, row, lane = rows
    weights = load_register(coef, (panel, output, lane))
    return (
        fma(load_register(tile, (panel, row, lane)), weights, sums[0]),
        fma(load_register(tile, (panel, row + 1, lane)), weights, sums[1]),
        fma(load_register(tile, (panel, row + 2, lane)), weights, sums[2]),
        fma(load_register(tile, (panel, row + 3, lane)), weights, sums[3]),
    )


@compile_inline
def _add_lane_sums(raw: FloatArray, row: int, output: int, sums: Any) -> None:
    raw[row, output] += sum_lanes(sums[0])
    raw[row + 1, output] += sum_lanes(sums[1])
    raw[row + 2, output] += sum_lanes(sums[2])
    raw[row + 3, output] += sum_lanes(sums[3])


@compile_subroutine
def predict_tile(
    tile: FloatArray, count: int, coef: FloatArray, intercept: FloatArray, raw: FloatArray
) -> None:
    """Set raw = tile @ coefᵀ + intercept, for `count` rows rounded up to a multiple of four.

    Four rows by three outputs is the largest block that fits AVX2's registers.
    """
    output_count = coef.shape[1]
    blocked_count = output_count - output_count % 3
    zero = create_zero_register(tile)
    segment_size = SEGMENT_BYTES // (PANEL_WIDTH * tile.itemsize)
    for row in range(count + -count % 4):
        for output in range(output_count):
            raw[row, output] = intercept[output]
    for first in range(0, len(tile), segment_size):
        panels = range(first, min(first + segment_size, len(tile)))
        for row in range(0, count, 4):
            for output in range(0, blocked_count, 3):
                a = b = c = zero, zero, zero, zero
                for panel in panels:
                    for lane in range(0, PANEL_WIDTH, get_register_lane_count(tile)):
                        rows = tile, panel, row, lane
                        a = _add_products(a, rows, coef, output)
                        b = _add_products(b, rows, coef, output + 1)
                        c = _add_products(c, rows, coef, output + 2)
                _add_lane_sums(raw, row, output, a)
                _add_lane_sums(raw, row, output + 1, b)
                _add_lane_sums(raw, row, output + 2, c)
            for output in range(blocked_count, output_count):
                a = zero, zero, zero, zero
                for panel in panels:
                    for lane in range(0, PANEL_WIDTH, get_register_lane_count(tile)):
                        a = _add_products(a, (tile, panel, row, lane), coef, output)
                _add_lane_sums(raw, row, output, a)


@compile_inline
def _add_vector(panels: FloatArray, index: tuple[int, int, int], vector: Any) -> None:
    store_vector(panels, index, load_vector(panels, index) + vector)


@compile_subroutine
def add_tile_gradient(
    tile: FloatArray, count: int, raw_gradient: FloatArray, gradient: FloatArray
) -> None:
    """Add raw_gradient[:, :count] @ tile to `gradient`."""
    output_count, zero = len(raw_gradient), create_zero_vector(tile)
    blocked_count = output_count - output_count % 4
    for panel in range(len(tile)):
        for lane in range(0, PANEL_WIDTH, get_lane_count(tile)):
            for output in range(0, blocked_count, 4):
                sums = multiply_four_rows(raw_gradient, output, count, tile, panel, lane, zero)
                _add_vector(gradient, (panel, output, lane), sums[0])
                _add_vector(gradient, (panel, output + 1, lane), sums[1])
                _add_vector(gradient, (panel, output + 2, lane), sums[2])
                _add_vector(gradient, (panel, output + 3, lane), sums[3])
            for output in range(blocked_count, output_count):
                a = zero
                for row in range(count):
                    a = fma(load_vector(tile, (panel, row, lane)), raw_gradient[output, row], a)
                _add_vector(gradient, (panel, output, lane), a)
