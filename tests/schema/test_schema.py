import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from distlearn.data import layout
from distlearn.data.dataset import BlockedDataset
from distlearn.data.sampling import mix_bits
from distlearn.data.tables import Table
from distlearn.engine.engine import Engine
from distlearn.engine.targets import build_regression_targets
from distlearn.losses import SquaredLoss
from distlearn.schema import categories
from distlearn.schema.inference import fit_with_schema, infer_schema, resolve_categorical_features
from distlearn.schema.target_statistics import fit_target_statistics

FRAME = pd.DataFrame(
    {
        "load": [1.0, np.nan, 5.0, 6.0],
        "code": ["02", "10", "10", None],
        "time": pd.to_datetime(["2024-12-31 18:30", "1969-12-31 06:00", None, "2024-03-01 00:00"]),
        "flag": [True, False, True, True],
    }
)
ATTRIBUTES = {"n_features_in_": 3, "feature_names_in_": list("abc")}


def infer(X, *categorical_indices):
    return infer_schema(BlockedDataset(X), categorical_indices)


def compute_inputs(schema, X):
    return schema.expand_inputs(schema.encode_rows(X if hasattr(X, "nnz") else Table(X)))


def test_inputs_are_imputed_one_hot_and_traced_to_columns():
    schema = infer(FRAME)
    assert schema.kinds == ["number", "category", "datetime", "number"]
    assert_array_equal(schema.encode_rows(Table(FRAME))[:, 1], [1, 0, 0, np.nan])
    inputs = compute_inputs(schema, FRAME)
    by_column = [inputs[:, schema.input_sources == index] for index in range(4)]
    assert_array_equal(by_column[0], [[1, 0], [4, 1], [5, 0], [6, 0]])
    assert_array_equal(by_column[1], [[0, 0, 1], [0, 1, 0], [0, 1, 0], [1, 0, 0]])
    calendar = [[0, 18.5, 1, 366], [0, 6, 2, 365], [1, 12, 3, 183], [0, 0, 4, 61]]
    assert_array_equal(by_column[2][:, 1:], calendar)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast(
            {"code": pl.Categorical, "time": pl.Datetime("ms")}
        ),
        lambda frame: pl.from_pandas(frame).lazy(),
        pa.Table.from_pandas,
        lambda frame: frame.astype({"code": object, "time": "M8[ns]"}),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: dd.from_pandas(frame, npartitions=4),
        lambda frame: dd.from_pandas(frame, npartitions=4).astype({"code": "category"}),
    ],
)
@pytest.mark.parametrize("max_block_rows", [1, 100])
def test_libraries_and_block_sizes_give_the_same_inputs(convert, max_block_rows, monkeypatch):
    expected = compute_inputs(infer(FRAME), FRAME)
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", max_block_rows)
    dataset = BlockedDataset(convert(FRAME))
    table = dataset.X if isinstance(dataset.X, Table) else Table(convert(FRAME).compute())
    schema = infer_schema(dataset)
    assert_array_equal(schema.expand_inputs(schema.encode_rows(table)), expected)


def test_unseen_categories_and_new_missing_values_get_the_mean_inputs():
    frame = pd.DataFrame({"a": [1.0, 2, 6, 7], "b": list("xyyy"), "c": None})
    schema = infer(frame)
    unseen = pd.DataFrame({"a": np.nan, "b": ["z", None], "c": "text"})
    assert_array_equal(compute_inputs(schema, unseen), [compute_inputs(schema, frame).mean(0)] * 2)


def test_complete_numbers_pass_through_without_a_copy():
    X = np.eye(3, dtype=np.float32)
    schema = infer(X)
    assert schema.expand_inputs(schema.encode_rows(X)) is X


def test_float32_is_used_only_where_it_is_exact():
    frame = pd.DataFrame({"a": np.int16([1, 2]), "b": ["x", "y"]})
    assert compute_inputs(infer(frame), frame).dtype == np.float32
    assert compute_inputs(infer(frame), frame.astype({"a": "int32"})).dtype == np.float64


def test_sparse_input_with_nan_stays_sparse():
    X = np.array([[0, 1], [np.nan, 0], [4, 0]])
    inputs = compute_inputs(infer(sparse.csr_array(X)), sparse.csr_array(X))
    assert_array_equal(inputs.toarray(), [[0, 1, 0], [2, 0, 1], [4, 0, 0]])


def test_numeric_categories_match_by_value():
    schema = infer(np.array([[10**12], [10**12], [3]]), 0)
    for values in ([3, 10**12, 4], [3.0, 1e12, 3.5], pd.Categorical([3, 10**12, 4])):
        assert_array_equal(schema.encode_rows(Table(pd.DataFrame({0: values}))), [[1], [0], [2]])


def test_interval_categories_are_supported():
    frame = pd.DataFrame({"age": pd.cut([1, 5, 6], [0, 2, 9])})
    assert_array_equal(compute_inputs(infer(frame), frame), [[0, 1], [1, 0], [1, 0]])


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("load", [0, 0, np.inf, 0], "infinity in row 2, column 'load'"),
        ("load", list("1234"), "'load' must hold numbers"),
        ("time", [1, 2, 3, 4], "'time' holds numbers"),
        ("code", [2, 10, 10, 2], "'code' .* leading zeros"),
        ("code", ["a", 1, "b", 2.5], "'code' must hold .* only one"),
        ("flag", [[1], [2], [], [3]], "'flag' has the unsupported type"),
    ],
)
def test_invalid_column_error_names_it(column, values, message):
    with pytest.raises(ValueError, match=message):
        infer(FRAME).encode_rows(Table(FRAME.assign(**{column: values})))


