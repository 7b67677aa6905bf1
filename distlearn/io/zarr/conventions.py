"""Decodes the CF conventions of an array with named dimensions, through xarray."""

import base64
import re
import warnings
from typing import Any

import numpy as np
lazy import cftime
lazy import xarray as xr

from distlearn.data.values import convert_to_seconds, select_float_dtype
from distlearn.io.zarr.stores import Metadata

VALUE_ATTRIBUTES = ("scale_factor", "add_offset", "_Unsigned")
GREGORIAN_CALENDARS = {"gregorian", "proleptic_gregorian", "standard"}
TIME_UNITS_SEPARATOR = re.compile(r"\s+since\s+", re.IGNORECASE)
NOT_A_TIME = np.iinfo(np.int64).min


class CFDecoder:
    """Maps stored numbers to the values that they encode, with times as seconds."""

    def __init__(
        self, metadata: Metadata, dtype: np.dtype[Any], fill_value: Any, ambiguous_zeros: str
    ) -> None:
        attributes = metadata.get("attributes", {})
        self.encoding = {key: attributes[key] for key in VALUE_ATTRIBUTES if key in attributes}
        self.time_scale = _measure_time_scale(attributes)
        self.markers = _parse_missing_markers(attributes, dtype)
        self.rejects_zeros = False
        if self.time_scale and dtype == np.int64:
            self.markers.append(NOT_A_TIME)
        if attributes.get("dtype") == "bool":
            self.encoding, self.markers = {"dtype": "bool"}, []
        # In format 2, xarray stores its marker as fill_value, but 0 is also Zarr's default.
        elif metadata["zarr_format"] == 2 and fill_value is not None and not np.isnan(fill_value):
            if fill_value != 0 or ambiguous_zeros == "missing":
                self.markers.append(fill_value)
            self.rejects_zeros = ambiguous_zeros == "raise" and fill_value not in self.markers

    def decode_values(self, stored_values: Any) -> Any:
        values = stored_values
        if self.encoding:
            values = _decode_with_xarray(values.ravel(), self.encoding).reshape(values.shape)
        if self.time_scale:
            unit_seconds, epoch_seconds = self.time_scale
            values = values.astype(float) * unit_seconds + epoch_seconds
        # Not by xarray, which fails on markers as other writers store them, and warns of several.
        for marker in self.markers:
            values = values.astype(select_float_dtype(values.dtype), copy=False)
            values[stored_values == marker] = np.nan
        return values


def _decode_with_xarray(vector: Any, encoding: dict[str, Any]) -> Any:
    return xr.decode_cf(xr.Dataset({"values": ("index", vector, encoding)}))["values"].to_numpy()


def _parse_missing_markers(attributes: dict[str, Any], dtype: np.dtype[Any]) -> list[Any]:
    """JSON has no NaN, so xarray stores float markers as base64, and other writers as text."""
    markers = []
    for key in ("_FillValue", "missing_value"):
        for marker in np.ravel(attributes.get(key, [])).tolist():
            if isinstance(marker, str) and marker.endswith("="):
                marker = np.frombuffer(base64.b64decode(marker), "<f8").item()
            marker = float(marker) if isinstance(marker, str) else marker
            if marker is not None and not np.isnan(marker):
                # Writers of _Unsigned data give the marker with either sign.
                markers.append(
                    np.array(marker).astype(dtype) if "_Unsigned" in attributes else marker
                )
    return markers


def _measure_time_scale(attributes: dict[str, Any]) -> tuple[float, float] | None:
    """Return the unit and epoch of a time variable in seconds, by decoding the times 0 and 1."""
    units, calendar = str(attributes.get("units")), attributes.get("calendar", "standard").lower()
    if TIME_UNITS_SEPARATOR.search(units):
        if calendar not in GREGORIAN_CALENDARS:
            raise ValueError(f"Times in the {calendar!r} calendar are not supported.")
        encoding = {"units": TIME_UNITS_SEPARATOR.sub(" since ", units), "calendar": calendar}
    elif str(attributes.get("dtype")).startswith("timedelta"):
        encoding = {"units": units, "dtype": attributes["dtype"]}
    else:
        return None
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        times = _decode_with_xarray(np.arange(2), encoding)
    if times.dtype == object:  # xarray falls back to cftime outside NumPy's range or calendar
        epoch_seconds = cftime.date2num(times[0], "microseconds since 1970-01-01", calendar) / 1e6
        return (times[1] - times[0]).total_seconds(), float(epoch_seconds)
    return float(convert_to_seconds(times[1] - times[0])), float(convert_to_seconds(times[0]))
