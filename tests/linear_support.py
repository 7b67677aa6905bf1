"""Reference implementations of the linear objectives, and solvers independent of distlearn's."""

import warnings

import numpy as np
from scipy import optimize, sparse, special
from sklearn.base import is_classifier
from sklearn.linear_model import (
    ElasticNet,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    TweedieRegressor,
)
from threadpoolctl import threadpool_limits

from distlearn import RandomFeatureClassifier, RandomFeatureRegressor, RandomFourier

NONSMOOTH_LOSSES = ("hinge", "quantile")
ITERATIVE_SOLVERS = ["sgd", "wgd", "lbfgs"]


def make_regressor(n_components=32, **parameters):
    defaults = {"transformer": RandomFourier(n_components), "alpha": 1e-4, "random_state": 0}
    return RandomFeatureRegressor(**defaults | parameters)


def make_classifier(n_components=32, **parameters):
    defaults = {"transformer": RandomFourier(n_components), "alpha": 1e-4, "random_state": 0}
    return RandomFeatureClassifier(**defaults | parameters)


def compute_features(model, X):
    Z = X if model.transformer_ == "passthrough" else model.transformer_.transform(X)
    return np.asarray(Z.toarray() if sparse.issparse(Z) else Z, float)


def encode_targets(model, y):
    if not is_classifier(model):
        return y
    classes = model.classes_ if len(model.classes_) > 2 else model.classes_[1:]
    return np.where(y[:, None] == classes, 1.0, -1.0)


def compute_pointwise_loss(model, raw_prediction, y, smoothing=1e-300):
    """Return losses and gradients as (row, output). `|x|` is smoothed to `hypot(x, smoothing)`."""
    y = encode_targets(model, y).reshape(raw_prediction.shape)
    error, violation = raw_prediction - y, 1 - y * raw_prediction
    match model.loss:
        case "squared":
            return error**2 / 2, error
        case "huber":
            return special.huber(model.epsilon_, error), error.clip(-model.epsilon_, model.epsilon_)
        case "quantile":
            magnitude, asymmetry = np.hypot(error, smoothing), 0.5 - model.quantile
            return magnitude / 2 + asymmetry * error, error / magnitude / 2 + asymmetry
        case "poisson":
            return special.kl_div(y, np.exp(raw_prediction)), np.exp(raw_prediction) - y
        case "gamma":
            ratio = y * np.exp(-raw_prediction)
            return ratio - np.log(ratio) - 1, 1 - ratio
        case "tweedie":
            a, b, mean = 1 - model.power, 2 - model.power, np.exp(raw_prediction)
            return y**b / (a * b) - y * mean**a / a + mean**b / b, (mean - y) * mean**a
        case "logistic" if raw_prediction.shape[1] > 1:
            log_probabilities = special.log_softmax(raw_prediction, axis=1)
            return -log_probabilities * (y > 0), np.exp(log_probabilities) - (y > 0)
        case "logistic":
            return np.logaddexp(0, -y * raw_prediction), -y * special.expit(-y * raw_prediction)
        case "hinge":
            magnitude = np.hypot(violation, smoothing)
            return (magnitude + violation) / 2, -y * (violation / magnitude + 1) / 2
        case "squared_hinge":
            return violation.clip(0) ** 2, -2 * y * violation.clip(0)


