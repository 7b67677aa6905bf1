"""The value of every loss, and its first two derivatives in the raw prediction."""

import math
from typing import Any, NamedTuple

import numpy as np

from distlearn.backends.cpu.compiler import (
    compile_inline,
    compile_kernel,
    compile_subroutine,
    to_readonly,
)
from distlearn.backends.cpu.elementary import MIN_EXPONENT, exp2
from distlearn.backends.cpu.simd import get_lane_count, load_vector, store_vector
from distlearn.losses import Loss
from distlearn.utils.types import FloatArray

LOSS_NAMES = ["squared", "huber", "quantile", "poisson", "tweedie", "gamma"]
SQUARED, HUBER, QUANTILE, POISSON, TWEEDIE, GAMMA = range(len(LOSS_NAMES))
LOSS_NAMES += ["logistic", "hinge", "squared_hinge", "softmax"]
LOGISTIC, HINGE, SQUARED_HINGE, SOFTMAX = range(GAMMA + 1, len(LOSS_NAMES))
# Above this an exponential continues linearly, so that any trial step has a finite cost.
MAX_EXPONENT = 50.0


class PackedLoss(NamedTuple):
    code: int
    has_labels: bool
    settings: FloatArray  # level, smoothing and weight: a row per output, or one row for all


def pack_loss(loss: Loss) -> PackedLoss:
    columns = loss.level, loss.smoothing, loss.output_weight
    settings = np.empty((np.broadcast(*columns).size, len(columns)))
    settings[:, 0], settings[:, 1], settings[:, 2] = columns
    return PackedLoss(LOSS_NAMES.index(loss.name), bool(loss.has_labels), settings)


@compile_inline
def _smooth_maximum(
    x: float, low: float, high: float, smoothing: float
) -> tuple[float, float, float]:
    """Return the Moreau envelope of max(low·x, high·x), and its first two derivatives."""
    if low * smoothing < x < high * smoothing:
        return 0.5 * x * x / smoothing, x / smoothing, 1 / smoothing
    gradient = high if x > 0 else low
    return gradient * x - 0.5 * smoothing * gradient * gradient, gradient, 0.0


@compile_inline
def _compute_box_cox(rate: float, x: float) -> tuple[float, float, float]:
    """Return (exp(rate·x) − 1) / rate, or x if `rate` is 0, and its first two derivatives."""
    if rate == 0:
        return x, 1.0, 0.0
    growth = math.expm1(min(rate * x, MAX_EXPONENT))
    slope = growth + 1 if growth > -0.5 else math.exp(rate * x)
    return (growth + slope * max(rate * x - MAX_EXPONENT, 0.0)) / rate, slope, rate * slope


@compile_inline
def _evaluate_tweedie(power: float, raw: float, target: float) -> tuple[float, float, float]:
    """Return half the deviance, in terms of log(mean / target), which keeps it precise."""
    if target == 0:
        value, gradient, hessian = _compute_box_cox(2 - power, raw)
        return value + 1 / (2 - power), gradient, hessian
    logarithm = math.log(target)
    scale = math.exp((2 - power) * logarithm)
    high, low = (
        _compute_box_cox(2 - power, raw - logarithm),
        _compute_box_cox(1 - power, raw - logarithm),
    )
    return scale * (high[0] - low[0]), scale * (high[1] - low[1]), scale * (high[2] - low[2])


@compile_subroutine
def _evaluate_loss(
    code: int, level: float, smoothing: float, raw: float, target: float
) -> tuple[float, float, float]:
    """Return the value and the first two derivatives for one output of one row."""
    if code == SQUARED:
        return 0.5 * (raw - target) ** 2, raw - target, 1.0
    if code == HUBER:
        return _smooth_maximum(raw - target, -level, level, 1.0)
    if code == QUANTILE:
        return _smooth_maximum(raw - target, -level, 1 - level, smoothing)
    if code == POISSON:
        mean = math.exp(min(raw, MAX_EXPONENT))
        minimum = target - target * math.log(target) if target > 0 else 0.0
        value = mean * (1 + max(raw - MAX_EXPONENT, 0.0)) - target * raw - minimum
        return value, mean - target, mean
    if code in (TWEEDIE, GAMMA):
        return _evaluate_tweedie(level, raw, target)
    margin = target * raw
    if code == LOGISTIC:
        odds = math.exp(-abs(margin))
        error = (odds if margin > 0 else 1.0) / (1 + odds)
        return math.log(1 + odds) + max(-margin, 0.0), -target * error, error * (1 - error)
    if code == HINGE:
        value, gradient, hessian = _smooth_maximum(1 - margin, 0.0, 1.0, smoothing)
        return value, -target * gradient, hessian
    violation = max(1 - margin, 0.0)
    return violation**2, -2 * target * violation, 2.0 * (violation > 0)


