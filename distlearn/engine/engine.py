"""Map-reduce over blocks of rows."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
lazy from dask.task_spec import Task, TaskRef

from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.dataset import BlockedDataset
from distlearn.data.layout import BLOCK_BYTES
from distlearn.data.sampling import ALL_ROWS, RowSelector, RowSubset
from distlearn.engine import tree
from distlearn.engine.block_groups import (
    ResidentBlocks,
    StreamedBlocks,
    add_dependencies,
    build_tasks,
)
from distlearn.engine.cache import ReductionCache, StateFile, compute_checksum
from distlearn.engine.jobs import fuse_jobs
from distlearn.engine.reduction import FAN_IN, Broadcast, Job, Reduction, Scan
from distlearn.engine.runners import Graph, select_runner
from distlearn.engine.shuffle import Shard, permute_rows, select_shard_rows
from distlearn.utils.reporting import logger
from distlearn.utils.threads import limit_blas_threads
from distlearn.utils.types import IntArray

# With this many blocks a batch is a set of whole blocks, so a pass reads each of them once. With
# fewer it is a subset of every block's rows, which keeps all workers busy and ignores row order.
MIN_BLOCKS_FOR_BLOCK_BATCHES = 64

# A scan submits this many blocks at a time, or idle workers would load all the others ahead of it.
# Its state returns to the driver between windows.
SCAN_WINDOW = 16

# The scheduler copies arguments to each task. Beyond this total, an extra task is faster.
MAX_COPIED_BYTES = 4 * 2**20


class Engine:
    """Runs functions over the blocks of `rows`, each first passed through `prepare`.

    Lazy rows use Dask's current scheduler. If they will be `reused` and they fit, they stay
    resident until the engine is closed. Rows that are already in memory use local threads.
    """

    def __init__(
        self,
        rows: BlockedDataset,
        prepare: Callable[[Block], Block] = Block._make,
        reused: bool = True,
    ) -> None:
        self.rows = rows
        self.subset: RowSelector = ALL_ROWS
        self.pass_count = 0.0  # of this view alone; drawing a sample is not counted
        self._runner = select_runner(rows.is_lazy)
        self._exit_stack = ExitStack()
        self._shared = SimpleNamespace(cache=None)  # by all views
        self._broadcast_subset = functools.cache(self._runner.broadcast_value)  # may be a bitmap
        self.resident = reused and self._fits_in_memory()
        logger.debug(
            "%d rows in %d block(s) are %s, with a %s.",
            rows.row_count,
            rows.block_count,
            "resident" if self.resident else "read in each pass",
            type(self._runner).__name__,
        )
        load_tasks, graph, self._runner.annotations = rows.build_load_tasks(prepare)
        block_source = ResidentBlocks if self.resident else StreamedBlocks
        self._blocks = block_source(self._runner, load_tasks, graph)

    def _fits_in_memory(self) -> bool:
        target_count = 0 if self.rows.y is None else np.prod(self.rows.y.shape[1:])
        byte_count = self.rows.row_count * (self.rows.row_bytes + 8 * (1 + target_count))
        return byte_count <= BLOCK_BYTES or byte_count <= self._runner.get_spare_memory()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(limit_blas_threads())
        return self

    def __exit__(self, error_type: Any = None, *_: object) -> None:
        with self._exit_stack, closing(self._runner):
            # Verify blocks that only replayed rounds used. Stale rounds can also cause divergence.
            cache = self._shared.cache
            if not cache or (error_type and not issubclass(error_type, ArithmeticError)):
                return
            if indices := sorted(cache.checksums.keys() - cache.verified_indices):
                checksums = self._run_tree(CHECKSUMS, indices, ())
                cache.verify_blocks(indices, checksums)

    @property
    def row_count(self) -> int:
        """The number of rows in this view; approximate for a subset."""
        return round(self.rows.row_count * self.subset.fraction)

    def select_rows(self, subset: RowSelector) -> Self:
        """Return a view of the same blocks that is restricted to `subset`."""
        view = copy.copy(self)
        view.subset, view.pass_count = subset, 0.0
        return view

    def broadcast_value(self, value: Any) -> Any:
        """Return a handle to pass as an argument, so that `value` is not sent in every round."""
        return self._runner.broadcast_value(value)

    def attach_cache(self, cache: ReductionCache) -> None:
        """Replay the reductions and scans that `cache` has, and store the others in it."""
        self._shared.cache = cache

    def split_batch(
        self, batch: RowSubset, whole_blocks: bool = False
    ) -> tuple[RowSubset, RowSubset]:
        """Return the subset of the blocks in `batch`, and the subset of their rows."""
        is_whole = whole_blocks or self.rows.block_count >= MIN_BLOCKS_FOR_BLOCK_BATCHES
        return (batch, ALL_ROWS) if is_whole else (ALL_ROWS, batch)

    def reduce(
        self,
        reduction: Reduction,
        *arguments: Any,
        batch: RowSubset = ALL_ROWS,
        whole_blocks: bool = False,
    ) -> Any:
        """Run `reduction` over `batch`, in a tree that depends only on the blocks.

        Returns None if `batch` selects no block.
        """
        self._count_passes(batch.fraction)
        return self._run_reduction(reduction, arguments, batch, whole_blocks)

    def reduce_jobs(self, jobs: Sequence[Job], batch: RowSubset = ALL_ROWS) -> list[Any]:
        """Return each job's result on `batch` from one read; None if `batch` selects no block."""
        self._count_passes(batch.fraction)
        # The jobs select the batch's rows themselves, because their subsets need the row indices.
        block_subset, row_subset = self.split_batch(batch)
        arguments = [
            part for job in jobs for part in (self._broadcast_subset(job.subset), *job.arguments)
        ]
        results = self._run_reduction(
            fuse_jobs(jobs, row_subset), tuple(arguments), block_subset, True
        )
        return results or [None] * len(jobs)

    def run_on_driver[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, which makes one pass over a copy of all rows on the driver."""
        self._count_passes(1)
        return function(*arguments)

    def _count_passes(self, fraction: float) -> None:
        self.pass_count = round(self.pass_count + fraction, 12)

    def _run_reduction(
        self, reduction: Reduction, arguments: tuple[Any, ...], batch: RowSubset, whole_blocks: bool
    ) -> Any:
        block_subset, row_subset = self.split_batch(batch, whole_blocks)
        indices = np.flatnonzero(block_subset.compute_mask(0, self.rows.block_count)).tolist()
        if not indices:
            return None

        def compute_result(with_checksums: bool) -> Any:
            subsets = [self.subset, row_subset]
            step = functools.partial(_map_block, reduction.map_block, subsets, with_checksums)
            combine = functools.partial(_combine_outputs, reduction.combine_results)
            wrapped = reduction._replace(map_block=step, combine_results=combine)
            return self._run_tree(wrapped, indices, arguments)

        return self._fetch_result((reduction.key, row_subset, *arguments), indices, compute_result)

    @contextmanager
    def shuffle_rows(
        self, shards: Sequence[Shard], compute_mask: Callable[[Block], Any]
    ) -> Iterator[Callable[..., Any]]:
        """Yield a function like `reduce` whose blocks are the `shards`, and keep them in memory.

        Each holds its rows that `compute_mask` selects, in random order, with its seed as `start`.
        The function takes the handles of `broadcast_value`, and its results are not cached.
        """
        graph: Graph = {}
        load_tasks = []
        for block_indices, run in itertools.groupby(shards, lambda shard: shard.block_indices):
            groups = self._blocks.group_blocks(block_indices, one_per_group=False)
            selection = self.subset, (members := list(run)), compute_mask
            calls = ((select_shard_rows, group.blocks, *selection) for group in groups)
            graph |= (tasks := build_tasks("shuffle", calls))
            for index, shard in enumerate(members):
                load_tasks.append(Task(None, permute_rows, shard.seed, index, *map(TaskRef, tasks)))
        view = copy.copy(self)
        with self._runner.persist_temporarily():
            graph = add_dependencies(graph, self._blocks.source_graph)
            view._blocks = ResidentBlocks(self._runner, load_tasks, graph)
            indices = range(len(shards))
            yield lambda reduction, *arguments: view._run_tree(reduction, indices, arguments)

    def open_state_file(self, key: Any) -> StateFile | None:
        """Return where the checkpoint, if there is one, keeps a state that all rows determine."""
        if (cache := self._shared.cache) is None:
            return None
        self._run_reduction(ROW_COUNT, (), ALL_ROWS, True)  # stores or verifies all checksums
        return cache.open_state_file((self.subset, key))

    def take_rows(self, indices: IntArray) -> Block:
        """Return the rows at the sorted `indices`, except those outside this view."""
        counts = np.diff(indices.searchsorted(self.rows.bounds))
        return self._collect_rows(np.flatnonzero(counts).tolist(), _mask_indices, (indices,))

    def gather_rows(self, compute_mask: Callable[..., Any], *arguments: Any) -> Block:
        """Return the rows that `compute_mask(block, *arguments)` selects."""
        return self._collect_rows(range(self.rows.block_count), compute_mask, arguments)

    def scan(self, scan: Scan, state: Any, *arguments: Any, order: Iterable[int]) -> Any:
        """Update `state` with each of the blocks at the indices in `order`, and return it."""
        indices = [int(index) for index in order]
        self._count_passes(len(indices) / self.rows.block_count)
        for window in itertools.batched(indices, SCAN_WINDOW, strict=False):
            compute = functools.partial(self._run_scan, scan, window, state, arguments)
            state = self._fetch_result((scan.key, state, *arguments), window, compute)
        return state

    def _fetch_result(
        self, key: tuple[Any, ...], indices: Sequence[int], compute: Callable[[bool], Any]
    ) -> Any:
        """`compute(with_checksums)` returns a result and the checksums of its blocks."""
        if (cache := self._shared.cache) is None:
            return compute(False)[0]
        values = [part.value if isinstance(part, Broadcast) else part for part in key]
        return cache.fetch_result((self.subset, *values), indices, compute)

    def _run_scan(
        self,
        scan: Scan,
        indices: Sequence[int],
        state: Any,
        arguments: Sequence[Any],
        with_checksums: bool,
    ) -> Any:
        step = functools.partial(_map_block, scan.update_state, [self.subset], with_checksums)
        arguments = self._runner.resolve_arguments(arguments)
        graph: Graph = {}
        output: Any = state, []
        for group in self._blocks.group_blocks(indices, one_per_group=True):
            call = _advance_scan, step, group.blocks, output, *arguments
            graph |= (tasks := build_tasks(scan.key, [call]))
            output = TaskRef(*tasks)
        graph = add_dependencies(graph, self._blocks.source_graph)
        return self._runner.run_graph(graph, [output.key])[0]

    def _collect_rows(
        self, indices: Sequence[int], compute_mask: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Block:
        step = functools.partial(_filter_rows, compute_mask, self.subset)
        reduction = Reduction("sample_rows/1", step, operator.add)
        return concatenate_blocks(*self._run_tree(reduction, indices, arguments))

    def _run_tree(
        self, reduction: Reduction, indices: Sequence[int], arguments: Sequence[Any]
    ) -> Any:
        stage, step, combine, fan_in = reduction
        # A group can yield several subtrees, which is too many if results are large.
        groups = self._blocks.group_blocks(indices, one_per_group=fan_in < FAN_IN)
        arguments = list(self._runner.resolve_arguments(arguments))
        graph: Graph = {}
        for index, value in enumerate(arguments):
            if (
                isinstance(value, np.ndarray)
                and value.nbytes * (len(groups) - 1) > MAX_COPIED_BYTES
            ):
                graph |= (tasks := build_tasks("broadcast", [(np.asarray, value)]))
                arguments[index] = TaskRef(*tasks)
        sizes = (group.block_count for group in groups)
        leaves = itertools.accumulate(sizes, initial=tree.get_first_leaf(len(indices)))
        calls = (
            (_reduce_group, step, combine, leaf, group.blocks, *arguments)
            for leaf, group in zip(leaves, groups, strict=False)
        )
        level = build_tasks(stage, calls)
        independent_keys = list(itertools.compress(level, (each.is_independent for each in groups)))
        while len(level) > fan_in:
            graph |= level
            batches = itertools.batched(map(TaskRef, level), fan_in, strict=False)
            merges = ((tree.merge_subtrees, combine, *batch) for batch in batches)
            level = build_tasks(f"{stage}-combine", merges)
        graph = add_dependencies(graph | level, self._blocks.source_graph)
        parts = self._runner.run_graph(graph, list(level), independent_keys)
        return tree.finalize_reduction(combine, *parts)


def _reduce_group(
    step: Callable[..., Any], combine: tree.Combine, leaf: int, blocks: Any, *arguments: Any
) -> tree.Subtrees:
    with limit_blas_threads():
        results = (step(block, *arguments) for block in blocks)
        return tree.reduce_nodes(combine, enumerate(results, leaf))


def _advance_scan(step: Callable[..., Any], blocks: Any, previous: Any, *arguments: Any) -> Any:
    with limit_blas_threads():
        state, checksums = step(*blocks, previous[0], *arguments)
    return state, previous[1] + checksums


def _map_block(
    function: Any, subsets: list[RowSelector], with_checksum: bool, block: Block, *arguments: Any
) -> tuple[Any, list[int]]:
    checksums = _list_checksum(block) if with_checksum else []
    masks = [each.compute_block_mask(block) for each in subsets if each.fraction < 1]
    if masks:
        block = block.take_rows(np.flatnonzero(np.logical_and.reduce(masks)))
    return function(block, *arguments), checksums


def _combine_outputs(combine: tree.Combine, left: Any, right: Any) -> tuple[Any, list[int]]:
    return combine(left[0], right[0]), left[1] + right[1]


def _list_checksum(block: Block) -> list[int]:
    return [compute_checksum(block)]


def _count_rows(block: Block) -> int:
    return block.row_count


CHECKSUMS = Reduction("checksums/1", _list_checksum, operator.add)
ROW_COUNT = Reduction("row_count/1", _count_rows, operator.add)


def _filter_rows(compute_mask: Any, subset: RowSelector, block: Block, *arguments: Any) -> Any:
    mask = compute_mask(block, *arguments)
    if subset.fraction < 1:
        mask &= subset.compute_block_mask(block)
    return [block.take_rows(np.flatnonzero(mask))]


def _mask_indices(block: Block, indices: IntArray) -> Any:
    start, stop = indices.searchsorted([block.start, block.start + block.row_count])
    mask = np.zeros(block.row_count, bool)
    mask[indices[start:stop] - block.start] = True
    return mask
