import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from distlearn.data.block import Block
from distlearn.data.sampling import hash_groups
from distlearn.data.splits import has_discrete_inputs, merge_duplicate_rows, partition_rows
from distlearn.data.tables import Table

RNG = np.random.default_rng(0)
MEASUREMENTS, PIXELS = RNG.normal(size=(300, 5)), RNG.integers(0, 4, (300, 30))
CODES, ATTRIBUTES = np.arange(300)[:, None], np.c_[np.arange(300), RNG.normal(size=300)]
GRID = np.indices((15, 20)).reshape(2, -1).T


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(2, 7), st.integers(0, 99))
def test_partition_covers_rows_once_and_leaves_no_part_empty(group_sizes, part_count, seed):
    labels = np.repeat(np.arange(len(group_sizes)), group_sizes)
    rows = Block(np.empty((len(labels), 0)), groups=hash_groups(labels, 0))
    parts = partition_rows(np.arange(1, part_count) / part_count, seed, rows)
    masks = np.array([part.compute_block_mask(rows) for part in parts])
    assert (masks.sum(axis=0) == 1).all()
    assert masks.any(axis=1).sum() == min(part_count, len(group_sizes))
    assert len({*zip(labels, masks.argmax(axis=0), strict=True)}) == len(group_sizes)
    np.testing.assert_allclose(masks.mean(axis=1), [part.fraction for part in parts], rtol=0.26)


@pytest.mark.parametrize(
    ("inputs", "repeat_count", "noise", "expected"),
    [
        (MEASUREMENTS, 1, 1, False),
        (MEASUREMENTS, 2, 0, False),
        (MEASUREMENTS, 3, 0.1, False),
        (MEASUREMENTS, 20, 0, False),
        (MEASUREMENTS[:, :1], 2, 0, False),
        (PIXELS, 10, 0, False),
        (CODES, 3, 1, True),
        (CODES, 20, 0, True),
        (np.eye(40), 10, 0, True),
        (GRID, 4, 1, True),
        (ATTRIBUTES, 20, 1, True),
        (MEASUREMENTS[:5], 20, 0, True),
    ],
)
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array, lambda X: Table(pd.DataFrame(X))])
def test_discrete_inputs_are_told_from_copies(inputs, repeat_count, noise, expected, convert):
    rng, indices = np.random.default_rng(0), np.tile(np.arange(len(inputs)), repeat_count)
    y = rng.normal(size=(len(inputs), 1))[indices] + noise * rng.normal(size=(len(indices), 1))
    assert has_discrete_inputs(Block(convert(inputs[indices] + 0.0), y), len(y)) == expected


def test_merging_sums_the_weights_of_copies_within_a_group():
    X, y = np.array([[3.0], [1], [3], [3], [1]]), np.array([[0.0], [0], [0], [1], [0]])
    rows = Block(X, y, np.arange(1.0, 6))
    merged = merge_duplicate_rows(rows)
    assert np.column_stack(merged[:3]).tolist() == [[3, 0, 4], [1, 0, 7], [3, 1, 4]]
    grouped = rows._replace(groups=hash_groups(np.array([0, 0, 0, 0, 1]), 0))
    assert merge_duplicate_rows(grouped).sample_weight.tolist() == [4, 2, 4, 5]
