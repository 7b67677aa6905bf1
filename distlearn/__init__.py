"""Accurate models on data too big for memory or for one machine."""

lazy import distlearn.plots as plots
lazy from distlearn.estimators.lvq.models import GLVQ, GMLVQ, LGMLVQ
lazy from distlearn.estimators.random_feature import RandomFeatureClassifier, RandomFeatureRegressor
lazy from distlearn.estimators.sgd import SGDClassifier, SGDRegressor
lazy from distlearn.feature_learning import AdaptiveFourier
lazy from distlearn.features.fourier import RandomFourier, StructuredFourier
lazy from distlearn.features.nystroem import Nystroem
lazy from distlearn.io.tables import read_table
lazy from distlearn.io.zarr.reading import read_zarr
lazy from distlearn.io.zarr.writing import write_zarr
lazy from distlearn.migrations import migrate_pickle
lazy from distlearn.model_selection.evaluation import evaluate_model
lazy from distlearn.model_selection.search import StreamingSearch
lazy from distlearn.persistence import load, save
lazy from distlearn.solvers.averaged_sgd import AveragedSGD
lazy from distlearn.solvers.chunk_objective import ChunkObjective
lazy from distlearn.solvers.direct import Direct
lazy from distlearn.solvers.lbfgs import LBFGS
lazy from distlearn.solvers.waypoint import WaypointGradientDescent

__all__ = [
    "GLVQ",
    "GMLVQ",
    "LBFGS",
    "LGMLVQ",
    "AdaptiveFourier",
    "AveragedSGD",
    "ChunkObjective",
    "Direct",
    "Nystroem",
    "RandomFeatureClassifier",
    "RandomFeatureRegressor",
    "RandomFourier",
    "SGDClassifier",
    "SGDRegressor",
    "StreamingSearch",
    "StructuredFourier",
    "WaypointGradientDescent",
    "evaluate_model",
    "load",
    "migrate_pickle",
    "plots",
    "read_table",
    "read_zarr",
    "save",
    "write_zarr",
]
