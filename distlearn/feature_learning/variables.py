"""Fits an `InputEncoder`: selects the variables, their knots and their embedding tables."""

import operator

import numpy as np
from scipy import sparse

from distlearn.backends.specs import Position
from distlearn.data.block import Block, to_dense
from distlearn.engine.reduction import Reduction
from distlearn.feature_learning.encoder import (
    EmbeddingTables,
    InputEncoder,
    Standardizer,
    Variables,
)
from distlearn.feature_learning.inputs import build_rank_tables, select_knots
from distlearn.feature_learning.periodicity import find_periodic_components
from distlearn.feature_learning.task import LearningTask
from distlearn.feature_learning.warp import Tables
from distlearn.linalg.statistics import compute_column_moments, compute_robust_range
from distlearn.schema.schema import SECONDS_PER_DAY
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import BoolArray, FloatArray, IntArray

MAX_NUMBERS = 1024
MAX_EMBEDDED_NUMBERS = 64
MAX_WHITENED_NUMBERS = 64
# Two-valued numbers need no embedding, but can be crossed, so they get knots up to this total.
MIN_EMBEDDED_NUMBERS = 24
FINE_KNOTS, COARSE_KNOTS = 256, 16
# Categories with fewer training rows share an embedding.
MIN_CATEGORY_ROWS = 8
# An entry of a fine table, or of a category with under `MIN_FREQUENCY`, has few rows per step.
FINE_RATE, MIN_FREQUENCY = 0.2, 0.005
CALENDAR_PERIODS = SECONDS_PER_DAY * np.array([1, 7, 365.2425])
MIN_PERIOD_COUNT = 1.5  # in a datetime column's range
# A direction with less variance than this is the rounding of exactly collinear columns.
MIN_EIGENVALUE = 1e-11


def fit_input_encoder(task: LearningTask) -> tuple[InputEncoder, FloatArray]:
    """Return the encoder, and the relative learning rate of each entry of its tables."""
    rows, schema = task.subsample_rows(), task.schema
    targets = task.sketch_targets(rows, np.random.RandomState(task.seed))
    columns, extremes = _select_columns(task, rows, targets)
    sources, periods = _find_periods(task, rows, columns, targets)
    columns = np.r_[sources, columns]
    fill_values = schema.means[columns].astype(float)
    fill_values[: len(periods)] %= periods
    fill_values[np.isin(columns, schema.missing_indices)] = np.nan
    categories = tuple(c for c in schema.categorical_columns if c.categories)
    variables = Variables(columns, periods, fill_values, None, categories)  # type: ignore[arg-type]

    numbers = variables.extract_numbers(task.sample.X)
    extremes = np.c_[np.full((2, len(periods)), np.nan), extremes]
    is_binary = np.logical_or.reduce([numbers == bound for bound in extremes]).all(axis=0)
    order = np.argsort(is_binary, kind="stable")
    count = np.clip(np.count_nonzero(~is_binary), MIN_EMBEDDED_NUMBERS, MAX_EMBEDDED_NUMBERS)
    embedded = order[:count]
    knots = map_in_threads(lambda k: _select_knots(numbers[:, k], extremes[:, k]), embedded)
    variables = Variables(
        columns[order], periods, fill_values[order], _build_locator(knots), categories
    )
    standardizer = _fit_standardizer(numbers[:, order], extremes[:, order], is_binary[order])
    tables, rates = _build_tables(task, variables, list(map(len, knots)))
    statistics = (c.lookup_inputs(rows.X[:, c.column_index]) for c in categories)
    target_scales = tuple(
        1 / compute_column_moments(values, rows.sample_weight)[1] if c.fold_count else np.empty(0)
        for c, values in zip(categories, statistics, strict=True)
    )
    return InputEncoder(variables, standardizer, tables, target_scales), rates


