"""A path in a Zarr store that any process can reach, and the objects below it."""

import asyncio
import functools
import itertools
import json
import os
import posixpath
import uuid
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import zarr
from fsspec import FSMap
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import ByteRequest, Store
from zarr.buffer import cpu
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore, ZipStore

from distlearn.io.files import StorageOptions, redact_errors, redact_location, resolve_location
from distlearn.io.retries import retry_transient_errors

type Metadata = dict[str, Any]

MAX_CONCURRENT_REQUESTS = 32
ZARR_DEFAULT_CONCURRENCY = 10
SYNCHRONOUS_PIPELINE = {
    "codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline",
    "codec_pipeline.max_workers": 1,  # other tasks use the other cores
}


class ZipArchive(ZipStore):
    """A read-only zip file whose central directory is parsed once per process, not per task."""

    def __init__(self, path: Path, cache_key: uuid.UUID) -> None:
        super().__init__(path, mode="r")
        self.cache_key = cache_key  # a later read_zarr may find another file at `path`

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_zip_archive, (self.path, self.cache_key)


@functools.lru_cache(maxsize=8)
def _open_zip_archive(path: Path, cache_key: uuid.UUID) -> ZipArchive:
    return ZipArchive(path, cache_key)


class RetryingStore(WrapperStore[Any]):
    """Retries each request after a transient error, and keeps credentials out of its errors."""

    get_ranges = Store.get_ranges  # type: ignore[assignment]  # through `get`, to be retried

    def __repr__(self) -> str:
        store = self._store
        if isinstance(store, FsspecStore):
            return redact_location(store.fs.unstrip_protocol(store.path))
        return redact_location(str(getattr(store, "root", None) or getattr(store, "path", store)))

    __str__ = __repr__

    async def send_request[T](self, key: str, request: Callable[[], Awaitable[T]]) -> T:
        @retry_transient_errors
        async def await_request() -> T:
            return await request()

        options = getattr(getattr(self._store, "fs", None), "storage_options", None)
        with redact_errors(f"{self}/{key}", options):
            return await await_request()

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        request = functools.partial(self._store.get, key, prototype, byte_range)
        with suppress(FileNotFoundError, NotADirectoryError):  # the store itself is absent
            return await self.send_request(key, request)

    def get_sync(self, key: str, **options: Any) -> Any:
        try:  # without the cost of a retry loop, which matters for small chunks
            return self._store.get_sync(key, **options)
        except FileNotFoundError, NotADirectoryError:
            return None
        except OSError:
            with redact_errors(f"{self}/{key}"):
                return retry_transient_errors(self._store.get_sync)(key, **options)

    async def set(self, key: str, value: Any) -> None:
        await self.send_request(key, lambda: self._store.set(key, value))

    async def delete(self, key: str) -> None:
        await self.send_request(key, lambda: self._store.delete(key))

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._list_names(self._store.list_prefix, prefix)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._list_names(self._store.list_dir, prefix)

    async def _list_names(self, method: Any, prefix: str) -> AsyncIterator[str]:
        with suppress(FileNotFoundError):
            for name in await self.send_request(prefix, lambda: _collect_names(method(prefix))):
                yield name


