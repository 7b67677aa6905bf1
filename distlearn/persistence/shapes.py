"""Check the shapes and indices that kernels rely on, since kernels check no bounds.

Feature specs check their own fields when they are constructed.
"""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from distlearn.backends.specs import EMBEDDING_SIZE, check_piecewise_functions
from distlearn.estimators.linear import LinearEstimator
from distlearn.estimators.lvq.base import PrototypeClassifier
from distlearn.estimators.lvq.models import GLVQ, LGMLVQ
from distlearn.feature_learning import AdaptiveFourier
from distlearn.feature_learning.embedding_operator import EmbeddingOperator
from distlearn.feature_learning.warp import Columns
from distlearn.features import wrappers
from distlearn.features.base import FeatureMap
from distlearn.features.fused import FusedOperator
from distlearn.inspection.marginals import QUANTILE_LEVELS
from distlearn.inspection.uncertainty import LOGITS, NoiseModel
from distlearn.linalg.compression import CompressedHessians
from distlearn.persistence.names import get_type_name
from distlearn.schema.schema import Schema

type Shape = tuple[int | None, ...]  # None matches any length


def check_shapes(model: Any) -> None:
    """Raise a ValueError that names the mismatch. Nested estimators are checked already."""
    if get_type_name(model) == "sklearn.RBFSampler":
        count = model._n_features_out
        _check_fields(model, random_weights_=(model.n_features_in_, count), random_offset_=(count,))
    elif get_type_name(model) == "sklearn.Nystroem":
        count = model._n_features_out
        _check_fields(
            model, components_=(count, model.n_features_in_), normalization_=(count, count)
        )
    if not isinstance(model, LinearEstimator | PrototypeClassifier | FeatureMap):
        return
    _check_optional_fields(model, feature_names_in_=(model.n_features_in_,))
    input_count = _check_schema(model.schema_, model.n_features_in_)
    if isinstance(model, LinearEstimator):
        _check_linear_model(model)
    elif isinstance(model, PrototypeClassifier):
        _check_lvq_model(model, input_count)
    else:
        feature_count = _check_operator(
            model.build_operator("float64"), model.n_features_in_, model.schema_
        )
        _check_count("n_features_out_", model.n_features_out_, feature_count)
        if isinstance(model, AdaptiveFourier):  # its operator omits `blends_` without columns
            _check_count("sum(blends_.shape)", sum(model.blends_.shape), feature_count)


def _check_schema(schema: Schema, column_count: int) -> int:
    """Return the number of inputs that `schema` computes from `column_count` columns."""
    _check_fields(schema, means=(column_count,))
    if schema.is_raw and not schema.is_identity:
        raise ValueError("Schema.is_raw is set, but the schema encodes columns")
    for column in schema.categorical_columns:
        row_count = column.code_count * (max(column.fold_count, 0) + 1) + 1
        _check_fields(column, inputs=(row_count, None))
    return schema.input_count


def _check_linear_model(estimator: Any) -> None:
    model = estimator._model
    _check_fields(estimator, feature_importances_=(estimator.n_features_in_,))
    quantiles = estimator.n_features_in_, len(QUANTILE_LEVELS)
    _check_optional_fields(estimator, _column_quantiles=quantiles)
    feature_count = _check_operator(model.operator, estimator.n_features_in_, estimator.schema_)
    output_count = len(np.atleast_2d(estimator.coef_))
    if is_classifier(estimator):
        class_count = len(estimator.classes_)
        output_count = class_count if class_count > 2 or model.loss.is_multilabel else 1
    if (
        model.loss.has_labels != is_classifier(estimator)
        or not issubclass(type(model.loss), tuple(estimator.LOSSES.values()))
        or (model.loss.is_shift_invariant and (output_count == 1 or model.loss.is_multilabel))
        or not {np.shape(value) for value in vars(model.loss).values()} <= {(), (output_count,)}
    ):
        raise ValueError(f"{model.loss} does not match the model's targets")
    is_flat = np.ndim(estimator.coef_) == 1 and output_count == 1
    coef = (feature_count,) if is_flat else (output_count, feature_count)
    intercept = () if output_count == 1 and np.ndim(estimator.intercept_) == 0 else (output_count,)
    _check_fields(estimator, coef_=coef, intercept_=intercept)
    _check_optional_fields(estimator, coef_average_=coef, intercept_average_=intercept)
    _check_optional_fields(estimator, mean_=(feature_count,), var_=(feature_count,))
    parameters = output_count, feature_count + 1
    _check_fields(model, parameters=parameters)
    _check_fields(model.summary, parameters=parameters, gradient=parameters)
    if isinstance(noise := getattr(estimator, "_noise", None), NoiseModel):
        _check_noise(noise, output_count, feature_count)
    _check_hessians(model.summary.hessians, feature_count)