def test_column_whose_kind_varies_between_blocks_raises(monkeypatch):
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 2)
    with pytest.raises(ValueError, match="'a' is a number in some rows and a category in others"):
        infer(pd.DataFrame({"a": [1, 2, "x", "y"]}))


def test_identifiers_are_dropped_and_frequent_categories_kept(monkeypatch):
    monkeypatch.setattr(categories, "MAX_CATEGORIES", 100)
    monkeypatch.setattr(layout, "MAX_BLOCK_ROWS", 500)
    identifiers = np.arange(5000).astype(str)
    frame = pd.DataFrame({"a": identifiers, "b": identifiers, "c": "common"})
    frame.loc[::20, "b"] = "frequent"
    frame.loc[4999, "c"] = "rare"
    actual = [column.categories for column in infer(frame).categorical_columns]
    assert actual == [(), ("frequent",), ("common", "rare")]


@given(st.lists(st.lists(st.sampled_from("abcdefgh")), min_size=1))
def test_merged_counts_obey_the_misra_gries_bound(parts):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(categories, "MAX_CATEGORIES", 3)
        merged = categories.count_categories(pa.nulls(0), "a")
        for part in parts:
            counts = categories.count_categories(pa.array(part), "a")
            merged = categories.merge_category_counts([merged, counts])
    values, actual = (
        [v for part in parts for v in part],
        dict(zip(*merged.to_pydict().values(), strict=True)),
    )
    assert len(actual) <= 3
    assert all(0 <= values.count(v) - actual.get(v, 0) <= len(values) / 4 for v in values)


def test_target_statistics_estimate_effects_without_the_own_target():
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(0, 500, 4000), rng.normal(size=500)
    noise = rng.normal(size=4000)
    dataset = BlockedDataset(codes[:, None], effects[codes] + noise + 1e6).attach_split_keys(
        "index"
    )
    keys = mix_bits(np.arange(4000))

    def fit_statistics(encoded, schema):
        targets = build_regression_targets(encoded, SquaredLoss())
        with Engine(encoded, targets.prepare) as engine:
            return fit_target_statistics(schema, engine, targets)

    schema = fit_with_schema(fit_statistics, dataset, (0,))
    (training,) = schema.expand_inputs(schema.encode_training_rows(dataset.X, 0, keys)).T
    (in_sample,) = schema.expand_inputs(schema.encode_rows(dataset.X)).T
    assert np.corrcoef(training, effects[codes])[0, 1] > 0.9
    assert abs(np.corrcoef(training, noise)[0, 1]) < 0.04 < np.corrcoef(in_sample, noise)[0, 1]
    assert_allclose(np.polyfit(training, effects[codes], 1)[0], 1, atol=0.05)
    assert_array_equal(schema.expand_inputs(schema.encode_rows(np.array([[-1], [np.nan]]))), 0)


@pytest.mark.parametrize("features", [["c", "a"], [0, 2], np.array([True, False, True])])
def test_categorical_features_accept_names_indices_and_masks(features):
    assert resolve_categorical_features(features, ATTRIBUTES) == (0, 2)


@pytest.mark.parametrize("features", ["a", None, ["z"], [3], [True]])
def test_invalid_categorical_features_raise(features):
    with pytest.raises(ValueError, match="categorical_features"):
        resolve_categorical_features(features, ATTRIBUTES)


@pytest.mark.parametrize(
    "spellings", [[False, True], ["False", "True"], [0, 1], ["0.0", "1.0"]], ids=str
)
@pytest.mark.parametrize("values", [[True, False], ["True", "False"], [1.0, 0.0]], ids=str)
def test_categories_match_across_spellings(spellings, values):
    schema = infer(pd.DataFrame({"flag": spellings}), 0)
    assert_array_equal(schema.encode_rows(Table(pd.DataFrame({"flag": values}))), [[1], [0]])


def test_exact_category_precedes_another_spelling():
    frame = pd.DataFrame({"version": ["1", "1.0", "1.1"]})
    codes = infer(frame).encode_rows(Table(pd.DataFrame({"version": ["1", "1.0", "1.10"]})))
    assert_array_equal(codes, [[0], [1], [3]])


@pytest.mark.parametrize(
    ("fitted", "actual", "message"),
    [
        (["a", "b"], [0, 1], "held text such as 'a'"),
        (["2024-01-01"], pd.to_datetime(["2024-01-01"]), "held text such as '2024"),
        ([1.0, 2.0], pd.to_datetime(["2024-01-01"]), "holds datetimes, but it held numbers"),
    ],
)
def test_column_of_another_kind_than_in_fit_raises(fitted, actual, message):
    with pytest.raises(ValueError, match=f"'value'.*{message}"):
        infer(pd.DataFrame({"value": fitted})).encode_rows(Table(pd.DataFrame({"value": actual})))


def test_pandas_index_in_an_arrow_table_is_not_a_column():
    table = pa.Table.from_pandas(FRAME.iloc[[2, 0, 3, 1]])
    assert "__index_level_0__" in table.column_names
    assert infer(table).kinds == infer(FRAME).kinds
