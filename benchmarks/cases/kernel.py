"""The fused kernel on one core, in CPU nanoseconds per row and feature for a cost and gradient.

The baseline is RBFSampler and NumPy in the same precision, at its best batch size. The fraction of
gemm compares the rate of the kernel's three matrix products with a large square product in BLAS.
"""

import sys
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import sklearn
from scipy import special
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

import distlearn as dl
from benchmarks.machine import describe_blas
from benchmarks.operators import get_register_bits, make_gradient_function
from benchmarks.results import Row
from benchmarks.runner import Runner
from benchmarks.timing import call_in_subprocess, measure_cpu_seconds


class Job(NamedTuple):
    column_count: int
    feature_count: int
    loss: str = "squared"
    output_count: int = 1
    dtype: str = "float32"

    def format_cells(self) -> dict[str, str]:
        classes = f", {self.output_count} classes" if self.output_count > 1 else ""
        shape = {"d": str(self.column_count), "D": f"{self.feature_count:,}"}
        return shape | {"Loss": self.loss + classes, "Type": self.dtype}


REFERENCE_JOB, STRUCTURED_JOB = Job(32, 1024), Job(784, 8192)
JOBS = [
    Job(4, 256),
    Job(8, 256, "logistic"),
    REFERENCE_JOB,
    Job(32, 1024, "logistic"),
    Job(32, 1024, "softmax", 10),
    Job(32, 1024, "softmax", 100),
    Job(32, 1024, dtype="float64"),
    Job(54, 3000, "softmax", 7),
    Job(128, 4096),
    Job(32, 32768),
    STRUCTURED_JOB,
]
FEATURE_MAPS = ("RandomFourier", "StructuredFourier")
BATCH_SIZES = (64, 256, 1024, 2048)
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def time_kernel(runner: Runner) -> Iterator[Row]:
    jobs, row_count = ([REFERENCE_JOB], 256) if runner.quick else (JOBS, 4096)
    profiles = [native := measure_profile(jobs, row_count)]
    for job, (kernel_ns, numpy_ns) in zip(jobs, native["jobs"], strict=True):
        gflops = (2 * job.column_count + 4 * job.output_count) / kernel_ns
        cells = {"Kernel": f"{kernel_ns:.2f}", "NumPy (speed-up)": _format_ns(numpy_ns, kernel_ns)}
        cells["Fraction of `gemm`"] = f"{gflops / native['gflops'][job.dtype]:.0%}"
        yield Row("The kernel, in ns per row and feature", job.format_cells() | cells)

    if get_register_bits() > 256:
        with tempfile.TemporaryDirectory(dir=runner.directory) as cache_directory:
            variables = AVX2_ENVIRONMENT | {"NUMBA_CACHE_DIR": cache_directory}
            avx2 = call_in_subprocess(sys.executable, measure_profile, jobs, row_count, **variables)
        profiles.append(avx2)
        timings = zip(jobs, avx2["jobs"], native["jobs"], strict=True)
        for job, (kernel_ns, numpy_ns), (_, native_numpy_ns) in timings:
            cells = {"Kernel": f"{kernel_ns:.2f}"}
            cells["NumPy with AVX2"] = _format_ns(numpy_ns, kernel_ns)
            cells["NumPy with AVX-512"] = _format_ns(native_numpy_ns, kernel_ns)
            yield Row("The kernel limited to AVX2", job.format_cells() | cells)

    for profile in profiles:
        cells = {"Kernel": profile["registers"], "BLAS": profile["blas"]}
        cells |= {f"{dtype}, GFLOP/s": f"{rate:.0f}" for dtype, rate in profile["gflops"].items()}
        yield Row("The rate of `gemm`", cells)
    yield from _compare_feature_maps(profiles, row_count)


def _format_ns(numpy_ns: float, kernel_ns: float) -> str:
    return f"{numpy_ns:.2f} ({numpy_ns / kernel_ns:.1f}×)"


def _compare_feature_maps(profiles: list[dict], row_count: int) -> Iterator[Row]:
    shape = f"d = {STRUCTURED_JOB.column_count}, D = {STRUCTURED_JOB.feature_count:,}"
    for name in FEATURE_MAPS:
        times = {f"{each['registers']}, ns": f"{each['maps'][name]:.2f}" for each in profiles}
        errors = ", ".join(f"{_compute_test_error(name, row_count, seed):.4f}" for seed in range(3))
        cells = {"Features": name, **times, "Test MSE of a ridge, by seed": errors}
        yield Row(f"Structured features at {shape}", cells)


