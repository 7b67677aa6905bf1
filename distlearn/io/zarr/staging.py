"""Writes a Zarr array so that no reader ever sees a fill value in place of a chunk.

A new array's chunks are written at their final keys, and its metadata last. A replacement is:

1. staged as a complete array under `.unfinished/<version>`;
2. committed by one write of `.version`, after which `read_zarr` reads the staged array;
3. published: tombstones overwrite the old chunks, then the metadata is replaced, and then the
   staged chunks are copied over the tombstones.

No codec decodes a tombstone, so other readers get old values, then errors, then new values.
"""

import json
import math
import re
import socket
import uuid
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import zarr
from zarr.codecs import ZstdCodec

from distlearn.io.zarr.stores import Metadata, StoreLocation

STAGING_PREFIX = ".unfinished"
LOCK_KEY = f"{STAGING_PREFIX}/claim"
VERSION_KEY = ".version"
METADATA_KEYS = {2: [".zattrs", ".zarray"], 3: ["zarr.json"]}  # the last makes the array exist
CHUNK_KEY = re.compile(r"(c[./])?\d+(?:[./]\d+)*")
PARTIAL_FILE_KEY = re.compile(r".*\.[0-9a-f]{32}\.partial")  # from Zarr's atomic local writes
TOMBSTONE = b"old"  # not empty, since Zarr 3.1 reads an empty shard as fill values

