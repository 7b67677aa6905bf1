"""A fitted linear model, and the interface of the solvers that produce one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.training_data import TrainingData
from distlearn.features.operator import FeatureOperator
from distlearn.linalg.moments import HessianMoments
from distlearn.linear.problem import LinearProblem, Penalty, QuadraticLossSummary
from distlearn.losses import Loss
from distlearn.solvers.base import FitReport
from distlearn.utils.types import Callback, FloatArray


class SampleWeightStatistics(NamedTuple):
    """Of the rows with a positive weight."""

    row_count: int
    weight_sum: float
    max_weight: float

    @classmethod
    def from_block(cls, block: Block) -> SampleWeightStatistics:
        weight = block.sample_weight
        return cls(int(np.count_nonzero(weight)), weight.sum(), weight.max(initial=0))

    def merge_statistics(self, other: SampleWeightStatistics) -> SampleWeightStatistics:
        sums = self.row_count + other.row_count, self.weight_sum + other.weight_sum
        return SampleWeightStatistics(*sums, max(self.max_weight, other.max_weight))

    @property
    def mean_weight(self) -> float:
        return self.weight_sum / self.row_count

    @property
    def imbalance(self) -> float:
        return self.max_weight / self.mean_weight


class SGDProgress(NamedTuple):
    """The state from which the SGD estimators' solvers continue."""

    last_iterate: FloatArray
    is_averaged: bool  # whether the model's parameters are an average
    t: int  # one more than the number of steps
    eta0: float
    weight_statistics: SampleWeightStatistics | None = None  # only with `batch_size=1`


@dataclass(frozen=True, eq=False)
class FittedLinearModel:
    transformer: Any
    operator: FeatureOperator
    loss: Loss
    alpha: float
    penalty: Penalty
    parameters: FloatArray
    summary: QuadraticLossSummary  # of all rows seen so far
    report: FitReport
    sgd_progress: SGDProgress | None = None


class LinearSolution(NamedTuple):
    operator: FeatureOperator  # the problem's, unless the solver standardized the features anew
    parameters: FloatArray
    last_iterate: FloatArray
    cost: float
    report: FitReport
    # Those of the last preconditioner, if it has any. None if later batches need no summary.
    hessians: list[HessianMoments] | None
    sgd_progress: SGDProgress | None = None


class LinearSolver(ABC):
    """Minimizes a linear problem on all training rows."""

    is_direct = False  # whether it must form the normal equations
    is_exact = False  # whether those would give the same model

    @abstractmethod
    def solve(
        self,
        problem: LinearProblem,
        data: TrainingData,
        previous: FittedLinearModel | None,
        callback: Callback,
    ) -> LinearSolution:
        """Continue from `previous` if it is given. `callback` receives each round's history."""
