"""The LVQ kernel and objectives against a NumPy reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from distlearn.backends import cpu
from distlearn.backends.cpu import lvq
from distlearn.backends.specs import MarginSpec
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import RowSubset
from distlearn.data.values import prepare_targets
from distlearn.engine.engine import Engine
from distlearn.estimators.lvq.parameters import ACTIVATIONS
from distlearn.lvq.model import ColumnStatistics, LVQStructure
from distlearn.lvq.objective import LVQObjective, StandardizedLVQObjective

REFERENCE_ACTIVATIONS = {
    "identity": lambda s, beta: s,
    "sigmoid": lambda s, beta: special.expit(beta * s),
    "soft+": lambda s, beta: np.logaddexp(0, beta * s),
    "swish": lambda s, beta: s * special.expit(beta * s),
}
METRICS = ["euclidean", "squared", "global", "class", "prototypes"]


class Problem:
    def __init__(
        self, row_count, column_count, metric, activation, beta=2.0, dtype="float64", seed=0
    ):
        rng = self.rng = np.random.default_rng(seed)
        labels = np.repeat([0, 1, 2], rng.integers(1, 4, 3))
        matrix_indices = {"class": labels, "prototypes": np.arange(len(labels))}.get(
            metric, 0 * labels
        )
        has_matrices = metric in METRICS[2:]
        shape = (matrix_indices[-1] + 1, rng.integers(column_count) + 1) if has_matrices else (0, 0)
        margin = MarginSpec(ACTIVATIONS[activation], beta, metric != "euclidean")
        deviations = rng.uniform(0.5, 2, column_count)
        columns = ColumnStatistics(
            rng.normal(size=column_count) / 4, deviations, deviations > 0, 3.0
        )
        self.structure = LVQStructure(
            labels, matrix_indices, (*shape, column_count), True, margin, columns, dtype
        )
        self.X, self.y = rng.normal(size=(row_count, column_count)), rng.integers(3, size=row_count)
        self.sample_weight = rng.uniform(0.1, 3, row_count)
        self.activation = REFERENCE_ACTIVATIONS[activation]
        self.points = rng.normal(size=(2, sum(self.structure.group_sizes)))
        engine = Engine(BlockedDataset(self.X, self.y, self.sample_weight), prepare_targets)
        self.objective_arguments = self.structure, engine, self.sample_weight.sum()

    def build_kernel_arguments(self):
        spec = self.structure.to_spec(*self.structure.split_variables(self.points))
        return spec, self.structure.margin, self.X, self.y, self.sample_weight, 1.0

    def compute_cost(self, point):
        structure = self.structure
        prototypes, omegas = structure.split_variables(point)
        differences = self.X[:, None] - prototypes
        if omegas.size:
            differences = np.einsum("jkc,ijc->ijk", omegas[structure.matrix_indices], differences)
        distances = np.linalg.norm(differences, axis=2) ** (1 + structure.margin.squared)
        is_correct = self.y[:, None] == structure.labels
        correct, incorrect = (
            np.where(mask, distances, np.inf).min(axis=1) for mask in (is_correct, ~is_correct)
        )
        return self.sample_weight @ self.activation(
            (correct - incorrect) / (correct + incorrect), structure.margin.beta
        )


@pytest.mark.parametrize("is_standardized", [False, True])
@given(
    row_count=st.sampled_from([1, 63, 64, 65, 200]),
    column_count=st.sampled_from([1, 3, 16, 17, 70]),
    metric=st.sampled_from(METRICS),
    activation=st.sampled_from(list(REFERENCE_ACTIVATIONS)),
    seed=st.integers(0, 1000),
)
def test_costs_and_gradients_match_reference(is_standardized, **shape):
    problem = Problem(**shape)
    objective = LVQObjective(*problem.objective_arguments)
    if is_standardized:
        objective = StandardizedLVQObjective(*problem.objective_arguments, problem.points[0])

    def compute_cost(point):
        return problem.compute_cost(objective.to_parameters(point))

    costs, gradients, _ = objective.evaluate_points(problem.points)
    for point, cost, gradient in zip(problem.points, costs, gradients, strict=True):
        assert cost == pytest.approx(compute_cost(point), rel=1e-11, abs=1e-11)
        direction = problem.rng.normal(size=len(point))
        derivative = (
            compute_cost(point + 1e-7 * direction) - compute_cost(point - 1e-7 * direction)
        ) / 2e-7
        assert gradient @ direction == pytest.approx(derivative, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("metric", METRICS)
def test_float32_agrees_with_float64_over_several_partial_sums(metric):
    single, double = (
        LVQObjective(*problem.objective_arguments).evaluate_points(problem.points)
        for problem in (
            Problem(40_000, 5, metric, "soft+", dtype=t) for t in ("float32", "float64")
        )
    )
    np.testing.assert_allclose(single.costs, double.costs, rtol=1e-6)
    error = np.linalg.norm(single.gradients - double.gradients)
    assert error < 1e-3 * np.linalg.norm(double.gradients)


@pytest.mark.parametrize("activation", REFERENCE_ACTIVATIONS)
def test_steep_activation_does_not_overflow(activation):
    problem = Problem(100, 3, "global", activation, beta=1e4, dtype="float32")
    costs, gradients, _ = LVQObjective(*problem.objective_arguments).evaluate_points(problem.points)
    assert costs[0] == pytest.approx(problem.compute_cost(problem.points[0]), rel=1e-4)
    assert np.isfinite(gradients).all()


def test_equal_candidates_give_identical_results():
    problem = Problem(300, 7, "class", "sigmoid", dtype="float32")
    costs, gradients, _ = LVQObjective(*problem.objective_arguments).evaluate_points(
        problem.points[[0, 0]]
    )
    assert costs[0] == costs[1]
    np.testing.assert_array_equal(*gradients)


def test_batch_estimates_the_sum_over_all_rows():
    problem = Problem(20_000, 3, "squared", "sigmoid")
    costs, _, weight = LVQObjective(*problem.objective_arguments).evaluate_points(
        problem.points, RowSubset(0, 0.25)
    )
    assert weight == pytest.approx(problem.sample_weight.sum() / 4, rel=0.05)
    assert costs[0] == pytest.approx(problem.compute_cost(problem.points[0]), rel=0.05)


@pytest.mark.parametrize("metric", ["squared", "class"])
def test_parameters_and_sums_are_independent_of_worker_padding(monkeypatch, metric):
    spec, *arguments = Problem(100, 5, metric, "sigmoid").build_kernel_arguments()
    expected = cpu.compute_lvq_sums(spec, *arguments)
    assert spec.prototypes.shape[-1] == spec.omegas.shape[-1] == 5
    assert [array.shape for array in expected] == [(2,), spec.prototypes.shape, spec.omegas.shape]

    monkeypatch.setattr(lvq, "SHORT_VECTOR_BYTES", 2 * lvq.SHORT_VECTOR_BYTES)
    for pair in zip(cpu.compute_lvq_sums(spec, *arguments), expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
