"""Dask arrays that keep metadata of their store."""

from typing import Any

import dask.array as da


class StoredArray(da.Array):
    """A Dask array with column names, and optionally a reader of arbitrary row ranges."""

    __slots__ = ()  # the same layout as the base class, so that `__class__` can be assigned

    column_names: list[str] | None
    reader: Any  # `reader(start, stop)` returns those rows, decoding `reader.chunk_rows` at a time
    original_name: str

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return _rebuild_persisted_array, (self.column_names, *super().__dask_postpersist__())


def wrap_stored_array(array: Any, names: list[str] | None, reader: Any = None) -> StoredArray:
    """Turn `array` into a `StoredArray`, in place: its constructor varies with query planning."""
    array.__class__ = StoredArray
    vars(array).update(column_names=names, reader=reader, original_name=array.name)
    return array


def _rebuild_persisted_array(
    graph: Any, names: list[str] | None, rebuild: Any, arguments: Any, **options: Any
) -> StoredArray:
    """The persisted array keeps its column names, but not its reader."""
    return wrap_stored_array(rebuild(graph, *arguments, **options), names)
