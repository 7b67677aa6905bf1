"""Installation into a new virtual environment, with only the declared dependencies."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]

# Root writes to read-only files unless it drops CAP_DAC_OVERRIDE.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def run_command(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "NUMBA_CACHE_DIR")}
    process = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=1800
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    run_command(sys.executable, "-m", "venv", directory, cwd=directory)
    return directory


def run_pip(environment, *arguments):
    run_command(environment / "bin/pip", *arguments, cwd=environment)


def install_package(environment, requirement):
    """Replace any installed distlearn, and return the package directory."""
    run_pip(environment, "uninstall", "--yes", "distlearn")
    run_pip(environment, "install", requirement)
    (package,) = environment.glob("lib/*/site-packages/distlearn")
    return package


def check_demo(environment, directory, *prefix):
    """Run the demo, and return the modification time of each kernel in the user's cache."""
    cache = directory / "cache"
    process = run_command(
        *prefix, environment / "bin/distlearn", "demo", cwd=directory, XDG_CACHE_HOME=cache
    )
    scores = [float(line.split()[2]) for line in process.stdout.splitlines() if "test R2" in line]
    assert process.stderr == ""
    assert len(scores) == 2 and min(scores) > 0.9
    return {path: path.stat().st_mtime_ns for path in cache.rglob("*.nbc")}


def test_read_only_wheel_install_compiles_once(environment, tmp_path):
    run_pip(environment, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    package = install_package(environment, *tmp_path.glob("*.whl"))
    run_command("chmod", "-R", "a-w", package, cwd=tmp_path)
    try:
        cache_mtimes = check_demo(environment, tmp_path, *UNPRIVILEGED)
        assert cache_mtimes and not list(package.rglob("*.nbc"))
        assert check_demo(environment, tmp_path, *UNPRIVILEGED) == cache_mtimes
    finally:
        run_command("chmod", "-R", "u+w", package, cwd=tmp_path)


def test_git_install_runs_demo(environment, tmp_path):
    package = install_package(environment, f"git+{CHECKOUT.as_uri()}")
    check_demo(environment, tmp_path)
    assert list(package.rglob("*.nbc"))
