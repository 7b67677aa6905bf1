"""A linear model on any feature map, one tile at a time. The n × D matrix never exists."""

from typing import Any

import numpy as np

from distlearn.backends.cpu.compiler import compile_kernel, to_readonly
from distlearn.backends.cpu.features import CompiledFeatures
from distlearn.backends.cpu.losses import PackedLoss, differentiate_loss, pack_loss
from distlearn.backends.cpu.tiles import (
    ROWS_PER_PARTIAL_SUM,
    add_tile_gradient,
    fill_tile,
    flush_partial_sums,
    from_panels,
    predict_tile,
    to_kernel_rows,
    to_panels,
)
from distlearn.backends.specs import PANEL_WIDTH
from distlearn.losses import Loss
from distlearn.utils.buffers import allocate_aligned_zeros
from distlearn.utils.types import FloatArray, Matrix


def transform_rows(
    features: CompiledFeatures, X: Matrix, out: FloatArray | None = None
) -> FloatArray:
    if out is None:
        out = np.empty((X.shape[0], features.spec.feature_count), features.dtype)
    _transform_rows(features.prepare_tiling(X), to_kernel_rows(X), out)
    return out


@compile_kernel
def _transform_rows(tiling: Any, X: Any, out: FloatArray) -> None:
    features, tile_row_count, workspace, tile = tiling
    row_count, feature_count = out.shape
    for start in range(0, row_count, tile_row_count):
        count = min(tile_row_count, row_count - start)
        fill_tile(features, X, start, count, workspace, tile)
        for row in range(count):
            for panel in range(len(tile)):
                source, target = tile[panel, row], out[start + row, panel * PANEL_WIDTH :]
                for lane in range(min(PANEL_WIDTH, feature_count - panel * PANEL_WIDTH)):
                    target[lane] = source[lane]


def predict_raw(
    features: CompiledFeatures, X: Matrix, coef: FloatArray, intercept: FloatArray
) -> FloatArray:
    """Return the raw predictions, as (row, output)."""
    out = np.empty((X.shape[0] + 3, len(coef)))  # `predict_tile` writes four rows at a time
    model = to_panels(coef, features.dtype), to_readonly(intercept, float)
    _predict_raw(*features.prepare_tiling(X), to_kernel_rows(X), X.shape[0], *model, out)
    return out[: X.shape[0]]


@compile_kernel
def _predict_raw(
    features: Any,
    tile_row_count: int,
    workspace: Any,
    tile: FloatArray,
    X: Any,
    row_count: int,
    coef: FloatArray,
    intercept: FloatArray,
    out: FloatArray,
) -> None:
    for start in range(0, row_count, tile_row_count):
        count = min(tile_row_count, row_count - start)
        fill_tile(features, X, start, count, workspace, tile)
        predict_tile(tile, count, coef, intercept, out[start:])


def compute_loss_gradient(
    features: CompiledFeatures,
    X: Matrix,
    y: FloatArray,
    sample_weight: FloatArray,
    coef: FloatArray,
    intercept: FloatArray,
    loss: Loss,
    model_count: int,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the summed loss of each model, and the gradients for `coef` and `intercept`.

    The outputs of all models are stacked in the rows of `coef`, so the features are computed once.
    """
    panels = to_panels(coef, features.dtype)
    _, tile_row_count, _, _ = tiling = features.prepare_tiling(X)
    sums = np.zeros(model_count), np.zeros(panels.shape), np.zeros(len(coef))
    buffers = (
        np.zeros((tile_row_count, len(coef))),
        np.zeros((tile_row_count, len(coef))),
        np.zeros((len(coef), tile_row_count), features.dtype),
        allocate_aligned_zeros(panels.shape, features.dtype),
    )
    data = to_kernel_rows(X), to_readonly(y, float), to_readonly(sample_weight, float)
    model = panels, to_readonly(intercept, float)
    _add_loss_gradient(tiling, data, model, pack_loss(loss), buffers, sums)
    costs, gradient, intercept_gradient = sums
    return costs, from_panels(gradient, features.spec.feature_count), intercept_gradient


@compile_kernel
def _add_loss_gradient(
    tiling: Any, data: Any, model: Any, loss: PackedLoss, buffers: Any, sums: Any
) -> None:
    features, tile_row_count, workspace, tile = tiling
    X, y, sample_weight = data
    coef, intercept = model
    raw, hessian, raw_gradient, partial_gradient = buffers
    costs, gradient, intercept_gradient = sums
    for first in range(0, len(y), ROWS_PER_PARTIAL_SUM):
        stop = min(first + ROWS_PER_PARTIAL_SUM, len(y))
        for start in range(first, stop, tile_row_count):
            count = min(tile_row_count, stop - start)
            fill_tile(features, X, start, count, workspace, tile)
            predict_tile(tile, count, coef, intercept, raw)
            differentiate_loss(loss, y, sample_weight, start, count, raw, hessian, costs)
            for row in range(count):
                for output in range(len(raw_gradient)):
                    raw_gradient[output, row] = raw[row, output]
                    intercept_gradient[output] += raw_gradient[output, row]
            add_tile_gradient(tile, count, raw_gradient, partial_gradient)
        flush_partial_sums(partial_gradient, gradient)
