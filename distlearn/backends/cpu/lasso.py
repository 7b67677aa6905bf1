"""Coordinate descent for an L1-penalized quadratic."""

from distlearn.backends.cpu.compiler import compile_kernel
from distlearn.utils.types import FloatArray


@compile_kernel
def run_coordinate_descent(
    hessian: FloatArray, gradient: FloatArray, coef: FloatArray, l1: float, sweep_count: int
) -> None:
    """Update `coef` in place, and with it `gradient`, the gradient of the quadratic part."""
    for _ in range(sweep_count):
        for j in range(len(coef)):
            unpenalized = coef[j] - gradient[j] / hessian[j, j]
            threshold = l1 / hessian[j, j]
            updated = unpenalized - min(max(unpenalized, -threshold), threshold)
            step = updated - coef[j]
            if step != 0:
                coef[j] = updated
                row = hessian[j]
                for k in range(len(coef)):
                    gradient[k] += step * row[k]