@dataclass(frozen=True, repr=False)
class StoreLocation:
    store: Store
    path: str = ""

    @classmethod
    def from_store(
        cls, store: Any, storage_options: StorageOptions = None, read_only: bool = True
    ) -> StoreLocation:
        """Local paths are made absolute, because workers have their own working directories."""
        if isinstance(store, str | os.PathLike):
            return cls(_open_store(os.fspath(store), storage_options, read_only))
        if storage_options:
            raise ValueError("storage_options apply to a URL, not to a store that is already open.")
        path = ""
        if isinstance(store, zarr.Array | zarr.Group | StorePath):
            store, path = store.store, store.path
        if isinstance(store, FSMap):
            store = FsspecStore.from_mapper(store, read_only)
        elif isinstance(store, ZipStore) and store.path:
            store = _open_store(str(store.path), None, read_only)
        elif type(store) is LocalStore:
            store = LocalStore(store.root.absolute(), read_only=read_only or store.read_only)
        elif not isinstance(store, Store):
            raise TypeError(f"store must be a path, a URL or a Zarr store; got {type(store)}.")
        return cls(store, path)

    @property
    def store_path(self) -> StorePath:
        return StorePath(RetryingStore(self.store), self.path)

    @property
    def is_synchronous(self) -> bool:
        """Blocking requests would bypass the asynchronous methods that a subclass overrides."""
        return type(self.store) in (LocalStore, MemoryStore)

    @property
    def parent(self) -> StoreLocation:
        return replace(self, path=posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> StoreLocation:
        parts = [part for part in f"{self.path}/{name}".split("/") if part]
        if {".", ".."} & set(parts):
            raise ValueError(f"A name within a store cannot contain '.' or '..'; got {name!r}.")
        return replace(self, path="/".join(parts))

    def __repr__(self) -> str:
        return f"{self.store_path.store}/{self.path}".rstrip("/")

    def read_objects(self, *keys: str, byte_range: ByteRequest | None = None) -> list[bytes | None]:
        """Return the contents of each key, or None if it is absent."""
        paths = [self.store_path / key for key in keys]
        if self.is_synchronous:
            buffers = [path.get_sync(byte_range=byte_range) for path in paths]
        else:
            buffers = _run_requests(path.get(byte_range=byte_range) for path in paths)
        return [None if buffer is None else buffer.to_bytes() for buffer in buffers]

    def write_objects(self, objects: dict[str, bytes]) -> None:
        _run_requests(
            (self.store_path / key).set(cpu.Buffer.from_bytes(data))
            for key, data in objects.items()
        )

    def delete_objects(self, keys: Iterable[str]) -> None:
        """Delete the keys, and any local directories that this leaves empty."""
        keys = list(keys)
        _run_requests((self.store_path / key).delete() for key in keys)
        if isinstance(self.store, LocalStore):
            directories = {directory for key in keys for directory in Path(key).parents}
            for directory in sorted(directories, reverse=True):
                with suppress(OSError):  # not empty
                    (self.store.root / self.path / directory).rmdir()

    def list_keys(self) -> list[str]:
        """Return the keys of all objects below this location."""
        prefix = f"{self.path}/".lstrip("/")
        keys = _run_coroutine(_collect_names(self.store_path.store.list_prefix(prefix)))
        return [key.removeprefix(prefix) for key in keys]

    def list_children(self) -> list[str]:
        """Return the names one level down, if the store can list them."""
        if not self.store.supports_listing:
            return []
        names = _run_coroutine(_collect_names(self.store_path.store.list_dir(self.path)))
        return sorted({name.strip("/") for name in names} - {""})

    def read_metadata(self) -> Metadata | None:
        """Return the node's own metadata, since a group's consolidated copy may be stale.

        Format 2 gets the `node_type`, `attributes` and `dimension_names` of format 3.
        """
        try:
            if document := self.read_objects("zarr.json")[0]:
                return json.loads(document)
            array, group, attribute_document = self.read_objects(".zarray", ".zgroup", ".zattrs")
            if not (document := array or group):
                return None
            attributes = json.loads(attribute_document or "{}")
            return json.loads(document) | {
                "node_type": "array" if array else "group",
                "attributes": attributes,
                "dimension_names": attributes.get("_ARRAY_DIMENSIONS"),
            }
        except json.JSONDecodeError as error:
            raise ValueError(f"The Zarr metadata of {self} is damaged: {error}.") from error

    def open_array(self, metadata: Any, **config: Any) -> Any:
        """Return the array that `metadata` describes, whether or not that is stored here."""
        return zarr.AsyncArray(metadata, self.store_path, cast(Any, config))

    def access_array(
        self, metadata: Any, operation: Callable[[Any], Coroutine[Any, Any, Any]], **config: Any
    ) -> Any:
        """Return the result of `operation` on the `AsyncArray` that `metadata` describes."""
        settings = dict(SYNCHRONOUS_PIPELINE) if self.is_synchronous else {}

        async def run_operation() -> Any:
            if zarr.config.get("async.concurrency") == ZARR_DEFAULT_CONCURRENCY:
                settings["async.concurrency"] = MAX_CONCURRENT_REQUESTS
            # These settings are global, and are read as an operation starts. An eager start
            # restores them before the event loop runs any other operation.
            with zarr.config.set(settings):
                array = self.open_array(metadata, **config)
                task = asyncio.create_task(operation(array), eager_start=True)
            return await task

        return _run_coroutine(run_operation())


def _open_store(location: str, storage_options: StorageOptions, read_only: bool) -> Store:
    filesystem, path = resolve_location(location, storage_options)
    if not isinstance(filesystem, LocalFileSystem):
        defaults: dict[str, Any] = {}
        if filesystem.async_impl or filesystem.protocol == "ftp":  # others may reject the option
            defaults["use_listings_cache"] = False  # workers write to the store too
        if "s3" in filesystem.protocol:
            defaults["max_concurrency"] = 1  # or s3fs requests each object's size before reading
        return FsspecStore.from_url(location, defaults | (storage_options or {}), read_only)
    if Path(path).is_dir() or not (Path(path).exists() or path.endswith(".zip")):
        return LocalStore(path, read_only=read_only)
    if not read_only:
        raise ValueError(f"{path} is a file or a zip archive. Write to a directory.")
    if Path(path).exists() and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not a Zarr store: neither a directory nor a closed zip file.")
    return ZipArchive(Path(path), uuid.uuid4())


async def _collect_names(names: AsyncIterator[str]) -> list[str]:
    return [name async for name in names]


def _run_requests(requests: Iterable[Awaitable[Any]]) -> list[Any]:
    """Return the result of each request. If one fails, none is still running afterwards."""

    async def gather_results() -> list[Any]:
        results = []
        for batch in itertools.batched(requests, MAX_CONCURRENT_REQUESTS, strict=False):
            for result in await asyncio.gather(*batch, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                results.append(result)
        return results

    return _run_coroutine(gather_results())


def _run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` on the event loop that owns the connections of every Zarr store.

    Zarr's public API has no blocking requests to a remote store, but it awaits any store's
    `getsize_prefix` on that loop.
    """
    store = _CoroutineStore(coroutine)
    zarr.Array(zarr.AsyncArray(_get_empty_metadata(), StorePath(store))).nbytes_stored()
    return store.result


class _CoroutineStore(MemoryStore):
    def __init__(self, coroutine: Awaitable[Any]) -> None:
        super().__init__()
        self.coroutine = coroutine

    async def getsize_prefix(self, prefix: str) -> int:
        self.result = await self.coroutine
        return 0


@functools.cache
def _get_empty_metadata() -> Any:
    return zarr.create_array({}, shape=0, dtype=bool, compressors=None).metadata
