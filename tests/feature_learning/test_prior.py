"""The Gaussian process."""

import numpy as np
import pytest
from scipy import stats

from distlearn.feature_learning.prior import GAMMAS, MIN_NOISE, _compute_likelihood_gradient


def test_likelihood_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    inputs, univariate, targets = (rng.normal(size=(203, k)) for k in (3, 5, 2))
    weight, point = rng.uniform(0.5, 1.5, 203), rng.normal(size=13) - 1
    is_paired = np.equal.outer(np.arange(203) // 5, np.arange(203) // 5)
    variance_sum = np.exp(point[8:11]).sum()  # the gradient treats the noise floor as constant

    def compute_log_likelihood(logarithms):
        term_variances, relevance, kernel_variances, noise = np.split(
            np.exp(logarithms), [5, 8, 11]
        )
        distances = np.square(inputs[:, None] - inputs) @ relevance
        covariance = (
            univariate * term_variances @ univariate.T
            + 1
            + np.exp(-distances[..., None] * GAMMAS / 2) @ kernel_variances
        )
        covariance += noise[1] * is_paired + np.diag(
            noise[0] / weight + MIN_NOISE * (1 + variance_sum)
        )
        return stats.multivariate_normal(cov=covariance).logpdf(targets.T).sum()

    gradient = _compute_likelihood_gradient(
        inputs, univariate, targets, weight, is_paired, *np.split(np.exp(point), [5, 8, 11])
    )
    for step in 1e-5 * rng.normal(size=(2, 13)):
        difference = (
            compute_log_likelihood(point + step) - compute_log_likelihood(point - step)
        ) / 2
        assert gradient @ step == pytest.approx(difference, rel=1e-3)
