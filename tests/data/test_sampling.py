import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.sampling import generate_split_uniforms, hash_groups, hash_rows
from distlearn.data.tables import Table


def test_row_hash_depends_on_values_alone():
    X = np.random.default_rng(0).normal(size=(5000, 5)).astype(np.float32)
    X[X < 0], X[X > 2] = 0, np.nan
    expected = hash_rows(X)
    variants = [X.astype(float), np.asfortranarray(X), sparse.csr_array(X), X.astype(">f8")]
    variants += [np.where(X == 0, -0.0, X), np.where(np.isnan(X), -np.nan, X)]
    for variant in variants:
        np.testing.assert_array_equal(hash_rows(variant), expected)
    np.testing.assert_array_equal(hash_rows(X[::-7]), expected[::-7])
    assert hash_rows(X[:0]).shape == (0,)


def test_split_uniforms_of_a_lattice_are_distinct_uniform_and_independent():
    block = Block(np.indices([5] * 6).reshape(6, -1).T - 2.0)
    first, second = generate_split_uniforms(block), generate_split_uniforms(block, seed=1)
    assert len(np.unique(first)) == block.row_count
    assert stats.kstest(first, "uniform").pvalue > 0.001
    assert abs(np.corrcoef([first, second, first[::-1], *block.X.T])[0, 1:]).max() < 0.03


def test_table_rows_hash_by_value():
    hashes = hash_rows(Table(pd.DataFrame({"text": list("abab"), "number": [1, 1, 1, 2]})))
    assert hashes[0] == hashes[2]
    assert len(set(hashes)) == 3


@pytest.mark.parametrize("dtype", [int, float, str, object, "T", "M8[D]", ">i4"])
def test_groups_decide_split_uniforms(dtype):
    labels = np.arange(60) % 7
    block = Block(np.arange(60.0)[:, None], groups=hash_groups(labels.astype(dtype), 0))
    block = concatenate_blocks(block.take_rows(slice(14)), block.take_rows(np.arange(14, 60)))
    uniforms = generate_split_uniforms(block)
    np.testing.assert_array_equal(uniforms, uniforms[labels])
    assert len(set(uniforms)) == 7
