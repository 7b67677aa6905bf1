"""Caching, on a copy of compiler.py in a package with one tiny kernel."""

import os
import shutil
import subprocess
import sys

import pytest

from distlearn.backends.cpu import compiler

MODULES = {
    "specs.py": "FACTOR = {factor}",
    "cpu/kernel.py": """
from backend.cpu.compiler import compile_kernel
from backend.specs import FACTOR

@compile_kernel
def scale_value(value):
    return FACTOR * value

print(scale_value(7), len(scale_value.stats.cache_hits))
""",
}


def write_sources(directory, factor):
    for name, source in MODULES.items():
        (directory / "backend" / name).write_text(source.format(factor=factor))


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "backend/cpu").mkdir(parents=True)
    shutil.copy(compiler.__file__, tmp_path / "backend/cpu")
    write_sources(tmp_path, factor=2)
    return tmp_path


def run_kernel(directory, **variables):
    """Return the kernel's result and the number of cache hits, from a new process."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-m", "backend.cpu.kernel"]
    output = subprocess.check_output(command, cwd=directory, env=environment | variables)
    return tuple(map(int, output.split()))


def test_cache_is_reused_until_any_backend_source_changes(directory):
    assert run_kernel(directory) == (14, 0)
    write_sources(directory, factor=2)
    assert run_kernel(directory) == (14, 1)
    write_sources(directory, factor=3)
    assert run_kernel(directory) == (21, 0)


def test_kernel_runs_uncached_without_a_writable_cache_directory(directory):
    # A regular file blocks a directory even for root.
    blocked_path = directory / "backend/cpu/__pycache__"
    blocked_path.touch()
    (temporary_directory := directory / "tmp").mkdir()
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(blocked_path))
    assert run_kernel(directory, **variables, TMPDIR=str(temporary_directory)) == (14, 0)
    assert not list(directory.rglob("*.nb[ic]"))
