"""The progress bar of a fit."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

DISPLAY_DELAY_SECONDS = 2


def get_progress_options(verbose: bool | int | None) -> dict[str, Any]:
    """Return tqdm's options. With `verbose=None`, only long jobs in a terminal show a bar."""
    delay = 0 if verbose else DISPLAY_DELAY_SECONDS
    return {"delay": delay, "disable": None if verbose is None else not verbose}


@contextmanager
def show_progress(name: str, verbose: bool | int | None) -> Iterator[Callable[[dict], None]]:
    """Yield a callback for a solver's rounds, and for a network's `stage` and its `fraction`."""
    bar_format = "{desc}: {elapsed}{postfix}"
    with tqdm(desc=name, bar_format=bar_format, miniters=0, **get_progress_options(verbose)) as bar:
        start_time, last_fraction = 0.0, math.inf

        def update_bar(state: dict[str, Any]) -> None:
            nonlocal start_time, last_fraction
            if "stage" in state:
                fraction = state["fraction"]
                start_time = start_time if fraction > last_fraction else time.monotonic()
                remaining = (time.monotonic() - start_time) * (1 / fraction - 1)
                text = f"{state['stage']} {fraction:.0%}, {tqdm.format_interval(remaining)} left"
                text, last_fraction = f"{text}, validation loss {state['fun']:.4g}", fraction
            else:
                text = f"{state['n_passes']:.2f} passes, cost {state['fun']:.6g}"
            bar.set_postfix_str(text, refresh=False)
            bar.update()

        yield update_bar
