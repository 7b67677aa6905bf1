"""How the size of a residual varies between rows: boosted stumps on a logarithmic scale."""

from typing import NamedTuple, Self

import numpy as np

from distlearn.utils.types import FloatArray, IntArray

MAX_STUMPS = 40
MIN_LEAF_ROWS = 15
# The quantiles at which an input may be split, denser in the tails.
SPLIT_LEVELS = np.sin(np.linspace(0, np.pi / 2, 129)[1:-1]) ** 2
# As ratios to the mean. They keep exact fits and outliers from deciding a split.
MIN_DEVIATION, MAX_DEVIATION = 0.01, 20.0
# The log-likelihood that a stump must gain beyond the best of as many useless candidates.
MIN_EXCESS_GAIN = 2.0


class NoiseScale(NamedTuple):
    """The scale is multiplied by exp(step) for each stump whose input exceeds its threshold."""

    input_indices: IntArray
    thresholds: FloatArray  # a missing value exceeds none
    steps: FloatArray

    @classmethod
    def from_deviations(
        cls, inputs: FloatArray, deviations: FloatArray, weight: FloatArray
    ) -> Self:
        """Fit absolute residuals by the Gamma likelihood, with only significant stumps.

        `inputs` is (input, row), and `weight` sums to the effective number of rows.
        """
        thresholds, bins = map(np.array, zip(*map(_bin_values, inputs), strict=True))
        bin_count = thresholds.shape[1] + 1

        def sum_sides(values: FloatArray) -> FloatArray:
            """Return the sums below and above each threshold, as (side, input, threshold)."""
            sums = np.array([np.bincount(row, values, bin_count) for row in bins]).cumsum(axis=1)
            return np.array([sums[:, :-1], sums[:, -1:] - sums[:, :-1]])

        counts = sum_sides(weight)
        is_candidate = counts.min(axis=0) >= MIN_LEAF_ROWS
        counts = counts[:, is_candidate]
        candidates = np.argwhere(is_candidate)
        stumps: list[tuple[int, float, float]] = []
        while len(candidates) and deviations.any() and len(stumps) < MAX_STUMPS:
            ratios = deviations / np.average(deviations, weights=weight)
            ratios = ratios.clip(MIN_DEVIATION, MAX_DEVIATION)
            ratios /= np.average(ratios, weights=weight)
            log_means = np.log(sum_sides(weight * ratios)[:, is_candidate] / counts)
            gains = -np.sum(counts * log_means, axis=0)
            best, dispersion = gains.argmax(), np.average((ratios - 1) ** 2, weights=weight)
            if gains[best] <= max(dispersion, 1e-6) * (np.log(len(gains)) + MIN_EXCESS_GAIN):
                break
            (index, split), step = candidates[best], log_means[1, best] - log_means[0, best]
            deviations = deviations * np.exp(-step * (bins[index] > split))
            stumps.append((index, thresholds[index, split], step))
        return cls.from_stumps(stumps)

    @classmethod
    def from_stumps(cls, stumps: list[tuple[int, float, float]]) -> Self:
        indices, thresholds, steps = np.reshape(stumps, (-1, 3)).T.copy()
        return cls(indices.astype(np.int64), thresholds, steps)

    def compute_scales(self, inputs: list[FloatArray]) -> FloatArray:
        logarithms = np.zeros(len(inputs[0]), np.float32)
        columns = {index: np.ascontiguousarray(inputs[index]) for index in set(self.input_indices)}
        for index, threshold, step in zip(*self, strict=True):
            logarithms += np.float32(step) * (columns[index] > threshold)
        return np.exp(logarithms)


def _bin_values(values: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the thresholds, and how many of them each value exceeds."""
    values = np.where(np.isnan(values), -np.inf, values)
    ordered = np.sort(values)
    lower = ordered[(SPLIT_LEVELS * len(values)).astype(int)]
    # Midway to the next value, so that rounding cannot move a repeated value across.
    upper = ordered[np.minimum(ordered.searchsorted(lower, "right"), len(values) - 1)]
    thresholds = lower / 2 + upper / 2
    return thresholds, thresholds.searchsorted(values)
