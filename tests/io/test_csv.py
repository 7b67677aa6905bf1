import csv
import gzip
import io
import zipfile

import dask
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import distlearn as dl

CLEAN = """\
zone,city,count,fare,day,paid
007,Málaga,1200,1234.5,2024-01-31,true
012,"Oslo, east",,-0.25,2024-02-01,false
345,,3,,,
"""
EXPECTED = pd.DataFrame(
    {
        "zone": ["007", "012", "345"],
        "city": ["Málaga", "Oslo, east", None],
        "count": pd.array([1200, None, 3], "Int64"),
        "fare": [1234.5, -0.25, None],
        "day": pd.array(["2024-01-31", "2024-02-01", None], "M8[us]"),
        "paid": pd.array([True, False, None], "boolean"),
    }
)


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return dl.read_table(tmp_path / "t.csv", **options).compute()

    return read_text


def format_rows(rows, delimiter):
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows(rows)
    return stream.getvalue()


def respell_cells(spellings, delimiter=","):
    rows = [[spellings.get(cell, cell) for cell in row] for row in csv.reader(io.StringIO(CLEAN))]
    return format_rows(rows, delimiter)


VARIANTS = {
    "clean": CLEAN,
    "tabs": respell_cells({}, "\t"),
    "decimal-commas": respell_cells({"1234.5": "1.234,5", "-0.25": "-0,25", "1200": "1.200"}, ";"),
    "thousands": respell_cells({"1234.5": "1,234.5", "1200": "1,200"}),
    "group-spaces": respell_cells({"1234.5": "1\u202f234.5", "1200": "1'200", "-0.25": "−.25"}),
    "utf-8-mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "carriage-returns": CLEAN.replace("\n", "\r").rstrip(),
    "title": f"Trips; all zones\n\n{CLEAN}",
    "padded-title": f"Trips,,,,,\nExported,2024,,,,\n,,,,,\n{CLEAN}",
    "empty-rows": CLEAN.replace("\n", "\n\n,,,,,\n \n"),
    "trailing-delimiters": CLEAN.replace("\n", ",\n"),
    "padded-cells": respell_cells({"city": " city", "Málaga": "Málaga ", "3": " 3 "}),
    "unicode-forms": CLEAN.replace("á", "a\u0301").replace(" ", "\u00a0"),
    "pandas-index": EXPECTED.to_csv(),
    **{f"missing-{text}": respell_cells({"": text}) for text in ["NA", "#N/A", "NULL"]},
    "day-first": respell_cells({"2024-01-31": "31/01/2024", "2024-02-01": "01/02/2024"}),
    "month-first": respell_cells({"2024-01-31": "1/31/24", "2024-02-01": "2/1/24 12:00 AM"}),
    "dotted-dates": respell_cells({"2024-01-31": "31.1.2024", "2024-02-01": "01.02.2024"}),
    "month-names": respell_cells({"2024-01-31": "31-Jan-24", "2024-02-01": "February 1, 2024"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_result_of_clean_file(read_text, variant):
    assert_frame_equal(read_text(VARIANTS[variant]), EXPECTED)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9223372036854775807", "-9007199254740993"], [2**63 - 1, -(2**53) - 1]),
        (["18446744073709551615", "1"], [2**64 - 1, 1]),
        (["9" * 24, "1" * 20], ["9" * 24, "1" * 20]),
        (["00501", "10001"], ["00501", "10001"]),
        (["+1e3", "0.1", "-inf"], [1000.0, 0.1, -float("inf")]),
        (["NA", "DE"], ["NA", "DE"]),
        (["None", "Low", "High", "5"], ["None", "Low", "High", "5"]),
        (["1", "?", "-"], [1, None, None]),
        (["2024-01-01T01:00+01:00", "2024-01-01 00:00Z"], [pd.Timestamp("2024", tz="UTC")] * 2),
        (["9999-12-31 23:59:59.5"], [pd.Timestamp("9999-12-31 23:59:59.5")]),
        (["2024-01-01 00:00:00.0000001", "2024/1/1"], [pd.Timestamp("2024")] * 2),
        (["2024-01-01T00:00:00.0000001Z"], [pd.Timestamp("2024", tz="UTC")]),
        (["-1", "18446744073709551615"], [-1.0, 2.0**64]),
        (["13.1.2024 1:02:03 PM"], [pd.Timestamp("2024-01-13 13:02:03")]),
        (["1:30", "1 days 00:00:01"], [pd.Timedelta("90min"), pd.Timedelta("86401s")]),
    ],
)
def test_cells_have_exact_values(read_text, cells, expected):
    frame = read_text(format_rows([("a", "b"), *((cell, 0) for cell in cells)], ","))
    assert frame.to_dict("list")["a"] == expected


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("a;b\n1.234;x\n", r"'1.234' in data row 1 .* decimal=','", {"decimal": ","}, 1234),
        ("a\n01/02/2024\n", "dayfirst=True or", {"dayfirst": True}, pd.Timestamp("2024-02-01")),
        ("a\né\n".encode("cp1252"), "encoding='cp1252'", {"encoding": "cp1252"}, "é"),
        ("a\n1\n2\nabc\n", r"'abc' in data row 3 .*na_values=\['abc'\]", {"na_values": ["abc"]}, 1),
        ("a\n250.10\n8\nV57\n", "column_types", {"column_types": {"a": "text"}}, "250.10"),
        ("a,2024\n1,2\n", "header_row=1", {"header_row": 1}, 1),
    ],
)
def test_ambiguity_names_option_that_resolves_it(read_text, text, message, options, expected):
    with pytest.raises(ValueError, match=message):
        read_text(text)
    assert read_text(text, **options)["a"][0] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ("a,b\n1,2\n3\n4,5\n", "does not match the header .*got 1: 3"),
        ('a,b\n1,"x\n2,"y"\n', "unmatched quote"),
        ("a,b,c\nx,y,1\nTotal,,1\n", "holds totals"),
        ("a,b\n-,-\n1,x\n", "below the header .* only dashes"),
        ("a,b\n1,2\n3,V4\nE5,6\n", "column_types={'a': 'text', 'b': 'text'}"),
        ("a\n2024-02-28\n2024-02-30\n", "'2024-02-30' in data row 2"),
        ("a\n13/01/2024\n01/13/2024\n", "'01/13/2024' in data row 2"),
        ("a\n$1.50\n$2.00\n", r"'\$1.50' in data row 1"),
        ("a\n1\n20\n007\n", "'007' in data row 3"),
        ("a\n008\n009\n250.83\n", "'008' in data row 1"),
        (f"a\n1\n2\n{'9' * 24}\n", "in data row 3"),
        ("a\ntrue\nfalse\nture\n", "'ture' in data row 3"),
        ("a\n1\n".encode("utf-16-le"), "null characters"),
    ],
)
def test_invalid_file_is_rejected_with_cause(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


def test_cells_in_late_blocks_decide_types(tmp_path, read_text, monkeypatch):
    monkeypatch.setattr("distlearn.io.csv.SAMPLE_LENGTH", 100)
    monkeypatch.setattr("distlearn.io.csv.BLOCK_LENGTH", 500)
    text = "a,zip,day,note\n" + "1,10001,01/02/2024,\n" * 100
    frame = read_text(f"{text}1.5,00501,13/02/2024,late\n")
    assert frame.iloc[0, :3].tolist() == [1.0, "10001", pd.Timestamp("2024-02-01")]
    partitions = dask.compute(*dl.read_table(tmp_path).to_delayed())
    assert len(partitions) > 2
    assert all(partition.dtypes.equals(frame.dtypes) for partition in partitions)
    with pytest.raises(ValueError, match="'oops' in data row 101"):
        read_text(f"{text}oops,10001,13/02/2024,\n")
    assert len(dl.read_table(tmp_path, ["zip"])) == 101


@given(
    st.lists(st.text('é,"\r\n =', min_size=1, max_size=5), min_size=1, max_size=30),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_blocks_of_compressed_file_preserve_quoted_cells(tmp_path_factory, cells, encoding):
    path = tmp_path_factory.mktemp("table") / "t.csv.gz"
    text = format_rows([("a", "b"), *enumerate(cells)], ",")
    path.write_bytes(gzip.compress(text.encode(encoding)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("distlearn.io.csv.SAMPLE_LENGTH", 5)
        patch.setattr("distlearn.io.csv.COMPRESSED_BLOCK_LENGTH", 40)
        frame = dl.read_table(path, column_types={"b": "verbatim"}).compute()
    assert frame.to_dict("list") == {"a": list(range(len(cells))), "b": cells}


def test_declared_types_override_inference(read_text):
    kinds = {"a": "text", "b": "verbatim", "c": "verbatim", "d": "datetime"}
    frame = read_text("a,b,c,d\n1,1.50,7,\n2,NA,8,\n", column_types=kinds)
    assert frame[list("abc")].values.tolist() == [["1", "1.50", 7], ["2", "NA", 8]]
    assert frame["d"].dtype == "M8[us]"
    with pytest.raises(ValueError, match="must hold number values, but 'x'"):
        read_text("a\nx\n", column_types={"a": "number"})


def test_modified_file_is_detected(tmp_path):
    (tmp_path / "t.csv").write_text("a\n1\n")
    table = dl.read_table(tmp_path)
    (tmp_path / "t.csv").write_text("a\n2\n")
    with pytest.raises(ValueError, match="has changed since"):
        table.compute()


def test_truncated_compressed_file_is_named(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-20])
    with pytest.raises(ValueError, match=r"t\.csv\.gz is truncated"):
        dl.read_table(tmp_path)


def test_compressed_file_is_rejected_past_size_limit(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a\n" + b"1\n" * 49))
    monkeypatch.setattr("distlearn.io.csv.MAX_DECOMPRESSED_BYTES", 100)
    assert len(dl.read_table(tmp_path)) == 49
    monkeypatch.setattr("distlearn.io.csv.MAX_DECOMPRESSED_BYTES", 99)
    with pytest.raises(ValueError, match="over 99 bytes"):
        dl.read_table(tmp_path)


def test_zip_archive_must_hold_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        for name, text in {"d/": "", "__MACOSX/._1.csv": "\0", "d/1.csv": CLEAN}.items():
            archive.writestr(name, text)
    assert_frame_equal(dl.read_table(tmp_path).compute(), EXPECTED)
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("d/2.csv", CLEAN)
    with pytest.raises(ValueError, match="must hold one file"):
        dl.read_table(tmp_path)
