"""The losses: all that the driver needs to know of each.

The value and the derivatives of a loss are computed by the backend, under the same `name`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from distlearn.utils.types import ArrayLike, FloatArray

# Huber's threshold for 95% efficiency under Gaussian noise, in median absolute residuals.
HUBER_THRESHOLD = 1.345 / 0.6745
# Smoothing over this many median absolute residuals changes the objective by under 0.5%.
QUANTILE_SMOOTHING = 0.02
# Smoothing over this much of the margin changes the objective by up to twice this fraction, on
# separable rows. That leaves the solver the rest of the 1% by which a fit may miss the minimum.
HINGE_SMOOTHING = 0.004
# A squared hinge is a hinge smoothed over its whole range, here up to a margin violation of 50.
SQUARED_HINGE_MAX_GRADIENT = 100
# Bounds a predicted mean to about 1e±100, so that its square and its logarithm are finite.
MAX_LOG_MEAN = 230.0

type PerOutput = float | tuple[float, ...]
"""One value for all outputs, or one for each. Unlike an array, it keeps a `Loss` hashable."""
type ScaleEstimator = Callable[[], FloatArray | float]
"""Returns a median absolute residual, for all outputs or for each."""


def to_per_output(values: ArrayLike) -> PerOutput:
    first, *others = np.ravel(values).astype(float).tolist()
    return (first, *others) if others else first


@dataclass(frozen=True)
class Loss:
    """A function of one raw prediction and its target, summed over a model's outputs.

    With `has_labels`, y is one column of class indices. The target of output k is then +1 for
    class k and −1 otherwise; a single output stands for class 1. If `is_multilabel`, y instead
    has a column of 0 and 1 for each output.
    """

    name: ClassVar[str]
    is_quadratic: ClassVar[bool] = False
    is_robust: ClassVar[bool] = False  # a regression loss that grows linearly in the residual
    is_nonsmooth: ClassVar[bool] = False  # the gradient is discontinuous before `smoothing`
    is_piecewise: ClassVar[bool] = False  # it has `get_ramp`, for the interior-point method
    has_margin: ClassVar[bool] = False  # it is zero for rows beyond a margin of 1
    has_probabilities: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False  # the mean is exp(raw), so targets are not negative
    is_shift_invariant: ClassVar[bool] = False  # adding a constant to all outputs has no effect
    max_hessian: ClassVar[float] = 1.0  # bounds the step size of sequential SGD

    has_labels: bool = False
    level: PerOutput = 0.0  # Huber's threshold, the quantile, or Tweedie's power
    smoothing: PerOutput = 0.0  # the width over which a non-differentiable point is smoothed
    output_weight: PerOutput = 1.0  # a factor on a regression loss that is not quadratic
    is_multilabel: bool = False

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], has_labels: bool) -> Loss:
        """Build the loss from an estimator's `parameters`."""
        return cls(has_labels)

    def count_outputs(self, target_count: int) -> int:
        """Return the number of outputs for `target_count` regression targets."""
        return target_count

    def count_terms(self, output_count: int) -> int:
        """Return the number of parts of the loss that have their own scale."""
        return 1 if self.has_labels else output_count

    def compute_alpha_scales(self, constant: FloatArray, l1_ratio: float) -> ArrayLike:
        """Return how each output's alpha must follow its target's units, for an equivalent fit.

        `constant` is the result of `fit_constant`.
        """
        return 1.0

    def adapt_to_data(self, output_count: int, get_residual_scale: ScaleEstimator) -> Loss:
        """Return the loss to train with."""
        return self

    def select_output(self, output: int) -> Self:
        """Return the loss of one output alone."""
        values: dict[str, Any] = vars(self)
        return replace(self, **{k: v[output] for k, v in values.items() if isinstance(v, tuple)})

    def get_fitted_attributes(self) -> dict[str, Any]:
        """Return the values from `adapt_to_data` that an estimator publishes."""
        return {}

    def replace_smoothing(self, smoothing: ArrayLike) -> Self:
        return replace(self, smoothing=to_per_output(smoothing))

    def encode_targets(self, y: FloatArray, output_count: int) -> FloatArray:
        """Return the target of each output, as (row, output)."""
        if not self.has_labels:
            return y if y.shape[1] == output_count else np.repeat(y, output_count, axis=1)
        positive_labels = np.arange(output_count) if output_count > y.shape[1] else 1
        return np.where(y == positive_labels, 1.0, -1.0)

    def apply_inverse_link(self, raw: FloatArray) -> FloatArray:
        return raw

    def apply_offset(self, predictions: ArrayLike, offset: ArrayLike) -> ArrayLike:
        """Return what `predictions` become if `offset` is added to the raw predictions."""
        return predictions + offset

    def predict_targets(self, raw: FloatArray) -> FloatArray:
        """Return one prediction for each column of y, which scores compare it with."""
        return self.apply_inverse_link(raw)

    def fit_constant(self, y: FloatArray, weight: FloatArray, output_count: int) -> FloatArray:
        """Return a nearly optimal constant raw prediction for each output."""
        mean = weight @ self.encode_targets(y, output_count) / weight.sum()
        return self._apply_link(mean, pseudocount=0.1 / len(y))

    def _apply_link(self, mean: FloatArray, pseudocount: float) -> FloatArray:
        """`pseudocount` keeps the result finite for an empty class, or for all-zero counts."""
        return mean

    @property
    def power(self) -> Any:
        """The exponent of the mean in a target's variance, if the loss `has_log_link`."""
        return self.level

    @property
    def targets_key(self) -> tuple[bool, bool, int]:
        """Losses with equal keys accept the same targets, and have as many outputs for them."""
        return self.has_log_link, self.has_log_link and self.power == 2, self.count_outputs(1)

    @property
    def hessian_radius(self) -> ArrayLike:
        """The smallest radius over which to average a piecewise constant second derivative."""
        return self.smoothing

    @property
    def summary_radius(self) -> ArrayLike:
        """That radius for a Hessian that must stay valid while later batches move the model."""
        return float(self.has_margin)

    @property
    def coarse_smoothing(self) -> ArrayLike:
        """A smoothing that speeds up the solvers and hardly changes the best alpha."""
        return np.multiply(25, self.smoothing)

    def get_initial_smoothing(self, y: FloatArray, constant: FloatArray) -> ArrayLike:
        """Return the smoothing at which continuation starts from a `constant` prediction."""
        return 0.0

    def get_ramp(self, targets: FloatArray) -> tuple[ArrayLike, float, ArrayLike]:
        """Return one output's lowest gradient, its range of gradients, and the smoothing."""
        raise NotImplementedError


