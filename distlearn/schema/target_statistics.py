"""Cross-fitted target encoding (Micci-Barreca, 2001) of columns with many categories."""

from dataclasses import replace

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import LARGE_RESULT_FAN_IN, Reduction, add_results
from distlearn.engine.targets import Targets
from distlearn.engine.training_data import TrainingData
from distlearn.schema.categories import FOLD_COUNT
from distlearn.schema.schema import Schema
from distlearn.utils.types import FloatArray

# Classes beyond this many share a statistic, and further targets get none.
MAX_STATISTICS = 8


def complete_schema(data: TrainingData) -> TrainingData:
    """Return `data` with the parts of its schema that come from the training rows alone."""
    schema = fit_target_statistics(data.schema, data.engine, data.targets)
    return replace(data, schema=schema.estimate_means(data.sample.rows))


def fit_target_statistics(schema: Schema, engine: Engine, targets: Targets) -> Schema:
    """Fit the reserved statistics, if there are any, in a pass over the encoded rows."""
    code_counts = {
        column.column_index: column.code_count
        for column in schema.categorical_columns
        if column.fold_count and not column.inputs.size
    }
    if not code_counts:
        return schema
    class_count = len(targets.classes) if targets.class_counts else 0
    # On a view of its own, because it is not a pass of the solver.
    all_sums = engine.select_rows(engine.subset).reduce(TARGET_SUMS, code_counts, class_count)
    columns = {column.column_index: column for column in schema.categorical_columns}
    for index, sums in zip(code_counts, all_sums, strict=True):
        columns[index] = columns[index]._replace(inputs=_shrink_means(sums[..., :1], sums[..., 1:]))
    return replace(schema, categorical_columns=tuple(columns.values()))


def _sum_targets(
    block: Block, code_counts: dict[int, int], class_count: int
) -> tuple[FloatArray, ...]:
    """Return for each column the summed weight and weighted targets, as (fold, code, sum)."""
    targets = block.y[:, :MAX_STATISTICS]
    if class_count:  # one of two classes determines the other
        targets = targets % MAX_STATISTICS == range(class_count == 2, class_count)[:MAX_STATISTICS]
    terms = block.sample_weight * np.vstack([np.ones(block.row_count), targets.T])
    results = []
    for index, code_count in code_counts.items():
        codes = np.nan_to_num(block.X[:, index]).astype(np.intp)  # fold 0 is discarded
        sums = [np.bincount(codes, term, code_count * (FOLD_COUNT + 1)) for term in terms]
        results.append(np.column_stack(sums).reshape(FOLD_COUNT + 1, code_count, -1)[1:])
    return tuple(results)


def _shrink_means(weights: FloatArray, sums: FloatArray) -> FloatArray:
    """Return each code's deviation from the mean target: of all folds, then without each fold.

    Deviations are shrunk as in a random-effects model, with variances by the method of moments.
    """
    total_weight = weights.sum() or 1
    sums = sums - weights * sums.sum(axis=(0, 1)) / total_weight
    weights = weights.copy()
    weights[:, -1] = sums[:, -1] = 0  # an unknown category is neutral
    code_weights, code_sums = weights.sum(axis=0), sums.sum(axis=0)
    between = _divide_or_zero(code_sums**2, code_weights).sum(axis=0)
    within = np.maximum(_divide_or_zero(sums**2, weights).sum(axis=(0, 1)) - between, 0)
    code_count = np.count_nonzero(code_weights)
    noise_variance = within / max(np.count_nonzero(weights) - code_count, 1)
    effect_variance = np.maximum(between - code_count * noise_variance, 0) / total_weight
    weights = np.concatenate([code_weights, *(code_weights - weights), [[0]]])
    sums = np.concatenate([code_sums, *(code_sums - sums), 0 * code_sums[:1]])
    deviations = _divide_or_zero(sums * effect_variance, weights * effect_variance + noise_variance)
    return deviations.astype(np.float32)


def _divide_or_zero(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    return numerator / np.where(denominator > 0, denominator, np.inf)


TARGET_SUMS = Reduction("target_sums/1", _sum_targets, add_results, LARGE_RESULT_FAN_IN)
