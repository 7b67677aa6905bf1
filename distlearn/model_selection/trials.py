"""The points of the grid, and their fits in each fold."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from sklearn.base import clone
lazy from dask.tokenize import tokenize

from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import draw_seed
from distlearn.engine.driver_sample import DriverSample
from distlearn.engine.engine import Engine
from distlearn.engine.training_data import TrainingData, split_holdout
from distlearn.estimators.linear import LinearEstimator, build_linear_config, resolve_transformer
from distlearn.feature_learning import AdaptiveFourier
from distlearn.features.adapters import select_schema_source
from distlearn.linear.config import LinearConfig
from distlearn.linear.problem import LinearProblem
from distlearn.linear.sizes import has_dense_hessian
from distlearn.model_selection.folds import Fold
from distlearn.schema.inference import SchemaSource


class Candidate:
    """The estimator at one point of the grid, seeded and validated."""

    def __init__(self, estimator: LinearEstimator, params: dict[str, Any], seed: int) -> None:
        self.estimator = estimator = clone(estimator)
        if any(name.startswith("transformer__") for name in params):
            estimator.set_params(transformer=resolve_transformer(estimator.transformer))
        estimator.set_params(**clone(params, safe=False))
        self.seed = seed if estimator.random_state is None else draw_seed(estimator.random_state)
        self.config = config = build_linear_config(estimator.set_params(random_state=self.seed))
        if estimator.checkpoint is not None:
            raise ValueError("Give the checkpoint to StreamingSearch, not to its estimator.")
        is_supervised = isinstance(config.features.transformer, AdaptiveFourier)
        self.features_key = tokenize(
            vars(config.features), self.seed, is_supervised and config.loss
        )  # equal keys share features

    def get_targets_key(self, dataset: BlockedDataset) -> str:
        """Candidates with equal keys share prepared blocks, which absorb any offset."""
        loss = self.config.loss
        power = loss.power if loss.has_log_link and dataset.offset is not None else None
        return tokenize(self.config.class_weight, loss.targets_key, power)

    def select_schema(self, attributes: dict[str, Any]) -> SchemaSource:
        transformer = self.config.features.transformer
        return select_schema_source(transformer, self.estimator.categorical_features, attributes)

    def adapt_fold(self, fold: Fold, sample: DriverSample) -> tuple[Fold, DriverSample]:
        """Return `fold` and its `sample` without the rows that early stopping holds out."""
        if not (fraction := self.config.validation_fraction):
            return fold, sample
        held_out, kept = split_holdout(sample, fraction, self.seed)
        return fold.hold_out_rows(held_out, kept), sample.select_rows(kept)


@dataclass(eq=False)
class Trial:
    """One candidate in one fold, and its outcome."""

    config: LinearConfig
    fold: Fold
    data: TrainingData
    problem: LinearProblem
    parameters: Any = None
    converged: bool = True
    divergence: FloatingPointError | None = None
    score: float | None = None
    missing_classes: dict[str, list[Any]] = field(default_factory=dict)  # by the fold's part

    @property
    def is_exact(self) -> bool:
        """Whether the normal equations give the minimum at which the estimator would end."""
        problem = self.problem
        if self.fold.early_stopping or problem.operator.is_sparse or not has_dense_hessian(problem):
            return False
        return problem.loss.is_quadratic and self.config.solver.is_exact

    def run_solver(self, engine: Engine) -> None:
        """Run the estimator's solver on the fold's subsets of `engine`'s rows."""
        training, held_out = engine.select_rows(self.fold.training), self.fold.early_stopping
        validation = engine.select_rows(held_out) if held_out else None
        data = replace(self.data, engine=training, validation_engine=validation)
        try:
            solution = self.config.solver.solve(self.problem, data, None, lambda state: None)
        except FloatingPointError as error:  # a search may include step sizes that diverge
            self.divergence, self.score = error.with_traceback(None), math.nan
            return
        self.problem = replace(self.problem, operator=solution.operator)
        self.parameters = solution.parameters
        self.converged = solution.report.converged or solution.report.interrupted
