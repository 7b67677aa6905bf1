"""A trained network as a feature operator."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distlearn.feature_learning.encoder import InputEncoder
from distlearn.feature_learning.network import Architecture, Network
from distlearn.features.wrappers import MaterializedOperator
from distlearn.utils.partitions import generate_slices
from distlearn.utils.types import FloatArray, Matrix

# Rows are encoded in tiles that amortize the calls, and multiplied in ones that stay in the cache.
ENCODING_ROWS, NETWORK_ROWS = 4096, 512


@dataclass(frozen=True, eq=False)
class EmbeddingOperator(MaterializedOperator):
    """The network's first features times `amplitudes`. Its last feature is the constant 1."""

    encoder: InputEncoder
    widths: tuple[int, ...]  # after the inputs
    parameters: FloatArray
    amplitudes: FloatArray
    dtype: str = "float32"

    tile_row_count = ENCODING_ROWS
    has_network = True

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.from_encoder(self.encoder, self.widths)

    @cached_property
    def feature_count(self) -> int:
        return len(self.amplitudes)

    @cached_property
    def flops_per_feature(self) -> float:
        return 3 * self.architecture.weight_count / self.feature_count

    def compute_features(self, X: Matrix) -> Matrix:
        features = np.empty((X.shape[0], self.feature_count), self.dtype)
        parameters = self.parameters.astype(self.dtype, copy=False)
        network = Network(self.architecture, parameters, min(NETWORK_ROWS, len(features)))
        amplitudes = self.amplitudes.astype(self.dtype)
        for tile in generate_slices(len(features), ENCODING_ROWS):
            inputs, out = self.encoder.encode_rows(X[tile]), features[tile]
            for rows in generate_slices(len(out), NETWORK_ROWS):
                values = network.compute_features(inputs.take_rows(rows))
                np.multiply(values[:, : self.feature_count], amplitudes, out=out[rows])
        return features

    def merge_folds(self) -> EmbeddingOperator:
        return replace(self, encoder=self.encoder.merge_folds())
