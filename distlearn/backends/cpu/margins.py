"""The cost of a row in learning vector quantization, from its two nearest prototypes."""

import math
from typing import Any

from distlearn.backends.cpu.compiler import compile_inline
from distlearn.backends.cpu.elementary import evaluate_polynomial, exp2
from distlearn.backends.cpu.simd import fabs, fma, maximum, reciprocal, select_if_less, sqrt
from distlearn.backends.specs import MarginSpec

ACTIVATION_NAMES = "identity", "sigmoid", "soft_plus", "swish"
IDENTITY, SIGMOID, SOFT_PLUS, SWISH = range(len(ACTIVATION_NAMES))

# A scaled distance below this counts as zero, because its reciprocal could overflow.
MIN_DISTANCE = 1e-30

# 2·artanh(r)/r as a polynomial in r².
_ARTANH = tuple(2 / power for power in range(33, 0, -2))

type PackedMargin = tuple[int, float, bool]


def pack_margin(margin: MarginSpec) -> PackedMargin:
    return ACTIVATION_NAMES.index(margin.activation), float(margin.beta), bool(margin.squared)


@compile_inline
def _invert_distance(distance: Any) -> Any:
    return select_if_less(distance, MIN_DISTANCE, 0.0, reciprocal(distance))


@compile_inline
def _log1p(x: Any) -> Any:
    """Return ln(1 + x) for x in [0, 1], as 2·artanh(x/(2 + x))."""
    ratio = x * reciprocal(x + 2.0)
    return evaluate_polynomial(ratio * ratio, _ARTANH, 1.0) * ratio


@compile_inline
def _evaluate_activation(activation: int, beta: float, s: Any) -> tuple[Any, Any]:
    """Return φ(s) and φ′(s)."""
    if activation == IDENTITY:
        return s, fma(s, 0.0, 1.0)
    logit = s * beta
    odds = exp2(fabs(logit) * -math.log2(math.e))
    upper_sigmoid = reciprocal(odds + 1.0)
    sigmoid = select_if_less(logit, 0.0, odds * upper_sigmoid, upper_sigmoid)
    derivative = odds * upper_sigmoid * upper_sigmoid * beta
    if activation == SIGMOID:
        return sigmoid, derivative
    if activation == SWISH:
        return s * sigmoid, fma(s, derivative, sigmoid)
    return maximum(logit, 0.0) + _log1p(odds), sigmoid * beta


@compile_inline
def differentiate_margin(
    margin: PackedMargin, correct: Any, incorrect: Any, weight: Any
) -> tuple[Any, Any, Any]:
    """Return the weighted cost, and its derivatives in the squared distances to the nearest
    `correct` and `incorrect` prototypes."""
    activation, beta, is_squared = margin
    if not is_squared:
        correct, incorrect = sqrt(correct), sqrt(incorrect)
    inverse = _invert_distance(correct + incorrect)
    cost, derivative = _evaluate_activation(activation, beta, (correct - incorrect) * inverse)
    derivative = derivative * weight * inverse
    d_correct, d_incorrect = derivative * (incorrect * inverse), derivative * (correct * inverse)
    if is_squared:
        return cost * weight, d_correct * 2.0, d_incorrect * -2.0
    d_incorrect = d_incorrect * _invert_distance(incorrect) * -1.0
    return cost * weight, d_correct * _invert_distance(correct), d_incorrect
