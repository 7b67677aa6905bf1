"""What all supervised estimators share: the outline of `fit`, and prediction by blocks."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_regressor
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from distlearn.data.dataset import BlockedDataset
from distlearn.data.dimensions import align_rows
from distlearn.data.inputs import validate_matrix
from distlearn.engine.rowwise import map_rows
from distlearn.engine.training_data import name_validation_errors
from distlearn.inspection.evaluation import RawPredictor, compute_metrics
from distlearn.schema.inference import SchemaSource, fit_with_schema, resolve_categorical_features
from distlearn.schema.schema import Schema
from distlearn.solvers.base import FitReport
from distlearn.utils.pickling import VersionedEstimator
from distlearn.utils.reporting import logger
from distlearn.utils.types import ArrayLike, FloatArray, Matrix

type Attributes = dict[str, Any]
type Postprocessor = Callable[[FloatArray], Any]

INPUT_ATTRIBUTES = ("n_features_in_", "feature_names_in_")
PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class SupervisedEstimator(VersionedEstimator, ABC):
    _convergence_advice: ClassVar[str]

    schema_: Schema

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        groups: ArrayLike = None,
        X_val: ArrayLike = None,
        y_val: ArrayLike = None,
        sample_weight_val: ArrayLike = None,
    ) -> Self:
        """Fit on the active Dask client if X is lazy and there is one, else on local threads.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows, in memory or lazy.
        y : array-like of shape (n_samples,) or (n_samples, n_labels)
            The class labels, or a multilabel indicator matrix.
        sample_weight : array-like of shape (n_samples,), default=None
            Non-negative weights of the rows. None weights all rows equally.
        groups : array-like of shape (n_samples,), default=None
            A label for each row, such as a customer or a site. Every internal split keeps each
            group whole, so that the model is tuned for groups that it has not seen.
        X_val : array-like of shape (n_validation_samples, n_features), default=None
            Validation rows, in memory or lazy. They replace the rows that would be held out to
            select alpha and to stop training. The LVQ estimators validate nothing, and refuse them.
        y_val : array-like of shape (n_validation_samples,) or 2-D, default=None
            The labels or targets of `X_val`.
        sample_weight_val : array-like of shape (n_validation_samples,), default=None
            Non-negative weights of the rows of `X_val`.

        Returns
        -------
        self : object
            The fitted estimator. A fit that fails leaves it unchanged.
        """
        validation = X_val, y_val, sample_weight_val
        return self._fit_rows(X, y, sample_weight, groups, validation)

    def _fit_rows(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike,
        groups: ArrayLike,
        validation: tuple[ArrayLike, ...],
        offset: ArrayLike = None,
    ) -> Self:
        self._validate_parameters()
        is_resumed = self._is_warm_start()
        dataset, inputs = validate_dataset(
            self, X, y, sample_weight, not is_resumed, groups, offset
        )
        if any(array is not None for array in validation):
            dataset.validation = self._build_validation_dataset(dataset, inputs, *validation)
        return self._fit_dataset(dataset, inputs, is_resumed)

    def _fit_dataset(
        self, dataset: BlockedDataset, inputs: Attributes, is_resumed: bool, **options: Any
    ) -> Self:
        def train_model(dataset: BlockedDataset, schema: Schema) -> tuple[Attributes, FitReport]:
            return self._train_model(dataset, inputs | {"schema_": schema}, is_resumed, **options)

        source = self.schema_ if is_resumed else self._select_schema_source(inputs)
        logger.info("Fitting %s on %d rows.", type(self).__name__, dataset.row_count)
        attributes, report = fit_with_schema(train_model, dataset, source)
        logger.info("Finished after %g passes; converged=%s.", report.pass_count, report.converged)
        progress = {
            "history_": report.history,
            "n_passes_": report.pass_count,
            "converged_": report.converged,
        }
        publish_attributes(self, inputs | progress | attributes)
        if not (report.converged or report.interrupted):
            warn_caller(
                f"The solver stopped after {report.pass_count:g} passes, short of the minimum. "
                f"{self._convergence_advice}",
                ConvergenceWarning,
            )
        return self

    def _build_validation_dataset(
        self,
        training: BlockedDataset,
        inputs: Attributes,
        X: ArrayLike,
        y: ArrayLike,
        weight: ArrayLike,
        offset: ArrayLike = None,
    ) -> BlockedDataset:
        if X is None or y is None:
            raise ValueError("Validation rows need both X_val and y_val.")
        if (offset is None) != (training.offset is None):
            raise ValueError("With X_val, give both offset and offset_val, or neither.")
        fitted = copy.copy(self)
        publish_attributes(fitted, inputs)
        with name_validation_errors():
            dataset, _ = validate_dataset(fitted, X, y, weight, reset=False, offset=offset)
        if math.prod(dataset.y.shape[1:]) != math.prod(training.y.shape[1:]):
            raise ValueError(f"y has shape {training.y.shape}, but y_val has {dataset.y.shape}.")
        return dataset

    def _predict_rows(self, X: ArrayLike, postprocess: Postprocessor) -> ArrayLike:
        """Return `postprocess` of the raw predictions, lazily if X is lazy."""
        self._check_fitted()
        predict, output_count = self._build_predictor(postprocess)
        example = postprocess(np.zeros((1, output_count)))
        classes = getattr(self, "classes_", None)
        return self._map_rows(predict, X, example.shape[1:], example.dtype, classes)

    def _map_rows(
        self, function: Any, X: ArrayLike, row_shape: Any, dtype: Any, column_names: Any = None
    ) -> ArrayLike:
        """Return `function` of the encoded rows of X."""
        X = validate_matrix(self, X, reset=False)
        return map_rows(function, X, row_shape, dtype, self.schema_.encode_rows, column_names)

    def _compute_metrics(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike,
        names: list[str],
        offset: ArrayLike = None,
    ) -> dict[str, Any]:
        self._check_fitted()
        dataset, _ = validate_dataset(self, X, y, sample_weight, reset=False, offset=offset)
        dataset, classes = (
            dataset.attach_encoder(self.schema_.encode_rows),
            vars(self).get("classes_"),
        )
        return compute_metrics(dataset, self._build_raw_predictor(), classes, names)

    def _select_schema_source(self, inputs: Attributes) -> SchemaSource:
        return resolve_categorical_features(self.categorical_features, inputs)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check is slow beside a single row
            check_is_fitted(self)

    def _is_warm_start(self) -> bool:
        return False

    @abstractmethod
    def _validate_parameters(self) -> None: ...

    @abstractmethod
    def _train_model(
        self, dataset: BlockedDataset, inputs: Attributes, is_resumed: bool
    ) -> tuple[Attributes, FitReport]:
        """Return the fitted attributes, including the completed `schema_`, and change nothing."""

    @abstractmethod
    def _build_predictor(self, postprocess: Postprocessor) -> tuple[Callable[[Matrix], Any], int]:
        """Return the function that workers apply to rows, and the number of raw outputs."""

    @abstractmethod
    def _build_raw_predictor(self) -> RawPredictor:
        """Return the predictions from which metrics are computed."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def validate_dataset(
    estimator: Any,
    X: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike,
    reset: bool,
    groups: ArrayLike = None,
    offset: ArrayLike = None,
) -> tuple[BlockedDataset, Attributes]:
    """Return the rows, and the attributes that describe X's columns.

    Unless `reset`, the columns must be those that `estimator` was fitted on.
    """
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    columns = SimpleNamespace() if reset else estimator
    y, sample_weight = align_rows(y, X, "y"), align_rows(sample_weight, X, "sample_weight")
    groups, offset = align_rows(groups, X, "groups"), align_rows(offset, X, "offset")
    dataset = BlockedDataset(
        validate_matrix(columns, X, reset), y, sample_weight, groups=groups, offset=offset
    )
    shape = dataset.y.shape
    if len(shape) > 2 or 0 in shape:
        raise ValueError(f"y must have one value, or one row of targets, per row; got {shape}.")
    if len(shape) == 2 and not (tags := get_tags(estimator)).target_tags.multi_output:
        if shape[1] == 1:
            warn_caller(
                "A column-vector y was passed when a 1d array was expected.", DataConversionWarning
            )
        elif not tags.classifier_tags.multi_label:
            raise ValueError(f"y should be a 1d array, but its shape is {shape}.")
    counts = {"n_skipped_cells_": dataset.cube.skipped_count} if dataset.cube else {}
    return dataset, counts | {
        name: getattr(columns, name) for name in INPUT_ATTRIBUTES if hasattr(columns, name)
    }


def build_offset_argument(estimator: Any, offset: ArrayLike) -> dict[str, ArrayLike]:
    """Return the keyword arguments that pass `offset`, which only regressors take."""
    if offset is not None and not is_regressor(estimator):
        raise ValueError("offset applies to regressors, and not to a classifier.")
    return {} if offset is None else {"offset": offset}


def publish_attributes(estimator: Any, attributes: Attributes) -> None:
    """Replace all fitted attributes in one assignment."""
    kept = {name: value for name, value in vars(estimator).items() if not is_fitted_name(name)}
    estimator.__dict__ = kept | attributes


def is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def warn_caller(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=(PACKAGE_DIRECTORY,))
