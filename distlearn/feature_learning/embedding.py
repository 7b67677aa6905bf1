"""Trial networks select the crosses and the effort, and then one network trains on all rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distlearn.data.block import Block
from distlearn.data.sampling import hash_rows
from distlearn.engine.reduction import LARGE_RESULT_FAN_IN, Reduction
from distlearn.feature_learning.cross_search import CrossSearch
from distlearn.feature_learning.crosses import CellSums, CellTable, Cross, merge_cell_sums
from distlearn.feature_learning.encoder import InputEncoder, assign_folds
from distlearn.feature_learning.network import Architecture
from distlearn.feature_learning.task import LearningTask, RowSource, mask_training_rows
from distlearn.feature_learning.training import (
    Model,
    Progress,
    Trainer,
    TrainingPlan,
    compute_z_score,
    encode_in_tiles,
    predict_outputs,
)
from distlearn.feature_learning.variables import fit_input_encoder
from distlearn.linalg.statistics import compute_column_moments
from distlearn.utils.partitions import generate_slices
from distlearn.utils.reporting import logger
from distlearn.utils.types import FloatArray

NARROW_WIDTHS, WIDE_WIDTHS = (64, 64), (128, 128, 128)
TRIAL_ROW_VISITS, MAX_TRIAL_EPOCHS, TRIAL_WAYPOINTS = 300_000, 12, 4
WAYPOINTS = 12
TRIAL_DECAY_SCALE, MIN_DECAY_SCALE = 0.5, 0.1
# The epochs on `REFERENCE_ROWS` rows. They fall as the root of the number of rows.
NARROW_EPOCHS, WIDE_EPOCHS, REFERENCE_ROWS = 5, 10, 100_000
MIN_EPOCHS, MAX_EPOCHS = 1, 30
# A trial whose second half lowers the loss by this fraction calls for the wide network.
MIN_LATE_IMPROVEMENT, MIN_WIDE_ROWS = 0.025, 16000

CROSS_STAGES, CROSSES_PER_STAGE = 2, 4
# Crosses are kept if they lower a trial's loss by this fraction, and by a standard error.
MIN_CROSS_IMPROVEMENT = 0.005
MAX_CELL_TARGETS = 3
SLAB_ROWS = 16384


class Effort(NamedTuple):
    """The user's choices. None is automatic."""

    hidden_sizes: tuple[int, ...] | None
    feature_width: int | None
    max_epochs: float | None


