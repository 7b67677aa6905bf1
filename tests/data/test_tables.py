from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency

from distlearn.data.dataset import BlockedDataset
from distlearn.data.values import validate_finite
from tests.data_support import (
    TABLE,
    build_classifier,
    build_regressor,
    forbid_computation,
    load_block,
)

FRAME = pd.DataFrame(TABLE, columns=list("abcdef"))


def convert_to_dask(frame):
    return dd.from_pandas(frame, npartitions=3).clear_divisions()


@pytest.fixture(params=[lambda frame: frame, convert_to_dask], ids=["pandas", "dask"])
def convert(request):
    return request.param


def test_frames_and_arrays_give_the_same_model(convert):
    model = build_regressor().fit(convert(FRAME), convert(FRAME["a"]), convert(FRAME["b"].abs()))
    expected = build_regressor().fit(TABLE, TABLE[:, 0], np.abs(TABLE[:, 1]))
    assert_array_equal(model.coef_, expected.coef_)
    with forbid_computation():
        predictions = model.predict(convert(FRAME))
    assert_allclose(np.asarray(predictions), expected.predict(TABLE), atol=1e-6)
    with pytest.raises(ValueError, match="same order"):
        model.predict(convert(FRAME[list("bacdef")]))
    with pytest.warns(UserWarning, match="fitted with feature names"):
        model.predict(TABLE)


def test_column_names_are_checked_as_in_scikit_learn():
    check_dataframe_column_names_consistency("RandomFeatureRegressor", build_regressor())


@pytest.mark.parametrize(
    "dtype", ["Int8", "Float32", "boolean", "category", "int64[pyarrow]", "Sparse[float]", "m8[s]"]
)
def test_numeric_types_convert_to_floats_with_nan(convert, dtype):
    frame = pd.DataFrame({"a": 2.5, "b": pd.Series([1, 0, None], dtype=dtype)})
    assert_array_equal(
        load_block(convert(frame)).X.to_numbers(), [[2.5, 1], [2.5, 0], [2.5, np.nan]]
    )


def test_decimals_convert_to_floats():
    frame = pd.DataFrame({"a": [Decimal("1.5"), pd.NA]})
    assert_array_equal(load_block(frame).X.to_numbers(), [[1.5], [np.nan]])


@pytest.mark.parametrize("missing", [None, pd.NA, pd.NaT])
def test_missing_object_target_error_names_the_row(missing):
    with pytest.raises(ValueError, match="y contains NaN in row 1"):
        build_regressor().fit(TABLE[:3], np.array([1.5, missing, 2], object))


def test_missing_date_label_error_names_the_row():
    with pytest.raises(ValueError, match="y contains NaN in row 2"):
        build_classifier().fit(TABLE[:3], np.array(["2020", "2021", "NaT"], "M8[D]"))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_invalid_target_error_names_the_column_and_row(convert, value, word):
    y = FRAME["a"].rename("price").mask(FRAME.index == 200, value)
    with pytest.raises(ValueError, match=f"y contains {word} in row 200, column 'price'"):
        build_regressor().fit(convert(FRAME), convert(y))


@pytest.mark.parametrize("X", [FRAME.to_records(index=False), FRAME.to_dict("list")])
def test_record_input_error_suggests_a_data_frame(X):
    with pytest.raises(ValueError, match="Make a data frame"):
        build_regressor().fit(X, TABLE[:, 0])


def test_series_as_X_raises(convert):
    with pytest.raises(ValueError, match="two dimensions"):
        build_regressor().fit(convert(FRAME["a"]), TABLE[:, 0])


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        (["no", "yes"], "str"),
        (["no", "yes"], "category"),
        ([3, 7], "Int64"),
        ([False, True], "boolean"),
    ],
)
def test_labels_keep_their_values(convert, labels, dtype):
    y = pd.Series(np.array(labels)[(TABLE[:, 0] > 0).astype(int)], dtype=dtype)
    model = build_classifier().fit(convert(FRAME), convert(y))
    assert repr(model.classes_.tolist()) == repr(labels)
    y[200] = None
    with pytest.raises(ValueError, match="row 200"):
        build_classifier().fit(convert(FRAME), convert(y))


@pytest.mark.parametrize(
    "y", [pl.Series("y", ["b", "a"], pl.Categorical), pa.chunked_array([["b"], ["a"]])]
)
def test_polars_and_arrow_series_are_vectors(y):
    assert load_block(np.eye(2), y).y.tolist() == ["b", "a"]


