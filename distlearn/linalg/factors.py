"""Inverse square roots of a positive definite matrix S: linear maps F with F·Fᵀ ≈ S⁻¹.

Each method acts on the rows of a matrix: `unwhiten_steps` applies F, `whiten_gradients` applies
Fᵀ, and `whiten_steps` and `unwhiten_gradients` are their inverses. A factor `is_truncated` if the
regularization against rounding may exceed S in some direction.
"""

from functools import cached_property

import numpy as np
from scipy import linalg

from distlearn.linalg.cholesky import JITTER, factor_cholesky, factor_with_jitter, solve_triangular
from distlearn.linalg.gram import compute_gram_matrix
from distlearn.utils.types import FloatArray

# The fraction of a new row's residual variance that is added to the ridge. Values from 0.3 to 1
# took the fewest passes.
RESIDUAL_VARIANCE_FRACTION = 0.6
# As a fraction of the trace. Less would amplify the rounding of a float32 gradient.
MIN_RIDGE = 1e-10
MAX_COLUMN_NORM_RATIO = 100
# A squared pivot within this factor of the jitter may consist mostly of it.
MAX_JITTER_PIVOT_RATIO = 1000
# As a fraction of the largest. A gradient's rounding would dominate a step along a smaller one.
MIN_SINGULAR_VALUE = 1e-13


class DenseFactor:
    """For S = scatter + diag(ridge), in the precision of `scatter`."""

    def __init__(self, scatter: FloatArray, ridge: FloatArray, jitter: float = JITTER) -> None:
        self.scatter, self.diagonal = scatter, scatter.diagonal() + ridge
        self.lower, self.jitter = factor_with_jitter(scatter, ridge, jitter)
        min_pivots = MAX_JITTER_PIVOT_RATIO * self.jitter * self.diagonal
        self.is_truncated = bool((self.lower.diagonal() ** 2 < min_pivots).any())

    @cached_property
    def matrix(self) -> FloatArray:
        matrix = self.scatter.copy()
        np.fill_diagonal(matrix, self.diagonal)
        return matrix

    def unwhiten_steps(self, steps: FloatArray) -> FloatArray:
        return solve_triangular(self.lower, steps, transpose=True)

    def whiten_gradients(self, gradients: FloatArray) -> FloatArray:
        return solve_triangular(self.lower, gradients, transpose=False)

    def whiten_steps(self, steps: FloatArray) -> FloatArray:
        return steps @ self.lower

    def unwhiten_gradients(self, gradients: FloatArray) -> FloatArray:
        return gradients @ self.lower.T


class DiagonalFactor:
    """For S = diag(diagonal)."""

    is_truncated = False

    def __init__(self, diagonal: FloatArray) -> None:
        self.diagonal, self.root = diagonal, np.sqrt(diagonal)

    def unwhiten_steps(self, steps: FloatArray) -> FloatArray:
        return steps / self.root

    def whiten_steps(self, steps: FloatArray) -> FloatArray:
        return steps * self.root

    whiten_gradients, unwhiten_gradients = unwhiten_steps, whiten_steps


class LowRankFactor:
    """For S = ridge·I + ZᵀZ, where Z is `rows` and has fewer rows than columns.

    With C·Cᵀ = ridge·I + Z·Zᵀ, F = (I − Zᵀ·C⁻ᵀ·(C + √ridge·I)⁻¹·Z) / √ridge. If Z `is_sample`,
    the ridge is raised to account for the variance of other rows outside its span.
    """

    def __init__(self, rows: FloatArray, ridge: float, is_sample: bool) -> None:
        # A much larger column, such as a timestamp, would lose the others to rounding.
        norms = np.sqrt(np.einsum("ij,ij->j", rows, rows))
        max_norm = MAX_COLUMN_NORM_RATIO * np.median(norms[norms > 0]) if norms.any() else 1.0
        self.column_scales = max_norm / np.maximum(norms, max_norm)
        if self.column_scales.min() < 1:
            rows *= self.column_scales
        gram = compute_gram_matrix(rows)
        rounding = max(10 * np.finfo(rows.dtype).eps / len(gram) ** 0.5, MIN_RIDGE) * gram.trace()
        self.is_truncated = bool(rounding > ridge and not is_sample)
        ridge = float(max(ridge, rounding)) or 1.0
        if is_sample:
            ridge += RESIDUAL_VARIANCE_FRACTION * _estimate_residual_variance(gram, ridge)
        self.rows, self.root_ridge = rows, ridge**0.5
        self.lower, self.shifted = factor_cholesky(gram, ridge), gram
        self.shifted[:] = self.lower
        np.fill_diagonal(self.shifted, self.lower.diagonal() + self.root_ridge)

    def _apply_factor(self, vectors: FloatArray, first: FloatArray, last: FloatArray) -> FloatArray:
        products = vectors.astype(self.rows.dtype) @ self.rows.T
        dual = solve_triangular(last, solve_triangular(first, products, False), True)
        return (vectors - dual @ self.rows) / self.root_ridge

    def unwhiten_steps(self, steps: FloatArray) -> FloatArray:
        return self.column_scales * self._apply_factor(steps, self.shifted, self.lower)

    def whiten_gradients(self, gradients: FloatArray) -> FloatArray:
        return self._apply_factor(self.column_scales * gradients, self.lower, self.shifted)

    def whiten_steps(self, steps: FloatArray) -> FloatArray:
        steps = steps / self.column_scales  # F⁻¹ = Fᵀ·S
        low_rank_part = steps.astype(self.rows.dtype) @ self.rows.T @ self.rows
        product = self.root_ridge**2 * steps + low_rank_part
        return self._apply_factor(product, self.lower, self.shifted)