@compile_subroutine
def differentiate_loss(
    loss: PackedLoss,
    y: FloatArray,
    sample_weight: FloatArray,
    start: int,
    count: int,
    raw: FloatArray,
    hessian: FloatArray,
    costs: FloatArray,
) -> None:
    """Add the weighted loss of each model to `costs`, and replace `raw` by its weighted gradient.

    Row i of `raw` belongs to y[start + i], and holds the outputs of len(costs) models.
    `hessian` receives the diagonal of the weighted Hessian. Unless y holds class indices, the
    outputs cycle through its columns, so each output may also count as a model of its own.
    """
    if loss.code == SOFTMAX:
        _differentiate_softmax(y, sample_weight, start, count, raw, hessian, costs)
        return
    output_count = raw.shape[1] // len(costs)
    code, has_labels, settings = loss
    for i in range(count):
        row, column, setting = start + i, 0, 0
        for model in range(len(costs)):
            for output in range(output_count):
                target = y[row, column]
                if has_labels:
                    positive_label = output if output_count > y.shape[1] else 1
                    target = 1.0 if target == positive_label else -1.0
                k = model * output_count + output
                value, derivative, second_derivative = _evaluate_loss(
                    code, settings[setting, 0], settings[setting, 1], raw[i, k], target
                )
                weight = sample_weight[row] * settings[setting, 2]
                costs[model] += weight * value
                raw[i, k], hessian[i, k] = weight * derivative, weight * second_derivative
                column = column + 1 if column + 1 < y.shape[1] else 0
                setting = setting + 1 if setting + 1 < len(settings) else 0


@compile_inline
def _exponentiate_values(values: FloatArray, count: int) -> None:
    """Replace the first `count` values, none above 0, by exponentials that saturate like `exp2`."""
    vectorized_count = count - count % get_lane_count(values)
    for i in range(0, vectorized_count, get_lane_count(values)):
        store_vector(values, (i,), exp2(load_vector(values, (i,)) * (1 / math.log(2))))
    for i in range(vectorized_count, count):
        values[i] = math.exp(max(values[i], MIN_EXPONENT * math.log(2)))


@compile_subroutine
def _differentiate_softmax(
    y: FloatArray,
    sample_weight: FloatArray,
    start: int,
    count: int,
    raw: FloatArray,
    hessian: FloatArray,
    costs: FloatArray,
) -> None:
    class_count = raw.shape[1] // len(costs)
    for i in range(count):
        for model in range(len(costs)):
            first = model * class_count
            max_raw = raw[i, first]
            for k in range(first, first + class_count):
                max_raw = max(max_raw, raw[i, k])
            for k in range(first, first + class_count):
                raw[i, k] -= max_raw
            costs[model] -= sample_weight[start + i] * raw[i, first + int(y[start + i, 0])]
    _exponentiate_values(raw.ravel(), count * raw.shape[1])
    for i in range(count):
        label, weight = int(y[start + i, 0]), sample_weight[start + i]
        for model in range(len(costs)):
            first = model * class_count
            partition = 0.0
            for k in range(first, first + class_count):
                partition += raw[i, k]
            costs[model] += weight * math.log(partition)
            for k in range(first, first + class_count):
                probability = raw[i, k] * (1 / partition)
                raw[i, k] = weight * (probability - (k == first + label))
                hessian[i, k] = weight * probability * (1 - probability)


def compute_loss_derivatives(
    loss: Loss, raw: FloatArray, y: FloatArray, sample_weight: FloatArray, model_count: int = 1
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each model's weighted loss sum, and its first and second derivatives in `raw`."""
    gradient = np.array(raw, float, order="C")
    hessian, costs = np.empty_like(gradient), np.zeros(model_count)
    data = to_readonly(y, float), to_readonly(sample_weight, float)
    _differentiate_rows(pack_loss(loss), data, (gradient, hessian, costs))
    return costs, gradient, hessian


@compile_kernel
def _differentiate_rows(loss: PackedLoss, data: Any, outputs: Any) -> None:
    (y, sample_weight), (raw, hessian, costs) = data, outputs
    differentiate_loss(loss, y, sample_weight, np.intp(0), len(raw), raw, hessian, costs)
