import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from distlearn.backends.specs import PiecewiseFourierSpec
from tests.backends.support import (
    generate_fourier_spec,
    generate_hadamard_spec,
    generate_paired_spec,
    generate_rbf_spec,
)

FOURIER, PAIRED, RBF, HADAMARD = (
    generate_spec(np.random.default_rng(0), np.zeros(5), np.ones(5), 128)
    for generate_spec in (
        generate_fourier_spec,
        generate_paired_spec,
        generate_rbf_spec,
        generate_hadamard_spec,
    )
)
SOURCES, KNOTS = np.array([0, 4]), np.tile([0.0, 1.0, 2.0], (2, 1))
PIECEWISE = PiecewiseFourierSpec(
    [(SOURCES, KNOTS, KNOTS)], np.ones((7, 128)) * (np.arange(128) < 64), np.ones(128), np.ones(128)
)


@pytest.mark.parametrize(
    ("spec", "expected_flops"),
    [(FOURIER, 38), (PAIRED, 33), (RBF, 38), (HADAMARD, 64), (PIECEWISE, 40)],
)
def test_specs_report_their_sizes(spec, expected_flops):
    assert (spec.input_count, spec.feature_count) == (5, 128)
    assert spec.flops_per_feature == expected_flops


@pytest.mark.parametrize(
    ("spec", "field", "shape"),
    [
        (FOURIER, "frequencies", (4, 128)),
        (FOURIER, "frequencies", (5, 127)),
        (FOURIER, "phases", (128, 1)),
        (FOURIER, "phases", (0,)),
        (FOURIER, "shift", ()),
        (FOURIER, "scale", (4,)),
        (RBF, "centers", (128, 6)),
        (RBF, "scale", ()),
        (HADAMARD, "signs", (1, 3, 64)),
        (HADAMARD, "signs", (2, 3, 32)),
        (HADAMARD, "radii", (127,)),
        (HADAMARD, "scale", (6,)),
        (PIECEWISE, "frequencies", (7, 64)),
        (PIECEWISE, "frequencies", (1, 128)),
        (PIECEWISE, "amplitudes", (1,)),
    ],
)
def test_inconsistent_shape_is_rejected(spec, field, shape):
    with pytest.raises(ValueError, match=rf"{type(spec).__name__}\.{field} has"):
        replace(spec, **{field: np.ones(shape)})


@pytest.mark.parametrize(
    ("field", "functions"),
    [
        ("sources", (SOURCES + 1, KNOTS, KNOTS)),
        ("sources", (SOURCES - 1, KNOTS, KNOTS)),
        ("sources", (SOURCES / 2, KNOTS, KNOTS)),
        ("knots", (SOURCES, KNOTS[:1], KNOTS[:1])),
        ("knots", (SOURCES, KNOTS[:, :1], KNOTS[:, :1])),
        ("values", (SOURCES, KNOTS, KNOTS[:, :2])),
    ],
)
def test_invalid_piecewise_function_is_rejected(field, functions):
    with pytest.raises(ValueError, match=field):
        replace(PIECEWISE, functions=[functions])


def test_numba_is_not_imported_before_a_kernel_is_used():
    code = "import sys, distlearn.backends.specs, distlearn.backends.cpu; print(*sys.modules)"
    assert b"numba" not in subprocess.check_output([sys.executable, "-c", code]).split()
