"""distlearn's estimators as benchmark methods."""

import functools
from typing import Any

from sklearn.frozen import FrozenEstimator

from benchmarks.methods import Callback, Method
from benchmarks.problem import Problem
from distlearn import RandomFeatureClassifier, RandomFeatureRegressor


def make_estimator(problem: Problem, **parameters: Any) -> Any:
    is_classifier = problem.dataset.class_count
    estimator_class = RandomFeatureClassifier if is_classifier else RandomFeatureRegressor
    model = estimator_class(FrozenEstimator(problem.transformer), alpha=problem.alpha)
    return model.set_params(random_state=0, verbose=False, **parameters)


def make_distlearn_method(worker_count: int = 2, **parameters: Any) -> Method:
    """Return the method that fits the problem's own features and penalty."""
    return Method("distlearn", functools.partial(_fit_estimator, **parameters), worker_count)


def _fit_estimator(problem: Problem, callback: Callback, **parameters: Any) -> None:
    callback(make_estimator(problem, **parameters).fit(*problem.dataset.open_arrays()))


def _fit_defaults(problem: Problem, callback: Callback) -> None:
    model = RandomFeatureRegressor(random_state=0, verbose=False)
    callback(model.fit(*problem.dataset.open_arrays()))


DISTLEARN_DEFAULTS = Method("distlearn", _fit_defaults, worker_count=0)
