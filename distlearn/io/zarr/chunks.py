"""Reads row ranges with Zarr's reader, and raises where that would return wrong values."""

import socket
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from zarr.abc.store import RangeByteRequest
from zarr.codecs import ShardingCodec
from zarr.errors import ChunkNotFoundError

from distlearn.io.zarr.staging import METADATA_KEYS, VERSION_KEY
from distlearn.io.zarr.stores import Metadata, StoreLocation

type Selection = tuple[slice, ...]

# Other values will hardly ever encode to a chunk with the same prefix.
CHECKSUM_RANGE = RangeByteRequest(0, 16384)


class ChunkReader:
    """Reads an array as it was when opened. Rows run along `row_axis`, and come out first."""

    def __init__(
        self, location: StoreLocation, metadata: Metadata, row_axis: int, fill_absent: bool
    ) -> None:
        if (grid := metadata.get("chunk_grid", {"name": "regular"})["name"]) != "regular":
            raise ValueError(f"{location} has a {grid} chunk grid. Copy it to a regular one.")
        self.location, self.row_axis, self.fill_absent = location, row_axis, fill_absent
        array = location.open_array(metadata | {"attributes": {}})  # every task would carry them
        self.metadata, self.shape = array.metadata, array.shape
        self.chunk_shape = [max(size, 1) for size in array.chunks]
        self.shard_shape = array.shards or self.chunk_shape
        self.chunk_rows = max(1, min(self.chunk_shape[row_axis], self.shape[row_axis]))
        # NumPy's StringDType breaks much of Dask and scikit-learn.
        self.dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype.newbyteorder("=")
        self.checksums = self._compute_checksums(is_thorough=True)

    def read_rows(self, start: int, stop: int) -> Any:
        selection = tuple(slice(0, size) for size in self.shape)
        selection = _replace_slice(selection, self.row_axis, slice(start, stop))
        result = self._try_read(selection)
        if isinstance(result, PermissionError | ConnectionError):
            message = f"Cannot read rows {start}:{stop} of the Zarr array {self.location}."
            raise type(result)(f"{message} {result}")
        # After the read, so that no change falls in between. Most reads spend two requests on it.
        is_failure = isinstance(result, Exception)
        self._check_unchanged(is_failure or start == 0 or stop == self.shape[self.row_axis])
        if is_failure:
            raise self._build_chunk_error(selection, result)
        return np.moveaxis(result, self.row_axis, 0)

    def _try_read(self, selection: Selection) -> Any:
        """Return the selected values, or the exception that reading them raised."""
        codecs = getattr(self.metadata, "codecs", ())
        try:
            if self.fill_absent or not any(isinstance(each, ShardingCodec) for each in codecs):
                return self._read_selection(selection, self.metadata.fill_value)
            return self._read_complete_shards(selection)
        except MemoryError:
            raise
        except ExceptionGroup as group:  # from concurrent requests to one shard
            return group.exceptions[0]
        except Exception as error:  # every codec has its own types
            return error

    def _read_selection(self, selection: Selection, fill_value: Any) -> Any:
        values = self.location.access_array(
            replace(self.metadata, fill_value=fill_value),
            lambda array: array.getitem(selection),
            read_missing_chunks=self.fill_absent,
        )
        return np.asarray(values, self.dtype, order="C")

    def _read_complete_shards(self, selection: Selection) -> Any:
        """Zarr silently fills a chunk absent from a shard; only its values follow `fill_value`."""
        if self.dtype.kind in "bOSU":
            sentinel = self.metadata.dtype.cast_scalar("q")
        else:  # a bit pattern that is rare in data, so that most reads need no second one
            sentinel = np.frombuffer(b"q" * self.dtype.itemsize, self.dtype)[0]
        values = self._read_selection(selection, sentinel)
        if (is_sentinel := values == sentinel).any():
            control_values = self._read_selection(selection, self.metadata.dtype.default_scalar())
            if (control_values[is_sentinel] != sentinel).any():
                raise ChunkNotFoundError("A chunk is absent from its shard.")
        return values

    def _build_chunk_error(self, selection: Selection, error: Exception) -> ValueError:
        """Bisect `selection` along each axis to find the first failing chunk, and name it."""
        for axis, size in enumerate(self.chunk_shape):
            while (first := selection[axis].start // size) < (selection[axis].stop - 1) // size:
                middle = (first + 1 + (selection[axis].stop - 1) // size) // 2 * size
                lower_half = _replace_slice(selection, axis, slice(selection[axis].start, middle))
                if isinstance(result := self._try_read(lower_half), Exception):
                    selection, error = lower_half, result
                else:
                    selection = _replace_slice(selection, axis, slice(middle, selection[axis].stop))
        start = selection[self.row_axis].start // self.chunk_rows * self.chunk_rows
        stop = min(start + self.chunk_rows, self.shape[self.row_axis])
        key = self._get_chunk_key([each.start for each in selection])
        chunk = (
            f"In the Zarr array {self.location}, the chunk for rows {start}:{stop} "
            f"(zero-based, {start} to {stop - 1}; key {key})"
        )
        if not isinstance(error, ChunkNotFoundError):
            return ValueError(f"{chunk} is damaged or unreadable: {error}")
        return ValueError(
            f"{chunk} is absent. Either it was lost, as by an interrupted write, or Zarr omitted "
            f"it because it held only the fill value, {self.metadata.fill_value}. If you know it "
            'was omitted, open the array with read_zarr(..., missing_chunks="fill").'
        )

    def _get_chunk_key(self, element_index: list[int]) -> str:
        """Return the key of the chunk or shard that holds an element."""
        pairs = zip(element_index, self.shard_shape, strict=True)
        return self.metadata.encode_chunk_key(tuple(index // size for index, size in pairs))

    def _compute_checksums(self, is_thorough: bool) -> list[Any]:
        """Checksum the version, the first chunk and, if `is_thorough`, the last and metadata."""
        keys = [self._get_chunk_key([0] * len(self.shape))]
        if is_thorough:
            keys.append(self._get_chunk_key([max(size - 1, 0) for size in self.shape]))
            keys.append(METADATA_KEYS[self.metadata.zarr_format][-1])
        try:
            objects = self.location.read_objects(VERSION_KEY, *keys, byte_range=CHECKSUM_RANGE)
        except PermissionError:  # as S3 reports an absent version to a client that cannot list
            objects = [None, *self.location.read_objects(*keys, byte_range=CHECKSUM_RANGE)]
        return [None if data is None else zlib.crc32(data) for data in objects]

    def _check_unchanged(self, is_thorough: bool) -> None:
        # An absent first chunk would not show that the whole store is absent.
        checksums = self._compute_checksums(is_thorough or self.checksums[1] is None)
        if checksums == self.checksums[: len(checksums)]:
            return
        if self.location.read_metadata() is None:
            raise FileNotFoundError(
                f"The Zarr array {self.location} cannot be seen from {socket.gethostname()}. Every "
                "worker must see the store at that location, and it must not be moved or deleted."
            )
        raise RuntimeError(
            f"The Zarr array {self.location} has changed since it was opened, or "
            f"{socket.gethostname()} has another copy. Open it again once it is fully written."
        )


def _replace_slice(selection: Selection, axis: int, replacement: slice) -> Selection:
    return *selection[:axis], replacement, *selection[axis + 1 :]
