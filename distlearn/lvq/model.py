"""The structure of an LVQ model, and its distances.

Its variables are the prototypes followed by the matrices Ω, each flattened in row order.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from distlearn.backends import cpu
from distlearn.backends.specs import LVQSpec, MarginSpec
from distlearn.data.block import Block
from distlearn.solvers.objective import normalize_vectors
from distlearn.utils.types import FloatArray, IntArray, Matrix

# A column whose deviation is below this fraction of its mean varies only by rounding.
CONSTANT_THRESHOLD = 1e-14


class ColumnStatistics(NamedTuple):
    center: FloatArray
    deviations: FloatArray  # a constant column has a typical one
    is_varying: NDArray[np.bool_]
    radius: float  # the root mean square distance of a row from the center

    @classmethod
    def from_rows(cls, rows: Block) -> ColumnStatistics:
        X, fractions = rows.X.astype(float), rows.sample_weight / rows.sample_weight.sum()
        center = X[0] + fractions @ (X - X[0])
        deviations = np.sqrt(fractions @ (X - center) ** 2)
        is_varying = deviations > CONSTANT_THRESHOLD * np.abs(center)
        if not is_varying.any():
            return cls(center, np.ones_like(center), ~is_varying, 1.0)
        radius = float(np.linalg.norm(deviations[is_varying]))
        deviations = np.where(is_varying, deviations, radius / np.sqrt(is_varying.sum()))
        return cls(center, deviations, is_varying, radius)


@dataclass(frozen=True, eq=False)
class LVQStructure:
    """All of a model but its variables."""

    labels: IntArray  # each prototype's class, in ascending order
    matrix_indices: IntArray  # each prototype's matrix, in ascending order
    omega_shape: tuple[int, int, int]  # (matrix, component, column); GLVQ has no matrices
    is_normalized: bool
    margin: MarginSpec
    columns: ColumnStatistics
    dtype: str

    @property
    def group_sizes(self) -> list[int]:
        sizes = len(self.labels) * self.omega_shape[-1], math.prod(self.omega_shape)
        return [size for size in sizes if size]

    def split_variables(self, variables: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the prototypes and the matrices of one point, or of a stack of points."""
        stack_shape, size = variables.shape[:-1], self.group_sizes[0]
        return (
            variables[..., :size].reshape(*stack_shape, len(self.labels), -1),
            variables[..., size:].reshape(*stack_shape, *self.omega_shape),
        )

    def constrain_matrices(self, omegas: FloatArray) -> FloatArray:
        return normalize_matrices(omegas) if self.is_normalized else omegas

    def to_spec(self, prototypes: FloatArray, omegas: FloatArray) -> LVQSpec:
        """Return a stack of models as plain arrays, which each worker packs for its own CPU."""
        offsets = self.matrix_indices.searchsorted(np.arange(self.matrix_indices[-1] + 2))
        center, scale = self.columns.center, 1 / self.columns.radius
        return LVQSpec(center, scale, self.labels, offsets, prototypes, omegas, self.dtype)

    def compute_class_distances(self, spec: LVQSpec, X: FloatArray) -> FloatArray:
        """Return the distance to each class's nearest prototype, as (row, class)."""
        squares = cpu.compute_class_distances(spec, X).T
        if not np.isfinite(squares).all():
            raise ValueError(f"X has rows so far from the prototypes that {self.dtype} overflows.")
        radius = self.columns.radius
        return squares * radius**2 if self.margin.squared else np.sqrt(squares) * radius


def join_variables(prototypes: FloatArray, omegas: FloatArray) -> FloatArray:
    """The inverse of `LVQStructure.split_variables`."""
    shape = *prototypes.shape[:-2], -1
    return np.concatenate([prototypes.reshape(shape), omegas.reshape(shape)], axis=-1)


def normalize_matrices(matrices: FloatArray) -> FloatArray:
    """Scale each matrix to Frobenius norm one."""
    *stack_shape, row_count, column_count = matrices.shape
    vectors = matrices.reshape(*stack_shape, row_count * column_count)
    return normalize_vectors(vectors).reshape(matrices.shape)


def check_dense(X: Matrix) -> None:
    if sparse.issparse(X):
        raise TypeError("LVQ needs dense data, but X is sparse. Convert it with X.toarray().")
