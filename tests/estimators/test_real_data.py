"""The solvers at full size, from Zarr, on two workers.

DISTLEARN_DATA names a directory with flights.npz and protein.npz, each with X_train and y_train.
"""

import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from scipy import linalg
from sklearn.frozen import FrozenEstimator

import distlearn as dl
from tests.linear_support import compute_features, make_regressor
from tests.support import make_nonlinear_regression

pytestmark = pytest.mark.slow


class ExactRidge:
    """The normal equations in float64, summed tile by tile."""

    def __init__(self, model, X, y):
        self.alpha, self.offset, self.moments = model.alpha, y.mean(), 0
        for start in range(0, len(y), 8192):
            rows = slice(start, start + 8192)
            Z = compute_features(model, X[rows].astype(float))
            tile = np.column_stack([Z, np.ones(len(Z)), y[rows] - self.offset])
            self.moments += tile.T @ tile / len(y)
        ridge = np.diag(np.append(np.full(Z.shape[1], self.alpha), 0))
        solution = linalg.solve(
            self.moments[:-1, :-1] + ridge, self.moments[-1, :-1], assume_a="pos"
        )
        self.min_cost = self.compute_cost(solution[:-1], solution[-1])

    def compute_cost(self, coef, intercept):
        residual = np.append(coef, [intercept, -1])
        return (residual @ self.moments @ residual + self.alpha * coef @ coef) / 2

    def compute_suboptimality(self, model, shift=0):
        cost = self.compute_cost(model.coef_, model.intercept_ - shift - self.offset)
        return cost / self.min_cost - 1


def write_and_open_arrays(directory, **arrays):
    for name, array in arrays.items():
        dl.write_zarr(da.from_array(array, {0: 20_000}), directory / f"{name}.zarr")
    return [dl.read_zarr(directory / f"{name}.zarr") for name in arrays]


def build_model_and_reference(X, y, feature_count, alpha):
    transformer = dl.RandomFourier(feature_count, random_state=0).fit(X)
    model = make_regressor(transformer=FrozenEstimator(transformer), alpha=alpha).fit(X[:9], y[:9])
    return model, ExactRidge(model, X, y)


@pytest.fixture(scope="module", params=["protein", "flights"])
def real_problem(request):
    if not (directory := os.environ.get("DISTLEARN_DATA")):
        pytest.skip("DISTLEARN_DATA is not set")
    with np.load(Path(directory) / f"{request.param}.npz") as data:
        X, y = data["X_train"], data["y_train"].astype(float)
    return X, y, *build_model_and_reference(X, y, 1024, alpha=1e-7)


@pytest.mark.parametrize("solver", ["sgd", "wgd"])
@pytest.mark.parametrize("variant", ["shuffled", "sorted", "shifted"])
def test_solver_reaches_minimum_on_real_data(real_problem, variant, solver, client, tmp_path):
    X, y, model, exact = real_problem
    rows = np.argsort(y) if variant == "sorted" else slice(None)
    shift = 1e6 * (variant == "shifted")
    lazy = write_and_open_arrays(tmp_path, X=X[rows], y=y[rows] + shift)
    suboptimality = exact.compute_suboptimality(model.set_params(solver=solver).fit(*lazy), shift)
    print(f"{variant}, {solver}: suboptimality {suboptimality:.1e} in {model.n_passes_:g} passes")
    assert model.converged_
    assert suboptimality < 1e-3


def test_solvers_converge_in_few_passes_on_two_million_rows(client, tmp_path):
    X, y = make_nonlinear_regression(2_000_000, column_count=8)
    model, exact = build_model_and_reference(X, y, 256, alpha=1e-7)
    lazy = write_and_open_arrays(tmp_path, X=X, y=y)
    for solver, max_pass_count in {"sgd": 2, "wgd": 15}.items():
        suboptimality = exact.compute_suboptimality(model.set_params(solver=solver).fit(*lazy))
        print(f"2M, {solver}: suboptimality {suboptimality:.1e} in {model.n_passes_:g} passes")
        assert model.converged_
        assert suboptimality < 1e-3
        assert model.n_passes_ <= max_pass_count
