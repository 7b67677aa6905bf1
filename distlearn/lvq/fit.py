"""The whole LVQ fit."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np

from distlearn.backends.specs import MarginSpec
from distlearn.data.dataset import BlockedDataset
from distlearn.data.layout import BLOCK_BYTES
from distlearn.engine.memory import MemoryEstimate
from distlearn.engine.training_data import TrainingData
from distlearn.lvq.initialization import initialize_omegas, initialize_prototypes
from distlearn.lvq.model import ColumnStatistics, LVQStructure, check_dense, join_variables
from distlearn.lvq.objective import LVQObjective, StandardizedLVQObjective
from distlearn.solvers.base import FitReport, Solver
from distlearn.solvers.lbfgs import LBFGS
from distlearn.solvers.registry import seed_solver
from distlearn.solvers.waypoint import WaypointGradientDescent
from distlearn.utils.reporting import logger
from distlearn.utils.types import Callback, FloatArray, IntArray

SAMPLE_ROWS = 8192
# Measured copies of the variables at the peak: candidates, gradients and partial sums.
DRIVER_COPIES, TASK_COPIES = 40, 16


class RelevanceConfig(NamedTuple):
    """The matrices Ω that a model learns."""

    matrix_indices: IntArray  # of each prototype
    shape: tuple[int, int, int]
    is_normalized: bool = False
    init: Any = "identity"


class LVQConfig(NamedTuple):
    labels: IntArray  # of each prototype
    prototypes: FloatArray | None  # None starts at the class means
    relevance: RelevanceConfig
    margin: MarginSpec
    solver: Solver
    dtype: str

    def check_memory(self, dataset: BlockedDataset) -> None:
        """Refuse a model that the driver or the workers could not hold during the fit."""
        prototype_count, (matrix_count, _, column_count) = len(self.labels), self.relevance.shape
        variable_bytes = 8 * (prototype_count * column_count + math.prod(self.relevance.shape))
        copies = DRIVER_COPIES + (2 * self.solver.memory if isinstance(self.solver, LBFGS) else 0)
        lambda_bytes = 8 * matrix_count * column_count**2  # also its eigenvectors, and their copy
        estimate = MemoryEstimate(
            driver=copies * variable_bytes + 3 * lambda_bytes,
            task=4 * BLOCK_BYTES + TASK_COPIES * variable_bytes + 1024 * prototype_count,
        )
        cause = f"{prototype_count:,} prototypes of {column_count:,} columns"
        advice = "Use fewer prototypes or columns"
        if matrix_count:
            cause += f", with {matrix_count:,} relevance matrix(es),"
            advice += ", or lower relevance_n_components"
        estimate.check_memory(dataset, cause, advice)


class FittedLVQModel(NamedTuple):
    structure: LVQStructure
    prototypes: FloatArray
    omegas: FloatArray
    report: FitReport


def fit_lvq_model(data: TrainingData, config: LVQConfig, callback: Callback) -> FittedLVQModel:
    check_dense(data.sample.rows.X)
    assert data.targets.class_counts is not None
    class_weight_sums, rng = data.targets.class_counts.weights, np.random.RandomState(data.seed)
    indices, shape, is_normalized, omega_init = config.relevance
    columns = ColumnStatistics.from_rows(data.sample.rows)
    structure = LVQStructure(
        config.labels, indices, shape, is_normalized, config.margin, columns, config.dtype
    )

    is_standardized = not has_explicit_step_size(config.solver)
    prototypes = config.prototypes
    if prototypes is None:
        prototypes = initialize_prototypes(structure, data.engine, class_weight_sums, rng)
    omegas = initialize_omegas(structure, omega_init, prototypes, is_standardized, rng)
    start = join_variables(prototypes, omegas)

    solver = copy.copy(seed_solver(config.solver, data.seed))
    arguments = structure, data.engine, float(class_weight_sums.sum())
    objective = LVQObjective(*arguments)
    if is_standardized:
        objective, start = StandardizedLVQObjective(*arguments, origin=start), np.zeros_like(start)
        if isinstance(solver, WaypointGradientDescent):
            solver.set_params(step_size=1.0)
    if user_callback := solver.callback:  # it receives prototypes and matrices as `variables`
        solver.callback = lambda state: user_callback(
            state | {"variables": objective.to_parameters(state["variables"])}
        )
    logger.info("Solving for the prototypes.")
    logger.debug("Running the solver %r.", config.solver)
    result = solver.solve(objective, start, callback)

    is_interrupted = result.interrupted or getattr(solver, "tol", None) is None
    report = FitReport(result.history, result.n_passes, result.converged, is_interrupted)
    prototypes, omegas = structure.split_variables(objective.to_parameters(result.variables))
    return FittedLVQModel(structure, prototypes, omegas, report)


def has_explicit_step_size(solver: Solver) -> bool:
    """If the user gives a step size, it is in the units of X, and the fit follows sklvq's."""
    return isinstance(solver, WaypointGradientDescent) and not isinstance(solver.step_size, str)
