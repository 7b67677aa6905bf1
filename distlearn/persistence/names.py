"""The type names in model files and pickles, and the class of each.

Stored models depend on every name here, and on the parameters, fitted attributes and fields of
these classes. Modules may move. A renamed record, field or attribute needs a migration.
"""

import pkgutil
from typing import Any

from sklearn.frozen import FrozenEstimator

from distlearn.backends import specs
from distlearn.estimators.lvq.models import GLVQ, GMLVQ, LGMLVQ
from distlearn.estimators.partial_fit import Reservoir
from distlearn.estimators.random_feature import RandomFeatureClassifier, RandomFeatureRegressor
from distlearn.estimators.reservoir import SampledRows
from distlearn.estimators.sgd import SGDClassifier, SGDRegressor
from distlearn.feature_learning import AdaptiveFourier, encoder
from distlearn.feature_learning.crosses import CellTable, Cross
from distlearn.feature_learning.embedding_operator import EmbeddingOperator
from distlearn.feature_learning.warp import Columns, Tables, Warp
from distlearn.feature_learning.waves import Waves
from distlearn.features import wrappers
from distlearn.features.fourier import RandomFourier, StructuredFourier
from distlearn.features.fused import FusedOperator
from distlearn.features.nystroem import Nystroem
from distlearn.inspection.noise_scale import NoiseScale
from distlearn.inspection.uncertainty import NoiseModel, OutputNoise, TrainingRange
from distlearn.linalg.compression import CompressedHessians
from distlearn.linalg.moments import HessianMoments
from distlearn.linear.model import FittedLinearModel, SampleWeightStatistics, SGDProgress
from distlearn.linear.problem import Penalty, QuadraticLossSummary
from distlearn.losses import ALL_LOSSES
from distlearn.lvq.model import ColumnStatistics, LVQStructure
from distlearn.model_selection.search import StreamingSearch
from distlearn.schema.categories import CategoricalColumn
from distlearn.schema.schema import Schema
from distlearn.solvers.averaged_sgd import AveragedSGD
from distlearn.solvers.base import FitReport
from distlearn.solvers.direct import Direct
from distlearn.solvers.lbfgs import LBFGS
from distlearn.solvers.waypoint import WaypointGradientDescent

# Stored as their parameters, their public fitted attributes and their STATE.
ESTIMATORS: dict[str, Any] = {
    "RandomFeatureRegressor": RandomFeatureRegressor,
    "RandomFeatureClassifier": RandomFeatureClassifier,
    "SGDRegressor": SGDRegressor,
    "SGDClassifier": SGDClassifier,
    "GLVQ": GLVQ,
    "GMLVQ": GMLVQ,
    "LGMLVQ": LGMLVQ,
    "StreamingSearch": StreamingSearch,
    "RandomFourier": RandomFourier,
    "AdaptiveFourier": AdaptiveFourier,
    "StructuredFourier": StructuredFourier,
    "Nystroem": Nystroem,
    "AveragedSGD": AveragedSGD,
    "WaypointGradientDescent": WaypointGradientDescent,
    "LBFGS": LBFGS,
    "Direct": Direct,
    "sklearn.FrozenEstimator": FrozenEstimator,
}
# Likewise, but imported only for a file that has one, since their module is slow to import.
KERNEL_APPROXIMATIONS = {
    "sklearn.RBFSampler": "sklearn.kernel_approximation.RBFSampler",
    "sklearn.Nystroem": "sklearn.kernel_approximation.Nystroem",
}

# The private attributes that cannot be derived from the public ones.
STATE = {
    "model": "_model",
    "noise": "_noise",
    "column_quantiles": "_column_quantiles",
    "n_features_out": "_n_features_out",
    "output": "_sklearn_output_config",
}

# Stored as their fields.
RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *ALL_LOSSES,
        *(specs.FourierSpec, specs.RBFSpec, specs.HadamardSpec, specs.PiecewiseFourierSpec),
        *(FusedOperator, wrappers.TransformerOperator, wrappers.PreprocessedOperator),
        *(wrappers.LinearMapOperator, wrappers.AugmentedOperator, wrappers.StandardizedOperator),
        *(FittedLinearModel, Penalty, QuadraticLossSummary, HessianMoments, FitReport),
        *(SGDProgress, SampleWeightStatistics, CompressedHessians),
        *(NoiseModel, OutputNoise, NoiseScale, TrainingRange),
        *(Schema, CategoricalColumn, Reservoir, SampledRows),
        *(EmbeddingOperator, encoder.InputEncoder, encoder.Variables, encoder.Standardizer),
        *(encoder.EmbeddingTables, CellTable, Cross, wrappers.ConcatenatedOperator),
        wrappers.PredictionOperator,
        *(Warp, Columns, Tables, Waves),
        *(LVQStructure, ColumnStatistics, specs.MarginSpec),
    )
}

_NAMES = {key: name for name, key in (ESTIMATORS | KERNEL_APPROXIMATIONS | RECORDS).items()}


def get_type_name(value: Any) -> str | None:
    cls = type(value)
    return _NAMES.get(cls) or _NAMES.get(f"{cls.__module__}.{cls.__qualname__}")


def get_estimator_class(name: str) -> Any:
    return ESTIMATORS.get(name) or pkgutil.resolve_name(KERNEL_APPROXIMATIONS[name])
