"""Random problems and NumPy references for the kernels."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import linalg
from scipy.spatial.distance import cdist

from distlearn.backends import specs

TOLERANCES = {np.float32: 2e-5, np.float64: 1e-12}
parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


class Loss(NamedTuple):
    """The only attributes of a loss that a backend may read."""

    name: str
    has_labels: bool = False
    level: float = 0.0
    smoothing: float = 0.0
    output_weight: float = 1.0


SMOOTH_LOSSES = [Loss("squared"), Loss("logistic", True), Loss("softmax", True)]


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def generate_targets(rng, loss, row_count, output_count):
    if not loss.has_labels:
        return rng.poisson(1.5, (row_count, output_count)) + 0.5 * (loss.name == "gamma")
    class_count = output_count if loss.name == "softmax" else max(output_count, 2)
    return rng.integers(class_count, size=(row_count, 1)).astype(float)


def generate_fourier_spec(rng, shift, scale, feature_count):
    frequencies = rng.normal(size=(len(shift), feature_count))
    return specs.FourierSpec(frequencies, rng.uniform(0, 7, feature_count), shift, scale)


def generate_paired_spec(rng, shift, scale, feature_count):
    spec = generate_fourier_spec(rng, shift, scale, feature_count)
    return specs.FourierSpec(*specs.pair_features(spec.frequencies, spec.phases), shift, scale)


def generate_rbf_spec(rng, shift, scale, feature_count):
    return specs.RBFSpec(shift + rng.normal(size=(feature_count, len(shift))), shift, scale)


def generate_hadamard_spec(rng, shift, scale, feature_count):
    size = specs.compute_hadamard_size(len(shift))
    signs = rng.choice([-1, 1], (-(-feature_count // size), 3, size))
    radii, phases = rng.uniform(0, np.sqrt(size), feature_count), rng.uniform(0, 7, feature_count)
    return specs.HadamardSpec(signs, radii, phases, shift, scale)


def compute_expected_features(spec, X):
    inputs = (X - spec.shift) * spec.scale
    match spec:
        case specs.RBFSpec():
            return np.exp(-cdist(inputs, (spec.centers - spec.shift) * spec.scale, "sqeuclidean"))
        case specs.FourierSpec():
            projections = inputs @ spec.frequencies
        case specs.HadamardSpec():
            size = spec.signs.shape[2]
            rows = inputs @ np.eye(spec.input_count, size)
            for signs in spec.signs.swapaxes(0, 1):
                rows = rows * signs[:, None] @ linalg.hadamard(size) / np.sqrt(size)
            projections = np.hstack(rows)[:, : spec.feature_count] * spec.radii
    return np.sqrt(2 / spec.feature_count) * np.cos(projections + spec.phases)
