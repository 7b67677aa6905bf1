"""All translation of data that earlier releases stored: checkpoints, model files and pickles.

Lower layers import this module, so its own imports from distlearn are lazy.
"""

import bz2
import functools
import gzip
import hashlib
import inspect
import io
import lzma
import math
import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from joblib.numpy_pickle import NumpyUnpickler
from scipy import sparse
from sklearn.base import is_regressor
lazy from sklearn.frozen import FrozenEstimator

import distlearn
from distlearn.utils.reporting import logger
lazy from distlearn.backends.specs import MarginSpec
lazy from distlearn.estimators.base import SupervisedEstimator
lazy from distlearn.feature_learning.warp import Columns, Tables, Warp
lazy from distlearn.feature_learning.waves import Waves
lazy from distlearn.features import wrappers
lazy from distlearn.features.adapters import build_feature_operator
lazy from distlearn.features.base import FeatureMap
lazy from distlearn.inspection.calibration import LazyNoiseModel
lazy from distlearn.inspection.posterior import convert_posterior
lazy from distlearn.io.files import Location, StorageOptions, read_file_bytes, redact_location
lazy from distlearn.linalg.intercept import append_intercept
lazy from distlearn.linalg.moments import HessianMoments
lazy from distlearn.linear.model import FittedLinearModel, SampleWeightStatistics, SGDProgress
lazy from distlearn.linear.problem import Penalty, QuadraticLossSummary
lazy from distlearn.losses import ALL_LOSSES
lazy from distlearn.lvq.model import ColumnStatistics, LVQStructure
lazy from distlearn.schema.schema import Schema
lazy from distlearn.solvers.base import FitReport, SolverResult

# Checkpoints, format 1. Its header has hashes of release 0.1's objects, which are reproduced here.
# The hashing is a frozen copy, so that the engine's may change. The rounds cannot be verified, so
# they are left in place and never read.

V1_IGNORED_NAMES = ("checkpoint", "verbose", "callback", "_sklearn_version")

# The hash of any estimator includes the bytecode of `copyreg.__newobj__`, in Python 3.11 to 3.15.
V1_CONSTRUCTOR_BYTECODES = (
    "970002007c006a0000000000000000007c0067017c01a20152008e005300",
    "970002007c006a000000000000000000000000000000000000007c0067017c01a201ad068e005300",
    "950055005200000000000000000000000000000000000000220055002f0155015101370636002400",
    "800056005000000000000000000000000000000000000000210056002e0156014f013506210004002300",
    "8000000055004f000000000000000000000000000000000000001f0055002c0155014e0133061f00040000002100",
)

_V1_LINEAR = (
    "alpha dtype early_stopping fit_intercept l1_ratio loss n_iter_no_change random_state "
    "transformer validation_fraction warm_start"
)
_V1_SGD = (
    f"{_V1_LINEAR} C average batch_size eta0 fast_solver intercept_decay learning_rate max_iter "
    "normalize power_t shuffle tol"
)

# The parameters in release 0.1 of each class that can itself be a parameter.
V1_PARAMETER_NAMES = {
    "AdaptiveFourier": "n_components random_state",
    "Nystroem": "gamma n_components random_state standardize",
    "RandomFourier": "gamma kernel n_components nu random_state standardize",
    "StructuredFourier": "gamma kernel n_components nu random_state standardize",
    "AveragedSGD": "average max_passes random_state schedule shuffle tol",
    "Direct": "",
    "LBFGS": "max_passes memory tol",
    "WaypointGradientDescent": "gain k loss max_runs step_size tol",
    "RandomFeatureClassifier": f"{_V1_LINEAR} class_weight solver",
    "RandomFeatureRegressor": f"{_V1_LINEAR} epsilon quantile solver",
    "SGDClassifier": f"{_V1_SGD} class_weight",
    "SGDRegressor": _V1_SGD,
}


class _IrreproducibleHashError(Exception):
    """The hash depended on a function's bytecode, or on release 0.1's private state."""


def migrate_checkpoint_header(header: Any) -> Any:
    """Return `header` with the keys of the current format. Its version and hashes are kept."""
    match header:
        case {"version": 1, "settings": parameters}:
            return header | {"parameters": parameters}
    return header


