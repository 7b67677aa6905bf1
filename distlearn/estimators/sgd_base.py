"""What the SGD estimators share: pyrfm's parameters and fitted attributes."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from distlearn.estimators.base import Attributes
from distlearn.estimators.linear import LinearEstimator
from distlearn.features.wrappers import StandardizedOperator
from distlearn.linalg.intercept import append_intercept
from distlearn.linear.config import LinearConfig
from distlearn.linear.model import FittedLinearModel, LinearSolver, SGDProgress
from distlearn.linear.scheduled_sgd import ScheduledSGD, SGDSolver
from distlearn.linear.sequential_sgd import SequentialSGD
from distlearn.solvers.averaged_sgd import AveragedSGD
from distlearn.utils.parameters import check_choice, check_count, check_flag, check_number
from distlearn.utils.types import FloatArray


class SGDEstimator(LinearEstimator):
    LEARNING_RATE = frozendict(constant=0, pegasos=1, inv_scaling=2, optimal=3)  # as in pyrfm
    stochastic = True
    _convergence_advice = "Raise max_iter, tol or alpha."

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        check_count("max_iter", self.max_iter)
        check_choice("batch_size", self.batch_size, ("auto", 1))
        check_choice("learning_rate", self.learning_rate, self.LEARNING_RATE)
        check_number("eta0", self.eta0, strict=True, alternatives=["auto"])
        check_number("C", self.C, strict=True)
        check_number("intercept_decay", self.intercept_decay, alternatives=[None])
        check_number("power_t", self.power_t)
        check_number("tol", self.tol, alternatives=["auto", None])
        check_flag("normalize", self.normalize)
        check_flag("fast_solver", self.fast_solver)
        AveragedSGD(average=self.average, shuffle=self.shuffle).validate_parameters()
        if self.learning_rate == "pegasos" and (self.alpha == 0 or self.l1_ratio == 1):
            raise ValueError(
                'learning_rate="pegasos" divides by the L2 penalty, '
                "so it needs alpha > 0 and l1_ratio < 1."
            )

    def _build_config(self) -> LinearConfig:
        config = super()._build_config()
        features = replace(config.features, is_fused=self.fast_solver, normalize=self.normalize)
        intercept_penalty = self.intercept_decay or 0.0
        return replace(
            config, features=features, intercept_penalty=intercept_penalty, penalty_scale=1 / self.C
        )

    def _build_solver(self) -> LinearSolver:
        solver_class = SequentialSGD if self.batch_size == 1 else ScheduledSGD
        return solver_class(
            **{field.name: getattr(self, field.name) for field in fields(SGDSolver)}
        )

    def _build_attributes(self, model: FittedLinearModel, *arguments: Any) -> Attributes:
        attributes, progress = super()._build_attributes(model, *arguments), _get_progress(model)
        average = np.zeros_like(model.parameters)
        if progress.is_averaged:
            average = model.parameters
            attributes["coef_"], attributes["intercept_"] = self._reshape_parameters(
                progress.last_iterate
            )
        attributes["coef_average_"], attributes["intercept_average_"] = self._reshape_parameters(
            average
        )
        mean, variance = (
            model.operator.matrix
            if isinstance(model.operator, StandardizedOperator)
            else (None, None)
        )
        return attributes | {
            "mean_": mean,
            "var_": variance,
            "t_": progress.t,
            "eta0_": progress.eta0,
        }

    def _reshape_parameters(self, parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        coef, intercept = super()._reshape_parameters(parameters)
        return coef[0] if len(coef) == 1 else coef, intercept

    def _get_parameters(self) -> FloatArray:
        if not _get_progress(self._model).is_averaged:
            return super()._get_parameters()
        return append_intercept(np.atleast_2d(self.coef_average_), self.intercept_average_)

    def _get_previous_model(self) -> FittedLinearModel:
        progress = _get_progress(self._model)
        fitted = {
            "batch_size": 1 if progress.weight_statistics else "auto",
            "normalize": self.mean_ is not None,
        }
        if fitted != (current := {"batch_size": self.batch_size, "normalize": self.normalize}):
            raise ValueError(f"A model fitted with {fitted} cannot continue with {current}.")
        progress = progress._replace(last_iterate=super()._get_parameters(), t=self.t_)
        return replace(super()._get_previous_model(), sgd_progress=progress)


def _get_progress(model: FittedLinearModel) -> SGDProgress:
    assert model.sgd_progress is not None
    return model.sgd_progress
