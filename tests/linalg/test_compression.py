"""Compressed Hessians."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from distlearn.linalg.compression import CompressedHessians
from distlearn.linalg.moments import HessianMoments


@pytest.mark.parametrize("rank", [3, 8, 20, 50])
def test_compression_keeps_diagonal_and_errs_by_first_dropped_eigenvalue(rank):
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 20))).Q
    values = 1e9 * 0.5 ** np.arange(20)
    hessian = HessianMoments(2.0, np.arange(20.0), vectors * values @ vectors.T)
    compressed = CompressedHessians.from_hessians([hessian, hessian], max_bytes=2 * 20 * rank)
    assert compressed.eigenvectors.shape == (2, 20, min(rank, 20))
    for actual in compressed:
        assert actual.weight_sum == 2
        assert_allclose(actual.mean, hessian.mean)
        assert_allclose(actual.diagonal, hessian.diagonal, rtol=2e-3)
        assert np.linalg.norm(actual.scatter - hessian.scatter, 2) < 1e9 * (0.5**rank + 1e-3)
