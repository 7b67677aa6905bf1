"""The linear-model kernels against NumPy references."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from distlearn.backends import cpu
from distlearn.backends.cpu.tiles import from_panels, to_panels
from distlearn.utils.buffers import allocate_aligned_zeros
from tests.backends.support import (
    SMOOTH_LOSSES,
    TOLERANCES,
    Loss,
    assert_close,
    compute_expected_features,
    generate_fourier_spec,
    generate_hadamard_spec,
    generate_paired_spec,
    generate_rbf_spec,
    generate_targets,
    parametrize_dtype,
)

PROJECTION_GENERATORS = [generate_fourier_spec, generate_paired_spec, generate_rbf_spec]
SHAPES = st.tuples(
    st.sampled_from([0, 1, 3, 4, 31, 33, 131]),
    st.sampled_from([1, 2, 7, 33, 300]),
    st.sampled_from([1, 17, 63, 64, 65, 150, 200, 1100]),
)
parametrize_format = pytest.mark.parametrize("to_format", [np.asarray, sparse.csr_array])
parametrize_spec = pytest.mark.parametrize(
    "generate_spec", [*PROJECTION_GENERATORS, generate_hadamard_spec]
)


def generate_problem(generate_spec, dtype, row_count, column_count, feature_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < 0.6)
    shift = rng.normal(size=column_count)
    scale = rng.uniform(0.3, 1, column_count) / np.sqrt(column_count)
    spec, X = generate_spec(rng, shift, scale, feature_count), X.astype(dtype)
    return rng, X, cpu.compile_features(spec, dtype), compute_expected_features(spec, X)


def check_loss_gradient(generate_spec, dtype, to_format, shape, output_count, model_count, loss):
    rng, X, features, Z = generate_problem(generate_spec, dtype, *shape)
    coef = rng.normal(size=(model_count * output_count, Z.shape[1]))
    coef /= np.linalg.norm(Z, axis=1).max(initial=1)
    intercept = rng.normal(size=len(coef))
    targets = generate_targets(rng, loss, len(X), output_count), rng.integers(3, size=len(X)) / 2
    raw = Z @ coef.T + intercept
    costs, gradient, _ = cpu.compute_loss_derivatives(loss, raw, *targets, model_count)
    actual = cpu.compute_loss_gradient(
        features, to_format(X), *targets, coef, intercept, loss, model_count
    )
    for pair in zip(actual, (costs, gradient.T @ Z, gradient.sum(axis=0)), strict=True):
        assert_close(*pair, TOLERANCES[dtype])


@parametrize_dtype
@parametrize_format
@pytest.mark.parametrize("generate_spec", PROJECTION_GENERATORS)
@given(shape=SHAPES, output_count=st.integers(1, 8))
def test_features_and_predictions_match_reference(
    generate_spec, dtype, to_format, shape, output_count
):
    rng, X, features, expected = generate_problem(generate_spec, dtype, *shape)
    actual = cpu.transform_rows(features, to_format(X))
    assert actual.dtype == features.dtype == dtype
    assert_close(actual, expected, TOLERANCES[dtype] / 4)
    coef, intercept = rng.normal(size=(output_count, shape[2])), rng.normal(size=output_count)
    raw = cpu.predict_raw(features, to_format(X), coef, intercept)
    assert_close(raw, expected @ coef.T + intercept, TOLERANCES[dtype])


@parametrize_dtype
@parametrize_format
@parametrize_spec
@given(
    shape=SHAPES,
    output_count=st.integers(1, 11),
    model_count=st.integers(1, 3),
    loss=st.sampled_from(SMOOTH_LOSSES),
)
def test_loss_gradient_matches_reference(
    generate_spec, dtype, to_format, shape, output_count, model_count, loss
):
    check_loss_gradient(generate_spec, dtype, to_format, shape, output_count, model_count, loss)


def test_float32_sums_stay_accurate_over_many_rows():
    rng, X, features, Z = generate_problem(generate_fourier_spec, np.float32, 1, 2, 64)
    row_count, intercept = 500_001, rng.normal(size=1)
    ones = np.ones((row_count, 1))
    data = X.repeat(row_count, 0), ones, ones[:, 0]
    _, gradient, _ = cpu.compute_loss_gradient(
        features, *data, np.zeros((1, 64)), intercept, Loss("squared"), 1
    )
    assert_close(gradient, row_count * (intercept - 1) * Z, 3e-6)


@parametrize_format
@parametrize_spec
def test_large_column_offsets_lose_no_precision(generate_spec, to_format):
    rng = np.random.default_rng(0)
    shift = np.array([1.7e9, -3e7, 0, 18])
    spec = generate_spec(rng, shift, np.full(4, 0.5), 100)
    X = shift + rng.normal(size=(9, 4))
    X[0, 3] = 0
    actual = cpu.transform_rows(cpu.compile_features(spec, np.float32), to_format(X))
    assert_close(actual, compute_expected_features(spec, X), 2e-6)


@parametrize_dtype
@parametrize_format
@parametrize_spec
def test_extreme_rows_give_bounded_features_and_affect_no_other_row(
    generate_spec, dtype, to_format
):
    _, X, features, expected = generate_problem(generate_spec, dtype, 9, 5, 100)
    largest = np.finfo(dtype).max
    X[0], X[2, 1], X[4, :2], X[6] = largest, -largest, (1e30, -1e30), 1e12
    actual = cpu.transform_rows(features, to_format(X))
    assert abs(actual).max() <= 1
    assert_close(actual[1::2], expected[1::2], TOLERANCES[dtype])
    if generate_spec is generate_rbf_spec:
        assert actual[:8:2].max() < 1e-17


@parametrize_spec
def test_features_are_independent_of_memory_layout(generate_spec):
    _, X, features, _ = generate_problem(generate_spec, np.float64, 9, 5, 100)
    expected = cpu.transform_rows(features, X)
    for copy in (np.asfortranarray(X), X.repeat(2, axis=1)[:, ::2]):
        np.testing.assert_array_equal(cpu.transform_rows(features, copy), expected)


def test_wrong_column_count_is_rejected():
    _, X, features, _ = generate_problem(generate_fourier_spec, np.float32, 9, 5, 100)
    with pytest.raises(ValueError, match="X has 4 columns, expected 5"):
        cpu.transform_rows(features, X[:, :4])


def test_compiled_features_are_packed_again_after_unpickling():
    _, X, features, _ = generate_problem(generate_paired_spec, np.float32, 9, 5, 200)
    restored = pickle.loads(pickle.dumps(features))
    assert restored.packed.weights.ctypes.data % 64 == 0
    np.testing.assert_array_equal(cpu.transform_rows(restored, X), cpu.transform_rows(features, X))


@given(st.integers(1, 5), st.integers(1, 200))
def test_panels_are_aligned_and_zero_padded(row_count, column_count):
    matrix = np.arange(1.0, row_count * column_count + 1).reshape(row_count, column_count)
    panels = to_panels(matrix, np.float32)
    np.testing.assert_array_equal(from_panels(panels, column_count), matrix)
    assert np.count_nonzero(panels) == matrix.size
    assert panels.ctypes.data % 64 == 0
    assert allocate_aligned_zeros(matrix.shape, float).ctypes.data % 64 == 0
