"""Select alpha by validation on the driver sample.

Validation finds a prior on the coefficients, which does not depend on the number of rows. So the
alpha that suits m rows is scaled by m/n for all n.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.sampling import generate_split_uniforms
from distlearn.data.splits import partition_rows
from distlearn.engine.driver_sample import DriverSample
from distlearn.engine.training_data import (
    MAX_SMALL_SAMPLE_ROWS,
    TrainingData,
    ValidationSplit,
    subsample_block,
)
from distlearn.features.wrappers import TransformerOperator
from distlearn.linalg.intercept import split_intercept
from distlearn.linalg.moments import HessianMoments
from distlearn.linalg.statistics import winsorize_targets
from distlearn.linear import sizes
from distlearn.linear.alpha_grid import (
    LOSS_TOLERANCE,
    SCALE_GAP,
    pool_losses,
    select_grid_alpha,
    sort_variances,
)
from distlearn.linear.hessian import MAX_SHARING_RATIO, estimate_second_derivatives, group_outputs
from distlearn.linear.initialization import run_driver_solver
from distlearn.linear.leave_one_out import select_leave_one_out_ridge
from distlearn.linear.preconditioner import HessianSample, Preconditioner
from distlearn.linear.problem import LinearProblem
from distlearn.linear.whitener import Whitener
from distlearn.losses import to_per_output
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import FloatArray

PATH_RATIO = 8.0  # between successive ridges
MAX_PATH_LENGTH = 64
MAX_PATH_FEATURES = 3072
PASSES_PER_ALPHA = 8
FOLD_COUNT = 5
MAX_TRAINING_ROWS = 32768
MAX_NETWORK_ROWS = 16384
# BLAS rounds equal rows differently. A network's feature that varies by less than this is constant.
NETWORK_ROUNDING = 1e-6
HESSIAN_ROWS = 4096
MAX_WHITENERS = 4
MISLABELED_ROWS = 256
MIN_RIDGE = 1e-9  # as a fraction of a feature's variance; float32 resolves no less
# With this many times the rows that a sample needs, the prior hardly matters, so a few rows decide.
ABUNDANT_ROW_RATIO = 32
COARSE_ROWS = 512


def balance_targets(problem: LinearProblem, rows: Block, l1_ratio: float) -> LinearProblem:
    """Weight the losses of several targets, so that one alpha suits them all in any units."""
    if (loss := problem.loss).has_labels or rows.y.shape[1] == 1:
        return problem
    constant = loss.fit_constant(rows.y, rows.sample_weight, problem.output_count)
    scales = np.asarray(loss.compute_alpha_scales(constant, l1_ratio))
    weights = np.exp(np.log(scales).mean()) / scales * loss.output_weight
    return replace(problem, loss=replace(loss, output_weight=to_per_output(weights)))


def select_alpha(problem: LinearProblem, data: TrainingData, l1_ratio: float) -> float:
    """Return the alpha for all training rows. `problem` penalizes only the intercept."""
    if problem.operator.has_network:
        problem, data = _precompute_features(problem, data)
        folds = _build_folds(problem, data, is_small=False)
        fraction = folds[0][0].row_count / data.engine.row_count
        # The features overfit their training rows, so only a larger alpha can give a constant.
        alpha = _search_path(problem, folds, l1_ratio, PATH_RATIO**2 * fraction)
        return alpha * fraction ** (1 - l1_ratio / 2)
    rows, row_count, feature_count = data.sample.rows, data.engine.row_count, problem.feature_count
    is_small = rows.row_count <= MAX_SMALL_SAMPLE_ROWS
    is_wide = feature_count > MAX_PATH_FEATURES and not problem.operator.is_sparse
    is_abundant = row_count > ABUNDANT_ROW_RATIO * max(rows.row_count, 8 * feature_count)
    prefers_ridge_path = not l1_ratio and (is_small or is_wide or is_abundant)
    if data.validation_sample is None and (rows.row_count < 2 * FOLD_COUNT or prefers_ridge_path):
        size = MAX_SMALL_SAMPLE_ROWS if is_small or is_wide else COARSE_ROWS
        if is_wide:
            size = min(size, sizes.MAX_FEATURE_BYTES // (8 * feature_count))
        rows = subsample_block(rows, size)
        alpha = select_leave_one_out_ridge(problem, rows, _get_max_ratio(rows, row_count))
    else:
        folds = _build_folds(problem, data, is_small)
        rows = folds[0][0]
        alpha = _search_path(problem, folds, l1_ratio, _get_max_ratio(rows, row_count))
    # A lasso must exclude noise, which decreases only as the root of the number of rows.
    return alpha * (rows.row_count / row_count) ** (1 - l1_ratio / 2)


def _precompute_features(
    problem: LinearProblem, data: TrainingData
) -> tuple[LinearProblem, TrainingData]:
    """Return the problem on features of a network's training rows and validation rows."""
    rows, operator = data.sample.rows, problem.operator
    training = rows.take_rows(
        np.flatnonzero(generate_split_uniforms(rows) >= data.holdout_fraction)
    )
    blocks = (subsample_block(each, MAX_NETWORK_ROWS) for each in (training, data.validation_rows))
    training, validation = map_in_threads(
        lambda block: block._replace(X=operator.compute_features(block.X).astype(float)), blocks
    )
    np.copyto(training.X, training.X[0], where=np.ptp(training.X, axis=0) < NETWORK_ROUNDING)
    problem = replace(problem, operator=TransformerOperator.from_example(None, training.X[:1]))
    sample = DriverSample(training, is_complete=False)
    return problem, replace(data, sample=sample, validation_sample=validation)


