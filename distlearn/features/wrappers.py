"""Operators that wrap a scikit-learn transformer or another operator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
lazy import pandas as pd

from distlearn.backends import cpu
from distlearn.backends.specs import MIN_DEVIATION
from distlearn.data.block import Block, concatenate_arrays
from distlearn.data.tables import Table
from distlearn.data.values import validate_finite
from distlearn.engine.reduction import add_results
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.losses import Loss
from distlearn.schema.schema import Schema
from distlearn.utils.partitions import generate_slices
from distlearn.utils.types import FloatArray, Matrix

# Intermediate matrices are computed in tiles of about this size, which stay in the cache.
TILE_BYTES = 4 * 2**20
MIN_TILE_ROWS = 256


def select_tile_row_count(row_bytes: float) -> int:
    return max(int(TILE_BYTES / row_bytes), MIN_TILE_ROWS)


def convert_for_transformer(X: Any, column_names: Any) -> Any:
    """Return a table in its own library, and a dense matrix as a frame if it has `column_names`."""
    if isinstance(X, Table):
        return X.frame.to_native()
    if column_names is None or not isinstance(X, np.ndarray):
        return X
    return pd.DataFrame(X, columns=column_names, copy=False)


def prepend_schema(operator: FeatureOperator, schema: Schema) -> FeatureOperator:
    """Return an operator on encoded rows, from one on the model inputs."""
    if schema.is_identity:
        return operator
    return PreprocessedOperator(operator, schema, select_tile_row_count(8 * schema.input_count))


class MaterializedOperator(FeatureOperator):
    """Computes the features of one tile of rows at a time, and multiplies them in float64."""

    if TYPE_CHECKING:  # a field or a constant

        @property
        def tile_row_count(self) -> int: ...

    def predict_raw(self, X: Matrix, parameters: FloatArray) -> FloatArray:
        coef, intercept = split_intercept(parameters)
        raw = np.empty((X.shape[0], len(coef)))
        for rows in self._list_tiles(X.shape[0]):
            raw[rows] = self.compute_features(X[rows]) @ coef.T + intercept
        return raw

    def compute_loss_gradient(
        self, block: Block, parameters: FloatArray, loss: Loss, model_count: int
    ) -> tuple[FloatArray, FloatArray]:
        coef, intercept = split_intercept(parameters)
        losses, gradient = np.zeros(model_count), np.zeros(parameters.shape)
        for tile in map(block.take_rows, self._list_tiles(block.row_count)):
            features = self.compute_features(tile.X)
            tile_losses, raw_gradients, _ = cpu.compute_loss_derivatives(
                loss, features @ coef.T + intercept, tile.y, tile.sample_weight, model_count
            )
            losses += tile_losses
            gradient += append_intercept(raw_gradients.T @ features, raw_gradients.sum(axis=0))
        return losses, gradient

    def _list_tiles(self, row_count: int) -> list[slice]:
        """No rows give no tile, since transformers refuse empty input."""
        return generate_slices(row_count, self.tile_row_count) if row_count else []


@dataclass(frozen=True, eq=False)
class TransformerOperator(MaterializedOperator):
    """Calls a fitted transformer's `transform`; with None, the features are X itself."""

    transformer: Any
    feature_count: int
    tile_row_count: int
    is_sparse: bool = False

    @classmethod
    def from_example(cls, transformer: Any, X: Matrix) -> TransformerOperator:
        """Take the shape of the output from a few typical rows."""
        features = (operator := cls(transformer, 0, 0)).compute_features(X)
        return replace(
            operator,
            feature_count=features.shape[1],
            tile_row_count=select_tile_row_count(8 * max(features.size / X.shape[0], 1)),
            is_sparse=sparse.issparse(features),
        )

    @cached_property
    def flops_per_feature(self) -> float:
        return 200 if self.transformer is None else 1000

    def compute_features(self, X: Matrix) -> Matrix:
        if self.transformer is None:
            return X.astype(float, copy=False)
        names = getattr(self.transformer, "feature_names_in_", None)
        features = self.transformer.transform(convert_for_transformer(X, names))
        features = features if sparse.issparse(features) else np.asarray(features)
        name = f"A tile of {type(self.transformer).__name__}'s output"
        return validate_finite(features, name, 0, float)


@dataclass(frozen=True, eq=False)
class WrappingOperator(FeatureOperator):
    inner: FeatureOperator

    @cached_property
    def feature_count(self) -> int:
        return self.inner.feature_count

    @cached_property
    def flops_per_feature(self) -> float:
        return self.inner.flops_per_feature

    @property
    def has_network(self) -> bool:
        return self.inner.has_network

    def merge_folds(self) -> FeatureOperator:
        inner = self.inner.merge_folds()
        return self if inner is self.inner else replace(self, inner=inner)


