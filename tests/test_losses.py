"""Each loss's description, against the values and derivatives that the backend computes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

from distlearn.backends import cpu
from distlearn.losses import ALL_LOSSES, CLASSIFICATION_LOSSES, REGRESSION_LOSSES, SoftmaxLoss

PARAMETERS = {"epsilon": 0.7, "quantile": 0.8, "power": 1.4}
CLASSIFIER_LOSSES = {*CLASSIFICATION_LOSSES.values(), SoftmaxLoss}
# The squared loss appears twice, for regression and for classification.
LOSSES = [
    loss_class.from_parameters(PARAMETERS, has_labels)
    for loss_class in sorted(ALL_LOSSES, key=lambda loss_class: loss_class.name)
    for has_labels in (False, True)
    if loss_class in (CLASSIFIER_LOSSES if has_labels else REGRESSION_LOSSES.values())
]

each_loss = pytest.mark.parametrize("loss", LOSSES, ids=str)


def get_output_count(loss):
    return 3 if isinstance(loss, SoftmaxLoss) else 1


def draw_targets(loss, row_count, rng):
    if loss.has_labels:
        class_count = max(get_output_count(loss), 2)
        return 1.0 * rng.choice(class_count, (row_count, 1), p=rng.dirichlet([5] * class_count))
    return (
        rng.poisson(3, (row_count, 1)) + 0.5 * (loss.power == 2)
        if loss.has_log_link
        else rng.normal(5, 2, (row_count, 1))
    )


def evaluate_grid(loss, grid, target=1.0):
    """Return the value and two derivatives at each `grid` value of the target's own output."""
    output_count = get_output_count(loss)
    output = int(target) if output_count > 1 else 0
    raw = np.zeros((len(grid), output_count))
    raw[:, output] = grid
    # Each grid value is a separate model on one row, which keeps the losses apart.
    values, gradients, hessians = cpu.compute_loss_derivatives(
        loss, raw.reshape(1, -1), np.array([[target]]), np.ones(1), len(grid)
    )
    return values, gradients[0, output::output_count], hessians[0, output::output_count]


def test_every_loss_class_is_covered():
    assert {type(loss) for loss in LOSSES} == ALL_LOSSES


@each_loss
@given(seed=st.integers(0, 999))
def test_constant_is_near_minimum(loss, seed):
    rng, output_count = np.random.default_rng(seed), get_output_count(loss)
    y, sample_weight = draw_targets(loss, 200, rng), rng.uniform(0.1, 3, 200)

    def compute_cost_and_gradient(constant):
        raw = np.tile(constant, (200, 1))
        (cost,), gradients, _ = cpu.compute_loss_derivatives(loss, raw, y, sample_weight)
        return cost, gradients.sum(axis=0)

    constant = loss.fit_constant(y, sample_weight, output_count)
    minimum = optimize.minimize(
        compute_cost_and_gradient, constant + 0.3, jac=True, method="L-BFGS-B"
    )
    # The hinge uses the mean label for the majority label, and Huber's loss uses the median.
    max_ratio = {"hinge": 2, "huber": 1.01}.get(loss.name, 1 + 1e-4)
    assert constant.shape == (output_count,)
    assert compute_cost_and_gradient(constant)[0] <= max_ratio * minimum.fun


@each_loss
def test_constant_is_finite_for_all_zero_targets(loss):
    assert np.isfinite(
        loss.fit_constant(np.zeros((9, 1)), np.ones(9), get_output_count(loss))
    ).all()


@each_loss
def test_traits_match_derivatives(loss):
    grid = np.arange(-4000, 4001) / 1000 + 1e-4
    values, gradients, hessians = evaluate_grid(loss, grid)
    _, tail_gradients, _ = evaluate_grid(loss, np.array([-40.0, -20.0, 20.0, 40.0]))
    has_linear_tails = np.allclose(tail_gradients[::2], tail_gradients[1::2])

    assert loss.is_quadratic == (hessians[0] > 0 and np.ptp(hessians) == 0)
    assert loss.is_nonsmooth == (np.diff(gradients).max() > 0.5)
    assert loss.is_robust == (has_linear_tails and not loss.has_labels)
    assert loss.has_margin == np.array_equal(values == 0, grid > 1)
    score = (np.exp(grid) - 1) * np.exp((1 - loss.power) * grid)
    assert loss.has_log_link == np.allclose(gradients, score)
    # A negative log-likelihood has the gradient: probability of the target − 1.
    assert loss.has_probabilities == np.allclose(gradients, np.exp(-values) - 1)
    if not loss.has_log_link:  # whose second derivative is unbounded
        assert hessians.max() <= loss.max_hessian


@each_loss
def test_shift_invariance_matches_values(loss):
    rng = np.random.default_rng(0)
    raw, y = rng.normal(size=(20, get_output_count(loss))), draw_targets(loss, 20, rng)
    costs, _, _ = cpu.compute_loss_derivatives(loss, np.c_[raw, raw + 2], y, np.ones(20), 2)
    assert loss.is_shift_invariant == np.isclose(*costs)


@each_loss
@pytest.mark.parametrize("target", [0.0, 1.0])
def test_ramp_reproduces_piecewise_loss(loss, target):
    loss = loss.adapt_to_data(get_output_count(loss), lambda: 10.0)
    offset = loss.encode_targets(np.array([[target]]), 1)[0]
    if not loss.is_piecewise:
        with pytest.raises(NotImplementedError):
            loss.get_ramp(offset)
        return
    grid = np.arange(-4000, 4001) / 1000
    low, extent, smoothing = loss.get_ramp(offset)
    # The dual form of the Moreau envelope of max(low·x, (low + extent)·x).
    dual = np.clip((grid - offset) / smoothing, low, low + extent)
    values, gradients, _ = evaluate_grid(loss, grid, target)
    assert_allclose(values, dual * (grid - offset) - smoothing * dual**2 / 2, atol=1e-12)
    assert_allclose(gradients, dual, atol=1e-12)
