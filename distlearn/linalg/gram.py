"""Products of a matrix with its transpose, in tiles that local threads compute in parallel."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from distlearn.utils.buffers import allocate_scratch_array
from distlearn.utils.partitions import compute_spans, split_by_count, split_by_size
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import FloatArray

CACHED_VALUE_COUNT = 2**18
# A product of two bands must reach the speed of BLAS, yet leave tiles for the other threads.
MIN_BAND_SIZE, MAX_BAND_SIZE, TARGET_BAND_COUNT = 256, 768, 2


def map_row_slices(function: Callable[[slice], object], matrix: FloatArray) -> None:
    """Call `function` in parallel on slices of `matrix`'s rows that fit in the cache."""
    sizes = split_by_size(len(matrix), max(CACHED_VALUE_COUNT // matrix.shape[1], 64))
    map_in_threads(function, itertools.starmap(slice, compute_spans(sizes)))


def multiply_matrices(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return left @ right, in a buffer that causes few page faults."""
    out = allocate_scratch_array((len(left), right.shape[1]), left.dtype)
    return np.matmul(left, right, out=out)


def compute_gram_matrix(vectors: FloatArray) -> FloatArray:
    """Return vectors @ vectorsᵀ."""
    return _assemble_tiles(len(vectors), vectors.dtype, lambda _, a, b: vectors[a] @ vectors[b].T)


class PackedSymmetricMatrix:
    """The tiles on and above the diagonal, stored consecutively in the flat array `values`."""

    def __init__(self, size: int, values: FloatArray | None = None) -> None:
        self.size, self.bands = size, _list_tile_bands(size)
        shapes = [(a.stop - a.start, b.stop - b.start) for a, b in self.bands]
        spans = compute_spans(map(math.prod, shapes))
        if values is None:
            values = allocate_scratch_array((spans[-1][1],), float)
            values.fill(0)
        self.values = values
        pairs = zip(spans, shapes, strict=True)
        self.tiles = [values[start:stop].reshape(shape) for (start, stop), shape in pairs]

    def add_tiles(self, compute_tile: Callable[[slice, slice], FloatArray]) -> None:
        def add_tile(index: int) -> None:
            self.tiles[index] += compute_tile(*self.bands[index])

        map_in_threads(add_tile, range(len(self.tiles)))

    def to_dense(self, dtype: np.typing.DTypeLike) -> FloatArray:
        return _assemble_tiles(self.size, dtype, lambda index, *_: self.tiles[index])


def _list_tile_bands(size: int) -> list[tuple[slice, slice]]:
    """Return each tile's rows and columns. Diagonal tiles are the cheapest, so they come last."""
    count = max(math.ceil(size / MAX_BAND_SIZE), min(size // MIN_BAND_SIZE, TARGET_BAND_COUNT), 1)
    bands = [slice(*span) for span in compute_spans(split_by_count(size, count))]
    return [*itertools.combinations(bands, 2), *zip(bands, bands, strict=True)]


def _assemble_tiles(
    size: int, dtype: np.typing.DTypeLike, get_tile: Callable[[int, slice, slice], FloatArray]
) -> FloatArray:
    matrix, bands = allocate_scratch_array((size, size), dtype), _list_tile_bands(size)

    def write_tile(index: int) -> None:
        rows, columns = bands[index]
        matrix[rows, columns] = tile = get_tile(index, rows, columns)
        if rows != columns:
            matrix[columns, rows] = tile.T

    map_in_threads(write_tile, range(len(bands)))
    return matrix
