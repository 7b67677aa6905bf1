import functools
import http.server
import io
import itertools
import threading
import traceback
from datetime import date, datetime
from urllib.parse import quote

import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

import distlearn as dl


def write_part(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(columns)
    frame.to_csv(path, index=False) if ".csv" in path.suffixes else frame.to_parquet(path)


def read_columns(location, columns=None, **options):
    return dl.read_table(location, columns, **options).compute().to_dict("list")


@pytest.mark.parametrize("suffix", ["", ".parquet", ".csv", ".csv.gz", ".csv.zip", ".csv.bz2"])
def test_directory_and_glob_give_files_in_natural_order(tmp_path, suffix):
    for number in (10, 2):
        write_part(tmp_path / f"year={number}" / f"part{suffix}", a=[number + 0.5])
    for name in ("_SUCCESS", ".part.crc"):
        (tmp_path / name).touch()
    for location in (tmp_path, tmp_path / "year=*", tmp_path / "**" / "part*"):
        assert read_columns(location) == {"a": [2.5, 10.5], "year": [2, 10]}
    assert list(read_columns(tmp_path, ["year", "a"])) == ["year", "a"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["-9223372036854775807"], [1 - 2**63]),
        (["18446744073709551615"], [2**64 - 1]),
        (["1", "2.5"], [1.0, 2.5]),
        (["01", "12"], [1, 12]),
        (["00501", "10001"], ["00501", "10001"]),
        (["2024-02-29"], [date(2024, 2, 29)]),
        ([quote("2024-02-29 10:30:00")], [datetime(2024, 2, 29, 10, 30)]),
        (["false", "true"], [False, True]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["1", "a%2Fb"], ["1", "a/b"]),
    ],
)
def test_partition_keys_have_their_types(tmp_path, keys, expected):
    for key in keys:
        write_part(tmp_path / f"k={key}" / "0.parquet", a=[0])
    actual = read_columns(tmp_path)["k"]
    assert actual == expected
    assert isinstance(actual[0], type(expected[0]))


def test_stored_column_takes_precedence_over_directories(tmp_path):
    root = tmp_path / "label=v2" / "run=3" / "train"
    write_part(root / "year=2020" / "0.parquet", label=["cat"], year=[2020])
    assert read_columns(root) == {"label": ["cat"], "year": [2020]}
    assert read_columns(root, ["run", "label"]) == {"run": [3], "label": ["cat"]}


def test_file_without_partition_key_is_named(tmp_path):
    write_part(tmp_path / "year=2020" / "0.parquet", a=[1])
    write_part(tmp_path / "extra.parquet", a=[2])
    with pytest.raises(ValueError, match=r"extra\.parquet has no column 'year'"):
        dl.read_table(tmp_path)


def test_symbolic_links_to_directories_are_followed(tmp_path):
    write_part(tmp_path / "archive" / "0.parquet", a=[1])
    write_part(tmp_path / "t[1]" / "year=2021" / "0.parquet", a=[2])
    (tmp_path / "t[1]" / "year=2020").symlink_to(tmp_path / "archive")
    for location in ("t[1]", "t*/*/*.parquet"):
        assert read_columns(tmp_path / location) == {"a": [1, 2], "year": [2020, 2021]}


@pytest.mark.parametrize(
    "location", ["", "t", "*/*/*.parquet", "t/**/*.parquet", "t/k=1", "t/k=1/0.parquet"]
)
@pytest.mark.parametrize(
    ("log_path", "format_name"),
    [("_delta_log/0.json", "Delta Lake"), ("metadata/00001-a.metadata.json", "Iceberg")],
)
def test_transactional_table_is_rejected_by_any_path(tmp_path, location, log_path, format_name):
    write_part(tmp_path / "t" / "k=1" / "0.parquet", a=[1])
    (tmp_path / "t" / log_path).parent.mkdir()
    (tmp_path / "t" / log_path).touch()
    with pytest.raises(ValueError, match=format_name):
        dl.read_table(tmp_path / location)


@pytest.mark.parametrize(
    ("location", "options", "message"),
    [
        ("", {}, r"0\.parquet is Parquet, but .*1\.csv is not"),
        ("0.parquet", {"decimal": ","}, "applies to CSV"),
        ("0.parquet", {"columns": ["b"]}, r"no column 'b', only \['a'\]"),
        ("0.parquet", {"columns": "a"}, "list of distinct names"),
        ("1.csv", {"column_types": {"b": "text"}}, "no column 'b'"),
        ("1.csv", {"column_types": {"a": "int"}}, "column_types must be"),
        ("1.csv", {"na_values": "x"}, "na_values must be"),
        ("*.tsv", {}, "no Parquet or CSV file"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, location, options, message):
    write_part(tmp_path / "0.parquet", a=[1])
    write_part(tmp_path / "1.csv", a=[1])
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        dl.read_table(tmp_path / location, **options)


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_cluster_reads_rewritten_file_again(tmp_path, client, name):
    write_part(tmp_path / name, a=[1])
    old_table = dl.read_table(tmp_path / name).persist()
    assert old_table.compute()["a"].tolist() == [1]
    write_part(tmp_path / name, a=[2])
    assert read_columns(tmp_path / name) == {"a": [2]}


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_transient_read_errors_are_retried(tmp_path, monkeypatch, name):
    write_part(tmp_path / name, a=[1, 2])
    cat_file, request_numbers = LocalFileSystem.cat_file, itertools.count()

    def fail_every_second_request(*arguments, **options):
        if next(request_numbers) % 2 == 0:
            raise ConnectionResetError
        return cat_file(*arguments, **options)

    monkeypatch.setattr("distlearn.io.retries.BASE_DELAY_SECONDS", 0)
    monkeypatch.setattr(LocalFileSystem, "cat_file", fail_every_second_request)
    assert read_columns(tmp_path / name) == {"a": [1, 2]}
    assert next(request_numbers) >= 4


@pytest.mark.parametrize("name", ["t.parquet", "t.csv.gz"])
def test_http_table_is_read_and_denial_omits_credentials(tmp_path, name):
    write_part(tmp_path / name, a=[1, 2])
    is_denied, secret = threading.Event(), "hunter2"

    class RequestHandler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if is_denied.is_set():
                return self.send_error(403)
            if "Range" not in self.headers:
                return super().send_head()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response(206)
            self.end_headers()
            return io.BytesIO((tmp_path / name).read_bytes()[first : last + 1])

    handler = functools.partial(RequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://user:{secret}@127.0.0.1:{server.server_port}/{name}?signature={secret}"
        table = dl.read_table(url, storage_options={"headers": {"X-Token": secret}})
        assert table.compute()["a"].tolist() == [1, 2]
        is_denied.set()
        with pytest.raises(OSError, match=name) as raised:
            table.compute()
        server.shutdown()
    assert secret not in "".join(traceback.format_exception(raised.value))
    assert secret not in repr(list(table.dask.values()))
