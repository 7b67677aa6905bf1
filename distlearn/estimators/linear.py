"""The base class of the linear estimators, which turns their parameters into a `LinearConfig`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from distlearn.data.dataset import BlockedDataset
from distlearn.engine.checkpoint import Checkpoint
from distlearn.engine.targets import Targets
from distlearn.engine.training_data import TrainingData, open_training_data
from distlearn.estimators.base import Attributes, Postprocessor, SupervisedEstimator
from distlearn.feature_learning import AdaptiveFourier
from distlearn.feature_learning.groups import attach_inferred_groups
from distlearn.features.adapters import check_transformer, get_supervision, select_schema_source
from distlearn.features.base import Supervision
from distlearn.features.operator import FeatureOperator
from distlearn.inspection.contributions import get_explainer
from distlearn.inspection.evaluation import RawPredictor
from distlearn.inspection.importances import compute_importances
from distlearn.inspection.marginals import MAX_COLUMNS, compute_column_quantiles
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linear.config import FeatureConfig, LinearConfig
from distlearn.linear.fit import fit_linear_model
from distlearn.linear.model import FittedLinearModel, LinearSolver
from distlearn.losses import Loss
from distlearn.schema.inference import SchemaSource
from distlearn.schema.target_statistics import complete_schema
from distlearn.solvers.base import FitReport
from distlearn.utils.parameters import (
    check_choice,
    check_count,
    check_dtype,
    check_flag,
    check_number,
)
from distlearn.utils.progress import show_progress
from distlearn.utils.types import ArrayLike, FloatArray, Matrix


@dataclass(frozen=True)
class LinearPredictor:
    operator: FeatureOperator
    parameters: FloatArray
    postprocess: Postprocessor

    def __call__(self, X: Matrix) -> Any:
        return self.postprocess(self.operator.predict_raw(X, self.parameters))


class LinearEstimator(SupervisedEstimator):
    LOSSES: ClassVar[dict[str, type[Loss]]]
    _convergence_advice = "Raise alpha, or try more passes, as with solver=LBFGS(max_passes=2000)."

    _model: FittedLinearModel
    _column_quantiles: FloatArray | None = None

    def predict_contributions(self, X: ArrayLike) -> ArrayLike:
        """Attribute each raw prediction to the columns of X, by sampled Shapley values.

        The raw prediction is `decision_function` for a classifier, and `predict` for a regressor,
        or its logarithm if the loss has a log link. It excludes any offset. Each row takes up to
        33 predictions.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        contributions : array of shape (n_samples, n_features + 1)
            One for each column, and then the base value. They sum to the raw prediction. Several
            outputs give the shape (n_samples, n_outputs, n_features + 1). Lazy if X is.
        """
        self._check_fitted()
        if self._column_quantiles is None:
            raise ValueError(
                "predict_contributions needs the distribution of each column. It is not kept for "
                f"over {MAX_COLUMNS} columns, for text or times that your own transformer encodes, "
                "or in models of release 0.1."
            )
        parameters, column_count = self._get_parameters(), self.n_features_in_
        columns = self.schema_, self._column_quantiles, self.feature_importances_
        explainer = get_explainer(self._model, parameters, *columns)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(column_count)])
        row_shape = (len(parameters),) * (len(parameters) > 1) + (column_count + 1,)
        return self._map_rows(explainer, X, row_shape, np.float64, [*names, "base_value"])

    def _validate_parameters(self) -> None:
        check_transformer(resolve_transformer(self.transformer))
        check_choice("loss", self.loss, self.LOSSES)
        check_number("alpha", self.alpha, alternatives=["auto"])
        check_number("l1_ratio", self.l1_ratio, high=1)
        for name in ("fit_intercept", "warm_start", "early_stopping"):
            check_flag(name, getattr(self, name))
        check_number("validation_fraction", self.validation_fraction, high=1, strict=True)
        check_count("n_iter_no_change", self.n_iter_no_change)
        check_dtype(self.dtype)

    def _build_config(self) -> LinearConfig:
        return LinearConfig(
            FeatureConfig(
                resolve_transformer(self.transformer), np.dtype(self.dtype).name, self.fit_intercept
            ),
            self.LOSSES[self.loss].from_parameters(
                vars(self), has_labels=hasattr(self, "class_weight")
            ),
            self._build_solver(),
            None if isinstance(self.alpha, str) else float(self.alpha),
            self.l1_ratio,
            self.validation_fraction if self.early_stopping else None,
            getattr(self, "class_weight", None),
        )

    @abstractmethod
    def _build_solver(self) -> LinearSolver: ...

    def _select_schema_source(self, inputs: Attributes) -> SchemaSource:
        transformer = resolve_transformer(self.transformer)
        return select_schema_source(transformer, self.categorical_features, inputs)

    def _is_warm_start(self) -> bool:
        return bool(np.any(self.warm_start)) and self.__sklearn_is_fitted__()

    def _train_model(
        self,
        dataset: BlockedDataset,
        inputs: Attributes,
        is_resumed: bool,
        is_partial: bool = False,
        classes: ArrayLike = None,
    ) -> tuple[Attributes, FitReport]:
        config = self._build_config().adapt_to_targets(dataset)
        checkpoint = Checkpoint(self, None if is_partial else self.checkpoint)
        previous = self._get_previous_model() if is_resumed else None
        config.check_memory(dataset, output_count=math.prod(dataset.y.shape[1:]))
        with open_training_data(
            dataset,
            self._build_targets(dataset, config, previous, classes),
            config.select_sample_size(dataset),
            checkpoint,
            None if is_partial else config.validation_fraction,
            schema=inputs["schema_"],
            column_names=inputs.get("feature_names_in_"),
            is_partial=is_partial,
        ) as data:
            data = complete_schema(data)
            if isinstance(config.features.transformer, AdaptiveFourier):
                data = attach_inferred_groups(data)
            with show_progress(type(self).__name__, self.verbose) as callback:
                model = fit_linear_model(data, config, previous, callback)
            # Later batches of `partial_fit` are averaged in, and did not shape the features.
            is_later_batch = previous and is_partial
            fraction = (
                previous.summary.weight_sum / model.summary.weight_sum
                if is_later_batch and previous
                else 0
            )
            supervision = None if is_later_batch else get_supervision(model.transformer)
            attributes = self._build_attributes(model, data, supervision, fraction)
        return attributes, model.report._replace(interrupted=model.report.interrupted or is_partial)

    @abstractmethod
    def _build_targets(
        self,
        dataset: BlockedDataset,
        config: LinearConfig,
        previous: FittedLinearModel | None,
        classes: ArrayLike,
    ) -> Targets: ...

    def _build_attributes(
        self,
        model: FittedLinearModel,
        data: TrainingData,
        supervision: Supervision | None,
        previous_fraction: float,
    ) -> Attributes:
        """`previous_fraction` is the part of the weight that belongs to previous batches."""
        importances = compute_importances(model, data, supervision is not None)
        if previous_fraction:
            importances += previous_fraction * (self.feature_importances_ - importances)
        coef, intercept = self._reshape_parameters(model.parameters)
        previous = self._column_quantiles, previous_fraction
        return {
            "_model": model,
            "_column_quantiles": compute_column_quantiles(data.sample.rows, data.schema, *previous),
            "schema_": data.schema,
            "transformer_": model.transformer,
            "coef_": coef,
            "intercept_": intercept,
            "alpha_": model.alpha,
            "feature_importances_": importances,
            "n_iter_": len(model.report.history),
            "validation_losses_": model.report.validation_losses,
        }

    def _reshape_parameters(self, parameters: FloatArray) -> tuple[FloatArray, Any]:
        """Return the coefficients and the intercept in the shapes of the public attributes."""
        coef, intercept = split_intercept(parameters)
        return coef.copy(), intercept.copy()

    def _get_parameters(self) -> FloatArray:
        """Read the public attributes, which users may assign to."""
        return append_intercept(np.atleast_2d(self.coef_), self.intercept_)

    def _get_previous_model(self) -> FittedLinearModel:
        return replace(self._model, parameters=self._get_parameters())

    def _build_predictor(self, postprocess: Postprocessor) -> tuple[Callable[[Matrix], Any], int]:
        parameters = self._get_parameters()
        return LinearPredictor(self._model.operator, parameters, postprocess), len(parameters)

    def _build_raw_predictor(self) -> RawPredictor:
        return RawPredictor(*self._build_predictor(np.asarray), self._model.loss)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def resolve_transformer(transformer: Any) -> Any:
    return AdaptiveFourier() if transformer is None else transformer


def build_linear_config(estimator: LinearEstimator) -> LinearConfig:
    """Validate the parameters of `estimator`, and return them as its `fit` would use them."""
    estimator._validate_parameters()
    return estimator._build_config()
