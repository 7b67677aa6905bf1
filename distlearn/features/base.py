"""The base class of feature maps: fitting on a driver sample, and a lazy `transform`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.dimensions import align_rows
from distlearn.data.inputs import validate_matrix
from distlearn.data.sampling import draw_seed
from distlearn.data.tables import LazyTable
from distlearn.data.values import prepare_inputs, select_float_dtype
from distlearn.engine.driver_sample import draw_driver_sample
from distlearn.engine.engine import Engine
from distlearn.engine.memory import check_available_memory
from distlearn.engine.rowwise import map_rows
from distlearn.engine.training_data import TrainingData
from distlearn.features.operator import FeatureOperator
from distlearn.features.wrappers import prepend_schema
from distlearn.losses import Loss
from distlearn.schema.inference import fit_with_schema, resolve_categorical_features
from distlearn.schema.schema import Schema
from distlearn.utils.parameters import check_count
from distlearn.utils.pickling import VersionedEstimator
from distlearn.utils.threads import limit_blas_threads
from distlearn.utils.types import ArrayLike, Callback, FloatArray, Matrix, Seed

# For each value that a map stores: itself, and the copies made to scale and to compile it.
BYTES_PER_VALUE = 32


class LinearHead(NamedTuple):
    """The linear model that a feature map is fitted for."""

    loss: Loss
    fit_intercept: bool = True
    dtype: str = "float32"
    callback: Callback = lambda state: None  # receives the progress of a long fit


class Supervision(NamedTuple):
    """How a feature map used the targets, which decides how far it overfits its sample."""

    parameter_count: int  # fitted to the validation rows if it used them, and otherwise to all
    used_validation_rows: bool


class FeatureMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, VersionedEstimator, ABC):
    n_components: Any
    random_state: Seed
    categorical_features: Any
    schema_: Schema
    n_features_out_: int

    sample_size = 8192
    """The number of rows that the map is fitted on."""
    min_sample_size = 1
    """The number of rows that it needs to be valid for later batches of `partial_fit`."""

    def transform(self, X: ArrayLike) -> ArrayLike:
        """Compute the features.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.

        Returns
        -------
        features : array of shape (n_samples, n_features_out_)
            Lazy if X is, and in float32 if that holds all of X's values.
        """
        check_is_fitted(self)
        return self._transform_rows(X, self.build_operator)

    def _transform_rows(self, X: ArrayLike, build: Callable[[str], FeatureOperator]) -> ArrayLike:
        X = validate_matrix(self, X, reset=False)
        dtype = select_float_dtype(X.dtype)
        compute = build(dtype.name).compute_features
        names = self.get_feature_names_out() if isinstance(X, LazyTable) else None
        return map_rows(compute, X, (self.n_features_out_,), dtype, self.schema_.encode_rows, names)

    def _validate_dataset(self, X: ArrayLike, y: ArrayLike) -> BlockedDataset:
        self.validate_parameters()
        dataset = BlockedDataset(validate_matrix(self, X, reset=True), align_rows(y, X, "y"))
        if not isinstance(count := self.n_components, str):  # an automatic count is small
            size = BYTES_PER_VALUE * self.count_stored_values(dataset.X.shape, int(count))
            cause = f"{count:,} features of {dataset.X.shape[1]:,} columns"
            check_available_memory(size, False, cause, "Lower n_components")
        return dataset

    def validate_parameters(self) -> None:
        """Raise a ValueError if a parameter is invalid."""
        check_count("n_components", self.n_components)

    @staticmethod
    def count_stored_values(shape: tuple[int, int], feature_count: int) -> int:
        """Estimate the number of values that the map holds after fitting on X of this `shape`."""
        return feature_count

    def get_supervision(self) -> Supervision | None:
        """Return how the fitted map used the targets, if it did."""
        return None

    @abstractmethod
    def fit_operator(self, data: TrainingData, head: LinearHead) -> FeatureOperator:
        """Fit inside an estimator, and return the operator for the rows of `data`."""

    @abstractmethod
    def build_operator(self, dtype: str) -> FeatureOperator:
        """Return the fitted map as an operator on the rows that `schema_` encodes, in `dtype`."""

    @property
    def _n_features_out(self) -> int:
        return self.n_features_out_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class UnsupervisedMap(FeatureMap):
    """A map of the model inputs that is fitted on a sample, without the targets."""

    def fit(self, X: ArrayLike, y: ArrayLike = None) -> Self:
        """Fit on a bounded sample of rows from across X.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The rows, in memory or lazy.
        y : array-like of shape (n_samples,), default=None
            Not used. It is accepted for scikit-learn's pipelines.

        Returns
        -------
        self : object
            The fitted map.
        """

        def fit_encoded(dataset: BlockedDataset, schema: Schema) -> None:
            with Engine(dataset, prepare_inputs, reused=False) as engine:
                seed = draw_seed(self.random_state)
                rows = draw_driver_sample(engine, self.sample_size, seed).rows
            self._fit_sample(rows, schema.estimate_means(rows))

        dataset = self._validate_dataset(X, None)
        indices = resolve_categorical_features(self.categorical_features, vars(self))
        fit_with_schema(fit_encoded, dataset, indices, is_supervised=False)
        return self

    def fit_operator(self, data: TrainingData, head: LinearHead) -> FeatureOperator:
        self._fit_sample(data.sample.rows, data.schema)
        return self.build_operator(head.dtype)

    def _fit_sample(self, rows: Block, schema: Schema) -> None:
        self.schema_, inputs = schema, rows._replace(X=schema.expand_inputs(rows.X))
        with limit_blas_threads():
            self._fit_features(inputs, check_random_state(self.random_state))

    def build_operator(self, dtype: str) -> FeatureOperator:
        return prepend_schema(self._build_input_operator(dtype), self.schema_)

    @abstractmethod
    def _fit_features(self, rows: Block, rng: np.random.RandomState) -> None:
        """Set the fitted attributes, including `n_features_out_`, from rows of model inputs."""

    @abstractmethod
    def _build_input_operator(self, dtype: str) -> FeatureOperator:
        """Return the fitted map as a fused operator on the model inputs."""


def select_gamma(
    gamma: float | str, X: Matrix, scale: FloatArray, power: int, rng: np.random.RandomState
) -> float:
    """The median heuristic: "auto" is `power` over the median Σ|difference / scale|^power."""
    if not isinstance(gamma, str):
        return float(gamma)
    first, second = rng.randint(X.shape[0], size=(2, 512))
    distances = abs(X[first].astype(float) - X[second]) ** power @ scale**-power
    return power / (float(np.median(distances[distances > 0])) if distances.any() else 1.0)