class TrainedNetwork(NamedTuple):
    model: Model
    progress: Progress

    def predict_outputs(self, rows: Block) -> FloatArray:
        inputs = encode_in_tiles(self.model.encoder, rows)
        return predict_outputs(self.model.architecture, self.progress.best, inputs)

    @property
    def late_improvement(self) -> float:
        costs = [entry["fun"] for entry in self.progress.history]
        return 1 - costs[-1] / (costs[(len(costs) - 1) // 2] or 1)


def learn_embedding(task: LearningTask, effort: Effort) -> TrainedNetwork:
    encoder, entry_rates = fit_input_encoder(task)

    def train_network(
        encoder: InputEncoder, source: RowSource, plan: TrainingPlan
    ) -> TrainedNetwork:
        architecture = Architecture.from_encoder(encoder, (*plan.widths, task.output_count))
        model = Model(encoder, entry_rates, architecture, task.objective)
        return TrainedNetwork(model, Trainer(task, source, model, plan).train_network())

    epoch_count = min(TRIAL_ROW_VISITS / task.sample.row_count, MAX_TRIAL_EPOCHS)
    plan = TrainingPlan(
        "trial network", NARROW_WIDTHS, epoch_count, TRIAL_WAYPOINTS, TRIAL_DECAY_SCALE
    )
    trial = train_network(encoder, task.sample_source, plan)
    # A cell would mostly hold rows of one group, which says nothing about new groups.
    for _ in range(0 if task.has_groups else CROSS_STAGES):
        if not (tables := _fit_cell_tables(task, trial)):
            break
        encoder = replace(trial.model.encoder, crosses=trial.model.encoder.crosses + tables)
        crossed = train_network(encoder, task.sample_source, plan)
        losses, reference = crossed.progress.best_losses, trial.progress.best_losses
        improvement = 1 - losses.sum() / (reference.sum() or 1)
        logger.debug("%d crosses lower the trial's loss by %.1f%%.", len(tables), 100 * improvement)
        if improvement < MIN_CROSS_IMPROVEMENT or compute_z_score(losses, reference) > -1:
            break
        trial = crossed
    return train_network(trial.model.encoder, task.source, _plan_training(task, trial, effort))


def _plan_training(task: LearningTask, trial: TrainedNetwork, effort: Effort) -> TrainingPlan:
    logger.debug("The trial's second half gained %.1f%%.", 100 * trial.late_improvement)
    is_rich = (
        trial.late_improvement > MIN_LATE_IMPROVEMENT and task.source.row_count > MIN_WIDE_ROWS
    )
    *hidden_sizes, feature_width = WIDE_WIDTHS if is_rich else NARROW_WIDTHS
    widths = *(effort.hidden_sizes or hidden_sizes), effort.feature_width or feature_width
    epochs = WIDE_EPOCHS if is_rich else NARROW_EPOCHS
    epochs = np.clip(
        epochs * (REFERENCE_ROWS / task.source.row_count) ** 0.5, MIN_EPOCHS, MAX_EPOCHS
    )
    # The weight of a Gaussian prior grows with the noise, which is what the trial left unexplained.
    rows = task.validation
    constant_loss, _ = task.objective.compute_gradient(
        np.zeros((rows.row_count, task.output_count)), rows
    )
    noise = trial.progress.best_losses.sum() * rows.sample_weight.sum() / (constant_loss or 1)
    decay_scale = float(np.clip(noise, MIN_DECAY_SCALE, 1))
    return TrainingPlan(
        "network", widths, effort.max_epochs or float(epochs), WAYPOINTS, decay_scale
    )


class CellTargets(NamedTuple):
    """What cells sum: the principal components of the targets and of a trial's residuals."""

    trial: TrainedNetwork
    center: FloatArray
    axes: FloatArray

    def compute_terms(self, rows: Block) -> FloatArray:
        """Return 1, the targets and the residuals of standardized `rows`, times their weight."""
        objective, weight = self.trial.model.objective, rows.sample_weight[:, None]
        targets = objective.loss.encode_targets(rows.y, len(self.center)) - self.center
        _, gradient = objective.compute_gradient(self.trial.predict_outputs(rows), rows)
        return np.hstack([weight, weight * targets @ self.axes, gradient @ self.axes], dtype="f4")


def _fit_cell_tables(task: LearningTask, trial: TrainedNetwork) -> tuple[CellTable, ...]:
    """Search the driver sample for crosses, and sum their cells over all training rows."""
    logger.info("Searching for feature crosses.")
    encoder, objective = trial.model.encoder, task.objective
    rows = task.sample.take_rows(np.unique(hash_rows(task.sample.X), return_index=True)[1])
    weight = rows.sample_weight
    _, gradient = objective.compute_gradient(trial.predict_outputs(rows), rows)
    count = min(task.output_count - objective.loss.is_shift_invariant, MAX_CELL_TARGETS)
    axes = np.linalg.eigh(gradient.T @ gradient)[1][:, : -count - 1 : -1]
    positions = encoder.compute_positions(rows.X)
    is_category = np.arange(positions.shape[1]) >= len(encoder.variables.knots.sources)
    row_count = round(task.source.row_count * rows.row_count / task.sample.row_count)
    search = CrossSearch(positions, is_category, row_count)
    if not (crosses := search.find_crosses(gradient @ axes[:, 0] / weight**0.5, CROSSES_PER_STAGE)):
        return ()
    logger.debug("The crosses are %s.", crosses)
    center = weight @ objective.loss.encode_targets(rows.y, task.output_count) / weight.sum()
    engine = task.source.engine
    targets = engine.broadcast_value(CellTargets(trial, center, axes))
    all_sums = engine.reduce(CELL_SUMS, crosses, targets, task.source.holdout_fraction)
    tables = []
    positions, folds = positions[:SLAB_ROWS], assign_folds(rows.X[:SLAB_ROWS])
    for cross, (keys, sums) in zip(crosses, all_sums, strict=True):
        table = CellTable(cross, keys, sums, np.ones(1 + 2 * count, np.float32))
        statistics = table.compute_statistics(positions, folds)
        table.scales[:] = 1 / compute_column_moments(statistics, weight[:SLAB_ROWS])[1]
        table.scales[0] = 1  # a logarithm has a natural scale
        tables.append(table)
    return tuple(tables)


def _sum_cells(
    block: Block, crosses: list[Cross], targets: CellTargets, holdout_fraction: float
) -> list[CellSums]:
    model = targets.trial.model
    rows = block.take_rows(np.flatnonzero(mask_training_rows(holdout_fraction, block)))
    rows = model.objective.standardize_rows(rows)
    slabs = map(rows.take_rows, generate_slices(rows.row_count, SLAB_ROWS))
    terms = np.concatenate(list(map(targets.compute_terms, slabs)))
    positions, folds = model.encoder.compute_positions(rows.X), assign_folds(rows.X)
    return [cross.sum_rows(positions, folds, terms) for cross in crosses]


def _merge_cells(left: list[CellSums], right: list[CellSums]) -> list[CellSums]:
    return list(map(merge_cell_sums, left, right, strict=True))


CELL_SUMS = Reduction("cell_sums/1", _sum_cells, _merge_cells, LARGE_RESULT_FAN_IN)
