"""One model of a regressor's errors, which gives both standard deviations and intervals.

A residual is divided by a scale that follows the row's noise and its coefficients' uncertainty.
The quantiles of these scores, in bins of the predicted value, give normalized Mondrian conformal
intervals, and their mean square gives the standard deviation. Beyond the training range, where no
residual was seen, a further variance is added.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from distlearn.engine.targets import squeeze_single_output
from distlearn.features.operator import FeatureOperator
from distlearn.inspection.marginals import convert_to_dense_numbers
from distlearn.inspection.noise_scale import NoiseScale
from distlearn.losses import Loss
from distlearn.utils.partitions import generate_slices
from distlearn.utils.types import FloatArray, IntArray

# The levels at which the scores' quantiles are stored, as logits.
LOGITS = np.linspace(-12, 12, 97)
MAX_RANGE_COLUMNS = 16
# In standard deviations of a column's effect: the error one whole range beyond it, which is twice
# that of ignoring a linear trend in a uniform column, and its bounds. Cycles in time continue.
EXTRAPOLATION_SLOPE = 7.0
MAX_EXTRAPOLATION = {"number": 20.0, "datetime": 1.0}
TILE_VALUES = 2**18


def compute_loss_scales(loss: Loss, raw: FloatArray) -> Any:
    """Return the factor by which `loss` assumes that the noise grows with the prediction."""
    return loss.apply_inverse_link(raw) ** (loss.power / 2) if loss.has_log_link else 1.0


class TrainingRange(NamedTuple):
    """The bounds of the most important columns, and the variance that exceeding them adds."""

    column_indices: IntArray
    bounds: FloatArray  # as (lower or upper, column)
    max_distances: FloatArray
    importances: FloatArray

    @classmethod
    def from_quantiles(
        cls, quantiles: FloatArray, importances: FloatArray, kinds: list[str]
    ) -> Self:
        bounds = np.array([np.fmin.reduce(quantiles, axis=1), np.fmax.reduce(quantiles, axis=1)])
        limits = np.array([MAX_EXTRAPOLATION.get(kind, 0.0) for kind in kinds])
        (indices,) = np.nonzero((bounds[1] > bounds[0]) * limits * importances)
        indices = indices[np.argsort(-importances[indices], kind="stable")[:MAX_RANGE_COLUMNS]]
        return cls(indices, bounds[:, indices], limits[indices], importances[indices])

    def compute_variance_ratios(self, columns: Any) -> FloatArray:
        """Return each row's added variance, as a ratio to the variance of the predictions."""
        ratios = np.zeros(columns.shape[1])
        for index, (low, high), limit, importance in zip(
            self.column_indices, self.bounds.T, self.max_distances, self.importances, strict=True
        ):
            column = np.ascontiguousarray(columns[index])
            (rows,) = np.nonzero((column < low) | (column > high))
            excess = np.maximum(low - column[rows], column[rows] - high) / (high - low)
            ratios[rows] += importance * np.minimum(EXTRAPOLATION_SLOPE * excess, limit) ** 2
        return ratios


class OutputNoise(NamedTuple):
    """The scores of one output. Between the bins' centers, their statistics are interpolated."""

    scale: NoiseScale  # of the raw prediction, the noise projection and then the columns of X
    centers: FloatArray  # as raw predictions
    variances: FloatArray  # of each bin
    quantiles: FloatArray | None  # as (bin, level); models of release 0.1 have none
    prediction_variance: float

    def interpolate_bins(self, raw: FloatArray, values: FloatArray) -> Any:
        return np.interp(raw, self.centers, values) if len(values) > 1 else values[0]


class NoiseModel(NamedTuple):
    """`projections` and `sketch` are parameters of further outputs of the regressor's operator."""

    projections: FloatArray  # one for each real output, which follows its noise
    sketch: FloatArray  # their squares sum to about the prediction's variance over the noise's
    outputs: list[OutputNoise]
    training_range: TrainingRange | None  # None for a model that extrapolates linearly
    row_count: int  # of all training rows

    @property
    def needs_columns(self) -> bool:
        has_splits = any((output.scale.input_indices > 1).any() for output in self.outputs)
        return has_splits or self.training_range is not None


@dataclass(frozen=True, eq=False)
class UncertaintyPredictor:
    operator: FeatureOperator
    parameters: FloatArray
    loss: Loss
    noise: NoiseModel

    def compute_deviations(self, X: Any) -> FloatArray:
        raw, scales, added_variances = self._compute_components(X)
        pairs = zip(self.noise.outputs, raw.T, strict=True)
        variances = [output.interpolate_bins(column, output.variances) for output, column in pairs]
        variances = np.stack(variances, axis=-1) * scales**2 + added_variances
        return squeeze_single_output(np.sqrt(variances))

    def compute_intervals(self, coverage: float, X: Any) -> FloatArray:
        """Return the bounds as (row, target, 2), without the middle axis for one target."""
        raw, scales, added_variances = self._compute_components(X)
        means, logit = self.loss.apply_inverse_link(raw), special.logit((1 + coverage) / 2)
        added_squares = special.ndtri((1 + coverage) / 2) ** 2 * added_variances
        # The outputs that `score` compares with y: of several quantiles, only the central one.
        indices = np.arange(raw.shape[1])
        if self.loss.count_outputs(1) > 1:
            indices = self.loss.predict_targets(indices[None])[0]
        intervals = np.empty((len(raw), len(indices), 2))
        for bounds, index in zip(intervals.transpose(1, 2, 0), indices, strict=True):
            output = self.noise.outputs[index]
            low, high = np.transpose(
                [np.interp([-logit, logit], LOGITS, q) for q in output.quantiles]
            )
            centers = output.interpolate_bins(raw[:, index], (low + high) / 2) * scales[:, index]
            radii = output.interpolate_bins(raw[:, index], (high - low) / 2) * scales[:, index]
            centers += means[:, index]
            radii = np.sqrt(radii**2 + added_squares[:, index])
            bounds[0], bounds[1] = centers - radii, centers + radii
        return squeeze_single_output(intervals.clip(0) if self.loss.has_log_link else intervals)

    def _compute_components(self, X: Any) -> FloatArray:
        """Return raw predictions, the scales of their scores, and variances of extrapolation."""
        noise, count = self.noise, len(self.parameters)
        parameters = np.vstack([self.parameters, noise.projections, noise.sketch])
        components = np.zeros((3, count, X.shape[0]))
        tile_row_count = max(TILE_VALUES // max(len(parameters), X.size // max(X.shape[0], 1)), 256)
        for rows in generate_slices(X.shape[0], tile_row_count):
            raw, scales, added_variances = components[..., rows]
            values = self.operator.predict_raw(X[rows], parameters)
            raw[:], sketch = values[:, :count].T, values[:, 2 * count :]
            scales[:] = np.sqrt(1 + np.einsum("ij,ij->i", sketch, sketch))
            scales *= compute_loss_scales(self.loss, raw)
            columns = convert_to_dense_numbers(X[rows]).T if noise.needs_columns else ()
            for index, output in enumerate(noise.outputs):
                inputs = [raw[index], values[:, count + index], *columns]
                scales[index] *= output.scale.compute_scales(inputs)
            if noise.training_range:
                variances = [output.prediction_variance for output in noise.outputs]
                ratios = noise.training_range.compute_variance_ratios(columns)
                added_variances[:] = np.outer(variances, ratios)
        return components.transpose(0, 2, 1)
