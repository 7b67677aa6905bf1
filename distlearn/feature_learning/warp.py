"""Input warping: the transformations of X's columns that precede the Fourier features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from distlearn.backends import cpu
from distlearn.data.block import to_dense
from distlearn.utils.types import FloatArray, IntArray, Matrix


class Columns(NamedTuple):
    """Computes the standardized inputs, in this order:

    - the `kept` columns of X and X @ `directions`, standardized and clipped to `bounds`;
    - their Euclidean norm, if `radius` holds its mean and scale;
    - the cosine and sine of the `cyclic` ones, at `frequencies`.
    """

    kept: IntArray
    directions: FloatArray
    mean: FloatArray
    scale: FloatArray
    bounds: FloatArray
    radius: tuple[float, float] | None = None
    cyclic: IntArray = np.empty(0, int)
    frequencies: FloatArray = np.empty(0)

    def __call__(self, X: Matrix) -> FloatArray:
        kept = self.kept
        if self.directions.size or sparse.issparse(X):
            X = np.column_stack([to_dense(X[:, kept]), X @ self.directions])
            kept = np.arange(X.shape[1])
        inputs = cpu.standardize_columns(X, kept, self.mean, self.scale, self.bounds)
        if self.radius:
            norms = np.sqrt(np.einsum("ij,ij->i", inputs, inputs))
            inputs = np.column_stack([inputs, (norms - self.radius[0]) / self.radius[1]])
        if not self.cyclic.size:
            return inputs
        unclipped = inputs.copy()  # periodic components extend beyond the bounds
        unclipped[:, : len(kept)] = cpu.standardize_columns(
            X, kept, self.mean, self.scale, make_infinite_bounds(len(kept))
        )
        angles = unclipped[:, self.cyclic] * self.frequencies
        return np.column_stack([inputs, np.cos(angles), np.sin(angles)])


def make_infinite_bounds(column_count: int) -> FloatArray:
    return np.full((2, column_count), [[-np.inf], [np.inf]])


class Tables(NamedTuple):
    """Piecewise-linear functions, each of its source column."""

    sources: IntArray
    knots: FloatArray
    values: FloatArray

    @classmethod
    def from_ragged(
        cls,
        sources: Sequence[int] | IntArray,
        knots: Sequence[FloatArray],
        values: Sequence[FloatArray],
        length: int,
    ) -> Tables:
        """Pad tables to `length` knots. The unused knots are infinite."""
        shape = len(sources), length
        tables = cls(np.array(sources, int), np.full(shape, np.inf), np.zeros(shape))
        for index, (x, y) in enumerate(zip(knots, values, strict=True)):
            tables.knots[index, : len(x)], tables.values[index, : len(x)] = x, y
        return tables

    def __call__(self, inputs: FloatArray) -> FloatArray:
        return cpu.evaluate_piecewise_functions([self], inputs)

    def compute_positions(self, inputs: FloatArray) -> FloatArray:
        """Return each value's fractional knot index, for each row and table."""
        return self._replace(values=np.indices(self.knots.shape)[1])(inputs)

    def prepend_values(self, inputs: FloatArray) -> FloatArray:
        """Return the tables' values, followed by `inputs`."""
        return np.concatenate([self(inputs), inputs], axis=1)


class Warp(NamedTuple):
    """The inputs of the Fourier features: all tables' values, then the standardized inputs."""

    columns: Columns
    tables: list[Tables]
