"""Which failed storage requests are retried, and how often."""

import errno
import zipfile
import zlib

import tenacity

MAX_ATTEMPTS = 7
MAX_RETRY_SECONDS = 90
BASE_DELAY_SECONDS = 0.1

# Every storage library has its own exceptions for network failures, so the permanent are listed.
PERMANENT_ERROR_TYPES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    AttributeError,
    ImportError,
    LookupError,
    MemoryError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)
PERMANENT_ERRNOS = {errno.EDQUOT, errno.EINVAL, errno.ENAMETOOLONG, errno.ENOSPC, errno.EROFS}
PERMANENT_HTTP_STATUSES = {*range(400, 500), 501} - {408, 429}
DENIED_HTTP_STATUSES = {401, 403}


def _get_http_status(error: BaseException) -> int | None:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def is_denied(error: BaseException) -> bool:
    """Whether the request failed for missing or rejected credentials."""
    return (
        isinstance(error, PermissionError)
        or _get_http_status(error) in DENIED_HTTP_STATUSES
        or any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    )


def is_transient(error: BaseException) -> bool:
    """Whether the same request might succeed later."""
    return isinstance(error, Exception) and not (
        is_denied(error)
        or isinstance(error, PERMANENT_ERROR_TYPES)
        or getattr(error, "errno", None) in PERMANENT_ERRNOS
        or _get_http_status(error) in PERMANENT_HTTP_STATUSES
    )


def _compute_delay(state: tenacity.RetryCallState) -> float:
    return tenacity.wait_random_exponential(BASE_DELAY_SECONDS)(state)


retry_transient_errors = tenacity.retry(
    retry=tenacity.retry_if_exception(is_transient),
    wait=_compute_delay,
    stop=tenacity.stop_after_attempt(MAX_ATTEMPTS) | tenacity.stop_after_delay(MAX_RETRY_SECONDS),
    reraise=True,
)
