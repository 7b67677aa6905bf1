"""Cosine, sine and exponential of a vector, accurate to the rounding of its element type."""

import math
from typing import Any

from numpy.polynomial import Chebyshev, Polynomial

from distlearn.backends.cpu.compiler import compile_inline
from distlearn.backends.cpu.simd import (
    build_power_of_two,
    copysign,
    fabs,
    fma,
    maximum,
    rint,
    select_by_precision,
)

# Products of denormal numbers are slow, so exponentials saturate at 2^MIN_EXPONENT.
MIN_EXPONENT = -60.0


def _compute_coefficients(
    taylor: list[float], domain: tuple[float, float], term_count: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return coefficients for float32, economized to `term_count` terms, and for float64."""
    economized = Polynomial(taylor).convert(domain, Chebyshev).truncate(term_count)
    return tuple(economized.convert(kind=Polynomial).coef[::-1].tolist()), tuple(taylor[::-1])


# -sin(2πs)/s and cos(2πs) as polynomials in s², for |s| ≤ 1/4.
_SINE_32, _SINE_64 = _compute_coefficients(
    [-((-1) ** k) * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10)],
    domain=(0, 1 / 16),
    term_count=5,
)
_COSINE_32, _COSINE_64 = _compute_coefficients(
    [(-1) ** k * math.tau ** (2 * k) / math.factorial(2 * k) for k in range(11)],
    domain=(0, 1 / 16),
    term_count=5,
)
# 2^f for |f| ≤ 1/2.
_EXP2_32, _EXP2_64 = _compute_coefficients(
    [math.log(2) ** k / math.factorial(k) for k in range(13)], domain=(-0.5, 0.5), term_count=7
)


@compile_inline
def evaluate_polynomial(x: Any, coefficients: tuple[float, ...], scale: float) -> Any:
    """Return scale·p(x) by Horner's method. `coefficients` starts with the highest power."""
    # The scaled coefficients are hoisted out of the caller's loops, so `scale` costs nothing.
    value = fma(x, scale * coefficients[0], scale * coefficients[1])
    for coefficient in coefficients[2:]:
        value = fma(value, x, scale * coefficient)
    return value


@compile_inline
def cos2pi(turns: Any, amplitude: float) -> Any:
    """Return amplitude·cos(2π·turns)."""
    s = fabs(turns - rint(turns)) - 0.25
    return s * evaluate_polynomial(s * s, select_by_precision(s, _SINE_32, _SINE_64), amplitude)


@compile_inline
def sin2pi(turns: Any, amplitude: float) -> Any:
    """Return amplitude·sin(2π·turns). It shares its range reduction with `cos2pi`."""
    reduced = turns - rint(turns)
    s = fabs(reduced) - 0.25
    coefficients = select_by_precision(s, _COSINE_32, _COSINE_64)
    return copysign(evaluate_polynomial(s * s, coefficients, amplitude), reduced)


@compile_inline
def exp2(exponent: Any) -> Any:
    """Return 2^max(exponent, MIN_EXPONENT), for `exponent` up to 0."""
    exponent = maximum(exponent, MIN_EXPONENT)
    integer = rint(exponent)
    coefficients = select_by_precision(exponent, _EXP2_32, _EXP2_64)
    return evaluate_polynomial(exponent - integer, coefficients, 1.0) * build_power_of_two(integer)
