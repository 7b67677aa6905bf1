import numba
import numpy as np

from distlearn.backends.cpu.elementary import cos2pi, exp2, sin2pi
from distlearn.backends.cpu.simd import get_lane_count, load_vector, store_vector
from tests.backends.support import parametrize_dtype


@numba.njit
def evaluate_functions(x, out):
    for i in range(0, len(x), get_lane_count(x)):
        store_vector(out, (0, i), cos2pi(load_vector(x, (i,)), 1.0))
        store_vector(out, (1, i), sin2pi(load_vector(x, (i,)), 1.0))
        store_vector(out, (2, i), exp2(load_vector(x, (i,))))
    return out


@parametrize_dtype
def test_elementary_functions_are_accurate_to_rounding(dtype):
    x = np.concatenate([np.linspace(-60, 0, 2**16), -np.geomspace(1e-30, 1e30, 2**12)])
    x = x.astype(dtype)
    cosines, sines, powers = evaluate_functions(x, np.empty((3, len(x)), dtype))
    exact, eps = x.astype(float), np.finfo(dtype).eps
    assert abs(cosines - np.cos(2 * np.pi * (exact - exact.round()))).max() < 4 * eps
    assert abs(sines - np.sin(2 * np.pi * (exact - exact.round()))).max() < 4 * eps
    assert abs(powers / np.exp2(exact.clip(-60)) - 1).max() < 3 * eps
    np.testing.assert_array_equal(evaluate_functions(-x, np.empty((3, len(x)), dtype))[0], cosines)
