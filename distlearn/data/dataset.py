"""X, y, weights and groups, split into the same blocks of rows, with a task to load each block."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, Literal, Self

import numpy as np
from scipy import sparse
lazy from dask.highlevelgraph import HighLevelGraph
lazy from dask.task_spec import Task, TaskRef

from distlearn.data import layout
from distlearn.data.block import Block
from distlearn.data.cubes import Cube
from distlearn.data.inputs import (
    convert_input,
    convert_table_to_array,
    convert_to_array,
    estimate_row_bytes,
    resolve_chunk_sizes,
)
from distlearn.data.sampling import hash_groups, hash_rows, mix_bits
from distlearn.data.slicing import (
    build_chunk_slicer,
    build_constant,
    build_direct_slicer,
    is_lazy,
    is_read_by_chunk,
)
from distlearn.data.tables import LazyTable, Table
from distlearn.data.values import check_targets_present, load_into_memory
from distlearn.utils.partitions import split_by_size
from distlearn.utils.types import ArrayLike, Matrix

type RowEncoder = Callable[..., Matrix]
"""Maps raw rows of X, the index of the first one and any `groups` to a validated matrix."""

type KeySource = Literal["inputs", "index"] | None
"""What blocks hash into their `groups` if the dataset has none."""


class BlockedDataset:
    """With `keep_chunks`, the blocks of a lazy X are its row chunks; otherwise they are resized.

    If X is a table, blocks hold `Table`s until they are encoded, and `example` has its columns.
    """

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike = None,
        sample_weight: ArrayLike = None,
        keep_chunks: bool = False,
        groups: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> None:
        X, _ = convert_input(X)
        self.cube = X if isinstance(X, Cube) and not X.is_flat else None
        if self.cube:
            y = None if y is None else self.cube.select_targets(y)
            sample_weight = self.cube.select_values(sample_weight, "sample_weight")
            groups = self.cube.select_values(groups, "groups")
            offset = self.cube.select_values(offset, "offset")
        self.example: Table | None = X[:0] if isinstance(X, Table) else None
        if isinstance(X, LazyTable):
            X, self.example = X.build_partitions(), X.example
        self.is_lazy = is_lazy(X)
        self.encode_rows: RowEncoder | None = None
        self.key_source: KeySource = None
        self.validation: BlockedDataset | None = None  # the rows of X_val
        self.target_names: list[Any] | None
        y, self.target_names = (None, None) if y is None else convert_input(y)
        y = convert_table_to_array(y)
        arrays: list[Any] = [
            y,
            *(a if a is None else convert_to_array(a) for a in (sample_weight, groups, offset)),
        ]
        if not self.is_lazy:
            arrays = [load_into_memory(a.compute()) if is_lazy(a) else a for a in arrays]
        self.X, y, sample_weight, groups, offset = resolve_chunk_sizes(X, *arrays)
        if self.X.ndim == 0:
            raise ValueError(f"X must be an array with rows; got {self.X!r:.100}.")
        self.row_count: int = self.X.shape[0]
        if self.row_count == 0:
            raise ValueError(f"X has no rows (shape={self.X.shape}).")
        self.y = _validate_length(y, "y", self.row_count)
        self.sample_weight = validate_row_values(sample_weight, "sample_weight", self.row_count)
        self.offset = validate_row_values(offset, "offset", self.row_count)
        self.groups = _validate_length(groups, "groups", self.row_count)
        if groups is not None and groups.shape[1:] not in [(), (1,)]:
            raise ValueError(f"groups must have one label per row; got shape {groups.shape}.")
        self.row_bytes = estimate_row_bytes(self.X)
        self.input_row_bytes = self.row_bytes  # of the model inputs, which a schema may widen
        self.bounds = [0, *itertools.accumulate(self._compute_block_sizes(keep_chunks))]

    def _compute_block_sizes(self, keep_chunks: bool) -> list[int]:
        target_size = layout.select_block_row_count(self.row_count, self.row_bytes)
        if not self.is_lazy:
            return split_by_size(self.row_count, target_size)
        if keep_chunks:
            return [size for size in self.X.chunks[0] if size]
        return layout.compute_block_sizes(self.X.chunks[0], target_size)

    @property
    def block_count(self) -> int:
        return len(self.bounds) - 1

    def attach_encoder(self, encode_rows: RowEncoder, row_bytes: float = 0) -> Self:
        """Return a copy whose X is validated by `encode_rows`, and not by `prepare`.

        If the encoded rows have more `row_bytes` than X, the blocks get fewer rows.
        """
        dataset = copy.copy(self)
        dataset.encode_rows = encode_rows
        if row_bytes > self.row_bytes:
            dataset.row_bytes = dataset.input_row_bytes = row_bytes
            dataset.bounds = [0, *itertools.accumulate(dataset._compute_block_sizes(False))]
        return dataset

    def attach_split_keys(self, key_source: KeySource) -> Self:
        """Return a copy whose blocks all have `groups`, so that no split hashes them again."""
        dataset = copy.copy(self)
        dataset.key_source = key_source
        return dataset

    def drop_inputs(self) -> BlockedDataset:
        """Return a dataset of y, weights and offsets, whose X has no columns and costs no read."""
        dataset = BlockedDataset(self.y, sample_weight=self.sample_weight, offset=self.offset)
        dataset.X, dataset.y, dataset.target_names = None, dataset.X, self.target_names
        return dataset

    def build_load_tasks(
        self, prepare: Callable[[Block], Block]
    ) -> tuple[list[Task], dict[Any, Any], dict[str, dict[Any, Any]]]:
        """Return an unnamed task per block that loads and prepares it, and the graph they need.

        The third item holds the graph's Dask annotations: for each name, the values by key.
        """
        max_size = int(np.diff(self.bounds).max())
        arrays = [self.X, self.y, self.sample_weight, self.groups, self.offset]
        by_chunk = [is_read_by_chunk(a, max_size, max_size * self.row_bytes) for a in arrays]
        graph, annotations = _optimize_together(list(itertools.compress(arrays, by_chunk)))
        slicers = [
            (build_chunk_slicer if is_chunked else build_direct_slicer)(array)
            for array, is_chunked in zip(arrays, by_chunk, strict=True)
        ]
        encode_rows = self.encode_rows
        if encode_rows and graph:  # a schema can be large
            constant = build_constant(encode_rows)
            graph, encode_rows = graph | constant.dask, TaskRef(constant.key)
        steps = prepare, encode_rows, self.target_names, self.key_source
        return (
            [
                Task(None, _load_block, *steps, start, *(slicer(start, stop) for slicer in slicers))
                for start, stop in itertools.pairwise(self.bounds)
            ],
            graph,
            annotations,
        )


def validate_row_values(array: ArrayLike, name: str, row_count: int) -> ArrayLike:
    """Return None, or `array` with one number per row. A scalar applies to all rows."""
    if array is not None and array.ndim == 0:
        return np.broadcast_to(np.asarray(array), row_count)
    if _validate_length(array, name, row_count) is not None and array.ndim != 1:
        raise ValueError(f"{name} must have one dimension; got {array.shape}.")
    return array


def _validate_length(array: ArrayLike, name: str, row_count: int) -> ArrayLike:
    if sparse.issparse(array):
        raise TypeError(f"{name} must be dense, not sparse.")
    if array is not None and array.shape[:1] != (row_count,):
        raise ValueError(
            f"X and {name} have inconsistent lengths: X has {row_count} rows, "
            f"but {name} has shape {array.shape}."
        )
    return array


def _optimize_together(arrays: list[ArrayLike]) -> tuple[dict[Any, Any], dict[str, dict[Any, Any]]]:
    """Return one graph for all `arrays`, in which shared work occurs once, and its annotations."""
    if not arrays:
        return {}, {}
    graph = HighLevelGraph.from_collections("blocks", {}, arrays)
    if not (annotations := _collect_annotations(graph)):  # task fusion would drop them
        graph = arrays[0].__dask_optimize__(graph, [array.__dask_keys__() for array in arrays])
    return dict(graph), annotations


def _collect_annotations(graph: Any) -> dict[str, dict[Any, Any]]:
    annotations: dict[str, dict[Any, Any]] = {}
    for layer in getattr(graph, "layers", {}).values():
        for name, value in (layer.annotations or {}).items():
            values = {key: value(key) if callable(value) else value for key in layer}
            annotations.setdefault(name, {}).update(values)
    return annotations


def _load_block(
    prepare: Callable[[Block], Block],
    encode_rows: RowEncoder | None,
    target_names: list[Any] | None,
    key_source: KeySource,
    start: int,
    X: Any,
    y: Any,
    sample_weight: Any,
    groups: Any,
    offset: Any,
) -> Block:
    if target_names is not None:
        check_targets_present(y, start, target_names)
    if groups is not None:
        groups = hash_groups(groups.ravel(), start)
    elif key_source == "index":
        groups = mix_bits(np.arange(start, start + X.shape[0]))
    block = Block(X, y, sample_weight, start, groups, offset)
    if X is not None and encode_rows is None:
        block = prepare(block)
    else:
        block = prepare(block._replace(X=np.empty(((y if X is None else X).shape[0], 0))))
    if encode_rows:
        options = {} if groups is None else {"groups": groups}
        block = block._replace(X=encode_rows(X, start, **options))
    return block._replace(groups=hash_rows(block.X)) if key_source and groups is None else block
