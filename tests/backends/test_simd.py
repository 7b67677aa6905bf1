"""The kernels with the vector width that this machine does not use."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from distlearn.backends import cpu
from distlearn.backends.cpu import simd
from tests.backends.support import (
    SMOOTH_LOSSES,
    assert_close,
    generate_fourier_spec,
    generate_hadamard_spec,
    generate_rbf_spec,
)
from tests.backends.test_linear import check_loss_gradient
from tests.backends.test_lvq import Problem

HAS_AVX512 = simd.REGISTER_BYTES == 64

# With AVX-512, no other test covers the AVX2 kernels. Without it, only a layout can be checked.
pytestmark = [] if HAS_AVX512 else [pytest.mark.slow]

AVX2_ENVIRONMENT = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}

# LLVM splits 512-bit vectors on a CPU that lacks them, so only the layout is overridden.
SELECT_AVX512_LAYOUT = """
from distlearn.backends.cpu import compiler
compiler.get_cpu_features = lambda: "+avx512f"
"""
RUN_CHECKS = """
from tests.backends.test_simd import check_kernels
check_kernels()
"""


def check_kernels():
    parent_register_bytes, lvq_arguments, lvq_sums = pickle.load(sys.stdin.buffer)
    assert {simd.REGISTER_BYTES, parent_register_bytes} == {32, 64}
    for generate_spec, dtype in [
        (generate_fourier_spec, np.float32),
        (generate_rbf_spec, np.float32),
        (generate_hadamard_spec, np.float64),
    ]:
        for shape in [(37, 5, 70), (3, 100, 1100)]:
            check_loss_gradient(generate_spec, dtype, np.asarray, shape, 7, 2, SMOOTH_LOSSES[-1])
    for actual, expected in zip(cpu.compute_lvq_sums(*lvq_arguments), lvq_sums, strict=True):
        assert_close(actual, expected, 1e-12)


def test_kernels_are_correct_with_the_other_vector_width(tmp_path):
    arguments = Problem(100, 5, "class", "sigmoid").build_kernel_arguments()
    subprocess.run(
        [sys.executable, "-c", RUN_CHECKS if HAS_AVX512 else SELECT_AVX512_LAYOUT + RUN_CHECKS],
        input=pickle.dumps((simd.REGISTER_BYTES, arguments, cpu.compute_lvq_sums(*arguments))),
        env=os.environ
        | {"NUMBA_CACHE_DIR": str(tmp_path)}
        | (AVX2_ENVIRONMENT if HAS_AVX512 else {}),
        cwd=Path(__file__).parents[2],
        check=True,
    )
