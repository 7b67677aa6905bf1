"""The layout of a linear model's parameters: a row per output, with the intercept last."""

import numpy as np

from distlearn.utils.types import FloatArray


def split_intercept(parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return views of the coefficients and of the intercepts."""
    return parameters[..., :-1], parameters[..., -1]


def append_intercept(coef: FloatArray, intercept: FloatArray | float) -> FloatArray:
    """Return the parameters, in float64. This is the inverse of `split_intercept`."""
    parameters = np.empty((*coef.shape[:-1], coef.shape[-1] + 1))
    parameters[..., :-1], parameters[..., -1] = coef, intercept
    return parameters