def _get_max_ratio(sample: Block, row_count: int) -> float:
    """Bound alpha, since a signal that is too weak for the sample may be clear in all rows."""
    return max(sample.row_count / row_count, 1 / sample.row_count)


def _build_folds(
    problem: LinearProblem, data: TrainingData, is_small: bool
) -> list[tuple[Block, Block]]:
    rows = _clip_targets(problem, data.sample.rows)
    if data.validation_sample is not None:
        training, validation = rows, _clip_targets(problem, data.validation_sample)
    else:
        parts = partition_rows(np.arange(1, FOLD_COUNT) / FOLD_COUNT, 0, rows) if is_small else []
        splits = [ValidationSplit(part.compute_block_mask(rows)) for part in parts if part.fraction]
        if len(splits) > 1:
            return [split.split_rows(rows) for split in splits]
        training, validation = data.sample_split.split_rows(rows)
    if problem.loss.has_labels:
        # Validation rows may have no hard example of a rare class, and would then favor the most
        # overconfident fit. Mislabeled copies, which together weigh as much as one row, prevent it.
        copies = subsample_block(validation, MISLABELED_ROWS)
        class_count = 2 if problem.loss.is_multilabel else max(problem.output_count, 2)
        labels = (copies.y + 1) % class_count
        weight = copies.sample_weight / validation.row_count
        validation = concatenate_blocks(validation, copies._replace(y=labels, sample_weight=weight))
    return [(subsample_block(training, MAX_TRAINING_ROWS), validation)]


def _clip_targets(problem: LinearProblem, rows: Block) -> Block:
    return rows._replace(y=winsorize_targets(rows.y)) if problem.loss.is_robust else rows


def _search_path(
    problem: LinearProblem, folds: list[tuple[Block, Block]], l1_ratio: float, max_ratio: float
) -> float:
    """Lower alpha until the validation loss rises or plateaus."""
    problem = problem.replace_smoothing(problem.loss.coarse_smoothing)
    paths = [(_RegularizationPath(problem, rows, l1_ratio), held_out) for rows, held_out in folds]
    alphas: list[float] = []
    term_losses: list[FloatArray] = []
    for alpha, tolerance in paths[0][0].generate_alphas(max_ratio):
        fold_losses = [problem.compute_losses(rows, path.fit_alpha(alpha)) for path, rows in paths]
        term_losses.append(np.sum(fold_losses, axis=0))
        losses = pool_losses(np.array(term_losses), folds[0][0].y)
        alphas.append(alpha)
        if len(losses) > 2 and losses[-1] >= min(losses[:-1]) * (1 + tolerance):
            break
    return select_grid_alpha(np.array(alphas), losses)


