import pytest
from distributed import Client
from hypothesis import settings

from tests.support import start_loopback_cluster

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes, shared by the tests that leave them running."""
    with start_loopback_cluster() as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client
