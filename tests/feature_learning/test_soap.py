"""The optimizer: sparse updates against dense ones, and the change of eigenbases."""

import functools

import numpy as np
import pytest

from distlearn.feature_learning import soap
from distlearn.feature_learning.network import Architecture

ARCHITECTURE = Architecture(np.array([0]), 1000, (10, 6, 4, 2))
ENTRY_RATES = np.linspace(0.2, 1, 1000, dtype=np.float32)
WEIGHT_COUNT = ARCHITECTURE.weight_count


@pytest.fixture
def state():
    parameters = ARCHITECTURE.draw_parameters(np.ones(1000, bool), np.random.default_rng(0))
    return soap.OptimizerState.from_parameters(ARCHITECTURE, parameters)


def train_replica(state, entries, rate=0.01):
    """Return a replica after one step on a gradient in the weights and in `entries`, and that."""
    rng, replica = np.random.default_rng(entries), soap.Replica(ARCHITECTURE, state, ENTRY_RATES)
    replica.gradient[:WEIGHT_COUNT] = rng.normal(size=WEIGHT_COUNT)
    embedding_gradient = ARCHITECTURE.get_embeddings(replica.gradient)
    embedding_gradient[entries] = rng.normal(size=embedding_gradient[entries].shape)
    gradient = replica.gradient.copy()
    replica.take_step(rate, 0.0)
    return replica, gradient


def test_first_step_follows_sign_of_gradient(state):
    replica, gradient = train_replica(state, [3, 999], rate=0.01)
    rates = np.full(len(gradient), 0.01)
    ARCHITECTURE.get_embeddings(rates)[:] *= soap.EMBEDDING_RATE_RATIO * ENTRY_RATES[:, None]
    expected = state.parameters - rates * np.sign(gradient)
    np.testing.assert_allclose(replica.parameters, expected, atol=1e-6)
    assert not ARCHITECTURE.get_embeddings(replica.gradient).any()


def test_sparse_updates_give_mean_of_replicas(state):
    replicas = [train_replica(state, entries)[0] for entries in ([3, 500], [0, 3, 999], [])]
    update = functools.reduce(soap.add_updates, [replica.build_update() for replica in replicas])
    assert update.entries.tolist() == [0, 3, 500, 999]
    assert len(update.changes) == 4
    result = soap.apply_update(ARCHITECTURE, state, update, soap.StepSizes(*np.zeros((3, 1))))
    assert result.step == 1
    for name, tolerance in [("parameters", 1e-6), ("momentum", 1e-6), ("variance", 1e-2)]:
        expected = np.mean([getattr(replica, name) for replica in replicas], axis=0)
        np.testing.assert_allclose(getattr(result, name), expected, rtol=tolerance, atol=1e-7)


def test_unused_embeddings_decay(state):
    update = train_replica(state, [0])[0].build_update()
    sizes = soap.StepSizes(np.zeros(2), np.zeros(2), np.array([0.01, 0.02]))
    result = soap.apply_update(ARCHITECTURE, state, update, sizes)
    actual, initial = (ARCHITECTURE.get_embeddings(each.parameters)[1:] for each in (result, state))
    np.testing.assert_allclose(actual, 0.99 * 0.98 * initial, rtol=1e-6)


def test_new_bases_diagonalize_factors_and_preserve_momentum(state):
    replica, gradient = train_replica(state, [0])
    state = state._replace(momentum=replica.momentum, variance=replica.variance)
    result = soap.refresh_bases(ARCHITECTURE, state, replica.factors)
    matrices = map(ARCHITECTURE.split_weights, (gradient, result.momentum))
    for matrix, momentum, left, right in zip(
        *matrices, result.bases[::2], result.bases[1::2], strict=True
    ):
        np.testing.assert_allclose(left @ momentum @ right.T, matrix, atol=1e-5)
        for product in momentum @ momentum.T, momentum.T @ momentum:
            np.testing.assert_allclose(product, np.diag(np.diag(product)), atol=1e-4)
    assert result.variance.sum() == pytest.approx(state.variance.sum(), rel=1e-5)