class SquaredLoss(Loss):
    name = "squared"
    is_quadratic = True


class HuberLoss(Loss):
    """A `level` of 0 is set from the residuals."""

    name = "huber"
    is_robust = True

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], has_labels: bool) -> Self:
        epsilon = parameters["epsilon"]
        return cls(level=0.0 if isinstance(epsilon, str) else float(epsilon))

    def adapt_to_data(self, output_count: int, get_residual_scale: ScaleEstimator) -> Loss:
        level = self.level or to_per_output(HUBER_THRESHOLD * get_residual_scale())
        return replace(self, level=level)

    def compute_alpha_scales(self, constant: FloatArray, l1_ratio: float) -> ArrayLike:
        return np.power(self.level, l1_ratio)

    def get_fitted_attributes(self) -> dict[str, Any]:
        return {"epsilon_": np.array(self.level) if np.ndim(self.level) else self.level}

    def fit_constant(self, y: FloatArray, weight: FloatArray, output_count: int) -> FloatArray:
        return QuantileLoss(level=0.5).fit_constant(y, weight, output_count)

    @property
    def hessian_radius(self) -> ArrayLike:
        return self.level

    summary_radius = hessian_radius


class QuantileLoss(Loss):
    """With several levels, which increase, each is an output for the one target."""

    name = "quantile"
    is_robust = is_nonsmooth = is_piecewise = True

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], has_labels: bool) -> Self:
        return cls(level=to_per_output(parameters["quantile"]))

    def count_outputs(self, target_count: int) -> int:
        if np.ndim(self.level) and target_count > 1:
            raise ValueError(f"A list of quantiles needs one target, but y has {target_count}.")
        return target_count * np.size(self.level)

    def apply_inverse_link(self, raw: FloatArray) -> FloatArray:
        # Monotone rearrangement: sorted quantiles cannot cross, and have no higher summed loss.
        return np.sort(raw, axis=1) if np.ndim(self.level) else raw

    def predict_targets(self, raw: FloatArray) -> FloatArray:
        """Of several quantiles, return the one nearest to the median."""
        if not np.ndim(self.level):
            return raw
        return self.apply_inverse_link(raw)[:, [np.abs(np.subtract(self.level, 0.5)).argmin()]]

    def adapt_to_data(self, output_count: int, get_residual_scale: ScaleEstimator) -> Loss:
        return self.replace_smoothing(QUANTILE_SMOOTHING * get_residual_scale())

    def compute_alpha_scales(self, constant: FloatArray, l1_ratio: float) -> ArrayLike:
        return np.power(self.smoothing, l1_ratio - 1)

    def fit_constant(self, y: FloatArray, weight: FloatArray, output_count: int) -> FloatArray:
        levels = np.broadcast_to(self.level, output_count)
        pairs = zip(self.encode_targets(y, output_count).T, levels, strict=True)
        return np.array(
            [np.quantile(*pair, weights=weight, method="inverted_cdf") for pair in pairs]
        )

    @property
    def summary_radius(self) -> ArrayLike:
        return np.multiply(50, self.smoothing)

    def get_initial_smoothing(self, y: FloatArray, constant: FloatArray) -> ArrayLike:
        return 2 * np.quantile(np.abs(y - constant), 0.75, axis=0)

    def get_ramp(self, targets: FloatArray) -> tuple[ArrayLike, float, ArrayLike]:
        return np.negative(self.level), 1, self.smoothing


