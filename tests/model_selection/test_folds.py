"""The rows of each fold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlearn.data.block import Block
from distlearn.data.subsets import IndexSubset
from distlearn.model_selection.folds import build_uniform_folds

ROWS = Block(np.arange(24000.0)[:, None])


@given(st.integers(2, 9) | st.floats(0.05, 0.9), st.floats(1e-6, 2), st.integers(0, 2**31 - 1))
def test_folds_separate_validation_from_training_and_driver_sample(cv, sample_fraction, seed):
    folds = build_uniform_folds(cv, sample_fraction, seed)
    for training, validation_rows, sample_source, _ in folds:
        held_out = validation_rows.compute_block_mask(ROWS)
        np.testing.assert_array_equal(
            sum(part.compute_block_mask(ROWS) for part in training.parts), ~held_out
        )
        assert not (sample_source.compute_block_mask(ROWS) & held_out).any()
        assert held_out[:6000].mean() == pytest.approx(validation_rows.fraction, abs=0.03)
    assert sum(fold.validation.compute_block_mask(ROWS).astype(int) for fold in folds).max() == 1


@given(st.sets(st.integers(0, 39), min_size=1), st.integers(0, 39), st.integers(0, 40))
def test_index_subset_mask_is_correct_from_any_start(rows, start, count):
    stop = min(start + count, 40)
    mask = IndexSubset(np.array(list(rows)), 40).compute_block_mask(
        Block(ROWS.X[start:stop], start=start)
    )
    assert mask.tolist() == [row in rows for row in range(start, stop)]
