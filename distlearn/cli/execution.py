"""The scheduler connection and the progress bar of a command."""

import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm
from tqdm.dask import TqdmCallback
lazy import dask
lazy from dask import threaded
lazy from distributed import Client

from distlearn.cli.errors import SchedulerUnreachableError
from distlearn.utils.progress import get_progress_options
from distlearn.utils.reporting import logger

POLL_INTERVAL_SECONDS = 1.0


@contextmanager
def connect_scheduler(address: str | None) -> Iterator[None]:
    """Activate a client of the scheduler at `address`, or local threads if it is None."""
    if address is None:
        # Without a scheduler, or with its name, Dask imports `distributed`, which is slow.
        with dask.config.set(scheduler=threaded.get):
            yield
        return
    try:
        client = Client(address)
    except OSError as error:
        raise SchedulerUnreachableError(f"No scheduler answers at {address}: {error}") from error
    with client:
        stop_event = threading.Event()
        threading.Thread(target=_monitor_workers, args=(client, stop_event), daemon=True).start()
        try:
            client.wait_for_workers(1)
            yield
        finally:
            stop_event.set()


def _monitor_workers(client: Any, stop_event: threading.Event) -> None:
    """Warn when the last worker leaves, since Dask then blocks without a message."""
    has_workers = True
    with suppress(Exception):  # the computation itself reports a lost scheduler
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            had_workers, has_workers = has_workers, bool(client.nthreads())
            if had_workers and not has_workers:
                logger.warning("The Dask cluster has no workers. Waiting for some.")


def create_progress_bar(options: Namespace) -> TqdmCallback:
    """Return a bar that counts tasks on local threads. It ignores tasks on a cluster."""
    tqdm.set_lock(threading.RLock())  # its default lock starts a process
    bar_options = get_progress_options(options.progress)
    return TqdmCallback(
        tqdm_class=tqdm, desc=options.command, unit="task", leave=False, **bar_options
    )