class _RegularizationPath:
    """Coarse fits for decreasing alphas, which are warm-started and share one Gram matrix."""

    def __init__(self, problem: LinearProblem, rows: Block, l1_ratio: float) -> None:
        self.problem, self.rows, self.l1_ratio = problem, rows, l1_ratio
        self.sample = sample = subsample_block(rows, HESSIAN_ROWS)
        self.parameters = problem.fit_constant(rows)
        is_dense = sizes.has_dense_hessian(problem) and problem.feature_count <= MAX_PATH_FEATURES
        rows = sample._replace(sample_weight=sample.sample_weight / sample.sample_weight.sum())
        self.moments = problem.operator.compute_hessian_moments(rows, 0.0, not is_dense)

    def _compute_curvatures(self) -> FloatArray:
        """Return the mean second derivative of each output."""
        if (loss := self.problem.loss).is_quadratic:
            return np.ones(self.problem.output_count)
        raw = self.problem.operator.predict_raw(self.sample.X, self.parameters)
        hessians = estimate_second_derivatives(loss, raw, self.sample, len(raw) // 4 + 1)
        curvatures = hessians.sum(axis=0) / self.sample.sample_weight.sum()
        return curvatures if curvatures.any() else np.ones_like(curvatures)

    def generate_alphas(self, max_ratio: float) -> Iterator[tuple[float, float]]:
        """Yield alphas, each with the relative rise in validation loss that ends the search.

        The first is `max_ratio` times one that shrinks the model almost to a constant.
        """
        is_varying = self.moments.is_varying
        variances = self.moments.diagonal[is_varying] if is_varying.any() else np.ones(1)
        variances = self._compute_curvatures().mean() * variances
        _, gradient = self.problem.compute_cost_gradient(self.rows, self.parameters)
        max_gradient = np.abs(split_intercept(gradient)[0]).max() or 1.0
        alpha = 1 / (self.l1_ratio / max_gradient + (1 - self.l1_ratio) / variances.sum())
        fractions = sort_variances(variances) / variances.sum()
        power = 1 - self.l1_ratio / 2  # a lasso's alpha scales as the root of a ridge's
        activations = alpha * fractions**power  # the alphas at which the features become active
        below_gap = activations[:-1][fractions[1:] > SCALE_GAP * fractions[:-1]].min(initial=np.inf)
        alpha *= max_ratio**power
        for _ in range(MAX_PATH_LENGTH):
            if alpha > below_gap:  # features on a smaller scale are not active yet
                yield alpha, np.inf
            elif alpha >= activations[0] / PATH_RATIO:
                yield alpha, 5 * LOSS_TOLERANCE
            else:  # once all are active, only a clear improvement justifies another step
                yield alpha, -LOSS_TOLERANCE
            alpha /= PATH_RATIO**power
            if alpha < MIN_RIDGE * activations[0]:
                return

    def fit_alpha(self, alpha: float) -> FloatArray:
        penalty = self.problem.penalty.replace_alpha(alpha, self.l1_ratio)
        problem = replace(self.problem, penalty=penalty)
        curvatures, (weight_sum, mean, scatter) = self._compute_curvatures(), self.moments
        # Classes share a whitener, and so do targets whose units give them similar curvatures.
        max_count = min(problem.loss.count_terms(problem.output_count), MAX_WHITENERS)
        whiteners, samples = [], []
        for outputs in group_outputs(curvatures, MAX_SHARING_RATIO, max_count):
            curvature = float(curvatures[outputs].mean()) or 1.0
            hessian = HessianMoments(curvature * weight_sum, mean, curvature * scatter)
            whiteners.append(Whitener.from_hessian(hessian, penalty))
            samples.append(HessianSample(DriverSample(self.sample, is_complete=False), outputs))
        preconditioner = Preconditioner(whiteners, samples, problem.is_shift_invariant)
        cost = problem.compute_cost(self.sample, self.parameters)
        self.parameters, _ = run_driver_solver(
            problem, self.rows, preconditioner, self.parameters, cost, PASSES_PER_ALPHA, tol=1e-3
        )
        return self.parameters
