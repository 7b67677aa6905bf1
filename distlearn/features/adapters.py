"""Fit any value of the `transformer` parameter, and build the fastest operator for it."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted
lazy from sklearn import kernel_approximation

from distlearn.backends.specs import FourierSpec
from distlearn.data.block import to_dense
from distlearn.data.columns import check_input_columns, set_input_columns
from distlearn.engine.training_data import TrainingData
from distlearn.features.base import FeatureMap, LinearHead, Supervision
from distlearn.features.fourier import RandomFourier
from distlearn.features.fused import FusedOperator
from distlearn.features.nystroem import Nystroem, build_rbf_operator
from distlearn.features.operator import FeatureOperator
from distlearn.features.wrappers import (
    LinearMapOperator,
    TransformerOperator,
    convert_for_transformer,
    prepend_schema,
)
from distlearn.schema.inference import SchemaSource, resolve_categorical_features
from distlearn.schema.schema import Schema
from distlearn.utils.types import Matrix

PASSTHROUGH = "passthrough"
# Like distlearn's maps, these get the model inputs of a schema. Other transformers get X as given.
# A Nyström normalization that amplifies rounding by more than this needs float64.
MAX_FLOAT32_AMPLIFICATION = 1e3


def check_transformer(transformer: Any) -> None:
    if isinstance(transformer, FeatureMap):
        transformer.validate_parameters()
    elif isinstance(transformer, type) or not (
        _is_passthrough(transformer) or all(hasattr(transformer, m) for m in ("fit", "transform"))
    ):
        raise ValueError(
            f'transformer must be a scikit-learn transformer, "{PASSTHROUGH}" or None; '
            f"got {transformer!r}."
        )


def _is_passthrough(transformer: Any) -> bool:
    return isinstance(transformer, str) and transformer == PASSTHROUGH


def _unwrap_frozen(transformer: Any) -> Any:
    return transformer.estimator if isinstance(transformer, FrozenEstimator) else transformer


def select_schema_source(
    transformer: Any, categorical_features: Any, attributes: dict[str, Any]
) -> SchemaSource:
    """Return the schema that `transformer` dictates, or else the declared categorical columns."""
    indices = resolve_categorical_features(categorical_features, attributes)
    inner = _unwrap_frozen(transformer)
    if isinstance(transformer, FeatureMap):
        declared = resolve_categorical_features(transformer.categorical_features, attributes)
        return tuple(sorted({*indices, *declared}))
    if _is_passthrough(inner) or type(inner) in (
        kernel_approximation.RBFSampler,
        kernel_approximation.Nystroem,
    ):
        return indices
    if indices:
        raise ValueError(
            f"categorical_features does not apply to transformer={transformer!r:.100}, which does "
            "its own encoding."
        )
    if not isinstance(inner, FeatureMap):
        return Schema.from_column_count(attributes["n_features_in_"], is_raw=True)
    check_is_fitted(inner)
    _check_column_count(inner, attributes["n_features_in_"])
    return inner.schema_


def _check_column_count(fitted: Any, column_count: int) -> None:
    if (expected := getattr(fitted, "n_features_in_", column_count)) != column_count:
        raise ValueError(
            f"X has {column_count} features, but the transformer was fitted on {expected}."
        )


def estimate_feature_count(transformer: Any, column_count: int) -> int:
    """Return the number of features, as far as it is known before fitting."""
    if _is_passthrough(transformer):
        return column_count
    count = getattr(_unwrap_frozen(transformer), "n_components", None)
    return int(count) if isinstance(count, int | np.integer) else max(column_count, 1024)


def count_stored_values(transformer: Any, shape: tuple[int, int], feature_count: int) -> int:
    """Estimate the number of values that `transformer` holds after fitting on X of this `shape`."""
    match _unwrap_frozen(transformer):
        case FeatureMap() as feature_map:
            return feature_map.count_stored_values(shape, feature_count)
        case kernel_approximation.Nystroem():
            return Nystroem.count_stored_values(shape, feature_count)
        case kernel_approximation.RBFSampler():
            return RandomFourier.count_stored_values(shape, feature_count)
    return feature_count


def get_supervision(fitted: Any) -> Supervision | None:
    """Return how `fit_transformer` is known to have used the sample's targets."""
    return fitted.get_supervision() if isinstance(fitted, FeatureMap) else None


