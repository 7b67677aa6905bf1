"""End a fit when the loss on the validation rows stops decreasing."""

from dataclasses import replace

import numpy as np

from distlearn.engine.training_data import TrainingData
from distlearn.linear.problem import LinearObjective, LinearProblem, Penalty
from distlearn.solvers.base import FitReport
from distlearn.solvers.convergence import CostHistory
from distlearn.utils.types import FloatArray

MIN_RELATIVE_IMPROVEMENT = 1e-4


class EarlyStopping:
    """Records validation losses, and keeps the parameters with the lowest."""

    def __init__(self, problem: LinearProblem, data: TrainingData, n_iter_no_change: int) -> None:
        assert data.validation_engine
        unpenalized, rows = replace(problem, penalty=Penalty(), summary=None), data.sample.rows
        balanced = unpenalized.balance_terms(rows, unpenalized.fit_constant(rows))
        self.objective = LinearObjective(balanced, data.validation_engine)
        self.n_iter_no_change = n_iter_no_change
        self.losses: list[float] = []
        self.history = CostHistory()

    def record_loss(self, parameters: FloatArray) -> bool:
        """Return whether `parameters` are the best so far."""
        (loss,), _, weight_sum = self.objective.evaluate_points([parameters])
        if not weight_sum:
            raise ValueError("No rows were held out. Raise validation_fraction or add rows.")
        if is_best := bool(loss < self.history.best):
            self.best_parameters = parameters
        self.losses.append(float(loss))
        self.history.add_cost(loss)
        return is_best

    @property
    def has_plateaued(self) -> bool:
        history, lags = self.history, range(self.n_iter_no_change)
        improvement = max(history.compute_improvement(1, lag) for lag in lags)
        return bool(history) and improvement <= MIN_RELATIVE_IMPROVEMENT * history.best

    def update_report(self, report: FitReport) -> FitReport:
        converged = report.converged or self.has_plateaued
        return report._replace(converged=converged, validation_losses=np.array(self.losses))
