"""Row selectors that are built from other selectors or from explicit indices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from distlearn.data.block import Block
from distlearn.data.sampling import RowSelector
from distlearn.utils.types import IntArray


@dataclass(frozen=True)
class SubsetUnion:
    """The union of disjoint subsets."""

    parts: tuple[RowSelector, ...]

    @property
    def fraction(self) -> float:
        return sum(part.fraction for part in self.parts)

    def compute_block_mask(self, block: Block) -> NDArray[np.bool_]:
        return np.logical_or.reduce([part.compute_block_mask(block) for part in self.parts])

    def intersect_parts(self, other: RowSelector) -> SubsetUnion:
        return SubsetUnion(tuple(SubsetIntersection(part, other) for part in self.parts))


@dataclass(frozen=True)
class SubsetIntersection:
    """The intersection of two statistically independent subsets."""

    first: RowSelector
    second: RowSelector

    @property
    def fraction(self) -> float:
        return self.first.fraction * self.second.fraction

    def compute_block_mask(self, block: Block) -> NDArray[np.bool_]:
        return self.first.compute_block_mask(block) & self.second.compute_block_mask(block)


class IndexSubset:
    """The rows at `indices`, as a bitmap over `row_count` rows."""

    def __init__(self, indices: IntArray, row_count: int) -> None:
        counts = np.bincount(np.arange(row_count)[indices], minlength=row_count)
        if counts.max() != 1:
            raise ValueError("Each side of a split in cv must have some rows, and none twice.")
        self.bits = np.packbits(counts)
        self.fraction = float(counts.mean())

    def compute_block_mask(self, block: Block) -> NDArray[np.bool_]:
        byte_index, bit_index = divmod(block.start, 8)
        bits = np.unpackbits(self.bits[byte_index:], count=bit_index + block.row_count)
        return bits[bit_index:].view(bool)
