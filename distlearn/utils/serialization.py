"""Values as JSON nodes and .npy members, and the zip archive that stores them.

Every JSON object names its `type`; docs/model-files.md lists them. Decoding runs no code from the
data. To add types, subclass `Encoder` and `Decoder`, override `encode_value` and `decode_node`,
and pass all other values to `super()`.
"""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

FLOAT_TYPES = {"float32": np.float32, "float64": np.float64}
CSR_PARTS = ("data", "indices", "indptr")

# The offset of the first member's name, which identifies even a truncated zip file.
FIRST_NAME_OFFSET = 30


class UnsupportedTypeError(TypeError):
    """The encoder has no node for the value at `path`."""

    def __init__(self, value: Any, path: str) -> None:
        self.path, self.type_name = path, f"{type(value).__module__}.{type(value).__qualname__}"
        super().__init__(f"Cannot serialize {path}, which is of type {self.type_name}.")


class Encoder:
    """Converts values to nodes, and collects their arrays in `members`.

    With `embed_objects`, the nodes are for pickle instead of JSON: only built-in lists, tuples and
    dicts are traversed, and any other value is embedded unchanged. In each method, `path` locates
    the value in error messages.
    """

    def __init__(self, embed_objects: bool = False) -> None:
        self.embed_objects = embed_objects
        self.members: dict[str, bytes] = {}

    def encode_value(self, value: Any, path: str) -> Any:
        match value:
            case _ if self.embed_objects and type(value) not in (list, tuple, dict):
                return {"type": "embedded", "value": value}
            case np.generic() if value.dtype.kind in "biufU":
                item = self.encode_value(value.item(), path)
                return {"type": "scalar", "dtype": value.dtype.str, "value": item}
            case float() if not math.isfinite(value):
                return {"type": "float", "value": str(value)}
            case None | int() | float() | str():
                return value
            case bytes():
                return {"type": "bytes", "hex": value.hex()}
            case list():
                return self.encode_items(value, path)
            case tuple():
                return {"type": "tuple", "items": self.encode_items(value, path)}
            case range():
                return {"type": "range", "bounds": [value.start, value.stop, value.step]}
            case Mapping():
                keys, values = self.encode_items(value, path), self.encode_fields(value, path)
                return {"type": "dict", "keys": keys, "values": list(values.values())}
            case np.dtype():
                return {"type": "dtype", "name": value.name}
            case type() if value in FLOAT_TYPES.values():
                return {"type": "float_type", "name": value.__name__}
            case np.random.RandomState() if "MT19937" in str(value):
                state = value.get_state(legacy=False)
                return {"type": "RandomState", "state": self.encode_value(state, path)}
            case np.ma.MaskedArray():
                parts = {"data": value.data, "mask": np.ma.getmaskarray(value)}
                return {"type": "masked", **self.encode_fields(parts, path)}
            case _ if sparse.issparse(value):
                matrix = value.tocsr()
                parts = {name: getattr(matrix, name) for name in CSR_PARTS}
                return {"type": "csr", "shape": matrix.shape, **self.encode_fields(parts, path)}
            case _ if hasattr(type(value), "__array__"):
                return self._encode_array(np.asarray(value), path)
        raise UnsupportedTypeError(value, path)

    def encode_items(self, values: Iterable[Any], path: str) -> list[Any]:
        return [self.encode_value(value, f"{path}[{index}]") for index, value in enumerate(values)]

    def encode_fields(self, values: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        return {name: self.encode_value(value, f"{path}.{name}") for name, value in values.items()}

    def _encode_array(self, array: Any, path: str) -> dict[str, Any]:
        if array.dtype.hasobject:
            items = self.encode_items(array.flat, path)
            return {"type": "objects", "shape": array.shape, "items": items}
        file = io.BytesIO()
        # The memory order is kept, because the rounding of products depends on it.
        np.save(file, array.copy("K"), allow_pickle=False)
        data = file.getvalue()
        member = f"{hashlib.sha256(data).hexdigest()[:32]}.npy"  # equal arrays are stored once
        self.members[member] = data
        return {"type": "array", "member": member}


class Decoder:
    """Converts nodes to values, reading their arrays from `members`."""

    def __init__(self, members: Mapping[str, bytes] = frozendict()) -> None:
        self.members = members

    def decode_node(self, node: Any) -> Any:
        match node:
            case None | int() | float() | str():
                return node
            case list():
                return [self.decode_node(item) for item in node]
            case {"type": "embedded", "value": value}:
                return value
            case {"type": "scalar", "dtype": dtype, "value": value}:
                return np.dtype(dtype).type(self.decode_node(value))
            case {"type": "float", "value": value}:
                return float(value)
            case {"type": "bytes", "hex": digits}:
                return bytes.fromhex(digits)
            case {"type": "tuple", "items": items}:
                return tuple(self.decode_node(items))
            case {"type": "range", "bounds": bounds}:
                return range(*bounds)
            case {"type": "dict", "keys": keys, "values": values}:
                return dict(zip(self.decode_node(keys), self.decode_node(values), strict=True))
            case {"type": "dtype", "name": name}:
                return np.dtype(name)
            case {"type": "float_type", "name": name}:
                return FLOAT_TYPES[name]
            case {"type": "RandomState", "state": state}:
                generator = np.random.RandomState()
                generator.set_state(self.decode_node(state))
                return generator
            case {"type": "masked", "data": data, "mask": mask}:
                return np.ma.MaskedArray(self.decode_node(data), self.decode_node(mask))
            case {"type": "csr", "shape": shape}:
                parts = tuple(self.decode_node(node[name]) for name in CSR_PARTS)
                matrix = sparse.csr_array(parts, tuple(shape))
                matrix.check_format()  # the constructor checks only a part
                return matrix
            case {"type": "objects", "shape": shape, "items": items}:
                return np.fromiter(self.decode_node(items), object).reshape(shape)
            case {"type": "array", "member": member}:
                file = io.BytesIO(self.members[member])
                return np.lib.format.read_array(file, allow_pickle=False)
        raise ValueError(f"unknown type {node['type']!r}")

    def decode_fields(self, nodes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode_node(node) for name, node in nodes.items()}


def pack_archive(document_name: str, document: Any, members: Mapping[str, bytes]) -> bytes:
    """Return an uncompressed zip of the JSON `document`, followed by `members`."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        text = json.dumps(document, allow_nan=False)
        for name, data in {document_name: text.encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # no timestamp, so files are reproducible
    return file.getvalue()


def unpack_archive(document_name: str, data: bytes) -> tuple[Any, dict[str, bytes]]:
    """Return the JSON document and the other members, each verified against its CRC-32."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries) > len(data):
            raise ValueError("its members are larger than the file")
        members = {entry.filename: archive.read(entry) for entry in entries}
    return json.loads(members.pop(document_name)), members
