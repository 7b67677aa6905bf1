"""The loss kernel against formulas and finite differences."""

import numpy as np
import pytest
from scipy import special

from distlearn.backends import cpu
from tests.backends.support import SMOOTH_LOSSES, Loss, assert_close, generate_targets

LOSSES = [
    *SMOOTH_LOSSES,
    Loss("squared", True),
    Loss("huber", level=0.7),
    Loss("quantile", level=0.2),
    Loss("quantile", level=0.9, smoothing=0.8),
    Loss("poisson"),
    Loss("tweedie", level=1.3, output_weight=0.6),
    Loss("gamma", level=2.0),
    Loss("hinge", True),
    Loss("hinge", True, smoothing=0.5),
    Loss("squared_hinge", True),
]


def smooth_maximum(x, low, high, smoothing):
    """Return the Moreau envelope of max(low·x, high·x), from its dual form."""
    dual = np.clip(x / smoothing, low, high) if smoothing else np.where(x > 0, high, low)
    return dual * x - smoothing * dual**2 / 2


def compute_tweedie_loss(power, mean, y):
    a, b = 1 - power, 2 - power
    return y**b / (a * b) - y * mean**a / a + mean**b / b


def compute_row_losses(loss, raw, y):
    if loss.name == "softmax":
        return -np.take_along_axis(special.log_softmax(raw, axis=1), y.astype(int), 1)[:, 0]
    if loss.has_labels:
        y = np.where(y == (np.arange(raw.shape[1]) if raw.shape[1] > 1 else 1), 1.0, -1.0)
    formulas = {
        "squared": lambda: (raw - y) ** 2 / 2,
        "huber": lambda: special.huber(loss.level, raw - y),
        "quantile": lambda: smooth_maximum(y - raw, loss.level - 1, loss.level, loss.smoothing),
        "poisson": lambda: special.kl_div(y, np.exp(raw)),
        "tweedie": lambda: compute_tweedie_loss(loss.level, np.exp(raw), y),
        "gamma": lambda: raw - np.log(y) + y * np.exp(-raw) - 1,
        "logistic": lambda: np.logaddexp(0, -y * raw),
        "hinge": lambda: smooth_maximum(1 - y * raw, 0, 1, loss.smoothing),
        "squared_hinge": lambda: np.maximum(1 - y * raw, 0) ** 2,
    }
    return loss.output_weight * formulas[loss.name]().sum(axis=1)


@pytest.mark.parametrize("loss", LOSSES, ids=str)
@pytest.mark.parametrize("output_count", [1, 3, 40])
def test_losses_match_formulas_and_finite_differences(loss, output_count):
    rng = np.random.default_rng(0)
    raw, sample_weight = rng.normal(0, 2, (21, 2 * output_count)), rng.random(21)
    y = generate_targets(rng, loss, 21, output_count)
    costs, gradient, hessian = cpu.compute_loss_derivatives(loss, raw, y, sample_weight, 2)

    def compute_model_losses(raw):
        return sample_weight * [compute_row_losses(loss, half, y) for half in np.hsplit(raw, 2)]

    def compute_gradient(raw):
        return cpu.compute_loss_derivatives(loss, raw, y, sample_weight, 2)[1]

    assert_close(costs, compute_model_losses(raw).sum(axis=1), 1e-13)
    for k, step in enumerate(1e-6 * np.eye(raw.shape[1])):
        difference = compute_model_losses(raw + step) - compute_model_losses(raw - step)
        assert_close(gradient[:, k], difference.sum(axis=0) / 2e-6, 1e-6)
        difference = compute_gradient(raw + step) - compute_gradient(raw - step)
        assert_close(hessian[:, k], difference[:, k] / 2e-6, 1e-6)


@pytest.mark.parametrize("loss", LOSSES, ids=str)
@pytest.mark.parametrize("magnitude", [1e2, 1e4, 1e100])
def test_losses_are_finite_and_accurate_at_extreme_predictions(loss, magnitude):
    rng = np.random.default_rng(0)
    raw, y = magnitude * rng.normal(size=(30, 3)), generate_targets(rng, loss, 30, 3)
    costs, gradient, hessian = cpu.compute_loss_derivatives(loss, raw, y, np.ones(30))
    assert all(np.isfinite(array).all() for array in (costs, gradient, hessian))
    assert hessian.min() >= 0
    if loss.name not in ("poisson", "tweedie", "gamma"):  # which are linearized in this range
        assert costs[0] == pytest.approx(compute_row_losses(loss, raw, y).sum(), rel=1e-12)


def test_outputs_cycle_through_targets_and_settings():
    rng = np.random.default_rng(0)
    raw, y, sample_weight = rng.normal(size=(9, 6)), rng.normal(size=(9, 3)), rng.random(9)
    settings = (0.1, 0.5, 0.8), (0.3, 0.2, 0.1), (1.0, 2.0, 3.0)
    loss = Loss("quantile", False, *settings)
    costs, _, _ = cpu.compute_loss_derivatives(loss, raw, y, sample_weight, 6)
    for k in range(6):
        single = Loss("quantile", False, *np.array(settings)[:, k % 3])
        expected = sample_weight @ compute_row_losses(single, raw[:, [k]], y[:, [k % 3]])
        assert costs[k] == pytest.approx(expected)


@pytest.mark.parametrize("power", [1 + 1e-12, 2 - 1e-12])
def test_tweedie_loss_is_precise_near_its_limits(power):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(20, 1)), rng.exponential(size=(20, 1)), np.ones(20)
    limit = Loss("poisson") if power < 1.5 else Loss("gamma", level=2.0)
    actual = cpu.compute_loss_derivatives(Loss("tweedie", level=power), *data)
    for pair in zip(actual, cpu.compute_loss_derivatives(limit, *data), strict=True):
        assert_close(*pair, 1e-10)
