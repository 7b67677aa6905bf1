"""Sequential stochastic gradient descent, with one step per row.

Features have the precision of their map, but the state is float64: late in a long run, a step or
the change in an average is smaller than the rounding error of float32.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from distlearn.backends.cpu.compiler import (
    SUBROUTINE_OPTIONS,
    compile_inline,
    compile_kernel,
    compile_subroutine,
    to_readonly,
)
from distlearn.backends.cpu.features import CompiledFeatures
from distlearn.backends.cpu.losses import differentiate_loss, pack_loss
from distlearn.backends.cpu.simd import (
    create_zero_vector,
    fabs,
    fma,
    get_lane_count,
    load_vector,
    maximum,
    store_vector,
    sum_lanes,
)
from distlearn.backends.cpu.tiles import (
    SparseRows,
    allocate_tile,
    fill_tile,
    from_panels,
    register_fill,
    to_kernel_rows,
    to_panels,
)
from distlearn.backends.specs import (
    MIN_DEVIATION,
    PANEL_WIDTH,
    SGDRule,
    SGDState,
    StepSchedule,
    compute_penalty_hessian,
)
from distlearn.utils.buffers import allocate_aligned_zeros
from distlearn.utils.types import FloatArray, Matrix

SCHEDULE_NAMES = "constant", "pegasos", "inv_scaling", "optimal"
CONSTANT, PEGASOS, INVERSE_SCALING, OPTIMAL = range(len(SCHEDULE_NAMES))


class PackedIdentity(NamedTuple):
    """The feature map for rows that are already features."""

    feature_count: int


@register_fill(PackedIdentity, is_sparse=False)
def _fill_from_dense(
    features: PackedIdentity,
    X: FloatArray,
    start: int,
    count: int,
    workspace: Any,
    tile: FloatArray,
) -> None:
    for row in range(count):
        for panel in range(len(tile)):
            source, target = X[start + row, panel * PANEL_WIDTH :], tile[panel, row]
            for lane in range(min(PANEL_WIDTH, len(source))):
                target[lane] = source[lane]


@register_fill(PackedIdentity, is_sparse=True)
def _fill_from_sparse(
    features: PackedIdentity,
    X: SparseRows,
    start: int,
    count: int,
    workspace: Any,
    tile: FloatArray,
) -> None:
    for row in range(count):
        for panel in range(len(tile)):
            for lane in range(0, PANEL_WIDTH, get_lane_count(tile)):
                store_vector(tile, (panel, row, lane), create_zero_vector(tile))
        for i in range(X.indptr[start + row], X.indptr[start + row + 1]):
            tile[X.indices[i] // PANEL_WIDTH, row, X.indices[i] % PANEL_WIDTH] = X.data[i]


def _pack_schedule(schedule: StepSchedule) -> tuple[int, float, float]:
    return SCHEDULE_NAMES.index(schedule.name), float(schedule.eta0), float(schedule.power)


@np.errstate(divide="ignore", over="ignore")
def compute_step_size(schedule: StepSchedule, l2: float, t: int) -> float:
    # NumPy scalars give inf, as in the kernel, where Python floats would raise.
    return float(_evaluate_schedule(_pack_schedule(schedule), np.float64(l2), np.int64(t)))


@register_jitable(**SUBROUTINE_OPTIONS)
def _evaluate_schedule(schedule: tuple[int, float, float], l2: float, t: int) -> float:
    code, eta0, power = schedule
    if code == CONSTANT:
        return eta0
    if code == PEGASOS:
        return 1 / (l2 * t)
    return eta0 / (t if code == INVERSE_SCALING else 1 + eta0 * l2 * t) ** power


def run_sgd_steps(
    features: CompiledFeatures | None,
    X: Matrix,
    y: FloatArray,
    sample_weight: FloatArray,
    state: SGDState,
    rule: SGDRule,
) -> SGDState:
    """Return the state after one step per row of nonzero weight, in order.

    If `features` is None, X holds the features.
    """
    if features is None:
        feature_count = X.shape[1]
        tiling: Any = PackedIdentity(feature_count), 1, (), allocate_tile(1, feature_count, float)
    else:
        feature_count, tiling = features.spec.feature_count, features.prepare_tiling(X)
    coefs = tuple(to_panels(model[:, :-1], float) for model in (state.iterate, state.average))
    intercepts = tuple(model[:, -1].copy() for model in (state.iterate, state.average))
    moments = to_panels(state.moments, float)
    z = allocate_aligned_zeros((len(moments), PANEL_WIDTH), float)
    buffers = z, *np.zeros((2, 1, len(state.iterate))), np.zeros(1)
    data = to_kernel_rows(X), to_readonly(y, float), to_readonly(sample_weight, float)
    packed_rule = SGDRule._make([pack_loss(rule.loss), _pack_schedule(rule.schedule), *rule[2:]])
    penalty_hessian = float(compute_penalty_hessian(rule.l2, rule.intercept_decay))
    model = coefs, intercepts, moments, feature_count
    t, loss, violation = _run_steps(
        tiling, data, packed_rule, penalty_hessian, state.t, model, buffers
    )
    iterate, average = (
        np.column_stack([from_panels(coef, feature_count), intercept])
        for coef, intercept in zip(coefs, intercepts, strict=True)
    )
    moments = from_panels(moments, feature_count)
    return SGDState(iterate, average, moments, t, state.loss + loss, state.violation + violation)


@compile_kernel
def _run_steps(
    tiling: Any, data: Any, rule: Any, penalty_hessian: float, t: int, model: Any, buffers: Any
) -> tuple[int, float, float]:
    features, tile_row_count, workspace, tile = tiling
    X, y, sample_weight = data
    (coef, mean_coef), (intercept, mean_intercept), moments, feature_count = model
    z, raw, hessian, loss = buffers
    violation, fits_intercept = 0.0, math.isfinite(rule.intercept_decay)
    for start in range(0, len(y), tile_row_count):
        count = min(tile_row_count, len(y) - start)
        fill_tile(features, X, start, count, workspace, tile)
        for row in range(start, start + count):
            if not sample_weight[row]:
                continue
            _copy_row(tile, row - start, feature_count, z)
            if rule.normalize:
                _standardize_features(z, moments, t)
            for output in range(len(intercept)):
                product, penalty = _compute_product_and_penalty(coef, output, z, rule)
                raw[0, output] = product + intercept[output]
                loss[0] += penalty
            differentiate_loss(rule.loss, y, sample_weight, row, np.intp(1), raw, hessian, loss)
            eta = _evaluate_schedule(rule.schedule, rule.l2, t)
            if rule.max_hessian:
                squared_norm = _compute_squared_norm(z) + fits_intercept
                row_hessian = rule.max_hessian * sample_weight[row] * squared_norm
                eta = min(eta, 1 / (row_hessian + penalty_hessian))
            mean_rate = 1 / max(t - rule.average_after + 1, 1.0)
            for output in range(len(intercept)):
                gradient = raw[0, output]
                violation += _update_coef(
                    coef, mean_coef, output, z, gradient, eta, mean_rate, rule
                )
                if fits_intercept:
                    step = eta * (gradient + rule.intercept_decay * intercept[output])
                    intercept[output] -= step
                    violation += abs(step)
                mean_intercept[output] += mean_rate * (intercept[output] - mean_intercept[output])
            t += 1
    return t, loss[0], violation


@compile_inline
def _copy_row(tile: FloatArray, row: int, feature_count: int, z: FloatArray) -> None:
    """Set z to a row of `tile` in float64, with zeros after the last feature."""
    for panel in range(len(z)):
        for lane in range(PANEL_WIDTH):
            z[panel, lane] = tile[panel, row, lane]
    for lane in range(feature_count - (len(z) - 1) * PANEL_WIDTH, PANEL_WIDTH):
        z[-1, lane] = 0


@compile_subroutine
def _standardize_features(z: FloatArray, moments: FloatArray, t: int) -> None:
    """Update the running moments with z by Welford's method, and then standardize z."""
    mean_rate, variance_rate = 1 / (t + 1), 1 / t
    for panel in range(len(z)):
        for lane in range(PANEL_WIDTH):
            before = z[panel, lane] - moments[panel, 0, lane]
            after = before - mean_rate * before
            moments[panel, 0, lane] += mean_rate * before
            moments[panel, 1, lane] += variance_rate * (before * after - moments[panel, 1, lane])
            z[panel, lane] = after / (MIN_DEVIATION + math.sqrt(moments[panel, 1, lane]))


