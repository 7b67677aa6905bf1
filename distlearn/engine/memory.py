"""Rejects work that would run out of memory."""

from typing import NamedTuple

from distlearn.data.dataset import BlockedDataset
from distlearn.engine.runners import LocalRunner, select_runner

# Every machine has this much, so smaller requirements need no request to the scheduler.
MIN_CHECKED_BYTES = 2**28


class MemoryEstimate(NamedTuple):
    """Bytes at the peak, beyond the interpreter and any resident blocks."""

    driver: float
    task: float

    def check_memory(self, dataset: BlockedDataset, cause: str, advice: str) -> None:
        """Raise a MemoryError unless this much is available, and enough to decode `dataset`."""
        check_available_memory(self.driver, False, cause, advice)
        check_available_memory(self.task, dataset.is_lazy, cause, advice)
        if reader := getattr(dataset.X, "reader", None):
            cause = f"X's stored chunks, of {reader.chunk_rows:,} rows, are decoded whole and"
            advice = "Store X in shorter chunks, or give each worker fewer threads"
            check_available_memory(reader.chunk_rows * dataset.row_bytes, True, cause, advice)


def check_available_memory(required_bytes: float, is_lazy: bool, cause: str, advice: str) -> None:
    """Raise unless each task has `required_bytes`; without `is_lazy`, unless this machine has."""
    if required_bytes <= MIN_CHECKED_BYTES:
        return
    runner = select_runner(is_lazy)
    if required_bytes > (limit := runner.get_memory_limit()):
        location = "this machine" if isinstance(runner, LocalRunner) else "each worker thread"
        raise MemoryError(
            f"{cause} need about {required_bytes / 2**30:,.1f} GiB on {location}, which has "
            f"{limit / 2**30:,.1f} GiB. {advice}."
        )
