"""Cell statistics against pandas, and the search for crosses."""

import functools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlearn.backends.specs import FOLD_BITS, Position
from distlearn.feature_learning import crosses
from distlearn.feature_learning.cross_search import CrossSearch
from distlearn.feature_learning.crosses import CellTable, Cross, merge_cell_sums
from distlearn.feature_learning.encoder import assign_folds

CROSS = Cross(np.array([2, 0]), np.array([1, 0.5]), pseudocount=1.5)
SCALES = np.float32([1, 2, 3])


def draw_rows(rng, row_count, level_count):
    """Return positions and folds, and a frame of the folds and of the bins of `CROSS`."""
    positions = rng.uniform(0, level_count, (row_count, 3))
    is_special = rng.random(positions.shape) < 0.2
    positions[is_special] = rng.choice(list(Position), is_special.sum())
    folds = rng.integers(2**FOLD_BITS, size=row_count, dtype=np.uint32)
    columns = positions[:, CROSS.variables]
    bins = np.where(columns < 0, columns, np.floor(columns * CROSS.scales))
    return positions, folds, pd.DataFrame(bins, columns=["a", "b"]).assign(fold=folds)


def lookup_group_sums(frame, terms, queries, keys):
    sums = frame.join(pd.DataFrame(terms.astype(float))).groupby(keys)[[0, 1, 2]].sum()
    return queries.join(sums, on=keys)[[0, 1, 2]].fillna(0).to_numpy()


@given(
    seed=st.integers(0, 1000),
    row_count=st.sampled_from([0, 1, 2, 30, 400]),
    level_count=st.sampled_from([1, 4, 25]),
    block_count=st.integers(1, 4),
)
def test_cell_statistics_match_groupby(seed, row_count, level_count, block_count):
    rng = np.random.default_rng(seed)
    positions, folds, frame = draw_rows(rng, row_count, level_count)
    terms = np.c_[rng.uniform(0.5, 2, row_count), rng.normal(size=(row_count, 2))].astype("f4")
    blocks = np.array_split(np.arange(row_count), block_count)
    block_sums = (CROSS.sum_rows(positions[rows], folds[rows], terms[rows]) for rows in blocks)
    table = CellTable(CROSS, *functools.reduce(merge_cell_sums, block_sums), SCALES)

    query_positions, query_folds, queries = draw_rows(rng, 100, level_count + 1)
    totals = lookup_group_sums(frame, terms, queries, ["a", "b"])
    other_folds = totals - lookup_group_sums(frame, terms, queries, ["a", "b", "fold"])
    for actual, sums in [
        (table.compute_statistics(query_positions, query_folds), other_folds),
        (table.merged.compute_statistics(query_positions, None), totals),
    ]:
        expected = np.c_[np.log1p(sums[:, 0]), sums[:, 1:] / (sums[:, :1] + CROSS.pseudocount)]
        np.testing.assert_allclose(actual, expected * SCALES, atol=1e-4)


def test_truncated_table_is_independent_of_merge_order(monkeypatch):
    monkeypatch.setattr(crosses, "MAX_ENTRIES", 50)
    rng = np.random.default_rng(0)
    parts = [CROSS.sum_rows(*draw_rows(rng, 200, 10)[:2], np.ones((200, 1))) for _ in range(4)]
    expected = pd.concat(pd.Series(sums[:, 0], keys) for keys, sums in parts).groupby(level=0).sum()
    for order in parts, parts[::-1]:
        keys, sums = functools.reduce(merge_cell_sums, order)
        assert keys.tolist() == expected.index[:50].tolist()
        assert sums[:, 0].tolist() == expected.iloc[:50].tolist()


def test_folds_are_balanced_and_keep_equal_rows_together():
    X = np.random.default_rng(0).normal(size=(4000, 3)).astype(np.float32)
    folds = assign_folds(X)
    assert np.bincount(folds) == pytest.approx(np.full(2**FOLD_BITS, 500), rel=0.15)
    np.testing.assert_array_equal(assign_folds(X[::-1].astype(float)), folds[::-1])


@pytest.fixture(scope="module")
def search():
    """Three numbers and three categories."""
    rng = np.random.default_rng(0)
    positions = np.c_[rng.uniform(0, 255, (6000, 3)), rng.integers(20, size=(6000, 3))]
    return CrossSearch(positions, np.arange(6) >= 3, 60_000)


@pytest.mark.parametrize("variables", [[3, 5], [1, 4]], ids=["categories", "number"])
def test_search_finds_planted_cross(search, variables):
    rng = np.random.default_rng(1)
    cells = (search.positions / [16, 16, 16, 1, 1, 1]).astype(int)[:, variables]
    residuals = rng.normal(size=(20, 20))[*cells.T] + rng.normal(size=len(cells))
    best, *_ = found = search.find_crosses(residuals, 3)
    assert sorted(best.variables) == variables
    assert len(found) <= 3


@pytest.mark.parametrize("distribution", ["standard_normal", "standard_cauchy", "constant"])
@pytest.mark.parametrize("seed", range(2))
def test_search_finds_no_cross_in_noise(search, distribution, seed):
    draw_residuals = getattr(np.random.default_rng(seed), distribution, np.ones)
    assert search.find_crosses(draw_residuals(6000), 4) == []


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_interaction_without_main_effects(search, seed):
    rng = np.random.default_rng(seed)
    effects = rng.normal(size=(20, 20))
    effects -= effects.mean(axis=0)
    effects -= effects.mean(axis=1, keepdims=True)
    residuals = effects[*search.positions[:, [3, 5]].T.astype(int)] + rng.normal(0, 0.3, 6000)
    assert sorted(search.find_crosses(residuals, 1)[0].variables) == [3, 5]
