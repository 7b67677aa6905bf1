"""Exit statuses, and the exceptions that select one."""

EXIT_FAILURE, EXIT_INTERRUPTED = 1, 130


class UsageError(ValueError):
    exit_status = 2


class SchedulerUnreachableError(ConnectionError):
    exit_status = 3
