from types import SimpleNamespace

import numpy as np
import pytest

from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import generate_split_uniforms
from distlearn.engine import training_data
from distlearn.engine.checkpoint import Checkpoint
from distlearn.engine.targets import build_regression_targets
from distlearn.losses import SquaredLoss
from distlearn.schema.schema import Schema


def build_dataset(row_count, **arrays):
    """The target is the row's index."""
    X = np.random.default_rng(row_count).normal(size=(row_count, 2))
    return BlockedDataset(X, np.arange(row_count), **arrays)


def open_data(dataset, sample_size=2000, validation_fraction=None):
    return training_data.open_training_data(
        dataset,
        build_regression_targets(dataset, SquaredLoss()),
        sample_size,
        Checkpoint(SimpleNamespace(random_state=0), None),
        validation_fraction,
        schema=Schema.from_column_count(dataset.X.shape[1]),
    )


@pytest.mark.parametrize("sample_size", [2000, 20000])
def test_validation_rows_are_the_weighted_rows_below_the_fraction(sample_size, monkeypatch):
    monkeypatch.setattr(training_data, "MAX_VALIDATION_ROWS", 500)
    weights = np.arange(10000) % 3
    with open_data(build_dataset(10000, sample_weight=weights), sample_size) as data:
        uniforms = generate_split_uniforms(data.engine.take_rows(np.arange(10000)))
        expected = np.flatnonzero((uniforms < 0.05) & (weights > 0))
        assert data.holdout_fraction == 0.05
        np.testing.assert_array_equal(data.validation_rows.y[:, 0], expected)
        np.testing.assert_array_equal(data.validation_rows.sample_weight, weights[expected])
        assert data.engine.pass_count == 0


@pytest.mark.parametrize(("row_count", "group_count"), [(2, 2), (9, 9), (900, 3), (9000, 4)])
def test_holdout_of_few_groups_has_rows_on_both_sides(row_count, group_count):
    groups = np.arange(row_count) % group_count
    with open_data(build_dataset(row_count, groups=groups)) as data:
        indices = data.validation_rows.y[:, 0].astype(int)
        np.testing.assert_array_equal(indices, np.flatnonzero(groups == groups[indices[0]]))


def test_validation_rows_of_large_groups_are_bounded(monkeypatch):
    monkeypatch.setattr(training_data, "MAX_VALIDATION_ROWS", 100)
    with open_data(build_dataset(20000, groups=np.arange(20000) // 5000)) as data:
        assert 150 < data.validation_rows.row_count < 250
        assert len(set(data.validation_rows.groups)) == 1


def test_explicit_validation_rows_replace_the_holdout():
    dataset = build_dataset(500)
    dataset.validation = build_dataset(70)
    with open_data(dataset, validation_fraction=0.1) as data:
        assert data.holdout_fraction == 0
        assert (data.engine.row_count, data.validation_engine.row_count) == (500, 70)
        np.testing.assert_array_equal(data.validation_rows.X, dataset.validation.X)
