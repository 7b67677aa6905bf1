"""Small estimators and searches."""

import numpy as np

import distlearn as dl

ALPHAS = {"alpha": [1e-4, 1e-2, 1.0]}


def make_regressor(feature_count=24, **parameters):
    parameters = {"alpha": 1e-3, "random_state": 0, **parameters}
    return dl.RandomFeatureRegressor(dl.RandomFourier(feature_count, gamma=0.2), **parameters)


def make_classifier(feature_count=24, **parameters):
    parameters = {"alpha": 1e-3, "random_state": 0, **parameters}
    return dl.RandomFeatureClassifier(dl.RandomFourier(feature_count, gamma=0.2), **parameters)


def make_search(estimator, grid=ALPHAS, **parameters):
    return dl.StreamingSearch(estimator, grid, **{"cv": 3, "random_state": 0, **parameters})


def get_split_scores(fitted):
    return np.array([fitted.cv_results_[f"split{i}_test_score"] for i in range(fitted.n_splits_)])
