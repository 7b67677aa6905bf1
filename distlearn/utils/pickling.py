"""Pickles that name only public classes, so that modules and internal classes can be renamed."""

import functools
import inspect
from typing import Any, Self

from sklearn.base import BaseEstimator

import distlearn
lazy from distlearn import migrations
lazy from distlearn.persistence.decoding import ModelDecoder
lazy from distlearn.persistence.encoding import ModelEncoder

# Of model files and pickles, which encode internal records in the same way.
FORMAT_VERSION = 2
VERSIONED_STATE_KEY = "_distlearn_state"


class VersionedEstimator(BaseEstimator):
    """Pickled as its attributes, with the internal records among them as nodes of a model file."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _is_internal(cls) and cls.__name__ in distlearn.__all__:
            cls.__module__ = "distlearn"

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = vars(self).copy()  # the same key objects, and so the same pickle
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        records = {k: state.pop(k) for k, value in list(state.items()) if _is_internal(type(value))}
        nodes = ModelEncoder(embed_objects=True).encode_fields(records, "") if records else {}
        return state | {VERSIONED_STATE_KEY: {"format": FORMAT_VERSION, "records": nodes}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        cls: type = type(self)
        attributes = _get_default_parameters(cls) | state
        match attributes.pop(VERSIONED_STATE_KEY, None):
            case None:
                self.__dict__.update(attributes)
                migrations.migrate_unpickled_estimator(self)
            case {"format": version} if version > FORMAT_VERSION:
                raise ValueError(
                    f"This pickle of a {cls.__name__} has format {version}, and this "
                    f"release reads up to format {FORMAT_VERSION}. Upgrade distlearn."
                )
            case {"records": nodes}:
                records = ModelDecoder().decode_fields(nodes) if nodes else {}
                self.__dict__.update(attributes | records)


def _is_internal(cls: type) -> bool:
    return cls.__module__.startswith("distlearn.")


@functools.lru_cache
def _get_default_parameters(cls: type) -> dict[str, Any]:
    """Return the defaults of the public base class, for parameters that are newer than a pickle."""
    return {
        name: parameter.default
        for base in cls.__mro__
        if base.__module__ == "distlearn"
        for name, parameter in inspect.signature(base).parameters.items()
        if parameter.default is not parameter.empty
    }
