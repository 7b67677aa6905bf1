"""The running minimum from which plateaus are detected."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distlearn.solvers.convergence import PLATEAU_LENGTH, CostHistory


def build_history(costs):
    history = CostHistory()
    for cost in costs:
        history.add_cost(cost)
    return history


@given(st.lists(st.floats(-1e6, 1e6), max_size=30), st.integers(1, 8), st.integers(0, 8))
def test_improvement_is_decrease_of_running_minimum(costs, window, lag):
    history, stop = build_history(costs), len(costs) - lag
    expected = min(costs[: stop - window]) - min(costs[:stop]) if stop > window else math.inf
    assert len(history) == len(costs)
    assert history.best == min(costs, default=math.inf)
    assert history.compute_improvement(window, lag) == expected


def test_nan_cost_is_ignored():
    assert build_history([3.0, math.nan, 2.0, math.nan]).minima == [3, 3, 2, 2]


@given(st.floats(0.3, 0.98), st.integers(PLATEAU_LENGTH + 1, 60))
def test_extrapolation_bounds_remainder_of_geometric_sequence(ratio, length):
    costs = ratio ** np.arange(length)
    assert costs[-1] * (1 - 1e-9) <= build_history(costs).extrapolate_improvement() < math.inf


@pytest.mark.parametrize("length", [0, PLATEAU_LENGTH, PLATEAU_LENGTH + 1, 100])
def test_constant_costs_are_plateau_after_minimum_length(length):
    expected = 0 if length > PLATEAU_LENGTH else math.inf
    assert build_history([1.0] * length).extrapolate_improvement() == expected
