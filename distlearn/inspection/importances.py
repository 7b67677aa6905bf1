"""The fraction of the variance of a model's predictions that is due to each input column."""

import functools
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from distlearn.data.block import Block, to_dense
from distlearn.data.tables import Table
from distlearn.engine.training_data import TrainingData
from distlearn.features.wrappers import TransformerOperator
from distlearn.linalg.intercept import split_intercept
from distlearn.linalg.statistics import normalize_to_unit_sum, resample_systematically
from distlearn.linear.model import FittedLinearModel
from distlearn.schema.schema import Schema
from distlearn.utils.types import FloatArray, IntArray, Matrix

# The fraction of a fit's arithmetic that importances may take, and bounds on the rows predicted.
BUDGET_FRACTION = 0.02
MIN_PREDICTIONS, MAX_PREDICTIONS = 256, 16384
MAX_VALUES = 2**22
MIN_SWAPS, MAX_SWAPS = 2, 1024  # per column
MIN_DONOR_ROWS = 256
FEATURE_LEARNING_FLOPS_PER_ROW = 2e7  # of the driver sample


def compute_importances(
    model: FittedLinearModel, data: TrainingData, has_learned_features: bool
) -> FloatArray:
    """Return each column's fraction of the effects, within a budget set by the cost of the fit."""
    operator, rows = model.operator, data.sample.rows
    feature_count, output_count = operator.feature_count, len(model.parameters)
    row_visits = data.engine.row_count * model.report.history[-1]["n_passes"]
    fit_flops = feature_count * row_visits * (operator.flops_per_feature + 4 * output_count)
    if not operator.is_sparse:  # the preconditioner
        fit_flops += 2 * feature_count * rows.row_count * min(feature_count, rows.row_count)
    fit_flops += has_learned_features * FEATURE_LEARNING_FLOPS_PER_ROW * rows.row_count
    row_size = max(rows.X.size / rows.row_count, 1)
    row_flops = feature_count * (operator.flops_per_feature + 2 * output_count) + 200 * row_size
    budget = min(max(BUDGET_FRACTION * fit_flops / row_flops, MIN_PREDICTIONS), MAX_PREDICTIONS)
    prediction_count = int(min(budget, max(MAX_VALUES / row_size, 16)))
    effects = _compute_column_effects(model, data.schema, rows, prediction_count)
    if not model.loss.has_labels:  # each target has its own units
        effects = normalize_to_unit_sum(effects)
    return normalize_to_unit_sum(effects.sum(axis=1))


def _compute_column_effects(
    model: FittedLinearModel, schema: Schema, rows: Block, prediction_count: int
) -> FloatArray:
    """Return the variance of each output that is due to each column, as (column, output)."""
    operator, column_count = model.operator, rows.X.shape[1]
    if isinstance(operator, TransformerOperator) and operator.transformer is None:
        variances = _compute_variances(_resample_rows(rows, prediction_count))
        return variances[:, None] * split_intercept(model.parameters)[0].T ** 2
    swap_count = min(min(prediction_count, MAX_VALUES // column_count) // column_count, MAX_SWAPS)
    if swap_count < MIN_SWAPS and not isinstance(rows.X, Table):
        return _compute_linear_effects(model, schema, _resample_rows(rows, prediction_count))
    X = _resample_rows(rows, max(MIN_DONOR_ROWS, 8 * swap_count))
    return _compute_total_effects(model, schema, X, max(swap_count, MIN_SWAPS))


def _resample_rows(rows: Block, size: int) -> Any:
    X = rows.take_rows(resample_systematically(rows.sample_weight, size)).X
    return X if isinstance(X, Table) else X.astype(float, copy=False)


@functools.lru_cache(8)  # seeding a generator is a noticeable part of the smallest fits
def _draw_permutation(size: int) -> IntArray:
    return np.random.default_rng(0).permutation(size)


def _compute_variances(X: Matrix) -> FloatArray:
    return mean_variance_axis(X, 0)[1] if sparse.issparse(X) else (X - X[0]).var(axis=0)


def _compute_distances(schema: Schema, X: Any, donors: IntArray) -> FloatArray:
    """Return how far each cell is from that of its donor row, in a unit for each column."""
    if isinstance(X, Table):
        return np.ones(X.shape)
    distances = np.abs(X[donors] - X)
    categorical = [column.column_index for column in schema.categorical_columns]
    distances[:, categorical] = np.sign(distances[:, categorical])
    if (is_missing := np.isnan(X)).any():
        distances = np.nan_to_num(distances)
        means = distances.mean(axis=0)
        distances += (is_missing != is_missing[donors]) * np.where(means, means, 1)
    return distances


def _compute_total_effects(
    model: FittedLinearModel, schema: Schema, X: Any, swap_count: int
) -> FloatArray:
    """Sobol's total effect: half the mean squared change when a column comes from another row.

    Swaps are importance-sampled by how far they move the column, so that a few suffice for a rare
    category.
    """
    is_sparse, X, row_count = sparse.issparse(X), to_dense(X), X.shape[0]
    donors = _draw_permutation(row_count)
    effects = np.zeros((X.shape[1], len(model.parameters)))
    distances = _compute_distances(schema, X, donors).T
    totals = distances.sum(axis=1)
    if not (varying := totals.nonzero()[0]).size:
        return effects
    probabilities = (distances[varying] / totals[varying, None]).ravel()
    swaps = resample_systematically(probabilities, swap_count * len(varying))
    rows, columns = swaps % row_count, varying.repeat(swap_count)
    (originals,) = np.bincount(rows).nonzero()
    if isinstance(X, Table):
        cells = np.concatenate([rows, originals])[:, None].repeat(X.shape[1], axis=1)
        cells[np.arange(len(rows)), columns] = donors[rows]
        inputs = X.take_cells(cells)
    else:
        inputs = X.take(np.concatenate([rows, originals]), axis=0)
        inputs[np.arange(len(rows)), columns] = X[donors[rows], columns]
    raw = model.operator.predict_raw(
        sparse.csr_array(inputs) if is_sparse else inputs, model.parameters
    )
    changes = raw[: len(rows)] - raw[len(rows) + originals.searchsorted(rows)]
    weighted = changes**2 / probabilities[swaps, None]
    effects[varying] = weighted.reshape(len(varying), swap_count, -1).sum(axis=1)
    return effects / (2 * row_count * swap_count)


def _compute_linear_effects(model: FittedLinearModel, schema: Schema, X: Matrix) -> FloatArray:
    """Return the variance that a line in each column explains, beyond what chance would."""
    raw = model.operator.predict_raw(X, model.parameters)
    raw -= raw.mean(axis=0)
    X = schema.expand_inputs(X)
    variances = _compute_variances(X)
    covariances = (X if sparse.issparse(X) else X - X[0]).T @ raw / len(raw)
    explained = covariances**2 / np.where(variances > 0, variances, np.inf)[:, None]
    explained = np.nan_to_num(explained)  # of columns with NaN, which a transformer imputes
    noise_level = 2 * np.log(X.shape[1]) * raw.var(axis=0) / len(raw)
    effects = np.maximum(explained - np.minimum(noise_level, explained.max(axis=0) / 2), 0)
    return schema.sum_by_column(effects)
