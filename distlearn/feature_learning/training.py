"""Trains a network on shuffled shards of the rows, with waypoint averaging on validation rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.reduction import Reduction
from distlearn.engine.shuffle import ShardLayout
from distlearn.feature_learning import soap
from distlearn.feature_learning.encoder import InputEncoder, NetworkInputs
from distlearn.feature_learning.network import Architecture, Network
from distlearn.feature_learning.task import LearningTask, RowSource, StandardizedLoss
from distlearn.solvers.waypoint import Waypoints, compare_candidates
from distlearn.utils.partitions import compute_spans, generate_slices, split_by_count
from distlearn.utils.reporting import logger
from distlearn.utils.threads import map_in_threads
from distlearn.utils.types import FloatArray

LEARNING_RATE = 0.015  # for layers of up to `REFERENCE_WIDTH` units
REFERENCE_WIDTH = 128
WARMUP_FRACTION, MIN_WARMUP_STEPS, DECAY_FRACTION = 0.03, 5, 0.7
# Per epoch, so that their effect falls as the row count grows.
WEIGHT_DECAY, EMBEDDING_DECAY = 0.45, 2.2
# The fraction of the rows that lose all cell statistics, and of the other statistics that are lost.
# New rows can lie in empty cells far more often than training rows, as later dates do.
CELL_DROPOUT = 0.05

# A batch, over all replicas, has this multiple of the root of the number of rows.
BATCH_FACTOR, MIN_BATCH_ROWS = 3.0, 256
MIN_STEPS_PER_EPOCH, MAX_STEPS_PER_EPOCH = 10, 2048
# Each replica pays for the optimizer's step, so a small batch is not split, or only in two.
MIN_SPLIT_ROWS, MIN_REPLICA_ROWS, MAX_REPLICAS = 384, 1024, 512
MIN_ROUND_STEPS, MAX_ROUND_STEPS, ROUND_COUNT = 16, 48, 24

AVERAGED_WAYPOINTS = 4  # each round ends at one
MAX_VALIDATION_ROWS, VALIDATION_PARTS, TILE_ROWS = 16384, 32, 1024
# A stretch is rejected if it raises the validation loss by this many standard errors. The last one
# has the smallest steps, so it wins unless it is worse by `FINAL_TOLERANCE` standard errors.
REJECTION_THRESHOLD, FINAL_TOLERANCE = 1.5, 1.0
# After a rejection, the step size is multiplied by this. The decays fall only by its root.
REJECTION_FACTOR = 2 / 3
MAX_REJECTIONS = 4  # since the best point
DIVERGENCE_RATIO = 100


class TrainingPlan(NamedTuple):
    stage: str
    widths: tuple[int, ...]  # of the ReLU layers and of the features
    epoch_count: float
    waypoint_count: int
    decay_scale: float


class Model(NamedTuple):
    """What stays the same in all rounds."""

    encoder: InputEncoder
    entry_rates: FloatArray
    architecture: Architecture
    objective: StandardizedLoss


class Progress(NamedTuple):
    """All that a checkpoint needs to resume training."""

    optimizer: soap.OptimizerState
    factors: list[FloatArray]
    waypoints: Waypoints
    best: FloatArray
    best_losses: FloatArray  # on each part of the validation rows
    step_scale: float = 1.0
    rejection_count: int = 0
    history: tuple[dict[str, Any], ...] = ()


class Schedule(NamedTuple):
    """It follows from the shape of the data alone, so the cluster cannot change a result."""

    layout: ShardLayout
    window_steps: int
    step_count: int
    round_steps: int
    waypoint_steps: list[int]

    @classmethod
    def from_plan(cls, plan: TrainingPlan, source: RowSource) -> Schedule:
        row_count = source.row_count
        batch_rows = max(BATCH_FACTOR * row_count**0.5, row_count / MAX_STEPS_PER_EPOCH)
        batch_rows = max(batch_rows, min(MIN_BATCH_ROWS, row_count / MIN_STEPS_PER_EPOCH))
        min_count = 1 if batch_rows < MIN_SPLIT_ROWS else 2
        replica_count = 2 ** int(
            math.log2(np.clip(batch_rows / MIN_REPLICA_ROWS, min_count, MAX_REPLICAS))
        )
        layout = ShardLayout.from_dataset(source.engine.rows, replica_count)
        window_steps = math.ceil(row_count / batch_rows / layout.window_count)
        step_count = math.ceil(plan.epoch_count * layout.window_count * window_steps)
        round_steps = np.clip(step_count // ROUND_COUNT, MIN_ROUND_STEPS, MAX_ROUND_STEPS)
        ends = np.linspace(0, step_count, plan.waypoint_count + 1)[1:]
        return cls(
            layout, window_steps, step_count, int(round_steps), np.ceil(ends).astype(int).tolist()
        )

    @property
    def epoch_steps(self) -> int:
        return self.layout.window_count * self.window_steps

    def find_round_end(self, step: int) -> int:
        """The first rounds are short, because the eigenbases change quickly then."""
        window_end = (step // self.window_steps + 1) * self.window_steps
        span = min(window_end, next(end for end in self.waypoint_steps if end > step)) - step
        max_steps = min(self.round_steps, step // 2 + 1)
        return step + math.ceil(span / math.ceil(span / max_steps))

    def compute_step_sizes(self, steps: range, rate: float, decay: float) -> soap.StepSizes:
        """The step sizes rise, stay, and fall linearly to zero."""
        indices, warmup = np.array(steps), max(WARMUP_FRACTION * self.step_count, MIN_WARMUP_STEPS)
        shape = np.minimum((indices + 1) / warmup, (1 - indices / self.step_count) / DECAY_FRACTION)
        shape = shape.clip(max=1)
        decays = decay * shape / self.epoch_steps
        return soap.StepSizes(rate * shape, WEIGHT_DECAY * decays, EMBEDDING_DECAY * decays)


def _run_round(
    shard: Block, model: Model, state: soap.OptimizerState, sizes: soap.StepSizes, window_steps: int
) -> soap.Update:
    """Take one replica's steps, each on the next of the `window_steps` equal parts of `shard`."""
    first = state.step % window_steps
    bounds = np.arange(first, first + len(sizes.rates) + 1) * shard.row_count // window_steps
    replica = soap.Replica(model.architecture, state, model.entry_rates)
    max_row_count = int(np.diff(bounds).max())
    network = Network(model.architecture, replica.parameters, max_row_count, is_training=True)
    rows = model.objective.standardize_rows(shard.take_rows(slice(bounds[0], bounds[-1])))
    inputs = encode_in_tiles(model.encoder, rows)
    _drop_cell_statistics(model.encoder, inputs, np.random.default_rng([shard.start, state.step]))
    spans = map(slice, bounds[:-1] - bounds[0], bounds[1:] - bounds[0], strict=True)
    for span, rate, decay in zip(spans, sizes.rates, sizes.weight_decays, strict=True):
        batch, targets = inputs.take_rows(span), Block(None, rows.y[span], rows.sample_weight[span])
        _, gradient = model.objective.compute_gradient(network.compute_outputs(batch), targets)
        network.backpropagate_gradient(batch, gradient / max(max_row_count, 1), replica.gradient)
        replica.take_step(rate, decay)
    return replica.build_update()