class DevianceLoss(Loss):
    """Half the deviance of targets whose variance is proportional to mean^`power`."""

    has_log_link = True

    def apply_inverse_link(self, raw: FloatArray) -> FloatArray:
        return np.exp(raw.clip(-MAX_LOG_MEAN, MAX_LOG_MEAN))

    def apply_offset(self, predictions: ArrayLike, offset: ArrayLike) -> ArrayLike:
        return predictions * self.apply_inverse_link(offset)

    def compute_alpha_scales(self, constant: FloatArray, l1_ratio: float) -> ArrayLike:
        return np.exp((2 - self.power) * constant)

    def _apply_link(self, mean: FloatArray, pseudocount: float) -> FloatArray:
        return np.log(np.where(mean > 0, mean, pseudocount))


class PoissonLoss(DevianceLoss):
    name = "poisson"
    power = 1.0


class GammaLoss(DevianceLoss):
    name = "gamma"

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], has_labels: bool) -> Loss:
        return cls(level=2.0)


class TweedieLoss(DevianceLoss):
    name = "tweedie"

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], has_labels: bool) -> Loss:
        power = float(parameters["power"])
        return {1.0: PoissonLoss(), 2.0: GammaLoss(level=2.0)}.get(power, cls(level=power))


class LogisticLoss(Loss):
    name = "logistic"
    has_probabilities = True
    max_hessian = 0.25

    def adapt_to_data(self, output_count: int, get_residual_scale: ScaleEstimator) -> Loss:
        return self if output_count == 1 or self.is_multilabel else SoftmaxLoss(has_labels=True)

    def _apply_link(self, mean: FloatArray, pseudocount: float) -> FloatArray:
        return np.log((1 + mean + pseudocount) / (1 - mean + pseudocount))


class SoftmaxLoss(LogisticLoss):
    name = "softmax"
    is_shift_invariant = True
    max_hessian = 0.5

    def _apply_link(self, mean: FloatArray, pseudocount: float) -> FloatArray:
        logarithms = np.log(1 + mean + pseudocount)
        return logarithms - logarithms.mean()


class HingeLoss(Loss):
    name = "hinge"
    has_margin = is_nonsmooth = is_piecewise = True
    max_hessian = 0.5  # the hinge has no such bound; this value is empirical
    coarse_smoothing = 0.25

    def adapt_to_data(self, output_count: int, get_residual_scale: ScaleEstimator) -> Loss:
        return self.replace_smoothing(HINGE_SMOOTHING)

    def get_initial_smoothing(self, y: FloatArray, constant: FloatArray) -> float:
        return 2.0

    def get_ramp(self, targets: FloatArray) -> tuple[ArrayLike, float, ArrayLike]:
        return -1.0 * (targets > 0), 1, self.smoothing


class SquaredHingeLoss(Loss):
    name = "squared_hinge"
    has_margin = is_piecewise = True
    max_hessian = 2.0
    hessian_radius = 0.02

    def get_ramp(self, targets: FloatArray) -> tuple[ArrayLike, float, ArrayLike]:
        return -float(SQUARED_HINGE_MAX_GRADIENT) * (targets > 0), SQUARED_HINGE_MAX_GRADIENT, 0.5


# By the values of an estimator's `loss` parameter.
REGRESSION_LOSSES: dict[str, type[Loss]] = {
    "squared": SquaredLoss,
    "huber": HuberLoss,
    "quantile": QuantileLoss,
    "poisson": PoissonLoss,
    "gamma": GammaLoss,
    "tweedie": TweedieLoss,
}
CLASSIFICATION_LOSSES: dict[str, type[Loss]] = {
    "logistic": LogisticLoss,
    "log": LogisticLoss,  # pyrfm's name
    "hinge": HingeLoss,
    "squared_hinge": SquaredHingeLoss,
    "squared": SquaredLoss,
}
LOSSES = REGRESSION_LOSSES | CLASSIFICATION_LOSSES
ALL_LOSSES = {*LOSSES.values(), SoftmaxLoss}