def test_times_are_seconds_in_any_unit_and_zone(convert):
    times = pd.Series(pd.to_datetime(["1970-01-02", "2020-01-01"]))
    columns = [times.astype(f"M8[{unit}]") for unit in ("s", "ms", "ns")]
    columns += [times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), times.astype("category")]
    columns += [times.astype("timestamp[us][pyarrow]"), times.astype("date32[pyarrow]")]
    seconds = np.array([[86400], [1577836800]])
    frame = pd.concat(columns, axis=1, keys=range(len(columns)))
    assert (seconds == load_block(convert(frame)).X.to_numbers()).all()
    objects = pd.DataFrame({"dates": times.dt.date, "timestamps": columns[3].astype(object)})
    assert (seconds == load_block(objects).X.to_numbers()).all()
    for unit in ("D", "ns"):
        assert_array_equal(validate_finite(times.to_numpy(f"M8[{unit}]")[:, None], "X", 0), seconds)


def test_predictions_align_after_a_filter_that_empties_partitions():
    frame = dd.from_pandas(FRAME.sort_values("a"), npartitions=5, sort=False)
    frame = frame[frame["a"] > 0]
    model = build_regressor().fit(frame, frame["b"])
    predictions = model.predict(frame)
    assert isinstance(predictions, dd.Series)
    assert predictions.npartitions == 5
    result = frame.assign(prediction=predictions).compute()
    assert_allclose(result["prediction"], model.predict(result[list(FRAME)]), atol=1e-6)


def test_predictions_align_after_a_merge_on_a_cluster(client):
    model = build_classifier().fit(FRAME, np.where(TABLE[:, 0] > 0, "yes", "no"))
    left = dd.from_pandas(FRAME.assign(key=np.arange(250) % 7), npartitions=4)
    merged = left.merge(dd.from_pandas(pd.DataFrame({"key": range(7)}), npartitions=3), on="key")
    X = merged[list(FRAME)]
    probabilities = model.predict_proba(X).iloc[:, 1]
    result = merged.assign(label=model.predict(X), probability=probabilities).compute()
    assert_array_equal(result["label"], model.predict(result[list(FRAME)]))
    assert_allclose(result["probability"], model.predict_proba(result[list(FRAME)])[:, 1], 1e-5)


def test_row_counts_read_only_the_target_of_a_projectable_source():
    requested = []

    def read_partition(index, columns):
        requested.extend(columns)
        return FRAME[50 * index : 50 * index + 50][columns]

    frame = dd.from_map(read_partition, range(5), meta=FRAME[:0])
    X = frame.drop(columns="a").astype({"b": float})
    assert BlockedDataset(X, frame["a"]).row_count == 250
    assert requested == ["a"] * 5


def test_pass_reads_only_the_columns_of_X_and_y():
    requested = set()

    def read_partition(index, columns):
        requested.update(columns)
        return FRAME[50 * index : 50 * index + 50][columns]

    frame = dd.from_map(read_partition, range(5), meta=FRAME[:0])
    block = load_block(frame[["c", "a"]], frame["b"])
    assert_array_equal(np.c_[block.X.to_numbers(), block.y], TABLE[:, [2, 0, 1]])
    assert requested == set("abc")


def test_X_and_y_share_one_random_permutation_of_a_projection():
    frame = dd.from_pandas(FRAME, npartitions=3)[["a", "b"]]
    frame = frame.map_partitions(lambda partition: partition.sample(frac=1))
    block = load_block(frame, frame["a"])
    assert_array_equal(block.X.to_numbers()[:, 0], block.y)


def test_predictions_of_one_partition_convert_to_an_array():
    model = build_regressor().fit(FRAME, FRAME["b"])
    predictions = model.predict(dd.from_map(lambda _: FRAME, [0], meta=FRAME[:0]))
    assert_allclose(predictions.to_dask_array().compute(), model.predict(FRAME), atol=1e-6)


def test_X_and_y_share_one_read_per_pass():
    calls = []

    def read_partition(index):
        calls.append(index)
        return FRAME[50 * index : 50 * index + 50]

    frame = dd.from_map(read_partition, range(5), meta=FRAME[:0])
    assert_array_equal(load_block(frame.drop(columns="a"), frame["a"]).y, TABLE[:, 0])
    assert np.bincount(calls).tolist() == [2] * 5  # to count the rows, and to load them


def test_X_and_y_share_one_random_shuffle():
    frame = dd.from_pandas(FRAME, npartitions=3)
    frame = frame.map_partitions(lambda partition: partition.sample(frac=1), meta=FRAME)
    frame = frame.shuffle("c", shuffle_method="tasks")
    block = load_block(frame[["a", "b"]], frame["a"])
    assert_array_equal(block.X.to_numbers()[:, 0], block.y)


def test_X_and_y_stay_aligned_through_a_distributed_shuffle(tmp_path, client):
    dd.from_pandas(FRAME, npartitions=6).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path).shuffle("c")
    block = load_block(frame[["a", "b"]], frame["a"])
    assert_array_equal(block.X.to_numbers()[:, 0], block.y)
    assert_array_equal(np.sort(block.y), np.sort(TABLE[:, 0]))