TRAINING_ROUND = Reduction("train_network/1", _run_round, soap.add_updates)


def encode_in_tiles(encoder: InputEncoder, rows: Block) -> NetworkInputs:
    tiles = generate_slices(rows.row_count, 4 * TILE_ROWS)
    parts = zip(*(encoder.encode_rows(rows.X[tile]) for tile in tiles), strict=True)
    return NetworkInputs(*map(np.concatenate, parts))


def _drop_cell_statistics(
    encoder: InputEncoder, inputs: NetworkInputs, rng: np.random.Generator
) -> None:
    if not encoder.crosses:
        return
    is_kept = rng.random((len(inputs.values), len(encoder.crosses) + 1), np.float32) > CELL_DROPOUT
    sizes = [len(cross.scales) for cross in encoder.crosses]
    inputs.values[:, -sum(sizes) :] *= (is_kept[:, 1:] & is_kept[:, :1]).repeat(sizes, axis=1)


def predict_outputs(
    architecture: Architecture, parameters: FloatArray, inputs: NetworkInputs
) -> FloatArray:
    network = Network(architecture, parameters, TILE_ROWS)
    tiles = generate_slices(len(inputs.values), TILE_ROWS)
    return np.concatenate([network.compute_outputs(inputs.take_rows(tile)) for tile in tiles])


def compute_z_score(losses: FloatArray, reference: FloatArray) -> float:
    """Return by how many standard errors the parts' `losses` exceed the `reference` in total."""
    if not np.isfinite(differences := losses - reference).all():
        return math.inf
    return float(differences.sum() / (differences.std() * len(differences) ** 0.5 + 1e-300))


