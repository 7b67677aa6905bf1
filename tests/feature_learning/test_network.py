"""The network and its embedding tables, against float64 NumPy."""

import numpy as np
import pytest

from distlearn import losses
from distlearn.backends import cpu
from distlearn.backends.specs import EMBEDDING_SIZE, Position
from distlearn.data.block import Block
from distlearn.feature_learning.encoder import NetworkInputs
from distlearn.feature_learning.network import Architecture, Network
from distlearn.feature_learning.task import StandardizedLoss

ROW_COUNT, VALUE_COUNT, ENTRY_COUNT = 37, 3, 12
EMBEDDING_COLUMNS = np.array([0, 0, EMBEDDING_SIZE])  # the first two tables share their inputs


def make_problem(rng, widths):
    input_count = 2 * EMBEDDING_SIZE + VALUE_COUNT + 1
    architecture = Architecture(EMBEDDING_COLUMNS, ENTRY_COUNT, (input_count, *widths))
    parameters = architecture.draw_parameters(np.ones(ENTRY_COUNT, bool), rng)
    head = architecture.split_weights(parameters)[-1]
    head[:] = rng.normal(0, 0.3, head.shape)
    indices = rng.uniform(0, ENTRY_COUNT - 2, (ROW_COUNT, 3)).astype(np.float32)
    indices[:, 2] = indices[:, 2].round()
    values = rng.normal(size=(ROW_COUNT, VALUE_COUNT)).astype(np.float32)
    return architecture, parameters, NetworkInputs(indices, values)


def compute_expected_outputs(architecture, parameters, inputs):
    *hidden_layers, last_layer, head = architecture.split_weights(parameters.astype(float))
    embeddings = architecture.get_embeddings(parameters.astype(float))
    vectors = np.stack([np.interp(inputs.indices, range(ENTRY_COUNT), e) for e in embeddings.T], 2)
    units = np.c_[vectors[:, 0] + vectors[:, 1], vectors[:, 2], inputs.values, np.ones(ROW_COUNT)]
    for layer in hidden_layers:
        units = np.c_[np.maximum(units @ layer[:, :-1], 0), np.ones(ROW_COUNT)]
    angles, linear_units = np.hsplit(units @ last_layer[:, :-1], [architecture.cosine_count])
    return np.c_[np.cos(angles), linear_units, np.ones(ROW_COUNT)] @ head * architecture.head_scale


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-6)])
@pytest.mark.parametrize("widths", [(2, 2, 1), (5, 10, 2), (16, 7, 33, 4)])
def test_outputs_match_numpy(widths, dtype, tolerance):
    architecture, parameters, inputs = make_problem(np.random.default_rng(0), widths)
    network = Network(architecture, parameters.astype(dtype), ROW_COUNT + 5)
    expected = compute_expected_outputs(architecture, parameters, inputs)
    for rows in slice(None), slice(3, 4), slice(0):
        outputs = network.compute_outputs(inputs.take_rows(rows))
        np.testing.assert_allclose(outputs, expected[rows], atol=tolerance)


@pytest.mark.parametrize(
    ("loss", "output_count"),
    [
        (losses.SquaredLoss(), 1),
        (losses.SquaredLoss(), 3),
        (losses.SquaredLoss(has_labels=True), 3),
        (losses.HuberLoss(level=0.8), 2),
        (losses.QuantileLoss(level=(0.1, 0.5, 0.9)), 3),
        (losses.PoissonLoss(), 2),
        (losses.GammaLoss(level=2.0), 1),
        (losses.TweedieLoss(level=1.4), 2),
        (losses.LogisticLoss(has_labels=True), 1),
        (losses.LogisticLoss(has_labels=True), 4),
        (losses.LogisticLoss(has_labels=True, is_multilabel=True), 3),
        (losses.HingeLoss(has_labels=True), 3),
        (losses.SquaredHingeLoss(has_labels=True), 1),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_gradient_matches_finite_differences(loss, output_count):
    rng = np.random.default_rng(0)
    architecture, parameters, inputs = make_problem(rng, (12, 9, 21, output_count))
    y = rng.gamma(2, size=(ROW_COUNT, 1 if loss.name == "quantile" else output_count))
    if loss.is_multilabel:
        y = 1.0 * (y > 2)
    elif loss.has_labels:
        y = 1.0 * rng.integers(max(output_count, 2), size=(ROW_COUNT, 1))
    rows = Block(inputs.values, y, rng.random(ROW_COUNT))
    objective = StandardizedLoss.from_rows(loss, rows, output_count, ROW_COUNT)
    rows = objective.standardize_rows(rows)

    network = Network(architecture, parameters, ROW_COUNT + 5, is_training=True)
    gradient = np.zeros_like(parameters)
    _, output_gradient = objective.compute_gradient(network.compute_outputs(inputs), rows)
    network.backpropagate_gradient(inputs, output_gradient, gradient)

    def compute_cost(point):
        outputs = compute_expected_outputs(architecture, point, inputs)
        return objective.compute_gradient(outputs, rows)[0]

    indices = np.arange(len(parameters))
    for part in *architecture.split_weights(indices), architecture.get_embeddings(indices):
        step = np.zeros(len(parameters))
        step[part] = 1e-7 * rng.normal(size=part.shape)
        expected = (compute_cost(parameters + step) - compute_cost(parameters - step)) / 2
        assert abs(gradient @ step - expected) < 1e-10 * np.linalg.norm(gradient[part])


def test_embedding_indices_stay_in_their_tables():
    positions = [0, 1.25, 4, 900, Position.BELOW_RANGE, Position.ABOVE_RANGE, Position.MISSING]
    # A table of five knots and a missing value, and one of three knots for the same variable.
    tables = np.array([1, 1]), np.array([1, 0.5]), np.array([0, 6, 10])
    indices = cpu.index_embeddings(np.c_[np.zeros(7), positions], *tables)
    assert indices.T.tolist() == [[0, 1.25, 4, 4, 0, 4, 5], [6, 6.625, 8, 8, 6, 8, 9]]