CODEC_FIELDS = ("codecs", "compressor", "filters")
GRID_FIELDS = ("chunk_grid", "chunk_key_encoding", "chunks", "dimension_separator", "order")
LOSSLESS_CODECS = {
    *("bytes", "transpose", "sharding_indexed", "vlen-utf8", "crc32c", "shuffle"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
}
MAX_REUSED_BLOCK_BYTES = 256 * 2**20  # a task holds all chunks across one range of rows


def _read_version(location: StoreLocation) -> str | None:
    """Return the identifier of the last committed replacement of the array, if there is one."""
    with suppress(PermissionError):  # as S3 reports an absent key to a client that cannot list
        if data := location.read_objects(VERSION_KEY)[0]:
            return data[:16].hex()
    return None


def find_committed_array(location: StoreLocation) -> StoreLocation:
    """Return the staged array if a replacement is committed but unpublished, else `location`."""
    if version := _read_version(location):
        staged_location = location / STAGING_PREFIX / version
        if staged_location.read_metadata():
            warnings.warn(
                f"An overwrite of {location} is unfinished, so its new values are read from "
                f"{staged_location}. If it was interrupted, write the array again.",
                stacklevel=4,
            )
            return staged_location
    return location


def has_only_chunks(location: StoreLocation) -> bool:
    """Whether `location` holds nothing but format 3 chunks."""

    def is_array_key(key: str) -> bool:
        return key in ("c", VERSION_KEY) or (key[0] == "c" and bool(CHUNK_KEY.fullmatch(key)))

    # The children first, because listing all keys of an unrelated directory could take long.
    return all(map(is_array_key, location.list_children())) and all(
        map(is_array_key, location.list_keys())
    )


class StagedArrayWriter:
    """One write of an array. Workers receive it, and write their chunks through it."""

    def __init__(self, location: StoreLocation, is_replacement: bool) -> None:
        self.location, self.is_replacement = location, is_replacement
        self.version = uuid.uuid4()
        self.staging_prefix = f"{STAGING_PREFIX}/{self.version.hex}"
        self.chunk_location = location / self.staging_prefix if is_replacement else location

    def __enter__(self) -> StagedArrayWriter:
        """Take the lock from any earlier write, and delete what that left uncommitted."""
        self.location.write_objects({LOCK_KEY: self.version.bytes})
        if not self.is_replacement and self.location.read_metadata():
            self.location.delete_objects([LOCK_KEY])
            raise FileExistsError(f"Another write has created {self.location} meanwhile.")
        self._delete_uncommitted_objects()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type and self.location.read_objects(LOCK_KEY) == [self.version.bytes]:
            self.location.delete_objects([LOCK_KEY])  # first, to stop tasks that are still running
            self._delete_uncommitted_objects()

    def _delete_uncommitted_objects(self) -> None:
        retained_prefixes = (LOCK_KEY, f"{STAGING_PREFIX}/{_read_version(self.location)}/")
        self.location.delete_objects(
            key
            for key in self.location.list_keys()
            if PARTIAL_FILE_KEY.fullmatch(key)
            or (key.startswith(f"{STAGING_PREFIX}/") and not key.startswith(retained_prefixes))
            or (CHUNK_KEY.fullmatch(key) and not self.is_replacement)
        )

    def check_lock(self) -> None:
        if self.location.read_objects(LOCK_KEY) != [self.version.bytes]:
            raise FileNotFoundError(
                f"The unfinished array at {self.location} cannot be seen from "
                f"{socket.gethostname()}. Every worker must see the store at that location, and "
                "nobody else write to it."
            )

    def write_values(self, metadata: Metadata, origin: Sequence[int], values: Any) -> None:
        """Write `values` from the index `origin`, which may omit trailing zeros."""
        self.check_lock()
        selection = tuple(slice(i, i + size) for i, size in zip(origin, values.shape, strict=False))
        self.chunk_location.access_array(
            metadata, lambda array: array.setitem(selection, values), write_empty_chunks=True
        )

    def commit_array(self, metadata: Metadata, chunk_keys: set[str]) -> None:
        """Make the new array the one that `read_zarr` opens."""
        # Workers that write to their own copy of an in-memory store raise no error themselves.
        if not chunk_keys <= set(self.chunk_location.list_keys()):
            raise FileNotFoundError(f"The workers' chunks did not arrive in {self.location}.")
        self.check_lock()  # after the listing, which can take long
        _write_metadata(self.chunk_location, metadata)
        if self.is_replacement:
            self.location.write_objects({VERSION_KEY: self.version.bytes})

    def replace_metadata(
        self, old_metadata: Metadata, metadata: Metadata, new_keys: set[str]
    ) -> None:
        """Write a tombstone at every old and new chunk key, and then the new metadata."""
        old_keys = set(filter(CHUNK_KEY.fullmatch, self.location.list_keys()))
        # Tombstones from an earlier layout, which may be in the way of new files or directories.
        if (prefix := _get_key_prefix(metadata)) != _get_key_prefix(old_metadata):
            unused_keys = {key for key in old_keys if key.startswith(prefix)}
        else:
            unused_keys = {key for key in old_keys - new_keys if key.split("/")[0] in new_keys}
        self.location.delete_objects(unused_keys)
        self.location.write_objects(
            dict.fromkeys(sorted(new_keys | old_keys - unused_keys), TOMBSTONE)
        )
        _write_metadata(self.location, metadata)

    def copy_chunks(self, keys: Sequence[str]) -> None:
        chunks = self.chunk_location.read_objects(*keys)
        self.check_lock()
        if None in chunks:
            raise FileNotFoundError(f"Staged chunks are absent from {self.chunk_location}.")
        self.location.write_objects(dict(zip(keys, chunks, strict=True)))  # type: ignore[arg-type]

    def delete_staging(self) -> None:
        self.check_lock()
        # Metadata first, so that `find_committed_array` never returns an incomplete array.
        self.location.delete_objects(
            f"{self.staging_prefix}/{key}" for key in (".zarray", "zarr.json")
        )
        keys = (self.location / STAGING_PREFIX).list_keys()
        self.location.delete_objects(f"{STAGING_PREFIX}/{key}" for key in keys)


def build_metadata(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    chunk_shape: Sequence[int],
    zarr_format: Any,
    old_metadata: Metadata | None,
) -> Metadata:
    """Return metadata with which a handle on the old array reads the new values or fails.

    It keeps the old chunks and codecs if it can. Otherwise the chunk keys differ or, since a
    format 2 vector has only one form of key, the chunk size does.
    """
    options: dict[str, Any] = {"compressors": ZstdCodec(checksum=True)}
    if zarr_format == 2:
        compressor = {"id": "zstd", "level": 0, "checksum": True}
        options = {"compressors": compressor, "fill_value": None}  # or xarray would mask zeros
    elif old_metadata and _get_key_prefix(old_metadata) == "c/":
        options["chunk_key_encoding"] = {"name": "default", "separator": "."}
    chunk_shape = [max(size, 1) for size in chunk_shape]
    if old_metadata and zarr_format == 2:
        # Item sizes differ by powers of two.
        old_size = max(math.prod(old_metadata["chunks"]), 1)
        while math.log2(math.prod(chunk_shape) / old_size).is_integer():
            chunk_shape[0] += 1
    objects: dict[str, Any] = {}
    zarr.create_array(
        objects, shape=shape, chunks=chunk_shape, dtype=dtype, zarr_format=zarr_format, **options
    )
    metadata = json.loads(objects[METADATA_KEYS[zarr_format][-1]].to_bytes())
    if old_metadata and _is_layout_reusable(old_metadata, metadata, dtype):
        fields = (*CODEC_FIELDS, *GRID_FIELDS)
        return metadata | {field: old_metadata[field] for field in fields if field in old_metadata}
    is_nested = old_metadata and old_metadata.get("dimension_separator") == "/"
    if old_metadata and is_nested and len(shape) == 1 < len(old_metadata["shape"]):
        raise ValueError(
            "A format 2 array with dimension_separator='/' cannot be replaced safely by a vector, "
            "whose chunk keys are its directories. Delete it, or use another name."
        )
    return metadata


def _is_layout_reusable(old_metadata: Metadata, metadata: Metadata, dtype: np.dtype[Any]) -> bool:
    if any(old_metadata.get(key) != metadata.get(key) for key in ("shape", "dtype", "data_type")):
        return False
    codecs = json.dumps([old_metadata.get(field) for field in CODEC_FIELDS])
    codec_names = set(re.findall(r'"(?:name|id)": "(?:numcodecs\.)?([^"]+)"', codecs))
    chunk_shape = old_metadata.get("chunks")
    chunk_shape = chunk_shape or old_metadata["chunk_grid"]["configuration"].get("chunk_shape")
    if not (chunk_shape and all(chunk_shape) and codec_names <= LOSSLESS_CODECS):
        return False
    row_count, *row_shape = metadata["shape"]
    block_size = min(chunk_shape[0], row_count) * math.prod(row_shape)
    return block_size * dtype.itemsize <= MAX_REUSED_BLOCK_BYTES


def _get_key_prefix(metadata: Metadata) -> str:
    """Return what every chunk key starts with: "c/", "c." or nothing."""
    encoding = metadata.get("chunk_key_encoding", "v2")
    encoding = {"name": encoding} if isinstance(encoding, str) else encoding
    separator = encoding.get("configuration", {}).get("separator", "/")
    return f"c{separator}" if encoding["name"] == "default" else ""


def _write_metadata(location: StoreLocation, metadata: Metadata) -> None:
    documents = {"zarr.json": metadata}
    if metadata["zarr_format"] == 2:
        array_document = dict(metadata)
        attributes = array_document.pop("attributes")
        if dimension_names := array_document.pop("dimension_names", None):
            attributes = attributes | {"_ARRAY_DIMENSIONS": dimension_names}
        if (compressor := metadata["compressor"]) and compressor["id"] == "zstd":
            # Frames carry their own checksum flag, and TensorStore rejects it here.
            array_document["compressor"] = {"id": "zstd", "level": compressor.get("level", 0)}
        documents = {".zattrs": attributes, ".zarray": array_document}
    for key, document in documents.items():
        location.write_objects({key: json.dumps(document, indent=2).encode()})
