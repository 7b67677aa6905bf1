"""xarray cubes: cells as rows, alignment, labeled predictions, and their storage."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold

import distlearn as dl
from distlearn.data import cubes
from distlearn.io.zarr.labeled import ArrayLabels
from tests.clusters import start_threaded_cluster
from tests.data_support import forbid_computation, read_files

DIMENSIONS = ("time", "lat", "lon")
CHUNKS = {"time": 4, "lat": 3, "lon": 8}
LAND_CELL_COUNT = 6 * 3 * 2


def build_regressor():
    return dl.RandomFeatureRegressor("passthrough", alpha=0)


def raise_error(*_, **__):
    raise AssertionError("Injected failure.")


@pytest.fixture(scope="module")
def X():
    rng = np.random.default_rng(0)
    sst = rng.normal(size=(6, 5, 8))
    sst[:, :3, :2] = np.nan
    variables = {
        "depth": (("lon", "lat"), rng.normal(size=(8, 5))),
        "sst": (DIMENSIONS, sst),
        "co2": ("time", rng.normal(size=6)),
    }
    coordinates = {
        "time": pd.date_range("2020-01-01", periods=6),
        "lat": ("lat", np.arange(5.0), {"units": "degrees_north"}),
        "lon": np.arange(8),
        "area": (("lat", "lon"), rng.random((5, 8))),
        "level": 10.0,
    }
    return xr.Dataset(variables, coordinates)


@pytest.fixture(scope="module")
def y(X):
    return 2 * X["sst"] + X["depth"] - 3 * X["co2"]


@pytest.fixture(scope="module")
def model(X, y):
    return build_regressor().fit(X, y)


@settings(max_examples=4)
@given(st.data())
def test_fit_is_independent_of_chunks_and_coordinate_order(X, y, data):
    chunks = st.fixed_dictionaries({name: st.integers(3, 8) for name in DIMENSIONS})
    order = {name: data.draw(st.permutations(range(size))) for name, size in y.sizes.items()}
    target = y.isel(order).transpose(*data.draw(st.permutations(DIMENSIONS)))
    inputs = X.chunk(data.draw(chunks)).assign(depth=X["depth"].chunk(3), co2=X["co2"])
    model = build_regressor().fit(inputs, target.chunk(data.draw(chunks)))
    assert_allclose(model.coef_, [1, 2, -3], atol=1e-5)
    assert model.n_skipped_cells_ == LAND_CELL_COUNT
    xr.testing.assert_allclose(model.predict(inputs), y, atol=1e-4)


def test_prediction_is_lazy_and_keeps_chunks(X, y, model):
    with forbid_computation():
        mean, std = model.predict(X.chunk(CHUNKS), return_std=True)
    assert mean.chunks == std.chunks == y.chunk(CHUNKS).chunks
    xr.testing.assert_equal(std.isnull(), y.isnull())


def test_prediction_is_missing_only_without_any_full_variable(X, y):
    inputs = X.assign(wind=xr.ones_like(X["sst"]).where(X["lon"] > 0))
    is_missing = build_regressor().fit(inputs, y).predict(inputs).isnull()
    xr.testing.assert_equal(is_missing, X["sst"].isnull() & inputs["wind"].isnull())


def test_weights_are_broadcast_and_aligned(X, y, tmp_path):
    target, weights = y + X["sst"] ** 2, (1 + X["lat"] ** 2)[::-1]
    model = build_regressor().fit(X.chunk(CHUNKS), target, weights)
    frame = X.assign(y=target, weight=weights).to_dataframe().dropna()
    rows = frame[list(X)], frame["y"], frame["weight"]
    expected = build_regressor().fit(*rows)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-5)
    assert model.score(X, target, weights) == pytest.approx(expected.score(*rows))
    dl.save(model, tmp_path / "model")
    assert dl.load(tmp_path / "model").n_skipped_cells_ == LAND_CELL_COUNT


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda y: y.assign_coords(lat=y["lat"] + 0.5), "'lat' differs.*lacks 0.0, and has 0.5"),
        (lambda y: y.assign_coords(lat=[0.0, 0, 1, 2, 3]), "'lat' differs.*duplicates"),
        (lambda y: y.drop_vars("lat")[:, ::-1], "'area' differs"),
        (lambda y: y[1:], "'time' has length 6 in X, but 5 in y"),
        (lambda y: y.rename(lat="latitude"), "dimensions of X.*latitude"),
        (lambda y: y.mean("time"), "dimensions of X"),
        (lambda y: y * np.nan, "no value in any of the 240 cells"),
        (lambda y: y.to_numpy().ravel(), "y must be an xarray DataArray"),
    ],
)
def test_mismatched_target_is_rejected(X, y, modify, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build_regressor().fit(X, modify(y))


@pytest.mark.parametrize("is_matrix", [False, True])
def test_stacked_rows_align_by_coordinates(X, y, is_matrix):
    inputs = X.fillna(0).broadcast_like(y).stack(sample=DIMENSIONS)
    target = (2 * X["sst"].fillna(0)).sortby("lat", ascending=False).stack(sample=DIMENSIONS)
    inputs = inputs.to_dataarray() if is_matrix else inputs
    model = build_regressor().fit(inputs, target)
    assert_allclose(model.coef_, [0, 2, 0], atol=1e-5)
    assert type(model.predict(inputs)) is np.ndarray


def test_variables_keep_their_kinds(X, y):
    basin = xr.where(X["depth"] > 0, "north", "south")
    inputs = X.assign(
        basin=basin.astype(object).where(X["lon"] > 3),
        sensor=("lon", pd.Categorical([7, 9, 8, 7, 9, 8, 7, None])),
        date=X["time"],
        is_coast=X["lat"] > 2,
    )
    target = y + 5 * (inputs["basin"] == "north") + 4 * (X["lon"] % 3 == 2)
    inputs = inputs.assign(sst=X["sst"].chunk(lon=2))
    model = dl.RandomFeatureRegressor("passthrough", alpha=1e-9).fit(inputs, target)
    assert model.schema_.kinds[3:] == ["category", "category", "datetime", "number"]
    xr.testing.assert_allclose(model.predict(inputs), target, atol=1e-2)


def test_several_targets_skip_cells_that_lack_any(X, y):
    targets = xr.Dataset({"first": y, "second": -y.where(X["lon"] < 7)})
    for target in (targets, targets.to_dataarray("gas").chunk(gas=1)):
        model = build_regressor().fit(X, target)
        assert model.n_skipped_cells_ == LAND_CELL_COUNT + 6 * 5
        xr.testing.assert_allclose(model.predict(X).isel(output=1), -y, atol=1e-4)


@pytest.mark.parametrize("classes", [["cold", "warm"], [3, 5]])
def test_classifier_skips_and_predicts_missing_labels(X, y, classes, tmp_path):
    labels = xr.where(y > 0, *classes[::-1]).where(y.notnull()).chunk(CHUNKS)
    model = dl.RandomFeatureClassifier("passthrough", alpha=1e-3).partial_fit(X, labels)
    assert (model.classes_.tolist(), model.n_skipped_cells_) == (classes, LAND_CELL_COUNT)
    predicted = model.predict(X).compute()
    xr.testing.assert_equal(predicted.isnull(), y.isnull())
    accuracy = float((predicted == labels).sum() / y.count())
    assert model.score(X, labels) == pytest.approx(accuracy)
    assert accuracy > 0.95
    probabilities = model.predict_proba(X)
    xr.testing.assert_equal(
        probabilities.sel(output=classes[1], drop=True) > 0.5, model.decision_function(X) > 0
    )
    for name, array in {"label": model.predict(X), "probability": probabilities}.items():
        dl.write_zarr(array, tmp_path, name)
        xr.testing.assert_equal(xr.open_zarr(tmp_path, consolidated=False)[name], array)


def test_search_aligns_groups(X, y):
    search = dl.StreamingSearch(build_regressor(), {"alpha": [1e-9, 10.0]}, cv=GroupKFold(3))
    search.fit(X.chunk(CHUNKS), y[:, ::-1], groups=X["time"].dt.day)
    assert search.best_params_ == {"alpha": 1e-9}
    assert search.n_skipped_cells_ == search.best_estimator_.n_skipped_cells_ == LAND_CELL_COUNT
    assert search.score(X, y) == pytest.approx(1)


def test_wide_transform_splits_chunks(X, monkeypatch):
    monkeypatch.setattr(cubes, "MAX_PARTITION_BYTES", 4000)
    feature_map = dl.RandomFourier(16, random_state=0).fit(X)
    assert feature_map.schema_.missing_indices == ()
    features = feature_map.transform(X)
    assert features.data.chunksize == (1, 3, 8, 16)
    frame = X.to_dataframe(DIMENSIONS)[list(X)]
    expected = np.where(frame[["sst"]].isna(), np.nan, feature_map.transform(frame))
    assert_allclose(features.to_numpy().reshape(-1, 16), expected, atol=1e-6)


def test_cluster_matches_threads(X, y, tmp_path):
    inputs = X.chunk(CHUNKS)
    expected = build_regressor().fit(inputs, y)
    with start_threaded_cluster():
        model = build_regressor().fit(inputs, y)
        dl.write_zarr(model.predict(inputs), tmp_path)
    assert_array_equal(model.coef_, expected.coef_)
    actual = xr.open_zarr(tmp_path, consolidated=False)["prediction"]
    xr.testing.assert_identical(actual, expected.predict(inputs))


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(4, 128, 128), (256, 16, 16)])
def test_memory_is_bounded_by_chunks(model, chunks, tmp_path):
    sst = da.random.default_rng(0).random((256, 128, 128), chunks=chunks)
    inputs = xr.Dataset({"depth": ("lat", np.ones(128)), "sst": (DIMENSIONS, sst), "co2": 0.0})
    tracemalloc.start()
    try:
        with dask.config.set(scheduler="synchronous"):
            dl.write_zarr(model.predict(inputs), tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < sst.nbytes / 2
    assert xr.open_zarr(tmp_path, consolidated=False)["prediction"].data.chunksize == chunks


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_write_zarr_adds_to_an_xarray_store(X, y, zarr_format, tmp_path):
    X.to_zarr(tmp_path, zarr_format=zarr_format)
    labels = y.copy(data=np.where(y > 0, "warm", "cold")).where(y.notnull())
    times = y.copy(data=X["time"].broadcast_like(y).data).where(y.notnull())
    numbers = y.assign_attrs(units="K", bound=np.float32(2)).expand_dims(member=["a", "b"])
    for array in (labels, times, numbers, numbers.chunk(time=4) + 1, y.chunk(lat=(1, 4)) > 0):
        dl.write_zarr(array, tmp_path, "result", overwrite=True)
        stored = xr.open_zarr(tmp_path)
        xr.testing.assert_identical(stored["result"], array.rename("result"))
        xr.testing.assert_identical(stored[list(X)], X)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda y: y[:, ::-1], "coordinate '(lat|area)' differs.*other"),
        (lambda y: y.assign_coords(level=20.0), "coordinate 'level' differs"),
        (lambda y: y.drop_vars("time")[1:], "'time' has length 5, but 6"),
    ],
)
def test_write_zarr_protects_shared_coordinates(y, modify, message, tmp_path):
    for name in ("other", "result"):
        dl.write_zarr(y, tmp_path, name)
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=message):
        dl.write_zarr(modify(y), tmp_path, "result", overwrite=True)
    assert read_files(tmp_path) == files


def test_overwrite_never_pairs_values_with_other_coordinates(y, tmp_path, monkeypatch):
    old = y.rename("result")
    new = old[:, ::-1].assign_coords(time=xr.date_range("2000", periods=6, calendar="360_day"))

    def read_result():
        return xr.open_zarr(tmp_path, consolidated=False)["result"].compute()

    dl.write_zarr(old, tmp_path)
    with pytest.raises(FileExistsError):
        dl.write_zarr(new, tmp_path)
    failing = new.copy(data=new.chunk().data.map_blocks(raise_error, meta=new.data))
    with pytest.raises(AssertionError):
        dl.write_zarr(failing, tmp_path, overwrite=True)
    xr.testing.assert_identical(read_result(), old)
    with monkeypatch.context() as patch:
        patch.setattr(ArrayLabels, "write_coordinates", raise_error)
        with pytest.raises(AssertionError):
            dl.write_zarr(new, tmp_path, overwrite=True)
    with pytest.raises(RuntimeError, match="Zstd"):
        read_result()
    for array in (new, new[2:]):
        dl.write_zarr(array, tmp_path, overwrite=True)
        xr.testing.assert_identical(read_result(), array)


def test_matrix_without_name_is_stored_as_an_array(X, tmp_path):
    matrix = X["depth"].rename(lon="feature")
    dl.write_zarr(matrix, tmp_path)
    assert_array_equal(dl.read_zarr(tmp_path), matrix.T)
