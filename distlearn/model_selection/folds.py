"""The training and validation rows of each fold."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from distlearn.data.sampling import FOLD_SALT, RowSelector
from distlearn.data.splits import partition_rows
from distlearn.data.subsets import IndexSubset, SubsetIntersection, SubsetUnion
from distlearn.engine.driver_sample import DriverSample

# Bounds on the fraction of rows reserved for the driver sample. Drawing it from a smaller fraction
# would list too many row indices, and validation could not spare a larger one.
MIN_RESERVED_FRACTION, MAX_RESERVED_FRACTION = 1 / 16, 1 / 4


class Fold(NamedTuple):
    """`training` has parts, so that folds with a part in common can share the work on it."""

    training: SubsetUnion
    validation: RowSelector
    sample_source: RowSelector  # the training rows from which the driver sample is drawn
    early_stopping: SubsetUnion | None = None

    @classmethod
    def from_split(cls, training: RowSelector, validation: RowSelector) -> Fold:
        return cls(SubsetUnion((training,)), validation, training)

    def hold_out_rows(self, held_out: RowSelector, kept: RowSelector) -> Fold:
        """Return the fold with its training rows split in two, for early stopping."""
        return self._replace(
            training=self.training.intersect_parts(kept),
            sample_source=SubsetIntersection(self.sample_source, kept),
            early_stopping=self.training.intersect_parts(held_out),
        )


def build_uniform_folds(
    cv: float, sample_fraction: float, seed: int, sample: DriverSample | None = None
) -> list[Fold]:
    """Return `cv` folds, or one that holds out the fraction `cv`, which keep groups whole.

    If the driver sample is a small fraction of the rows, it comes from reserved rows that no fold
    validates on. One fitted feature map then serves all folds. With a `sample` of all rows, which
    have few split keys, none are reserved and the folds are balanced on it.
    """
    is_reserved = cv > 1 and sample_fraction <= MAX_RESERVED_FRACTION and sample is None
    reserved = max(sample_fraction, MIN_RESERVED_FRACTION) if is_reserved else 0
    fractions = np.linspace(reserved, 1, int(cv), False)[not is_reserved :] if cv > 1 else [cv]
    parts = partition_rows(fractions, seed + FOLD_SALT, sample and sample.rows)
    if (key_count := sum(part.fraction > 0 for part in parts)) < len(parts):
        raise ValueError(f"cv={cv:g} needs more groups, or distinct rows, than {key_count}.")
    if cv < 1:
        return [Fold.from_split(parts[1], parts[0])]
    if is_reserved:
        return [
            Fold(SubsetUnion(tuple(each for each in parts if each != part)), part, parts[0])
            for part in parts[1:]
        ]
    folds, fraction_below = [], 0.0
    for part in parts:
        below = part._replace(low=0.0, high=part.low, fraction=fraction_below)
        fraction_below += part.fraction
        above = part._replace(low=part.high, high=1.0, fraction=1 - fraction_below)
        folds.append(Fold.from_split(SubsetUnion((below, above)), part))
    return folds


def build_indexed_folds(splits: Iterable[Any], row_count: int) -> list[Fold]:
    """Return a fold for each pair of training and validation indices."""
    folds = [
        Fold.from_split(IndexSubset(train, row_count), IndexSubset(test, row_count))
        for train, test in splits
    ]
    if not folds:
        raise ValueError("cv gave no splits. Is it an exhausted generator?")
    return folds