def _check_noise(noise: NoiseModel, output_count: int, feature_count: int) -> None:
    _check_count("len(NoiseModel.outputs)", len(noise.outputs), output_count)
    _check_fields(noise, projections=(output_count, feature_count + 1))
    _check_fields(noise, sketch=(None, feature_count + 1))
    for output in noise.outputs:
        _check_fields(output, variances=output.centers.shape)
        if output.quantiles is not None:
            _check_fields(output, quantiles=(len(output.centers), len(LOGITS)))
    if noise.training_range is not None:
        shape = noise.training_range.column_indices.shape
        _check_fields(
            noise.training_range, bounds=(2, *shape), max_distances=shape, importances=shape
        )


def _check_hessians(hessians: Any, feature_count: int) -> None:
    if isinstance(hessians, CompressedHessians):  # expanding them would slow down `load`
        shape = len(hessians), feature_count
        _check_fields(hessians, means=shape, diagonals=shape, eigenvectors=(*shape, None))
        return
    for hessian in hessians:
        scatter = (feature_count,) * np.ndim(hessian.scatter)
        _check_fields(hessian, mean=(feature_count,), scatter=scatter)


def _check_operator(operator: Any, column_count: int, schema: Schema) -> int:
    """Return the number of features that `operator` computes from `column_count` columns."""
    match operator:
        case FusedOperator(spec):
            _check_count(f"{type(spec).__name__}.input_count", spec.input_count, column_count)
        case wrappers.PreprocessedOperator(inner, Schema() as own):
            if own.kinds != schema.kinds:
                raise ValueError("the operator's schema does not match schema_")
            _check_operator(inner, _check_schema(own, column_count), schema)
        case wrappers.PreprocessedOperator(inner, columns):
            _check_operator(inner, _check_columns(columns, column_count), schema)
        case wrappers.LinearMapOperator(inner):
            row_count = 2 if isinstance(operator, wrappers.StandardizedOperator) else None
            _check_fields(
                operator, matrix=(row_count, _check_operator(inner, column_count, schema))
            )
        case wrappers.ConcatenatedOperator(parts):
            for part in parts:
                _check_operator(part, column_count, schema)
        case EmbeddingOperator():
            _check_embedding(operator, column_count, schema)
        case wrappers.TransformerOperator(FeatureMap() as feature_map):  # avoids compiling a kernel
            _check_count("feature_count", operator.feature_count, feature_map.n_features_out_)
        case _:
            features = operator.compute_features(np.zeros((1, column_count)))
            _check_count("feature_count", operator.feature_count, features.shape[1])
    return operator.feature_count


