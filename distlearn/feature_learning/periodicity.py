"""Detects periodic components of high frequency, such as the daily period of timestamps."""

import math

import numpy as np
lazy from scipy import fft

from distlearn.feature_learning.warp import Tables
from distlearn.utils.types import FloatArray, IntArray

MAX_COMPONENTS = 4
MAX_BINS = 2**14
OVERSAMPLING = 4
MIN_PERIOD_COUNT = 6  # over a column's range
MAX_TARGETS = 3
# The power of noise is exponential, so it exceeds this multiple of its mean with probability 10⁻⁸.
MIN_POWER_RATIO = 18.0


def find_periodic_components(
    inputs: FloatArray, tables: Tables, targets: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the columns and frequencies of peaks in the detrended targets' periodograms."""
    residuals = targets[:, :MAX_TARGETS].copy()
    for bins in assign_coarse_bins(inputs, tables):
        residuals -= compute_group_means(bins, residuals)
    components: list[tuple[int, float]] = []
    for column in tables.sources[np.isfinite(tables.knots[:, 2 * MIN_PERIOD_COUNT])]:
        values = inputs[:, column]
        while len(components) < MAX_COMPONENTS and (frequency := _find_peak(values, residuals)):
            components.append((column, frequency))
            # Subtracting the mean of each phase bin also removes the harmonics.
            phases = (values * frequency / math.tau % 1 * 24).astype(int)
            residuals -= compute_group_means(phases, residuals)
    columns, frequencies = np.reshape(components, (-1, 2)).T
    return columns.astype(int), frequencies


def assign_coarse_bins(inputs: FloatArray, tables: Tables) -> IntArray:
    """Return the index of the value's bin, out of at most eight, for each table and row."""
    return (tables.compute_positions(inputs).T * (8 / tables.knots.shape[1])).astype(int)


def compute_group_means(groups: IntArray, values: FloatArray) -> FloatArray:
    """Return, for each row, the mean of the `values` in its group."""
    sums = np.column_stack([np.bincount(groups, column) for column in values.T])
    return sums[groups] / np.bincount(groups)[groups, None]


def _find_peak(values: FloatArray, residuals: FloatArray) -> float:
    """Return the angular frequency of the highest peak, or 0 if it is not significant."""
    levels = np.unique(values)
    low, high = levels[[len(levels) // 200, -1 - len(levels) // 200]]
    # On a lattice, such as the integers, finer bins would only show aliases.
    spacing = max((high - low) / min(MAX_BINS, 8 * len(values)), np.diff(levels).min())
    in_range = (low <= values) & (values <= high)
    bins = np.rint((values[in_range] - low) / spacing).astype(int)
    sums = np.array([np.bincount(bins, column) for column in residuals[in_range].T], np.float32)
    fft_size = fft.next_fast_len(OVERSAMPLING * sums.shape[1], real=True)
    power = np.square(np.abs(fft.rfft(sums, fft_size))).sum(axis=0)
    min_index, radius = OVERSAMPLING * MIN_PERIOD_COUNT, 32 * OVERSAMPLING
    if len(power) <= min_index:
        return 0.0
    peak = min_index + int(power[min_index:].argmax())
    background = np.median(power[max(peak - radius, 0) : peak + radius]) / math.log(2)
    if power[peak] <= MIN_POWER_RATIO * max(background, np.square(residuals).sum()):
        return 0.0
    # Over thousands of periods, the grid's rounding would accumulate to a phase drift.
    candidates = math.tau * (peak + np.linspace(-1, 1, 33)) / fft_size / spacing
    responses = np.exp(1j * np.outer(candidates, values[in_range])) @ residuals[in_range]
    return float(candidates[np.square(np.abs(responses)).sum(axis=1).argmax()])
