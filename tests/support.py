"""Datasets and clusters that several test files use."""

import json
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import LocalCluster


def load_reference(name):
    """Return the recorded outputs of pyrfm ("sgd") or sklvq ("wgd")."""
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def start_loopback_cluster(n_workers=2, **options):
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", **options}
    return LocalCluster(n_workers=n_workers, host="127.0.0.1", **options)


def make_nonlinear_regression(row_count, column_count=4, noise=0.1, seed=0):
    """Return X and a target that is a smooth function of its first three columns."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + noise * rng.normal(size=row_count)


def make_nonlinear_classification(row_count, class_count=3, **options):
    """Return X and balanced classes: the quantile bins of the regression target."""
    X, y = make_nonlinear_regression(row_count, **options)
    return X, np.quantile(y, np.arange(1, class_count) / class_count).searchsorted(y)


def make_unreadable_array(*shape):
    """Return a Dask array that fails the test if it is computed."""

    def fail_on_read(_):
        pytest.fail("The data was read.")

    return da.zeros(shape, chunks=-1).map_blocks(fail_on_read, meta=np.empty((0,) * len(shape)))