def fit_transformer(
    transformer: Any, data: TrainingData, head: LinearHead, is_fused: bool = True
) -> tuple[Any, FeatureOperator]:
    """Return a fitted clone, and its operator for the training rows."""
    rows, names, schema = data.sample.rows, data.column_names, data.schema
    fitted = _clone_seeded(transformer, data.seed)
    if isinstance(fitted, FeatureMap):
        if data.is_partial and rows.row_count < fitted.min_sample_size:
            raise ValueError(
                "The first call of partial_fit learns the features, so it "
                f"needs at least {fitted.min_sample_size} rows, not {rows.row_count}."
            )
        set_input_columns(fitted, rows.X.shape[1], names)
        operator = fitted.fit_operator(data, head)
        if is_fused or fitted.get_supervision():  # its `transform` is not cross-fitted
            return fitted, operator
    elif isinstance(fitted, FrozenEstimator):
        if names is not None and hasattr(fitted, "feature_names_in_"):
            check_input_columns(fitted.estimator, len(names), list(names))
    elif not _is_passthrough(fitted):
        X = convert_for_transformer(
            schema.expand_inputs(rows.X), names if schema.is_identity else None
        )
        fitted.fit(X, data.targets.decode_targets(rows.y))
    example = rows.X[:: -(-rows.row_count // 64)]
    return fitted, build_feature_operator(fitted, example, head.dtype, is_fused, schema)


def _clone_seeded(transformer: Any, seed: int) -> Any:
    """Return a clone that is seeded wherever it has no seed."""
    if _is_passthrough(transformer) or isinstance(transformer, FrozenEstimator):
        return transformer
    fitted = clone(transformer)
    unseeded = [
        name
        for name, value in fitted.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return fitted.set_params(**{name: seed + index for index, name in enumerate(unseeded)})


def build_feature_operator(
    fitted: Any, example: Matrix, dtype: str, is_fused: bool = True, schema: Schema | None = None
) -> FeatureOperator:
    """`example` holds a few typical rows. Unless `is_fused`, the transformer's own code runs.

    With a `schema`, the example and the operator's arguments are rows that it has encoded.
    """
    fitted = _unwrap_frozen(fitted)
    if schema and not schema.is_identity:
        if isinstance(fitted, FeatureMap):  # whose own code would encode the rows again
            return fitted.build_operator(dtype)
        inputs = schema.expand_inputs(example)
        return prepend_schema(build_feature_operator(fitted, inputs, dtype, is_fused), schema)
    _check_column_count(fitted, example.shape[1])
    if is_fused and isinstance(fitted, FeatureMap):
        return fitted.build_operator(dtype)
    # Exact types only, because a subclass may transform differently.
    if is_fused and type(fitted) is kernel_approximation.RBFSampler:
        return _adapt_rbf_sampler(fitted, example, dtype)
    if is_fused and type(fitted) is kernel_approximation.Nystroem and fitted.kernel == "rbf":
        return _adapt_nystroem(fitted, dtype)
    return TransformerOperator.from_example(None if _is_passthrough(fitted) else fitted, example)


def _adapt_rbf_sampler(sampler: Any, example: Matrix, dtype: str) -> FeatureOperator:
    frequencies, ones = sampler.random_weights_.astype(float), np.ones(example.shape[1])
    # Moving the origin into the data changes no feature, but preserves float32's precision.
    origin = 0 * ones if sparse.issparse(example) else np.median(example, axis=0)
    phases = (sampler.random_offset_ + origin @ frequencies) % (2 * np.pi)
    return FusedOperator(FourierSpec(frequencies, phases, origin.astype(float), ones), dtype)


def _adapt_nystroem(nystroem: Any, dtype: str) -> FeatureOperator:
    centers = np.asarray(to_dense(nystroem.components_), float)
    normalization, gamma = nystroem.normalization_.astype(float), nystroem.gamma
    if gamma is None:
        gamma = (nystroem.kernel_params or {}).get("gamma", 1 / centers.shape[1])
    if np.linalg.norm(normalization, axis=0).max() > MAX_FLOAT32_AMPLIFICATION:
        dtype = "float64"
    kernel = build_rbf_operator(centers, np.full(centers.shape[1], gamma**0.5), dtype)
    return LinearMapOperator(kernel, normalization)
