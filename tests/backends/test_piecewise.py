import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from distlearn.backends import cpu
from distlearn.backends.specs import PiecewiseFourierSpec
from tests.backends.support import TOLERANCES, assert_close


@given(row_count=st.integers(0, 150), knot_count=st.integers(2, 20), group_count=st.integers(0, 2))
def test_piecewise_features_match_reference(row_count, knot_count, group_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4)) * (rng.random((row_count, 4)) < 0.3)
    sources, knots = np.array([3, 0, 3]), np.sort(rng.normal(size=(3, knot_count)))
    knots[1, 2:] = np.inf
    functions = [(sources, knots, rng.normal(size=knots.shape)) for _ in range(group_count)]
    columns = [
        np.interp(X[:, source], xs[np.isfinite(xs)], ys[np.isfinite(xs)])
        for group in functions
        for source, xs, ys in zip(*group, strict=True)
    ]
    inputs = np.column_stack([*columns, X])
    assert_close(cpu.evaluate_piecewise_functions(functions, X), inputs[:, :-4], 1e-14)

    frequencies, (phases, amplitudes) = rng.normal(size=(inputs.shape[1], 70)), rng.random((2, 70))
    frequencies[:3, 64:] = 0
    features = cpu.compile_features(
        PiecewiseFourierSpec(functions, frequencies, phases, amplitudes), np.float32
    )
    expected = amplitudes * np.cos(inputs @ frequencies + phases)
    assert_close(cpu.transform_rows(features, X), expected, TOLERANCES[np.float32])
