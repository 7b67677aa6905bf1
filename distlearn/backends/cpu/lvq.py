"""Distances to prototypes, and the sums from which the gradient of the LVQ cost follows.

A tile is held in two layouts. In `columns` each row has a lane, so the distances, the search for
the nearest prototypes and the cost need no branch. In `rows` each column has a lane, so a row
updates the gradients of its two nearest prototypes only.
"""

from typing import Any, NamedTuple

import numpy as np

from distlearn.backends.cpu.compiler import (
    compile_inline,
    compile_kernel,
    compile_subroutine,
    to_readonly,
)
from distlearn.backends.cpu.margins import PackedMargin, differentiate_margin, pack_margin
from distlearn.backends.cpu.simd import (
    SHORT_VECTOR_BYTES,
    create_zero_vector,
    fabs,
    fma,
    get_lane_count,
    get_short_lane_count,
    load_short_vector,
    load_vector,
    prefetch_element,
    select_if_less,
    store_vector,
    sum_lanes,
)
from distlearn.backends.cpu.tiles import (
    ROWS_PER_PARTIAL_SUM,
    flush_partial_sums,
    multiply_four_rows,
)
from distlearn.backends.specs import PANEL_WIDTH, LVQSpec, MarginSpec
from distlearn.utils.buffers import CACHE_LINE, allocate_aligned_zeros
from distlearn.utils.types import FloatArray, IntArray

CORRECT, INCORRECT = 0, 1

# Numba would compile a subroutine again for each Python integer constant that it receives.
TILE_ROW_COUNT: Any = np.intp(PANEL_WIDTH)


class PackedLVQ(NamedTuple):
    """An `LVQSpec` with scaled prototypes, padded with zeros for this machine's vector width."""

    center: FloatArray
    scale: float
    labels: IntArray
    matrix_offsets: IntArray
    prototypes: FloatArray
    omegas: FloatArray
    projections: FloatArray  # (model, prototype, component): Ωw


class _Tile(NamedTuple):
    rows: FloatArray  # (row, column)
    columns: FloatArray  # (1, column, row)
    projections: FloatArray  # (matrix, component, row): Ωx
    distances: FloatArray  # (prototype, row)


class _Workspace(NamedTuple):
    """The nearest prototypes of each row of a tile, and their terms of the gradient."""

    targets: FloatArray  # (label or weight, row)
    winners: FloatArray  # (CORRECT or INCORRECT, row)
    derivatives: FloatArray  # (CORRECT or INCORRECT, row): c = ∂cost/∂(squared distance)
    factors: FloatArray  # (prototype, row): c, or zero where the prototype is not a winner
    residuals: FloatArray  # (component, row): Σ c·Ω(x − w) over one matrix's prototypes
    active_rows: IntArray  # the rows that have a winner among one matrix's prototypes


