"""Fit a regressor's `NoiseModel` to its calibration sample, when it is first needed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, special

from distlearn.inspection.marginals import convert_training_rows
from distlearn.inspection.noise_scale import MIN_DEVIATION, NoiseScale
from distlearn.inspection.residuals import CalibrationSample, LeaveOneOutPredictions
from distlearn.inspection.uncertainty import (
    LOGITS,
    NoiseModel,
    OutputNoise,
    TrainingRange,
    compute_loss_scales,
)
from distlearn.linear.model import FittedLinearModel
from distlearn.schema.schema import Schema
from distlearn.utils.threads import limit_blas_threads
from distlearn.utils.types import FloatArray

# The random projections that estimate a row's leverage. Each costs as much as one more output.
SKETCH_SIZE = 11
FOLD_COUNT = 4
MAX_BINS, MIN_BIN_ROWS = 10, 800
# As a ratio to the mean. A few heavy rows would otherwise decide the quantiles alone.
MAX_WEIGHT = 5.0
# Below this leverage, a row's fitted value predicts its noise. Among equal rows, the leave-one-out
# value would reveal the residual.
MAX_NEGLIGIBLE_LEVERAGE = 0.05
# A noise model whose rows are gone is kept until `partial_fit` has as many new ones, or this many.
MIN_RECALIBRATION_ROWS = 1000


@dataclass(frozen=True, eq=False)
class LazyNoiseModel:
    """It is fitted on first use, since that can take longer than fitting the regressor.

    A copy or a saved model gets the `value` instead of the calibration rows.
    """

    fit_noise: Callable[[], NoiseModel | None]
    sample: CalibrationSample | None = None
    previous: NoiseModel | None = None  # applies while the sample is too small

    @functools.cached_property
    def value(self) -> NoiseModel | None:
        with limit_blas_threads():
            return self.previous or self.fit_noise()


type Noise = NoiseModel | LazyNoiseModel | None


def resolve_noise(noise: Noise) -> NoiseModel | None:
    return noise.value if isinstance(noise, LazyNoiseModel) else noise


def defer_noise_model(
    model: FittedLinearModel, sample: CalibrationSample, previous: Noise, *columns: Any
) -> LazyNoiseModel:
    """`previous` is that of earlier batches, and `columns` are passed to `fit_noise_model`."""
    match previous:
        case LazyNoiseModel(_, CalibrationSample(is_mergeable=True) as other) if (
            sample.is_mergeable
        ):
            sample, kept = sample.merge_previous(other, model), previous.previous
        case _ if kept := resolve_noise(previous):
            sample = sample._replace(row_count=sample.row_count + kept.row_count)
    if kept and sample.rows.row_count >= min(kept.row_count, MIN_RECALIBRATION_ROWS):
        kept = None
    return LazyNoiseModel(functools.partial(fit_noise_model, model, sample, *columns), sample, kept)


def fit_noise_model(
    model: FittedLinearModel,
    sample: CalibrationSample,
    schema: Schema,
    column_quantiles: FloatArray | None,
    importances: FloatArray,
) -> NoiseModel | None:
    """Return None if the errors on new rows cannot be estimated."""
    sample = sample.merge_copies(model)
    if (predictions := LeaveOneOutPredictions.from_sample(model, sample)) is None:
        return None
    rows, loss = sample.rows, model.loss
    is_negligible = predictions.leverages < MAX_NEGLIGIBLE_LEVERAGE
    raw = np.where(is_negligible, predictions.fitted_raw, predictions.raw)
    scores = rows.y - loss.apply_inverse_link(predictions.raw)
    scores *= np.sqrt(sample.optimism / (1 + predictions.variance_ratios))
    scores /= compute_loss_scales(loss, raw)
    weight = np.minimum(rows.sample_weight / rows.sample_weight.mean(), MAX_WEIGHT)
    weight *= weight.sum() / (weight @ weight)  # sums to Kish's effective row count
    projections, projected = _fit_projections(model, predictions, np.abs(scores), weight)
    sketch = _sketch_leverage(model, predictions, sample.row_count)

    columns: FloatArray = np.empty((0, rows.row_count))
    training_range = None
    if column_quantiles is not None:
        columns = convert_training_rows(rows.X, schema).T
        if not isinstance(model.transformer, str):  # else the leverage grows without bound
            training_range = TrainingRange.from_quantiles(
                column_quantiles, importances, schema.kinds
            )
    means, outputs = loss.apply_inverse_link(predictions.fitted_raw), []
    for index, leverages in enumerate(predictions.leverages.T):
        inputs = np.vstack([raw[:, index], projected[:, index], columns])
        variance = float(np.cov(means[:, index], aweights=weight, ddof=0))
        outputs.append(_calibrate_output(inputs, scores[:, index], weight, leverages, variance))
    return NoiseModel(projections, sketch, outputs, training_range, sample.row_count)


def _fit_projections(
    model: FittedLinearModel,
    predictions: LeaveOneOutPredictions,
    deviations: FloatArray,
    weight: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Regress the logarithms of `deviations` on the features, for noise that no column explains.

    Returns the parameters, and each row's value as fitted to the other folds.
    """
    whitener, features = predictions.whitener, predictions.whitened_features
    projected = np.zeros(deviations.shape)
    if whitener is None or features is None:
        return np.zeros(model.parameters.shape), projected
    targets = np.log(deviations + MIN_DEVIATION * deviations.mean(axis=0) + 1e-300)
    targets = (targets - np.average(targets, 0, weight)) * (weight / weight.sum())[:, None]
    steps = features.T @ targets
    for fold in (slice(start, None, FOLD_COUNT) for start in range(FOLD_COUNT)):
        projected[fold] = features[fold] @ (steps - features[fold].T @ targets[fold])
    return whitener.unwhiten_steps(steps.T), projected / (1 - 1 / FOLD_COUNT)


