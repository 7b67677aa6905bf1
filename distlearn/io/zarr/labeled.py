"""The coordinates and attributes of an xarray DataArray, stored as xarray stores them."""

import posixpath
import warnings
from typing import Any

import numpy as np
import zarr
lazy import pandas as pd
lazy import xarray as xr

from distlearn.io.zarr.staging import METADATA_KEYS
from distlearn.io.zarr.stores import StoreLocation

MISSING_TEXT = "<NA>"


class ArrayLabels:
    """What `array` adds to its group. A conflict with the group's other arrays is an error."""

    def __init__(self, array: Any, location: StoreLocation) -> None:
        self.group, self.name = location.parent, posixpath.basename(location.path)
        if self.name in {*array.coords, *array.dims} and array.dims != (self.name,):
            raise ValueError(f"name={self.name!r} is one of the array's coordinates or dimensions.")
        stacked = [
            name for name in array.dims if isinstance(array.indexes.get(name), pd.MultiIndex)
        ]
        array = array.reset_index(stacked).drop_vars(self.name, errors="ignore").drop_encoding()
        self.coordinates = array.coords.to_dataset().compute()
        group_metadata = self.group.read_metadata() or {"zarr_format": 3}
        self.zarr_format = group_metadata["zarr_format"]
        self.stale_names: list[str] = []
        self.objects = self._encode_objects(array)
        self.attributes = dict(zarr.open_array(self.objects, path=self.name, mode="r").attrs)
        self.attributes.pop("_ARRAY_DIMENSIONS", None)
        if names := [str(name) for name in array.coords if name not in array.dims]:
            self.attributes["coordinates"] = " ".join(names)
        self.values = array.data
        if array.dtype == object:
            self.values = array.fillna(MISSING_TEXT).data
            self.attributes["_FillValue"] = MISSING_TEXT
        self._compare_with_group(dict(array.sizes))

    def write_coordinates(self) -> None:
        """Write those that the group lacks or that have changed, each with its metadata last."""
        metadata_keys = METADATA_KEYS[self.zarr_format]
        zarr.open_group(self.group.store_path, mode="a", zarr_format=self.zarr_format)
        for name in map(str, self.coordinates.coords):
            location = self.group / name
            if name in self.stale_names:
                location.delete_objects(metadata_keys)
                location.delete_objects(location.list_keys())
            keys = (key.partition("/")[2] for key in self.objects if key.startswith(f"{name}/"))
            for key in sorted(keys, key=lambda key: key == metadata_keys[-1]):
                location.write_objects({key: self.objects[f"{name}/{key}"].to_bytes()})

    def _encode_objects(self, array: Any) -> dict[str, Any]:
        """Return a store in memory with the coordinates, and the metadata of a placeholder."""
        dtype = array.dtype if array.dtype.kind in "iuf" else np.int8
        placeholder = (), np.zeros((), dtype), array.attrs
        objects: dict[str, Any] = {}
        with warnings.catch_warnings(action="ignore", category=zarr.errors.ZarrFutureWarning):
            self.coordinates.assign({self.name: placeholder}).to_zarr(
                zarr.storage.MemoryStore(objects),
                zarr_format=self.zarr_format,
                consolidated=False,
                write_empty_chunks=True,
            )
        return objects

    def _compare_with_group(self, sizes: dict[str, int]) -> None:
        """Drop the coordinates that are stored already, and find those that may be replaced."""
        nodes = {name: (self.group / name).read_metadata() for name in self.group.list_children()}
        old_metadata = nodes.pop(self.name, None)
        shapes = {
            name: dict(zip(node.get("dimension_names") or (), node.get("shape", ()), strict=False))
            for name, node in nodes.items()
            if node
        }
        names = [name for name in self.coordinates.coords if name in shapes]
        other_names = sorted(shapes.keys() - names)
        for name in names:
            if self._read_coordinate(name).equals(self.coordinates.variables[name]):
                self.coordinates = self.coordinates.drop_vars(name)
                continue
            # A subgroup inherits every coordinate, and a scalar coordinate labels every array.
            users = [
                other
                for other in other_names
                if not (shapes[name] and shapes[other]) or shapes[name].keys() & shapes[other]
            ]
            if users or not old_metadata or not _is_coordinate(name, old_metadata):
                raise ValueError(
                    f"The coordinate {name!r} differs from that in {self.group}, which "
                    f"{users or 'the group'} would lose. Reindex the array to it, rename the "
                    "coordinate, or write to another group."
                )
            self.stale_names.append(name)
        for other in other_names:
            for name, size in shapes[other].items():
                if sizes.get(name, size) != size:
                    raise ValueError(
                        f"The dimension {name!r} has length {sizes[name]}, but {size} in "
                        f"{self.group / other}. Rename it, or write to another group."
                    )

    def _read_coordinate(self, name: str) -> Any:
        return xr.open_zarr(
            self.group.store_path.store,
            self.group.path or None,
            chunks=None,
            consolidated=False,
            decode_coords=False,
            create_default_indexes=False,
            drop_variables=set(self.group.list_children()) - {name},
        ).variables[name]


def _is_coordinate(name: str, metadata: dict[str, Any]) -> bool:
    listed_names = str(metadata.get("attributes", {}).get("coordinates", "")).split()
    return name in [*(metadata.get("dimension_names") or ()), *listed_names]
