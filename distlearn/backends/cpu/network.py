"""The elementwise steps of the feature network and of its optimizer. BLAS does the products."""

import math

import numpy as np

from distlearn.backends.cpu.compiler import compile_kernel
from distlearn.backends.cpu.elementary import cos2pi, sin2pi
from distlearn.backends.cpu.simd import define_vector_size, fma, store_vector
from distlearn.backends.specs import EMBEDDING_SIZE, Position
from distlearn.utils.types import FloatArray, IntArray

# One vector is one float32 embedding.
get_lane_count, _, load_vector = define_vector_size(4 * EMBEDDING_SIZE)

MISSING, BELOW_RANGE = int(Position.MISSING), int(Position.BELOW_RANGE)
EPSILON = np.float32(1e-9)
# Keeps the moments of a zero gradient from becoming denormal numbers, which are slow.
MOMENT_FLOOR = np.float32(1e-24)


@compile_kernel
def index_embeddings(
    positions: FloatArray, variables: IntArray, scales: FloatArray, offsets: IntArray
) -> FloatArray:
    """Return each row's fractional index into each table of embeddings.

    Table t spans offsets[t] to offsets[t + 1], and its last entry is that of a missing value.
    """
    indices = np.empty((len(positions), len(variables)), np.float32)
    for row in range(len(positions)):
        for table in range(len(variables)):
            position = positions[row, variables[table]]
            last = offsets[table + 1] - offsets[table] - 2.0
            if position >= 0:
                index = min(position * scales[table], last)
            else:
                index = last + 1 if position == MISSING else last * (position != BELOW_RANGE)
            indices[row, table] = offsets[table] + index
    return indices


@compile_kernel
def gather_embeddings(
    embeddings: FloatArray, indices: FloatArray, columns: IntArray, out: FloatArray
) -> None:
    """Add the embedding that each of the `indices` interpolates to its `columns` of `out`."""
    for row in range(len(indices)):
        for table in range(len(columns)):
            entry = np.uint32(indices[row, table])
            fraction = indices[row, table] - np.float32(entry)
            for lane in range(0, EMBEDDING_SIZE, get_lane_count(out)):
                target = row, columns[table] + lane
                low = load_vector(embeddings, (entry, lane))
                value = fma(load_vector(embeddings, (entry + 1, lane)) - low, fraction, low)
                store_vector(out, target, load_vector(out, target) + value)


@compile_kernel
def scatter_embeddings(
    gradient: FloatArray, indices: FloatArray, columns: IntArray, out: FloatArray
) -> None:
    """Add the adjoint of `gather_embeddings` at `gradient` to `out`, in float32."""
    for row in range(len(indices)):
        for table in range(len(columns)):
            entry = np.uint32(indices[row, table])
            total = load_vector(gradient, (row, columns[table]))
            high = total * (indices[row, table] - np.float32(entry))
            store_vector(out, (entry, 0), load_vector(out, (entry, 0)) + (total - high))
            store_vector(out, (entry + 1, 0), load_vector(out, (entry + 1, 0)) + high)


@compile_kernel
def apply_relu(values: FloatArray) -> None:
    """Rectify `values` in place, and set the last unit to 1 as the next layer's bias."""
    zero = values.dtype.type(0)
    for row in range(len(values)):
        for unit in range(values.shape[1]):
            values[row, unit] = values[row, unit] if values[row, unit] > zero else zero
        values[row, -1] = 1


@compile_kernel
def backpropagate_relu(gradient: FloatArray, activations: FloatArray) -> None:
    """Overwrite `activations` with the `gradient` before `apply_relu`."""
    zero = np.float32(0)
    for row in range(len(gradient)):
        for unit in range(gradient.shape[1]):
            value = gradient[row, unit]
            activations[row, unit] = value if activations[row, unit] > zero else zero
        activations[row, -1] = 0


@compile_kernel
def apply_cosine(values: FloatArray, count: int, derivatives: FloatArray) -> None:
    """Take the cosine of the first `count` units in place, and set the last unit to 1.

    `count` is a multiple of `EMBEDDING_SIZE`. `derivatives` are written if they have rows.
    """
    for row in range(len(values)):
        for unit in range(0, count, get_lane_count(values)):
            turns = load_vector(values, (row, unit)) * (-1 / math.tau)
            store_vector(values, (row, unit), cos2pi(turns, 1.0))
            if len(derivatives):
                store_vector(derivatives, (row, unit), sin2pi(turns, 1.0))
        values[row, -1] = 1


@compile_kernel
def normalize_gradient(
    gradient: FloatArray, moments: tuple[FloatArray, FloatArray], rates: FloatArray
) -> None:
    """Update Adam's two `moments`, and overwrite the flat `gradient` with the step.

    `rates` holds the weight of `gradient` in each moment, and a factor on the step.
    """
    (first, second), (first_rate, second_rate, step_size) = moments, rates
    for i in range(len(gradient)):
        value = gradient[i]
        first[i] += first_rate * (value - first[i]) + MOMENT_FLOOR
        second[i] += second_rate * (value * value - second[i]) + MOMENT_FLOOR
        gradient[i] = step_size * first[i] / (np.sqrt(second[i]) + EPSILON)


@compile_kernel
def update_embeddings(
    embeddings: FloatArray, gradient: FloatArray, second: FloatArray, rates: tuple
) -> None:
    """Take an RMSprop step on the entries that have a `gradient`, and zero it.

    `rates` holds each entry's relative step size, a factor on these, and the weight of `gradient`
    in the `second` moment, which is not decayed here.
    """
    entry_rates, step_size, second_rate = rates
    for entry in range(len(embeddings)):
        if gradient[entry, 0] != 0:
            rate = step_size * entry_rates[entry]
            for k in range(EMBEDDING_SIZE):
                value, gradient[entry, k] = gradient[entry, k], 0
                second[entry, k] += second_rate * value * value
                embeddings[entry, k] -= rate * value / (np.sqrt(second[entry, k]) + EPSILON)
