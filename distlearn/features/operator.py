"""The interface through which linear models use a fitted feature map, one block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from distlearn.data.block import Block, to_dense
from distlearn.linalg.gram import map_row_slices
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.linalg.moments import MIN_FLOAT32_RIDGE, HessianMoments, MomentPlan, MomentSums
from distlearn.losses import Loss
from distlearn.utils.buffers import allocate_scratch_array
from distlearn.utils.partitions import compute_spans, split_by_size
from distlearn.utils.types import FloatArray, Matrix

# Features for a Gram matrix are computed in slabs of about this size.
SLAB_ROWS = 2048
SLAB_VALUES = 2**22


class FeatureOperator(ABC):
    """Computes with the features of a block without holding them all.

    Subclasses are frozen dataclasses of plain data, which workers and model files receive.
    `parameters` has one float64 row per output: the coefficients, then the intercept.
    """

    is_sparse: bool = False

    @property
    def has_network(self) -> bool:
        """Whether the features are costly to compute, and overfit all but the validation rows."""
        return False

    if TYPE_CHECKING:  # each is a field or a property

        @property
        def feature_count(self) -> int: ...

        @property
        def flops_per_feature(self) -> float:
            """An estimate, for one row."""

    @abstractmethod
    def compute_features(self, X: Matrix) -> Matrix: ...

    def write_features(self, X: Matrix, out: FloatArray) -> None:
        """Write the features into contiguous rows of any precision."""
        out[:] = self.compute_features(X)

    @abstractmethod
    def predict_raw(self, X: Matrix, parameters: FloatArray) -> FloatArray:
        """Return the raw predictions, as (row, output)."""

    @abstractmethod
    def compute_loss_gradient(
        self, block: Block, parameters: FloatArray, loss: Loss, model_count: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the summed loss of each model stacked in `parameters`, and the gradient."""

    def merge_folds(self) -> FeatureOperator:
        """Return the operator for new rows, if this one is cross-fitted for the training rows."""
        return self

    def compute_moment_sums(self, block: Block, plan: MomentPlan) -> tuple[Any, ...]:
        """Return the `MomentSums` of the features, with the rows' weights as second derivatives."""
        sums = MomentSums(block.sample_weight, plan)
        for _, root_weights, scaled in self._generate_slabs(block, plan, sums.weight_unit):
            sums.add_rows(root_weights, scaled)
        return sums.finish_sums()

    def compute_hessian_moments(
        self, block: Block, ridge: float, is_diagonal: bool = False
    ) -> HessianMoments:
        """Return those sums as moments, precisely enough for this `ridge` on the summed loss."""
        plan = self.plan_moments(block, ridge / block.sample_weight.sum(), is_diagonal)
        return plan.finalize_sums(*self.compute_moment_sums(block, plan))

    def compute_normal_equations(
        self, block: Block, plan: MomentPlan, parameters: FloatArray, loss: Loss
    ) -> tuple[Any, ...]:
        """Return each output's summed squared loss and its gradient, then the `MomentSums`."""
        coef, intercept = split_intercept(parameters)
        center_prediction, coef = coef @ plan.center + intercept, coef.astype(plan.dtype)
        sums = MomentSums(block.sample_weight, plan)
        losses, intercept_gradient = np.zeros((2, len(coef)))
        coef_gradient = np.zeros(coef.shape)
        for rows, root_weights, scaled in self._generate_slabs(block, plan, sums.weight_unit):
            sums.add_rows(root_weights, scaled)
            targets = loss.encode_targets(rows.y, len(coef))
            residuals = root_weights[:, None] * (center_prediction - targets)
            if coef.any():
                residuals += scaled @ coef.T
            losses += np.vecdot(residuals.T, residuals.T) / 2
            coef_gradient += residuals.T.astype(plan.dtype) @ scaled
            intercept_gradient += root_weights @ residuals
        coef_gradient += np.outer(intercept_gradient, plan.center)
        gradient = append_intercept(coef_gradient, intercept_gradient)
        return sums.weight_unit * losses, sums.weight_unit * gradient, *sums.finish_sums()

    def plan_moments(self, rows: Block, ridge: float, is_diagonal: bool = False) -> MomentPlan:
        """Plan the sums from a few of the `rows`. `ridge` is the penalty per unit of weight."""
        features = self.compute_features(rows.X[:: -(-rows.row_count // 64)])
        if (
            self.is_sparse
        ):  # only a feature that is rarely zero can have a mean that costs precision
            center = np.zeros(self.feature_count)
            is_dense = features.astype(bool).mean(axis=0) > 0.9
            center[is_dense] = np.median(to_dense(features[:, is_dense]), axis=0)
            return MomentPlan(center, np.float64, is_diagonal)
        mean, variance = features.mean(axis=0, dtype=float), features.var(axis=0)
        dtype = features.dtype if ridge >= MIN_FLOAT32_RIDGE * variance.mean() else np.float64
        min_ridge = MIN_FLOAT32_RIDGE * self.feature_count**0.5 * np.mean(variance + mean**2)
        return MomentPlan(mean.astype(features.dtype), dtype, is_diagonal, bool(ridge > min_ridge))

    def _generate_slabs(
        self, block: Block, plan: MomentPlan, weight_unit: float
    ) -> Iterator[tuple[Block, FloatArray, Matrix]]:
        """Yield rows, the roots of their weights, and their centered features times those roots.

        Each slab overwrites the previous one.
        """
        min_row_count = 64 if plan.is_diagonal and not self.is_sparse else 2 * SLAB_ROWS
        sizes = split_by_size(
            block.row_count, max(SLAB_VALUES // self.feature_count, min_row_count)
        )
        if self.is_sparse:
            sparse_center = sparse.csr_array(plan.center[None])
        else:
            buffer = allocate_scratch_array((max(sizes), self.feature_count), plan.dtype)
        for span in compute_spans(filter(None, sizes)):
            rows = block.take_rows(slice(*span))
            roots = np.sqrt(rows.sample_weight / weight_unit).astype(plan.dtype)
            if self.is_sparse:
                centers = sparse.csr_array(np.ones((len(roots), 1))) @ sparse_center
                centered = self.compute_features(rows.X) - centers
                yield rows, roots, sparse.diags_array(roots) @ centered
            else:
                yield (
                    rows,
                    roots,
                    self._write_scaled(rows.X, plan.center, roots, buffer[: len(roots)]),
                )

    def _write_scaled(
        self, X: Matrix, center: FloatArray, scales: FloatArray, out: FloatArray
    ) -> FloatArray:
        def write_rows(rows: slice) -> None:
            self.write_features(X[rows], out[rows])
            out[rows] -= center
            if scales[rows].min() < 1:
                out[rows] *= scales[rows, None]

        map_row_slices(write_rows, out)
        return out
