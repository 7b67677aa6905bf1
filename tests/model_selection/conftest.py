"""Fixtures for the search."""

import dask.array as da
import pytest

from distlearn.engine import engine
from distlearn.linear.config import LinearConfig


@pytest.fixture
def small_driver_sample(monkeypatch):
    """Make a few thousand rows exceed the driver sample."""
    monkeypatch.setattr(LinearConfig, "select_sample_size", lambda self, rows: 500)


@pytest.fixture
def streamed_input(monkeypatch):
    """Return a list of read sizes, and a converter to Dask arrays that each pass reads again."""
    monkeypatch.setattr(engine.Engine, "_fits_in_memory", lambda self: False)
    reads = []

    def read_chunk(chunk):
        reads.append(len(chunk))
        return chunk

    return reads, lambda X: da.from_array(X, (1000, -1)).map_blocks(read_chunk, meta=X[:0])
