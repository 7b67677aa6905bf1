"""Run `Solver`s on a linear problem, from the sample's solution and with its preconditioner."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.training_data import TrainingData, subsample_block
from distlearn.linalg.factors import DiagonalFactor
from distlearn.linear import sizes
from distlearn.linear.active_set import add_active_set_stage
from distlearn.linear.early_stopping import EarlyStopping
from distlearn.linear.hessian import build_preconditioner
from distlearn.linear.hidden_descent import find_hidden_descent
from distlearn.linear.initialization import initialize_parameters, solve_sample_least_squares
from distlearn.linear.least_squares import LeastSquaresObjective
from distlearn.linear.model import FittedLinearModel, LinearSolution, LinearSolver
from distlearn.linear.preconditioner import PreconditionedObjective
from distlearn.linear.problem import BALANCING_ROWS, COST_RESOLUTION, LinearObjective, LinearProblem
from distlearn.linear.solver_selection import select_solvers
from distlearn.linear.whitener import Whitener
from distlearn.solvers.base import FitReport, Solver, SolverResult
from distlearn.solvers.direct import Direct
from distlearn.solvers.registry import seed_solver
from distlearn.utils.reporting import logger
from distlearn.utils.types import Callback, FloatArray

# A stage that multiplies the sample's cost by more than this has diverged, and is undone.
DIVERGENCE_RATIO = 100
# A diagonal preconditioner ignores correlations, so some directions have this little curvature.
DIAGONAL_CURVATURE_RATIO = 1e-3
# A fit has not converged if a step that its preconditioner hid gains this fraction of the cost.
MAX_HIDDEN_IMPROVEMENT = 1e-2
# Of the prior that keeps the intercept finite for a batch that lacks a class or any count.
INTERCEPT_PRIOR_VARIANCE = 25

type StageObjective = LinearObjective | PreconditionedObjective


@dataclass(frozen=True)
class BatchSolver(LinearSolver):
    """Rounds on batches or on all rows, by `solver`. With None, the fastest ones are selected."""

    solver: Solver | None
    n_iter_no_change: int

    @property
    def is_direct(self) -> bool:  # type: ignore[override]
        return isinstance(self.solver, Direct)

    @property
    def is_exact(self) -> bool:  # type: ignore[override]
        return isinstance(self.solver, Direct | None)

    def solve(
        self,
        problem: LinearProblem,
        data: TrainingData,
        previous: FittedLinearModel | None,
        callback: Callback,
    ) -> LinearSolution:
        if data.is_partial and not (problem.loss.is_quadratic or problem.loss.is_robust):
            variance = data.engine.row_count * INTERCEPT_PRIOR_VARIANCE
            intercept = problem.penalty.intercept + (1 - problem.summary_fraction) / variance
            problem = replace(problem, penalty=problem.penalty._replace(intercept=intercept))
        start = problem.constrain_intercept(previous.parameters) if previous else None
        run = _StagedRun(problem, data, callback, self.n_iter_no_change)
        result = run.run_stages(self.solver and seed_solver(self.solver, data.seed), start)
        parameters = result.variables
        report = FitReport(run.history, run.pass_count, result.converged, result.interrupted)
        if stopping := run.early_stopping:
            stopping.record_loss(parameters)
            parameters, report = stopping.best_parameters, stopping.update_report(report)
        hessians = [whitener.hessian for whitener in run.whiteners if whitener.hessian]
        return LinearSolution(
            problem.operator, parameters, result.last_iterate, result.fun, report, hessians
        )


class _StagedRun:
    """Runs solvers in turn, with one history and one early stopping for all."""

    def __init__(
        self, problem: LinearProblem, data: TrainingData, callback: Callback, n_iter_no_change: int
    ) -> None:
        self.problem, self.data, self.callback = problem, data, callback
        self.history: list[dict[str, Any]] = []
        self.whiteners: list[Whitener] = []  # of the last stage
        self.initial_pass_count, self.validated_pass_count = data.engine.pass_count, 0.0
        self.early_stopping = data.validation_engine and EarlyStopping(
            problem, data, n_iter_no_change
        )

    @property
    def pass_count(self) -> float:
        return round(self.data.engine.pass_count - self.initial_pass_count, 9)

    def run_stages(self, solver: Solver | None, start: FloatArray | None) -> SolverResult:
        """Return the last stage's result, with `variables` and `last_iterate` as parameters."""
        problem, sample = self.problem, self.data.sample
        plan, is_on_driver = None, False
        if problem.loss.is_quadratic:
            plan = problem.operator.plan_moments(sample.rows, problem.penalty.l2)
            is_on_driver = plan.is_well_conditioned and sizes.is_on_driver(problem, sample)
        solvers = [solver] if solver else select_solvers(problem, self.data, is_on_driver)
        if plan and isinstance(solvers[0], Direct):
            if start is not None and problem.summary:
                origin = start
            elif plan.is_well_conditioned:
                origin = problem.fit_constant(sample.rows)
            else:  # rounding degrades a fraction of the step, so the step must be short
                origin, _ = solve_sample_least_squares(problem, sample)
            driver_rows = sample.rows if is_on_driver else None
            objective = LeastSquaresObjective(problem, self.data.engine, plan, driver_rows)
            result = self._run_stage(solvers.pop(0), objective, origin.ravel())
            if result.converged or result.interrupted or not solvers:
                self.whiteners = [result.hessian] if result.hessian else []
                return result
            self.history.clear()
        return self._run_iterations(solvers, start)

    def _run_iterations(self, solvers: list[Solver], start: FloatArray | None) -> SolverResult:
        problem, sample = self.problem, self.data.sample
        cost_rows = sample.subsample_rows(sizes.COST_SAMPLE_ROWS).rows
        objective = LinearObjective(problem, self.data.engine)
        parameters, preconditioner, sample = initialize_parameters(objective, sample, start)
        objective.problem = balanced = problem.balance_terms(sample.rows, parameters)
        objective.min_cost_scale = self._compute_cost_resolution(balanced, cost_rows)
        plan = add_active_set_stage(solvers, problem, sample, parameters)
        is_diagonal = isinstance(preconditioner.whiteners[0].factor, DiagonalFactor)
        curvature_ratio = DIAGONAL_CURVATURE_RATIO if is_diagonal else 1.0
        for stage in plan.stages:
            if self.history and not problem.loss.is_quadratic:
                preconditioner = build_preconditioner(problem, sample, parameters)
            if not problem.penalty.l1:
                hidden = find_hidden_descent(balanced, sample, preconditioner, parameters)
                preconditioner = hidden.preconditioner if hidden else preconditioner
            cost = balanced.compute_cost(cost_rows, parameters, is_typical=True)
            whitened = PreconditionedObjective(objective, preconditioner, parameters, cost)
            whitened.min_curvature_ratio = curvature_ratio
            if stage.needs_whitening:
                result = self._run_stage(stage, whitened, np.zeros(parameters.size))
            else:
                result = self._run_stage(stage, objective, parameters.ravel())
            is_finished = result.interrupted or (result.converged and plan.may_stop_early)
            if is_finished or stage is plan.stages[-1]:
                break
            curvature_ratio = whitened.min_curvature_ratio
            cost = balanced.compute_cost(cost_rows, result.variables, is_typical=True)
            if cost < DIVERGENCE_RATIO * whitened.hessian_scale:
                parameters = result.variables
        self.whiteners = preconditioner.whiteners
        converged = result.converged and len(self.history) <= plan.max_converged_rounds
        if converged:
            hidden = find_hidden_descent(balanced, sample, preconditioner, result.variables)
            converged = not (hidden and hidden.improvement > MAX_HIDDEN_IMPROVEMENT)
        if balanced is not problem:  # the summary needs the cost without the terms' weights
            rows = subsample_block(sample.rows, BALANCING_ROWS)
            plain, weighted = (
                each.compute_cost(rows, result.variables) for each in (problem, balanced)
            )
            result = replace(result, fun=result.fun * plain / (weighted or 1))
        return replace(result, converged=converged)

    def _run_stage(
        self, solver: Solver, objective: StageObjective, start: FloatArray
    ) -> SolverResult:
        def record_round(state: dict[str, Any]) -> bool:
            """Return whether to stop early. The validation loss is computed once per pass."""
            variables = state.pop("variables")
            self.history.append(state | {"nit": len(self.history), "n_passes": self.pass_count})
            self.callback(self.history[-1])
            if self.early_stopping and round(self.pass_count - self.validated_pass_count, 9) >= 1:
                self.validated_pass_count = self.pass_count
                self.early_stopping.record_loss(objective.to_parameters(variables))
            return bool(self.early_stopping and self.early_stopping.has_plateaued)

        logger.debug("Running the solver %r.", solver)
        result = solver.solve(objective, start, record_round)
        logger.debug("Cost %.6g after %g passes.", result.fun, self.pass_count)
        parameters, iterate = map(objective.to_parameters, (result.variables, result.last_iterate))
        return replace(result, variables=parameters, last_iterate=iterate)

    def _compute_cost_resolution(self, problem: LinearProblem, rows: Block) -> float:
        constant = problem.fit_constant(self.data.sample.rows)
        resolution = COST_RESOLUTION * problem.compute_cost(rows, constant, is_typical=True)
        if (loss := problem.loss).has_log_link:  # a deviance is a difference of such terms
            terms = rows.y.mean(axis=0) ** (2 - loss.power) * loss.output_weight
            resolution += COST_RESOLUTION * np.mean(terms * problem.term_weights)
        return resolution
