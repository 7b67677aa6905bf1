"""Class labels of any type: counting them, and encoding them as indices."""

from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from distlearn.data.block import Block
from distlearn.data.values import (
    check_rows,
    prepare_inputs,
    prepare_targets,
    validate_finite,
    validate_sample_weight,
)
from distlearn.utils.types import FloatArray

MAX_CLASSES = 10_000


class ClassCounts(NamedTuple):
    classes: Any
    counts: FloatArray
    weights: FloatArray


def normalize_labels(labels: Any, start: int = 0) -> Any:
    """Return a 1-D array of numbers, booleans or fixed-width strings, with none missing."""
    labels = labels.reshape(len(labels))
    if labels.dtype.kind in "OT":
        labels = _unbox_labels(labels.astype(object, copy=False), start)
    if labels.dtype.kind in "mM":
        validate_finite(labels, "y", start)
    if labels.dtype.kind in "fc":
        validate_finite(labels, "y", start)
        if (fractions := np.flatnonzero(labels % 1)).size:
            raise ValueError(
                f"Unknown label type: continuous. y is {labels[fractions[0]]} in row "
                f"{start + fractions[0]}; a classifier needs integers or strings."
            )
    if labels.dtype.kind == "O":
        raise ValueError(f"Unknown label type: y is {labels[0]!r} in row {start}.")
    return labels.astype(labels.dtype.newbyteorder("="), copy=False)


def _unbox_labels(labels: Any, start: int) -> Any:
    """Return objects in a native NumPy type, if one fits. Python sees only the distinct ones."""
    try:
        codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    except TypeError as error:
        raise ValueError(f"Unknown label type: y holds an {error}.") from error
    if len(set(map(type, distinct))) > 1:
        _check_label_types(labels, start)
    if not all(map(np.isscalar, distinct)):
        return labels
    return np.array(distinct.tolist())[codes] if len(labels) else np.empty(0, bool)


def _check_label_types(values: Any, start: int) -> None:
    has_strings = any(isinstance(value, str) for value in values)
    for row, value in enumerate(values, start):
        if not isinstance(value, str if has_strings else int | float | np.number | np.bool_):
            raise ValueError(
                f"y has a missing label, or mixes strings with numbers: row {row} is {value!r}."
            )


def count_block_classes(block: Block) -> ClassCounts:
    labels = normalize_labels(block.y, block.start)
    classes, codes = np.unique(labels, return_inverse=True)
    return _sum_by_class(classes, codes, np.ones(len(codes)), validate_sample_weight(block))


def merge_class_counts(*parts: ClassCounts) -> ClassCounts:
    parts = tuple(part for part in parts if len(part.classes)) or parts
    labels, counts, weights = map(np.concatenate, zip(*parts, strict=True))
    return _sum_by_class(*np.unique(labels, return_inverse=True), counts, weights)


def _sum_by_class(classes: Any, codes: Any, counts: FloatArray, weights: FloatArray) -> ClassCounts:
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"y has more than {MAX_CLASSES} classes. Is it a regression target?")
    totals: list[Any] = [np.bincount(codes, part, len(classes)) for part in (counts, weights)]
    return ClassCounts(classes, *totals)


def find_class_indices(labels: Any, classes: Any, start: int) -> Any:
    """Return each label's index among the sorted classes, or −1 if it is none of them."""
    labels = normalize_labels(labels, start)
    if len(labels) and (labels.dtype.kind in "US") != (classes.dtype.kind in "US"):
        raise ValueError(f"y holds labels like {labels[0]!r}, but the classes are {classes!r}.")
    indices = np.minimum(classes.searchsorted(labels), len(classes) - 1)
    return np.where(classes[indices] == labels, indices, -1)


def prepare_labels(block: Block, classes: Any, class_weights: FloatArray) -> Block:
    """Validate X, convert y to a float64 column of class indices, and apply `class_weights`."""
    indices = find_class_indices(block.y, classes, block.start)
    if (unknown := np.flatnonzero(indices < 0)).size:
        raise ValueError(
            f"y is {block.y[unknown[0]]!r} in row {block.start + unknown[0]}, which is not among "
            f"the classes {classes!r}."
        )
    block = prepare_inputs(block)
    return block._replace(
        y=indices.astype(float)[:, None], sample_weight=block.sample_weight * class_weights[indices]
    )


def prepare_indicators(block: Block) -> Block:
    """Validate X, and convert y to a float64 matrix of 0 and 1."""
    block = prepare_targets(block)
    message = "A y with several columns is a multilabel indicator matrix, but it is not 0 or 1"
    check_rows((block.y != 0) & (block.y != 1), message, block.start)
    return block