def hash_parameters_v1(estimator: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the format 1 hashes of the estimator's parameters, to compare with `stored`.

    A hash that cannot be reproduced counts as equal, which is safe because only the seed is reused.
    """
    values = _select_parameters(estimator, stored) | {"estimator": type(estimator).__name__}
    if not isinstance(estimator.random_state, int | np.integer):
        values["random_state"] = None
    actual = {}
    for name, value in values.items():
        try:
            hashes = [_hash_v1(value, bytes.fromhex(code)) for code in V1_CONSTRUCTOR_BYTECODES]
        except _IrreproducibleHashError:
            hashes = [stored.get(name, "")]
        actual[name] = stored[name] if stored.get(name) in hashes else hashes[-1]
    logger.warning(
        "Rounds that distlearn 0.1 stored in the checkpoint are recomputed, not replayed."
    )
    return actual


def hash_data_v1(data: dict[str, Any], sample_arrays: Any) -> dict[str, Any]:
    """Return format 1's `data`, from format 2's and any driver sample's X, y and weights."""
    hashes = {"shape": data["shape"], "chunks": data["chunks"]}
    if sample_arrays is not None:
        hashes["sampled rows"] = _hash_v1(_NodeV1("Block", (*sample_arrays, 0)))
    return hashes


def _select_parameters(estimator: Any, old_names: Any) -> dict[str, Any]:
    """Return the parameters in `old_names`, and any newer one that is not its default."""
    signature = inspect.signature(type(estimator)).parameters
    return {
        name: value
        for name, value in estimator.get_params(deep=False).items()
        if name not in V1_IGNORED_NAMES
        and (name in old_names or repr(value) != repr(signature[name].default))
    }


class _NodeV1:
    """Hashed as a value of a type named `type_name` that consists of `parts`."""

    def __init__(self, type_name: str, parts: Sequence[Any]) -> None:
        self.type_name, self.parts = type_name, parts


def _hash_v1(value: Any, constructor_bytecode: bytes = b"") -> str:
    digest = hashlib.sha256()
    code = _NodeV1("code", ("__newobj__", constructor_bytecode, (None,), ("__new__",)))
    constructor = _NodeV1("function", (code, None, None))

    def hash_value(value: Any, ancestor_ids: tuple[int, ...]) -> None:
        if inspect.isfunction(value) and value.__name__ == "__newobj__":
            value = constructor
        type_name = value.type_name if isinstance(value, _NodeV1) else type(value).__name__
        digest.update(f"({type_name}".encode())
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
            digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        elif isinstance(value, str | bytes | int | float | complex | np.generic | None):
            digest.update(repr(value).encode())
        elif id(value) not in ancestor_ids:
            for part in _list_parts_v1(value, constructor):
                hash_value(part, (*ancestor_ids, id(value)))
        digest.update(b")")

    hash_value(value, ())
    return digest.hexdigest()[:32]


def _list_parts_v1(value: Any, constructor: _NodeV1) -> Sequence[Any]:
    match value:
        case _NodeV1():
            return value.parts
        case tuple() | list():
            return value
        case dict():
            return [
                (key, value[key]) for key in sorted(value, key=repr) if key not in V1_IGNORED_NAMES
            ]
        case set() | frozenset():
            return sorted(map(_hash_v1, value))
        case np.ndarray():
            return [value.tolist()]
        case _ if sparse.issparse(value):
            matrix = sparse.csr_array(value).sorted_indices()
            return matrix.shape, matrix.data, matrix.indices, matrix.indptr
        case _ if inspect.isfunction(value) or inspect.ismethod(value):
            raise _IrreproducibleHashError
        case _ if (callable(value) or inspect.ismodule(value)) and hasattr(value, "__name__"):
            return [value.__name__]
        case _ if any(cls.__module__.startswith("distlearn.") for cls in type(value).__mro__):
            name = type(value).__name__
            if name not in V1_PARAMETER_NAMES or vars(value).keys() - value.get_params().keys():
                raise _IrreproducibleHashError  # a subclass, or a fitted instance
            state = _select_parameters(value, V1_PARAMETER_NAMES[name].split())
            return constructor, (_NodeV1("ABCMeta", [name]),), state, None, None
    return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)]


# Model files, format 1. Release 0.1's pickles hold the same records, and are translated through it.

# The fields of each record, in the order of its constructor.
V1_RECORD_FIELDS = {
    "Loss": "kind labels level smoothing",
    "Penalty": "l1 l2 intercept",
    "Past": "weights cost gradient curvatures weight",
    "Curvature": "mass mean scatter",
    "Evidence": "n_rows error_shares optimism penalty",
    "Tally": "n_rows weight heaviest",
    "Warp": "columns tables",
    "Columns": "kept directions mean scale bounds radius cyclic frequencies",
    "Tables": "sources knots values",
    "Waves": "frequencies phases amplitudes",
    "Quantiser": "labels owners omega_shape normalised margin frame dtype",
    "Margin": "activation beta squared",
    "Frame": "centre spreads varies radius",
}