class SpectralFactor:
    """For S = ridge·I + ZᵀZ, from the singular values of Z, which is `rows`.

    It is slow, but resolves twice as many digits as a factor of the product ZᵀZ.
    """

    is_truncated = False

    def __init__(self, rows: FloatArray, ridge: float) -> None:
        self.column_scales = np.ones(rows.shape[1])
        if len(rows) >= rows.shape[1]:  # the ridge becomes rows, so the columns can be equilibrated
            rows, ridge = np.vstack([rows, np.diag(ridge**0.5 * self.column_scales)]), 0.0
            norms = np.linalg.norm(rows, axis=0)
            self.column_scales /= np.where(norms > 0, norms, 1)
            rows = np.linalg.qr(rows * self.column_scales, mode="r")
        _, values, self.vectors = linalg.svd(rows, full_matrices=False)
        self.root_ridge = max(ridge**0.5, MIN_SINGULAR_VALUE * values[0]) or 1.0
        self.roots = np.hypot(values, self.root_ridge)

    def _apply_power(self, matrix: FloatArray, power: int) -> FloatArray:
        coordinates = matrix @ self.vectors.T
        result = coordinates * self.roots**power @ self.vectors
        if len(self.vectors) < matrix.shape[1]:
            result += (matrix - coordinates @ self.vectors) * self.root_ridge**power
        return result

    def unwhiten_steps(self, steps: FloatArray) -> FloatArray:
        return self.column_scales * self._apply_power(steps, -1)

    def whiten_gradients(self, gradients: FloatArray) -> FloatArray:
        return self._apply_power(self.column_scales * gradients, -1)

    def whiten_steps(self, steps: FloatArray) -> FloatArray:
        return self._apply_power(steps / self.column_scales, 1)


class RankOneUpdateFactor:
    """For S = the `inner` factor's matrix + update·updateᵀ, where the sum would lose the former.

    With u = Fᵀ·update for the inner F, the factor is F·(I + u·uᵀ)^−½.
    """

    def __init__(self, inner: DenseFactor | LowRankFactor, update: FloatArray) -> None:
        self.inner, (self.u,) = inner, inner.whiten_gradients(update[None])
        self.is_truncated = inner.is_truncated
        root = (1 + self.u @ self.u) ** 0.5
        self.expansion = self.u / (1 + root)
        self.contraction = self.expansion / root

    def unwhiten_steps(self, steps: FloatArray) -> FloatArray:
        return self.inner.unwhiten_steps(steps - (steps @ self.u)[:, None] * self.contraction)

    def whiten_gradients(self, gradients: FloatArray) -> FloatArray:
        whitened = self.inner.whiten_gradients(gradients)
        return whitened - (whitened @ self.u)[:, None] * self.contraction

    def whiten_steps(self, steps: FloatArray) -> FloatArray:
        whitened = self.inner.whiten_steps(steps)
        return whitened + (whitened @ self.u)[:, None] * self.expansion


def _estimate_residual_variance(gram: FloatArray, ridge: float) -> float:
    """Return a row's squared distance from the span of half the others: a Cholesky pivot."""
    pivots = factor_cholesky(gram[::2, ::2], ridge).diagonal()
    last_pivots = pivots[-(len(pivots) // 8 + 1) :]
    return max(float(np.mean(last_pivots**2)) - ridge, 0.0)
