"""Blocks as task arguments. Adjacent blocks are grouped, since each task costs scheduler time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

lazy from dask.optimization import cull
lazy from dask.task_spec import List, Task

from distlearn.data.block import Block
from distlearn.engine.runners import Graph, Runner
from distlearn.utils.partitions import compute_spans, split_by_count
from distlearn.utils.reporting import build_task_name

# A task cannot be interrupted or split, so it should be short.
MAX_GROUP_SIZE = 8

type LoadTasks = list[Task]  # a dataclass would import Dask to evaluate the annotation itself


class BlockGroup(NamedTuple):
    blocks: Any  # a task argument that resolves to an iterable of blocks
    block_count: int
    is_independent: bool = False  # whether it needs no data from a worker's memory


class ResidentBlocks:
    """Blocks that are loaded once and persisted by the runner."""

    def __init__(self, runner: Runner, load_tasks: LoadTasks, source_graph: Graph) -> None:
        groups = _split_into_groups(load_tasks, runner.count_task_slots())
        tasks = build_tasks("load-blocks", ((list, List(*group)) for group in groups))
        self.handles = runner.persist_groups(source_graph | tasks, list(tasks))
        self.positions = [(i, j) for i, group in enumerate(groups) for j in range(len(group))]
        self.source_graph: Graph = {}

    def group_blocks(self, indices: Sequence[int], one_per_group: bool) -> list[BlockGroup]:
        runs = itertools.groupby(indices, None if one_per_group else lambda k: self.positions[k][0])
        return [self._build_group(run) for _, run in runs]

    def _build_group(self, indices: Iterable[int]) -> BlockGroup:
        (group_index, *_), offsets = zip(*(self.positions[k] for k in indices), strict=True)
        task = Task(None, _select_blocks, self.handles[group_index], offsets)
        return BlockGroup(task, len(offsets))


@dataclass
class StreamedBlocks:
    """Blocks that each round loads again."""

    runner: Runner
    load_tasks: LoadTasks
    source_graph: Graph

    def group_blocks(self, indices: Sequence[int], one_per_group: bool) -> list[BlockGroup]:
        tasks = [self.load_tasks[index] for index in indices]
        # All dependencies of a group would be in memory at once.
        if one_per_group or any(task.dependencies for task in tasks):
            return [BlockGroup(List(task), 1, not task.dependencies) for task in tasks]
        groups = _split_into_groups(tasks, self.runner.count_task_slots())
        return [BlockGroup(_SequentialLoader(group), len(group), True) for group in groups]


@dataclass
class _SequentialLoader:
    """Hides load tasks from Dask, which would run them all before the consuming task starts."""

    load_tasks: LoadTasks

    def __iter__(self) -> Iterator[Block]:
        return (task() for task in self.load_tasks)


def _select_blocks(blocks: list[Block], offsets: tuple[int, ...]) -> list[Block]:
    return [blocks[offset] for offset in offsets]


def _split_into_groups(tasks: list[Task], slot_count: int) -> list[list[Task]]:
    """Return the fewest even groups that give all slots the same number of groups."""
    group_count = min(slot_count * -(-len(tasks) // (slot_count * MAX_GROUP_SIZE)), len(tasks))
    return [tasks[slice(*span)] for span in compute_spans(split_by_count(len(tasks), group_count))]


def build_tasks(prefix: str, calls: Iterable[tuple[Any, ...]]) -> Graph:
    """Return tasks with unique keys, which the scheduler cannot confuse with another round's."""
    name = build_task_name(prefix)
    return {(name, index): Task((name, index), *call) for index, call in enumerate(calls)}


def add_dependencies(tasks: Graph, source_graph: Graph) -> Graph:
    """Return `tasks` with the part of `source_graph` that they depend on."""
    keys = {key for task in tasks.values() for key in task.dependencies if key in source_graph}
    return cull(source_graph, list(keys))[0] | tasks