# The keys of an estimator's state that format 2 dropped, and their attributes in release 0.1.
V1_STATE_ATTRIBUTES = {"loss": "_loss_function"} | {
    key: f"_{key}"
    for key in ("loss_name", "past", "evidence", "averaged", "mode", "tally", "quantiser")
}


def migrate_record_v1(name: str, fields: dict[str, Any]) -> Any:
    """Return the current form of a record, whose nested records are translated already."""
    values = [fields[field] for field in V1_RECORD_FIELDS[name].split()]
    if name == "Loss":
        losses: set[Any] = ALL_LOSSES
        return {loss.name: loss for loss in losses}[values[0]](*values[1:])
    if name == "Evidence":
        return values[:-1], values[-1]
    classes: dict[str, Any] = {
        "Penalty": Penalty,
        "Past": QuadraticLossSummary,
        "Curvature": HessianMoments,
        "Tally": SampleWeightStatistics,
        "Warp": Warp,
        "Columns": Columns,
        "Tables": Tables,
        "Waves": Waves,
        "Quantiser": LVQStructure,
        "Margin": MarginSpec,
        "Frame": ColumnStatistics,
    }
    return classes[name](*values)


def migrate_state_v1(estimator: Any, state: dict[str, Any], basis: dict[str, Any]) -> None:
    """Move the keys of `state` that format 2 dropped into the estimator's current attributes.

    The estimator has its public attributes. `basis` describes the operator of a linear model.
    """
    attributes = vars(estimator)
    if isinstance(estimator, SupervisedEstimator | FeatureMap) and "n_features_in_" in attributes:
        attributes.setdefault("schema_", Schema.from_column_count(estimator.n_features_in_))
    if "waves_" in attributes:  # an AdaptiveFourier without a network
        attributes.update(embedding_=None, ridge_coef_=None, history_=[])
    old = {key: state.pop(key) for key in V1_STATE_ATTRIBUTES if key in state}
    if "quantiser" in old:
        estimator._model = old["quantiser"]
    if "past" not in old:
        return
    noise, penalty = old.get("evidence", (None, None)) if old["loss"].is_quadratic else (None, None)
    progress = None
    if "mode" in old:
        progress = SGDProgress(
            append_intercept(np.atleast_2d(estimator.coef_), estimator.intercept_),
            old["averaged"],
            estimator.t_,
            estimator.eta0_,
            old["tally"] if old["mode"]["batch_size"] == 1 else None,
        )
    report = FitReport(estimator.history_, estimator.n_passes_, estimator.converged_)
    estimator._model = FittedLinearModel(
        estimator.transformer_,
        _rebuild_operator_v1(estimator, basis),
        old["loss"],
        estimator.alpha_,
        penalty or _rebuild_penalty_v1(estimator),
        old["past"].parameters,
        old["past"],
        report._replace(validation_losses=estimator.validation_losses_),
        progress,
    )
    if is_regressor(estimator):
        convert = noise and functools.partial(convert_posterior, estimator._model, *noise)
        estimator._noise = convert and LazyNoiseModel(convert)


def _rebuild_operator_v1(estimator: Any, basis: dict[str, Any]) -> Any:
    transformer = estimator.transformer_
    if basis["fused"]:
        origin = basis.get("origin", np.zeros(estimator.n_features_in_))
        operator = build_feature_operator(transformer, origin[None], basis["dtype"])
    else:  # not from an example, since a third-party transformer may reject invented rows
        feature_count = estimator.coef_.shape[-1]
        row_bytes = basis.get("row_bytes", 8 if basis["sparse"] else 8 * feature_count)
        if isinstance(transformer, FrozenEstimator):
            transformer = transformer.estimator
        operator = wrappers.TransformerOperator(
            None if isinstance(transformer, str) else transformer,
            feature_count,
            wrappers.select_tile_row_count(row_bytes),
            basis["sparse"],
        )
    if getattr(estimator, "mean_", None) is None:
        return operator
    return wrappers.StandardizedOperator(operator, np.array([estimator.mean_, estimator.var_]))


def _rebuild_penalty_v1(estimator: Any) -> Penalty:
    """Format 1 stored the penalty only for `return_std`, so other models get their parameters'."""
    decay = getattr(estimator, "intercept_decay", None) or 0.0
    penalty = Penalty(intercept=decay if estimator.fit_intercept else math.inf)
    penalty = penalty.replace_alpha(estimator.alpha_, estimator.l1_ratio)
    return penalty.scale_strengths(1 / getattr(estimator, "C", 1))


# Pickles of release 0.1.

