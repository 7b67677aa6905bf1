"""A classifier's raw predictions as classes and probabilities. Two classes share one output."""

import numpy as np
from scipy import special

from distlearn.utils.types import FloatArray, IntArray


def select_class_indices(raw: FloatArray) -> IntArray:
    return (raw[:, 0] > 0).astype(int) if raw.shape[1] == 1 else raw.argmax(axis=1)


def select_indicators(raw: FloatArray) -> IntArray:
    """Return the indicator matrix of a multilabel classifier."""
    return (raw > 0).astype(int)


def compute_probabilities(raw: FloatArray) -> FloatArray:
    return special.softmax(_expand_binary_scores(raw), axis=1)


def compute_log_probabilities(raw: FloatArray) -> FloatArray:
    return special.log_softmax(_expand_binary_scores(raw), axis=1)


def _expand_binary_scores(raw: FloatArray) -> FloatArray:
    return np.column_stack([np.zeros(len(raw)), raw]) if raw.shape[1] == 1 else raw
