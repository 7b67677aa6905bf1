"""A Gaussian process fitted by marginal likelihood, and random Fourier features of its kernel.

The kernel sums a linear term per input, a cosine series per table, and Gaussian kernels of several
bandwidths with automatic relevance determination.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from distlearn.feature_learning.warp import Tables
from distlearn.feature_learning.waves import LINEAR_FREQUENCY, Waves, concatenate_waves
from distlearn.linalg.cholesky import factor_cholesky
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import BoolArray, FloatArray, IntArray

BLOCK_ROWS = 384
LEAF_ROWS = 96
GAMMAS = np.array([1.0, 6.0, 36.0])  # the Gaussian kernels' inverse squared bandwidths
MAX_HARMONICS = 12
MAX_HARMONIC_FEATURES = 384
MIN_NOISE = 1e-4
# Hyperprior standard deviations of the log-variances: shared by a column's terms, and of each term.
COLUMN_DEVIATION, TERM_DEVIATION = 0.7, 0.6


class Prior(NamedTuple):
    tables: Tables
    univariate: Waves  # the linear terms and the cosine series
    relevance: FloatArray  # each input's frequency in the widest Gaussian kernel
    variances: FloatArray  # the Gaussian kernels' variances
    noise: float

    def sample_features(self, count: int, inputs: FloatArray, rng: np.random.RandomState) -> Waves:
        """Return `count` features whose inner products approximate the kernel on `inputs`."""
        operator = self.univariate.build_operator([self.tables])
        power = operator.compute_features(inputs[:: math.ceil(len(inputs) / 256)]).var(axis=0)
        order = np.argsort(-power, kind="stable")[: 3 * count // 4]
        order = order[power[order] > 0.02 * self.noise / len(inputs)]
        count -= len(order)
        # Pairs of a cosine and a sine halve the approximation error.
        pair = np.arange(count) // 2
        weights = self.variances**0.5 / GAMMAS**0.25
        kernel = (weights.cumsum() / weights.sum()).searchsorted((pair + 0.5) / (pair[-1] + 1))
        directions = rng.standard_normal((len(self.relevance), pair[-1] + 1))[:, pair]
        frequencies = directions * np.outer(self.relevance, GAMMAS[kernel] ** 0.5)
        phases = rng.uniform(0, math.tau, count)[pair] + np.arange(count) % 2 * math.pi / 2
        amplitudes = np.sqrt(2 * self.variances[kernel] / np.bincount(kernel)[kernel])
        univariate = self.univariate.take_features(order)
        return concatenate_waves(univariate, Waves(frequencies, phases, amplitudes))


def fit_prior(
    inputs: FloatArray,
    tables: Tables,
    targets: FloatArray,
    weight: FloatArray,
    groups: IntArray,
    rng: np.random.RandomState,
) -> Prior:
    """Run Adam on blocks of rows. `targets` have variance 1, and `weight` has mean 1.

    Rows with equal `groups` share a random effect, which the kernels then need not explain.
    """
    warped = tables.prepend_values(inputs)
    row_count, input_count = warped.shape
    univariate, sources = _build_univariate_features(tables, input_count)
    initial, design, deviations = _build_hyperprior(tables, input_count, sources)
    offsets = np.cumsum([len(sources), input_count, len(GAMMAS)])
    has_groups = len(np.unique(groups)) < row_count
    block_size, operator = min(row_count, BLOCK_ROWS), univariate.build_operator([tables])
    # Gradients on a small fraction of the rows are noisy, so more steps average two blocks each.
    step_count, block_count, rate = (16, 1, 0.5) if row_count <= 2 * BLOCK_ROWS else (24, 2, 0.7)
    # The targets' errors are often correlated, which lowers their effective count.
    likelihood_scale = min(row_count / block_size, 8) / targets.shape[1] ** 0.5

    def compute_block_gradient(parameters: list[FloatArray], rows: IntArray) -> FloatArray:
        block = warped[rows], operator.compute_features(inputs[rows]), targets[rows], weight[rows]
        is_paired = (groups[rows, None] == groups[rows]) & has_groups
        return _compute_likelihood_gradient(*block, is_paired, *parameters)

    theta, momentum, second_moment, average = np.zeros((4, len(deviations)))
    for step in range(1, step_count + 1):
        parameters = np.split(np.exp(initial + design @ theta), offsets)
        blocks = [rng.choice(row_count, block_size, replace=False) for _ in range(block_count)]
        gradients = map_in_threads(partial(compute_block_gradient, parameters), blocks)
        gradient = likelihood_scale * np.mean(gradients, axis=0) @ design - theta / deviations**2
        momentum += 0.5 * (gradient - momentum)
        second_moment += max(0.2, 1 / step) * (gradient**2 - second_moment)
        step_size = rate * min(1, 2.2 - 2 * step / step_count)
        theta += step_size * momentum / np.sqrt(second_moment + deviations**-2)
        average += (theta - average) * 4 / (step + 3)
    terms, relevance, variances, noise = np.split(np.exp(initial + design @ average), offsets)
    group_noise = noise[1] * has_groups * row_count / len(np.unique(groups))
    univariate = univariate.scale_amplitudes(terms**0.5)
    return Prior(tables, univariate, relevance**0.5, variances, noise[0] + group_noise + MIN_NOISE)


def _build_univariate_features(tables: Tables, input_count: int) -> tuple[Waves, IntArray]:
    """Return a linear term per column and each table's harmonics, and each one's input index."""
    table_count = len(tables.sources)
    max_count = min(MAX_HARMONICS, MAX_HARMONIC_FEATURES // max(table_count, 1))
    table, harmonic = np.nonzero(np.isfinite(tables.knots[:, 1 : max_count + 1]))
    angles = (harmonic + 1) * math.pi / 2
    sources = np.r_[np.arange(table_count, input_count), table]
    ones = np.ones(input_count - table_count)
    frequencies = np.zeros((input_count, len(sources)))
    frequencies[sources, np.arange(len(sources))] = np.r_[LINEAR_FREQUENCY * ones, angles]
    phases = np.r_[-math.pi / 2 * ones, angles]
    return Waves(frequencies, phases, np.r_[ones / LINEAR_FREQUENCY, 1 / (harmonic + 1)]), sources


def _build_hyperprior(
    tables: Tables, input_count: int, sources: IntArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return (initial, design, deviations): log-variances are initial + design @ θ, θ is normal.

    They belong to the univariate features, the relevances, the Gaussian kernels, the noise and the
    groups' effect. The terms of a kind or of a column share a component of θ, so that
    few rows can estimate it.
    """
    table_count = len(tables.sources)
    column_count = input_count - table_count
    inputs = np.r_[sources, np.arange(input_count)]
    is_joint = np.arange(len(inputs)) >= len(sources)
    kind, term = 2 * is_joint + (inputs < table_count), inputs + input_count * is_joint
    column = np.r_[tables.sources, np.arange(column_count)][inputs]
    sizes = [4, column_count, 2 * input_count]
    groupings = zip([kind, column, term], sizes, strict=True)
    groups = sparse.hstack([sparse.eye_array(size, format="csr")[ids] for ids, size in groupings])
    design = sparse.block_diag([groups, sparse.eye_array(len(GAMMAS) + 2)], format="csr")
    initial = np.r_[np.array([0.2, 0.2, 0.2, 0.5])[kind] / column_count, 1.0, 0.1, 0.01, 0.3, 0.1]
    deviations = np.repeat([3, COLUMN_DEVIATION, TERM_DEVIATION, 3], [*sizes, len(GAMMAS) + 2])
    return np.log(initial), design, deviations


