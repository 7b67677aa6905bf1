"""The relative gap between a fitted model and a reference, in objective or in test error."""

import copy
from dataclasses import replace
from typing import Any

import joblib
import numpy as np
from scipy.special import logsumexp
from sklearn.metrics import mean_squared_error

import distlearn as dl
from benchmarks.problem import Problem

GAP_TOLERANCE = 1e-3
OPTIMUM_TOLERANCE = 1e-5
VERIFIED_ROW_COUNT, TEST_ROW_COUNT = 1000, 50_000


class ObjectiveEvaluator:
    """Evaluates coefficients on the features and penalty of `model`, which distlearn fitted.

    The losses are computed here, in float64. The raw predictions come from distlearn's kernel,
    which is fast enough to evaluate a baseline's iterates, after NumPy verifies them on a sample.
    """

    def __init__(self, problem: Problem, model: Any) -> None:
        self.dataset, self.model = problem.dataset.canonical, model
        self.X, self.y = self.dataset.load_arrays()
        self._verify_predictions()
        fourier_parameters = get_fourier_parameters(model.transformer_)
        key = joblib.hash((self.dataset.path.name, model.alpha_, *fourier_parameters))
        cache_path = self.dataset.directory / f"optimum-{key}.txt"
        if not cache_path.exists():
            cache_path.write_text(str(self._compute_objective(self._fit_optimum())))
        self.optimum = float(cache_path.read_text())

    def compute_gap(self, solution: Any) -> float:
        """`solution` has `coef_` and `intercept_`."""
        return self._compute_objective(solution) / self.optimum - 1

    def _compute_objective(self, solution: Any) -> float:
        raw, y = self._predict_raw(solution, self.X), self.y
        if not self.dataset.class_count:
            losses = (raw - y) ** 2 / 2
        elif self.dataset.class_count == 2:
            losses = np.logaddexp(0, raw) - y * raw
        else:
            true_class = np.arange(len(y)), self.model.classes_.searchsorted(y)
            losses = logsumexp(raw, axis=1) - raw[true_class]
        penalty = self.model.alpha_ / 2 * np.square(solution.coef_, dtype=float).sum()
        return float(losses.mean() + penalty)

    def _predict_raw(self, solution: Any, X: Any) -> np.ndarray:
        model = copy.copy(self.model)
        model.coef_ = np.array(solution.coef_, float).reshape(model.coef_.shape)
        model.intercept_ = np.array(solution.intercept_, float).reshape(np.shape(model.intercept_))
        return model.decision_function(X) if self.dataset.class_count else model.predict(X)

    def _verify_predictions(self) -> None:
        X, model = self.X[:VERIFIED_ROW_COUNT].astype(float), self.model
        W, c = get_fourier_parameters(model.transformer_)
        expected = (2 / len(c)) ** 0.5 * np.cos(X @ W + c) @ model.coef_.T + model.intercept_
        np.testing.assert_allclose(self._predict_raw(model, X), expected.squeeze(), atol=1e-3)

    def _fit_optimum(self) -> Any:
        solver = dl.LBFGS(tol=OPTIMUM_TOLERANCE)
        model = copy.deepcopy(self.model)
        model.set_params(warm_start=True, alpha=model.alpha_, solver=solver)
        return model.fit(self.X, self.y)


class ErrorEvaluator:
    """Evaluates any regressor by its test error, relative to that of `model`."""

    def __init__(self, problem: Problem, model: Any) -> None:
        self.X, self.y = replace(problem.dataset, seed=1).generate_rows(0, TEST_ROW_COUNT)
        self.reference_error = self.compute_error(model)

    def compute_gap(self, model: Any) -> float:
        return self.compute_error(model) / self.reference_error - 1

    def compute_error(self, model: Any) -> float:
        return mean_squared_error(self.y, model.predict(self.X))


type Evaluator = ObjectiveEvaluator | ErrorEvaluator


def get_fourier_parameters(transformer: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return W and c of the features cos(xW + c)."""
    if not hasattr(transformer, "scale_"):
        return transformer.random_weights_, transformer.random_offset_
    W = transformer.random_weights_ / transformer.scale_[:, None]
    return W, transformer.random_offset_ - transformer.mean_ @ W
