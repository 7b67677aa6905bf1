"""Inverse square roots of positive definite matrices."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from distlearn.linalg.factors import DenseFactor, LowRankFactor, RankOneUpdateFactor


@given(st.integers(1, 12), st.integers(0, 9))
def test_factors_invert_their_matrix(row_count, seed):
    rng = np.random.default_rng(seed)
    rows, steps = rng.normal(size=(row_count, 13)), rng.normal(size=(2, 13))
    matrix = rows.T @ rows + 0.1 * np.eye(13)
    updated = RankOneUpdateFactor(DenseFactor(rows[1:].T @ rows[1:], np.full(13, 0.1)), rows[0])
    dense, low_rank = (
        DenseFactor(rows.T @ rows, np.full(13, 0.1)),
        LowRankFactor(rows, 0.1, is_sample=False),
    )
    for factor in dense, low_rank, updated:
        solution = factor.unwhiten_steps(factor.whiten_gradients(steps))
        assert_allclose(solution @ matrix, steps, atol=1e-7)
        assert_allclose(factor.whiten_steps(factor.unwhiten_steps(steps)), steps, atol=1e-7)
