"""Row selection: samples and batches follow from row indices, and splits from row hashes."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_random_state
lazy import pandas as pd

from distlearn.data.block import Block
from distlearn.data.tables import Table
from distlearn.utils.buffers import allocate_scratch_array
from distlearn.utils.partitions import generate_slices
from distlearn.utils.types import FloatArray, IntArray, Matrix, Seed

type HashArray = NDArray[np.uint64]

# Irrational fractions of 2⁶⁴. Their multiples form independent low-discrepancy sequences.
BATCH_STRIDE = 0x9E3779B97F4A7C15
SAMPLING_STRIDE = 0xBB67AE8584CAA73B
VALIDATION_STRIDE = 0xA54FF53A5F1D36F1
RESERVOIR_STRIDE = 0x510E527FADE682D1

# Added to a seed below 2³¹, so that splits for different purposes are independent.
EARLY_STOPPING_SALT, FOLD_SALT, CROSS_FIT_SALT = 1 << 32, 2 << 32, 3 << 32

# A driver sample comes from this many row ranges, so it reads a bounded number of chunks.
WINDOW_COUNT = 128
MIN_WINDOW_ROWS = 8192

# Rows are hashed in tiles of this many values, whose temporaries stay in the cache.
HASH_TILE_SIZE = 8192


def draw_seed(random_state: Seed) -> int:
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state) % 2**31
    return int(check_random_state(random_state).randint(2**31))


def generate_row_uniforms(
    start: int, count: int, seed: int, stride: int = BATCH_STRIDE
) -> FloatArray:
    """Return a Weyl sequence in [0, 1). Any range of row indices covers the interval evenly."""
    return (_generate_fixed_point(start, count, seed, stride) >> 11).view(np.int64) * 2.0**-53


def _generate_fixed_point(start: int, count: int, seed: int, stride: int, offset: int = 0) -> Any:
    """Return the sequence minus `offset` in units of 2⁻⁶⁴, where overflow takes the modulus."""
    first = (start * stride + seed * 0xD1342543DE82EF95 - offset) % 2**64
    # An outer sum of two short sequences writes the output only once.
    fine = np.arange(min(count, 4096) or 1, dtype=np.uint64) * np.uint64(stride)
    coarse = np.arange(0, count, len(fine), dtype=np.uint64) * np.uint64(stride) + np.uint64(first)
    out = allocate_scratch_array((len(coarse), len(fine)), np.uint64)
    return np.add.outer(coarse, fine, out=out).ravel()[:count]


def hash_rows(X: Matrix) -> HashArray:
    """Return a hash of each row's values, which is the same on every machine.

    It does not depend on the dtype, on sparse or dense storage, on the sign of zero or on the
    payload of NaN. It is a multilinear hash of the float64 bits, followed by `mix_bits`.
    """
    if isinstance(X, Table):  # the input of a transformer that does its own encoding
        hashes = pd.util.hash_pandas_object(X.frame.to_pandas(), index=False, categorize=False)
        return mix_bits(hashes.to_numpy())
    if sparse.issparse(X):
        X = X.tocsr()
        totals = np.zeros(len(X.data) + 1, np.uint64)
        np.cumsum(_fold_bits(X.data) * (mix_bits(X.indices) | 1), out=totals[1:])
        return mix_bits(np.diff(totals[X.indptr]))
    multipliers, sums = mix_bits(np.arange(X.shape[1])) | 1, np.empty(len(X), np.uint64)
    for rows in generate_slices(len(X), HASH_TILE_SIZE // max(X.shape[1], 1) + 1):
        np.matmul(_fold_bits(X[rows]), multipliers, out=sums[rows])
    return mix_bits(sums)


def _fold_bits(values: Any) -> HashArray:
    """Return canonical float64 bits, with the high word folded in: the low one is often zero."""
    values = np.add(values, 0.0, dtype=np.float64)  # -0.0 + 0.0 is 0.0
    bits = values.view(np.uint64)
    bits[np.isnan(values)] = 0x7FF8 << 48
    bits ^= bits >> 32
    return bits


def mix_bits(values: Any) -> HashArray:
    """Return a pseudorandom bijection of 64-bit integers: the output function of SplitMix64."""
    bits = values.astype(np.uint64)
    bits += np.uint64(BATCH_STRIDE)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits ^= bits >> shift
        bits *= np.uint64(multiplier)
    bits ^= bits >> 31
    return bits


def hash_groups(groups: Any, start: int) -> HashArray:
    """Return a hash of each group label. The first is that of row `start`."""
    if (missing := np.flatnonzero(pd.isna(groups))).size:
        raise ValueError(f"groups has a missing value in row {start + missing[0]}.")
    labels = groups if groups.dtype.kind in "biufmM" else groups.astype(object)
    return mix_bits(pd.util.hash_array(labels))


def compute_split_keys(block: Block) -> HashArray:
    """Return a key for each row. No split separates rows with equal keys."""
    return hash_rows(block.X) if block.groups is None else block.groups


def generate_split_uniforms(block: Block, seed: int = 0) -> FloatArray:
    """Return a uniform in [0, 1) for each row, from its group, or without groups from its inputs.

    Different seeds give independent splits.
    """
    # Multiply-shift hashing suffices, because the keys are mixed already.
    bits = compute_split_keys(block) * _generate_multiplier(seed)
    return (bits >> 11).view(np.int64) * 2.0**-53


@functools.lru_cache
def _generate_multiplier(seed: int) -> np.uint64:
    return mix_bits(np.array([seed]))[0] | 1


class RowSelector(Hashable, Protocol):
    """A subset of the rows that is determined by their indices or their split keys."""

    @property
    def fraction(self) -> float: ...

    def compute_block_mask(self, block: Block) -> NDArray[np.bool_]: ...


class RowSubset(NamedTuple):
    """The rows, or blocks, whose uniform lies in [low, high): a stratified sample."""

    low: float = 0.0
    high: float = 1.0
    seed: int = 0
    stride: int = BATCH_STRIDE

    @property
    def fraction(self) -> float:
        return self.high - self.low

    def compute_mask(self, start: int, count: int) -> NDArray[np.bool_]:
        low, high = (math.ceil(bound * 2**53) << 11 for bound in (self.low, self.high))
        return _generate_fixed_point(start, count, self.seed, self.stride, low) < high - low

    def compute_block_mask(self, block: Block) -> NDArray[np.bool_]:
        return self.compute_mask(block.start, block.row_count)


ALL_ROWS = RowSubset()


def draw_sample_indices(row_count: int, size: int, seed: int) -> IntArray:
    """Return `size` sorted row indices from across the data, or all if there are no more."""
    if row_count <= size:
        return np.arange(row_count)
    window_rows = max(MIN_WINDOW_ROWS, -(-size // WINDOW_COUNT))
    covered = min(row_count, WINDOW_COUNT * window_rows)
    rng = np.random.default_rng(seed)
    strata = np.arange(size + 1) * covered // size
    indices = rng.integers(strata[:-1], strata[1:])
    skipped = (
        (np.arange(WINDOW_COUNT) + rng.random(WINDOW_COUNT)) / WINDOW_COUNT * (row_count - covered)
    )
    return indices + skipped.astype(int)[indices // window_rows]


def draw_importance_sample(importance: FloatArray, size: int) -> tuple[IntArray, FloatArray]:
    """Return about `size` indices, drawn in proportion to `importance`, and their probabilities."""
    probabilities = (importance > 0).astype(float)
    if probabilities.sum() > size:
        # Probability in excess of 1 is redistributed to the other rows.
        probabilities = importance * (size / importance.sum())
        for _ in range(8):
            is_certain = probabilities >= 1
            probabilities *= max(
                1, (size - is_certain.sum()) / max(probabilities[~is_certain].sum(), 1)
            )
        probabilities = np.minimum(probabilities, 1)
    uniforms = generate_row_uniforms(
        1, len(probabilities), 0, SAMPLING_STRIDE
    )  # that of index 0 is 0
    indices = np.flatnonzero(uniforms < probabilities)
    return indices, probabilities[indices]
