"""Fourier features of a standardized row and of piecewise-linear functions of its columns."""

import math
from typing import Any, NamedTuple

import numpy as np

from distlearn.backends.cpu.compiler import to_readonly
from distlearn.backends.cpu.elementary import cos2pi
from distlearn.backends.cpu.nonzeros import allocate_nonzeros, find_nonzeros, multiply_nonzeros
from distlearn.backends.cpu.piecewise import PackedFunctions, interpolate_rows, pack_functions
from distlearn.backends.cpu.simd import get_lane_count, load_vector, store_vector
from distlearn.backends.cpu.tiles import register_fill, to_panels
from distlearn.backends.specs import PANEL_WIDTH, PiecewiseFourierSpec
from distlearn.utils.types import FloatArray, IntArray


class PackedPiecewiseFourier(NamedTuple):
    functions: PackedFunctions
    panel_ranges: IntArray  # features that were learned together read only their own functions
    weights: FloatArray
    phases_and_amplitudes: FloatArray

    def allocate_workspace(self, row_count: int) -> tuple[FloatArray, Any, Any]:
        inputs = np.zeros((row_count, self.weights.shape[1]), self.weights.dtype)
        nonzeros = allocate_nonzeros(*inputs.shape)
        return inputs, nonzeros, self.functions.allocate_workspace(row_count)


def pack_piecewise_fourier(
    spec: PiecewiseFourierSpec, dtype: np.typing.DTypeLike
) -> PackedPiecewiseFourier:
    return PackedPiecewiseFourier(
        pack_functions(spec.functions),
        to_readonly(spec.panel_ranges),
        to_readonly(to_panels(spec.frequencies / math.tau, dtype)),
        to_readonly(to_panels(np.array([spec.phases / math.tau, spec.amplitudes]), dtype)),
    )


@register_fill(PackedPiecewiseFourier, is_sparse=False)
def _fill_from_dense(
    features: Any, X: FloatArray, start: int, count: int, workspace: Any, tile: FloatArray
) -> None:
    functions, panel_ranges, weights, phases_and_amplitudes = features
    inputs, nonzeros, search_workspace = workspace
    (columns, lengths), function_count = nonzeros, len(functions.sources)
    interpolate_rows(functions, X[start : start + count], search_workspace, inputs)
    for row in range(count):
        for k in range(X.shape[1]):
            inputs[row, np.uintp(function_count + k)] = X[start + row, k]
    find_nonzeros(inputs, count, function_count, nonzeros)
    for panel in range(len(tile)):
        for lane in range(0, PANEL_WIDTH, get_lane_count(tile)):
            index, own_span = (panel, lane), (panel_ranges[panel, 0], panel_ranges[panel, 1])
            for row in range(0, count, 4):
                phases = load_vector(phases_and_amplitudes, (panel, 0, lane))
                sums, span = ((phases, phases, phases, phases), (function_count, lengths[row // 4]))
                sums = multiply_nonzeros(sums, inputs, row, columns, own_span, weights, index)
                sums = multiply_nonzeros(sums, inputs, row, columns, span, weights, index)
                amplitudes = load_vector(phases_and_amplitudes, (panel, 1, lane))
                for i in range(4):
                    store_vector(tile, (panel, row + i, lane), cos2pi(sums[i], 1.0) * amplitudes)
