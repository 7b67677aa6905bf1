"""Weighted and robust statistics of arrays in memory."""

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from distlearn.utils.types import FloatArray, IntArray, Matrix

# In interdecile ranges beyond the first and the last decile.
WINSORIZING_MARGIN = 3.0
# In ranges of the central 96% of a column, beyond that range.
FILL_VALUE_MARGIN = 100.0


def normalize_to_unit_sum(values: FloatArray) -> FloatArray:
    """Scale `values` to sum to one along the first axis; all zeros become equal fractions."""
    values = values + ~values.any(axis=0)
    return values / values.sum(axis=0)


def resample_systematically(weights: FloatArray, size: int) -> IntArray:
    """Return `size` indices, each repeated in proportion to its weight."""
    cumulative = weights.cumsum()
    return cumulative.searchsorted((np.arange(size) + 0.5) * (cumulative[-1] / size))


def compute_column_moments(X: Matrix, weight: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each column's weighted mean and standard deviation, which is 1 if it is constant."""
    if sparse.issparse(X):
        mean, variance = mean_variance_axis(X.astype(float), 0, weight)
    else:
        fractions = weight / weight.sum()
        centered = X - X[0].astype(float)  # exactly zero in a constant column
        offset = fractions @ centered
        centered -= offset
        mean, variance = X[0] + offset, fractions @ np.square(centered, out=centered)
    deviation = np.sqrt(variance)
    return mean, np.where(deviation > 1e-13 * np.abs(mean), deviation, 1.0)


def compute_robust_range(X: FloatArray) -> FloatArray:
    """Return each column's lowest and highest value, apart from NaN and from fill values."""
    X = np.where(np.isnan(X).all(axis=0), 0, X)
    low, high = np.nanquantile(X, [0.02, 0.98], axis=0, method="nearest").reshape(2, -1)
    distance = np.where(high > low, FILL_VALUE_MARGIN * (high - low), np.inf)
    is_plausible = (low - distance <= X) & (high + distance >= X)
    bounds = (
        X.min(0, initial=np.inf, where=is_plausible),
        X.max(0, initial=-np.inf, where=is_plausible),
    )
    return np.array(bounds)


def winsorize_targets(y: FloatArray, margin: float = WINSORIZING_MARGIN) -> FloatArray:
    """Clip gross outliers, so that a few rows cannot dominate a squared error."""
    low, high = np.quantile(y, [0.1, 0.9], axis=0)
    distance = np.where(high > low, margin * (high - low), np.inf)
    return y.clip(low - distance, high + distance)


def clip_outliers(
    y: FloatArray, center: FloatArray, max_ratio: float, scale: FloatArray | None = None
) -> FloatArray:
    """Clip `y` to within `max_ratio` times `scale` of `center`; a `scale` of 0 clips nothing.

    The default `scale` is each column's median absolute difference from `center`.
    """
    scale = np.median(np.abs(y - center), axis=0) if scale is None else scale
    distance = np.where(scale > 0, max_ratio * scale, np.inf)
    return y.clip(center - distance, center + distance)