def _check_embedding(operator: EmbeddingOperator, column_count: int, schema: Schema) -> None:
    encoder, architecture = operator.encoder, operator.architecture
    variables, tables, count = encoder.variables, encoder.tables, len(encoder.variables.columns)
    _check_indices(variables, "columns", column_count)
    _check_fields(variables, fill_values=(count,))
    check_piecewise_functions([variables.knots], count)
    _check_fields(encoder.standardizer, mean=(count,), scale=(count,), bounds=(2, count))
    _check_fields(encoder.standardizer, whitener=encoder.standardizer.whitener.shape[::-1])
    shapes = {column.column_index: column.inputs.shape for column in schema.categorical_columns}
    for column in variables.categories:
        _check_fields(column, inputs=shapes.get(column.column_index, ()))
    owners: list[Any] = [tables, *(table.cross for table in encoder.crosses)]
    for owner in owners:
        _check_indices(owner, "variables", len(variables.knots.sources) + len(variables.categories))
        _check_fields(owner, scales=owner.variables.shape)
        if not ((owner.scales > 0) & np.isfinite(owner.scales)).all():
            raise ValueError(f"{type(owner).__name__}.scales are not positive and finite")
    _check_fields(tables, offsets=(len(tables.variables) + 1,))
    _check_indices(tables, "offsets", 2**24)  # float32 holds no larger index
    columns = np.unique(architecture.embedding_columns)
    if (np.diff(tables.offsets) < 2).any() or (columns >= len(columns) * EMBEDDING_SIZE).any():
        raise ValueError("EmbeddingTables has an empty table, or a variable without one")
    for table in encoder.crosses:
        _check_fields(table, sums=(len(table.keys), len(table.scales)))
        _check_count("CellTable.keys.dtype", table.keys.dtype, np.uint32)
    size = architecture.weight_count + architecture.entry_count * EMBEDDING_SIZE
    _check_fields(operator, parameters=(size,))
    if min(operator.widths) < 1 or operator.feature_count > operator.widths[-2]:
        raise ValueError("EmbeddingOperator.widths do not match its amplitudes")


def _check_columns(columns: Columns, column_count: int) -> int:
    """Return the number of inputs that `columns` computes from `column_count` columns."""
    _check_fields(columns, directions=(column_count, None))
    _check_indices(columns, "kept", column_count)
    count = len(columns.kept) + columns.directions.shape[1]
    _check_fields(columns, mean=(count,), scale=(count,), bounds=(2, count))
    count += bool(columns.radius)
    _check_indices(columns, "cyclic", count)
    _check_fields(columns, frequencies=columns.cyclic.shape)
    return count + 2 * len(columns.cyclic)


def _check_lvq_model(estimator: Any, column_count: int) -> None:
    structure = estimator._model
    matrix_count, component_count, matrix_column_count = structure.omega_shape
    _check_count("LVQStructure.omega_shape[2]", matrix_column_count, column_count)
    _check_fields(estimator, prototypes_=(len(structure.labels), column_count))
    _check_fields(structure, matrix_indices=structure.labels.shape)
    _check_fields(structure.columns, center=(column_count,))
    if isinstance(estimator, GLVQ):
        _check_count("LVQStructure.omega_shape[0]", matrix_count, 0)
    else:
        stack_shape = (matrix_count,) * isinstance(estimator, LGMLVQ)
        _check_fields(estimator, omega_=(*stack_shape, max(component_count, 1), column_count))
    counts = {"labels": len(estimator.classes_), "matrix_indices": max(matrix_count, 1)}
    for name, count in counts.items():
        _check_indices(structure, name, count)
        indices = getattr(structure, name)
        if len(set(indices)) < count or (indices[1:] < indices[:-1]).any():
            raise ValueError(f"LVQStructure.{name} does not ascend from 0 to {count - 1}")


def _check_count(name: str, actual: Any, expected: Any) -> None:
    if actual != expected:
        raise ValueError(f"{name} is {actual}, but the rest of the model needs {expected}")


def _check_fields(owner: Any, **shapes: Shape) -> None:
    for name, expected in shapes.items():
        shape = np.shape(getattr(owner, name))
        pairs = zip(expected, shape, strict=False)
        if len(shape) != len(expected) or any(size not in (None, actual) for size, actual in pairs):
            raise ValueError(
                f"{type(owner).__name__}.{name} has shape {shape}, but the rest of the model "
                f"needs {str(expected).replace('None', 'any')}"
            )


def _check_optional_fields(owner: Any, **shapes: Shape) -> None:
    _check_fields(owner, **{k: v for k, v in shapes.items() if vars(owner).get(k) is not None})


def _check_indices(owner: Any, name: str, count: int) -> None:
    _check_fields(owner, **{name: (None,)})
    indices = getattr(owner, name)
    if indices.dtype.kind not in "iu" or ((indices < 0) | (indices >= count)).any():
        raise ValueError(f"{type(owner).__name__}.{name} does not hold indices below {count}")
