"""Metrics from one streaming pass, in which only summaries leave the workers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.labels import find_class_indices, prepare_indicators
from distlearn.data.values import check_weight_sum, prepare_inputs, prepare_targets
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import FAN_IN, LARGE_RESULT_FAN_IN, Reduction
from distlearn.inspection.metric_sums import Predictions, Summary, Sums, merge_score_sketches
from distlearn.inspection.metrics import get_metric
from distlearn.inspection.ranking import MAX_SKETCH_SIZE
from distlearn.losses import Loss
from distlearn.utils.partitions import generate_slices
from distlearn.utils.types import FloatArray, Matrix

type ModelSums = list[Sums]
"""The weight sum of one model's rows, then each summary that the metrics need."""

MAX_TILE_PREDICTIONS = 2**20


class RawPredictor(NamedTuple):
    """`predict_raw` returns `output_count` columns for each model. `loss` gives their meaning."""

    predict_raw: Callable[[Matrix], FloatArray]
    output_count: int
    loss: Loss
    model_count: int = 1


def compute_metrics(
    dataset: BlockedDataset, predictor: RawPredictor, classes: Any, names: Sequence[str]
) -> dict[str, Any]:
    """Return the metrics `names` of one model. `classes` is None for a regressor."""
    loss, target_count = predictor.loss, math.prod(dataset.y.shape[1:])
    prepare: Callable[[Block], Block] = prepare_indicators if loss.has_labels else prepare_targets
    expected = predictor.output_count // loss.count_outputs(1)
    if loss.has_labels and not loss.is_multilabel:
        prepare, expected = functools.partial(_prepare_labels, classes=classes), 1
    if target_count != expected:
        noun = "labels" if loss.has_labels else "targets"
        raise ValueError(f"y has {target_count} {noun}, but the model has {expected}.")
    with Engine(dataset, prepare, reused=False) as engine:
        handle = engine.broadcast_value(predictor)
        (sums,) = engine.reduce(build_metric_reduction(names), handle, names)
    check_weight_sum(sums[0][0])
    return finalize_metrics(sums, names)


def build_metric_reduction(names: Sequence[str]) -> Reduction:
    """Return a reduction of the arguments of `summarize_block` to each model's sums."""
    fan_in = LARGE_RESULT_FAN_IN if _count_sketch_summaries(names) else FAN_IN
    return Reduction("metrics/1", summarize_block, functools.partial(_merge_sums, names), fan_in)


def estimate_summary_bytes(names: Sequence[str], row_count: int, output_count: int) -> int:
    """Return a bound on the size of one model's sketches, beside which other sums are small."""
    return 16 * min(row_count, 2 * MAX_SKETCH_SIZE) * output_count * _count_sketch_summaries(names)


def summarize_block(block: Block, predictor: RawPredictor, names: Sequence[str]) -> list[ModelSums]:
    predict_raw, output_count, loss, model_count = predictor
    summaries = _list_summaries(names)

    def summarize_tile(rows: slice) -> list[ModelSums]:
        tile = block.take_rows(rows)
        raw = predict_raw(tile.X).reshape(tile.row_count, model_count, output_count)
        if tile.offset is not None:
            raw = raw + tile.offset[:, None, None]
        models = (
            Predictions(each, tile.y, tile.sample_weight, loss) for each in raw.swapaxes(0, 1)
        )
        return [[summary.compute_sums(model) for summary in summaries] for model in models]

    tiles = generate_slices(
        block.row_count, -(-MAX_TILE_PREDICTIONS // (model_count * output_count))
    )
    return functools.reduce(functools.partial(_merge_sums, names), map(summarize_tile, tiles))


def finalize_metrics(sums: ModelSums, names: Sequence[str]) -> dict[str, Any]:
    """Return NaN for each metric if the rows have no weight."""
    by_summary, ((weight_sum,), *_) = dict(zip(_list_summaries(names), sums, strict=True)), sums
    return {
        name: metric.compute_value(by_summary[metric.summary], weight_sum)
        if weight_sum
        else math.nan
        for name, metric in zip(names, map(get_metric, names), strict=True)
    }


def _sum_weights(rows: Predictions) -> Sums:
    return (rows.weight.sum(),)


def _list_summaries(names: Sequence[str]) -> list[Summary]:
    return [Summary(_sum_weights), *dict.fromkeys(get_metric(name).summary for name in names)]


def _count_sketch_summaries(names: Sequence[str]) -> int:
    return sum(summary.merge_sums is merge_score_sketches for summary in _list_summaries(names))


def _merge_sums(names: Sequence[str], *parts: list[ModelSums]) -> list[ModelSums]:
    summaries = _list_summaries(names)
    return [
        [summary.merge_sums(*sums) for summary, *sums in zip(summaries, *models, strict=True)]
        for models in zip(*parts, strict=True)
    ]


def _prepare_labels(block: Block, classes: Any) -> Block:
    """Unlike in training, a label that is not among the `classes` is valid, with the index -1."""
    indices = find_class_indices(block.y, classes, block.start)
    return prepare_inputs(block)._replace(y=indices.astype(float)[:, None])
