"""How y becomes the targets of a model's outputs."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.labels import (
    ClassCounts,
    count_block_classes,
    find_class_indices,
    merge_class_counts,
    normalize_labels,
    prepare_indicators,
    prepare_labels,
)
from distlearn.data.sampling import draw_sample_indices
from distlearn.data.values import check_non_negative, check_rows, prepare_targets
from distlearn.engine.engine import Engine
from distlearn.engine.offsets import absorb_offset
from distlearn.engine.reduction import Reduction
from distlearn.losses import LogisticLoss, Loss, SquaredLoss
from distlearn.utils.parameters import check_number
from distlearn.utils.types import ArrayLike, FloatArray

MAX_INTEGER_CLASSES = 64

CLASS_COUNTS = Reduction("class_counts/1", count_block_classes, merge_class_counts)


class Targets(NamedTuple):
    prepare: Callable[[Block], Block]  # validates a block, and encodes its y
    output_count: int
    class_counts: ClassCounts | None = None  # None for regression and for an indicator matrix

    @property
    def classes(self) -> Any:
        return self.class_counts and self.class_counts.classes

    def decode_targets(self, y: FloatArray) -> ArrayLike:
        """Return a prepared `y` in the form in which the user passed it."""
        return self.classes[y[:, 0].astype(int)] if self.class_counts else squeeze_single_output(y)


def squeeze_single_output(values: FloatArray) -> FloatArray:
    return values[:, 0] if values.shape[1] == 1 else values


def build_regression_targets(dataset: BlockedDataset, loss: Loss) -> Targets:
    prepare = functools.partial(_prepare_regression_block, loss=loss)
    return Targets(prepare, loss.count_outputs(math.prod(dataset.y.shape[1:])))


def _prepare_regression_block(block: Block, loss: Loss) -> Block:
    block = prepare_targets(block)
    if loss.has_log_link:
        name = f"With the {loss.name.title()} loss, y"
        check_non_negative(block.y, name, block.start)
        if loss.power == 2:
            check_rows(block.y == 0, f"{name} must be positive, but it is 0", block.start)
    return absorb_offset(block, loss)


def build_multilabel_targets(
    dataset: BlockedDataset, class_weight: Any, classes: ArrayLike
) -> Targets:
    """For an indicator matrix, whose classes are the indices of its columns."""
    label_count = dataset.y.shape[1]
    if class_weight is not None:
        raise ValueError("class_weight needs one label per row. Use sample_weight for a 2-D y.")
    if classes is not None and not np.array_equal(classes, np.arange(label_count)):
        raise ValueError(f"y has {label_count} label columns, but the classes are {classes}.")
    return Targets(prepare_indicators, label_count)


def build_class_targets(
    dataset: BlockedDataset, class_weight: Any = None, classes: ArrayLike = None
) -> Targets:
    """Count the classes in a pass over y alone. `classes` may list some that y lacks."""
    with Engine(dataset.drop_inputs(), reused=False) as engine:
        found, *totals = engine.reduce(CLASS_COUNTS)
    classes = found if classes is None else np.unique(normalize_labels(np.asarray(classes)))
    if len(classes) < 2:
        raise ValueError(f"A classifier needs two classes, but y has only one class: {classes}.")
    indices = find_class_indices(found, classes, 0)
    if (indices < 0).any():
        raise ValueError(f"y has {found[indices < 0]}, not among {classes}.")
    row_counts, weight_sums = (
        np.bincount(indices, part, len(classes)).astype(float) for part in totals
    )
    factors = _compute_class_weights(class_weight, classes, weight_sums)
    return Targets(
        functools.partial(prepare_labels, classes=classes, class_weights=factors),
        len(classes) if len(classes) > 2 else 1,
        ClassCounts(classes, row_counts, weight_sums),
    )


def infer_targets(dataset: BlockedDataset) -> tuple[Targets, Loss]:
    """Take text, booleans and a few distinct integers as classes, and other y as numbers."""
    y = dataset.y
    is_numeric = y.dtype.kind in "fc" or math.prod(y.shape[1:]) > 1
    if y.dtype.kind in "iuO" and not is_numeric:
        with Engine(dataset.drop_inputs(), reused=False) as engine:
            values = engine.take_rows(draw_sample_indices(dataset.row_count, 2**16, 0)).y.ravel()
        is_numeric = all(isinstance(value, float) for value in values) or (
            y.dtype.kind != "O" and not 1 < len(np.unique(values)) <= MAX_INTEGER_CLASSES
        )
    if is_numeric:
        return build_regression_targets(dataset, SquaredLoss()), SquaredLoss()
    return build_class_targets(dataset), LogisticLoss(has_labels=True)


def check_class_weight(class_weight: Any) -> None:
    if isinstance(class_weight, Mapping):
        for label, factor in class_weight.items():
            check_number(f"class_weight[{label!r}]", factor)
    elif not (isinstance(class_weight, str | None) and class_weight in (None, "balanced")):
        raise ValueError(f'class_weight must be a dict, "balanced" or None; got {class_weight!r}.')


def _compute_class_weights(class_weight: Any, classes: Any, weight_sums: FloatArray) -> FloatArray:
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, Mapping):
        if unknown := set(class_weight) - set(classes.tolist()):
            raise ValueError(f"class_weight names {unknown}, but the classes are {classes}.")
        return np.array([class_weight.get(label, 1) for label in classes.tolist()], float)
    mean_weight_sum = weight_sums.sum() / np.count_nonzero(weight_sums)
    return mean_weight_sum / np.where(weight_sums > 0, weight_sums, np.inf)
