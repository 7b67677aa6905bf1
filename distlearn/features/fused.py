"""The operator of the feature maps that the backend computes in a fused kernel."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distlearn.backends import cpu
from distlearn.backends.specs import FeatureSpec
from distlearn.data.block import Block
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.losses import Loss
from distlearn.utils.types import FloatArray, Matrix


@dataclass(frozen=True, eq=False)
class FusedOperator(FeatureOperator):
    """`spec` is compiled where it is first used, for the processor of that machine."""

    spec: FeatureSpec
    dtype: str

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedOperator, (self.spec, self.dtype)

    @cached_property
    def compiled(self) -> Any:
        return cpu.compile_features(self.spec, self.dtype)

    @cached_property
    def feature_count(self) -> int:
        return self.spec.feature_count

    @cached_property
    def flops_per_feature(self) -> float:
        return self.spec.flops_per_feature

    def compute_features(self, X: Matrix) -> Matrix:
        return cpu.transform_rows(self.compiled, X)

    def write_features(self, X: Matrix, out: FloatArray) -> None:
        if out.dtype == self.dtype:
            cpu.transform_rows(self.compiled, X, out)
        else:  # another output type would compile another kernel
            super().write_features(X, out)

    def predict_raw(self, X: Matrix, parameters: FloatArray) -> FloatArray:
        return cpu.predict_raw(self.compiled, X, *split_intercept(parameters))

    def compute_loss_gradient(
        self, block: Block, parameters: FloatArray, loss: Loss, model_count: int
    ) -> tuple[FloatArray, FloatArray]:
        rows, model = (block.X, block.y, block.sample_weight), split_intercept(parameters)
        losses, *gradients = cpu.compute_loss_gradient(
            self.compiled, *rows, *model, loss, model_count
        )
        return losses, append_intercept(*gradients)
