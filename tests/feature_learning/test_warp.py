"""Piecewise-linear functions, and Fourier features of them, against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from distlearn.feature_learning.warp import Tables
from distlearn.feature_learning.waves import Waves


@given(st.lists(st.integers(2, 32), min_size=1, max_size=4), st.integers(0, 99))
def test_tables_interpolate_linearly(lengths, seed):
    rng = np.random.default_rng(seed)
    knots = [np.sort(rng.normal(size=length)) for length in lengths]
    values = [rng.normal(size=length) for length in lengths]
    x = np.concatenate([3 * rng.normal(size=50), *knots])
    tables = Tables.from_ragged([0] * len(lengths), knots, values, 32)
    expected = [np.interp(x, *table) for table in zip(knots, values, strict=True)]
    np.testing.assert_allclose(tables(x[:, None]).T, expected, atol=1e-9)


@settings(max_examples=20)
@given(st.integers(1, 70), st.integers(1, 200), st.integers(0, 3), st.integers(0, 99))
def test_waves_operator_skips_only_zeros(row_count, feature_count, table_count, seed):
    rng = np.random.default_rng(seed)
    standardized = rng.normal(size=(row_count, 9)) * (rng.random((row_count, 9)) < 0.2)
    sources, knots = rng.integers(9, size=table_count), np.sort(rng.normal(size=(table_count, 5)))
    # The first two sets share their knots, and so their binary searches.
    table_sets = [
        Tables.from_ragged(sources, knots + k // 2, rng.normal(size=knots.shape), 8)
        for k in range(3)
    ]
    frequencies = rng.normal(size=(3 * table_count + 9, feature_count))
    set_indices = np.sort(rng.integers(4, size=feature_count))
    frequencies[:-9] *= np.arange(3).repeat(table_count)[:, None] == set_indices
    waves = Waves(frequencies, *rng.normal(size=(2, feature_count)))
    inputs = np.column_stack([*(tables(standardized) for tables in table_sets), standardized])
    expected = waves.amplitudes * np.cos(inputs @ frequencies + waves.phases)
    features = waves.build_operator(table_sets, "float64").compute_features(standardized)
    np.testing.assert_allclose(features, expected, atol=1e-9)
