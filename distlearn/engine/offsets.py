"""Offsets: known terms of the raw predictions, such as the logarithm of an exposure.

Training needs no kernel for them, since a loss with an offset equals that loss on other targets
and weights. Predictions are adjusted after they are computed.
"""

import functools
from typing import Any

import numpy as np
lazy import dask.dataframe as dd
lazy from dask.task_spec import Task

from distlearn.data.block import Block
from distlearn.data.cubes import Cube
from distlearn.data.dataset import BlockedDataset, validate_row_values
from distlearn.data.dimensions import align_rows
from distlearn.data.inputs import convert_input, convert_to_array, resolve_chunk_sizes
from distlearn.data.slicing import build_chunk_row_task, build_lazy_array, is_lazy, slice_row_blocks
from distlearn.data.tables import LazyTable
from distlearn.data.values import check_rows, check_weight_sum, prepare_inputs, validate_finite
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Reduction
from distlearn.losses import MAX_LOG_MEAN, Loss
from distlearn.utils.partitions import compute_spans
from distlearn.utils.types import ArrayLike


def absorb_offset(block: Block, loss: Loss) -> Block:
    """Return rows without an offset that have the same loss. `block` is validated."""
    if block.offset is None:
        return block
    offset, block = block.offset[:, None], block._replace(offset=None)
    if not loss.has_log_link:
        return block._replace(y=block.y - offset)
    message = f"offset must be a logarithm, but its magnitude exceeds {MAX_LOG_MEAN:g}"
    check_rows(np.abs(offset) > MAX_LOG_MEAN, message, block.start)
    factors = np.exp((2 - loss.power) * offset[:, 0])
    return block._replace(y=block.y * np.exp(-offset), sample_weight=block.sample_weight * factors)


def compute_weight_ratio(dataset: BlockedDataset, loss: Loss) -> float:
    """Return the factor by which `absorb_offset` multiplies the total weight. X is not read."""
    with Engine(dataset.drop_inputs(), prepare_inputs, reused=False) as engine:
        absorbed, original = engine.reduce(Reduction("offset_weights/1", _sum_weights), loss)
    check_weight_sum(original)
    return float(absorbed / original)


def _sum_weights(block: Block, loss: Loss) -> tuple[float, float]:
    absorbed = absorb_offset(block._replace(y=np.ones((1, 1))), loss)
    return absorbed.sample_weight.sum(), block.sample_weight.sum()


def add_offset(predictions: ArrayLike, X: ArrayLike, offset: ArrayLike, loss: Loss) -> ArrayLike:
    """Return the `predictions` for X, in the same kind of collection, with `offset` applied."""
    if offset is None:
        return predictions
    offset, (X, _) = align_rows(offset, X, "offset"), convert_input(X)
    if isinstance(X, Cube) and not X.is_flat:
        return loss.apply_offset(predictions, X.broadcast_values(offset, "offset", predictions))
    adjust = functools.partial(_adjust_chunk, loss)
    if not is_lazy(predictions):
        offset = np.asarray(resolve_chunk_sizes(convert_to_array(offset))[0])
        return adjust(predictions, validate_row_values(offset, "offset", len(predictions)))
    X = X.build_partitions() if isinstance(X, LazyTable) else X
    if hasattr(predictions, "divisions"):
        # A series with as many partitions needs no pass that counts their rows.
        if not (isinstance(offset, dd.Series) and offset.npartitions == predictions.npartitions):
            offset = dd.from_dask_array(_split_offset(offset, X))
        return predictions.map_partitions(adjust, offset, meta=predictions, enforce_metadata=False)
    # Unknown sizes are cheaper to compute from X, whose chunks are split only if they are known.
    offset = _split_offset(offset, X if X.numblocks[0] == predictions.numblocks[0] else predictions)
    sizes, arrays = offset.chunks[0], [predictions, offset]
    tasks = [
        Task(None, adjust, *(build_chunk_row_task(array, index) for array in arrays), start)
        for index, (start, _) in enumerate(compute_spans(sizes))
    ]
    return build_lazy_array("offset", tasks, sizes, predictions.shape[1:], float, arrays)


def _split_offset(offset: ArrayLike, rows: ArrayLike) -> ArrayLike:
    """Return `offset` as a Dask array with the row chunks of `rows`."""
    rows, offset = resolve_chunk_sizes(rows, convert_to_array(offset))
    sizes = rows.chunks[0]
    slices, sources = slice_row_blocks(validate_row_values(offset, "offset", rows.shape[0]), sizes)
    tasks = [Task(None, np.asarray, each) for each in slices]
    return build_lazy_array("offset-chunks", tasks, sizes, (), offset.dtype, sources)


def _adjust_chunk(loss: Loss, predictions: Any, offset: Any, start: int = 0) -> Any:
    if len(offset) != len(predictions):
        raise ValueError(
            f"A partition of X has {len(predictions)} rows, but that of offset has {len(offset)}. "
            "Pass a column of the same frame, or an array."
        )
    offset = validate_finite(convert_to_array(offset), "offset", start, float)
    return loss.apply_offset(predictions.T, offset).T
