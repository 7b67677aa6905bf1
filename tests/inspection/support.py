"""A small regressor."""

import distlearn as dl


def make_regressor(feature_count=128, **parameters):
    parameters = {"alpha": 1e-5, "random_state": 0, **parameters}
    return dl.RandomFeatureRegressor(dl.RandomFourier(feature_count, gamma=0.2), **parameters)