@compile_inline
def _compute_squared_norm(z: FloatArray) -> float:
    squares = create_zero_vector(z)
    for panel in range(len(z)):
        for lane in range(0, PANEL_WIDTH, get_lane_count(z)):
            vector = load_vector(z, (panel, lane))
            squares = fma(vector, vector, squares)
    return sum_lanes(squares)


@compile_inline
def _compute_product_and_penalty(
    coef: FloatArray, output: int, z: FloatArray, rule: SGDRule
) -> tuple[float, float]:
    product = squares = magnitudes = create_zero_vector(z)
    for panel in range(len(z)):
        for lane in range(0, PANEL_WIDTH, get_lane_count(z)):
            w = load_vector(coef, (panel, output, lane))
            product = fma(w, load_vector(z, (panel, lane)), product)
            squares = fma(w, w, squares)
            if rule.l1:
                magnitudes = magnitudes + fabs(w)
    return sum_lanes(product), sum_lanes(fma(squares, rule.l2 / 2, magnitudes * rule.l1))


@compile_inline
def _update_coef(
    coef: FloatArray,
    mean_coef: FloatArray,
    output: int,
    z: FloatArray,
    gradient: float,
    eta: float,
    mean_rate: float,
    rule: SGDRule,
) -> float:
    """Update one output's coefficients and their average. Return the L1 norm of the step."""
    step_norm, threshold = create_zero_vector(z), eta * rule.l1
    for panel in range(len(z)):
        for lane in range(0, PANEL_WIDTH, get_lane_count(z)):
            index = panel, output, lane
            old = load_vector(coef, index)
            new = fma(load_vector(z, (panel, lane)), -eta * gradient, old * (1 - eta * rule.l2))
            if threshold:
                new = maximum(new - threshold, 0.0) - maximum(fma(new, -1.0, -threshold), 0.0)
            store_vector(coef, index, new)
            step_norm = step_norm + fabs(new - old)
            mean = load_vector(mean_coef, index)
            store_vector(mean_coef, index, fma(new - mean, mean_rate, mean))
    return sum_lanes(step_norm)
