"""Fourier features of a Gaussian process, which generalize from fewer rows than a network needs."""

from typing import NamedTuple

import numpy as np

from distlearn.data.block import Block
from distlearn.feature_learning.inputs import MAX_COLUMNS, fit_ridge_directions, select_inputs
from distlearn.feature_learning.prior import fit_prior
from distlearn.feature_learning.task import LearningTask
from distlearn.feature_learning.warp import Warp
from distlearn.feature_learning.waves import Waves
from distlearn.linalg.cholesky import factor_cholesky, solve_cholesky
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.losses import SquaredLoss
from distlearn.schema.schema import Schema
from distlearn.utils.types import FloatArray

RIDGES = (0.1, 1.0, 10.0)  # in multiples of the noise variance


class SampledFeatures(NamedTuple):
    warp: Warp
    waves: Waves
    noise: float  # the variance, for standardized targets
    rows: Block  # with the standardized inputs that the prior was fitted on


def is_wide(schema: Schema) -> bool:
    return schema.input_count > MAX_COLUMNS


def sample_prior_features(
    task: LearningTask, feature_count: int, rng: np.random.RandomState
) -> SampledFeatures:
    rows = task.subsample_rows()
    rows = selection_rows = all_rows = rows._replace(X=task.schema.expand_inputs(rows.X))
    targets = selection_targets = all_targets = task.sketch_targets(rows, rng)
    if is_wide(task.schema) and rows.row_count > 1:
        # Inputs that are selected by the targets fit their own rows far better than others.
        selection_rows, rows = (rows.take_rows(slice(start, None, 2)) for start in (0, 1))
        selection_targets, targets = targets[::2], targets[1::2]
    columns, tables = select_inputs(selection_rows, selection_targets)
    inputs = columns(rows.X)
    groups = np.arange(rows.row_count) if rows.groups is None else rows.groups
    prior = fit_prior(inputs, tables, targets, rows.sample_weight, groups, rng)
    waves = prior.sample_features(feature_count, inputs, rng)
    # Model files store values that float32 holds in half the space.
    waves = waves._replace(frequencies=waves.frequencies.astype(np.float32).astype(float))
    if columns.directions.size:
        columns = columns._replace(directions=fit_ridge_directions(all_rows, all_targets))
    return SampledFeatures(Warp(columns, [tables]), waves, prior.noise, rows._replace(X=inputs))


def fit_ridge_model(task: LearningTask, features: SampledFeatures) -> tuple[FloatArray, FloatArray]:
    """Return the coefficients of least validation error, and their validation predictions."""
    (columns, tables), waves, noise, rows = features
    validation = task.validation._replace(X=columns(task.schema.expand_inputs(task.validation.X)))
    rows, validation = (each._replace(y=task.encode_targets(each)) for each in (rows, validation))
    operator = waves.build_operator(tables)
    _, mean, scatter = operator.compute_hessian_moments(rows, RIDGES[0] * noise)
    zeros = np.zeros((task.output_count, operator.feature_count + 1))
    gradient, _ = split_intercept(operator.compute_loss_gradient(rows, zeros, SquaredLoss(), 1)[1])

    def solve_ridge(ridge: float) -> tuple[FloatArray, FloatArray]:
        coef = -solve_cholesky(factor_cholesky(scatter, ridge * noise), gradient)
        return coef, operator.predict_raw(validation.X, append_intercept(coef, -coef @ mean))

    def compute_error(model: tuple[FloatArray, FloatArray]) -> float:
        return np.sum(validation.sample_weight @ (model[1] - validation.y) ** 2)

    return min(map(solve_ridge, RIDGES), key=compute_error)