def measure_profile(jobs: list, row_count: int) -> dict[str, Any]:
    """Return all timings, for the instruction set that this process may use."""
    with threadpool_limits(1):  # idle BLAS threads would spin, which counts as CPU time
        return {
            "registers": f"{get_register_bits()}-bit registers",
            "blas": describe_blas(),
            "gflops": {dtype: measure_gemm_gflops(dtype) for dtype in ("float32", "float64")},
            "jobs": [_time_kernel_and_numpy(*job) for job in jobs],
            "maps": {name: _time_feature_map(name, row_count) for name in FEATURE_MAPS},
        }


def measure_gemm_gflops(dtype: str) -> float:
    matrix = np.ones((1536, 1536), dtype)
    return 2 * len(matrix) ** 3 / measure_cpu_seconds(np.matmul, matrix, matrix) / 1e9


def _time_kernel_and_numpy(
    column_count: int, feature_count: int, loss: str, output_count: int, dtype: str
) -> list[float]:
    rng = np.random.default_rng(0)
    row_count = max(2048, 2**23 // feature_count)
    X = rng.standard_normal((row_count, column_count), dtype)
    y = rng.integers(max(output_count, 2), size=(row_count, 1)).astype(dtype)
    sampler = RBFSampler(gamma=1 / column_count, n_components=feature_count, random_state=0).fit(X)
    arguments = sampler, X, y, rng.standard_normal((output_count, feature_count), dtype), loss
    run_kernel = make_gradient_function(*arguments)
    for actual, expected in zip(run_kernel(), _run_numpy(*arguments, 256), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    kernel_seconds = measure_cpu_seconds(run_kernel)
    numpy_seconds = min(measure_cpu_seconds(_run_numpy, *arguments, size) for size in BATCH_SIZES)
    return [1e9 * each / (row_count * feature_count) for each in (kernel_seconds, numpy_seconds)]


@sklearn.config_context(assume_finite=True)
def _run_numpy(
    sampler: RBFSampler, X: np.ndarray, y: np.ndarray, coef: np.ndarray, loss: str, batch_size: int
) -> tuple:
    cost, gradient = 0.0, np.zeros_like(coef)
    for start in range(0, len(X), batch_size):
        rows = slice(start, start + batch_size)
        features = sampler.transform(X[rows])
        loss_sum, raw_gradient = _compute_numpy_loss(loss, features @ coef.T, y[rows])
        cost += loss_sum
        gradient += raw_gradient.T @ features
    return cost, gradient


def _compute_numpy_loss(loss: str, raw: np.ndarray, y: np.ndarray) -> tuple:
    """Return the summed loss, and its gradient with respect to the raw predictions."""
    if loss == "squared":
        residual = raw - y
        return np.vdot(residual, residual) / 2, residual
    if loss == "logistic":
        return (np.logaddexp(0, raw) - y * raw).sum(), special.expit(raw) - y
    log_proba = special.log_softmax(raw, axis=1)
    true_class = np.arange(len(y)), y[:, 0].astype(int)
    gradient = np.exp(log_proba)
    gradient[true_class] -= 1
    return -log_proba[true_class].sum(), gradient


def _time_feature_map(name: str, row_count: int) -> float:
    X, y = _generate_rows(row_count)
    feature_count = STRUCTURED_JOB.feature_count
    feature_map = getattr(dl, name)(feature_count, random_state=0).fit(X)
    run_kernel = make_gradient_function(feature_map, X, y[:, None], np.ones((1, feature_count)))
    return 1e9 * measure_cpu_seconds(run_kernel) / (row_count * feature_count)


def _compute_test_error(name: str, row_count: int, seed: int) -> float:
    (X, X_test), (y, y_test) = (np.split(array, 2) for array in _generate_rows(2 * row_count))
    feature_map = getattr(dl, name)(STRUCTURED_JOB.feature_count, random_state=seed).fit(X)
    ridge = Ridge(alpha=0.01).fit(feature_map.transform(X), y)
    return np.mean((ridge.predict(feature_map.transform(X_test)) - y_test) ** 2)


def _generate_rows(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy mixtures of six latent factors, and a smooth function of those factors."""
    rng, column_count = np.random.default_rng(0), STRUCTURED_JOB.column_count
    latent = rng.normal(size=(row_count, 6))
    X = latent @ rng.normal(size=(6, column_count)) + rng.normal(size=(row_count, column_count)) / 2
    y = np.sin(2 * latent[:, 0]) + latent[:, 1] * latent[:, 2] / 2 + rng.normal(size=row_count) / 10
    return X.astype(np.float32), y
