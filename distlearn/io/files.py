"""Whole files at a path or an fsspec URL, replaced atomically."""

import logging
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distlearn.io.retries import (
    PERMANENT_ERROR_TYPES,
    is_denied,
    is_transient,
    retry_transient_errors,
)

type Location = str | os.PathLike[str]
type StorageOptions = dict[str, Any] | None

REDACTED = "***"
SECRET_OPTION_NAME = re.compile("auth|connection_string|cookie|cred|header|key|pass|secret|token")
URL_CHAIN_SEPARATOR = re.compile(r"(::(?=\w+://))")
URL_SECRET = re.compile(
    r"""
      (?<=://) [^\s/:\[]* : (?!\d+/) \S* (?=@)        # user and password
    | (?:(?<=http://)|(?<=https://)) [^\s/]+ (?=@)  # token in place of a user
    | (?<=\?) [\w.%-]+ = [^\s'"]*                   # query, which may hold a signature
    """,
    re.VERBOSE,
)


def redact_location(location: Location) -> str:
    """Return `location` for use in a message, without the credentials and query of any URL."""
    parts = URL_CHAIN_SEPARATOR.split(os.fspath(location))
    return "".join(URL_SECRET.sub(REDACTED, part) if "://" in part else part for part in parts)


def _redact_log_record(record: logging.LogRecord) -> bool:
    # The repr of an aiohttp error lists the request's headers; its str does not.
    arguments = record.args or ()
    record.args = tuple(str(each) if isinstance(each, Exception) else each for each in arguments)
    record.msg, record.args = redact_location(record.getMessage()), ()
    return True


logging.getLogger("fsspec.http").addFilter(_redact_log_record)  # it warns of each failed request


@contextmanager
def redact_errors(location: Location, storage_options: StorageOptions = None) -> Iterator[None]:
    """Replace a storage library's exception with a built-in one that holds no credentials.

    A denied request raises PermissionError, and a transient failure ConnectionError. The original
    is not chained: its attributes may hold request headers, which Dask would log and pickle.
    """
    try:
        yield
    except Exception as error:
        detail = f"{type(error).__name__}: {redact_location(str(error))}"
        for secret in sorted(_find_secrets(storage_options), key=len, reverse=True):
            detail = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", REDACTED, detail)
        name = redact_location(location)
        if is_denied(error):
            redacted: Exception = PermissionError(f"Access to {name} was denied ({detail}).")
        elif is_transient(error):
            redacted = ConnectionError(f"Requests to {name} are failing ({detail}).")
        else:
            types = (each for each in PERMANENT_ERROR_TYPES if isinstance(error, each))
            redacted = next(types, OSError)(f"Cannot access {name} ({detail}).")
        try:
            raise redacted from None
        finally:
            redacted.__context__ = None


def _find_secrets(options: Any, is_secret: bool = False) -> Iterator[str]:
    """Yield the strings in nested storage options whose names suggest a credential."""
    if isinstance(options, Mapping):
        for name, value in options.items():
            is_secret_name = bool(SECRET_OPTION_NAME.search(str(name).lower()))
            yield from _find_secrets(value, is_secret or is_secret_name)
    elif isinstance(options, list | tuple):
        for value in options:
            yield from _find_secrets(value, is_secret)
    elif is_secret and isinstance(options, str):
        yield from options.split()[-1:]  # without a scheme such as "Bearer"


def resolve_location(location: Location, storage_options: StorageOptions = None) -> tuple[Any, str]:
    """Return the fsspec file system of `location`, and the absolute path within it."""
    location = os.fspath(location)
    with redact_errors(location, storage_options):
        return fsspec.url_to_fs(location, **(storage_options or {}))


def call_filesystem[T](
    request: Callable[[Any, str], T], location: Location, storage_options: StorageOptions = None
) -> T:
    """Return `request(filesystem, path)`. A remote one is retried, and its errors are redacted."""
    filesystem, path = resolve_location(location, storage_options)
    if isinstance(filesystem, LocalFileSystem):
        return request(filesystem, path)
    with redact_errors(location, filesystem.storage_options):
        return retry_transient_errors(request)(filesystem, path)


def read_file_bytes(
    location: Location, storage_options: StorageOptions = None, **byte_range: int
) -> bytes:
    """Return the file's contents from `start` to `end`, or raise FileNotFoundError."""
    return call_filesystem(
        lambda filesystem, path: filesystem.cat_file(path, **byte_range), location, storage_options
    )


def write_file_atomically(
    location: Location, data: bytes, storage_options: StorageOptions = None
) -> None:
    """Create or replace the file. A local file keeps its mode, and its directories are created."""

    def write_file(filesystem: Any, path: str) -> None:
        if isinstance(filesystem, LocalFileSystem):
            _replace_local_file(Path(path).resolve(), data)
        else:
            filesystem.pipe_file(path, data)  # an object's upload is atomic

    call_filesystem(write_file, location, storage_options)


def _replace_local_file(target_path: Path, data: bytes) -> None:
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.partial")
    old_mode = stat.S_IMODE(target_path.stat().st_mode) if target_path.exists() else None
    try:
        # Never wider than the old mode, even briefly: an open descriptor outlives a chmod.
        temporary_path.touch(0o666 if old_mode is None else 0o600, exist_ok=False)
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power failure could leave an empty file at target_path
        if old_mode is not None:
            temporary_path.chmod(old_mode)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)
