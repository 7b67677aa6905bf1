"""Splits that keep groups and duplicate rows whole, also where there are few of them."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from distlearn.data.block import Block
from distlearn.data.sampling import generate_split_uniforms, hash_rows, mix_bits
from distlearn.data.tables import Table
from distlearn.utils.types import ArrayLike, FloatArray, IntArray, Matrix

# The relative error in the size of a part at which a split is adjusted.
MAX_IMBALANCE = 0.25

# Of `has_discrete_inputs`. A row's multiplicity is the number of other rows with its inputs.
MIN_MULTIPLICITY, HIGH_MULTIPLICITY, MAX_MULTIPLICITY = 0.25, 6, 16
MIN_DISTINCT_ROWS = 16
MAX_CHANCE_RATIO = 32
MAX_DISAGREEMENT_RATIO = 0.05
PREFILTER_COLUMNS = 4


class SplitSubset(NamedTuple):
    """The rows whose split uniform lies in [low, high), which are about `fraction` of all."""

    low: float
    high: float
    seed: int
    fraction: float

    def compute_block_mask(self, block: Block) -> NDArray[np.bool_]:
        uniforms = generate_split_uniforms(block, self.seed)
        return (self.low <= uniforms) & (uniforms < self.high)


def partition_rows(
    fractions: ArrayLike, seed: int, sample: Block | None = None, is_complete: bool = True
) -> list[SplitSubset]:
    """Return consecutive subsets, whose cumulative `fractions` lie strictly between 0 and 1.

    With a `sample`, the bounds move to its quantiles if a subset would be empty or of the wrong
    size. A subset then stays empty only if there are fewer keys than subsets; the first ones do.
    """
    bounds = cumulative = np.r_[0, fractions, 1]
    if sample is not None:
        uniforms = generate_split_uniforms(sample, seed)
        expected, actual = np.diff(bounds) * len(uniforms), np.histogram(uniforms, bounds)[0]
        sampling_error = 0 if is_complete else 4 * np.sqrt(expected)
        if (np.abs(actual - expected) > MAX_IMBALANCE * expected + sampling_error).any():
            bounds, cumulative = _select_quantiles(uniforms, fractions)
    spans = zip(itertools.pairwise(bounds.tolist()), np.diff(cumulative).tolist(), strict=True)
    return [SplitSubset(*span, seed, fraction) for span, fraction in spans]


def _select_quantiles(uniforms: FloatArray, fractions: ArrayLike) -> tuple[FloatArray, ...]:
    """Return bounds between distinct `uniforms`, and the fraction of the rows below each."""
    values, counts = np.unique(uniforms, return_counts=True)
    below = np.r_[0, counts.cumsum()] / len(uniforms)
    nearest: IntArray = ((below[:-1] + below[1:]) / 2).searchsorted(np.atleast_1d(fractions))
    offsets = np.arange(1, len(nearest) + 1)  # each subset gets a value of its own
    slack = np.maximum.accumulate(nearest - offsets).clip(0).clip(max=len(values) - offsets[-1] - 1)
    indices = np.r_[0, (slack + offsets).clip(0), len(values)]
    return np.r_[0, (values[:-1] + values[1:]) / 2, 1][indices], below[indices]


def _count_equal_rows(keys: np.ndarray) -> IntArray:
    """Return for each row the number of other rows with its key."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[inverse] - 1


def estimate_collision_probability(keys: np.ndarray) -> float:
    """Return the probability that two different rows have equal `keys`."""
    counts = np.unique_counts(keys).counts
    return float(counts @ (counts - 1) / max(len(keys) * (len(keys) - 1), 1))


def has_discrete_inputs(sample: Block, row_count: int) -> bool:
    """Return whether equal inputs among `row_count` rows are separate observations, not copies.

    New rows then repeat those inputs too, and holding out an input whole would hide a category
    from training. Copies show at least two of three signs: few rows per input, equal targets, and
    far more equal inputs than independent columns would give.
    """
    X, scale = sample.X, (row_count - 1) / max(sample.row_count - 1, 1)
    # Most data shows in a few columns that its rows are distinct.
    for columns in [X[:, :PREFILTER_COLUMNS], X] if isinstance(X, np.ndarray) else [X]:
        keys = hash_rows(columns)
        if estimate_collision_probability(keys) * (row_count - 1) < MIN_MULTIPLICITY:
            return False
    counts = _count_equal_rows(keys)
    # Clipped, so that one frequent row, such as that of zeros, does not decide for all.
    multiplicity = scale * counts.clip(max=MAX_MULTIPLICITY).mean()
    if multiplicity < MIN_MULTIPLICITY:
        return False
    if len(np.unique(keys)) < MIN_DISTINCT_ROWS:
        return True
    target_keys, is_repeated = hash_rows(sample.y), counts > 0
    agreeing_counts = _count_equal_rows(keys + mix_bits(target_keys))
    disagreement = 1 - np.mean(agreeing_counts[is_repeated] / counts[is_repeated])
    chance_disagreement = 1 - estimate_collision_probability(target_keys)
    has_equal_targets = disagreement <= MAX_DISAGREEMENT_RATIO * chance_disagreement
    if has_equal_targets == (multiplicity < HIGH_MULTIPLICITY):  # the third sign cannot decide
        return not has_equal_targets
    chance = estimate_collision_probability(hash_rows(_shuffle_columns(X)))
    return estimate_collision_probability(keys) <= MAX_CHANCE_RATIO * chance


def _shuffle_columns(X: Matrix) -> Matrix:
    """Return rows whose columns are independent, and distributed as those of X."""
    rng = np.random.default_rng(0)
    if sparse.issparse(X):
        entries = X.tocoo()
        rows = rng.integers(X.shape[0], size=entries.nnz)
        return sparse.csr_array((entries.data, (rows, entries.col)), X.shape)
    if isinstance(X, Table):
        return X.take_cells(rng.permuted(np.indices(X.shape)[0], axis=0))
    return rng.permuted(X, axis=0)


def merge_duplicate_rows(rows: Block) -> Block:
    """Return the first of each set of rows that differ only in weight, with their summed weight.

    Rows of different groups stay apart, as do those of discrete inputs, which are each a group.
    """
    keys = hash_rows(rows.X) if rows.groups is None else hash_rows(rows.X) + mix_bits(rows.groups)
    for name, array in rows.arrays.items():
        if name not in ("X", "sample_weight", "groups"):
            keys = mix_bits(keys) + hash_rows(array.reshape(rows.row_count, -1))
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if len(first_indices) == rows.row_count:
        return rows
    order = first_indices.argsort()
    weight_sums = np.bincount(inverse, rows.sample_weight)[order]
    return rows.take_rows(first_indices[order])._replace(sample_weight=weight_sums)
