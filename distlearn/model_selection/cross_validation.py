"""Cross-validate many candidates at once, with reads that they all share."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import ALL_ROWS, RowSelector
from distlearn.data.values import prepare_targets
from distlearn.engine.checkpoint import Checkpoint
from distlearn.engine.driver_sample import DriverSample
from distlearn.engine.engine import Engine
from distlearn.engine.lockstep import run_in_lockstep
from distlearn.engine.targets import Targets
from distlearn.engine.training_data import TrainingData, draw_training_sample, open_sampled_engine
from distlearn.features.operator import FeatureOperator
from distlearn.linear import sizes
from distlearn.linear.fit import add_penalty, build_problem, learn_features
from distlearn.model_selection.exact import solve_exact_trials
from distlearn.model_selection.folds import Fold
from distlearn.model_selection.scoring import resolve_scoring, score_trials
from distlearn.model_selection.stacking import reduce_stacked_jobs
from distlearn.model_selection.trials import Candidate, Trial
from distlearn.schema.schema import Schema
from distlearn.schema.target_statistics import fit_target_statistics
from distlearn.utils.grouping import batch_by_size, group_by_key
from distlearn.utils.reporting import logger

# Limits on the solvers that run in lockstep, and on their state. More take more reads.
MAX_SOLVER_COUNT = 512
MAX_SOLVER_BYTES = 2**31
# With fewer split keys per fold, hashing alone would give uneven or empty folds.
MIN_KEYS_PER_FOLD = 128


@dataclass(frozen=True)
class CrossValidation:
    column_names: Any
    folds: list[Fold]
    balance_folds: Callable[[DriverSample], list[Fold]] | None  # None if they are given as indices
    scoring: str
    seed: int

    def run_trials(
        self,
        candidates: list[Candidate],
        checkpoint: Checkpoint,
        dataset: BlockedDataset,
        schema: Schema,
    ) -> tuple[dict[Candidate, list[Trial]], float]:
        """Return the scored trials of candidates with one targets key, and the passes made."""
        config = candidates[0].config.adapt_to_targets(dataset)
        targets = config.build_targets(dataset)
        resolve_scoring(self.scoring, [config.loss], targets.output_count)
        size = max(candidate.config.select_sample_size(dataset) for candidate in candidates)
        has_holdout = any(candidate.config.validation_fraction for candidate in candidates)
        is_split = has_holdout or self.balance_folds is not None
        dataset = dataset.attach_split_keys("inputs" if is_split else None)
        source = self.folds[0].sample_source
        with open_sampled_engine(dataset, targets, size, self.seed, source) as (engine, sample):
            samples = self._draw_samples(engine, targets, size, sample)
            checkpoint.attach_engine(engine, samples[0][1], is_split)
            by_candidate = self._build_trials(candidates, engine, targets, samples, schema)
            trials = [trial for each in by_candidate.values() for trial in each]
            solve_exact_trials(engine, [trial for trial in trials if trial.is_exact], self.scoring)
            iterative = [trial for trial in trials if trial.parameters is None]
            logger.debug("%d of %d fits need their own solver.", len(iterative), len(trials))
            for batch in batch_by_size(iterative, _estimate_solver_bytes, MAX_SOLVER_BYTES):
                run_jobs = functools.partial(reduce_stacked_jobs, engine)
                run_in_lockstep(engine, [trial.run_solver for trial in batch], run_jobs)
            if config.class_weight is None and dataset.offset is None:
                score_trials(engine, trials, self.scoring)
                return by_candidate, engine.pass_count
        # Class weights and offsets change the targets and weights of the fit, but not the score's.
        prepare: Any = prepare_targets
        if config.loss.has_labels:
            prepare = replace(config, class_weight=None).build_targets(dataset).prepare
        with Engine(engine.rows, prepare, reused=False) as scoring_engine:
            score_trials(scoring_engine, trials, self.scoring)
        return by_candidate, engine.pass_count + scoring_engine.pass_count

    def _draw_samples(
        self, engine: Engine, targets: Targets, size: int, first_sample: DriverSample
    ) -> list[tuple[Fold, DriverSample]]:
        """Return each fold with its driver sample. Folds with one source share a sample."""

        @functools.cache
        def draw_sample(source: RowSelector) -> DriverSample:
            if source == self.folds[0].sample_source:
                return first_sample
            return draw_training_sample(engine.select_rows(source), targets, size, self.seed)

        folds, keys = self.folds, first_sample.rows.groups
        if self.balance_folds and len(np.unique(keys)) < MIN_KEYS_PER_FOLD * max(len(folds), 2):
            folds = self.balance_folds(draw_sample(ALL_ROWS))
        return [(fold, draw_sample(fold.sample_source)) for fold in folds]

    def _build_trials(
        self,
        candidates: list[Candidate],
        engine: Engine,
        targets: Targets,
        samples: list[tuple[Fold, DriverSample]],
        schema: Schema,
    ) -> dict[Candidate, list[Trial]]:
        """Fit each feature map once on each sample."""
        # Candidates with one holdout share the copy of the sample that lacks it.
        groups = group_by_key(candidates, lambda each: (each.config.validation_fraction, each.seed))
        adapted = (
            itertools.product(group, [group[0].adapt_fold(*pair) for pair in samples])
            for group in groups
        )
        pairs = list(itertools.chain.from_iterable(adapted))
        # Each fold has its own target statistics, which must not see its validation rows.
        schemas = {
            rows: fit_target_statistics(schema, engine.select_rows(rows), targets)
            for rows in dict.fromkeys(fold.training for _, (fold, _) in pairs)
        }
        operators: dict[Any, FeatureOperator] = {}
        trials: dict[Candidate, list[Trial]] = {candidate: [] for candidate in candidates}
        losses = {  # once for each loss, since adapting one to an offset reads y
            group[0].config.loss: group[0].config.adapt_to_targets(engine.rows).loss
            for group in group_by_key(candidates, lambda each: each.config.loss)
        }
        for candidate, (fold, source_sample) in pairs:
            config = replace(candidate.config, loss=losses[candidate.config.loss])
            sample = _reweight_sample(source_sample, fold)
            view, schema = engine.select_rows(fold.training), schemas[fold.training]
            data = TrainingData(view, sample, targets, candidate.seed, schema, self.column_names)
            config.check_value_range(sample.rows)
            if (key := (candidate.features_key, fold.sample_source, schema)) not in operators:
                _, operators[key] = learn_features(data, config)
            problem, _ = add_penalty(build_problem(operators[key], data, config), data, config)
            trials[candidate].append(Trial(config, fold, data, problem))
        return trials


def _reweight_sample(sample: DriverSample, fold: Fold) -> DriverSample:
    """Scale the weights so that `sample` represents all of the fold's training rows."""
    if fold.training.parts == (fold.sample_source,):
        return sample
    factor = fold.training.fraction / fold.sample_source.fraction
    rows = sample.rows._replace(sample_weight=factor * sample.rows.sample_weight)
    return DriverSample(rows, is_complete=False)


def _estimate_solver_bytes(trial: Trial) -> float:
    """A waiting solver holds its preconditioner and a few dozen vectors."""
    problem, row_count = trial.problem, trial.data.sample.rows.row_count
    output_count, variable_count = problem.shape
    rank = variable_count if problem.penalty.l1 else min(variable_count, row_count)
    factor_bytes = 24 * variable_count * rank
    if not sizes.has_dense_hessian(problem):
        max_bytes = 0 if problem.operator.is_sparse else 2 * sizes.MAX_LOW_RANK_BYTES
        factor_bytes = min(factor_bytes, max_bytes)
    elif not problem.loss.is_quadratic and output_count * factor_bytes <= sizes.MAX_HESSIAN_BYTES:
        factor_bytes *= output_count
    vector_bytes = 512 * output_count * variable_count
    return max(factor_bytes + vector_bytes, MAX_SOLVER_BYTES / MAX_SOLVER_COUNT)
