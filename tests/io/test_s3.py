"""Tests against moto's S3 server on loopback."""

import logging
import shutil

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import distlearn as dl
from distlearn.cli import main
from distlearn.io import retries
from distlearn.io.files import read_file_bytes, write_file_atomically
from tests.data_support import TABLE, build_regressor, create_zarr_array


def test_cluster_reads_fits_and_writes(bucket, s3_options, client):
    url, access_options = f"{bucket}/d.zarr", {"storage_options": s3_options}
    create_zarr_array(url, name="X", chunks=(50, 2), shards=(100, 4), **access_options)
    dl.write_zarr(TABLE[:, 0], url, "y", **access_options)
    X, y = dl.read_zarr(url, "X", **access_options), dl.read_zarr(url, "y", **access_options)
    model = build_regressor().fit(X, y)
    assert_array_equal(model.coef_, build_regressor().fit(TABLE, TABLE[:, 0]).coef_)
    dl.write_zarr(model.predict(X), url, "y", overwrite=True, **access_options)
    both = dl.read_zarr(url, ["X", "y"], **access_options)
    assert_array_equal(both, np.c_[TABLE, model.predict(TABLE)])
    assert_array_equal(zarr.open_group(url, mode="r", **access_options)["y"], model.predict(TABLE))
    with pytest.raises(FileNotFoundError, match=r"\['X', 'y'\]"):
        dl.read_zarr(url, "Z", **access_options)


def test_command_reads_and_writes_parquet(bucket, s3_options, s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", s3_options)
    frame = pd.DataFrame({"a": TABLE[:, 0], "y": TABLE[:, 1]})
    s3.pipe({f"{bucket}/t/part={i}/0.parquet": frame.to_parquet() for i in range(2)})
    for marker in ("part=0/", "part=1_$folder$", "_SUCCESS"):
        s3.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=f"t/{marker}")
    parameters = "--set transformer=passthrough alpha=1"
    assert not main(f"fit {bucket}/t --x a --y y --output {bucket}/m {parameters}".split())
    assert not main(f"predict {bucket}/m {bucket}/t --output {bucket}/p.parquet".split())
    written = dl.read_table(f"{bucket}/p.parquet")["prediction"].compute()
    assert_allclose(written, np.tile(dl.load(f"{bucket}/m").predict(frame[["a"]]), 2))
    assert not main(f"predict {bucket}/m {bucket}/t --keep part --output {bucket}/p.csv".split())
    kept = dl.read_table(f"{bucket}/p.csv").compute()
    assert_allclose(kept.to_numpy(float), np.c_[np.repeat([0, 1], len(frame)), written])
    assert not s3.glob(f"{bucket}/*.partial*")


@pytest.mark.parametrize(("shards", "expected"), [(None, 9), ((150, 6), 2)])
def test_read_takes_one_request_per_chunk_and_two_more(
    bucket, s3_options, caplog, shards, expected
):
    create_zarr_array(bucket, chunks=(50, 2), shards=shards, storage_options=s3_options)
    X = dl.read_zarr(bucket, storage_options=s3_options)
    start, stop = (150, 249) if shards else (50, 200)
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "s3fs"):
        assert_array_equal(X.reader(start, stop), TABLE[start:stop])
    assert (
        sum(message.startswith("CALL") for message in caplog.messages) == expected + 2
    )  # the first chunk and the version


def test_deleted_and_empty_objects_are_named(bucket, s3_options, s3):
    create_zarr_array(bucket, chunks=(50, 6), shards=(100, 6), storage_options=s3_options)
    s3.pipe_file(f"{bucket}/c/1/0", b"")
    with pytest.raises(ValueError, match=r"rows 100:150 .*damaged"):
        dl.read_zarr(bucket, storage_options=s3_options).compute()
    s3.rm_file(f"{bucket}/c/1/0")
    with pytest.raises(ValueError, match=r"rows 100:150 .*absent"):
        dl.read_zarr(bucket, storage_options=s3_options).compute()


def test_overwrite_preserves_sibling_prefixes_and_other_files(bucket, s3_options):
    write_file_atomically(f"{bucket}/out2/0", b"user data", s3_options)
    for _ in range(2):
        dl.write_zarr(TABLE, f"{bucket}/out", overwrite=True, storage_options=s3_options)
    with pytest.raises(FileExistsError, match="not a Zarr array"):
        dl.write_zarr(TABLE, f"{bucket}/out2", overwrite=True, storage_options=s3_options)
    assert read_file_bytes(f"{bucket}/out2/0", s3_options) == b"user data"


def test_zip_file_is_read_from_bucket(tmp_path, bucket, s3_options, s3):
    s3.put_file(
        shutil.make_archive(tmp_path / "X", "zip", create_zarr_array(tmp_path / "X")),
        f"{bucket}/X.zip",
    )
    assert_array_equal(
        dl.read_zarr(f"zip::{bucket}/X.zip", storage_options={"s3": s3_options}), TABLE
    )


def test_fit_and_write_give_same_bits_when_requests_fail(
    bucket, s3_options, s3_server, monkeypatch
):
    monkeypatch.setattr(retries, "BASE_DELAY_SECONDS", 0.001)
    # Without botocore's retries, which would hide most failures.
    options = s3_options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    create_zarr_array(bucket, name="X", chunks=(5, 6), storage_options=options)
    create_zarr_array(
        bucket, TABLE[:, 0], name="y", chunks=(10,), shards=(50,), storage_options=options
    )
    expected = build_regressor().fit(TABLE, TABLE[:, 0])
    monkeypatch.setattr(s3_server, "failure_probability", 0.05)
    X, y = (dl.read_zarr(bucket, name, storage_options=options) for name in "Xy")
    model = build_regressor().fit(X, y)
    assert_array_equal(model.coef_, expected.coef_)
    assert s3_server.failure_count > 0
    dl.write_zarr(2 * y, bucket, "y", overwrite=True, storage_options=options)
    assert_array_equal(dl.read_zarr(bucket, "y", storage_options=options), 2 * TABLE[:, 0])
