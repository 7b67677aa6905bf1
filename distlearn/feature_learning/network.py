"""The mathematics of the feature network: embeddings, ReLU layers, cosines and a linear head.

The last unit of each layer is the constant 1, so a weight matrix's last row is its bias. An eighth
of the features skip the cosine, so that the head can follow a heavy-tailed target.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.backends.specs import EMBEDDING_SIZE
from distlearn.feature_learning.encoder import InputEncoder, NetworkInputs
from distlearn.utils.buffers import allocate_aligned_zeros
from distlearn.utils.partitions import compute_spans
from distlearn.utils.types import FloatArray, IntArray

# Beyond this many, variables add their embeddings to the same inputs of the first layer.
MAX_EMBEDDING_SLOTS = 8
EMBEDDING_DEVIATION = 0.3
FREQUENCY_SCALE = 0.5


class Architecture(NamedTuple):
    """The sizes of a network. Its parameters are one float32 vector: weights, then embeddings."""

    embedding_columns: IntArray  # the first input that each table adds to
    entry_count: int  # of all tables
    widths: tuple[int, ...]  # of the inputs, the ReLU layers, the features and the outputs

    @classmethod
    def from_encoder(cls, encoder: InputEncoder, widths: tuple[int, ...]) -> Architecture:
        """`widths` are those after the inputs."""
        columns = encoder.tables.variables % MAX_EMBEDDING_SLOTS * EMBEDDING_SIZE
        input_count = len(np.unique(columns)) * EMBEDDING_SIZE + encoder.value_count + 1
        return cls(columns, int(encoder.tables.offsets[-1]) + 1, (input_count, *widths))

    @property
    def weight_count(self) -> int:
        return sum(map(math.prod, itertools.pairwise(self.widths)))

    @property
    def cosine_count(self) -> int:
        return self.widths[-2] * 7 // 8 // EMBEDDING_SIZE * EMBEDDING_SIZE

    @property
    def head_scale(self) -> float:
        """The factor on the head's weights, which lets it share the layers' step size."""
        return 2 / math.sqrt(self.widths[-2])

    def split_weights(self, vector: FloatArray) -> list[FloatArray]:
        """Return views of the weight matrices in `vector`."""
        shapes = list(itertools.pairwise(self.widths))
        spans = compute_spans(map(math.prod, shapes))
        return [
            vector[slice(*span)].reshape(shape) for span, shape in zip(spans, shapes, strict=True)
        ]

    def get_embeddings(self, vector: FloatArray) -> FloatArray:
        return vector[self.weight_count :].reshape(self.entry_count, EMBEDDING_SIZE)

    def draw_parameters(self, is_random: IntArray, rng: np.random.Generator) -> FloatArray:
        """Return He's initialization. Embeddings start at zero unless their entry `is_random`."""
        parameters = np.zeros(self.weight_count + self.entry_count * EMBEDDING_SIZE, np.float32)
        *layers, _ = self.split_weights(parameters)
        for layer in layers:
            layer[:] = rng.normal(0, math.sqrt(2 / len(layer)), layer.shape)
        layers[-1] *= FREQUENCY_SCALE
        layers[-1][-1, : self.cosine_count] = rng.uniform(-math.pi, math.pi, self.cosine_count)
        sharing = max(len(self.embedding_columns) / (2 * MAX_EMBEDDING_SLOTS), 1)
        values = rng.normal(
            0, EMBEDDING_DEVIATION / sharing**0.5, (is_random.sum(), EMBEDDING_SIZE)
        )
        self.get_embeddings(parameters)[is_random] = values
        return parameters


class Network:
    """Views of `parameters`, and the buffers for passes over up to `max_row_count` rows."""

    def __init__(
        self,
        architecture: Architecture,
        parameters: FloatArray,
        max_row_count: int,
        is_training: bool = False,
    ) -> None:
        self.architecture = architecture
        *self.layers, self.head = architecture.split_weights(parameters)
        self.embeddings = architecture.get_embeddings(parameters)
        widths, dtype = architecture.widths[:-1], parameters.dtype
        self.activations = [allocate_aligned_zeros((max_row_count, w), dtype) for w in widths]
        self.derivatives = np.ones((max_row_count * is_training, widths[-1]), dtype)
        self.derivatives[:, -1] = 0
        self.scratch = allocate_aligned_zeros((max_row_count * is_training * max(widths),), dtype)

    def compute_features(self, inputs: NetworkInputs) -> FloatArray:
        """Return a buffer, which the next call overwrites."""
        first, *_, features = activations = [a[: len(inputs.values)] for a in self.activations]
        embedded_count = first.shape[1] - inputs.values.shape[1] - 1
        first[:, :embedded_count], first[:, embedded_count:-1], first[:, -1] = 0, inputs.values, 1
        columns = self.architecture.embedding_columns
        cpu.gather_embeddings(self.embeddings, inputs.indices, columns, first)
        for layer, (source, target) in zip(
            self.layers, itertools.pairwise(activations), strict=True
        ):
            np.matmul(source, layer, out=target)
            if target is not features:
                cpu.apply_relu(target)
        cpu.apply_cosine(features, self.architecture.cosine_count, self.derivatives)
        return features

    def compute_outputs(self, inputs: NetworkInputs) -> FloatArray:
        return self.compute_features(inputs) @ (self.head * self.architecture.head_scale)

    def backpropagate_gradient(
        self, inputs: NetworkInputs, output_gradient: FloatArray, gradient: FloatArray
    ) -> None:
        """Follow `compute_outputs`: write the weights' `gradient`, and add the embeddings'."""
        architecture, row_count = self.architecture, len(output_gradient)
        *sources, features = (each[:row_count] for each in self.activations)
        *layer_gradients, head_gradient = architecture.split_weights(gradient)
        delta = (output_gradient * architecture.head_scale).astype(np.float32)
        np.matmul(features.T, delta, out=head_gradient)
        delta = np.dot(delta, self.head.T, out=features)
        delta *= self.derivatives[:row_count]
        embedded_count = sources[0].shape[1] - inputs.values.shape[1] - 1
        for index in reversed(range(len(self.layers))):
            np.matmul(sources[index].T, delta, out=layer_gradients[index])
            layer = self.layers[index][: None if index else embedded_count]
            out = self.scratch[: row_count * len(layer)].reshape(row_count, len(layer))
            delta = np.matmul(delta, layer.T, out=out)
            if index:
                cpu.backpropagate_relu(delta, sources[index])
                delta = sources[index]
        embedding_gradient = architecture.get_embeddings(gradient)
        columns = architecture.embedding_columns
        cpu.scatter_embeddings(delta, inputs.indices, columns, embedding_gradient)
