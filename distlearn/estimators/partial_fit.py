"""`partial_fit`: update the coefficients with each batch, and at times refit on a reservoir.

An update keeps the schema and the features, and knows earlier batches by a quadratic summary. A
refit learns everything again from a sample of all batches, so their order stops mattering.
"""

import copy
from typing import NamedTuple

import numpy as np

from distlearn.engine.engine import Engine
from distlearn.estimators.base import Attributes, validate_dataset
from distlearn.estimators.linear import LinearEstimator
from distlearn.estimators.reservoir import SampledRows, update_reservoir
from distlearn.linear.problem import LinearProblem, Penalty
from distlearn.linear.sequential_sgd import SequentialSGD
from distlearn.losses import Loss
from distlearn.schema.schema import Schema
from distlearn.utils.reporting import logger
from distlearn.utils.types import ArrayLike

# Factors by which the rows grow between refits, and between checks of the loss on the reservoir.
REFIT_GROWTH, CHECK_GROWTH = 2, 1.03
# A rise in that loss also causes a refit: relative to itself, plus relative to a constant's loss.
MAX_RELATIVE_RISE, MAX_ABSOLUTE_RISE = 0.1, 0.01
# Such refits stop while all refits together would have more rows than this, per row seen.
MAX_REFIT_ROW_RATIO = 12
# A refit on a part of the rows must win on this fraction of them, which has at least this many.
VALIDATION_FRACTION, MIN_VALIDATION_ROWS = 1 / 8, 64


class Reservoir(NamedTuple):
    """A sample of all batches, and the schedule of the refits on it."""

    rows: SampledRows
    refit_seen_count: int  # the rows that had been seen at the last refit
    check_seen_count: int
    refit_row_total: int  # over all refits
    max_loss: float  # on the reservoir


def fit_batch[E: LinearEstimator](
    estimator: E,
    X: ArrayLike,
    y: ArrayLike,
    sample_weight: ArrayLike,
    offset: ArrayLike = None,
    classes: ArrayLike = None,
) -> E:
    """Update `estimator` with a batch. It changes only once all steps have succeeded."""
    estimator._validate_parameters()
    is_resumed, previous = estimator.__sklearn_is_fitted__(), vars(estimator).get("reservoir_")
    batch, inputs = validate_dataset(estimator, X, y, sample_weight, not is_resumed, offset=offset)
    model = copy.copy(estimator)._fit_dataset(
        batch, inputs, is_resumed, is_partial=True, classes=classes
    )
    # A refit would forget rows that the reservoir lacks, and would restart sequential SGD.
    is_sequential = isinstance(model._build_solver(), SequentialSGD)
    state = None
    if (previous or not is_resumed) and not (is_sequential or model.schema_.is_raw):
        rows = update_reservoir(previous and previous.rows, batch, _list_categorical(model, inputs))
        state = previous._replace(rows=rows) if previous else _reset_state(model, rows, 0)
        if rows.seen_count >= CHECK_GROWTH * state.check_seen_count:
            state = state._replace(check_seen_count=rows.seen_count)
            if _needs_refit(model, state):
                model = _refit_model(model, rows, inputs)
                state = _reset_state(model, rows, state.refit_row_total + rows.row_count)
    estimator.__dict__ = vars(model) | {"reservoir_": state}
    return estimator


def _list_categorical(model: LinearEstimator, inputs: Attributes) -> tuple[int, ...]:
    """Return the columns that are known or declared to hold categories."""
    known = [
        column.column_index for column in model.schema_.categorical_columns if column.categories
    ]
    source = model._select_schema_source(inputs)
    return tuple(known) if isinstance(source, Schema) else (*known, *source)


def _reset_state(model: LinearEstimator, rows: SampledRows, refit_row_total: int) -> Reservoir:
    loss, constant_loss = _compute_losses(model, rows)
    max_loss = (1 + MAX_RELATIVE_RISE) * loss + MAX_ABSOLUTE_RISE * constant_loss
    return Reservoir(rows, rows.seen_count, rows.seen_count, refit_row_total, max_loss)


def _needs_refit(model: LinearEstimator, state: Reservoir) -> bool:
    rows = state.rows
    if rows.rate < 1 and VALIDATION_FRACTION * rows.row_count < MIN_VALIDATION_ROWS:
        return False  # most weights are zero
    if rows.seen_count >= REFIT_GROWTH * state.refit_seen_count:
        return True
    is_affordable = state.refit_row_total + rows.row_count <= MAX_REFIT_ROW_RATIO * rows.seen_count
    return is_affordable and _compute_losses(model, rows)[0] > state.max_loss


def _refit_model[E: LinearEstimator](model: E, rows: SampledRows, inputs: Attributes) -> E:
    """Return a new fit to `rows`, unless they are a sample and `model` predicts them better."""
    logger.info("Refitting on %d of the %d rows seen.", rows.row_count, rows.seen_count)
    training, validation = rows, None
    if rows.rate < 1:
        rate = (1 - VALIDATION_FRACTION) * rows.rate
        training = rows.take_rows(np.flatnonzero(rows.uniforms < rate))._replace(rate=rate)
        validation = rows.take_rows(np.flatnonzero(rows.uniforms >= rate))
    refitted, classes = copy.copy(model), getattr(model, "classes_", None)
    dataset = training.to_dataset(model.n_features_in_)
    refitted._fit_dataset(dataset, inputs, False, is_partial=True, classes=classes)
    if validation is None:
        return refitted
    loss = refitted._model.loss  # a refit may change Huber's threshold
    return min(model, refitted, key=lambda each: _compute_losses(each, validation, loss)[0])


def _compute_losses(
    model: LinearEstimator, rows: SampledRows, loss: Loss | None = None
) -> tuple[float, float]:
    """Return the mean loss on `rows` of `model`, and of a constant."""
    if not rows.row_count:
        return 0.0, 0.0
    fitted, parameters = model._model, model._get_parameters()
    dataset = rows.to_dataset(model.n_features_in_).attach_encoder(model.schema_.encode_rows)
    config = model._build_config().adapt_to_targets(dataset)
    targets = model._build_targets(dataset, config, fitted, None)
    with Engine(dataset, targets.prepare, reused=False) as engine:
        block = engine.take_rows(np.arange(rows.row_count))
    problem = LinearProblem(fitted.operator, loss or fitted.loss, Penalty(), len(parameters))
    if not block.sample_weight.any():  # by `class_weight`
        return 0.0, 0.0
    constant = problem.fit_constant(block)
    return problem.compute_cost(block, parameters), problem.compute_cost(block, constant)