@dataclass(frozen=True, eq=False)
class ConcatenatedOperator(MaterializedOperator):
    """The dense features of several operators, side by side, in the precision of the last."""

    parts: tuple[FeatureOperator, ...]

    tile_row_count = 16 * MIN_TILE_ROWS

    @cached_property
    def feature_count(self) -> int:
        return sum(part.feature_count for part in self.parts)

    @cached_property
    def flops_per_feature(self) -> float:
        flops = sum(part.flops_per_feature * part.feature_count for part in self.parts)
        return flops / self.feature_count

    @property
    def has_network(self) -> bool:
        return any(part.has_network for part in self.parts)

    def compute_features(self, X: Matrix) -> Matrix:
        parts = [part.compute_features(X) for part in self.parts]
        return np.hstack(parts, dtype=parts[-1].dtype)

    def merge_folds(self) -> FeatureOperator:
        return ConcatenatedOperator(tuple(part.merge_folds() for part in self.parts))


@dataclass(frozen=True, eq=False)
class PreprocessedOperator(WrappingOperator):
    """The `inner` operator on `preprocess(X)`, which is computed one tile at a time."""

    preprocess: Any  # a callable record
    tile_row_count: int

    @cached_property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.inner.is_sparse

    def _map_tiles(self, function: Callable[..., Matrix], X: Matrix, *arguments: Any) -> Matrix:
        tiles = generate_slices(X.shape[0], self.tile_row_count)
        return concatenate_arrays(
            [function(self.preprocess(X[rows]), *arguments) for rows in tiles]
        )

    def compute_features(self, X: Matrix) -> Matrix:
        return self._map_tiles(self.inner.compute_features, X)

    def predict_raw(self, X: Matrix, parameters: FloatArray) -> FloatArray:
        return self._map_tiles(self.inner.predict_raw, X, parameters)

    def compute_loss_gradient(
        self, block: Block, parameters: FloatArray, loss: Loss, model_count: int
    ) -> tuple[FloatArray, FloatArray]:
        tiles = map(block.take_rows, generate_slices(block.row_count, self.tile_row_count))
        inputs = (tile._replace(X=self.preprocess(tile.X)) for tile in tiles)
        model = parameters, loss, model_count
        return add_results(*(self.inner.compute_loss_gradient(tile, *model) for tile in inputs))


@dataclass(frozen=True, eq=False)
class LinearMapOperator(WrappingOperator):
    """z @ matrixᵀ for the `inner` operator's features z.

    The map is applied to the parameters instead of the features, so it costs nothing per row.
    """

    matrix: FloatArray

    @cached_property
    def feature_count(self) -> int:
        return len(self.matrix)

    def _map_features(self, features: FloatArray, intercept_feature: Any = 1) -> FloatArray:
        """`intercept_feature` is 1 for features, and the intercept's part for their gradient."""
        return features @ self.matrix.T.astype(features.dtype, copy=False)

    def map_to_inner(self, parameters: FloatArray) -> FloatArray:
        """Return the parameters that give the same predictions on the inner operator."""
        coef, intercept = split_intercept(parameters)
        return append_intercept(coef @ self.matrix, intercept)

    def compute_features(self, X: Matrix) -> Matrix:
        return self._map_features(self.inner.compute_features(X))

    def predict_raw(self, X: Matrix, parameters: FloatArray) -> FloatArray:
        return self.inner.predict_raw(X, self.map_to_inner(parameters))

    def compute_loss_gradient(
        self, block: Block, parameters: FloatArray, loss: Loss, model_count: int
    ) -> tuple[FloatArray, FloatArray]:
        inner_parameters = self.map_to_inner(parameters)
        losses, gradient = self.inner.compute_loss_gradient(
            block, inner_parameters, loss, model_count
        )
        coef, intercept = split_intercept(gradient)
        return losses, append_intercept(self._map_features(coef, intercept[:, None]), intercept)


class PredictionOperator(LinearMapOperator):
    """A few combinations of many features, which the inner operator's kernel computes."""

    @cached_property
    def flops_per_feature(self) -> float:
        return self.inner.flops_per_feature * self.inner.feature_count / self.feature_count

    def compute_features(self, X: Matrix) -> Matrix:
        return self.inner.predict_raw(X, append_intercept(self.matrix, 0.0))


class AugmentedOperator(LinearMapOperator):
    """The inner features z, followed by the few combinations z @ matrixᵀ."""

    @cached_property
    def feature_count(self) -> int:
        return self.inner.feature_count + len(self.matrix)

    def _map_features(self, features: FloatArray, intercept_feature: Any = 1) -> FloatArray:
        return np.concatenate([features, super()._map_features(features)], axis=1)

    def map_to_inner(self, parameters: FloatArray) -> FloatArray:
        coef, combinations = np.split(parameters, [self.inner.feature_count], axis=1)
        return append_intercept(coef, 0.0) + super().map_to_inner(combinations)


class StandardizedOperator(LinearMapOperator):
    """(z − mean) / deviation. The two rows of `matrix` are the means and the variances."""

    @cached_property
    def feature_count(self) -> int:
        return self.inner.feature_count

    @cached_property
    def scale(self) -> FloatArray:
        return 1 / (MIN_DEVIATION + np.sqrt(self.matrix[1]))

    def _map_features(self, features: FloatArray, intercept_feature: Any = 1) -> FloatArray:
        mean, scale = (part.astype(features.dtype) for part in (self.matrix[0], self.scale))
        return (features - intercept_feature * mean) * scale

    def map_to_inner(self, parameters: FloatArray) -> FloatArray:
        coef, intercept = split_intercept(parameters)
        coef = coef * self.scale
        return append_intercept(coef, intercept - coef @ self.matrix[0])
