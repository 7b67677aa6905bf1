"""Test losses of the defaults on raw tables: against LightGBM, and on other rows and row orders."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance, r2_score
lazy from lightgbm.callback import EarlyStopException

from benchmarks.raw_tables import (
    STRONG,
    Fit,
    Table,
    encode_table,
    fit_distlearn,
    fit_lightgbm,
    format_fits,
    load_tables,
    log_fit,
    make_distlearn,
    split_target,
    train_lightgbm,
    warm_up_kernels,
)
from benchmarks.results import Row
from benchmarks.runner import Runner
lazy from distlearn.engine.engine import Engine

MAX_ENCODED_ROWS = 1_000_000

# Learning rates, leaves, and whether the columns are encoded.
ALL_SETTINGS = list(itertools.product([0.1, 0.2], [255, 1023], [True, False]))
DEFAULT_SETTINGS = [(0.1, 255, True), (0.2, 255, True), (0.1, 1023, True), (0.1, 255, False)]
TIMEOUT_MULTIPLE = 4  # of distlearn's time
EVALUATION_INTERVAL, MAX_ROUNDS_WITHOUT_GAIN = 20, 100  # in boosting rounds

ROW_GROUP_SIZE = 16384
TRAINING_DATE_FRACTION, DELAY_MINUTES = 0.8, 15


def measure_table_losses(runner: Runner) -> Iterator[Row]:
    for table in load_tables(runner):
        cells = table.format_cells() | {"distlearn": _fit_seeds(runner, table)}
        if runner.baseline_set != "none":
            cells["LightGBM, default"] = str(fit_lightgbm(table, {}))
            cells["Strong"] = str(fit_lightgbm(table, STRONG))
            is_small = len(table.train) <= MAX_ENCODED_ROWS
            cells["Strong, encoded"] = (
                str(fit_lightgbm(table, STRONG, is_encoded=True)) if is_small else "not run"
            )
        yield Row("Test loss on raw tables", cells)


def _fit_seeds(runner: Runner, table: Table) -> str:
    return format_fits([fit_distlearn(table, seed) for seed in range(runner.seed_count)])


def time_equal_loss(runner: Runner) -> Iterator[Row]:
    """LightGBM's time to distlearn's 1 − R². Its fastest time so far lowers the timeout."""
    for table in load_tables(runner, "beijing_air_quality"):
        title, fit = f"Time to distlearn's test loss on {table.name}", fit_distlearn(table)
        cells = {"Method": "distlearn", "Test loss": f"{fit.loss:.4f}"}
        yield Row(title, cells | {"Time": f"{fit.seconds:.1f} s"})
        timeout = runner.timeout or TIMEOUT_MULTIPLE * fit.seconds
        settings = ALL_SETTINGS if runner.baseline_set == "all" else DEFAULT_SETTINGS
        for rate, leaf_count, is_encoded in settings:
            X, X_test = encode_table(table, is_encoded)
            parameters = {"num_iterations": 10**6, "learning_rate": rate, "num_leaves": leaf_count}
            monitor = _LossMonitor(X_test, table.test["target"], fit.loss, timeout)
            train_lightgbm(table, X, parameters, callbacks=[monitor])
            name = f"LightGBM, rate {rate}, {leaf_count:,} leaves{', encoded' * is_encoded}"
            outcome = f"not reached in {monitor.seconds:.0f} s"
            if monitor.best_loss <= fit.loss:
                timeout = min(timeout, monitor.seconds)
                outcome = f"{monitor.seconds:.1f} s ({monitor.seconds / fit.seconds:.1f}×)"
            elif monitor.seconds < timeout:
                outcome += ", and no longer improving"
            yield Row(
                title, {"Method": name, "Test loss": f"{monitor.best_loss:.4f}", "Time": outcome}
            )


class _LossMonitor:
    """A LightGBM callback that stops at `target_loss`, at `timeout` or on a plateau."""

    def __init__(self, X: Any, y: pd.Series, target_loss: float, timeout: float) -> None:
        self.X, self.y, self.target_loss, self.timeout = X, y, target_loss, timeout
        self.predictions, self.best_loss, self.best_round = np.zeros(len(y)), math.inf, 0
        self.seconds, self.start_time = 0.0, time.perf_counter()

    def __call__(self, state: Any) -> None:
        if (round_count := state.iteration + 1) % EVALUATION_INTERVAL:
            return
        self.seconds += time.perf_counter() - self.start_time
        first = round_count - EVALUATION_INTERVAL
        self.predictions += state.model.predict(self.X, first, EVALUATION_INTERVAL)
        if (loss := 1 - r2_score(self.y, self.predictions)) < self.best_loss:
            self.best_loss, self.best_round = loss, round_count
        has_plateaued = round_count - self.best_round >= MAX_ROUNDS_WITHOUT_GAIN
        if loss <= self.target_loss or self.seconds >= self.timeout or has_plateaued:
            raise EarlyStopException(state.iteration, [])
        self.start_time = time.perf_counter()  # the evaluation is not counted


def measure_learning_curve(runner: Runner) -> Iterator[Row]:
    """The tables case has the loss on all rows."""
    for table in load_tables(runner, "beijing_air_quality", "flights_3m"):
        cells = table.format_cells()
        for name, fraction in {"A tenth": 1 / 10, "A third": 1 / 3}.items():
            rows = table.train.sample(frac=fraction, random_state=0)
            cells[name] = _fit_seeds(runner, replace(table, train=rows, path=None))
        yield Row("Test loss on a fraction of the training rows", cells)


def measure_row_orders(runner: Runner) -> Iterator[Row]:
    """The rows are read from Parquet in every pass, as if they did not fit in memory."""
    path = runner.directory / "ordered.parquet"
    for table in load_tables(runner, "beijing_air_quality"):
        cells, rows = table.format_cells(), table.train
        orders = {
            "Shuffled": np.random.default_rng(0).permutation(len(rows)),
            "Sorted by time": _get_times(rows, table.entry).argsort(),
            "Sorted by target": rows["target"].argsort(),
        }
        for name, order in orders.items():
            rows.iloc[order].to_parquet(path, index=False, row_group_size=ROW_GROUP_SIZE)
            with mock.patch.object(Engine, "_fits_in_memory", lambda self: not self.rows.is_lazy):
                cells[name] = _fit_seeds(runner, replace(table, path=path))
        yield Row("Test loss by the order of streamed rows", cells)


def _get_times(rows: pd.DataFrame, entry: dict) -> pd.Series:
    if names := entry["datetime_columns"]:
        return rows[names[0]]
    return pd.to_datetime(rows[["year", "month", "day", "hour"]])


def measure_later_dates(runner: Runner) -> Iterator[Row]:
    """The training and test rows are pooled, and split again by date."""
    for table in load_tables(runner, "nycflights13", "beijing_air_quality"):
        rows = pd.concat([table.train, table.test], ignore_index=True)
        indices, dates = pd.factorize(_get_times(rows, table.entry).dt.normalize(), sort=True)
        is_training = indices < TRAINING_DATE_FRACTION * len(dates)
        jobs = [(table.entry, rows)]
        if table.name == "nycflights13":
            name = f"{table.name}, delay over {DELAY_MINUTES} minutes"
            labeled = rows.assign(target=rows["target"] > DELAY_MINUTES)
            jobs.append((table.entry | {"name": name, "task": "binary"}, labeled))
        for entry, frame in jobs:
            split = Table(entry, frame[is_training], frame[~is_training], None)
            cells = split.format_cells() | {"distlearn": _fit_seeds(runner, split)}
            cells["LightGBM, default"] = str(fit_lightgbm(split, {}))
            yield Row("Test loss on later dates", cells)


def measure_poisson_deviance(runner: Runner) -> Iterator[Row]:
    """The logarithm of the column `Exposure` is the offset, and no longer an input."""
    for table in load_tables(runner, "fremtpl2"):
        warm_up_kernels(table)
        yield _compare_poisson_models(runner, table)


def _compare_poisson_models(runner: Runner, table: Table) -> Row:
    offset, test_offset = (np.log(rows.pop("Exposure")) for rows in (table.train, table.test))
    (X, y), (X_test, y_test) = split_target(table.train), split_target(table.test)
    cells, fits = table.format_cells(), []
    for seed in range(runner.seed_count):
        start_time = time.perf_counter()
        model = make_distlearn(table, seed, loss="poisson").fit(X, y, offset=offset)
        seconds = time.perf_counter() - start_time
        deviance = mean_poisson_deviance(y_test, model.predict(X_test, offset=test_offset))
        fits.append(log_fit(table.name, "distlearn", Fit(deviance, seconds)))
    cells["distlearn"] = format_fits(fits)

    # Given an offset, LightGBM fits no intercept.
    intercept = np.log(y.sum() / np.exp(offset).sum())
    constant = np.exp(test_offset + intercept)
    X, X_test = encode_table(table, is_encoded=False)
    for name, parameters in {"LightGBM, default": {}, "Strong": STRONG}.items():
        start_time = time.perf_counter()
        model = train_lightgbm(table, X, parameters | {"objective": "poisson"}, offset + intercept)
        seconds = time.perf_counter() - start_time
        deviance = mean_poisson_deviance(y_test, model.predict(X_test) * constant)
        cells[name] = str(Fit(deviance, seconds))
    cells["A constant rate"] = f"{mean_poisson_deviance(y_test, constant):.4f}"
    return Row("Mean Poisson deviance with an offset", cells)
