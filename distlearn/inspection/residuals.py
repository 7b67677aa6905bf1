"""Residuals that estimate a model's errors on new rows: held out, or else leave-one-out."""

from typing import NamedTuple, Self

import numpy as np

from distlearn.backends import cpu
from distlearn.data.block import Block, concatenate_blocks, to_dense
from distlearn.data.tables import Table
from distlearn.engine.training_data import TrainingData
from distlearn.features.base import Supervision
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linear.hessian import estimate_second_derivatives
from distlearn.linear.model import FittedLinearModel
from distlearn.linear.whitener import Whitener
from distlearn.losses import Loss
from distlearn.utils.types import FloatArray

MIN_ROWS, MAX_ROWS = 2048, 16384
MAX_INPUT_VALUES = 2**21  # summed over the outputs, each of which searches them for splits
MAX_LEVERAGE_FLOPS = 2**33
# Without the features' covariance, every row is given the mean leverage, which must be small.
MIN_ROWS_PER_PARAMETER = 20
# With many inputs per row, their relevances are shrunk together and count as fewer parameters.
MAX_AKAIKE_CORRECTION = 0.5
# As a fraction of a feature's variance: this ridge dominates rounding.
ROUNDING_LEVEL = 1e-7
# Likewise: this ridge fixes a coefficient at zero.
FIXING_RIDGE = 1e12
# With an exponential, one Newton step approximates a refit only up to this leverage.
MAX_LOG_LINK_LEVERAGE = 0.9
MAX_LEVERAGE = 1 - 1e-12
# More equal rows than this are taken to be separate observations of discrete values.
MAX_COPIES = 16


class CalibrationSample(NamedTuple):
    """A bounded, uniform sample of rows that feature learning did not train on."""

    rows: Block  # with weights on the scale of the summary's `weight_sum`
    row_count: int  # of all training rows
    is_held_out: bool  # whether the linear model did not train on them either
    optimism: float  # the factor on squared residuals for what the features did learn from them

    @classmethod
    def from_fit(
        cls, model: FittedLinearModel, data: TrainingData, supervision: Supervision | None
    ) -> Self:
        """`supervision` says how the features used the targets of these data."""
        sample, is_held_out, optimism = data.sample, False, 1.0
        rows = sample.rows
        row_count = rows.row_count if sample.is_complete else data.engine.row_count
        if supervision and supervision.used_validation_rows:
            rows, is_held_out = data.validation_rows, data.validation_sample is not None
        if supervision:  # Akaike's final prediction error
            optimism += min(2 * supervision.parameter_count / rows.row_count, MAX_AKAIKE_CORRECTION)
        rows = _thin_rows(rows, _select_sample_size(model, rows))
        mean_weight = sample.rows.sample_weight.sum() / row_count
        weight = rows.sample_weight * (mean_weight / rows.sample_weight.mean())
        rows = rows._replace(sample_weight=weight, groups=None)
        return cls(rows, row_count, is_held_out, optimism)

    @property
    def is_mergeable(self) -> bool:
        """Tables that a third-party transformer encodes may differ in type between batches."""
        return not (self.is_held_out or isinstance(self.rows.X, Table))

    def merge_previous(self, previous: Self, model: FittedLinearModel) -> CalibrationSample:
        """Include the rows of previous batches, in proportion to their number."""
        row_count = self.row_count + previous.row_count
        size, fraction = _select_sample_size(model, self.rows), self.row_count / row_count
        rows = _thin_rows(self.rows, max(round(size * fraction), size - previous.rows.row_count, 1))
        rows = concatenate_blocks(_thin_rows(previous.rows, max(size - rows.row_count, 1)), rows)
        optimism = previous.optimism + fraction * (self.optimism - previous.optimism)
        return CalibrationSample(rows, row_count, False, optimism)

    def merge_copies(self, model: FittedLinearModel) -> Self:
        """Replace a row's copies, which predict each other, by one of their total weight."""
        rows, y = self.rows, self.rows.y[:, 0]
        # Equal predictions identify equal inputs.
        raw = model.operator.predict_raw(rows.X, model.parameters)[:, 0]
        _, first, cells, counts = np.unique_all(raw)
        has_copies = (np.bincount(cells, y != y[first][cells]) == 0) & (counts <= MAX_COPIES)
        originals = np.where(has_copies[cells], first[cells], np.arange(rows.row_count))
        weight = np.bincount(originals, rows.sample_weight, rows.row_count)
        merged = rows._replace(sample_weight=weight).take_rows(np.flatnonzero(weight))
        row_count = round(self.row_count * merged.row_count / rows.row_count)
        return self._replace(rows=merged, row_count=row_count)


def _select_sample_size(model: FittedLinearModel, rows: Block) -> int:
    size = min(
        MAX_INPUT_VALUES * rows.row_count // max(rows.X.size * len(model.parameters), 1),
        MAX_LEVERAGE_FLOPS // model.operator.feature_count**2,
    )
    return min(max(size, MIN_ROWS), MAX_ROWS)


def _thin_rows(rows: Block, size: int) -> Block:
    if rows.row_count <= size:
        return rows
    # Not at regular intervals, which could coincide with a cycle in the rows.
    rng = np.random.default_rng(rows.row_count)
    return rows.take_rows(np.sort(rng.choice(rows.row_count, size, replace=False, shuffle=False)))


