"""The `distlearn` command. The numerical libraries are imported only after argument parsing."""

import atexit
import functools
import gc
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from distlearn.cli.arguments import build_parser
from distlearn.cli.errors import EXIT_FAILURE, EXIT_INTERRUPTED
from distlearn.cli.messages import print_diagnostic, print_status, redirect_warnings


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    options = build_parser().parse_args(argv)
    try:
        with nullcontext() if options.debug else redirect_warnings():
            _import_commands()[options.command](options)
    except KeyboardInterrupt:
        print_status("distlearn: interrupted")
        return EXIT_INTERRUPTED
    except Exception as error:
        if options.debug:
            raise
        has_message = isinstance(error, ValueError | OSError | ImportError) and str(error)
        print_diagnostic("error", error if has_message else f"{type(error).__name__}: {error}")
        return getattr(error, "exit_status", EXIT_FAILURE)
    return 0


@functools.cache
def _import_commands() -> dict[str, Any]:
    # Objects created on import are permanent. Garbage collection passes over them, during the
    # imports and at exit, would take a third of a short command's time.
    gc.disable()
    try:
        from distlearn.cli.commands import COMMANDS
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)  # for the modules that are imported lazily
    return COMMANDS
