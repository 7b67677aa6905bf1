import os

import pytest

from distlearn.io.files import read_file_bytes, redact_location, write_file_atomically


@pytest.mark.parametrize("prefix", ["", "file://", "memory://"])
def test_file_is_created_then_replaced(tmp_path, prefix):
    location = f"{prefix}{tmp_path}/new directory/model[1]*.bin"
    with pytest.raises(FileNotFoundError):
        read_file_bytes(location)
    for data in (b"first", b"2nd"):
        write_file_atomically(location, data)
        assert read_file_bytes(location) == data


def test_failed_write_keeps_old_file_and_removes_temporary_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    write_file_atomically(tmp_path / "model", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_file_atomically(tmp_path / "model", b"new")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"model": b"old"}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    (tmp_path / "control").touch()
    write_file_atomically(tmp_path / "model", b"old")
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "control").stat().st_mode
    (tmp_path / "model").chmod(mode)
    write_file_atomically(tmp_path / "model", b"new")
    assert (tmp_path / "model").stat().st_mode & 0o777 == mode


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("sftp://user:secret@host/a", "sftp://***@host/a"),
        ("ftp://user@example.org:123@host/a", "ftp://***@host/a"),
        ("zip://a.zarr::sftp://user:s/e@c@host:22/a", "zip://a.zarr::sftp://***@host:22/a"),
        ("zip::https://token@host/a.zip?sig=secret&v=2", "zip::https://***@host/a.zip?***"),
    ],
)
def test_redacted_location_has_no_credentials(location, expected):
    assert redact_location(location) == expected


@pytest.mark.parametrize(
    "location",
    ["/a/b?c=1", "http://host:80/a@b", "abfs://container@account/a", "zip://a::s3://b/?.c@d"],
)
def test_location_without_credentials_is_unchanged(location):
    assert redact_location(location) == location
