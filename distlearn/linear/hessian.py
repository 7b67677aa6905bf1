"""Estimate a linear problem's Hessian from the driver sample, and factor it."""

from typing import Any

import numpy as np
from scipy import special

from distlearn.backends import cpu
from distlearn.data.block import Block
from distlearn.engine.driver_sample import DriverSample
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.factors import LowRankFactor, RankOneUpdateFactor
from distlearn.linalg.gram import map_row_slices
from distlearn.linalg.moments import HessianMoments
from distlearn.linear import sizes
from distlearn.linear.preconditioner import HessianSample, Preconditioner
from distlearn.linear.problem import LinearProblem
from distlearn.linear.whitener import Whitener
from distlearn.losses import Loss
from distlearn.utils.buffers import allocate_scratch_array
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import FloatArray, IntArray, Matrix

# Every row keeps this fraction of the mean curvature, since curvatures change with the model.
CURVATURE_FLOOR = 0.01
# In a coarse preconditioner, outputs whose total curvatures are within this ratio share a
# Hessian, if it has this many features.
MAX_SHARING_RATIO = 8
MIN_SHARING_FEATURES = 128
MAX_RADIUS_DOUBLINGS = 40


def build_preconditioner(
    problem: LinearProblem, sample: DriverSample, parameters: FloatArray, is_coarse: bool = False
) -> Preconditioner:
    """Return that at `parameters`. One that `is_coarse` is cheaper, but costs more passes."""
    penalty, is_wide = problem.penalty, problem.feature_count >= MIN_SHARING_FEATURES
    is_shared = is_coarse and is_wide and not problem.loss.is_nonsmooth
    raw = predict_unless_quadratic(problem, sample, parameters)
    samples = draw_hessian_samples(problem, sample, raw, MAX_SHARING_RATIO if is_shared else 1.0)
    if sizes.has_low_rank_hessian(problem, max(each.sample.rows.row_count for each in samples)):
        whiteners = map_in_threads(lambda each: _whiten_low_rank(problem, each.sample), samples)
    else:
        hessians = compute_hessians(problem, samples)
        whiteners = map_in_threads(lambda each: Whitener.from_hessian(each, penalty), hessians)
    preconditioner = Preconditioner(whiteners, samples, problem.is_shift_invariant)
    if raw is not None and problem.is_shift_invariant and not problem.summary:
        # Separate Hessians miss that scaling all parameters moves no class boundary.
        curvature = _compute_scaling_curvature(sample.rows, raw)
        curvature += 2 * penalty.compute_cost(parameters)
        preconditioner.correct_curvature(parameters, curvature)
    return preconditioner


def predict_unless_quadratic(
    problem: LinearProblem, sample: DriverSample, parameters: FloatArray
) -> FloatArray | None:
    """The Hessian of a quadratic loss does not depend on the predictions."""
    if problem.loss.is_quadratic:
        return None
    return problem.operator.predict_raw(sample.rows.X, parameters)


