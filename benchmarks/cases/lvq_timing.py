"""Times one LVQ library. It imports only NumPy, since it also runs in sklvq's environment."""

import importlib
import time

import numpy as np

COLUMN_COUNT, CLASS_COUNT = 32, 10
WAYPOINT_COUNT = 3
TIMED_RUN_COUNTS = {"distlearn": 21, "sklvq": 3}


def time_runs(library: str, model: str, row_count: int, parameters: dict) -> tuple[float, float]:
    """Return the median CPU time of the runs that evaluate two candidates, and a mean cost.

    In those runs a callback costs sklvq no extra work, so it can record the time. The cost is
    that of the last run that both libraries make.
    """
    times, costs = [], []

    def record_state(state: dict) -> None:
        times.append(time.process_time())
        costs.append(state["fun"])

    max_runs = WAYPOINT_COUNT + TIMED_RUN_COUNTS[library]
    solver_params = {"max_runs": max_runs, "step_size": 0.1, "k": WAYPOINT_COUNT}
    getattr(importlib.import_module(library), model)(
        solver_type="waypoint-gradient-descent",
        solver_params={**solver_params, "callback": record_state},
        random_state=0,
        **parameters,
    ).fit(*_make_blobs(row_count))
    seconds = np.median(np.diff(times[WAYPOINT_COUNT:]))
    return seconds, costs[WAYPOINT_COUNT + min(TIMED_RUN_COUNTS.values())] / row_count


def _make_blobs(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    y = rng.integers(CLASS_COUNT, size=row_count)
    means = rng.normal(scale=0.5, size=(CLASS_COUNT, COLUMN_COUNT))
    X = means[y] + rng.normal(size=(row_count, COLUMN_COUNT))
    return X / X.std(axis=0), y
