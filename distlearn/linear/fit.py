"""The whole linear fit, and its steps, which the search also calls."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from distlearn.engine.training_data import TrainingData
from distlearn.features.adapters import fit_transformer, get_supervision
from distlearn.features.base import LinearHead
from distlearn.features.operator import FeatureOperator
from distlearn.linear.alpha import balance_targets, select_alpha
from distlearn.linear.config import LinearConfig
from distlearn.linear.evidence import compute_ridge_correction
from distlearn.linear.initialization import estimate_residual_scale
from distlearn.linear.model import FittedLinearModel
from distlearn.linear.problem import LinearProblem, Penalty
from distlearn.linear.scheduled_sgd import build_standardized_operator
from distlearn.linear.summary import summarize_loss
from distlearn.losses import LOSSES
from distlearn.utils.reporting import logger
from distlearn.utils.types import Callback

MIN_NETWORK_SAMPLE_ROWS = 4096


def fit_linear_model(
    data: TrainingData, config: LinearConfig, previous: FittedLinearModel | None, callback: Callback
) -> FittedLinearModel:
    """Fit a model. With `previous`, keep its features and start from its parameters.

    If `data.is_partial`, the rows that `previous` summarizes count too.
    """
    config.check_value_range(data.sample.rows)
    if previous:
        transformer, operator = previous.transformer, previous.operator
    else:
        transformer, operator = learn_features(data, config, callback)
    problem = build_problem(operator, data, config, previous)
    problem, alpha = add_penalty(problem, data, config, previous)
    if operator.has_network:  # its features are few, and the solvers compute them in each pass
        size = max(MIN_NETWORK_SAMPLE_ROWS, 8 * operator.feature_count)
        data = replace(
            data, sample=data.sample.subsample_rows(size, np.ones(data.sample.rows.row_count))
        )

    logger.info("Solving for the coefficients.")
    solution = config.solver.solve(problem, data, previous, callback)
    is_alpha_sampled = config.alpha is None and get_supervision(transformer) is None
    if is_alpha_sampled and (factor := compute_ridge_correction(problem, data, solution)) < 1:
        alpha, penalty = factor * alpha, problem.penalty._replace(l2=factor * problem.penalty.l2)
        logger.info("Solving again with alpha=%.3g, which all rows support.", alpha)
        problem, spent = replace(problem, penalty=penalty), solution.report.pass_count
        solution = config.solver.solve(problem, data, previous, callback)
        report = solution.report._replace(pass_count=spent + solution.report.pass_count)
        solution = solution._replace(report=report)
    if not np.isfinite(solution.parameters).all():
        raise FloatingPointError("The coefficients are not finite. Are X or y values too large?")

    solver_pass_count = data.engine.pass_count
    logger.info("Summarizing the loss.")
    summary = summarize_loss(problem, data, solution)
    pass_count = solution.report.pass_count + round(data.engine.pass_count - solver_pass_count)
    report = solution.report._replace(pass_count=pass_count)
    objective = solution.operator.merge_folds(), problem.loss, alpha, problem.penalty
    return FittedLinearModel(
        transformer, *objective, solution.parameters, summary, report, solution.sgd_progress
    )


def learn_features(
    data: TrainingData, config: LinearConfig, callback: Callback = lambda state: None
) -> tuple[Any, FeatureOperator]:
    """Fit the transformer, and return it with its operator for the training rows."""
    features = config.features
    logger.info("Fitting the feature map.")
    head = LinearHead(config.loss, features.fit_intercept, features.dtype, callback)
    transformer, operator = fit_transformer(features.transformer, data, head, features.is_fused)
    logger.debug("%s gives %d features.", type(transformer).__name__, operator.feature_count)
    if features.normalize:
        if operator.is_sparse:
            raise ValueError(
                "normalize=True would make sparse features dense. Scale them in the transformer "
                "instead, for example with MaxAbsScaler."
            )
        rows = data.sample.subsample_rows(8192).rows
        moments = operator.compute_hessian_moments(rows, 0.0, is_diagonal=True)
        operator = build_standardized_operator(operator, moments)
    return transformer, operator


def build_problem(
    operator: FeatureOperator,
    data: TrainingData,
    config: LinearConfig,
    previous: FittedLinearModel | None = None,
) -> LinearProblem:
    """Return the problem of the loss alone, including the summary of previous batches."""
    output_count = data.targets.output_count
    config.check_memory(data.engine.rows, output_count, operator.feature_count)
    penalty = Penalty(intercept=0.0 if config.features.fit_intercept else math.inf)
    if not (previous and data.is_partial):
        estimate_scale = functools.partial(estimate_residual_scale, operator, data.sample)
        loss = config.loss.adapt_to_data(output_count, estimate_scale)
        return LinearProblem(operator, loss, penalty, output_count)
    if not isinstance(previous.loss, type(config.loss)):
        name = next(name for name, kind in LOSSES.items() if isinstance(previous.loss, kind))
        raise ValueError(f"A model fitted with loss={name!r} cannot change it.")
    summary = previous.summary
    fraction = summary.weight_sum / (data.sample.rows.sample_weight.sum() + summary.weight_sum)
    return LinearProblem(operator, previous.loss, penalty, output_count, summary, fraction)


def add_penalty(
    problem: LinearProblem,
    data: TrainingData,
    config: LinearConfig,
    previous: FittedLinearModel | None = None,
) -> tuple[LinearProblem, float]:
    """Return the penalized problem, and the alpha in it."""
    if config.alpha is not None:
        alpha = config.alpha
    elif previous and problem.summary:
        alpha = previous.alpha * problem.summary_fraction  # the prior stays, while rows accumulate
    else:
        logger.info("Selecting alpha.")
        problem = balance_targets(problem, data.sample.rows, config.l1_ratio)
        alpha = select_alpha(problem, data, config.l1_ratio)
    logger.debug("Using alpha=%.4g.", alpha)
    penalty = Penalty(intercept=problem.penalty.intercept + config.intercept_penalty)
    penalty = penalty.replace_alpha(alpha, config.l1_ratio).scale_strengths(config.penalty_scale)
    return replace(problem, penalty=penalty), alpha
