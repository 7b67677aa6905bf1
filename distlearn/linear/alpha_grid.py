"""What the two methods of selecting alpha share: the scales of features, and the final choice."""

import numpy as np

from distlearn.utils.types import FloatArray

# Losses within this fraction of each other count as equal.
LOSS_TOLERANCE = 1e-3
# Features whose variances differ by this ratio, with none between, are on different scales, like
# a timestamp beside other columns. Lowering alpha activates one scale after the other.
SCALE_GAP = 1e5


def sort_variances(variances: FloatArray) -> FloatArray:
    """Return the variances in ascending order, without the lowest tenth, which may be rounding."""
    positive = np.sort(variances[variances > 0])
    return positive[len(positive) // 10 :]


def pool_losses(losses: FloatArray, y: FloatArray) -> FloatArray:
    """Return one loss per alpha from `losses` of (alpha, term), whatever the units of each target.

    That is the geometric mean over the targets that vary in `y`.
    """
    if losses.shape[1] == 1 or not (is_varying := (np.ptp(y, axis=0) > 0) & (losses[0] > 0)).any():
        return losses.sum(axis=1)
    return np.exp(np.log((losses + 1e-12 * losses[0])[:, is_varying]).mean(axis=1))


def select_grid_alpha(alphas: FloatArray, losses: FloatArray) -> float:
    """Return the largest alpha with a minimal loss, since small alphas slow the solvers.

    `alphas` decrease geometrically. An isolated minimum is refined by parabolic interpolation.
    """
    logarithms = np.log(losses + 1e-12 * losses.max() + 1e-300)
    is_minimal = logarithms <= logarithms.min() + LOSS_TOLERANCE
    position = index = int(is_minimal.argmax())
    if 0 < index < len(alphas) - 1 and not is_minimal[index + 1]:
        before, current, after = logarithms[index - 1 : index + 2]
        position = index + (before - after) / (before - 2 * current + after) / 2
    return float(alphas[0] * (alphas[1] / alphas[0]) ** position)
