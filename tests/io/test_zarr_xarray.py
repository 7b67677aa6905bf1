import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import distlearn as dl
from distlearn.data.inputs import convert_to_array
from tests.data_support import (
    TABLE,
    build_regressor,
    create_zarr_array,
    forbid_computation,
    load_block,
)

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
parametrize_formats = pytest.mark.parametrize("zarr_format", [2, 3])

PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 273.0, "_FillValue": -9999}


@parametrize_formats
def test_values_are_decoded_as_xarray_does(tmp_path, zarr_format):
    kelvin = np.array([280.0, np.nan, 0.0, 273.0])
    encodings = {
        "packed": PACKED,
        "marked": {"_FillValue": -9999.0},
        "integers": {"dtype": "int16", "_FillValue": -1},
        "missing_value": {"missing_value": -1.0, "_FillValue": None},
        "plain": {},
    }
    data = xr.Dataset(dict.fromkeys(encodings, ("n", kelvin)))
    data["flag"], data["count"] = ("n", kelvin > 0), ("n", np.arange(4))
    data["unsigned"] = "n", np.array([-1, 0, 1, -56], "i1"), {"_Unsigned": "true"}
    data.to_zarr(tmp_path, zarr_format=zarr_format, encoding=encodings)
    for name, expected in xr.open_zarr(tmp_path).items():
        assert_allclose(dl.read_zarr(tmp_path, name).compute(), expected.values, strict=True)
    assert_allclose(dl.read_zarr(tmp_path, ["packed", "count"]), np.c_[kelvin, :4], atol=1e-9)


@parametrize_formats
def test_plain_zarr_keeps_its_zeros(tmp_path, zarr_format):
    values = np.arange(3.0)
    create_zarr_array(tmp_path, values, zarr_format=zarr_format, fill_value=0)
    assert_array_equal(dl.read_zarr(tmp_path), values)


@parametrize_formats
def test_absent_packed_chunk_raises(tmp_path, zarr_format):
    encoding = {"t": PACKED | {"chunks": (2,)}}
    xr.Dataset({"t": ("n", np.full(4, 280.0))}).to_zarr(
        tmp_path, zarr_format=zarr_format, encoding=encoding
    )
    (tmp_path / ("t/1" if zarr_format == 2 else "t/c/1")).unlink()
    with pytest.raises(ValueError, match=r"rows 2:4 .*absent"):
        dl.read_zarr(tmp_path, "t").compute()


@parametrize_formats
@pytest.mark.parametrize(
    "units", [None, "hours since 1900-1-1 0:0:0", "seconds since 2001-02-03T04:00:00+02:00"]
)
def test_times_decode_to_seconds_from_any_units(tmp_path, zarr_format, units):
    times = np.array(["2020-01-01T06", "NaT", "2020-03-01"], "M8[ns]")
    data = xr.Dataset({"when": ("n", times), "wait": ("n", times - times[0])})
    data.to_zarr(
        tmp_path, zarr_format=zarr_format, encoding={"when": {"units": units} if units else {}}
    )
    seconds = np.array([1577858400, np.nan, 1583020800])
    assert_array_equal(
        dl.read_zarr(tmp_path, ["when", "wait"]), np.c_[seconds, seconds - seconds[0]]
    )


@parametrize_formats
@pytest.mark.parametrize("axes", [("feature", "sample"), ("band", "pixel")])
def test_rows_on_second_axis_are_detected(tmp_path, zarr_format, axes):
    data = xr.Dataset({"X": (axes, TABLE.T), "y": (axes[1], TABLE[:, 0])}, {axes[0]: range(1, 7)})
    data.chunk({axes[0]: 4, axes[1]: 60}).to_zarr(tmp_path, zarr_format=zarr_format)
    assert_array_equal(load_block(dl.read_zarr(tmp_path, "X")).X, TABLE)


def test_ambiguous_axes_must_be_named(tmp_path):
    xr.Dataset({"X": (("a", "b"), TABLE.T)}).to_zarr(tmp_path)
    with pytest.raises(ValueError, match=r"either.*rows='b'"):
        dl.read_zarr(tmp_path, "X")
    with pytest.raises(ValueError, match="rows must be one of 0, 1, 'a', 'b'"):
        dl.read_zarr(tmp_path, "X", rows="c")
    assert_array_equal(dl.read_zarr(tmp_path, "X", rows="b"), TABLE)
    assert_array_equal(dl.read_zarr(tmp_path, "X", rows=0), TABLE.T)


