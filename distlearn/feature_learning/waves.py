"""Fourier features of warped inputs."""

from typing import NamedTuple

import numpy as np

from distlearn.backends.specs import PiecewiseFourierSpec
from distlearn.feature_learning.warp import Tables
from distlearn.features.fused import FusedOperator
from distlearn.features.operator import FeatureOperator
from distlearn.utils.types import FloatArray, IntArray

LINEAR_FREQUENCY = 0.004  # at this frequency, a sine is linear over a standardized column's range


class Waves(NamedTuple):
    """The Fourier features amplitudes·cos(inputs @ frequencies + phases)."""

    frequencies: FloatArray
    phases: FloatArray
    amplitudes: FloatArray

    def take_features(self, indices: IntArray) -> Waves:
        return Waves(*(array[..., indices] for array in self))

    def scale_amplitudes(self, factors: FloatArray | float) -> Waves:
        return self._replace(amplitudes=self.amplitudes * factors)

    def build_operator(self, tables: list[Tables], dtype: str = "float32") -> FeatureOperator:
        """Return an operator on standardized inputs, to which it prepends the `tables`' values."""
        return FusedOperator(PiecewiseFourierSpec(tables, *self), dtype)


def concatenate_waves(*groups: Waves) -> Waves:
    return Waves(*(np.concatenate(arrays, axis=-1) for arrays in zip(*groups, strict=True)))