@dataclass(frozen=True)
class Trainer:
    task: LearningTask
    source: RowSource
    model: Model
    plan: TrainingPlan

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.from_plan(self.plan, self.source)

    @cached_property
    def learning_rate(self) -> float:
        return LEARNING_RATE * min(REFERENCE_WIDTH / max(self.plan.widths), 1) ** 0.5

    @cached_property
    def validation(self) -> tuple[Block, NetworkInputs]:
        rows = self.task.validation
        rows = rows.take_rows(slice(None, None, math.ceil(rows.row_count / MAX_VALIDATION_ROWS)))
        rows = rows._replace(sample_weight=rows.sample_weight / rows.sample_weight.sum())
        return rows, encode_in_tiles(self.model.encoder, rows)

    def train_network(self) -> Progress:
        """Return the final progress, whose `best` parameters are the result."""
        engine, schedule = self.source.engine, self.schedule
        logger.info("Training the %s for %.3g epochs.", self.plan.stage, self.plan.epoch_count)
        logger.debug("The widths are %s, with %s.", self.model.architecture.widths, schedule.layout)
        file = engine.open_state_file(("train_network/1", self.model, self.plan, self.validation))
        progress = (file and file.read_state()) or self._initialize_progress()
        model = engine.broadcast_value(self.model)
        while not self._is_finished(progress):
            window = progress.optimizer.step // schedule.window_steps
            shards = schedule.layout.list_shards(window, self.task.seed)
            with engine.shuffle_rows(shards, self.source.compute_mask) as reduce:
                while progress.optimizer.step // schedule.window_steps == window:
                    progress = self._run_round(progress, reduce, model)
                    if progress.optimizer.step in schedule.waypoint_steps:
                        progress = self._compare_waypoints(progress)
                        if file:
                            file.write_state(progress)
                    self._report_progress(progress)
                    if self._is_finished(progress):
                        break
        return progress

    def _initialize_progress(self) -> Progress:
        architecture, rng = self.model.architecture, np.random.default_rng(self.task.seed)
        parameters = architecture.draw_parameters(self.model.entry_rates == 1, rng)
        optimizer = soap.OptimizerState.from_parameters(architecture, parameters)
        factors = [0 * basis for basis in optimizer.bases]
        waypoints = Waypoints(AVERAGED_WAYPOINTS)
        return Progress(optimizer, factors, waypoints, parameters, self._compute_losses(parameters))

    def _is_finished(self, progress: Progress) -> bool:
        is_last = progress.optimizer.step == self.schedule.step_count
        return is_last or progress.rejection_count == MAX_REJECTIONS

    def _run_round(self, progress: Progress, reduce: Any, model: Any) -> Progress:
        state, schedule, architecture = progress.optimizer, self.schedule, self.model.architecture
        steps = range(state.step, schedule.find_round_end(state.step))
        scale = progress.step_scale
        sizes = schedule.compute_step_sizes(
            steps, self.learning_rate * scale, self.plan.decay_scale * scale**0.5
        )
        update = reduce(TRAINING_ROUND, model, state, sizes, schedule.window_steps)
        factors = soap.average_factors(progress.factors, update, len(steps))
        state = soap.apply_update(architecture, state, update, sizes)
        return progress._replace(
            optimizer=soap.refresh_bases(architecture, state, factors),
            factors=factors,
            waypoints=progress.waypoints.add_point(state.parameters),
        )

    def _compute_losses(self, parameters: FloatArray) -> FloatArray:
        """Return the loss on each part of the validation rows, whose spread gives its error."""
        rows, inputs = self.validation
        outputs = predict_outputs(self.model.architecture, parameters, inputs)
        spans = compute_spans(split_by_count(rows.row_count, min(VALIDATION_PARTS, rows.row_count)))
        parts = ((outputs[start:stop], rows.take_rows(slice(start, stop))) for start, stop in spans)
        return np.array([self.model.objective.compute_gradient(*part)[0] for part in parts])

    def _compare_waypoints(self, progress: Progress) -> Progress:
        """Keep the better of the iterate and the waypoints' mean, or reject the last stretch."""
        state = progress.optimizer
        candidates = progress.waypoints.list_candidates(state.parameters)
        all_losses = map_in_threads(self._compute_losses, candidates)
        index, named_costs = compare_candidates(np.sum(all_losses, axis=1))
        z_score = compute_z_score(all_losses[index], progress.best_losses)
        if z_score <= FINAL_TOLERANCE * (state.step == self.schedule.step_count):
            best = candidates[index], all_losses[index]
            progress = progress._replace(best=best[0], best_losses=best[1], rejection_count=0)
        elif z_score > REJECTION_THRESHOLD:
            restart = soap.OptimizerState.from_parameters(self.model.architecture, progress.best)
            # After a divergence, the moments are too large for the following steps.
            is_stable = all_losses[0].sum() < DIVERGENCE_RATIO * progress.best_losses.sum()
            progress = progress._replace(
                optimizer=(state if is_stable else restart)._replace(
                    step=state.step, parameters=progress.best
                ),
                waypoints=Waypoints(AVERAGED_WAYPOINTS, (progress.best,)),
                step_scale=REJECTION_FACTOR * progress.step_scale,
                rejection_count=progress.rejection_count + 1,
            )
        entry = {
            "nit": len(progress.history),
            "fun": float(progress.best_losses.sum()),
            "n_passes": state.step / self.schedule.epoch_steps,
            **named_costs,
            "step_size": self.learning_rate * progress.step_scale,
            "rejected": z_score > REJECTION_THRESHOLD,
        }
        logger.debug("Waypoint %s", entry)
        return progress._replace(history=(*progress.history, entry))

    def _report_progress(self, progress: Progress) -> None:
        step, schedule = progress.optimizer.step, self.schedule
        state = {"stage": self.plan.stage, "fraction": step / schedule.step_count}
        self.task.callback(state | {"fun": float(progress.best_losses.sum())})
