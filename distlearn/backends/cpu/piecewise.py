"""Piecewise-linear functions of single columns, and standardization with clipping."""

from typing import Any, NamedTuple

import numpy as np

from distlearn.backends.cpu.compiler import (
    compile_inline,
    compile_kernel,
    compile_subroutine,
    to_readonly,
)
from distlearn.backends.specs import PiecewiseFunctions, check_piecewise_functions
from distlearn.utils.types import FloatArray, IntArray

TILE_ROW_COUNT = 64


def standardize_columns(
    X: FloatArray, kept: IntArray, mean: FloatArray, scale: FloatArray, bounds: FloatArray
) -> FloatArray:
    """Return (X[:, kept] − mean) / scale in float64, clipped to the two rows of `bounds`."""
    out, parameters = np.empty((len(X), len(kept))), np.vstack([mean, scale, bounds])
    _standardize_columns(to_readonly(X), to_readonly(kept, np.uintp), parameters, out)
    return out


@compile_kernel
def _standardize_columns(
    X: FloatArray, kept: IntArray, parameters: FloatArray, out: FloatArray
) -> None:
    for row in range(len(X)):
        for k in range(len(kept)):
            out[row, k] = X[row, kept[k]]
        for k in range(len(kept)):  # separate from the gather, so that it is vectorized
            value = (out[row, k] - parameters[0, k]) / parameters[1, k]
            out[row, k] = min(max(value, parameters[2, k]), parameters[3, k])


class PackedFunctions(NamedTuple):
    """Function f has the knots and values from `offsets[f]` to `offsets[f + 1]`, at least two."""

    sources: IntArray
    search_indices: IntArray  # the first function with the same source and knots
    offsets: IntArray
    knots: FloatArray
    values: FloatArray

    def allocate_workspace(self, row_count: int) -> tuple[IntArray, FloatArray]:
        """Return buffers for the interval and the fraction within it, per search and row."""
        shape = len(self.sources), row_count
        return np.empty(shape, np.uintp), np.empty(shape)


def pack_functions(functions: PiecewiseFunctions) -> PackedFunctions:
    first_indices: dict[tuple[int, bytes], int] = {}
    search_indices: list[int] = []
    groups: list[Any] = [[np.empty(0, int)] * 4]
    for sources, knots, values in functions:
        for search in zip(sources.tolist(), map(np.ndarray.tobytes, knots), strict=True):
            search_indices.append(first_indices.setdefault(search, len(search_indices)))
        is_used = np.isfinite(knots)
        is_used[:, :2] = True  # even in a corrupt model, since the kernel checks no bounds
        groups.append((sources, is_used.sum(axis=1), knots[is_used], values[is_used]))
    sources, lengths, knots, values = map(np.concatenate, zip(*groups, strict=True))
    return PackedFunctions(
        to_readonly(sources, np.uintp),
        to_readonly(np.array(search_indices), np.uintp),
        to_readonly(np.append(0, lengths.cumsum()), np.uintp),
        to_readonly(knots, float),
        to_readonly(values, float),
    )


def evaluate_piecewise_functions(functions: PiecewiseFunctions, X: FloatArray) -> FloatArray:
    """Return the values of `functions`, as (row, function)."""
    check_piecewise_functions(functions, X.shape[1])
    packed = pack_functions(functions)
    out = np.empty((len(X), len(packed.sources)))
    workspace = packed.allocate_workspace(TILE_ROW_COUNT)
    _interpolate_tiles(packed, to_readonly(X, float), workspace, out)
    return out


@compile_kernel
def _interpolate_tiles(
    functions: PackedFunctions, X: FloatArray, workspace: Any, out: FloatArray
) -> None:
    for start in range(0, len(X), TILE_ROW_COUNT):
        interpolate_rows(functions, X[start : start + TILE_ROW_COUNT], workspace, out[start:])


@compile_subroutine
def interpolate_rows(
    functions: PackedFunctions, X: FloatArray, workspace: Any, out: FloatArray
) -> None:
    """Write the values of `functions` into the first rows and columns of `out`."""
    sources, search_indices, offsets, knots, values = functions
    intervals, fractions = workspace
    one = np.uintp(1)  # unsigned indices need no wraparound check
    for function in range(len(sources)):
        search, first, stop = search_indices[function], offsets[function], offsets[function + 1]
        if search == function:
            _find_intervals(X, sources[function], knots, first, stop, workspace, search)
        for row in range(len(X)):
            knot = first + intervals[search, row]
            difference = values[knot + one] - values[knot]
            out[row, function] = values[knot] + fractions[search, row] * difference


@compile_inline
def _find_intervals(
    X: FloatArray,
    column: Any,
    knots: FloatArray,
    first: Any,
    stop: Any,
    workspace: Any,
    search: Any,
) -> None:
    """Run a binary search of knots[first:stop], each step for all rows together.

    Within one row each step depends on the previous one, and LLVM then emits branches, of which
    half are mispredicted.
    """
    intervals, fractions = workspace
    one = np.uintp(1)
    for row in range(len(X)):
        intervals[search, row], fractions[search, row] = 0, X[row, column]
    interval_count = stop - first - one
    while interval_count > one:
        half = interval_count >> one
        for row in range(len(X)):
            is_above = knots[first + half + intervals[search, row]] <= fractions[search, row]
            intervals[search, row] += half * np.uintp(is_above)
        interval_count -= half
    for row in range(len(X)):
        knot = first + intervals[search, row]
        fraction = (fractions[search, row] - knots[knot]) / (knots[knot + one] - knots[knot])
        fractions[search, row] = min(max(fraction, 0.0), 1.0)
