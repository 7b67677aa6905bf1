"""Small problems that take the paths of large ones."""

import numpy as np
import pandas as pd

import distlearn as dl
from distlearn.data import layout
from distlearn.feature_learning import blending, embedding
from tests.linear_support import shrink_driver_sample


def shrink_learner(monkeypatch):
    """Train a network alone, with short trials, and on all rows if there are over about 2,000."""
    shrink_driver_sample(monkeypatch)
    monkeypatch.setattr(dl.AdaptiveFourier, "sample_size", 2000)
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 1000)
    monkeypatch.setattr(blending, "MAX_PRIOR_ROWS", 0)
    monkeypatch.setattr(embedding, "NARROW_WIDTHS", (16, 16))
    monkeypatch.setattr(embedding, "MAX_TRIAL_EPOCHS", 6)
    monkeypatch.setattr(embedding, "CROSS_STAGES", 1)


def make_network_map(n_components=32, **parameters):
    parameters = {"hidden_layer_sizes": (24,), "max_epochs": 5, "random_state": 0, **parameters}
    return dl.AdaptiveFourier(n_components, **parameters)


def make_network_regressor(transformer=None, **parameters):
    transformer = transformer or make_network_map()
    return dl.RandomFeatureRegressor(transformer, random_state=0, **parameters)


def make_crossed_regression(row_count, seed=0):
    """Return X and a target with a random effect for each of 900 pairs of the first two columns."""
    rng = np.random.default_rng(seed)
    codes, numbers = rng.integers(30, size=(row_count, 2)), rng.normal(size=(row_count, 2))
    effects = np.random.default_rng(100).normal(size=(30, 30))[*codes.T]
    return np.c_[codes, numbers], effects + numbers[:, 0] + rng.normal(0, 0.3, row_count)


def make_crossed_table(row_count, seed=0):
    """Return the crossed regression as a table with text, missing values and times."""
    X, y = make_crossed_regression(row_count, seed)
    columns = {
        "origin": [f"from {code:.0f}" for code in X[:, 0]],
        "destination": [f"to {code:.0f}" for code in X[:, 1]],
        "distance": X[:, 2],
        "weight": np.where(X[:, 3] > 1, np.nan, X[:, 3]),
        "time": pd.Timestamp("2020") + pd.to_timedelta(np.arange(row_count) % 997, "h"),
        "agent": [f"agent {index % 70}" for index in range(row_count)],
    }
    return pd.DataFrame(columns), y
