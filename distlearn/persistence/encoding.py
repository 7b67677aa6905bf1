"""Encode a model as nodes: the estimators and records of `names`, besides the plain types."""

from dataclasses import replace
from typing import Any

import numpy as np

from distlearn.estimators.base import is_fitted_name
from distlearn.feature_learning import AdaptiveFourier
from distlearn.inspection.calibration import LazyNoiseModel
from distlearn.linalg.compression import CompressedHessians
from distlearn.linear.model import FittedLinearModel
from distlearn.linear.summary import LazyHessians
from distlearn.persistence import names
from distlearn.utils.serialization import Encoder, UnsupportedTypeError

# These parameters only control a fit, so a model is worth saving without them.
OPTIONAL_PARAMETERS = ("callback", "schedule", "cv")
# For each Hessian of the default feature map: the most that is stored exactly, and the size of a
# larger one after compression, which is rank 256 for 1,536 features.
MAX_EXACT_HESSIAN_BYTES = 2**20
COMPRESSED_HESSIAN_BYTES = 3 * 2**18


class ModelEncoder(Encoder):
    def __init__(self, embed_objects: bool = False, include_reservoir: bool = True) -> None:
        super().__init__(embed_objects)
        self.include_reservoir = include_reservoir
        self.omitted_paths: list[str] = []
        # By `id`. The value is kept so that its id is not reused.
        self._encoded: dict[int, tuple[int, Any, dict[str, Any]]] = {}

    def encode_value(self, value: Any, path: str) -> Any:
        if isinstance(value, LazyNoiseModel):  # it holds training rows
            value = value.value
        elif isinstance(value, FittedLinearModel) and not self.embed_objects:
            value = _compress_summary(value)
        name = names.get_type_name(value)
        if name == "Reservoir" and not self.include_reservoir:
            return None
        if name in names.RECORDS or (
            not self.embed_objects and (name or type(value) is np.ndarray)
        ):
            return self._encode_once(value, name, path)
        if isinstance(value, LazyHessians):  # it holds training rows
            value = list(value)
        match value:
            case [str() | dict(), *_] if self.embed_objects:  # long, and without records
                return {"type": "embedded", "value": value}
        try:
            return super().encode_value(value, path)
        except UnsupportedTypeError:
            is_optional = path.replace("_", ".").rpartition(".")[2] in OPTIONAL_PARAMETERS
            if not (is_optional or hasattr(value, "rvs")):  # a search's distribution
                raise
            self.omitted_paths.append(path)
            return None

    def _encode_once(self, value: Any, name: str | None, path: str) -> dict[str, Any]:
        """Encode a record, estimator or array, or refer to the node that already holds it."""
        if id(value) in self._encoded:
            index, _, node = self._encoded[id(value)]
            node["id"] = index
            return {"type": "reference", "target": index}
        if name in names.RECORDS:
            fields = {field: getattr(value, field) for field in value.__match_args__}
            node = {"type": name, "fields": self.encode_fields(fields, path)}
        elif name:
            node = self._encode_estimator(value, name, path)
        elif ".operator." in path and _is_upcast(value):  # shares the transformer's float32 member
            node = {"type": "upcast", "array": super().encode_value(value.astype(np.float32), path)}
        else:
            node = super().encode_value(value, path)
        self._encoded[id(value)] = len(self._encoded), value, node
        return node

    def _encode_estimator(self, estimator: Any, name: str, path: str) -> dict[str, Any]:
        attributes, parameters = vars(estimator), estimator.get_params(deep=False)
        if "checkpoint" in parameters:  # it belongs to one run, and its URL may hold a password
            parameters["checkpoint"] = None
        parts = {
            "parameters": parameters,
            "fitted": {k: v for k, v in attributes.items() if is_fitted_name(k)},
            "state": {k: attributes[v] for k, v in names.STATE.items() if v in attributes},
        }
        return {"type": name} | {part: self.encode_fields(v, path) for part, v in parts.items()}


def _compress_summary(model: FittedLinearModel) -> FittedLinearModel:
    """Keep the default model's file small. A map that a user chose keeps an exact summary."""
    transformer, hessians = model.transformer, model.summary.hessians
    is_default = isinstance(transformer, AdaptiveFourier) and transformer.n_components == "auto"
    if not is_default or isinstance(hessians, CompressedHessians):
        return model
    if all(hessian.scatter.nbytes <= MAX_EXACT_HESSIAN_BYTES for hessian in hessians):
        return model
    compressed = CompressedHessians.from_hessians(hessians, COMPRESSED_HESSIAN_BYTES)
    return replace(model, summary=model.summary._replace(hessians=compressed))


def _is_upcast(array: Any) -> bool:
    with np.errstate(over="ignore"):
        return array.dtype == np.float64 and np.array_equal(array.astype(np.float32), array)
