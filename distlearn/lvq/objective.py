"""The objective of generalized learning vector quantization (Sato and Yamada)."""

import math

import numpy as np

from distlearn.backends import cpu
from distlearn.backends.specs import LVQSpec, MarginSpec
from distlearn.data.block import Block
from distlearn.data.sampling import RowSubset
from distlearn.engine.engine import Engine
from distlearn.engine.reduction import FAN_IN, LARGE_RESULT_FAN_IN, Reduction
from distlearn.lvq.model import LVQStructure, join_variables, normalize_matrices
from distlearn.solvers.objective import Evaluation, Objective, normalize_vectors
from distlearn.utils.types import FloatArray

# A standardized step of length one is this fraction of the data's radius, and of Ω.
UNIT_STEP = 0.1
# From this size, a task should not hold the results of many others at once.
LARGE_RESULT_BYTES = 2**23


class LVQObjective(Objective):
    """The weighted sum over rows of φ((d₊ − d₋)/(d₊ + d₋)), in the units of X."""

    has_discontinuous_gradient = True  # where a row's nearest prototype changes

    def __init__(self, structure: LVQStructure, engine: Engine, weight_sum: float) -> None:
        self.structure, self.engine, self.weight_sum = structure, engine, weight_sum
        self.groups, self.is_constrained = structure.group_sizes, structure.is_normalized
        self.min_cost_scale = weight_sum  # the cost has no natural zero, so tolerances are per row

    def _evaluate_points(self, points: FloatArray, batch: RowSubset) -> Evaluation:
        structure, mean_weight = self.structure, self.weight_sum / self.row_count
        prototypes, omegas = structure.split_variables(points)
        fan_in = FAN_IN if points.nbytes < LARGE_RESULT_BYTES else LARGE_RESULT_FAN_IN
        arguments = structure.to_spec(prototypes, omegas), structure.margin, mean_weight
        reduction = Reduction("lvq_sums/1", _compute_sums, fan_in=fan_in)
        sums = self.engine.reduce(reduction, *arguments, batch=batch)
        if not sums or not sums[-1]:
            return Evaluation.from_empty_batch(points)
        costs, differences, moments, batch_weight = sums
        center, radius = structure.columns.center, structure.columns.radius
        for index, omega in enumerate(omegas.swapaxes(0, 1)):
            uses_matrix = structure.matrix_indices == index
            projected = differences[:, uses_matrix] @ omega.mT
            moments[:, index] -= projected.mT @ ((prototypes[:, uses_matrix] - center) / radius)
            differences[:, uses_matrix] = projected @ omega
        gradients = join_variables(-2 / radius * differences, 2 * moments)
        factor = mean_weight * (self.weight_sum / batch_weight)
        return Evaluation(factor * costs, factor * gradients, batch_weight)

    def normalize_gradient(self, gradient: FloatArray) -> FloatArray:
        prototypes, omegas = self.structure.split_variables(gradient)
        return join_variables(normalize_vectors(prototypes), normalize_matrices(omegas))

    def project_variables(self, variables: FloatArray) -> FloatArray:
        return self._constrain_variables(variables) if self.is_constrained else variables

    def _constrain_variables(self, variables: FloatArray) -> FloatArray:
        prototypes, omegas = self.structure.split_variables(variables)
        return join_variables(prototypes, self.structure.constrain_matrices(omegas))

    def to_parameters(self, variables: FloatArray) -> FloatArray:
        """Return the prototypes and matrices that a solver's `variables` represent."""
        return variables


class StandardizedLVQObjective(LVQObjective):
    """The same cost as a function of the step from `origin`, in units that the data sets.

    Solvers then behave alike at any scale. The normalization of Ω is part of the function here,
    so it is no constraint.
    """

    def __init__(
        self, structure: LVQStructure, engine: Engine, weight_sum: float, origin: FloatArray
    ) -> None:
        super().__init__(structure, engine, weight_sum)
        self.origin, self.is_constrained = origin, False
        prototypes, omegas = structure.split_variables(origin)
        _, deviations, _, radius = structure.columns
        scales = np.full_like(deviations, radius)
        if omegas.size:  # only a learned metric can compensate for columns of different scales
            scales = deviations * math.sqrt(len(deviations))
        norms = np.linalg.norm(omegas * scales, axis=(1, 2), keepdims=True)
        self.units = UNIT_STEP * join_variables(
            np.broadcast_to(scales, prototypes.shape), np.broadcast_to(norms / scales, omegas.shape)
        )

    def to_parameters(self, variables: FloatArray) -> FloatArray:
        return self._constrain_variables(self.origin + self.units * variables)

    def _evaluate_points(self, points: FloatArray, batch: RowSubset) -> Evaluation:
        costs, gradients, weight_sum = super()._evaluate_points(self.to_parameters(points), batch)
        if self.structure.is_normalized:
            _, omegas = self.structure.split_variables(self.origin + self.units * points)
            prototype_gradients, omega_gradients = self.structure.split_variables(gradients)
            norms = np.linalg.norm(omegas, axis=(2, 3), keepdims=True)
            radial = np.sum(omega_gradients * omegas, axis=(2, 3), keepdims=True) / norms**2
            omega_gradients = (omega_gradients - radial * omegas) / norms
            gradients = join_variables(prototype_gradients, omega_gradients)
        return Evaluation(costs, self.units * gradients, weight_sum)


def _compute_sums(block: Block, spec: LVQSpec, margin: MarginSpec, mean_weight: float) -> tuple:
    weight = block.sample_weight
    sums = cpu.compute_lvq_sums(spec, margin, block.X, block.y[:, 0], weight, mean_weight)
    return *sums, weight.sum()
