"""Selects the inputs of the features: columns, scales, periodic components and rank functions."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, lsqr

from distlearn.data.block import Block, to_dense
from distlearn.feature_learning.periodicity import (
    assign_coarse_bins,
    compute_group_means,
    find_periodic_components,
)
from distlearn.feature_learning.warp import Columns, Tables
from distlearn.feature_learning.waves import LINEAR_FREQUENCY
from distlearn.linalg.statistics import (
    WINSORIZING_MARGIN,
    compute_column_moments,
    compute_robust_range,
    winsorize_targets,
)
from distlearn.utils.types import FloatArray

MAX_COLUMNS = 1024
COLUMNS_WITH_DIRECTIONS = 192
MIN_COLUMNS_FOR_NORM = 40
MAX_TABLES = 96
MAX_KNOTS = 32
# In interdecile ranges: beyond a column's range, and of the outermost twentieth at a sharp edge.
EXTRAPOLATION_MARGIN, MAX_EDGE_WIDTH = 3.0, 0.12


def select_inputs(rows: Block, targets: FloatArray) -> tuple[Columns, Tables]:
    """Return the standardization and the rank functions for `rows`. `targets` are centered."""
    columns = _select_columns(rows, targets)
    inputs = columns(rows.X)
    tables = build_rank_tables(inputs, targets)
    cyclic, frequencies = find_periodic_components(inputs, tables, targets)
    if not cyclic.size:
        return columns, tables
    columns = columns._replace(cyclic=cyclic, frequencies=frequencies)
    return columns, build_rank_tables(columns(rows.X), targets)


def estimate_input_count(column_count: int) -> int:
    """Return an approximate upper bound on the number of inputs of the Fourier features."""
    return min(column_count, MAX_COLUMNS) + min(column_count, MAX_TABLES)


def _select_columns(rows: Block, targets: FloatArray) -> Columns:
    X, weight = rows.X, rows.sample_weight
    mean, deviation = compute_column_moments(X, weight)
    low, high = (to_dense(row).ravel().astype(float) for row in (X.min(axis=0), X.max(axis=0)))
    kept = np.flatnonzero(high > low) if (high > low).any() else np.zeros(1, int)
    directions = np.empty((X.shape[1], 0))
    if len(kept) > MAX_COLUMNS:
        covariances = X.T @ (targets * weight[:, None]) - np.outer(mean, weight @ targets)
        scores = np.square(covariances / deviation[:, None]).sum(axis=1)
        kept = np.sort(np.argsort(-scores, kind="stable")[:COLUMNS_WITH_DIRECTIONS])
        directions = fit_ridge_directions(rows, targets)
    inputs = np.column_stack([to_dense(X[:, kept]), X @ directions])
    low, high = compute_robust_range(inputs)
    has_fill_values = np.array([inputs.min(axis=0) < low, inputs.max(axis=0) > high])
    mean, scale = compute_column_moments(inputs := inputs.clip(low, high), weight)
    # Scaled by its deviation, a rare category would be hundreds of units from the other rows.
    is_binary = ((inputs == low) | (inputs == high)).all(axis=0) & (high > low)
    scale = np.where(is_binary, (high - low) / 1.5, scale)
    # The more frequent value becomes zero, which the kernels skip.
    mean = np.where(is_binary, np.where(mean - low < high - mean, low, high), mean)
    bounds = _compute_bounds((inputs - mean) / scale, targets)
    # Beyond the range, a fill value would have the leverage to flatten its column's linear term.
    bounds = np.where(has_fill_values, (np.array([low, high]) - mean) / scale, bounds)
    columns = Columns(kept, directions, mean, scale, bounds)
    if np.count_nonzero(~is_binary) < MIN_COLUMNS_FOR_NORM:
        return columns
    # In high dimensions, a Gaussian kernel captures little but linear terms and the row's norm.
    norms = np.linalg.norm(columns(X), axis=1)
    (norm_mean,), (norm_scale,) = compute_column_moments(norms[:, None], weight)
    return columns._replace(radius=(float(norm_mean), float(norm_scale)))


def _compute_bounds(inputs: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the clipping bounds, of shape (2, columns).

    Linear terms extrapolate into a column's tails, and to a heavy tail's new extremes if the most
    extreme row has an outlying target. They end soon after a sharp edge, such as the last date.
    """
    is_outlier = (winsorize_targets(targets, WINSORIZING_MARGIN / 2) != targets).any(axis=1)
    extreme_rows = np.array([inputs.argmin(axis=0), inputs.argmax(axis=0)])
    extremes = np.take_along_axis(inputs, extreme_rows, axis=0)
    tails = extremes - np.quantile(inputs, [0.05, 0.95], axis=0)
    spread = np.ptp(np.quantile(inputs, [0.1, 0.9], axis=0), axis=0)
    margins = np.where(is_outlier[extreme_rows], np.inf, EXTRAPOLATION_MARGIN * spread)
    offsets = np.where(np.abs(tails) < MAX_EDGE_WIDTH * spread, tails, [[-1], [1]] * margins)
    limit = np.pi / 2 / LINEAR_FREQUENCY  # where the linear terms' sines stop being monotonic
    return (extremes + offsets).clip(-limit, limit)


