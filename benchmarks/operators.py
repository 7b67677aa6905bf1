"""The fused kernel, called through distlearn's internals to time it without a fit around it."""

from collections.abc import Callable
from typing import Any

import numpy as np

lazy from distlearn.backends.cpu import simd

# Lazy, so that the other cases also run against a release with other internals.
lazy from distlearn.data.block import Block
lazy from distlearn.features.adapters import build_feature_operator
lazy from distlearn.losses import ALL_LOSSES


def get_register_bits() -> int:
    return 8 * simd.REGISTER_BYTES


def make_gradient_function(
    transformer: Any, X: np.ndarray, y: np.ndarray, coef: np.ndarray, loss_name: str = "squared"
) -> Callable[[], tuple[float, np.ndarray]]:
    """Return a function that computes the summed loss and its gradient, in X's precision."""
    operator = build_feature_operator(transformer, X[:64], X.dtype.name)
    loss_class = next(each for each in ALL_LOSSES if each.name == loss_name)
    loss = loss_class(has_labels=loss_name != "squared")
    block, parameters = Block(X, y, np.ones(len(X)), 0), np.pad(coef, [(0, 0), (0, 1)])

    def compute_loss_gradient() -> tuple[float, np.ndarray]:
        costs, gradient = operator.compute_loss_gradient(block, parameters, loss, 1)
        return costs[0], gradient[:, :-1]

    return compute_loss_gradient