def _compute_likelihood_gradient(
    warped: FloatArray,
    univariate: FloatArray,
    targets: FloatArray,
    weight: FloatArray,
    is_paired: BoolArray,
    term_variances: FloatArray,
    relevance: FloatArray,
    variances: FloatArray,
    noise: FloatArray,
) -> FloatArray:
    """Return the log marginal likelihood's gradient in the last four arguments' logarithms."""
    scaled, univariate = warped * relevance**0.5, univariate * term_variances**0.5
    kernels = _compute_gaussian_kernels(scaled)
    covariance = univariate @ univariate.T
    covariance += 1 + noise[1] * is_paired
    covariance += (variances.astype(np.float32) @ kernels).reshape(covariance.shape)
    covariance[np.diag_indices(len(warped))] += noise[0] / weight + MIN_NOISE * (
        1 + variances.sum()
    )
    _invert_cholesky_factor(covariance)
    dual = (covariance.T @ (covariance @ targets)).astype(np.float32)
    inverse_factor = covariance.astype(np.float32)
    adjoint = inverse_factor.T @ inverse_factor
    adjoint *= -targets.shape[1]
    adjoint += np.dot(dual, dual.T)  # twice the gradient in the covariance
    weighted = ((variances * GAMMAS).astype(np.float32) @ kernels).reshape(adjoint.shape)
    weighted *= adjoint
    np.fill_diagonal(weighted, 0)
    scaled, univariate = scaled.astype(np.float32), univariate.astype(np.float32)
    doubled = np.r_[
        np.sum(univariate * (adjoint @ univariate), axis=0),
        np.sum(scaled * (weighted @ scaled - weighted.sum(axis=1)[:, None] * scaled), axis=0),
        variances * (kernels @ adjoint.ravel()),
        noise * np.array([adjoint.diagonal() @ (1 / weight), adjoint.sum(where=is_paired)]),
    ]
    return doubled / 2


def _compute_gaussian_kernels(scaled: FloatArray) -> FloatArray:
    """Return the flattened Gaussian kernel matrix of the rows for each of `GAMMAS`."""
    offsets, ones = -np.square(scaled).sum(axis=1) / 2, np.ones(len(scaled))
    exponents = np.column_stack([scaled, offsets, ones]) @ np.vstack([scaled.T, ones, offsets])
    kernels = GAMMAS.astype(np.float32)[:, None] * exponents.astype(np.float32).ravel()
    return np.exp(kernels.clip(-30, 0, out=kernels), out=kernels)


def _invert_cholesky_factor(covariance: FloatArray) -> None:
    """Overwrite `covariance` with the inverse of its lower Cholesky factor.

    The recursion uses matrix products, which take half of LAPACK's time and release the GIL.
    """
    if len(covariance) <= LEAF_ROWS:
        covariance[:] = linalg.lapack.dtrtri(factor_cholesky(covariance), lower=True)[0]
        return
    half = len(covariance) // 2
    first, second = covariance[:half, :half], covariance[half:, half:]
    _invert_cholesky_factor(first)
    lower_left = covariance[half:, :half] @ first.T
    second -= lower_left @ lower_left.T
    _invert_cholesky_factor(second)
    covariance[half:, :half], covariance[:half, half:] = second @ (-lower_left @ first), 0
