"""The Hessian of a linear model's loss in one output, as weighted moments of the features."""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse

from distlearn.linalg.gram import PackedSymmetricMatrix, multiply_matrices
from distlearn.linalg.intercept import append_intercept, split_intercept
from distlearn.utils.types import FloatArray, Matrix

# float32 suffices for a Gram matrix if the ridge is at least this fraction of its diagonal.
MIN_FLOAT32_RIDGE = 1e-4


class HessianMoments(NamedTuple):
    """With row weights h: Σh, the mean Σhz/Σh, and the scatter Σh(z − mean)(z − mean)ᵀ.

    Centering preserves precision for features with a large mean. A 1-D `scatter` is a diagonal.
    """

    weight_sum: float
    mean: FloatArray
    scatter: FloatArray

    @property
    def diagonal(self) -> FloatArray:
        return (self.scatter.diagonal() if self.scatter.ndim == 2 else self.scatter).astype(float)

    @property
    def is_varying(self) -> Any:
        """For each feature, whether its variance exceeds the rounding of a constant."""
        return self.diagonal > 1e-24 * self.weight_sum * self.mean**2

    def multiply_vector(self, step: FloatArray) -> FloatArray:
        """Return the Hessian times a `step` in one output's parameters."""
        coef, intercept = split_intercept(step)
        mean_term = self.weight_sum * (self.mean @ coef + intercept)
        # Unlike @, einsum makes no float64 copy of a float32 matrix.
        product = np.einsum("ij,j->i" if self.scatter.ndim == 2 else "i,i->i", self.scatter, coef)
        return append_intercept(product + mean_term * self.mean, mean_term)

    def interpolate_moments(self, other: HessianMoments, fraction: float) -> HessianMoments:
        """Return (1 − fraction) times this Hessian plus `fraction` times `other`."""
        own_weight, other_weight = (1 - fraction) * self.weight_sum, fraction * other.weight_sum
        difference, weight_sum = other.mean - self.mean, own_weight + other_weight
        scatter: FloatArray = np.float64(1 - fraction) * self.scatter
        scatter += np.float64(fraction) * other.scatter
        scatter = add_outer_product(scatter, own_weight * other_weight / weight_sum, difference)
        mean = self.mean + other_weight / weight_sum * difference
        return HessianMoments(weight_sum, mean, scatter)


def add_outer_product(scatter: FloatArray, factor: float, vector: FloatArray) -> FloatArray:
    """Return scatter + factor·vector·vectorᵀ, or its diagonal. A 2-D `scatter` is overwritten."""
    if scatter.ndim == 1:
        return scatter + factor * vector**2
    ger = linalg.get_blas_funcs("ger", [scatter])
    return ger(factor, vector, vector, a=scatter.T, overwrite_a=True).T


class MomentPlan(NamedTuple):
    """How moments are summed: around which `center`, in which `dtype`, and whether in full.

    If the problem `is_well_conditioned`, the ridge dominates rounding, and one Newton step from a
    constant model reaches the minimum.
    """

    center: FloatArray
    dtype: Any
    is_diagonal: bool = False
    is_well_conditioned: bool = False

    def finalize_sums(
        self, weight_sum: float, first: FloatArray, second: FloatArray, divisor: float = 1.0
    ) -> HessianMoments:
        """Return the moments of `MomentSums`, with weights over `divisor`. Overwrites `second`."""
        second /= divisor
        if not self.is_diagonal:
            second = PackedSymmetricMatrix(len(first), second).to_dense(self.dtype)
        weight_sum /= divisor
        offset = first / divisor / weight_sum
        scatter = add_outer_product(second, -weight_sum, offset)
        return HessianMoments(weight_sum, self.center + offset, scatter)


class MomentSums:
    """Accumulates Σh, Σhu and Σhuuᵀ for u = z − center, where h is a row's `weight`."""

    def __init__(self, weight: FloatArray, plan: MomentPlan) -> None:
        self.weight_sum = float(weight.sum())
        self.weight_unit = float(weight.max(initial=0)) or 1.0  # any weights must fit float32
        self.first = np.zeros(len(plan.center))
        self.packed = None if plan.is_diagonal else PackedSymmetricMatrix(len(plan.center))
        self.second = self.packed.values if self.packed else np.zeros(len(plan.center))

    def add_rows(self, root_weights: FloatArray, scaled: Matrix) -> None:
        """Add the rows of `scaled` = u·`root_weights`, where those are √(h / weight_unit)."""
        self.first += root_weights @ scaled
        if not self.packed:
            self.second += (scaled * scaled).sum(axis=0)
        elif sparse.issparse(scaled):
            gram = (scaled.T @ scaled).toarray()
            self.packed.add_tiles(lambda a, b: gram[a, b])
        else:
            self.packed.add_tiles(lambda a, b: multiply_matrices(scaled[:, a].T, scaled[:, b]))

    def finish_sums(self) -> tuple[float, FloatArray, FloatArray]:
        self.second *= self.weight_unit
        return self.weight_sum, self.weight_unit * self.first, self.second
