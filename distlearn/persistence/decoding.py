"""Decode nodes as a model. Only the classes in `names` can be instantiated."""

from collections.abc import Mapping
from typing import Any

from distlearn import migrations
from distlearn.estimators.base import is_fitted_name
from distlearn.persistence import names
from distlearn.persistence.shapes import check_shapes
from distlearn.utils.pickling import FORMAT_VERSION
from distlearn.utils.serialization import Decoder


class ModelDecoder(Decoder):
    def __init__(
        self, members: Mapping[str, bytes] = frozendict(), version: int = FORMAT_VERSION
    ) -> None:
        super().__init__(members)
        self.version = version
        self._values_by_id: dict[int, Any] = {}

    def decode_node(self, node: Any) -> Any:
        match node:
            case {"type": "reference", "target": index}:
                return self._values_by_id[index]
            case {"id": index, **rest}:
                self._values_by_id[index] = self.decode_node(rest)
                return self._values_by_id[index]
            case {"type": "upcast", "array": array}:
                return self.decode_node(array).astype(float)
            case {"type": name} if name in names.ESTIMATORS | names.KERNEL_APPROXIMATIONS:
                return self._decode_estimator(name, node)
            case {"type": name, "fields": fields} if self.version == 1:
                return migrations.migrate_record_v1(name, self.decode_fields(fields))
            case {"type": name, "fields": fields} if name in names.RECORDS:
                return names.RECORDS[name](**self.decode_fields(fields))
        return super().decode_node(node)

    def _decode_estimator(self, name: str, node: dict[str, Any]) -> Any:
        # Through the constructor, so that parameters newer than the file get their defaults.
        estimator = names.get_estimator_class(name)(**self.decode_fields(node["parameters"]))
        if not all(map(is_fitted_name, node["fitted"])):
            raise ValueError(f"not all of {list(node['fitted'])} are fitted attributes")
        fitted, state = self.decode_fields(node["fitted"]), self.decode_fields(node["state"])
        vars(estimator).update(fitted)
        if self.version == 1:
            migrations.migrate_state_v1(estimator, state, self.decode_fields(node.get("basis", {})))
        vars(estimator).update({names.STATE[key]: value for key, value in state.items()})
        if fitted or "_model" in vars(estimator):
            check_shapes(estimator)
        return estimator
