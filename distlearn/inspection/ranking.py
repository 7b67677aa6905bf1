"""ROC AUC and average precision, from a bounded and mergeable quantile sketch of each class."""

import math
import zlib

import numpy as np

from distlearn.utils.types import FloatArray

type Sketch = FloatArray
"""Two rows: distinct scores in increasing order, and the weight at each."""

# Compaction keeps one score per bin of ranks. A bin holds at most 1 / UNIFORM_BIN_COUNT of the
# weight, which bounds the error of the AUC. Precision is a ratio of ranks, so a bin also holds at
# most 1 / BINS_PER_LOG_RANK of the weight above it. Ranks alone matter, not the scores' spacing.
UNIFORM_BIN_COUNT = 2**15
BINS_PER_LOG_RANK = 2**12
MIN_RANK_FRACTION = 1e-10
MAX_SKETCH_SIZE = 2**17  # above the number of bins


def build_sketch(scores: FloatArray, weights: FloatArray) -> Sketch:
    """Return the distribution of `scores`, which is exact up to `MAX_SKETCH_SIZE` distinct ones."""
    has_weight = weights > 0
    scores, indices = np.unique(scores[has_weight], return_inverse=True)
    sketch = np.array([scores, np.bincount(indices, weights[has_weight], len(scores))])
    return _compact_sketch(sketch) if len(scores) > MAX_SKETCH_SIZE else sketch


def merge_sketches(*sketches: Sketch) -> Sketch:
    return build_sketch(*np.hstack(sketches))


def _compact_sketch(sketch: Sketch) -> Sketch:
    scores, weights = sketch[:, ::-1]
    cumulative = weights.cumsum()
    # By the middle of its ranks, a score that many rows share gets a bin of its own.
    ranks = (cumulative - weights / 2) / cumulative[-1]
    bins = UNIFORM_BIN_COUNT * ranks + BINS_PER_LOG_RANK * np.log(ranks + MIN_RANK_FRACTION)
    starts = np.flatnonzero(np.diff(np.floor(bins), prepend=-np.inf))
    bin_weights = np.add.reduceat(weights, starts)
    # A score drawn by weight is unbiased, so the errors of successive merges tend to cancel.
    uniforms = np.random.default_rng(zlib.crc32(sketch.tobytes())).random(len(starts))
    stops = np.append(starts[1:], len(scores)) - 1
    drawn = cumulative.searchsorted(cumulative[stops] - uniforms * bin_weights).clip(starts, stops)
    return np.array([scores[drawn], bin_weights])[:, ::-1]


def _sum_weights_above(sketch: Sketch, thresholds: FloatArray, is_inclusive: bool) -> FloatArray:
    scores, weights = sketch
    totals = np.append(weights[::-1].cumsum()[::-1], 0)
    return totals[scores.searchsorted(thresholds, "left" if is_inclusive else "right")]


def compute_roc_auc(positives: Sketch, negatives: Sketch) -> float:
    """Return the probability that a positive outranks a negative; NaN if either is absent."""
    if not (positives.size and negatives.size):
        return math.nan
    scores, weights = negatives
    # A tie counts half.
    above = sum(_sum_weights_above(positives, scores, each) for each in (False, True)) / 2
    return float(np.average(above / positives[1].sum(), weights=weights))


def compute_average_precision(positives: Sketch, negatives: Sketch) -> float:
    """Return the mean precision at the scores of the positives; as in scikit-learn, 0 if none."""
    if not positives.size:
        return 0.0
    scores, weights = positives
    true, false = (_sum_weights_above(each, scores, True) for each in (positives, negatives))
    return float(np.average(true / (true + false), weights=weights))
