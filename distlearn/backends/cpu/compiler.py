"""Compilation and caching of kernels."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numpy.typing import NDArray

from distlearn.utils.buffers import CACHE_LINE


def get_cpu_features() -> str:
    """Return the features that Numba compiles for. NUMBA_CPU_NAME alone keeps those of the host."""
    if numba.config.CPU_FEATURES is not None:
        return numba.config.CPU_FEATURES
    return binding.get_host_cpu_features().flatten() if numba.config.ENABLE_AVX else ""


def _compute_build_digest() -> str:
    """Hash the inputs of compilation. Numba tracks only the file that defines a kernel."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = numba.__version__, llvmlite.__version__, np.__version__
    options = get_cpu_features(), numba.config.BOUNDSCHECK, numba.config.OPT, CACHE_LINE
    inputs = [path.read_bytes() for path in paths], versions, options
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


BUILD_DIGEST = _compute_build_digest()


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Decorate a function that Python calls. It is cached on disk and runs without the GIL."""
    function.__qualname__ += f"_{BUILD_DIGEST}"  # Numba names the cache files after it
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:
        # No cache directory is writable. The temporary directory is no substitute, because cache
        # files are executable code and other users can write there.
        return numba.njit(function, nogil=True, error_model="numpy")


SUBROUTINE_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

compile_subroutine = numba.njit(**SUBROUTINE_OPTIONS)
"""Decorate a function that only kernels call."""

compile_inline = numba.njit(**SUBROUTINE_OPTIONS, forceinline=True)
"""Decorate a small subroutine whose vectors must stay in registers."""


def to_readonly(array: NDArray[Any], dtype: np.typing.DTypeLike | None = None) -> NDArray[Any]:
    """Return a contiguous read-only view. Numba compiles once per layout and write flag."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
