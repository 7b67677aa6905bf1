"""Transient, denied and permanent storage errors, and the credentials in them."""

import errno
import functools
import http.server
import pickle
import threading
import traceback
from unittest import mock

import numpy as np
import paramiko
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.storage import FsspecStore, LocalStore, WrapperStore

import distlearn as dl
from distlearn.io import retries
from distlearn.io.files import read_file_bytes, redact_errors

VALUES = np.arange(1.0, 41.0)
SECRET = "dummy-" + "secret"  # split, since tracebacks quote source lines


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(retries, "BASE_DELAY_SECONDS", 1e-4)


class FailingStore(WrapperStore):
    """Raises `errors` in turn for requests to the key c/1."""

    def __init__(self, directory, errors):
        super().__init__(LocalStore(directory, read_only=True))
        self.errors = errors

    async def get(self, key, *arguments, **options):
        if key == "c/1" and self.errors:
            raise self.errors.pop()
        return await super().get(key, *arguments, **options)


@pytest.mark.parametrize("shards", [None, (10,)])
@pytest.mark.parametrize(
    ("error", "expected_type", "message", "attempt_count"),
    [
        (ConnectionResetError(), ConnectionError, "failing", retries.MAX_ATTEMPTS),
        (PermissionError(), PermissionError, "denied", 1),
    ],
)
def test_persistent_error_names_rows_after_bounded_attempts(
    tmp_path, shards, error, expected_type, message, attempt_count
):
    zarr.create_array(tmp_path, data=VALUES, chunks=(5,) if shards else (10,), shards=shards)
    store = FailingStore(tmp_path, [error] * 100)
    with pytest.raises(expected_type, match=f"rows 10:15 of the Zarr array.*{message}"):
        dl.read_zarr(store).reader(10, 15)
    assert len(store.errors) == 100 - attempt_count


def test_transient_errors_are_retried(tmp_path):
    zarr.create_array(tmp_path, data=VALUES, chunks=(10,))
    store = FailingStore(tmp_path, [ConnectionResetError(), TimeoutError(), OSError(errno.EIO, "")])
    assert_array_equal(dl.read_zarr(store), VALUES)
    assert not store.errors


def test_transient_local_error_is_retried(tmp_path, monkeypatch):
    zarr.create_array(tmp_path, data=VALUES)
    errors, get_sync = [OSError(errno.ESTALE, "Stale file handle")] * 2, LocalStore.get_sync

    def fail_then_get(*arguments, **options):
        if errors:
            raise errors.pop()
        return get_sync(*arguments, **options)

    monkeypatch.setattr(LocalStore, "get_sync", fail_then_get)
    assert_array_equal(dl.read_zarr(tmp_path), VALUES)
    assert not errors


class RequestHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.server.error_statuses:
            self.send_error(self.server.error_statuses.pop())
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def http_server(tmp_path):
    dl.write_zarr(VALUES, tmp_path / "X")
    handler = functools.partial(RequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.error_statuses, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_file_read_is_retried(http_server, tmp_path):
    http_server.error_statuses = [429, 503]
    actual = read_file_bytes(f"http://{http_server.address}/X/zarr.json", {"retries": 0})
    assert actual == (tmp_path / "X/zarr.json").read_bytes()


def test_model_file_check_is_retried(http_server):
    http_server.error_statuses = [429, 503]
    with pytest.raises(ValueError, match="not a distlearn model file"):
        dl.load(f"http://{http_server.address}/X/zarr.json", {"retries": 0})


def test_wrapped_remote_store_shares_its_connections_with_zarr(http_server):
    store = WrapperStore(FsspecStore.from_url(f"http://{http_server.address}/X", read_only=True))
    for open_array in (zarr.open_array, dl.read_zarr, zarr.open_array):
        assert_array_equal(open_array(store), VALUES)


@pytest.mark.parametrize(
    ("status", "expected_type"),
    [(403, PermissionError), (503, ConnectionError), (404, FileNotFoundError), (400, OSError)],
)
@pytest.mark.parametrize("is_in_url", [False, True])
def test_errors_tasks_and_logs_hold_no_credentials(
    http_server, caplog, status, expected_type, is_in_url
):
    user_info = f"user:{SECRET}@" if is_in_url else ""
    url = f"http://{user_info}{http_server.address}/X"
    options = {"retries": 1, "retry_wait": 0}  # fsspec's own, which it logs
    if not is_in_url:
        options["headers"] = {"Authorization": f"Bearer {SECRET}"}
    X = dl.read_zarr(url, storage_options=options)
    assert_array_equal(X, VALUES)
    assert SECRET not in repr([dict(X.dask), vars(X.reader), vars(X.reader.chunks)])
    http_server.error_statuses = [status] * 1000
    for send_request in (
        X.compute,
        lambda: dl.read_zarr(url, storage_options=options),
        lambda: read_file_bytes(f"{url}/zarr.json", options),
    ):
        with pytest.raises(expected_type) as caught:
            send_request()
        error = caught.value
        assert SECRET not in repr(error) + "".join(traceback.format_exception(error))
        assert SECRET.encode() not in pickle.dumps([error, error.__cause__, error.__context__])
    assert SECRET not in caplog.text
    assert ("retrying" in caplog.text) == (status == 503)


def test_worker_logs_hold_no_credentials(http_server, client):
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}}
    X = dl.read_zarr(f"http://{http_server.address}/X", storage_options=options)
    http_server.error_statuses = [403] * 1000
    with pytest.raises(PermissionError, match=r"rows 0:40.*denied") as caught:
        X.compute()
    logs = repr(client.get_worker_logs())
    assert "denied" in logs
    assert SECRET not in logs + "".join(traceback.format_exception(caught.value))


def test_option_values_are_redacted_from_messages():
    options = {"s3": {"token": SECRET, "endpoint_url": "endpoint"}}
    with pytest.raises(ValueError, match=r"bad \*\*\* for endpoint"), redact_errors("a", options):
        raise ValueError(f"bad {SECRET} for endpoint")


def test_sftp_receives_only_connection_options(monkeypatch):
    client_class = mock.create_autospec(paramiko.SSHClient)
    sftp = client_class.return_value.open_sftp.return_value
    sftp.open.side_effect = sftp.stat.side_effect = sftp.listdir_iter.side_effect = (
        FileNotFoundError
    )
    monkeypatch.setattr(paramiko, "SSHClient", client_class)
    with pytest.raises(FileNotFoundError, match="no Zarr array") as caught:
        dl.read_zarr(f"sftp://user:{SECRET}@127.0.0.1/X")
    assert SECRET not in str(caught.value)
    client_class.return_value.connect.assert_called_with(
        "127.0.0.1", username="user", password=SECRET
    )
