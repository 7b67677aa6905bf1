"""Several jobs as one reduction, so that they share a read of each block."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distlearn.data.block import Block
from distlearn.data.sampling import RowSubset
from distlearn.engine.reduction import Job, Reduction
from distlearn.utils.grouping import group_by_key
from distlearn.utils.partitions import compute_spans


def fuse_jobs(jobs: Sequence[Job], batch: RowSubset) -> Reduction:
    """Return a reduction to the list of the jobs' results on the rows in `batch`.

    Its arguments are each job's subset and arguments in one flat list, because an engine resolves
    only those broadcast handles that are direct arguments.
    """
    reductions = [job.reduction for job in jobs]
    spans = compute_spans(1 + len(job.arguments) for job in jobs)
    return Reduction(
        f"jobs/1:{[each.key for each in reductions]}{spans}{tuple(batch)}",
        functools.partial(_map_jobs, [each.map_block for each in reductions], spans, batch),
        functools.partial(_combine_jobs, [each.combine_results for each in reductions]),
        min(each.fan_in for each in reductions),
    )


def _map_jobs(
    functions: list[Callable[..., Any]],
    spans: list[tuple[int, int]],
    batch: RowSubset,
    block: Block,
    *arguments: Any,
) -> list[Any]:
    calls = [arguments[start:stop] for start, stop in spans]
    batch_mask = batch.compute_block_mask(block)
    results = [None] * len(calls)
    for indices in group_by_key(range(len(calls)), lambda index: calls[index][0]):
        mask = batch_mask & calls[indices[0]][0].compute_block_mask(block)
        # `start` is kept so that a job that samples rows draws differently in each block.
        rows = block.take_rows(np.flatnonzero(mask))._replace(start=block.start)
        for index in indices:
            results[index] = functions[index](rows, *calls[index][1:])
    return results


def _combine_jobs(functions: list[Callable[..., Any]], *results: list[Any]) -> list[Any]:
    return [combine(*parts) for combine, *parts in zip(functions, *results, strict=True)]
