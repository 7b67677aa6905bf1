"""The validated parameters of a linear fit, and the sizes that follow from them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distlearn.data.block import Block
from distlearn.data.dataset import BlockedDataset
from distlearn.data.layout import BLOCK_BYTES
from distlearn.data.tables import Table
from distlearn.engine.memory import MemoryEstimate
from distlearn.engine.offsets import compute_weight_ratio
from distlearn.engine.targets import (
    Targets,
    build_class_targets,
    build_multilabel_targets,
    build_regression_targets,
)
from distlearn.features.adapters import count_stored_values, estimate_feature_count
from distlearn.linear import sizes
from distlearn.linear.model import LinearSolver
from distlearn.losses import Loss
from distlearn.utils.types import ArrayLike

# Other losses have curvature on few rows, so their Hessian's rows come from a larger sample.
MIN_NONQUADRATIC_SAMPLE_ROWS = 65536
# Squares and sums of values beyond these overflow the type.
MAX_MAGNITUDES = {"float32": 1e25, "float64": 1e100}


@dataclass(frozen=True)
class FeatureConfig:
    """All that `learn_features` depends on, apart from the data."""

    transformer: Any
    dtype: str
    fit_intercept: bool
    is_fused: bool = True
    normalize: bool = False


@dataclass(frozen=True)
class LinearConfig:
    features: FeatureConfig
    loss: Loss
    solver: LinearSolver
    alpha: float | None  # None is selected by validation
    l1_ratio: float
    validation_fraction: float | None  # for early stopping
    class_weight: Any = None
    intercept_penalty: float = 0.0
    penalty_scale: float = 1.0  # applies to both penalties

    def adapt_to_targets(self, dataset: BlockedDataset) -> LinearConfig:
        """Return the configuration for the form of `dataset`'s y, and for its offset."""
        loss = self.loss
        if loss.has_labels:
            loss = replace(loss, is_multilabel=math.prod(dataset.y.shape[1:]) > 1)
        if dataset.offset is not None and loss.has_log_link and loss.power != 2:
            # Solvers divide by the weights of prepared rows, but alpha refers to the user's.
            loss = replace(loss, output_weight=compute_weight_ratio(dataset, loss))
        return replace(self, loss=loss)

    def build_targets(self, dataset: BlockedDataset, classes: ArrayLike = None) -> Targets:
        if not self.loss.has_labels:
            return build_regression_targets(dataset, self.loss)
        build = build_multilabel_targets if self.loss.is_multilabel else build_class_targets
        return build(dataset, self.class_weight, classes)

    def select_sample_size(self, dataset: BlockedDataset) -> int:
        transformer = self.features.transformer
        feature_count = estimate_feature_count(transformer, dataset.X.shape[1])
        size = sizes.select_hessian_sample_size(feature_count)
        if dataset.row_count <= 2 * size:
            size *= 2
        if not self.loss.is_quadratic or dataset.sample_weight is not None:
            size = max(size, MIN_NONQUADRATIC_SAMPLE_ROWS)
        return max(size, getattr(transformer, "sample_size", 0))

    def check_memory(
        self, dataset: BlockedDataset, output_count: int, feature_count: int | None = None
    ) -> None:
        """Refuse a fit that would run out of memory. `feature_count` is estimated if it is None."""
        transformer, column_count = self.features.transformer, dataset.X.shape[1]
        count = feature_count or estimate_feature_count(transformer, column_count)
        if self.solver.is_direct and count > sizes.MAX_DENSE_FEATURES:
            raise ValueError(
                f"The Direct solver takes up to {sizes.MAX_DENSE_FEATURES} features, not {count}, "
                'since each task holds their covariance. Use solver="auto", or lower n_components.'
            )
        value_count = count_stored_values(transformer, dataset.X.shape, count)
        estimate = estimate_memory(value_count, count, output_count, self.solver.is_direct)
        cause = f"{count:,} features of {column_count:,} columns, for {output_count:,} output(s),"
        has_count = hasattr(transformer, "n_components")
        advice = "Lower the transformer's n_components" if has_count else "Use fewer features"
        estimate.check_memory(dataset, cause, advice)

    def check_value_range(self, rows: Block) -> None:
        max_value = np.float64(MAX_MAGNITUDES["float64"])
        if not isinstance(rows.X, Table) and max(rows.X.max(), -rows.X.min()) > max_value:
            raise ValueError(f"X's values are too large: some exceed {max_value:g}.")
        dtype, ranges = self.features.dtype, np.ptp(rows.y, axis=0)
        limit = MAX_MAGNITUDES[dtype]
        if (invalid := ranges[(ranges > limit) | ((ranges > 0) & (ranges < 1 / limit))]).size:
            size = "large" if invalid[0] > 1 else "small"
            raise ValueError(f"y spans {invalid[0]:.3g}, too {size} for {dtype}. Rescale y.")


def estimate_memory(
    value_count: int, feature_count: int, output_count: int, is_direct: bool
) -> MemoryEstimate:
    """For a linear model whose feature map holds `value_count` values."""
    parameter_bytes, matrix_bytes = 8 * output_count * feature_count, 8 * feature_count**2
    is_dense = feature_count <= sizes.MAX_DENSE_FEATURES
    one_hessian = 5 * matrix_bytes if is_dense else 2 * sizes.MAX_LOW_RANK_BYTES
    hessian_bytes = max(one_hessian, min(2 * sizes.MAX_HESSIAN_BYTES, output_count * one_hessian))
    kernel_bytes = 16 * value_count + 8 * parameter_bytes + 600 * feature_count
    return MemoryEstimate(
        driver=32 * value_count + 64 * parameter_bytes + hessian_bytes,  # L-BFGS keeps 40 vectors
        task=4 * BLOCK_BYTES + kernel_bytes + 7 * matrix_bytes * is_direct,
    )
