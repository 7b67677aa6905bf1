import os
from datetime import date, datetime
from decimal import Decimal

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distlearn as dl
from distlearn.data import layout
from distlearn.io import parquet


def write_parts(directory, *parts):
    for index, columns in enumerate(parts):
        pq.write_table(pa.table(columns), directory / f"{index}.parquet")
    return directory


@given(st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=3))
def test_row_groups_give_all_rows_in_order(tmp_path_factory, group_sizes_by_file):
    directory, row_count = tmp_path_factory.mktemp("table"), 0
    for index, group_sizes in enumerate(group_sizes_by_file):
        path = directory / f"{5 * index}.parquet"
        with pq.ParquetWriter(path, pa.schema({"a": pa.int64()})) as writer:
            for size in group_sizes:
                writer.write_table(pa.table({"a": np.arange(row_count, row_count + size)}))
                row_count += size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "select_block_row_count", lambda *_: 4)
        column = dl.read_table(directory)["a"].compute(scheduler="sync")
    assert column.tolist() == column.index.tolist() == list(range(row_count))


def test_projection_reads_only_its_columns_and_lengths_read_none(tmp_path, monkeypatch):
    zeros, requests = np.zeros(2**17, np.int8), []
    pq.write_table(pa.table(dict.fromkeys("aby", zeros)), tmp_path / "t", row_group_size=2**12)
    read_row_groups = parquet._read_row_groups

    def record_request(*arguments):
        requests.append(arguments[-1])
        return read_row_groups(*arguments)

    monkeypatch.setattr(parquet, "_read_row_groups", record_request)
    table = dl.read_table(tmp_path / "t")
    for projection, expected in [([], []), ("y", [["y"]] * 16), (["a", "b"], [["a", "b"]] * 16)]:
        requests.clear()
        assert table[projection].map_partitions(len).compute().tolist() == [2**13] * 16
        assert requests == expected


def test_partitions_share_dtypes_and_hold_exact_values(tmp_path):
    columns = {
        "id": ([2**63 - 1, None], pa.int64(), "Int64"),
        "hash": ([2**64 - 1, None], pa.uint64(), "UInt64"),
        "ratio": ([0.5, None], pa.float32(), "float32"),
        "flag": ([True, None], pa.bool_(), "boolean"),
        "text": (["007", None], pa.string(), "str"),
        "level": (["x", None], pa.dictionary(pa.int8(), pa.string()), "category"),
        "time": ([datetime(1500, 1, 2, 3), None], pa.timestamp("us"), "datetime64[us]"),
        "day": ([date(9999, 12, 31), None], pa.date32(), "date32[day][pyarrow]"),
        "price": ([Decimal("0.10"), None], pa.decimal128(5, 2), "decimal128(5, 2)[pyarrow]"),
        "a.b": ([b"\xff", None], pa.binary(), "binary[pyarrow]"),
    }
    source = pa.table({name: pa.array(*column[:2]) for name, column in columns.items()})
    table = dl.read_table(write_parts(tmp_path, source[:1], source[1:]))
    complete, missing = dask.compute(*table.to_delayed())
    for frame in (table, complete, missing):
        assert list(map(str, frame.dtypes)) == [dtype for *_, dtype in columns.values()]
    assert [complete[name][0] for name in columns] == [column[0][0] for column in columns.values()]
    assert missing.isna().all(axis=None)


def test_parts_may_differ_in_types_and_column_order(tmp_path):
    write_parts(
        tmp_path,
        {"a": pa.array([], pa.string()), "k": []},
        {"a": [1], "k": pa.array(["x"]).dictionary_encode()},
        {"k": pa.array(["y"], pa.large_string()), "a": [2.5]},
        {"a": [Decimal("0.25")], "k": pa.array(["z"], pa.string_view())},
    )
    actual = dl.read_table(tmp_path).compute().to_dict("list")
    assert actual == {"a": [1, 2.5, 0.25], "k": ["x", "y", "z"]}


@pytest.mark.parametrize("store_schema", [False, True])
def test_repeated_values_keep_their_types(tmp_path, store_schema):
    columns = {
        "text": ["a", None],
        "view": pa.array(["a", "b"], pa.string_view()),
        "bytes": [b"\xff", b"a"],
        "list": [["a"], ["b", "a"]],
        "json": pa.array(["1", "[]"], pa.json_()),
    }
    source = pa.concat_tables([pa.table(columns)] * 200)
    pq.write_table(source, tmp_path / "t", store_schema=store_schema)
    frame = dl.read_table(tmp_path).compute()
    assert frame["text"].dtype == "str"
    assert pa.table(frame).to_pylist() == source.to_pylist()


def test_int96_timestamps_do_not_overflow(tmp_path):
    times = [datetime(1, 1, 1), datetime(9999, 12, 31, 23, 59, 59, 999999)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"time": times}), tmp_path / "t", **options)
    assert dl.read_table(tmp_path)["time"].compute().tolist() == times


def test_unnamed_pandas_index_is_not_a_column(tmp_path):
    frame = pd.DataFrame({"a": [1, 2, 3]}, index=[7, 3, 5])
    frame.to_parquet(tmp_path / "unnamed.parquet")
    frame.rename_axis("id").to_parquet(tmp_path / "named.parquet")
    assert list(dl.read_table(tmp_path / "unnamed.parquet").compute()) == ["a"]
    assert dl.read_table(tmp_path / "named.parquet").compute()["id"].tolist() == [7, 3, 5]


@pytest.mark.parametrize(
    ("second_part", "message"),
    [
        ({"b": [1]}, r"1\.parquet has no column 'a'"),
        ({"a": ["1"]}, r"'a' is int64 in .*0\.parquet, but string in .*1\.parquet"),
        ({"a": [0.5]}, r"0\.parquet has a value outside the table's types"),
    ],
)
def test_incompatible_part_is_named(tmp_path, second_part, message):
    with pytest.raises(ValueError, match=message):
        dl.read_table(write_parts(tmp_path, {"a": [2**53 + 1]}, second_part), ["a"]).compute()


@pytest.mark.parametrize("part_index", [0, 1])
@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, 100),
        lambda path: path.write_bytes(b"PAR1" + b"\xff" * 30 + path.read_bytes()[34:]),
    ],
)
def test_damaged_part_is_named(tmp_path, part_index, damage_file):
    write_parts(tmp_path, {"a": [1]}, {"a": [2]})
    damage_file(tmp_path / f"{part_index}.parquet")
    with pytest.raises(ValueError, match=rf"{part_index}\.parquet is truncated, damaged or not"):
        dl.read_table(tmp_path).compute()


def test_rewritten_part_is_detected(tmp_path):
    table = dl.read_table(write_parts(tmp_path, {"a": [1]}))
    write_parts(tmp_path, {"a": [1, 2]})
    with pytest.raises(ValueError, match="has changed since"):
        table.compute()
