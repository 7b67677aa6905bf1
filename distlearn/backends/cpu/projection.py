"""Feature maps that apply an elementary function to a linear projection of the row."""

import math
from typing import Any, NamedTuple

import numpy as np

from distlearn.backends.cpu.compiler import compile_inline, to_readonly
from distlearn.backends.cpu.elementary import cos2pi, exp2, sin2pi
from distlearn.backends.cpu.simd import fma, get_lane_count, load_vector, store_vector
from distlearn.backends.cpu.tiles import SparseRows, multiply_four_rows, register_fill, to_panels
from distlearn.backends.specs import PANEL_WIDTH, FourierSpec, RBFSpec, compute_sine_mask
from distlearn.utils.types import FloatArray, IntArray

# A column whose scaled shift exceeds this is shifted even in sparse rows. Folded into the offset,
# the shift would cause catastrophic cancellation in float32.
MAX_FOLDED_SHIFT = 8


class PackedProjection(NamedTuple):
    """With u = (x − shift)·scale and t = u @ weights + offset: amplitude·cos(2πt) if `is_periodic`,
    and otherwise 2^(t − ‖u‖²).

    u is computed in float64, so that a column of timestamps keeps its digits in a float32 kernel.
    """

    shift: FloatArray
    scale: FloatArray
    weights: FloatArray
    offset: FloatArray
    sparse_offset: FloatArray  # includes the small shifts, so that zeros stay zeros
    shifted_columns: IntArray  # the columns whose shift is not in `sparse_offset`
    amplitude: float
    is_periodic: bool
    is_paired: bool  # each panel of weights gives a panel of cosines and a panel of sines

    def allocate_workspace(self, row_count: int) -> tuple[FloatArray, FloatArray, IntArray]:
        input_count, dtype = len(self.shift), self.weights.dtype
        inputs = np.zeros((row_count, input_count), dtype)
        return inputs, np.zeros(row_count, dtype), np.empty(input_count, int)


def pack_fourier(spec: FourierSpec, dtype: np.typing.DTypeLike) -> PackedProjection:
    frequencies, phases = spec.frequencies, spec.phases
    if spec.is_paired:
        is_cosine = ~compute_sine_mask(spec.feature_count)
        frequencies, phases = frequencies[:, is_cosine], phases[is_cosine]
    weights, offset = (np.asarray(array, float) / math.tau for array in (frequencies, phases))
    sparse_offset = (offset - _compute_folded_shift(spec.shift, spec.scale) @ weights) % 1
    arrays = _pack_arrays(spec.shift, spec.scale, (weights, offset, sparse_offset), dtype)
    return PackedProjection(*arrays, math.sqrt(2 / spec.feature_count), True, spec.is_paired)


def pack_rbf(spec: RBFSpec, dtype: np.typing.DTypeLike) -> PackedProjection:
    scale = spec.scale / math.sqrt(math.log(2))
    centers = (spec.centers - spec.shift) * scale
    offset = -np.square(centers).sum(axis=1)
    sparse_offset = offset - 2 * centers @ _compute_folded_shift(spec.shift, scale)
    arrays = _pack_arrays(spec.shift, scale, (2 * centers.T, offset, sparse_offset), dtype)
    return PackedProjection(*arrays, 1.0, False, False)


def _compute_folded_shift(shift: FloatArray, scale: FloatArray) -> FloatArray:
    return np.where(np.abs(shift * scale) > MAX_FOLDED_SHIFT, 0, shift * scale)


def _pack_arrays(
    shift: FloatArray, scale: FloatArray, matrices: tuple[FloatArray, ...], dtype: Any
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, IntArray]:
    shifted_columns = to_readonly(np.flatnonzero(np.abs(shift * scale) > MAX_FOLDED_SHIFT))
    shift, scale = to_readonly(shift, float), to_readonly(scale, float)
    weights, offset, sparse_offset = (
        to_readonly(to_panels(np.atleast_2d(matrix), dtype)) for matrix in matrices
    )
    return shift, scale, weights, offset, sparse_offset, shifted_columns


