"""A leverage-score sample, for data in which a few rows are far more influential than the rest.

With heavy tails, a rare class or a sharp boundary, a uniform sample misses rows that alone
determine some directions. Its Hessian is then wrong by orders of magnitude, and a solver needs
hundreds of passes. One pass that draws rows by their influence corrects it.
"""

from typing import NamedTuple

import numpy as np

from distlearn.backends import cpu
from distlearn.data.block import Block, concatenate_blocks
from distlearn.data.sampling import RowSubset, draw_importance_sample
from distlearn.engine.driver_sample import DriverSample
from distlearn.engine.reduction import Reduction
from distlearn.features.operator import FeatureOperator
from distlearn.linear import sizes
from distlearn.linear.preconditioner import Preconditioner
from distlearn.linear.problem import LinearObjective
from distlearn.losses import LogisticLoss, Loss
from distlearn.utils.types import FloatArray

PROBE_COUNT = 12
# A sampled row with this leverage indicates similar rows that the sample missed.
MAX_LEVERAGE = 0.85
EXACT_LEVERAGE_ROWS = 64  # the rows with the highest estimates are checked exactly
UNIFORM_FRACTION = 0.2
MAX_SCANNED_ROWS = 2**22


class InfluenceEstimator(NamedTuple):
    """Random `probes` of the whitened features estimate each row's leverage."""

    operator: FeatureOperator
    loss: Loss
    models: list[FloatArray]
    probes: FloatArray

    def estimate_leverage(self, rows: Block) -> FloatArray:
        return np.mean(self.operator.predict_raw(rows.X, self.probes) ** 2, axis=1)

    def compute_uncertainty(self, rows: Block) -> FloatArray:
        """Return each row's weight, reduced as far as all `models` classify it confidently."""
        if not self.loss.has_labels or self.loss.is_quadratic:
            return rows.sample_weight
        # Rows just beyond a margin have no gradient, but may get one after a step.
        loss, scale = (LogisticLoss(has_labels=True), 4) if self.loss.has_margin else (self.loss, 1)
        raw = scale * self.operator.predict_raw(rows.X, np.concatenate(self.models))
        arguments = raw, rows.y, rows.sample_weight, len(self.models)
        _, gradients, _ = cpu.compute_loss_derivatives(loss, *arguments)
        return np.abs(gradients).sum(axis=1)


def draw_leverage_sample(
    objective: LinearObjective,
    sample: DriverSample,
    models: list[FloatArray],
    preconditioner: Preconditioner,
) -> DriverSample | None:
    """Draw rows by influence, or return None if the preconditioner's own sample suffices."""
    problem, engine = objective.problem, objective.engine
    # The output with the least curvature has the fewest effective rows.
    samples = (each.sample for each in preconditioner.samples)
    pairs = zip(preconditioner.whiteners, samples, strict=True)
    whitener, hessian_sample = min(pairs, key=lambda pair: pair[1].rows.sample_weight.sum())
    if hessian_sample.is_complete or not sizes.has_dense_hessian(problem):
        return None
    noise = np.random.default_rng(0).standard_normal((PROBE_COUNT, problem.shape[1]))
    probes = whitener.unwhiten_steps(noise)
    influence = InfluenceEstimator(problem.operator, problem.loss, models, probes)
    rows = hessian_sample.rows
    estimates = rows.sample_weight * influence.estimate_leverage(rows)
    rows = rows.take_rows(np.argsort(estimates)[-EXACT_LEVERAGE_ROWS:])
    features = problem.operator.compute_features(rows.X)
    leverages = rows.sample_weight * whitener.compute_leverage(features)
    has_constant_features = whitener.hessian is not None and not whitener.hessian.is_varying.all()
    if leverages.max() < MAX_LEVERAGE and not has_constant_features and sample.leverage is None:
        return None

    batch = RowSubset(0.0, min(1.0, MAX_SCANNED_ROWS / engine.row_count))
    size = sizes.select_hessian_sample_size(problem.feature_count)
    budget = (size if problem.loss.is_quadratic else 2 * size) / batch.fraction
    rows = sample.subsample_rows(8192, np.ones(sample.rows.row_count)).rows
    total_influence = influence.estimate_leverage(rows) @ influence.compute_uncertainty(rows) or 1
    rates = (
        budget * (1 - UNIFORM_FRACTION) / total_influence,
        budget * UNIFORM_FRACTION / rows.sample_weight.sum(),
        budget / engine.row_count,
    )
    drawn = engine.reduce(LEVERAGE_SAMPLE, engine.broadcast_value(influence), *rates, batch=batch)
    drawn = drawn._replace(sample_weight=drawn.sample_weight / batch.fraction)
    return DriverSample(drawn, is_complete=False, leverage=influence.estimate_leverage(drawn))


def _draw_block_rows(block: Block, influence: InfluenceEstimator, *rates: float) -> Block:
    influence_rate, weight_rate, row_rate = rates
    expected_counts = influence_rate * influence.estimate_leverage(block)
    expected_counts *= influence.compute_uncertainty(block)
    expected_counts += weight_rate * block.sample_weight
    # A block gives at least its proportional count, and a few times that if it is influential.
    proportional = row_rate * block.row_count
    size = np.clip(np.minimum(expected_counts, 1).sum(), proportional, max(4 * proportional, 1024))
    indices, probabilities = draw_importance_sample(expected_counts, int(size) + 1)
    rows = block.take_rows(indices)
    return rows._replace(sample_weight=rows.sample_weight / probabilities)


LEVERAGE_SAMPLE = Reduction("leverage_sample/1", _draw_block_rows, concatenate_blocks)