def _sketch_leverage(
    model: FittedLinearModel, predictions: LeaveOneOutPredictions, row_count: int
) -> FloatArray:
    """Return parameters whose squared predictions sum to about a row's variance ratio."""
    count = model.parameters.shape[1]
    if predictions.whitener is None:
        return np.empty((0, count))
    size = min(count - 1, SKETCH_SIZE)
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(count - 1, size))).Q.T
    directions = linalg.block_diag(directions * ((count - 1) / size) ** 0.5, 1)  # and the intercept
    return predictions.whitener.unwhiten_steps(directions) / row_count**0.5


def _calibrate_output(
    inputs: FloatArray,
    scores: FloatArray,
    weight: FloatArray,
    leverages: FloatArray,
    prediction_variance: float,
) -> OutputNoise:
    """The first of the `inputs` is the raw prediction."""
    scale = NoiseScale.from_deviations(inputs, np.abs(scores), weight)
    scores = scores / scale.compute_scales(list(inputs))
    bin_count = int(np.clip(weight.sum() // MIN_BIN_ROWS, 1, MAX_BINS))
    levels = (np.arange(bin_count) + 0.5) / bin_count
    centers = np.unique(np.quantile(inputs[0], levels, weights=weight, method="inverted_cdf"))
    distances = np.abs(inputs[0] - centers[:, None])
    masks = distances == distances.min(axis=0)
    # By residual degrees of freedom, which gives the usual estimate for ordinary least squares.
    degrees = weight * (1 - leverages)
    variances = np.array([np.average(scores[m] ** 2, weights=degrees[m]) for m in masks])
    quantiles = np.array([_compute_conformal_quantiles(scores[m], weight[m]) for m in masks])
    return OutputNoise(scale, centers, variances, quantiles, prediction_variance)


def _compute_conformal_quantiles(scores: FloatArray, weight: FloatArray) -> FloatArray:
    """Return the scores at `LOGITS`. A new score is below the k-th of n with chance k / (n + 1).

    Beyond the extreme scores, the tails are taken to be exponential.
    """
    order = scores.argsort()
    scores, weight, new_weight = scores[order], weight[order], weight @ weight / weight.sum()
    levels = (weight.cumsum() + (new_weight - weight) / 2) / (weight.sum() + new_weight)
    logits = special.logit(levels).clip(LOGITS[0], LOGITS[-1])
    median = np.interp(0, logits, scores)
    tails = median + (scores[[0, -1]] - median) * LOGITS[-1] / np.abs(logits[[0, -1]]).clip(0.5)
    return np.interp(
        LOGITS, np.r_[LOGITS[0], logits, LOGITS[-1]], np.r_[tails[0], scores, tails[1]]
    )
