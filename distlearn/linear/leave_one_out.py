"""A ridge for any loss, from the leave-one-out errors of least squares on a few rows.

The rows of a group, or with equal inputs, are left out together.
"""

import numpy as np
from scipy import linalg, sparse
lazy from scipy import optimize

from distlearn.backends import cpu
from distlearn.data.block import Block, to_dense
from distlearn.data.sampling import compute_split_keys
from distlearn.linalg.statistics import clip_outliers, winsorize_targets
from distlearn.linear.alpha_grid import SCALE_GAP, pool_losses, select_grid_alpha, sort_variances
from distlearn.linear.hessian import estimate_second_derivatives
from distlearn.linear.problem import LinearProblem
from distlearn.utils.types import FloatArray, IntArray, Matrix

# For a robust loss, in median absolute residuals.
MAX_RESIDUAL = 4.0
CLIPPING_ROUNDS = 3


def select_leave_one_out_ridge(problem: LinearProblem, rows: Block, max_ratio: float) -> float:
    """Return the best least-squares ridge, converted by the curvature of the problem's loss.

    It is at most `max_ratio` times a ridge that shrinks the model almost to a constant.
    """
    loss, fractions = problem.loss, rows.sample_weight / rows.sample_weight.sum()
    targets = loss.encode_targets(rows.y, problem.output_count)
    centering = fractions * problem.penalty.has_intercept
    features = _center_features(problem.operator.compute_features(rows.X), centering)
    variances = fractions @ (features.power(2) if sparse.issparse(features) else features**2)
    variances -= (centering @ features) ** 2
    factors = _compute_gap_factors(variances)
    features = features @ sparse.diags_array(factors**0.5)
    path = _RidgePath(features, fractions, centering, max_ratio, _list_groups(rows))
    clipped = winsorize_targets(targets) if loss.is_robust else targets
    term_count = loss.count_terms(problem.output_count)
    ridge, predictions = path.select_ridge(clipped, term_count)
    for _ in range(CLIPPING_ROUNDS if loss.is_robust else 0):
        clipped = clip_outliers(targets, predictions, MAX_RESIDUAL)
        ridge, predictions = path.select_ridge(clipped, term_count)
    # The ridge is on the scale of the features whose variance is nearest to it.
    ridge /= factors[np.abs(np.log(factors * variances + 1e-300) - np.log(ridge)).argmin()]
    return ridge if loss.is_quadratic else ridge * _estimate_curvature(problem, rows, predictions)


def _list_groups(rows: Block) -> list[IntArray]:
    """Return for each group size above 1 the rows of those groups, as (group, member)."""
    keys = compute_split_keys(rows)
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    order = keys.argsort(kind="stable")
    sizes = counts[inverse][order]
    return [order[sizes == size].reshape(-1, size) for size in set(counts) - {1, len(keys)}]


def _center_features(features: Matrix, centering: FloatArray) -> Matrix:
    """Of wide sparse features, center the mostly nonzero ones: other means cost no precision."""
    if sparse.issparse(features) and features.shape[1] >= features.shape[0]:
        features = features.astype(float)
        if not (is_dense := centering @ features.astype(bool) > 0.5).any():
            return features
        centered = sparse.csr_array(_center_features(to_dense(features[:, is_dense]), centering))
        return sparse.hstack([features[:, ~is_dense], centered], format="csr")
    features = to_dense(features).astype(float)
    features -= features[0] * centering.any()  # exactly zero in a constant column
    features -= centering @ features
    return features


def _compute_gap_factors(variances: FloatArray) -> FloatArray:
    """Return factors on the variances that leave no gap over `SCALE_GAP`, which rounding hides."""
    scales = sort_variances(variances)
    ratios = np.minimum(SCALE_GAP * scales[:-1] / scales[1:], 1)
    return np.r_[1, ratios].cumprod()[scales.searchsorted(variances)]


