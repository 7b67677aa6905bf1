"""Plots of fitted models."""

from importlib.util import find_spec

if not find_spec("matplotlib"):
    raise ImportError('Plots need matplotlib: pip install "distlearn[plots]".')

from distlearn.plots.columns import importances, projection, relevances
from distlearn.plots.predictions import calibration, partial_dependence
from distlearn.plots.training import convergence, validation_curve

__all__ = [
    "calibration",
    "convergence",
    "importances",
    "partial_dependence",
    "projection",
    "relevances",
    "validation_curve",
]