@pytest.mark.parametrize("lazy", [False, True])
def test_xarray_objects_give_named_columns_and_stay_lazy(lazy):
    data = xr.Dataset({n: ("n", TABLE[:, i]) for i, n in enumerate("abcdef")}, {"n": range(250)})
    data = data.chunk(60) if lazy else data
    model = build_regressor().fit(data, data["a"])
    assert model.feature_names_in_.tolist() == list("abcdef")
    for X in (data, data.to_dataarray(), data.to_dataarray().T):
        with forbid_computation():
            array, predictions = convert_to_array(X), model.predict(X)
        assert isinstance(predictions, da.Array) == lazy
        assert_array_equal(array, TABLE)
    with pytest.raises(ValueError, match="same order"):
        model.predict(data[list("fedcba")])


def write_cf_array(path, values, zarr_format, attributes):
    """As converters from netCDF write them."""
    if zarr_format == 3:
        return create_zarr_array(path, values, dimension_names=["t"], attributes=attributes)
    attributes = {"_ARRAY_DIMENSIONS": ["t"], **attributes}
    return create_zarr_array(path, values, zarr_format=2, fill_value=None, attributes=attributes)


@parametrize_formats
@pytest.mark.parametrize(
    ("values", "attributes", "expected"),
    [
        (np.int16([1, -9999]), {"_FillValue": -9999}, [1, np.nan]),
        (np.float32([1, 1e20]), {"_FillValue": [1e20]}, [1, np.nan]),
        (np.float32([1, -9999]), {"missing_value": "-9999", "_FillValue": "NaN"}, [1, np.nan]),
        (np.int8([-2, -1]), {"_Unsigned": "true", "_FillValue": 255}, [254, np.nan]),
        (np.int8([-2, -1]), {"_Unsigned": "true", "_FillValue": -1}, [254, np.nan]),
        (np.uint8([1, 255]), {"_Unsigned": "false"}, [1, -1]),
    ],
)
def test_missing_markers_of_other_writers_are_decoded(
    tmp_path, zarr_format, values, attributes, expected
):
    path = write_cf_array(tmp_path, values, zarr_format, attributes)
    assert_array_equal(dl.read_zarr(path).compute(), expected)


@pytest.mark.parametrize("attributes", [{"units": "days since launch"}, {"missing_value": "n/a"}])
def test_invalid_attributes_error_names_array(tmp_path, attributes):
    with pytest.raises(ValueError, match=r"attributes of the Zarr array .*age.*(launch|n/a)"):
        dl.read_zarr(write_cf_array(tmp_path / "age", np.ones(2), 3, attributes))


@pytest.mark.parametrize(
    ("units", "calendar", "stored_value"),
    [
        ("days since 0001-01-01", "standard", 730_121),  # Julian until 1582
        ("days since 0001-01-01", "proleptic_gregorian", 730_119),
        ("days since 1582-10-04", "gregorian", 152_385),  # the next day was October 15
        ("hrs since 1999-12-31", "standard", 24),
        ("d since 1999-12-30 00:00:00 UTC", "standard", 2),
        ("Minutes Since 2000-1-1 0:0:0 +01:00", "Standard", 60),
        ("nanoseconds since 1999-12-31 23:59:59.5", "standard", 5 * 10**8),
        ("microseconds since 1500-01-01", "proleptic_gregorian", 182_621 * 86_400 * 10**6),
    ],
)
def test_time_units_and_calendars_give_unix_seconds(tmp_path, units, calendar, stored_value):
    write_cf_array(tmp_path, np.array([stored_value]), 3, {"units": units, "calendar": calendar})
    assert_allclose(dl.read_zarr(tmp_path), [946_684_800], rtol=0, atol=1e-4)  # 2000-01-01


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_ambiguous_zero_raises_until_its_meaning_is_given(tmp_path, dtype):
    options = {"zarr_format": 2, "fill_value": 0, "attributes": {"_ARRAY_DIMENSIONS": ["n"]}}
    create_zarr_array(tmp_path / "count", np.array([2, 0, 1], dtype), **options)
    create_zarr_array(tmp_path / "nonzero", np.array([2, 3, 1], dtype), **options)
    assert_array_equal(dl.read_zarr(tmp_path, "nonzero"), np.array([2, 3, 1], dtype), strict=True)
    with pytest.raises(ValueError, match=r'count holds 0 in row 1.*ambiguous_zeros="keep"'):
        dl.read_zarr(tmp_path, ["nonzero", "count"]).compute()
    assert_array_equal(dl.read_zarr(tmp_path, "count", ambiguous_zeros="keep"), [2, 0, 1])
    assert_array_equal(dl.read_zarr(tmp_path, "count", ambiguous_zeros="missing"), [2, np.nan, 1])


def test_zero_declared_missing_is_not_ambiguous(tmp_path):
    attributes = {"_ARRAY_DIMENSIONS": ["n"], "missing_value": 0}
    create_zarr_array(
        tmp_path, np.array([2, 0]), zarr_format=2, fill_value=0, attributes=attributes
    )
    assert_array_equal(dl.read_zarr(tmp_path), [2, np.nan])