class ReferenceProblem:
    """The objective that a fitted model should have minimized."""

    def __init__(self, model, X, y, sample_weight=None):
        self.model, self.Z, self.y = model, compute_features(model, X), y
        sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight
        self.normalized_weights = sample_weight / sample_weight.sum()
        self.l1, self.l2 = model.alpha_ * model.l1_ratio, model.alpha_ * (1 - model.l1_ratio)

    def compute_cost(self, model):
        return self._compute_cost_at(np.atleast_2d(model.coef_), model.intercept_)

    @threadpool_limits.wrap(1)  # BLAS threads slow down these small products
    def compute_min_cost(self):
        if self.model.loss in NONSMOOTH_LOSSES and not self.l2:
            return self._solve_linear_program()
        if baseline := self._build_baseline():
            with warnings.catch_warnings(action="ignore"):
                baseline.fit(self.Z, self.y, sample_weight=self.normalized_weights)
            return self.compute_cost(baseline)
        return self._compute_cost_at(*self._solve_with_lbfgsb())

    def _compute_cost_at(self, coef, intercept):
        losses, _ = compute_pointwise_loss(self.model, self.Z @ coef.T + intercept, self.y)
        penalty = self.l1 * np.abs(coef).sum() + self.l2 * np.sum(coef**2) / 2
        return self.normalized_weights @ losses.sum(axis=1) + penalty

    def _build_baseline(self):
        """Return the scikit-learn estimator with the same objective, or None."""
        model, alpha = self.model, self.model.alpha_
        common = {"fit_intercept": model.fit_intercept, "tol": 1e-10, "max_iter": 100_000}
        if model.loss == "squared" and not is_classifier(model):
            if self.l1:
                return ElasticNet(alpha, l1_ratio=model.l1_ratio, precompute=True, **common)
            return Ridge(alpha, **common)
        if model.loss == "logistic" and not self.l1:
            return LogisticRegression(C=1 / alpha, solver="newton-cholesky", **common)
        if model.loss == "poisson" and not self.l1:
            return PoissonRegressor(alpha=alpha, solver="newton-cholesky", **common)
        if model.loss in ("gamma", "tweedie") and not self.l1:
            power = 2 if model.loss == "gamma" else model.power
            return TweedieRegressor(power=power, alpha=alpha, solver="newton-cholesky", **common)
        return None

    def _solve_linear_program(self):
        """Return a lasso's exact minimum by duality. L-BFGS-B can stall 5% above it."""
        model, weights, cost = self.model, self.normalized_weights, 0.0
        for targets in encode_targets(model, self.y).reshape(len(weights), -1).T:
            low, high = targets.clip(max=0), targets.clip(min=0)
            if model.loss == "quantile":
                low, high = model.quantile - 1, model.quantile
            constraints = [optimize.LinearConstraint(self.Z.T / self.l1, -1, 1)]
            if model.fit_intercept:
                constraints.append(optimize.LinearConstraint(np.ones(len(weights)) / self.l1, 0, 0))
            bounds = optimize.Bounds(low * weights, high * weights)
            cost -= optimize.milp(-targets, constraints=constraints, bounds=bounds).fun
        return cost

    def _solve_with_lbfgsb(self):
        """Run SciPy's L-BFGS-B from zero. The coefficients are `variables @ basis`."""
        center = self.Z.mean(axis=0) * self.model.fit_intercept
        design = np.column_stack([self.Z - center, np.full(len(self.Z), self.model.fit_intercept)])
        is_penalized = np.arange(design.shape[1]) < len(center)
        if self.l1:  # the L1 penalty is linear in the positive and negative parts
            basis, bounds = np.kron([[1], [-1]], np.eye(design.shape[1])), optimize.Bounds(0)
        else:  # whitening saves most iterations
            variances, axes = np.linalg.eigh((self.normalized_weights * design.T) @ design)
            variances = np.maximum(variances + self.l2, 1e-12 * variances.max())
            basis, bounds = (axes / np.sqrt(variances)).T, None
        l1_gradient = self.l1 * np.abs(basis) @ is_penalized

        def compute_cost_and_gradient(variables, smoothing):
            variables = variables.reshape(-1, len(basis))
            coef = variables @ basis
            losses, gradients = compute_pointwise_loss(
                self.model, design @ coef.T, self.y, smoothing
            )
            l2_gradient = self.l2 * coef * is_penalized
            penalty = np.sum(l1_gradient * variables) + np.sum(l2_gradient * coef) / 2
            gradient = (self.normalized_weights * gradients.T) @ design + l2_gradient
            cost = self.normalized_weights @ losses.sum(axis=1) + penalty
            return cost, (gradient @ basis.T + l1_gradient).ravel()

        variables = np.zeros(np.size(self.model.intercept_) * len(basis))
        for smoothing in [0.1, 0.01, 0.001] if self.model.loss in NONSMOOTH_LOSSES else [0, 0, 0]:
            variables = optimize.minimize(
                compute_cost_and_gradient,
                variables,
                args=(smoothing,),
                method="L-BFGS-B",
                jac=True,
                bounds=bounds,
                options={"ftol": 1e-13, "gtol": 1e-10, "maxcor": 30},
            ).x
        coef = variables.reshape(-1, len(basis)) @ basis
        return coef[:, :-1], coef[:, -1] - coef[:, :-1] @ center


def compute_suboptimality(model, X, y, sample_weight=None):
    """Return the relative excess of the model's cost over an independent solver's."""
    problem = ReferenceProblem(model, X, y, sample_weight)
    return problem.compute_cost(model) / problem.compute_min_cost() - 1


def get_max_suboptimality(model):
    return 1e-2 if model.loss in NONSMOOTH_LOSSES or model.l1_ratio else 1e-3


def assert_at_minimum(model, X, y, sample_weight=None):
    assert model.converged_
    assert abs(compute_suboptimality(model, X, y, sample_weight)) < get_max_suboptimality(model)


def shrink_driver_sample(monkeypatch):
    """Make a few thousand rows exceed the driver sample: 8 rows per feature, as in wide models."""
    monkeypatch.setattr(
        "distlearn.linear.sizes.select_hessian_sample_size",
        lambda feature_count: 8 * max(feature_count, 16),
    )
    monkeypatch.setattr("distlearn.linear.config.MIN_NONQUADRATIC_SAMPLE_ROWS", 1024)
