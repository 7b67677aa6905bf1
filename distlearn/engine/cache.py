"""Stored results of reductions and scans, which a resumed fit replays.

Solvers are deterministic, so a repeated fit requests the same results. Each is stored under a hash
of its request, with the checksums of the blocks that it was computed from.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distlearn.data.block import Block
from distlearn.engine.fingerprint import compute_fingerprint
from distlearn.io.files import read_file_bytes, redact_location, write_file_atomically
from distlearn.utils.serialization import Decoder, Encoder, pack_archive, unpack_archive

ROUND_FILE_PATTERN = re.compile(r"round-[0-9a-f]{32}\.zip")
DOCUMENT_NAME = "round.json"


def compute_checksum(block: Block) -> int:
    return int(compute_fingerprint(tuple(block.arrays.values()))[:16], 16)


class ReductionCache:
    """`file_names` lists `directory`. `namespace` identifies the fit, and is part of every key."""

    def __init__(self, directory: str, file_names: list[str], namespace: Any) -> None:
        self.directory, self.namespace = directory, namespace
        self.file_names = file_names
        self.stored_names = set(filter(ROUND_FILE_PATTERN.fullmatch, file_names))
        self.unreplayed_names = set(self.stored_names)
        self.checksums: dict[int, int] = {}  # by block index, from stored rounds or from the rows
        self.verified_indices: set[int] = set()  # of the blocks that this run has checksummed

    def fetch_result(self, key: Any, indices: Sequence[int], compute: Callable[[bool], Any]) -> Any:
        """Replay a result over the blocks at `indices`, or `compute` it as in `Engine`."""
        name = f"round-{compute_fingerprint((self.namespace, key, np.array(indices)))}.zip"
        location = f"{self.directory}/{name}"
        if name in self.stored_names:
            self.unreplayed_names.discard(name)
            result, checksums = _read_round(location)
            self._compare_checksums(indices, checksums.tolist())
            return result
        result, checksums = compute(not self.verified_indices.issuperset(indices))
        if checksums:
            self.verify_blocks(indices, checksums)
        checksums = np.array([self.checksums[index] for index in indices], np.uint64)
        try:
            archive = _pack_round(result, checksums)
        except _ContainsRowsError:
            return result
        if self.unreplayed_names:
            warnings.warn(
                f"{len(self.unreplayed_names)} rounds in the checkpoint "
                f"{redact_location(self.directory)} do not match this fit, which recomputes them. "
                "They may come from another type of CPU, other library versions, or other "
                "initial coefficients.",
                stacklevel=2,
            )
            self.unreplayed_names.clear()
        write_file_atomically(location, archive)
        self.stored_names.add(name)
        return result

    def open_state_file(self, key: Any) -> StateFile:
        name = f"state-{compute_fingerprint((self.namespace, key))}.zip"
        return StateFile(f"{self.directory}/{name}", name in self.file_names)

    def verify_blocks(self, indices: Sequence[int], checksums: Sequence[int]) -> None:
        """Record the checksums of blocks just read. Raise if a replayed result had other ones."""
        self._compare_checksums(indices, checksums)
        self.verified_indices.update(indices)

    def _compare_checksums(self, indices: Sequence[int], checksums: Sequence[int]) -> None:
        for index, checksum in zip(indices, checksums, strict=True):
            if self.checksums.setdefault(index, checksum) != checksum:
                raise ValueError(
                    f"The checkpoint {redact_location(self.directory)} is from a fit with other "
                    f"data: X, y or sample_weight has changed in block {index}. Delete the "
                    "checkpoint to start again, or choose another directory."
                )


class StateFile(NamedTuple):
    """The latest state of an iteration whose rounds are too many and too large to store."""

    location: str
    is_stored: bool

    def read_state(self) -> Any:
        return _read_round(self.location)[0] if self.is_stored else None

    def write_state(self, state: Any) -> None:
        write_file_atomically(self.location, _pack_round(state, None))


class _ContainsRowsError(Exception):
    """The result contains training rows, which are never stored."""


class _ResultEncoder(Encoder):
    def encode_value(self, value: Any, path: str) -> Any:
        if isinstance(value, Block):
            raise _ContainsRowsError
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            fields = self.encode_fields(dict(zip(value._fields, value, strict=True)), path)
            return {"type": "record", "name": type(value).__name__, "fields": fields}
        return super().encode_value(value, path)


class _ResultDecoder(Decoder):
    def decode_node(self, node: Any) -> Any:
        match node:
            case {"type": "record", "name": name, "fields": fields}:
                # Only named tuples that are already imported can be built, and they run no code.
                record_types: list[Any] = tuple.__subclasses__()
                for cls in record_types:
                    if (cls.__name__, getattr(cls, "_fields", None)) == (name, tuple(fields)):
                        return cls._make(self.decode_fields(fields).values())
        return super().decode_node(node)


def _pack_round(result: Any, checksums: Any) -> bytes:
    encoder = _ResultEncoder()
    document = encoder.encode_fields({"result": result, "checksums": checksums}, "round")
    return pack_archive(DOCUMENT_NAME, document, encoder.members)


def _read_round(location: str) -> tuple[Any, Any]:
    data = read_file_bytes(location)
    try:
        document, members = unpack_archive(DOCUMENT_NAME, data)
        fields = _ResultDecoder(members).decode_fields(document)
        return fields["result"], fields["checksums"]
    except Exception as error:
        raise ValueError(
            f"The checkpoint file {redact_location(location)} is damaged ({error!r}). Delete it, "
            "and that round will be recomputed."
        ) from error
