"""Merge the jobs of models with the same rows, operator and loss, so that they share features."""

from typing import Any

import numpy as np

from distlearn.data.sampling import RowSubset
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import Job
from distlearn.linear.problem import LOSS_SUMS
from distlearn.utils.grouping import group_by_key


def reduce_stacked_jobs(engine: Engine, jobs: list[Job], batch: RowSubset) -> list[Any]:
    """Return the same as `engine.reduce_jobs`, from fewer jobs."""

    def get_key(index: int) -> Any:
        subset, reduction, arguments = jobs[index]
        return (subset, id(arguments[0]), arguments[2]) if reduction is LOSS_SUMS else index

    index_groups = group_by_key(range(len(jobs)), get_key)
    groups = [[jobs[index] for index in indices] for indices in index_groups]
    stacked_results = engine.reduce_jobs([_stack_jobs(group) for group in groups], batch)
    results: dict[int, Any] = {}
    for indices, group, result in zip(index_groups, groups, stacked_results, strict=True):
        results.update(zip(indices, _unstack_result(group, result), strict=True))
    return [results[index] for index in range(len(jobs))]


def _stack_jobs(jobs: list[Job]) -> Job:
    if len(jobs) == 1:
        return jobs[0]
    operator, _, loss = jobs[0].arguments
    models = np.concatenate([job.arguments[1] for job in jobs])
    return jobs[0]._replace(arguments=(operator, models, loss))


def _unstack_result(jobs: list[Job], result: Any) -> list[Any]:
    if len(jobs) == 1 or result is None:
        return [result] * len(jobs)
    losses, gradients, weight_sum = result
    bounds = np.cumsum([len(job.arguments[1]) for job in jobs[:-1]])
    pairs = zip(np.split(losses, bounds), np.split(gradients, bounds), strict=True)
    return [(*pair, weight_sum) for pair in pairs]