# The fields that a pickle holds as an index into the names of format 1.
V1_CODES = {
    "kind": "squared huber quantile poisson logistic hinge squared_hinge softmax",
    "activation": "identity sigmoid soft_plus swish",
}
# The classes and functions in a linear model's `_basis`, from which the operator is rebuilt.
V1_BASIS_NAMES = "Fused Transformed Affine Appended Warped waves bumps rotated_waves warped_waves"

# By the first bytes of a file from `joblib.dump(compress=...)`. No pickle starts with them.
DECOMPRESSORS: dict[bytes, Any] = {
    b"\x78": zlib.decompress,
    b"\x1f\x8b": gzip.decompress,
    b"BZ": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x5d\x00": lzma.decompress,
}

_is_migrating_pickle = ContextVar("is_migrating_pickle", default=False)


def migrate_pickle(location: Location, storage_options: StorageOptions = None) -> Any:
    """Read a file that `pickle.dump` or `joblib.dump` wrote with distlearn 0.1.

    Unpickling runs code from the file, so read only files that you trust. The file is not changed:
    store the result with `save` or pickle. Pickles of later releases need no migration.

    Parameters
    ----------
    location : str or path-like
        A path or an fsspec URL.
    storage_options : dict, default=None
        Options for the URL's fsspec file system.

    Returns
    -------
    value : object
        The pickled object, such as an estimator or a pipeline, with all of distlearn's objects in
        it translated to this release.
    """
    data = read_file_bytes(location, storage_options)
    try:
        for prefix, decompress in DECOMPRESSORS.items():
            if data.startswith(prefix):
                data = decompress(data)
                break
        with _is_migrating_pickle.set(True):
            return _UnpicklerV1("", io.BytesIO(data), ensure_native_byte_order=True).load()
    except Exception as error:  # unpickling can raise any exception
        raise ValueError(
            f"Cannot unpickle {redact_location(location)} ({type(error).__name__}: {error})."
        ) from error


def migrate_unpickled_estimator(estimator: Any) -> None:
    """Translate the attributes of an estimator whose pickled state has no format version."""
    # A subclass's own `__getstate__` may omit the version. Translation leaves that state unchanged.
    if not _is_migrating_pickle.get() and type(estimator).__module__ == "distlearn":
        raise pickle.UnpicklingError(
            f"This {type(estimator).__name__} was pickled by distlearn 0.1. Read the file with "
            "distlearn.migrate_pickle, and store the result again."
        )
    attributes = vars(estimator)
    attributes.pop("_plain_basis", None)
    basis = _describe_basis_v1(attributes.pop("_basis")) if "_basis" in attributes else {}
    for name, value in attributes.items():
        if isinstance(value, _PlaceholderV1):
            attributes[name] = _migrate_placeholders(value)
    state = {k: attributes.pop(v) for k, v in V1_STATE_ATTRIBUTES.items() if v in attributes}
    migrate_state_v1(estimator, state, basis)


class _PlaceholderV1:
    """Collects the constructor's `arguments` and the attributes of an object of release 0.1."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Any:
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        return placeholder


class _UnpicklerV1(NumpyUnpickler):
    """Reads plain pickles too, since joblib's format extends theirs."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("distlearn."):
            if name in distlearn.__all__:
                return getattr(distlearn, name)
            if name == "Result":
                return SolverResult
            if name in V1_RECORD_FIELDS or name in V1_BASIS_NAMES.split():
                return type(name, (_PlaceholderV1,), {})
        found = super().find_class(module, name)
        if name == "_reconstructor":  # protocols 0 and 1 create a named tuple without its `__new__`
            return lambda cls, base, state: (
                cls(*state or ()) if issubclass(cls, _PlaceholderV1) else found(cls, base, state)
            )
        return found


def _migrate_placeholders(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_migrate_placeholders, value))
    if not isinstance(value, _PlaceholderV1):
        return value
    name = type(value).__name__
    fields = dict(zip(V1_RECORD_FIELDS[name].split(), value.arguments, strict=False)) or vars(value)
    fields |= {k: codes.split()[fields[k]] for k, codes in V1_CODES.items() if k in fields}
    return migrate_record_v1(name, {k: _migrate_placeholders(v) for k, v in fields.items()})


def _describe_basis_v1(basis: Any) -> dict[str, Any]:
    """Return what format 1 stores of a linear model's basis."""
    while hasattr(basis, "inner"):
        basis = basis.inner
    if type(basis).__name__ == "Transformed":
        return {"fused": False, "sparse": basis.is_sparse, "row_bytes": basis.row_bytes}
    function, *arguments, dtype = basis.arguments
    origin = {"origin": arguments[2]} if function.__name__ == "waves" else {}
    return {"fused": True, "dtype": np.dtype(dtype).name} | origin