def _pack_models(spec: LVQSpec) -> PackedLVQ:
    projections = prototypes = (spec.prototypes - spec.center) * spec.scale
    if spec.omegas.size:
        groups = np.split(prototypes, spec.matrix_offsets[1:-1], axis=1)
        pairs = zip(groups, spec.omegas.swapaxes(0, 1), strict=True)
        projections = np.concatenate([group @ omega.mT for group, omega in pairs], axis=1)
    dtype = np.dtype(spec.dtype)
    return PackedLVQ(
        to_readonly(spec.center, float),
        float(spec.scale),
        to_readonly(spec.labels, int),
        to_readonly(spec.matrix_offsets, int),
        _pad_axis(prototypes, -1, SHORT_VECTOR_BYTES // dtype.itemsize, dtype),
        _pad_axis(spec.omegas, -2, 4, dtype),
        _pad_axis(projections, -1, 4, dtype),
    )


def _pad_axis(array: FloatArray, axis: int, multiple: int, dtype: np.dtype[Any]) -> FloatArray:
    shape = list(array.shape)
    shape[axis] += -shape[axis] % multiple
    padded = allocate_aligned_zeros(tuple(shape), dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


@compile_subroutine
def _allocate_buffer(like: FloatArray, depth: int, height: int, width: int) -> FloatArray:
    """`allocate_aligned_zeros` for kernels. In Python, the buffers cost as much as 2,000 rows."""
    size = depth * height * width
    memory = np.zeros(size + CACHE_LINE, like.dtype)
    start = -np.intp(memory.ctypes.data) % CACHE_LINE // memory.itemsize
    return memory[start : start + size].reshape(depth, height, width)


@compile_subroutine
def _allocate_tile(models: PackedLVQ) -> _Tile:
    like, one = models.prototypes, np.intp(1)
    _, prototype_count, column_count = models.prototypes.shape
    _, matrix_count, rank, _ = models.omegas.shape
    projections = columns = _allocate_buffer(like, one, column_count, TILE_ROW_COUNT)
    if matrix_count:
        projections = _allocate_buffer(like, matrix_count, rank, TILE_ROW_COUNT)
    rows = _allocate_buffer(like, one, TILE_ROW_COUNT, column_count)[0]
    distances = _allocate_buffer(like, one, prototype_count, TILE_ROW_COUNT)[0]
    return _Tile(rows, columns, projections, distances)


@compile_subroutine
def _allocate_workspace(models: PackedLVQ) -> _Workspace:
    like, one = models.prototypes, np.intp(1)
    pairs = _allocate_buffer(like, np.intp(3), np.intp(2), TILE_ROW_COUNT)
    factors = _allocate_buffer(like, one, len(models.labels), TILE_ROW_COUNT)[0]
    residuals = _allocate_buffer(like, one, models.omegas.shape[2], TILE_ROW_COUNT)[0]
    active_rows = np.empty(TILE_ROW_COUNT, np.uintp)
    return _Workspace(pairs[0], pairs[1], pairs[2], factors, residuals, active_rows)


def compute_class_distances(spec: LVQSpec, X: FloatArray) -> FloatArray:
    """Return the first model's scaled squared distance to each class, as (class, row)."""
    out = np.full((spec.labels[-1] + 1, len(X)), np.inf)
    _compute_class_distances(_pack_models(spec), to_readonly(X), out)
    return out


@compile_kernel
def _compute_class_distances(models: PackedLVQ, X: FloatArray, out: FloatArray) -> None:
    tile = _allocate_tile(models)
    for start in range(0, len(X), TILE_ROW_COUNT):
        count = min(TILE_ROW_COUNT, len(X) - start)
        _fill_tile(models, X, start, count, tile)
        _compute_distances(models, np.intp(0), tile)
        for prototype, label in enumerate(models.labels):
            nearest = out[label, start:]
            for row in range(count):
                nearest[row] = min(nearest[row], tile.distances[prototype, row])


def compute_lvq_sums(
    spec: LVQSpec,
    margin: MarginSpec,
    X: FloatArray,
    y: FloatArray,
    sample_weight: FloatArray,
    unit_weight: float,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each model's cost, Σ c·(x − w) per prototype, and Σ c·Ω(x − w)xᵀ per matrix.

    The sums are in scaled coordinates and in units of `unit_weight`. The last two have the shapes
    of `spec.prototypes` and `spec.omegas`.
    """
    models = _pack_models(spec)
    costs, differences = np.zeros(len(spec.prototypes)), np.zeros(models.prototypes.shape)
    moments = np.zeros((*models.omegas.shape[:3], differences.shape[2]))
    data = to_readonly(X), to_readonly(y, float), to_readonly(sample_weight, float), 1 / unit_weight
    _add_sums(models, pack_margin(margin), data, (costs, differences, moments))
    _, _, rank, column_count = spec.omegas.shape
    return costs, differences[..., :column_count], moments[..., :rank, :column_count]


@compile_kernel
def _add_sums(models: PackedLVQ, margin: PackedMargin, data: Any, outputs: Any) -> None:
    (X, y, sample_weight, weight_scale), (costs, differences, moments) = data, outputs
    model_count, matrix_count, rank, column_count = moments.shape
    prototypes, prototype_count = models.prototypes, len(models.labels)
    tile, workspace = _allocate_tile(models), _allocate_workspace(models)
    partial_differences = _allocate_buffer(prototypes, model_count, prototype_count, column_count)
    partial_moments = _allocate_buffer(prototypes, model_count * matrix_count, rank, column_count)
    for first in range(0, len(X), ROWS_PER_PARTIAL_SUM):
        stop = min(first + ROWS_PER_PARTIAL_SUM, len(X))
        for start in range(first, stop, TILE_ROW_COUNT):
            count = min(TILE_ROW_COUNT, stop - start)
            _fill_tile(models, X, start, count, tile)
            for row in range(TILE_ROW_COUNT):
                workspace.targets[0, row] = y[start + row] if row < count else 0
                weight = sample_weight[start + row] * weight_scale if row < count else 0
                workspace.targets[1, row] = weight
            for model in range(model_count):
                _compute_distances(models, model, tile)
                costs[model] += _find_winners(models.labels, margin, tile.distances, workspace)
                sums = partial_differences[model]
                _add_differences(prototypes[model], tile.rows, count, workspace, sums)
                for matrix in range(matrix_count):
                    active_count = _compute_residuals(models, model, matrix, tile, count, workspace)
                    sums = partial_moments[model * matrix_count + matrix]
                    _add_moments(tile.rows, workspace, active_count, sums)
        flush_partial_sums(partial_differences, differences)
        flush_partial_sums(partial_moments, moments)


@compile_subroutine
def _fill_tile(models: PackedLVQ, X: FloatArray, start: int, count: int, tile: _Tile) -> None:
    """Center the rows in float64, so that a large offset costs no digits."""
    center, rows, columns = models.center, tile.rows, tile.columns
    for row in range(count):
        source = np.uintp(start + row)
        for column in range(len(center)):
            rows[row, column] = (X[source, column] - center[column]) * models.scale
    for column in range(len(center)):
        # Interleave the transposition with prefetching the rows of the next tile.
        first = column * TILE_ROW_COUNT
        for offset in range(first, first + TILE_ROW_COUNT, CACHE_LINE // X.itemsize):
            prefetch_element(X, (start + TILE_ROW_COUNT, offset))
        for row in range(TILE_ROW_COUNT):
            columns[0, column, row] = rows[row, column]


@compile_subroutine
def _compute_distances(models: PackedLVQ, model: int, tile: _Tile) -> None:
    """Set the projections of the rows, and their squared distances to those of the prototypes."""
    projections, targets = tile.projections, models.projections[model]
    offsets, zero = models.matrix_offsets, create_zero_vector(projections)
    for matrix in range(len(projections)):
        for lane in range(0, TILE_ROW_COUNT, get_lane_count(projections)):
            if models.omegas.size:
                omega = models.omegas[model, matrix]
                for k in range(0, len(omega), 4):
                    sums = multiply_four_rows(omega, k, omega.shape[1], tile.columns, 0, lane, zero)
                    for i in range(4):
                        store_vector(projections, (matrix, k + i, lane), sums[i])
            for prototype in range(offsets[matrix], offsets[matrix + 1]):
                target = targets[prototype]
                even = odd = zero  # two accumulators hide the latency of fma
                for pair in range(len(target) // 2):
                    k = 2 * pair
                    a = load_vector(projections, (matrix, k, lane)) - target[k]
                    b = load_vector(projections, (matrix, k + 1, lane)) - target[k + 1]
                    even, odd = fma(a, a, even), fma(b, b, odd)
                store_vector(tile.distances, (prototype, lane), even + odd)


@compile_inline
def _update_nearest(distance: Any, prototype: int, nearest: Any) -> tuple[Any, Any]:
    minimum, winner = nearest
    winner = select_if_less(distance, minimum, prototype, winner)
    return select_if_less(distance, minimum, distance, minimum), winner


@compile_subroutine
def _find_winners(
    labels: IntArray, margin: PackedMargin, distances: FloatArray, workspace: _Workspace
) -> float:
    """Set the winners and derivatives of each row. Return the cost of the tile."""
    cost, zero = 0.0, create_zero_vector(distances)
    for lane in range(0, TILE_ROW_COUNT, get_lane_count(distances)):
        y = load_vector(workspace.targets, (0, lane))
        correct = incorrect = zero + np.inf, zero  # (distance, prototype)
        for prototype in range(len(labels)):
            distance = load_vector(distances, (prototype, lane))
            mismatch = fabs(y - labels[prototype])
            if_correct = select_if_less(mismatch, 0.5, distance, np.inf)
            if_incorrect = select_if_less(mismatch, 0.5, np.inf, distance)
            correct = _update_nearest(if_correct, prototype, correct)
            incorrect = _update_nearest(if_incorrect, prototype, incorrect)
        store_vector(workspace.winners, (CORRECT, lane), correct[1])
        store_vector(workspace.winners, (INCORRECT, lane), incorrect[1])
        weight = load_vector(workspace.targets, (1, lane))
        costs, d_correct, d_incorrect = differentiate_margin(
            margin, correct[0], incorrect[0], weight
        )
        store_vector(workspace.derivatives, (CORRECT, lane), d_correct)
        store_vector(workspace.derivatives, (INCORRECT, lane), d_incorrect)
        cost += sum_lanes(costs)
    return cost


# The next three are inlined, because a call would update the reference count of every array.
@compile_inline
def _add_differences(
    prototypes: FloatArray, rows: FloatArray, count: int, workspace: _Workspace, sums: FloatArray
) -> None:
    for column in range(0, rows.shape[1], get_short_lane_count(rows)):
        for row in range(count):
            x = load_short_vector(rows, (row, column))
            for side in (CORRECT, INCORRECT):
                index = int(workspace.winners[side, row]), column
                difference = x - load_short_vector(prototypes, index)
                total = load_short_vector(sums, index)
                store_vector(sums, index, fma(difference, workspace.derivatives[side, row], total))


@compile_inline
def _compute_residuals(
    models: PackedLVQ, model: int, matrix: int, tile: _Tile, count: int, workspace: _Workspace
) -> int:
    """Set the residuals and the active rows for one matrix. Return the number of active rows."""
    _, winners, derivatives, factors, residuals, active_rows = workspace
    first, stop = models.matrix_offsets[matrix], models.matrix_offsets[matrix + 1]
    targets, zero = models.projections[model, first:stop], create_zero_vector(factors)
    for lane in range(0, TILE_ROW_COUNT, get_lane_count(factors)):
        for j in range(len(targets)):
            factor = zero
            for side in (CORRECT, INCORRECT):
                mismatch = fabs(load_vector(winners, (side, lane)) - (first + j))
                derivative = load_vector(derivatives, (side, lane))
                factor = select_if_less(mismatch, 0.5, derivative, factor)
            store_vector(factors, (j, lane), factor)
        for k in range(len(residuals)):
            projection, residual = load_vector(tile.projections, (matrix, k, lane)), zero
            for j in range(len(targets)):
                difference = projection - targets[j, k]
                residual = fma(difference, load_vector(factors, (j, lane)), residual)
            store_vector(residuals, (k, lane), residual)
    active_count = 0
    for row in range(count):
        a, b = winners[CORRECT, row], winners[INCORRECT, row]
        active_rows[active_count] = row
        active_count += ((first <= a) & (a < stop)) | ((first <= b) & (b < stop))
    return active_count


@compile_inline
def _add_moments(
    rows: FloatArray, workspace: _Workspace, active_count: int, sums: FloatArray
) -> None:
    """Add residuals[:, active_rows] @ rows[active_rows] to `sums`."""
    residuals, active_rows = workspace.residuals, workspace.active_rows
    for column in range(0, rows.shape[1], get_short_lane_count(rows)):
        for block in range(len(sums) // 4):
            k = 4 * block
            a = load_short_vector(sums, (k, column))
            b = load_short_vector(sums, (k + 1, column))
            c = load_short_vector(sums, (k + 2, column))
            d = load_short_vector(sums, (k + 3, column))
            for i in range(active_count):
                row = active_rows[i]
                x = load_short_vector(rows, (row, column))
                a, b = fma(x, residuals[k, row], a), fma(x, residuals[k + 1, row], b)
                c, d = fma(x, residuals[k + 2, row], c), fma(x, residuals[k + 3, row], d)
            for i, vector in enumerate((a, b, c, d)):
                store_vector(sums, (k + i, column), vector)
