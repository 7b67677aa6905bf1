"""Learns all features, and the combinations of them that predict the outputs."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import optimize

from distlearn.feature_learning.embedding import Effort, TrainedNetwork, learn_embedding
from distlearn.feature_learning.embedding_operator import EmbeddingOperator
from distlearn.feature_learning.gaussian_process import (
    fit_ridge_model,
    is_wide,
    sample_prior_features,
)
from distlearn.feature_learning.task import LearningTask
from distlearn.feature_learning.warp import Warp
from distlearn.feature_learning.waves import Waves
from distlearn.linalg.statistics import compute_column_moments
from distlearn.utils.reporting import logger
from distlearn.utils.types import FloatArray

# With more rows the network alone is as accurate, and predicts several times faster.
MAX_PRIOR_ROWS = 20000
# More outputs get no blended features, since the solvers' work grows with both counts.
MAX_BLENDED_OUTPUTS = 32
# The size of the process's predictions as features. Its fit to the same rows was shrunk on purpose.
RIDGE_SCALE = 0.1
# The factor on a blended prediction, beside other features of norm 1. A ridge penalty on the
# features then shrinks toward the blend.
PREDICTION_SCALE = 8.0
GROUP_SHRINKAGE = 32.0
SCALING_ROWS = 4096


class LearnedFeatures(NamedTuple):
    """The fitted attributes of `AdaptiveFourier`."""

    warp: Warp | None
    waves: Waves | None
    ridge_coef: FloatArray | None
    embedding: EmbeddingOperator | None
    blends: FloatArray
    history: list[dict[str, Any]]


def learn_blended_features(
    task: LearningTask, effort: Effort, feature_count: int | None, prior_count: int
) -> LearnedFeatures:
    """A Gaussian process, if it is used, has `prior_count` features of its own."""
    output_count = task.output_count
    is_blended = output_count <= min(
        MAX_BLENDED_OUTPUTS, np.inf if feature_count is None else feature_count / 4
    )
    # The network sees only the most relevant columns of a wide table; the process sums the others.
    uses_prior = is_blended and (is_wide(task.schema) or task.source.row_count <= MAX_PRIOR_ROWS)
    if feature_count is not None:
        feature_count -= (is_blended + uses_prior) * output_count
        effort = effort._replace(feature_width=feature_count + 1)
    network = learn_embedding(task, effort)
    embedding, coef = _normalize_features(task, network)
    history = list(network.progress.history)
    if not is_blended:
        return LearnedFeatures(None, None, None, embedding, np.empty((coef.shape[1], 0)), history)
    raw, warp, waves, ridge_coef = network.predict_outputs(task.validation), None, None, None
    if uses_prior:
        logger.info("Fitting a Gaussian process.")
        sampled = sample_prior_features(task, prior_count, np.random.RandomState(task.seed))
        prior_coef, prior_raw = fit_ridge_model(task, sampled)
        all_raw = np.array([prior_raw, raw])
        weights = _fit_weights(task, all_raw)
        logger.debug("The weights of the process and of the network are %s.", weights)
        warp, waves, ridge_coef = sampled.warp, sampled.waves, RIDGE_SCALE * prior_coef
        coef = np.hstack([np.eye(output_count) * weights[0] / RIDGE_SCALE, coef * weights[1]])
        raw = np.tensordot(weights, all_raw, 1)
    blends = coef.T * PREDICTION_SCALE / np.maximum(raw.std(axis=0).mean(), 1)
    return LearnedFeatures(warp, waves, ridge_coef, embedding, blends, history)


def _normalize_features(
    task: LearningTask, network: TrainedNetwork
) -> tuple[EmbeddingOperator, FloatArray]:
    """Return the network's features with a norm of about 1, and its head's coefficients on them."""
    architecture, parameters = network.model.architecture, network.progress.best
    count = architecture.widths[-2] - 1
    operator = EmbeddingOperator(
        network.model.encoder, architecture.widths[1:], parameters, np.ones(count)
    )
    rows = task.sample.take_rows(slice(None, None, task.sample.row_count // SCALING_ROWS + 1))
    _, deviations = compute_column_moments(operator.compute_features(rows.X), rows.sample_weight)
    amplitudes = max(count, 1) ** -0.5 / np.maximum(deviations, 1)
    head = architecture.split_weights(parameters)[-1][:-1] * architecture.head_scale
    return replace(operator, amplitudes=amplitudes), head.T / amplitudes


def _fit_weights(task: LearningTask, raw: FloatArray) -> FloatArray:
    """Return non-negative weights for the models' `raw` validation predictions."""
    initial, rows = np.full(len(raw), 1 / len(raw)), task.validation
    loss_scale = task.objective.compute_gradient(raw.mean(axis=0), rows)[0] + 1e-12
    ridge = 4 / rows.row_count  # shrinks toward the `initial` weights on few rows
    if task.has_groups and rows.groups is not None:
        # Groups are the independent observations, and only the process models their effect.
        initial, ridge = np.eye(len(raw))[0], GROUP_SHRINKAGE / len(np.unique(rows.groups))

    def compute_cost_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        weights, intercept = np.split(parameters, [len(raw)])
        outputs = np.tensordot(weights, raw, 1) + intercept
        loss, derivatives = task.objective.compute_gradient(outputs, rows)
        gradient = np.r_[np.tensordot(raw, derivatives, 2), derivatives.sum(axis=0)] / loss_scale
        gradient[: len(raw)] += ridge * (weights - initial)
        return loss / loss_scale + ridge / 2 * np.sum((weights - initial) ** 2), gradient

    start = np.r_[initial, np.zeros(task.output_count)]
    bounds = [(0, None)] * len(raw) + [(None, None)] * task.output_count
    result = optimize.minimize(compute_cost_and_gradient, start, jac=True, bounds=bounds)
    return result.x[: len(raw)]
