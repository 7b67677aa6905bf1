"""Fourier features whose frequencies are random rotations, applied by fast Hadamard transforms."""

import math
from typing import Any, NamedTuple

import numpy as np

from distlearn.backends.cpu.compiler import compile_inline, compile_subroutine, to_readonly
from distlearn.backends.cpu.elementary import cos2pi
from distlearn.backends.cpu.projection import clip_input
from distlearn.backends.cpu.simd import (
    apply_hadamard,
    fma,
    get_lane_count,
    load_vector,
    store_vector,
)
from distlearn.backends.cpu.tiles import SparseRows, register_fill, to_panels
from distlearn.backends.specs import PANEL_WIDTH, HadamardSpec
from distlearn.utils.buffers import allocate_aligned_zeros
from distlearn.utils.types import FloatArray


class PackedHadamard(NamedTuple):
    shift: FloatArray
    scale: FloatArray
    diagonals: FloatArray  # (block, round, size): the signs, with the transform's normalization
    radii_and_phases: FloatArray  # in panels, divided by 2π
    amplitude: float

    def allocate_workspace(self, row_count: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return buffers for one row: densified, standardized and padded, and rotated."""
        padded, rotated = allocate_aligned_zeros((2, self.diagonals.shape[2]), self.diagonals.dtype)
        return np.zeros(len(self.shift)), padded, rotated


def pack_hadamard(spec: HadamardSpec, dtype: np.typing.DTypeLike) -> PackedHadamard:
    diagonals = allocate_aligned_zeros(spec.signs.shape, dtype)
    diagonals[:] = spec.signs / math.sqrt(spec.signs.shape[2])
    return PackedHadamard(
        to_readonly(spec.shift, float),
        to_readonly(spec.scale, float),
        to_readonly(diagonals),
        to_readonly(to_panels(np.array([spec.radii, spec.phases]) / math.tau, dtype)),
        math.sqrt(2 / spec.feature_count),
    )


@compile_inline
def _store_butterfly(row: FloatArray, low: int, high: int, a: Any, b: Any) -> None:
    store_vector(row, (low,), a + b)
    store_vector(row, (high,), a - b)


@compile_inline
def _transform_across_vectors(row: FloatArray) -> None:
    """Apply the stages that pair different vectors, two per sweep where possible."""
    size, stride = len(row), get_lane_count(row)
    while 4 * stride <= size:
        for group in range(0, size, 4 * stride):
            for i in range(group, group + stride, get_lane_count(row)):
                a, b = load_vector(row, (i,)), load_vector(row, (i + stride,))
                c, d = load_vector(row, (i + 2 * stride,)), load_vector(row, (i + 3 * stride,))
                _store_butterfly(row, i, i + 2 * stride, a + b, c + d)
                _store_butterfly(row, i + stride, i + 3 * stride, a - b, c - d)
        stride *= 4
    for i in range(0, size - stride, get_lane_count(row)):
        a, b = load_vector(row, (i,)), load_vector(row, (i + stride,))
        _store_butterfly(row, i, i + stride, a, b)


@compile_subroutine
def _fill_row(
    features: PackedHadamard, x: FloatArray, workspace: Any, tile: FloatArray, row: int
) -> None:
    shift, scale, diagonals, radii_and_phases, amplitude = features
    _, padded, rotated = workspace
    block_count, round_count, size = diagonals.shape
    for k in range(len(shift)):
        padded[k] = clip_input((x[k] - shift[k]) * scale[k])
    for block in range(block_count):
        for round_index in range(round_count):
            for i in range(0, size, get_lane_count(tile)):
                vector = load_vector(rotated, (i,)) if round_index else load_vector(padded, (i,))
                signs = load_vector(diagonals, (block, round_index, i))
                store_vector(rotated, (i,), apply_hadamard(vector * signs))
            _transform_across_vectors(rotated)
        first = block * (size // PANEL_WIDTH)
        for panel in range(first, min(first + size // PANEL_WIDTH, len(tile))):
            for lane in range(0, PANEL_WIDTH, get_lane_count(tile)):
                turns = fma(
                    load_vector(rotated, ((panel - first) * PANEL_WIDTH + lane,)),
                    load_vector(radii_and_phases, (panel, 0, lane)),
                    load_vector(radii_and_phases, (panel, 1, lane)),
                )
                store_vector(tile, (panel, row, lane), cos2pi(turns, amplitude))


@register_fill(PackedHadamard, is_sparse=False)
def _fill_from_dense(
    features: PackedHadamard,
    X: FloatArray,
    start: int,
    count: int,
    workspace: Any,
    tile: FloatArray,
) -> None:
    for row in range(count):
        _fill_row(features, X[start + row], workspace, tile, row)


@register_fill(PackedHadamard, is_sparse=True)
def _fill_from_sparse(
    features: PackedHadamard,
    X: SparseRows,
    start: int,
    count: int,
    workspace: Any,
    tile: FloatArray,
) -> None:
    x = workspace[0]
    for row in range(count):
        x.fill(0)
        for i in range(X.indptr[start + row], X.indptr[start + row + 1]):
            x[X.indices[i]] = X.data[i]
        _fill_row(features, x, workspace, tile, row)
