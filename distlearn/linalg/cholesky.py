"""Cholesky factors of matrices that are positive definite up to rounding."""

import numpy as np
from scipy import linalg

from distlearn.utils.buffers import allocate_scratch_array
from distlearn.utils.types import FloatArray

# Each diagonal entry is raised by this fraction, or by more until the factorization succeeds.
JITTER = 1e-11
# Just above the rounding of float64 sums. It would amplify the rounding of a float32 gradient.
MIN_JITTER = 1e-14
JITTERS = (MIN_JITTER, JITTER, 1e-8, 1e-5, 1e-2)


def factor_cholesky(matrix: FloatArray, ridge: FloatArray | float = 0.0) -> FloatArray:
    """Return the lower factor of a symmetric `matrix` with `ridge` added to its diagonal."""
    return factor_with_jitter(matrix, ridge, JITTER)[0]


def factor_with_jitter(
    matrix: FloatArray, ridge: FloatArray | float, min_jitter: float
) -> tuple[FloatArray, float]:
    """Return that factor and the jitter that it required."""
    potrf = linalg.get_lapack_funcs("potrf", [matrix])
    regularized = allocate_scratch_array(matrix.shape, matrix.dtype)
    for jitter in JITTERS[JITTERS.index(min_jitter) :]:
        regularized[:] = matrix
        np.fill_diagonal(regularized, (matrix.diagonal() + ridge) * (1 + jitter))
        # OpenBLAS computes an upper factor up to twice as fast.
        upper, status = potrf(regularized.T, lower=False, overwrite_a=True)
        if not status:
            return upper.T, jitter
    raise FloatingPointError("The features' covariance is not finite. Are X's values too large?")


def solve_triangular(factor: FloatArray, rows: FloatArray, transpose: bool) -> FloatArray:
    """Apply the inverse of `factor`, or of its transpose, to each row, in `factor`'s precision."""
    trsv, trsm = linalg.get_blas_funcs(["trsv", "trsm"], [factor])
    if len(rows) == 1:
        return trsv(factor.T, rows[0], lower=False, trans=not transpose)[None]
    return trsm(1.0, factor.T, rows.T, lower=False, trans_a=not transpose).T


def solve_cholesky(factor: FloatArray, rows: FloatArray) -> FloatArray:
    """Apply the inverse of the factored matrix to a vector, or to each row of a matrix."""
    whitened = solve_triangular(factor, np.atleast_2d(rows), transpose=False)
    return solve_triangular(factor, whitened, transpose=True).reshape(rows.shape)