class _RidgePath:
    """Weighted ridge fits of every strength, from one decomposition."""

    def __init__(
        self,
        features: Matrix,
        fractions: FloatArray,
        centering: FloatArray,
        max_ratio: float,
        groups: list[IntArray],
    ) -> None:
        self.fractions, self.centering, self.groups = fractions, centering, groups
        self.roots = np.sqrt(fractions)[:, None]
        if features.shape[1] < len(fractions):
            # Unlike a Gram matrix, this resolves columns of very different scales.
            self.vectors, singular_values, _ = linalg.svd(features * self.roots)
            self.values = np.pad(singular_values**2, (0, len(fractions) - len(singular_values)))
            median_variance = np.quantile(fractions @ features**2, 0.5, method="lower")
            min_ridge = max(1e-9 * median_variance, 1e-26 * self.values.sum())
        else:
            gram = to_dense(features @ features.T)
            for _ in range(2):  # centers sparse features, from each side in turn
                gram = (gram - centering @ gram).T
            values, self.vectors = linalg.eigh(gram * (self.roots * self.roots.T), driver="evd")
            self.values = values.clip(0)
            min_ridge = 1e-11 * self.values.sum()
        bounds = [10 * max_ratio * self.values.sum(), min_ridge] if min_ridge > 0 else [1, 0.1]
        first, last = np.log10(bounds)
        self.ridges = 10 ** np.arange(first, last, -0.5)
        self.squared_vectors = self.vectors**2

    def select_ridge(self, targets: FloatArray, term_count: int) -> tuple[float, FloatArray]:
        """Return the best ridge, and with it each row's prediction from the other rows."""
        projected = self.vectors.T @ ((targets - self.centering @ targets) * self.roots)

        def compute_residuals(ridge: float) -> FloatArray:
            shrinkage = ridge / (self.values + ridge)
            one_minus_leverage = (self.squared_vectors @ shrinkage - self.centering).clip(1e-15)
            training_residuals = self.vectors @ (shrinkage[:, None] * projected)
            residuals = training_residuals / one_minus_leverage[:, None]
            for rows in self.groups:  # a group's block of I - H replaces the diagonal entry
                vectors, roots = self.vectors[rows], np.sqrt(self.centering[rows, None])
                blocks = (vectors * shrinkage) @ vectors.mT - roots * roots.mT
                blocks += 1e-15 * np.eye(rows.shape[1])
                residuals[rows] = np.linalg.solve(blocks, training_residuals[rows])
            return residuals / self.roots

        errors = np.array([self.fractions @ compute_residuals(ridge) ** 2 for ridge in self.ridges])
        errors = errors.reshape(len(errors), term_count, -1).sum(axis=2)
        ridge = select_grid_alpha(self.ridges, pool_losses(errors, targets))
        return ridge, targets - compute_residuals(ridge)


def _estimate_curvature(problem: LinearProblem, rows: Block, means: FloatArray) -> float:
    """Return the loss's typical second derivative at the raw predictions that `means` imply."""
    loss, weight, output_count = problem.loss, rows.sample_weight, problem.output_count
    fractions = weight / weight.sum()
    raw = np.zeros_like(means) + loss.fit_constant(rows.y, weight, output_count)
    if loss.has_labels:
        centered = means - fractions @ means

        def compute_loss(scale: float) -> float:
            scaled = raw + scale * centered
            return cpu.compute_loss_derivatives(loss, scaled, rows.y, fractions)[0].item()

        best = optimize.minimize_scalar(compute_loss, bounds=(1, 10), options={"xatol": 0.1})
        raw += best.x * centered
    elif not loss.has_log_link:
        raw = means + loss.fit_constant(rows.y - means, weight, output_count)
    unweighted = rows._replace(sample_weight=np.ones(len(raw)))
    hessians = estimate_second_derivatives(loss, raw, unweighted, len(raw) // 4 + 1)
    # A classifier is determined by its uncertain rows, whose curvature is far above the mean.
    power = 2 if loss.has_labels else 1
    return float(np.mean(fractions @ hessians**power) ** (1 / power)) or 1.0
