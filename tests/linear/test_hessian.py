"""Hessians that several outputs share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distlearn as dl
from distlearn.linear import hessian, sizes
from tests.linear_support import (
    assert_at_minimum,
    make_classifier,
    make_regressor,
    shrink_driver_sample,
)
from tests.support import make_nonlinear_regression


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=30), st.integers(1, 9), st.floats(1, 20))
def test_output_groups_are_bounded_and_similar(totals, max_count, max_ratio):
    groups = hessian.group_outputs(np.array(totals), max_ratio, max_count)
    assert sorted(np.concatenate(groups)) == list(range(len(totals)))
    ratios = [np.take(totals, group).max() / np.take(totals, group).min() for group in groups]
    assert len(groups) == max_count or (
        len(groups) < max_count and max(ratios) <= max_ratio * 1.001
    )


def test_classes_share_hessians_within_memory_limit(monkeypatch):
    shrink_driver_sample(monkeypatch)
    X, y = make_nonlinear_regression(6000)
    labels = np.searchsorted(np.quantile(y, np.linspace(0, 1, 13)[1:-1] ** 3), y)
    pass_counts = []
    for matrix_count in (1, 6):
        monkeypatch.setattr(sizes, "MAX_HESSIAN_BYTES", matrix_count * 16 * 24**2)
        model = make_classifier(transformer=dl.RandomFourier(24), alpha=1e-5).fit(X, labels)
        assert_at_minimum(model, X, labels)
        pass_counts.append(model.n_passes_)
    assert pass_counts[1] < pass_counts[0]


@pytest.mark.parametrize("seed", [0, 3])
def test_poisson_fit_reaches_minimum_with_most_means_far_below_average(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(3, (900, 4))
    y = np.exp(np.minimum(3 * X.sum(axis=1), 15) - 15) * (rng.random(900) < 0.02)
    assert_at_minimum(make_regressor(loss="poisson", alpha=1e-10).fit(X, y), X, y)
