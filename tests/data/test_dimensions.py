import dask.dataframe as dd
import pandas as pd
import pytest
import xarray as xr

from distlearn.data.dimensions import align_coordinates, align_rows

FRAME = pd.DataFrame({"x": [1.0, 2, 3], "y": [4.0, 5, 6]}, [2, 0, 1])


def test_reordered_pandas_index_warns():
    with pytest.warns(UserWarning, match="different orders"):
        align_rows(FRAME["y"].sort_index(), FRAME, "y")


def test_sorted_dask_frame_with_unsorted_pandas_rows_raises():
    frame = dd.from_pandas(FRAME, 2)
    for X, y in (frame, FRAME["y"]), (FRAME, frame["y"]):
        with pytest.raises(ValueError, match="sort_index"):
            align_rows(y, X, "y")


@pytest.mark.filterwarnings("error")
def test_consistent_row_orders_are_accepted():
    frame, y = dd.from_pandas(FRAME, 2), FRAME["y"]
    pairs = [(FRAME, y), (FRAME, [4, 5, 6]), (frame, frame["y"]), (frame, y.sort_index())]
    for X, targets in [*pairs, (dd.from_pandas(FRAME, 2, sort=False), y)]:
        assert align_rows(targets, X, "y") is targets


def test_reversed_coordinate_without_an_index_raises():
    X = xr.DataArray([1.0, 2], {"lat": [10, 20]})
    with pytest.raises(ValueError, match="'lat' differs"):
        align_coordinates(X[::-1].drop_indexes("lat"), X, ["lat"], "y")
