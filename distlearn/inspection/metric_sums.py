"""The summaries of rows from which metrics follow. Each is a tuple, and merges with others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from distlearn.backends import cpu
from distlearn.engine.reduction import add_results
from distlearn.inspection.ranking import build_sketch, merge_sketches
from distlearn.inspection.responses import (
    compute_log_probabilities,
    compute_probabilities,
    select_class_indices,
    select_indicators,
)
from distlearn.losses import Loss, PerOutput, QuantileLoss
from distlearn.utils.types import FloatArray

type Sums = tuple[Any, ...]

# scikit-learn clips probabilities here, so that one row cannot make the log loss infinite.
MIN_LOG_PROBABILITY = np.log(np.finfo(float).eps)


@dataclass(frozen=True)
class Predictions:
    """One model's raw predictions, as (row, output), beside the prepared targets and weights.

    The class index -1 in `y` stands for any label that the model does not know.
    """

    raw: FloatArray
    y: FloatArray
    weight: FloatArray
    loss: Loss

    @property
    def class_count(self) -> int:
        return max(self.raw.shape[1], 2)

    @cached_property
    def means(self) -> FloatArray:
        return self.loss.predict_targets(self.raw)

    @cached_property
    def true_indicators(self) -> Any:
        return self.y == (1 if self.loss.is_multilabel else np.arange(self.class_count))

    @cached_property
    def predicted_classes(self) -> Any:
        """In the form of `y`."""
        if self.loss.is_multilabel:
            return select_indicators(self.raw)
        return select_class_indices(self.raw)[:, None]


class Summary(NamedTuple):
    compute_sums: Callable[[Predictions], Sums]
    merge_sums: Callable[..., Sums] = add_results


def _sum_rows(rows: Predictions, values: Any) -> Sums:
    """Return the weighted sum of the means of the rows of `values`."""
    return (np.mean(rows.weight @ values),)


def sum_residuals(rows: Predictions) -> Sums:
    """Return the weight, and each target's mean, centered squares and squared residuals."""
    y, weight = rows.y, rows.weight
    origin = y[:1].sum(axis=0)  # makes the variance of a constant target exactly zero
    mean = origin + weight @ (y - origin) / (weight.sum() or 1)
    return weight.sum(), mean, weight @ (y - mean) ** 2, weight @ (y - rows.means) ** 2


def merge_residual_sums(*parts: Sums) -> Sums:
    weights, means, totals, residuals = map(np.array, zip(*parts, strict=True))
    origin = means[weights.argmax()]
    mean = origin + weights @ (means - origin) / (weights.sum() or 1)
    total_squares = totals.sum(axis=0) + weights @ (means - mean) ** 2
    return weights.sum(), mean, total_squares, residuals.sum(axis=0)


def sum_absolute_errors(rows: Predictions) -> Sums:
    return _sum_rows(rows, np.abs(rows.y - rows.means))


def get_quantile_levels(loss: Loss) -> PerOutput:
    return loss.level if isinstance(loss, QuantileLoss) else 0.5


def sum_pinball_losses(rows: Predictions) -> Sums:
    errors = rows.y - rows.loss.apply_inverse_link(rows.raw)
    levels = np.array(get_quantile_levels(rows.loss))
    return _sum_rows(rows, np.maximum(levels * errors, (levels - 1) * errors))


def sum_deviances(rows: Predictions, power: float | None = None) -> Sums:
    """Sum the Tweedie deviance at `power`, by default the model's own."""
    y, power = rows.y, power or rows.loss.power
    if (invalid := y[(y <= 0) if power == 2 else (y < 0)]).size:
        expected = "positive" if power == 2 else "non-negative"
        raise ValueError(f"A deviance with power={power:g} needs a {expected} y; got {invalid[0]}.")
    if rows.weight[(rows.means <= 0).any(axis=1)].any():
        return (np.inf,)
    means = np.where(rows.means > 0, rows.means, 1)
    # The Box-Cox transform has the logarithms of the Poisson and Gamma deviances as its limits.
    ratios = np.where(y > 0, y / means, 1)
    halves = ratios * special.boxcox(ratios, 1 - power) - special.boxcox(ratios, 2 - power)
    if power < 2:
        halves[y == 0] = 1 / (2 - power)
    return _sum_rows(rows, 2 * means ** (2 - power) * halves)


def sum_training_losses(rows: Predictions) -> Sums:
    loss = replace(rows.loss, smoothing=0.0, output_weight=1.0)
    (total,), *_ = cpu.compute_loss_derivatives(loss, rows.raw, rows.y, rows.weight)
    return (total,)


def sum_correct_rows(rows: Predictions) -> Sums:
    return _sum_rows(rows, (rows.predicted_classes == rows.y).all(axis=1))


def sum_class_outcomes(rows: Predictions) -> Sums:
    """Return each class's correct, true and predicted weight, and its number of occurrences.

    With one label per row, an additional last class holds the unknown labels.
    """
    true, predicted, weight = rows.y, rows.predicted_classes, rows.weight
    if rows.loss.is_multilabel:
        return (
            weight @ (true * predicted),
            weight @ true,
            weight @ predicted,
            np.ones(true.shape[1]),
        )
    size = rows.class_count + 1
    true, predicted = true[:, 0].astype(int) % size, predicted[:, 0]
    return (
        np.bincount(true, weight * (true == predicted), size),
        np.bincount(true, weight, size),
        np.bincount(predicted, weight, size),
        np.bincount(np.append(true, predicted), minlength=size),
    )


def sum_confusions(rows: Predictions) -> Sums:
    size = rows.class_count
    cells = (size * rows.y.astype(int) + rows.predicted_classes)[:, 0]
    is_known = cells >= 0
    return (np.bincount(cells[is_known], rows.weight[is_known], size**2).reshape(size, size),)


def sum_log_losses(rows: Predictions) -> Sums:
    if rows.loss.is_multilabel:
        logarithms = special.log_expit((2 * rows.y - 1) * rows.raw)
    else:
        logarithms = compute_log_probabilities(rows.raw)
        logarithms = logarithms.max(axis=1, where=rows.true_indicators, initial=-np.inf)
    return _sum_rows(rows, -np.maximum(logarithms, MIN_LOG_PROBABILITY))


def sum_brier_scores(rows: Predictions) -> Sums:
    if rows.loss.is_multilabel:
        return _sum_rows(rows, (special.expit(rows.raw) - rows.y) ** 2)
    squares = (compute_probabilities(rows.raw) - rows.true_indicators) ** 2
    totals = squares.sum(axis=1) + (rows.y[:, 0] < 0)
    return _sum_rows(rows, totals / 2 if rows.class_count == 2 else totals)


def sketch_scores(rows: Predictions, uses_probabilities: bool = False) -> Sums:
    """Return the sketch of each output's positive rows, followed by that of its negative rows."""
    scores = rows.raw
    if uses_probabilities and scores.shape[1] > 1 and not rows.loss.is_multilabel:
        scores = compute_probabilities(scores)
    indicators = rows.true_indicators[:, -scores.shape[1] :]
    return tuple(
        build_sketch(column, rows.weight * mask)
        for column, is_positive in zip(scores.T, indicators.T, strict=True)
        for mask in (is_positive, ~is_positive)
    )


def merge_score_sketches(*parts: Sums) -> Sums:
    return tuple(map(merge_sketches, *parts, strict=True))