def draw_hessian_samples(
    problem: LinearProblem,
    sample: DriverSample,
    raw: FloatArray | None,
    max_sharing_ratio: float = 1.0,
    is_for_summary: bool = False,
) -> list[HessianSample]:
    """Return one sample per Hessian, given the result `raw` of `predict_unless_quadratic`.

    Outputs share a Hessian if their total curvatures are within `max_sharing_ratio`.
    """
    feature_count, rows = problem.feature_count, sample.rows
    fractions = rows.sample_weight / rows.sample_weight.sum()
    leverage = 1 if sample.leverage is None else sample.leverage + 1e-30

    def draw_rows(outputs: IntArray, weight: FloatArray, matrix_count: int) -> HessianSample:
        weighted = sample._replace(rows=rows._replace(sample_weight=weight))
        size = sizes.get_max_hessian_rows(problem, sample, matrix_count)
        return HessianSample(weighted.subsample_rows(size, weight * leverage), outputs)

    if raw is None:
        return [draw_rows(np.arange(problem.output_count), fractions, 1)]
    arguments = problem.loss, raw, rows._replace(sample_weight=fractions)
    if is_for_summary:
        seen_row_count = rows.row_count / (1 - problem.summary_fraction)
        hessians = _estimate_summary_second_derivatives(*arguments, seen_row_count)
    else:
        count = min(feature_count // (1 if sample.leverage is None else 4), rows.row_count // 8)
        hessians = estimate_second_derivatives(*arguments, min_nonzero_count=count + 1)
    max_count = sizes.MAX_HESSIAN_BYTES // (16 * feature_count**2)
    # A summary cannot have groups, since later batches would form other ones.
    cannot_group = is_for_summary and max_count < problem.output_count
    if cannot_group or not sizes.has_dense_hessian(problem):
        max_count = 1
    groups = group_outputs(hessians.sum(axis=0), max_sharing_ratio, max(max_count, 1))

    def draw_group_rows(outputs: IntArray) -> HessianSample:
        weight = hessians[:, outputs].mean(axis=1)
        floor = fractions * (CURVATURE_FLOOR * weight.sum() + 1e-30)
        if problem.loss.has_probabilities:
            # A row may move as far as its margin. A higher floor would hide that the cost is flat
            # along the parameters of a separating model, and solvers would stop early.
            floor /= 1 + np.log(4 * weight / fractions + 1e-300) ** 2
        elif problem.loss.has_log_link:  # likewise, a mean may be far below the average
            floor /= 1 + np.log(weight / fractions / (weight.sum() + 1e-300) + 1e-300) ** 2
        return draw_rows(outputs, weight + floor, len(groups))

    return map_in_threads(draw_group_rows, groups)


def estimate_second_derivatives(
    loss: Loss, raw: FloatArray, rows: Block, min_nonzero_count: int
) -> FloatArray:
    """Return weighted second derivatives as (row, output), for estimating the Hessian of all rows.

    A piecewise loss has curvature on few rows, which change as the model moves. So it is averaged
    over a range of predictions, wide enough for `min_nonzero_count` rows to have some.
    """
    hessians = _average_second_derivatives(loss, raw, rows, 0.0)
    radius = np.array(loss.hessian_radius)
    for _ in range(MAX_RADIUS_DOUBLINGS if radius.all() else 0):
        if not (mask := np.count_nonzero(hessians, axis=0) < min_nonzero_count).any():
            break
        hessians[:, mask] = _average_second_derivatives(loss, raw, rows, radius)[:, mask]
        radius *= 2
    return hessians


def _estimate_summary_second_derivatives(
    loss: Loss, raw: FloatArray, rows: Block, seen_row_count: float
) -> FloatArray:
    """Return second derivatives that stay valid while later batches move the model."""
    hessians = _average_second_derivatives(loss, raw, rows, np.array(loss.summary_radius))
    # A confidently classified row has no curvature, yet its loss would grow on a long step.
    return hessians + loss.has_labels * rows.sample_weight[:, None] / (4 * seen_row_count**0.5)


def _average_second_derivatives(
    loss: Loss, raw: FloatArray, rows: Block, radius: FloatArray | float
) -> FloatArray:
    """Return their mean over the predictions within `radius` of `raw`."""
    data = rows.y, rows.sample_weight
    if not np.all(radius):
        return cpu.compute_loss_derivatives(loss, raw, *data)[2]
    _, above, _ = cpu.compute_loss_derivatives(loss, raw + radius, *data)
    _, below, _ = cpu.compute_loss_derivatives(loss, raw - radius, *data)
    return (above - below) / (2 * radius)


def group_outputs(totals: FloatArray, max_ratio: float, max_count: int) -> list[IntArray]:
    """Return up to `max_count` groups of outputs with similar `totals`, by their first output."""
    if max_ratio == 1 and len(totals) <= max_count:
        return list(np.arange(len(totals))[:, None])
    order = np.argsort(totals, kind="stable")
    starts = [0]
    for index, total in enumerate(totals[order]):
        if total / max_ratio > totals[order[starts[-1]]]:
            starts.append(index)
    groups = np.array_split(order, starts[1:] if len(starts) <= max_count else max_count)
    return sorted(map(np.sort, groups), key=min)


def compute_hessians(problem: LinearProblem, samples: list[HessianSample]) -> list[HessianMoments]:
    def compute_hessian(each: HessianSample) -> HessianMoments:
        options = problem.penalty.l2, not sizes.has_dense_hessian(problem)
        hessian = problem.operator.compute_hessian_moments(each.sample.rows, *options)
        return problem.complete_hessian(hessian, each.outputs[0])

    return map_in_threads(compute_hessian, samples)


def _compute_scaling_curvature(rows: Block, raw: FloatArray) -> float:
    """Return the second derivative of the mean softmax loss in a factor on the parameters."""
    subset = slice(None, None, -(-raw.size // 2**20))
    raw, probabilities = raw[subset], special.softmax(raw[subset], axis=1)
    deviations = raw - np.sum(probabilities * raw, axis=1, keepdims=True)
    variances = np.sum(probabilities * deviations**2, axis=1)
    return np.average(variances, weights=rows.sample_weight[subset])


def _whiten_low_rank(problem: LinearProblem, sample: DriverSample) -> Whitener:
    X, weight = sample.rows.X, sample.rows.sample_weight
    operator, penalty, weight_sum = problem.operator, problem.penalty, weight.sum()
    absorbed = penalty.compute_absorbed_fraction(weight_sum)
    dtype = np.dtype(float) if absorbed < 1 else operator.compute_features(X[:1]).dtype
    if sample.is_complete and 8 * len(weight) * problem.feature_count <= sizes.MAX_LOW_RANK_BYTES:
        plan = operator.plan_moments(sample.rows, penalty.l2 / weight_sum)
        dtype = dtype if plan.is_well_conditioned else np.dtype(float)
    features, mean = compute_weighted_features(operator, X, weight, dtype)
    factor: Any = LowRankFactor(features, penalty.l2, is_sample=not sample.is_complete)
    if absorbed < 1:
        factor = RankOneUpdateFactor(factor, ((1 - absorbed) * weight_sum) ** 0.5 * mean)
    return Whitener(factor, absorbed * mean, (weight_sum + penalty.intercept) ** -0.5)


def compute_weighted_features(
    operator: FeatureOperator, X: Matrix, weight: FloatArray, dtype: Any, centering: float = 1.0
) -> tuple[FloatArray, FloatArray]:
    """Return (features − centering·mean)·√weight, and the weighted mean of the features."""
    features = allocate_scratch_array((len(weight), operator.feature_count), dtype)
    map_row_slices(lambda rows: operator.write_features(X[rows], features[rows]), features)
    mean = (weight / weight.sum()).astype(dtype) @ features
    center, root_weights = centering * mean, np.sqrt(weight, dtype=dtype)[:, None]

    def scale_rows(rows: slice) -> None:
        features[rows] -= center
        features[rows] *= root_weights[rows]

    map_row_slices(scale_rows, features)
    return features, mean
