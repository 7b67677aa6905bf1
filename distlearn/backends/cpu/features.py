"""Feature specs in the memory layout that the kernels of this machine read."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distlearn.backends.cpu.hadamard import pack_hadamard
from distlearn.backends.cpu.piecewise_fourier import pack_piecewise_fourier
from distlearn.backends.cpu.projection import pack_fourier, pack_rbf
from distlearn.backends.cpu.tiles import PackedFeatures, allocate_tile
from distlearn.backends.specs import (
    FeatureSpec,
    FourierSpec,
    HadamardSpec,
    PiecewiseFourierSpec,
    RBFSpec,
)
from distlearn.utils.types import FloatArray, Matrix

PACKERS: dict[type, Any] = {
    FourierSpec: pack_fourier,
    RBFSpec: pack_rbf,
    HadamardSpec: pack_hadamard,
    PiecewiseFourierSpec: pack_piecewise_fourier,
}


@dataclass(frozen=True, eq=False)
class CompiledFeatures:
    spec: FeatureSpec
    dtype: np.dtype[Any]
    packed: PackedFeatures

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled arrays would lose their alignment and their read-only flag.
        return compile_features, (self.spec, self.dtype)

    def prepare_tiling(self, X: Matrix) -> tuple[PackedFeatures, int, Any, FloatArray]:
        """Return the packed features, the rows per tile, a workspace and a tile for X."""
        spec = self.spec
        if X.shape[1] != spec.input_count:
            raise ValueError(f"X has {X.shape[1]} columns, expected {spec.input_count}.")
        # An expensive map has many weights, and more rows per tile amortize loading them.
        max_row_count = 32 if spec.flops_per_feature < 600 else 128
        row_count = min(max_row_count, -(-max(X.shape[0], 1) // 4) * 4)
        tile = allocate_tile(row_count, spec.feature_count, self.dtype)
        return self.packed, row_count, self.packed.allocate_workspace(row_count), tile


def compile_features(spec: FeatureSpec, dtype: np.typing.DTypeLike) -> CompiledFeatures:
    """Pack `spec` for kernels that compute in `dtype`, float32 or float64."""
    return CompiledFeatures(spec, np.dtype(dtype), PACKERS[type(spec)](spec, dtype))