def _select_columns(
    task: LearningTask, rows: Block, targets: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the numbers that vary in any row, by relevance if there are many, and their range."""
    low, high = task.source.engine.reduce(COLUMN_RANGES)
    is_varying = (high > low) | np.isin(np.arange(len(low)), task.schema.missing_indices)
    is_varying[[column.column_index for column in task.schema.categorical_columns]] = False
    columns = np.flatnonzero(is_varying)
    if len(columns) > MAX_EMBEDDED_NUMBERS:
        X = rows.X[:, columns]
        X = (
            task.schema.expand_inputs(rows.X)[:, columns]
            if sparse.issparse(X)
            else _impute_means(X)
        )
        mean, deviation = compute_column_moments(X, rows.sample_weight)
        weighted = targets * rows.sample_weight[:, None]
        covariances = X.T @ weighted - np.outer(mean, weighted.sum(axis=0))
        scores = np.square(covariances / deviation[:, None]).sum(axis=1)
        columns = columns[np.argsort(-scores, kind="stable")[:MAX_NUMBERS]]
    return columns, np.array([low, high], float)[:, columns]


def _compute_ranges(block: Block) -> tuple[FloatArray, FloatArray]:
    X = block.X
    if sparse.issparse(X) and block.row_count:
        return to_dense(X.nanmin(axis=0)).ravel(), to_dense(X.nanmax(axis=0)).ravel()
    X = to_dense(X)
    return np.fmin.reduce(X, initial=np.inf), np.fmax.reduce(X, initial=-np.inf)


def _merge_ranges(left: FloatArray, right: FloatArray) -> tuple[FloatArray, FloatArray]:
    return np.fmin(left[0], right[0]), np.fmax(left[1], right[1])


COLUMN_RANGES = Reduction("column_ranges/1", _compute_ranges, _merge_ranges)


def _impute_means(numbers: FloatArray) -> FloatArray:
    is_present = ~np.isnan(numbers)
    sums = numbers.sum(axis=0, dtype=float, where=is_present)
    return np.where(is_present, numbers, sums / np.maximum(is_present.sum(axis=0), 1))


def _find_periods(
    task: LearningTask, rows: Block, columns: IntArray, targets: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the columns and periods of the calendar's cycles, and of those in a periodogram."""
    pairs = []
    for column in task.schema.datetime_indices:
        span = np.ptp(_impute_means(task.sample.X[:, [column]]))
        pairs += [(column, p) for p in CALENDAR_PERIODS if span > MIN_PERIOD_COUNT * p]
    columns = np.setdiff1d(columns[:MAX_EMBEDDED_NUMBERS], task.schema.datetime_indices)
    numbers = _impute_means(to_dense(rows.X[:, columns])).astype(float)
    tables = build_rank_tables(numbers, targets)
    indices, frequencies = find_periodic_components(numbers, tables, targets)
    pairs += zip(columns[indices], 2 * np.pi / frequencies, strict=True)
    sources, periods = np.reshape(pairs, (-1, 2)).T
    return sources.astype(int), periods


def _select_knots(values: FloatArray, extremes: FloatArray) -> FloatArray:
    values = np.r_[values, extremes]
    values = values[np.isfinite(values)]
    return select_knots(values, FINE_KNOTS)[0] if values.size else np.zeros(1)


def _build_locator(all_knots: list[FloatArray]) -> Tables:
    """Return functions from numbers to positions. Two further knots detect the range's ends."""
    knots = [np.r_[np.nextafter(k[0], -np.inf), k, np.nextafter(k[-1], np.inf)] for k in all_knots]
    positions = [np.r_[Position.BELOW_RANGE, : len(k), Position.ABOVE_RANGE] for k in all_knots]
    return Tables.from_ragged(range(len(knots)), knots, positions, FINE_KNOTS + 2)


def _fit_standardizer(
    numbers: FloatArray, extremes: FloatArray, is_binary: BoolArray
) -> Standardizer:
    bounds = compute_robust_range(np.r_[numbers, extremes])
    numbers = _impute_means(numbers.clip(*bounds))
    mean, scale = compute_column_moments(numbers, np.ones(len(numbers)))
    # Scaled by its deviation, a rare indicator would be hundreds of units from the other rows.
    is_indicator = (is_binary | (np.ptp(numbers, axis=0) == 0)) & (bounds[1] > bounds[0])
    scale = np.where(is_indicator, (bounds[1] - bounds[0]) / 1.5, scale)
    count = np.count_nonzero(~is_binary)
    whitener = np.empty((0, 0))
    if 0 < count <= MAX_WHITENED_NUMBERS:
        values = (numbers[:, :count] - mean[:count]) / scale[:count]
        correlations = values.T @ values / len(values)
        np.fill_diagonal(correlations, 1)
        variances, axes = np.linalg.eigh(correlations)
        factors = np.where(variances > MIN_EIGENVALUE, variances, np.inf) ** -0.5
        whitener = axes * factors @ axes.T
    return Standardizer((bounds - mean) / scale, mean, scale, whitener)


def _build_tables(
    task: LearningTask, variables: Variables, knot_counts: list[int]
) -> tuple[EmbeddingTables, FloatArray]:
    """Give each number a fine table and a coarse one, and each category one of frequent codes."""
    tables: list[tuple[int, float, FloatArray]] = []  # with rates, except that of a missing value
    for index, count in enumerate(knot_counts):
        tables.append((index, 1, np.full(count, FINE_RATE if count > COARSE_KNOTS else 1)))
        if count > COARSE_KNOTS:
            tables.append((index, (COARSE_KNOTS - 1) / (count - 1), np.ones(COARSE_KNOTS)))
    for index, column in enumerate(variables.categories, len(knot_counts)):
        codes = task.sample.X[:, column.column_index] % column.code_count
        counts = np.sort(np.bincount(codes[codes >= 0].astype(int)))[::-1]
        frequencies = counts / task.sample.row_count
        frequencies = frequencies[frequencies * task.source.row_count >= MIN_CATEGORY_ROWS]
        tables.append((index, 1, np.r_[np.where(frequencies < MIN_FREQUENCY, FINE_RATE, 1), 1]))
    indices, scales, rates = (list(map(operator.itemgetter(k), tables)) for k in range(3))
    offsets = np.cumsum([0, *(len(each) + 1 for each in rates)])
    # Interpolation reads one entry past the end.
    all_rates = np.concatenate([*(np.r_[each, 1] for each in rates), [0]], dtype=np.float32)
    return EmbeddingTables(np.array(indices, int), np.array(scales, float), offsets), all_rates
