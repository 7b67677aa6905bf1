"""One-line diagnostics on standard error."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

lazy from distlearn.io.files import redact_location

# Python parameters in the library's messages, and the equivalent command-line options.
PARAMETER_TO_OPTION: dict[str, Any] = {
    r'read_zarr\(\.\.\., missing_chunks="fill"\)': "--missing-chunks fill",
    r'read_zarr\(\.\.\., ambiguous_zeros="keep"\)': "--ambiguous-zeros keep",
    'ambiguous_zeros="missing"': "--ambiguous-zeros missing",
    r"read_zarr\(\.\.\., rows=(.*)\)": r"--rows \1",
    "overwrite=True": "--overwrite",
    r"\b(encoding|delimiter|decimal)=(?=['.])": r"--\1 ",
    "header_row=": "--header-row ",
    "dayfirst=True": "--dayfirst",
    "dayfirst=False": "--no-dayfirst",
    r"na_values=\[(.*?)\] if": r"--na-values \1 if",
    r"column_types=\{(.*)\}": lambda match: "--categorical " + re.sub(": 'text',?", "", match[1]),
}


def print_status(message: str) -> None:
    print(redact_location(message), file=sys.stderr, flush=True)


def print_diagnostic(severity: str, message: object) -> None:
    line = " ".join(str(message).split())
    for pattern, option in PARAMETER_TO_OPTION.items():
        line = re.sub(pattern, option, line)
    print_status(f"distlearn: {severity}: {line}")


class _WarningHandler(logging.Handler):
    """Prints only distlearn's records, since Dask also logs the exceptions that it raises."""

    last_message = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "distlearn" and record.getMessage() != self.last_message:
            self.last_message = record.getMessage()
            print_diagnostic("warning", self.last_message)


@contextmanager
def redirect_warnings() -> Iterator[None]:
    handler = _WarningHandler(logging.WARNING)
    logging.root.addHandler(handler)  # Dask adds no handler if the root logger has one
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic("warning", message)
            yield
    finally:
        logging.root.removeHandler(handler)
