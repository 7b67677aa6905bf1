"""A hash of a value's contents that is equal in every process, which that of its pickle is not."""

import dataclasses
import hashlib
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from scipy import sparse
lazy import pandas as pd

from distlearn.data.tables import Table


def compute_fingerprint(value: Any, ignored_names: Collection[str] = ()) -> str:
    """Return 32 hex digits. Attributes and keys in `ignored_names` are skipped at any depth."""
    digest = hashlib.sha256()

    def hash_value(value: Any, ancestor_ids: tuple[int, ...]) -> None:
        digest.update(f"({type(value).__name__}".encode())
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(value.ravel().view(np.uint8).data)
        elif isinstance(value, str | bytes | int | float | complex | np.generic | None):
            digest.update(repr(value).encode())
        elif id(value) not in ancestor_ids:
            for part in _list_parts(value, ignored_names):
                hash_value(part, (*ancestor_ids, id(value)))
        digest.update(b")")

    hash_value(value, ())
    return digest.hexdigest()[:32]


def get_changed_parameters(estimator: Any) -> dict[str, Any]:
    """Return the parameters that are not their defaults, so that adding one changes no hash."""
    signature = inspect.signature(type(estimator)).parameters
    return {
        name: value
        for name, value in estimator.get_params(deep=False).items()
        if name not in signature or repr(value) != repr(signature[name].default)
    }


def _list_parts(value: Any, ignored_names: Collection[str]) -> Collection[Any]:
    match value:
        case tuple() | list():
            return value
        case dict() | frozendict():
            return [
                (key, value[key]) for key in sorted(value, key=repr) if key not in ignored_names
            ]
        case set() | frozenset():
            return sorted(map(compute_fingerprint, value))
        case np.ndarray():
            return value.tolist(), value.shape
        case _ if sparse.issparse(value):
            matrix = sparse.csr_array(value).sorted_indices()
            return matrix.shape, matrix.data, matrix.indices, matrix.indptr
        case _ if inspect.isfunction(value):
            # Users' functions are identified by their code, because all lambdas have one name.
            code = value.__qualname__ if _is_internal(value) else value.__code__
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            return code, value.__defaults__, value.__kwdefaults__, closure
        case _ if inspect.iscode(value):
            return value.co_name, value.co_code, value.co_consts, value.co_names
        case _ if inspect.ismethod(value):
            return value.__func__, value.__self__
        case _ if (callable(value) or inspect.ismodule(value)) and hasattr(value, "__name__"):
            return [value.__name__]  # a class, a compiled function or a module
        case _ if hasattr(value, "get_params") and any(map(_is_internal, type(value).__mro__)):
            names = vars(value).keys() - value.get_params(deep=False).keys()
            if _is_internal(type(value)):  # a user's subclass may have private state that matters
                names = {name for name in names if name[0] != "_" and name[-1] == "_"}
            return get_changed_parameters(value), {name: vars(value)[name] for name in names}
        case _ if dataclasses.is_dataclass(value) and not hasattr(value, "fit"):
            return [getattr(value, field.name) for field in dataclasses.fields(value)]
        case Table():
            return value.column_names, *value.generate_columns()
        case _ if hasattr(type(value), "iloc"):
            frame = pd.DataFrame(value)
            row_hashes = pd.util.hash_pandas_object(frame, index=False).to_numpy()
            return list(frame.columns), list(map(str, frame.dtypes)), row_hashes
        case _ if hasattr(type(value), "to_pandas"):  # Arrow's buffers include unselected rows
            return [value.to_pandas(types_mapper=pd.ArrowDtype)]
    # The constructor is omitted: it is usually copyreg's, whose bytecode changes with Python.
    return [
        list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)[1:]
    ]


def _is_internal(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == "distlearn"