def fit_ridge_directions(rows: Block, targets: FloatArray) -> FloatArray:
    """Return ridge coefficients for each target, which summarize the dropped columns."""
    X, (mean, deviation) = rows.X, compute_column_moments(rows.X, rows.sample_weight)
    scale = deviation + deviation.mean() * sparse.issparse(X)
    operator = LinearOperator(
        X.shape,
        lambda coef: X @ (coef / scale) - mean @ (coef / scale),
        lambda residuals: (residuals @ X - mean * residuals.sum()) / scale,
        dtype=float,
    )
    damping = np.linalg.norm(deviation / scale)
    return np.column_stack([lsqr(operator, y, damping, iter_lim=20)[0] / scale for y in targets.T])


def build_rank_tables(inputs: FloatArray, targets: FloatArray) -> Tables:
    """Return smoothed ranks in [−1, 1] for the non-binary columns that explain most variance."""
    candidates = [select_knots(column, MAX_KNOTS) for column in inputs.T]
    sources = np.flatnonzero([len(knots) > 2 for knots, _ in candidates])
    knots, ranks = ([candidates[source][index] for source in sources] for index in (0, 1))
    tables = Tables.from_ragged(sources, knots, list(map(_smooth_ranks, ranks)), MAX_KNOTS)
    if len(sources) <= MAX_TABLES:
        return tables
    means = (compute_group_means(bins, targets) for bins in assign_coarse_bins(inputs, tables))
    explained = np.array([np.square(mean).sum() for mean in means])
    selected = np.sort(np.argsort(-explained, kind="stable")[:MAX_TABLES])
    return Tables(sources[selected], tables.knots[selected], tables.values[selected])


def select_knots(column: FloatArray, max_count: int) -> tuple[FloatArray, FloatArray]:
    """Return up to `max_count` evenly spaced unique values, and their ranks in (0, 1)."""
    levels, counts = np.unique(column, return_counts=True)
    ranks = (counts.cumsum() - counts / 2) / len(column)
    if len(levels) <= max_count:
        return levels, ranks
    # Mixes the quantiles of the rows and of the levels, so that no value takes most of the knots.
    positions = 4 * ranks + np.linspace(0, 1, len(levels))
    indices = np.unique(positions.searchsorted(np.linspace(positions[0], positions[-1], max_count)))
    return levels[indices], ranks[indices]


def _smooth_ranks(ranks: FloatArray) -> FloatArray:
    ranks = ranks + np.linspace(0, 1, len(ranks))
    return 2 * (ranks - ranks[0]) / (ranks[-1] - ranks[0]) - 1