@compile_inline
def clip_input(value: float) -> float:
    """Clip a scaled input so that its square and its products fit in float32."""
    return min(max(value, -1e15), 1e15)


@compile_inline
def _store_features(
    projection: Any, squared_norm: float, activation: Any, tile: FloatArray, index: Any
) -> None:
    """Store the features of one vector of projections. `index` names the panel of the weights."""
    (amplitude, is_periodic, is_paired), (panel, row, lane) = activation, index
    panel *= 1 + is_paired
    if not is_periodic:
        store_vector(tile, (panel, row, lane), exp2(projection - squared_norm))
    elif is_paired and panel + 1 < len(tile):
        store_vector(tile, (panel, row, lane), cos2pi(projection, amplitude))
        store_vector(tile, (panel + 1, row, lane), sin2pi(projection, amplitude))
    else:
        store_vector(tile, (panel, row, lane), cos2pi(projection, amplitude))


@register_fill(PackedProjection, is_sparse=False)
def _fill_from_dense(
    features: PackedProjection,
    X: FloatArray,
    start: int,
    count: int,
    workspace: Any,
    tile: FloatArray,
) -> None:
    shift, scale, weights, offset, _, _, amplitude, is_periodic, is_paired = features
    activation = amplitude, is_periodic, is_paired
    inputs, squared_norms, _ = workspace
    input_count = len(shift)
    for row in range(count):
        for k in range(input_count):
            inputs[row, k] = clip_input((X[start + row, k] - shift[k]) * scale[k])
        if not is_periodic:
            squared_norm = 0.0
            for k in range(input_count):
                squared_norm += inputs[row, k] * inputs[row, k]
            squared_norms[row] = squared_norm
    for panel in range(len(weights)):
        for lane in range(0, PANEL_WIDTH, get_lane_count(tile)):
            for row in range(0, count, 4):
                initial = load_vector(offset, (panel, 0, lane))
                sums = multiply_four_rows(inputs, row, input_count, weights, panel, lane, initial)
                for i in range(4):
                    index = panel, row + i, lane
                    _store_features(sums[i], squared_norms[row + i], activation, tile, index)


@register_fill(PackedProjection, is_sparse=True)
def _fill_from_sparse(
    features: PackedProjection,
    X: SparseRows,
    start: int,
    count: int,
    workspace: Any,
    tile: FloatArray,
) -> None:
    shift, scale, weights, _, offset, shifted_columns, amplitude, is_periodic, is_paired = features
    activation = amplitude, is_periodic, is_paired
    data, indices, indptr = X
    inputs, nonzero_columns = workspace[0][0], workspace[2]
    folded_squared_norm = 0.0
    if not is_periodic:
        for k in range(len(shift)):
            if abs(shift[k] * scale[k]) <= MAX_FOLDED_SHIFT:
                folded_squared_norm += (shift[k] * scale[k]) ** 2
    for row in range(count):
        term_count, squared_norm = len(shifted_columns), folded_squared_norm
        for term, k in enumerate(shifted_columns):
            nonzero_columns[term], inputs[k] = k, clip_input(-shift[k] * scale[k])
        for i in range(indptr[start + row], indptr[start + row + 1]):
            k = indices[i]
            if abs(shift[k] * scale[k]) > MAX_FOLDED_SHIFT:
                inputs[k] = clip_input((data[i] - shift[k]) * scale[k])
            else:
                nonzero_columns[term_count], inputs[k] = k, clip_input(data[i] * scale[k])
                term_count += 1
                squared_norm += inputs[k] * (inputs[k] - 2 * shift[k] * scale[k])
        for k in shifted_columns:
            squared_norm += inputs[k] * inputs[k]
        for panel in range(len(weights)):
            for lane in range(0, PANEL_WIDTH, get_lane_count(tile)):
                projection = load_vector(offset, (panel, 0, lane))
                for term in range(term_count):
                    k = nonzero_columns[term]
                    projection = fma(load_vector(weights, (panel, k, lane)), inputs[k], projection)
                _store_features(projection, squared_norm, activation, tile, (panel, row, lane))