class LeaveOneOutPredictions(NamedTuple):
    """Each row's raw prediction by a model without that row, as (row, output).

    It is exact for the squared loss, and otherwise one Newton step (Rad and Maleki's ALO).
    """

    raw: FloatArray
    fitted_raw: FloatArray  # by the model with that row
    leverages: FloatArray  # as (row, output): the diagonal of the hat matrix
    variance_ratios: FloatArray  # as (row, output): the prediction's variance over the noise's
    whitener: Whitener | None  # of the Hessian of the mean loss, for a curvature of 1
    whitened_features: FloatArray | None

    @classmethod
    def from_sample(cls, model: FittedLinearModel, sample: CalibrationSample) -> Self | None:
        """Return None if the rows are too few to do without the features' covariance."""
        rows, loss, parameter_count = sample.rows, model.loss, model.parameters.shape[1]
        fractions = rows.sample_weight * (not sample.is_held_out) / model.summary.weight_sum
        fitted_raw = model.operator.predict_raw(rows.X, model.parameters)
        whitener = whitened = None
        if any(hessian.scatter.ndim == 2 for hessian in model.summary.hessians):
            features = append_intercept(to_dense(model.operator.compute_features(rows.X)), 1)
            curvatures, _ = _estimate_curvatures(loss, rows, fitted_raw)
            whitener = _build_whitener(model, float(curvatures.mean()))
            whitened = whitener.whiten_gradients(features)
            norms = np.vecdot(whitened, whitened)[:, None]
            if _is_interpolating(model, sample, fractions @ norms[:, 0]):
                return cls._from_interpolant(model, rows, features, fractions)
        elif sample.is_held_out or sample.row_count >= MIN_ROWS_PER_PARAMETER * parameter_count:
            norms = np.full((rows.row_count, 1), float(parameter_count))
        else:
            return None
        raw, leverages = _remove_rows(loss, rows, fitted_raw, fractions, norms)
        ratios = norms / (1 - leverages) / sample.row_count * (whitener is not None)
        return cls(raw, fitted_raw, leverages, ratios, whitener, whitened)

    @classmethod
    def _from_interpolant(
        cls, model: FittedLinearModel, rows: Block, features: FloatArray, fractions: FloatArray
    ) -> Self:
        """Its residuals are rounding errors, so this takes those that a tiny ridge would leave."""
        whitener = _build_whitener(model, 1.0, ROUNDING_LEVEL)
        whitened = whitener.whiten_gradients(features)
        norms = np.vecdot(whitened, whitened)[:, None]
        solution = whitened.T @ (fractions[:, None] * rows.y)
        raw, leverages = _remove_rows(model.loss, rows, whitened @ solution, fractions, norms)
        norms = norms / (1 - leverages)
        # The solver's coefficients in directions that no row constrains add further errors.
        excess = whitener.whiten_steps(model.parameters) - solution.T
        variances = np.sum(excess**2, axis=1) / max(features.shape[1] - len(features), 1)
        raw += np.random.default_rng(0).normal(0, np.sqrt(norms * variances))
        return cls(raw, whitened @ solution, leverages, norms / len(raw), whitener, whitened)


def _estimate_curvatures(loss: Loss, rows: Block, raw: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each output's mean second derivative, and each row's ratio to it."""
    unweighted = rows._replace(sample_weight=np.ones(rows.row_count))
    # Smoothed widely, since a nonsmooth fit passes through many of its rows.
    curvatures = estimate_second_derivatives(loss, raw, unweighted, len(raw) // 2 + 1)
    means = np.average(curvatures, axis=0, weights=rows.sample_weight) + 1e-100
    # That of a robust loss on one row is too unstable to use.
    return means, np.ones(raw.shape) if loss.is_robust else curvatures / means


def _remove_rows(
    loss: Loss, rows: Block, raw: FloatArray, fractions: FloatArray, norms: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the raw predictions after a Newton step that removes each row, and the leverages.

    `fractions` are the rows' parts of the training weight, and `norms` their squared norms.
    """
    curvatures, ratios = _estimate_curvatures(loss, rows, raw)
    leverages = fractions[:, None] * norms * ratios
    # Above 1, the row was not among those from which the Hessian was estimated.
    leverages = np.where(leverages > 1 + 1e-6, leverages / (1 + leverages), leverages)
    leverages = leverages.clip(0, MAX_LOG_LINK_LEVERAGE if loss.has_log_link else MAX_LEVERAGE)
    _, gradients, _ = cpu.compute_loss_derivatives(loss, raw, rows.y, fractions)
    return raw + gradients * norms / (curvatures * (1 - leverages)), leverages


def _is_interpolating(
    model: FittedLinearModel, sample: CalibrationSample, degrees_of_freedom: float
) -> bool:
    is_ridge = model.loss.is_quadratic and not model.penalty.l1
    is_penalized = model.penalty.l2 > ROUNDING_LEVEL * model.summary.hessians[0].diagonal.mean()
    return is_ridge and not is_penalized and degrees_of_freedom > sample.row_count - 1


def _build_whitener(
    model: FittedLinearModel, curvature: float, relative_ridge: float = 0.0
) -> Whitener:
    """Of the summary's Hessian, scaled to the mean `curvature`, and divided by it."""
    hessian = model.summary.hessians[0]
    scatter = hessian.scatter.astype(float)
    is_fixed = bool(model.penalty.l1) & ~split_intercept(model.parameters)[0].any(axis=0)
    np.fill_diagonal(scatter, hessian.diagonal * (1 + relative_ridge + FIXING_RIDGE * is_fixed))
    scatter /= hessian.weight_sum
    penalty = model.penalty._replace(l1=0.0).scale_strengths(1 / curvature)
    return Whitener.from_hessian(hessian._replace(weight_sum=1.0, scatter=scatter), penalty)
