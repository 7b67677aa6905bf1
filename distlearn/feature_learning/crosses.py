"""Cross-fitted statistics of the cells of feature crosses, such as route × time of day.

A network learns smooth structure quickly, but needs many epochs to memorize what the few rows of a
cell have in common. One pass sums it instead, and the network learns how far to trust the sums.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.backends.specs import FOLD_BITS
from distlearn.utils.types import FloatArray, IntArray

# Of one table. Beyond it, the cells with the highest keys are dropped, which is a uniform sample.
MAX_ENTRIES = 3 * 2**19
ENTRIES_PER_BUCKET = 2

type CellSums = tuple[Any, FloatArray]
"""Sorted keys, and for each the summed weight followed by the weighted sums."""


class Cross(NamedTuple):
    """A cell is a combination of bins, each the integer part of a position times its scale."""

    variables: IntArray
    scales: FloatArray
    pseudocount: float  # the rows at the overall mean toward which a cell's mean is shrunk

    def sum_rows(self, positions: FloatArray, folds: IntArray, terms: FloatArray) -> CellSums:
        return cpu.sum_by_key(cpu.hash_cells(positions, self.variables, self.scales) | folds, terms)


def merge_cell_sums(left: CellSums, right: CellSums) -> CellSums:
    keys, sums = cpu.sum_by_key(*map(np.concatenate, zip(left, right, strict=True)))
    return keys[:MAX_ENTRIES], sums[:MAX_ENTRIES]


@dataclass(frozen=True, eq=False)
class CellTable:
    """If it `has_folds`, keys end in a fold, and a row gets the statistics of the other folds."""

    cross: Cross
    keys: Any
    sums: FloatArray
    scales: FloatArray  # of the statistics
    has_folds: bool = True

    def __reduce__(self) -> tuple[Any, ...]:  # without the cached properties
        return CellTable, (self.cross, self.keys, self.sums, self.scales, self.has_folds)

    @cached_property
    def bucket_starts(self) -> Any:
        count = len(self.keys) // ENTRIES_PER_BUCKET + 1
        buckets = (self.keys >> FOLD_BITS).astype(np.int64) * count >> 32 - FOLD_BITS
        return np.r_[0, np.bincount(buckets, minlength=count).cumsum()].astype(np.uint32)

    @cached_property
    def merged(self) -> CellTable:
        """The table for new rows, which uses all folds."""
        if not self.has_folds:
            return self
        keys, sums = cpu.sum_by_key(self.keys >> FOLD_BITS << FOLD_BITS, self.sums)
        return replace(self, keys=keys, sums=sums, has_folds=False)

    def compute_statistics(self, positions: FloatArray, folds: IntArray | None) -> FloatArray:
        """Return the logarithm of the weight, and the shrunk means. An empty cell gives zeros."""
        queries = cpu.hash_cells(positions, self.cross.variables, self.cross.scales)
        if self.has_folds:
            queries |= folds
        table = self.keys, self.sums, self.bucket_starts
        statistics = cpu.gather_cell_sums(table, queries, self.has_folds)
        weights = statistics[:, 0].copy()
        statistics /= (weights + np.float32(self.cross.pseudocount))[:, None]
        statistics[:, 0] = np.log1p(weights)
        statistics *= self.scales
        return statistics
