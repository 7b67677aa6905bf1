"""An end-to-end example: from a raw table in Parquet, across a cluster, to stored predictions."""

import logging
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from sklearn.frozen import FrozenEstimator

import distlearn as dl

TRAIN_ROW_COUNT, TEST_ROW_COUNT, DISPLAYED_ROW_COUNT = 150_000, 20_000, 5
ZONE_COUNT, NOISE_STD = 40, 2.0
WORKER_COUNT = 2


def run_demo() -> None:
    trips = _generate_trips(TRAIN_ROW_COUNT + TEST_ROW_COUNT, np.random.default_rng(0))
    print("Synthetic taxi trips, with text, timestamps and missing values:\n")
    print(trips.head(DISPLAYED_ROW_COUNT).to_string(index=False), end="\n\n")
    with tempfile.TemporaryDirectory(prefix="distlearn-demo-") as name:
        directory = Path(name)
        with _time_step(f"Write {TRAIN_ROW_COUNT:,} training rows to Parquet"):
            trips[:TRAIN_ROW_COUNT].to_parquet(directory / "train.parquet", row_group_size=25_000)
            trips[TRAIN_ROW_COUNT:].to_parquet(directory / "test.parquet")
        with _time_step(f"Start {WORKER_COUNT} workers on 127.0.0.1"):
            cluster = LocalCluster(
                n_workers=WORKER_COUNT,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",  # which by default listens on every interface
                local_directory=directory,
                silence_logs=logging.CRITICAL,
            )
        with cluster, Client(cluster) as client:
            client.run(_ignore_sigint)
            _fit_and_predict(directory)
    max_r2 = 1 - NOISE_STD**2 / trips["fare"].var()
    print(f"The noise allows an R2 of {max_r2:.4f}. The files have been removed.")


def _ignore_sigint() -> None:
    """A terminal interrupts the workers too, and each would print a traceback."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _fit_and_predict(directory: Path) -> None:
    train, test = (dl.read_table(directory / f"{name}.parquet") for name in ("train", "test"))
    X, X_test = train.drop(columns="fare"), test.drop(columns="fare")
    # A small network keeps the demo short; by default its size follows the data.
    features = dl.AdaptiveFourier(64, hidden_layer_sizes=(64,), max_epochs=2)
    for solver, title in [
        ("sgd", "Learn features, and fit by averaged SGD (a first run compiles)"),
        ("wgd", "Fit on the same features by waypoint gradient descent"),
    ]:
        with _time_step(title):
            model = dl.RandomFeatureRegressor(
                features, solver=solver, verbose=False, random_state=0
            )
            model.fit(X, train["fare"])
        score = model.score(X_test, test["fare"])
        print(f'  test R2 {score:.4f} with solver="{solver}", after {model.n_passes_:.3g} passes')
        features = FrozenEstimator(model.transformer_)
    with _time_step(f"Write {TEST_ROW_COUNT:,} predictions to Parquet"):
        test.assign(prediction=model.predict(X_test)).to_parquet(directory / "predictions")


def _generate_trips(row_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """The fare depends nonlinearly on the distance, the zone, the hour and the payment."""
    seconds = rng.integers(0, 90 * 86400, row_count)
    zones, distance = rng.integers(0, ZONE_COUNT, row_count), rng.gamma(3, 1.5, row_count).round(1)
    trips = pd.DataFrame(
        {
            "start": pd.Timestamp("2026-01-01") + pd.to_timedelta(seconds, "s"),
            "zone": np.array([f"Z{index:02}" for index in range(ZONE_COUNT)])[zones],
            "distance": distance,
            "payment": rng.choice(np.array(["card", "cash", None]), row_count),
            "passengers": rng.choice([1, 2, 3, np.nan], row_count),
        }
    )
    rate = rng.uniform(1.5, 3, ZONE_COUNT)[zones] * (1 + np.cos(seconds * 4 * np.pi / 86400) / 4)
    fare = 3 + rate * distance + 2 * (trips["payment"] == "card")
    return trips.assign(fare=(fare + rng.normal(0, NOISE_STD, row_count)).round(2))


@contextmanager
def _time_step(title: str) -> Iterator[None]:
    print(f"{title:<64}", end="", flush=True)
    start_time = time.monotonic()
    try:
        yield
    finally:
        print(f"{time.monotonic() - start_time:5.1f} s", flush=True)
