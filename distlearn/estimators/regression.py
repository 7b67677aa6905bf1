"""The targets and predictions of linear regressors."""

import functools
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin

from distlearn.data.dataset import BlockedDataset
from distlearn.engine.offsets import add_offset
from distlearn.engine.targets import Targets, squeeze_single_output
from distlearn.engine.training_data import TrainingData
from distlearn.estimators.base import Attributes
from distlearn.estimators.linear import LinearEstimator
from distlearn.estimators.partial_fit import fit_batch
from distlearn.features.base import Supervision
from distlearn.inspection.calibration import Noise, defer_noise_model, resolve_noise
from distlearn.inspection.residuals import MIN_ROWS_PER_PARAMETER, CalibrationSample
from distlearn.inspection.uncertainty import UncertaintyPredictor
from distlearn.linear.config import LinearConfig
from distlearn.linear.model import FittedLinearModel
from distlearn.losses import REGRESSION_LOSSES, Loss
from distlearn.utils.parameters import check_number
from distlearn.utils.types import ArrayLike, FloatArray


class LinearRegressor(RegressorMixin, LinearEstimator):
    LOSSES: ClassVar = REGRESSION_LOSSES

    _noise: Noise

    def fit(  # type: ignore[override]
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        groups: ArrayLike = None,
        offset: ArrayLike = None,
        X_val: ArrayLike = None,
        y_val: ArrayLike = None,
        sample_weight_val: ArrayLike = None,
        offset_val: ArrayLike = None,
    ) -> Self:
        """Fit on the active Dask client if X is lazy and there is one, else on local threads.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None weights all rows equally.
        groups : array-like of shape (n_samples,), default=None
            A label for each row, such as a customer or a site. Every internal split keeps each
            group whole, so that the model is tuned for groups that it has not seen.
        offset : float or array-like of shape (n_samples,), default=None
            A known term that is added to each row's raw predictions. With the Poisson, Gamma or
            Tweedie loss it is a logarithm, such as that of an exposure. None is 0.
        X_val : array-like of shape (n_validation_samples, n_features), default=None
            Validation rows, in memory or lazy. They replace the rows that would be held out to
            select alpha and to stop training.
        y_val : array-like of shape (n_validation_samples,) or 2-D, default=None
            The targets of `X_val`.
        sample_weight_val : array-like of shape (n_validation_samples,), default=None
            Non-negative weights of the rows of `X_val`.
        offset_val : float or array-like of shape (n_validation_samples,), default=None
            The offset of the rows of `X_val`, which they need if `offset` is given.

        Returns
        -------
        self : object
            The fitted estimator. A fit that fails leaves it unchanged.
        """
        validation = X_val, y_val, sample_weight_val, offset_val
        return self._fit_rows(X, y, sample_weight, groups, validation, offset)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None
    ) -> Self:
        """Add a batch of rows to the previous ones. The batches may be sorted.

        The model keeps a bounded sample of all batches in `reservoir_`, from which it learns the
        schema, the features and alpha again when the data has grown or changed.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The batch, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None gives each row a weight of 1.
        offset : float or array-like of shape (n_samples,), default=None
            A known term that is added to each row's raw predictions. With the Poisson, Gamma or
            Tweedie loss it is a logarithm, such as that of an exposure. None is 0.

        Returns
        -------
        self : object
            The updated estimator.
        """
        return fit_batch(self, X, y, sample_weight, offset)

    def predict(
        self, X: ArrayLike, return_std: bool = False, offset: ArrayLike = None
    ) -> ArrayLike:
        """Predict the targets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        return_std : bool, default=False
            Whether to return `std` too.
        offset : float or array-like of shape (n_samples,), default=None
            A known term that is added to each row's raw predictions. With the Poisson, Gamma or
            Tweedie loss it is a logarithm, such as that of an exposure. None is 0.

        Returns
        -------
        mean : array of shape (n_samples,) or (n_samples, n_targets)
            The predictions in float64, lazy if X is. A list of quantiles gives a column for each.
        std : array of the same shape
            The root mean square of a new observation's difference from `mean`. It follows the
            row's noise, and grows with the distance from the training rows. Only with `return_std`.
        """
        self._check_fitted()
        loss = self._model.loss
        postprocess = functools.partial(_compute_means, loss)
        means = add_offset(self._predict_rows(X, postprocess), X, offset, loss)
        if not return_std:
            return means
        compute = self._build_uncertainty_predictor(offset).compute_deviations
        row_shape = squeeze_single_output(self._model.parameters.T).shape[1:]
        deviations = self._map_rows(compute, X, row_shape, np.float64)
        return means, add_offset(deviations, X, offset if loss.has_log_link else None, loss)

    def predict_interval(
        self, X: ArrayLike, coverage: float = 0.9, offset: ArrayLike = None
    ) -> ArrayLike:
        """Predict conformal intervals, whose width follows each row's noise.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        coverage : float, default=0.9
            The probability that an interval contains its target, strictly between 0 and 1. The
            target is equally likely to lie above and below it.
        offset : float or array-like of shape (n_samples,), default=None
            As in `predict`, but not with the Poisson or Tweedie loss.

        Returns
        -------
        intervals : array of shape (n_samples, 2) or (n_samples, n_targets, 2)
            The lower and upper bounds, lazy if X is.
        """
        self._check_fitted()
        check_number("coverage", coverage, high=1, strict=True)
        predictor = self._build_uncertainty_predictor(offset)
        if predictor.noise.outputs[0].quantiles is None:
            raise ValueError("A model of release 0.1 has no calibrated intervals. Fit it again.")
        target_count = len(predictor.parameters) // predictor.loss.count_outputs(1)
        row_shape = (target_count,) * (target_count > 1) + (2,)
        compute = functools.partial(predictor.compute_intervals, coverage)
        intervals = self._map_rows(compute, X, row_shape, np.float64, ["lower", "upper"])
        return add_offset(intervals, X, offset, predictor.loss)

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, offset: ArrayLike = None
    ) -> float:
        """Compute R² in one streaming pass.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None weights all rows equally.
        offset : float or array-like of shape (n_samples,), default=None
            A known term that is added to each row's raw predictions, as in `fit`. None is 0.

        Returns
        -------
        score : float
            R², averaged over the targets. Of several quantiles, the one nearest to 0.5 is scored.
        """
        return self._compute_metrics(X, y, sample_weight, ["r2"], offset)["r2"]

    def _build_uncertainty_predictor(self, offset: ArrayLike) -> UncertaintyPredictor:
        model, loss = self._model, self._model.loss
        # Training turned such an offset into weights, which `output_weight` compensates for.
        has_offset = offset is not None or loss.output_weight != 1
        if has_offset and loss.has_log_link and loss.power != 2:
            raise ValueError(
                f"With loss={loss.name!r}, return_std and predict_interval support no offset, in "
                "fit or here. Pass the exposure as a column of X instead."
            )
        if (noise := resolve_noise(self._noise)) is None:
            raise ValueError(
                "The model has no estimate of its errors. That needs the features' covariance, "
                f"which is not kept for this many features ({model.operator.feature_count}) or "
                f"with batch_size=1, or else {MIN_ROWS_PER_PARAMETER} training rows per feature. "
                'Models of release 0.1 need the covariance and loss="squared".'
            )
        return UncertaintyPredictor(model.operator, self._get_parameters(), loss, noise)

    def _build_targets(
        self,
        dataset: BlockedDataset,
        config: LinearConfig,
        previous: FittedLinearModel | None,
        classes: None,
    ) -> Targets:
        targets = config.build_targets(dataset)
        if previous and targets.output_count != (expected := len(previous.parameters)):
            raise ValueError(f"y has {targets.output_count} targets, but the model has {expected}.")
        return targets

    def _build_attributes(
        self,
        model: FittedLinearModel,
        data: TrainingData,
        supervision: Supervision | None,
        previous_fraction: float,
    ) -> Attributes:
        attributes = super()._build_attributes(model, data, supervision, previous_fraction)
        sample = CalibrationSample.from_fit(model, data, supervision)
        columns = data.schema, attributes["_column_quantiles"], attributes["feature_importances_"]
        previous = self._noise if previous_fraction else None
        return attributes | {"_noise": defer_noise_model(model, sample, previous, *columns)}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.LOSSES.get(str(self.loss), Loss).has_log_link
        return tags


def _compute_means(loss: Loss, raw: FloatArray) -> FloatArray:
    return squeeze_single_output(loss.apply_inverse_link(raw))
