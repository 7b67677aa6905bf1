"""Tiled Gram matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from distlearn.linalg import gram
from distlearn.linalg.gram import PackedSymmetricMatrix, compute_gram_matrix


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 20))
def test_packed_tiles_assemble_gram_matrix(size, column_count, max_band_size):
    vectors = np.random.default_rng(size).normal(size=(size, column_count))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gram, "MAX_BAND_SIZE", max(max_band_size, size // 6))
        packed = PackedSymmetricMatrix(size)
        packed.add_tiles(lambda a, b: vectors[a] @ vectors[b].T)
        dense = PackedSymmetricMatrix(size, 2 * packed.values).to_dense(float)
        assert_array_equal(dense, 2 * compute_gram_matrix(vectors))
    assert_array_equal(dense, dense.T)
    assert_allclose(dense, 2 * vectors @ vectors.T, atol=1e-12)
