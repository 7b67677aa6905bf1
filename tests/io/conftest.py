import logging
import random
import threading
import uuid

import fsspec
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server


class UnreliableS3:
    """moto's WSGI application, which fails each request with `failure_probability`."""

    def __init__(self):
        self.application = create_backend_app("s3")
        self.failure_probability, self.failure_count, self.rng = 0, 0, random.Random(0)

    def __call__(self, environment, start_response):
        if not self.failure_probability or self.rng.random() >= self.failure_probability:
            return self.application(environment, start_response)
        self.failure_count += 1
        environment["wsgi.input"].read(int(environment.get("CONTENT_LENGTH") or 0))
        start_response(self.rng.choice(["500 Internal Error", "503 Service Unavailable"]), [])
        return [b"<Error><Code>InternalError</Code><Message>injected</Message></Error>"]


@pytest.fixture(scope="session")
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # it logs every request
    application = UnreliableS3()
    server = make_server("127.0.0.1", 0, application, threaded=True)
    application.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield application
    server.shutdown()


@pytest.fixture
def s3_options(s3_server, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    return {
        "endpoint_url": s3_server.url,
        "key": "testing",
        "secret": "testing",
        "client_kwargs": {"region_name": "eu-west-1"},
    }


@pytest.fixture
def s3(s3_options):
    return fsspec.filesystem("s3", **s3_options)


@pytest.fixture
def bucket(s3):
    url = f"s3://{uuid.uuid4().hex}"
    s3.mkdir(url)
    return url
