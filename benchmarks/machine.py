"""Descriptions of the hardware and libraries, saved with each case's results."""

import functools
import platform
from importlib.metadata import version

import llvmlite.binding
import psutil
from cpuinfo import get_cpu_info
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_info

LIBRARIES = ["distlearn", "numpy", "scipy", "numba", "scikit-learn", "dask", "dask-ml", "zarr"]


@functools.cache
def describe_machine() -> str:
    cpu = f"{get_cpu_info()['brand_raw']} ({llvmlite.binding.get_host_cpu_name()})"
    memory = psutil.virtual_memory().total / 1e9
    versions = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return (
        f"{cpu}, {CPU_COUNT} cores, {memory:.0f} GB; {describe_blas()}; "
        f"Python {platform.python_version()}, {versions}."
    )


def describe_blas() -> str:
    names = {
        f"{library['internal_api']} on its {library.get('architecture', 'default')} kernels"
        for library in threadpool_info()
        if library["user_api"] == "blas"
    }
    return ", ".join(sorted(names))
