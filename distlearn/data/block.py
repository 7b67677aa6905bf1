"""A block: aligned rows of X, y, weights, groups and offsets, in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from distlearn.data.tables import Table
from distlearn.utils.buffers import allocate_scratch_array
from distlearn.utils.types import Matrix


class Block(NamedTuple):
    X: Matrix
    y: Any = None
    sample_weight: Any = None
    start: int = 0  # the first row's index in the dataset; `take_rows` resets it
    groups: Any = None  # a uint64 per row; rows with equal values stay together in every split
    offset: Any = None  # is added to the raw predictions; blocks prepared for training have none

    @property
    def row_count(self) -> int:
        return self.X.shape[0]

    @property
    def arrays(self) -> dict[str, Any]:
        """The fields that have a value for each row, by name."""
        fields = self._asdict().items()
        return {name: value for name, value in fields if name != "start" and value is not None}

    def take_rows(self, rows: Any) -> Block:
        """Return the rows selected by a slice or an index array."""
        return Block(**{name: _take_rows(array, rows) for name, array in self.arrays.items()})


def _take_rows(array: Any, rows: Any) -> Any:
    if isinstance(array, np.ndarray) and array.flags.c_contiguous and not isinstance(rows, slice):
        # Several times faster than indexing, on narrow rows. The default mode would copy twice.
        out = allocate_scratch_array((len(rows), *array.shape[1:]), array.dtype)
        return array.take(rows, axis=0, out=out, mode="wrap")
    return array[rows]


def to_dense(matrix: Matrix) -> Any:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def concatenate_arrays(arrays: Sequence[Any], axis: int = 0) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    if isinstance(arrays[0], Table):
        return Table.from_tables(arrays)
    if any(map(sparse.issparse, arrays)):
        return (sparse.hstack if axis else sparse.vstack)(arrays, format="csr")
    return np.concatenate(arrays, axis)


def concatenate_blocks(*blocks: Block) -> Block:
    parts = {name: [getattr(block, name) for block in blocks] for name in blocks[0].arrays}
    return Block(**{name: concatenate_arrays(arrays) for name, arrays in parts.items()})
