"""Helpers for the cases that measure CPU time on one core."""

import inspect
import json
import os
import subprocess
import time
import timeit
from collections.abc import Callable
from typing import Any

from threadpoolctl import threadpool_limits

CALL_SCRIPT = """
import json, runpy, sys
path, name, arguments = json.load(sys.stdin)
json.dump(runpy.run_path(path)[name](*arguments), sys.stdout)
"""


def measure_cpu_seconds(function: Callable, *arguments: Any, run_count: int = 4) -> float:
    """Return the minimum of `run_count` runs on one thread; the first may compile and import."""
    with threadpool_limits(1):
        timer = timeit.Timer(lambda: function(*arguments), timer=time.process_time)
        return min(timer.repeat(run_count, number=1))


def call_in_subprocess(python: str, function: Callable, *arguments: Any, **environment: str) -> Any:
    """Run the function's file in a new interpreter and call it there, passing values as JSON."""
    request = json.dumps([inspect.getfile(function), function.__name__, arguments]).encode()
    command = [python, "-c", CALL_SCRIPT]
    return json.loads(subprocess.check_output(command, input=request, env=os.environ | environment))
